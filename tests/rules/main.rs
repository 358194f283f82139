//! The rules file, reloading, and what an operator sees.

#[path = "../support/mod.rs"]
mod support;

mod block;
mod count;
mod documents;
mod errors;
mod fields;
mod links;
mod metrics;
mod observe;
mod plans;
mod reload;
mod server;
mod site;
mod sources;
