//! Carries the queue's calls to a back end.
//!
//! Jobs on a key that somebody else keeps locked are set aside, and tried beside the queue's batches until the lock
//! is gone. So one client's row holds up no other client.

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};

use super::{
    batch::Batch,
    contract::{Backend, BackendError},
    heartbeat,
    layout::Layout,
    purge::Purger,
};
use crate::store::{
    queue::{Fault, Job, Transport},
    status::StoreStatus,
};

/// The most jobs that are set aside. Any more fail.
const MAX_ASIDE: usize = 1_000;

pub(super) struct BackendTransport<B> {
    pub backend: Arc<B>,
    pub layout: Layout,
    pub purger: Arc<Purger>,
    pub status: StoreStatus,
    /// The longest wait before a batch that met a conflict is tried again.
    pub max_backoff: Duration,
    /// The back end's count of reconnections, as the status has been told of it.
    pub reconnections: AtomicU64,
}

/// The keys that are locked, and the jobs that wait for them.
#[derive(Default)]
pub(super) struct Aside {
    locked: Mutex<(HashSet<String>, Vec<Job>)>,
    more: Notify,
}

impl<B: Backend> BackendTransport<B> {
    /// Tells the purger how a call ended, and puts its error in the queue's terms.
    fn outcome<T>(&self, result: Result<T, BackendError>) -> Result<T, Fault> {
        self.purger.set_healthy(result.is_ok());
        result.map_err(|error| match error {
            BackendError::Refused(cause) => Fault::Reply(cause.to_string()),
            BackendError::InDoubt(cause) => Fault::Dropped(cause.to_string()),
            other => Fault::Connect(other.cause().to_string()),
        })
    }

    fn note_reconnections(&self) {
        let reconnections = self.backend.reconnections();
        if self.reconnections.swap(reconnections, Relaxed) != reconnections {
            self.status.record_interruption();
        }
    }

    /// Tries a batch without locks and, after a conflict, with them. Returns whether its jobs are finished.
    async fn try_batch(&self, jobs: &mut [Job]) -> Result<bool, BackendError> {
        let (mut batch, keys) = Batch::new(jobs, &self.layout);
        let records = self.backend.read(&keys).await?;
        if records.found.len() != keys.len() {
            return Err(BackendError::Refused("a read did not answer for each key".into()));
        }
        let changes = batch.decide(&keys, records);
        let mut written =
            if changes.is_empty() { Ok(true) } else { self.backend.write(&changes).await };
        if matches!(written, Ok(false)) {
            batch.did_not_run();
            written = self.backend.update(&keys, |records| batch.decide(&keys, records)).await;
        }
        self.note_reconnections();
        match written {
            Ok(true) => self.purger.count_new_keys(batch.finish()),
            Err(BackendError::InDoubt(_)) => {}
            _ => batch.did_not_run(),
        }
        written
    }

    /// Moves the jobs on locked keys from `jobs` to those that wait.
    fn set_aside(&self, aside: &Aside, jobs: &mut Vec<Job>) -> usize {
        let (mut guard, before) = (aside.locked.lock(), jobs.len());
        let (locked, waiting) = &mut *guard;
        if !locked.is_empty() {
            let is_locked = |job: &mut Job| {
                job.charges().iter().any(|it| locked.contains(&self.layout.key(it)))
            };
            waiting.extend(jobs.extract_if(.., is_locked));
            aside.more.notify_one();
        }
        let too_many = waiting.split_off(waiting.len().min(MAX_ASIDE));
        drop(guard);
        drop(too_many);
        before - jobs.len()
    }

    /// Runs the jobs that are set aside until none is left.
    async fn run_aside(&self, aside: &Aside) -> Result<(), BackendError> {
        loop {
            let mut jobs = {
                let (locked, waiting) = &mut *aside.locked.lock();
                if waiting.is_empty() {
                    locked.clear();
                    return Ok(());
                }
                std::mem::take(waiting)
            };
            jobs.retain(|job| !job.is_abandoned());
            match jobs.is_empty() || self.try_batch(&mut jobs).await.or_else(unless_locked)? {
                true => {}
                false => drop(aside.locked.lock().1.splice(..0, jobs)),
            }
        }
    }
}

/// A batch that met a lock has only to be tried again.
fn unless_locked(error: BackendError) -> Result<bool, BackendError> {
    if let BackendError::Locked(..) = error { Ok(false) } else { Err(error) }
}

impl<B: Backend> Transport for BackendTransport<B> {
    type Connection = Aside;

    async fn connect(&self) -> Result<Aside, Fault> {
        Ok(Aside::default())
    }

    async fn closed(&self, aside: &Aside) -> Fault {
        loop {
            aside.more.notified().await;
            if let Err(fault) = self.outcome(self.run_aside(aside).await) {
                return fault;
            }
        }
    }

    async fn run(&self, aside: &Aside, jobs: &mut Vec<Job>) -> Result<(), Fault> {
        self.set_aside(aside, jobs);
        while !jobs.is_empty() {
            let start = Instant::now();
            let tried = self.try_batch(jobs).await;
            if let Err(BackendError::Locked(keys, _)) = &tried {
                aside.locked.lock().0.extend(keys.iter().cloned());
                if self.set_aside(aside, jobs) > 0 {
                    continue;
                }
            }
            if self.outcome(tried)? {
                break;
            }
            // Only a back end without locks gets here often. Nodes that retry in step would collide again.
            // The try's time includes any pause of this process, which must not delay the next.
            sleep((start.elapsed() / 2).min(self.max_backoff).mul_f64(fastrand::f64())).await;
            jobs.retain(|job| !job.is_abandoned());
        }
        Ok(())
    }

    async fn probe(&self, _: &Aside) -> Result<(), Fault> {
        let read = self.backend.read(&[self.layout.nodes_key(0)]).await;
        self.outcome(read.map(|_| self.note_reconnections()))
    }

    async fn heartbeat(&self, _: &Aside, node: &str) -> Result<Option<u32>, Fault> {
        self.outcome(heartbeat::beat(&*self.backend, &self.layout, node).await).map(Some)
    }
}
