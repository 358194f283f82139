//! Passwords that are tokens, and expire.

use std::sync::{Arc, Mutex};

use tokio::time::{self, sleep};
use tower_quota::{Limiter, Quota, Reason, RedisCredentials};

use crate::{
    common::*,
    support::{
        eventually,
        logs::Logs,
        redis::{Cluster, Redis},
    },
};

/// Issues tokens for the user `quota`. Only the latest is valid.
#[derive(Clone)]
struct Issuer(Arc<Mutex<Result<String, &'static str>>>);

impl Issuer {
    fn new() -> Self {
        Self(Arc::new(Mutex::new(Err("no token yet"))))
    }

    fn issue(&self, servers: &[Redis], number: u32) {
        let token = format!("hunter{number}");
        for redis in servers {
            redis.run::<()>(&[
                "ACL",
                "SETUSER",
                "quota",
                "on",
                "resetpass",
                &format!(">{token}"),
                "~*",
                "+@all",
            ]);
        }
        *self.0.lock().unwrap() = Ok(token);
    }

    fn limiter(&self, url: &str) -> Limiter {
        let issuer = self.clone();
        let store = patient(url).credentials(move || {
            let token = issuer.0.lock().unwrap().clone();
            async { token.map(|token| RedisCredentials::new("quota", token)) }
        });
        strict("api", Quota::per_month(1_000), &store.open().unwrap()).build().unwrap()
    }
}

#[tokio::test]
async fn a_password_that_changes_under_load_is_fetched_for_each_connection() {
    let (single, cluster) = ([Redis::start()], Cluster::start(false));
    for (servers, url) in [(&single[..], single[0].url()), (&cluster.nodes, cluster.url())] {
        let (issuer, logs) = (Issuer::new(), Logs::capture());
        issuer.issue(servers, 0);
        let limiter = issuer.limiter(&url);
        let load = async {
            for key in 0u64.. {
                reason(&limiter, key).await;
                sleep(SECOND / 1_000).await;
            }
        };
        let changes = async {
            for number in 1..=3 {
                reaches_store(&limiter).await;
                issuer.issue(servers, number);
                for redis in servers {
                    redis.run::<()>(&["CLIENT", "KILL", "USER", "quota"]);
                }
                for redis in servers {
                    let before = redis.calls("evalsha");
                    eventually("charges", async || redis.calls("evalsha") > before + 1).await;
                }
            }
        };
        tokio::select! { () = load => {}, () = changes => {} }
        assert_eq!(logs.count("hunter"), 0, "{}", logs.text());
    }
}

#[tokio::test]
async fn an_open_connection_logs_in_again_with_a_new_token() {
    let (servers, issuer) = ([Redis::start()], Issuer::new());
    issuer.issue(&servers, 0);
    let limiter = issuer.limiter(&servers[0].url());
    reaches_store(&limiter).await;
    for (token, logins) in [(0, 1), (1, 2)] {
        issuer.issue(&servers, token);
        time::pause();
        time::advance(61 * SECOND).await;
        time::resume();
        _ = limiter.check("ann").await.unwrap();
        _ = limiter.check("ann").await.unwrap();
        assert_eq!(servers[0].calls("auth"), logins);
    }
}

#[tokio::test]
async fn a_provider_that_fails_is_logged_once_and_asked_again() {
    let (servers, issuer, logs) = ([Redis::start()], Issuer::new(), Logs::capture());
    let limiter = issuer.limiter(&servers[0].url());
    assert_eq!(reason(&limiter, "ann").await, Some(Reason::StoreUnavailable));
    sleep(SECOND).await;
    assert_eq!(logs.count("the credentials provider failed: no token yet"), 1, "{}", logs.text());
    issuer.issue(&servers, 0);
    reaches_store(&limiter).await;
}

#[tokio::test]
async fn a_provider_that_panics_does_not_end_the_store() {
    let (redis, first) = (Redis::start(), Mutex::new(true));
    let store = patient(&redis.url()).credentials(move || {
        let is_first = std::mem::take(&mut *first.lock().unwrap());
        async move {
            assert!(!is_first, "the provider's own bug");
            // The server needs no password, which is no reason to refuse one.
            Ok::<_, String>(RedisCredentials::new("", "spare"))
        }
    });
    reaches_store(&strict("api", Quota::per_day(1), &store.open().unwrap()).build().unwrap()).await;
}
