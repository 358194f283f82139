//! A request's charge on a shared rule, from its call to the store until the store has what it came to.
//!
//! Two things happen to a charge, in either order: the store tells its [`Outcome`], and the request ends with a cost
//! that it has *kept*, which is nothing if it was refused or its caller left. When both are known, the difference is
//! settled:
//!
//! | Outcome | What is sent |
//! | --- | --- |
//! | spent | a refund of what was not kept, or a late charge of what was kept on top |
//! | refused, or not run | what was kept, as a write-back |
//! | in doubt | no charge or refund of the first cost, which is logged; it counts once at most |
//!
//! The outbox sends those until they are answered. A slot is released in place of all that; see [`SharedSlot`].

use std::sync::{
    Arc,
    atomic::Ordering::{Relaxed, SeqCst},
};

use super::{
    outbox::{Miscount, Outbox, Owed, Settlement},
    slot::SharedSlot,
};
use crate::{
    algorithm::{Action, Kind, Operation, Past, Ticket},
    clock::Now,
    store::{Charge, Outcome, Progress},
};

/// How a request that passed was paid for.
#[derive(Debug)]
pub(crate) enum Payment {
    /// With tokens that this node has prefetched.
    Lease,
    /// The store made the charge.
    Store(Charge),
    /// The node admitted the request by itself.
    Alone(Box<Alone>),
    Slot(Box<SharedSlot>),
}

#[derive(Debug)]
pub(crate) struct Alone {
    /// The charge that the store did not answer. It may never have been sent.
    charge: Arc<Progress>,
    at: Now,
    past: Past,
    /// The time that a bucket needed to refill before this request.
    prior_debt: u64,
    /// `None` once the cost has been written back.
    owed: Option<Owed>,
}

impl Payment {
    /// The payment of a request that the node has admitted by itself, and charged in its cache with `ticket`.
    pub(super) fn alone(
        outbox: &Arc<Outbox>,
        charge: &Charge,
        owed: Owed,
        ticket: Ticket,
        prior_debt: u64,
        at: Now,
    ) -> Self {
        outbox.divergences.fetch_add(1, SeqCst);
        let charge = charge.progress().clone();
        charge.counted_alone.store(true, Relaxed);
        if charge.operation.params.kind == Kind::Slots {
            return Self::Slot(SharedSlot::granted_alone(outbox, charge, at.monotonic).into());
        }
        let past = outbox.cache.charged_at(ticket.at);
        Self::Alone(Box::new(Alone { charge, at, past, prior_debt, owed: Some(owed) }))
    }

    pub(crate) fn slot(&self) -> Option<&SharedSlot> {
        if let Self::Slot(slot) = self { Some(slot) } else { None }
    }

    /// The request is going to run. If the store is known to lack its charge, that is written back now.
    pub(crate) fn commit(&mut self, outbox: &Arc<Outbox>) {
        let Self::Alone(alone) = self else { return };
        let Operation { params, cost, .. } = alone.charge.operation;
        // A charge that is written back is not pending, so it has to wait for its response if it could
        // start a block. It has no ticket either, so on a log its refund could hit another's entry.
        if alone.charge.outcome() == Some(Outcome::NotRun)
            && !params.counts_responses
            && params.kind != Kind::Log
        {
            alone.write_back(outbox, cost);
            alone.owed = None;
        }
    }

    /// Ends a charge that was not paid from a lease, of which `kept` stays. That may be more than was charged.
    pub(super) fn settle(self, outbox: &Arc<Outbox>, ticket: Ticket, kept: u64) {
        let charge = match &self {
            Self::Store(charge) => charge.progress().clone(),
            Self::Alone(alone) => alone.charge.clone(),
            Self::Slot(slot) => return slot.uncount(),
            Self::Lease => return,
        };
        let Progress { target, operation, .. } = &*charge;
        let mut changes = operation.settlements(ticket, kept).peekable();
        if changes.peek().is_some() {
            let now = outbox.clock.read();
            outbox.cache.edit(target.id, now, |entry, time| {
                for change in operation.settlements(ticket, kept) {
                    // The cached state is made from an answer, which keeps no entries for a ticket to name.
                    let age = ticket.age(time.store);
                    let change = match change.action {
                        Action::Refund(_) => change.with(Action::Uncharge(ticket.past(age))),
                        _ => change,
                    };
                    entry.amend(&change, time);
                }
            });
        }
        match self {
            Self::Alone(alone) => alone.settle(outbox, kept),
            _ => changes.for_each(|change| {
                outbox.send(target, Settlement::new(change, outbox.clock.read()))
            }),
        }
    }
}

impl Alone {
    fn write_back(&self, outbox: &Arc<Outbox>, cost: u64) {
        self.keep(outbox, Action::Backdate(self.past), cost, self.at);
    }

    fn keep(&self, outbox: &Arc<Outbox>, action: Action, cost: u64, at: Now) {
        if cost > 0 {
            let operation = Operation::new(self.charge.operation.params, action, cost);
            outbox.keep(
                &self.charge.target,
                Settlement::new(operation, at).after_debt(self.prior_debt),
            );
        }
    }

    fn settle(self: Box<Self>, outbox: &Arc<Outbox>, kept: u64) {
        let (outbox, cost, now) = (outbox.clone(), self.charge.operation.cost, outbox.clock.read());
        let (more, kept) = (kept.saturating_sub(cost), kept.min(cost));
        self.keep(&outbox, Action::Backdate(self.past), more, now);
        self.charge.clone().on_end(move |outcome| {
            let Progress { target, operation, .. } = &*self.charge;
            match outcome {
                _ if self.owed.is_none() => {
                    self.keep(&outbox, Action::Uncharge(self.past), cost - kept, self.at)
                }
                Outcome::Spent(ticket) => {
                    operation
                        .settlements(ticket, kept)
                        .for_each(|change| outbox.keep(target, Settlement::new(change, now)));
                }
                Outcome::Refused | Outcome::NotRun => self.write_back(&outbox, kept),
                Outcome::InDoubt => {
                    let miscount = Miscount { missing: kept, excess: cost - kept };
                    outbox.give_up(target, miscount, "reply_lost");
                    // If the charge was made, it would stay pending and hold back a threshold or a block. If not,
                    // no more counts as settled than has run.
                    if operation.params.counts_responses {
                        self.keep(&outbox, Action::Confirm, kept, now);
                    }
                }
                Outcome::Rejected => {}
            }
        });
    }
}

/// Gives back whatever `charge` is still charged, since its request will not run on it.
pub(super) fn abandon(outbox: &Arc<Outbox>, charge: &Charge, at: Now) {
    let charge = charge.progress().clone();
    match (charge.outcome(), charge.operation.params.kind) {
        (Some(Outcome::NotRun | Outcome::Refused | Outcome::Rejected), _) => {}
        _ if charge.operation.action != Action::Take => {}
        (_, Kind::Slots) => SharedSlot::release_if_granted(outbox, charge),
        _ => {
            charge.counted_alone.store(true, Relaxed);
            // The cache may have this charge, and must not refuse by it.
            outbox.cache.edit_known(charge.target.id, |entry| entry.ask_at = None);
            let owed = Some(outbox.owe(&charge.target));
            Box::new(Alone { charge, at, past: Past::default(), prior_debt: 0, owed })
                .settle(outbox, 0);
        }
    }
}
