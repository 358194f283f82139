//! One round trip: a batch of jobs as script calls, and their replies as answers.

use std::{
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use redis::{Cmd, Pipeline, ServerError, Value};
use smallvec::SmallVec;

use super::{
    codec::{self, layout},
    connection::Connection,
    errors,
    settings::Settings,
    sharding::Sharding,
};
use crate::store::queue::{Fault, Job};

/// Jobs that a cluster turned away without running them.
#[cfg_attr(not(feature = "redis-cluster"), allow(dead_code))]
pub(super) struct Redirect {
    pub jobs: Vec<Job>,
    pub error: ServerError,
}

/// One script call, and where its jobs are in the batch.
struct Call {
    jobs: Range<usize>,
    script: codec::Call,
}

/// Runs batches, on any of a store's servers.
pub(super) struct Batcher {
    pub settings: Arc<Settings>,
    pub sharding: Sharding,
    hasher: ahash::RandomState,
}

impl Batcher {
    pub(super) fn new(settings: Arc<Settings>) -> Self {
        let sharding = Sharding::new(settings.url.is_cluster());
        Self { settings, sharding, hasher: ahash::RandomState::new() }
    }

    /// Runs `jobs`, as `Transport::run` does, and takes out those that belong on another server.
    pub(super) async fn run(
        &self,
        connection: &Connection,
        jobs: &mut Vec<Job>,
        on_redirect: impl Fn(Redirect),
    ) -> Result<(), Fault> {
        let calls = self.pack(jobs);
        jobs.iter_mut().for_each(|job| job.set_may_have_run(true));
        let mut replies = SmallVec::<[Value; 1]>::new();
        if let [call] = &calls[..]
            && !jobs[0].redirected
        {
            replies.push(connection.command(&self.command(connection, call, &jobs[0])).await?);
        } else {
            let mut pipeline = Pipeline::with_capacity(calls.len());
            let mut is_script = Vec::with_capacity(calls.len());
            for call in &calls {
                let first = &jobs[call.jobs.start];
                if first.redirected {
                    pipeline.cmd("ASKING");
                    is_script.push(false);
                }
                pipeline.add_command(self.command(connection, call, first));
                is_script.push(true);
            }
            let all = connection.pipeline(&pipeline).await?.into_iter().zip(is_script);
            replies.extend(all.filter_map(|(reply, is_script)| is_script.then_some(reply)));
        }

        let (mut result, mut redirected) = (Ok(()), 0);
        for (Call { jobs: range, script }, reply) in calls.into_iter().zip(replies) {
            let range = range.start - redirected..range.end - redirected;
            match reply {
                Value::ServerError(error)
                    if self.settings.url.is_cluster() && errors::is_redirect(&error) =>
                {
                    redirected += range.len();
                    on_redirect(Redirect { jobs: jobs.drain(range).collect(), error });
                }
                Value::ServerError(error) => {
                    result = result.and(self.on_error(connection, &error, &mut jobs[range]));
                }
                reply => result = result.and(answer(&script, &reply, &mut jobs[range])),
            }
        }
        result
    }

    /// One call for all of `jobs`, or else sorts them into one call for each hash tag.
    fn pack(&self, jobs: &mut Vec<Job>) -> SmallVec<[Call; 1]> {
        let call = |jobs: &[Job], start: usize| Call {
            jobs: start..start + jobs.len(),
            script: codec::Call::new(
                jobs.iter().map(Job::charges),
                &self.settings.prefix,
                &self.hasher,
            ),
        };
        if jobs.len() == 1 || !self.sharding.splits_calls() {
            return [call(jobs, 0)].into();
        }
        let tag = |job: &Job| self.hasher.hash_one(layout::tag(&job.charges()[0]).as_slice());
        let mut order: Vec<_> = jobs.iter().map(tag).zip(0..).collect();
        order.sort_unstable();
        let mut unsorted: Vec<_> = jobs.drain(..).map(Some).collect();
        jobs.extend(order.iter().filter_map(|&(_, index): &(u64, usize)| unsorted[index].take()));
        // A hash slot that is moving may have each key on another server, so a job that met one goes alone.
        let alone = |job: &Job| job.retries > 0 && self.settings.url.is_cluster();
        let (mut calls, mut start) = (SmallVec::with_capacity(jobs.len()), 0);
        for end in 1..=jobs.len() {
            if end == jobs.len()
                || order[end].0 != order[start].0
                || alone(&jobs[start])
                || alone(&jobs[end])
            {
                calls.push(call(&jobs[start..end], start));
                start = end;
            }
        }
        calls
    }

    /// A connection's first call has the script's source, which saves a round trip if Redis lacks it. So does
    /// a retry, since each server behind a proxy has scripts of its own.
    fn command(&self, connection: &Connection, call: &Call, first: &Job) -> Cmd {
        let is_new = !connection.has_script.swap(true, Relaxed);
        let is_retry = first.retries > 0 && !self.settings.url.is_cluster();
        call.script.command(is_new || is_retry, self.settings.manual_time())
    }

    /// `Ok` leaves the jobs to be sent again.
    fn on_error(
        &self,
        connection: &Connection,
        error: &ServerError,
        jobs: &mut [Job],
    ) -> Result<(), Fault> {
        let (may_have_run, result) = if error.code() == "NOSCRIPT" {
            connection.has_script.store(false, Relaxed);
            (false, Ok(()))
        } else if errors::mentions(error, "CROSSSLOT") {
            self.sharding.set_sharded();
            (false, Ok(()))
        } else {
            (errors::may_have_run(error), Err(Fault::Reply(errors::explain(error))))
        };
        jobs.iter_mut().for_each(|job| job.set_may_have_run(may_have_run));
        result
    }
}

fn answer(script: &codec::Call, reply: &Value, jobs: &mut [Job]) -> Result<(), Fault> {
    let Value::BulkString(reply) = reply else { return Err(errors::unexpected_reply()) };
    let answers = script.answers(jobs.iter().map(Job::charges), reply);
    let answers = answers.ok_or_else(errors::unexpected_reply)?;
    jobs.iter_mut().zip(answers).for_each(|(job, replies)| job.finish(replies));
    Ok(())
}
