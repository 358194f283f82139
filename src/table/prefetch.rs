//! Asks the processor for a key's memory before its stripe is locked, so that a request's cache misses overlap.

use std::{
    ptr,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use hashbrown::HashTable;

/// Where a stripe's map lay when it last grew. Nothing is read through it, so a stale one only loses time.
#[derive(Debug, Default)]
pub(super) struct MapAddress {
    /// Hashbrown's control bytes run up from here, and its cells run down.
    middle: AtomicUsize,
    mask: AtomicUsize,
}

impl MapAddress {
    pub(super) fn note<C>(&self, map: &HashTable<C>) {
        let first = map.iter_buckets().find_map(|index| Some((index, map.get_bucket(index)?)));
        let Some((index, cell)) = first else { return };
        let middle = ptr::from_ref(cell).addr().wrapping_add((index + 1) * size_of::<C>());
        // Other threads read this line for each request, so it is written only when it changes.
        if (middle, map.num_buckets() - 1) != (self.middle.load(Relaxed), self.mask.load(Relaxed)) {
            self.middle.store(middle, Relaxed);
            self.mask.store(map.num_buckets() - 1, Relaxed);
        }
    }

    /// A key lies in or next to the first place that its hash names.
    #[inline(always)]
    pub(super) fn prefetch<C>(&self, hash: u64) {
        let (middle, index) = (self.middle.load(Relaxed), hash as usize & self.mask.load(Relaxed));
        prefetch(middle.wrapping_add(index));
        prefetch(middle.wrapping_sub((index + 1) * size_of::<C>()));
    }
}

#[inline(always)]
pub(super) fn prefetch(address: usize) {
    branches::prefetch_read_data::<u8, 0>(ptr::without_provenance(address));
}
