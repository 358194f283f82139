//! Has the back end remove expired keys, at a pace that keeps up with the making of new ones.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use super::contract::{Backend, BackendError};

/// The time between two steps while nothing else calls for one.
const IDLE_PAUSE: Duration = Duration::from_secs(10);
/// The least time between two steps, which leaves the database to the requests.
const BUSY_PAUSE: Duration = Duration::from_millis(5);
/// A step looks at about 1,000 keys. One for each 500 that are made keeps under half of the keys expired.
const NEW_KEYS_PER_STEP: usize = 500;
/// A step that removes this many keys is followed by another at once.
const MANY_REMOVED: usize = 100;
const STEP_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Purger {
    /// Whether the store's last call worked. If it did not, the queue has logged why.
    healthy: AtomicBool,
    new_keys: AtomicUsize,
    due: Notify,
}

impl Purger {
    pub(super) fn set_healthy(&self, healthy: bool) {
        self.healthy.store(healthy, Relaxed);
    }

    pub(super) fn count_new_keys(&self, count: usize) {
        if self.new_keys.fetch_add(count, Relaxed) + count >= NEW_KEYS_PER_STEP {
            self.due.notify_one();
        }
    }

    pub(super) async fn run<B: Backend>(self: Arc<Self>, backend: Arc<B>) {
        let (mut removed, mut has_logged_refusal) = (0, false);
        loop {
            let owed = |keys: usize| keys.checked_sub(NEW_KEYS_PER_STEP);
            if self.new_keys.fetch_update(Relaxed, Relaxed, owed).is_err()
                && removed < MANY_REMOVED
                && timeout(IDLE_PAUSE, self.due.notified()).await.is_ok()
            {
                continue;
            }
            removed = 0;
            if self.healthy.load(Relaxed) {
                match timeout(STEP_TIMEOUT, backend.purge()).await {
                    Ok(Ok(count)) => (removed, has_logged_refusal) = (count, false),
                    Ok(Err(BackendError::Refused(cause))) if !has_logged_refusal => {
                        has_logged_refusal = true;
                        tracing::warn!(
                            server = backend.location(),
                            %cause,
                            "cannot remove expired keys from {}, so it will keep growing",
                            B::PRODUCT
                        );
                    }
                    _ => {}
                }
            }
            sleep(BUSY_PAUSE).await;
        }
    }
}
