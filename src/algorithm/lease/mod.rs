//! Prefetch: the tokens that one node holds for one key, and when it asks for more.
//!
//! The store is debited before a token is held here, and a token lapses one lease life after it was
//! asked for. Those two facts are the bound; all else here is about wasting little and calling seldom.

mod ask;
mod demand;
mod shards;

pub(crate) use self::ask::{Ask, Reply};
use self::{
    demand::Demand,
    shards::{Heard, Shards},
};
use super::{
    operation::OpResult,
    params::{Params, TICKS_PER_NANO},
};
use crate::clock::{MILLISECOND, SECOND};

/// The share of a lease's life that its tokens should last.
const LASTS: f64 = 0.4;
/// The same while some of several shards are empty. Asking those takes calls too, so the leases
/// from the others must be fewer.
const LASTS_WHEN_SCARCE: f64 = 0.5;
/// After this many answers in a row came too late to be of use, the key is checked exactly.
const LATE: u8 = 3;
/// How often a store that is too slow for leases is tried again.
const PROBE_EVERY: u64 = SECOND;

/// How long a lease lives: 100 ms, or a tenth of the time to refill the burst.
#[inline]
pub(crate) fn life(params: &Params) -> u64 {
    (params.refill(params.burst) / 10).min(100 * MILLISECOND)
}

/// What a request can do with the lease as it stands.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Spend {
    /// It is paid for, from the batch that lapses at this time.
    Paid(u64),
    /// The quota is used up.
    Refused,
    /// More tokens are on their way.
    Await,
    /// No shard has tokens to give, and this one does not answer: the policy decides for it.
    Unanswered(u16),
    /// It has to be checked exactly.
    Exact,
}

#[derive(Debug, Clone, Copy, Default)]
struct Batch {
    tokens: u64,
    lapses: u64,
}

#[derive(Debug)]
pub(crate) struct Lease {
    /// The older batch, then the newer.
    batches: [Batch; 2],
    /// Renewal starts when no more than this is held.
    low: u64,
    asking: bool,
    demand: Demand,
    shards: Shards,
    /// What the requests cost that wait for the renewal in flight.
    queued: u64,
    /// The part of that which the last renewal left unpaid.
    backlog: u64,
    /// The last two round trips to the store. The shorter counts, so that one hiccup changes nothing.
    round_trips: [u64; 2],
    /// How many answers in a row came too late to be of use.
    late: u8,
    /// When a store that was too slow for leases is tried again.
    probe_at: u64,
    /// Tokens that lapsed since the last answer.
    lapsed: u64,
    /// What the store had left at the last answer, over all shards.
    stored: u64,
}

impl Lease {
    pub(crate) fn new(shards: u16, random: fastrand::Rng, now: u64) -> Self {
        Self {
            batches: Default::default(),
            low: 0,
            asking: false,
            demand: Demand::new(now),
            shards: Shards::new(shards, random),
            queued: 0,
            backlog: 0,
            round_trips: [0; 2],
            late: 0,
            probe_at: 0,
            lapsed: 0,
            stored: 0,
        }
    }

    /// Pays for a request if it can, and sets `ask` if a renewal is due. `waits` counts the renewals that
    /// the request has awaited.
    #[inline]
    pub(crate) fn spend(
        &mut self,
        params: &Params,
        life: u64,
        cost: u64,
        waits: u16,
        now: u64,
        ask: &mut Option<Ask>,
    ) -> Spend {
        if waits == 0 {
            self.demand.note(cost, life, now);
        }
        self.drop_lapsed(now);
        if self.held() < cost.max(1) {
            *ask = self.ask(params, cost, life, now);
            return self.run_out(life, cost, waits, now);
        }
        let [older, newer] = &mut self.batches;
        let lapses = if older.tokens > 0 { older.lapses } else { newer.lapses };
        let first = older.tokens.min(cost);
        older.tokens -= first;
        newer.tokens -= cost - first;
        if older.tokens == 0 && newer.tokens < self.low {
            *ask = self.ask(params, cost, life, now);
        }
        Spend::Paid(lapses)
    }

    /// The node's own refusal of `cost`, if it knows that the quota is used up.
    #[inline]
    pub(crate) fn precheck(&self, params: &Params, cost: u64, now: u64) -> Option<OpResult> {
        let refuses = self.shards.all_resting(now) && self.shards.all_empty();
        (refuses && self.held() < cost.max(1)).then(|| self.refusal(params, cost, now))?
    }

    /// A refusal by the shards that are empty, if any is. Its wait is enough for one to refill `cost`.
    #[inline]
    pub(crate) fn refusal(&self, params: &Params, cost: u64, now: u64) -> Option<OpResult> {
        self.shards.refusal(params, cost, now)
    }

    /// Notes that an exact check has drawn on a shard, whose next token then comes at this time.
    pub(crate) fn drawn_on(&mut self, shard: u16, refills_at: u64) {
        self.shards.drawn_on(shard, refills_at);
    }

    /// The time before which this shard is asked for no lease.
    pub(crate) fn rests_until(&self, shard: u16) -> u64 {
        self.shards.rests_until(shard)
    }

    /// Takes back tokens that lapse at `lapses`. They may join a batch that ends sooner, never later.
    pub(crate) fn refund(&mut self, cost: u64, lapses: u64) {
        let [older, newer] = &mut self.batches;
        let batch = if newer.lapses <= lapses { newer } else { older };
        batch.lapses = if batch.tokens > 0 { batch.lapses.min(lapses) } else { lapses };
        batch.tokens = batch.tokens.saturating_add(cost);
    }

    #[inline]
    pub(crate) fn shards(&self) -> u16 {
        self.shards.count()
    }

    /// What is thought to be left, here and in the store.
    #[inline]
    pub(crate) fn remaining(&self) -> u64 {
        self.stored.saturating_add(self.held())
    }

    /// The time from which this lease can be forgotten. No shard rests for as long.
    #[inline]
    pub(crate) fn idle_at(&self, now: u64) -> u64 {
        if self.asking { u64::MAX } else { now + SECOND }
    }

    /// Takes in the end of `ask`. Returns the tokens that have lapsed.
    pub(crate) fn answered(&mut self, ask: Ask, reply: Reply, now: u64) -> u64 {
        self.asking = false;
        self.probe_at = now + PROBE_EVERY;
        self.backlog = std::mem::take(&mut self.queued);
        self.drop_lapsed(now);
        match reply {
            Reply::Answered(result) => self.granted(ask, &result, now),
            Reply::Failed => self.shards.note(&ask, Heard::Nothing, now),
            Reply::Abandoned => self.late = LATE,
        }
        if self.shards.all_resting(now) || self.shards.all_empty() {
            self.backlog = 0;
        }
        std::mem::take(&mut self.lapsed)
    }

    fn granted(&mut self, ask: Ask, result: &OpResult, now: u64) {
        if result.granted > 0 {
            // What is left of the two joins under the earlier end, which can only be safe.
            let [older, newer] = self.batches;
            let lapses = if older.tokens > 0 { older.lapses } else { newer.lapses };
            self.batches = [
                Batch { tokens: self.held(), lapses },
                Batch { tokens: result.granted, lapses: ask.at + ask.life },
            ];
            self.drop_lapsed(now);
        }
        self.backlog = self.backlog.saturating_sub(self.held());
        let round_trip = now.saturating_sub(ask.at);
        self.round_trips = [self.round_trips[1], round_trip];
        self.late = if round_trip < ask.life * 3 / 4 { 0 } else { (self.late + 1).min(LATE) };
        // Tokens that come while others are left must still be spent within their life.
        let lead = (2 * self.round_trip()).clamp(ask.life / 10, ask.life / 4);
        self.low = (self.demand.rate(ask.life, now) * lead as f64) as u64;

        let short = result.granted < ask.want && self.late < LATE;
        self.shards.note(&ask, if short { Heard::Empty(result) } else { Heard::Plenty }, now);
        self.stored = result.remaining.saturating_mul(self.shards().into());
    }

    #[inline]
    fn run_out(&mut self, life: u64, cost: u64, waits: u16, now: u64) -> Spend {
        let resting = self.shards.all_resting(now);
        // Over a slow link a node may never be done asking its empty shards.
        let impatient = u64::from(waits) * self.round_trip() >= life / 4;
        if self.late == LATE {
            Spend::Exact
        } else if self.shards.all_empty() && (resting || impatient) {
            Spend::Refused
        } else if self.asking {
            self.queued += cost;
            Spend::Await
        } else if resting {
            self.shards.pick_silent().map_or(Spend::Exact, Spend::Unanswered)
        } else {
            Spend::Exact
        }
    }

    #[inline]
    fn held(&self) -> u64 {
        self.batches[0].tokens.saturating_add(self.batches[1].tokens)
    }

    fn round_trip(&self) -> u64 {
        self.round_trips[0].min(self.round_trips[1])
    }

    #[inline]
    fn drop_lapsed(&mut self, now: u64) {
        for batch in &mut self.batches {
            if now >= batch.lapses && batch.tokens > 0 {
                self.lapsed += std::mem::take(&mut batch.tokens);
            }
        }
    }

    #[inline]
    fn ask(&mut self, params: &Params, cost: u64, life: u64, now: u64) -> Option<Ask> {
        if self.asking || self.shards.all_resting(now) {
            return None;
        }
        let unit = cost.max(1);
        let want = self.want(params, unit, life, now)?;
        let shard = self.shards.next(params, unit, now)?;
        self.asking = true;
        Some(Ask { shard, want, unit, life, at: now })
    }

    /// The size of the next lease, in whole requests. Fewer than two are not worth one.
    fn want(&mut self, params: &Params, unit: u64, life: u64, now: u64) -> Option<u64> {
        let backlog = std::mem::take(&mut self.backlog) as f64;
        let share = if self.shards.are_scarce() { LASTS_WHEN_SCARCE } else { LASTS };
        let lasts = (share * life as f64).max(self.round_trip() as f64);
        let demand = self.demand.rate(life, now) * lasts + backlog;
        let refills = life * TICKS_PER_NANO / params.interval;
        let most = refills.min(params.burst / u64::from(self.shards()));
        match ((demand / (unit as f64)).round() as u64).min(most / unit) {
            0 | 1 => None,
            // Its tokens will probably come too late again, so it takes the least.
            _ if self.late == LATE => (now >= self.probe_at).then_some(2 * unit),
            requests => Some(requests * unit),
        }
    }
}
