//! What a queue's callers share with its worker.

use std::task::Waker;

use parking_lot::Mutex;

use super::{
    health::{Cause, Health},
    job::Job,
    transport::Options,
};
use crate::store::{answer::StoreError, status::StoreStatus};

/// How often a job may be turned away before it fails.
const MAX_RETRIES: u8 = 24;

pub(super) struct Shared {
    pub options: Options,
    pub status: StoreStatus,
    pub health: Health,
    /// Jobs that the worker has yet to see, and its waker.
    inbox: Mutex<(Vec<Job>, Option<Waker>)>,
}

impl Shared {
    pub(super) fn new(options: Options, status: StoreStatus) -> Self {
        let health = Health::new(&options);
        Self { options, status, health, inbox: Mutex::default() }
    }

    #[inline]
    pub(super) fn push(&self, mut job: Job) {
        if self.health.is_down() {
            return job.fail(StoreError::Unavailable);
        }
        let mut inbox = self.inbox.lock();
        // The worker applies `max_queue`, fairly. This bound is for a worker that does not run.
        if inbox.0.len() >= self.options.max_queue.max(Options::MAX_QUEUE) {
            drop(inbox);
            self.health.warn(Cause::QueueFull, 1);
            return job.fail(StoreError::QueueFull);
        }
        inbox.0.push(job);
        let waker = inbox.1.take();
        drop(inbox);
        waker.into_iter().for_each(Waker::wake);
    }

    /// Swaps the new jobs for `empty`, and wakes the worker when there are more.
    pub(super) fn receive(&self, empty: &mut Vec<Job>, worker: &Waker) {
        let (jobs, waker) = &mut *self.inbox.lock();
        std::mem::swap(jobs, empty);
        if !waker.as_ref().is_some_and(|waker| waker.will_wake(worker)) {
            *waker = Some(worker.clone());
        }
    }

    /// Counts a retry of a job that did not run, and returns whether it may have one.
    pub(super) fn may_retry(&self, job: &mut Job) -> bool {
        job.set_may_have_run(false);
        job.retries += 1;
        self.health.warn(Cause::Redirects, (job.retries > MAX_RETRIES).into());
        job.retries <= MAX_RETRIES
    }
}
