//! What a limit is asked to be, before it is checked.

use std::time::Duration;

use crate::{
    algorithm::{Algorithm, BlockFor, Breaker},
    key::Key,
    quota::{Overage, Quota},
    remote::OnStoreError,
};

/// Who shares a rule's count.
///
/// ```
/// use tower_quota::{Quota, Rule, Scope, extract};
///
/// let own_capacity = Rule::new("node", Quota::per_second(5_000)).key(extract::global()).scope(Scope::Node);
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "config", derive(serde::Deserialize), serde(rename_all = "kebab-case"))]
#[non_exhaustive]
pub enum Scope {
    /// All nodes, through the store if there is one.
    #[default]
    Shared,
    /// Each node counts for itself.
    Node,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Spec {
    pub name: String,
    pub limit: Option<Quota>,
    pub burst: Option<u64>,
    pub in_flight: Option<u64>,
    pub breaker: Option<Breaker>,
    pub algorithm: Option<Algorithm>,
    pub max_wait: Duration,
    pub scope: Option<Scope>,
    pub on_store_error: Option<OnStoreError>,
    pub prefetch: bool,
    pub shards: Option<u32>,
    pub plans: Vec<(String, Quota)>,
    pub weights: Vec<(String, u32)>,
    pub overrides: Vec<(Key, Quota)>,
    pub shadow: bool,
    pub block_for: Option<BlockFor>,
    pub warm_up: Option<Duration>,
    pub adaptive: bool,
    pub reserve: f64,
    pub max_keys: Option<usize>,
    pub reveal_key: bool,
    pub timezone: Option<String>,
    pub overage: Option<Overage>,
    pub history: Option<u32>,
    pub notify_at: Vec<f64>,
    /// Whether the rule has `count` or `settle_from`, so that a charge is pending until its response is known.
    pub counts_responses: bool,
    /// Whether requests bring an anchor.
    pub anchored: bool,
    /// The anchor of all keys that bring none, as it was written.
    pub fixed_anchor: Option<String>,
    /// Whether requests bring their own quota.
    pub quota_varies: bool,
}

/// The setters that `Rule` and `LimiterBuilder` share, for a type with a `spec` field.
macro_rules! spec_setters {
    () => {
        /// Sets the quota.
        pub fn limit(mut self, quota: $crate::Quota) -> Self {
            self.spec.limit = Some(quota);
            self
        }

        /// Sets the burst of the `limit`. A plan or an override that is at least as fast and has no burst of
        /// its own gets at least this one.
        pub fn burst(mut self, burst: u64) -> Self {
            self.spec.burst = Some(burst);
            self
        }

        /// In place of a `limit`: at most this many requests at once for each key.
        pub fn in_flight(mut self, slots: u64) -> Self {
            self.spec.in_flight = Some(slots);
            self
        }

        /// In place of a `limit`: refuses for a while when too many requests fail.
        pub fn breaker(mut self, breaker: $crate::Breaker) -> Self {
            self.spec.breaker = Some(breaker);
            self
        }

        /// Sets how the quota is counted. The default is a fixed window for a period of a day or more, and
        /// otherwise a token bucket.
        pub fn algorithm(mut self, algorithm: $crate::Algorithm) -> Self {
            self.spec.algorithm = Some(algorithm);
            self
        }

        /// Lets a request wait this long for its turn before it is refused. Up to 10,000 wait on one
        /// rule of one node.
        pub fn max_wait(mut self, max_wait: ::std::time::Duration) -> Self {
            self.spec.max_wait = max_wait;
            self
        }

        /// Sets whether the count is the fleet's, which is the default, or each node's own.
        pub fn scope(mut self, scope: $crate::Scope) -> Self {
            self.spec.scope = Some(scope);
            self
        }

        /// Sets what happens while the store cannot answer.
        pub fn on_store_error(mut self, policy: $crate::OnStoreError) -> Self {
            self.spec.on_store_error = Some(policy);
            self
        }

        /// Spends busy keys from small leases in memory. The store is debited first, so the limit holds.
        pub fn prefetch(mut self, prefetch: bool) -> Self {
            self.spec.prefetch = prefetch;
            self
        }

        /// Splits each key's quota over this many keys in the store, up to 256, in different Cluster slots.
        pub fn shards(mut self, shards: u32) -> Self {
            self.spec.shards = Some(shards);
            self
        }

        /// Adds a quota for each named plan. An unknown plan gets the `limit`. The plans of an `in_flight`
        /// rule are each a [`Quota::in_flight`](crate::Quota::in_flight).
        pub fn plans<N: Into<String>>(
            mut self,
            plans: impl IntoIterator<Item = (N, $crate::Quota)>,
        ) -> Self {
            self.spec.plans.extend(plans.into_iter().map(|(name, quota)| (name.into(), quota)));
            self
        }

        /// Adds a weight, from 1, for each named plan: a tenant with twice the weight gets twice the share while
        /// both wait. Any other plan has a weight of 1.
        pub fn weights<N: Into<String>>(
            mut self,
            weights: impl IntoIterator<Item = (N, u32)>,
        ) -> Self {
            self.spec
                .weights
                .extend(weights.into_iter().map(|(name, weight)| (name.into(), weight)));
            self
        }

        /// Adds quotas for single keys. They come before plans.
        pub fn overrides<K: Into<$crate::Key>>(
            mut self,
            overrides: impl IntoIterator<Item = (K, $crate::Quota)>,
        ) -> Self {
            self.spec
                .overrides
                .extend(overrides.into_iter().map(|(key, quota)| (key.into(), quota)));
            self
        }

        /// Counts and reports, but never refuses, delays or adds a header.
        pub fn shadow(mut self, shadow: bool) -> Self {
            self.spec.shadow = shadow;
            self
        }

        /// Once a key is refused, keeps it so until this long after the charge that used up its quota, or
        /// until that refusal's `Retry-After` if that is later. Further tries do not extend it. Of a list, each repeat takes the next duration,
        /// until a reset or a day without a block.
        pub fn block_for(mut self, time: impl Into<$crate::BlockFor>) -> Self {
            self.spec.block_for = Some(time.into());
            self
        }

        /// Sets the IANA time zone, such as `Asia/Tokyo`, that fixed windows of a day or more follow. The
        /// default is UTC.
        pub fn timezone(mut self, name: impl Into<String>) -> Self {
            self.spec.timezone = Some(name.into());
            self
        }

        /// Runs the fixed windows of all keys from this date or time, such as `"2026-04-01"`. A key's own
        /// anchor comes before it.
        pub fn anchor_at(mut self, time: impl Into<String>) -> Self {
            self.spec.fixed_anchor = Some(time.into());
            self
        }

        /// Lets this much more than the limit and the grants pass in each fixed window, and counts it. It holds
        /// for each plan and override too, unless that has its own or a limit of 0.
        pub fn overage(mut self, overage: impl Into<$crate::Overage>) -> Self {
            self.spec.overage = Some(overage.into());
            self
        }

        /// Keeps this many closed fixed windows of each key, from 1 to 36, so that its [`Usage`](crate::Usage)
        /// can be listed. The key's text is kept with them, and so is no secret.
        pub fn history(mut self, periods: u32) -> Self {
            self.spec.history = Some(periods);
            self
        }

        /// Tells the `on_threshold` hook when a key's settled usage of a fixed window reaches each of these
        /// shares of its limit. They may lie above 1.
        pub fn notify_at(mut self, shares: impl IntoIterator<Item = f64>) -> Self {
            self.spec.notify_at.extend(shares);
            self
        }

        /// Starts a new or idle token bucket at a third of its rate with next to no burst. It reaches
        /// both in full after this much saturated demand.
        pub fn warm_up(mut self, time: ::std::time::Duration) -> Self {
            self.spec.warm_up = Some(time);
            self
        }

        /// Makes the `limit` or `in_flight` a ceiling, which each node lowers while latency, errors or
        /// the load signal are high.
        pub fn adaptive(mut self, adaptive: bool) -> Self {
            self.spec.adaptive = adaptive;
            self
        }

        /// Keeps this share, from 0 to below 1, for priority requests.
        pub fn reserve(mut self, share: f64) -> Self {
            self.spec.reserve = share;
            self
        }

        /// Caps the keys that this node holds for the rule; a million by default.
        pub fn max_keys(mut self, max_keys: usize) -> Self {
            self.spec.max_keys = Some(max_keys);
            self
        }

        /// Lets keys other than addresses appear in logs, the hook and the most refused clients.
        pub fn reveal_key(mut self, reveal: bool) -> Self {
            self.spec.reveal_key = reveal;
            self
        }
    };
}

pub(crate) use spec_setters;
