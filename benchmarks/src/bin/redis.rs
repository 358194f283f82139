//! Decisions a second through the layer against real Redis processes.

use std::{net::SocketAddr, slice, time::Duration};

use axum::{body::Body, extract::ConnectInfo};
use http::{Request, Response};
use tower::{Layer, service_fn};
use tower_quota::{
    Algorithm, Headers, Limiter, OnStoreError, Quota, RateLimitLayer, RedisStore, Rule,
};
use tower_quota_benchmarks::{
    layers::{BY_ADDRESS, Bare, MONTHLY, THREE, builder, denying, ours},
    load::{self, Caller, Load, caller, compared, patient_store, race},
    redis_peers::{KeyedBy, one_script_call_a_request, tower_rate_limit_redis},
    row, saas,
    support::redis::{Cluster, Proxy, Redis},
    table::heading,
    traffic::{behind_a_proxy, request},
    wanted,
};

const MINUTE: Duration = Duration::from_secs(60);
/// No key expires during a run, and none of many is refused.
const ROOMY: Quota = Quota::per_minute(1).burst(60_000);
const TEN_MILLION: Quota = Quota::per_second(10_000_000);

/// `deny` keeps a fallback from passing for a decision by Redis. The peer sends no headers but
/// `Retry-After`, so nor do we.
fn shared(url: &str, rules: impl IntoIterator<Item = Rule>) -> Caller {
    let rules = rules.into_iter().map(|rule| rule.on_store_error(OnStoreError::Deny)).collect();
    let layer = RateLimitLayer::builder().rules(rules).store(patient_store(url));
    caller(ours(layer.headers(Headers::None)), request)
}

fn one(url: &str, quota: Quota) -> Caller {
    shared(url, [Rule::new("default", quota)])
}

/// The callers have one thread, which leaves Redis a core.
#[tokio::main(flavor = "current_thread")]
async fn main() {
    if wanted("peer") {
        against_the_peer(&Redis::start()).await;
    }
    if wanted("distance") {
        at_a_distance().await;
    }
    if wanted("saas") {
        saas().await;
    }
    if wanted("usage") {
        usage().await;
    }
    if wanted("prefetch") {
        prefetch(&Redis::start()).await;
    }
    if wanted("algorithms") {
        algorithms().await;
    }
    if wanted("interfaces") {
        interfaces(&Redis::start()).await;
    }
}

async fn against_the_peer(redis: &Redis) {
    let (servers, url) = (slice::from_ref(redis), &redis.url());
    let peer = async |burst, interval| {
        let layer = tower_rate_limit_redis(url, KeyedBy::PeerAddress, burst, interval).await;
        caller(layer.layer(Bare), request)
    };
    heading("One rule by the socket's address, no headers", &load::columns("Peer"));
    let callers = [one(url, Quota::per_hour(1)), peer(1, 60 * MINUTE).await];
    let refused = Load { keys: 100, status: 429, ..Load::MANY };
    compared("100 refused clients", &race(servers, refused, callers).await);
    redis.run::<()>(&["FLUSHALL"]);
    for (case, callers) in [("100,000 keys", 256), ("one caller at a time", 1)] {
        let load = Load { callers, ..Load::MANY };
        compared(case, &race(servers, load, [one(url, ROOMY), peer(60_000, MINUTE).await]).await);
    }
    let cluster = Cluster::start(false);
    let callers = [one(&cluster.url(), ROOMY), one_script_call_a_request(&cluster).await];
    compared("100,000 keys on a Cluster", &race(&cluster.nodes, Load::MANY, callers).await);
}

/// The store has its default settings, and so a deadline of 100 ms.
async fn at_a_distance() {
    let columns = ["Round trip", "Decisions", "p99", "Fell back"];
    heading("Redis at a distance, 3,000 callers, 100,000 clients", &columns);
    let (redis, requests) = (Redis::start(), behind_a_proxy());
    let round = Duration::from_millis(600);
    let load = Load { callers: 3_000, may_fall_back: true, round, ..Load::MANY };
    for millis in [5, 20, 60] {
        let proxy = Proxy::to(redis.port);
        proxy.set_latency(Duration::from_millis(millis));
        let layer = denying(&[BY_ADDRESS]).store(RedisStore::open(proxy.url()).unwrap());
        let callers = [caller(ours(layer), requests.clone())];
        let [figures] = race(slice::from_ref(&redis), load, callers).await;
        row!(
            format!("{millis} ms"),
            figures.rate.rate(),
            figures.p99_ms.show(1.0, 0, " ms"),
            format!("{} of {}", figures.fallbacks, figures.decisions)
        );
    }
}

async fn saas() {
    let columns = ["Rules", "Decisions", "Redis CPU a decision", "Round trips a request"];
    heading("Several rules, 100,000 clients", &columns);
    let redis = Redis::start();
    let (servers, store) = (slice::from_ref(&redis), patient_store(&redis.url()));
    let callers = || {
        let layers = [denying(&THREE), saas::layer(Some(OnStoreError::Deny))];
        let requests = saas::requests();
        layers.map(|layer| caller(ours(layer.store(store.clone())), requests.clone()))
    };
    let many = race(servers, Load::MANY, callers()).await;
    // Nothing is batched for one caller, so each script call is a round trip.
    let alone = Load { callers: 1, round: Duration::from_millis(50), ..Load::MANY };
    let alone = race(servers, alone, callers()).await;
    for ((case, many), alone) in ["the three rules", "`saas`"].iter().zip(many).zip(alone) {
        let round_trips = format!("{:.2}", alone.calls_a_decision.median());
        row!(case, many.rate.rate(), many.cpu_us.show(1.0, 1, " µs"), round_trips);
    }
}

async fn usage() {
    let columns = [
        "Rule",
        "Decisions",
        "Time, of a plain month's",
        "Redis CPU a decision",
        "Round trips a request",
    ];
    heading("A month that is billed, 100,000 clients", &columns);
    let redis = Redis::start();
    let (servers, store) = (slice::from_ref(&redis), patient_store(&redis.url()));
    let callers = || {
        MONTHLY.map(|rule| {
            let layer = denying(&[rule]).on_threshold(|_| ()).store(store.clone());
            caller(ours(layer), behind_a_proxy())
        })
    };
    let many = race(servers, Load::MANY, callers()).await;
    // Nothing is batched for one caller, so each script call is a round trip.
    let alone = Load { callers: 1, round: Duration::from_millis(50), ..Load::MANY };
    let alone = race(servers, alone, callers()).await;
    let cases = ["a plain month", "`overage`, `history` and `notify_at`"];
    for ((case, own), alone) in cases.iter().zip(&many).zip(alone) {
        let round_trips = format!("{:.2}", alone.calls_a_decision.median());
        let ratio = many[0].rate.over(&own.rate).times();
        row!(case, own.rate.rate(), ratio, own.cpu_us.show(1.0, 1, " µs"), round_trips);
    }
}

async fn prefetch(redis: &Redis) {
    heading("One hot key", &["Counted", "Decisions"]);
    let (url, rule) = (&redis.url(), || Rule::new("default", Quota::per_second(50_000_000)));
    let callers = [
        shared(url, [rule()]),
        shared(url, [rule().prefetch(true)]),
        caller(ours(builder(rule()).headers(Headers::None)), request),
    ];
    let all = race(slice::from_ref(redis), Load::HOT, callers).await;
    for (case, figures) in ["on Redis", "on Redis, with `prefetch`", "in memory"].iter().zip(all) {
        row!(case, figures.rate.rate());
    }
}

async fn algorithms() {
    let columns = ["Rule", "Decisions", "p99", "Redis CPU a decision", "Bytes a key"];
    heading("Each algorithm, 100,000 keys", &columns);
    let daily = |algorithm| vec![Rule::new("default", Quota::per_day(60_000)).algorithm(algorithm)];
    let leaky = Rule::new("default", TEN_MILLION).algorithm(Algorithm::LeakyBucket);
    for (name, rules) in [
        ("token bucket", vec![Rule::new("default", ROOMY)]),
        ("leaky bucket", vec![leaky]),
        ("fixed window", daily(Algorithm::FixedWindow)),
        ("sliding window", daily(Algorithm::SlidingWindow)),
        ("sliding log", daily(Algorithm::SlidingLog)),
        ("`in_flight`", vec![Rule::named("default").in_flight(1_000)]),
    ] {
        let redis = Redis::start();
        let [many] = race(slice::from_ref(&redis), Load::MANY, [shared(&redis.url(), rules)]).await;
        let keys = (0..200).filter_map(|_| redis.run::<Option<String>>(&["RANDOMKEY"]));
        let sizes: Vec<f64> =
            keys.filter_map(|key| redis.run(&["MEMORY", "USAGE", &key])).collect();
        let bytes = sizes.iter().sum::<f64>() / sizes.len() as f64;
        row!(
            name,
            many.rate.rate(),
            many.p99_ms.show(1.0, 1, " ms"),
            many.cpu_us.show(1.0, 1, " µs"),
            format!("{bytes:.0}")
        );
    }
}

async fn interfaces(redis: &Redis) {
    heading("Each interface, 100,000 keys", &["Interface", "Decisions", "p99"]);
    let url = &redis.url();
    let limiter = |name: &str| {
        let builder = Limiter::builder(name).limit(ROOMY).on_store_error(OnStoreError::Deny);
        builder.store(patient_store(url)).build().unwrap()
    };
    let peer =
        |request: &Request<Body>| request.extensions().get::<ConnectInfo<SocketAddr>>().unwrap().0;
    let direct = limiter("direct");
    let direct = service_fn(move |request| {
        let (limiter, key) = (direct.clone(), peer(&request));
        async move { limiter.check(key).await.map(|_| Response::new(())) }
    });
    let keyed = RateLimitLayer::keyed(limiter("keyed"), peer).layer(Bare);
    let all = race(
        slice::from_ref(redis),
        Load::MANY,
        [one(url, ROOMY), caller(keyed, request), caller(direct, request)],
    )
    .await;
    for (name, figures) in ["the layer", "`keyed`", "`Limiter::check`"].into_iter().zip(all) {
        row!(name, figures.rate.rate(), figures.p99_ms.show(1.0, 1, " ms"));
    }
}
