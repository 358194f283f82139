//! Every store against the same suites, and what is particular to each.

mod backend;
mod blocks;
mod child;
mod common;
mod conformance;
mod counting;
mod plans;
mod postgres;
mod postgres_setups;
mod quorum;
mod slots;
mod sqlite;
mod sqlite_files;
#[path = "../support/mod.rs"]
mod support;
mod urls;
