//! What the logs had and lacked, for the report to say.

use std::collections::BTreeMap;

use serde::Serialize;
use tower_quota::KeySource;

use super::mapping::{Mapping, header_source};
use crate::terminal::printable;

/// How many unreadable lines are kept to be shown, for each cause.
const EXAMPLES: usize = 3;
/// How much of such a line is kept, in bytes.
const EXAMPLE_LENGTH: usize = 200;

/// Why a line gives no request.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unreadable {
    Format,
    Json,
    Time,
    Address,
    Request,
    TooLong,
    DurationUnit,
    NotAccess,
    NotForwarded,
}

impl Unreadable {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Format => "not in a known format, or cut short",
            Self::Json => "not valid JSON",
            Self::Time => "no time with a zone offset",
            Self::Address => "the client is not an IP address",
            Self::Request => "no method and path, so no application saw a request",
            Self::TooLong => "longer than 1 MB",
            Self::DurationUnit => {
                "the duration does not look like seconds; give its unit with \
                 --field duration_ns=FIELD, duration_us, duration_ms or duration"
            }
            Self::NotAccess => "one of Caddy's own messages, and no part of its access log",
            Self::NotForwarded => "the load balancer answered it, so no application saw a request",
        }
    }
}

/// The lines that are unreadable for one cause.
#[derive(Debug, Clone, Serialize)]
pub struct UnreadableLines {
    pub cause: &'static str,
    pub count: u64,
    pub examples: Vec<Example>,
}

#[derive(Debug, Clone, Serialize)]
pub struct Example {
    pub file: String,
    pub line: u64,
    pub text: String,
}

/// Counts of lines. All but `unreadable` count the lines that gave a request.
#[derive(Debug, Default)]
pub struct Summary {
    pub requests: u64,
    pub in_whole_seconds: u64,
    pub without_address: u64,
    pub with_duration: u64,
    /// Durations that were taken for seconds with no flag to say so: whole numbers above 0, and others.
    pub whole_durations: u64,
    pub fractional_durations: u64,
    pub with_status: u64,
    pub with_query: u64,
    /// Lines on which a private address was appended to a logged `X-Forwarded-For`.
    pub with_private_hop: u64,
    /// One count for each header of the mapping.
    pub with_header: Vec<u64>,
    /// Lines that came too far out of order to be put in their place.
    pub late: u64,
    pub unreadable: BTreeMap<Unreadable, UnreadableLines>,
}

impl Summary {
    pub fn new(mapping: &Mapping) -> Self {
        Self { with_header: vec![0; mapping.headers.len()], ..Self::default() }
    }

    pub fn add_unreadable(&mut self, cause: Unreadable, file: &str, line: u64, text: &[u8]) {
        let none = || UnreadableLines { cause: cause.as_str(), count: 0, examples: Vec::new() };
        let lines = self.unreadable.entry(cause).or_insert_with(none);
        lines.count += 1;
        if lines.examples.len() < EXAMPLES {
            let text = printable(&String::from_utf8_lossy(&text[..text.len().min(EXAMPLE_LENGTH)]));
            lines.examples.push(Example { file: file.into(), line, text });
        }
    }

    pub fn unreadable_count(&self) -> u64 {
        self.unreadable.values().map(|lines| lines.count).sum()
    }

    /// Whether `source` has to come from a field of its own, and no line had that field.
    pub fn lacks(&self, source: &KeySource, mapping: &Mapping) -> bool {
        if source.to_string().starts_with("query:") {
            return self.with_query == 0;
        }
        let names = [Some(source.to_string()), source.header_name().map(header_source)];
        let counts = mapping.headers.iter().zip(&self.with_header);
        let counts =
            counts.filter(|(header, _)| names.iter().flatten().any(|n| *n == header.source));
        counts.map(|(_, &count)| count).max() == Some(0)
    }
}
