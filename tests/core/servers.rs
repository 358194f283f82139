//! axum and plain hyper on real sockets.

use std::{convert::Infallible, time::Duration};

use axum::{Router, routing};
use bytes::Bytes;
use futures_util::future::join_all;
use http::{Request, Response};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use tokio::net::TcpListener;
use tower::ServiceBuilder;
use tower_quota::{Quota, RateLimitLayer, Rule};

use crate::{
    setup::*,
    support::http::{CLIENT, fetch, header, serve, text},
};

fn hello(layer: RateLimitLayer) -> Router {
    let hello = routing::get(async || "hello").post(async |body: String| body);
    Router::new().route("/", hello.clone()).route("/other", hello).layer(layer)
}

#[tokio::test]
async fn axum_answers_until_the_quota_is_spent_and_again_after_retry_after() {
    let (layer, clock) = timed([Rule::new("ip", Quota::per_minute(2))]);
    let server = serve(hello(layer)).await;
    for _ in 0..2 {
        let response = fetch(server, Request::get("/")).await;
        assert_eq!(header(&response, "content-length"), Some("5"));
        assert_eq!(text(response).await, "hello");
    }
    // With no proxy trusted, the header buys nothing.
    let refused = fetch(server, Request::get("/").header("x-forwarded-for", CLIENT)).await;
    assert_eq!(refused.status(), 429);
    assert_eq!(fetch(server, Request::head("/")).await.status(), 429);

    clock.advance(secs(header(&refused, "retry-after").unwrap().parse().unwrap()));
    let length = header(&refused, "content-length").unwrap().to_owned();
    assert_eq!(text(refused).await.len().to_string(), length);
    assert_eq!(fetch(server, Request::get("/")).await.status(), 200);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn clones_routes_and_connections_share_one_quota() {
    let layer = layer([Rule::new("ip", Quota::per_second(5))]);
    let servers = [serve(hello(layer.clone())).await, serve(hello(layer)).await];
    let calls = (0..100).map(|n| fetch(servers[n % 2], Request::get(["/", "/other"][n / 50])));
    let responses = join_all(calls).await;
    let count = |status| responses.iter().filter(|response| response.status() == status).count();
    assert_eq!((count(200), count(429)), (5, 95));
}

#[tokio::test]
async fn a_server_without_connect_info_answers_500() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let server = listener.local_addr().unwrap();
    tokio::spawn(axum::serve(listener, hello(RateLimitLayer::new(ONE))).into_future());
    assert_eq!(fetch(server, Request::get("/")).await.status(), 500);
}

#[tokio::test]
async fn requests_wait_for_their_turns_on_the_real_clock() {
    let rule = Rule::new("paced", Quota::per_second(20).burst(1)).max_wait(secs(60));
    let server = serve(hello(RateLimitLayer::builder().rule(rule).build().unwrap())).await;
    let start = std::time::Instant::now();
    let responses = join_all((0..5).map(|_| fetch(server, Request::get("/")))).await;
    assert!(responses.iter().all(|response| response.status() == 200));
    assert!(start.elapsed() >= Duration::from_millis(195));
}

#[tokio::test]
async fn plain_hyper_passes_its_peer_as_an_extension() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let server = listener.local_addr().unwrap();
    let layer = layer([Rule::new("ip", ONE)]);
    tokio::spawn(async move {
        while let Ok((socket, peer)) = listener.accept().await {
            let service = ServiceBuilder::new()
                .map_request(move |mut request: Request<Incoming>| {
                    request.extensions_mut().insert(peer);
                    request
                })
                .layer(layer.clone())
                .service_fn(|_: Request<Incoming>| async {
                    Ok::<_, Infallible>(Response::new(Full::new(Bytes::from("hello"))))
                });
            let http = hyper::server::conn::http1::Builder::new();
            tokio::spawn(
                http.serve_connection(TokioIo::new(socket), TowerToHyperService::new(service)),
            );
        }
    });
    assert_eq!(text(fetch(server, Request::get("/")).await).await, "hello");
    let refused = fetch(server, Request::get("/")).await;
    assert_eq!((refused.status().as_u16(), header(&refused, "retry-after")), (429, Some("60")));
}
