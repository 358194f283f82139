//! Sentinel and Cluster, while the data changes hands.

use std::net::Ipv4Addr;

use futures_util::future::join_all;
use tower_quota::{Algorithm, Key, OnStoreError, Quota, RateLimitLayer, Rule, Store, extract};

use crate::{
    common::*,
    load::{DEADLINE, Load},
    support::{
        eventually,
        http::{CLIENT, passes, status},
        logs::Logs,
        redis::{Cluster, Redis, Sentinels},
    },
};

async fn is_promoted(redis: &Redis) {
    // A sentinel closes the connections of the server that it promotes.
    let role = || redis.try_run::<String>(&["INFO", "replication"]);
    eventually("the promotion", async || role().is_ok_and(|info| info.contains("role:master")))
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn sentinel_failover_with_the_old_socket_still_open() {
    let group = Sentinels::start();
    let load = Load::start(&group.url(), DEADLINE).await;
    // The old primary is not told, so it goes on taking writes.
    group.primary.run::<()>(&["ACL", "SETUSER", "default", "-slaveof", "-replicaof", "-client"]);
    let failover = ["SENTINEL", "FAILOVER", "main"];
    eventually("a failover", async || group.sentinels[0].try_run::<()>(&failover).is_ok()).await;
    is_promoted(&group.replica).await;
    let before = group.replica.calls("evalsha");
    eventually("the new primary to be used", async || group.replica.calls("evalsha") > before)
        .await;
    load.finish(&[&group.replica]).await;
    assert_eq!(group.primary.info("role").unwrap(), "master");
}

#[tokio::test]
async fn sentinel_failover_when_the_primary_and_a_sentinel_die() {
    let (mut group, logs) = (Sentinels::start(), Logs::capture());
    let limiter = strict("sum", Quota::per_day(10), &store(&group.url()));
    let limiter = limiter.algorithm(Algorithm::SlidingLog).build().unwrap();
    _ = limiter.check_n("ann", 8).await.unwrap();
    let load = Load::start(&group.url(), DEADLINE).await;
    eventually("replication", async || keys(&group.replica).len() > 50).await;
    group.sentinels[0].process.kill();
    group.primary.process.kill();
    load.is_denied().await;
    load.finish(&[&group.replica]).await;
    reaches_store(&limiter).await;
    assert_eq!(admitted(&limiter, "ann", 10).await, 2);
    assert!(logs.count("back on another server") >= 2, "{}", logs.text());
}

#[tokio::test]
async fn a_cluster_with_a_dead_replica_enforces_rules_in_different_slots() {
    let mut cluster = Cluster::start(true);
    cluster.nodes.swap(0, 3);
    cluster.nodes[0].process.kill();
    let stores = [store(&cluster.url()), store(&cluster.url())];
    let rule = |name, limit| Rule::new(name, Quota::per_day(limit));
    let layers = stores.clone().map(|store| {
        RateLimitLayer::builder()
            .rule(rule("each", 3).on_store_error(OnStoreError::Deny))
            .rule(rule("all", 20).on_store_error(OnStoreError::Deny).key(extract::global()))
            .store(store)
            .build()
            .unwrap()
    });
    let mut passed = Vec::new();
    for client in (1..=8).map(|n| format!("203.0.113.{n}")) {
        passed.push(passes(&layers[0], &client, 2).await + passes(&layers[1], &client, 3).await);
    }
    assert_eq!(passed, [3, 3, 3, 3, 3, 3, 2, 0]);
    assert!(cluster.nodes[1..4].iter().all(|primary| !keys(primary).is_empty()));
    // What the wider rule refused is given back to the client.
    let each = layers[0].handle().limiter("each").unwrap();
    let last = Ipv4Addr::new(203, 0, 113, 8);
    eventually("the refunds", async || each.peek(last).await.remaining() == 3).await;
    eventually("the nodes to be counted", async || stores.each_ref().map(Store::nodes) == [2; 2])
        .await;

    let logs = Logs::capture();
    let mistaken = strict("api", Quota::per_day(9), &store(&cluster.nodes[1].url()));
    let mistaken = mistaken.build().unwrap();
    join_all((0..20).map(|key| reason(&mistaken, key))).await;
    assert_eq!(logs.count("use a redis+cluster:// URL"), 1, "{}", logs.text());
}

#[tokio::test(flavor = "multi_thread")]
async fn cluster_failover_from_the_only_node_in_the_url() {
    let mut cluster = Cluster::start(true);
    let url = cluster.nodes[0].url().replace("redis:", "redis+cluster:");
    let load = Load::start(&url, DEADLINE).await;
    eventually("replication", async || !keys(&cluster.nodes[3]).is_empty()).await;
    cluster.nodes[0].process.kill();
    let before = load.tally();
    load.is_denied().await;
    assert!(load.tally().decided > before.decided + 50, "the other primaries were not used");
    is_promoted(&cluster.nodes[3]).await;
    load.finish(&cluster.nodes[1..4].iter().collect::<Vec<_>>()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_planned_cluster_failover_loses_no_decision() {
    let cluster = Cluster::start(true);
    let load = Load::start(&cluster.url(), 20 * SECOND).await;
    eventually("the promotion", async || {
        let _ = cluster.nodes[3].try_run::<()>(&["CLUSTER", "FAILOVER"]);
        tokio::time::sleep(SECOND).await;
        cluster.nodes[3].info("role").unwrap() == "master"
    })
    .await;
    let tally = load.finish(&cluster.nodes[1..4].iter().collect::<Vec<_>>()).await;
    assert_eq!(tally.denied, 0);
}

/// The slot of the key `global`, on its way from one node to another.
struct Move<'a> {
    slot: String,
    from: &'a Redis,
    to: &'a Redis,
}

impl<'a> Move<'a> {
    fn begin(from: &'a Redis, to: &'a Redis) -> Self {
        let slot = from.run::<u16>(&["CLUSTER", "KEYSLOT", "global"]).to_string();
        to.run::<()>(&["CLUSTER", "SETSLOT", &slot, "IMPORTING", &id(from)]);
        from.run::<()>(&["CLUSTER", "SETSLOT", &slot, "MIGRATING", &id(to)]);
        Self { slot, from, to }
    }

    fn one_key(&self) -> bool {
        let keys: Vec<String> = self.from.run(&["CLUSTER", "GETKEYSINSLOT", &self.slot, "1"]);
        let port = self.to.port.to_string();
        let migrate = |key| self.from.run::<()>(&["MIGRATE", "127.0.0.1", &port, key, "0", "9000"]);
        keys.first().map(String::as_str).map(migrate).is_some()
    }

    fn end(self) {
        while self.one_key() {}
        for node in [self.to, self.from] {
            node.run::<()>(&["CLUSTER", "SETSLOT", &self.slot, "NODE", &id(self.to)]);
        }
    }
}

fn id(node: &Redis) -> String {
    node.run(&["CLUSTER", "MYID"])
}

fn owner(cluster: &Cluster) -> usize {
    cluster.nodes.iter().position(|node| node.try_run::<()>(&["GET", "{global}"]).is_ok()).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slot_that_moves_under_load_stays_exact() {
    let cluster = Cluster::start(false);
    let load = Load::start(&cluster.url(), 20 * SECOND).await;
    let store = store(&cluster.url());
    let limiters: Vec<_> = (0..4)
        .map(|n| strict(&format!("r{n}"), Quota::per_month(1_000), &store))
        .map(|rule| rule.build().unwrap())
        .collect();
    let mut left = 1_000;
    let mut round = async || {
        let checks = limiters.iter().cycle().take(40).map(|limiter| limiter.check(Key::GLOBAL));
        let permits = join_all(checks).await.into_iter().map(Result::unwrap);
        left -= 10;
        let lowest = permits.filter(|permit| permit.remaining() <= left);
        assert_eq!(lowest.map(|permit| permit.remaining()).collect::<Vec<_>>(), [left; 4]);
    };
    round().await;
    let first = owner(&cluster);
    let moving = Move::begin(&cluster.nodes[first], &cluster.nodes[(first + 1) % 3]);
    // A key that a node first meets in a moving slot is decided too.
    let newcomer = strict("new", Quota::per_month(9), &store).build().unwrap();
    assert_eq!(newcomer.check(Key::GLOBAL).await.unwrap().remaining(), 8);
    round().await;
    while moving.one_key() {
        round().await;
    }
    moving.end();
    round().await;
    assert_eq!(load.finish(&[]).await.denied, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn rules_whose_keys_a_move_has_parted_are_charged_together_or_not_at_all() {
    let cluster = Cluster::start(false);
    let rule = |name| {
        Rule::new(name, Quota::per_month(9))
            .key(extract::global())
            .on_store_error(OnStoreError::Deny)
    };
    let layer = RateLimitLayer::builder().rule(rule("a")).rule(rule("b"));
    let layer = layer.store(store(&cluster.url())).build().unwrap();
    assert_eq!(status(&layer, "/").await, 200);
    let first = owner(&cluster);
    let moving = Move::begin(&cluster.nodes[first], &cluster.nodes[(first + 1) % 3]);
    moving.one_key();
    assert_eq!(status(&layer, "/").await, 503);
    // The breaker has stayed closed.
    let a = layer.handle().limiter("a").unwrap();
    assert_eq!(a.check_n(Key::GLOBAL, 0).await.unwrap().remaining(), 8);
    moving.end();
    assert_eq!(passes(&layer, CLIENT, 20).await, 8);
}
