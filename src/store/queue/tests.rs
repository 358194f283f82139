//! The queue in front of a model of a pipelined server, on paused time.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, sleep_until},
};

use super::{
    fault::Fault,
    handle::Queue,
    job::Job,
    runtime::RuntimeBinding,
    transport::{Options, Transport},
};
use crate::{
    algorithm::{Action, Kind, OpResult, Operation, Params},
    key::Key,
    store::{
        answer::{Answer, Reply, StoreError},
        charge::{Charge, Outcome, Progress, Target},
        namespace::Namespace,
        status::StoreStatus,
    },
    table::Id,
};

const MS: Duration = Duration::from_millis(1);

/// Runs one call at a time, in the order in which they arrive.
struct Server {
    round_trip: Duration,
    per_charge: Duration,
    busy_until: Instant,

    connections: usize,
    /// The key and the cost of each charge that it has run.
    ran: Vec<(Key, u64)>,
}

#[derive(Clone)]
struct Link(Arc<Mutex<Server>>);

impl Link {
    async fn call(&self, charges: usize) {
        let answered = {
            let server = &mut *self.0.lock();
            let start = server.busy_until.max(Instant::now() + server.round_trip / 2);
            server.busy_until = start + server.per_charge * charges as u32;
            server.busy_until + server.round_trip / 2
        };
        sleep_until(answered).await;
    }

    fn stall(&self, time: Duration) {
        self.0.lock().busy_until = Instant::now() + time;
    }
}

impl Transport for Link {
    type Connection = ();

    async fn connect(&self) -> Result<(), Fault> {
        self.0.lock().connections += 1;
        Ok(())
    }

    async fn run(&self, (): &(), jobs: &mut Vec<Job>) -> Result<(), Fault> {
        jobs.iter_mut().for_each(|job| job.set_may_have_run(true));
        let charges = || jobs.iter().flat_map(Job::charges);
        self.0.lock().ran.extend(charges().map(|charge| (charge.key().clone(), charge.cost())));
        self.call(charges().count()).await;
        let result = OpResult { allowed: true, ..OpResult::default() };
        let reply = || Ok(Reply { result, snapshot: None, times: 1, ..Reply::default() });
        jobs.iter_mut().for_each(|job| job.finish(job.charges().iter().map(|_| reply()).collect()));
        Ok(())
    }

    async fn probe(&self, (): &()) -> Result<(), Fault> {
        self.call(0).await;
        Ok(())
    }

    async fn heartbeat(&self, (): &(), _: &str) -> Result<Option<u32>, Fault> {
        self.call(0).await;
        Ok(Some(1))
    }
}

#[derive(Clone)]
struct Rig {
    link: Link,
    queue: Arc<Queue>,
    status: StoreStatus,
}

impl Rig {
    fn new(round_trip_ms: u32, micros_per_charge: u64) -> Self {
        Self::with_max_queue(round_trip_ms, micros_per_charge, Options::MAX_QUEUE)
    }

    fn with_max_queue(round_trip_ms: u32, micros_per_charge: u64, max_queue: usize) -> Self {
        let link = Link(Arc::new(Mutex::new(Server {
            round_trip: round_trip_ms * MS,
            per_charge: Duration::from_micros(micros_per_charge),
            busy_until: Instant::now(),

            connections: 0,
            ran: Vec::new(),
        })));
        let options = Options {
            product: "the model",
            server: "model".into(),
            deadline: 100 * MS,
            max_queue,
            batch_size: 128,
            max_batches: 128,
        };
        let status = StoreStatus::default();
        let queue = Queue::new(link.clone(), options, status.clone(), RuntimeBinding::new()).into();
        Self { link, queue, status }
    }

    async fn check(&self, key: impl Into<Key>) -> Result<Answer, StoreError> {
        self.queue.charge(vec![charge(key, 1)]).await[0]
    }

    /// `callers` check one key after another for `time`. Returns how many checks were decided, and how many not.
    async fn load(&self, callers: u32, time: Duration, key: fn(u32) -> u32) -> (usize, usize) {
        let end = Instant::now() + time;
        let caller = move |rig: Self, key| async move {
            let (mut decided, mut failed) = (0, 0);
            while Instant::now() < end {
                if rig.check(key).await.is_ok() {
                    decided += 1;
                } else {
                    failed += 1;
                    sleep(MS).await;
                }
            }
            (decided, failed)
        };
        let callers: JoinSet<_> = (0..callers).map(|n| caller(self.clone(), key(n))).collect();
        callers.join_all().await.iter().fold((0, 0), |sum, one| (sum.0 + one.0, sum.1 + one.1))
    }

    fn ran(&self) -> Vec<(Key, u64)> {
        self.link.0.lock().ran.clone()
    }
}

fn charge(key: impl Into<Key>, cost: u64) -> Charge {
    let (key, operation) =
        (key.into(), Operation::new(Params::new(Kind::Token, 1, 1), Action::Take, cost));
    let progress = Progress::new(Target { id: Id::of(&key), key, shard: None }, operation);
    Charge::new(Arc::new(Namespace::new("api", Kind::Token, "ip")), progress)
}

fn tracked(key: &str) -> (Charge, Arc<Progress>) {
    let charge = charge(key, 1);
    (charge.clone(), charge.progress().clone())
}

#[tokio::test(start_paused = true)]
async fn three_thousand_callers_are_all_decided_at_any_distance_from_a_cold_start() {
    for round_trip in [5, 20, 60, 80] {
        let (decided, failed) =
            Rig::new(round_trip, 3).load(3_000, 3 * round_trip * MS, |n| n).await;
        assert!(decided >= 3_000 && failed == 0, "{round_trip} ms: {decided}, {failed}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_flood_that_saturates_the_server_leaves_a_bystander_decided() {
    for round_trip in [1, 20, 60] {
        // The server decides 20,000 charges a second, so the flood's would take 150 ms.
        let rig = Rig::new(round_trip, 50);
        let bystander = async {
            // The window has to meet the server's limit once before it knows it.
            sleep(300 * MS).await;
            rig.load(1, 1_500 * MS, |_| 1).await
        };
        let (flood, bystander) = tokio::join!(rig.load(3_000, 2_000 * MS, |_| 0), bystander);
        assert!(bystander.0 > 10 && bystander.1 == 0, "{round_trip} ms: {bystander:?}");
        let wasted = rig.ran().len() - flood.0 - bystander.0;
        assert!(flood.0 > 25_000 && wasted < flood.0 / 5, "{round_trip} ms: {flood:?}, {wasted}");
        assert_eq!(rig.link.0.lock().connections, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_late_answer_is_recorded_and_the_store_is_back_with_it() {
    let rig = Rig::new(2, 0);
    rig.check("ann").await.unwrap();
    rig.link.stall(150 * MS);
    let ((late, progress), start) = (tracked("ann"), Instant::now());
    assert_eq!(rig.queue.charge(vec![late]).await[0].unwrap_err(), StoreError::Timeout);
    assert_eq!(start.elapsed(), 100 * MS);
    assert_eq!(rig.check("bob").await.unwrap_err(), StoreError::Unavailable);
    assert!(progress.outcome().is_none());
    rig.status.changed().await;
    assert!(start.elapsed() < 160 * MS);
    assert!(matches!(progress.outcome(), Some(Outcome::Spent(_))));
    rig.check("bob").await.unwrap();
    assert_eq!((rig.link.0.lock().connections, rig.status.interruptions()), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn a_sent_charge_is_unknown_and_an_unsent_one_did_not_run_however_they_end() {
    for drop_queue in [false, true] {
        let rig = Rig::new(2, 0);
        rig.check("ann").await.unwrap();
        rig.link.stall(60_000 * MS);
        let ((sent, sent_progress), (unsent, unsent_progress)) = (tracked("ann"), tracked("bob"));
        rig.queue.settle(sent);
        sleep(4_900 * MS).await;
        rig.queue.settle(unsent);
        assert!(
            sent_progress.outcome().is_none()
                && matches!(unsent_progress.outcome(), Some(Outcome::NotRun))
        );
        let _kept = (!drop_queue).then_some(rig);
        sleep(if drop_queue { MS } else { 200 * MS }).await;
        assert!(matches!(sent_progress.outcome(), Some(Outcome::InDoubt)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_link_slower_than_the_deadline_keeps_the_breaker_open() {
    let rig = Rig::new(150, 0);
    assert_eq!(rig.load(1, 2_000 * MS, |n| n).await.0, 0);
    assert_eq!(rig.ran().len(), 1);
    rig.link.0.lock().round_trip = 80 * MS;
    sleep(300 * MS).await;
    rig.check("ann").await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn settlements_do_not_starve_checks_and_each_key_keeps_its_order() {
    let rig = Rig::new(2, 1);
    (0..50_000).for_each(|key| rig.queue.settle(charge(key, 1)));
    rig.queue.settle(charge("ann", 1));
    rig.queue.settle(charge("bob", 2));
    let both = rig.queue.charge(vec![charge("ann", 3), charge("bob", 4)]);
    rig.queue.settle(charge("ann", 5));
    assert!(both.await.iter().all(Result::is_ok));
    sleep(1_000 * MS).await;
    let ran = rig.ran();
    let named =
        ran[..128].iter().filter(|(key, _)| [Key::from("ann"), Key::from("bob")].contains(key));
    assert_eq!(named.map(|(_, cost)| *cost).collect::<Vec<_>>(), [1, 2, 3, 4, 5]);
    assert_eq!(ran.len(), 50_005);
}

#[tokio::test(start_paused = true)]
async fn a_full_queue_refuses_the_client_that_filled_it() {
    let rig = Rig::with_max_queue(2, 0, 100);
    let flood = rig.load(500, MS / 2, |_| 0);
    let bystander = rig.load(1, MS / 2, |_| 1);
    assert_eq!(tokio::join!(biased; flood, bystander), ((99, 401), (1, 0)));
}

#[tokio::test(start_paused = true)]
async fn a_check_whose_caller_has_left_is_not_sent() {
    let rig = Rig::new(2, 0);
    let (left, progress) = tracked("ann");
    drop(rig.queue.charge(vec![left]));
    rig.check("bob").await.unwrap();
    assert_eq!(rig.ran(), [("bob".into(), 1)]);
    assert!(matches!(progress.outcome(), Some(Outcome::NotRun)));
}

#[tokio::test(start_paused = true)]
async fn each_break_in_the_calls_is_one_interruption() {
    let rig = Rig::new(2, 0);
    rig.load(1, 1_100 * MS, |n| n).await;
    for expected in 1..=2 {
        rig.link.stall(150 * MS);
        rig.check("ann").await.unwrap_err();
        sleep(100 * MS).await;
        rig.check("ann").await.unwrap();
        assert_eq!(rig.status.interruptions(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn an_answer_replaces_a_timeout_that_its_caller_has_not_read() {
    let rig = Rig::new(1, 0);
    assert!(rig.check("ann").await.is_ok());
    rig.link.stall(150 * MS);
    let unread = rig.queue.charge(vec![charge("ann", 1)]);
    assert_eq!(rig.check("bob").await.err(), Some(StoreError::Timeout));
    sleep(100 * MS).await;
    assert!(unread.await[0].is_ok());
}
