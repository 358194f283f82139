//! Fixed and sliding windows. A window's own times are microseconds since the epoch, as Redis has them.

use smallvec::SmallVec;

use super::{
    algorithm_state::{AlgorithmState, Elapsed, Usage},
    ledger::Period,
    operation::{PastCharge, Ticket},
    params::{Kind, Params},
};
use crate::quota::MAX_COUNT;

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Window {
    pub end: u64,
    /// The period that the counts belong to; 0 in a new window.
    pub width: u64,
    pub count: u64,
    /// The count of the window before; always 0 in a fixed window.
    pub last: u64,
    /// The least time that has been left of this window. `last` is weighed by it, and so never gains weight
    /// when time steps back.
    pub nearest: u64,
}

impl Window {
    /// The part of `last` that still counts. It is rounded down, or a client that keeps just under the rate
    /// would be refused at the start of each window.
    #[inline(always)]
    fn weight(&self) -> u64 {
        match self.last {
            0 => 0,
            last => (last as f64 * self.nearest.min(self.width) as f64 / self.width as f64) as u64,
        }
    }

    /// The most time that may be left of a window for a `last` of `count` to weigh no more than `room`.
    #[inline(always)]
    fn reach(&self, room: u64, count: u64) -> u64 {
        (((room + 1) as f64 * self.width as f64 / count as f64).ceil() as u64).saturating_sub(1)
    }

    /// The count that a charge made `age` nanoseconds ago belongs to, if it is one of the two.
    fn count_at(&mut self, params: &Params, age: u64, now: u64) -> Option<&mut u64> {
        let time = (now / 1_000).checked_sub(age / 1_000)?;
        let start = match params.calendar() {
            Some(_) => params.window_at(now / 1_000)[0],
            None => self.end.saturating_sub(self.width),
        };
        if time >= start || age == 0 {
            Some(&mut self.count)
        } else {
            (params.kind == Kind::Sliding && time + self.width >= start).then_some(&mut self.last)
        }
    }
}

impl AlgorithmState for Window {
    #[inline(always)]
    fn advance(&mut self, params: &Params, elapsed: Elapsed) {
        let (now, width) = (elapsed.now / 1_000, params.width());
        if self.width != width {
            // Whatever still counted under the other period has gone to a ledger.
            *self = Self { width, ..Self::default() };
        }
        if now >= self.end {
            let in_reach = params.kind == Kind::Sliding && now < self.end + width;
            self.last = if in_reach { self.count } else { 0 };
            (self.count, self.nearest) = (0, width);
            self.end = params.end_of_window(now);
        } else if self.end - now > 2 * width {
            // Time stepped far back. The count stands, but not until that day comes again.
            self.end = self.end.min(params.end_of_window(params.end_of_window(now)));
        }
        self.nearest = self.nearest.min(self.end - now);
    }

    #[inline(always)]
    fn wait(&self, params: &Params, need: u64, now: u64) -> u64 {
        let left = self.end.saturating_sub(now / 1_000);
        let room = params.burst.saturating_sub(need);
        let wait = match room.checked_sub(self.count) {
            _ if need > params.burst && params.kind == Kind::Fixed => left,
            Some(room) if self.last <= room || self.nearest <= self.reach(room, self.last) => 0,
            Some(room) => left.saturating_sub(self.reach(room, self.last)),
            None if params.kind == Kind::Fixed => left,
            None => left + self.width.saturating_sub(self.reach(room, self.count)),
        };
        wait.saturating_mul(1_000)
    }

    /// The position is the window's end.
    #[inline(always)]
    fn spend(&mut self, _params: &Params, cost: u64, _delay: u64, _now: u64) -> u64 {
        self.count = self.count.saturating_add(cost).min(MAX_COUNT);
        self.end
    }

    fn refund(&mut self, _params: &Params, cost: u64, ticket: Ticket, now: u64) {
        // A window that would still be running has only had its end moved.
        if ticket.position == self.end || ticket.position > now / 1_000 {
            self.count = self.count.saturating_sub(cost);
        } else if ticket.position + self.width == self.end {
            self.last = self.last.saturating_sub(cost);
        }
    }

    fn backdate(&mut self, params: &Params, PastCharge { cost, age }: PastCharge, now: u64) {
        if let Some(count) = self.count_at(params, age, now) {
            *count = count.saturating_add(cost).min(MAX_COUNT);
        }
    }

    fn uncharge(&mut self, params: &Params, PastCharge { cost, age }: PastCharge, now: u64) {
        if let Some(count) = self.count_at(params, age, now) {
            *count = count.saturating_sub(cost);
        }
    }

    #[inline(always)]
    fn left(&self, params: &Params, now: u64) -> (u64, u64) {
        let remaining = params.burst.saturating_sub(self.count).saturating_sub(self.weight());
        (remaining, self.wait(params, remaining.saturating_add(1).min(params.burst), now))
    }

    #[inline(always)]
    fn full_in(&self, params: &Params, now: u64) -> u64 {
        self.wait(params, params.burst, now)
    }

    #[inline(always)]
    fn busy_for(&self, params: &Params, now: u64) -> u64 {
        let until = match (self.count, self.last) {
            (0, 0) => 0,
            (1.., _) if params.kind == Kind::Sliding => self.end + self.width,
            _ => self.end,
        };
        until.saturating_mul(1_000).saturating_sub(now)
    }

    fn end_of_period(&self, _params: &Params, _now: u64) -> u64 {
        self.end * 1_000
    }

    /// The two counts, and the nanoseconds left of the window.
    fn usage(&self, _params: &Params, now: u64) -> Usage {
        [self.count, self.last, self.end.saturating_sub(now / 1_000) * 1_000]
    }

    #[inline]
    fn from_usage(period: u64, [count, last, left]: Usage, now: u64) -> Self {
        let (nearest, width) = (left / 1_000, period / 1_000);
        let (count, last) = (count.min(MAX_COUNT), last.min(MAX_COUNT));
        Self { end: now / 1_000 + nearest, width, count, last, nearest }
    }

    fn as_charges(period: u64, [count, last, _]: Usage) -> [PastCharge; 2] {
        [PastCharge { cost: last, age: period }, PastCharge { cost: count, age: 0 }]
    }

    fn raise(&mut self, params: &Params, charges: [PastCharge; 2], now: u64) -> bool {
        let mut was_lower = false;
        for PastCharge { cost, age } in charges {
            if let Some(count) = self.count_at(params, age, now).filter(|count| **count < cost) {
                (*count, was_lower) = (cost.min(MAX_COUNT), true);
            }
        }
        was_lower
    }

    fn counted_after(&self, _elapsed: u64) -> u64 {
        self.count + self.last
    }

    fn periods(&self, params: &Params, stamp: u64, _now: u64) -> SmallVec<[(Period, u64); 2]> {
        let Self { end, width, count, last, .. } = *self;
        let own = params.window_at(end.saturating_sub(1));
        let start = if width == params.width() && own[1] == end {
            own[0]
        } else {
            // A calendar's period may be longer than its usual width.
            end.saturating_sub(width).min(stamp / 1_000)
        };
        let periods = [([start.saturating_sub(width), start], last), ([start, end], count)];
        let periods = periods.into_iter().filter(|&([start, end], _)| start < end);
        periods.map(|(bounds, count)| (Period::new(params.kind, width, bounds), count)).collect()
    }

    #[inline]
    fn has_other_period(&self, params: &Params, now: u64) -> bool {
        let has_moved = || now / 1_000 < self.end && self.end != params.end_of_window(now / 1_000);
        (self.width != params.width() || params.calendar.is_anchored() && has_moved())
            && self.busy_for(params, now) > 0
    }
}
