//! Holds back a log line that would otherwise repeat.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::clock::SECOND;

/// How often a warning is repeated while its cause lasts.
pub(crate) const WARN_EVERY: u64 = 30 * SECOND;

/// The time from which one kind of line may be logged again.
#[derive(Debug, Default)]
pub(crate) struct Throttle(AtomicU64);

impl Throttle {
    /// True at most once in each `interval`. Both numbers are nanoseconds, and `now` is on a monotonic clock.
    #[inline]
    pub(crate) fn allows(&self, now: u64, interval: u64) -> bool {
        self.0.fetch_update(Relaxed, Relaxed, |due| (now >= due).then_some(now + interval)).is_ok()
    }
}
