//! What the crate allocates and gives back.
//!
//! The allocator counts for the whole process, so this is a binary with a single test.

use std::{
    alloc::System,
    convert::Infallible,
    future::ready,
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use futures_util::FutureExt;
use http::{Request, Response};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use tower::{Layer, Service, service_fn};
use tower_quota::{
    Algorithm, Headers, Limiter, ManualClock, MemoryStore, Quota, RateLimitLayer, ResponseBody,
    Rule, Rules,
};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

fn bytes_in_use() -> isize {
    let stats = ALLOCATOR.stats();
    stats.bytes_allocated as isize - stats.bytes_deallocated as isize
}

fn allocations() -> usize {
    ALLOCATOR.stats().allocations + ALLOCATOR.stats().reallocations
}

fn from(client: u32) -> Request<()> {
    let peer = SocketAddr::from((Ipv4Addr::from_bits(client), 4_711));
    Request::get("/api/items").extension(peer).body(()).unwrap()
}

fn respond(layer: &RateLimitLayer, request: Request<()>) -> Response<ResponseBody<()>> {
    let mut service = layer.layer(service_fn(|_| ready(Ok::<_, Infallible>(Response::new(())))));
    service.call(request).now_or_never().unwrap().unwrap()
}

fn passes(layer: &RateLimitLayer, request: Request<()>) -> bool {
    respond(layer, request).status() == 200
}

fn check(limiter: &Limiter, key: impl Into<tower_quota::Key>) {
    _ = limiter.check(key).now_or_never().unwrap().unwrap();
}

#[test]
fn memory_is_bounded_and_comes_back() {
    dropped_layers_leave_nothing();
    an_allowed_call_without_fields_allocates_nothing();
    header_values_are_not_kept();
    a_long_key_costs_no_more_than_a_short_one();
    a_flood_stays_under_the_cap_and_its_memory_returns();
    long_logs_stay_under_the_cap();
    the_first_rules_give_their_keys_back_once_they_are_replaced();
    a_renamed_rule_gives_its_keys_back_once_they_have_expired();
    a_cached_key_takes_150_bytes_at_most();
}

/// A thread or a task would show too, since each holds memory.
fn dropped_layers_leave_nothing() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let _inside = runtime.enter();
    let build_and_use = || {
        let layer = RateLimitLayer::new(Quota::per_hour(1));
        assert_eq!([1, 2, 1].map(|client| passes(&layer, from(client))), [true, true, false]);
    };
    // The first sets up what the process keeps, such as its clock.
    build_and_use();
    let before = bytes_in_use();
    (0..1_000).for_each(|_| build_and_use());
    let grown = bytes_in_use() - before;
    assert!(grown < 1_000, "{grown} bytes stay");
    assert_eq!(runtime.metrics().num_alive_tasks(), 0);
}

fn an_allowed_call_without_fields_allocates_nothing() {
    let rule = || Rule::new("a", Quota::per_hour(1_000_000));
    let (window, slots) = (rule().algorithm(Algorithm::FixedWindow), Rule::named("a").in_flight(1));
    // A slot's reservation is boxed, to ride in the response's body.
    for (rule, each) in [(rule(), 0), (rule().path("/api/items"), 0), (window, 0), (slots, 1)] {
        let builder = RateLimitLayer::builder().rule(rule.clone()).headers(Headers::None);
        let layer = builder.clock(ManualClock::new()).build().unwrap();
        assert!(passes(&layer, from(1)));
        let requests: Vec<_> = (0..1_000).map(|_| from(1)).collect();
        let before = allocations();
        assert!(requests.into_iter().all(|request| passes(&layer, request)));
        assert_eq!(allocations() - before, 1_000 * each, "{rule:?}");
    }
}

fn header_values_are_not_kept() {
    let rule = Rule::new("a", Quota::per_minute(1).burst(50_000));
    let layer = RateLimitLayer::builder().rule(rule).clock(ManualClock::new()).build().unwrap();
    // The allocations of a call that leaves `left`.
    let call = |left: u32| {
        let (request, before) = (from(1), allocations());
        let response = respond(&layer, request);
        let made = allocations() - before;
        assert_eq!(response.headers()["ratelimit"], format!("\"a\";r={left};t=60"));
        made
    };
    call(49_999);
    let before = bytes_in_use();
    // Two are the header map's own.
    assert!((0..49_999).rev().all(|left| call(left) <= 3));
    assert!(bytes_in_use() - before < 10_000, "{} bytes stay", bytes_in_use() - before);
}

fn a_long_key_costs_no_more_than_a_short_one() {
    let limiter = Limiter::new(Quota::per_hour(1));
    check(&limiter, "first");
    let (before, padding) = (bytes_in_use(), "x".repeat(2_000));
    (0..20_000).for_each(|n| check(&limiter, format!("{padding}{n}")));
    let each = (bytes_in_use() - before) / 20_000;
    assert!(each <= 48, "{each} bytes a key");
}

fn a_flood_stays_under_the_cap_and_its_memory_returns() {
    const CAP: usize = 20_000;
    for (algorithm, each) in [
        (Algorithm::TokenBucket, 48),
        (Algorithm::FixedWindow, 64),
        (Algorithm::SlidingWindow, 64),
        (Algorithm::SlidingLog, 64),
    ] {
        let clock = ManualClock::new();
        let builder = Limiter::builder("a").limit(Quota::per_minute(5)).algorithm(algorithm);
        let limiter = builder.max_keys(CAP).clock(clock.clone()).build().unwrap();
        check(&limiter, "steady");
        let before = bytes_in_use();
        (0..5 * CAP).for_each(|key| check(&limiter, key));
        let full = bytes_in_use() - before;
        assert!(full <= each * CAP as isize, "{algorithm:?}: {full} bytes");

        // One quiet client is all that cleans up.
        for _ in 0..300 {
            clock.advance(Duration::from_secs(15));
            check(&limiter, "steady");
        }
        let left = bytes_in_use() - before;
        assert!(left < full / 50, "{algorithm:?}: {left} of {full} bytes stay");
    }
}

fn long_logs_stay_under_the_cap() {
    const CAP: usize = 2_000;
    for entries in [2, 16, 17, 1_025] {
        let clock = ManualClock::new();
        let builder = Limiter::builder("a").limit(Quota::per_day(2_000)).max_keys(CAP);
        let limiter =
            builder.algorithm(Algorithm::SlidingLog).clock(clock.clone()).build().unwrap();
        let before = bytes_in_use();
        for request in 0..50 * CAP {
            clock.advance(Duration::from_millis(1));
            check(&limiter, request / entries);
        }
        let each = (bytes_in_use() - before) / CAP as isize;
        assert!(each <= 600, "logs of {entries}: {each} bytes for each key of the cap");
    }
}

fn the_first_rules_give_their_keys_back_once_they_are_replaced() {
    for rule in [Rule::new("a", Quota::per_minute(5)), Rule::named("a").in_flight(1)] {
        let clock = ManualClock::new();
        let layer = RateLimitLayer::builder()
            .rules(Rules::new().rule(rule))
            .clock(clock.clone())
            .build()
            .unwrap();
        let before = bytes_in_use();
        assert!((0..200_000).all(|client| passes(&layer, from(client))));
        let full = bytes_in_use() - before;
        assert!(full <= 48 * 200_000, "{full} bytes");

        clock.advance(Duration::from_secs(3_600));
        layer.handle().reload(Rules::new()).unwrap();
        let left = bytes_in_use() - before;
        assert!(left < full / 50, "{left} of {full} bytes stay");
    }
}

fn a_renamed_rule_gives_its_keys_back_once_they_have_expired() {
    let (clock, rules) =
        (ManualClock::new(), |name| Rules::new().rule(Rule::new(name, Quota::per_minute(5))));
    let layer = RateLimitLayer::builder().rules(rules("old")).clock(clock.clone()).build().unwrap();
    let before = bytes_in_use();
    assert!((0..200_000).all(|client| passes(&layer, from(client))));
    let full = bytes_in_use() - before;
    layer.handle().reload(rules("new")).unwrap();
    assert!(bytes_in_use() - before >= full);

    clock.advance(Duration::from_secs(3_600));
    (0..1_000).for_each(|_| _ = passes(&layer, from(1)));
    let left = bytes_in_use() - before;
    assert!(left < full / 50, "{left} of {full} bytes stay");
}

fn a_cached_key_takes_150_bytes_at_most() {
    const KEYS: u64 = 120_000;
    let store = MemoryStore::new();
    let bytes_to_charge_all = || {
        let limiter = Limiter::builder("api").limit(Quota::per_month(1_000)).store(store.clone());
        let (limiter, before) = (limiter.build().unwrap(), bytes_in_use());
        (0..KEYS).for_each(|key| check(&limiter, format!("an API key of a usual length: {key}")));
        bytes_in_use() - before
    };
    // The first node makes the store's own entries.
    bytes_to_charge_all();
    let each = bytes_to_charge_all() / KEYS as isize;
    assert!((50..=150).contains(&each), "{each} bytes a key");
    println!("{each} bytes a cached key");
}
