//! One key's 16 bytes in a shard: a packed state, or a pointer to any other.

use super::{Id, entry::Entry};
use crate::{
    algorithm::{State, TICKS_PER_NANO},
    clock::SECOND,
};

/// An entry outlives its use by this long, so that a steady client is not dropped and added each time.
const GRACE: u64 = SECOND;
const THROTTLED: u8 = 0x80;

#[derive(Debug, Clone, Copy)]
#[repr(C, packed)]
pub(super) struct Tag {
    low: u32,
    high: u16,
    /// A packed bucket's lane, and `THROTTLED`.
    flags: u8,
}

impl Tag {
    #[inline]
    pub(super) fn new(id: Id, lane: usize, throttled: bool) -> Self {
        let flags = lane as u8 | if throttled { THROTTLED } else { 0 };
        Self { low: id.0 as u32, high: (id.0 >> 32) as u16, flags }
    }

    #[inline]
    pub(super) fn is(self, id: Id) -> bool {
        self.low == id.0 as u32 && self.high == (id.0 >> 32) as u16
    }

    /// Hashbrown reads the lowest bits and the top seven, so the 48 are spread to both ends.
    #[inline]
    pub(super) fn hash(self) -> u64 {
        u64::from(self.low) | u64::from(self.high) << 48
    }

    #[inline]
    pub(super) fn lane(self) -> usize {
        (self.flags & !THROTTLED).into()
    }

    pub(super) fn is_throttled(self) -> bool {
        self.flags & THROTTLED != 0
    }

    #[inline]
    pub(super) fn throttle(&mut self) {
        self.flags |= THROTTLED;
    }
}

#[derive(Debug)]
pub(super) enum Slot {
    /// A bucket's arrival time, in ticks.
    Bucket(Tag, u64),
    InFlight(Tag, InFlight),
    Boxed(Tag, Box<Entry>),
}

const _: () = assert!(size_of::<Slot>() <= 16);

#[derive(Debug, Clone, Copy)]
pub(super) struct InFlight {
    pub held: u32,
    /// When it was last taken, in units of about a second.
    used: u32,
}

impl InFlight {
    #[inline]
    pub(super) fn new(held: u32, now: u64) -> Self {
        Self { held, used: (now >> 30) as u32 }
    }

    pub(super) fn idle_at(self) -> u64 {
        if self.held > 0 { u64::MAX } else { u64::from(self.used) << 30 }
    }
}

impl Slot {
    #[inline]
    pub(super) fn tag(&self) -> Tag {
        let (Self::Bucket(tag, _) | Self::InFlight(tag, _) | Self::Boxed(tag, _)) = self;
        *tag
    }

    pub(super) fn keep_until(&self) -> u64 {
        match self {
            Self::Bucket(_, arrival) => arrival.div_ceil(TICKS_PER_NANO),
            Self::InFlight(_, in_flight) => in_flight.idle_at(),
            Self::Boxed(_, entry) => entry.keep_until(),
        }
    }

    pub(super) fn has_expired(&self, now: u64) -> bool {
        self.keep_until().saturating_add(GRACE) <= now
    }

    pub(super) fn weight(&self) -> usize {
        if let Self::Boxed(_, entry) = self { entry.state.weight() } else { 1 }
    }

    /// What dropping it would forgive: whether it was refused, then how much it owes.
    pub(super) fn debt(&self, now: u64) -> (bool, u64) {
        let time = self.keep_until().saturating_sub(now);
        match self {
            _ if time == 0 => (false, 0),
            Self::Bucket(tag, _) | Self::InFlight(tag, _) => (tag.is_throttled(), time),
            Self::Boxed(_, entry) if matches!(entry.state, State::Bucket(_)) => {
                (entry.throttled, time)
            }
            Self::Boxed(_, entry) => (entry.throttled, u64::from(entry.used) + 1),
        }
    }
}
