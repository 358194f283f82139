//! Counts the fleet's nodes.
//!
//! Each node belongs to one of a few groups, so that two heartbeats rarely conflict. A group's key holds a
//! JSON object of each of its nodes' last heartbeat, in milliseconds since the epoch.

use std::{collections::BTreeMap, time::Duration};

use super::{
    contract::{Backend, BackendError, Change, Record, Records},
    layout::Layout,
};
use crate::clock::{MILLISECOND, since_epoch};

const GROUPS: usize = 16;
/// A node counts as alive for this long after its heartbeat, which it sends only while it has traffic.
const NODE_TTL: Duration = Duration::from_secs(30);
/// Requests wait behind a heartbeat, so one that keeps conflicting is skipped.
const TRIES: usize = 3;

/// The nodes in a group's record that are alive. `None` if the record is not ours.
fn alive(record: Option<&Record>, now_ms: u64) -> Option<BTreeMap<&str, u64>> {
    let mut nodes: BTreeMap<_, u64> =
        serde_json::from_slice(record.map_or(b"{}", |record| &record.value[..])).ok()?;
    nodes.retain(|_, seen| Duration::from_millis(seen.abs_diff(now_ms)) < NODE_TTL);
    Some(nodes)
}

/// Notes that `node` is alive, and returns how many nodes are.
pub(super) async fn beat(
    backend: &impl Backend,
    layout: &Layout,
    node: &str,
) -> Result<u32, BackendError> {
    let keys: Vec<_> = (0..GROUPS).map(|group| layout.nodes_key(group)).collect();
    let own = node.bytes().map(usize::from).sum::<usize>() % GROUPS;
    let mut others = 0;
    for _ in 0..TRIES {
        let Records { found, now } = backend.read(&keys).await?;
        let now_ms = since_epoch(now) / MILLISECOND;
        let groups = found.iter().filter_map(|record| alive(record.as_ref(), now_ms));
        others = groups.flatten().filter(|(name, _)| *name != node).count() as u32;

        let record = found.get(own).and_then(Option::as_ref);
        let Some(mut group) = alive(record, now_ms) else { break };
        group.insert(node, now_ms);
        let (expected, value) = (record.map(|it| it.version), serde_json::to_vec(&group).ok());
        let change = Change { key: keys[own].clone(), expected, value, ttl: NODE_TTL };
        if backend.write(&[change]).await? {
            break;
        }
    }
    Ok(others + 1)
}
