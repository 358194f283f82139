//! Lists a rule's blocked keys or its keys' usage, a page at a time and one primary after another.

use bytes::Buf;
use redis::Pipeline;

use super::{
    codec::{self, layout},
    errors,
    node::Node,
    settings::Settings,
    topology::Topology,
};
use crate::store::{
    answer::StoreError,
    listing::{BlockPage, BlockQuery},
    queue::Fault,
};

const TIME: &str = concat!(include_str!("lua/clock.lua"), "return now");

/// A page's cursor is a hash slot of the server to scan, that server's `SCAN` cursor, and its address.
pub(super) async fn page(
    topology: &Topology,
    settings: &Settings,
    query: BlockQuery,
) -> Result<BlockPage, StoreError> {
    let mut cursor = query.cursor.as_deref().unwrap_or_default();
    let (slot, scanned) = (cursor.try_get_u16().unwrap_or(0), cursor.try_get_u64().unwrap_or(0));
    let node = topology.working_node(slot).await.ok_or(StoreError::Unavailable)?;
    let address = node.side.endpoint.address.to_string();
    // After a failover the scan starts again, since one server's cursor means nothing to another.
    let has_failed_over = scanned > 0 && cursor != address.as_bytes();
    if has_failed_over && query.usage.is_some() {
        // A bill must have nobody twice.
        return Err(StoreError::Unavailable);
    }
    let scanned = if has_failed_over { 0 } else { scanned };
    let (mut page, scanned) = scan(&node, settings, &query, scanned).await.map_err(|fault| {
        tracing::warn!(server = address, cause = %fault, "cannot list keys, which needs SCAN");
        StoreError::Unavailable
    })?;
    let slot = if scanned == 0 { topology.next_server(slot) } else { Some(slot) };
    page.next = slot
        .map(|slot| [&slot.to_be_bytes()[..], &scanned.to_be_bytes(), address.as_bytes()].concat());
    Ok(page)
}

/// The blocks or the ledgers among the next keys of one server, and its next `SCAN` cursor.
async fn scan(
    node: &Node,
    settings: &Settings,
    query: &BlockQuery,
    cursor: u64,
) -> Result<(BlockPage, u64), Fault> {
    let listing = codec::Listing::new(&settings.prefix, query);
    let (cursor, names) = errors::parse(node.side.query(settings, listing.scan(cursor)).await?)?;
    let reads = listing.read(names);
    if reads.pipeline().is_empty() {
        return Ok((BlockPage::default(), cursor));
    }
    let mut pipeline: Pipeline = reads.pipeline().clone();
    pipeline
        .cmd("EVAL")
        .arg(TIME)
        .arg(1)
        .arg(layout::nodes(&settings.prefix, node.tag.lock().as_deref().unwrap_or_default()));
    let mut replies = node.side.pipeline(settings, &pipeline).await?;
    let now = errors::parse(replies.pop().ok_or_else(errors::unexpected_reply)?)?;
    let now = settings.manual_time().map_or(now, |time| time / 1_000);
    let mut page = BlockPage { now, ..BlockPage::default() };
    match &query.usage {
        Some(params) => {
            page.ledgers =
                reads.ledgers(replies, params, now).ok_or_else(errors::unexpected_reply)?
        }
        None => page.blocks = reads.blocks(replies, now),
    }
    Ok((page, cursor))
}
