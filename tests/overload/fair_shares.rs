//! Tenants that wait for one rule take turns.

use std::{cell::RefCell, time::Duration};

use futures_util::{FutureExt, StreamExt, future::LocalBoxFuture, stream::FuturesUnordered};
use http::Request;
use tower::{Layer, ServiceExt, service_fn};
use tower_quota::{
    Algorithm, Limiter, LimiterBuilder, ManualClock, MemoryStore, Quota, RateLimitLayer, Rules,
};

const CALL: Duration = Duration::from_millis(200);
const PATIENCE: Duration = Duration::from_secs(10);

/// Callers on a manual clock, and the waits of the calls that were served.
#[derive(Default)]
struct Crowd {
    clock: ManualClock,
    served: RefCell<Vec<(&'static str, Duration)>>,
}

impl Crowd {
    fn limiter(&self, builder: LimiterBuilder) -> Limiter {
        builder.max_wait(PATIENCE).weights([("pro", 3)]).clock(self.clock.clone()).build().unwrap()
    }

    /// `count` callers of one tenant, who each call again `pause` after a call has ended.
    fn callers(
        &self,
        limiter: &Limiter,
        tenant: &'static str,
        (count, cost, pause): (u32, u64, Duration),
    ) -> Vec<LocalBoxFuture<'_, ()>> {
        let caller = |number: u32| {
            let limiter = limiter.with_tenant(tenant).with_plan(tenant);
            let calls = async move {
                self.clock.sleep(pause + CALL * number / count).await;
                loop {
                    let asked = self.clock.now();
                    let permit = limiter.check_n("all", cost).await;
                    if permit.is_ok() {
                        let wait = self.clock.now().duration_since(asked).unwrap();
                        self.served.borrow_mut().push((tenant, wait));
                    }
                    self.clock.sleep(CALL).await;
                    drop(permit);
                    self.clock.sleep(pause).await;
                }
            };
            calls.boxed_local()
        };
        (0..count).map(caller).collect()
    }

    /// Runs them for 20 seconds, and forgets the first two.
    fn run<const N: usize>(&self, callers: [Vec<LocalBoxFuture<'_, ()>>; N]) {
        let mut callers: FuturesUnordered<_> = callers.into_iter().flatten().collect();
        for millisecond in 0..20_000 {
            // It yields after a round of polls, though more may be ready.
            (0..4).for_each(|_| assert!(callers.next().now_or_never().is_none()));
            self.clock.advance(Duration::from_millis(1));
            if millisecond == 2_000 {
                self.served.take();
            }
        }
    }

    fn waits(&self, tenant: &str) -> Vec<Duration> {
        self.served.borrow().iter().filter(|it| it.0 == tenant).map(|it| it.1).collect()
    }

    fn calls(&self, tenant: &str) -> f64 {
        self.waits(tenant).len() as f64
    }
}

fn flood(cost: u64) -> (u32, u64, Duration) {
    (200, cost, Duration::ZERO)
}

const QUIET: (u32, u64, Duration) = (1, 1, Duration::from_millis(333));

fn slots() -> LimiterBuilder {
    Limiter::builder("upstream").in_flight(20)
}

#[test]
fn a_quiet_tenant_waits_less_than_a_call_and_no_slot_idles() {
    for builder in [slots(), slots().adaptive(true)] {
        let crowd = Crowd::default();
        let limiter = crowd.limiter(builder);
        crowd.run([
            crowd.callers(&limiter, "noisy", flood(1)),
            crowd.callers(&limiter, "quiet", QUIET),
        ]);
        assert!(crowd.calls("quiet") >= 24.0, "{}", crowd.calls("quiet"));
        assert!(
            crowd.waits("quiet").iter().all(|wait| *wait <= CALL),
            "{:?}",
            crowd.waits("quiet")
        );
        assert!(
            crowd.calls("noisy") + crowd.calls("quiet") >= 0.95 * 1_800.0,
            "{}",
            crowd.calls("noisy")
        );
    }
}

#[test]
fn busy_tenants_hold_slots_by_their_weights() {
    let crowd = Crowd::default();
    let limiter = crowd.limiter(slots());
    crowd.run(["free", "pro"].map(|tenant| crowd.callers(&limiter, tenant, flood(1))));
    let ratio = crowd.calls("pro") / crowd.calls("free");
    assert!((2.9..3.1).contains(&ratio), "{ratio}");
}

#[test]
fn a_rate_is_shared_by_cost_and_weight() {
    for algorithm in [Algorithm::TokenBucket, Algorithm::LeakyBucket, Algorithm::SlidingLog] {
        for is_shared in [false, true] {
            let crowd = Crowd::default();
            let quota = match algorithm {
                Algorithm::LeakyBucket => Quota::per_second(200).burst(2_000),
                _ => Quota::per_second(200),
            };
            let mut builder = Limiter::builder("tokens").limit(quota).algorithm(algorithm);
            if is_shared {
                builder = builder.store(MemoryStore::with_clock(crowd.clock.clone()));
            }
            let limiter = crowd.limiter(builder);
            crowd.run([
                crowd.callers(&limiter, "small", flood(1)),
                crowd.callers(&limiter, "large", flood(10)),
                crowd.callers(&limiter, "pro", flood(2)),
                crowd.callers(&limiter, "quiet", QUIET),
            ]);
            let [small, large, pro] =
                [crowd.calls("small"), 10.0 * crowd.calls("large"), 2.0 * crowd.calls("pro")];
            let case = format!("{algorithm:?}, shared: {is_shared}: {small} {large} {pro}");
            assert!((0.9..1.1).contains(&(large / small)), "{case}");
            assert!((2.7..3.3).contains(&(pro / small)), "{case}");
            assert!(small + large + pro + crowd.calls("quiet") >= 0.95 * 3_600.0, "{case}");
            assert!(crowd.calls("quiet") >= 15.0, "{case}: {:?}", crowd.waits("quiet"));
        }
    }
}

#[test]
fn a_flood_on_one_node_does_not_keep_every_shared_slot() {
    let crowd = Crowd::default();
    let store = MemoryStore::with_clock(crowd.clock.clone());
    let [first, second] = [(); 2].map(|()| crowd.limiter(slots().store(store.clone())));
    crowd.run([crowd.callers(&first, "noisy", flood(1)), crowd.callers(&second, "quiet", QUIET)]);
    assert!(crowd.calls("quiet") >= 8.0, "{:?}", crowd.waits("quiet"));
    assert!(
        crowd.calls("noisy") + crowd.calls("quiet") >= 0.95 * 1_800.0,
        "{}",
        crowd.calls("noisy")
    );
}

#[test]
fn a_full_queue_drops_the_newest_of_the_tenant_with_most_waiters() {
    let limiter = Crowd::default().limiter(Limiter::builder("upstream").in_flight(1));
    let (noisy, quiet) = (limiter.with_tenant("noisy"), limiter.with_tenant("quiet"));
    let running = noisy.try_check("all").unwrap();
    let mut waiting: Vec<_> = (0..10_000).map(|_| noisy.check("all").boxed()).collect();
    assert!(waiting.iter_mut().all(|waiter| waiter.now_or_never().is_none()));
    assert!(noisy.check("all").now_or_never().unwrap().is_err());

    let mut newcomer = quiet.check("all").boxed();
    assert!((&mut newcomer).now_or_never().is_none());
    assert!(waiting.pop().unwrap().now_or_never().unwrap().is_err());
    drop(running);
    assert!(waiting.iter_mut().all(|waiter| waiter.now_or_never().is_none()));
    assert!(newcomer.now_or_never().unwrap().is_ok());
    assert!(waiting.remove(0).now_or_never().unwrap().is_ok());
}

const RULE: &str = "[[rule]]\nname = 'upstream'\nkey = 'global'\nin_flight = 1\n";

#[test]
fn the_layer_takes_tenants_in_turn() {
    let rules = format!("{RULE}max_wait = '5s'\nshare_by = 'header:x-account'").parse().unwrap();
    let layer = RateLimitLayer::builder().rules(rules).clock(ManualClock::new()).build().unwrap();
    let service = layer.layer(service_fn(async |_: Request<String>| {
        Ok::<_, std::convert::Infallible>(http::Response::new(String::from("done")))
    }));
    let call = |account: char| {
        let request = Request::get("/").header("x-account", account.to_string());
        let response = service.clone().oneshot(request.body(String::new()).unwrap());
        response.map(move |response| (account, response.unwrap()))
    };
    let mut calls: FuturesUnordered<_> = "aaaaabbc".chars().map(call).collect();
    let mut order = String::new();
    for _ in 0..100 {
        if let Some(Some((account, response))) = calls.next().now_or_never() {
            assert_eq!(response.status(), 200);
            order.push(account);
            // The others come while the first holds the slot.
            (0..4).for_each(|_| assert!(calls.next().now_or_never().flatten().is_none()));
        }
    }
    assert_eq!(order, "abcabaaa");
}

#[test]
fn fields_that_would_do_nothing_are_errors() {
    let waits = "max_wait = '1s'\nshare_by = 'ip'\n";
    for (fields, cause) in [
        ("share_by = 'ip'".to_owned(), "needs `max_wait`"),
        ("plan = 'bearer'\nweights = { pro = 2 }".to_owned(), "needs `share_by`"),
        (format!("{waits}weights = {{ pro = 2 }}"), "needs a `plan`"),
        (format!("{waits}plan = 'bearer'\nweights = {{ pro = 0 }}"), "1 or more"),
        (format!("{waits}plan = 'bearer'\nweights = {{ pro = '2' }}"), "whole number"),
    ] {
        let error = format!("{RULE}{fields}").parse::<Rules>().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
