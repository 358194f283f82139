//! The layer's defaults at their edges, its one shape of refusal, and its routes.

#[path = "../core/setup.rs"]
#[allow(dead_code)]
mod setup;
#[path = "../rules/site.rs"]
#[allow(dead_code, unused_imports, unused_macros)]
mod site;
#[path = "../support/mod.rs"]
mod support;

mod body_keys;
mod fields;
mod protocols;
mod quotas;
mod refusals;
mod reloads;
