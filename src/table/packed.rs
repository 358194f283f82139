//! The packed form of each algorithm's usual state.

use std::fmt::Debug;

use super::{entry::Entry, records::QuotaRecord};
use crate::algorithm::{
    AlgorithmState, Bucket, KeyState, Kind, OpResult, Operation, Params, Slots, State,
    TICKS_PER_NANO, Window,
};

/// A state in a word or two, of which the rest is in a [`QuotaRecord`].
pub(super) trait Packed: Copy + Debug {
    /// Whether the states go by the wall clock, and not by the monotonic one.
    const WALL_CLOCK: bool = false;
    /// Whether this form is exact only while all keys change their quota at the same moment.
    const NEEDS_ONE_QUOTA: bool = false;

    /// `None` if the state holds more than this form can.
    fn pack(entry: &Entry, params: &Params) -> Option<(Self, QuotaRecord)>;

    fn unpack(self, record: QuotaRecord, now: u64) -> State;

    /// Decides a request under plain params, on the cell as it lies. `None`, with nothing changed, if that takes the
    /// key's whole entry.
    #[inline(always)]
    fn take(&mut self, _: &mut QuotaRecord, _: &Operation, _now: u64) -> Option<OpResult> {
        None
    }

    /// When the state can be forgotten.
    fn idle_at(self, record: QuotaRecord) -> u64;

    /// The tokens in use, unless the time until [`idle_at`](Self::idle_at) says that better.
    fn used(self) -> Option<u64> {
        None
    }
}

/// A packed form on which a request is decided without making the key's [`Entry`].
trait InPlace: Packed {
    type Algorithm: AlgorithmState;

    fn of(state: &KeyState<Self::Algorithm>, params: &Params) -> Option<(Self, QuotaRecord)>;

    fn state(self, record: QuotaRecord) -> KeyState<Self::Algorithm>;

    /// See [`Packed::take`].
    #[inline(always)]
    fn decide(&mut self, record: &mut QuotaRecord, take: &Operation, now: u64) -> Option<OpResult> {
        let mut state = self.state(*record);
        if state.algorithm.has_other_period(&take.params, now) {
            return None;
        }
        let (result, changed) = state.run(take, now);
        if changed {
            let (packed, new) =
                Self::of(&state, &take.params).filter(|(_, new)| new.quota == record.quota)?;
            (*self, record.last_charge) = (packed, record.last_charge.max(new.last_charge));
        }
        Some(result)
    }
}

/// A bucket as the time at which it is full, in ticks: GCRA's theoretical arrival time.
///
/// The time of its last charge is taken to be the stripe's last under the same interval. That matters only
/// to a reload that raises the rate, from which time on the bucket then drains faster. A block runs from a
/// key's own last charge, so a bucket under `block_for` is boxed.
#[derive(Debug, Clone, Copy)]
pub(super) struct PackedBucket(u64);

impl InPlace for PackedBucket {
    type Algorithm = Bucket;

    #[inline(always)]
    fn of(
        &KeyState { stamp, blocked, algorithm: bucket }: &KeyState<Bucket>,
        params: &Params,
    ) -> Option<(Self, QuotaRecord)> {
        let full_at = stamp.checked_mul(TICKS_PER_NANO)?.checked_add(bucket.debt)?;
        (blocked | params.warm_up | params.block_for | bucket.warm_up_left == 0
            && bucket.interval == params.interval)
            .then_some((Self(full_at), QuotaRecord { quota: bucket.interval, last_charge: stamp }))
    }

    #[inline(always)]
    fn state(
        self,
        QuotaRecord { quota: interval, last_charge: stamp }: QuotaRecord,
    ) -> KeyState<Bucket> {
        let debt = self.0.saturating_sub(stamp * TICKS_PER_NANO);
        KeyState { stamp, blocked: 0, algorithm: Bucket { debt, interval, warm_up_left: 0 } }
    }
}

impl Packed for PackedBucket {
    const NEEDS_ONE_QUOTA: bool = true;

    fn pack(entry: &Entry, params: &Params) -> Option<(Self, QuotaRecord)> {
        if let State::Bucket(state) = &entry.state { Self::of(state, params) } else { None }
    }

    fn unpack(self, record: QuotaRecord, _now: u64) -> State {
        State::Bucket(self.state(record))
    }

    #[inline(always)]
    fn take(&mut self, record: &mut QuotaRecord, take: &Operation, now: u64) -> Option<OpResult> {
        self.decide(record, take, now)
    }

    #[inline(always)]
    fn idle_at(self, _: QuotaRecord) -> u64 {
        self.0.div_ceil(TICKS_PER_NANO)
    }
}

/// A window that ends on a whole millisecond, with counts that are not huge.
#[derive(Debug, Clone, Copy)]
pub(super) struct PackedWindow {
    /// [`Window::end`] in milliseconds, above [`Window::count`].
    current: u64,
    /// The microseconds that were left of the window at its last change, above [`Window::last`].
    previous: u64,
}

const COUNT_BITS: u32 = 22;
const LAST_BITS: u32 = 19;

/// `high` above `bits` bits of `low`, if both fit.
#[inline(always)]
fn join(high: u64, low: u64, bits: u32) -> Option<u64> {
    (high >> (u64::BITS - bits) == 0 && low >> bits == 0).then_some(high << bits | low)
}

#[inline(always)]
fn split(word: u64, bits: u32) -> (u64, u64) {
    (word >> bits, word & ((1 << bits) - 1))
}

impl PackedWindow {
    /// The window, the time of its last change in microseconds, and whether it is a sliding one, which is
    /// the lowest bit of the record's quota.
    #[inline(always)]
    fn window(self, record: QuotaRecord) -> (Window, u64, bool) {
        let ((end, count), (left, last)) =
            (split(self.current, COUNT_BITS), split(self.previous, LAST_BITS));
        let (width, sliding) = split(record.quota, 1);
        let window = Window { end: end * 1_000, width, count, last, nearest: left.min(width) };
        (window, window.end - left, sliding == 1)
    }
}

impl InPlace for PackedWindow {
    type Algorithm = Window;

    #[inline(always)]
    fn state(self, record: QuotaRecord) -> KeyState<Window> {
        let (window, stamp, _) = self.window(record);
        KeyState { stamp: stamp * 1_000, blocked: 0, algorithm: window }
    }

    #[inline(always)]
    fn of(state: &KeyState<Window>, params: &Params) -> Option<(Self, QuotaRecord)> {
        let KeyState { stamp, blocked: 0, algorithm: window } = *state else {
            return None;
        };
        // The two differ only once time has stepped back, and only a sliding window reads `nearest`.
        let sliding = params.kind == Kind::Sliding;
        let left = if sliding { window.nearest } else { window.end.checked_sub(stamp / 1_000)? };
        let packed = Self {
            current: join(window.end / 1_000, window.count, COUNT_BITS)?,
            previous: join(left, window.last, LAST_BITS)?,
        };
        let quota = join(window.width, sliding.into(), 1)?;
        (window.end % 1_000 == 0).then_some((packed, QuotaRecord { quota, last_charge: 0 }))
    }
}

impl Packed for PackedWindow {
    const WALL_CLOCK: bool = true;

    fn pack(entry: &Entry, params: &Params) -> Option<(Self, QuotaRecord)> {
        if let State::Window(state) = &entry.state { Self::of(state, params) } else { None }
    }

    fn unpack(self, record: QuotaRecord, _now: u64) -> State {
        State::Window(self.state(record))
    }

    #[inline(always)]
    fn take(&mut self, record: &mut QuotaRecord, take: &Operation, now: u64) -> Option<OpResult> {
        self.decide(record, take, now)
    }

    #[inline(always)]
    fn idle_at(self, record: QuotaRecord) -> u64 {
        let (window, stamp, sliding) = self.window(record);
        let micros = match (window.count, window.last) {
            (0, 0) => stamp,
            (1.., _) if sliding => window.end + window.width,
            _ => window.end,
        };
        micros * 1_000
    }

    #[inline(always)]
    fn used(self) -> Option<u64> {
        Some(split(self.current, COUNT_BITS).1 + split(self.previous, LAST_BITS).1)
    }
}

/// A log with at most one entry.
#[derive(Debug, Clone, Copy)]
pub(super) struct PackedLog {
    at: u64,
    cost: u64,
}

impl Packed for PackedLog {
    fn pack(entry: &Entry, _: &Params) -> Option<(Self, QuotaRecord)> {
        let State::Log(log) = &entry.state else { return None };
        let (at, cost, period) = log.single()?;
        Some((Self { at, cost }, QuotaRecord { quota: period, last_charge: 0 }))
    }

    fn unpack(self, record: QuotaRecord, _now: u64) -> State {
        State::Log(KeyState::of_single(self.at, self.cost, record.quota).into())
    }

    fn idle_at(self, record: QuotaRecord) -> u64 {
        self.at + if self.cost > 0 { record.quota } else { 0 }
    }

    fn used(self) -> Option<u64> {
        Some(self.cost)
    }
}

/// A count of slots. Their fencing number is the stripe's.
#[derive(Debug, Clone, Copy)]
pub(super) struct PackedSlots {
    held: u32,
    /// When a slot was last taken or freed, in units of 2^30 ns, which is about a second.
    changed: u32,
}

fn slots(held: u64, fence: u64, stamp: u64) -> State {
    State::Slots(KeyState { stamp, blocked: 0, algorithm: Slots { held, fence } })
}

impl Packed for PackedSlots {
    #[inline(always)]
    fn pack(entry: &Entry, _: &Params) -> Option<(Self, QuotaRecord)> {
        let State::Slots(KeyState { stamp, blocked: 0, algorithm: slots }) = entry.state else {
            return None;
        };
        let (held, changed) = (slots.held.try_into().ok()?, (stamp >> 30).try_into().ok()?);
        Some((Self { held, changed }, QuotaRecord::default()))
    }

    #[inline(always)]
    fn unpack(self, _: QuotaRecord, now: u64) -> State {
        slots(self.held.into(), 0, now)
    }

    #[inline(always)]
    fn idle_at(self, _: QuotaRecord) -> u64 {
        if self.held > 0 { u64::MAX } else { u64::from(self.changed) << 30 }
    }
}
