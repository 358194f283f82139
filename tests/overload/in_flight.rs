//! In-flight limits on one node.

use http_body_util::BodyExt;
use tonic::{Code, transport};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tower_quota::{RateLimitLayer, Rule};

use crate::{
    rig::{Metrics, SECOND, begun, call, layer, poll, rules},
    support::{
        eventually,
        http::{CLIENT, header, passes, status},
    },
};

#[tokio::test]
async fn each_key_has_its_slots_and_the_rest_get_429() {
    let from_code = RateLimitLayer::builder().rule(Rule::named("r").in_flight(2)).build().unwrap();
    for layer in [from_code, layer("in_flight = 2").0] {
        let (first, _second) = (begun(&layer, "/hang").await, begun(&layer, "/hang").await);
        let refused = call(&layer, "/").await;
        assert_eq!(refused.status(), 429);
        assert_eq!(header(&refused, "retry-after"), Some("1"));
        assert!(header(&refused, "ratelimit-policy").unwrap().contains("concurrent-requests"));
        assert_eq!(passes(&layer, "198.51.100.1", 5).await, 5);

        drop(first);
        assert_eq!(status(&layer, "/").await, 200);
    }
}

#[tokio::test]
async fn a_slot_is_held_until_the_body_ends_or_fails() {
    for uri in ["/chunks", "/broken-body"] {
        let (layer, clock) = layer("in_flight = 1");
        let mut body = call(&layer, uri).await.into_body();
        clock.advance(3_600 * SECOND);
        body.frame().await.unwrap().unwrap();
        assert_eq!(status(&layer, "/").await, 429);
        while let Some(Ok(_)) = body.frame().await {}
        assert_eq!(status(&layer, "/").await, 200, "{uri}");

        let _next = begun(&layer, "/hang").await;
        drop(body);
        assert_eq!(status(&layer, "/").await, 429, "{uri} freed a slot twice");
    }
}

#[tokio::test]
async fn a_grpc_stream_holds_its_slot_until_it_ends() {
    let (layer, _clock) = layer("in_flight = 1");
    let (mut reporter, health) = tonic_health::server::health_reporter();
    let incoming = transport::server::TcpIncoming::bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let url = format!("http://{}", incoming.local_addr().unwrap());
    let server = transport::Server::builder().layer(layer).add_service(health);
    tokio::spawn(server.serve_with_incoming(incoming));
    let channel = transport::Endpoint::new(url).unwrap().connect().await.unwrap();
    let mut client = HealthClient::new(channel);
    let whole = HealthCheckRequest::default;

    let mut stream = client.watch(whole()).await.unwrap().into_inner();
    stream.message().await.unwrap().unwrap();
    assert_eq!(client.check(whole()).await.unwrap_err().code(), Code::ResourceExhausted);
    drop(stream);
    eventually("a cancelled stream's slot", async || client.check(whole()).await.is_ok()).await;

    let mut stream = client.watch(whole()).await.unwrap().into_inner();
    reporter.clear_service_status("").await;
    while stream.message().await.unwrap().is_some() {}
    let unknown = client.check(whole()).await.unwrap_err();
    assert_eq!(unknown.code(), Code::NotFound, "an ended stream kept its slot");
}

#[tokio::test]
async fn a_request_that_another_rule_refuses_takes_no_slot() {
    let (layer, _clock) = layer(
        "in_flight = 1\n[[rule]]\nname = \"none\"\npath = \"/no\"\nkey = \"global\"\nlimit = \"1/h\"",
    );
    assert_eq!(status(&layer, "/no").await, 200);
    let refused = call(&layer, "/no").await;
    assert_eq!(refused.status(), 429);
    assert_eq!(status(&layer, "/").await, 200);
}

#[tokio::test]
async fn waiters_are_served_in_order_and_a_newcomer_does_not_overtake() {
    let (layer, _clock) = layer("in_flight = 1\nmax_wait = \"5s\"");
    let mut holder = call(&layer, "/endless").await;
    let mut line = Vec::new();
    for _ in 0..3 {
        line.push(begun(&layer, "/endless").await);
    }
    for _ in 0..5 {
        drop(holder);
        line.push(begun(&layer, "/endless").await);
        for later in line[1..].iter_mut().rev() {
            assert!(poll(later).await.is_none());
        }
        holder = poll(&mut line.remove(0)).await.expect("the first in line");
        assert_eq!(holder.status(), 200);
    }
}

#[tokio::test]
async fn each_waiter_gives_up_at_its_own_deadline() {
    let (layer, clock) = layer("in_flight = 1\nmax_wait = \"5s\"");
    let holder = begun(&layer, "/hang").await;
    let mut first = begun(&layer, "/").await;
    clock.advance(3 * SECOND);
    let mut second = begun(&layer, "/").await;
    clock.advance(2 * SECOND - SECOND / 1_000);
    assert!(poll(&mut first).await.is_none());
    clock.advance(SECOND / 1_000);
    assert_eq!(poll(&mut first).await.unwrap().status(), 429);
    assert!(poll(&mut second).await.is_none());
    drop(holder);
    assert_eq!(poll(&mut second).await.unwrap().status(), 200);
}

#[tokio::test]
async fn a_waiter_that_leaves_passes_its_turn_to_one_other() {
    let (layer, _clock) = layer("in_flight = 1\nmax_wait = \"5s\"");
    let holder = begun(&layer, "/hang").await;
    let first = begun(&layer, "/endless").await;
    let (mut second, mut third) = (begun(&layer, "/endless").await, begun(&layer, "/").await);
    drop((holder, first));
    let second = poll(&mut second).await.unwrap();
    assert!(poll(&mut third).await.is_none());
    drop(second);
    assert_eq!(poll(&mut third).await.unwrap().status(), 200);
}

#[tokio::test]
async fn held_slots_count_through_a_reload() {
    let (layer, _clock) = layer("in_flight = 2");
    let (first, second) = (begun(&layer, "/hang").await, begun(&layer, "/hang").await);
    layer.handle().reload(rules("in_flight = 3")).unwrap();
    let third = begun(&layer, "/hang").await;
    assert_eq!(status(&layer, "/").await, 429);

    layer.handle().reload(rules("in_flight = 1")).unwrap();
    drop((first, third));
    assert_eq!(status(&layer, "/").await, 429);
    drop(second);
    assert_eq!(status(&layer, "/").await, 200);
}

#[tokio::test]
async fn a_request_and_a_limiter_share_the_slots_and_the_line() {
    let (layer, clock) = layer("in_flight = 1");
    let limiter = layer.handle().limiter("r").unwrap();
    let mut fence = 0;
    // A block gives the key another form in the table, and a long pause has it forgotten.
    for (blocked, pause) in [(false, 0), (false, 3_600), (true, 0), (false, 3_600), (false, 0)] {
        clock.advance(pause * SECOND);
        assert_eq!(passes(&layer, "198.51.100.1", 500).await, 500);
        let request = begun(&layer, "/hang").await;
        if blocked {
            limiter.block(CLIENT, SECOND).await.unwrap();
            clock.advance(SECOND);
        }
        let mut waiter = Box::pin(limiter.wait(CLIENT));
        assert!(poll(&mut waiter).await.is_none());
        drop(request);
        let permit = poll(&mut waiter).await.unwrap().unwrap();
        assert_eq!(status(&layer, "/").await, 429);
        assert!(std::mem::replace(&mut fence, permit.fence()) < permit.fence());
    }
}

#[tokio::test]
async fn a_held_slot_outlasts_a_flood_at_the_cap() {
    let (layer, clock) = layer("in_flight = 1\nmax_keys = 8");
    let _held = begun(&layer, "/hang").await;
    for client in 0..1_000 {
        clock.advance(SECOND / 100);
        assert_eq!(passes(&layer, &format!("10.0.{}.{}", client / 250, client % 250), 1).await, 1);
    }
    assert_eq!(status(&layer, "/").await, 429);
}

#[tokio::test]
async fn slots_are_measured() {
    let metrics = Metrics::new();
    let _recording = metrics.record();
    let (layer, clock) = layer("in_flight = 1\nmax_wait = \"5s\"");
    let holder = begun(&layer, "/hang").await;
    clock.advance(SECOND);
    let waiter = begun(&layer, "/").await;
    assert_eq!(metrics.get("in_flight"), 1.0);
    clock.advance(2 * SECOND);
    drop(holder);
    drop(waiter.await);
    assert_eq!(metrics.get("in_flight"), 0.0);
    assert_eq!(metrics.get("slot_wait_seconds_sum"), 2.0);
    assert_eq!(metrics.get("slot_held_seconds_sum"), 3.0);
    assert_eq!(metrics.get("slot_held_seconds_count"), 2.0);
    assert_eq!((metrics.decisions("allowed"), metrics.decisions("refused")), (2.0, 0.0));
}
