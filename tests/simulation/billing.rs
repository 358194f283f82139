//! Compares a billed rule's usage with the requests that ran, and its thresholds with that usage.

use std::{ops::Range, time::SystemTime};

use tower_quota::{Threshold, Usage};

use crate::{
    ledger::{Entry, Ledger},
    scenario::{MAX_COST, Rule},
};

/// More periods than a run closes.
pub const HISTORY: u32 = 5;
pub const SHARES: [f64; 3] = [0.125, 0.5, 1.0];

/// What one client ran and was told under one rule. No reset or new day clears it.
#[derive(Debug, Clone, Default)]
pub struct Bill {
    pub work: Vec<Work>,
    pub told: Vec<Threshold>,
}

/// A request that ran and counts. It was admitted between its arrival and its start.
#[derive(Debug, Clone, Copy)]
pub struct Work {
    pub arrived: SystemTime,
    pub started: SystemTime,
    pub cost: u64,
}

impl Bill {
    /// The least and the most that `period` can have admitted.
    fn ran(&self, period: &Range<SystemTime>) -> (u64, u64) {
        self.work.iter().fold((0, 0), |(least, most), work| {
            let [arrived, started] = [work.arrived, work.started].map(|it| period.contains(&it));
            (
                least + work.cost * u64::from(arrived && started),
                most + work.cost * u64::from(arrived || started),
            )
        })
    }

    fn times_told(&self, period: &Range<SystemTime>, share: f64) -> usize {
        let is_it =
            |it: &&Threshold| (it.period.start..it.period.end) == *period && it.share == share;
        self.told.iter().filter(is_it).count()
    }
}

/// What may have happened to one key's thresholds.
#[derive(Clone, Copy)]
pub struct Mishaps {
    /// The store has lost data or a reply.
    pub may_repeat: bool,
    /// A node has died, perhaps with a threshold that it had won.
    pub may_omit: bool,
    /// An older copy or a merge may have brought back a pending charge, and that has yet to expire.
    pub may_delay: bool,
}

fn amount(share: f64, limit: u64) -> u64 {
    (share * limit as f64).ceil() as u64
}

/// The promises about one key that are broken. `entry` has its doubts.
pub fn check(
    rule: &Rule,
    entry: &Entry,
    bill: &Bill,
    usage: &Usage,
    mishaps: Mishaps,
    ledger: &Ledger,
) -> Vec<String> {
    let mut broken = Vec::new();
    let periods: Vec<_> = usage.closed.iter().chain([&usage.current]).collect();
    for &period in &periods {
        let during = period.start..period.end;
        let (least, most) = bill.ran(&during);
        let is_exact = least == most && entry.missing + entry.excess == 0;
        ledger.count(if is_exact {
            "periods compared exactly"
        } else {
            "periods compared within a doubt"
        });
        if *period != usage.current {
            ledger.count("closed periods");
        }
        if period.used + entry.missing < least {
            broken.push(format!("usage lost: {least} ran in {period:?}"));
        }
        if period.used > most + entry.excess {
            broken.push(format!("usage invented: {most} ran in {period:?}"));
        }
        let settled = least.saturating_sub(entry.missing).max(period.used.min(least));
        for share in SHARES
            .into_iter()
            .filter(|&it| !mishaps.may_omit && settled >= amount(it, period.limit))
        {
            ledger.count("thresholds that had to be told");
            match bill.times_told(&during, share) {
                0 if mishaps.may_delay => _ = ledger.count("delayed thresholds"),
                0 => broken.push(format!("threshold not told: {share} of {period:?}")),
                _ => {}
            }
        }
    }
    let is_listed = |time| periods.iter().any(|period| (period.start..period.end).contains(&time));
    let unlisted =
        bill.work.iter().filter(|work| !is_listed(work.arrived) && !is_listed(work.started));
    let unlisted: u64 = unlisted.map(|work| work.cost).sum();
    if unlisted > entry.missing {
        broken.push(format!("period lost: {unlisted} ran outside {periods:?}"));
    }
    for Threshold { share, period, .. } in &bill.told {
        let during = period.start..period.end;
        // A day starts with the week's usage if its first request is on the weekly plan.
        let since = if rule.has_longer_plan { SystemTime::UNIX_EPOCH } else { period.start };
        // The plan or the edition may have changed between the claim and its answer.
        // A charge counts while another rule is still deciding on it, and while its refund has yet to be merged.
        if bill.ran(&(since..period.end)).1 + entry.excess + 2 * MAX_COST
            < amount(*share, rule.least_limit())
        {
            broken.push(format!("threshold not reached: {share} of {period:?}"));
        }
        if !mishaps.may_repeat {
            ledger.count("thresholds that could not repeat");
            if bill.times_told(&during, *share) > 1 {
                broken.push(format!("threshold repeated: {share} of {period:?}"));
            }
        }
    }
    broken
}
