//! A billed rule on a database that loses each key as soon as it is written.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use tower_quota::{
    Backend, BackendError, BackendStore, Change, ManualClock, RateLimitLayer, Records,
};

use crate::{database::Database, network::pause};

/// Far more calls than one key needs. Beyond them the database fails, so that a loop ends the test.
const MOST_CALLS: usize = 100;

#[derive(Clone)]
struct Forgetful {
    database: Database,
    forgets: Arc<AtomicBool>,
    calls: Arc<AtomicUsize>,
}

impl Backend for Forgetful {
    fn location(&self) -> String {
        self.database.location()
    }

    async fn read(&self, keys: &[String]) -> Result<Records, BackendError> {
        if self.calls.fetch_add(1, Relaxed) >= MOST_CALLS {
            return Err(BackendError::Unreachable("too many calls".into()));
        }
        self.database.lose(|_| self.forgets.load(Relaxed));
        Ok(self.database.get(keys))
    }

    async fn write(&self, changes: &[Change]) -> Result<bool, BackendError> {
        Ok(self.database.put(changes))
    }
}

#[tokio::test(start_paused = true)]
async fn claims_end_while_the_store_keeps_nothing_and_go_on_once_it_does() {
    let (clock, told) = (ManualClock::new(), Arc::new(Mutex::new(Vec::new())));
    let database = Database::new(clock.clone());
    let backend = Forgetful { database, forgets: Arc::new(true.into()), calls: Arc::default() };
    let rules = "[[rule]]\nname = 'bill'\nkey = 'header:client'\nlimit = '10/day'\n\
        algorithm = 'fixed-window'\nnotify_at = [0.5]\non_store_error = 'local'";
    let listener = told.clone();
    let layer = RateLimitLayer::builder()
        .rules(rules.parse::<tower_quota::Rules>().unwrap())
        .clock(clock)
        .store(BackendStore::new(backend.clone()))
        .on_threshold(move |threshold| listener.lock().unwrap().push(threshold.share))
        .build()
        .unwrap();
    let limiter = layer.handle().limiter("bill").unwrap();

    limiter.check_n("ann", 6).await.unwrap().settle(6);
    pause(10_000).await;
    let calls = backend.calls.load(Relaxed);
    assert!(calls < MOST_CALLS / 4, "{calls} calls");
    limiter.flush().await.unwrap();

    backend.forgets.store(false, Relaxed);
    limiter.flush().await.unwrap();
    assert_eq!(*told.lock().unwrap(), [0.5]);
    assert_eq!(limiter.usage("ann").await.unwrap().current.used, 6);
}
