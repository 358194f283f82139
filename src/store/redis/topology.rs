//! The servers behind one store, and which of them a hash slot goes to.

use std::sync::Arc;

#[cfg(any(feature = "redis-cluster", feature = "redis-sentinel"))]
use super::{
    discovery::Discovery,
    routing::{Routing, route},
};
use super::{
    node::{Context, Node},
    url::Mode,
};
use crate::store::queue::Queue;

pub(super) enum Topology {
    Single(Arc<Node>),
    #[cfg(any(feature = "redis-cluster", feature = "redis-sentinel"))]
    Discovered {
        routing: Arc<Routing>,
        /// Holds jobs until the first servers are known.
        discovery: Queue,
    },
}

#[cfg_attr(
    not(any(feature = "redis-cluster", feature = "redis-sentinel")),
    allow(unused_variables)
)]
impl Topology {
    pub(super) fn new(context: &Context) -> Self {
        let settings = &context.batcher.settings;
        let seed = &settings.url.seeds[0];
        match settings.url.mode {
            Mode::Single => Self::Single(Node::single(context, seed.clone().into()).into()),
            #[cfg(any(feature = "redis-cluster", feature = "redis-sentinel"))]
            _ => {
                let (routing, options) =
                    (Routing::new(context.clone()), settings.queue_options(seed));
                let Context { status, binding, .. } = context.clone();
                let discovery = Queue::new(Discovery(routing.clone()), options, status, binding);
                Self::Discovered { routing, discovery }
            }
        }
    }

    /// Calls `send` with the queue for a hash slot.
    #[inline]
    pub(super) fn with_queue<T>(&self, slot: u16, send: impl FnOnce(&Queue) -> T) -> T {
        match self {
            Self::Single(node) => send(&node.queue),
            #[cfg(any(feature = "redis-cluster", feature = "redis-sentinel"))]
            Self::Discovered { routing, discovery } => {
                send(route(&routing.routes.load(), slot).map_or(discovery, |node| &node.queue))
            }
        }
    }

    /// The server for a hash slot, unless its breaker is open. It waits for the first discovery.
    pub(super) async fn working_node(&self, slot: u16) -> Option<Arc<Node>> {
        let works = || self.with_queue(slot, |queue| queue.start() && !queue.is_down());
        match self {
            Self::Single(node) => works().then(|| node.clone()),
            #[cfg(any(feature = "redis-cluster", feature = "redis-sentinel"))]
            Self::Discovered { routing, .. } => {
                while works() && routing.routes.load().is_empty() {
                    tokio::time::sleep(std::time::Duration::from_millis(10)).await;
                }
                route(&routing.routes.load(), slot).filter(|_| works()).cloned()
            }
        }
    }

    /// The first hash slot after `slot` that is on a server which holds none up to `slot`.
    pub(super) fn next_server(&self, slot: u16) -> Option<u16> {
        match self {
            Self::Single(_) => None,
            #[cfg(any(feature = "redis-cluster", feature = "redis-sentinel"))]
            Self::Discovered { routing, .. } => {
                let routes = routing.routes.load();
                let (seen, rest) = routes
                    .split_at_checked(routes.partition_point(|(last, _)| *last < slot) + 1)?;
                let is_new = |node| seen.iter().all(|(_, seen)| !Arc::ptr_eq(seen, node));
                let index = seen.len() + rest.iter().position(|(_, node)| is_new(node))?;
                Some(routes[index - 1].0 + 1)
            }
        }
    }
}
