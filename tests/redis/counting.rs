//! What a healthy Redis admits.

use std::{
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    time::Duration,
};

use futures_util::future::{join, join_all};
use tower_quota::{Algorithm, Limiter, ManualClock, Quota, RateLimitLayer, Reason, Rule, Scope};

use crate::{
    common::*,
    support::{
        eventually,
        http::{CLIENT, passes},
        redis::Redis,
    },
};

#[tokio::test(flavor = "multi_thread")]
async fn nodes_at_once_admit_exactly_the_limit() {
    let rig = Rig::new();
    for algorithm in AT_ONCE {
        let nodes = (0..4).map(|_| {
            let node = rig.node(algorithm, Quota::per_minute(500));
            tokio::spawn(async move { admitted(&node, "ann", 400).await })
        });
        let total: usize = join_all(nodes).await.into_iter().map(Result::unwrap).sum();
        assert_eq!(total, 500, "{algorithm:?}");
    }
}

#[tokio::test]
async fn the_leaky_queues_of_several_nodes_empty_at_one_even_rate() {
    let rig = Rig::new();
    let nodes = [(); 3].map(|()| rig.node(Algorithm::LeakyBucket, Quota::per_second(1).burst(5)));
    let (passed, refused) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let callers = join_all(nodes.iter().cycle().take(30).map(async |node| {
        if node.check("ann").await.is_ok() { &passed } else { &refused }.fetch_add(1, SeqCst)
    }));
    let time = async {
        for turn in 1..=6 {
            eventually("one more to pass", async || passed.load(SeqCst) == turn).await;
            // Each node has read all its answers once it has had a later one.
            for _ in 0..2 {
                join_all(nodes.iter().map(reaches_store)).await;
            }
            assert_eq!(passed.load(SeqCst), turn);
            rig.clock.advance(SECOND);
        }
    };
    join(callers, time).await;
    assert_eq!((passed.into_inner(), refused.into_inner()), (6, 24));
}

#[tokio::test]
async fn rates_hold_to_a_thousandth() {
    let rig = Rig::new();
    for quota in [Quota::per_minute(40_000), Quota::per_minute(120_000), Quota::per_second(600)] {
        let (node, key) = (rig.node(Algorithm::TokenBucket, quota), quota.count().to_string());
        let each_step = ((quota.count()) as f64) * 0.7 / quota.period().as_secs_f64();
        _ = node.check_n(&key, quota.count()).await.unwrap();
        let mut total = 0;
        for _ in 0..5 {
            rig.clock.advance(Duration::from_millis(700));
            total += admitted(&node, &key, each_step as usize + 50).await;
        }
        assert!((total as f64 / (5.0 * each_step) - 1.0).abs() < 0.001, "{quota:?}: {total}");
    }
}

#[tokio::test]
async fn one_call_lowers_remaining_and_leaves_a_key_that_expires() {
    let redis = Redis::start();
    let limiter = strict("api", Quota::per_minute(1_000), &store(&redis.url())).build().unwrap();
    // The key lives for only a second, which is too short to be sure of reading its TTL.
    assert_eq!(limiter.check("ann").await.unwrap().remaining(), 999);
    eventually("the key to expire", async || keys(&redis).is_empty()).await;
    eventually("Redis to count it", async || redis.info("expired_keys").unwrap() == "1").await;
}

#[tokio::test]
async fn a_log_counts_each_call_of_one_microsecond() {
    let rig = Rig::new();
    let node = rig.node(Algorithm::SlidingLog, Quota::per_second(10));
    assert_eq!(admitted(&node, "together", 50).await, 10);
    let mut passed = 0;
    for _ in 0..50 {
        passed += admitted(&node, "in turn", 1).await;
    }
    assert_eq!(passed, 10);
}

#[tokio::test]
async fn rules_share_a_count_by_name_and_scope() {
    let redis = Redis::start();
    let layer = |name: &str, scope| {
        let rule = Rule::new(name, Quota::per_day(3)).scope(scope);
        RateLimitLayer::builder().rule(rule).store(store(&redis.url())).build().unwrap()
    };
    for _ in 0..2 {
        assert_eq!(passes(&layer("a", Scope::Node), CLIENT, 5).await, 3);
    }
    assert_eq!(keys(&redis), [""; 0]);
    assert_eq!(passes(&layer("a", Scope::Shared), CLIENT, 5).await, 3);
    assert_eq!(passes(&layer("b", Scope::Shared), CLIENT, 5).await, 3);
    assert_eq!(passes(&layer("a", Scope::Shared), CLIENT, 5).await, 0);
}

#[tokio::test]
async fn a_node_whose_clock_is_off_admits_no_more() {
    let rig = Rig::new();
    rig.clock.advance(55 * SECOND);
    for algorithm in AT_ONCE {
        let mut total = 0;
        for time in [rig.clock.now() - 10 * SECOND, rig.clock.now(), rig.clock.now() + 10 * SECOND]
        {
            let own = ManualClock::new();
            own.set(time);
            let node = rig.builder(algorithm, Quota::per_minute(10)).clock(own).build().unwrap();
            total += admitted(&node, "ann", 20).await + admitted(&node, "ann", 20).await;
        }
        assert_eq!(total, 10, "{algorithm:?}");
    }
}

#[tokio::test]
async fn a_refused_cost_leaves_room_for_a_smaller_one() {
    let rig = Rig::new();
    for algorithm in AT_ONCE {
        let node = rig.node(algorithm, Quota::per_minute(200));
        assert_eq!(node.check_n("ann", 100).await.unwrap().remaining(), 100);
        assert_eq!(node.check_n("ann", 150).await.unwrap_err().reason(), Reason::Exhausted);
        assert_eq!(node.check("ann").await.unwrap().remaining(), 99);
        assert_eq!(node.check_n("ann", 201).await.unwrap_err().reason(), Reason::Impossible);
    }
}

#[tokio::test]
async fn another_node_sees_a_refund_a_late_charge_and_a_reset() {
    let rig = Rig::new();
    for algorithm in AT_ONCE {
        let [one, other] = [(); 2].map(|()| rig.node(algorithm, Quota::per_minute(10)));
        let left = async || other.peek("ann").await.remaining();
        assert_eq!(left().await, 10);
        _ = one.check_n("ann", 3).await.unwrap();
        let permit = one.check_n("ann", 4).await.unwrap();
        assert_eq!((left().await, left().await), (3, 3), "{algorithm:?}");
        permit.refund();
        eventually("the refund", async || left().await == 7).await;
        one.charge("ann", 9);
        eventually("the charge", async || left().await == 0).await;
        one.reset("ann").await.unwrap();
        assert_eq!(admitted(&other, "ann", 20).await, 10, "{algorithm:?}");
    }
}

#[tokio::test]
async fn a_block_holds_on_every_node() {
    let rig = Rig::new();
    let [one, other] = [(); 2].map(|()| rig.node(Algorithm::TokenBucket, Quota::per_second(9)));
    one.block("ann", 60 * SECOND).await.unwrap();
    assert_eq!(reason(&other, "ann").await, Some(Reason::Blocked));
    rig.clock.advance(60 * SECOND);
    assert_eq!(reason(&other, "ann").await, None);
}

#[tokio::test]
async fn a_waiter_passes_when_its_turn_comes() {
    for algorithm in AT_ONCE.into_iter().chain([Algorithm::LeakyBucket]) {
        let rig = Rig::new();
        let [one, other] = [(); 2].map(|()| rig.node(algorithm, Quota::per_minute(1)));
        _ = one.check("ann").await.unwrap();
        let wait = one.wait_for("ann", 1, SECOND).await.unwrap_err().retry_after().unwrap();
        let waiter: Limiter = other.clone();
        let waiter = tokio::spawn(async move { waiter.wait("ann").await });
        reaches_store(&other).await;
        reaches_store(&other).await;
        rig.clock.advance(wait - SECOND);
        reaches_store(&other).await;
        assert!(!waiter.is_finished(), "{algorithm:?}");
        rig.clock.advance(SECOND);
        eventually("the turn", async || waiter.is_finished()).await;
        _ = waiter.await.unwrap().unwrap();
        assert!(one.wait_for("ann", 1, SECOND).await.is_err(), "{algorithm:?}");
    }
}

#[tokio::test]
async fn the_refund_of_a_log_entry_that_has_just_expired_frees_no_other() {
    let rig = Rig::new();
    let node = rig.node(Algorithm::SlidingLog, Quota::per_minute(2));
    let expired = node.check("ann").await.unwrap();
    rig.clock.advance(30 * SECOND);
    _ = node.check("ann").await.unwrap();
    rig.clock.advance(40 * SECOND);
    expired.refund();
    assert_eq!(node.peek("ann").await.remaining(), 1);
}
