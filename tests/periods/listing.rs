//! Listing the keys that are blocked in Redis, from a node that has never seen them.

use futures_util::future::join_all;
use tower_quota::{Handle, Key, RateLimitLayer, RedisStore};

use crate::{
    common::*,
    site::*,
    support::{
        http::{CLIENT, passes},
        redis::Cluster,
    },
};

/// Each blocked key's text, and the seconds left.
async fn listed(handle: &Handle) -> Vec<(Option<String>, u64)> {
    let clients = handle.blocked(usize::MAX).await.unwrap();
    let listed =
        clients.iter().map(|it| (it.key.as_ref().map(Key::to_string), it.remaining.as_secs()));
    let mut listed: Vec<_> = listed.collect();
    listed.sort();
    listed
}

#[tokio::test]
async fn addresses_are_listed_under_every_kind_of_limit() {
    let site = Site::on_redis();
    let limits = ALGORITHMS.map(|algorithm| format!("limit = '9/min'; algorithm = '{algorithm}'"));
    for limit in
        limits.into_iter().chain(["in_flight = 2".into(), "limit = '9/s'; shards = 3".into()])
    {
        site.redis.as_ref().unwrap().run::<()>(&["FLUSHALL"]);
        let node = site.node(&rule(&limit));
        let limiter = node.handle().limiter("api").unwrap();
        assert_eq!(passes(&node, "192.0.2.1", 1).await, 1);
        for (client, seconds) in [(CLIENT, 60), ("2001:db8:1:2ff::9", 90), (OTHER, 10)] {
            limiter.block(client, secs(seconds)).await.unwrap();
        }
        site.wait(10);
        let expected = [(Some("2001:db8:1:200::/56".into()), 80), (Some(CLIENT.into()), 50)];
        assert_eq!(listed(&site.node(&rule(&limit)).handle()).await, expected, "{limit}");
    }
}

#[tokio::test]
async fn a_keys_text_is_in_redis_only_with_reveal_key_and_only_beside_a_block() {
    for reveals in [false, true] {
        let site = Site::on_redis();
        let redis = site.redis.as_ref().unwrap();
        let text = rule(&format!(
            "limit = '1/s'; key = 'header:x-api-key'; block_for = '1m'; reveal_key = {reveals}"
        ));
        let (node, other) = (site.node(&text), site.node(&text).handle());
        let texts = || {
            let companions = redis.run::<Vec<String>>(&["KEYS", "*:x"]);
            companions
                .iter()
                .filter(|key| redis.run::<Vec<u8>>(&["GET", key]).ends_with(b"ann"))
                .count()
        };
        assert_eq!((admitted(&node, 1, ann).await, texts()), (1, 0));
        assert_eq!((admitted(&node, 1, ann).await, texts()), (0, reveals.into()));
        assert_eq!(listed(&other).await, [(reveals.then(|| "ann".into()), 60)]);
        site.wait(60);
        assert_eq!((admitted(&node, 1, ann).await, texts()), (1, 0));
    }
}

#[tokio::test]
async fn a_cluster_is_listed_in_pages_whatever_the_prefix() {
    let cluster = Cluster::start(false);
    let node = || {
        let store = RedisStore::builder(cluster.url()).prefix("a*[b]?\\").deadline(secs(20));
        let builder = RateLimitLayer::builder().rules(rules(&rule("limit = '9/hour'")));
        builder.store(store.open().unwrap()).build().unwrap().handle()
    };
    let limiter = &node().limiter("api").unwrap();
    let address = |number: u32| std::net::Ipv4Addr::from(0x0a00_0000 + number);
    for first in (0..6_000).step_by(200) {
        limiter.block(address(first), secs(600)).await.unwrap();
        let checks =
            join_all((first + 1..first + 200).map(|number| limiter.check(address(number))));
        assert!(checks.await.iter().all(Result::is_ok));
    }
    assert_eq!(listed(&node()).await.len(), 30);
    assert!(cluster.nodes.iter().all(|node| node.calls("scan") >= 2));
}
