//! Counts and logs the charges and settlements after which a count may be off.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use crate::{
    clock::SECOND,
    key::Key,
    telemetry::{self, Counter},
};

const WARN_EVERY: u64 = 30 * SECOND;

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
    next_warning: AtomicU64,
}

impl Doubts {
    pub(super) fn new(rule: Arc<str>) -> Self {
        Self { rule, next_warning: 0.into() }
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
        let postpone = |due| (now >= due).then_some(now + WARN_EVERY);
        if self.next_warning.fetch_update(Relaxed, Relaxed, postpone).is_ok() {
            tracing::warn!(
                ?rule,
                cause,
                "gave up a settlement, so a count in the store may be off"
            );
        }
    }
}
