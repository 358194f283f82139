//! `examples/login.rs`.

use std::net::SocketAddr;

use futures_util::future::join_all;
use http::Request;

use crate::{
    client::send_from,
    site::{DAY, HOUR, MINUTE, Site, everywhere},
    support::http::{header, serve},
};

#[path = "../../examples/login.rs"]
#[expect(dead_code, reason = "its `main`")]
mod example;

everywhere!(lock_outs_grow_until_a_success_or_a_quiet_day);

async fn start(site: &Site) -> SocketAddr {
    serve(example::app(site.layer()).unwrap()).await
}

/// The status of one try from 127.0.0.`host`, and its `Retry-After`.
async fn log_in(server: SocketAddr, host: u8, user: &str, password: &str) -> (u16, Option<u64>) {
    let request =
        Request::post("/login").header("content-type", "application/x-www-form-urlencoded");
    let response =
        send_from(host, server, request, format!("user={user}&password={password}")).await;
    (response.status().as_u16(), header(&response, "retry-after").map(|wait| wait.parse().unwrap()))
}

/// Guesses until the address is locked out, and returns for how long.
async fn lock_out(server: SocketAddr) -> u64 {
    for guess in 0..5 {
        assert_eq!(log_in(server, 1, "ann", "guess").await, (401, None), "guess {guess}");
    }
    let (status, wait) = log_in(server, 1, "ann", "guess").await;
    assert_eq!(status, 429);
    wait.unwrap()
}

async fn lock_outs_grow_until_a_success_or_a_quiet_day(site: Site) {
    let server = start(&site).await;
    for time in [MINUTE, 15 * MINUTE, HOUR, HOUR] {
        assert_eq!(lock_out(server).await, time);
        assert_eq!(log_in(server, 2, "ann", "sesame").await.0, 200, "another address");
        site.wait(time - 1);
        assert_eq!(log_in(server, 1, "ann", "sesame").await, (429, Some(1)), "even the password");
        site.wait(1);
    }
    assert_eq!(log_in(server, 1, "ann", "sesame").await.0, 200);
    assert_eq!(lock_out(server).await, MINUTE, "after a success");
    site.wait(MINUTE + DAY + 1);
    assert_eq!(lock_out(server).await, MINUTE, "after a quiet day");
}

#[tokio::test]
async fn correct_logins_are_never_limited_and_parallel_guesses_are() {
    let server = start(&Site::start(None)).await;
    for _ in 0..30 {
        assert_eq!(log_in(server, 1, "ann", "sesame").await.0, 200);
    }
    let guesses = join_all((0..30).map(|_| log_in(server, 1, "ann", "guess"))).await;
    assert_eq!(guesses.iter().filter(|(status, _)| *status == 401).count(), 5);
}

#[tokio::test]
async fn a_login_of_ones_own_between_guesses_does_not_free_the_account_that_is_tried() {
    let site = Site::start(None);
    let server = start(&site).await;
    for user in ["ann", "+ANN"].repeat(5) {
        assert_eq!(log_in(server, 1, user, "guess").await.0, 401);
        assert_eq!(log_in(server, 1, "bob", "swordfish").await.0, 200);
    }
    assert_eq!(log_in(server, 1, "ann", "guess").await, (429, Some(6)));
    site.wait(6);
    assert_eq!(log_in(server, 2, "ann", "sesame").await.0, 200, "it is slowed, not locked");
}
