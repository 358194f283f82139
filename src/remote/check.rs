//! A request's way through a shared limit: its lease, the cache, its shards, the store's answer, and the policy
//! that decides when there is none.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use tokio::sync::oneshot;

use super::{
    charge::{Payment, abandon},
    fallback::{self, Fallback, OnStoreError},
    limit::Remote,
    outbox::Settlement,
    prefetch::Leased,
    slot::SharedSlot,
};
use crate::{
    algorithm::{Action, Issued, Kind, OpResult, Operation, TICKS_PER_NANO, Ticket},
    clock::{Now, SECOND},
    decision::Reason,
    key::Key,
    store::{Charge, StoreError, Target},
    table::Id,
};

/// How many renewals a request waits for before it is checked exactly, besides one for each shard.
const RENEWALS: u16 = 3;
/// The longest that a client is told to wait because of one node's share. The store may be back by then.
const SHARE_WAIT: u64 = 60 * SECOND;

/// What is asked of a shared limit. The operation is under the key's whole quota.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Ask<'a> {
    pub remote: &'a Remote,
    pub key: &'a Key,
    pub id: Id,
    pub operation: &'a Operation,
    pub now: Now,
}

/// How far a request has come.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct RemoteCheck {
    shard: Option<u16>,
    /// The shards that have refused it.
    shards_tried: u16,
    /// The refusal to report if every shard refuses.
    best: Option<(OpResult, Option<Reason>)>,
    /// The renewals of a lease that it has waited for.
    renewals: u16,
    /// Whether the cache has let it go to the store.
    is_prechecked: bool,
    /// The monotonic time when it was sent.
    asked_at: u64,
    /// The outbox's count of divergences then. `None` if the store lacked a request that the node had admitted alone.
    divergences_when_asked: Option<u64>,
    /// Why the store last failed to decide it, until the limiter has reported that.
    pub fell_back: Option<StoreError>,
    /// Whether only this node's share refuses it, so that it may wait.
    pub is_over_share: bool,
}

/// Where a request stands after a step.
pub(crate) enum Step {
    Decided(Decided),
    /// The store has to be asked.
    Store,
    /// Another try, when the renewal of a lease has ended.
    Renewal(oneshot::Receiver<()>),
}

pub(crate) struct Decided {
    pub result: OpResult,
    /// Why it is refused, unless the result says that.
    pub reason: Option<Reason>,
    /// `None` if nothing was charged.
    pub payment: Option<Payment>,
}

impl Decided {
    fn unpaid(result: OpResult) -> Self {
        Self { result, reason: None, payment: None }
    }
}

impl Ask<'_> {
    /// The operation for one shard's part of the quota.
    #[inline]
    pub(super) fn on_shard(&self, shard: Option<u16>) -> Operation {
        let params = shard.map_or(self.operation.params, |shard| {
            self.operation.params.shard(shard, self.remote.shards)
        });
        Operation { params, ..*self.operation }
    }

    #[inline]
    pub(super) fn target(&self, shard: Option<u16>) -> Target {
        Target { key: self.key.clone(), shard, id: self.id.of_shard(shard) }
    }

    /// Where the key stands, for all that this node knows.
    pub(crate) fn peek_cached(&self) -> OpResult {
        sum(self.remote.all_shards().map(|shard| {
            self.remote.outbox.cache.edit(self.id.of_shard(shard), self.now, |entry, time| {
                entry.peek(&self.on_shard(shard), time)
            })
        }))
    }
}

impl Remote {
    /// Ends the charge that has this `payment` and `ticket`, of whose `cost` `kept` stays. That may be more, unless it
    /// was paid from a lease. A slot is freed.
    pub(crate) fn settle(&self, id: Id, payment: Payment, ticket: Ticket, [cost, kept]: [u64; 2]) {
        match (payment, &self.prefetcher) {
            (Payment::Lease, Some(prefetcher)) => {
                prefetcher.refund(id, cost.saturating_sub(kept), ticket)
            }
            (payment, _) => payment.settle(&self.outbox, ticket, kept),
        }
    }

    /// Gives back whatever `charge` is still charged, since its request will not run on it.
    pub(crate) fn abandon(&self, charge: &Charge, now: Now) {
        abandon(&self.outbox, charge, now);
    }
}

impl RemoteCheck {
    /// Decides the request from its lease or from the cache, if either can.
    #[inline]
    pub(crate) fn try_without_store(&mut self, ask: &Ask<'_>) -> Step {
        let Ask { remote, key, id, operation, now } = *ask;
        remote.prepare_policy(key);
        if let Some(prefetcher) = &remote.prefetcher
            && self.renewals < RENEWALS + remote.shards
            && operation.action == Action::Take
        {
            match prefetcher.spend(key, id, operation, self.renewals, now) {
                Leased::Decided(result) => {
                    return Step::Decided(Decided {
                        result,
                        reason: None,
                        payment: result.allowed.then_some(Payment::Lease),
                    });
                }
                Leased::Renewal(renewal) => {
                    self.renewals += 1;
                    return Step::Renewal(renewal);
                }
                Leased::Unanswered(shard, others) => {
                    // The policy decides for this shard, as if the others had been tried.
                    let refusal = others.map_or(
                        (OpResult::refused(SECOND), Some(Reason::StoreUnavailable)),
                        |it| (it, None),
                    );
                    (self.shard, self.shards_tried) =
                        (remote.current_shard().and(Some(shard)), remote.shards - 1);
                    self.best = Some(refusal).filter(|_| remote.shards > 1);
                    let charge = self.charge(ask);
                    charge.withdraw();
                    if let Some(decided) = self.fall_back(ask, &charge, StoreError::Unavailable) {
                        return Step::Decided(decided);
                    }
                }
                Leased::Exact => self.renewals = u16::MAX,
            }
        }
        self.shard = self.shard.or(remote.current_shard());
        while !std::mem::replace(&mut self.is_prechecked, true) {
            let operation = ask.on_shard(self.shard);
            let refusal = match operation.need > 0 && !operation.params.may_pass(operation.need) {
                true => Some((OpResult::refused(u64::MAX), Some(Reason::Impossible))),
                false => remote
                    .outbox
                    .cache
                    .precheck(id.of_shard(self.shard), &operation, now)
                    .map(|it| (it, None)),
            };
            if let Some(decided) =
                refusal.and_then(|(result, reason)| self.try_next_shard(ask, result, reason))
            {
                return Step::Decided(decided);
            }
        }
        Step::Store
    }

    /// The node's own refusal of the request, if it knows that the store would refuse it. It charges nothing.
    pub(crate) fn precheck(
        &mut self,
        &Ask { remote, id, operation, now, .. }: &Ask<'_>,
    ) -> Option<OpResult> {
        match &remote.prefetcher {
            Some(prefetcher) if operation.action == Action::Take => {
                prefetcher.precheck(id, operation)
            }
            _ if remote.is_spread() || std::mem::replace(&mut self.is_prechecked, true) => None,
            _ => remote.outbox.cache.precheck(id, operation, now),
        }
    }

    /// The charge that asks the store.
    #[inline]
    pub(crate) fn charge(&mut self, ask: &Ask<'_>) -> Charge {
        let outbox = &ask.remote.outbox;
        self.asked_at = ask.now.monotonic;
        self.divergences_when_asked = outbox.divergences_unless_owed();
        outbox.charge(ask.target(self.shard), ask.on_shard(self.shard))
    }

    /// Takes in the store's answer. `is_spent` says that the rest of its call has passed too. `None` if another shard
    /// is to be tried.
    pub(crate) fn answered(
        &mut self,
        ask: &Ask<'_>,
        charge: &Charge,
        result: OpResult,
        is_spent: bool,
    ) -> Option<Decided> {
        let (outbox, progress) = (&ask.remote.outbox, charge.progress());
        let (target, operation) = (&progress.target, &progress.operation);
        if !result.allowed && operation.action != Action::Probe {
            return self.try_next_shard(ask, result, None);
        } else if !is_spent || operation.action != Action::Take {
            return Some(Decided::unpaid(result));
        }
        // The store knew nothing of what this node has admitted by itself and not written back, or has found to be lost. The
        // cache has that and this charge, so it must have room for both.
        let is_slot = operation.params.kind == Kind::Slots;
        let has_diverged = Some(outbox.divergences.load(SeqCst)) != self.divergences_when_asked;
        let cached = (is_slot || has_diverged).then(|| {
            outbox.cache.edit(target.id, ask.now, |entry, time| {
                let cached = entry.peek(&Operation { need: is_slot.into(), ..*operation }, time);
                if is_slot && (cached.allowed || !has_diverged) {
                    entry.apply(&operation.with(Action::Force), time);
                }
                cached
            })
        });
        if let Some(cached) = cached.filter(|cached| has_diverged && !cached.allowed) {
            match is_slot {
                true => SharedSlot::release_if_granted(outbox, progress.clone()),
                false => Payment::Store(charge.clone()).settle(outbox, result.ticket, 0),
            }
            // The client is told where it stands without this charge.
            let without =
                outbox.cache.edit(target.id, ask.now, |entry, time| entry.peek(operation, time));
            return self.try_next_shard(ask, if without.allowed { cached } else { without }, None);
        }
        let payment = match is_slot {
            true => Payment::Slot(
                SharedSlot::granted(outbox, progress.clone(), result.ticket, self.asked_at).into(),
            ),
            false => Payment::Store(charge.clone()),
        };
        Some(self.pass(ask, result, payment))
    }

    /// Decides by the policy, since the store did not answer `charge`. `None` if another shard is to be tried.
    pub(crate) fn fall_back(
        &mut self,
        ask: &Ask<'_>,
        charge: &Charge,
        cause: StoreError,
    ) -> Option<Decided> {
        let Ask { remote, key, now, .. } = *ask;
        let (outbox, target, operation) =
            (&remote.outbox, &charge.progress().target, ask.on_shard(self.shard));
        outbox.withdraw(target.id, |_| true);
        if operation.action == Action::Peek {
            return Some(Decided::unpaid(ask.peek_cached()));
        }
        self.fell_back = Some(cause);
        let owed = outbox.owe(target);
        let (result, reason) = match fallback::decide(
            &outbox.cache,
            target.id,
            &operation,
            remote.policy(key),
            || outbox.store.nodes(),
            now,
        ) {
            Fallback::Decided(result) => (result, None),
            Fallback::OverShare(OpResult { wait, .. }) => {
                self.is_over_share = true;
                (OpResult::refused(wait.min(SHARE_WAIT)), Some(Reason::StoreUnavailable))
            }
            Fallback::Deny => (OpResult::refused(SECOND), Some(Reason::StoreUnavailable)),
        };
        if result.block_started {
            let block =
                Operation::new(operation.params, Action::Block(result.wait, Issued::now()), 1);
            outbox.keep(target, Settlement::new(block, now));
        }
        if operation.action == Action::Probe {
            return reason.is_none().then(|| Decided::unpaid(result));
        } else if !result.allowed {
            abandon(outbox, charge, now);
            return self.try_next_shard(ask, result, reason);
        }
        let debt = if operation.params.kind.is_bucket() {
            result.ticket.position.div_ceil(TICKS_PER_NANO)
        } else {
            0
        };
        let prior_debt = debt.saturating_sub(operation.params.refill(operation.cost));
        let payment = Payment::alone(outbox, charge, owed, result.ticket, prior_debt, now);
        // Only the store's own tickets are fencing numbers.
        let result = OpResult { ticket: Ticket { position: 0, ..result.ticket }, ..result };
        let decided = self.pass(ask, result, payment);
        if let (Some(shard), OnStoreError::Allow) = (self.shard, remote.policy(key)) {
            // No refusal moves the node on, and one shard would be left with the whole debt.
            remote.current_shard.store((shard + 1) % remote.shards, Relaxed);
        }
        Some(decided)
    }

    fn pass(&mut self, ask: &Ask<'_>, mut result: OpResult, payment: Payment) -> Decided {
        if let Some(shard) = self.shard {
            ask.remote.current_shard.store(shard, Relaxed);
            result.remaining = if let Payment::Store(_) = payment {
                ask.remote
                    .prefetcher
                    .iter()
                    .for_each(|prefetcher| prefetcher.drawn_on(ask.id, shard, &result));
                // A node empties its current shard first, so that one says little of the others.
                ask.peek_cached().remaining
            } else {
                result.remaining.saturating_mul(ask.remote.shards.into())
            };
        }
        Decided { result, reason: None, payment: Some(payment) }
    }

    /// Moves on to the next shard, or refuses with the shortest wait once all have been tried.
    fn try_next_shard(
        &mut self,
        &Ask { remote, id, .. }: &Ask<'_>,
        mut result: OpResult,
        reason: Option<Reason>,
    ) -> Option<Decided> {
        if let Some((prefetcher, shard)) = remote.prefetcher.as_ref().zip(self.shard) {
            // The next try may go by a lease, for which a resting shard is not asked.
            result.wait = result.wait.max(prefetcher.rest(id, shard));
        }
        // A shard that is empty says more than one that is blocked or down, and that more than one that is too small.
        let rank = |(result, reason): &(OpResult, Option<Reason>)| {
            (reason.is_some() || result.blocked, result.wait)
        };
        let (result, reason) =
            *self.best.insert(self.best.into_iter().chain([(result, reason)]).min_by_key(rank)?);
        self.shards_tried += 1;
        if self.shards_tried < remote.shards {
            (self.shard, self.is_prechecked) =
                (self.shard.map(|shard| (shard + 1) % remote.shards), false);
            return None;
        }
        Some(Decided { result, reason, payment: None })
    }
}

/// One key's result, from those of its shards.
pub(super) fn sum(results: impl Iterator<Item = OpResult>) -> OpResult {
    let add = |all: OpResult, one: OpResult| OpResult {
        allowed: all.allowed || one.allowed,
        blocked: all.blocked && one.blocked,
        remaining: all.remaining.saturating_add(one.remaining),
        wait: all.wait.min(one.wait),
        next: all.next.min(one.next),
        full_in: all.full_in.max(one.full_in),
        ..all
    };
    results.reduce(add).unwrap_or_default()
}
