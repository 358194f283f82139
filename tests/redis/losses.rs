//! Ways in which Redis loses data. The accounting suite has those that every store shares.

use futures_util::future::join_all;
use tower_quota::{Limiter, Quota, Reason};

use crate::{
    common::*,
    support::{
        eventually,
        logs::Logs,
        redis::{Cluster, Proxy, Redis, Sentinels},
    },
};

const LOST: &str = "has lost its data";

fn limiter(url: &str) -> Limiter {
    strict("api", Quota::per_month(1_000), &store(url)).build().unwrap()
}

/// Three nodes, which have each charged `cost` to `ann`.
async fn fleet(url: &str, cost: u64) -> [Limiter; 3] {
    let nodes = [(); 3].map(|()| limiter(url));
    for node in &nodes {
        reaches_store(node).await;
        _ = node.check_n("ann", cost).await.unwrap();
    }
    nodes
}

/// What a new node finds that `key` has used, once `nodes` have flushed.
async fn stored(url: &str, nodes: &[Limiter], key: &str) -> u64 {
    for node in nodes {
        reaches_store(node).await;
        eventually("a flush", async || node.flush().await.is_ok()).await;
    }
    let newcomer = limiter(url);
    reaches_store(&newcomer).await;
    1_000 - newcomer.try_peek(key).await.unwrap().remaining()
}

#[tokio::test]
async fn an_idle_node_tells_a_server_that_restarts_empty_and_a_new_one_has_nothing_to_tell() {
    let (mut redis, logs) = (Redis::start(), Logs::capture());
    let _nodes = fleet(&redis.url(), 200).await;
    redis.restart();
    eventually("the count to return", async || stored(&redis.url(), &[], "ann").await == 600).await;
    assert!((1..=3).contains(&logs.count(LOST)), "{}", logs.text());
}

#[tokio::test]
async fn interruptions_that_keep_the_data_are_no_loss() {
    let (mut redis, logs) = (Redis::start(), Logs::capture());
    let proxy = Proxy::to(redis.port);
    let node = limiter(&proxy.url());
    _ = node.check("ann").await.unwrap();
    redis.run::<()>(&["SCRIPT", "FLUSH"]);
    reaches_store(&node).await;
    proxy.cut();
    eventually("the outage", async || logs.count("lost Redis") == 1).await;
    redis.run::<()>(&["SAVE"]);
    redis.restart();
    proxy.resume();
    reaches_store(&node).await;
    assert_eq!((node.check("ann").await.unwrap().remaining(), logs.count(LOST)), (998, 0));
}

#[tokio::test]
async fn a_failover_in_which_the_old_primary_restarts_empty_doubles_nothing() {
    let mut group = Sentinels::start();
    let nodes = fleet(&group.url(), 200).await;
    let data = |redis: &Redis| redis.run::<Vec<u8>>(&["GET", &keys(&group.primary)[0]]);
    eventually("replication", async || data(&group.replica) == data(&group.primary)).await;
    group.fail_over();
    eventually("the demotion", async || {
        join_all(nodes.iter().map(|node| node.try_peek("ann"))).await;
        group.replica.info("role").as_deref() == Some("slave")
    })
    .await;
    assert_eq!(stored(&group.url(), &nodes, "ann").await, 600);
}

#[tokio::test]
async fn a_replica_that_lagged_is_told_the_rest() {
    let mut group = Sentinels::start();
    let nodes = fleet(&group.url(), 100).await;
    eventually("replication", async || keys(&group.replica) == keys(&group.primary)).await;
    group.replica.process.freeze();
    group.primary.run::<()>(&["CLIENT", "KILL", "TYPE", "replica"]);
    _ = nodes[1].check_n("ann", 700).await.unwrap();
    group.primary.process.kill();
    group.replica.process.thaw();
    assert_eq!(stored(&group.url(), &nodes, "ann").await, 1_000);
}

#[tokio::test]
async fn a_start_without_the_volume_and_then_with_it_doubles_nothing() {
    let mut redis = Redis::start();
    let nodes = fleet(&redis.url(), 200).await;
    redis.run::<()>(&["SAVE"]);
    let file = redis.dump_file();
    let saved = std::fs::read(&file).unwrap();
    redis.restart_empty();
    assert_eq!(stored(&redis.url(), &nodes, "ann").await, 600);
    _ = nodes[0].check_n("ann", 6).await.unwrap();
    std::fs::write(&file, saved).unwrap();
    redis.restart();
    assert_eq!(stored(&redis.url(), &nodes, "ann").await, 606);
}

#[tokio::test]
async fn an_old_snapshot_grants_nothing_again() {
    let mut redis = Redis::start();
    let nodes = fleet(&redis.url(), 33).await;
    redis.run::<()>(&["SAVE"]);
    _ = nodes[2].check_n("ann", 901).await.unwrap();
    redis.restart();
    reaches_store(&nodes[2]).await;
    assert_eq!(reason(&nodes[2], "ann").await, Some(Reason::Exhausted));
    assert_eq!(stored(&redis.url(), &nodes, "ann").await, 1_000);
}

#[tokio::test]
async fn eviction_forgives_nothing_and_doubles_nothing() {
    for policy in ["volatile-lru", "allkeys-lru"] {
        let (redis, logs) = (Redis::start(), Logs::capture());
        let nodes = fleet(&redis.url(), 333).await;
        _ = nodes[0].check("ann").await.unwrap();
        redis.evict_down_to(1, policy);
        assert!(keys(&redis).is_empty());
        reaches_store(&nodes[1]).await;
        _ = nodes[1].check_n("bob", 5).await.unwrap();

        reaches_store(&nodes[0]).await;
        assert_eq!(reason(&nodes[0], "ann").await, Some(Reason::Exhausted), "{policy}");
        redis.run::<()>(&["CLIENT", "KILL", "TYPE", "normal"]);
        assert_eq!(stored(&redis.url(), &nodes, "ann").await, 1_000, "{policy}");
        assert_eq!(stored(&redis.url(), &nodes, "bob").await, 5, "{policy}");
        assert!(logs.count(LOST) > 0, "{}", logs.text());
    }
}

#[tokio::test]
async fn two_empty_restarts_in_a_row_lose_nothing() {
    let mut redis = Redis::start();
    let node = [limiter(&redis.url())];
    reaches_store(&node[0]).await;
    for keys in (0..20_000).collect::<Vec<_>>().chunks(500) {
        assert!(
            join_all(keys.iter().map(|&key| node[0].check_n(key, 7)))
                .await
                .iter()
                .all(Result::is_ok)
        );
    }
    redis.restart();
    eventually("the first merges", async || redis.run::<u64>(&["DBSIZE"]) > 10).await;
    redis.restart();
    stored(&redis.url(), &node, "ann").await;
    let newcomer = limiter(&redis.url());
    for key in (0..20_000).step_by(97) {
        assert_eq!(newcomer.try_peek(key).await.unwrap().remaining(), 993, "{key}");
    }
}

#[tokio::test]
async fn a_connection_that_is_cut_at_the_write_back_loses_nothing_and_doubles_nothing() {
    let redis = Redis::start();
    let proxy = Proxy::to(redis.port);
    let node =
        Limiter::builder("api").limit(Quota::per_month(1_000_000)).store(store(&proxy.url()));
    let node = node.build().unwrap();
    _ = node.check("ann").await.unwrap();
    proxy.cut();
    eventually("the outage", async || node.try_peek("ann").await.is_err()).await;
    for _ in 0..10_000 {
        _ = node.check("ann").await.unwrap();
    }
    proxy.lose_reply_to(b"backdate");
    proxy.resume();
    let reader = strict("api", Quota::per_month(1_000_000), &store(&redis.url())).build().unwrap();
    let used = async || 1_000_000 - reader.try_peek("ann").await.unwrap().remaining();
    eventually("a flush", async || node.flush().await.is_ok()).await;
    assert_eq!((proxy.replies_to_lose(), used().await), (0, 10_001));
}

#[tokio::test]
async fn a_block_outlasts_a_freeze_and_a_kill() {
    let mut redis = Redis::start();
    let quick = patient(&redis.url()).deadline(SECOND / 2).open().unwrap();
    let node = [strict("api", Quota::per_month(1_000), &quick).build().unwrap()];
    reaches_store(&node[0]).await;
    _ = node[0].check("ann").await.unwrap();
    redis.run::<()>(&["SAVE"]);
    redis.process.freeze();
    assert!(node[0].block("ann", 600 * SECOND).await.is_err());
    redis.restart();
    stored(&redis.url(), &node, "ann").await;
    assert_eq!(reason(&limiter(&redis.url()), "ann").await, Some(Reason::Blocked));
}

#[tokio::test]
async fn in_a_cluster_one_primary_may_lose_its_data() {
    let mut cluster = Cluster::start(false);
    let node = [limiter(&cluster.url())];
    let reaches_all = async |limiter: &Limiter| {
        let all = async || {
            join_all((0..30).map(|key| limiter.check_n(key, 0))).await.iter().all(Result::is_ok)
        };
        eventually("every primary to decide", all).await;
    };
    reaches_all(&node[0]).await;
    for key in 0..30 {
        _ = node[0].check_n(key, 600).await.unwrap();
    }
    cluster.nodes[0].restart();
    reaches_all(&node[0]).await;
    node[0].flush().await.unwrap();
    let newcomer = limiter(&cluster.url());
    reaches_all(&newcomer).await;
    for key in 0..30 {
        assert_eq!(newcomer.try_peek(key).await.unwrap().remaining(), 400);
    }
}
