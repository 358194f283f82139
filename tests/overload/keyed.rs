//! Slots, breakers and adaptive limits around a service that is not HTTP.

use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_quota::{
    Breaker, KeyedError, Limiter, LimiterBuilder, ManualClock, Quota, RateLimitLayer, Reason,
};

use crate::rig::{SECOND, poll};

/// A host, and what its call does.
type Call = (&'static str, &'static str);
type Outcome = Result<(), KeyedError<&'static str>>;

fn client(
    limiter: LimiterBuilder,
) -> (impl Service<Call, Response = (), Error = KeyedError<&'static str>> + Clone, ManualClock) {
    let clock = ManualClock::new();
    let layer =
        RateLimitLayer::keyed(limiter.clock(clock.clone()).build().unwrap(), |call: &Call| call.0);
    let service = layer.layer(service_fn(async |(_, does): Call| match does {
        "hang" => std::future::pending().await,
        "fail" => Err("failed"),
        "panic" => std::panic::resume_unwind(Box::new("the service's own panic")),
        _ => Ok(()),
    }));
    (service, clock)
}

fn reason(outcome: Outcome) -> Option<Reason> {
    match outcome {
        Err(KeyedError::Refused(refusal)) => Some(refusal.reason()),
        _ => None,
    }
}

#[tokio::test]
async fn a_slot_is_held_until_the_response_and_can_be_waited_for() {
    let (client, clock) = client(Limiter::builder("r").in_flight(1).max_wait(SECOND));
    let call = |call| Box::pin(client.clone().oneshot(call));
    let (mut holder, mut late, mut next) = (call(("a", "hang")), call(("a", "")), call(("a", "")));
    assert!(poll(&mut holder).await.is_none() && poll(&mut late).await.is_none());
    assert!(call(("b", "")).await.is_ok());
    clock.advance(SECOND);
    assert_eq!(reason(late.await), Some(Reason::InFlight));
    assert!(poll(&mut next).await.is_none());
    drop(holder);
    assert!(next.await.is_ok());
}

#[tokio::test]
async fn errors_and_panics_open_the_breaker_of_their_key() {
    let (client, clock) = client(Limiter::builder("r").breaker(Breaker::new().window(1)));
    let call = |call| client.clone().oneshot(call);
    assert!(matches!(call(("a", "fail")).await, Err(KeyedError::Inner("failed"))));
    assert_eq!(reason(call(("a", "")).await), Some(Reason::BreakerOpen));
    assert!(AssertUnwindSafe(call(("b", "panic"))).catch_unwind().await.is_err());
    assert_eq!(reason(call(("b", "")).await), Some(Reason::BreakerOpen));
    clock.advance(SECOND);
    assert!(call(("a", "")).await.is_ok() && call(("a", "")).await.is_ok());
}

#[tokio::test]
async fn errors_make_an_adaptive_limit_shed() {
    let (client, clock) =
        client(Limiter::builder("r").limit(Quota::per_second(100)).adaptive(true));
    let mut shed = 0;
    for _ in 0..500 {
        shed +=
            usize::from(reason(client.clone().oneshot(("a", "fail")).await) == Some(Reason::Shed));
        clock.advance(SECOND / 50);
    }
    assert!(shed > 300, "{shed}");
}
