//! An HTTP client that sends at most 5 requests a second to each host, and queues the rest.
//! It starts its own upstream, sends it 8 requests at once, and prints when each was answered.
//!
//! ```sh
//! cargo run --example outbound
//! ```
//!
//! Crate features: none.

use std::time::Instant;

use axum::{Router, routing::get};
use futures_util::future::join_all;
use http::Request;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tokio::net::TcpListener;
use tower::{ServiceBuilder, ServiceExt};
use tower_quota::{Algorithm, KeyedError, Limiter, Quota, RateLimitLayer};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}/", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, Router::new().route("/", get(async || "ok"))).into_future());

    // A leaky bucket spaces requests evenly, and its burst is the length of its queue.
    let limiter = Limiter::builder("upstream")
        .limit(Quota::per_second(5).burst(6))
        .algorithm(Algorithm::LeakyBucket)
        .build()?;
    let by_host = |request: &Request<String>| request.uri().host().unwrap_or_default().to_owned();
    let client = ServiceBuilder::new()
        .layer(RateLimitLayer::keyed(limiter, by_host))
        .service(Client::builder(TokioExecutor::new()).build_http());

    let (request, start) = (Request::get(url).body(String::new())?, Instant::now());
    let call = async |number| {
        let outcome = match client.clone().oneshot(request.clone()).await {
            Ok(response) => response.status().to_string(),
            Err(KeyedError::Refused(refusal)) => format!("not sent: {refusal}"),
            Err(KeyedError::Inner(error)) => format!("failed: {error}"),
        };
        println!("{:>5} ms  request {number}: {outcome}", start.elapsed().as_millis());
    };
    join_all((1..=8).map(call)).await;
    Ok(())
}
