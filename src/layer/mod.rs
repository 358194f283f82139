//! The Tower glue.

mod active_rules;
mod admission;
mod body;
mod builder;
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
mod upgrade;
mod waiting;

pub use self::{
    body::ResponseBody,
    builder::RateLimitLayerBuilder,
    future::ResponseFuture,
    handle::Handle,
    keyed::{Keyed, KeyedError, KeyedFuture},
    layer::RateLimitLayer,
    service::{Http, RateLimit},
    upgrade::InFlightSlot,
};
