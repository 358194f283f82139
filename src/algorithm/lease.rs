//! Prefetch: the tokens that one node holds for one key, and when it asks for more.
//!
//! The store is debited before a token is held here, and a token lapses one lease life after it was
//! asked for. Those two facts are the bound; all else here is about wasting little and calling seldom.

use super::{bucket::TICKS_PER_NANO, pace::Pace, step::Reading};
use crate::clock::{MILLISECOND, SECOND};

/// The share of a lease's life that its tokens should last.
const LASTS: f64 = 0.4;
/// How long a shard is left alone after it failed, or answered too slowly for a lease.
const REST: u64 = SECOND;

/// How long a lease lives: 100 ms, or a tenth of the time to refill the burst.
#[inline]
pub(crate) fn life(pace: &Pace) -> u64 {
    (pace.refill(pace.burst) / 10).min(100 * MILLISECOND)
}

/// What a request can do with the lease as it stands.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Spend {
    /// It is paid for, from the batch that lapses at this time.
    Paid(u64),
    /// The quota is used up; nothing more will be asked for during this time.
    Refused(u64),
    /// More tokens are on their way.
    Await,
    /// It has to be checked exactly.
    Exact,
}

/// A lease to ask the store for.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Ask {
    pub shard: u16,
    pub want: u32,
    pub life: u64,
    pub at: u64,
}

#[derive(Debug, Clone, Copy, Default)]
struct Batch {
    tokens: u32,
    lapses: u64,
}

#[derive(Debug, Clone, Copy, Default)]
struct Shard {
    resting_until: u64,
    /// Whether it rests because it is empty, and not because it failed.
    empty: bool,
}

/// Tokens asked of this node in a nanosecond, of late.
#[derive(Debug, Default)]
struct Demand {
    rate: f64,
    since: u64,
    tokens: u64,
}

impl Demand {
    #[inline]
    fn note(&mut self, cost: u32, life: u64, now: u64) {
        let elapsed = now - self.since;
        // A few requests say little, so a slow key is watched for longer.
        let stale = elapsed >= 5 * life;
        if stale || (elapsed >= life / 4 && self.tokens >= 16) {
            let rate = self.tokens as f64 / elapsed.max(1) as f64;
            self.rate = if stale || self.rate == 0.0 { rate } else { (self.rate + rate) / 2.0 };
            (self.since, self.tokens) = (now, 0);
        }
        self.tokens += u64::from(cost);
    }

    fn rate(&self, life: u64, now: u64) -> f64 {
        let spike = self.tokens as f64 / (now - self.since).max(life / 10).max(1) as f64;
        if self.tokens >= 16 && spike > 2.0 * self.rate { spike } else { self.rate }
    }
}

#[derive(Debug)]
pub(crate) struct Lease {
    /// The older batch, then the newer.
    batches: [Batch; 2],
    /// Renewal starts when no more than this is held.
    low: u32,
    asking: bool,
    demand: Demand,
    shards: Box<[Shard]>,
    /// The shard that was asked last. Taking turns spreads one node's demand over all of them.
    turn: u16,
    /// No shard can be asked before this time.
    quiet_until: u64,
    /// Whether that is because all of them are empty.
    exhausted: bool,
    /// Tokens that lapsed since the last answer.
    lapsed: u64,
    /// What the store had left at the last answer, over all shards.
    stored: u32,
    blocked_until: u64,
    random: fastrand::Rng,
}

impl Lease {
    pub(crate) fn new(shards: u16, mut random: fastrand::Rng, now: u64) -> Self {
        Self {
            batches: Default::default(),
            low: 0,
            asking: false,
            demand: Demand { since: now, ..Demand::default() },
            shards: vec![Shard::default(); shards.into()].into(),
            turn: random.u16(..shards),
            quiet_until: 0,
            exhausted: false,
            lapsed: 0,
            stored: 0,
            blocked_until: 0,
            random,
        }
    }

    /// Notes a new request and pays for it if it can. `fresh` is false when a request tries again.
    #[inline]
    pub(crate) fn spend(
        &mut self,
        pace: &Pace,
        life: u64,
        cost: u32,
        fresh: bool,
        now: u64,
    ) -> (Spend, Option<Ask>) {
        if fresh {
            self.demand.note(cost, life, now);
        }
        self.drop_lapsed(now);
        let paid = self.held() >= cost && self.held() > 0;
        let [older, newer] = &mut self.batches;
        let lapses = if older.tokens > 0 { older.lapses } else { newer.lapses };
        if paid {
            let first = older.tokens.min(cost);
            older.tokens -= first;
            newer.tokens -= cost - first;
        }
        let due = !paid || (older.tokens == 0 && newer.tokens <= self.low);
        let ask = if due && !self.asking { self.ask(pace, cost, life, now) } else { None };
        let spend = match self.refusing(cost, now) {
            _ if paid => Spend::Paid(lapses),
            Some(wait) => Spend::Refused(wait),
            None if self.asking => Spend::Await,
            None => Spend::Exact,
        };
        (spend, ask)
    }

    /// The time for which this node refuses `cost` by itself, if it does.
    #[inline]
    pub(crate) fn refusing(&self, cost: u32, now: u64) -> Option<u64> {
        (self.exhausted && now < self.quiet_until && self.held() < cost.max(1))
            .then(|| self.quiet_until.max(self.blocked_until) - now)
    }

    pub(crate) fn refund(&mut self, cost: u32, lapses: u64) {
        if let Some(batch) = self.batches.iter_mut().find(|batch| batch.lapses == lapses) {
            batch.tokens = batch.tokens.saturating_add(cost);
        }
    }

    #[inline]
    pub(crate) fn shards(&self) -> u16 {
        self.shards.len() as u16
    }

    /// What is thought to be left, here and in the store.
    #[inline]
    pub(crate) fn remaining(&self) -> u32 {
        self.stored.saturating_add(self.held())
    }

    /// The time from which this lease can be forgotten.
    #[inline]
    pub(crate) fn idle_at(&self, now: u64) -> u64 {
        if self.asking { u64::MAX } else { self.quiet_until.max(now + SECOND) }
    }

    /// Takes in the store's answer to `ask`, or its failure. Returns the tokens that have lapsed.
    pub(crate) fn answered(&mut self, ask: Ask, reading: Option<Reading>, now: u64) -> u64 {
        self.asking = false;
        self.drop_lapsed(now);
        let shards = u32::from(self.shards());
        let round_trip = now - ask.at;
        let mut rest = Shard { resting_until: now + REST, empty: false };
        if let Some(reading) = reading {
            if reading.granted > 0 {
                // What is left of the two joins under the earlier end, which can only be safe.
                let [older, newer] = self.batches;
                let lapses = if older.tokens > 0 { older.lapses } else { newer.lapses };
                self.batches = [
                    Batch { tokens: self.held(), lapses },
                    Batch { tokens: reading.granted, lapses: ask.at + ask.life },
                ];
            }
            self.stored = reading.remaining.saturating_mul(shards);
            self.blocked_until = now + reading.wait;
            let in_transit = self.demand.rate(ask.life, now) * 2.0 * round_trip as f64;
            self.low = (in_transit as u32).clamp(ask.want / 4, ask.want);
            if reading.granted < ask.want {
                // Each shard rests for as many turns as there are shards, which holds the calls to
                // the same rate, but never for so long that it would fill up.
                let turns = (f64::from(shards) * (0.3 + 0.2 * self.random.f64())).min(7.0);
                rest = Shard { resting_until: now + (turns * ask.life as f64) as u64, empty: true };
            } else if round_trip < ask.life * 3 / 4 {
                rest = Shard::default();
            }
        }
        self.shards[usize::from(ask.shard)] = rest;
        self.quiet_until = self.shards.iter().map(|shard| shard.resting_until).min().unwrap_or(0);
        self.exhausted = self.shards.iter().all(|shard| shard.empty);
        std::mem::take(&mut self.lapsed)
    }

    #[inline]
    fn held(&self) -> u32 {
        self.batches[0].tokens.saturating_add(self.batches[1].tokens)
    }

    #[inline]
    fn drop_lapsed(&mut self, now: u64) {
        for batch in &mut self.batches {
            if now >= batch.lapses && batch.tokens > 0 {
                self.lapsed += u64::from(std::mem::take(&mut batch.tokens));
            }
        }
    }

    fn ask(&mut self, pace: &Pace, cost: u32, life: u64, now: u64) -> Option<Ask> {
        if now < self.quiet_until {
            return None;
        }
        let demand = (self.demand.rate(life, now) * LASTS * life as f64).round() as u64;
        let refills = life * TICKS_PER_NANO / pace.span;
        // Whole requests only: a part of one could not be spent.
        let cost = u64::from(cost.max(1));
        let want = demand.min(refills) / cost * cost;
        if want < 2 * cost {
            return None;
        }
        let count = self.shards();
        self.turn = (1..=count)
            .map(|step| (self.turn + step) % count)
            .find(|&shard| self.shards[usize::from(shard)].resting_until <= now)?;
        self.asking = true;
        Some(Ask { shard: self.turn, want: want as u32, life, at: now })
    }
}
