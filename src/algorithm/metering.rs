//! Reads a [`Ledger`] as a bill: what was used in each period, and which thresholds that has reached.

use super::{
    calendar::Anchor,
    ledger::{AppliedQuota, Ledger, Period},
    operation::Claim,
    params::Params,
};
use crate::{
    clock::from_micros,
    key::Key,
    quota::MAX_COUNT,
    usage::{PeriodUsage, Usage},
};

/// A share of a limit is counted in these.
pub(crate) const MILLIONTHS: u64 = 1_000_000;
/// A longer key is recorded as its start.
const MAX_NAME: usize = 512;
/// A ledger's numbers are doubles in Redis, and so hold this many bytes each.
const WORD: usize = 6;

/// A key as [`Ledger::name`] has it: the length of its packed form, and then those bytes. It is empty for a digest.
pub(crate) fn name_of(key: &Key) -> Box<[u64]> {
    if key.is_digest() {
        return Box::default();
    }
    let packed = key.cut(MAX_NAME).pack();
    let word = |bytes: &[u8]| bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
    [packed.len() as u64].into_iter().chain(packed.chunks(WORD).map(word)).collect()
}

impl AppliedQuota {
    /// The limit without its overage; `u64::MAX` if it is unlimited.
    fn limit(&self) -> u64 {
        Some(self.burst.saturating_sub(self.overage))
            .filter(|&limit| limit < MAX_COUNT)
            .unwrap_or(u64::MAX)
    }
}

impl Period {
    /// `rule` stands in where the period has no record of its quota.
    fn usage(&self, rule: &Params) -> PeriodUsage {
        let used = self.used();
        let granted = self.tallies.iter().map(|tally| tally.granted).sum();
        let limit = self.quota.known().unwrap_or(AppliedQuota::of(rule)).limit();
        let (start, end) = (from_micros(self.start), from_micros(self.end));
        PeriodUsage {
            start,
            end,
            used,
            limit,
            granted,
            overage: used.saturating_sub(limit).saturating_sub(granted),
        }
    }
}

impl Ledger {
    pub(crate) fn key(&self) -> Option<Key> {
        let (&length, words) = self.name.split_first()?;
        let bytes = words.iter().flat_map(|word| word.to_le_bytes().into_iter().take(WORD));
        Key::unpack(&bytes.take(length as usize).collect::<Vec<_>>())
    }

    /// The period whose quota a request last had, with that quota and its anchor.
    pub(crate) fn last_applied(&self) -> Option<(u64, AppliedQuota, Option<Anchor>)> {
        let known = self.periods.iter().filter(|period| period.quota.known().is_some());
        let period = known.max_by_key(|period| (period.width == self.last_width, period.start))?;
        Some((period.width, period.quota, period.quota.anchor()))
    }

    /// The key's bill at `now`, in microseconds. A charge counts in each period that is running, so of periods that
    /// overlap only the longest is shown.
    pub(crate) fn usage(&self, client: Key, rule: &Params, now: u64) -> Usage {
        let is_longest = |period: &&Period| {
            !self
                .periods
                .iter()
                .any(|it| it.width > period.width && it.start < period.end && period.start < it.end)
        };
        let mut periods: Vec<_> =
            self.periods.iter().filter(|it| it.keep_until > now).filter(is_longest).collect();
        periods.sort_by_key(|period| std::cmp::Reverse(period.start));
        let current = match periods.first() {
            Some(period) if period.end > now => periods.remove(0).usage(rule),
            latest => {
                let known = latest
                    .and_then(|period| Some(period.quota.known()?.applied_to(rule, period.width)));
                let params = known.unwrap_or(*rule);
                let [start, end] = params.window_at(now);
                let start = latest.map_or(start, |latest| start.max(latest.end));
                Period { start, end, ..Period::default() }.usage(&params)
            }
        };
        let closed = periods.iter().take(rule.history.into()).map(|period| period.usage(rule));
        Usage { client, current, closed: closed.collect() }
    }

    /// For each period, the lowest of `shares` that it has reached without `pending` and not yet told of, and the
    /// usage which that share stands for. `shares` are millionths, in order.
    pub(crate) fn due(&self, shares: &[u64], pending: u64) -> impl Iterator<Item = (Claim, u64)> {
        self.periods.iter().filter_map(move |period| {
            let limit = Some(period.quota.known()?.limit())
                .filter(|limit| (1..u64::MAX).contains(limit))?;
            let &share = shares.iter().find(|&&share| share > period.told)?;
            let amount = (u128::from(limit) * u128::from(share)).div_ceil(MILLIONTHS.into());
            let claim = Claim { width: period.width, end: period.end, share };
            (amount <= period.used().saturating_sub(pending).into())
                .then_some((claim, amount as u64))
        })
    }

    /// The period of `claim`, if its threshold has been told.
    pub(crate) fn told(&self, claim: Claim, rule: &Params) -> Option<PeriodUsage> {
        let period = self
            .periods
            .iter()
            .find(|period| (period.width, period.end) == (claim.width, claim.end))?;
        (period.told >= claim.share).then(|| period.usage(rule))
    }
}
