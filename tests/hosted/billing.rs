//! A service that bills by the command.

use tokio::time::{self, sleep};
use tower_quota::{Limiter, OnStoreError, Quota, Store};

use crate::{
    common::*,
    support::{eventually, redis::Redis},
};

/// The commands that the server has run, without our own questions.
fn commands(redis: &Redis) -> u64 {
    ["eval", "evalsha", "set", "mget", "ping"].iter().map(|command| redis.calls(command)).sum()
}

#[tokio::test]
async fn an_idle_node_sends_nothing_until_the_node_count_is_wanted() {
    let redis = Redis::start();
    let store = store(&redis.url());
    let limiter = strict("api", Quota::per_minute(5), &store).build().unwrap();
    _ = limiter.check("ann").await.unwrap();

    sleep(SECOND / 10).await;
    let before = commands(&redis);
    time::pause();
    sleep(600 * SECOND).await;
    time::resume();
    assert_eq!((commands(&redis), redis.calls("zadd")), (before, 0));

    assert_eq!(store.nodes(), 1);
    eventually("heartbeats", async || store.nodes() == 1 && redis.calls("zadd") >= 2).await;
}

#[tokio::test]
async fn an_idle_node_with_a_monthly_rule_sends_nothing() {
    let redis = Redis::start();
    let limiter = Limiter::builder("api")
        .limit(Quota::per_month(5))
        .store(store(&redis.url()))
        .build()
        .unwrap();
    _ = limiter.check("ann").await.unwrap();
    eventually("the heartbeat that goes with it", async || redis.calls("zadd") > 0).await;
    sleep(2 * SECOND).await;
    let before = commands(&redis);
    time::pause();
    sleep(600 * SECOND).await;
    time::resume();
    assert_eq!(commands(&redis), before);
}

#[tokio::test]
async fn a_rule_that_splits_its_quota_has_its_nodes_counted_beside_those_of_an_older_version() {
    let redis = Redis::start();
    let store = store(&redis.url());
    let rule =
        Limiter::builder("api").limit(Quota::per_minute(5)).on_store_error(OnStoreError::Split);
    let _limiter = rule.store(store.clone()).build().unwrap();
    eventually("a heartbeat", async || redis.calls("zadd") > 0).await;
    eventually("the other node to be counted", async || {
        let (seconds, _): (u64, u64) = redis.run(&["TIME"]);
        redis.run::<()>(&["ZADD", "tq:{s0}:v1nodes", &(seconds * 1_000).to_string(), "older"]);
        store.nodes() == 2
    })
    .await;
}
