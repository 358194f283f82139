//! Asks a store which keys of one rule are blocked, a page at a time.

use std::{pin::Pin, sync::Arc};

use super::{answer::StoreError, namespace::Namespace};
use crate::{key::Key, table::Table};

/// A request for one page of a rule's blocked keys. A store that wraps another only passes it on.
#[derive(Debug, Clone)]
pub struct BlockQuery {
    pub(crate) namespace: Arc<Namespace>,
    /// The `next` of the page before; `None` for the first.
    pub(crate) cursor: Option<Vec<u8>>,
}

/// A store's answer to a [`BlockQuery`]. It took the store a short, bounded time, so it may be empty and
/// still not be the last.
#[derive(Debug, Default)]
pub struct BlockPage {
    /// Each blocked key, and the nanoseconds left of its block. The key is `None` where the store has only
    /// its digest.
    pub(crate) blocks: Vec<(Option<Key>, u64)>,
    /// Where the next page starts; `None` after the last.
    pub(crate) next: Option<Vec<u8>>,
}

/// A [`BlockPage`] that is on its way.
pub type Listing = Pin<Box<dyn Future<Output = Result<BlockPage, StoreError>> + Send>>;

impl BlockPage {
    /// One page of the blocked keys in a table of this process.
    pub(crate) fn of_table(table: &Table, cursor: Option<&[u8]>) -> Self {
        let cursor = cursor.and_then(|bytes| bytes.try_into().ok()).map_or(0, u64::from_le_bytes);
        let mut blocks = Vec::new();
        let next = table.scan(cursor, |entry, now| {
            if let left @ 1.. = entry.state.blocked_for(now) {
                blocks.push((entry.key.as_deref().cloned(), left));
            }
        });
        Self { blocks, next: next.map(|next| next.to_le_bytes().into()) }
    }
}
