//! The queue to one server, and the lanes that empty it in batches.
//!
//! There is no timer: a lane sends whatever is queued as soon as it is free. While one lane's batch is
//! in Redis, another's is being packed or unpacked.

use std::{collections::VecDeque, sync::Arc, time::Instant};

use parking_lot::Mutex;
use redis::{ConnectionInfo, RedisError, Value};
use tokio::sync::Notify;

use super::{
    connection::{Connection, Fault, Open, within},
    health::Health,
    job::Job,
    script::Call,
    settings::Settings,
};
use crate::store::StoreError;

pub(super) const LANES: usize = 3;
/// The charges in one batch, which bounds how long a script keeps Redis from other clients.
const BATCH: usize = 128;
/// The most charges that are decided together; Lua can unpack under 8,000 keys.
pub(super) const MAX_TOGETHER: usize = 4_096;

/// Jobs that a cluster turned away without running them.
pub(super) struct Detour {
    pub jobs: Vec<Job>,
    pub error: RedisError,
}

pub(super) struct Link {
    pub connection: Connection,
    /// For reading rules, whose size must not hold up charges.
    #[cfg(feature = "config")]
    pub side: Connection,
    pub health: Health,
    settings: Arc<Settings>,
    queue: Mutex<VecDeque<Job>>,
    queued: Notify,
    /// Held until the callers of a big batch have run. What they queue then goes out before the next
    /// batch is unpacked; otherwise the lanes fall into step, and Redis and this node take turns to idle.
    answering: tokio::sync::Mutex<()>,
    hasher: ahash::RandomState,
}

impl Link {
    pub(super) fn new(info: ConnectionInfo, settings: Arc<Settings>) -> Self {
        Self {
            health: Health::new(info.addr().to_string().into()),
            #[cfg(feature = "config")]
            side: Connection::new(info.clone()),
            connection: Connection::new(info),
            settings,
            queue: Mutex::default(),
            queued: Notify::new(),
            answering: Default::default(),
            hasher: ahash::RandomState::new(),
        }
    }

    #[inline(always)]
    pub(super) fn push(&self, job: Job) {
        if self.health.is_down() {
            return job.fail(StoreError::Unavailable);
        }
        let mut queue = self.queue.lock();
        if queue.len() >= self.settings.max_queue {
            drop(queue);
            self.health.queue_is_full();
            return job.fail(StoreError::QueueFull);
        }
        queue.push_back(job);
        let first = queue.len() == 1;
        drop(queue);
        if first {
            self.queued.notify_one();
        }
    }

    /// Takes all that is queued, none of which has been written.
    pub(super) fn drain(&self) -> VecDeque<Job> {
        std::mem::take(&mut self.queue.lock())
    }

    /// Sends batches for ever, and hands what a cluster turns away to `detour`.
    pub(super) async fn lane(&self, detour: impl Fn(Detour)) {
        loop {
            self.queued.notified().await;
            let open = match self.connect().await {
                Ok(open) => open,
                Err(fault) => {
                    self.fail(&fault);
                    continue;
                }
            };
            let calls = self.next_calls();
            if let Err(fault) = self.exchange(&open, calls, &detour).await {
                open.discard();
                self.fail(&fault);
            }
        }
    }

    /// A connection that takes longer than the deadline opens the breaker, whose probe then makes it.
    async fn connect(&self) -> Result<Open, Fault> {
        match self.connection.current() {
            Some(open) => Ok(open),
            None => within(self.settings.deadline, self.connection.open(&self.settings)).await?,
        }
    }

    fn fail(&self, fault: &Fault) {
        self.health.failed(fault);
        if self.health.is_down() {
            self.drain().into_iter().for_each(|job| job.fail(StoreError::Unavailable));
        }
    }

    /// The next batch, as one call for each slot.
    fn next_calls(&self) -> Vec<Call> {
        let mut jobs = Vec::new();
        {
            let mut queue = self.queue.lock();
            jobs.reserve(queue.len().min(BATCH));
            let mut charges = 0;
            while let Some(job) = queue.pop_front() {
                if !job.is_abandoned() {
                    charges += job.parts.len();
                    jobs.push(job);
                }
                if charges >= BATCH {
                    break;
                }
            }
            if !queue.is_empty() {
                self.queued.notify_one();
            } else if queue.capacity() > 16 * BATCH {
                queue.shrink_to(BATCH);
            }
        }
        // A slot that is moving may have each key on another node, so a job that met one goes alone.
        let together = |a: &Job, b: &Job| a.slot == b.slot && a.detours == 0 && b.detours == 0;
        if !jobs.is_sorted_by_key(|job| job.slot) {
            jobs.sort_by_cached_key(|job| job.slot);
        }
        let sizes: Vec<_> = jobs.chunk_by(together).map(<[Job]>::len).collect();
        if let [_] = sizes[..] {
            return vec![Call::new(jobs, &self.hasher)];
        }
        let mut jobs = jobs.into_iter();
        sizes
            .into_iter()
            .map(|size| Call::new(jobs.by_ref().take(size).collect(), &self.hasher))
            .collect()
    }

    /// Sends `calls` and answers their jobs. A job that is dropped here reads as "unavailable", and is
    /// never sent again, since it may have run.
    async fn exchange(
        &self,
        open: &Open,
        mut calls: Vec<Call>,
        detour: impl Fn(Detour),
    ) -> Result<(), Fault> {
        let (mut fault, mut decided) = (None, false);
        for with_source in [false, true] {
            if calls.is_empty() {
                break;
            }
            let replies = self.send(open, &calls, with_source).await?;
            let turn = self.answering.lock().await;
            let crowd = calls.iter().map(|call| call.jobs.len()).sum::<usize>() > BATCH / 2;
            for (call, reply) in std::mem::take(&mut calls).into_iter().zip(replies) {
                match reply.extract_error() {
                    Ok(Value::BulkString(reply)) if let Some(rows) = call.read(&reply) => {
                        match call.answer(&rows) {
                            0 => decided = true,
                            foreign => self.health.found_foreign_values(foreign),
                        }
                    }
                    Ok(_) => fault = Some(Fault::Reply("the reply is not our script's".into())),
                    Err(error) => match error.code() {
                        Some("NOSCRIPT") => calls.push(call),
                        Some("MOVED" | "ASK" | "TRYAGAIN") if self.settings.is_cluster() => {
                            detour(Detour { jobs: call.jobs, error });
                        }
                        _ => fault = Some(Fault::reply(&error)),
                    },
                }
            }
            if crowd {
                tokio::task::yield_now().await;
            }
            drop(turn);
        }
        match fault {
            Some(_) => self.health.doubt(),
            None if decided => self.health.decided(),
            None => {}
        }
        fault.map_or(Ok(()), Err)
    }

    /// One reply for each call.
    async fn send(
        &self,
        open: &Open,
        calls: &[Call],
        with_source: bool,
    ) -> Result<Vec<Value>, Fault> {
        let time = self.settings.clock.as_ref().map(|clock| clock.wall());
        let mut pipeline = redis::Pipeline::with_capacity(calls.len());
        for call in calls {
            if call.jobs[0].asking {
                pipeline.cmd("ASKING");
            }
            pipeline.add_command(call.command(with_source, time));
        }
        let (sent, mut redis) = (Instant::now(), open.redis.clone());
        let replies = redis.send_packed_commands(&pipeline, 0, pipeline.len());
        let mut replies = within(self.settings.deadline, replies).await??;
        self.health.latency.record(sent.elapsed().as_secs_f64());
        if replies.len() > calls.len() {
            let mut wanted =
                calls.iter().flat_map(|call| &[false, true][usize::from(!call.jobs[0].asking)..]);
            replies.retain(|_| wanted.next() == Some(&true));
        }
        Ok(replies)
    }
}
