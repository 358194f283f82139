//! One customer, `ann`, whose plan and anchor come from headers.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use http::request::Builder;
use tower_quota::{Limiter, ManualClock, RateLimitLayer, Store, extract};

use crate::{
    site::{Site, named, rules, with_key},
    support::http::{header, send},
};

pub const DAY: u64 = 86_400;

/// A node with a rule of its own name, so that it starts with no usage.
pub fn selling(site: &Site, fields: &str) -> (RateLimitLayer, Limiter) {
    let name = fastrand::u64(..).to_string();
    let builder = site.builder(&named(&name, &format!("key = 'header:x-api-key'; {fields}")));
    let builder = builder.extractor("tier", extract::header("x-plan"));
    let layer = builder.extractor("signed_up", extract::header("x-since")).build().unwrap();
    let limiter = layer.handle().limiter(&name).unwrap();
    (layer, limiter)
}

pub fn ann() -> Builder {
    with_key("ann")
}

pub fn time(text: &str) -> SystemTime {
    humantime::parse_rfc3339(text).unwrap()
}

/// The `Retry-After` of `request` in seconds, or `None` if it passes.
pub async fn told_to_wait(layer: &RateLimitLayer, request: Builder) -> Option<u64> {
    header(&send(layer, request).await, "retry-after").map(|seconds| seconds.parse().unwrap())
}

pub async fn left(limiter: &Limiter) -> u64 {
    limiter.peek("ann").await.remaining()
}

pub fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// A clock, and the store that goes by it, if there is one.
pub type Place = (ManualClock, Option<Arc<dyn Store>>);

/// Makes each `async fn(Place)` a test in memory, and one on each store.
macro_rules! everywhere {
    ($($test:ident),+ $(,)?) => {
        mod in_memory {
            $(
                #[tokio::test]
                async fn $test() {
                    super::$test((tower_quota::ManualClock::new(), None)).await;
                }
            )+
        }

        async fn in_turn(rig: $crate::support::stores::Rig) {
            $(
                rig.clock.set($crate::common::time("2030-01-01T00:00:00Z"));
                $test((rig.clock.clone(), Some(rig.store()))).await;
            )+
        }

        $crate::on_every_store!(in_turn);
    };
}

pub(crate) use everywhere;

/// A node with a rule of a new name.
pub fn node((clock, store): &Place, fields: &str) -> (RateLimitLayer, Limiter) {
    let name = fastrand::u64(..).to_string();
    let text = named(&name, &format!("key = 'header:x-api-key'; {fields}"));
    let builder = RateLimitLayer::builder().rules(rules(&text)).clock(clock.clone());
    let builder = store.iter().fold(builder, |builder, store| builder.store(store.clone()));
    let layer = builder.extractor("since", extract::header("x-since")).build().unwrap();
    let limiter = layer.handle().limiter(&name).unwrap();
    (layer, limiter)
}
