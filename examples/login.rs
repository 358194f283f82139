//! Slows password guessing. An address that keeps failing is locked out for a minute, then for a quarter of
//! an hour, then for an hour each time. A correct login clears its record.
//!
//! ```sh
//! cargo run --example login
//! curl -i -d 'user=ann&password=guess' http://127.0.0.1:3000/login   # the right one is "sesame"
//! ```
//!
//! It uses the default features.

use std::{error::Error, net::SocketAddr, time::Duration};

use axum::{Form, Router, http::StatusCode, routing::post};
use serde::Deserialize;
use tokio::net::TcpListener;
use tower_quota::{Quota, RateLimitLayer, RateLimitLayerBuilder, Rule, extract};

/// The builder is the place to add a store and `trusted_proxies`.
pub(crate) fn app(limits: RateLimitLayerBuilder) -> Result<Router, tower_quota::Error> {
    let lock_out = Rule::new("login", Quota::per_minute(5))
        .count([401])
        .block_for([1, 15, 60].map(Duration::from_mins))
        .reset_on([200]);
    // A guesser can escape the lock-out with many addresses, or by logging in to an account of its own between
    // guesses. So the account that is tried is slowed too. If it were locked, anyone could lock its owner out.
    let by_account = Rule::new("login-account", Quota::per_minute(10))
        .key(extract::form("user"))
        .ignore_case(true)
        .count([401]);
    let limits = limits.rule(lock_out).rule(by_account).build()?;
    Ok(Router::new().route("/login", post(login).layer(limits)))
}

#[derive(Deserialize)]
struct Login {
    user: String,
    password: String,
}

/// A stand-in for your own check.
async fn login(Form(login): Form<Login>) -> StatusCode {
    match (&*login.user.trim().to_lowercase(), &*login.password) {
        ("ann", "sesame") | ("bob", "swordfish") => StatusCode::OK,
        _ => StatusCode::UNAUTHORIZED,
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let app = app(RateLimitLayer::builder())?;
    let listener = TcpListener::bind("127.0.0.1:3000").await?;
    Ok(axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?)
}
