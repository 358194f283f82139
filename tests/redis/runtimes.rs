//! Where the store's tasks run, and that they end.

use futures_util::FutureExt;
use tokio::runtime::{Builder, Handle, Runtime};
use tower::{Layer, Service, service_fn};
use tower_quota::{Quota, RateLimitLayer, Reason, RedisStore};

use crate::{
    common::*,
    support::{
        eventually,
        logs::Logs,
        redis::{Cluster, Redis},
    },
};

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

#[test]
fn a_store_opens_before_any_runtime_and_outlives_each() {
    let (redis, logs) = (Redis::start(), Logs::capture());
    let limiter = strict("api", Quota::per_day(10), &store(&redis.url())).build().unwrap();
    assert_eq!(reason(&limiter, "ann").now_or_never(), Some(Some(Reason::StoreUnavailable)));
    assert_eq!(logs.count("outside a Tokio runtime"), 1);
    for left in [9, 8, 7] {
        assert_eq!(runtime().block_on(limiter.check("ann")).unwrap().remaining(), left);
    }
}

#[test]
fn two_runtimes_share_a_store() {
    let (redis, home) = (Redis::start(), Runtime::new().unwrap());
    let store = home.block_on(async { store(&redis.url()) });
    let limiter = strict("api", Quota::per_day(100), &store).build().unwrap();
    let clone = limiter.clone();
    let there = home.spawn(async move { admitted(&clone, "ann", 80).await });
    let total =
        runtime().block_on(async { admitted(&limiter, "ann", 80).await + there.await.unwrap() });
    assert_eq!(total, 100);
}

#[test]
fn a_store_leaves_a_runtime_that_nobody_drives() {
    let (redis, first, second) = (Redis::start(), runtime(), runtime());
    let store = RedisStore::builder(redis.url()).deadline(SECOND).open().unwrap();
    let limiter = strict("api", Quota::per_day(10), &store).build().unwrap();
    first.block_on(reaches_store(&limiter));
    // A request that is begun on the one and awaited on the other still has its deadline.
    let layer = RateLimitLayer::keyed(limiter.clone(), |_: &()| "bob");
    let mut service = layer.layer(service_fn(async |()| Ok::<_, ()>(())));
    let begun = first.block_on(async { Some(service.call(())) }).unwrap();
    assert!(second.block_on(begun).is_err());
    second.block_on(reaches_store(&limiter));
    drop(first);
    assert_eq!(second.block_on(admitted(&limiter, "ann", 20)), 10);
}

#[tokio::test]
async fn tasks_and_connections_end_with_the_store() {
    let (redis, cluster) = (Redis::start(), Cluster::start(false));
    for url in [redis.url(), cluster.url()] {
        for round in 0..20 {
            let limiter = strict("api", Quota::per_day(10), &store(&url)).build().unwrap();
            // Half are dropped while they connect.
            match round % 2 {
                0 => assert_eq!(reason(&limiter, round).await, None),
                _ => tokio::task::yield_now().await,
            }
        }
    }
    let metrics = Handle::current().metrics();
    eventually("the tasks to end", async || metrics.num_alive_tasks() == 0).await;
    for server in cluster.nodes.iter().chain([&redis]) {
        let only_us = async || server.info("connected_clients").unwrap() == "1";
        eventually("the connections to close", only_us).await;
    }
}
