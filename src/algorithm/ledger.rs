//! A key's ledger: what it has used in each period, in counters that only rise, so that two copies can be merged.
//!
//! A ledger counts in one *lineage* at a time, which is named by the [serial] at which it began. A store that has
//! lost a key starts a new lineage, and so does one that a merge has corrected. Each period has a tally for each
//! lineage, and its usage is their sum. Merging takes the higher of two tallies of one lineage, so nothing counts
//! twice however often it is sent.
//!
//! A charge counts in every period that is running, so a request under a daily quota erases nothing of a month.
//! Times are microseconds since the epoch. `store/redis/lua/ledger.lua` is the Lua form.

use smallvec::SmallVec;

use super::{
    calendar::{Anchor, Calendar},
    operation::Claim,
    params::{Kind, Params},
};
use crate::{clock::serial, quota::MAX_COUNT};

/// Beyond this many tallies in a period, the oldest are added up.
const MAX_TALLIES: usize = 32;
/// Beyond this many periods, the one that would be kept least long is dropped.
const MAX_PERIODS: usize = 64;
/// The count of periods is stored below that of the name's words, which is counted in these.
const NAME_UNIT: u64 = 128;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Ledger {
    /// The lineage that counts new charges.
    pub lineage: u64,
    /// Lineages below this began before the key's last reset, and no longer count against its quota.
    pub reset: u64,
    /// The width of the period under which the key's bucket or log last ran.
    pub last_width: u64,
    /// The key, under `history`. See [`name_of`](super::name_of).
    pub name: Box<[u64]>,
    pub periods: SmallVec<[Period; 1]>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Period {
    /// The quota's usual length. A calendar's period may be a little shorter or longer.
    pub width: u64,
    pub start: u64,
    pub end: u64,
    pub keep_until: u64,
    /// The time of the latest charge.
    pub charged_at: u64,
    pub quota: AppliedQuota,
    /// The highest threshold that has been told, in millionths of the limit.
    pub told: u64,
    /// In order of their lineages.
    pub tallies: SmallVec<[Tally; 1]>,
}

/// The quota that a request last had in a period. All is 0 if that is not known.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct AppliedQuota {
    /// As in [`Params`].
    pub burst: u64,
    pub overage: u64,
    /// See [`Calendar::to_number`].
    pub calendar: u64,
}

impl AppliedQuota {
    pub(crate) fn of(params: &Params) -> Self {
        Self { burst: params.burst, overage: params.overage, calendar: params.calendar.to_number() }
    }

    pub(super) fn known(self) -> Option<Self> {
        (self.calendar > 0 && self.overage <= self.burst).then_some(self)
    }

    pub(crate) fn months(self) -> u8 {
        Calendar::default().with_number(self.calendar).months()
    }

    pub(super) fn anchor(self) -> Option<Anchor> {
        Calendar::default().with_number(self.calendar).anchor()
    }

    /// The params of `rule` under this quota, whose period is `width`.
    pub(super) fn applied_to(self, rule: &Params, width: u64) -> Params {
        let (Self { burst, overage, .. }, calendar) =
            (self, rule.calendar.with_number(self.calendar));
        Params { burst, overage, calendar, period: width.saturating_mul(1_000), ..*rule }
    }
}

/// What the lineages from `first` to `last` have counted. It is one lineage unless tallies were added up.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Tally {
    pub first: u64,
    pub last: u64,
    pub charged: u64,
    pub refunded: u64,
    pub granted: u64,
}

/// One of a tally's counters.
pub(crate) type Counter = fn(&mut Tally) -> &mut u64;

pub(crate) const CHARGED: Counter = |tally| &mut tally.charged;
pub(crate) const REFUNDED: Counter = |tally| &mut tally.refunded;
pub(crate) const GRANTED: Counter = |tally| &mut tally.granted;

/// What counts against a key's own quota, and what is left and spent of its grants.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Standing {
    pub counted: u64,
    pub grant_left: u64,
    pub grant_spent: u64,
}

/// How [`Ledger::enter`] came by an operation's period.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Entered {
    Found,
    /// It was there, and its end has changed.
    Moved,
    /// It is new, and so the last in the list.
    Made,
}

impl Tally {
    pub(super) fn of(lineage: u64) -> Self {
        Self { first: lineage, last: lineage, ..Self::default() }
    }

    fn combine(self, other: Self, with: fn(u64, u64) -> u64) -> Self {
        Self {
            first: self.first.min(other.first),
            last: self.last.max(other.last),
            charged: with(self.charged, other.charged).min(MAX_COUNT),
            refunded: with(self.refunded, other.refunded).min(MAX_COUNT),
            granted: with(self.granted, other.granted).min(MAX_COUNT),
        }
    }

    fn has_counts_of(&self, other: &Self) -> bool {
        self.charged >= other.charged
            && self.refunded >= other.refunded
            && self.granted >= other.granted
    }
}

impl Period {
    pub(super) fn new(kind: Kind, width: u64, [start, end]: [u64; 2]) -> Self {
        // Every algorithm but the fixed window reaches back into the period before.
        let keep_until = if kind == Kind::Fixed { end } else { end + width };
        Self { width, start, end, keep_until, ..Self::default() }
    }

    /// Records the quota of a request, and returns whether that changed anything.
    pub(super) fn apply(&mut self, params: &Params) -> bool {
        let new = (AppliedQuota::of(params), self.keep_until.max(self.end + params.keep_for()));
        let has_changed = (self.quota, self.keep_until) != new;
        (self.quota, self.keep_until) = new;
        has_changed
    }

    /// The cost of what ran, whatever was granted or reset.
    pub(super) fn used(&self) -> u64 {
        let sum = |of: fn(&Tally) -> u64| self.tallies.iter().map(of).sum::<u64>();
        sum(|tally| tally.charged).saturating_sub(sum(|tally| tally.refunded))
    }

    fn holds(&self, time: u64) -> bool {
        (self.start..self.end).contains(&time)
    }

    /// Whether both are one period at `now`. An anchor, or another algorithm, may have given them other bounds.
    fn is_same(&self, other: &Self, now: u64) -> bool {
        let both_run = self.holds(now) && other.holds(now);
        self.width == other.width
            && (self.start == other.start || self.end == other.end || both_run)
    }

    /// The tally of `lineage`, which is added if it is missing.
    pub(super) fn tally(&mut self, lineage: u64) -> &mut Tally {
        let index = self.tallies.partition_point(|tally| tally.last < lineage);
        if self.tallies.get(index).is_none_or(|tally| tally.first > lineage) {
            self.tallies.insert(index, Tally::of(lineage));
        }
        &mut self.tallies[index]
    }

    /// A grant starts a lineage, so it pays only for what was charged after it.
    pub(crate) fn standing(&self, reset: u64) -> Standing {
        let (mut counted, mut left, mut paid) = (0, 0, 0);
        for tally in self.tallies.iter().filter(|tally| tally.first >= reset) {
            let cost = tally.charged as i64 - tally.refunded as i64;
            let from_grant = cost.clamp(0, left + tally.granted as i64);
            counted += cost - from_grant;
            left += tally.granted as i64 - from_grant;
            paid += from_grant;
        }
        let back_to_grant = (-counted).clamp(0, paid);
        let bounded = |number: i64| (number.max(0) as u64).min(MAX_COUNT);
        Standing {
            counted: bounded(counted),
            grant_left: bounded(left + back_to_grant),
            grant_spent: bounded(paid - back_to_grant),
        }
    }

    fn bound_tallies(&mut self, reset: u64) {
        while self.tallies.len() > MAX_TALLIES {
            let index =
                usize::from(self.tallies[0].first < reset && self.tallies[1].first >= reset);
            let next = self.tallies.remove(index + 1);
            self.tallies[index] = self.tallies[index].combine(next, u64::saturating_add);
        }
    }

    /// Takes the higher of each lineage's tallies. Returns the highest lineage that gained.
    fn join(&mut self, other: &Self) -> Option<u64> {
        let sides = [&self.tallies, &other.tallies].into_iter().enumerate();
        let mut all: Vec<_> =
            sides.flat_map(|(side, all)| all.iter().map(move |it| (side, *it))).collect();
        all.sort_by_key(|(_, tally)| tally.first);
        let (mut all, mut gained) = (all.into_iter().peekable(), None);
        self.tallies.clear();
        while let Some(&(_, Tally { first, .. })) = all.peek() {
            // Tallies whose lineages overlap are compared by their sums.
            let (mut sums, mut last) = ([Tally::of(first); 2], first);
            while let Some((side, tally)) = all.next_if(|(_, tally)| tally.first <= last) {
                sums[side] = sums[side].combine(tally, u64::saturating_add);
                last = last.max(tally.last);
            }
            if !sums[0].has_counts_of(&sums[1]) {
                gained = Some(last);
            }
            self.tallies.push(sums[0].combine(sums[1], u64::max));
        }
        self.keep_until = self.keep_until.max(other.keep_until);
        self.charged_at = self.charged_at.max(other.charged_at);
        gained
    }
}

impl Ledger {
    pub(super) fn new() -> Self {
        Self { lineage: serial(), ..Self::default() }
    }

    pub(crate) fn keep_until(&self) -> u64 {
        self.periods.iter().map(|period| period.keep_until).max().unwrap_or(0)
    }

    pub(super) fn expire(&mut self, now: u64) {
        self.periods.retain(|period| period.keep_until > now);
    }

    /// Moves all its times, for another clock.
    pub(super) fn shift(&mut self, by: i64) {
        for Period { start, end, keep_until, charged_at, .. } in &mut self.periods {
            [start, end, keep_until, charged_at]
                .into_iter()
                .for_each(|time| *time = time.saturating_add_signed(by));
        }
    }

    /// Drops what is beyond the bounds. Indexes of periods do not outlast this.
    pub(super) fn bound(&mut self) {
        self.periods.iter_mut().for_each(|period| period.bound_tallies(self.reset));
        if self.periods.len() > MAX_PERIODS {
            self.periods.sort_by_key(|period| std::cmp::Reverse(period.keep_until));
            self.periods.truncate(MAX_PERIODS);
        }
    }

    /// Starts a lineage above all that the ledger knows of.
    pub(super) fn start_lineage(&mut self) {
        let known = self.periods.iter().filter_map(|period| Some(period.tallies.last()?.last));
        self.lineage = serial().max(known.fold(self.lineage.max(self.reset), u64::max) + 1);
    }

    /// The index of the period that `params` decide by at `now`.
    pub(super) fn enter(&mut self, params: &Params, now: u64) -> (usize, Entered) {
        let anchored_end = params.calendar.is_anchored().then(|| params.end_of_window(now));
        let periods = self.periods.iter_mut().enumerate();
        let running =
            periods.filter(|(_, period)| period.width == params.width() && now < period.end);
        let Some((index, period)) =
            running.max_by_key(|(_, it)| (Some(it.end) == anchored_end, it.start))
        else {
            self.periods.push(self.first_period(params, now));
            return (self.periods.len() - 1, Entered::Made);
        };
        let end = match anchored_end {
            // The count stays, so a change of billing day hands out no quota before that day.
            Some(end) => end,
            // Time stepped far back. The count stands, but not until that day comes again.
            None if period.end - now > 2 * period.width => {
                params.end_of_window(params.end_of_window(now))
            }
            None => period.end,
        };
        if end == period.end {
            return (index, Entered::Found);
        }
        period.keep_until = period.keep_until.saturating_sub(period.end) + end;
        (period.start, period.end) = (period.start.min(now), end);
        (index, Entered::Moved)
    }

    /// A new period, which starts with what the key has used under another quota. That is a shorter period's
    /// usage, or for a window also a longer period's if some of it was charged within the new one.
    fn first_period(&self, params: &Params, now: u64) -> Period {
        let mut new = Period::new(params.kind, params.width(), params.window_at(now));
        let reach = |period: &Period| {
            period.end + if params.kind == Kind::Sliding { period.width } else { 0 }
        };
        let carries_over = |old: &&Period| match old.width.cmp(&new.width) {
            std::cmp::Ordering::Less => now < reach(old),
            std::cmp::Ordering::Equal => false,
            std::cmp::Ordering::Greater => {
                params.kind.is_window() && now < old.end && old.charged_at >= new.start
            }
        };
        let sources = self.periods.iter().filter(carries_over);
        if let Some(source) = sources.max_by_key(|period| period.standing(self.reset).counted) {
            (new.tallies, new.charged_at) = (source.tallies.clone(), source.charged_at);
        }
        let earlier = self.periods.iter().filter(|period| period.width == new.width);
        new.start = earlier.map(|period| period.end).fold(new.start, u64::max);
        new.apply(params);
        new
    }

    /// The period that ends where the one at `index` starts.
    pub(super) fn previous(&self, index: usize) -> Option<&Period> {
        let Period { width, start, .. } = self.periods[index];
        self.periods.iter().find(|period| (period.width, period.end) == (width, start))
    }

    /// The sum over the longest periods.
    pub(crate) fn standing(&self) -> Standing {
        let width = self.periods.iter().map(|period| period.width).max().unwrap_or(0);
        let periods = self.periods.iter().filter(|period| period.width == width);
        periods.map(|period| period.standing(self.reset)).fold(Standing::default(), |sum, one| {
            Standing {
                counted: sum.counted + one.counted,
                grant_left: sum.grant_left + one.grant_left,
                grant_spent: sum.grant_spent + one.grant_spent,
            }
        })
    }

    /// The sum of what each period has used. A charge that counts in two periods is in it twice.
    pub(super) fn sum_of_periods(&self) -> u64 {
        self.periods.iter().map(Period::used).fold(0, u64::saturating_add)
    }

    /// Whether a charge of this lineage came before the last reset. 0 stands for the present.
    pub(super) fn forgives(&self, lineage: u64) -> bool {
        (1..self.reset).contains(&lineage)
    }

    /// Adds `amount` to a counter of each period that holds `time`. `own` is the index of the operation's period.
    pub(super) fn add(
        &mut self,
        (params, own): (&Params, usize),
        [time, now]: [u64; 2],
        lineage: u64,
        counter: Counter,
        amount: u64,
    ) {
        let lineage = if self.forgives(lineage) { self.reset - 1 } else { self.lineage };
        let width = params.width();
        let own = match time >= self.periods[own].start.min(now) {
            true => own,
            false => (self.periods.iter().position(|it| it.width == width && it.holds(time)))
                .unwrap_or_else(|| {
                    let mut period = Period::new(params.kind, width, params.window_at(time));
                    period.apply(params);
                    self.periods.push(period);
                    self.periods.len() - 1
                }),
        };
        for (index, period) in self.periods.iter_mut().enumerate() {
            if index == own || period.width != width && period.holds(time) {
                let tally = period.tally(lineage);
                let charged = tally.charged;
                *counter(tally) = counter(tally).saturating_add(amount).min(MAX_COUNT);
                if tally.charged > charged {
                    period.charged_at = period.charged_at.max(time);
                }
            }
        }
    }

    /// Whether merging `other` would add nothing. It may say no where tallies were added up.
    pub(crate) fn covers(&self, other: &Self, now: u64) -> bool {
        let covers = |theirs: &Period| {
            let ours = self.periods.iter().find(|ours| ours.is_same(theirs, now));
            theirs.told <= ours.map_or(0, |ours| ours.told)
                && theirs.tallies.iter().all(|tally| {
                    let mut ours = ours.into_iter().flat_map(|period| &period.tallies);
                    ours.any(|it| {
                        (it.first, it.last) == (tally.first, tally.last) && it.has_counts_of(tally)
                    })
                })
        };
        self.reset >= other.reset
            && other.periods.iter().filter(|period| period.keep_until > now).all(covers)
    }

    /// Raises the period at `index` to the shorter ones that were charged within it. It lacks their charges if it was
    /// lost while they went on counting.
    fn include_shorter(&mut self, index: usize) {
        let mut longer = std::mem::take(&mut self.periods[index]);
        for shorter in &self.periods {
            if (1..longer.width).contains(&shorter.width)
                && longer.holds(shorter.charged_at.max(shorter.start))
            {
                longer.join(&Period { keep_until: 0, ..shorter.clone() });
            }
        }
        self.periods[index] = longer;
    }

    /// Raises the running period at `index`, which was lost in `lineage`, to what longer ones have counted since.
    fn include_longer(&mut self, index: usize, lineage: u64) {
        let mut shorter = std::mem::take(&mut self.periods[index]);
        for longer in &self.periods {
            // A period that has had only refunds has no time of a charge, and those refunds are wanted.
            let is_all_earlier = (1..shorter.start).contains(&longer.charged_at);
            if longer.width > shorter.width && longer.holds(shorter.start) && !is_all_earlier {
                let tallies = longer.tallies.iter().filter(|tally| tally.first > lineage);
                shorter.join(&Period { tallies: tallies.copied().collect(), ..Period::default() });
            }
        }
        self.periods[index] = shorter;
    }

    /// Adds the periods that only `other` has, with none of its counts.
    pub(super) fn add_periods_of(&mut self, other: &Self, now: u64) {
        for theirs in other.periods.iter().filter(|period| period.keep_until > now) {
            if !self.periods.iter().any(|ours| ours.is_same(theirs, now)) {
                self.periods.push(Period {
                    tallies: SmallVec::new(),
                    charged_at: 0,
                    told: 0,
                    ..*theirs
                });
                self.include_shorter(self.periods.len() - 1);
                if theirs.holds(now) {
                    self.include_longer(self.periods.len() - 1, other.lineage);
                }
            }
        }
    }

    /// Merges `other` into this ledger, and returns whether that added anything.
    pub(crate) fn join(&mut self, other: &Self, now: u64) -> bool {
        let mut gained = (other.reset > self.reset).then_some(other.reset);
        self.reset = self.reset.max(other.reset);
        self.add_periods_of(other, now);
        for theirs in other.periods.iter().filter(|period| period.keep_until > now) {
            let Some(ours) = self.periods.iter_mut().find(|ours| ours.is_same(theirs, now)) else {
                continue;
            };
            if theirs.charged_at > ours.charged_at && theirs.quota.calendar > 0 {
                ours.quota = theirs.quota;
            }
            gained = gained.max((theirs.told > ours.told).then_some(0)).max(ours.join(theirs));
            ours.told = ours.told.max(theirs.told);
        }
        if self.name.is_empty() {
            self.name = other.name.clone();
        }
        if gained.is_some() {
            (0..self.periods.len()).for_each(|index| self.include_shorter(index));
        }
        // Another node may know still more of such a lineage, and its merge would hide what is charged to it now.
        if gained >= Some(self.lineage) {
            self.start_lineage();
        }
        if gained.is_some() && !(1..=other.last_width).contains(&self.last_width) {
            self.last_width = other.last_width;
        }
        gained.is_some()
    }

    /// Marks a threshold as told if `amount` has been used. True only for the first who does that.
    pub(crate) fn claim(&mut self, Claim { width, end, share }: Claim, amount: u64) -> bool {
        let period =
            self.periods.iter_mut().find(|period| (period.width, period.end) == (width, end));
        period
            .filter(|period| period.told < share && period.used() >= amount)
            .map(|period| period.told = share)
            .is_some()
    }

    /// Whether any of its periods holds `time`.
    pub(crate) fn holds(&self, time: u64) -> bool {
        self.periods.iter().any(|period| period.holds(time))
    }

    /// How much of `amount`, which has just been added to `counter` at `time`, a merge of `known` would hide. That
    /// happens in a store that has gone back to an older copy, and counts in a lineage which `known` has more of.
    pub(crate) fn hidden_by(&self, known: &Self, time: u64, counter: Counter, amount: u64) -> u64 {
        let value = |period: &Period| {
            let tally = period
                .tallies
                .iter()
                .find(|tally| (tally.first, tally.last) == (self.lineage, self.lineage));
            tally.map_or(0, |tally| *counter(&mut { *tally }))
        };
        let hidden = self.periods.iter().filter(|period| period.holds(time)).filter_map(|ours| {
            let theirs = value(known.periods.iter().find(|theirs| theirs.is_same(ours, time))?);
            Some(
                value(ours)
                    .checked_sub(amount)
                    .map_or(0, |before| theirs.saturating_sub(before).min(amount)),
            )
        });
        hidden.min().unwrap_or(0)
    }

    /// Gives `put` each number of the ledger. Their order is a stored format.
    pub(crate) fn write(&self, mut put: impl FnMut(u64)) {
        let counts = self.periods.len() as u64 + NAME_UNIT * self.name.len() as u64;
        let head = [self.lineage, self.reset, self.last_width, counts];
        head.iter().chain(&self.name).copied().for_each(&mut put);
        for &Period { width, start, end, keep_until, charged_at, quota, told, ref tallies } in
            &self.periods
        {
            let AppliedQuota { burst, overage, calendar } = quota;
            let times = [width, start, end, keep_until, charged_at];
            let rest = [burst, overage, calendar, told, tallies.len() as u64];
            times.into_iter().chain(rest).for_each(&mut put);
            for &Tally { first, last, charged, refunded, granted } in tallies {
                [first, last, charged, refunded, granted].into_iter().for_each(&mut put);
            }
        }
    }

    /// The ledger that [`write`](Self::write) gave these numbers for.
    pub(crate) fn read(mut next: impl FnMut() -> Option<u64>) -> Option<Self> {
        let mut next = || next().filter(|&number| number <= MAX_COUNT);
        let (lineage, reset, last_width) = (next()?, next()?, next()?);
        let counts = next().filter(|&counts| counts < NAME_UNIT * NAME_UNIT)?;
        let name = (0..counts / NAME_UNIT).map(|_| next()).collect::<Option<_>>()?;
        let mut ledger = Self { lineage, reset, last_width, name, periods: SmallVec::new() };
        for _ in 0..Some(counts % NAME_UNIT).filter(|&count| count <= MAX_PERIODS as u64)? {
            let (width, start, end) = (next().filter(|&width| width > 0)?, next()?, next()?);
            let mut period = Period {
                width,
                start,
                end,
                keep_until: next()?,
                charged_at: next()?,
                quota: AppliedQuota { burst: next()?, overage: next()?, calendar: next()? },
                told: next()?,
                tallies: SmallVec::new(),
            };
            for _ in 0..next().filter(|&count| count <= MAX_TALLIES as u64)? {
                period.tallies.push(Tally {
                    first: next()?,
                    last: next()?,
                    charged: next()?,
                    refunded: next()?,
                    granted: next()?,
                });
            }
            ledger.periods.push(period);
        }
        Some(ledger)
    }
}
