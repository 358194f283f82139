//! One endpoint with several servers behind it, and clusters that lose one.

use std::{
    collections::BTreeSet,
    net::{Ipv4Addr, TcpStream},
    process::{Command, Stdio},
};

use futures_util::future::join_all;
use tempfile::TempDir;
use tower_quota::{Key, OnStoreError, Quota, RateLimitLayer, Reason, Rule, extract};

use crate::{
    common::*,
    support::{
        eventually,
        http::passes,
        logs::Logs,
        process::{Process, free_port},
        redis::{Cluster, Redis},
    },
};

/// Answers `CROSSSLOT` and has no `CLUSTER` commands, as Redis Cloud and Azure's Enterprise policy do.
async fn one_sharded_endpoint() -> Redis {
    let redis = Redis::with_config("cluster-enabled yes", &[]);
    let slots: Vec<_> = (0..16_384).map(|slot| slot.to_string()).collect();
    let words = ["CLUSTER", "ADDSLOTS"].into_iter().chain(slots.iter().map(String::as_str));
    redis.run::<()>(&words.collect::<Vec<_>>());
    eventually("the slots", async || redis.try_run::<()>(&["GET", "any"]).is_ok()).await;
    redis.run::<()>(&["ACL", "SETUSER", "default", "-cluster"]);
    redis
}

/// Debian's twemproxy, which speaks only RESP2 and closes the connection on a command that it does not know.
struct Twemproxy {
    port: u16,
    _process: Process,
    _folder: TempDir,
}

impl Twemproxy {
    async fn start(servers: &[Redis], options: &str) -> Self {
        let (port, folder) = (free_port(), TempDir::new().unwrap());
        let servers = servers.iter().zip(["north", "south"]);
        let servers: String = servers
            .map(|(redis, name)| format!("    - 127.0.0.1:{}:1 {name}\n", redis.port))
            .collect();
        let config = folder.path().join("pool.yml");
        let pool =
            format!("pool:\n  listen: 127.0.0.1:{port}\n  redis: true\n  {options}\n  servers:\n");
        std::fs::write(&config, pool + &servers).unwrap();
        let path = format!("{}:/usr/sbin", std::env::var("PATH").unwrap());
        let mut command = Command::new("nutcracker");
        command.env("PATH", path).arg("-c").arg(config).stderr(Stdio::null());
        let process =
            Process::spawn(command.args(["-a", "127.0.0.1", "-s", &free_port().to_string()]));
        eventually("twemproxy", async || TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_ok())
            .await;
        Self { port, _process: process, _folder: folder }
    }

    fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }
}

const HASH_TAG: &str = "hash_tag: \"{}\"";

/// Sixteen clients at once on a cold store, under two rules of their own and one that they share.
async fn counts_exactly(url: &str) {
    let logs = Logs::capture();
    let rule =
        |name, limit| Rule::new(name, Quota::per_month(limit)).on_store_error(OnStoreError::Deny);
    let layer = RateLimitLayer::builder().rule(rule("each", 5)).rule(rule("roomy", 50));
    let layer =
        layer.rule(rule("all", 1_000).key(extract::global())).store(store(url)).build().unwrap();
    let clients = (1..=16).map(async |n| passes(&layer, &format!("203.0.113.{n}"), 8).await);
    assert_eq!(join_all(clients).await, [5; 16], "{}", logs.text());
    let all = layer.handle().limiter("all").unwrap();
    eventually("the refunds", async || all.peek(Key::GLOBAL).await.remaining() == 920).await;
    assert_eq!(logs.count("tower_quota::store"), 0, "{}", logs.text());
}

#[tokio::test]
async fn an_endpoint_that_answers_crossslot_works_on_a_plain_url() {
    let redis = one_sharded_endpoint().await;
    counts_exactly(&redis.url()).await;

    let logs = Logs::capture();
    let mistaken = store(&redis.url().replace("redis:", "redis+cluster:"));
    let mistaken = strict("api", Quota::per_day(1), &mistaken).build().unwrap();
    assert_eq!(reason(&mistaken, "ann").await, Some(Reason::StoreUnavailable));
    assert_eq!(logs.count("use a redis:// URL"), 1, "{}", logs.text());
}

#[tokio::test]
async fn a_resp2_proxy_to_one_server_still_shares_calls() {
    let servers = [Redis::with_config("", &[])];
    let proxy = Twemproxy::start(&servers, "").await;
    counts_exactly(&proxy.url()).await;
    let limiter = strict("api", Quota::per_day(1), &store(&proxy.url())).build().unwrap();
    reaches_store(&limiter).await;
    let before = servers[0].calls("evalsha");
    join_all((0..100).map(async |key| limiter.check(key).await.unwrap())).await;
    assert_eq!(servers[0].calls("evalsha") - before, 1);
}

#[tokio::test]
async fn a_proxy_that_shards_in_silence_keeps_each_key_on_one_server() {
    let servers = [Redis::start(), Redis::start()];
    let proxy = Twemproxy::start(&servers, HASH_TAG).await;
    counts_exactly(&proxy.url()).await;
    let limiter = strict("api", Quota::per_month(3), &store(&proxy.url())).build().unwrap();
    let clients = || (0..64).map(async |n| admitted(&limiter, &format!("client {n}"), 2).await);
    assert_eq!(join_all(clients()).await, [2; 64]);
    assert_eq!(join_all(clients().rev()).await, [1; 64]);
    let [north, south] = servers.each_ref().map(keys);
    assert!(!north.is_empty() && !south.is_empty() && north.iter().all(|key| !south.contains(key)));
}

#[tokio::test]
async fn a_proxy_that_ignores_hash_tags_is_named_once_with_the_fix() {
    let (servers, logs) = ([Redis::start(), Redis::start()], Logs::capture());
    let proxy = Twemproxy::start(&servers, "").await;
    let limiter = strict("api", Quota::per_day(9), &store(&proxy.url())).build().unwrap();
    eventually("the cause", async || logs.count("in twemproxy, hash_tag") > 0).await;
    tokio::time::sleep(SECOND).await;
    assert_eq!(reason(&limiter, "ann").await, Some(Reason::StoreUnavailable));
    assert_eq!(logs.count("tower_quota::store::queue"), 1, "{}", logs.text());
}

#[tokio::test]
async fn a_server_that_restarts_empty_behind_a_proxy_is_noticed_by_every_node() {
    let (mut servers, logs) = ([Redis::start()], Logs::capture());
    let proxy = Twemproxy::start(&servers, "").await;
    let nodes =
        [(); 2].map(|()| strict("api", Quota::per_day(9), &store(&proxy.url())).build().unwrap());
    let clients = ["ann", "bob"];
    for (node, client) in nodes.iter().zip(clients) {
        reaches_store(node).await;
        assert_eq!(admitted(node, client, 4).await, 4);
    }
    servers[0].restart();
    // The second node meets neither an error nor a missing script.
    for (node, client) in nodes.iter().zip(clients) {
        reaches_store(node).await;
        assert_eq!(admitted(node, client, 9).await, 5);
    }
    eventually("both logs", async || logs.count("has lost") == 2).await;
}

#[tokio::test]
async fn hidden_servers_get_back_what_any_of_them_has_lost() {
    for emptied in [&[0][..], &[1], &[0, 1]] {
        let mut servers = [Redis::start(), Redis::start()];
        let proxy = Twemproxy::start(&servers, HASH_TAG).await;
        let node = || strict("api", Quota::per_month(9), &store(&proxy.url())).build().unwrap();
        let (limiter, clients) = (node(), || (0..32).map(|n| format!("client {n}")));
        reaches_store(&limiter).await;
        for client in clients() {
            assert_eq!(admitted(&limiter, &client, 4).await, 4);
        }

        emptied.iter().for_each(|&index| servers[index].restart());
        eventually("the flush", async || limiter.flush().await.is_ok()).await;

        let (newcomer, mut left) = (node(), BTreeSet::new());
        for client in clients() {
            left.insert(newcomer.try_peek(client).await.unwrap().remaining());
        }
        assert_eq!(Vec::from_iter(left), [5], "{emptied:?}");
    }
}

#[tokio::test]
async fn a_dead_primary_fails_every_slot_if_the_cluster_requires_full_coverage() {
    let (mut cluster, logs) = (Cluster::start(false), Logs::capture());
    let require = |nodes: &[Redis], value| {
        for node in nodes {
            node.run::<()>(&["CONFIG", "SET", "cluster-require-full-coverage", value]);
        }
    };
    require(&cluster.nodes, "yes");
    let limiter = strict("api", Quota::per_day(9), &store(&cluster.url())).build().unwrap();
    let decided = async || {
        let checks = join_all((0..30).map(|key| limiter.check_n(key, 0))).await;
        checks.iter().flatten().count()
    };
    assert_eq!(decided().await, 30);
    cluster.nodes[0].process.kill();
    eventually("every slot to fail", async || decided().await == 0).await;
    assert_eq!(logs.count("`cluster-require-full-coverage no`"), 2, "{}", logs.text());
    require(&cluster.nodes[1..], "no");
    eventually("the other slots to work", async || (10..30).contains(&decided().await)).await;
}
