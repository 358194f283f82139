//! One key's place in a rule's table: a packed state, or a pointer to any other.

use super::{
    cell::{Cell, Class, Tag},
    entry::Entry,
    packed::Packed,
    records::QuotaRecords,
    stripe::Stripe,
};
use crate::algorithm::{OpResult, Operation, Params, State};

/// The index of a packed key's record in [`QuotaRecords`], and [`Entry::throttled`], in one byte.
#[derive(Debug, Clone, Copy)]
pub(super) struct Flags(u8);

impl Flags {
    #[inline]
    fn new(record: u8, throttled: bool) -> Self {
        Self(record << 1 | u8::from(throttled))
    }

    #[inline]
    fn record(self) -> u8 {
        self.0 >> 1
    }

    #[inline]
    fn is_throttled(self) -> bool {
        self.0 & 1 == 1
    }
}

/// The order of the fields lets a tag lie at the same place in both variants, with no padding.
#[derive(Debug)]
#[repr(u8)]
pub(super) enum StateCell<P> {
    Packed(Flags, Tag, P),
    Boxed(Tag, Box<Entry>),
}

const _: () = assert!(size_of::<StateCell<u64>>() == 16);

impl<P: Packed> Cell for StateCell<P> {
    type Shared = QuotaRecords;

    #[inline]
    fn tag(&self) -> Tag {
        let (Self::Packed(_, tag, _) | Self::Boxed(tag, _)) = self;
        *tag
    }

    fn keep_until(&self, records: &QuotaRecords) -> u64 {
        match self {
            Self::Packed(flags, _, packed) => packed.idle_at(records.get(flags.record())),
            Self::Boxed(_, entry) => entry.idle_at,
        }
    }

    /// The usage of a bucket or of a blocked key is measured by the time that it has left to run.
    fn eviction_cost(&self, records: &QuotaRecords, now: u64) -> (Class, u64) {
        let time = self.keep_until(records).saturating_sub(now);
        let (throttled, used) = match self {
            Self::Packed(flags, _, packed) => (flags.is_throttled(), packed.used()),
            Self::Boxed(_, entry) => match &entry.state {
                state if state.is_blocked_at(now) => return (Class::Blocked, time),
                State::Bucket(_) => (entry.throttled, None),
                _ => (entry.throttled, Some(entry.used)),
            },
        };
        (if throttled { Class::Refused } else { Class::NeverRefused }, used.unwrap_or(time))
    }

    fn release(self, records: &mut QuotaRecords) -> usize {
        match self {
            Self::Packed(flags, ..) => {
                records.leave(flags.record());
                1
            }
            Self::Boxed(_, entry) => entry.weight(),
        }
    }
}

impl<P: Packed> StateCell<P> {
    /// The packed cell of `entry`, if that loses nothing. `params` is `None` if it must stay boxed.
    fn packed(
        tag: Tag,
        entry: &Entry,
        params: Option<&Params>,
        records: &mut QuotaRecords,
    ) -> Option<Self> {
        let (packed, record) = P::pack(entry, params?)?;
        Some(Self::Packed(Flags::new(records.join(record)?, entry.throttled), tag, packed))
    }

    fn of(tag: Tag, entry: Entry, params: Option<&Params>, records: &mut QuotaRecords) -> Self {
        Self::packed(tag, &entry, params, records)
            .unwrap_or_else(|| Self::Boxed(tag, Box::new(entry)))
    }

    /// Runs `inspect` on the key's state.
    pub(super) fn inspect<R>(
        &self,
        records: &QuotaRecords,
        inspect: impl FnOnce(&State) -> R,
    ) -> R {
        match self {
            Self::Packed(flags, _, packed) => {
                inspect(&unpack(*flags, *packed, records, records.latest).state)
            }
            Self::Boxed(_, entry) => inspect(&entry.state),
        }
    }
}

/// The entry that a packed cell stands for.
#[inline(always)]
fn unpack<P: Packed>(flags: Flags, packed: P, records: &QuotaRecords, now: u64) -> Entry {
    let record = records.get(flags.record());
    Entry {
        state: packed.unpack(record, now),
        idle_at: packed.idle_at(record),
        used: packed.used().unwrap_or(0),
        throttled: flags.is_throttled(),
        key: None,
    }
}

/// Runs `edit` on `entry`, whose slots have the stripe's fencing number.
#[inline(always)]
fn with_fence<R>(
    entry: &mut Entry,
    records: &mut QuotaRecords,
    edit: impl FnOnce(&mut Entry) -> R,
) -> R {
    if let State::Slots(slots) = &mut entry.state {
        slots.algorithm.fence = slots.algorithm.fence.max(records.fence);
    }
    let output = edit(entry);
    if let State::Slots(slots) = &entry.state {
        records.fence = slots.algorithm.fence;
    }
    output
}

impl<P: Packed> Stripe<StateCell<P>> {
    #[inline(always)]
    fn time(&mut self, now: u64) -> u64 {
        if P::WALL_CLOCK {
            return now;
        }
        self.shared.latest = self.shared.latest.max(now);
        self.shared.latest
    }

    /// Decides a request on its key's packed cell. `None`, with nothing changed, if that takes an [edit](Self::edit).
    #[inline(always)]
    pub(super) fn take(&mut self, tag: Tag, operation: &Operation, now: u64) -> Option<OpResult> {
        let now = self.time(now);
        let (Some(StateCell::Packed(flags, _, packed)), records) = self.find(tag) else {
            return None;
        };
        let result = packed.take(records.get_mut(flags.record()), operation, now)?;
        flags.0 |= u8::from(!result.allowed);
        Some(result)
    }

    /// Runs `edit` on the key's entry. Returns its output, and the weight that the stripe gained. `one_quota` says
    /// whether every key of the rule has the same quota.
    #[inline(always)]
    pub(super) fn edit<R>(
        &mut self,
        tag: Tag,
        (params, one_quota): (&Params, bool),
        now: u64,
        edit: impl FnOnce(&mut Entry, u64) -> R,
    ) -> (R, isize) {
        let now = self.time(now);
        let packing = (one_quota || !P::NEEDS_ONE_QUOTA).then_some(params);
        let (found, records) = self.find(tag);
        let Some(cell) = found else {
            let mut entry = Entry::new(State::new(params.kind));
            let (output, _) = edit_in_place(&mut entry, records, now, edit);
            if entry.idle_at <= now {
                return (output, 0);
            }
            let (weight, cell) = (entry.weight(), StateCell::of(tag, entry, packing, records));
            return (output, self.insert(cell, weight, now));
        };
        match cell {
            StateCell::Packed(flags, _, packed) => {
                let mut entry = unpack(*flags, *packed, records, now);
                let output = with_fence(
                    &mut entry,
                    records,
                    #[inline(always)]
                    |entry| edit(entry, now),
                );
                let record = records.get_mut(flags.record());
                if let Some(params) = packing
                    && let Some((new, its_record)) = P::pack(&entry, params)
                    && its_record.quota == record.quota
                {
                    record.last_charge = record.last_charge.max(its_record.last_charge);
                    (*flags, *packed) = (Flags::new(flags.record(), entry.throttled), new);
                    return (output, 0);
                }
                (output, replace(cell, entry, packing, records))
            }
            StateCell::Boxed(_, entry) => {
                let outcome = edit_in_place(entry, records, now, edit);
                if let Some(packed) = StateCell::packed(tag, entry, packing, records) {
                    *cell = packed;
                }
                outcome
            }
        }
    }
}

/// Returns the output of `edit`, and the weight that the entry gained. It is not inlined because here
/// the compiler cannot know the algorithm, so each copy would hold the code of them all.
#[inline(never)]
fn edit_in_place<R>(
    entry: &mut Entry,
    records: &mut QuotaRecords,
    now: u64,
    edit: impl FnOnce(&mut Entry, u64) -> R,
) -> (R, isize) {
    let before = entry.weight();
    let output = with_fence(entry, records, |entry| edit(entry, now));
    (output, entry.weight() as isize - before as isize)
}

/// Puts `entry` in the place of `cell`, and returns the weight gained.
#[cold]
fn replace<P: Packed>(
    cell: &mut StateCell<P>,
    entry: Entry,
    params: Option<&Params>,
    records: &mut QuotaRecords,
) -> isize {
    let weight = entry.weight();
    let new = StateCell::of(cell.tag(), entry, params, records);
    weight as isize - std::mem::replace(cell, new).release(records) as isize
}
