//! The lock that an in-flight limit of 1 gives through `Limiter`.

use std::{pin::pin, time::Duration};

use tower_quota::{Limiter, ManualClock, OnStoreError, Permit, Reason, RedisStore};

use crate::{
    rig::{Metrics, SECOND, poll, store},
    support::{
        eventually,
        redis::{Redis, Sentinels},
    },
};

/// A node that goes by `own`, on a Redis that goes by `shared`.
fn node(redis: &Redis, shared: &ManualClock, own: &ManualClock) -> Limiter {
    let lock = Limiter::builder("r").in_flight(1).clock(own.clone());
    lock.store(store(redis, Some(shared))).build().unwrap()
}

/// Lets a second pass, and any renewal that is then due be answered.
async fn tick(clock: &ManualClock, holder: &Limiter) {
    clock.advance(SECOND);
    for _ in 0..2 {
        holder.peek("job").await;
    }
}

async fn take(lock: &Limiter) -> Permit {
    let mut permit = None;
    eventually("the lock", async || {
        permit = lock.check("job").await.ok();
        permit.is_some()
    })
    .await;
    permit.unwrap()
}

#[tokio::test]
async fn in_memory_it_is_waited_for_with_a_timeout_and_its_fence_rises() {
    let clock = ManualClock::new();
    let lock = Limiter::builder("r").in_flight(1).clock(clock.clone()).build().unwrap();
    let holder = lock.check("job").await.unwrap();
    let (mut brief, mut patient) = (pin!(lock.wait_for("job", 1, SECOND)), pin!(lock.wait("job")));
    assert!(poll(&mut brief).await.is_none() && poll(&mut patient).await.is_none());
    clock.advance(3_600 * SECOND);
    assert_eq!(brief.await.unwrap_err().reason(), Reason::InFlight);
    assert!(!holder.is_lost() && poll(&mut patient).await.is_none());

    let mut fence = holder.fence();
    assert!(fence > 0);
    drop(holder);
    assert!(patient.await.unwrap().fence() > fence);
    for pause in [0, 0, 1, 0, 100_000] {
        clock.advance(pause * SECOND);
        let next = lock.check("job").await.unwrap().fence();
        assert!(next > std::mem::replace(&mut fence, next));
    }
}

#[tokio::test]
async fn a_live_holder_keeps_it_and_a_waiter_on_another_node_gets_it_next() {
    let (redis, clock) = (Redis::start(), ManualClock::new());
    let (one, other) = (node(&redis, &clock, &clock), node(&redis, &clock, &clock));
    let holder = one.check("job").await.unwrap();
    let wait = |timeout| {
        let other = other.clone();
        tokio::spawn(async move { other.wait_for("job", 1, timeout).await })
    };
    let (brief, patient) = (wait(5 * SECOND), wait(Duration::MAX));
    for _ in 0..40 {
        tick(&clock, &one).await;
        assert_eq!(other.check("job").await.unwrap_err().reason(), Reason::InFlight);
    }
    assert!(!holder.is_lost());
    assert_eq!(brief.await.unwrap().unwrap_err().reason(), Reason::InFlight);

    let fence = holder.fence();
    drop(holder);
    eventually("the waiter", async || {
        clock.advance(SECOND / 20);
        patient.is_finished()
    })
    .await;
    assert!(patient.await.unwrap().unwrap().fence() > fence);
}

#[tokio::test]
async fn a_holder_whose_lease_ran_out_learns_so_and_cannot_free_its_successor() {
    let metrics = Metrics::new();
    let _recording = metrics.record();
    let (redis, world, paused) = (Redis::start(), ManualClock::new(), ManualClock::new());
    let (one, other) = (node(&redis, &world, &paused), node(&redis, &world, &world));
    let stale = one.check("job").await.unwrap();
    world.advance(10 * SECOND);
    let successor = other.check("job").await.unwrap();
    assert!(successor.fence() > stale.fence());

    // Its own clock has hardly moved, so only the renewal can tell it.
    paused.advance(2 * SECOND);
    stale.lost().await;
    assert!(stale.is_lost() && !successor.is_lost());
    drop(stale);
    assert_eq!(one.check("job").await.unwrap_err().reason(), Reason::InFlight);
    assert_eq!(metrics.get("slots_lost_total"), 1.0);
    drop(successor);
    _ = take(&one).await;
}

#[tokio::test]
async fn a_holder_that_drops_the_lock_as_soon_as_it_is_lost_is_counted() {
    let metrics = Metrics::new();
    let _recording = metrics.record();
    let (redis, clock) = (Redis::start(), ManualClock::new());
    let holder = node(&redis, &clock, &clock).check("job").await.unwrap();
    clock.advance(10 * SECOND);
    assert!(holder.is_lost());
    drop(holder);
    assert_eq!(metrics.get("slots_lost_total"), 1.0);
}

#[tokio::test]
async fn a_holder_that_is_cut_off_gives_up_before_redis_would_let_another_in() {
    let (redis, clock) = (Redis::start(), ManualClock::new());
    let (one, other) = (node(&redis, &clock, &clock), node(&redis, &clock, &clock));
    let holder = one.check("job").await.unwrap();
    let mut lost = pin!(holder.lost());
    redis.process.freeze();
    clock.advance(6 * SECOND);
    assert!(poll(&mut lost).await.is_none());
    clock.advance(SECOND);
    assert!(poll(&mut lost).await.is_some());
    redis.process.thaw();
    assert!(other.check("job").await.is_err());
    tick(&clock, &one).await;
    assert!(holder.is_lost(), "a late renewal brought it back");
}

#[tokio::test]
async fn neither_a_reset_nor_a_charge_frees_or_takes_it() {
    let (redis, clock) = (Redis::start(), ManualClock::new());
    for lock in [node(&redis, &clock, &clock), Limiter::builder("r").in_flight(1).build().unwrap()]
    {
        lock.charge("job", 1);
        let _holder = lock.check("job").await.unwrap();
        lock.reset("job").await.unwrap();
        assert!(lock.check("job").await.is_err());
    }
}

#[tokio::test]
async fn a_restart_loses_the_lock_and_the_fence_still_rises() {
    let (mut redis, clock) = (Redis::start(), ManualClock::new());
    let node =
        || Limiter::builder("r").in_flight(1).clock(clock.clone()).store(store(&redis, None));
    let (one, other) = (node().build().unwrap(), node().build().unwrap());
    let mut fence = 0;
    for _ in 0..20 {
        let next = take(&one).await.fence();
        assert!(next > std::mem::replace(&mut fence, next));
    }
    let holder = take(&one).await;
    redis.restart();
    let successor = take(&other).await;
    assert!(successor.fence() > holder.fence() && !holder.is_lost(), "for now, both hold it");
    eventually("the first node to be back", async || one.reset("other").await.is_ok()).await;
    clock.advance(2 * SECOND);
    holder.lost().await;
}

#[tokio::test]
async fn a_failover_to_a_replica_that_lags_grants_it_twice_with_a_higher_fence() {
    let (mut group, clock) = (Sentinels::start(), ManualClock::new());
    let node = || {
        let store = RedisStore::builder(group.url()).deadline(2 * SECOND).open().unwrap();
        Limiter::builder("r").in_flight(1).clock(clock.clone()).store(store).build().unwrap()
    };
    let (lock, other) = (node(), node());

    eventually("the primary", async || lock.try_peek("job").await.is_ok()).await;
    group.primary.run::<()>(&["SET", "replicated", ""]);
    eventually("the replica", async || group.replica.run::<u32>(&["DBSIZE"]) > 0).await;
    group.replica.process.freeze();
    group.primary.run::<()>(&["CLIENT", "KILL", "TYPE", "replica"]);
    let holder = take(&lock).await;
    group.primary.process.kill();
    group.replica.process.thaw();

    let successor = take(&other).await;
    // The holder has neither released it nor run out of time. It may already know, since it renews as soon as it
    // reaches the new primary.
    assert!(successor.fence() > holder.fence());
    clock.advance(2 * SECOND);
    eventually("the first holder to learn of it", async || holder.is_lost()).await;
    assert!(!successor.is_lost());
}

#[tokio::test]
async fn without_redis_it_is_denied_unless_the_policy_says_otherwise() {
    let mut redis = Redis::start();
    redis.process.kill();
    let lock = || {
        let store = RedisStore::open(redis.url()).unwrap();
        Limiter::builder("r").in_flight(1).store(store)
    };
    let refusal = lock().build().unwrap().wait("job").await.unwrap_err();
    assert_eq!(refusal.reason(), Reason::StoreUnavailable);

    let local = lock().on_store_error(OnStoreError::Local).build().unwrap();
    let holder = local.check("job").await.unwrap();
    assert_eq!(holder.fence(), 0);
    assert!(local.check("job").await.is_err());
    drop(holder);
    assert!(local.check("job").await.is_ok());
}
