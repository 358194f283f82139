//! An in-flight slot in a shared store: keeps it there while it is held, and tells its holder when it is lost.

use std::{pin::pin, sync::Arc};

use parking_lot::Mutex;
use tokio::{runtime, sync::watch, task::AbortHandle};

use super::{
    call::Call,
    outbox::{Miscount, Outbox, Settlement},
};
use crate::{
    algorithm::{Action, Operation, Ticket},
    clock::SECOND,
    store::{Outcome, Progress, Target},
};

/// How long a shared slot outlives its holder's last renewal.
pub(crate) const SLOT_TTL: u64 = 8 * SECOND;
const RENEW_EVERY: u64 = 2 * SECOND;
const RETRY_EVERY: u64 = SECOND / 4;
/// The holder gives up this long before the store does, which leaves it time to stop.
const MARGIN: u64 = SECOND;

/// What the store knows of a slot.
#[derive(Debug, Clone, Copy)]
enum InStore {
    /// Nothing: the node granted the slot by itself.
    Missing,
    /// A call that may add the slot is under way.
    Asked,
    /// It may have the slot under a ticket that never reached this node, until this time.
    Unknown(u64),
    /// It has the slot, as of this count of its interruptions.
    Held(Ticket, u64),
    Released,
}

#[derive(Debug)]
struct Holder {
    outbox: Arc<Outbox>,
    /// The charge that asked for the slot.
    charge: Arc<Progress>,
    in_store: Mutex<InStore>,
    /// The time until which the slot is sure to be ours.
    sure_until: watch::Sender<u64>,
}

/// Dropping it releases the slot in the store.
#[derive(Debug)]
pub(crate) struct SharedSlot {
    holder: Arc<Holder>,
    task: Option<AbortHandle>,
}

impl SharedSlot {
    /// A slot that the store has granted. Its TTL counts from when it was asked for.
    pub(super) fn granted(
        outbox: &Arc<Outbox>,
        charge: Arc<Progress>,
        ticket: Ticket,
        asked_at: u64,
    ) -> Self {
        let in_store = InStore::Held(ticket, charge.interruptions);
        Self::start(
            Holder::new(outbox, charge, in_store, asked_at + SLOT_TTL - MARGIN),
            asked_at + RENEW_EVERY,
        )
    }

    /// A slot that the node has granted by itself, since the store did not answer `charge`.
    pub(super) fn granted_alone(outbox: &Arc<Outbox>, charge: Arc<Progress>, now: u64) -> Self {
        let holder = Holder::new(outbox, charge.clone(), InStore::Missing, u64::MAX);
        holder.follow(&charge);
        Self::start(holder, now + RETRY_EVERY)
    }

    /// Releases the slot that `charge` may still get, since nobody will use it.
    pub(super) fn release_if_granted(outbox: &Arc<Outbox>, charge: Arc<Progress>) {
        Holder::new(outbox, charge.clone(), InStore::Released, 0).follow(&charge);
    }

    /// Takes the slot out of this node's own count.
    pub(super) fn uncount(&self) {
        let Holder { outbox, charge, .. } = &*self.holder;
        let release = self.holder.operation(Action::Refund(Ticket::default()));
        outbox
            .cache
            .edit(charge.target.id, outbox.clock.read(), |entry, time| entry.amend(&release, time));
    }

    fn start(holder: Arc<Holder>, first_call: u64) -> Self {
        let spawn = |runtime: runtime::Handle| {
            runtime.spawn(holder.clone().keep(first_call)).abort_handle()
        };
        Self { task: runtime::Handle::try_current().ok().map(spawn), holder }
    }

    /// It goes by the clock, so a process that was frozen knows before its next renewal does.
    pub(crate) fn is_lost(&self) -> bool {
        self.holder.is_lost()
    }

    pub(crate) async fn lost(&self) {
        let mut sure_until = self.holder.sure_until.subscribe();
        while !self.is_lost() {
            let until = *sure_until.borrow_and_update();
            self.holder.outbox.clock.before(until, sure_until.changed()).await;
        }
    }
}

impl Drop for SharedSlot {
    fn drop(&mut self) {
        self.task.iter().for_each(AbortHandle::abort);
        let Holder { outbox, charge, in_store, .. } = &*self.holder;
        let in_store = std::mem::replace(&mut *in_store.lock(), InStore::Released);
        if let InStore::Held(ticket, _) = in_store {
            outbox.send(&charge.target, self.holder.release(ticket));
        }
    }
}

impl Holder {
    fn new(
        outbox: &Arc<Outbox>,
        charge: Arc<Progress>,
        in_store: InStore,
        sure_until: u64,
    ) -> Arc<Self> {
        let sure_until = watch::Sender::new(sure_until);
        Arc::new(Self { outbox: outbox.clone(), charge, in_store: in_store.into(), sure_until })
    }

    fn is_lost(&self) -> bool {
        self.outbox.clock.now() >= *self.sure_until.borrow()
    }

    fn target(&self) -> &Target {
        &self.charge.target
    }

    fn operation(&self, action: Action) -> Operation {
        Operation::new(self.charge.operation.params, action, 1)
    }

    fn release(&self, ticket: Ticket) -> Settlement {
        Settlement::new(self.operation(Action::Refund(ticket)), self.outbox.clock.read())
    }

    /// Changes what the store knows, unless the slot has been released. Returns whether it did.
    fn set(&self, new: InStore) -> bool {
        let mut in_store = self.in_store.lock();
        let is_held = !matches!(*in_store, InStore::Released);
        if is_held {
            *in_store = new;
        }
        is_held
    }

    /// Takes the slot over if `charge` gets one, or releases it if that comes too late.
    fn follow(self: &Arc<Self>, charge: &Progress) {
        self.set(InStore::Asked);
        let (holder, owed, interruptions) =
            (self.clone(), self.outbox.owe(self.target()), charge.interruptions);
        charge.on_end(move |outcome| {
            let outbox = &holder.outbox;
            match outcome {
                Outcome::Spent(ticket) if holder.set(InStore::Held(ticket, interruptions)) => {}
                Outcome::Spent(ticket) => outbox.keep(holder.target(), holder.release(ticket)),
                Outcome::InDoubt => {
                    holder.set(InStore::Unknown(outbox.clock.now() + SLOT_TTL));
                    outbox.give_up(
                        holder.target(),
                        Miscount { missing: 0, excess: 1 },
                        "reply_lost",
                    );
                }
                _ => _ = holder.set(InStore::Missing),
            }
            drop(owed);
        });
    }

    /// Adds the slot to a store that lacks it, and renews it, until it is lost.
    async fn keep(self: Arc<Self>, mut next_call: u64) {
        let Outbox { status, clock, .. } = &*self.outbox;
        let charge = |action| self.outbox.charge(self.target().clone(), self.operation(action));
        let call = |charge| Call::only(&self.outbox, charge);
        let mut store_changed = pin!(status.changed());
        loop {
            clock.before(next_call, store_changed.as_mut()).await;
            // News that comes during the call is then not missed.
            store_changed.set(status.changed());
            let (in_store, asked_at) = (*self.in_store.lock(), clock.now());
            next_call = asked_at + RETRY_EVERY;
            match in_store {
                InStore::Released => return,
                InStore::Asked => {}
                InStore::Unknown(until) if asked_at < until => {}
                InStore::Missing | InStore::Unknown(_) => {
                    let charge = charge(Action::Force);
                    self.follow(charge.progress());
                    _ = call(charge).await;
                }
                InStore::Held(..) if self.is_lost() => break,
                InStore::Held(ticket, held_as_of) => {
                    let interruptions = status.interruptions();
                    let may_be_lost = interruptions != held_as_of;
                    let action =
                        if may_be_lost { Action::Hold(ticket) } else { Action::Renew(ticket) };
                    let Ok(answer) = call(charge(action)).await else { continue };
                    if !answer.is_allowed() && status.interruptions() != interruptions {
                        next_call = asked_at;
                        continue;
                    }
                    // A slot that was once in doubt stays lost: its holder may already have been told so.
                    if !answer.is_allowed() || self.is_lost() {
                        break;
                    }
                    self.set(InStore::Held(ticket, interruptions));
                    self.sure_until.send_replace(asked_at + SLOT_TTL - MARGIN);
                    next_call = asked_at + RENEW_EVERY;
                }
            }
        }
        self.sure_until.send_replace(0);
    }
}
