//! Stores and limiters as most of these tests want them.

use std::time::Duration;

use tower_quota::{
    Algorithm, Limiter, LimiterBuilder, ManualClock, OnStoreError, Quota, RedisStore,
    RedisStoreBuilder,
};

pub use crate::support::limiter::*;
use crate::support::redis::Redis;

pub const SECOND: Duration = Duration::from_secs(1);

/// A deadline that a loaded machine does not miss.
pub fn patient(url: &str) -> RedisStoreBuilder {
    RedisStore::builder(url).deadline(20 * SECOND)
}

pub fn store(url: &str) -> RedisStore {
    patient(url).open().unwrap()
}

/// Under `deny`, whatever passes was decided by Redis.
pub fn strict(name: &str, quota: Quota, store: &RedisStore) -> LimiterBuilder {
    Limiter::builder(name).limit(quota).on_store_error(OnStoreError::Deny).store(store.clone())
}

/// A Redis that counts by a manual clock.
pub struct Rig {
    pub redis: Redis,
    pub clock: ManualClock,
}

impl Rig {
    pub fn new() -> Self {
        Self { redis: Redis::start(), clock: ManualClock::new() }
    }

    pub fn store(&self) -> RedisStore {
        patient(&self.redis.url()).clock(self.clock.clone()).open().unwrap()
    }

    /// A node with a store of its own.
    pub fn builder(&self, algorithm: Algorithm, quota: Quota) -> LimiterBuilder {
        strict("api", quota, &self.store()).algorithm(algorithm).clock(self.clock.clone())
    }

    pub fn node(&self, algorithm: Algorithm, quota: Quota) -> Limiter {
        self.builder(algorithm, quota).build().unwrap()
    }
}

/// The names of the keys that hold counts, in order.
pub fn keys(redis: &Redis) -> Vec<String> {
    let mut keys: Vec<String> = redis.run(&["KEYS", "*"]);
    keys.retain(|key| !key.ends_with(":v1nodes") && !key.contains(":v1probe:"));
    keys.sort();
    keys
}
