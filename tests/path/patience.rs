//! Callers who give up and retry.

use std::{
    cell::Cell,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use axum::{Router, routing};
use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use http::Request;
use tower_quota::{
    Algorithm::*, Charge, Charging, Limiter, ManualClock, MemoryStore, Quota, RateLimitLayer, Rule,
    Store, extract,
};

use crate::{
    setup::{millis, secs},
    support::http::{fetch, serve},
};

/// A store whose answers take a while to arrive.
#[derive(Debug)]
struct Distant(MemoryStore, ManualClock, Duration);

impl Store for Distant {
    fn charge(&self, charges: Vec<Charge>) -> Charging {
        let (answers, travel) = (self.0.charge(charges), self.1.sleep(self.2));
        Charging::Pending(Box::pin(travel.then(|()| answers)))
    }

    fn settle(&self, charge: Charge) {
        self.0.settle(charge);
    }
}

#[test]
fn while_anyone_waits_nine_tenths_of_the_rate_are_served() {
    for seed in 0..90 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut pick = |choices: &[u64]| choices[random.usize(..choices.len())];
        let algorithm = [TokenBucket, LeakyBucket, SlidingLog][seed as usize % 3];
        let (rate, burst) = (pick(&[5, 10, 20, 25, 50, 200]), pick(&[1, 5, 50]));
        let (patience, jitter) = (pick(&[50, 150, 400, 1_000]), pick(&[1, 1, 4, 15]));
        // They ask for more than the rate, so that some always wait.
        let callers = pick(&[2, 3, 12]) * (rate * patience / 1_000).max(2) + rate / 10;
        let quota = match algorithm {
            TokenBucket => Quota::per_second(rate).burst(burst),
            LeakyBucket => Quota::per_second(rate).burst(10 * rate),
            _ => Quota::per_second(rate),
        };
        let clock = ManualClock::new();
        let builder = Limiter::builder("r").limit(quota).algorithm(algorithm).max_wait(secs(10));
        let (builder, store) =
            (builder.clock(clock.clone()), MemoryStore::with_clock(clock.clone()));
        let place = seed / 3 % 3;
        let limiter = match place {
            0 => builder,
            1 => builder.store(store),
            _ => builder.store(Distant(store, clock.clone(), millis(2))),
        };
        let (limiter, served) = (limiter.build().unwrap(), Cell::new(0));
        let caller = async |number: u64| {
            clock.sleep(Duration::from_micros(number * patience * 1_000 / callers)).await;
            loop {
                tokio::select! {
                    biased;
                    permit = limiter.check("all") => match permit {
                        Ok(_) => served.set(served.get() + 1),
                        Err(_) => clock.sleep(millis(10)).await,
                    },
                    () = clock.sleep(millis(patience)) => {}
                }
            }
        };
        let mut all: FuturesUnordered<_> = (0..callers).map(caller).collect();
        let mut run_for = |milliseconds| {
            let (end, before) = (clock.now() + millis(milliseconds), served.get());
            while clock.now() < end {
                clock.advance(
                    millis(random.u64(1..=jitter)).min(end.duration_since(clock.now()).unwrap()),
                );
                (0..8).for_each(|_| _ = all.next().now_or_never());
            }
            served.get() - before
        };
        run_for(3_000);
        let count = run_for(5_000);
        assert!(
            (rate * 45 / 10..=rate * 5 + rate / 10 + 1).contains(&count),
            "{count} in 5 s; seed {seed}, place {place}: {algorithm:?} at {rate}/s, {callers} callers, {patience} ms, {jitter}"
        );
    }
}

#[tokio::test]
async fn callers_who_hang_up_and_retry_over_real_sockets_are_still_served() {
    let rule = Rule::new("all", Quota::per_second(25)).key(extract::global()).max_wait(secs(10));
    let layer = RateLimitLayer::builder().rule(rule).build().unwrap();
    let server = serve(Router::new().route("/", routing::get(async || "")).layer(layer)).await;
    let (served, start) = (Arc::new(AtomicU64::new(0)), Instant::now());
    for number in 0..60 {
        let served = served.clone();
        tokio::spawn(async move {
            tokio::time::sleep(millis(number * 16)).await;
            loop {
                let answer = tokio::time::timeout(secs(1), fetch(server, Request::get("/"))).await;
                let passed = answer.is_ok_and(|response| response.status() == 200);
                served.fetch_add((passed && start.elapsed() > secs(3)).into(), Relaxed);
            }
        });
    }
    tokio::time::sleep(secs(6)).await;
    // A caller can still hang up while its response is on the way.
    assert!(served.load(Relaxed) >= 60, "{served:?} in 3 s");
}
