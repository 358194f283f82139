//! One log file, or standard input, read line by line.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::Path,
};

use anyhow::{Context, bail};
use bytes::BytesMut;
use flate2::bufread::MultiGzDecoder;
use indicatif::ProgressBar;
use memchr::memchr2;

use super::{
    columns::Splitter,
    entry::Entry,
    json,
    line::Line,
    mapping::Mapping,
    summary::{Summary, Unreadable},
    time::TimeParser,
};
use crate::terminal::printable;

const MAX_LINE: usize = 1 << 20;
const BUFFER: usize = 64 * 1024;
const GZIP_MAGIC: u8 = 0x1f;
const BOM: &[u8] = b"\xef\xbb\xbf";

pub const FORMATS: &str = "The formats are: common and combined (nginx, Apache, ingress-nginx, \
                           Traefik), Envoy's text, AWS ALB, and JSON lines (Caddy, Envoy, nginx with \
                           escape=json), in UTF-8, plain or gzipped. --field names the fields of \
                           other JSON.";

/// Turns lines of any format into requests. Each line is judged alone, so a log may change format.
pub struct Parser<'m> {
    mapping: &'m Mapping,
    splitter: Splitter<'m>,
    times: TimeParser,
    arena: BytesMut,
    pub summary: Summary,
}

impl<'m> Parser<'m> {
    pub fn new(mapping: &'m Mapping) -> Self {
        let (splitter, summary) = (Splitter::new(mapping), Summary::new(mapping));
        Self { mapping, splitter, times: TimeParser::default(), arena: BytesMut::new(), summary }
    }

    fn parse(&mut self, text: &[u8]) -> Result<Entry, Unreadable> {
        let utf8;
        let mut line = Line::default();
        if text.starts_with(b"{") {
            utf8 = str::from_utf8(text).map_or_else(|_| String::from_utf8_lossy(text), Into::into);
            json::split(&utf8, self.mapping, &mut line)?;
        } else {
            self.splitter.split(text, &mut line)?;
        }
        line.to_entry(self.mapping, &mut self.times, &mut self.arena, &mut self.summary)
    }
}

pub struct LogFile {
    name: String,
    reader: Box<dyn BufRead>,
    buffer: Vec<u8>,
    lines_read: u64,
    /// Whether a line has shown that this is an access log in a known format.
    is_understood: bool,
    first_unreadable: Option<(u64, Unreadable)>,
}

pub fn is_stdin(path: &Path) -> bool {
    path == "-"
}

/// What the report calls the log at `path`.
pub fn display_name(path: &Path) -> String {
    if is_stdin(path) { "standard input".into() } else { printable(&path.to_string_lossy()) }
}

impl LogFile {
    /// Opens `path`. The bytes that are read from it advance `progress`.
    pub fn open(path: &Path, progress: &ProgressBar) -> anyhow::Result<Self> {
        let name = display_name(path);
        let open = || -> io::Result<Box<dyn BufRead>> {
            let bytes: Box<dyn Read> =
                if is_stdin(path) { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
            let mut reader = BufReader::with_capacity(BUFFER, progress.wrap_read(bytes));
            Ok(match reader.fill_buf()?.first() {
                Some(&GZIP_MAGIC) => {
                    Box::new(BufReader::with_capacity(BUFFER, MultiGzDecoder::new(reader)))
                }
                _ => Box::new(reader),
            })
        };
        let reader = open().with_context(|| format!("cannot read {name}"))?;
        let buffer = Vec::new();
        Ok(Self {
            name,
            reader,
            buffer,
            lines_read: 0,
            is_understood: false,
            first_unreadable: None,
        })
    }

    /// The next request, or `None` at the end. Unreadable lines on the way go to the parser's summary.
    ///
    /// # Errors
    /// If the file cannot be read, or ends with lines but without a readable one.
    pub fn next(&mut self, parser: &mut Parser<'_>) -> anyhow::Result<Option<Entry>> {
        while self.read_line().with_context(|| format!("cannot read {}", self.name))? {
            let is_whole = self.buffer.len() < MAX_LINE;
            let text = self.buffer.strip_prefix(BOM).unwrap_or(&self.buffer).trim_ascii();
            if text.is_empty() && is_whole {
                continue;
            }
            match if is_whole { parser.parse(text) } else { Err(Unreadable::TooLong) } {
                Ok(entry) => {
                    self.is_understood = true;
                    return Ok(Some(entry));
                }
                Err(cause) => {
                    // ALB starts a file every five minutes, and one may hold nothing but redirects.
                    self.is_understood |= cause == Unreadable::NotForwarded;
                    // Caddy's own messages come first in its output, and would hide the real cause.
                    if self.first_unreadable.is_none_or(|(_, first)| {
                        cause == Unreadable::DurationUnit && first != cause
                    }) {
                        self.first_unreadable = Some((self.lines_read, cause));
                    }
                    parser.summary.add_unreadable(cause, &self.name, self.lines_read, text);
                }
            }
        }
        if let Some((line, cause)) = self.first_unreadable.filter(|_| !self.is_understood) {
            bail!(
                "{} has no readable line (line {line}: {}).\n{FORMATS}",
                self.name,
                cause.as_str()
            );
        }
        Ok(None)
    }

    /// Reads a line into the buffer, and returns whether there was one. Servers escape a CR inside a
    /// field, so a bare one ends a line. Of a line that is too long, the end is dropped.
    fn read_line(&mut self) -> io::Result<bool> {
        self.buffer.clear();
        self.lines_read += 1;
        loop {
            let available = self.reader.fill_buf()?;
            let end = memchr2(b'\n', b'\r', available);
            let (length, ending) = (end.unwrap_or(available.len()), end.map(|end| available[end]));
            self.buffer.extend_from_slice(&available[..length.min(MAX_LINE - self.buffer.len())]);
            self.reader.consume(length + usize::from(end.is_some()));
            if ending == Some(b'\r') && self.reader.fill_buf()?.starts_with(b"\n") {
                self.reader.consume(1);
            }
            if end.is_some() || length == 0 {
                return Ok(end.is_some() || !self.buffer.is_empty());
            }
        }
    }
}
