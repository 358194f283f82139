//! Every metric that the crate emits. Without the `metrics` feature these calls compile to nothing.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use crate::clock::{Clock, SECOND};

/// A metric's name and its help text.
#[derive(Debug, Clone, Copy, PartialEq)]
#[cfg_attr(not(feature = "metrics"), allow(dead_code))]
pub(crate) struct Name(&'static str, &'static str);

macro_rules! names {
    ($($(#[$meta:meta])* $constant:ident = $name:literal, $help:literal;)+) => {$(
        $(#[$meta])*
        pub(crate) const $constant: Name = Name(concat!("tower_quota_", $name), $help);
    )+};
}

names! {
    DECISIONS = "decisions_total", "Decisions, by rule and outcome.";
    NEAR_LIMIT = "near_limit_total", "Requests that passed with under a tenth of the quota left.";
    FALLBACKS = "fallback_decisions_total", "Checks decided by the rule's on_store_error policy.";
    KEYS = "keys", "Keys and log entries held in memory.";
    KEYS_MAX = "keys_max", "The cap on keys and log entries held in memory.";
    KEYS_EVICTED = "keys_evicted_total", "Keys dropped at the cap while they still owed something.";
    LEASES = "leases_total", "Leases asked of the store.";
    LEASE_TOKENS = "lease_tokens_total", "Leased tokens, by whether they were granted or lapsed.";
    RELOADS = "reloads_total", "Reloads of the rules, by whether they were applied or rejected.";
    RELOAD_REJECTED = "reload_rejected", "Layers whose latest rules stand rejected.";
    IN_FLIGHT = "in_flight", "In-flight slots that this node holds.";
    SLOT_WAIT = "slot_wait_seconds", "Time spent in line for an in-flight slot or a lock.";
    SLOT_HELD = "slot_held_seconds", "Time that an in-flight slot or a lock was held.";
    SLOTS_LOST = "slots_lost_total", "Shared slots whose lease was lost while they were held.";
    ADAPTIVE_SHARE = "adaptive_share", "The share of its ceiling that an adaptive rule allows.";
    ADAPTIVE_CONCURRENCY = "adaptive_concurrency", "Requests that an adaptive rule lets run at once; 0 while it sets no bound.";
    BREAKER_TRIPS = "breaker_trips_total", "Times that a rule's breaker opened.";
    WARMTH = "warmth", "How warm the latest key of a warm_up rule was, from 0 to 1.";
    #[cfg(feature = "redis")]
    STORE_LATENCY = "store_latency_seconds", "The round trip of one batch to Redis.";
    #[cfg(feature = "redis")]
    STORE_ERRORS = "store_errors_total", "Failed calls to Redis, by kind.";
    #[cfg(feature = "redis")]
    STORE_BREAKER = "store_breaker_open", "Stores that have stopped their calls to a Redis server.";
}

/// The gauges that hold a share, which means nothing when added up.
const SHARES: [Name; 2] = [ADAPTIVE_SHARE, WARMTH];

/// Whether metrics are compiled in, for callers that would have to work to get a value.
pub(crate) const ENABLED: bool = cfg!(feature = "metrics");

/// The start of something that a histogram times. Without metrics it takes no room and reads no clock.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Moment([u64; ENABLED as usize]);

impl Moment {
    #[inline]
    pub(crate) fn now(clock: &Clock) -> Self {
        Self(std::array::from_fn(|_| clock.now()))
    }

    pub(crate) fn seconds_ago(self, clock: &Clock) -> f64 {
        self.0.first().map_or(0, |&then| clock.now().saturating_sub(then)) as f64 / SECOND as f64
    }
}

/// One series. It registers on first use, so the recorder may be installed after the layer is built.
#[derive(Debug, Clone)]
#[cfg_attr(not(feature = "metrics"), allow(dead_code))]
pub(crate) struct Series<H> {
    #[cfg(feature = "metrics")]
    key: (Name, Vec<metrics::Label>),
    #[cfg(feature = "metrics")]
    handle: std::sync::OnceLock<H>,
    #[cfg(not(feature = "metrics"))]
    handle: std::marker::PhantomData<H>,
}

impl<H> Series<H> {
    #[cfg_attr(not(feature = "metrics"), allow(unused_variables))]
    pub(crate) fn new(name: Name, labels: &[(&'static str, &Arc<str>)]) -> Self {
        Self {
            #[cfg(feature = "metrics")]
            key: (name, labels.iter().map(|&(k, v)| metrics::Label::new(k, v.clone())).collect()),
            handle: Default::default(),
        }
    }

    pub(crate) fn of_rule(name: Name, rule: &Arc<str>) -> Self {
        Self::new(name, &[("rule", rule)])
    }
}

macro_rules! kinds {
    ($($kind:ident = $handle:ident: $register:ident, $describe:ident { $($method:ident($value:ty) => $call:ident;)+ })+) => {$(
        #[cfg(feature = "metrics")]
        pub(crate) type $kind = Series<metrics::$handle>;
        #[cfg(not(feature = "metrics"))]
        pub(crate) type $kind = Series<()>;

        #[cfg(feature = "metrics")]
        impl $kind {$(
            #[inline]
            pub(crate) fn $method(&self, value: $value) {
                let register = || {
                    let (Name(name, help), labels) = self.key.clone();
                    metrics::$describe!(name, help);
                    metrics::$register!(name, labels)
                };
                self.handle.get_or_init(register).$call(value);
            }
        )+}

        #[cfg(not(feature = "metrics"))]
        impl $kind {$(
            #[inline]
            pub(crate) fn $method(&self, _: $value) {}
        )+}
    )+};
}

kinds! {
    Counter = Counter: counter, describe_counter { count(u64) => increment; }
    SharedGauge = Gauge: gauge, describe_gauge { set(f64) => set; shift(f64) => increment; }
    Histogram = Histogram: histogram, describe_histogram { record(f64) => record; }
}

/// One owner's part of a gauge. Layers, stores and rules in one process may have the same labels, so
/// their parts add up, and an owner that is gone takes its part with it.
#[derive(Debug)]
pub(crate) struct Gauge {
    series: SharedGauge,
    is_share: bool,
    /// The bits of what `set` has added.
    part: AtomicU64,
}

impl Gauge {
    pub(crate) fn new(name: Name, labels: &[(&'static str, &Arc<str>)]) -> Self {
        let series = SharedGauge::new(name, labels);
        Self { series, is_share: SHARES.contains(&name), part: 0f64.to_bits().into() }
    }

    pub(crate) fn of_rule(name: Name, rule: &Arc<str>) -> Self {
        Self::new(name, &[("rule", rule)])
    }

    /// Sets this owner's part. Whole numbers add up exactly, so all but a share are rounded.
    #[inline]
    pub(crate) fn set(&self, value: f64) {
        if self.is_share {
            self.series.set(value);
        } else if ENABLED {
            let value = value.round();
            self.series.shift(value - f64::from_bits(self.part.swap(value.to_bits(), Relaxed)));
        }
    }

    /// For a caller that takes back what it adds.
    #[inline]
    pub(crate) fn shift(&self, by: f64) {
        self.series.shift(by);
    }
}

impl Drop for Gauge {
    fn drop(&mut self) {
        if *self.part.get_mut() != 0f64.to_bits() {
            self.set(0.0);
        }
    }
}
