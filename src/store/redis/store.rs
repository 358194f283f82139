//! [`RedisStore`], which hands each call to the queue of the server that holds its keys.

use std::{fmt, sync::Arc};

use super::{
    batch::Batcher, codec::layout, listing, node::Context, settings::Settings, topology::Topology,
};
use crate::store::{
    charge::{Charge, Charging},
    interface::Store,
    listing::{BlockQuery, Listing},
    queue::RuntimeBinding,
    status::StoreStatus,
};

/// A [`Store`] in Redis or Valkey, which makes rules hold across all the nodes that share it.
///
/// | URL | Reaches | Feature |
/// | --- | --- | --- |
/// | `redis://[[user]:password@]host[:port][/database]` | one server | `redis` |
/// | `redis+unix:///path/to/socket` | one server | `redis` |
/// | `redis+cluster://[[user]:password@]host:port,host:port` | a Cluster | `redis-cluster` |
/// | `redis+sentinel://[[user]:password@]host:port,host:port/name[/database]` | a primary | `redis-sentinel` |
///
/// Write `rediss` for TLS, with the `redis-tls` feature; `#insecure` at the end accepts any certificate.
/// Sentinels that have a login of their own take `?sentinel_username=..&sentinel_password=..`.
///
/// Its tasks run on the Tokio runtime that it is opened or first used in, move to the caller's if that
/// one stops, and end with its last clone.
///
/// ```
/// use tower_quota::{Quota, RateLimitLayer, RedisStore, Rule};
///
/// let layer = RateLimitLayer::builder()
///     .rule(Rule::new("per-ip", Quota::per_second(50)))
///     .store(RedisStore::open("redis://127.0.0.1")?)
///     .build()?;
/// # Ok::<(), tower_quota::Error>(())
/// ```
#[derive(Clone)]
pub struct RedisStore(Arc<Inner>);

struct Inner {
    context: Context,
    topology: Topology,
}

impl RedisStore {
    pub(super) fn new(settings: Settings) -> Self {
        let status = StoreStatus::new(settings.place());
        let context = Context {
            batcher: Batcher::new(settings.into()).into(),
            status,
            binding: RuntimeBinding::new(),
        };
        Self(Arc::new(Inner { topology: Topology::new(&context), context }))
    }

    fn settings(&self) -> &Settings {
        &self.0.context.batcher.settings
    }

    /// The string at `key`: empty if it is missing, and `Ok(None)` if it is longer than `limit`. The outer `None`
    /// means that Redis is lost, which has been logged.
    #[cfg(feature = "config")]
    pub(crate) async fn read(
        &self,
        key: &str,
        limit: usize,
    ) -> Option<Result<Option<Vec<u8>>, String>> {
        let tag =
            key.split_once('{').and_then(|(_, rest)| rest.split_once('}')).map(|(tag, _)| tag);
        let slot = layout::slot_of(tag.filter(|tag| !tag.is_empty()).unwrap_or(key).as_bytes());
        let node = self.0.topology.working_node(slot).await?;
        let mut command = redis::cmd("EVAL");
        command.arg(include_str!("lua/read.lua")).arg(1).arg(key).arg(limit);
        match node.side.query(self.settings(), command).await.ok()? {
            redis::Value::ServerError(error) if super::errors::is_redirect(&error) => None,
            reply => Some(super::errors::parse(reply).map_err(|fault| fault.to_string())),
        }
    }
}

impl Store for RedisStore {
    fn charge(&self, charges: Vec<Charge>) -> Charging {
        let slot = charges.first().map_or(0, |charge| self.partition(charge));
        self.0.topology.with_queue(slot, |queue| queue.charge(charges))
    }

    fn settle(&self, charge: Charge) {
        self.0.topology.with_queue(self.partition(&charge), |queue| queue.settle(charge));
    }

    fn partition(&self, charge: &Charge) -> u16 {
        if self.0.context.batcher.sharding.splits_calls() { layout::slot(charge) } else { 0 }
    }

    fn nodes(&self) -> u32 {
        self.0.context.status.nodes_on_demand()
    }

    fn status(&self) -> Option<StoreStatus> {
        Some(self.0.context.status.clone())
    }

    fn blocked(&self, query: BlockQuery) -> Listing {
        let store = self.clone();
        Box::pin(async move { listing::page(&store.0.topology, store.settings(), query).await })
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RedisStore").field(self.settings()).finish()
    }
}
