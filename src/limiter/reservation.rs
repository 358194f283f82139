//! What a check holds once it is charged, and how that ends.
//!
//! Dropping a check gives its charge back, unless it was committed. A committed one is settled exactly once, at the
//! latest when it is dropped.

use super::{
    adaptive::Start,
    check::{Check, Paid},
};
use crate::{
    algorithm::{Action, Kind, Operation},
    clock::Now,
    remote::Payment,
};

/// How a request ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum End {
    NotRun,
    /// It was dropped before its outcome was known.
    Abandoned,
    Succeeded,
    Failed,
}

impl Check<'_> {
    pub(super) fn payment(&self) -> Option<&Payment> {
        self.extra.as_ref()?.payment.as_ref()
    }

    #[inline(always)]
    pub(crate) fn is_held(&self) -> bool {
        self.paid != Paid::Nothing
    }

    pub(crate) fn cost(&self) -> u64 {
        self.cost
    }

    /// Whether it is an in-flight slot, which is held until the response has ended and not only until its
    /// status is known.
    #[inline(always)]
    pub(crate) fn is_slot(&self) -> bool {
        self.kind() == Kind::Slots
    }

    #[inline(always)]
    pub(crate) fn awaits_end(&self) -> bool {
        self.traits.awaits_end
    }

    /// The request is going to run, so the charge stands.
    #[inline(always)]
    pub(crate) fn commit(&mut self, now: Now) {
        match self.paid {
            Paid::Nothing => {}
            Paid::Table if !self.awaits_end() => {
                self.start = Some(Start { at: now.monotonic, is_first: false })
            }
            _ => self.announce_start(now),
        }
        if self.traits.meters {
            self.meter_start(now);
        }
    }

    /// Commits a charge whose start an adaptive limit, a gauge or a store has to hear of.
    fn announce_start(&mut self, now: Now) {
        let limit = &**self.limit;
        let is_first = limit.adaptive && limit.state.adaptive.start();
        self.start = Some(Start { at: now.monotonic, is_first });
        if self.kind() == Kind::Slots {
            limit.reporter.slot_taken(now.monotonic);
            if let Some(tenant) = self.tenant() {
                let slot = limit.queues.count_slot(self.queue_id(), tenant);
                self.extra.get_or_insert_default().tenant_slot = Some(slot);
            }
        }
        let payment = self.extra.as_mut().and_then(|extra| extra.payment.as_mut());
        if let (Some(payment), Some(remote)) = (payment, &limit.remote) {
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
            Paid::Table if kept == self.cost && !self.awaits_end() => self.paid = Paid::Nothing,
            _ => self.amend_charge(kept, end),
        }
    }

    /// Ends the charge at its true cost, which may be higher.
    pub(crate) fn settle_estimate(&mut self, actual: u64, end: End) {
        // A lease has only the tokens that were prefetched, so any more go to the store as a late charge.
        let more = actual.saturating_sub(self.cost);
        let is_late = more > 0 && matches!(self.payment(), Some(Payment::Lease));
        self.settle(if is_late { self.cost } else { actual }, end);
        if is_late {
            self.charge_late(more);
        }
        self.count_in_shadow(actual);
    }

    #[inline(never)]
    fn amend_charge(&mut self, kept: u64, end: End) {
        self.paid = Paid::Nothing;
        let payment = self.extra.as_mut().and_then(|extra| extra.payment.take());
        let stands = kept == self.cost && !self.awaits_end();
        if stands && matches!(payment, Some(Payment::Lease | Payment::Store(_))) {
            return;
        }
        let (limit, start) = (&**self.limit, self.start.take());
        if limit.adaptive {
            // A request that its client gave up on has still taken the service's time.
            let failed = (end != End::NotRun).then_some(end == End::Failed);
            limit.state.adaptive.finish(start, failed);
        }
        if let (Some(start), Kind::Slots) = (start, self.kind()) {
            limit.reporter.slot_freed(start.at, &limit.clock);
        }
        match (payment, &limit.remote) {
            (Some(payment), Some(remote)) => {
                if payment.slot().is_some_and(|slot| slot.is_lost()) {
                    limit.reporter.slot_lost();
                }
                remote.settle(self.id, payment, self.ticket, [self.cost, kept]);
            }
            _ => {
                self.amend_table(kept, end);
                if self.traits.meters && end != End::NotRun {
                    self.meter(limit.clock.read());
                }
            }
        }
        self.extra.iter_mut().for_each(|extra| extra.tenant_slot = None);
        let is_offered = start.is_some()
            && self.is_slot()
            && self.traits.is_shared
            && limit.max_wait > 0
            && limit.queues.offers_slot_to_fleet();
        if (kept < self.cost || self.is_slot()) && !is_offered {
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
        let (&Self { id, cost, ticket, .. }, params) = (self, *self.params());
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

impl Drop for Check<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        match self.start {
            _ if !self.is_held() => {}
            Some(_) if self.paid == Paid::Table && !self.awaits_end() => {}
            _ => self.end_unsettled(),
        }
    }
}
