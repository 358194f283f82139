//! The Tower glue.

mod active_rules;
mod admission;
mod body;
mod builder;
mod charges;
mod deciding;
mod drain;
mod future;
mod handle;
mod hold;
mod keyed;
#[allow(clippy::module_inception)]
mod layer;
mod refuse;
mod registry;
mod service;
mod shared;
mod state;
mod upgrade;

pub use self::{
    body::ResponseBody,
    builder::RateLimitLayerBuilder,
    charges::Charges,
    future::ResponseFuture,
    handle::Handle,
    keyed::{Keyed, KeyedError, KeyedFuture},
    layer::RateLimitLayer,
    service::{Http, RateLimit},
    upgrade::InFlightSlot,
};
