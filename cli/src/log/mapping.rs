//! Which field of a log holds which part of a request.

use std::{str::FromStr, time::Duration};

use ahash::HashMap;
use anyhow::{Context, bail};
use http::{HeaderName, header};
use smallvec::SmallVec;
use tower_quota::KeySource;

/// A part of a request that every format is searched for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Part {
    Time,
    Peer,
    /// Stands in for the peer in a log that has none, such as Envoy's default.
    ForwardedFor,
    RequestLine,
    Method,
    Target,
    Query,
    Status,
    /// A field by which a line is known to be Envoy's.
    SignOfEnvoy,
    /// The peer under a name that only Envoy uses. Logs of other servers may have a `SignOfEnvoy` too.
    PeerOfEnvoy,
    /// A field by which a line is known to be Caddy's.
    SignOfCaddy,
    /// The part of Caddy that wrote the line.
    Logger,
    Duration,
}

impl Part {
    pub const COUNT: usize = Self::Duration as usize + 1;
}

/// How to understand the value of a time or a duration.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Meaning {
    Plain,
    /// The time at which the request arrived. A plain time is when its response ended.
    Start,
    /// A duration in this unit.
    Unit(Duration),
    /// The field `duration`, which Envoy writes in milliseconds and Caddy in seconds.
    UnitOfServer,
}

const SECONDS: Meaning = Meaning::Unit(Duration::from_secs(1));
const MILLIS: Meaning = Meaning::Unit(Duration::from_millis(1));
const MICROS: Meaning = Meaning::Unit(Duration::from_micros(1));
const NANOS: Meaning = Meaning::Unit(Duration::from_nanos(1));

/// The name that `--field` gives each part, if it can name it, and the fields that hold it by default. Where a line
/// has several fields for one part, the first in this table is used.
const PARTS: [(&str, Part, Meaning, &[&str]); 18] = [
    ("start", Part::Time, Meaning::Start, &["start_time", "request_creation_time"]),
    (
        "time",
        Part::Time,
        Meaning::Plain,
        &["msec", "ts", "time_iso8601", "time", "timestamp", "@timestamp", "time_local"],
    ),
    (
        "ip",
        Part::Peer,
        Meaning::Plain,
        &[
            "remote_addr",
            "request.remote_ip",
            "request.remote_addr",
            "request.client_ip",
            "downstream_remote_address",
            "downstream_remote_address_without_port",
            "downstream_direct_remote_address",
            "remote_ip",
            "remote_address",
            "client_ip",
            "ip",
        ],
    ),
    ("", Part::ForwardedFor, Meaning::Plain, &["x_forwarded_for", "http_x_forwarded_for"]),
    ("request", Part::RequestLine, Meaning::Plain, &["request"]),
    ("method", Part::Method, Meaning::Plain, &["request.method", "request_method", "method"]),
    (
        "path",
        Part::Target,
        Meaning::Plain,
        &[
            "request.uri",
            "request_uri",
            "x_envoy_origin_path",
            "x_envoy_original_path",
            "path",
            "uri",
            "url",
            "request_path",
        ],
    ),
    (
        "query",
        Part::Query,
        Meaning::Plain,
        &["args", "query_string", "request_query", "querystring", "query"],
    ),
    ("status", Part::Status, Meaning::Plain, &["status", "response_code", "status_code"]),
    ("", Part::SignOfEnvoy, Meaning::Plain, &["start_time", "response_code", "response_flags"]),
    (
        "",
        Part::PeerOfEnvoy,
        Meaning::Plain,
        &[
            "downstream_remote_address",
            "downstream_remote_address_without_port",
            "downstream_direct_remote_address",
        ],
    ),
    ("", Part::SignOfCaddy, Meaning::Plain, &["ts", "request.uri"]),
    ("", Part::Logger, Meaning::Plain, &["logger"]),
    ("duration", Part::Duration, SECONDS, &["request_time", "rt", "target_processing_time"]),
    ("duration_ms", Part::Duration, MILLIS, &["duration_ms"]),
    ("duration_us", Part::Duration, MICROS, &["duration_us"]),
    ("duration_ns", Part::Duration, NANOS, &["duration_ns"]),
    ("", Part::Duration, Meaning::UnitOfServer, &["duration"]),
];

/// What a field's value is used for. Of several fields with one use, the lowest `rank` counts.
#[derive(Debug, Clone, Copy)]
pub enum Role {
    Part { part: Part, meaning: Meaning, rank: usize, is_from_flag: bool },
    Header { index: usize, rank: usize },
}

/// What is wanted from one field. A JSON object that only has wanted fields inside has no roles.
pub type Field = SmallVec<[Role; 2]>;

/// A header that is filled from the log, so that the layer finds a key source in it.
#[derive(Debug)]
pub struct Header {
    /// The key source, as a rules file writes it.
    pub source: String,
    pub name: HeaderName,
    /// What goes before the logged value, such as `sid=` for a field that holds one cookie.
    pub prefix: String,
}

/// One `--field TARGET=FIELD`.
#[derive(Debug, Clone)]
pub struct FieldFlag {
    target: String,
    field: String,
}

impl FromStr for FieldFlag {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (target, field) = text
            .split_once('=')
            .map(|(target, field)| (target.trim(), field.trim().trim_start_matches('$')))
            .filter(|(target, field)| !target.is_empty() && !field.is_empty())
            .context("write it as TARGET=FIELD, such as header:x-api-key=api_key")?;
        let target = match part_named(target) {
            Some(_) => target.to_owned(),
            None if target.eq_ignore_ascii_case("header:host") => "host".to_owned(),
            None => target.parse::<KeySource>()?.to_string(),
        };
        Ok(Self { target, field: normal_name(field) })
    }
}

fn part_named(target: &str) -> Option<(Part, Meaning)> {
    PARTS.iter().find(|(name, ..)| *name == target).map(|&(_, part, meaning, _)| (part, meaning))
}

/// Field names are compared in lower case, with `_` for `-`.
pub fn normal_byte(byte: u8) -> u8 {
    if byte == b'-' { b'_' } else { byte.to_ascii_lowercase() }
}

fn normal_name(name: &str) -> String {
    String::from_utf8_lossy(&name.bytes().map(normal_byte).collect::<Vec<_>>()).into()
}

/// The header that carries the value of the extractor `name` from the log to the layer.
pub fn extractor_header(name: &str) -> String {
    let hex: String = name.bytes().map(|byte| format!("{byte:02x}")).collect();
    format!("extractor-{hex}")
}

/// The fields that are read from each line.
#[derive(Debug, Default)]
pub struct Mapping {
    fields: HashMap<Vec<u8>, Field>,
    pub headers: Vec<Header>,
    /// Whether the logs are the application's own, and not those of a proxy in front of it.
    pub is_app_log: bool,
}

impl Mapping {
    /// Looks for the parts of a request and for `sources`, in the usual fields or in those of `flags`.
    pub fn new(
        sources: &[KeySource],
        flags: &[FieldFlag],
        is_app_log: bool,
    ) -> anyhow::Result<Self> {
        let mut mapping = Self { is_app_log, ..Self::default() };
        mapping.add_parts(flags);
        for source in sources {
            mapping.add_source(source, flags)?;
        }
        for FieldFlag { target, .. } in flags {
            if part_named(target).is_none() && !mapping.fills(target) {
                let parts = PARTS.iter().map(|(name, ..)| *name).filter(|name| !name.is_empty());
                bail!(
                    "--field names {target:?}, which no rule reads. Write TARGET=FIELD, where the \
                     target is a key source of the rules or one of: {}",
                    parts.collect::<Vec<_>>().join(", ")
                );
            }
        }
        Ok(mapping)
    }

    /// What is wanted from the field with this normalised name.
    pub fn field(&self, name: &[u8]) -> Option<&Field> {
        self.fields.get(name)
    }

    /// Whether a header is filled for the key source that a rules file writes as `source`.
    fn fills(&self, source: &str) -> bool {
        self.headers.iter().any(|header| header.source == source)
    }

    fn add(&mut self, name: &str, role: Role) {
        for (end, _) in name.match_indices('.') {
            self.fields.entry(name[..end].into()).or_default();
        }
        self.fields.entry(name.into()).or_default().push(role);
    }

    /// A flag's field comes first. The usual fields still serve the lines that lack it, so that logs
    /// of several formats can be read together.
    fn add_parts(&mut self, flags: &[FieldFlag]) {
        let given = flags.iter().filter_map(|flag| Some((part_named(&flag.target)?, &*flag.field)));
        let usual = PARTS.iter().flat_map(|&(_, part, meaning, names)| {
            names.iter().map(move |&name| ((part, meaning), name))
        });
        let from_flags = given.clone().count();
        for (rank, ((part, meaning), name)) in given.chain(usual).enumerate() {
            self.add(name, Role::Part { part, meaning, rank, is_from_flag: rank < from_flags });
        }
    }

    fn add_source(&mut self, source: &KeySource, flags: &[FieldFlag]) -> anyhow::Result<()> {
        let text = source.to_string();
        if let Some(extractor) = source.extractor_name() {
            let name = extractor_header(extractor).try_into()?;
            self.add_header(text, name, "", [normal_name(extractor)], flags);
        } else if let Some(name) = source.header_name() {
            // A field may hold just the cookie or the token, without the rest of its header.
            if let Some(cookie) = text.strip_prefix("cookie:") {
                let usual = [format!("cookie_{}", normal_name(cookie))];
                self.add_header(text.clone(), name.clone(), &format!("{cookie}="), usual, flags);
            } else if text == "bearer" {
                self.add_header(text, name.clone(), "Bearer ", [], flags);
            }
            self.add_header(header_source(name), name.clone(), "", usual_fields(name), flags);
        }
        Ok(())
    }

    fn add_header(
        &mut self,
        source: String,
        name: HeaderName,
        prefix: &str,
        usual: impl IntoIterator<Item = String>,
        flags: &[FieldFlag],
    ) {
        if self.fills(&source) {
            return;
        }
        let given = flags.iter().filter(|flag| flag.target == source);
        for (rank, field) in given.map(|flag| flag.field.clone()).chain(usual).enumerate() {
            self.add(&field, Role::Header { index: self.headers.len(), rank });
        }
        self.headers.push(Header { source, name, prefix: prefix.into() });
    }
}

/// The key source that reads all of the header `name`.
pub fn header_source(name: &HeaderName) -> String {
    if name == header::HOST { "host".into() } else { format!("header:{name}") }
}

/// Where nginx, Envoy and Caddy log a header.
fn usual_fields(header: &HeaderName) -> Vec<String> {
    let name = normal_name(header.as_str());
    let mut fields: Vec<_> =
        ["http_", "", "request.headers."].iter().map(|prefix| format!("{prefix}{name}")).collect();
    if header == header::HOST {
        fields.extend(
            ["authority", ":authority", "request.host", "vhost", "server_name"].map(String::from),
        );
    }
    fields
}
