//! `reserve` and `[[priority]]`.

use http::Method;
use tower_quota::{Limiter, ManualClock, Match, Quota, RateLimitLayer, Rule};

use crate::{
    rig::{SECOND, call, layer, poll, rules, store},
    support::{
        http::{header, request, send, status},
        redis::Redis,
    },
};

const CHECKOUT: &str = "[[priority]]\npath = \"/checkout\"";

/// How many of twenty requests pass. Their responses, and so their slots, go into `held`.
async fn admitted(
    layer: &RateLimitLayer,
    uri: &str,
    held: &mut Vec<axum::response::Response>,
) -> usize {
    let before = held.len();
    for _ in 0..20 {
        held.extend(Some(call(layer, uri).await).filter(|response| response.status() == 200));
    }
    held.len() - before
}

#[tokio::test]
async fn the_reserve_is_left_to_priority_requests_by_each_algorithm_in_each_store() {
    let (redis, clock) = (Redis::start(), ManualClock::new());
    let limits = ["token-bucket", "fixed-window", "sliding-window", "sliding-log"]
        .map(|algorithm| format!("limit = \"10/min\"\nalgorithm = \"{algorithm}\""));
    for limit in limits.iter().map(String::as_str).chain(["in_flight = 10"]) {
        let text = format!("{limit}\nreserve = 0.3\n[[priority]]\npath = \"/endless\"");
        let node = || RateLimitLayer::builder().rules(rules(&text)).clock(clock.clone());
        for node in [node(), node().store(store(&redis, Some(&clock)))] {
            let (layer, mut held) = (node.build().unwrap(), Vec::new());
            assert_eq!(admitted(&layer, "/chunks", &mut held).await, 7, "{limit}");
            assert_eq!(admitted(&layer, "/endless", &mut held).await, 3, "{limit}");
        }
    }
}

#[tokio::test]
async fn a_leaky_bucket_keeps_the_end_of_its_queue() {
    let (layer, _clock) = layer(&format!(
        "limit = \"10/s\"\nalgorithm = \"leaky-bucket\"\nreserve = 0.3\n{CHECKOUT}"
    ));
    assert_eq!(status(&layer, "/").await, 200);
    let mut queue = Vec::new();
    for (uri, queued) in [("/", 7), ("/checkout", 10)] {
        for _ in 0..20 {
            let mut request = call(&layer, uri);
            match poll(&mut request).await {
                Some(response) => assert_eq!(response.status(), 429),
                None => queue.push(request),
            }
        }
        assert_eq!(queue.len(), queued);
    }
}

#[tokio::test]
async fn a_priority_request_does_not_stand_in_line_behind_those_kept_from_the_reserve() {
    let (layer, _clock) =
        layer(&format!("in_flight = 2\nreserve = 0.5\nmax_wait = \"5s\"\n{CHECKOUT}"));
    let _holder = call(&layer, "/endless").await;
    let mut waiter = call(&layer, "/");
    assert!(poll(&mut waiter).await.is_none());
    let checkout = poll(&mut call(&layer, "/checkout")).await.expect("the reserved slot is free");
    assert_eq!(checkout.status(), 200);
}

#[tokio::test]
async fn headers_and_retry_after_leave_out_the_reserve() {
    let (layer, clock) = layer(&format!("limit = \"4/min\"\nreserve = 0.5\n{CHECKOUT}"));
    assert!(header(&call(&layer, "/").await, "ratelimit").unwrap().contains("r=1"));
    for _ in 0..3 {
        assert_eq!(status(&layer, "/checkout").await, 200);
    }
    assert_eq!(header(&call(&layer, "/").await, "retry-after"), Some("45"));
    clock.advance(45 * SECOND);
    assert_eq!(status(&layer, "/").await, 200);
}

#[tokio::test]
async fn priority_from_code_needs_all_that_is_given_to_match() {
    let layer = RateLimitLayer::builder()
        .rule(Rule::new("r", Quota::per_hour(2)).reserve(0.5))
        .priority(Match::new().path("/pay/{*rest}").methods([Method::POST]).ips(["2001:db8::1"]))
        .build()
        .unwrap();
    assert_eq!(status(&layer, "/").await, 200);
    for (address, method, uri, expected) in [
        ("2001:db8::2", Method::POST, "/pay/1", 429),
        ("2001:db8::1", Method::GET, "/pay/1", 429),
        ("2001:db8::1", Method::POST, "/pay/../search", 429),
        ("2001:db8::1", Method::POST, "/pay/1", 200),
    ] {
        let response = send(&layer, request(address, uri).method(&method)).await;
        assert_eq!(response.status(), expected, "{address} {method} {uri}");
    }
}

#[tokio::test]
async fn a_reload_moves_the_reserve_and_who_may_use_it() {
    let (layer, _clock) = layer(&format!("limit = \"10/h\"\nreserve = 0.5\n{CHECKOUT}"));
    let held = &mut Vec::new();
    assert_eq!(admitted(&layer, "/", held).await, 5);
    let moved = "limit = \"10/h\"\nreserve = 0.2\n[[priority]]\npath = \"/refund\"";
    layer.handle().reload(rules(moved)).unwrap();
    assert_eq!(admitted(&layer, "/checkout", held).await, 3);
    assert_eq!(admitted(&layer, "/refund", held).await, 2);
}

#[tokio::test]
async fn a_limiter_has_priority_on_request() {
    let limiter = Limiter::builder("r").limit(Quota::per_hour(10)).reserve(0.2).build().unwrap();
    assert!(limiter.check_n("all", 8).await.is_ok());
    assert!(limiter.check("all").await.is_err());
    assert!(limiter.with_priority().check_n("all", 2).await.is_ok());
}
