//! Adaptive rules in the layer: from a rules file, through a reload, and as clients and metrics see them.

use std::collections::VecDeque;

use http_body_util::BodyExt;
use tower_quota::{ManualClock, RateLimitLayer};

use crate::{
    rig::{Metrics, SECOND, call, layer, poll, rules},
    support::http::{CLIENT, header, passes, request, send, status, text},
};

/// Offers 300 requests a second to a backend that ends one every 10 ms, and returns its longest queue.
async fn rush(
    layer: &RateLimitLayer,
    clock: &ManualClock,
    queue: &mut VecDeque<axum::response::Response>,
) -> usize {
    let mut longest = 0;
    for _ in 0..600 {
        for _ in 0..3 {
            let response = send(layer, request(CLIENT, "/")).await;
            assert!([200, 503].contains(&response.status().as_u16()));
            queue.extend((response.status() == 200).then_some(response));
        }
        longest = longest.max(queue.len());
        clock.advance(SECOND / 100);
        queue.pop_front();
    }
    longest
}

#[tokio::test]
async fn a_bound_is_measured_and_outlives_a_reload() {
    let metrics = Metrics::new();
    let _recording = metrics.record();
    let (layer, clock) = layer("in_flight = 1000\nadaptive = true");
    let mut queue = VecDeque::new();
    assert!(rush(&layer, &clock, &mut queue).await > 50);
    layer.handle().reload(rules("in_flight = 2000\nadaptive = true")).unwrap();
    assert!(rush(&layer, &clock, &mut queue).await <= 4);
    assert!((1.0..=4.0).contains(&metrics.get("adaptive_concurrency")));
    assert!(metrics.decisions("unavailable") > 1_000.0);

    layer.handle().reload(rules("in_flight = 2000\nkey = \"global\"")).unwrap();
    assert!(rush(&layer, &clock, &mut queue).await > 1_000);
}

#[tokio::test]
async fn errors_lower_each_algorithm_and_what_is_shed_gets_503() {
    for algorithm in ["token-bucket", "fixed-window", "sliding-window", "sliding-log"] {
        let metrics = Metrics::new();
        let _recording = metrics.record();
        let (layer, clock) =
            layer(&format!("limit = \"100/s\"\nalgorithm = \"{algorithm}\"\nadaptive = true"));
        for _ in 0..500 {
            assert_ne!(status(&layer, "/?status=500").await, 429);
            clock.advance(SECOND / 50);
        }
        assert!(metrics.get("adaptive_share") < 0.2, "{algorithm}");
        assert!(passes(&layer, CLIENT, 50).await < 20, "{algorithm}");
        let shed = call(&layer, "/").await;
        assert_eq!(shed.status(), 503);
        assert!(header(&shed, "retry-after").is_some());
        assert!(text(shed).await.contains("temporary-reduced-capacity"));

        for _ in 0..300 {
            status(&layer, "/").await;
            clock.advance(SECOND / 20);
        }
        assert_eq!(metrics.get("adaptive_share"), 1.0, "{algorithm}");
    }
}

#[tokio::test]
async fn a_body_that_fails_or_panics_is_a_failure_and_frees_its_slot() {
    for uri in ["/broken-body", "/panicking-body"] {
        let metrics = Metrics::new();
        let _recording = metrics.record();
        let (layer, clock) = layer("in_flight = 10\nadaptive = true");
        for _ in 0..50 {
            let response = call(&layer, uri).await;
            assert_eq!(response.status(), 200);
            assert!(!matches!(tokio::spawn(response.into_body().collect()).await, Ok(Ok(_))));
            clock.advance(SECOND / 50);
        }
        assert!(metrics.get("adaptive_share") < 1.0, "{uri}");
    }
}

#[tokio::test]
async fn the_ceiling_itself_is_the_usual_429() {
    let (layer, _clock) = layer("limit = \"5/min\"\nadaptive = true");
    assert_eq!(passes(&layer, CLIENT, 10).await, 5);
    assert_eq!(status(&layer, "/").await, 429);
}

#[tokio::test]
async fn a_wait_for_the_rule_s_own_turn_is_not_taken_for_the_service_s_queue() {
    let (layer, clock) = layer("limit = \"100/s\"\nburst = 1\nmax_wait = \"1s\"\nadaptive = true");
    let mut waiting = VecDeque::new();
    for _ in 0..500 {
        for _ in 0..2 {
            let mut request = call(&layer, "/");
            match poll(&mut request).await {
                Some(response) => assert_ne!(response.status(), 503),
                None => waiting.push_back(request),
            }
        }
        clock.advance(SECOND / 100);
        assert_eq!(waiting.pop_front().unwrap().await.status(), 200);
    }
}
