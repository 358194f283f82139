//! One node's in-flight limit: a count of the slots that are held.

use super::{
    algorithm_state::{AlgorithmState, Elapsed, Usage},
    operation::{PastCharge, Ticket},
    params::Params,
};
use crate::clock::SECOND;

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Slots {
    pub held: u64,
    /// No holder has had a higher fencing number.
    pub fence: u64,
}

impl Slots {
    #[inline(always)]
    pub(crate) fn free(&mut self) {
        self.held = self.held.saturating_sub(1);
    }
}

impl AlgorithmState for Slots {
    #[inline(always)]
    fn advance(&mut self, _params: &Params, _elapsed: Elapsed) {}

    /// Nobody knows when a slot comes free, so a second stands for it.
    #[inline(always)]
    fn wait(&self, params: &Params, need: u64, _now: u64) -> u64 {
        if self.held.saturating_add(need) <= params.burst { 0 } else { SECOND }
    }

    /// The position is a fencing number. It follows the clock, so that it still rises after the key is forgotten.
    #[inline(always)]
    fn spend(&mut self, _params: &Params, _cost: u64, _delay: u64, now: u64) -> u64 {
        self.held += 1;
        self.fence = now.max(self.fence + 1);
        self.fence
    }

    #[inline(always)]
    fn refund(&mut self, _params: &Params, _cost: u64, _ticket: Ticket, _now: u64) {
        self.free();
    }

    fn uncharge(&mut self, _params: &Params, charge: PastCharge, _now: u64) {
        self.held = self.held.saturating_sub(charge.cost);
    }

    #[inline(always)]
    fn left(&self, params: &Params, _now: u64) -> (u64, u64) {
        (params.burst.saturating_sub(self.held), 0)
    }

    #[inline(always)]
    fn busy_for(&self, _params: &Params, now: u64) -> u64 {
        if self.held > 0 { u64::MAX } else { (self.fence + 1).saturating_sub(now) }
    }

    /// The slots held, and the last fencing number.
    fn usage(&self, _params: &Params, _now: u64) -> Usage {
        [self.held, self.fence, 0]
    }

    fn from_usage(_period: u64, [held, ..]: Usage, _now: u64) -> Self {
        Self { held, fence: 0 }
    }

    /// Only its holder frees a slot.
    fn reset(&mut self, _params: &Params, _now: u64) {}
}
