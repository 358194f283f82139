//! A healthy Redis that is far away or stalls, under the default deadline.

use std::time::Duration;

use futures_util::{future::join_all, poll};
use tower_quota::{ManualClock, RedisStore};

use crate::{
    node::Node,
    site::{admitted, rule},
    support::{
        eventually,
        http::request,
        redis::{Proxy, Redis},
    },
};

struct Link {
    redis: Redis,
    proxy: Proxy,
    clock: ManualClock,
}

impl Link {
    fn with_round_trip(milliseconds: u64) -> Self {
        let redis = Redis::start();
        let proxy = Proxy::to(redis.port);
        proxy.set_latency(Duration::from_millis(milliseconds));
        Self { redis, proxy, clock: ManualClock::new() }
    }

    async fn node(&self, fields: &str) -> Node {
        let store = RedisStore::builder(self.proxy.url()).clock(self.clock.clone());
        Node::on(store.open().unwrap(), &self.clock, &rule(fields)).await
    }

    /// A node that sees what Redis has, and nothing else.
    async fn witness(&self, fields: &str) -> Node {
        let store = RedisStore::builder(self.redis.url()).clock(self.clock.clone());
        Node::on(
            store.deadline(Duration::from_secs(20)).open().unwrap(),
            &self.clock,
            &rule(fields),
        )
        .await
    }
}

#[tokio::test]
async fn a_stall_leaves_no_slot_behind() {
    let (link, fields) = (Link::with_round_trip(0), "in_flight = 20; key = 'global'");
    let node = link.node(fields).await;
    link.proxy.stall();
    let running = join_all((0..16).map(|_| node.begin())).await;
    link.proxy.resume();
    // The clock stands still, so no slot can come back by running out.
    for request in running {
        request.expect("the node has room for it").end(200).await;
    }
    assert_eq!(node.stored().await, 20);
    assert_eq!(join_all((0..21).map(|_| node.begin())).await.iter().flatten().count(), 20);
}

#[tokio::test]
async fn a_slot_that_was_granted_alone_is_put_into_the_store() {
    let (link, fields) = (Link::with_round_trip(0), "in_flight = 2");
    let (node, witness) = (link.node(fields).await, link.witness(fields).await);
    link.proxy.cut();
    node.has_lost_the_store().await;
    let running = node.begin().await.unwrap();
    link.proxy.resume();
    eventually("the slot", async || witness.stored().await == 1).await;
    running.end(200).await;
    assert_eq!(node.stored().await, 2);
}

#[tokio::test]
async fn clients_who_only_succeed_are_never_blocked_by_a_distant_redis() {
    // The second round trip is over the deadline, so there every answer comes late.
    for round_trip in [60, 130] {
        let link = Link::with_round_trip(0);
        let node = link.node("limit = '5/hour'; count = [401]; block_for = '15m'").await;
        link.proxy.set_latency(Duration::from_millis(round_trip));
        let clients: Vec<_> = (1..=8).map(|client| format!("192.0.2.{client}")).collect();
        join_all(clients.iter().map(|client| admitted(&node.0, 12, || request(client, "/")))).await;
        link.proxy.set_latency(Duration::ZERO);
        node.stored().await;
        for client in &clients {
            let decision = node.limiter().peek(client).await;
            assert_eq!((decision.reason(), decision.remaining()), (None, 5), "{round_trip} ms");
        }
    }
}

#[tokio::test]
async fn a_denied_request_whose_answer_comes_late_is_given_back() {
    let link = Link::with_round_trip(0);
    let node = link.node("limit = '100/day'; on_store_error = 'deny'").await;
    link.proxy.stall();
    assert_eq!(join_all((0..10).map(|_| node.admits(1))).await, [0; 10]);
    link.proxy.resume();
    assert_eq!(node.stored().await, 100);
}

#[tokio::test]
async fn a_flood_at_a_distance_admits_exactly_a_daily_quota() {
    let link = Link::with_round_trip(60);
    let node = link.node("limit = '20000/day'").await;
    let passed: usize = join_all((0..3_000).map(|_| node.admits(9))).await.into_iter().sum();
    node.stored().await;
    assert!(passed <= 20_000, "{passed}");
    assert_eq!(passed + node.admits(100).await, 20_000);
}

#[tokio::test]
async fn requests_admitted_alone_count_while_they_run_although_redis_is_back() {
    for fields in [
        "limit = '10/day'; count = [200]",
        "limit = '10/day'; count = [200]; block_for = '1m'",
        "limit = '10/hour'; algorithm = 'sliding-log'; count = [200]",
    ] {
        let link = Link::with_round_trip(0);
        let node = link.node(fields).await;
        link.proxy.cut();
        node.has_lost_the_store().await;
        let running = join_all((0..6).map(|_| node.begin())).await;
        link.proxy.resume();
        eventually("the store", async || node.limiter().try_peek("192.0.2.1").await.is_ok()).await;
        assert_eq!(node.admits(10).await, 4, "{fields}");
        join_all(running.into_iter().map(|request| request.unwrap().end(200))).await;
        assert_eq!(node.stored().await, 0, "{fields}");
    }
}

/// Equal charges go to Redis as one. The node must add to its own count just those that it has not counted yet.
#[tokio::test]
async fn charges_that_share_an_answer_each_count_once_in_the_next_outage() {
    for given_up in [0, 5] {
        let link = Link::with_round_trip(0);
        let node = link.node("limit = '100/day'").await;
        let limiter = node.limiter();
        limiter.check("192.0.2.1").await.unwrap().refund();
        node.0.handle().flush().await.unwrap();
        // While this request runs, the node keeps a count of its own beside the store's answers.
        link.proxy.stall();
        let _running = limiter.check("192.0.2.1").await.unwrap();
        link.proxy.resume();
        eventually("the store", async || limiter.try_peek("192.0.2.1").await.is_ok()).await;

        link.proxy.stall();
        let mut checks: Vec<_> = (0..10).map(|_| Box::pin(limiter.check("192.0.2.1"))).collect();
        for check in &mut checks {
            assert!(poll!(check).is_pending());
        }
        for _ in 0..20 {
            tokio::task::yield_now().await;
        }
        drop(checks.remove(given_up));
        link.proxy.resume();
        assert!(join_all(checks).await.iter().all(Result::is_ok));

        link.proxy.cut();
        let mut passed = 0;
        while limiter.check("192.0.2.1").await.is_ok() {
            passed += 1;
        }
        assert_eq!(passed, 90, "the caller of charge {given_up} gave up");
    }
}

#[tokio::test]
async fn after_a_flush_no_request_that_ended_stays_charged() {
    let (link, fields) = (Link::with_round_trip(5), "limit = '100/day'; count = [401]");
    let node = link.node(fields).await;
    let running = join_all((0..20).map(|_| node.begin())).await;
    join_all(running.into_iter().map(|request| request.unwrap().end(200))).await;
    node.0.handle().flush().await.unwrap();
    link.proxy.cut();
    drop(node);
    assert_eq!(link.witness(fields).await.stored().await, 100);
}
