//! The layer and the limiter on one server, as their users meet them.

#[path = "../support/mod.rs"]
mod support;

mod address;
mod algorithms;
mod drain;
mod extractors;
mod fields;
mod floors;
mod grpc;
mod keyed;
mod keys;
mod limiter;
mod paths;
mod properties;
mod quota;
mod refunds;
mod refusals;
mod servers;
mod setup;
mod table;
mod verdict;
mod waiting;
