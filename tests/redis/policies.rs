//! What a node does when Redis cannot decide.

use tower_quota::{
    Algorithm, Key, Limiter, OnStoreError, Quota, RateLimitLayer, Reason, RedisStore, Rule, Store,
    StoreError,
};

use crate::{
    common::*,
    support::{
        eventually,
        http::{CLIENT, header, passes, request, send},
        logs::Logs,
        redis::Redis,
    },
};

#[tokio::test]
async fn each_policy_goes_on_from_what_the_node_saw() {
    let mut rig = Rig::new();
    let mut cases = Vec::new();
    for algorithm in AT_ONCE {
        for (policy, seen, new) in [
            (OnStoreError::Local, 2, 10),
            (OnStoreError::Allow, 30, 30),
            (OnStoreError::Deny, 0, 0),
        ] {
            let node = rig.builder(algorithm, Quota::per_day(10)).on_store_error(policy);
            let node = node.build().unwrap();
            for (key, tries) in [("seen", 8), ("refused", 11)] {
                node.reset(key).await.unwrap();
                assert_eq!(admitted(&node, key, tries).await, tries.min(10));
            }
            cases.push((node, (seen, new), format!("{algorithm:?} {policy:?}")));
        }
    }
    rig.redis.process.kill();
    rig.clock.advance(5 * SECOND);
    for (node, expected, case) in cases {
        let passed = (admitted(&node, "seen", 30).await, admitted(&node, "new", 30).await);
        assert_eq!(passed, expected, "{case}");
        assert_eq!(reason(&node, "refused").await, Some(Reason::Exhausted), "{case}");
        assert_eq!(node.reset("new").await, Err(StoreError::Unavailable));
    }
}

#[tokio::test]
async fn the_layer_defaults_to_local_and_deny_is_a_503() {
    let mut redis = Redis::start();
    let layer = |rule| RateLimitLayer::builder().rule(rule).store(store(&redis.url())).build();
    let local = layer(Rule::new("a", Quota::per_day(10))).unwrap();
    let deny = layer(Rule::new("b", Quota::per_day(10)).on_store_error(OnStoreError::Deny));
    assert_eq!(passes(&local, CLIENT, 8).await, 8);
    redis.process.kill();
    assert_eq!(passes(&local, CLIENT, 8).await, 2);
    let refusal = send(&deny.unwrap(), request(CLIENT, "/")).await;
    assert_eq!((refusal.status().as_u16(), header(&refusal, "retry-after")), (503, Some("1")));
}

async fn count(stores: &[RedisStore], nodes: u32) {
    eventually("the nodes to be counted", async || {
        // A store starts to count when it is first asked, so each is asked every time.
        stores.iter().filter(|store| store.nodes() == nodes).count() == stores.len()
    })
    .await;
}

#[tokio::test]
async fn split_shares_what_was_left_among_the_nodes_last_alive() {
    let mut rig = Rig::new();
    let mut stores: Vec<_> = (0..4).map(|_| rig.store()).collect();
    let stranger = patient(&rig.redis.url()).prefix("other").open().unwrap();
    assert_eq!(stores[0].nodes(), 1);
    count(&stores, 4).await;
    stores.pop();
    count(&stores, 3).await;
    assert_eq!(stranger.nodes(), 1);

    let node = |algorithm, limit| {
        let builder = Limiter::builder(format!("{algorithm:?}"))
            .limit(Quota::per_day(limit))
            .algorithm(algorithm);
        builder.store(stores[0].clone()).clock(rig.clock.clone())
    };
    let split = |algorithm, limit| {
        node(algorithm, limit).on_store_error(OnStoreError::Split).build().unwrap()
    };
    let nodes = AT_ONCE.map(|algorithm| (split(algorithm, 30), split(algorithm, 2)));
    let long_by_default = node(Algorithm::TokenBucket, 30).build().unwrap();
    let by_default = node(Algorithm::TokenBucket, 30).limit(Quota::per_hour(30)).build().unwrap();
    for (node, _) in &nodes {
        _ = node.check_n("seen", 18).await.unwrap();
    }
    rig.redis.process.kill();
    for (node, tiny) in &nodes {
        assert_eq!(admitted(node, "seen", 30).await, 4);
        assert_eq!(admitted(node, "new", 30).await, 10);
        assert_eq!(admitted(tiny, "new", 30).await, 1);
        assert!(node.check_n("costly", 25).await.is_ok());
    }
    assert_eq!(admitted(&long_by_default, "ann", 40).await, 10);
    assert_eq!(admitted(&by_default, "ann", 40).await, 30);
    assert_eq!(by_default.check(Key::GLOBAL).await.unwrap().remaining(), 9);
}

#[tokio::test]
async fn a_foreign_value_spoils_only_its_own_key() {
    let (rig, logs) = (Rig::new(), Logs::capture());
    let (lookalike, mut rounds) = ("x".repeat(42), 100..);
    let writes: [&[&str]; 7] = [
        &["SET", "hello"],
        &["SET", ""],
        &["SET", &lookalike],
        &["RPUSH", "hello"],
        &["HSET", "a", "b"],
        &["SADD", "a"],
        &["ZADD", "1", "a"],
    ];
    for algorithm in AT_ONCE.into_iter().chain([Algorithm::LeakyBucket]) {
        let node = rig.node(algorithm, Quota::per_day(10));
        for write in writes {
            let spoilt = std::net::IpAddr::from([203, 0, 113, rounds.next().unwrap()]);
            let [a, b, c] = ["a", "b", "c"].map(|name| format!("{name} beside {spoilt}"));
            _ = node.check(spoilt).await.unwrap();
            let key =
                keys(&rig.redis).into_iter().find(|key| key.contains(&spoilt.to_string())).unwrap();
            rig.redis.run::<()>(&["DEL", &key]);
            rig.redis.run::<()>(&[&[write[0], &key], &write[1..]].concat());
            let before: Vec<u8> = rig.redis.run(&["DUMP", &key]);
            let batch = tokio::join!(reason(&node, a), reason(&node, spoilt), reason(&node, b));
            assert_eq!(batch, (None, Some(Reason::StoreUnavailable), None), "{write:?}");
            assert_eq!(reason(&node, c).await, None);
            assert_eq!(rig.redis.run::<Vec<u8>>(&["DUMP", &key]), before);
        }
    }
    assert_eq!((logs.count("not ours"), logs.count("lost Redis")), (5, 0), "{}", logs.text());
}

#[tokio::test]
async fn a_foreign_value_under_the_heartbeat_key_does_not_stop_charges() {
    let (rig, logs) = (Rig::new(), Logs::capture());
    rig.redis.run::<()>(&["SET", "tq:{s0}:v1nodes", "hello"]);
    let node = rig.node(Algorithm::TokenBucket, Quota::per_day(10));
    let counts_nodes = rig.store();
    counts_nodes.nodes();
    eventually("the warning", async || logs.count("not ours") == 1).await;
    assert_eq!((admitted(&node, "ann", 20).await, logs.count("lost Redis")), (10, 0));
}

#[tokio::test]
async fn a_full_queue_gets_the_policy_and_leaves_the_breaker_closed() {
    let (redis, logs) = (Redis::start(), Logs::capture());
    let store = patient(&redis.url()).max_queue(10).open().unwrap();
    let limiter = strict("api", Quota::per_day(1_000), &store).build().unwrap();
    // The first round comes before the server is known, and the second after.
    for _ in 0..2 {
        assert_eq!(admitted(&limiter, "ann", 25).await, 10);
    }
    assert_eq!(logs.count("lost Redis"), 0);
}

#[tokio::test]
async fn a_full_redis_gets_the_policy_until_it_has_room() {
    let (rig, logs) = (Rig::new(), Logs::capture());
    for algorithm in AT_ONCE {
        let node = rig.node(algorithm, Quota::per_day(10));
        reaches_store(&node).await;
        rig.redis.run::<()>(&["CONFIG", "SET", "maxmemory", "1"]);
        let key = &format!("{algorithm:?}");
        assert_eq!(reason(&node, key).await, Some(Reason::StoreUnavailable));
        rig.redis.run::<()>(&["CONFIG", "SET", "maxmemory", "0"]);
        reaches_store(&node).await;
        assert_eq!(admitted(&node, key, 20).await, 10);
    }
    assert_eq!((logs.count("maxmemory"), logs.count("Redis is back")), (4, 4), "{}", logs.text());
}
