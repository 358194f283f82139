//! The servers behind one store: which one a job goes to, and the tasks that keep each in use.

use std::{
    collections::HashMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use arc_swap::ArcSwap;
use futures_util::future::{join, join_all};
use parking_lot::Mutex;
use redis::ConnectionInfo;
use tokio::{runtime, sync::Notify, task::JoinSet, time};

use super::{
    connection::{Connection, Fault},
    discovery::{self, Route},
    health::Health,
    job::Job,
    layout,
    link::{Detour, LANES, Link},
    settings::{Mode, Settings},
};
use crate::store::StoreError;

const HEARTBEAT: Duration = Duration::from_secs(1);
/// How often a server that is down is probed, and how often the layout is read while one is.
const PROBE: Duration = Duration::from_millis(250);
const MAX_DETOURS: u8 = 8;

/// The last slot of each range, in order, and its server.
type Routes = Vec<(u16, Arc<Link>)>;

pub(super) struct Fleet {
    pub settings: Arc<Settings>,
    pub nodes: AtomicU32,
    node: String,
    routes: ArcSwap<Routes>,
    /// Jobs that came before the servers were known.
    early: Mutex<Vec<Job>>,
    /// Whether the sentinels or the cluster's seeds answer, while no server is known.
    seeds: Health,
    running: Mutex<Running>,
    started: Arc<AtomicBool>,
    stale: Arc<Notify>,
}

/// Tasks end when this is dropped, and hold the fleet only while they work.
#[derive(Default)]
struct Running {
    links: HashMap<String, (Arc<Link>, JoinSet<()>)>,
    finder: JoinSet<()>,
}

/// Says that a runtime has ended our tasks, so that the next charge starts them on another.
struct Started(Arc<AtomicBool>);

impl Drop for Started {
    fn drop(&mut self) {
        self.0.store(false, Relaxed);
    }
}

impl Fleet {
    pub(super) fn new(settings: Settings) -> Arc<Self> {
        let fleet = Arc::new(Self {
            seeds: Health::new(settings.seeds[0].addr().to_string().into()),
            settings: Arc::new(settings),
            nodes: 1.into(),
            // The thread's own generator may be seeded alike in each process.
            node: format!("{:016x}", ahash::RandomState::new().hash_one(std::process::id())),
            routes: ArcSwap::default(),
            early: Mutex::default(),
            running: Mutex::default(),
            started: Arc::default(),
            stale: Arc::default(),
        });
        fleet.start();
        fleet
    }

    /// Starts the tasks if they are not running. False if there is no runtime for them.
    #[inline]
    pub(super) fn start(self: &Arc<Self>) -> bool {
        self.started.load(Relaxed) || self.restart()
    }

    #[cold]
    fn restart(self: &Arc<Self>) -> bool {
        if runtime::Handle::try_current().is_err() {
            return false;
        }
        let mut running = self.running.lock();
        if !self.started.swap(true, Relaxed) {
            *running = Running::default();
            self.routes.store(Arc::default());
            running.finder.spawn(find(Arc::downgrade(self), Started(self.started.clone())));
        }
        true
    }

    pub(super) fn link(&self, slot: u16) -> Option<Arc<Link>> {
        route(&self.routes.load(), slot).cloned()
    }

    pub(super) fn send(&self, job: Job) {
        if let Some(link) = route(&self.routes.load(), job.slot) {
            return link.push(job);
        }
        let mut early = self.early.lock();
        match self.link(job.slot) {
            Some(link) => link.push(job),
            None if self.seeds.is_down() => job.fail(StoreError::Unavailable),
            None if early.len() >= self.settings.max_queue => job.fail(StoreError::QueueFull),
            None => early.push(job),
        }
    }

    fn link_to(self: &Arc<Self>, running: &mut Running, info: ConnectionInfo) -> Arc<Link> {
        let entry = running.links.entry(info.addr().to_string()).or_insert_with(|| {
            let link = Arc::new(Link::new(info, self.settings.clone()));
            let mut task = JoinSet::new();
            task.spawn(serve(Arc::downgrade(self), link.clone()));
            (link, task)
        });
        entry.0.clone()
    }

    /// Puts `found` in force. What was queued for a server that has lost its place goes to the new one.
    fn adopt(self: &Arc<Self>, found: Vec<Route>) {
        let mut running = self.running.lock();
        let routes: Routes = found
            .into_iter()
            .map(|(last, info)| (last, self.link_to(&mut running, info)))
            .collect();
        let mut unsent = Vec::new();
        running.links.retain(|_, (link, _)| {
            let in_use = routes.iter().any(|(_, used)| Arc::ptr_eq(used, link));
            if !in_use {
                link.health.retire();
                unsent.extend(link.drain());
            }
            in_use
        });
        self.routes.store(Arc::new(routes));
        drop(running);
        unsent.append(&mut self.early.lock());
        unsent.into_iter().for_each(|job| self.send(job));
    }

    /// Sends jobs on to where a cluster says they belong. They have not run, so none is charged twice.
    fn detour(self: &Arc<Self>, from: &Link, Detour { jobs, error }: Detour) {
        let target = error.redirect_node().and_then(|(address, _)| address.rsplit_once(':'));
        let target = target.and_then(|(host, port)| {
            let info = discovery::named_by(
                &self.settings,
                &from.connection.info,
                host,
                port.parse().ok()?,
            );
            Some(self.link_to(&mut self.running.lock(), info))
        });
        if error.code() == Some("MOVED") {
            self.stale.notify_one();
        }
        let asking = error.code() == Some("ASK");
        for mut job in jobs {
            job.detours += 1;
            job.asking = asking;
            match &target {
                _ if job.detours > MAX_DETOURS => job.fail(StoreError::Unavailable),
                Some(link) => link.push(job),
                None => self.send(job),
            }
        }
    }
}

#[inline]
fn route(routes: &Routes, slot: u16) -> Option<&Arc<Link>> {
    routes.get(routes.partition_point(|(last, _)| *last < slot)).map(|(_, link)| link)
}

/// Keeps the routes true. Nothing tells a client of a failover, so it asks.
async fn find(fleet: Weak<Fleet>, _started: Started) {
    let Some((settings, stale)) = fleet.upgrade().map(|f| (f.settings.clone(), f.stale.clone()))
    else {
        return;
    };
    let mut sources: Vec<_> = settings.seeds.iter().cloned().map(Connection::new).collect();
    loop {
        let found = discovery::discover(&settings, &mut sources).await;
        let Some(fleet) = fleet.upgrade() else { return };
        match found {
            Ok(found) => {
                fleet.adopt(found);
                if fleet.seeds.is_down() {
                    fleet.seeds.succeeded();
                }
            }
            Err(fault) if fleet.routes.load().is_empty() => {
                fleet.seeds.failed(&fault);
                fleet.early.lock().drain(..).for_each(|job| job.fail(StoreError::Unavailable));
            }
            // The servers already known may be fine, and their own breakers will tell.
            Err(fault) => tracing::debug!(cause = %fault, "could not read Redis's layout"),
        }
        let routes = fleet.routes.load_full();
        let troubled = routes.is_empty() || routes.iter().any(|(_, link)| link.health.is_down());
        drop((fleet, routes));
        match settings.mode {
            Mode::Server => std::future::pending().await,
            Mode::Cluster if !troubled => _ = time::timeout(HEARTBEAT, stale.notified()).await,
            Mode::Cluster | Mode::Sentinel(_) => time::sleep(PROBE).await,
        }
    }
}

/// All the work of one server.
async fn serve(fleet: Weak<Fleet>, link: Arc<Link>) {
    let detour = |detour| {
        if let Some(fleet) = fleet.upgrade() {
            fleet.detour(&link, detour);
        }
    };
    join(join_all((0..LANES).map(|_| Box::pin(link.lane(&detour)))), beat(&fleet, &link)).await;
}

/// Counts the fleet's nodes each second. While the breaker is open, the same call is its probe.
async fn beat(fleet: &Weak<Fleet>, link: &Arc<Link>) {
    let mut beats = 0u64;
    loop {
        let Some(strong) = fleet.upgrade() else { return };
        let (settings, node) = (strong.settings.clone(), strong.node.clone());
        // The lock waits for the routes that this link was made for.
        drop(strong.running.lock());
        let routes = strong.routes.load_full();
        drop(strong);
        let serves =
            |slot: usize| route(&routes, slot as u16).is_some_and(|owner| Arc::ptr_eq(owner, link));
        let in_use = routes.iter().any(|(_, owner)| Arc::ptr_eq(owner, link));
        if let Some(tag) = in_use.then(|| layout::tag_where(serves)).flatten() {
            let mut command = redis::cmd("EVAL");
            command
                .arg(include_str!("lua/nodes.lua"))
                .arg(1)
                .arg(layout::nodes(&settings.prefix, &tag))
                .arg(node);
            let was_down = link.health.is_down();
            match link.connection.query::<u32>(&settings, &command, settings.deadline).await {
                Ok(nodes) => {
                    // A call that failed since this one was sent is the later news.
                    if was_down || !link.health.is_down() {
                        link.health.succeeded();
                    }
                    beats = if was_down { 0 } else { beats + 1 };
                    let Some(fleet) = fleet.upgrade() else { return };
                    // The others may not have beaten yet on a server that has just come back.
                    match beats {
                        0..3 => _ = fleet.nodes.fetch_max(nodes, Relaxed),
                        _ => fleet.nodes.store(nodes, Relaxed),
                    }
                }
                // The server answers; only this key's slot is on the move.
                Err(Fault::Redirect) if settings.is_cluster() => link.health.succeeded(),
                Err(fault) => link.health.failed(&fault),
            }
        }
        match link.health.is_down() {
            true => time::sleep(PROBE).await,
            false => _ = time::timeout(HEARTBEAT, link.health.tripped.notified()).await,
        }
    }
}
