//! Drives each key's [`Lease`]: spends it under the cache's lock, and renews it in the background.

use std::sync::Arc;

use tokio::{runtime, sync::oneshot};

use super::{
    cache::{CacheEntry, Prefetch},
    outbox::Outbox,
};
use crate::{
    algorithm::{
        Action, OpResult, Operation, Params, Ticket,
        lease::{self, Ask, Lease, Reply, Spend},
    },
    clock::Now,
    key::Key,
    store::{Answer, Charging, StoreError, Target},
    table::Id,
    telemetry::{self, Counter},
};

/// The most requests that wait for one renewal. The rest are checked exactly.
const MAX_WAITING: usize = 65_536;

/// What prefetch made of a request.
pub(crate) enum Leased {
    Decided(OpResult),
    /// Try again when this is over.
    Renewal(oneshot::Receiver<()>),
    /// The policy decides for this shard. The result is the refusal of the others, if any is empty.
    Unanswered(u16, Option<OpResult>),
    Exact,
}

#[derive(Debug)]
pub(crate) struct Prefetcher {
    outbox: Arc<Outbox>,
    shards: u16,
    asked: Counter,
    granted: Counter,
    lapsed: Counter,
}

impl Prefetcher {
    pub(crate) fn new(outbox: Arc<Outbox>, rule: &Arc<str>, shards: u16) -> Self {
        let tokens = |state: &str| {
            Counter::new(telemetry::LEASE_TOKENS, &[("rule", rule), ("state", &state.into())])
        };
        let (granted, lapsed) = (tokens("granted"), tokens("lapsed"));
        Self { asked: Counter::of_rule(telemetry::LEASES, rule), granted, lapsed, outbox, shards }
    }

    /// Pays for a request from the key's lease. `waits` counts the renewals that it has awaited.
    #[inline(always)]
    pub(crate) fn spend(
        self: &Arc<Self>,
        key: &Key,
        id: Id,
        operation: &Operation,
        waits: u16,
        now: Now,
    ) -> Leased {
        let Operation { ref params, cost, .. } = *operation;
        let life = lease::life(params);
        if life < params.refill(2) || !self.fits_a_shard(operation) {
            return Leased::Exact;
        }
        // These are set in place, since moving them out of the cache's call is slow.
        let (mut leased, mut ask) = (Leased::Exact, None);
        self.outbox.cache.edit(id, now, |entry, time| {
            let now = time.monotonic;
            let prefetch = self.prefetch(entry, now);
            let spend = prefetch.lease.spend(params, life, cost, waits, now, &mut ask);
            prefetch.idle_at = prefetch.lease.idle_at(now);
            leased = match spend {
                Spend::Paid(lapses) => Leased::Decided(OpResult {
                    allowed: true,
                    remaining: prefetch.lease.remaining().min(params.burst),
                    next: params.refill(1),
                    full_in: params.refill(params.burst.saturating_sub(prefetch.lease.remaining())),
                    ticket: Ticket { at: now, position: lapses, lineage: 0 },
                    ..OpResult::default()
                }),
                Spend::Refused => {
                    prefetch.lease.refusal(params, cost, now).map_or(Leased::Exact, Leased::Decided)
                }
                Spend::Unanswered(shard) => {
                    Leased::Unanswered(shard, prefetch.lease.refusal(params, cost, now))
                }
                Spend::Await if prefetch.waiting.len() < MAX_WAITING => {
                    let (wake, woken) = oneshot::channel();
                    prefetch.waiting.push(wake);
                    Leased::Renewal(woken)
                }
                Spend::Await | Spend::Exact => Leased::Exact,
            };
            entry.head.throttled |= spend == Spend::Refused;
        });
        if let Some(ask) = ask {
            self.renew(key, id, *params, ask);
        }
        leased
    }

    /// The node's own refusal of `operation`, if the key's quota is known to be used up.
    pub(crate) fn precheck(&self, id: Id, operation: &Operation) -> Option<OpResult> {
        let refusal =
            self.lease(id, |lease, now| lease.precheck(&operation.params, operation.cost, now))?;
        refusal.filter(|_| self.fits_a_shard(operation))
    }

    /// Tells the lease of an exact charge on a shard, so that its refusals' waits stay long enough.
    pub(crate) fn drawn_on(&self, id: Id, shard: u16, result: &OpResult) {
        self.lease(id, |lease, now| lease.drawn_on(shard, now.saturating_add(result.next)));
    }

    /// How much longer this shard is asked for no lease.
    pub(crate) fn rest(&self, id: Id, shard: u16) -> u64 {
        self.lease(id, |lease, now| lease.rests_until(shard).saturating_sub(now)).unwrap_or(0)
    }

    pub(crate) fn refund(&self, id: Id, cost: u64, ticket: Ticket) {
        self.lease(id, |lease, _| lease.refund(cost, ticket.position));
    }

    /// Runs `edit` on the key's lease, if it has one.
    fn lease<R>(&self, id: Id, edit: impl FnOnce(&mut Lease, u64) -> R) -> Option<R> {
        let now = self.outbox.clock.now();
        self.outbox
            .cache
            .edit_known(id, |entry| Some(edit(&mut entry.prefetch.as_mut()?.lease, now)))?
    }

    /// A cost above one shard's burst skips the lease, so that the exact check reports it as impossible.
    #[inline]
    fn fits_a_shard(&self, operation: &Operation) -> bool {
        operation.cost.saturating_sub(1).saturating_mul(self.shards.into()) < operation.params.burst
    }

    #[inline]
    fn prefetch<'a>(&self, entry: &'a mut CacheEntry, now: u64) -> &'a mut Prefetch {
        // A reload may have changed the number of shards; the old lease's tokens are given up.
        entry.prefetch.take_if(|prefetch| prefetch.lease.shards() != self.shards);
        entry.prefetch.get_or_insert_with(|| {
            let lease = Lease::new(self.shards, fastrand::Rng::new(), now);
            Box::new(Prefetch { lease, idle_at: 0, waiting: Vec::new() })
        })
    }

    #[cold]
    fn renew(self: &Arc<Self>, key: &Key, id: Id, whole: Params, ask: Ask) {
        let shard = (self.shards > 1).then_some(ask.shard);
        let params = shard.map_or(whole, |shard| whole.shard(shard, self.shards));
        let target = Target { key: key.clone(), shard, id: id.of_shard(shard) };
        let operation = Operation {
            need: ask.unit,
            ..Operation::new(params, Action::Lease(ask.life), ask.want)
        };
        self.asked.count(1);
        let charging = match self.outbox.catch_up(target.id) {
            true => self.outbox.store.charge(vec![self.outbox.charge(target, operation)]),
            false => Charging::Ready(Vec::new()),
        };
        let mut renewal = Renewal { prefetcher: self.clone(), id, ask, answer: None };
        match (charging, runtime::Handle::try_current()) {
            (Charging::Ready(mut answers), _) => {
                renewal.answer = Some(answers.pop().unwrap_or(Err(StoreError::Unavailable)));
            }
            (pending, Ok(runtime)) => drop(runtime.spawn(renewal.finish(pending))),
            (_, Err(_)) => {}
        }
    }
}

/// A renewal in flight. It ends when dropped, so that a runtime which shuts down leaves none open.
struct Renewal {
    prefetcher: Arc<Prefetcher>,
    /// The entry of the whole key, which has the lease.
    id: Id,
    ask: Ask,
    answer: Option<Result<Answer, StoreError>>,
}

impl Renewal {
    async fn finish(mut self, charging: Charging) {
        self.answer = Some(charging.only().await);
    }
}

impl Drop for Renewal {
    fn drop(&mut self) {
        let Prefetcher { outbox, granted, lapsed, shards, .. } = &*self.prefetcher;
        let now = outbox.clock.read();
        let reply = match self.answer {
            Some(Ok(answer)) => {
                granted.count(answer.result.granted);
                Reply::Answered(answer.result)
            }
            Some(Err(_)) => Reply::Failed,
            None => Reply::Abandoned,
        };
        let ended = outbox.cache.edit_known(self.id, |entry| {
            let prefetch = entry.prefetch.as_mut();
            let prefetch = prefetch.filter(|prefetch| prefetch.lease.shards() == *shards)?;
            let lapsed = prefetch.lease.answered(self.ask, reply, now.monotonic);
            prefetch.idle_at = prefetch.lease.idle_at(now.monotonic);
            Some((lapsed, std::mem::take(&mut prefetch.waiting)))
        });
        // The waiting requests wake as they are dropped here, outside the cache's lock.
        if let Some((tokens, _waiting)) = ended.flatten() {
            lapsed.count(tokens);
        }
    }
}
