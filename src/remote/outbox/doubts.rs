//! Counts and logs the charges and settlements after which a count may be off.

use std::sync::Arc;

use crate::{
    key::Key,
    telemetry::{self, Counter, Throttle, WARN_EVERY},
};

/// The most by which a key's count in the store is off, for want of one settlement.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Miscount {
    /// The cost of work that ran, and that the store may lack.
    pub missing: u64,
    /// The cost that the store may hold for work that did not run, or a slot that it may hold until its TTL.
    pub excess: u64,
}

#[derive(Debug)]
pub(super) struct Doubts {
    rule: Arc<str>,
    warning: Throttle,
}

impl Doubts {
    pub(super) fn new(rule: Arc<str>) -> Self {
        Self { rule, warning: Throttle::default() }
    }

    /// This line is for those who bill by the counts, and must correct them.
    pub(super) fn log(&self, key: Option<&Key>, miscount: Miscount, cause: &'static str) {
        tracing::debug!(
            rule = &*self.rule,
            key = key.map(Key::to_string),
            missing = miscount.missing,
            excess = miscount.excess,
            cause,
            "a key's count may be off"
        );
    }

    /// Counts settlements that are given up.
    pub(super) fn give_up(&self, count: usize, cause: &'static str, now: u64) {
        let rule = &self.rule;
        Counter::new(telemetry::SETTLEMENTS_DROPPED, &[("rule", rule), ("cause", &cause.into())])
            .count(count as u64);
        if self.warning.allows(now, WARN_EVERY) {
            tracing::warn!(
                ?rule,
                cause,
                "gave up a settlement, so a count in the store may be off"
            );
        }
    }
}
