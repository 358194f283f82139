//! The one request path: its wait queue and its guard, through the layer, `keyed` and `Limiter`.

#[path = "../core/setup.rs"]
#[allow(dead_code)]
mod setup;
#[path = "../support/mod.rs"]
mod support;

mod guard;
mod model;
mod patience;
mod queue;
