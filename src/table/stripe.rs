//! One lock's worth of the table.

use std::ops::Range;

use hashbrown::HashTable;

use super::cell::{Cell, Class, Tag};

/// Eviction takes the best of this many keys that were never refused, among at most `SEARCH` places.
const SAMPLE: usize = 8;
const SEARCH: usize = 512;

#[derive(Debug)]
pub(crate) struct Stripe<C: Cell> {
    pub(super) cells: HashTable<C>,
    pub(super) shared: C::Shared,
    /// The place at which the sweep goes on.
    cursor: usize,
}

pub(super) struct Swept {
    pub looked_at: usize,
    pub freed: usize,
    pub finished: bool,
}

impl<C: Cell> Stripe<C> {
    pub(super) fn new() -> Self {
        Self { cells: HashTable::new(), shared: C::Shared::default(), cursor: 0 }
    }

    pub(super) fn len(&self) -> usize {
        self.cells.len()
    }

    /// The key's cell, and what the cells share.
    #[inline(always)]
    pub(crate) fn find(&mut self, tag: Tag) -> (Option<&mut C>, &mut C::Shared) {
        (self.cells.find_mut(tag.hash(), |cell| cell.tag() == tag), &mut self.shared)
    }

    /// Visits the cells that have one of these [positions](Tag::position).
    pub(super) fn visit(&self, positions: Range<u32>, visit: impl FnMut(&C)) {
        self.cells.iter().filter(|cell| positions.contains(&cell.tag().position())).for_each(visit);
    }

    /// Adds a new key's cell of this weight. Returns the weight that the stripe gained.
    #[inline(never)]
    pub(crate) fn insert(&mut self, cell: C, weight: usize, now: u64) -> isize {
        let freed = if self.cells.len() == self.cells.capacity() { self.rebuild(now) } else { 0 };
        self.cells.insert_unique(hash(&cell), cell, hash);
        weight as isize - freed as isize
    }

    /// Drops the key, and returns its weight.
    pub(super) fn remove(&mut self, tag: Tag) -> usize {
        let found = self.cells.find_entry(tag.hash(), |cell| cell.tag() == tag);
        found.map_or(0, |found| found.remove().0.release(&mut self.shared))
    }

    /// Moves the keys that have not expired to a map with room for more, and returns the weight of the
    /// others. Left to itself, hashbrown would double a map that is only full of tombstones.
    fn rebuild(&mut self, now: u64) -> usize {
        let live = self.cells.iter().filter(|cell| !cell.has_expired(&self.shared, now)).count();
        let roomy = HashTable::with_capacity(live + live / 8 + 1);
        let mut freed = 0;
        for cell in std::mem::replace(&mut self.cells, roomy) {
            if cell.has_expired(&self.shared, now) {
                freed += cell.release(&mut self.shared);
            } else {
                self.cells.insert_unique(hash(&cell), cell, hash);
            }
        }
        freed
    }

    /// Drops what has expired among the next `budget` places. A finished pass gives memory back.
    pub(super) fn sweep(&mut self, now: u64, budget: usize) -> Swept {
        let places = self.cells.num_buckets();
        let start = if budget >= places { 0 } else { self.cursor.min(places) };
        let end = start.saturating_add(budget).min(places);
        let mut freed = 0;
        for index in start..end {
            if let Ok(found) = self.cells.get_bucket_entry(index)
                && found.get().has_expired(&self.shared, now)
            {
                freed += found.remove().0.release(&mut self.shared);
            }
        }
        let finished = end == places;
        self.cursor = if finished { 0 } else { end };
        if finished && self.cells.len() < places / 4 {
            self.cells.shrink_to(self.cells.len() * 3 / 2, hash);
        }
        Swept { looked_at: end - start, freed, finished }
    }

    /// Drops the key of a random sample that costs least to evict, unless its class is above `highest`. Returns
    /// its class and weight. The key `spare` and keys that hold a slot are never dropped.
    pub(super) fn evict(&mut self, spare: Tag, highest: Class, now: u64) -> Option<(Class, usize)> {
        let places = self.cells.num_buckets();
        let start = fastrand::usize(..places);
        // Ties are broken at random. Going by place would empty whole stretches of the lower classes, and
        // later samples would miss them.
        let (salt, mut never_refused) = (fastrand::u32(..), 0);
        let ((class, _), _, index) = (start..start + places.min(SEARCH))
            .map(|index| index & (places - 1))
            .filter_map(|index| Some((self.cells.get_bucket(index)?, index)))
            .filter(|(cell, _)| cell.tag() != spare && cell.keep_until(&self.shared) != u64::MAX)
            .map(|(cell, index)| {
                let is_idle = cell.keep_until(&self.shared) <= now;
                let cost =
                    if is_idle { (Class::Idle, 0) } else { cell.eviction_cost(&self.shared, now) };
                (cost, cell.tag().position().wrapping_mul(salt), index)
            })
            .take_while(|&((class, _), ..)| {
                never_refused += usize::from(class <= Class::NeverRefused);
                never_refused <= SAMPLE
            })
            .min()
            .filter(|&((class, _), ..)| class <= highest)?;
        let (cell, _) = self.cells.get_bucket_entry(index).ok()?.remove();
        Some((class, cell.release(&mut self.shared)))
    }
}

fn hash(cell: &impl Cell) -> u64 {
    cell.tag().hash()
}
