//! The name and help text of every metric.

/// A metric's name and its help text.
#[derive(Debug, Clone, Copy)]
#[cfg_attr(not(feature = "metrics"), allow(dead_code))]
pub(crate) struct Name(pub(super) &'static str, pub(super) &'static str);

macro_rules! names {
    ($($constant:ident = $name:literal, $help:literal;)+) => {$(
        pub(crate) const $constant: Name = Name(concat!("tower_quota_", $name), $help);
    )+};
}

names! {
    DECISIONS = "decisions_total", "Decisions, by rule and outcome.";
    NEAR_LIMIT = "near_limit_total", "Requests that passed with under a tenth of the quota left.";
    FALLBACKS = "fallback_decisions_total", "Checks decided by the rule's on_store_error policy.";
    FALLBACK_CAUSES = "fallback_causes_total", "The same checks, by why the store did not decide them.";
    UNSENT = "unsent_settlements", "Refunds, releases, charges and blocks that wait to be sent to the store.";
    SETTLEMENTS_DROPPED = "settlements_dropped_total", "Settlements that were given up, by cause.";
    KEYS = "keys", "Keys in memory; a log counts one for every 16 entries.";
    KEYS_MAX = "keys_max", "The cap on keys in memory.";
    KEYS_EVICTED = "keys_evicted_total", "Keys dropped at the cap while they still owed something.";
    UNREADABLE_ANCHORS = "unreadable_anchors_total", "Checks whose anchor was no date or time, so that the calendar applied.";
    THRESHOLDS = "thresholds_total", "Shares of notify_at that keys have reached.";
    LEASES = "leases_total", "Leases asked of the store.";
    LEASE_TOKENS = "lease_tokens_total", "Leased tokens, by whether they were granted or lapsed.";
    RELOADS = "reloads_total", "Reloads of the rules, by whether they were applied or rejected.";
    RELOAD_REJECTED = "reload_rejected", "Layers whose latest rules stand rejected.";
    IN_FLIGHT = "in_flight", "In-flight slots that this node holds.";
    SLOT_WAIT = "slot_wait_seconds", "Time spent waiting for an in-flight slot or a lock.";
    SLOT_HELD = "slot_held_seconds", "Time that an in-flight slot or a lock was held.";
    SLOTS_LOST = "slots_lost_total", "Shared slots whose lease was lost while they were held.";
    ADAPTIVE_SHARE = "adaptive_share", "The share of its ceiling that an adaptive rule allows.";
    ADAPTIVE_CONCURRENCY = "adaptive_concurrency", "Requests that an adaptive rule lets run at once; 0 while it sets no bound.";
    BREAKER_TRIPS = "breaker_trips_total", "Times that a rule's breaker opened.";
    WARMTH = "warmth", "How warm the latest key of a warm_up rule was, from 0 to 1.";
    STORE_LATENCY = "store_latency_seconds", "The round trip of one batch to the store.";
    STORE_ERRORS = "store_errors_total", "Failed calls to the store, by kind.";
    STORE_BREAKER = "store_breaker_open", "Stores that have stopped their calls to a server.";
}
