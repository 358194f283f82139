//! Warm-up, on one node and for a fleet.

use tower_quota::{ManualClock, Quota, RateLimitLayer, Rule};

use crate::{
    rig::{Metrics, SECOND, layer, rules, store},
    support::{http::passes, redis::Redis},
};

const RULE: &str = "limit = \"30/s\"\nwarm_up = \"10s\"";

/// What passes in `seconds` of 100 requests a second, from many addresses and on each node in turn.
async fn saturate(nodes: &[RateLimitLayer], clock: &ManualClock, seconds: usize) -> usize {
    let mut passed = 0;
    for step in 0..100 * seconds {
        passed +=
            passes(&nodes[step % nodes.len()], &format!("198.51.100.{}", step % 250), 1).await;
        clock.advance(SECOND / 100);
    }
    passed
}

async fn warms_and_cools(nodes: &[RateLimitLayer], clock: &ManualClock) {
    for _ in 0..2 {
        let first = saturate(nodes, clock, 1).await;
        assert!((9..=12).contains(&first), "{first} in the first second");
        let between = saturate(nodes, clock, 9).await;
        assert!((165..=200).contains(&between), "{between} while it warms");
        let warm = saturate(nodes, clock, 3).await;
        assert!((87..=92).contains(&warm), "{warm} in three warm seconds");
        clock.advance(30 * SECOND);
    }
}

#[tokio::test]
async fn one_node_starts_at_a_third_reaches_the_full_rate_and_cools_again() {
    let (from_text, clock) = layer(RULE);
    warms_and_cools(&[from_text], &clock).await;
    let rule = Rule::new("r", Quota::per_second(30)).warm_up(10 * SECOND);
    let from_code = RateLimitLayer::builder().rule(rule).clock(clock.clone()).build().unwrap();
    warms_and_cools(&[from_code], &clock).await;
}

#[tokio::test]
async fn a_fleet_warms_as_one_and_a_node_that_joins_it_is_warm() {
    let (redis, clock) = (Redis::start(), ManualClock::new());
    let node = || {
        let node = RateLimitLayer::builder().rules(rules(RULE)).clock(clock.clone());
        node.store(store(&redis, Some(&clock))).build().unwrap()
    };
    let nodes = [node(), node(), node()];
    warms_and_cools(&nodes, &clock).await;
    saturate(&nodes, &clock, 11).await;
    assert!(saturate(&[node()], &clock, 1).await >= 29);
}

#[tokio::test]
async fn a_cold_bucket_has_next_to_no_burst_and_a_warm_one_all_of_it() {
    let (layer, clock) = layer(RULE);
    assert_eq!(passes(&layer, "198.51.100.1", 50).await, 1);
    saturate(std::slice::from_ref(&layer), &clock, 11).await;
    clock.advance(SECOND);
    assert!((29..=30).contains(&passes(&layer, "198.51.100.1", 50).await));
}

#[tokio::test]
async fn warmth_is_measured_and_outlives_a_reload() {
    let metrics = Metrics::new();
    let _recording = metrics.record();
    let (layer, clock) = layer(RULE);
    let nodes = [layer];
    saturate(&nodes, &clock, 5).await;
    assert!((0.45..=0.55).contains(&metrics.get("warmth")));
    saturate(&nodes, &clock, 6).await;
    nodes[0].handle().reload(rules("limit = \"60/s\"\nburst = 30\nwarm_up = \"10s\"")).unwrap();
    assert!((58..=62).contains(&saturate(&nodes, &clock, 1).await));
    assert_eq!(metrics.get("warmth"), 1.0);
}
