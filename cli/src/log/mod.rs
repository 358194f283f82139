//! Reads access logs into one stream of requests in the order of their arrival.

mod columns;
mod entry;
mod file;
mod json;
mod layouts;
mod line;
mod mapping;
mod merge;
mod sorter;
mod summary;
mod time;

pub use self::{
    entry::Entry,
    line::X_FORWARDED_FOR,
    mapping::{Mapping, extractor_header},
    merge::{LogOptions, read},
    sorter::Batch,
    summary::{Summary, UnreadableLines},
    time::{SECOND, timestamp},
};
