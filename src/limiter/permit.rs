//! What a [`Limiter`](super::Limiter) hands out when a check passes.

use std::{fmt, time::Duration};

use super::{check::Check, reservation::End};
use crate::{algorithm::Kind, clock::Now, decision::Decision, remote::SharedSlot};

/// A check that passed. Dropping it keeps the charge.
///
/// Under `in_flight` it is the slot, which is held until the permit is dropped. Under `breaker` or
/// `adaptive`, end it with [`succeed`](Self::succeed) or [`fail`](Self::fail). One that is only dropped counts
/// as a success, unless it is the probe of an open breaker: a timeout may have dropped that.
///
/// ```
/// use tower_quota::Limiter;
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let lock = Limiter::builder("report").in_flight(1).build()?;
/// let first = lock.check("daily").await?;
/// assert!(lock.check("daily").await.is_err());
///
/// let fence = first.fence();
/// drop(first);
/// assert!(lock.check("daily").await?.fence() > fence);
/// # Ok(()) }
/// ```
#[must_use = "dropping a permit keeps its charge, but frees an in-flight slot at once"]
pub struct Permit(Check<'static>);

impl Permit {
    /// Commits a check that has passed.
    #[inline(always)]
    pub(super) fn new(mut check: Check<'static>, now: Now) -> Self {
        check.commit(now);
        Self(check)
    }

    /// How much of the quota is left; `u64::MAX` if it is unlimited.
    pub fn remaining(&self) -> u64 {
        if self.0.unlimited { u64::MAX } else { self.0.remaining() }
    }

    /// The time until there is more quota than now.
    pub fn reset(&self) -> Duration {
        Duration::from_nanos(if self.0.unlimited { 0 } else { self.0.next() })
    }

    /// Where the key stood after this check: its limit, what is left, and the time until it is full.
    pub fn decision(&self) -> Decision {
        self.0.decision()
    }

    /// Gives the cost back, to the window or log entry that was charged. For a bucket that lapses once
    /// the whole burst could have refilled.
    pub fn refund(mut self) {
        self.0.refund();
    }

    /// Replaces the cost that was charged, an estimate, with the true one. A lower one is given back as by
    /// [`refund`](Self::refund). A higher one is charged even if that leaves a debt. It does not wait, and can
    /// be called from `Drop`.
    pub fn settle(mut self, actual: u64) {
        self.0.settle_estimate(actual, End::Succeeded);
    }

    /// Reports to a breaker or an adaptive limit that the work succeeded.
    pub fn succeed(mut self) {
        self.end(End::Succeeded);
    }

    /// Reports to a breaker or an adaptive limit that the work failed.
    pub fn fail(mut self) {
        self.end(End::Failed);
    }

    /// The slot's fencing number, which is higher than that of every earlier holder of its key. Pass it
    /// to what the lock guards, and let that refuse a lower one than it has seen.
    ///
    /// It is 0 if this is no slot, or if a shared one was granted without its store.
    pub fn fence(&self) -> u64 {
        let check = &self.0;
        if check.is_slot() && check.is_held() { check.ticket.position } else { 0 }
    }

    /// Whether a shared slot is lost, so that another may hold it now.
    pub fn is_lost(&self) -> bool {
        self.shared_slot().is_some_and(SharedSlot::is_lost)
    }

    /// Ends when a shared slot is lost, and never for any other permit.
    pub async fn lost(&self) {
        match self.shared_slot() {
            Some(slot) => slot.lost().await,
            None => std::future::pending().await,
        }
    }

    fn shared_slot(&self) -> Option<&SharedSlot> {
        self.0.payment()?.slot()
    }

    fn end(&mut self, end: End) {
        self.0.settle(self.0.cost, end);
    }
}

impl fmt::Debug for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Permit")
            .field("rule", self.0.limit().name())
            .field("remaining", &self.remaining())
            .finish_non_exhaustive()
    }
}

impl Drop for Permit {
    #[inline]
    fn drop(&mut self) {
        let Self(check) = self;
        if !check.is_held() || !check.awaits_end() || std::thread::panicking() {
            return;
        }
        // An open breaker has nothing left.
        if check.kind() == Kind::Breaker && check.remaining() == 0 {
            check.limit().reporter.probe_without_outcome(check.limit().clock.now());
        } else {
            self.end(End::Succeeded);
        }
    }
}
