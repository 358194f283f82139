//! One request under one limit, on its way to a verdict.

use std::{borrow::Cow, sync::Arc};

use smallvec::SmallVec;

use super::{
    adaptive::Start,
    limit::{Limit, Rank, Tier, Traits},
    lines::Tenant,
    wait_queue::{QueueId, TenantSlot},
};
use crate::{
    algorithm::{Action, Kind, OpResult, Operation, Params, Ticket},
    clock::{MILLISECOND, Now, nanos},
    decision::{Decision, Reason},
    key::{Key, KeyRef},
    remote::{Ask, Payment, Remote, RemoteCheck},
    table::Id,
};

/// How far ahead the front of a queue books its turn. A booked turn is spaced exactly, however coarse the
/// timer is; a short time ahead, little is lost if its request leaves.
pub(super) const BOOK_AHEAD: u64 = 100 * MILLISECOND;

/// The checks of a request that outlive the call which made them.
pub(crate) type OwnedChecks = SmallVec<[Check<'static>; 1]>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Status {
    Open,
    Passed,
    /// It is charged, for a turn that is a short time ahead.
    Booked,
    Refused(Reason),
    /// It holds nothing, and does not stand in the request's way: another limit does.
    Withdrawn,
}

/// Where a charge went, and so where it is settled.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Paid {
    /// Nothing is held: it has not been charged, or has been settled.
    #[default]
    Nothing,
    /// The rule's table in this process.
    Table,
    /// A shared limit, as the check's [`Payment`] says.
    Remote,
}

/// Where a key stands after a check. Times are nanoseconds from then.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Balance {
    pub remaining: u64,
    /// The time until there is more than `remaining`.
    pub next: u64,
    pub full_in: u64,
    /// The time until the request's turn, or until it would pass.
    pub wait: u64,
}

impl Balance {
    #[inline(always)]
    pub(super) fn of(&OpResult { remaining, next, full_in, wait, .. }: &OpResult) -> Self {
        Self { remaining, next, full_in, wait }
    }
}

/// What few checks need. It is made when the first of them does.
#[derive(Debug, Default)]
pub(super) struct Extra {
    /// In place of its tier's, after an anchor, an adaptive limit or a quota given at run time.
    pub params: Option<Params>,
    /// The tier of a quota that was given at run time.
    pub tier: Option<Box<Tier>>,
    pub tenant: Option<Tenant>,
    pub tenant_slot: Option<TenantSlot>,
    pub remote: RemoteCheck,
    pub payment: Option<Payment>,
}

/// It guards its charge: dropping it gives that back, unless it was [committed](Self::commit).
#[derive(Debug)]
pub(crate) struct Check<'a> {
    /// The limit and the key are borrowed until the check has to outlive the call, so that the usual request
    /// copies no text and touches no count of references.
    pub(super) limit: Cow<'a, Arc<Limit>>,
    pub(super) key: KeyRef<'a>,
    pub(super) extra: Option<Box<Extra>>,
    pub(super) id: Id,
    pub(super) cost: u64,
    /// What must be there for it to pass: the cost, and any reserve on top.
    pub(super) need: u64,
    /// The monotonic time until which it would wait; 0 if it would not.
    pub(super) deadline: u64,
    pub(super) ticket: Ticket,
    pub(super) balance: Balance,
    /// When the request began to run. `None` until the check is committed.
    pub(super) start: Option<Start>,
    /// The caller's own number for the limit.
    pub label: u32,
    pub(super) tier: u32,
    pub(super) status: Status,
    pub(super) paid: Paid,
    pub(super) traits: Traits,
    pub(super) priority: bool,
    /// Whether its quota is unlimited, so that only a block can refuse it.
    pub(super) unlimited: bool,
    /// Whether it is also charged nothing.
    pub(super) uncounted: bool,
    /// Whether its quota has an overage.
    pub(super) has_overage: bool,
    /// Whether an adaptive limit has lowered its quota.
    pub(super) lowered: bool,
    /// Whether the request has stood in a queue, and so goes before those that still do.
    pub(super) has_queued: bool,
    /// Whether the turn that it booked has come.
    pub(super) has_turn: bool,
    /// Set once this check has tested whether its refusal starts a block, so that it does not test twice.
    pub(super) has_tested_block: bool,
    /// How warm its bucket is, in percent.
    pub(super) warmth: u8,
}

impl<'a> Check<'a> {
    /// A check that has yet to be given its key, and its [terms](Self::set_terms) unless its limit
    /// [needs none](Limit::needs_terms). The layer puts it in its place first, and fills it in there.
    #[inline(always)]
    pub(crate) fn blank(limit: Cow<'a, Arc<Limit>>, label: u32, cost: u64) -> Self {
        Self {
            traits: limit.traits,
            limit,
            key: KeyRef::EMPTY,
            extra: None,
            id: Id::default(),
            cost,
            need: cost,
            deadline: 0,
            ticket: Ticket::default(),
            balance: Balance::default(),
            start: None,
            label,
            tier: 0,
            status: Status::Open,
            paid: Paid::Nothing,
            priority: false,
            unlimited: false,
            uncounted: false,
            has_overage: false,
            lowered: false,
            has_queued: false,
            has_turn: false,
            has_tested_block: false,
            warmth: 0,
        }
    }

    /// Has `read` write the key, and hashes it.
    #[inline(always)]
    pub(crate) fn read_key<E>(
        &mut self,
        read: impl FnOnce(&mut KeyRef<'a>) -> Result<(), E>,
    ) -> Result<(), E> {
        read(&mut self.key)?;
        self.set_id(Id::of(&self.key));
        Ok(())
    }

    /// Gives it the key of `other`.
    #[inline(always)]
    pub(crate) fn share_key(&mut self, other: &Self) {
        self.key.copy_from(&other.key);
        self.set_id(other.id);
    }

    #[inline(always)]
    pub(crate) fn set_key(&mut self, key: Key) {
        self.set_id(Id::of(&key));
        self.key.set(key);
    }

    #[inline(always)]
    fn set_id(&mut self, id: Id) {
        self.id = id;
        if !self.traits.is_shared {
            self.limit.table.prefetch(id);
        }
    }

    /// Moves the check, with its charge, into one that owns its limit and its key.
    #[inline]
    pub(crate) fn detach(&mut self) -> Check<'static> {
        let key = KeyRef::Owned(std::mem::replace(&mut self.key, KeyRef::EMPTY).into_key());
        let (limit, paid) = (Cow::Owned(Arc::clone(&self.limit)), std::mem::take(&mut self.paid));
        Check { limit, key, paid, extra: self.extra.take(), ..*self }
    }

    /// The same, but this check keeps all except the charge.
    pub(crate) fn detach_charge(&mut self) -> Check<'static> {
        let detached = self.detach();
        self.key.set(detached.key.get().into_owned());
        self.extra = detached.extra.as_ref().map(|extra| {
            Box::new(Extra { params: extra.params, tier: extra.tier.clone(), ..Extra::default() })
        });
        detached
    }

    #[inline(always)]
    pub(crate) fn limit(&self) -> &Limit {
        &self.limit
    }

    #[inline(always)]
    pub(super) fn kind(&self) -> Kind {
        self.traits.kind
    }

    #[inline(always)]
    fn given_tier(&self) -> Option<&Tier> {
        self.extra.as_ref()?.tier.as_deref()
    }

    #[inline(always)]
    pub(crate) fn tier(&self) -> &Tier {
        self.given_tier().unwrap_or_else(|| &self.limit().tiers()[self.tier as usize])
    }

    /// The quota that it is counted under. An unlimited key's block is kept under the limit's own.
    #[inline(always)]
    pub(super) fn params(&self) -> &Params {
        match self.extra.as_deref() {
            Some(Extra { params: Some(params), .. }) => params,
            _ => &self.limit().tiers()[if self.uncounted { 0 } else { self.tier as usize }].params,
        }
    }

    /// The index of its tier among the limit's. `None` for a quota that was given at run time.
    #[inline(always)]
    pub(crate) fn tier_index(&self) -> Option<usize> {
        self.given_tier().is_none().then_some(self.tier as usize)
    }

    /// Whether it stands in the way of the request.
    #[inline(always)]
    pub(crate) fn refuses(&self) -> bool {
        matches!(self.status, Status::Refused(_)) && self.traits.rank != Rank::Shadow
    }

    /// Whether the request cannot pass just now, because of this check.
    #[inline(always)]
    pub(super) fn holds_up(&self) -> bool {
        self.status == Status::Booked || self.refuses()
    }

    /// What is left for a request like this one, so without an overage, or a reserve that it may not touch.
    #[inline(always)]
    pub(crate) fn remaining(&self) -> u64 {
        let overage = if self.has_overage { self.params().overage } else { 0 };
        self.balance.remaining.saturating_sub(overage).saturating_sub(self.need - self.cost)
    }

    /// The most that the key may use at once. A grant raises that for as long as more than the limit is left.
    #[inline(always)]
    pub(crate) fn capacity(&self) -> u64 {
        match (self.params().limit(), self.remaining()) {
            _ if self.kind() == Kind::Breaker => 0,
            (burst, remaining) if remaining <= burst => burst,
            (_, remaining) if self.status == Status::Passed => remaining.saturating_add(self.cost),
            (_, remaining) => remaining,
        }
    }

    /// The nanoseconds until there is more quota.
    #[inline(always)]
    pub(crate) fn next(&self) -> u64 {
        self.balance.next
    }

    #[inline(always)]
    pub(crate) fn is_unlimited(&self) -> bool {
        self.unlimited
    }

    /// Whether the client is told of it. It is not if the quota is unlimited and the key is not blocked.
    #[inline(always)]
    pub(super) fn is_visible(&self) -> bool {
        self.traits.rank != Rank::Shadow && (!self.unlimited || self.refuses())
    }

    /// Whether it books a turn ahead. A window or a slot has none to book, and a lease or a shard has only
    /// a part of the rate.
    pub(super) fn books_turns(&self) -> bool {
        let is_spread = self.limit().remote.as_ref().is_some_and(|remote| remote.is_spread());
        matches!(self.kind(), Kind::Token | Kind::Leaky | Kind::Log) && !is_spread
    }

    pub(super) fn tenant(&self) -> Option<Tenant> {
        self.extra.as_ref()?.tenant
    }

    pub(super) fn queue_id(&self) -> QueueId {
        // A leaky bucket's reserve is the end of its one queue.
        (self.id, self.priority && self.kind() != Kind::Leaky)
    }

    /// The operation that charges the request, or that does another `action` on the same terms.
    #[inline(always)]
    pub(super) fn operation(&self, action: Action, now: Now) -> Operation {
        let (params, cost) = (*self.params(), self.cost);
        let (action, max_wait) = match self.deadline {
            // An unlimited quota is only checked for a block.
            _ if self.uncounted => (Action::Peek, u64::MAX),
            0 => (action, 0),
            deadline => (action, self.time_to_book(deadline.saturating_sub(now.monotonic))),
        };
        Operation { params, action, cost, need: self.need, max_wait }
    }

    /// How far ahead it takes a turn, with this much time left. It is at least a nanosecond, since only a
    /// request that would not wait starts a block.
    fn time_to_book(&self, time_left: u64) -> u64 {
        match self.books_turns() {
            // A shadow rule makes nobody wait, so it counts the turn that the request would have had.
            true if self.limit().is_shadow() => time_left.max(1),
            true => time_left.clamp(1, BOOK_AHEAD),
            false => 1,
        }
    }

    /// Takes in the result of its charge, which went to `paid` if it passed.
    #[inline(always)]
    pub(super) fn decide(&mut self, result: &OpResult, paid: Paid) {
        (self.balance, self.warmth) = (Balance::of(result), result.warmth);
        if result.allowed && !self.uncounted {
            self.ticket = result.ticket;
        }
        self.set_status(result.allowed, result.blocked, paid);
    }

    /// The rest of [`decide`](Self::decide), once the balance and the ticket are in place.
    #[inline(always)]
    pub(super) fn set_status(&mut self, allowed: bool, blocked: bool, paid: Paid) {
        if allowed {
            let waits =
                self.balance.wait > 0 && !self.uncounted && self.traits.rank != Rank::Shadow;
            self.status = if waits { Status::Booked } else { Status::Passed };
            if !self.uncounted {
                self.paid = paid;
            }
            return;
        }
        self.status = Status::Refused(match self.kind() {
            _ if blocked => Reason::Blocked,
            _ if self.need > self.params().burst => Reason::Impossible,
            _ if self.lowered => Reason::Shed,
            Kind::Slots => Reason::InFlight,
            Kind::Breaker => Reason::BreakerOpen,
            _ => Reason::Exhausted,
        });
    }

    #[inline(always)]
    pub(super) fn remote(&self) -> Option<&Remote> {
        self.limit().remote.as_ref()
    }

    /// Where the key stands if it has this `need`. Under a shared rule that is what the node last saw.
    pub(super) fn peek_cached(&self, need: u64, now: Now) -> OpResult {
        let (id, operation) = (self.id, &Operation { need, ..self.operation(Action::Peek, now) });
        match self.remote() {
            Some(remote) => Ask { remote, key: &self.key.get(), id, operation, now }.peek_cached(),
            None => self.limit().table.apply(id, operation, now),
        }
    }

    /// Refuses the check if the node knows by itself that it would be refused. It charges nothing.
    pub(super) fn precheck(&mut self, now: Now) {
        let result = self
            .on_remote(Action::Take, now, RemoteCheck::precheck)
            .unwrap_or_else(|| Some(self.peek_cached(self.need, now)));
        if let Some(result) = result.filter(|result| !result.allowed) {
            self.observe(&result);
        }
    }

    /// Takes in the result of a peek that charged nothing.
    pub(super) fn observe(&mut self, result: &OpResult) {
        self.decide(result, Paid::Nothing);
        if result.allowed {
            self.status = Status::Withdrawn;
        }
    }

    /// Takes in the result of a probe for a block. The request is refused whatever that says.
    pub(super) fn take_probe(&mut self, result: &OpResult) {
        if result.blocked || self.status == Status::Withdrawn {
            self.observe(result);
        }
    }

    pub(super) fn refuse(&mut self, reason: Reason, wait: u64) {
        self.balance =
            Balance { remaining: 0, next: wait, full_in: wait.max(self.balance.full_in), wait };
        self.status = Status::Refused(reason);
    }

    /// Counts `cost` as left again, after it was given back.
    pub(super) fn note_refund(&mut self, cost: u64) {
        let remaining = self.balance.remaining.saturating_add(cost);
        self.balance.remaining = remaining.min(self.params().burst.max(self.balance.remaining));
    }

    /// Counts `cost` as used, in place of what was charged.
    pub(crate) fn note_true_cost(&mut self, cost: u64) {
        self.note_refund(self.cost.saturating_sub(cost));
        self.balance.remaining =
            self.balance.remaining.saturating_sub(cost.saturating_sub(self.cost));
    }

    /// Shows the refusal that another check of its rule has met.
    pub(crate) fn refuse_as(&mut self, decision: &Decision) {
        let overage = self.params().overage;
        self.refuse(decision.reason.unwrap_or(Reason::Exhausted), nanos(decision.reset));
        self.balance.remaining = decision.remaining.saturating_add(overage);
    }

    /// Gives back its charge.
    pub(crate) fn give_back(&mut self) {
        if self.is_held() {
            self.refund();
            self.note_refund(self.cost);
        }
        (self.status, self.has_turn) = (Status::Withdrawn, false);
    }

    /// Makes it ready for another try, unless it still holds its charge or can never pass.
    pub(super) fn reopen(&mut self) {
        if !self.is_held() && self.status != Status::Refused(Reason::Impossible) {
            (self.status, self.has_tested_block) = (Status::Open, false);
            self.restart_remote();
        }
    }
}
