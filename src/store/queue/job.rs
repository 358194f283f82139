//! Charges on their way to a server, and the caller's wait for their answers.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker},
    time::Duration,
};

use parking_lot::Mutex;

use crate::store::{
    answer::{Answers, Replies, StoreError},
    charge::Charge,
};

/// Accepted charges that are decided together. A job that is dropped unfinished fails, so that a worker which is
/// cancelled still tells its outcome. That runs the senders' code, so do not drop one while you hold a lock.
#[derive(Debug)]
pub(crate) struct Job {
    /// Empty once the job is finished.
    charges: Vec<Charge>,
    /// `None` for a settlement, which nobody waits for.
    pub(super) caller: Option<Arc<Caller>>,
    may_have_run: bool,
    /// Whether one of its keys held a value that is not ours.
    pub(super) met_foreign_value: bool,
    /// When the worker received it, by the worker's stopwatch.
    pub(super) queued_at: Duration,
    /// Whether it was a merge that found something missing.
    pub(super) found_loss: bool,
    /// Whether it is a merge, which mostly writes nothing and so does not show that the server takes writes.
    pub(super) is_merge: bool,
    /// How often a server has turned it away without running it.
    pub retries: u8,
    /// Whether another server has sent it to this one for a single call.
    #[cfg_attr(not(feature = "redis"), allow(dead_code))]
    pub redirected: bool,
}

impl Job {
    pub(super) fn new(charges: Vec<Charge>, caller: Option<Arc<Caller>>) -> Self {
        Self {
            is_merge: charges.iter().any(|charge| !charge.known().is_empty()),
            charges,
            caller,
            may_have_run: false,
            met_foreign_value: false,
            queued_at: Duration::ZERO,
            found_loss: false,
            retries: 0,
            redirected: false,
        }
    }

    pub(crate) fn charges(&self) -> &[Charge] {
        &self.charges
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.charges.is_empty()
    }

    /// Whether its caller has left or timed out, so that it need not run.
    pub(crate) fn is_abandoned(&self) -> bool {
        self.caller.as_ref().is_some_and(|caller| !caller.is_waiting())
    }

    /// Set this before the job is written to the server, and clear it if the server says that it did not
    /// run. While it is set, an unfinished job ends as [`StoreError::ReplyLost`].
    pub(crate) fn set_may_have_run(&mut self, may_have_run: bool) {
        self.may_have_run = may_have_run;
    }

    /// Gives one reply for each charge to its sender, and to the caller if it still waits.
    pub(crate) fn finish(&mut self, replies: Replies) {
        for reply in &replies {
            match reply {
                Ok(reply) => self.found_loss |= reply.result.proves_loss,
                Err(error) => self.met_foreign_value |= *error == StoreError::ForeignValue,
            }
        }
        let answers = Charge::end(&std::mem::take(&mut self.charges), replies);
        if let Some(caller) = self.caller.take() {
            caller.answer(answers);
        }
    }

    pub(crate) fn fail(&mut self, error: StoreError) {
        self.finish(self.charges.iter().map(|_| Err(error)).collect());
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        match self.may_have_run {
            _ if self.is_finished() => {}
            true => self.fail(StoreError::ReplyLost),
            false => self.fail(StoreError::Unavailable),
        }
    }
}

/// A one-shot channel to a job's caller. It has two senders, the job and the worker's timeout, and the first
/// to answer wins. But the server's answer replaces a timeout that the caller has yet to read: the node's cache has
/// that charge by then, and a fallback would count it again.
#[derive(Debug)]
pub(super) struct Caller {
    charges: usize,
    waiting: AtomicBool,
    mailbox: Mutex<(Option<Answers>, Option<Waker>)>,
}

impl Caller {
    pub(super) fn new(charges: usize) -> Arc<Self> {
        Arc::new(Self { charges, waiting: true.into(), mailbox: Mutex::default() })
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.waiting.load(Relaxed)
    }

    pub(super) fn leave(&self) {
        self.waiting.store(false, Relaxed);
    }

    pub(super) fn time_out(&self) {
        self.answer(vec![Err(StoreError::Timeout); self.charges]);
    }

    fn answer(&self, answers: Answers) {
        let mut mailbox = self.mailbox.lock();
        if self.is_waiting() || mailbox.0.is_some() && answers.iter().all(Result::is_ok) {
            self.leave();
            let (_, waker) = std::mem::replace(&mut *mailbox, (Some(answers), None));
            drop(mailbox);
            waker.into_iter().for_each(Waker::wake);
        }
    }

    pub(super) fn poll(&self, cx: &mut Context<'_>) -> Poll<Answers> {
        let (answers, waker) = &mut *self.mailbox.lock();
        if let Some(answers) = answers.take() {
            return Poll::Ready(answers);
        }
        if !waker.as_ref().is_some_and(|waker| waker.will_wake(cx.waker())) {
            *waker = Some(cx.waker().clone());
        }
        Poll::Pending
    }
}
