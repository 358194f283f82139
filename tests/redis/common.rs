//! Stores and limiters as most of these tests want them.

use std::time::Duration;

use futures_util::future::join_all;
use tower_quota::{
    Algorithm, Key, Limiter, LimiterBuilder, ManualClock, OnStoreError, Quota, Reason, RedisStore,
    RedisStoreBuilder,
};

use crate::support::{eventually, redis::Redis};

pub const SECOND: Duration = Duration::from_secs(1);

/// The algorithms that admit a whole limit at once; a leaky bucket spaces it out.
pub const AT_ONCE: [Algorithm; 4] = [
    Algorithm::TokenBucket,
    Algorithm::FixedWindow,
    Algorithm::SlidingWindow,
    Algorithm::SlidingLog,
];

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

/// Why `key` is refused, if it is.
pub async fn reason(limiter: &Limiter, key: impl Into<Key>) -> Option<Reason> {
    limiter.check(key).await.err().map(|refusal| refusal.reason())
}

/// How many of `count` checks that start together pass.
pub async fn admitted(limiter: &Limiter, key: &str, count: usize) -> usize {
    let reasons = join_all((0..count).map(|_| reason(limiter, key))).await;
    reasons.iter().filter(|reason| reason.is_none()).count()
}

/// Waits until Redis decides for a [`strict`] limiter. It charges nothing.
pub async fn reaches_redis(limiter: &Limiter) {
    eventually("Redis to decide", async || limiter.check_n("probe", 0).await.is_ok()).await;
}

/// The names of the keys that hold counts, in order.
pub fn keys(redis: &Redis) -> Vec<String> {
    let mut keys: Vec<String> = redis.run(&["KEYS", "*"]);
    keys.retain(|key| !key.ends_with(":v1nodes") && !key.contains(":v1probe:"));
    keys.sort();
    keys
}
