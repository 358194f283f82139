//! Which server holds each hash slot now, in a Cluster or under Sentinel.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Weak},
    time::Duration,
};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use super::{
    batch::Redirect,
    codec::layout,
    node::{Context, Node},
    url::Endpoint,
};
#[cfg(feature = "redis-cluster")]
use crate::store::charge::Charge;
use crate::store::queue::Job;

/// A working server that holds no hash slots is kept for two deadlines and this long, so that the calls under
/// way there are answered. Redis 6.2 holds them for seconds after a `CLUSTER FAILOVER`.
const LINGER: Duration = Duration::from_secs(5);

/// The last hash slot of each range, in order, and its server.
pub(super) type Routes<T> = Vec<(u16, T)>;

pub(super) fn route<T>(routes: &[(u16, T)], slot: u16) -> Option<&T> {
    routes.get(routes.partition_point(|(last, _)| *last < slot)).map(|(_, server)| server)
}

pub(super) struct Routing {
    pub context: Context,
    /// Empty until the first discovery.
    pub routes: ArcSwap<Routes<Arc<Node>>>,
    /// Rings when a server says that the routes are out of date.
    pub stale: Notify,
    known: Mutex<Known>,
    this: Weak<Self>,
}

/// Each server, and when the routes or a redirect last named it.
type Known = HashMap<Endpoint, (Arc<Node>, Instant)>;

impl Routing {
    pub(super) fn new(context: Context) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            context,
            routes: ArcSwap::default(),
            stale: Notify::new(),
            known: Mutex::default(),
            this: this.clone(),
        })
    }

    /// Queues a job that has not run for the server that holds its keys.
    pub(super) fn forward(&self, job: Job) {
        if let Some(node) = route(&self.routes.load(), layout::slot(&job.charges()[0])) {
            node.queue.forward(job);
        }
    }

    fn node(&self, known: &mut Known, endpoint: &Endpoint, tag: Option<String>) -> Arc<Node> {
        let (node, named) = known.entry(endpoint.clone()).or_insert_with(|| {
            let (routing, source) = (self.this.clone(), endpoint.clone());
            let on_redirect = move |redirect| {
                routing.upgrade().inspect(|routing| routing.redirect(&source, redirect));
            };
            (Node::new(&self.context, endpoint.clone(), tag, on_redirect).into(), Instant::now())
        });
        *named = Instant::now();
        node.clone()
    }

    /// Puts these routes in force.
    pub(super) fn adopt(&self, found: &Routes<Endpoint>) {
        let mut known = self.known.lock();
        let primaries: HashSet<_> = found.iter().map(|(_, endpoint)| endpoint).collect();
        for &endpoint in &primaries {
            let tag = layout::tag_where(|slot| route(found, slot as u16) == Some(endpoint));
            *self.node(&mut known, endpoint, tag.clone()).tag.lock() = tag.clone();
        }
        let routes =
            found.iter().map(|(last, endpoint)| (*last, self.node(&mut known, endpoint, None)));
        let before = self.routes.swap(Arc::new(routes.collect()));
        if before.iter().any(|(_, node)| !primaries.contains(&node.side.endpoint)) {
            // The server that took this one's place may lack some of its data.
            self.context.status.record_interruption();
        }

        let linger = LINGER + 2 * self.context.batcher.settings.deadline;
        known.retain(|endpoint, (node, named)| {
            if primaries.contains(endpoint) {
                return true;
            }
            *node.tag.lock() = None;
            node.queue.retire();
            !node.queue.is_down() && named.elapsed() < linger
        });
    }

    #[cfg(not(feature = "redis-cluster"))]
    fn redirect(&self, _: &Endpoint, _: Redirect) {}

    /// Sends jobs on to where a cluster says they belong. They have not run, so none is charged twice.
    #[cfg(feature = "redis-cluster")]
    fn redirect(&self, source: &Endpoint, Redirect { mut jobs, error }: Redirect) {
        /// The pause before a job whose keys lie on both sides of a migration is tried again.
        const TRY_AGAIN: Duration = Duration::from_millis(10);

        // Before Redis 7, ASK means that any one of a call's keys has moved. A job whose key has not would start
        // afresh on the other server, so each first asks this one again, alone.
        let (is_alone, moved) = (jobs.len() == 1, error.code() == "MOVED");
        let asking = is_alone && error.code() == "ASK";
        let mut known = self.known.lock();
        let from = known.get(source).map(|(node, _)| node.clone());
        let target = super::cluster::redirect_target(source, &error).filter(|_| asking || moved);
        let target = target.map(|address| {
            let endpoint = known.keys().find(|endpoint| endpoint.address == address).cloned();
            self.node(&mut known, &endpoint.unwrap_or(address.into()), None)
        });
        drop(known);
        if moved {
            self.stale.notify_one();
        }
        jobs.retain_mut(|job| from.as_ref().is_some_and(|from| from.queue.may_retry(job)));
        for mut job in jobs {
            job.redirected = asking;
            if is_alone && error.code() == "TRYAGAIN" {
                // A call on several keys, of which some are missing, would wait for the whole move.
                job.charges().iter().for_each(Charge::stop_looking_back);
            }
            match &target {
                Some(node) => node.queue.forward(job),
                // Jobs that went together may each succeed alone. One that was alone has to wait for the move.
                None if is_alone => {
                    let routing = self.this.clone();
                    tokio::spawn(async move {
                        tokio::time::sleep(TRY_AGAIN).await;
                        routing.upgrade().inspect(|routing| routing.forward(job));
                    });
                }
                None => self.forward(job),
            }
        }
    }
}
