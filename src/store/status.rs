//! What a store tells its limiters apart from its answers.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, futures::Notified, watch},
    time::Instant,
};

/// Eviction can lose keys all day long, and each suspicion may have a node send all that it knows.
const SUSPECT_EVERY: Duration = Duration::from_secs(60);

/// A store's news for the limiters that use it: that it was interrupted, or is back.
///
/// It has no methods. A [`Store`](super::Store) that wraps another only passes it on.
#[derive(Debug, Clone, Default)]
pub struct StoreStatus(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    place: String,
    /// This node's name in heartbeats.
    node: OnceLock<String>,
    interruptions: AtomicU64,
    /// When a loss that an answer showed last counted as an interruption.
    suspected_at: Mutex<Option<Instant>>,
    /// How often the count of nodes has been asked for.
    node_count_asks: AtomicU64,
    changed: Notify,
    nodes: AtomicU32,
    /// Has one receiver for each rule that needs `nodes`.
    node_count_wanted: watch::Sender<()>,
    /// Whether `Store::nodes` has been called. A wrapper that hides the status shows its need only so.
    node_count_read: AtomicBool,
}

/// While one of these lives, the store keeps its count of nodes up to date.
#[derive(Debug)]
pub(crate) struct NodeCountWanted {
    _wanted: watch::Receiver<()>,
}

/// The limiter's side.
impl StoreStatus {
    /// Where the store keeps its data, without a password. Stores with the same place share their counts.
    pub(crate) fn place(&self) -> &str {
        &self.0.place
    }

    /// How often the store may have lost data: a connection ended, a server was replaced, or an answer showed a loss.
    #[inline]
    pub(crate) fn interruptions(&self) -> u64 {
        self.0.interruptions.load(SeqCst)
    }

    /// Notes that one key has gone backwards, so that others may have.
    pub(crate) fn suspect_loss(&self) {
        let mut suspected_at = self.0.suspected_at.lock();
        if suspected_at.is_none_or(|at| at.elapsed() >= SUSPECT_EVERY) {
            *suspected_at = Some(Instant::now());
            self.record_interruption();
        }
    }

    /// Ends when a server is interrupted or back.
    pub(crate) fn changed(&self) -> Notified<'_> {
        self.0.changed.notified()
    }

    /// The number of nodes last seen alive.
    pub(crate) fn nodes(&self) -> u32 {
        self.0.nodes.load(SeqCst).max(1)
    }

    pub(crate) fn want_node_count(&self) -> NodeCountWanted {
        let wanted = NodeCountWanted { _wanted: self.0.node_count_wanted.subscribe() };
        self.0.node_count_asks.fetch_add(1, SeqCst);
        wanted
    }
}

/// The store's side.
impl StoreStatus {
    pub(super) fn new(place: impl Into<String>) -> Self {
        Self(Arc::new(Shared { place: place.into(), ..Shared::default() }))
    }

    /// This node's name in heartbeats.
    pub(super) fn node(&self) -> &str {
        // The thread's own generator may be seeded alike in each process.
        let random = || ahash::RandomState::new().hash_one(std::process::id());
        self.0.node.get_or_init(|| format!("{:016x}", random()))
    }

    /// The answer to `Store::nodes`. From the first call on, the count is kept up to date.
    pub(super) fn nodes_on_demand(&self) -> u32 {
        self.0.node_count_read.store(true, SeqCst);
        self.0.node_count_asks.fetch_add(1, SeqCst);
        self.nodes()
    }

    pub(super) fn record_interruption(&self) {
        self.0.interruptions.fetch_add(1, SeqCst);
        self.0.changed.notify_waiters();
    }

    /// Notes that a server answers again.
    pub(super) fn record_return(&self) {
        self.0.changed.notify_waiters();
    }

    pub(super) fn is_node_count_wanted(&self) -> bool {
        self.0.node_count_read.load(SeqCst) || self.0.node_count_wanted.receiver_count() > 0
    }

    pub(super) fn node_count_asks(&self) -> u64 {
        self.0.node_count_asks.load(SeqCst)
    }

    pub(super) fn set_nodes(&self, nodes: u32) {
        self.0.nodes.store(nodes, SeqCst);
    }
}
