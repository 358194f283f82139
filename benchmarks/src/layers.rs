//! The bare service, and each crate's layer on it, set up as that crate's README says.

use std::{
    convert::Infallible,
    future::{Ready, ready},
    task::{Context, Poll},
};

use axum::body::Body;
use http::{Request, Response};
use tower::{Layer, Service};
use tower_quota::{Quota, RateLimit, RateLimitLayer, RateLimitLayerBuilder, Rule};

use crate::traffic::PROXIES;

/// With this burst no key is refused. Of 700,000 keys, some refill between their calls, so that our time
/// includes dropping and adding them.
pub const BURST: u32 = 250_000_000;
pub const GENEROUS: Quota = Quota::per_second(1).burst(BURST as u64);

/// The rules of the main table. No client reaches a limit, and none refills between its calls.
pub const BY_ADDRESS: &str = "name = 'per-ip'\nlimit = '1/min'\nburst = 60000";
pub const BY_HEADER: &str =
    "name = 'api'\npath = '/api/{*rest}'\nkey = 'header:x-api-key'\nlimit = '1/min'\nburst = 60000";
pub const WINDOW: &str =
    "name = 'daily'\nkey = 'header:x-api-key'\nlimit = '60000/day'\nalgorithm = 'fixed-window'";
pub const THREE: [&str; 3] = [BY_ADDRESS, BY_HEADER, WINDOW];

#[derive(Debug, Clone, Copy)]
pub struct Bare;

impl<B> Service<Request<B>> for Bare {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = Ready<Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Request<B>) -> Self::Future {
        ready(Ok(Response::new(Body::empty())))
    }
}

/// What all the layers under test have in common.
pub trait Limited:
    Service<Request<Body>, Response = Response<Body>, Error = Infallible, Future: Send>
    + Clone
    + Send
    + Sync
    + 'static
{
}

impl<S> Limited for S where
    S: Service<Request<Body>, Response = Response<Body>, Error = Infallible, Future: Send>
        + Clone
        + Send
        + Sync
        + 'static
{
}

pub fn rule() -> Rule {
    Rule::new("default", GENEROUS)
}

pub fn builder(rule: Rule) -> RateLimitLayerBuilder {
    RateLimitLayer::builder().rule(rule)
}

/// A layer behind the proxy, from a rules file that has each of these as a `[[rule]]`.
pub fn from_text(rules: &[impl AsRef<str>]) -> RateLimitLayerBuilder {
    let rules: String = rules.iter().map(|rule| format!("[[rule]]\n{}\n", rule.as_ref())).collect();
    let text = format!("trusted_proxies = ['{PROXIES}']\n{rules}");
    RateLimitLayer::builder().rules(text.parse().unwrap())
}

/// The same for a store. `deny` keeps a fallback from passing for a decision by the store.
pub fn denying(rules: &[&str]) -> RateLimitLayerBuilder {
    from_text(&Vec::from_iter(rules.iter().map(|rule| format!("{rule}\non_store_error = 'deny'"))))
}

pub fn ours(builder: RateLimitLayerBuilder) -> RateLimit<Bare> {
    builder.build().unwrap().layer(Bare)
}

/// tower_governor's layer, after any further calls on its builder. Its type has no short name.
#[macro_export]
macro_rules! tower_governor {
    ($($setter:ident($($argument:expr)?)).*) => {{
        let mut builder = ::tower_governor::governor::GovernorConfigBuilder::default();
        let config = builder.per_second(1).burst_size($crate::layers::BURST)$(.$setter($($argument)?))*.finish();
        ::tower_governor::GovernorLayer::<_, _, ::axum::body::Body>::new(config.unwrap())
    }};
}

pub fn tower_governor_with_headers() -> impl Limited {
    tower_governor!(use_headers()).layer(Bare)
}

pub fn tower_governor_plain() -> impl Limited {
    tower_governor!().layer(Bare)
}

pub fn throttle_kit() -> throttle_kit::RateLimitLayer<throttle_kit::InMemoryBackend> {
    let quota = throttle_kit::Quota::per_second(1).allow_burst(BURST);
    throttle_kit::RateLimitLayer::new(quota, throttle_kit::InMemoryBackend::new())
}

/// It starts a task, so it needs a runtime.
pub fn axum_governor() -> impl Limited {
    use axum_governor::{GovernorConfigBuilder, GovernorLayer, Quota, extractor::PeerIp};
    let quota = Quota::requests_per_second(1.try_into().unwrap()).burst(BURST.try_into().unwrap());
    let config =
        GovernorConfigBuilder::default().with_extractor(PeerIp::default()).expect_connect_info();
    GovernorLayer::new(config.quota_default(quota).finish().unwrap()).layer(Bare)
}

/// A plain monthly rule, and one with every field for billing.
pub const MONTHLY: [&str; 2] = [
    "name = 'plain'\nlimit = '1000000/month'",
    "name = 'billed'\nlimit = '1000000/month'\noverage = 'unlimited'\nhistory = 3\nnotify_at = [0.8, 1.0]",
];
