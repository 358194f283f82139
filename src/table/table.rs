//! One rule's table, whichever algorithm it is for.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use super::{
    cell::Tag,
    entry::Entry,
    id::Id,
    packed::{Packed, PackedBucket, PackedLog, PackedSlots, PackedWindow},
    state_cell::StateCell,
    stripe::Stripe,
    stripes::Stripes,
};
use crate::{
    algorithm::{Action, Kind, Known, OpResult, Operation, Params},
    clock::{Clock, Now},
};

#[derive(Debug)]
pub(crate) struct Table {
    keys: Keys,
    one_quota: AtomicBool,
    pub(super) clock: Clock,
}

#[derive(Debug)]
enum Keys {
    Buckets(Stripes<StateCell<PackedBucket>>),
    Windows(Stripes<StateCell<PackedWindow>>),
    Logs(Stripes<StateCell<PackedLog>>),
    Slots(Stripes<StateCell<PackedSlots>>),
}

macro_rules! with_stripes {
    ($table:expr, $stripes:ident => $body:expr) => {
        match &$table.keys {
            Keys::Buckets($stripes) => $body,
            Keys::Windows($stripes) => $body,
            Keys::Logs($stripes) => $body,
            Keys::Slots($stripes) => $body,
        }
    };
}

impl<P: Packed> Stripes<StateCell<P>> {
    #[inline(always)]
    fn time(&self, now: Now) -> u64 {
        if P::WALL_CLOCK { now.wall } else { now.monotonic }
    }

    /// [`Table::take`], with one copy for each algorithm.
    #[inline(always)]
    fn take(
        &self,
        id: Id,
        operation: &Operation,
        one_quota: bool,
        now: u64,
        mut read: impl FnMut(&OpResult),
    ) {
        let (params, tag) = (&operation.params, Tag::of(id));
        let fits_a_cell = params.is_plain() && (one_quota || !P::NEEDS_ONE_QUOTA);
        self.edit(
            id,
            now,
            #[inline(always)]
            |stripe| {
                if fits_a_cell && let Some(result) = stripe.take(tag, operation, now) {
                    return (read(&result), 0);
                }
                let (result, gained) = apply_to_entry(stripe, tag, *operation, one_quota, now);
                (read(&result), gained)
            },
        )
    }

    /// One copy for each algorithm and `edit`, in which the compiler keeps an unpacked entry in registers.
    #[inline(never)]
    fn edit_entry<R>(
        &self,
        id: Id,
        quota: (&Params, bool),
        now: u64,
        edit: impl FnOnce(&mut Entry, u64) -> R,
    ) -> R {
        self.edit(
            id,
            now,
            #[inline(always)]
            |stripe| stripe.edit(Tag::of(id), quota, now, edit),
        )
    }
}

#[inline(never)]
fn apply_to_entry<P: Packed>(
    stripe: &mut Stripe<StateCell<P>>,
    tag: Tag,
    operation: Operation,
    one_quota: bool,
    now: u64,
) -> (OpResult, isize) {
    stripe.edit(tag, (&operation.params, one_quota), now, |entry, now| entry.apply(&operation, now))
}

impl Table {
    pub(crate) fn new(rule: &Arc<str>, kind: Kind, clock: Clock) -> Self {
        let keys = match kind {
            // A breaker is always boxed, so the smallest cell will do for it.
            Kind::Token | Kind::Leaky | Kind::Breaker => Keys::Buckets(Stripes::new(rule)),
            Kind::Fixed | Kind::Sliding => Keys::Windows(Stripes::new(rule)),
            Kind::Log => Keys::Logs(Stripes::new(rule)),
            Kind::Slots => Keys::Slots(Stripes::new(rule)),
        };
        Self { keys, one_quota: true.into(), clock }
    }

    /// A table for any algorithm, which goes by the date as a server does.
    pub(crate) fn on_wall_clock(rule: &Arc<str>, clock: Clock) -> Self {
        Self::new(rule, Kind::Fixed, clock)
    }

    /// Sets the cap, and says whether all keys have one quota, which changes only by a reload. If not,
    /// buckets are boxed: a key that moves to another quota must know when it was itself last charged.
    pub(crate) fn configure(&self, cap: usize, one_quota: bool) {
        with_stripes!(self, stripes => stripes.set_cap(cap));
        self.one_quota.store(one_quota, Relaxed);
    }

    pub(crate) fn is_empty(&self) -> bool {
        with_stripes!(self, stripes => stripes.is_empty())
    }

    /// Starts to load the key's memory, which a check will soon need.
    #[inline(always)]
    pub(crate) fn prefetch(&self, id: Id) {
        with_stripes!(self, stripes => stripes.prefetch(id));
    }

    /// Does `operation` on the key's state.
    pub(crate) fn apply(&self, id: Id, operation: &Operation, now: Now) -> OpResult {
        self.edit(id, &operation.params, now, |entry, now| entry.apply(operation, now))
    }

    /// Does a request's `Take`. `read` gets the result where it is made, since a copy of it is slow to read back.
    #[inline(always)]
    pub(crate) fn take(
        &self,
        id: Id,
        operation: &Operation,
        now: Now,
        read: impl FnMut(&OpResult),
    ) {
        let one_quota = self.one_quota.load(Relaxed);
        with_stripes!(self, stripes => stripes.take(id, operation, one_quota, stripes.time(now), read))
    }

    /// Runs `edit` with the table's time on the key's entry, or on a new one, which is kept if it then has
    /// anything to remember.
    #[inline(always)]
    pub(crate) fn edit<R>(
        &self,
        id: Id,
        params: &Params,
        now: Now,
        edit: impl FnOnce(&mut Entry, u64) -> R,
    ) -> R {
        let quota = (params, self.one_quota.load(Relaxed));
        with_stripes!(self, stripes => stripes.edit_entry(id, quota, stripes.time(now), edit))
    }

    /// What the key brings from this table to the algorithm of `params`, if it is here.
    pub(crate) fn export(&self, id: Id, params: &Params, now: Now) -> Option<Known> {
        let behind = now.wall.wrapping_sub(self.time(now));
        with_stripes!(self, stripes => stripes.with(id, |cell, records| {
            cell.inspect(records, |state| state.export(params, now.wall, behind))
        }))
    }

    /// Moves the key here from the table of the algorithm that its rule had before.
    pub(crate) fn take_over(&self, earlier: &Self, id: Id, params: &Params, now: Now) {
        let Some(known) = earlier.export(id, params, now) else { return };
        let known = [known.for_clock(now.wall.wrapping_sub(self.time(now)))];
        let peek = Operation::new(*params, Action::Peek, 0);
        self.edit(id, params, now, |entry, now| {
            let (result, idle_at) = entry.state.apply_with(&peek, &known, now);
            entry.note(&peek, &result, idle_at);
        });
        with_stripes!(earlier, stripes => stripes.remove(id));
    }

    /// Shows `visit` some hundreds of the boxed entries, which all blocked ones are, with the table's time. Starts at
    /// cursor 0, and returns the next cursor until the end. An entry that stays throughout is visited once.
    pub(crate) fn scan(&self, cursor: u64, mut visit: impl FnMut(&Entry, u64)) -> Option<u64> {
        let now = self.now();
        with_stripes!(self, stripes => stripes.scan(cursor, |cell| {
            if let StateCell::Boxed(_, entry) = cell {
                visit(entry, now);
            }
        }))
    }

    /// Drops all that has expired, and says whether nothing is left.
    pub(crate) fn purge(&self) -> bool {
        with_stripes!(self, stripes => stripes.purge(self.now()))
    }

    /// A step of [`purge`](Self::purge) that is short enough for a request to take, on behalf of a table
    /// that gets none of its own.
    pub(crate) fn sweep_step(&self) -> bool {
        with_stripes!(self, stripes => stripes.sweep_step(self.now()))
    }

    /// The time that this table's states go by.
    fn time(&self, now: Now) -> u64 {
        with_stripes!(self, stripes => stripes.time(now))
    }

    pub(super) fn now(&self) -> u64 {
        self.time(self.clock.read())
    }
}
