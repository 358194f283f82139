//! What a stripe needs to know of one key.

use super::id::Id;
use crate::clock::SECOND;

/// A key outlives its usage by this long, so that a steady client is not dropped and added each time.
const GRACE: u64 = SECOND;

/// The 48 bits of an [`Id`] that name a key within its stripe.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(C, packed(2))]
pub(crate) struct Tag {
    low: u32,
    high: u16,
}

impl Tag {
    #[inline(always)]
    pub(crate) fn of(id: Id) -> Self {
        Self { low: id.0 as u32, high: (id.0 >> 32) as u16 }
    }

    /// Hashbrown reads the lowest bits and the top seven, so the 48 are spread to both ends.
    #[inline(always)]
    pub(super) fn hash(self) -> u64 {
        u64::from(self.low) | u64::from(self.high) << 48
    }

    /// A place in the order of a scan, which stays the same when the stripe grows.
    pub(super) fn position(self) -> u32 {
        self.high.into()
    }
}

/// The classes of keys, in the order in which they are evicted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Class {
    /// Its quota is whole again, so dropping it forgives nothing.
    Idle,
    NeverRefused,
    Refused,
    Blocked,
}

/// One key's place in a stripe.
pub(crate) trait Cell {
    /// What the cells of one stripe share.
    type Shared: Default + std::fmt::Debug;

    fn tag(&self) -> Tag;

    /// When the key can be forgotten; `u64::MAX` if it must not even be evicted.
    fn keep_until(&self, shared: &Self::Shared) -> u64;

    /// What evicting a key that has not expired would forgive: its class, then its usage.
    fn eviction_cost(&self, shared: &Self::Shared, now: u64) -> (Class, u64);

    /// Ends the cell's use of `shared`, and returns how much of the table's cap it took.
    fn release(self, shared: &mut Self::Shared) -> usize;

    fn has_expired(&self, shared: &Self::Shared, now: u64) -> bool {
        self.keep_until(shared).saturating_add(GRACE) <= now
    }
}
