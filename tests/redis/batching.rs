//! How few calls reach Redis: batches, merging and the cache.

use futures_util::future::join_all;
use tower_quota::{Algorithm, Key, OnStoreError, Quota, RateLimitLayer, Reason, Rule, extract};

use crate::{
    common::*,
    support::{
        http::{CLIENT, passes},
        redis::Redis,
    },
};

/// The script calls that `work` causes.
async fn calls(rig: &Rig, work: impl Future) -> u64 {
    let scripts = || rig.redis.calls("eval") + rig.redis.calls("evalsha");
    let before = scripts();
    work.await;
    scripts() - before
}

#[tokio::test]
async fn checks_that_arrive_together_share_calls() {
    let rig = Rig::new();
    let node = rig.node(Algorithm::TokenBucket, Quota::per_minute(5));
    reaches_store(&node).await;
    let checks = join_all((0..1_000).map(async |key| node.check(key).await.unwrap()));
    let calls = calls(&rig, checks).await;
    // A batch is bounded too.
    assert!((8..=30).contains(&calls), "{calls}");
    assert_eq!(keys(&rig.redis).len(), 1_001);
}

#[tokio::test]
async fn checks_on_one_key_merge_and_each_gets_its_own_answer() {
    let rig = Rig::new();
    for algorithm in AT_ONCE {
        let node = rig.node(algorithm, Quota::per_minute(20));
        reaches_store(&node).await;
        let checks = async {
            let answers = join_all((0..25).map(|_| node.check("ann"))).await;
            let left: Vec<_> = answers.iter().flatten().map(|permit| permit.remaining()).collect();
            assert_eq!(left, (0..20).rev().collect::<Vec<_>>(), "{algorithm:?}");
            assert!(answers[20..].iter().all(|a| a.as_ref().unwrap_err().retry_after().is_some()));
        };
        let changes =
            || rig.redis.info("rdb_changes_since_last_save").unwrap().parse::<u64>().unwrap();
        let before = changes();
        assert_eq!(calls(&rig, checks).await, 1, "{algorithm:?}");
        // A log has an entry for each charge, so only the others are written once.
        assert!(changes() - before == 1 || algorithm == Algorithm::SlidingLog, "{algorithm:?}");
    }
}

#[tokio::test]
async fn merging_keeps_the_order_of_different_costs() {
    let rig = Rig::new();
    let node = rig.node(Algorithm::TokenBucket, Quota::per_minute(10));
    let answers = join_all([4, 1, 4, 4, 1, 1].map(|cost| node.check_n("ann", cost))).await;
    let passed: Vec<_> = answers.iter().map(Result::is_ok).collect();
    assert_eq!(passed, [true, true, true, false, true, false]);
}

#[tokio::test]
async fn three_rules_take_one_round_trip_and_a_refusal_costs_nothing() {
    let rig = Rig::new();
    let layer = RateLimitLayer::builder()
        .rule(Rule::new("second", Quota::per_second(10)))
        .rule(Rule::new("hour", Quota::per_hour(4)).algorithm(Algorithm::SlidingLog))
        .rule(Rule::new("all", Quota::per_day(100)).key(extract::global()))
        .store(rig.store())
        .clock(rig.clock.clone())
        .build()
        .unwrap();
    // Until the store has met its server, it does not know that one call may hold all three keys.
    reaches_store(&layer.handle().limiter("second").unwrap()).await;
    let five = async { assert_eq!(passes(&layer, CLIENT, 5).await, 4) };
    assert_eq!(calls(&rig, five).await, 5);
    assert_eq!(layer.handle().limiter("all").unwrap().peek(Key::GLOBAL).await.remaining(), 96);
}

#[tokio::test]
async fn a_refused_key_asks_again_once_a_second_and_so_sees_a_reset() {
    let rig = Rig::new();
    for algorithm in AT_ONCE {
        let [node, other] = [(); 2].map(|()| rig.node(algorithm, Quota::per_day(2)));
        assert_eq!(admitted(&node, "ann", 3).await, 2);
        let flood = async || assert_eq!(admitted(&node, "ann", 500).await, 0);
        assert_eq!(calls(&rig, flood()).await, 0, "{algorithm:?}");
        rig.clock.advance(SECOND);
        assert_eq!(calls(&rig, flood()).await, 1, "{algorithm:?}");
        other.reset("ann").await.unwrap();
        rig.clock.advance(SECOND);
        assert_eq!(admitted(&node, "ann", 1).await + admitted(&node, "ann", 5).await, 2);
        // The next algorithm would take over this one's usage.
        rig.redis.run::<()>(&["FLUSHALL"]);
    }
}

#[tokio::test]
async fn the_cache_refuses_no_longer_than_redis_would() {
    let rig = Rig::new();
    for algorithm in AT_ONCE {
        let node = rig.node(algorithm, Quota::per_second(10));
        rig.clock.advance(SECOND / 4);
        assert_eq!(admitted(&node, "ann", 11).await, 10);
        rig.clock.advance(node.check("ann").await.unwrap_err().retry_after().unwrap());
        assert_eq!(reason(&node, "ann").await, None, "{algorithm:?}");
    }
}

#[tokio::test]
async fn the_cache_yields_to_a_refund_and_to_a_larger_plan() {
    let rig = Rig::new();
    for algorithm in AT_ONCE {
        let builder = rig.builder(algorithm, Quota::per_hour(1));
        let node = builder.plans([("pro", Quota::per_hour(3))]).build().unwrap();
        let permit = node.check("ann").await.unwrap();
        assert_eq!(reason(&node, "ann").await, Some(Reason::Exhausted));
        permit.refund();
        assert_eq!(admitted(&node, "ann", 2).await, 1, "{algorithm:?}");
        assert_eq!(admitted(&node.with_plan("pro"), "ann", 5).await, 2, "{algorithm:?}");
    }
}

/// Each mix of algorithms has a script of its own.
#[tokio::test]
async fn any_mix_of_algorithms_gives_one_verdict() {
    let rig = Rig::new();
    let limited =
        |algorithm| Rule::new(format!("{algorithm:?}"), Quota::per_minute(2)).algorithm(algorithm);
    let kinds = [
        limited(Algorithm::TokenBucket),
        limited(Algorithm::SlidingWindow),
        limited(Algorithm::SlidingLog),
        Rule::named("slots").in_flight(1),
    ];
    for mix in 1..16 {
        let rules = (0..4).filter(|kind| mix >> kind & 1 == 1).map(|kind| kinds[kind].clone());
        let rules = rules.map(|rule| rule.on_store_error(OnStoreError::Deny)).collect();
        let layer =
            RateLimitLayer::builder().rules(rules).store(rig.store()).clock(rig.clock.clone());
        let only_slots = mix == 8;
        let passed = passes(&layer.build().unwrap(), &format!("192.0.2.{mix}"), 3).await;
        assert_eq!(passed, if only_slots { 3 } else { 2 }, "mix {mix:04b}");
    }
}

#[tokio::test]
async fn a_key_in_use_outlives_its_debt_though_most_writes_leave_its_ttl_alone() {
    let redis = Redis::start();
    let limiter =
        strict("api", Quota::per_minute(1).burst(100), &store(&redis.url())).build().unwrap();
    for used in 1..=100 {
        let permit = limiter.check("ann").await.unwrap();
        let ttl: u64 = redis.run(&["TTL", &keys(&redis)[0]]);
        // The oldest token has been refilling while the test ran.
        let owed = 60 * (99 - permit.remaining());
        assert!((owed..=4 * 60 * used + 4).contains(&ttl), "{ttl} s after {used}");
    }
    assert!(redis.calls("setrange") > 90);
}
