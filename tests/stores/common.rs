//! Limiters as most of these tests want them.

use std::time::Duration;

use tower_quota::{Algorithm, Limiter, LimiterBuilder, OnStoreError, Quota, Store};

pub use crate::support::limiter::*;
use crate::support::{eventually, stores::Rig};

pub const SECOND: Duration = Duration::from_secs(1);
pub const MINUTE: Duration = Duration::from_secs(60);

/// Under `deny`, whatever passes was decided by the store.
pub fn strict(store: impl Store) -> LimiterBuilder {
    Limiter::builder("api").on_store_error(OnStoreError::Deny).store(store)
}

/// A node with a store of its own, on the rig's clock.
pub fn builder(rig: &Rig) -> LimiterBuilder {
    strict(rig.store()).clock(rig.clock.clone())
}

pub fn node(rig: &Rig, algorithm: Algorithm, quota: Quota) -> Limiter {
    builder(rig).algorithm(algorithm).limit(quota).build().unwrap()
}

/// A quota of 100 that does not refill while a test runs in real time.
pub fn hundred(store: impl Store) -> Limiter {
    let quota = Quota::per_month(100);
    strict(store).algorithm(Algorithm::TokenBucket).limit(quota).build().unwrap()
}

pub async fn has_left(limiter: &Limiter, key: &str, left: u64) {
    let what = format!("{key} to have {left} left");
    eventually(&what, async || limiter.peek(key).await.remaining() == left).await;
}
