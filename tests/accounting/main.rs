//! No charge is lost or invented, whatever the store does.

#[path = "../rules/site.rs"]
#[allow(dead_code, unused_imports, unused_macros)]
mod site;
#[path = "../support/mod.rs"]
mod support;

mod blocks;
mod database;
mod latency;
mod node;
mod outages;
mod quotas;
mod stored;
