//! Keeps the routes true. Nothing tells a client of a failover, so it asks the sentinels or the cluster.
//!
//! Discovery is the transport of a queue, which holds the jobs that come before any server is known. That gives
//! those jobs a deadline, and the seeds a breaker. To connect is to find the first routes, and to run a job is to
//! pass it on.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::time;

use super::{
    routing::{Routes, Routing},
    settings::Settings,
    side::SideClient,
    url::{Endpoint, Mode},
};
use crate::store::queue::{Fault, Job, Transport};

/// How long a source has to answer before the next is asked as well.
const STAGGER: Duration = Duration::from_millis(30);
/// The time between two questions to the sentinels, or to a cluster while one of its servers is down.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// The same for a healthy cluster, which also tells of changes by redirects.
const HEALTHY_POLL_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Discovery(pub Arc<Routing>);

/// The servers to ask, starting with the one that answered last.
type Sources = Vec<SideClient>;

impl Discovery {
    fn settings(&self) -> &Settings {
        &self.0.context.batcher.settings
    }

    /// Adds the seeds to `sources`, and a cluster's primaries, which find it when the seeds are gone.
    fn update(&self, sources: &mut Sources) {
        let (url, routes) = (&self.settings().url, self.0.routes.load());
        let primaries =
            routes.iter().filter(|_| url.is_cluster()).map(|(_, node)| node.side.endpoint.clone());
        let wanted: Vec<_> =
            url.seeds.iter().cloned().map(Endpoint::from).chain(primaries).collect();
        sources.retain(|source| wanted.contains(&source.endpoint));
        for endpoint in wanted {
            if sources.iter().all(|source| source.endpoint.address != endpoint.address) {
                sources.push(SideClient::new(endpoint));
            }
        }
    }

    /// Adopts the routes of the first source that answers.
    async fn discover(&self, sources: &mut Sources) -> Result<(), Fault> {
        self.update(sources);
        let ask = async |index: usize| {
            if index > 0 {
                time::sleep(STAGGER * index as u32).await;
            }
            self.ask(&sources[index]).await.map(|routes| (index, routes))
        };
        let mut asked: FuturesUnordered<_> = (0..sources.len()).map(&ask).collect();
        let mut outcome = Err(Fault::Connect("there is no server to ask".into()));
        while outcome.is_err()
            && let Some(answer) = asked.next().await
        {
            outcome = answer;
        }
        drop(asked);
        let (index, routes) = outcome?;
        sources.swap(0, index);
        self.0.adopt(&routes);
        Ok(())
    }

    async fn ask(&self, source: &SideClient) -> Result<Routes<Endpoint>, Fault> {
        let settings = self.settings();
        match &settings.url.mode {
            Mode::Single => Ok(vec![(u16::MAX, source.endpoint.clone())]),
            #[cfg(feature = "redis-cluster")]
            Mode::Cluster => super::cluster::primaries(settings, source).await,
            #[cfg(feature = "redis-sentinel")]
            Mode::Sentinel { primary, login } => Ok(vec![(
                u16::MAX,
                super::sentinel::primary(settings, source, primary, login.clone()).await?,
            )]),
        }
    }
}

impl Transport for Discovery {
    type Connection = Mutex<Sources>;
    const HOLDS_DATA: bool = false;

    async fn connect(&self) -> Result<Self::Connection, Fault> {
        let mut sources = Vec::new();
        self.discover(&mut sources).await?;
        Ok(sources.into())
    }

    /// Never ends. Once servers are known, their own breakers tell whether they work.
    async fn closed(&self, sources: &Self::Connection) -> Fault {
        let mut sources = std::mem::take(&mut *sources.lock());
        loop {
            let troubled = || self.0.routes.load().iter().any(|(_, node)| node.queue.is_down());
            if self.settings().url.is_cluster() && !troubled() {
                let _ = time::timeout(HEALTHY_POLL_INTERVAL, self.0.stale.notified()).await;
            } else {
                time::sleep(POLL_INTERVAL).await;
            }
            if troubled() {
                // The source may be cut off from the others, and would name a lost server for ever.
                sources.rotate_left(1);
            }
            if let Err(fault) = self.discover(&mut sources).await {
                tracing::debug!(cause = %fault, "could not read Redis's layout");
            }
        }
    }

    async fn run(&self, _: &Self::Connection, jobs: &mut Vec<Job>) -> Result<(), Fault> {
        jobs.drain(..).for_each(|job| self.0.forward(job));
        Ok(())
    }

    async fn probe(&self, _: &Self::Connection) -> Result<(), Fault> {
        Ok(())
    }

    async fn heartbeat(&self, _: &Self::Connection, _: &str) -> Result<Option<u32>, Fault> {
        Ok(None)
    }
}
