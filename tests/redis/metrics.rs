//! The store's metrics, whenever the recorder comes and whatever it forgets.

use metrics::set_default_local_recorder;
use metrics_exporter_prometheus::PrometheusBuilder;
use tower_quota::{Quota, Reason};

use crate::{
    common::*,
    support::{
        eventually,
        logs::Logs,
        redis::{Proxy, Redis},
        server::sum,
    },
};

#[tokio::test]
async fn the_breaker_shows_in_a_recorder_that_has_never_seen_it() {
    let mut redis = Redis::start();
    let limiter = strict("api", Quota::per_day(9), &store(&redis.url())).build().unwrap();
    reaches_store(&limiter).await;
    let (port, logs) = (redis.port, Logs::capture());
    // A recorder that has dropped an idle series knows as little of it as a new one. No request prompts the store.
    let shows = async |value| {
        let recorder = Box::leak(Box::new(PrometheusBuilder::new().build_recorder()));
        let (scrape, _installed) = (recorder.handle(), set_default_local_recorder(recorder));
        let line =
            format!("tower_quota_store_breaker_open{{server=\"127.0.0.1:{port}\"}} {value}\n");
        eventually("the gauge", async || scrape.render().contains(&line)).await;
        assert!(scrape.render().contains("kind=\"timeout\"} 0"));
    };
    shows(0).await;
    redis.process.kill();
    eventually("the outage", async || logs.count("lost Redis") == 1).await;
    shows(1).await;
    shows(1).await;
}

#[tokio::test]
async fn trouble_that_leaves_the_breaker_closed_is_counted_and_logged_once() {
    let recorder = Box::leak(Box::new(PrometheusBuilder::new().build_recorder()));
    let (scrape, _installed) = (recorder.handle(), set_default_local_recorder(recorder));
    let (redis, logs) = (Redis::start(), Logs::capture());
    let proxy = Proxy::to(redis.port);
    let store = patient(&proxy.url()).max_queue(10).open().unwrap();
    let limiter = strict("api", Quota::per_day(99), &store).build().unwrap();
    for _ in 0..2 {
        assert_eq!(admitted(&limiter, "ann", 25).await, 10);
    }
    proxy.lose_replies(1);
    eventually("a lost reply", async || {
        reason(&limiter, "bob").await == Some(Reason::StoreUnavailable)
    })
    .await;
    let errors = |kind| sum(&scrape.render(), &["store_errors_total", kind]);
    assert_eq!(["queue_full", "dropped"].map(errors), [30.0, 1.0]);
    let lines = ["Redis: the queue is full", "Redis: the connection was lost", "lost Redis"];
    assert_eq!(lines.map(|line| logs.count(line)), [1, 1, 0], "{}", logs.text());
}
