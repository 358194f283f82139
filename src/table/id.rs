//! The hash by which the table knows a key.

use std::{
    hash::{BuildHasher, Hash, Hasher},
    sync::LazyLock,
};

/// A key's hash under a secret seed. Its top 16 bits choose a stripe, and the other 48 name it there.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Id(pub u64);

/// One for the process, so that a key is hashed once however many rules count under it.
static HASHER: LazyLock<ahash::RandomState> = LazyLock::new(ahash::RandomState::new);

impl Id {
    /// `key` is a `Key` or a `KeyRef`, which hash alike.
    #[inline(always)]
    #[expect(clippy::manual_hash_one)]
    pub(crate) fn of(key: &impl Hash) -> Self {
        // `hash_one` is not inlined all the way, and then keeps the hasher in memory.
        let mut hasher = HASHER.build_hasher();
        key.hash(&mut hasher);
        Self(hasher.finish())
    }

    /// The id of one of this key's `shards`; `None` is the whole key.
    pub(crate) fn of_shard(self, shard: Option<u16>) -> Self {
        shard.map_or(self, |shard| Self(HASHER.hash_one((self.0, shard))))
    }

    /// A number below `places`, over which keys are spread evenly.
    pub(crate) fn spread(self, places: usize) -> usize {
        self.0 as usize % places
    }
}
