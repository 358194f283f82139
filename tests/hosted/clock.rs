//! A service that denies `TIME` in scripts.

use std::time::{SystemTime, UNIX_EPOCH};

use tower_quota::{Algorithm, ManualClock, Quota, Reason, Store};

use crate::{
    common::*,
    support::{eventually, logs::Logs, redis::Redis},
};

fn without_time() -> Redis {
    Redis::with_config("user default on nopass ~* +@all -time", &[])
}

#[tokio::test]
async fn nodes_with_different_clocks_count_by_the_servers() {
    let (redis, logs) = (without_time(), Logs::capture());
    let stores = [store(&redis.url()), store(&redis.url())];
    for algorithm in AT_ONCE {
        let [one, other] = [0, 1].map(|index| {
            let clock = ManualClock::new();
            clock.advance(400 * 86_400 * SECOND * index as u32);
            let rule = strict("api", Quota::per_month(5), &stores[index]).algorithm(algorithm);
            rule.clock(clock).build().unwrap()
        });
        let key = &format!("{algorithm:?}");
        assert_eq!((admitted(&one, key, 3).await, admitted(&other, key, 5).await), (3, 2));
    }
    for key in keys(&redis) {
        assert!((1..130 * 86_400).contains(&redis.run::<i64>(&["TTL", &key])), "{key}");
    }
    eventually("the nodes to be counted", async || stores.each_ref().map(Store::nodes) == [2; 2])
        .await;
    let beats: Vec<(String, f64)> =
        redis.run(&["ZRANGE", "tq:{s0}:v1nodes", "0", "0", "WITHSCORES"]);
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64();
    assert!((now - beats[0].1 / 1e3).abs() < 30.0, "{beats:?}");
    assert_eq!(logs.count("tower_quota::store"), 0, "{}", logs.text());
}

#[tokio::test]
async fn a_bucket_refills() {
    let redis = without_time();
    let limiter =
        strict("api", Quota::per_second(2).burst(1), &store(&redis.url())).build().unwrap();
    eventually("a refusal", async || reason(&limiter, "ann").await == Some(Reason::Exhausted))
        .await;
    eventually("the refill", async || reason(&limiter, "ann").await.is_none()).await;
}

#[tokio::test]
async fn the_key_that_tells_the_time_is_left_as_it_was() {
    let redis = without_time();
    let rule = strict("api", Quota::per_hour(5), &store(&redis.url()));
    let limiter = rule.algorithm(Algorithm::TokenBucket).build().unwrap();
    assert_eq!(limiter.peek("ann").await.remaining(), 5);
    assert_eq!(keys(&redis), [""; 0]);
    _ = limiter.check("ann").await.unwrap();
    let key = &keys(&redis)[0];
    redis.run::<()>(&["SET", key, "not ours"]);
    assert_eq!(reason(&limiter, "ann").await, Some(Reason::StoreUnavailable));
    assert_eq!((redis.run(&["GET", key]), redis.run(&["TTL", key])), ("not ours".to_owned(), -1));
}
