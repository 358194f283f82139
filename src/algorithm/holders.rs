//! An in-flight limit that nodes share. Each slot has a holder and a TTL, so a dead node's slots come free.

use std::collections::BTreeMap;

use super::{
    algorithm_state::{AlgorithmState, Elapsed, Usage},
    operation::Ticket,
    params::Params,
    slots::Slots,
};

#[derive(Debug, Default)]
pub(crate) struct Holders {
    /// When each holder's slot expires, by the holder's fencing number.
    pub expiries: BTreeMap<u64, u64>,
    /// The state's own time, which never steps back.
    pub time: u64,
    /// No holder has had a higher fencing number.
    pub fence: u64,
}

impl Holders {
    fn slots(&self) -> Slots {
        Slots { held: self.expiries.len() as u64, fence: self.fence }
    }

    fn hold(&mut self, params: &Params, fence: u64) {
        self.expiries.insert(fence, self.time.saturating_add(params.period));
        self.fence = self.fence.max(fence);
    }
}

impl AlgorithmState for Holders {
    fn advance(&mut self, _params: &Params, Elapsed { nanos, now, .. }: Elapsed) {
        self.time = if self.time == 0 { now } else { self.time.saturating_add(nanos) };
        self.expiries.retain(|_, expiry| *expiry > self.time);
    }

    fn wait(&self, params: &Params, need: u64, now: u64) -> u64 {
        self.slots().wait(params, need, now)
    }

    /// The position is a fencing number. It follows the clock in microseconds, as it does in Redis.
    fn spend(&mut self, params: &Params, _cost: u64, _delay: u64, now: u64) -> u64 {
        self.hold(params, (now / 1_000).max(self.fence + 1));
        self.fence
    }

    fn refund(&mut self, _params: &Params, _cost: u64, ticket: Ticket, _now: u64) {
        self.expiries.remove(&ticket.position);
    }

    fn renew(&mut self, params: &Params, ticket: Ticket, put_back: bool) -> bool {
        let has_room = self.slots().held < params.burst;
        let holds = self.expiries.contains_key(&ticket.position) || put_back && has_room;
        if holds {
            self.hold(params, ticket.position);
        }
        holds
    }

    fn left(&self, params: &Params, now: u64) -> (u64, u64) {
        self.slots().left(params, now)
    }

    /// The key stays until the clock has passed its last fencing number, so that the next is higher.
    fn busy_for(&self, params: &Params, now: u64) -> u64 {
        let held_for = if self.expiries.is_empty() { 0 } else { params.period };
        held_for.max((self.fence + 1).saturating_mul(1_000).saturating_sub(now))
    }

    fn usage(&self, params: &Params, now: u64) -> Usage {
        self.slots().usage(params, now)
    }

    /// Only its holder frees a slot.
    fn reset(&mut self, _params: &Params, _now: u64) {}
}
