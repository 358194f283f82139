//! The bare service, and each crate's layer on it, set up as that crate's README says.

use std::{
    convert::Infallible,
    future::{Ready, ready},
    net::{Ipv4Addr, SocketAddr},
    task::{Context, Poll},
};

use axum::{body::Body, extract::ConnectInfo};
use http::{Request, Response};
use tower::{Layer, Service};
use tower_quota::{Quota, RateLimit, RateLimitLayer, RateLimitLayerBuilder, Rule};

/// With this burst no key is refused. Of 700,000 keys, some refill between their calls, so that our time
/// includes dropping and adding them.
pub const BURST: u32 = 250_000_000;
pub const GENEROUS: Quota = Quota::per_second(1).burst(BURST);
/// At this many a second a bucket is full again by the next call.
pub const REFILLING: u32 = 10_000_000;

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

/// A different address for each number, in no order.
pub fn address(client: u32) -> SocketAddr {
    (Ipv4Addr::from_bits(client.wrapping_add(1).wrapping_mul(0x9E37_79B1)), 4_711).into()
}

pub fn request(client: u32) -> Request<Body> {
    let mut request = Request::new(Body::empty());
    request.extensions_mut().insert(ConnectInfo(address(client)));
    request
}

pub fn rule() -> Rule {
    Rule::new("default", GENEROUS)
}

pub fn builder(rule: Rule) -> RateLimitLayerBuilder {
    RateLimitLayer::builder().rule(rule)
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

/// It starts a task, so it needs a runtime.
pub fn axum_governor(per_second: u32) -> impl Limited {
    use axum_governor::{GovernorConfigBuilder, GovernorLayer, Quota, extractor::PeerIp};
    let quota =
        Quota::requests_per_second(per_second.try_into().unwrap()).burst(BURST.try_into().unwrap());
    let config =
        GovernorConfigBuilder::default().with_extractor(PeerIp::default()).expect_connect_info();
    GovernorLayer::new(config.quota_default(quota).finish().unwrap()).layer(Bare)
}
