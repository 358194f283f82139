//! The way from one node to the database and back, with its delays and faults.

use std::{
    collections::BTreeSet,
    sync::{
        Arc, LazyLock, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use fastrand::Rng;
use sha2::{Digest, Sha256};
use tokio::time::{Instant, sleep};
use tower_quota::{Backend, BackendError, Change, Records};

use crate::{
    database::Database,
    scenario::{DEADLINE, Fault, Outage},
};

pub async fn pause(millis: u64) {
    if millis > 0 {
        sleep(Duration::from_millis(millis)).await;
    }
}

/// The stored form of a text key.
pub fn stored_name(client: &str) -> String {
    URL_SAFE_NO_PAD.encode(&Sha256::digest(client)[..15])
}

pub struct Network {
    pub database: Database,
    start: Instant,
    /// Their times count from the start.
    outages: Mutex<Vec<Outage>>,
    /// The keys of the writes whose outcome their node was never told.
    unanswered: Mutex<BTreeSet<String>>,
}

impl Network {
    pub fn new(database: Database) -> Self {
        let (outages, unanswered) = Default::default();
        Self { database, start: Instant::now(), outages, unanswered }
    }

    pub fn now(&self) -> u64 {
        self.start.elapsed().as_millis() as u64
    }

    /// Replaces the outages with these, whose times count from now.
    pub fn schedule(&self, outages: &[Outage]) {
        let now = self.now();
        let from_now = |outage @ Outage { during, .. }: &Outage| Outage {
            during: now + during.start..now + during.end,
            ..outage.clone()
        };
        *self.outages.lock().unwrap() = outages.iter().map(from_now).collect();
    }

    /// One call charges all of a request's rules, so a write under any of them puts each in doubt.
    pub fn has_unanswered_write(&self, client: &str) -> bool {
        let client = stored_name(client);
        let unanswered = self.unanswered.lock().unwrap();
        unanswered.iter().any(|key| key.ends_with(&client))
    }

    pub fn trace(&self, line: impl FnOnce() -> String) {
        static IS_ON: LazyLock<bool> = LazyLock::new(|| std::env::var_os("TRACE").is_some());
        if *IS_ON {
            println!("{:>6} {}", self.now(), line());
        }
    }
}

#[derive(Clone)]
pub struct Link {
    pub network: Arc<Network>,
    pub node: usize,
    /// Set when the node dies. Nothing of it reaches the database afterwards.
    pub is_dead: Arc<AtomicBool>,
    random: Arc<Mutex<Rng>>,
}

/// A write that is on its way. Its keys are in doubt unless it is answered before this is dropped.
struct Sent<'a>(&'a Network, &'a [Change]);

impl Drop for Sent<'_> {
    fn drop(&mut self) {
        self.0.unanswered.lock().unwrap().extend(self.1.iter().map(|change| change.key.clone()));
    }
}

/// A node's name is random, and decides whose heartbeats conflict. So that a seed repeats its run, no time
/// passes between the read and the write of a heartbeat.
fn is_heartbeat(key: &str) -> bool {
    key.contains("nodes")
}

impl Link {
    pub fn new(network: Arc<Network>, node: usize, random: Rng) -> Self {
        Self { network, node, is_dead: Arc::default(), random: Arc::new(random.into()) }
    }

    /// How much longer this node has `fault`.
    pub fn lasts(&self, fault: Fault) -> Option<u64> {
        if self.is_dead.load(Relaxed) {
            return (fault == Fault::Refused).then_some(u64::MAX);
        }
        let (now, outages) = (self.network.now(), self.network.outages.lock().unwrap());
        let hits = |outage: &&Outage| outage.fault == fault && outage.nodes >> self.node & 1 == 1;
        let current = outages.iter().filter(hits).find(|outage| outage.during.contains(&now));
        current.map(|outage| outage.during.end - now)
    }

    /// One way of a call.
    async fn travel(&self) {
        let times = if self.lasts(Fault::Slow).is_some() { 10..DEADLINE / 2 } else { 0..3 };
        let time = self.random.lock().unwrap().u64(times);
        pause(time).await;
        while let Some(time) = self.lasts(Fault::Stalled) {
            pause(time).await;
        }
    }

    async fn reach(&self) -> Result<&Database, BackendError> {
        self.travel().await;
        match self.lasts(Fault::Refused) {
            Some(_) => Err(BackendError::Unreachable("refused".into())),
            None => Ok(&self.network.database),
        }
    }

    fn loses_message(&self) -> bool {
        self.lasts(Fault::Lossy).is_some() && self.random.lock().unwrap().u8(..6) == 0
    }

    /// Makes a write that has reached the database, and brings its answer back.
    async fn commit(&self, changes: &[Change]) -> Result<bool, BackendError> {
        let sent = Sent(&self.network, changes);
        let written = (!self.loses_message()).then(|| self.network.database.put(changes));
        self.network.trace(|| {
            let keys: Vec<_> = changes.iter().map(|change| &change.key).collect();
            format!("node {} writes {keys:?}: {written:?}", self.node)
        });
        self.travel().await;
        let written = written.filter(|_| !self.loses_message());
        written.inspect(|_| std::mem::forget(sent)).ok_or(BackendError::InDoubt("lost".into()))
    }
}

impl Backend for Link {
    const DEADLINE: Duration = Duration::from_millis(DEADLINE);

    fn location(&self) -> String {
        format!("{:p} from node {}", self.network, self.node)
    }

    async fn read(&self, keys: &[String]) -> Result<Records, BackendError> {
        let records = self.reach().await?.get(keys);
        if !is_heartbeat(&keys[0]) {
            self.travel().await;
        }
        Ok(records)
    }

    async fn write(&self, changes: &[Change]) -> Result<bool, BackendError> {
        if is_heartbeat(&changes[0].key) {
            return Ok(self.network.database.put(changes));
        }
        let sent = Sent(&self.network, changes);
        let reached = self.reach().await;
        std::mem::forget(sent);
        reached?;
        self.commit(changes).await
    }

    /// As in a database with locks, nothing comes between the read and the write.
    async fn update(
        &self,
        keys: &[String],
        decide: impl FnOnce(Records) -> Vec<Change> + Send,
    ) -> Result<bool, BackendError> {
        let changes = decide(self.reach().await?.get(keys));
        self.commit(&changes).await
    }
}
