//! `BackendStore` over a back end in memory, on paused time.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, SystemTime},
};

use futures_util::future::{join, join_all};
use tokio::time::{Instant, advance, sleep};
use tower_quota::{
    Algorithm, Backend, BackendError, BackendStore, Change, Quota, RateLimitLayer, Reason, Record,
    Records, Rule, Store,
};

use crate::{common::*, support::logs::Logs};

const LATENCY: Duration = Duration::from_millis(5);

#[derive(Debug, Clone, Copy)]
enum Trouble {
    /// The write is made, and its reply is lost.
    LosesReply,
    /// The database is emptied between the read and the write.
    Wiped,
    /// The process stands still for a minute, and the write then meets a conflict.
    Paused,
}

#[derive(Default)]
struct Data {
    rows: BTreeMap<String, (Record, Instant)>,
    writes: u64,
    purged_to: String,
    /// What happens to the next writes.
    troubles: VecDeque<Trouble>,
}

/// A database without locks.
#[derive(Clone)]
struct Database(Arc<Mutex<Data>>, Instant);

impl Database {
    fn new() -> Self {
        Self(Arc::default(), Instant::now())
    }

    fn data(&self) -> MutexGuard<'_, Data> {
        self.0.lock().unwrap()
    }

    fn store(&self) -> BackendStore<Self> {
        BackendStore::new(self.clone())
    }

    /// The keys that hold counts.
    fn keys(&self) -> Vec<String> {
        self.data().rows.keys().filter(|key| key.contains(":api:")).cloned().collect()
    }
}

impl Backend for Database {
    fn location(&self) -> String {
        "memory".into()
    }

    async fn read(&self, keys: &[String]) -> Result<Records, BackendError> {
        sleep(LATENCY).await;
        let data = self.data();
        let found = keys.iter().map(|key| data.rows.get(key).map(|row| row.0.clone())).collect();
        let start = SystemTime::UNIX_EPOCH + Duration::from_secs(1_893_456_000);
        Ok(Records { found, now: start + self.1.elapsed() })
    }

    async fn write(&self, changes: &[Change]) -> Result<bool, BackendError> {
        sleep(LATENCY).await;
        let trouble = self.data().troubles.pop_front();
        if matches!(trouble, Some(Trouble::Paused)) {
            advance(MINUTE).await;
            return Ok(false);
        }
        let mut data = self.data();
        if matches!(trouble, Some(Trouble::Wiped)) {
            data.rows.clear();
        }
        if changes.iter().any(|it| data.rows.get(&it.key).map(|row| row.0.version) != it.expected) {
            return Ok(false);
        }
        data.writes += 1;
        for Change { key, value, ttl, .. } in changes.iter().cloned() {
            let record = value.map(|value| Record { version: data.writes, value });
            data.rows.extend(record.map(|record| (key, (record, Instant::now() + ttl))));
        }
        match trouble {
            Some(Trouble::LosesReply) => Err(BackendError::InDoubt("the test cut it off".into())),
            _ => Ok(true),
        }
    }

    async fn list(
        &self,
        prefix: &str,
        after: &str,
        limit: usize,
    ) -> Result<Option<Vec<String>>, BackendError> {
        sleep(LATENCY).await;
        let wanted = |key: &String| key.starts_with(prefix) && key.as_str() > after;
        Ok(Some(self.keys().into_iter().filter(wanted).take(limit).collect()))
    }

    async fn purge(&self) -> Result<usize, BackendError> {
        let Data { rows, purged_to, .. } = &mut *self.data();
        let seen: Vec<_> =
            rows.range(purged_to.clone()..).take(1_000).map(|it| it.0.clone()).collect();
        *purged_to = seen.get(999).cloned().unwrap_or_default();
        let expired = |key: &&String| rows[*key].1 < Instant::now() && rows.remove(*key).is_some();
        Ok(seen.iter().filter(expired).count())
    }
}

#[tokio::test(start_paused = true)]
async fn checks_that_arrive_together_are_one_write_and_refusals_are_none() {
    let database = Database::new();
    let limiter = hundred(database.store());
    limiter.peek("ann").await;
    let before = database.data().writes;
    let permits = join_all((0..150).map(|_| limiter.check("ann"))).await;
    let mut left: Vec<_> = permits.iter().flatten().map(|permit| permit.remaining()).collect();
    left.sort();
    assert_eq!(left, Vec::from_iter(0..100));
    assert_eq!(admitted(&hundred(database.store()), "ann", 50).await, 0);
    assert_eq!(database.data().writes - before, 1);
}

#[tokio::test(start_paused = true)]
async fn nodes_without_locks_admit_exactly_the_limit() {
    fastrand::seed(7);
    let database = Database::new();
    let nodes = [(); 5].map(|()| hundred(database.store()));
    let reasons = join_all(nodes.iter().cycle().take(300).map(|node| reason(node, "ann"))).await;
    let count = |wanted| reasons.iter().filter(|&&reason| reason == wanted).count();
    assert_eq!((count(None), count(Some(Reason::Exhausted))), (100, 200));
}

#[tokio::test(start_paused = true)]
async fn a_write_in_doubt_is_not_made_again() {
    let database = Database::new();
    let limiter = hundred(database.store());
    _ = limiter.check("ann").await.unwrap();
    database.data().troubles.push_back(Trouble::LosesReply);
    limiter.charge("ann", 10);
    sleep(MINUTE).await;
    assert_eq!(hundred(database.store()).peek("ann").await.remaining(), 89);
}

#[tokio::test(start_paused = true)]
async fn a_database_that_is_emptied_under_a_batch_loses_nothing() {
    let (database, logs) = (Database::new(), Logs::capture());
    let limiter = hundred(database.store());
    _ = limiter.check_n("ann", 10).await.unwrap();
    database.data().troubles.push_back(Trouble::Wiped);
    assert_eq!(reason(&limiter, "ann").await, None);
    limiter.flush().await.unwrap();
    assert_eq!(hundred(database.store()).peek("ann").await.remaining(), 89);
    assert_eq!(logs.count("its data"), 1, "{}", logs.text());
}

#[tokio::test(start_paused = true)]
async fn a_pause_of_the_process_in_a_write_that_conflicts_fails_no_check() {
    fastrand::seed(7);
    let database = Database::new();
    let limiter = hundred(database.store());
    database.data().troubles.extend([Trouble::Paused; 2]);
    assert_eq!(reason(&limiter, "ann").await, None);
    assert!(database.data().troubles.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_pause_of_the_process_fails_no_listing() {
    let rule = Rule::new("api", Quota::per_minute(1));
    let layer = RateLimitLayer::builder().rule(rule).store(Database::new().store()).build();
    let handle = layer.unwrap().handle();
    handle.limiter("api").unwrap().block("192.0.2.1", 60 * MINUTE).await.unwrap();
    let (blocked, ()) = join(handle.blocked(9), advance(MINUTE)).await;
    assert_eq!(blocked.unwrap().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_pause_of_the_process_fails_no_flush() {
    let database = Database::new();
    let limiter = hundred(database.store());
    database.data().troubles.extend([Trouble::Paused; 2]);
    limiter.charge("ann", 1);
    assert_eq!(limiter.flush().await, Ok(()));
    assert!(database.data().troubles.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_value_that_is_not_ours_is_left_alone_and_spoils_no_other_key() {
    let database = Database::new();
    _ = hundred(database.store()).check("ann").await.unwrap();
    let key = database.keys().remove(0);
    let ours = database.data().rows[&key].0.value.clone();
    let newer = [&[2], &ours[1..]].concat();
    for value in (0..ours.len()).map(|length| ours[..length].to_vec()).chain([newer]) {
        database.data().rows.get_mut(&key).unwrap().0.value = value.clone();
        let limiter = hundred(database.store());
        let reasons =
            join_all([reason(&limiter, "ann"), reason(&limiter, &format!("bob {}", value.len()))])
                .await;
        assert_eq!(reasons, [Some(Reason::StoreUnavailable), None], "{value:?}");
        assert_eq!(database.data().rows[&key].0.value, value);
    }
}

#[tokio::test(start_paused = true)]
async fn expired_keys_are_removed_as_fast_as_new_ones_come() {
    let database = Database::new();
    let limited = strict(database.store()).algorithm(Algorithm::FixedWindow);
    let limiter = limited.limit(Quota::per_second(5)).build().unwrap();
    for second in 0..20 {
        join_all((0..500).map(|n| limiter.check(second * 500 + n))).await;
        sleep(SECOND).await;
        assert!(database.keys().len() <= 2_000, "{}", database.keys().len());
    }
    sleep(MINUTE).await;
    assert_eq!(database.keys().len(), 0);
}

#[tokio::test(start_paused = true)]
async fn nodes_count_each_other_only_when_asked_and_forget_one_that_stops() {
    let database = Database::new();
    let mut stores = vec![database.store(), database.store(), database.store()];
    sleep(10 * SECOND).await;
    assert!(database.keys().is_empty());
    for count in [3, 2] {
        for _ in 0..40 {
            stores.iter().for_each(|store| _ = store.nodes());
            sleep(SECOND).await;
        }
        assert_eq!(stores.pop().unwrap().nodes(), count);
    }
}

#[test]
fn an_option_that_cannot_work_is_an_error() {
    let builder = || BackendStore::builder(Database(Arc::default(), Instant::now()));
    for (builder, field) in [
        (builder().prefix("two words"), "`prefix`"),
        (builder().prefix("p".repeat(65)), "`prefix`"),
        (builder().deadline(Duration::ZERO), "`deadline`"),
        (builder().max_queue(0), "`max_queue`"),
    ] {
        assert!(builder.open().unwrap_err().to_string().starts_with(field));
    }
}
