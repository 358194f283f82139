//! One lock's worth of the table.
//!
//! A slot is 16 bytes. A plain bucket is packed into it as its arrival time alone; its interval is one
//! of the shard's few lanes. Any other entry is boxed.

use hashbrown::HashTable;
use smallvec::SmallVec;

use super::{
    Id,
    entry::{Entry, throttles},
};
use crate::{
    algorithm::{Account, Action, Bucket, Kind, Pace, Reading, State, Step, TICKS_PER_NANO},
    clock::SECOND,
};

/// An entry outlives its use by this long, so that a steady client is not dropped and added each time.
const GRACE: u64 = SECOND;
const LANES: usize = 16;
/// Eviction takes the best of this many keys that were never refused, among at most `SEARCH` buckets.
const SAMPLE: usize = 8;
const SEARCH: usize = 512;

#[derive(Debug, Clone, Copy)]
#[repr(C, packed)]
struct Tag {
    low: u32,
    high: u16,
    /// The lane, and `THROTTLED`.
    flags: u8,
}

const THROTTLED: u8 = 0x80;

impl Tag {
    fn new(id: Id, flags: u8) -> Self {
        Self { low: id.0 as u32, high: (id.0 >> 32) as u16, flags }
    }

    #[inline]
    fn is(self, id: Id) -> bool {
        self.low == id.0 as u32 && self.high == (id.0 >> 32) as u16
    }

    /// Hashbrown reads the lowest bits and the top seven, so the 48 are spread to both ends.
    #[inline]
    fn hash(self) -> u64 {
        u64::from(self.low) | u64::from(self.high) << 48
    }

    #[inline]
    fn lane(self) -> usize {
        (self.flags & !THROTTLED).into()
    }
}

#[derive(Debug)]
enum Slot {
    Packed(Tag, u64),
    Boxed(Tag, Box<Entry>),
}

const _: () = assert!(size_of::<Slot>() <= 16);

impl Slot {
    #[inline]
    fn tag(&self) -> Tag {
        let (Self::Packed(tag, _) | Self::Boxed(tag, _)) = self;
        *tag
    }

    fn keep_until(&self) -> u64 {
        match self {
            Self::Packed(_, arrival) => arrival.div_ceil(TICKS_PER_NANO),
            Self::Boxed(_, entry) => entry.keep_until(),
        }
    }

    fn has_expired(&self, now: u64) -> bool {
        self.keep_until().saturating_add(GRACE) <= now
    }

    fn weight(&self) -> usize {
        match self {
            Self::Packed(..) => 1,
            Self::Boxed(_, entry) => entry.state.weight(),
        }
    }

    /// What dropping it would forgive: whether it was refused, then how much it owes.
    fn debt(&self, now: u64) -> (bool, u64) {
        let time = self.keep_until().saturating_sub(now);
        match self {
            _ if time == 0 => (false, 0),
            Self::Packed(tag, _) => (tag.flags & THROTTLED != 0, time),
            Self::Boxed(_, entry) if matches!(entry.state, State::Bucket(_)) => {
                (entry.throttled, time)
            }
            Self::Boxed(_, entry) => (entry.throttled, u64::from(entry.used) + 1),
        }
    }
}

#[derive(Debug, Clone, Copy)]
struct Lane {
    interval: u64,
    /// The latest charge in this lane, which stands in for a key's own when its quota changes.
    charged: u64,
    /// The latest arrival time in this lane. Past it the lane is free.
    arrival: u64,
}

#[derive(Debug)]
pub(super) struct Shard {
    slots: HashTable<Slot>,
    lanes: SmallVec<[Lane; 1]>,
    /// The latest time seen, if time is to be kept from stepping back: threads read it before they lock.
    latest: Option<u64>,
    cursor: usize,
}

pub(super) struct Swept {
    pub looked_at: usize,
    pub freed: usize,
    pub finished: bool,
}

impl Shard {
    pub(super) fn new(monotonic: bool) -> Self {
        let latest = monotonic.then_some(0);
        Self { slots: HashTable::new(), lanes: SmallVec::new(), latest, cursor: 0 }
    }

    #[inline(always)]
    fn time(&mut self, now: u64) -> u64 {
        self.latest.as_mut().map_or(now, |latest| {
            *latest = now.max(*latest);
            *latest
        })
    }

    /// The common case of [`edit`](Self::edit), with no entry made: a charge on a plain token bucket.
    /// `None` if the key is not packed on this pace.
    #[inline(always)]
    pub(super) fn take_packed<R>(
        &mut self,
        id: Id,
        pace: &Pace,
        cost: u32,
        now: u64,
        pick: impl Fn(&Reading) -> R,
    ) -> Option<R> {
        // Spelling out what is plain about the step lets the compiler drop the rest of the account.
        let step = &Step::new(Pace::new(Kind::Token, pace.burst, pace.span), Action::Take, cost);
        let now = self.time(now);
        let Slot::Packed(tag, arrival) =
            self.slots.find_mut(Tag::new(id, 0).hash(), |slot| slot.tag().is(id))?
        else {
            return None;
        };
        let lane = self.lanes.get_mut(tag.lane()).filter(|lane| lane.interval == step.pace.span)?;
        let mut account = unpack(*arrival, lane.interval, now);
        let (reading, keep) = account.run(step, now);
        if keep {
            *arrival = lane.pack(&account);
        } else if throttles(step, &reading) {
            tag.flags |= THROTTLED;
        }
        Some(pick(&reading))
    }

    #[inline]
    pub(super) fn boxed(&mut self, id: Id) -> Option<&mut Entry> {
        match self.slots.find_mut(Tag::new(id, 0).hash(), |slot| slot.tag().is(id))? {
            Slot::Boxed(_, entry) => Some(entry),
            Slot::Packed(..) => None,
        }
    }

    /// Returns what `edit` did, and the weight that the shard gained.
    #[inline]
    pub(super) fn edit<R>(
        &mut self,
        id: Id,
        pace: &Pace,
        packs: bool,
        now: u64,
        edit: impl FnOnce(&mut Entry, u64) -> R,
    ) -> (R, isize) {
        let now = self.time(now);
        let mut found = self.slots.find_mut(Tag::new(id, 0).hash(), |slot| slot.tag().is(id));
        let before = found.as_deref().map_or(0, Slot::weight) as isize;
        let mut loose = None;
        let entry = match &mut found {
            Some(Slot::Boxed(_, entry)) => &mut **entry,
            Some(Slot::Packed(tag, arrival)) => {
                let lane = self.lanes[tag.lane()];
                let state = State::Bucket(unpack(*arrival, lane.interval, lane.charged));
                let idle_at = arrival.div_ceil(TICKS_PER_NANO);
                loose.insert(Entry::new(state, idle_at, tag.flags & THROTTLED != 0))
            }
            None => loose.insert(Entry::fresh(pace.kind)),
        };
        let result = edit(entry, now);
        let mut grown = entry.state.weight() as isize - before;
        let Some(entry) = loose else { return (result, grown) };
        if found.is_none() && entry.keep_until() <= now {
            return (result, 0);
        }
        let packed = if packs { pack(&mut self.lanes, id, &entry, pace, now) } else { None };
        let slot = packed.unwrap_or_else(|| Slot::Boxed(Tag::new(id, 0), Box::new(entry)));
        match found {
            Some(found) => *found = slot,
            None => grown -= self.insert(slot, now) as isize,
        }
        (result, grown)
    }

    /// Returns the weight that was freed to make room.
    fn insert(&mut self, slot: Slot, now: u64) -> usize {
        let mut freed = 0;
        if self.slots.len() == self.slots.capacity() {
            // Left to itself, hashbrown would double a table that is only full of tombstones.
            let live = self.slots.iter().filter(|slot| !slot.has_expired(now)).count();
            let room = HashTable::with_capacity(live + live / 8 + 1);
            for slot in std::mem::replace(&mut self.slots, room) {
                match slot.has_expired(now) {
                    true => freed += slot.weight(),
                    false => self.put(slot),
                }
            }
        }
        self.put(slot);
        freed
    }

    fn put(&mut self, slot: Slot) {
        self.slots.insert_unique(slot.tag().hash(), slot, |slot| slot.tag().hash());
    }

    /// Drops what has expired among the next `budget` buckets. A finished pass gives memory back.
    pub(super) fn sweep(&mut self, now: u64, budget: usize) -> Swept {
        let buckets = self.slots.num_buckets();
        let start = if budget >= buckets { 0 } else { self.cursor.min(buckets) };
        let end = start.saturating_add(budget).min(buckets);
        let mut freed = 0;
        for index in start..end {
            if let Ok(found) = self.slots.get_bucket_entry(index)
                && found.get().has_expired(now)
            {
                freed += found.remove().0.weight();
            }
        }
        let finished = end == buckets;
        self.cursor = if finished { 0 } else { end };
        if finished && self.slots.len() < buckets / 4 {
            self.slots.shrink_to(self.slots.len() * 3 / 2, |slot| slot.tag().hash());
        }
        Swept { looked_at: end - start, freed, finished }
    }

    /// Drops the sampled key that is missed least. Returns its weight, and whether it still owed.
    /// Unless `forced`, it drops none that was refused.
    pub(super) fn evict(&mut self, spare: Id, now: u64, forced: bool) -> Option<(usize, bool)> {
        let buckets = self.slots.num_buckets();
        let start = fastrand::usize(..buckets);
        let mut never_refused = 0;
        let (debt, index) = (start..start + buckets.min(SEARCH))
            .map(|index| index & (buckets - 1))
            .filter_map(|index| Some((self.slots.get_bucket(index)?, index)))
            .filter(|(slot, _)| !slot.tag().is(spare) && slot.keep_until() != u64::MAX)
            .map(|(slot, index)| (slot.debt(now), index))
            .take_while(|((throttled, _), _)| {
                never_refused += usize::from(!throttled);
                never_refused <= SAMPLE
            })
            .min()
            .filter(|((throttled, _), _)| forced || !throttled)?;
        let (slot, _) = self.slots.get_bucket_entry(index).ok()?.remove();
        Some((slot.weight(), debt.1 > 0))
    }
}

impl Lane {
    #[inline(always)]
    fn pack(&mut self, account: &Account<Bucket>) -> u64 {
        let arrival = ticks(account.stamp).saturating_add(account.meter.debt);
        self.charged = self.charged.max(account.stamp);
        self.arrival = self.arrival.max(arrival);
        arrival
    }
}

#[inline]
fn ticks(time: u64) -> u64 {
    time.saturating_mul(TICKS_PER_NANO)
}

#[inline]
fn unpack(arrival: u64, interval: u64, stamp: u64) -> Account<Bucket> {
    let meter = Bucket { debt: arrival.saturating_sub(ticks(stamp)), interval, chill: 0 };
    Account { stamp, blocked: 0, meter }
}

/// The entry as a packed slot, if it is a plain bucket on the pace in force and a lane is to be had.
fn pack(
    lanes: &mut SmallVec<[Lane; 1]>,
    id: Id,
    entry: &Entry,
    pace: &Pace,
    now: u64,
) -> Option<Slot> {
    let Entry { state: State::Bucket(account), refused: None, prefetch: None, .. } = entry else {
        return None;
    };
    let interval = account.meter.interval;
    if account.blocked > 0 || pace.warm_up > 0 || interval != pace.span {
        return None;
    }
    let index = lanes.iter().position(|lane| lane.interval == interval);
    let index = index.or_else(|| lanes.iter().position(|lane| lane.arrival <= ticks(now)));
    let index = index.or((lanes.len() < LANES).then_some(lanes.len()))?;
    match lanes.get_mut(index) {
        Some(lane) if lane.interval == interval => {}
        Some(lane) => *lane = Lane { interval, charged: now, ..*lane },
        None => lanes.push(Lane { interval, charged: 0, arrival: 0 }),
    }
    let flags = index as u8 | if entry.throttled { THROTTLED } else { 0 };
    Some(Slot::Packed(Tag::new(id, flags), lanes[index].pack(account)))
}
