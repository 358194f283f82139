//! The hops in a forwarding header. They are read from the right, since the client writes the left end.

use http::{HeaderMap, HeaderName};

use crate::key::Network;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Syntax {
    /// Addresses between commas, as in `X-Forwarded-For`.
    List,
    /// The `Forwarded` header of RFC 7239.
    Standard,
    /// CloudFront's `address:port`, which has no brackets round IPv6.
    AlwaysPort,
}

/// The header that trusted proxies write.
#[derive(Debug)]
pub(super) struct ForwardedHeader {
    pub name: HeaderName,
    syntax: Syntax,
}

impl ForwardedHeader {
    pub(super) fn new(name: HeaderName) -> Self {
        let syntax = match name.as_str() {
            "forwarded" => Syntax::Standard,
            "cloudfront-viewer-address" => Syntax::AlwaysPort,
            _ => Syntax::List,
        };
        Self { name, syntax }
    }

    pub(super) fn is_in(&self, headers: &HeaderMap) -> bool {
        headers.keys().any(|name| name == self.name)
    }

    /// Reads hops, nearest first, until one is not `trusted` or cannot be read. Returns the last that
    /// it has read.
    #[inline(always)]
    pub(super) fn walk(
        &self,
        headers: &HeaderMap,
        mut trusted: impl FnMut(Network) -> bool,
    ) -> Option<Network> {
        let mut last = None;
        for line in headers.get_all(&self.name).into_iter().rev() {
            let mut rest = line.as_bytes();
            while let Some(hop) = self.pop_hop(&mut rest) {
                let Some(hop) = hop else { return last };
                last = Some(hop);
                if !trusted(hop) {
                    return last;
                }
            }
        }
        last
    }

    /// Takes the last hop off `line`. The inner `None` is a hop that cannot be read.
    #[inline(always)]
    fn pop_hop(&self, line: &mut &[u8]) -> Option<Option<Network>> {
        if self.syntax == Syntax::List
            && let Some(address) = pop_ipv4(line)
        {
            return Some(Some(Network::v4(address)));
        }
        self.parse_hop(line)
    }

    #[inline(never)]
    fn parse_hop(&self, line: &mut &[u8]) -> Option<Option<Network>> {
        let element = pop_piece(line, b',')?;
        Some(match self.syntax {
            Syntax::List => address(element),
            Syntax::Standard => value_of_for(element).and_then(address),
            Syntax::AlwaysPort => element.rsplitn(2, |&byte| byte == b':').nth(1).and_then(address),
        })
    }
}

/// Takes a bare IPv4 address off the end of a list. Nearly every hop is one, and finding the comma and
/// then calling the standard parser takes several times as long.
#[inline(always)]
fn pop_ipv4(line: &mut &[u8]) -> Option<u32> {
    let (mut rest, mut address) = (*line, 0);
    for shift in [0, 8, 16, 24] {
        // The number of digits is as good as random, so it is worked out with no branch.
        let digit = |back: usize| {
            u32::from(rest.get(rest.len().wrapping_sub(back)).unwrap_or(&0).wrapping_sub(b'0'))
        };
        let (ones, tens, hundreds) = (digit(1), digit(2), digit(3));
        let has_tens = u32::from(tens < 10);
        let has_hundreds = has_tens & u32::from(hundreds < 10);
        let octet = ones + 10 * tens * has_tens + 100 * hundreds * has_hundreds;
        // The least that has no leading zero.
        let least = 10 * has_tens + 90 * has_hundreds;
        if (ones > 9) | (octet < least) | (octet > 255) {
            return None;
        }
        address |= octet << shift;
        let before = &rest[..rest.len() - (1 + has_tens + has_hundreds) as usize];
        rest = if shift < 24 { before.strip_suffix(b".")? } else { before.trim_ascii_end() };
    }
    *line = if rest.is_empty() { rest } else { rest.strip_suffix(b",")? };
    Some(address)
}

/// Takes the last piece that is not empty off `text`. A separator in quotes does not end a piece.
fn pop_piece<'a>(text: &mut &'a [u8], separator: u8) -> Option<&'a [u8]> {
    while !text.is_empty() {
        let (whole, mut quoted) = (*text, false);
        let start = (0..whole.len()).rev().find(|&at| {
            let escaped =
                || whole[..at].iter().rev().take_while(|&&byte| byte == b'\\').count() % 2 == 1;
            quoted ^= whole[at] == b'"' && !(quoted && escaped());
            whole[at] == separator && !quoted
        });
        *text = &whole[..start.unwrap_or(0)];
        let piece = whole[start.map_or(0, |at| at + 1)..].trim_ascii();
        if !piece.is_empty() {
            return Some(piece);
        }
    }
    None
}

fn value_of_for(mut element: &[u8]) -> Option<&[u8]> {
    std::iter::from_fn(|| pop_piece(&mut element, b';')).find_map(|pair| {
        let (name, value) = pair.split_at_checked(4)?;
        name.eq_ignore_ascii_case(b"for=").then_some(value)
    })
}

/// An address, perhaps in quotes or brackets, and perhaps with a port or a zone.
fn address(hop: &[u8]) -> Option<Network> {
    let hop = str::from_utf8(hop).ok()?;
    let hop = hop.strip_prefix('"').and_then(|hop| hop.strip_suffix('"')).unwrap_or(hop);
    let host = match hop.strip_prefix('[') {
        Some(bracketed) => bracketed.split_once(']')?.0,
        None => hop
            .split_once(':')
            .filter(|(_, port)| !port.contains(':'))
            .map_or(hop, |(host, _)| host),
    };
    host.split('%').next()?.parse().ok().map(Network::new)
}
