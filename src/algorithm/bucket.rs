//! The token bucket, the leaky bucket and warm-up, all on governor's GCRA.
//!
//! A bucket holds its debt: the time until it is full again, in ticks that are finer than nanoseconds.

use super::{
    algorithm_state::{AlgorithmState, Elapsed, Usage},
    gcra,
    operation::{PastCharge, Ticket},
    params::{Kind, MAX_DEBT, Params, TICKS_PER_NANO},
};
use crate::quota::MAX_COUNT;

/// A bucket that has stood full for this many intervals is idle, and cools.
const IDLE_INTERVALS: u64 = 10;

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Bucket {
    /// Ticks until the bucket is full.
    pub debt: u64,
    /// The ticks between two tokens that `debt` is counted in; 0 in a new bucket.
    pub interval: u64,
    /// Nanoseconds of demand that are still needed to warm up.
    pub warm_up_left: u64,
}

impl Bucket {
    fn warmth_at(params: &Params, warm_up_left: u64) -> f64 {
        1.0 - warm_up_left as f64 / params.warm_up as f64
    }

    #[inline(always)]
    fn interval(params: &Params, warm_up_left: u64) -> u64 {
        match warm_up_left {
            0 => params.interval,
            _ => {
                (params.interval as f64 * 3.0 / (1.0 + 2.0 * Self::warmth_at(params, warm_up_left)))
                    as u64
            }
        }
    }

    #[inline(always)]
    fn burst(params: &Params, warm_up_left: u64) -> u64 {
        match (params.kind, warm_up_left) {
            (Kind::Leaky, _) => 1,
            (_, 0) => params.burst,
            _ => (((params.burst as f64) * Self::warmth_at(params, warm_up_left)).ceil() as u64)
                .max(1),
        }
    }

    /// Ticks of debt in a bucket that is just empty. More than that means that requests are queued.
    fn capacity(&self, params: &Params) -> u64 {
        self.interval.saturating_mul(Self::burst(params, self.warm_up_left))
    }

    #[inline(always)]
    fn owe(&mut self, tokens: u64) {
        let ticks = self.interval.saturating_mul(tokens);
        self.debt = self.debt.saturating_add(ticks).min(MAX_DEBT);
    }

    /// Lets `ticks` pass at the faster of the old and the new rate.
    #[inline(always)]
    fn drain(&mut self, ticks: u64, interval: u64) {
        let old = std::mem::replace(&mut self.interval, interval);
        let convert =
            |debt: u64| ((debt as f64 / old as f64 * interval as f64) as u64).min(MAX_DEBT);
        self.debt = if old == interval || self.debt == 0 {
            self.debt.saturating_sub(ticks)
        } else if interval < old {
            convert(self.debt).saturating_sub(ticks)
        } else {
            convert(self.debt.saturating_sub(ticks))
        };
    }

    /// The ticks after which the bucket counts as idle.
    fn idle_after(&self) -> u64 {
        self.debt.saturating_add(self.interval.saturating_mul(IDLE_INTERVALS))
    }

    #[inline(never)]
    fn warmed(mut self, params: &Params, elapsed: u64, ticks: u64) -> Self {
        let before = self.warm_up_left.min(params.warm_up);
        self.warm_up_left = if self.interval == 0 {
            params.warm_up
        } else if ticks > self.idle_after() {
            before.saturating_add(elapsed).min(params.warm_up)
        } else {
            before
                .saturating_sub(ticks.min(self.debt.saturating_add(self.interval)) / TICKS_PER_NANO)
        };
        self.drain(ticks, Self::interval(params, self.warm_up_left));
        // The burst grows empty, or it would add to the rate while the bucket warms.
        self.owe(
            Self::burst(params, self.warm_up_left).saturating_sub(Self::burst(params, before)),
        );
        self
    }

    /// The ticks that are still owed for a charge made in the past.
    fn undrained(&self, PastCharge { cost, age }: PastCharge) -> u64 {
        self.interval.saturating_mul(cost).saturating_sub(age.saturating_mul(TICKS_PER_NANO))
    }
}

impl AlgorithmState for Bucket {
    #[inline(always)]
    fn advance(&mut self, params: &Params, elapsed: Elapsed) {
        let ticks = elapsed.nanos.saturating_mul(TICKS_PER_NANO);
        if params.warm_up > 0 {
            *self = self.warmed(params, elapsed.nanos, ticks);
            return;
        }
        let stays_slow =
            elapsed.keeps_longer && self.interval > params.interval && self.debt > ticks;
        self.warm_up_left = 0;
        self.drain(ticks, if stays_slow { self.interval } else { params.interval });
    }

    #[inline(always)]
    fn wait(&self, params: &Params, need: u64, _now: u64) -> u64 {
        match self.interval {
            0 => 0,
            interval => {
                gcra::wait(self.debt, need, interval, Self::burst(params, self.warm_up_left))
            }
        }
    }

    /// The position is the debt, and so tells when this charge will have drained.
    #[inline(always)]
    fn spend(&mut self, _params: &Params, cost: u64, _delay: u64, _now: u64) -> u64 {
        self.owe(cost);
        self.debt
    }

    fn refund(&mut self, params: &Params, cost: u64, ticket: Ticket, now: u64) {
        let age = ticket.age(now).saturating_mul(TICKS_PER_NANO);
        let capacity = self.capacity(params);
        // Once the bucket has moved to a slower quota, a charge that has drained is no part of its debt.
        let slowed = params.warm_up == 0 && self.interval > params.interval;
        // A charge that a grant paid has no position, but stands in for one whose refund went to the grant.
        let shortest = if slowed { params.interval.saturating_mul(cost) } else { capacity };
        let lapsed = age >= shortest.max(ticket.position);
        // Those queued behind a waiter keep their turns, so its gap cannot be handed out again.
        let queued = params.kind == Kind::Leaky || ticket.position > capacity;
        let ahead_of_others =
            queued && self.debt > capacity.max(ticket.position.saturating_sub(age));
        if !lapsed && !ahead_of_others {
            self.debt = self.debt.saturating_sub(self.interval.saturating_mul(cost));
        }
    }

    fn backdate(&mut self, _params: &Params, charge: PastCharge, _now: u64) {
        self.debt = self.debt.saturating_add(self.undrained(charge)).min(MAX_DEBT);
    }

    /// A charge's age stands for what its whole debt has drained, so it is not taken off each part that a merge adds.
    fn backdate_up_to(&mut self, _: &Params, [_, charge]: [PastCharge; 2], most: u64, _now: u64) {
        let added = self.undrained(charge).min(self.interval.saturating_mul(most));
        self.debt = self.debt.saturating_add(added).min(MAX_DEBT);
    }

    fn uncharge(&mut self, params: &Params, PastCharge { cost, age }: PastCharge, _now: u64) {
        let lapses = params.interval.saturating_mul(cost.max(params.burst));
        if age.saturating_mul(TICKS_PER_NANO) < lapses {
            self.debt = self.debt.saturating_sub(self.interval.saturating_mul(cost));
        }
    }

    fn raise(&mut self, _params: &Params, [_, charge]: [PastCharge; 2], _now: u64) -> bool {
        // Less than half a token is rounding.
        let debt = self.undrained(charge).min(MAX_DEBT);
        let is_lower = debt > self.debt.saturating_add(self.interval / 2);
        if is_lower {
            self.debt = debt;
        }
        is_lower
    }

    fn counted_after(&self, elapsed: u64) -> u64 {
        self.debt
            .saturating_sub(elapsed.saturating_mul(TICKS_PER_NANO))
            .div_ceil(self.interval.max(1))
            .min(MAX_COUNT)
    }

    #[inline(always)]
    fn left(&self, params: &Params, _now: u64) -> (u64, u64) {
        // A leaky bucket reports the free places in its queue.
        let room = match params.kind {
            Kind::Leaky => params.burst.saturating_add(1),
            _ => Self::burst(params, self.warm_up_left),
        };
        let used = self.debt.div_ceil(self.interval.max(1)).min(room);
        let next = self.debt - used.saturating_sub(1) * self.interval;
        ((room - used).min(params.burst), next.div_ceil(TICKS_PER_NANO))
    }

    #[inline(always)]
    fn full_in(&self, _params: &Params, _now: u64) -> u64 {
        self.debt.div_ceil(TICKS_PER_NANO)
    }

    #[inline(always)]
    fn busy_for(&self, params: &Params, now: u64) -> u64 {
        match params.warm_up {
            0 => self.full_in(params, now),
            warm_up => warm_up.max(self.idle_after() / TICKS_PER_NANO + 1),
        }
    }

    fn usage(&self, _params: &Params, _now: u64) -> Usage {
        [self.debt, self.interval, self.warm_up_left]
    }

    fn from_usage(_period: u64, [debt, interval, warm_up_left]: Usage, _now: u64) -> Self {
        Self { debt: debt.min(MAX_DEBT), interval, warm_up_left }
    }

    fn as_charges(_period: u64, [debt, interval, _]: Usage) -> [PastCharge; 2] {
        let cost = debt.div_ceil(interval.max(1));
        let drained = (cost * interval).saturating_sub(debt);
        [PastCharge::default(), PastCharge { cost, age: drained.div_ceil(TICKS_PER_NANO) }]
    }

    fn warmth(&self, params: &Params) -> f64 {
        Self::warmth_at(params, self.warm_up_left)
    }

    /// Charges the tokens as if they were spent at the end of their life, the latest they can be.
    fn lease(&mut self, params: &Params, want: u64, unit: u64, life: u64) -> u64 {
        let start = self.debt.max(life * TICKS_PER_NANO);
        let available = self.capacity(params).saturating_sub(start) / self.interval.max(1);
        let granted = available.min(want) / unit.max(1) * unit;
        if granted > 0 {
            self.debt = start;
            self.owe(granted);
        }
        granted
    }
}
