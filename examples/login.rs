//! Slows password guessing. Only failures count, both by address and by account.
//!
//! ```sh
//! cargo run --example login
//! curl -i -d 'user=ann&password=guess' http://127.0.0.1:3000/login   # the right one is "sesame"
//! ```
//!
//! It uses the default features.

use std::{error::Error, net::SocketAddr, time::Duration};

use axum::{Form, Router, extract::State, http::StatusCode, routing::post};
use serde::Deserialize;
use tokio::net::TcpListener;
use tower_quota::{Limiter, Quota, RateLimitLayer, Refusal, Rule};

#[derive(Deserialize)]
struct Login {
    user: String,
    password: String,
}

/// The account is in the body, which a layer does not read, so the handler checks it.
async fn login(
    State(by_account): State<Limiter>,
    Form(login): Form<Login>,
) -> Result<StatusCode, Refusal> {
    // Every spelling that reaches an account must count under one key.
    let user = login.user.trim().to_lowercase();
    // The charge comes first, so that parallel guesses cannot pass the limit.
    let attempt = by_account.check(&user).await?;
    if (user.as_str(), login.password.as_str()) != ("ann", "sesame") {
        return Ok(StatusCode::UNAUTHORIZED);
    }
    attempt.refund();
    Ok(StatusCode::OK)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    // One address that tries many accounts is locked out. The account's own 429 is a failure too.
    let by_address = Rule::new("login-address", Quota::per_hour(20))
        .count([401, 429])
        .block_for(Duration::from_secs(3_600));
    // Many addresses that try one account are only slowed: anyone could set off a long lock-out.
    let by_account = Limiter::builder("login-account").limit(Quota::per_minute(5)).build()?;

    let app = Router::new()
        .route("/login", post(login).layer(RateLimitLayer::builder().rule(by_address).build()?))
        .with_state(by_account);

    let listener = TcpListener::bind("127.0.0.1:3000").await?;
    Ok(axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?)
}
