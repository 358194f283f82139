//! Finds a rule's blocked keys, or reads all its keys' usage, a page at a time.

use std::time::Duration;

use super::{
    contract::{Backend, BackendError},
    layout::{Layout, Stored},
};
use crate::{
    clock::timeout_unless_paused,
    store::{
        answer::StoreError,
        listing::{BlockPage, BlockQuery},
        namespace::Namespace,
    },
};

/// The keys that are read for one page.
const PAGE: usize = 1_000;
const TIMEOUT: Duration = Duration::from_secs(10);

pub(super) async fn page<B: Backend>(
    backend: &B,
    layout: &Layout,
    query: BlockQuery,
) -> Result<BlockPage, StoreError> {
    let page = timeout_unless_paused(TIMEOUT, read_page(backend, layout, query)).await;
    let page = page.ok_or(StoreError::Timeout)?.map_err(|error| {
        let (server, cause) = (backend.location(), error.cause());
        tracing::warn!(server, %cause, "cannot list the keys in {}", B::PRODUCT);
        StoreError::Unavailable
    });
    page?.ok_or(StoreError::CannotList)
}

/// `None` if the back end cannot list keys.
async fn read_page(
    backend: &impl Backend,
    layout: &Layout,
    query: BlockQuery,
) -> Result<Option<BlockPage>, BackendError> {
    let prefix = layout.rule_prefix(&query.namespace);
    let after = String::from_utf8_lossy(query.cursor.as_deref().unwrap_or_default());
    let Some(keys) = backend.list(&prefix, &after, PAGE).await? else { return Ok(None) };
    if keys.is_empty() {
        return Ok(Some(BlockPage::default()));
    }
    let records = backend.read(&keys).await?;
    let now = layout.now(records.now);
    let next = keys.last().filter(|_| keys.len() >= PAGE).map(|key| key.clone().into());
    if let Some(params) = &query.usage {
        let ledgers = keys.iter().zip(records.found).filter_map(|(key, record)| {
            let stored = Stored::decode(query.namespace.kind, Some(&record?.value)).ok()?;
            let client = Namespace::read_client_or_digest(key.strip_prefix(&prefix)?.as_bytes());
            Some((client, stored.state.to_ledger(params, now)))
        });
        return Ok(Some(BlockPage {
            ledgers: ledgers.collect(),
            now: now / 1_000,
            next,
            ..BlockPage::default()
        }));
    }
    let blocks = keys.iter().zip(records.found).filter_map(|(key, record)| {
        let stored = Stored::decode(query.namespace.kind, Some(&record?.value)).ok()?;
        // A block is set on each of a key's shards, so the first stands for all.
        let client = key.strip_prefix(&prefix)?.trim_end_matches("*0");
        let left = stored.state.blocked_for(now);
        (left > 0 && !client.contains('*')).then(|| match stored.text.is_empty() {
            true => (Namespace::read_client(client.as_bytes()), left),
            false => (Some(stored.text[..].into()), left),
        })
    });
    Ok(Some(BlockPage { blocks: blocks.collect(), next, ..BlockPage::default() }))
}
