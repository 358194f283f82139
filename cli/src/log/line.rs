//! From the fields of one line, in any format, to a request.

use std::{
    borrow::Cow,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    time::Duration,
};

use bytes::BytesMut;
use http::{HeaderName, HeaderValue, Method, StatusCode, header, uri::PathAndQuery};
use memchr::{memchr, memmem, memrchr};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};
use smallvec::SmallVec;

use super::{
    entry::Entry,
    mapping::{Mapping, Meaning, Part, Role},
    summary::{Summary, Unreadable},
    time::{TimeParser, parse_duration},
};

/// What a log may hold in a request's target, and a URI may not.
const NOT_IN_URI: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');

pub const X_FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");

/// The parts of Caddy whose messages describe a request, though they are not its access log.
const OTHER_LOGGERS: [&[u8]; 5] = [
    b"http.log.error",
    b"http.handlers.",
    b"http.matchers.",
    b"http.authentication.",
    b"admin.api",
];

/// A longer target gets memory of its own, since a short one beside it would keep all of that alive.
const LONGEST_IN_ARENA: usize = 1_024;

struct Found<'a> {
    value: Cow<'a, [u8]>,
    meaning: Meaning,
    rank: usize,
    is_from_flag: bool,
}

struct HeaderField<'a> {
    value: Cow<'a, [u8]>,
    rank: usize,
}

/// The wanted values of one line.
#[derive(Default)]
pub struct Line<'a> {
    parts: [Option<Found<'a>>; Part::COUNT],
    /// Each value with the index of its header in the mapping.
    headers: SmallVec<[(usize, HeaderField<'a>); 4]>,
}

impl<'a> Line<'a> {
    /// Takes the value of a field with these roles, unless it is one that servers write for none.
    pub fn put(&mut self, roles: &[Role], value: Cow<'a, [u8]>) {
        if matches!(&*value, b"" | b"-" | b"\"\"" | b"REDACTED") {
            return;
        }
        for &role in roles {
            match role {
                Role::Part { part, meaning, rank, is_from_flag } => {
                    let found = &mut self.parts[part as usize];
                    if found.as_ref().is_none_or(|found| rank < found.rank) {
                        *found = Some(Found { value: value.clone(), meaning, rank, is_from_flag });
                    }
                }
                Role::Header { index, rank } => {
                    self.headers.push((index, HeaderField { value: value.clone(), rank }));
                }
            }
        }
    }

    fn value(&self, part: Part) -> Option<&[u8]> {
        self.parts[part as usize].as_ref().map(|found| found.value.trim_ascii())
    }

    /// Makes the request, and adds to `summary` what the line has and lacks. The target's text is
    /// kept in `arena`, so that a line needs no allocation of its own.
    pub fn to_entry(
        &self,
        mapping: &Mapping,
        times: &mut TimeParser,
        arena: &mut BytesMut,
        summary: &mut Summary,
    ) -> Result<Entry, Unreadable> {
        if let Some(logger) = self.value(Part::Logger)
            && OTHER_LOGGERS.iter().any(|other| logger.starts_with(other))
        {
            return Err(Unreadable::NotAccess);
        }
        let logged = self.parts[Part::Time as usize].as_ref().ok_or(Unreadable::Time)?;
        let time = times.parse(logged.value.trim_ascii()).ok_or(Unreadable::Time)?;
        let (method, host, target) = self.request(arena).ok_or(Unreadable::Request)?;
        let logged_peer = self.value(Part::Peer).filter(|peer| !peer.starts_with(b"unix:"));
        let peer = match logged_peer {
            Some(peer) => Some(parse_address(peer).ok_or(Unreadable::Address)?),
            None => self.value(Part::ForwardedFor).and_then(parse_address),
        };
        let status = self.value(Part::Status).and_then(|code| StatusCode::from_bytes(code).ok());
        let (duration, is_envoy) = self.duration(summary)?.unzip();
        // Envoy logs when a request starts, whatever the field is called.
        let logs_start = logged.meaning == Meaning::Start || is_envoy == Some(true);
        // A time in whole seconds may be up to a second early already, so it is moved back only
        // by whole seconds. Otherwise every request would land in the second before its own.
        let before = match duration.filter(|_| !logs_start) {
            Some(duration) if time.whole_seconds => Duration::from_secs(duration.as_secs()),
            duration => duration.unwrap_or_default(),
        };

        summary.requests += 1;
        summary.in_whole_seconds += u64::from(time.whole_seconds);
        summary.without_address += u64::from(peer.is_none());
        summary.with_duration += u64::from(duration.is_some());
        summary.with_status += u64::from(status.is_some());
        summary.with_query += u64::from(target.query().is_some());
        let mut headers = self.headers(host, mapping, summary);
        // A list in the address's place is the forwarding header itself, and ends with the peer.
        if let Some(peer) = peer
            && logged_peer.is_some_and(|logged| !logged.contains(&b','))
        {
            self.append_hop(peer, &mut headers, mapping, summary);
        }
        Ok(Entry {
            start: time.nanos.saturating_sub(before.as_nanos() as u64),
            duration: duration.unwrap_or_default(),
            peer: peer.unwrap_or(Ipv4Addr::UNSPECIFIED.into()),
            method,
            target,
            status: status.unwrap_or(StatusCode::OK),
            headers,
        })
    }

    /// A proxy logs the `X-Forwarded-For` that it received, and passes it on with its peer appended.
    /// Envoy alone logs the header as it passes it on.
    fn append_hop(
        &self,
        peer: IpAddr,
        headers: &mut Vec<(HeaderName, HeaderValue)>,
        mapping: &Mapping,
        summary: &mut Summary,
    ) {
        if mapping.is_app_log || mapping.headers.iter().all(|it| it.name != X_FORWARDED_FOR) {
            return;
        }
        let hop = peer.to_string();
        match headers.iter_mut().rfind(|(name, _)| name == X_FORWARDED_FOR) {
            Some(_) if self.value(Part::PeerOfEnvoy).is_some() => {}
            Some((_, value)) => {
                *value = header_value("", &[value.as_bytes(), b", ", hop.as_bytes()].concat());
                summary.with_private_hop += u64::from(is_private(peer));
            }
            None => headers.push((X_FORWARDED_FOR, header_value("", hop.as_bytes()))),
        }
    }

    /// How long the request took, and whether that is in Envoy's field. A bare `duration` from another
    /// server is not used, since nothing tells its unit.
    fn duration(&self, summary: &mut Summary) -> Result<Option<(Duration, bool)>, Unreadable> {
        const SECOND: Duration = Duration::from_secs(1);
        let Some(found) = &self.parts[Part::Duration as usize] else { return Ok(None) };
        let (unit, is_envoy) = match found.meaning {
            Meaning::Unit(unit) => (unit, false),
            _ if self.value(Part::SignOfEnvoy).is_some() => (Duration::from_millis(1), true),
            _ if self.value(Part::SignOfCaddy).is_some() => (SECOND, false),
            _ => return Ok(None),
        };
        let text = found.value.trim_ascii();
        // Servers write seconds with a fraction, so a whole number is likely to be in a finer unit.
        if unit == SECOND && !found.is_from_flag && text != b"0" {
            match text.iter().all(u8::is_ascii_digit) {
                true if text.len() > 3 => return Err(Unreadable::DurationUnit),
                true => summary.whole_durations += 1,
                false => summary.fractional_durations += 1,
            }
        }
        Ok(parse_duration(text, unit).map(|duration| (duration, is_envoy)))
    }

    /// The method, the host if the target names one, and the path with its query.
    fn request(&self, arena: &mut BytesMut) -> Option<(Method, Option<&[u8]>, PathAndQuery)> {
        let (method, target) = match (self.value(Part::RequestLine), self.value(Part::Method)) {
            (Some(line), _) if let Some(halves) = split_request_line(line) => halves,
            (_, method) => (method?, self.value(Part::Target)?),
        };
        let method = Method::from_bytes(method).ok().filter(|method| method != "-")?;
        let (host, path) = split_host(target)?;
        let query = self.value(Part::Query).filter(|_| !path.contains(&b'?'));
        let query = query.map(|query| query.strip_prefix(b"?").unwrap_or(query));

        let length = path.len() + query.map_or(0, <[u8]>::len) + 2;
        let arena = match length > LONGEST_IN_ARENA {
            true => &mut BytesMut::with_capacity(length),
            false => arena,
        };
        if arena.capacity() < length {
            arena.reserve(16 * 1024);
        }
        let slash: &[u8] = if matches!(path, [] | [b'?', ..]) { b"/" } else { b"" };
        let query = query.into_iter().flat_map(|query| [b"?", query]);
        for piece in [slash, path].into_iter().chain(query) {
            percent_encode(piece, NOT_IN_URI)
                .for_each(|text| arena.extend_from_slice(text.as_bytes()));
        }
        Some((method, host, PathAndQuery::from_maybe_shared(arena.split().freeze()).ok()?))
    }

    fn headers(
        &self,
        host: Option<&[u8]>,
        mapping: &Mapping,
        summary: &mut Summary,
    ) -> Vec<(HeaderName, HeaderValue)> {
        let mut headers = Vec::new();
        for (index, wanted) in mapping.headers.iter().enumerate() {
            let found = self.headers.iter().filter(|(header, ..)| *header == index);
            let best = found.clone().map(|(_, found)| found.rank).min();
            let values = found.filter(|(_, found)| Some(found.rank) == best);
            let host = host.filter(|_| best.is_none() && wanted.name == header::HOST);
            let before = headers.len();
            for value in values.map(|(_, found)| &*found.value).chain(host) {
                headers.push((wanted.name.clone(), header_value(&wanted.prefix, value)));
            }
            summary.with_header[index] += u64::from(headers.len() > before);
        }
        headers
    }
}

/// The method and the target of `GET /a b HTTP/1.1`.
fn split_request_line(line: &[u8]) -> Option<(&[u8], &[u8])> {
    let (method, rest) = line.split_at(memchr(b' ', line)?);
    let version = memrchr(b' ', rest).filter(|&space| rest[space..].starts_with(b" HTTP/"));
    Some((method, rest[..version.unwrap_or(rest.len())].trim_ascii()))
}

/// Takes the host off a target such as `https://example.com:443/a`, which is how ALB logs them all.
fn split_host(target: &[u8]) -> Option<(Option<&[u8]>, &[u8])> {
    if matches!(target, [b'/', ..] | b"*") {
        return Some((None, target));
    }
    let rest = &target[memmem::find(target, b"://")? + 3..];
    let end = rest.iter().position(|byte| b"/?".contains(byte)).unwrap_or(rest.len());
    Some((Some(&rest[..end]), &rest[end..]))
}

/// Reads an address with or without a port. Of a list, it reads the last, which is the nearest hop.
pub fn parse_address(text: &[u8]) -> Option<IpAddr> {
    let last = text.rsplit(|&byte| byte == b',').next()?.trim_ascii();
    let text = str::from_utf8(last).ok()?;
    text.parse().ok().or_else(|| match text.parse::<SocketAddr>() {
        Ok(socket) => Some(socket.ip()),
        Err(_) => text.trim_matches(['[', ']']).split('%').next()?.parse().ok(),
    })
}

fn is_private(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(v4) => v4.is_private() || v4.is_loopback(),
        IpAddr::V6(v6) => v6.is_unique_local() || v6.is_loopback(),
    }
}

/// A header cannot hold control characters, so a value that has any is escaped.
fn header_value(prefix: &str, value: &[u8]) -> HeaderValue {
    let whole = [prefix.as_bytes(), value].concat();
    HeaderValue::from_bytes(&whole).unwrap_or_else(|_| {
        HeaderValue::try_from(whole.escape_ascii().to_string()).expect("escapes are printable")
    })
}
