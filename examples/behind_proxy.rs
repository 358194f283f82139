//! A server behind a reverse proxy, which counts each client under the address that the proxy reports.
//! Here curl plays the proxy.
//!
//! ```sh
//! cargo run --example behind_proxy
//! curl -i -H 'x-forwarded-for: 203.0.113.7' http://127.0.0.1:3002/    # the third is refused
//! curl -i -H 'x-forwarded-for: 192.0.2.1, 203.0.113.7' http://127.0.0.1:3002/    # the same client
//! curl -i -H 'x-forwarded-for: 198.51.100.1' http://127.0.0.1:3002/    # another
//! ```
//!
//! Crate features: `axum` (the default).

use std::net::SocketAddr;

use axum::{Extension, Router, routing::get};
use tokio::net::TcpListener;
use tower_quota::{Quota, RateLimitLayer, Rule, Verdict};

async fn counted_as(Extension(verdict): Extension<Verdict>) -> String {
    verdict.decisions().iter().map(|decision| format!("counted as {}\n", decision.key())).collect()
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    tracing_subscriber::fmt::init();

    let limits = RateLimitLayer::builder()
        .rule(Rule::new("per-ip", Quota::per_minute(2)))
        // List your proxies and nothing else: whoever is trusted can name any client.
        .trusted_proxies(["127.0.0.1"])
        .expose_verdict(true)
        .build()?;
    let app = Router::new().route("/", get(counted_as)).layer(limits);

    let listener = TcpListener::bind("127.0.0.1:3002").await?;
    println!("listening on http://{}", listener.local_addr()?);
    Ok(axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?)
}
