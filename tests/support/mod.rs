//! What the test suites share. Each suite uses a part of it.
#![allow(dead_code)]

pub mod http;
pub mod limiter;
pub mod logs;
pub mod postgres;
pub mod process;
pub mod redis;
pub mod server;
pub mod stores;

use std::time::{Duration, Instant};

/// Polls until `condition` holds, for what real processes do in their own time.
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition().await {
        assert!(Instant::now() < deadline, "still waiting for {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// Property tests that run the same cases each time, and leave no files.
pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases,
        rng_seed: proptest::test_runner::RngSeed::Fixed(7),
        failure_persistence: None,
        ..Default::default()
    }
}
