//! A quota worked out for one algorithm, once, when its rule is built.

use std::time::Duration;

use super::{
    block_for::Repeats,
    calendar::{Anchor, Calendar},
};
use crate::{
    clock::{SECOND, nanos},
    quota::{MAX_COUNT, Quota},
};

/// A bucket counts time in ticks. Whole nanoseconds would admit up to 1% too much near 10 million a second.
pub(crate) const TICKS_PER_NANO: u64 = 16;
/// The most ticks that a bucket can owe: about nine years. It leaves room for governor's unchecked sums.
pub(super) const MAX_DEBT: u64 = 1 << 62;
/// The largest limit of a sliding log.
pub(super) const MAX_LOG: u64 = 100_000;
pub(crate) const DAY: u64 = 86_400 * SECOND;

/// The field of a rule that cannot work, and why.
pub(crate) type Problem = (&'static str, &'static str);

/// How a quota is counted.
///
/// ```
/// use tower_quota::{Algorithm, Quota, Rule};
///
/// let monthly = Rule::new("monthly", Quota::per_month(10_000)).algorithm(Algorithm::FixedWindow);
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "config", derive(serde::Deserialize), serde(rename_all = "kebab-case"))]
#[non_exhaustive]
pub enum Algorithm {
    /// GCRA. Admits a burst at once and refills evenly. This is the default for a period under a day.
    #[default]
    TokenBucket,
    /// Lets requests out evenly spaced, and queues up to `burst` of them.
    LeakyBucket,
    /// Counts within windows that follow the calendar. This is the default for a period of a day or more.
    FixedWindow,
    /// Counts within the current window, plus the share of the last one that is still in reach.
    SlidingWindow,
    /// Remembers each request for one period. Exact, for limits up to 100,000.
    SlidingLog,
}

/// What a rule counts, and how. The Lua and the stored bytes go by the same numbers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    Token = 1,
    Leaky,
    Fixed,
    Sliding,
    Log,
    Slots,
    Breaker,
}

impl Kind {
    #[inline]
    pub(crate) fn is_window(self) -> bool {
        matches!(self, Self::Fixed | Self::Sliding)
    }

    #[inline]
    pub(crate) fn is_bucket(self) -> bool {
        matches!(self, Self::Token | Self::Leaky)
    }
}

impl From<Algorithm> for Kind {
    fn from(algorithm: Algorithm) -> Self {
        match algorithm {
            Algorithm::TokenBucket => Self::Token,
            Algorithm::LeakyBucket => Self::Leaky,
            Algorithm::FixedWindow => Self::Fixed,
            Algorithm::SlidingWindow => Self::Sliding,
            Algorithm::SlidingLog => Self::Log,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Params {
    pub kind: Kind,
    /// Whether a charge is pending until its response is known. Pending charges start no block.
    pub counts_responses: bool,
    /// Whether the rule has quotas with different periods, such as a daily default and a monthly plan.
    pub several_periods: bool,
    /// Whether the key's state is in a store, where other nodes change it too.
    pub is_shared: bool,
    /// Whether an operation starts a [`Ledger`](super::Ledger) for a key that has none.
    pub keeps_ledger: bool,
    /// Whether the rule has `history` or `notify_at`, so that each of its keys has a ledger.
    pub is_metered: bool,
    /// How many closed periods a ledger keeps.
    pub history: u8,
    /// A breaker opens at this many failures among `burst` responses.
    pub trip: u16,
    pub repeats: Repeats,
    pub calendar: Calendar,
    /// The most that can be used at once.
    pub burst: u64,
    /// The part of `burst` that lies beyond the limit which clients are told of.
    pub overage: u64,
    /// The ticks between two tokens of a bucket; 0 for any other kind.
    pub interval: u64,
    /// In nanoseconds: the quota's period, a shared slot's TTL, or the time that a breaker stays open.
    pub period: u64,
    pub warm_up: u64,
    /// The nanoseconds of a key's first block, or 0 if a refusal starts none.
    pub block_for: u64,
}

impl Params {
    pub(crate) fn new(kind: Kind, burst: u64, period: u64) -> Self {
        Self {
            kind,
            counts_responses: false,
            several_periods: false,
            is_shared: false,
            keeps_ledger: false,
            is_metered: false,
            history: 0,
            overage: 0,
            trip: 0,
            repeats: Repeats::default(),
            calendar: Calendar::default(),
            burst,
            interval: 0,
            period,
            warm_up: 0,
            block_for: 0,
        }
    }

    /// The same rule under a quota that is only known at run time.
    pub(crate) fn with_quota(self, quota: Quota) -> Result<Self, Problem> {
        let params = Self { several_periods: true, ..self }.for_quota(quota)?;
        // A check without this quota would drop the log's older entries, unless a ledger tells it of them.
        let outlasts_rule = self.kind == Kind::Log && params.period > self.period;
        Ok(Self { keeps_ledger: params.keeps_ledger || outlasts_rule, ..params })
    }

    /// The same rule under `quota`.
    pub(crate) fn for_quota(self, quota: Quota) -> Result<Self, Problem> {
        let (burst, interval, period) = match (self.kind, quota.slots()) {
            (Kind::Breaker, _) => return Err(("limit", "a breaker has no quota")),
            (Kind::Slots, _) if quota.is_unlimited() => (u64::MAX, 0, self.period),
            (Kind::Slots, Some(slots)) => (slots, 0, self.period),
            (Kind::Slots, None) => return Err(("limit", "an `in_flight` rule takes a number")),
            (_, Some(_)) => {
                return Err(("limit", "a number needs `in_flight`; write a limit like \"100/s\""));
            }
            _ if quota.is_unlimited() => (u64::MAX, 1_000, 1_000),
            _ if quota.period().is_zero() => return Err(("limit", "the period is zero")),
            (Kind::Fixed, _)
                if quota.count() == 0
                    && (quota.is_long() || self.is_metered || quota.own_overage().is_some()) =>
            {
                (0, 0, width(Kind::Fixed, quota)?)
            }
            _ if quota.count() == 0 => (0, 1_000, 1_000),
            _ if quota.count() > MAX_COUNT => return Err(("limit", "the count is above 2^53")),
            _ if quota.burst_size() == 0 => {
                let why = "a burst of 0 admits nothing; to refuse all, set the limit to 0";
                return Err(("burst", why));
            }
            (kind, _) if kind.is_bucket() => (
                quota.burst_size(),
                interval(quota)?,
                nanos(quota.period()).clamp(1_000, 3_660 * DAY),
            ),
            (kind, _) => (quota.count(), 0, width(kind, quota)?),
        };
        // In memory a window starts its ledger by itself, when it meets a second period.
        let may_lose_usage = self.is_shared || self.several_periods && !self.kind.is_window();
        Ok(Self {
            calendar: self.calendar.with_unit(quota.months(), quota.is_weeks()),
            keeps_ledger: may_lose_usage && period >= DAY || self.is_metered,
            overage: 0,
            burst,
            interval,
            period,
            ..self
        })
    }

    /// The same quota, with room for this much more.
    pub(crate) fn with_overage(self, overage: u64) -> Self {
        let burst = self.burst.saturating_add(overage).min(MAX_COUNT);
        Self { burst, overage: burst.saturating_sub(self.burst), ..self }
    }

    /// The most that can be used at once without overage.
    #[inline(always)]
    pub(crate) fn limit(&self) -> u64 {
        self.burst - self.overage
    }

    /// Whether it is a fixed window that people bill by. That counts all that runs, also in shadow or under an
    /// unlimited plan.
    #[inline]
    pub(crate) fn is_billed(&self) -> bool {
        self.kind == Kind::Fixed && (self.is_long() || self.is_metered)
    }

    /// The microseconds for which a period is kept after its end. A calendar's periods are up to a thirtieth and an
    /// hour longer than their usual width.
    pub(crate) fn keep_for(&self) -> u64 {
        let spare = if self.is_long() && self.history > 0 { DAY / 1_000 / 24 } else { 0 };
        let months = if self.calendar.months() > 0 { self.width() / 30 } else { 0 };
        u64::from(self.history) * (self.width() + months) + spare
    }

    /// The same quota, with periods that run from `anchor`. Only fixed windows of a day or more heed it.
    pub(crate) fn anchored(self, anchor: Anchor) -> Self {
        match self.kind == Kind::Fixed && self.is_long() {
            true => Self { calendar: self.calendar.anchored(anchor, self.width()), ..self },
            false => self,
        }
    }

    /// Whether the period is a day or more.
    #[inline]
    pub(crate) fn is_long(&self) -> bool {
        self.period >= DAY
    }

    /// The period in microseconds, the unit of windows and ledgers.
    #[inline]
    pub(crate) fn width(&self) -> u64 {
        self.period / 1_000
    }

    /// The calendar that periods follow, unless they are simply counted from the epoch.
    #[inline]
    pub(crate) fn calendar(&self) -> Option<Calendar> {
        let has_calendar = self.is_long() && self.kind != Kind::Sliding;
        (self.calendar != Calendar::default() && has_calendar).then_some(self.calendar)
    }

    /// The end of the window that holds `time`. Both are microseconds since the epoch.
    pub(crate) fn end_of_window(&self, time: u64) -> u64 {
        match self.calendar() {
            Some(calendar) => calendar.end_of_window(self.width(), time),
            None => time - time % self.width() + self.width(),
        }
    }

    /// The start and the end of the window that holds `time`.
    pub(crate) fn window_at(&self, time: u64) -> [u64; 2] {
        match self.calendar() {
            Some(calendar) => calendar.starts(self.width(), time, [0, 1]),
            None => [time - time % self.width(), self.end_of_window(time)],
        }
    }

    /// Whether an ordinary request needs no more than a [`KeyState`](super::KeyState).
    #[inline]
    pub(crate) fn is_plain(&self) -> bool {
        !(self.keeps_ledger || self.has_block_history())
    }

    /// Whether a request may change what a key remembers beside a block: its pending cost, how many blocks it
    /// has had, or when the last was set.
    #[inline]
    pub(crate) fn has_block_history(&self) -> bool {
        self.block_for > 0 && (self.counts_responses || self.repeats.grow() || self.is_shared)
    }

    /// The length of the block that follows `earlier` ones.
    pub(super) fn block_after(&self, earlier: u64) -> u64 {
        let mut repeats = self.repeats.lengths().iter().take(earlier as usize);
        *repeats.next_back().unwrap_or(&self.block_for)
    }

    /// The same rule at `share` of its rate, with a burst of `burst`.
    pub(crate) fn scaled(self, share: f64, burst: u64) -> Self {
        let interval = match self.kind.is_bucket() {
            true => exact_in_lua((self.interval as f64 / share) as u64, burst),
            false => 0,
        };
        Self { burst, interval, overage: 0, ..self }
    }

    /// One of `shards` parts of a bucket. The parts' rates and bursts add up to the whole.
    pub(crate) fn shard(self, shard: u16, shards: u16) -> Self {
        let (shard, shards) = (u64::from(shard), u64::from(shards));
        let burst = self.burst / shards + u64::from(shard < self.burst % shards);
        Self { burst, interval: exact_in_lua(self.interval.saturating_mul(shards), burst), ..self }
    }

    /// Whether `need` can ever be there. A limit of 0 refuses even what costs nothing.
    #[inline(always)]
    pub(crate) fn can_hold(&self, need: u64) -> bool {
        need.max(1) <= self.burst
    }

    /// Whether only the key's state can tell if `need` is there. Under a billed window, a grant makes room for
    /// more than the limit. Any other limit refuses that at once, so that `0/s` never asks a store.
    #[inline(always)]
    pub(crate) fn may_pass(&self, need: u64) -> bool {
        self.can_hold(need) || need > 0 && self.is_billed()
    }

    /// The nanoseconds in which a bucket refills `tokens`.
    #[inline]
    pub(crate) fn refill(&self, tokens: u64) -> u64 {
        self.interval.saturating_mul(tokens).div_ceil(TICKS_PER_NANO)
    }
}

/// The ticks between two tokens of a bucket.
fn interval(quota: Quota) -> Result<u64, Problem> {
    let (count, burst) = (quota.count(), quota.burst_size());
    let field = if burst > count { "burst" } else { "limit" };
    let interval = quota.period().as_nanos() * u128::from(TICKS_PER_NANO) / u128::from(count);
    if interval == 0 {
        return Err((
            "limit",
            "a bucket's rate is at most 16 billion a second; use a fixed window",
        ));
    }
    if interval.saturating_mul(burst.into()) > MAX_DEBT.into() {
        return Err((field, "the burst would take more than 9 years to refill"));
    }
    match exact_in_lua(interval as u64, burst) {
        exact if exact < interval as u64 - interval as u64 / 1_000 => {
            Err((field, "a bucket cannot count this many to 0.1%; use a fixed window"))
        }
        exact => Ok(exact),
    }
}

/// Drops an interval's lowest bits where a full bucket's debt would not be exact in a double, so that Lua
/// counts as Rust does. For a burst under 2^32 that is less than a millionth of the interval.
fn exact_in_lua(interval: u64, burst: u64) -> u64 {
    let interval = interval.min(MAX_DEBT / burst.max(1));
    let spare = (u64::BITS - (interval * burst).leading_zeros()).saturating_sub(52);
    interval >> spare << spare
}

/// The nanoseconds of a window or a log, in whole microseconds as Redis has them.
fn width(kind: Kind, quota: Quota) -> Result<u64, Problem> {
    let period = quota.period();
    if quota.has_own_burst() && quota.burst_size() != quota.count() {
        Err(("burst", "only token and leaky buckets have a burst"))
    } else if period < Duration::from_millis(1) || nanos(period) > 366 * DAY {
        Err(("limit", "the period of a window or a log must be from 1 ms to 366 days"))
    } else if kind == Kind::Log && quota.count() > MAX_LOG {
        Err(("limit", "a sliding log takes limits up to 100000; use a sliding window"))
    } else {
        Ok(nanos(period) / 1_000 * 1_000)
    }
}
