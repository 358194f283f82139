//! The one guard of a charge.

use std::{borrow::Cow, sync::Arc};

use super::{adaptive::Start, limit::Limit};
use crate::{
    algorithm::{Action, Kind, Operation, Params, Ticket},
    clock::Now,
    remote::Payment,
    table::Id,
};

/// Where a charge went, and so where it is settled.
#[derive(Debug, Default)]
pub(super) enum Paid {
    /// Nothing is held: it has not been charged, or has been settled.
    #[default]
    Nothing,
    /// The rule's table in this process.
    Table,
    Remote(Payment),
}

/// How a request ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum End {
    NotRun,
    /// It was dropped before its outcome was known.
    Abandoned,
    Succeeded,
    Failed,
}

/// One request's charge on one limit.
///
/// Dropping it gives the charge back, unless it was [committed](Self::commit). A committed one is
/// [settled](Self::settle) exactly once, at the latest when it is dropped.
#[derive(Debug)]
pub(crate) struct Reservation<'a> {
    /// Borrowed until the reservation has to outlive the call, so that the usual request touches no count
    /// of references.
    pub(super) limit: Cow<'a, Arc<Limit>>,
    pub(super) id: Id,
    pub(super) params: Params,
    pub(super) cost: u64,
    pub(super) ticket: Ticket,
    pub(super) paid: Paid,
    /// When the request began to run. `None` until the reservation is committed.
    start: Option<Start>,
    /// Whether the end of the request has to free it, or has to be reported to it.
    awaits_end: bool,
}

impl<'a> Reservation<'a> {
    /// A reservation that holds nothing yet. Its check fills in the key and the quota.
    #[inline(always)]
    pub(super) fn new(limit: Cow<'a, Arc<Limit>>) -> Self {
        Self {
            awaits_end: limit.awaits_end,
            params: limit.tiers()[0].params,
            limit,
            id: Id::default(),
            cost: 0,
            ticket: Ticket::default(),
            paid: Paid::Nothing,
            start: None,
        }
    }

    /// Moves the charge into a reservation that owns its limit.
    #[inline]
    pub(crate) fn detach(&mut self) -> Reservation<'static> {
        let Self { id, params, cost, ticket, start, awaits_end, .. } = *self;
        let (limit, paid) = (Cow::Owned(Arc::clone(&self.limit)), std::mem::take(&mut self.paid));
        Reservation { limit, id, params, cost, ticket, paid, start, awaits_end }
    }

    #[inline(always)]
    pub(crate) fn is_held(&self) -> bool {
        !matches!(self.paid, Paid::Nothing)
    }

    pub(crate) fn cost(&self) -> u64 {
        self.cost
    }

    /// Whether it is an in-flight slot, which is held until the response has ended and not only until its
    /// status is known.
    #[inline(always)]
    pub(crate) fn is_slot(&self) -> bool {
        self.params.kind == Kind::Slots
    }

    #[inline(always)]
    pub(crate) fn awaits_end(&self) -> bool {
        self.awaits_end
    }

    /// The request is going to run, so the charge stands.
    #[inline(always)]
    pub(crate) fn commit(&mut self, now: Now) {
        match self.paid {
            Paid::Nothing => {}
            Paid::Table if !self.awaits_end => {
                self.start = Some(Start { at: now.monotonic, is_first: false })
            }
            _ => self.announce_start(now),
        }
    }

    /// Commits a charge whose start an adaptive limit, a gauge or a store has to hear of.
    fn announce_start(&mut self, now: Now) {
        let limit = &**self.limit;
        let is_first = limit.adaptive && limit.state.adaptive.start();
        self.start = Some(Start { at: now.monotonic, is_first });
        if self.params.kind == Kind::Slots {
            limit.reporter.slot_taken(now.monotonic);
        }
        if let (Paid::Remote(payment), Some(remote)) = (&mut self.paid, &limit.remote) {
            payment.commit(&remote.outbox);
        }
    }

    /// Gives the whole charge back.
    pub(crate) fn refund(&mut self) {
        self.settle(0, End::NotRun);
    }

    /// Ends the charge, of which `kept` stays. That may be more than was charged. A slot is always freed.
    #[inline(always)]
    pub(crate) fn settle(&mut self, kept: u64, end: End) {
        match self.paid {
            Paid::Nothing => {}
            Paid::Table | Paid::Remote(Payment::Lease | Payment::Store(_))
                if kept == self.cost && !self.awaits_end() =>
            {
                self.paid = Paid::Nothing
            }
            _ => self.amend(kept, end),
        }
    }

    #[inline(never)]
    fn amend(&mut self, kept: u64, end: End) {
        let paid = std::mem::take(&mut self.paid);
        let (limit, start) = (&**self.limit, self.start.take());
        if limit.adaptive {
            // A request that its client gave up on has still taken the service's time.
            let failed = (end != End::NotRun).then_some(end == End::Failed);
            limit.state.adaptive.finish(start, failed);
        }
        if let (Some(start), Kind::Slots) = (start, self.params.kind) {
            limit.reporter.slot_freed(start.at, &limit.clock);
        }
        match (paid, &limit.remote) {
            (Paid::Remote(payment), Some(remote)) => {
                if payment.slot().is_some_and(|slot| slot.is_lost()) {
                    limit.reporter.slot_lost();
                }
                remote.settle(self.id, payment, self.ticket, [self.cost, kept]);
            }
            _ => self.amend_table(kept, end),
        }
        if kept < self.cost || self.is_slot() {
            limit.queues.nudge(self.id);
        }
    }

    #[inline(never)]
    fn end_unsettled(&mut self) {
        match self.start {
            None => self.refund(),
            Some(_) if self.awaits_end() && std::thread::panicking() => {
                self.settle(self.cost, End::Failed)
            }
            Some(_) => self.settle(self.cost, End::Abandoned),
        }
    }

    fn amend_table(&self, kept: u64, end: End) {
        let Self { id, params, cost, ticket, .. } = *self;
        let (limit, now) = (&**self.limit, self.limit.clock.read());
        let apply =
            |action, cost| limit.table.apply(id, &Operation::new(params, action, cost), now);
        match (params.kind, end) {
            (Kind::Breaker, End::Succeeded | End::Failed) => {
                if apply(Action::Report(ticket, end == End::Failed), 1).granted > 0 {
                    limit.reporter.breaker_opened();
                }
            }
            (Kind::Breaker | Kind::Slots, _) => _ = apply(Action::Refund(ticket), 1),
            _ => {
                for change in Operation::new(params, Action::Take, cost).settlements(ticket, kept) {
                    limit.table.apply(id, &change, now);
                }
            }
        }
    }
}

impl Drop for Reservation<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        match self.start {
            _ if !self.is_held() => {}
            Some(_) if matches!(self.paid, Paid::Table) && !self.awaits_end() => {}
            _ => self.end_unsettled(),
        }
    }
}
