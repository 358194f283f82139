//! Three `server` processes under `wrk`, with one Redis, in real time.

use std::{
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use crate::support::{eventually, process::Process, redis::Redis, server::Server};

/// Low, so that even a busy machine offers several times as much. The burst is the same.
const RATE: f64 = 300.0;
const RUN: Duration = Duration::from_secs(12);

/// The fleet's totals at some moment between `from` and `to`.
struct Sample {
    from: Instant,
    admitted: f64,
    fallbacks: f64,
    calls: u64,
    to: Instant,
}

async fn total(servers: &[Server], parts: &[&str]) -> f64 {
    let each = servers.iter().map(|server| server.metric(parts));
    futures_util::future::join_all(each).await.iter().sum()
}

async fn sample(servers: &[Server], redis: &Redis) -> Sample {
    Sample {
        from: Instant::now(),
        admitted: total(servers, &["tower_quota_decisions_total", "allowed"]).await,
        fallbacks: total(servers, &["tower_quota_fallback_decisions_total"]).await,
        calls: redis.calls("evalsha") + redis.calls("eval"),
        to: Instant::now(),
    }
}

fn most_admitted(span: Duration) -> f64 {
    RATE + RATE * span.as_secs_f64()
}

#[tokio::test]
async fn three_servers_keep_the_bound_admit_nearly_all_and_call_seldom() {
    let redis = Redis::start();
    let rules = format!(
        "[[rule]]\nname = 'all'\nkey = 'global'\nlimit = '{RATE}/s'\nprefetch = true\non_store_error = 'deny'"
    );
    let servers = [(); 3].map(|()| Server::start(&rules, Some(&redis.url())));
    for server in &servers {
        eventually("a server to reach Redis", async || server.status("/").await == 200).await;
    }
    let sample = async || sample(&servers, &redis).await;
    let mut samples = vec![sample().await];
    let load = servers.each_ref().map(|server| {
        let mut wrk = Command::new("wrk");
        wrk.args(["-t1", "-c4", "-d120s", &format!("http://{}/", server.address)]);
        Process::spawn(wrk.stdout(Stdio::null()))
    });
    eventually("the load", async || sample().await.admitted > samples[0].admitted).await;
    let loaded = Instant::now();
    while loaded.elapsed() < RUN {
        samples.push(sample().await);
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
    drop(load);

    for (index, later) in samples.iter().enumerate() {
        for earlier in &samples[..index] {
            let (admitted, span) = (later.admitted - earlier.admitted, later.to - earlier.from);
            assert!(admitted <= most_admitted(span), "{admitted} in {span:?}");
        }
    }

    // The other promises hold while Redis answers, which a busy machine can keep it from doing in time.
    let spans = samples[1..].iter().zip(&samples[2..]);
    let answered = spans.filter(|(earlier, later)| later.fallbacks == earlier.fallbacks);
    let (time, admitted, calls) =
        answered.fold((Duration::ZERO, 0.0, 0), |(time, admitted, calls), (earlier, later)| {
            (
                time + (later.from - earlier.from),
                admitted + later.admitted - earlier.admitted,
                calls + later.calls - earlier.calls,
            )
        });
    assert!(time > RUN / 3, "Redis answered in time for only {time:?}");
    let of_exact = admitted / (RATE * time.as_secs_f64());
    let calls = calls as f64 / 3.0 / time.as_secs_f64();
    let seconds = samples[0].from.elapsed().as_secs_f64();
    let offered = total(&servers, &["tower_quota_decisions_total"]).await / seconds;
    println!(
        "offered {offered:.0}/s, {of_exact:.4} of exact in {time:.1?}, {calls:.1} calls/s a node"
    );
    assert!(offered > 2.0 * RATE && of_exact >= 0.97 && calls <= 40.0);
    for server in &servers {
        assert!(server.metric(&["tower_quota_leases_total"]).await / seconds <= 40.0);
    }
}
