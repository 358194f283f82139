//! `examples/llm_proxy.rs`.

use std::{net::SocketAddr, sync::Arc};

use axum::{body::Body, middleware};
use futures_util::stream;
use http::{Request, Response};
use http_body_util::BodyExt;
use serde_json::json;
use tokio::sync::{Semaphore, mpsc};
use tower_quota::RateLimitLayer;

use crate::{
    client::{json_of, send_from},
    site::{Site, everywhere},
    support::{
        eventually,
        http::{header, serve, text},
        stores::{Kind, PATIENT, Rig},
    },
};

#[path = "../../examples/llm_proxy.rs"]
#[expect(dead_code, reason = "its `main`")]
mod example;

everywhere!(an_estimate_is_settled_down_and_up_after_the_stream);

async fn start(site: &Site) -> SocketAddr {
    serve(example::app(site.layer(), example::echo).unwrap()).await
}

/// Sends a prompt that is the account's name, `words` times.
async fn complete_as(
    server: SocketAddr,
    [account, model]: [&str; 2],
    words: usize,
    max_tokens: u32,
) -> Response<Body> {
    let request = Request::post("/v1/completions")
        .header("authorization", format!("Bearer {account}-key"))
        .header("content-type", "application/json");
    let prompt = format!("{account} ").repeat(words);
    let body = json!({ "model": model, "prompt": prompt, "max_tokens": max_tokens });
    send_from(1, server, request, body.to_string()).await
}

async fn complete(server: SocketAddr, words: usize, max_tokens: u32) -> Response<Body> {
    complete_as(server, ["ann", "small"], words, max_tokens).await
}

/// What the response says is left under `rule`.
fn left(response: &Response<Body>, rule: &str) -> u64 {
    let field = header(response, "ratelimit").unwrap();
    let (_, rest) = field.split_once(&format!("\"{rule}\";r=")).expect(field);
    rest.split([';', ',']).next().unwrap().parse().unwrap()
}

/// Reads it from a request for the whole quota, which is refused once any is used, and so is charged nothing.
async fn tokens_left(server: SocketAddr) -> u64 {
    left(&complete(server, 0, 1_000).await, "tokens")
}

async fn an_estimate_is_settled_down_and_up_after_the_stream(site: Site) {
    let server = start(&site).await;
    let response = complete(server, 4, 500).await;
    assert_eq!((left(&response, "requests"), left(&response, "tokens")), (59, 500));
    let policies = header(&response, "ratelimit-policy").unwrap();
    assert!(policies.ends_with(r#""requests";q=60;w=60, "tokens";q=1000;w=60"#), "{policies}");
    let states = header(&response, "ratelimit").unwrap();
    assert!(states.ends_with(r#""requests";r=59;t=1, "tokens";r=500;t=1"#), "{states}");
    assert_eq!(text(response).await, "ann ".repeat(4));
    eventually("the true cost of 8", async || tokens_left(server).await == 992).await;

    let response = complete(server, 210, 10).await;
    assert_eq!(left(&response, "tokens"), 982);
    assert_eq!(text(response).await, "ann ".repeat(10));
    eventually("the true cost of 220", async || tokens_left(server).await == 772).await;
}

#[tokio::test]
async fn a_running_stream_holds_its_estimate_and_a_hang_up_pays_for_what_was_sent() {
    let server = start(&Site::start(None)).await;
    let mut stream = complete(server, 450, 900).await.into_body();
    stream.frame().await.unwrap().unwrap();

    let refused = complete(server, 1, 125).await;
    assert_eq!((refused.status().as_u16(), header(&refused, "retry-after")), (429, Some("2")));
    assert_eq!(left(&refused, "tokens"), 100);
    assert_eq!(left(&refused, "requests"), 59, "a refused request is charged to neither");
    let error = json!({ "message": "The quota is used up", "type": "tokens", "code": "rate_limit_exceeded" });
    assert_eq!(json_of(refused).await, json!({ "error": error }));

    drop(stream);
    eventually("the settlement", async || tokens_left(server).await > 100).await;
    assert!(tokens_left(server).await < 550, "the prompt and the first word are paid for");
}

#[tokio::test]
async fn requests_have_a_limit_of_their_own() {
    let site = Site::start(None);
    let server = start(&site).await;
    for _ in 0..60 {
        let response = complete(server, 1, 0).await;
        assert_eq!(response.status(), 200);
        text(response).await;
    }
    let refused = complete(server, 1, 5).await;
    assert_eq!((header(&refused, "retry-after"), left(&refused, "requests")), (Some("1"), 0));
    assert_eq!(json_of(refused).await["error"]["type"], "requests");
    site.wait(1);
    // The 60 that passed cost a token each, the refused one none, and the second gives 16 back.
    eventually("the true costs", async || tokens_left(server).await == 956).await;
    assert_eq!(complete(server, 1, 0).await.status(), 200);
}

#[tokio::test]
async fn a_request_without_max_tokens_pays_one_token_and_gets_no_reply() {
    let server = start(&Site::start(None)).await;
    let request = Request::post("/v1/completions")
        .header("authorization", "Bearer ann-key")
        .header("content-type", "application/json");
    let body = json!({ "model": "small", "prompt": "tell me a story" });
    assert_eq!(send_from(1, server, request, body.to_string()).await.status(), 422);
    assert_eq!(tokens_left(server).await, 999);
}

#[tokio::test]
async fn a_wrong_key_and_a_request_that_can_never_fit_are_not_told_to_retry() {
    let server = start(&Site::start(None)).await;
    let huge = complete(server, 1, 1_001).await;
    assert_eq!((huge.status().as_u16(), header(&huge, "retry-after")), (429, None));
    assert_eq!(left(&huge, "tokens"), 1_000);
    assert_eq!(complete_as(server, ["invented", "small"], 1, 1).await.status(), 401);
}

#[tokio::test]
async fn two_nodes_on_redis_limit_tokens_for_each_account_and_model() {
    let site = Site::start(Some(Kind::Redis));
    let (one, other) = (start(&site).await, start(&site).await);
    text(complete(one, 899, 1).await).await;
    // Until the true cost has reached Redis, this passes and is settled at nothing.
    eventually("the true cost", async || complete(other, 0, 101).await.status() == 429).await;
    assert_eq!(json_of(complete(other, 0, 101).await).await["error"]["type"], "tokens");
    for caller in [["ann", "large"], ["bob", "small"]] {
        let response = complete_as(other, caller, 1, 101).await;
        assert_eq!((response.status().as_u16(), left(&response, "tokens")), (200, 899));
    }
}

#[tokio::test]
async fn on_two_nodes_a_quiet_tenant_is_served_ahead_of_a_floods_backlog() {
    const SLOTS: usize = 20;
    const BACKLOG_OF_A_NODE: usize = 18;

    // The upstream reports each call that it begins, with its node, and ends one for each permit.
    let (ends, (begin, mut begun)) = (Arc::new(Semaphore::new(0)), mpsc::unbounded_channel());
    let permits = ends.clone();
    let upstream = move |node: usize, completion: example::Completion| {
        begin.send((node, completion.prompt)).unwrap();
        let permits = permits.clone();
        stream::once(async move {
            permits.acquire().await.unwrap().forget();
            "done".to_owned()
        })
    };
    let (rig, arrivals) = (Rig::start(Kind::Redis), Arc::new(Semaphore::new(0)));
    let mut nodes = Vec::new();
    for node in 0..2 {
        let upstream = upstream.clone();
        let upstream = move |completion| upstream(node, completion);
        let limits = RateLimitLayer::builder().store(rig.store_in_real_time(PATIENT));
        let arrivals = arrivals.clone();
        let count = middleware::map_request(move |request: Request<Body>| {
            arrivals.add_permits(1);
            async { request }
        });
        nodes.push(serve(example::app(limits, upstream).unwrap().layer(count)).await);
    }
    let mut calls = Vec::new();
    let mut call = async |node, account| {
        let reply = async move { text(complete_as(node, [account, "small"], 1, 1).await).await };
        calls.push(tokio::spawn(reply));
        arrivals.acquire().await.unwrap().forget();
    };

    for &node in nodes.iter().cycle().take(SLOTS) {
        call(node, "ann").await;
        begun.recv().await.unwrap();
    }
    for &node in nodes.iter().cycle().take(2 * BACKLOG_OF_A_NODE) {
        call(node, "ann").await;
    }
    call(nodes[0], "bob").await;
    assert!(begun.is_empty(), "the nodes share their slots");

    let mut ahead = Vec::new();
    loop {
        ends.add_permits(1);
        let next = tokio::time::timeout(PATIENT, begun.recv()).await.unwrap();
        match next.unwrap() {
            (_, prompt) if prompt == "bob " => break,
            (node, _) => ahead.push(node),
        }
    }
    // In order of arrival, the whole backlog of its node would come first. Turns are taken within a node, so
    // the other one may win some slots meanwhile.
    let of_its_node = ahead.iter().filter(|&&node| node == 0).count();
    assert!(of_its_node < BACKLOG_OF_A_NODE / 2, "the flood went first on the nodes {ahead:?}");

    ends.add_permits(calls.len());
    for call in calls {
        assert_eq!(call.await.unwrap(), "done");
    }
}
