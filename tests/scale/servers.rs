//! Three `server` processes under `wrk`, with one Redis, in real time.

use std::{
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use crate::support::{eventually, process::Process, redis::Redis, server::Server};

/// Low, so that even a busy machine offers several times as much. The burst is the same.
const RATE: f64 = 300.0;
const RUN: Duration = Duration::from_secs(12);

/// What the fleet had admitted at some moment between `from` and `to`.
struct Sample {
    from: Instant,
    admitted: f64,
    to: Instant,
}

async fn total(servers: &[Server], parts: &[&str]) -> f64 {
    let each = servers.iter().map(|server| server.metric(parts));
    futures_util::future::join_all(each).await.iter().sum()
}

async fn sample(servers: &[Server]) -> Sample {
    let from = Instant::now();
    let admitted = total(servers, &["tower_quota_decisions_total", "allowed"]).await;
    Sample { from, admitted, to: Instant::now() }
}

fn most_admitted(span: Duration) -> f64 {
    RATE + RATE * span.as_secs_f64()
}

/// Checks the bound, and the rest too unless Redis missed its deadline. Says whether it checked all.
async fn run() -> bool {
    let redis = Redis::start();
    let rules = format!(
        "[[rule]]\nname = 'all'\nkey = 'global'\nlimit = '{RATE}/s'\nprefetch = true\non_store_error = 'deny'"
    );
    let servers = [(); 3].map(|()| Server::start(&rules, Some(&redis.url())));
    for server in &servers {
        eventually("a server to reach Redis", async || server.status("/").await == 200).await;
    }
    let fallbacks = async || total(&servers, &["tower_quota_fallback_decisions_total"]).await;
    let (fallbacks_before, calls_before) = (fallbacks().await, redis.calls("evalsha"));
    let mut samples = vec![sample(&servers).await];
    let started = Instant::now();
    let load = servers.each_ref().map(|server| {
        let mut wrk = Command::new("wrk");
        wrk.args(["-t1", "-c4", "-d120s", &format!("http://{}/", server.address)]);
        Process::spawn(wrk.stdout(Stdio::null()))
    });
    eventually("the load", async || sample(&servers).await.admitted > samples[0].admitted).await;
    let loaded = Instant::now();
    while loaded.elapsed() < RUN {
        tokio::time::sleep(Duration::from_millis(100)).await;
        samples.push(sample(&servers).await);
    }
    drop(load);

    for (index, later) in samples.iter().enumerate() {
        for earlier in &samples[..index] {
            let (admitted, span) = (later.admitted - earlier.admitted, later.to - earlier.from);
            assert!(admitted <= most_admitted(span), "{admitted} in {span:?}");
        }
    }
    if fallbacks().await > fallbacks_before {
        return false;
    }
    let last = samples.last().unwrap();
    let of_exact = (last.admitted - samples[0].admitted) / most_admitted(last.from - loaded);
    // Charges are EVALSHA. Heartbeats are EVAL, one a second from each node whatever its keys.
    let (calls, heartbeats) = (redis.calls("evalsha") - calls_before, redis.calls("eval"));
    let seconds = started.elapsed().as_secs_f64();
    let offered = total(&servers, &["tower_quota_decisions_total"]).await / seconds;
    let calls = calls as f64 / 3.0 / seconds;
    println!(
        "offered {offered:.0}/s, {of_exact:.4} of exact, {calls:.1} calls/s a node, {heartbeats} EVAL"
    );
    assert!(offered > 2.0 * RATE && of_exact >= 0.97 && calls <= 40.0);
    for server in &servers {
        assert!(server.metric(&["tower_quota_leases_total"]).await / seconds <= 40.0);
    }
    true
}

#[tokio::test]
async fn three_servers_keep_the_bound_admit_nearly_all_and_call_seldom() {
    // The promises hold while Redis answers, which a busy machine can keep it from doing in time.
    for _ in 0..4 {
        if run().await {
            return;
        }
    }
    panic!("Redis missed its deadline in every run");
}
