//! One node of the fleet: a real layer around a handler that writes the ledger.

use std::{
    convert::Infallible,
    sync::{Arc, OnceLock},
    time::{Duration, SystemTime},
};

use axum::body::Body;
use http::{Response, StatusCode};
use tokio::time::timeout;
use tower::{Layer, ServiceExt, service_fn};
use tower_quota::{
    Handle, Limiter, ManualClock, Quota, RateLimitLayer, Reason, Refusal, Rules, Store,
};

use crate::{
    billing::Work,
    ledger::{Entry, Ledger, client_name},
    network::{Link, pause},
    scenario::{Algorithm, Request, Rule, Scenario, Way},
};

/// Each rule that refused a request, and why.
pub type Refused = Vec<(String, Reason)>;

fn reasons(refusal: &Refusal) -> Refused {
    let decisions = refusal.verdict().decisions().iter();
    decisions.filter_map(|decision| Some((decision.rule().into(), decision.reason()?))).collect()
}

#[derive(Clone)]
pub struct Node {
    layer: RateLimitLayer,
    pub link: Link,
    /// Tells it from an earlier node in its place.
    pub number: usize,
    scenario: Arc<Scenario>,
    ledger: Arc<Ledger>,
    clock: ManualClock,
}

impl Node {
    pub fn new(
        scenario: Arc<Scenario>,
        ledger: Arc<Ledger>,
        rules: Rules,
        link: Link,
        clock: ManualClock,
        store: Arc<dyn Store>,
        number: usize,
    ) -> Self {
        let builder = RateLimitLayer::builder().rules(rules).clock(clock.clone());
        let listener = ledger.clone();
        let builder = builder.on_threshold(move |told| {
            listener
                .edit_bill(&told.rule, &told.key.to_string(), |bill| bill.told.push(told.clone()));
        });
        let builder = builder.store(store).on_refusal(|refusal, _| {
            let mut response = Response::new(Body::empty());
            response.extensions_mut().insert(reasons(refusal));
            response
        });
        Self { layer: builder.build().unwrap(), link, number, scenario, ledger, clock }
    }

    pub fn handle(&self) -> Handle {
        self.layer.handle()
    }

    pub fn limiter(&self, rule: &Rule) -> Limiter {
        self.handle().limiter(&rule.name).unwrap()
    }

    /// Serves one request to its end, and enters it in the ledger.
    pub async fn serve(self, request: Request) -> Refused {
        let Request { cost, takes, way, .. } = request;
        let (client, rules) = (client_name(request.client), &self.scenario.rules);
        let enter = |rule: &Rule, edit: &dyn Fn(&mut Entry)| {
            self.ledger.edit(&rule.name, &client, edit);
        };
        let arrived = self.clock.now();
        let bill = |rule: &Rule, started, cost| {
            let work = Work { arrived, started, cost };
            self.ledger.edit_bill(&rule.name, &client, |bill| bill.work.push(work));
        };
        self.ledger.count("requests");
        self.link.network.trace(|| format!("node {} gets {request:?}", self.link.node));
        let refused = match way {
            Way::Http { fails, leaves_after } => {
                rules.iter().for_each(|rule| {
                    enter(rule, &|entry| {
                        (entry.offered, entry.running) =
                            (entry.offered + cost, entry.running + cost)
                    })
                });
                let (started, answer) = self.call(request, fails, leaves_after).await;
                for rule in rules.iter().filter(|rule| rule.algorithm != Algorithm::InFlight) {
                    // A client that leaves before its answer must not get a free try.
                    let counts =
                        started.is_some() && (!rule.counts_failures || fails || answer.is_none());
                    if let Some(started) = started.filter(|_| counts) {
                        bill(rule, started, cost);
                    }
                    enter(rule, &|entry| {
                        entry.running -= cost;
                        entry.end(self.number, cost, if counts { cost } else { 0 });
                    });
                }
                if answer.is_none() {
                    self.ledger.count("dropped requests");
                }
                answer.unwrap_or_default()
            }
            Way::Estimate { rule, actual } => {
                let rule = &rules[rule];
                let most = cost.max(actual);
                enter(rule, &|entry| {
                    (entry.offered, entry.running) = (entry.offered + most, entry.running + most)
                });
                let quota: Quota = format!("{}/{}", 2 * rule.least_limit(), rule.longest_period())
                    .parse()
                    .unwrap();
                let limiter = if request.on_plan && rule.has_plan {
                    self.limiter(rule).with_quota(quota)
                } else {
                    self.limiter(rule)
                };
                let checked = limiter.check_n(&*client, cost).await;
                let kept = if checked.is_ok() { actual } else { 0 };
                let refused = checked.as_ref().err().map(reasons).unwrap_or_default();
                if let Ok(permit) = checked {
                    bill(rule, self.clock.now(), actual);
                    pause(takes).await;
                    permit.settle(actual);
                }
                enter(rule, &|entry| {
                    entry.running -= most;
                    entry.end(self.number, cost, kept);
                    entry.unchecked += kept.saturating_sub(cost);
                });
                refused
            }
            Way::LateCharge { rule } => {
                self.limiter(&rules[rule]).charge(&*client, cost);
                bill(&rules[rule], arrived, cost);
                enter(&rules[rule], &|entry| {
                    entry.offered += cost;
                    entry.end(self.number, cost, cost);
                    entry.unchecked += cost;
                });
                Refused::new()
            }
        };
        self.link
            .network
            .trace(|| format!("node {} ends {request:?}: {refused:?}", self.link.node));
        for (rule, reason) in &refused {
            self.ledger.count("refusals");
            self.ledger
                .edit(rule, &client, |entry| entry.told_blocked |= *reason == Reason::Blocked);
        }
        refused
    }

    /// Returns when the handler was called, if it was, and the answer unless the client left.
    async fn call(
        &self,
        request: Request,
        fails: bool,
        leaves_after: Option<u64>,
    ) -> (Option<SystemTime>, Option<Refused>) {
        let started = Arc::new(OnceLock::new());
        let (handler_started, clock) = (started.clone(), self.clock.clone());
        let handler = service_fn(move |_: http::Request<Body>| {
            handler_started.get_or_init(|| clock.now());
            async move {
                pause(request.takes).await;
                let mut response = Response::new(Body::empty());
                *response.status_mut() =
                    if fails { StatusCode::UNAUTHORIZED } else { StatusCode::OK };
                Ok::<_, Infallible>(response)
            }
        });
        let http = http::Request::get("/")
            .header("client", client_name(request.client))
            .header("cost", request.cost)
            .header("plan", if request.on_plan { "pro" } else { "free" });
        let response = self.layer.layer(handler).oneshot(http.body(Body::empty()).unwrap());
        let patience = Duration::from_millis(leaves_after.unwrap_or(60_000));
        let response = timeout(patience, response).await.ok().map(Result::unwrap);
        assert!(response.is_some() || leaves_after.is_some(), "a request hangs");
        let answer = response.map(|mut it| it.extensions_mut().remove().unwrap_or_default());
        (started.get().copied(), answer)
    }
}
