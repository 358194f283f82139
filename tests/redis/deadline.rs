//! When the store gives up on Redis, when it must not, and how it returns.

use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::{self, Instant, sleep};
use tower_quota::{Limiter, Quota, Reason, RedisStore};

use crate::{
    common::*,
    support::{
        eventually,
        logs::Logs,
        redis::{Proxy, Redis},
    },
};

fn limiter(url: &str, deadline: Duration) -> Limiter {
    let store = RedisStore::builder(url).deadline(deadline).open().unwrap();
    strict("api", Quota::per_day(10), &store).build().unwrap()
}

/// Tokio rounds each timer up to a millisecond.
#[track_caller]
fn assert_took(start: Instant, millis: u128) {
    assert!((millis..=millis + 5).contains(&start.elapsed().as_millis()), "{:?}", start.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_mute_server_gets_the_policy_by_the_deadline_and_then_at_once() {
    let redis = Redis::start();
    redis.process.freeze();
    for url in [
        redis.url(),
        redis.url().replace("redis:", "redis+cluster:"),
        redis.url().replace("redis:", "redis+sentinel:") + "/main",
    ] {
        let (logs, start) = (Logs::capture(), Instant::now());
        let limiter = strict("api", Quota::per_day(10), &RedisStore::open(url).unwrap());
        let limiter = limiter.build().unwrap();
        assert_eq!(reason(&limiter, "ann").await, Some(Reason::StoreUnavailable));
        assert_took(start, 100);
        assert_eq!(logs.count("no answer within 100ms"), 1, "{}", logs.text());
        assert_eq!(reason(&limiter, "ann").now_or_never(), Some(Some(Reason::StoreUnavailable)));
    }
}

#[tokio::test]
async fn a_redis_that_is_down_at_start_or_for_a_minute_is_found() {
    let (mut redis, logs) = (Redis::start(), Logs::capture());
    redis.process.kill();
    let limiter = limiter(&redis.url(), 20 * SECOND);
    for outage in 1..=2 {
        assert_eq!(reason(&limiter, "ann").await, Some(Reason::StoreUnavailable));
        time::pause();
        sleep(60 * SECOND).await;
        time::resume();
        redis.restart();
        // It returns with no request to prompt it.
        eventually("the return", async || logs.count("Redis is back") == outage).await;
        // The charge from before the second outage is restored.
        limiter.flush().await.unwrap();
        assert_eq!(limiter.check("ann").await.unwrap().remaining(), 10 - outage as u64);
        assert_eq!(logs.count("lost Redis"), outage);
        redis.process.kill();
    }
}

#[tokio::test]
async fn a_call_is_decided_by_redis_after_a_script_flush_or_a_closed_connection() {
    let redis = Redis::with_config("timeout 1", &[]);
    let (limiter, logs) = (limiter(&redis.url(), 20 * SECOND), Logs::capture());
    let left = async || limiter.check("ann").await.unwrap().remaining();
    assert_eq!(left().await, 9);
    redis.run::<()>(&["SCRIPT", "FLUSH"]);
    assert_eq!(left().await, 8);
    sleep(2 * SECOND).await;
    assert_eq!(left().await, 7);
    assert_eq!(redis.run::<u32>(&["CLIENT", "KILL", "TYPE", "normal"]), 1);
    sleep(SECOND / 10).await;
    assert_eq!(left().await, 6);
    assert_eq!(logs.text(), "");
}

#[tokio::test]
async fn a_charge_whose_reply_is_lost_is_made_once() {
    let redis = Redis::start();
    let proxy = Proxy::to(redis.port);
    let limiter = limiter(&proxy.url(), 20 * SECOND);
    reaches_store(&limiter).await;
    proxy.lose_replies(1);
    assert_eq!(reason(&limiter, "ann").await, Some(Reason::StoreUnavailable));
    assert_eq!(limiter.check("ann").await.unwrap().remaining(), 8);
}

#[tokio::test]
async fn a_runtime_that_stalls_does_not_blame_redis() {
    let redis = Redis::start();
    let (proxy, logs) = (Proxy::to(redis.port), Logs::capture());
    proxy.set_latency(Duration::from_millis(20));
    let limiter = limiter(&proxy.url(), SECOND);
    // The first stall comes before the store has connected, and the others at each step of a call.
    for turns in 0..4 {
        let stall = async {
            for _ in 0..turns {
                tokio::task::yield_now().await;
            }
            // The proxy stalls with the runtime, so no reply is waiting when it wakes.
            proxy.stall();
            std::thread::sleep(SECOND * 11 / 10);
            proxy.resume();
        };
        let (reason, ()) = tokio::join!(biased; reason(&limiter, "ann"), stall);
        assert_eq!(reason, None, "after {turns} turns");
    }
    assert_eq!(logs.text(), "");
}

#[tokio::test]
async fn a_handshake_may_take_longer_than_the_deadline() {
    let redis = Redis::start();
    let proxy = Proxy::to(redis.port);
    proxy.set_latency(SECOND / 2);
    let limiter = limiter(&format!("{}/1", proxy.url()), SECOND / 5);
    assert_eq!(reason(&limiter, "ann").await, Some(Reason::StoreUnavailable));
    proxy.set_latency(Duration::ZERO);
    reaches_store(&limiter).await;
    assert_eq!(limiter.peek("ann").await.remaining(), 10, "a call that was given up was sent");
}

#[tokio::test]
async fn a_server_that_comes_and_goes_does_not_fill_the_log() {
    let (redis, logs) = (Redis::start(), Logs::capture());
    let limiter = limiter(&redis.url(), 20 * SECOND);
    for _ in 0..8 {
        reaches_store(&limiter).await;
        redis.run::<()>(&["CONFIG", "SET", "maxmemory", "1"]);
        assert_eq!(reason(&limiter, "ann").await, Some(Reason::StoreUnavailable));
        redis.run::<()>(&["CONFIG", "SET", "maxmemory", "0"]);
    }
    assert_eq!(logs.count("lost Redis"), 5);
}

#[tokio::test]
async fn a_lone_call_on_an_open_connection_has_the_deadline_each_time() {
    let (redis, logs) = (Redis::start(), Logs::capture());
    let limiter = limiter(&redis.url(), 2 * SECOND);
    for outage in 1..=2 {
        reaches_store(&limiter).await;
        redis.process.freeze();
        time::pause();
        let start = Instant::now();
        assert_eq!(reason(&limiter, "ann").await, Some(Reason::StoreUnavailable));
        assert_took(start, 2_000);
        time::resume();
        eventually("the loss", async || logs.count("lost Redis") == outage).await;
        redis.process.thaw();
        eventually("the return", async || logs.count("Redis is back") == outage).await;
    }
}

#[tokio::test]
async fn a_lone_caller_that_stops_polling_holds_up_nobody_and_pays_nothing_if_it_leaves() {
    let redis = Redis::start();
    let limiter = limiter(&redis.url(), 20 * SECOND);
    reaches_store(&limiter).await;
    let mut stalled = Box::pin(limiter.check("ann"));
    assert!(futures_util::poll!(&mut stalled).is_pending());
    assert_eq!(admitted(&limiter, "bob", 25).await, 10);
    assert_eq!(limiter.peek("ann").await.remaining(), 9);

    drop(stalled);
    eventually("the refund", async || limiter.peek("ann").await.remaining() == 10).await;
}
