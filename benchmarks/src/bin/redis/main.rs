//! Decisions a second through the layer against real Redis processes.

mod load;
mod peers;

use std::{net::SocketAddr, slice, time::Duration};

use axum::{body::Body, extract::ConnectInfo};
use http::{Request, Response};
use tokio::runtime;
use tower::{Layer, service_fn};
use tower_quota::{
    Algorithm, Headers, Limiter, OnStoreError, Quota, RateLimitLayer, RedisStore, Rule,
};
use tower_quota_benchmarks::{
    layers::{Bare, builder, ours},
    row,
    support::redis::{Cluster, Redis},
    table::{at_least, at_most, heading, ns, times},
    wanted,
};

use crate::load::{Caller, Figures, Load, caller, race};

const MINUTE: Duration = Duration::from_secs(60);
const MANY: Load = Load { callers: 256, keys: 100_000, status: 200 };
const HOT: Load = Load { keys: 1, ..MANY };
/// No key expires during a run, and none of many is refused.
const ROOMY: Quota = Quota::per_minute(1).burst(60_000);
const TEN_MILLION: Quota = Quota::per_second(10_000_000);

/// `deny` keeps a fallback from passing for Redis, and the deadline a busy machine from causing one.
/// The peer sends no headers but `Retry-After`, so nor do we.
fn shared(url: &str, rules: impl IntoIterator<Item = Rule>) -> Caller {
    let rules = rules.into_iter().map(|rule| rule.on_store_error(OnStoreError::Deny)).collect();
    caller(ours(RateLimitLayer::builder().rules(rules).store(store(url)).headers(Headers::None)))
}

fn store(url: &str) -> RedisStore {
    RedisStore::builder(url).deadline(Duration::from_secs(5)).open().unwrap()
}

fn one(url: &str, quota: Quota) -> Caller {
    shared(url, [Rule::new("default", quota)])
}

fn rate(figures: &Figures) -> String {
    format!("{:.0}k/s", figures.rate / 1e3)
}

fn compared(case: &str, [own, peer]: &[Figures; 2], must: f64, aim: f64) {
    let ratio = own.rate / peer.rate;
    let both = |figure: fn(&Figures) -> f64| format!("{:.2} / {:.2}", figure(own), figure(peer));
    row!(
        case,
        rate(own),
        rate(peer),
        times(ratio),
        at_least(ratio, must),
        at_least(ratio, aim),
        both(|f| f.p99_ms),
        both(|f| f.cpu_us)
    );
}

fn main() {
    let redis = Redis::start();
    let one_thread = runtime::Builder::new_current_thread().enable_all().build().unwrap();
    one_thread.block_on(compare("One thread, against tower-rate-limit-redis", &redis));
    if wanted("algorithms") {
        one_thread.block_on(algorithms(&redis));
    }
    if wanted("interfaces") {
        one_thread.block_on(interfaces(&redis));
    }
    let two_threads =
        runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
    two_threads.block_on(compare("Two threads, against tower-rate-limit-redis", &redis));
}

async fn compare(title: &str, redis: &Redis) {
    let (servers, url) = (slice::from_ref(redis), &redis.url());
    let peer = |burst, interval| peers::tower_rate_limit_redis(url, burst, interval);
    // Its largest burst is about what it can admit in a round, so one key starts each round afresh.
    let hot_peer = || async { load::or_refused(peer(u16::MAX, Duration::from_millis(1)).await) };

    let columns = [
        "Case",
        "tower-quota",
        "Peer",
        "Ratio",
        "Must",
        "Aim",
        "p99 ms, ours / peer's",
        "Redis µs a decision, ours / peer's",
    ];
    heading(title, &columns);
    if wanted("many") {
        compared(
            "100,000 keys",
            &race(servers, MANY, [one(url, ROOMY), peer(60_000, MINUTE).await]).await,
            2.0,
            3.0,
        );
    }
    if wanted("hot") {
        compared(
            "one hot key",
            &race(servers, HOT, [one(url, TEN_MILLION), hot_peer().await]).await,
            5.0,
            10.0,
        );
    }
    if wanted("flood") {
        let callers = [one(url, Quota::per_hour(1)), peer(1, 60 * MINUTE).await];
        compared(
            "100 refused clients",
            &race(servers, Load { keys: 100, status: 429, ..MANY }, callers).await,
            10.0,
            15.0,
        );
    }
    if wanted("alone") {
        let callers = [one(url, ROOMY), peer(60_000, MINUTE).await];
        compared(
            "one caller at a time",
            &race(servers, Load { callers: 1, ..MANY }, callers).await,
            0.9,
            1.0,
        );
    }
    if wanted("cluster") {
        let cluster = Cluster::start(false);
        let callers =
            [one(&cluster.url(), ROOMY), peers::one_script_call_a_request(&cluster).await];
        compared(
            "100,000 keys on a Cluster, against a call a request",
            &race(&cluster.nodes, MANY, callers).await,
            1.0,
            1.5,
        );
    }
    if wanted("prefetch") {
        let rule = || Rule::new("default", Quota::per_second(50_000_000));
        let callers = [
            shared(url, [rule().prefetch(true)]),
            hot_peer().await,
            caller(ours(builder(rule()).headers(Headers::None))),
        ];
        let [own, peer, local] = race(servers, HOT, callers).await;
        heading(
            "One hot key with prefetch",
            &["tower-quota", "Against", "Its rate", "Ratio", "Must"],
        );
        row!(
            rate(&own),
            "tower-rate-limit-redis",
            rate(&peer),
            times(own.rate / peer.rate),
            at_least(own.rate / peer.rate, 10.0)
        );
        let slower = local.rate / own.rate;
        row!(
            ns(1e9 / own.rate),
            "our time in memory",
            ns(1e9 / local.rate),
            times(slower),
            at_most(slower, 1.5)
        );
    }
}

async fn algorithms(redis: &Redis) {
    let columns = [
        "Rule",
        "Decisions",
        "p99",
        "Redis CPU a decision",
        "Bytes a key",
        "Script calls, one caller",
    ];
    heading("Each algorithm, 100,000 keys", &columns);
    let (servers, url) = (slice::from_ref(redis), &redis.url());
    let daily = |algorithm| vec![Rule::new("default", Quota::per_day(60_000)).algorithm(algorithm)];
    let leaky = Rule::new("default", TEN_MILLION).algorithm(Algorithm::LeakyBucket);
    for (name, rules) in [
        ("token bucket", vec![Rule::new("default", ROOMY)]),
        ("leaky bucket", vec![leaky]),
        ("fixed window", daily(Algorithm::FixedWindow)),
        ("sliding window", daily(Algorithm::SlidingWindow)),
        ("sliding log", daily(Algorithm::SlidingLog)),
        ("`in_flight`", vec![Rule::named("default").in_flight(1_000)]),
        (
            "three token buckets",
            ["first", "second", "third"].map(|name| Rule::new(name, ROOMY)).into(),
        ),
    ] {
        let [alone] =
            race(servers, Load { callers: 1, ..MANY }, [shared(url, rules.clone())]).await;
        let [many] = race(servers, MANY, [shared(url, rules)]).await;
        let keys = (0..200).filter_map(|_| redis.run::<Option<String>>(&["RANDOMKEY"]));
        let sizes: Vec<f64> =
            keys.filter_map(|key| redis.run(&["MEMORY", "USAGE", &key])).collect();
        let bytes = sizes.iter().sum::<f64>() / sizes.len() as f64;
        row!(
            name,
            rate(&many),
            format!("{:.2} ms", many.p99_ms),
            format!("{:.2} µs", many.cpu_us),
            format!("{bytes:.0}"),
            format!("{:.2}", alone.calls_a_decision)
        );
    }
}

async fn interfaces(redis: &Redis) {
    heading("Each interface, 100,000 keys", &["Interface", "Decisions", "p99"]);
    let url = &redis.url();
    let limiter = |name: &str| {
        let builder = Limiter::builder(name).limit(ROOMY).on_store_error(OnStoreError::Deny);
        builder.store(store(url)).build().unwrap()
    };
    let peer =
        |request: &Request<Body>| request.extensions().get::<ConnectInfo<SocketAddr>>().unwrap().0;
    let direct = limiter("direct");
    let direct = service_fn(move |request| {
        let (limiter, key) = (direct.clone(), peer(&request));
        async move { limiter.check(key).await.map(|_| Response::new(())) }
    });
    let keyed = RateLimitLayer::keyed(limiter("keyed"), peer).layer(Bare);
    let all =
        race(slice::from_ref(redis), MANY, [one(url, ROOMY), caller(keyed), caller(direct)]).await;
    for (name, figures) in ["the layer", "`keyed`", "`Limiter::check`"].into_iter().zip(all) {
        row!(name, rate(&figures), format!("{:.2} ms", figures.p99_ms));
    }
}
