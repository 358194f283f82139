//! One logged request.

use std::{net::IpAddr, time::Duration};

use http::{HeaderName, HeaderValue, Method, StatusCode, uri::PathAndQuery};

/// What a log tells of one request, whatever its format.
#[derive(Debug, Clone)]
pub struct Entry {
    /// When the request arrived, in nanoseconds since the Unix epoch.
    pub start: u64,
    /// How long it took to answer. Zero if the log does not say.
    pub duration: Duration,
    /// The socket's peer. The layer finds the client from it and from the headers.
    pub peer: IpAddr,
    pub method: Method,
    pub target: PathAndQuery,
    pub status: StatusCode,
    /// Only the headers that the rules read, and those that carry the extractors' values.
    pub headers: Vec<(HeaderName, HeaderValue)>,
}

impl Entry {
    /// About how much memory the entry takes, in bytes.
    pub fn size(&self) -> usize {
        let header = |header: &(HeaderName, HeaderValue)| size_of_val(header) + header.1.len();
        let text = self.method.as_str().len() + self.target.as_str().len();
        size_of::<Self>() + text + self.headers.iter().map(header).sum::<usize>()
    }
}
