//! The lock on two Redis servers and PostgreSQL, while they and its holders fail.

use std::{
    cell::Cell,
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures_util::{
    FutureExt,
    future::{join, join_all},
};
use tokio::time::sleep;
use tower_quota::{
    Charge, Charging, Limiter, ManualClock, MemoryStore, Permit, QuorumStore, Quota, Reason, Store,
    StoreOptions,
};

use crate::{
    child::{self, Child},
    common::*,
    support::{
        eventually,
        redis::{Proxy, Redis},
        stores::{Kind, PATIENT, Rig},
    },
};

fn lock(members: impl IntoIterator<Item = Arc<dyn Store>>) -> Limiter {
    strict(QuorumStore::new(members).unwrap()).in_flight(1).build().unwrap()
}

fn open(url: &str) -> Arc<dyn Store> {
    StoreOptions::new().deadline(PATIENT).open(url).unwrap()
}

fn servers() -> [Rig; 3] {
    [Kind::Redis, Kind::Redis, Kind::Postgres].map(Rig::start)
}

fn node(servers: &[Rig]) -> Limiter {
    lock(servers.iter().map(|server| open(&server.url())))
}

/// Waits for the lock, also while members are being reconnected to.
async fn take(node: &Limiter) -> Permit {
    let mut permit = None;
    eventually("the lock", async || {
        permit = node.check("job").await.ok();
        permit.is_some()
    })
    .await;
    permit.unwrap()
}

/// Waits until `node` is told that another has the lock. It must not get it meanwhile.
async fn is_kept_out(node: &Limiter) {
    eventually("a refusal", async || reason(node, "job").await.unwrap() == Reason::InFlight).await;
}

/// Whether this server alone has a holder.
async fn holds(server: &Rig) -> bool {
    let alone = strict(open(&server.url())).in_flight(1).build().unwrap();
    alone.peek("job").await.remaining() == 0
}

/// Restarting a server blocks this thread, so renewals need another.
#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn the_lock_outlives_each_member_and_is_refused_without_a_majority() {
    let mut servers = servers();
    let (one, other) = (node(&servers), node(&servers));
    let mut permit = take(&one).await;
    for server in &mut servers {
        server.stop();
        is_kept_out(&other).await;
        let fence = permit.fence();
        drop(permit);
        permit = take(&one).await;
        assert!(permit.fence() > fence);
        // A renewal confirms the lock on the member that has come back.
        server.restart_empty();
        eventually("the member to know the holder", async || holds(server).await).await;
        assert!(!permit.is_lost());
    }
    servers[0].stop();
    servers[2].stop();
    assert_eq!(reason(&other, "another job").await, Some(Reason::StoreUnavailable));
    tokio::time::timeout(MINUTE, permit.lost()).await.unwrap();
}

#[tokio::test]
async fn a_lock_on_a_bare_majority_stays_taken_when_one_of_those_restarts_empty() {
    let mut servers = servers();
    servers[0].stop();
    // Every clock stands still, so no slot expires and no renewal mends what the members know.
    let quorum = QuorumStore::new(servers.iter().map(Rig::store)).unwrap();
    let holder = strict(quorum).in_flight(1).clock(ManualClock::new()).build().unwrap();
    let _permit = take(&holder).await;
    servers[0].restart_empty();
    servers[1].restart_empty();
    is_kept_out(&lock(servers.iter().map(Rig::store))).await;
}

#[tokio::test]
async fn a_failover_to_a_replica_that_never_heard_of_the_holder_lets_nobody_in() {
    let (mut primary, others) = (Redis::start(), [Kind::Redis, Kind::Postgres].map(Rig::start));
    primary.run::<()>(&["CONFIG", "SET", "repl-diskless-sync-delay", "0"]);
    let (address, replication) = (Proxy::to(primary.port), Proxy::to(primary.port));
    let replica = Redis::with_config(&format!("replicaof 127.0.0.1 {}", replication.port), &[]);
    let node = || lock([address.url(), others[0].url(), others[1].url()].map(|url| open(&url)));
    let (one, other) = (node(), node());
    other.peek("job").await;
    primary.run::<()>(&["SET", "replicated", ""]);
    eventually("the replica", async || replica.run::<u64>(&["DBSIZE"]) > 0).await;

    replication.cut();
    let permit = take(&one).await;
    primary.process.kill();
    replica.run::<()>(&["REPLICAOF", "NO", "ONE"]);
    address.redirect(replica.port);
    for _ in 0..20 {
        is_kept_out(&other).await;
        sleep(SECOND / 10).await;
    }
    assert!(!permit.is_lost());
    let fence = permit.fence();
    drop(permit);
    assert!(take(&other).await.fence() > fence);
}

#[tokio::test]
async fn a_frozen_holder_loses_the_lock_and_knows_as_it_wakes() {
    if let Some(urls) = child::argument() {
        let node = lock(urls.split(' ').map(open));
        let permit = take(&node).await;
        child::say(permit.fence());
        permit.lost().await;
        drop(permit);
        node.flush().await.unwrap();
        return child::say("lost");
    }
    let servers = servers();
    let mut holder = Child::spawn("", &servers.each_ref().map(Rig::url).join(" "));
    let fence: u64 = holder.hear().await.unwrap().parse().unwrap();
    let next = node(&servers);
    is_kept_out(&next).await;
    holder.process.freeze();
    let permit = take(&next).await;
    assert!(permit.fence() > fence);
    holder.process.thaw();
    assert_eq!(holder.hear().await.unwrap(), "lost");
    // The former holder's release has done nothing to this one.
    is_kept_out(&node(&servers)).await;
}

#[tokio::test]
async fn a_member_an_hour_ahead_frees_no_lock_and_lowers_no_fencing_number() {
    let mut servers = servers();
    let clock = servers[0].clock.clone();
    clock.set(SystemTime::now());
    let node = |servers: &[Rig; 3]| {
        lock([servers[0].store(), open(&servers[1].url()), open(&servers[2].url())])
    };
    let (one, other) = (node(&servers), node(&servers));
    let permit = take(&one).await;
    // To that member, the holder's slot has now expired.
    clock.advance(60 * MINUTE);
    is_kept_out(&other).await;
    let first = permit.fence();
    drop(permit);
    let ahead = take(&other).await.fence();
    assert!(ahead > first + 3_000_000_000);

    servers[0].stop();
    servers[1].restart_empty();
    assert!(take(&one).await.fence() > ahead);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn holders_never_overlap_while_members_are_killed_frozen_and_emptied() {
    let mut servers = servers();
    let member = |server: &Rig| server.store_in_real_time(SECOND / 2);
    let nodes = [(); 4].map(|()| lock(servers.iter().map(member)));
    let (held, fence, turns, done) =
        (Cell::new(false), Cell::new(0), Cell::new(0), Cell::new(false));
    let contenders = join_all(nodes.iter().map(async |node| {
        while !done.get() {
            if let Ok(permit) = node.check("job").await {
                assert!(!held.replace(true), "two holders");
                assert!(fence.replace(permit.fence()) < permit.fence());
                sleep(Duration::from_millis(5)).await;
                held.set(false);
                turns.set(turns.get() + 1);
            }
            sleep(Duration::from_millis(fastrand::u64(1..30))).await;
        }
    }));
    let faults = async {
        let goes_on = async || {
            let before = turns.get();
            eventually("more turns", async || turns.get() > before + 20).await;
        };
        goes_on().await;
        for server in &mut servers {
            server.stop();
            goes_on().await;
            server.restart_empty();
            goes_on().await;
            server.freeze();
            goes_on().await;
            server.thaw();
            goes_on().await;
        }
        done.set(true);
    };
    join(contenders, faults).await;
}

/// Three members on one clock that stands still, so that no slot expires.
fn in_memory() -> (Limiter, [Limiter; 3], ManualClock) {
    let clock = ManualClock::new();
    let members = [(); 3].map(|()| MemoryStore::with_clock(clock.clone()));
    let on =
        |store: Arc<dyn Store>| strict(store).in_flight(1).clock(clock.clone()).build().unwrap();
    let quorum = on(Arc::new(QuorumStore::new(members.clone()).unwrap()));
    (quorum, members.map(|member| on(Arc::new(member))), clock.clone())
}

#[tokio::test]
async fn a_failed_try_releases_what_it_took_and_a_minority_does_not_stand_in_the_way() {
    let (quorum, alone, _) = in_memory();
    let (_first, second) = (alone[0].check("job").await, alone[1].check("job").await);
    assert_eq!(reason(&quorum, "job").await, Some(Reason::InFlight));
    has_left(&alone[2], "job", 1).await;
    drop(second);
    has_left(&alone[1], "job", 1).await;
    assert_eq!(reason(&quorum, "job").await, None);
}

/// A member whose answers take a second to come back.
struct Distant(MemoryStore);

impl Store for Distant {
    fn charge(&self, charges: Vec<Charge>) -> Charging {
        let answers = self.0.charge(charges);
        Charging::Pending(Box::pin(sleep(SECOND).then(|()| answers)))
    }

    fn settle(&self, charge: Charge) {
        self.0.settle(charge);
    }
}

#[tokio::test(start_paused = true)]
async fn a_try_that_is_paused_for_half_the_ttl_fails_and_holds_nothing() {
    let members = [(); 3].map(|()| Distant(MemoryStore::with_clock(ManualClock::new())));
    let quorum = strict(QuorumStore::new(members).unwrap()).in_flight(1).build().unwrap();
    let mut attempt = Box::pin(reason(&quorum, "job"));
    assert!((&mut attempt).now_or_never().is_none());
    sleep(4 * SECOND).await;
    assert_eq!(attempt.await, Some(Reason::StoreUnavailable));
    assert_eq!(reason(&quorum, "job").await, None);
}

#[tokio::test]
async fn a_block_holds_the_lock_back() {
    let (quorum, _, clock) = in_memory();
    quorum.block("job", MINUTE).await.unwrap();
    let refusal = quorum.check("job").await.unwrap_err();
    assert_eq!((refusal.reason(), refusal.retry_after()), (Reason::Blocked, Some(MINUTE)));
    clock.advance(MINUTE);
    assert_eq!(reason(&quorum, "job").await, None);
}

#[tokio::test]
async fn a_member_that_was_away_is_told_of_the_release_and_a_dropped_try_holds_nothing() {
    let mut servers = [(); 3].map(|()| Rig::start(Kind::Sqlite));
    // The members' clocks stand still, so only a release frees a slot.
    let quorum = lock(servers.iter().map(Rig::store));
    let permit = take(&quorum).await;
    servers[2].stop();
    drop(permit);
    assert_eq!(quorum.check("another job").await.unwrap().remaining(), 0);
    servers[2].restart();
    let alone =
        servers.each_ref().map(|server| strict(server.store()).in_flight(1).build().unwrap());
    has_left(&alone[2], "job", 1).await;

    servers[2].freeze();
    let mut attempt = Box::pin(quorum.check("job"));
    assert!((&mut attempt).now_or_never().is_none());
    has_left(&alone[0], "job", 0).await;
    drop(attempt);
    servers[2].thaw();
    for member in &alone {
        has_left(member, "job", 1).await;
    }
}

#[tokio::test]
async fn a_member_that_hangs_fails_no_flush() {
    let servers = [(); 3].map(|()| Rig::start(Kind::Sqlite));
    let quorum = lock(servers.iter().map(Rig::store));
    let permit = take(&quorum).await;
    servers[2].freeze();
    drop(permit);
    assert_eq!(quorum.flush().await, Ok(()));
    for server in &servers[..2] {
        let alone = strict(server.store()).in_flight(1).build().unwrap();
        assert_eq!(alone.peek("job").await.remaining(), 1);
    }
}

#[tokio::test]
async fn other_rules_go_to_the_first_member() {
    let members = [(); 3].map(|()| MemoryStore::new());
    let daily = |store: Arc<dyn Store>| strict(store).limit(Quota::per_month(5)).build().unwrap();
    assert_eq!(
        admitted(&daily(Arc::new(QuorumStore::new(members.clone()).unwrap())), "ann", 9).await,
        5
    );
    let left = join_all(members.map(async |it| daily(Arc::new(it)).peek("ann").await.remaining()));
    assert_eq!(left.await, [0, 5, 5]);
}

#[test]
fn an_even_number_of_members_or_one_given_twice_is_an_error() {
    for count in [0, 2] {
        let error = QuorumStore::new((0..count).map(|_| MemoryStore::new())).unwrap_err();
        assert!(error.to_string().contains("odd number"), "{error}");
    }
    let members = [1, 2, 1].map(|port| open(&format!("postgres://127.0.0.1:{port}/shop")));
    assert!(QuorumStore::new(members).unwrap_err().to_string().contains("given twice"));
}
