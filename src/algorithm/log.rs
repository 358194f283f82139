//! The sliding log: each charge is remembered for one period.

use std::collections::VecDeque;

use super::{
    algorithm_state::{AlgorithmState, Elapsed, Usage},
    key_state::KeyState,
    operation::{PastCharge, Ticket},
    params::{DAY, MAX_LOG, Params},
};

/// A log's time starts this far ahead of the clock, which keeps a past entry's time above zero. It is the
/// same under every quota, so that a ticket from before a reset cannot match an entry of another moment.
const START: u64 = 400 * DAY;
/// The most entries. Only debts and waiters get a log this far past its limit.
pub(super) const MAX_ENTRIES: usize = 2 * MAX_LOG as usize;
/// Redis keeps an entry's cost in 32 bits. More would make no difference, since it is far above any limit.
pub(super) const MAX_COST: u64 = u32::MAX as u64;
/// The most entries that are read to find a wait.
const MAX_WALK: usize = 1_024;

#[derive(Debug, Default)]
pub(crate) struct Log {
    /// When each charge was let out, and its cost. Oldest first; a waiter's time is still to come.
    pub entries: VecDeque<(u64, u64)>,
    /// The sum of the costs.
    pub total: u64,
    /// The log's own time, which never steps back.
    pub time: u64,
    /// How long entries are kept: the longest period that the key is using. It is 0 in a new log.
    pub period: u64,
}

impl Log {
    /// The index of the oldest entry that is younger than `period`, and the costs from there on.
    fn counted(&self, period: u64) -> (usize, u64) {
        if self.period <= period {
            return (0, self.total);
        }
        let first = self.index_after(self.time.saturating_sub(period));
        match self.total == self.entries.len() as u64 {
            true => (first, self.total - first as u64),
            false => (first, self.entries.range(first..).map(|(_, cost)| cost).sum()),
        }
    }

    /// The usage once `elapsed` more has passed: the costs that count, and the time until the oldest and the
    /// newest of them is gone.
    pub(super) fn usage_after(&self, params: &Params, elapsed: u64) -> Usage {
        let period = params.period.saturating_sub(elapsed);
        let (first, used) = self.counted(period);
        let until_gone = |entry| self.until_gone(entry, period);
        [used, until_gone(self.entries.get(first)), until_gone(self.entries.back())]
    }

    /// The index of the first entry that is later than `time`.
    fn index_after(&self, time: u64) -> usize {
        self.entries.partition_point(|&(at, _)| at <= time)
    }

    fn until_gone(&self, entry: Option<&(u64, u64)>, period: u64) -> u64 {
        entry.map_or(0, |(time, _)| (time + period).saturating_sub(self.time))
    }

    fn insert(&mut self, index: usize, time: u64, cost: u64) {
        if cost > 0 && self.entries.len() < MAX_ENTRIES {
            self.entries.insert(index, (time, cost.min(MAX_COST)));
            self.total += cost.min(MAX_COST);
        }
    }

    /// Takes `cost` out of the entries before index `end` that are no older than `since`, newest first.
    /// Returns what they could not cover.
    fn take_out(&mut self, end: usize, since: u64, mut cost: u64) -> u64 {
        let mut start = end;
        while cost > 0 && start > 0 && self.entries[start - 1].0 >= since {
            let held = &mut self.entries[start - 1].1;
            let taken = cost.min(*held);
            (*held, cost, self.total) = (*held - taken, cost - taken, self.total - taken);
            start -= usize::from(*held == 0);
        }
        self.entries.drain(start..end);
        cost
    }
}

impl KeyState<Log> {
    /// The time, cost and period of the log's only entry, if [`of_single`](Self::of_single) can rebuild it from
    /// those. An empty log has a cost of 0.
    #[inline]
    pub(crate) fn single(&self) -> Option<(u64, u64, u64)> {
        let Log { ref entries, total, time, period } = self.algorithm;
        let at = entries.front().map_or(time, |&(at, _)| at);
        let is_plain = self.blocked == 0 && time == self.stamp + START && entries.len() <= 1;
        (is_plain && (START..=time).contains(&at)).then(|| (at - START, total, period))
    }

    #[inline]
    pub(crate) fn of_single(at: u64, cost: u64, period: u64) -> Self {
        let mut log = Log { time: at + START, period, ..Log::default() };
        log.insert(0, log.time, cost);
        Self { stamp: at, blocked: 0, algorithm: log }
    }
}

impl AlgorithmState for Log {
    fn advance(&mut self, params: &Params, Elapsed { nanos, now, keeps_longer }: Elapsed) {
        let from = if self.period == 0 { (now, START) } else { (self.time, nanos) };
        self.time = from.0.saturating_add(from.1);
        while let Some(&(at, cost)) = self.entries.front() {
            // No limit could use more of a longer period's entries than `MAX_LOG`.
            let keeps_longer = keeps_longer && self.entries.len() <= MAX_LOG as usize;
            let period = if keeps_longer { self.period } else { self.period.min(params.period) };
            if at + period > self.time {
                break;
            }
            self.total -= cost;
            self.entries.pop_front();
        }
        if self.entries.len() < self.entries.capacity() / 4 {
            self.entries.shrink_to(self.entries.len() * 2);
        }
        let longer = if keeps_longer && !self.entries.is_empty() { self.period } else { 0 };
        self.period = params.period.max(longer);
    }

    fn wait(&self, params: &Params, need: u64, _now: u64) -> u64 {
        let queued = self.until_gone(self.entries.back(), 0);
        let (first, used) = self.counted(params.period);
        let mut excess = used.saturating_add(need).saturating_sub(params.burst);
        if excess == 0 {
            return queued;
        }
        let mut index = first;
        for &(_, cost) in self.entries.range(first..).take(MAX_WALK) {
            if cost >= excess {
                excess = 1;
                break;
            }
            (index, excess) = (index + 1, excess - cost);
        }
        // Entries that were not read cost 1 or more, so this is never too early.
        let enough = self.entries.get(index.saturating_add(excess as usize - 1));
        self.until_gone(enough.or(self.entries.back()), params.period).max(queued)
    }

    /// The position is the entry's time.
    fn spend(&mut self, _params: &Params, cost: u64, delay: u64, _now: u64) -> u64 {
        let newest = self.entries.back().map_or(0, |&(time, _)| time);
        let time = newest.max(self.time + delay);
        self.insert(self.entries.len(), time, cost);
        time
    }

    fn refund(&mut self, params: &Params, cost: u64, ticket: Ticket, now: u64) {
        let rest = self.take_out(self.index_after(ticket.position), ticket.position, cost);
        if ticket.lineage > 0 {
            // A merge may have put the cost into another entry than the one that the ticket names.
            self.uncharge(params, PastCharge { cost: rest, age: ticket.age(now) }, now);
        }
    }

    fn raise(&mut self, params: &Params, charges: [PastCharge; 2], now: u64) -> bool {
        let charges =
            charges.map(|it| if it.age < params.period { it } else { PastCharge::default() });
        let missing = (charges[0].cost.saturating_add(charges[1].cost))
            .saturating_sub(self.counted(params.period).1);
        self.backdate_up_to(params, charges, missing, now);
        missing > 0
    }

    fn since_last_charge(&self, _idle: u64) -> u64 {
        self.entries.back().map_or(0, |&(at, _)| self.time.saturating_sub(at))
    }

    fn counted_after(&self, elapsed: u64) -> u64 {
        if self.until_gone(self.entries.back(), self.period) > elapsed { self.total } else { 0 }
    }

    fn backdate(&mut self, _params: &Params, PastCharge { cost, age }: PastCharge, _now: u64) {
        if age < self.period {
            let time = self.time - age / 1_000 * 1_000;
            self.insert(self.index_after(time), time, cost);
        }
    }

    fn backdate_up_to(
        &mut self,
        params: &Params,
        charges: [PastCharge; 2],
        mut most: u64,
        now: u64,
    ) {
        for charge in charges.into_iter().rev() {
            let cost = charge.cost.min(most);
            self.backdate(params, PastCharge { cost, ..charge }, now);
            most -= cost;
        }
    }

    /// The age is only about right, so this starts from the nearest entry on either side.
    fn uncharge(&mut self, _params: &Params, PastCharge { cost, age }: PastCharge, _now: u64) {
        if age < self.period {
            let time = self.time - age / 1_000 * 1_000;
            let after = self.index_after(time);
            let distance =
                |index| self.entries.get(index).map_or(u64::MAX, |it| it.0.abs_diff(time));
            let later_is_nearer = distance(after) < distance(after.wrapping_sub(1));
            let rest = self.take_out(after + usize::from(later_is_nearer), 0, cost);
            self.take_out(self.entries.len(), 0, rest);
        }
    }

    fn left(&self, params: &Params, now: u64) -> (u64, u64) {
        let [used, oldest, _] = self.usage(params, now);
        (params.burst.saturating_sub(used), oldest)
    }

    fn full_in(&self, params: &Params, _now: u64) -> u64 {
        self.until_gone(self.entries.back(), params.period)
    }

    fn busy_for(&self, _params: &Params, _now: u64) -> u64 {
        self.until_gone(self.entries.back(), self.period)
    }

    fn usage(&self, params: &Params, _now: u64) -> Usage {
        self.usage_after(params, 0)
    }

    /// The entries in between are not known. They count as the newest, so that this admits no more than the log did.
    fn from_usage(period: u64, [used, oldest, newest]: Usage, now: u64) -> Self {
        let mut log =
            Self { time: now.saturating_add(START), period: period.min(START), ..Self::default() };
        for (left, cost) in [(oldest, used.min(1)), (newest.max(oldest), used.saturating_sub(1))] {
            let time = (log.time - log.period).saturating_add(left.min(u64::MAX / 8));
            log.insert(log.entries.len(), time, cost);
        }
        log
    }

    /// The entries in between count as the oldest, so that a store refuses for no longer than the log would have.
    fn as_charges(period: u64, [used, oldest, newest]: Usage) -> [PastCharge; 2] {
        let charge = |cost, left| PastCharge { cost, age: period.saturating_sub(left) };
        [charge(used.saturating_sub(1), oldest), charge(used.min(1), newest)]
    }
}
