//! The worker's jobs and callers: who waits, for how long, and who is sent next.

use std::{
    collections::VecDeque,
    sync::Arc,
    task::{Context, Waker},
    time::Duration,
};

use super::{
    backlog::Backlog,
    fault::Fault,
    health::Cause,
    job::{Caller, Job},
    shared::Shared,
    stopwatch::Stopwatch,
};
use crate::store::answer::StoreError;

/// How often the metrics are written, and so the longest that the worker sleeps.
const PUBLISH_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Waitlist {
    pub shared: Arc<Shared>,
    pub backlog: Backlog,
    stopwatch: Stopwatch,
    /// Each caller and its deadline, earliest first, whether or not its job has been sent.
    callers: VecDeque<(Duration, Arc<Caller>)>,
    /// The buffer that is swapped with the inbox.
    received: Vec<Job>,
    publish_at: Duration,
}

impl Waitlist {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        Self {
            stopwatch: Stopwatch::new(shared.options.deadline),
            shared,
            backlog: Backlog::default(),
            callers: VecDeque::new(),
            received: Vec::new(),
            publish_at: Duration::ZERO,
        }
    }

    pub(super) fn now(&self) -> Duration {
        self.stopwatch.now
    }

    /// Reads the time, and moves new jobs into the backlog. Each poll of the worker begins with this.
    pub(super) fn receive(&mut self, worker: &Waker) {
        self.stopwatch.tick();
        let (now, Shared { options, health, .. }) = (self.stopwatch.now, &*self.shared);
        self.shared.receive(&mut self.received, worker);
        if health.is_down() {
            self.received.clear();
        }
        let mut refused = 0;
        for mut job in self.received.drain(..) {
            job.queued_at = now;
            self.callers.extend(job.caller.clone().map(|caller| (now + options.deadline, caller)));
            if let Some(mut job) = self.backlog.push(job, options.max_queue) {
                job.fail(StoreError::QueueFull);
                refused += 1;
            }
        }
        health.warn(Cause::QueueFull, refused);
        if now >= self.publish_at {
            self.publish_at = now + PUBLISH_INTERVAL;
            health.publish();
        }
    }

    /// The next batch, and its number of charges. A check that has waited longer than `max_wait` would miss its
    /// deadline, so it is timed out now and never sent.
    pub(super) fn next_batch(&mut self, max_wait: Duration) -> (Vec<Job>, usize) {
        let Shared { options, health, .. } = &*self.shared;
        let mut jobs = Vec::with_capacity(self.backlog.len().min(options.batch_size));
        let (mut charges, mut shed) = (0, 0);
        while charges < options.batch_size
            && let Some(job) = self.backlog.pop()
        {
            match &job.caller {
                _ if job.is_abandoned() => {}
                Some(caller) if self.stopwatch.now - job.queued_at > max_wait => {
                    caller.time_out();
                    shed += 1;
                }
                _ => {
                    charges += job.charges().len();
                    jobs.push(job);
                }
            }
        }
        health.warn(Cause::Overloaded, shed);
        (jobs, charges)
    }

    /// Whether a caller's deadline has passed.
    pub(super) fn is_overdue(&self) -> bool {
        self.callers.front().is_some_and(|(due, caller)| *due <= self.now() && caller.is_waiting())
    }

    /// Times out the callers whose deadline passed `grace` ago or more, and returns their number.
    pub(super) fn time_out(&mut self, grace: Duration) -> usize {
        let mut count = 0;
        while let Some((due, caller)) = self.callers.front() {
            if caller.is_waiting() {
                if *due + grace > self.stopwatch.now {
                    break;
                }
                caller.time_out();
                count += 1;
            }
            self.callers.pop_front();
        }
        count
    }

    /// Opens the breaker, and fails every job that has not been sent.
    pub(super) fn open_breaker(&mut self, fault: &Fault) {
        self.shared.health.open(fault);
        self.time_out(Duration::ZERO);
        self.backlog = Backlog::default();
    }

    /// Times out callers as [`time_out`](Self::time_out) does, and wakes the worker by `time` or the next
    /// deadline. `busy` says that a call is under way. Each poll of the worker ends with this.
    pub(super) fn sleep(
        &mut self,
        time: Duration,
        busy: bool,
        grace: Duration,
        cx: &mut Context<'_>,
    ) {
        let late = self.time_out(grace);
        if !self.shared.health.is_down() {
            self.shared.health.warn(Cause::Overloaded, late);
        }
        let due = self.callers.front().map(|(due, _)| *due);
        let time = time.min(self.publish_at).min(due.unwrap_or(time));
        self.stopwatch.wake_by(time, busy || due.is_some(), cx);
    }
}
