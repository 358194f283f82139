//! URLs, logins, rights and TLS, right and wrong.

use std::net::Ipv4Addr;

use futures_util::future::join_all;
use tokio::time::sleep;
use tower_quota::{Limiter, Quota, RateLimitLayer, Reason, RedisStore, Rule};

use crate::{
    common::*,
    support::{
        eventually,
        logs::Logs,
        process::free_port,
        redis::{Cluster, Proxy, Redis, Sentinels},
    },
};

const MANUAL: &str = include_str!("../../docs/stores.md");

fn limiter(store: &RedisStore) -> Limiter {
    strict("api", Quota::per_day(3), store).build().unwrap()
}

fn with_login(url: &str, login: &str) -> String {
    url.replace("://", &format!("://{login}@"))
}

/// Makes the user of the manual's `ACL SETUSER` line, so that the line is tested as it is printed.
fn add_user(redis: &Redis) {
    let line = MANUAL.split_once("ACL SETUSER").unwrap().1.split_once("```").unwrap().0;
    let words = ["ACL", "SETUSER"].into_iter().chain(line.split_whitespace());
    redis.run::<()>(&words.collect::<Vec<_>>());
}

#[test]
fn a_malformed_url_is_an_error_that_keeps_the_password_to_itself() {
    for url in [
        "",
        "127.0.0.1:6379",
        "redis://",
        "http://:hunter2@127.0.0.1",
        "redis://:hunter2@127.0.0.1:99999",
        "redis://:hunter2@127.0.0.1/first",
        "redis://:hunter2@127.0.0.1:1,127.0.0.1:2",
        "redis://localhost:12#hunter2@127.0.0.1",
        "redis://localhost:12?hunter2@127.0.0.1",
        "redis://:hunter2@127.0.0.1#insecure",
        "rediss://:hunter2@127.0.0.1#insecrue",
        "redis://:hunter2@127.0.0.1/-1",
        "redis+unix://:@/hunter2@localhost",
        "redis+shard://:hunter2@127.0.0.1",
        "redis+cluster://:hunter2@",
        "redis+cluster://:hunter2@127.0.0.1:1,,127.0.0.1:2",
        "redis+cluster://:hunter2@127.0.0.1:1/3",
        "redis+sentinel://:hunter2@127.0.0.1:1",
        "redis+sentinel://:hunter2@/main",
        "redis+sentinel://localhost:12/hunter2@127.0.0.1",
        "redis+sentinel://127.0.0.1:1/main/first",
        "redis+sentinel://127.0.0.1:1/main?password=hunter2",
    ] {
        let error = RedisStore::open(url).expect_err(url);
        assert!(error.to_string().starts_with("`url`: "), "{url}: {error}");
        assert!(!format!("{error} {error:?}").contains("hunter2"), "{url}");
    }
}

#[test]
fn debug_output_has_no_password() {
    for url in [
        "redis://ann:hunter2@127.0.0.1:1/2",
        "redis+unix:///nowhere/redis.sock?pass=hunter2",
        "rediss+cluster://:hunter2@127.0.0.1:1,[::1]:2",
        "redis+sentinel://:hunter2@127.0.0.1:1/main/1?sentinel_password=hunter2",
    ] {
        let builder = RedisStore::builder(url);
        let text = format!("{builder:?}");
        let store = builder.open().unwrap();
        assert!(!format!("{text} {store:?} {:?}", limiter(&store)).contains("hunter2"), "{url}");
    }
}

#[test]
fn an_option_that_cannot_work_is_named() {
    let [plain, tls] = ["redis", "rediss"].map(|s| move || patient(&format!("{s}://127.0.0.1:1")));
    let pem = rcgen::generate_simple_self_signed([]).unwrap().cert.pem();
    for (builder, field) in [
        (plain().prefix("a{b}"), "`prefix`"),
        (plain().deadline(std::time::Duration::ZERO), "`deadline`"),
        (plain().deadline(std::time::Duration::MAX), "`deadline`"),
        (plain().max_queue(0), "`max_queue`"),
        (plain().root_certificate(&*pem), "`certificate`"),
        (tls().root_certificate("certs/ca.pem"), "`certificate`"),
        (tls().client_certificate(&*pem, "certs/key.pem"), "`certificate`"),
    ] {
        let error = builder.open().expect_err(field).to_string();
        assert!(error.starts_with(field), "{error}");
    }
}

#[tokio::test]
async fn databases_and_prefixes_keep_counts_apart() {
    let redis = Redis::with_config("unixsocket redis.sock", &[]);
    let (_, folder): (String, String) = redis.run(&["CONFIG", "GET", "dir"]);
    for (builder, expected) in [
        (patient(&redis.url()), 3),
        (patient(&format!("{}/2", redis.url())), 3),
        (patient(&redis.url()).prefix("shop"), 3),
        (patient(&format!("redis+unix://{folder}/redis.sock")), 0),
    ] {
        let limiter = limiter(&builder.open().unwrap());
        assert_eq!(admitted(&limiter, "ann", 5).await, expected);
        assert_eq!(reason(&limiter, "ann").await, Some(Reason::Exhausted));
    }
    let prefixes: Vec<_> = keys(&redis).iter().map(|key| key[..4].to_owned()).collect();
    assert_eq!(prefixes, ["shop", "tq:{"]);
    assert!(redis.info("db2").is_some());
}

#[tokio::test]
async fn the_rights_in_the_manual_are_enough() {
    let (redis, cluster) = (Redis::start(), Cluster::start(false));
    cluster.nodes.iter().chain([&redis]).for_each(add_user);
    for url in [format!("{}/1", redis.url()), cluster.url()] {
        let (store, logs) = (store(&with_login(&url, "quota:password")), Logs::capture());
        for algorithm in AT_ONCE {
            let node = strict("api", Quota::per_month(3), &store).algorithm(algorithm);
            let node = node.build().unwrap();
            _ = node.check("ann").await.unwrap();
            node.check("ann").await.unwrap().refund();
            assert_eq!(admitted(&node, "ann", 5).await, 2, "{}", logs.text());
            node.reset("ann").await.unwrap();
        }
        let lock = Limiter::builder("lock").in_flight(1).store(store.clone()).build().unwrap();
        let held = lock.check("job").await.unwrap();
        assert_eq!(reason(&lock, "job").await, Some(Reason::InFlight));
        drop(held);
        assert_eq!(reason(&lock, "job").await, None);
        assert_eq!(logs.count("tower_quota::store::queue"), 0, "{}", logs.text());
    }
}

#[tokio::test]
async fn blocked_keys_are_listed_from_every_primary_with_the_rights_in_the_manual() {
    let (redis, cluster) = (Redis::start(), Cluster::start(false));
    cluster.nodes.iter().chain([&redis]).for_each(add_user);
    for url in [redis.url(), cluster.url()] {
        let node = || {
            let layer = RateLimitLayer::builder().rule(Rule::new("api", Quota::per_hour(3)));
            layer.store(store(&with_login(&url, "quota:password"))).build().unwrap().handle()
        };
        let (limiter, client) = (node().limiter("api").unwrap(), |n: u32| Ipv4Addr::from(n));
        // These fill several pages.
        join_all((1..4_000).map(|n| reason(&limiter, client(n)))).await;
        for n in 1..=30 {
            limiter.block(client(n), 3_600 * SECOND).await.unwrap();
        }
        // This node has yet to find its servers.
        assert_eq!(node().blocked(100).await.unwrap().len(), 30);
    }
}

/// Some commands run only on rare paths, which the test above does not take.
#[test]
fn the_manual_names_each_command_of_the_scripts() {
    let mut commands = Vec::new();
    for file in std::fs::read_dir("src/store/redis/lua").unwrap() {
        let source = std::fs::read_to_string(file.unwrap().path()).unwrap();
        let calls = ["call('", "try('"].into_iter().flat_map(|call| source.split(call).skip(1));
        commands.extend(calls.map(|call| call.split('\'').next().unwrap().to_lowercase()));
    }
    let rights: Vec<_> =
        MANUAL.split([' ', '\n', '`']).filter_map(|w| w.strip_prefix('+')).collect();
    assert!(commands.len() > 20);
    commands.retain(|command| !rights.contains(&command.as_str()));
    assert_eq!(commands, [""; 0]);
}

#[tokio::test]
async fn a_wrong_login_is_logged_once_and_works_when_fixed() {
    let redis = Redis::start();
    redis.run::<()>(&["ACL", "SETUSER", "ann", "on", ">other", "~*", "+@all"]);
    let logs = Logs::capture();
    let limiter = limiter(&store(&with_login(&redis.url(), "ann:hunter2%40%2F")));
    for _ in 0..10 {
        assert_eq!(reason(&limiter, "ann").await, Some(Reason::StoreUnavailable));
        sleep(SECOND / 10).await;
    }
    assert_eq!(
        (logs.count("tower_quota::store::queue"), logs.count("WRONGPASS")),
        (1, 1),
        "{}",
        logs.text()
    );
    redis.run::<()>(&["ACL", "SETUSER", "ann", ">hunter2@/"]);
    reaches_store(&limiter).await;
    assert_eq!((logs.count("Redis is back"), logs.count("hunter2")), (1, 0), "{}", logs.text());
}

#[tokio::test]
async fn a_server_that_cannot_serve_us_is_explained() {
    let nobody = format!("replicaof 127.0.0.1 {}", free_port());
    for (config, login, path, needle) in [
        ("requirepass hunter2", ":", "", "put the password in the URL"),
        ("rename-command AUTH \"\"", ":hunter2", "", "unknown command"),
        ("rename-command EVAL \"\"", ":", "", "with Lua scripts"),
        ("", ":", "/99", "DB index"),
        (&nobody, ":", "", "the primary's address"),
    ] {
        let (mut redis, logs) = (Redis::with_config(config, &[]), Logs::capture());
        // The cause is news even if the server was merely away before.
        redis.process.kill();
        let _store = store(&with_login(&(redis.url() + path), login));
        eventually("the loss", async || logs.count("lost Redis") == 1).await;
        redis.restart();
        eventually("the cause", async || logs.count("lost Redis") == 2).await;
        assert_eq!((logs.count(needle), logs.count("hunter2")), (1, 0), "{}", logs.text());
    }
}

#[tokio::test]
async fn a_missing_right_is_logged_once_and_costs_few_connections() {
    for right in ["evalsha", "mget", "set", "eval"] {
        let redis = Redis::start();
        add_user(&redis);
        redis.run::<()>(&["ACL", "SETUSER", "quota", &format!("-{right}")]);
        let (proxy, logs) = (Proxy::to(redis.port), Logs::capture());
        let limiter = limiter(&store(&with_login(&proxy.url(), "quota:password")));
        // A connection's first call is an EVAL.
        if right == "evalsha" {
            reaches_store(&limiter).await;
        }
        let start = std::time::Instant::now();
        for _ in 0..200 {
            assert_eq!(reason(&limiter, "ann").await, Some(Reason::StoreUnavailable));
            sleep(SECOND / 500).await;
        }
        assert_eq!(
            (logs.count("tower_quota::store::queue"), logs.count("lost Redis")),
            (1, 1),
            "{}",
            logs.text()
        );
        let connections = proxy.connections() as u128;
        assert!(connections <= 3 + start.elapsed().as_millis() / 250, "{right}: {connections}");
        redis.run::<()>(&["ACL", "SETUSER", "quota", &format!("+{right}")]);
        reaches_store(&limiter).await;
        assert_eq!(logs.count("Redis is back"), 1, "{}", logs.text());
    }
}

#[tokio::test]
async fn sentinels_and_their_primary_each_have_a_login() {
    let group = Sentinels::start();
    add_user(&group.primary);
    let logs = Logs::capture();
    let unknown = limiter(&store(&group.url().replace("/main", "/mian")));
    assert_eq!(reason(&unknown, "ann").await, Some(Reason::StoreUnavailable));
    assert_eq!(logs.count("no primary named \"mian\""), 1, "{}", logs.text());

    let sentinel = &group.sentinels[0];
    sentinel.run::<()>(&["ACL", "SETUSER", "watch", "on", ">it", "+sentinel"]);
    sentinel.run::<()>(&["ACL", "SETUSER", "default", "resetpass", ">other"]);
    let url = format!(
        "redis+sentinel://quota:password@127.0.0.1:{}/main/3?sentinel_username=watch&sentinel_password=it",
        sentinel.port
    );
    assert_eq!(admitted(&limiter(&store(&url)), "ann", 5).await, 3, "{}", logs.text());
    assert!(group.primary.info("db3").is_some());
}
