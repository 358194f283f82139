//! The runtime that a store's tasks are on, and when they need another.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::runtime;

use super::heartbeat::HEARTBEAT;

/// A runtime that has not run our tasks for this long is taken to be one that nobody drives.
const IDLE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Home {
    settled: AtomicBool,
    /// The number of the latest stay, and when its runtime last ran it.
    latest: Mutex<Option<(u64, Instant)>>,
    runtime: Mutex<Option<runtime::Id>>,
}

/// Lives in a task, so that a runtime which shuts down drops it.
pub(super) struct Stay(Arc<Home>, u64);

impl Home {
    #[inline]
    pub(super) fn is_settled(&self) -> bool {
        self.settled.load(Relaxed)
    }

    /// Starts a stay, unless there is one.
    pub(super) fn settle(self: &Arc<Self>) -> Option<Stay> {
        let mut latest = self.latest.lock();
        if self.settled.swap(true, Relaxed) {
            return None;
        }
        let number = latest.map_or(0, |(number, _)| number + 1);
        *latest = Some((number, Instant::now()));
        *self.runtime.lock() = here();
        Some(Stay(self.clone(), number))
    }

    pub(super) fn is_here(&self) -> bool {
        here().is_some_and(|here| *self.runtime.lock() == Some(here))
    }

    /// Ends the stay if its runtime stands idle, as one does after `block_on` has returned.
    pub(super) fn leave_if_idle(&self) {
        let latest = self.latest.lock();
        if latest.is_some_and(|(_, seen)| seen.elapsed() > IDLE) {
            self.settled.store(false, Relaxed);
        }
    }
}

fn here() -> Option<runtime::Id> {
    runtime::Handle::try_current().ok().map(|runtime| runtime.id())
}

impl Stay {
    /// Shows for ever that the runtime runs.
    pub(super) async fn pulse(self) {
        loop {
            if let Some((_, seen)) = self.0.latest.lock().as_mut().filter(|(n, _)| *n == self.1) {
                *seen = Instant::now();
            }
            tokio::time::sleep(HEARTBEAT).await;
        }
    }
}

impl Drop for Stay {
    fn drop(&mut self) {
        let latest = self.0.latest.lock();
        if latest.is_some_and(|(number, _)| number == self.1) {
            self.0.settled.store(false, Relaxed);
        }
    }
}
