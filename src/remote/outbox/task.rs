//! An outbox's background task: when it works, and when it waits.

use std::{
    pin::pin,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use futures_util::future::{Either, select};
use tokio::{runtime, sync::Notify, task::yield_now, time::timeout};

use crate::{store::StoreStatus, table::Id};

pub(super) const RETRY_EVERY: Duration = Duration::from_millis(250);

/// The task keeps at most this many settlements under way, so that requests come in between.
pub(super) const MAX_UNDER_WAY: usize = 512;

/// What the task does after a step.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Next {
    /// Another step at once.
    Step,
    /// The store takes nothing, so new settlements do not bring the next try forward.
    BackOff,
    /// Work is left, and goes on when there is more or answers have made room.
    Wait,
    Idle,
}

pub(super) trait Work: Send + Sync + 'static {
    /// Does a bounded part of the work. `cursor` is the key after which the backlog is gone through.
    fn step(self: &Arc<Self>, cursor: &mut Option<Id>) -> Next;
}

#[derive(Debug, Default)]
pub(super) struct Task {
    is_running: AtomicBool,
    /// There is more to send.
    pub send_now: Notify,
    /// A settlement has failed, so a task that was idle has to start its retries.
    pub retry_later: Notify,
}

impl Task {
    #[inline]
    pub(super) fn is_running(&self) -> bool {
        self.is_running.load(SeqCst)
    }

    /// Starts the task unless it runs. It ends with `work`. Without a runtime there is no task, and
    /// settlements go out with their key's next request.
    #[inline]
    pub(super) fn start(self: &Arc<Self>, work: &Arc<impl Work>, status: &StoreStatus) {
        if !self.is_running()
            && let Ok(runtime) = runtime::Handle::try_current()
            && !self.is_running.swap(true, SeqCst)
        {
            runtime.spawn(Running(self.clone()).run(Arc::downgrade(work), status.clone()));
        }
    }
}

/// If the runtime drops this, the next request starts another task.
struct Running(Arc<Task>);

impl Running {
    async fn run(self, work: Weak<impl Work>, status: StoreStatus) {
        let (Task { send_now, retry_later, .. }, mut cursor) = (&*self.0, None);
        loop {
            let store_changed = pin!(status.changed());
            let Some(next) = work.upgrade().map(|work| work.step(&mut cursor)) else { return };
            match next {
                Next::Step => yield_now().await,
                Next::BackOff => _ = timeout(RETRY_EVERY, store_changed).await,
                Next::Wait => {
                    _ = timeout(RETRY_EVERY, select(pin!(send_now.notified()), store_changed)).await
                }
                Next::Idle => {
                    let more = pin!(send_now.notified());
                    let mut news = select(more, store_changed);
                    if let Either::Right(_) = select(&mut news, pin!(retry_later.notified())).await
                    {
                        _ = timeout(RETRY_EVERY, news).await;
                    }
                }
            }
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.is_running.store(false, SeqCst);
    }
}
