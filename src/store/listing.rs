//! Asks a store for one rule's blocked keys, or for all its keys with their usage, a page at a time.

use std::{pin::Pin, sync::Arc};

use super::{answer::StoreError, namespace::Namespace};
use crate::{
    algorithm::{Ledger, Params},
    key::Key,
    table::Table,
};

/// A request for one page of a rule's blocked keys, or of its keys' usage. A store that wraps another only passes it on.
#[derive(Debug, Clone)]
pub struct BlockQuery {
    pub(crate) namespace: Arc<Namespace>,
    /// The rule's own params, if usage is asked for in place of blocks.
    pub(crate) usage: Option<Params>,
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
    /// Each key's ledger, with as much of the key as its name in the store has.
    pub(crate) ledgers: Vec<(Option<Key>, Ledger)>,
    /// The store's time in microseconds, if there are ledgers.
    pub(crate) now: u64,
    /// Where the next page starts; `None` after the last.
    pub(crate) next: Option<Vec<u8>>,
}

/// A [`BlockPage`] that is on its way.
pub type Listing = Pin<Box<dyn Future<Output = Result<BlockPage, StoreError>> + Send>>;

impl BlockPage {
    /// One page of a table in this process.
    pub(crate) fn of_table(table: &Table, query: &BlockQuery) -> Self {
        let cursor = query
            .cursor
            .as_deref()
            .and_then(|bytes| bytes.try_into().ok())
            .map_or(0, u64::from_le_bytes);
        let mut page = Self::default();
        let next =
            table.scan(cursor, |entry, now| match (&query.usage, entry.state.blocked_for(now)) {
                (Some(params), _) => {
                    page.now = now / 1_000;
                    page.ledgers.push((None, entry.state.to_ledger(params, now)));
                }
                (None, 0) => {}
                (None, left) => page.blocks.push((entry.key.as_deref().cloned(), left)),
            });
        Self { next: next.map(|next| next.to_le_bytes().into()), ..page }
    }
}
