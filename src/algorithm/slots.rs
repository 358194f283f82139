//! The in-flight limit: a count of the slots that are held.

use super::{
    account::Meter,
    pace::Pace,
    step::{Snapshot, Ticket},
};
use crate::clock::SECOND;

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Slots {
    pub held: u32,
    /// No holder has had a higher fencing number.
    pub fence: u64,
}

impl Slots {
    #[inline]
    pub(crate) fn free(&mut self) {
        self.held = self.held.saturating_sub(1);
    }
}

impl Meter for Slots {
    #[inline]
    fn advance(&mut self, _pace: &Pace, _elapsed: u64, _now: u64) {}

    /// Nobody knows when a slot comes free, so a second stands for it.
    #[inline]
    fn wait(&self, pace: &Pace, need: u32, _now: u64) -> u64 {
        if self.held.saturating_add(need) <= pace.burst { 0 } else { SECOND }
    }

    /// The fencing number follows the clock, so that it still rises after the key is forgotten.
    #[inline]
    fn spend(&mut self, _pace: &Pace, _cost: u32, _delay: u64, now: u64) -> u64 {
        self.held += 1;
        self.fence = now.max(self.fence + 1);
        self.fence
    }

    fn refund(&mut self, _pace: &Pace, _cost: u32, _ticket: Ticket, _now: u64) {
        self.free();
    }

    #[inline]
    fn left(&self, pace: &Pace, _now: u64) -> (u32, u64) {
        (pace.burst.saturating_sub(self.held), 0)
    }

    fn busy_for(&self, _pace: &Pace, now: u64) -> u64 {
        if self.held > 0 { u64::MAX } else { (self.fence + 1).saturating_sub(now) }
    }

    fn snapshot(&self, _now: u64) -> Snapshot {
        [self.held.into(), 0, 0]
    }

    fn restore(_pace: &Pace, [held, ..]: Snapshot, _now: u64) -> Self {
        Self { held: held as u32, fence: 0 }
    }

    /// Only its holder frees a slot.
    fn reset(&mut self, _pace: &Pace, _now: u64) {}
}
