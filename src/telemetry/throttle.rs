//! Holds back a log line that would otherwise repeat.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::clock::SECOND;

/// How often a warning is repeated while its cause lasts.
pub(crate) const WARN_EVERY: u64 = 30 * SECOND;

/// The time from which one kind of line may be logged again.
#[derive(Debug, Default)]
pub(crate) struct Throttle(AtomicU64);

impl Throttle {
    /// True at most once in each `interval`. Both numbers are nanoseconds. A clock that steps far back starts afresh.
    #[inline]
    pub(crate) fn allows(&self, now: u64, interval: u64) -> bool {
        let is_due = |due: u64| now >= due || due - now > 2 * interval;
        self.0.fetch_update(Relaxed, Relaxed, |due| is_due(due).then_some(now + interval)).is_ok()
    }
}
