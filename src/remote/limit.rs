//! The settings of a limit that lives in a shared store.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU16, Ordering::Relaxed},
};

use parking_lot::Mutex;

use super::{fallback::OnStoreError, outbox::Outbox, prefetch::Prefetcher};
use crate::{algorithm::Params, key::Key, store::NodeCountWanted, usage::Thresholds};

/// What a rule says of its use of the store.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Settings {
    pub shards: u16,
    pub prefetch: bool,
    /// `None` leaves the policy to the key.
    pub policy: Option<OnStoreError>,
}

#[derive(Debug)]
pub(crate) struct Remote {
    pub outbox: Arc<Outbox>,
    pub(super) prefetcher: Option<Arc<Prefetcher>>,
    pub(super) shards: u16,
    /// The shard that last had room for this node.
    pub(super) current_shard: AtomicU16,
    /// `None` leaves the policy to the key.
    policy: Option<OnStoreError>,
    counts_nodes: AtomicBool,
    node_count: Mutex<Option<NodeCountWanted>>,
}

impl Remote {
    pub(crate) fn new(
        outbox: Arc<Outbox>,
        rule: &Arc<str>,
        Settings { shards, prefetch, policy }: Settings,
    ) -> Self {
        Self {
            prefetcher: prefetch.then(|| Prefetcher::new(outbox.clone(), rule, shards).into()),
            outbox,
            shards,
            current_shard: fastrand::u16(..shards).into(),
            policy,
            counts_nodes: false.into(),
            node_count: Mutex::default(),
        }
    }

    pub(crate) fn activate(
        &self,
        params: Params,
        max_keys: usize,
        reveal_key: bool,
        is_global: bool,
        thresholds: Option<Thresholds>,
    ) {
        self.outbox.configure(params, max_keys, reveal_key, thresholds);
        if self.policy.map_or(is_global, |policy| policy == OnStoreError::Split) {
            self.count_nodes();
        }
    }

    pub(crate) fn deactivate(&self) {
        *self.node_count.lock() = None;
    }

    pub(super) fn policy(&self, key: &Key) -> OnStoreError {
        let by_key = if *key == Key::GLOBAL { OnStoreError::Split } else { OnStoreError::Local };
        self.policy.unwrap_or(by_key)
    }

    /// Has the store count the nodes from now on, if a fallback for `key` would need that.
    #[inline]
    pub(super) fn prepare_policy(&self, key: &Key) {
        if !self.counts_nodes.load(Relaxed) && self.policy(key) == OnStoreError::Split {
            self.count_nodes();
        }
    }

    #[cold]
    fn count_nodes(&self) {
        self.counts_nodes.store(true, Relaxed);
        match self.outbox.store.status() {
            Some(status) => *self.node_count.lock() = Some(status.want_node_count()),
            // Behind a wrapper that hides its status, a store starts counting when it is first asked.
            None => _ = self.outbox.store.nodes(),
        }
    }

    /// Whether each check goes to the store by itself, since it may have to try again on a lease or on
    /// another shard.
    #[inline]
    pub(crate) fn is_spread(&self) -> bool {
        self.shards > 1 || self.prefetcher.is_some()
    }

    /// Each of the store's keys for one key of ours.
    pub(super) fn all_shards(&self) -> impl Iterator<Item = Option<u16>> {
        (0..self.shards).map(|shard| (self.shards > 1).then_some(shard))
    }

    #[inline]
    pub(super) fn current_shard(&self) -> Option<u16> {
        (self.shards > 1).then(|| self.current_shard.load(Relaxed))
    }
}
