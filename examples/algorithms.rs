//! What each algorithm admits of the same traffic, on a manual clock: 10 a minute, and a client that
//! sends a request each second from 0:45 to 2:15. It prints CSV, which `scripts/plots/algorithms.py` plots.
//!
//! ```sh
//! cargo run --example algorithms
//! ```
//!
//! Crate features: none.

use std::time::Duration;

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use tower_quota::{Algorithm, Limiter, ManualClock, Quota};

fn main() -> Result<(), tower_quota::Error> {
    println!("algorithm,sent,admitted");
    for algorithm in [
        Algorithm::TokenBucket,
        Algorithm::LeakyBucket,
        Algorithm::FixedWindow,
        Algorithm::SlidingWindow,
        Algorithm::SlidingLog,
    ] {
        let clock = ManualClock::new();
        let limiter = Limiter::builder("demo")
            .limit(Quota::per_minute(10))
            .algorithm(algorithm)
            .clock(clock.clone())
            .build()?;

        // A leaky bucket's requests stay in here until their turn.
        let mut open = FuturesUnordered::new();
        for second in 0..200 {
            if (45..135).contains(&second) {
                open.push(limiter.check("client").map(move |verdict| (second, verdict)));
            }
            while let Some(Some((sent, verdict))) = open.next().now_or_never() {
                let admitted = verdict.map_or(String::new(), |_| second.to_string());
                println!("{algorithm:?},{sent},{admitted}");
            }
            clock.advance(Duration::from_secs(1));
        }
    }
    Ok(())
}
