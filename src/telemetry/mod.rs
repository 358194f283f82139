//! The crate's metrics, and the throttle for its log. Without the `metrics` feature, metrics compile to nothing.
//!
//! A recorder may be installed late, or drop a series that is idle. So a series is looked up in the
//! recorder each time that it is used. Code that runs for each request keeps the handles for a second.

mod names;
#[cfg(not(feature = "metrics"))]
mod off;
#[cfg(feature = "metrics")]
mod series;
mod throttle;

#[cfg(not(feature = "metrics"))]
pub(crate) use self::off::*;
#[cfg(feature = "metrics")]
pub(crate) use self::series::*;
pub(crate) use self::{
    names::*,
    throttle::{Throttle, WARN_EVERY},
};

/// Whether metrics are compiled in, for callers that would have to work to get a value.
pub(crate) const ENABLED: bool = cfg!(feature = "metrics");
