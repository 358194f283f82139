//! Three `server` processes on one Redis, with the default deadline.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use futures_util::future::join_all;

use crate::support::{eventually, redis::Redis, server::Server};

/// Each algorithm, and what it admits at once. A leaky bucket that may not queue lets one out.
const ALGORITHMS: [(&str, usize); 5] = [
    ("token-bucket", 20),
    ("leaky-bucket", 1),
    ("fixed-window", 20),
    ("sliding-window", 20),
    ("sliding-log", 20),
];

fn rules() -> String {
    let rule = |(name, _)| {
        let wait = if name == "leaky-bucket" { "max_wait = '1ms'" } else { "" };
        format!(
            "[[rule]]\nname = '{name}'\nalgorithm = '{name}'\npath = '/{name}/{{client}}'\n\
             key = 'param:client'\nlimit = '20/month'\n{wait}\n"
        )
    };
    ALGORITHMS.map(rule).concat()
}

/// Sends 30 requests to each server at once, and returns how many passed.
async fn flood(servers: &[Server], uri: &str) -> usize {
    let statuses = join_all(servers.iter().cycle().take(90).map(|server| server.status(uri))).await;
    assert!(statuses.iter().all(|status| [200, 429].contains(status)), "{statuses:?}");
    statuses.iter().filter(|&&status| status == 200).count()
}

/// A flood in which a node fell back says nothing of exactness, so a new client tries again.
async fn are_exact(servers: &[Server]) {
    static CLIENTS: AtomicU32 = AtomicU32::new(0);
    for (name, limit) in ALGORITHMS {
        eventually("a flood that Redis decides", async || {
            let before = fallbacks(servers).await;
            let uri = format!("/{name}/{}", CLIENTS.fetch_add(1, Relaxed));
            let passed = flood(servers, &uri).await;
            let by_redis = fallbacks(servers).await == before;
            assert!(!by_redis || passed == limit, "{name}: {passed}");
            by_redis
        })
        .await;
    }
}

async fn fallbacks(servers: &[Server]) -> Vec<f64> {
    join_all(servers.iter().map(|server| server.metric(&["fallback_decisions_total"]))).await
}

#[tokio::test]
async fn three_servers_are_exact_before_and_after_an_outage_and_answer_during_it() {
    let mut redis = Redis::start();
    let servers = [(); 3].map(|()| Server::start(&rules(), Some(&redis.url())));
    are_exact(&servers).await;
    redis.process.kill();
    for (name, limit) in ALGORITHMS {
        assert_eq!(flood(&servers, &format!("/{name}/outage")).await, 3 * limit, "{name}");
    }
    redis.restart();
    are_exact(&servers).await;
}
