//! Random rules, costs, drops, panics and reloads, through each interface, against a model that only counts.

use std::{
    collections::HashMap,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker},
};

use axum::body::Body;
use futures_util::{FutureExt, future::LocalBoxFuture};
use http::{Request, Response};
use tokio::sync::oneshot;
use tower::{Layer, ServiceExt, service_fn};
use tower_quota::{
    Algorithm::*, Charge, Charging, Key, Limiter, ManualClock, MemoryStore, Quota, RateLimitLayer,
    Rule, Rules, Scope, Store, extract,
};

use crate::support::http::request;

const CLIENTS: [&str; 3] = ["192.0.2.1", "192.0.2.2", "192.0.2.3"];

/// A rule as the model sees it. The clock stands still, so each algorithm is a count against a limit.
#[derive(Debug, Clone, Copy)]
struct Limit {
    name: &'static str,
    /// `None` for slots.
    algorithm: Option<tower_quota::Algorithm>,
    limit: u64,
    is_global: bool,
    scope: Scope,
    counts_only_failures: bool,
    in_force: bool,
}

impl Limit {
    fn random(name: &'static str, random: &mut fastrand::Rng) -> Self {
        let algorithm = random
            .choice([
                None,
                Some(TokenBucket),
                Some(FixedWindow),
                Some(SlidingWindow),
                Some(SlidingLog),
            ])
            .unwrap();
        Self {
            name,
            algorithm,
            limit: if algorithm.is_some() { random.u64(3..40) } else { random.u64(1..5) },
            is_global: random.u8(..3) == 0,
            scope: if random.u8(..3) == 0 { Scope::Node } else { Scope::Shared },
            counts_only_failures: algorithm.is_some() && random.u8(..3) == 0,
            in_force: true,
        }
    }

    fn rule(&self) -> Rule {
        let rule = Rule::named(self.name).scope(self.scope).key(if self.is_global {
            extract::global()
        } else {
            extract::ip()
        });
        let Some(algorithm) = self.algorithm else { return rule.in_flight(self.limit) };
        let rule = rule.limit(Quota::per_hour(self.limit)).algorithm(algorithm);
        let rule = rule.cost_fn(|request| request.header("cost").unwrap().parse().unwrap());
        if self.counts_only_failures { rule.count([401]) } else { rule }
    }

    fn key(&self, client: &'static str) -> &'static str {
        if self.is_global { "global" } else { client }
    }

    fn cost(&self, cost: u64) -> u64 {
        if self.algorithm.is_some() { cost } else { 1 }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Interface {
    Layer,
    Keyed,
    Limiter,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Ending {
    Succeeds,
    Fails,
    Panics,
    IsDropped,
}

/// A request that has reached the service.
struct Running {
    future: LocalBoxFuture<'static, ()>,
    end: oneshot::Sender<Ending>,
    interface: Interface,
    charges: Vec<(Limit, &'static str, u64)>,
}

/// Runs each call at once and answers it a poll later, so that requests take the waiting way.
struct Slow(MemoryStore);

impl Store for Slow {
    fn charge(&self, charges: Vec<Charge>) -> Charging {
        let (mut answers, mut is_first_poll) = (self.0.charge(charges), true);
        Charging::Pending(Box::pin(std::future::poll_fn(move |cx| {
            match std::mem::take(&mut is_first_poll) {
                true => Poll::Pending,
                false => answers.poll_unpin(cx),
            }
        })))
    }

    fn settle(&self, charge: Charge) {
        self.0.settle(charge);
    }
}

/// Polls up to `times` times. `Some(true)` if the future has ended, and `None` if it has panicked.
fn poll(future: &mut LocalBoxFuture<'_, ()>, times: usize) -> Option<bool> {
    let cx = &mut Context::from_waker(Waker::noop());
    catch_unwind(AssertUnwindSafe(|| (0..times).any(|_| future.poll_unpin(cx).is_ready()))).ok()
}

/// The service's work: it notes that it was reached, and ends as it is told.
#[derive(Clone)]
struct Work(Arc<Mutex<Option<oneshot::Receiver<Ending>>>>);

impl Work {
    fn has_begun(&self) -> bool {
        self.0.lock().unwrap().is_none()
    }

    async fn run(self) -> Ending {
        let end = self.0.lock().unwrap().take().unwrap();
        match end.await.unwrap() {
            Ending::Panics => resume_unwind(Box::new("the service's own panic")),
            ending => ending,
        }
    }
}

fn send(
    layer: &RateLimitLayer,
    interface: Interface,
    limits: &[Limit],
    client: &'static str,
    cost: u64,
    work: Work,
) -> LocalBoxFuture<'static, ()> {
    let limiter =
        |limit: &Limit| (layer.handle().limiter(limit.name).unwrap(), Key::from(limit.key(client)));
    let limiters: Vec<_> = limits.iter().map(limiter).collect();
    match interface {
        Interface::Layer => {
            let service = service_fn(move |_: Request<Body>| {
                let status = |ending| if ending == Ending::Fails { 401 } else { 200 };
                work.clone().run().map(move |ending| {
                    Response::builder().status(status(ending)).body(Body::empty())
                })
            });
            let request = request(client, "/").header("cost", cost).body(Body::empty()).unwrap();
            layer.layer(service).oneshot(request).map(drop).boxed_local()
        }
        Interface::Keyed => {
            let (limiter, key) = limiters[0].clone();
            let keyed =
                RateLimitLayer::keyed(limiter, move |_: &()| key.clone()).cost_fn(move |()| cost);
            keyed
                .layer(service_fn(move |()| work.clone().run().map(Ok::<_, ()>)))
                .oneshot(())
                .map(drop)
                .boxed_local()
        }
        Interface::Limiter => async move {
            let charges = limiters.iter().map(|(limiter, key)| (limiter, key.clone(), cost));
            if let Ok(permits) = Limiter::check_all(charges).await
                && work.run().await == Ending::Fails
            {
                permits.into_iter().for_each(|permit| permit.refund());
            }
        }
        .boxed_local(),
    }
}

fn rules(limits: &[Limit]) -> Rules {
    limits.iter().filter(|limit| limit.in_force).map(Limit::rule).collect()
}

fn finish(
    Running { mut future, end, interface, charges }: Running,
    ending: Ending,
    used: &mut HashMap<(&str, &str), u64>,
) {
    if ending != Ending::IsDropped {
        end.send(ending).unwrap();
        assert_eq!(poll(&mut future, 5), (ending != Ending::Panics).then_some(true));
    }
    drop(future);
    for (limit, key, cost) in charges {
        let is_refunded = match interface {
            Interface::Layer => limit.counts_only_failures && ending == Ending::Succeeds,
            Interface::Keyed => false,
            Interface::Limiter => ending == Ending::Fails,
        };
        if is_refunded || limit.algorithm.is_none() {
            *used.get_mut(&(limit.name, key)).unwrap() -= cost;
        }
    }
}

/// Returns how many requests passed, and how many were refused.
fn run(seed: u64, has_store: bool) -> [usize; 2] {
    let random = &mut fastrand::Rng::with_seed(seed);
    let mut limits: Vec<_> = ["a", "b", "c", "d"][..random.usize(1..=4)]
        .iter()
        .map(|name| Limit::random(name, random))
        .collect();
    let (clock, hook_panics) = (ManualClock::new(), Arc::new(AtomicBool::new(false)));
    let armed = hook_panics.clone();
    let builder = RateLimitLayer::builder().rules(rules(&limits)).clock(clock.clone()).on_decision(
        move |_| {
            if armed.swap(false, Relaxed) {
                resume_unwind(Box::new("the hook's own panic"));
            }
        },
    );
    let builder =
        if has_store { builder.store(Slow(MemoryStore::with_clock(clock))) } else { builder };
    let layer = builder.build().unwrap();

    let (mut used, mut running, mut verdicts) = (HashMap::new(), Vec::new(), [0; 2]);
    let endings = [Ending::Succeeds, Ending::Fails, Ending::Panics, Ending::IsDropped];
    for step in 0..150 {
        let choice = random.u8(..20);
        if choice == 0 {
            let limit = random.choice(limits.iter_mut()).unwrap();
            limit.in_force = random.u8(..4) > 0;
            // A bucket that is over its burst counts as a queue, and then takes no refunds.
            if limit.algorithm != Some(TokenBucket) {
                limit.limit = (limit.limit + random.u64(..7)).saturating_sub(3).max(1);
            }
            layer.handle().reload(rules(&limits)).unwrap();
            continue;
        }
        if choice < 9 && !running.is_empty() {
            let request = running.swap_remove(random.usize(..running.len()));
            finish(request, random.choice(endings).unwrap(), &mut used);
            continue;
        }

        let interface =
            random.choice([Interface::Layer, Interface::Keyed, Interface::Limiter]).unwrap();
        let mut applying: Vec<_> = limits.iter().copied().filter(|limit| limit.in_force).collect();
        if applying.is_empty() {
            continue;
        } else if interface == Interface::Keyed {
            applying = vec![applying[random.usize(..applying.len())]];
        }
        let (client, cost) = (random.choice(CLIENTS).unwrap(), random.u64(1..4));
        let charges: Vec<_> =
            applying.iter().map(|limit| (*limit, limit.key(client), limit.cost(cost))).collect();
        let fits = charges.iter().all(|(limit, key, cost)| {
            used.get(&(limit.name, *key)).unwrap_or(&0) + cost <= limit.limit
        });

        let (end, ending) = oneshot::channel();
        let work = Work(Arc::new(Some(ending).into()));
        let (gives_up, panics) = (random.u8(..8) == 0, random.u8(..12) == 0);
        hook_panics.store(panics, Relaxed);
        let mut future = send(&layer, interface, &applying, client, cost, work.clone());
        let ended = poll(&mut future, if gives_up { 1 } else { 10 });
        hook_panics.store(false, Relaxed);
        if !gives_up {
            let expected = if panics { None } else { Some(!fits) };
            assert_eq!(
                ended, expected,
                "seed {seed}, step {step}: {interface:?} on {charges:?} with {used:?}"
            );
            verdicts[usize::from(!fits)] += 1;
        }
        if work.has_begun() {
            assert!(fits, "seed {seed}, step {step}");
            charges.iter().for_each(|(limit, key, cost)| {
                *used.entry((limit.name, *key)).or_default() += cost
            });
            running.push(Running { future, end, interface, charges });
        }
    }

    running.into_iter().for_each(|request| finish(request, Ending::IsDropped, &mut used));
    limits.iter_mut().for_each(|limit| limit.in_force = true);
    layer.handle().reload(rules(&limits)).unwrap();
    for (limit, client) in limits.iter().flat_map(|limit| CLIENTS.map(|client| (limit, client))) {
        let (limiter, key) = (layer.handle().limiter(limit.name).unwrap(), limit.key(client));
        let used = used.get(&(limit.name, key)).copied().unwrap_or(0);
        assert!(limit.algorithm.is_some() || used == 0);
        let mut peek = async {
            assert_eq!(
                limiter.peek(key).await.remaining(),
                limit.limit.saturating_sub(used),
                "seed {seed}: {limit:?} for {key}"
            )
        }
        .boxed_local();
        assert_eq!(poll(&mut peek, 5), Some(true));
    }
    let mut flush = async { layer.handle().flush().await.unwrap() }.boxed_local();
    assert_eq!(poll(&mut flush, 20), Some(true));
    verdicts
}

fn verdicts_agree(has_store: bool) {
    let verdicts = (0..200).map(|seed| run(seed, has_store));
    let [passed, refused] = verdicts.fold([0; 2], |all, one| [all[0] + one[0], all[1] + one[1]]);
    assert!(passed > 3_000 && refused > 3_000, "{passed} passed and {refused} were refused");
}

#[test]
fn verdicts_agree_with_the_model_in_memory() {
    verdicts_agree(false);
}

#[test]
fn verdicts_agree_with_the_model_on_a_store() {
    verdicts_agree(true);
}
