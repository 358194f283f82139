//! The names and bytes in Redis. They are a stored format: a change here needs a new version.

use tower_quota::{Algorithm, Quota, RateLimitLayer, Rule, extract};

use crate::{
    common::*,
    support::{
        eventually,
        http::{CLIENT, request, send},
        redis::Redis,
    },
};

/// Where a new manual clock stands, in microseconds.
const NOW: f64 = 1_893_456_000e6;

/// The keys that one request leaves under `rule`.
async fn names(rig: &Rig, rule: Rule, request: http::request::Builder) -> Vec<String> {
    rig.redis.run::<()>(&["FLUSHALL"]);
    let layer = RateLimitLayer::builder().rule(rule).store(rig.store()).build().unwrap();
    assert_eq!(send(&layer, request).await.status(), 200);
    layer.handle().flush().await.unwrap();
    keys(&rig.redis)
}

#[tokio::test]
async fn keys_have_these_names() {
    let rig = Rig::new();
    let rule = |name: &str| Rule::new(name, Quota::per_minute(10));
    let by = |algorithm| rule("api").algorithm(algorithm);
    let by_header = || rule("api").key(extract::header("X-Api-Key"));
    let plain = || request(CLIENT, "/");
    for (rule, request, name) in [
        (rule("api"), plain(), "tq:{203.0.113.7}:api:v1tu5r1"),
        (by(Algorithm::LeakyBucket), plain(), "tq:{203.0.113.7}:api:v1lu5r1"),
        (by(Algorithm::FixedWindow), plain(), "tq:{203.0.113.7}:api:v1fu5r1"),
        (by(Algorithm::SlidingWindow), plain(), "tq:{203.0.113.7}:api:v1su5r1"),
        (by(Algorithm::SlidingLog), plain(), "tq:{203.0.113.7}:api:v1gu5r1"),
        (Rule::named("api").in_flight(1), plain(), "tq:{203.0.113.7}:api:v1iu5r1"),
        (rule("api"), request("2001:db8:1:2ff::9", "/"), "tq:{2001:db8:1:200::/56}:api:v1tu5r1"),
        (rule("a:{b} c"), plain(), "tq:{203.0.113.7}:a%3A%7Bb%7D%20c:v1tu5r1"),
        (rule("all").key(extract::global()), plain(), "tq:{global}:all:v1tgAHC"),
        (
            by_header(),
            plain().header("x-api-key", "secret"),
            "tq:{#K7gNU3sdo-OL0wNhqoVW}:api:v1tTkJz",
        ),
        (by_header(), plain(), "tq:{@203.0.113.7}:api:v1tTkJz"),
    ] {
        assert_eq!(names(&rig, rule, request).await, [name]);
    }
    let sharded = names(&rig, rule("all").key(extract::global()).shards(2), plain()).await;
    let shards = ["tq:{s410}:global:all:v1tgAHC", "tq:{s327}:global:all:v1tgAHC"];
    assert!(shards.iter().any(|&name| sharded == [name]), "{sharded:?}");
}

/// A state that was written now, is not blocked, and was given `ttl` seconds.
fn packed(tag: u16, ttl: u32, fields: &[f64], counts: &[u32]) -> Vec<u8> {
    let head = [NOW, 0.0, NOW + f64::from(ttl) * 1e6 - 1e4];
    let doubles = head.iter().chain(fields).flat_map(|number| number.to_le_bytes());
    let counts = counts.iter().flat_map(|count| count.to_le_bytes());
    tag.to_le_bytes().into_iter().chain(doubles).chain(counts).collect()
}

#[tokio::test]
async fn values_have_these_bytes() {
    let rig = Rig::new();
    let charged = async |algorithm| {
        rig.redis.run::<()>(&["FLUSHALL"]);
        _ = rig.node(algorithm, Quota::per_minute(10)).check_n("ann", 3).await.unwrap();
        keys(&rig.redis).remove(0)
    };
    let string = async |algorithm| rig.redis.run::<Vec<u8>>(&["GET", &charged(algorithm).await]);
    // Six seconds, in sixteenths of a nanosecond.
    let interval = 96e9;
    for bucket in [Algorithm::TokenBucket, Algorithm::LeakyBucket] {
        let expected = packed(0xB171, 19, &[3.0 * interval, interval, 0.0], &[]);
        assert_eq!(string(bucket).await, expected);
    }
    for window in [Algorithm::FixedWindow, Algorithm::SlidingWindow] {
        let ttl = if window == Algorithm::FixedWindow { 61 } else { 121 };
        let value = packed(0xF171, ttl, &[NOW + 60e6, 60e6], &[3, 0]);
        assert_eq!(string(window).await, [&value[..], &60e6f64.to_le_bytes()].concat());
    }
    let log: Vec<Vec<u8>> =
        rig.redis.run(&["LRANGE", &charged(Algorithm::SlidingLog).await, "0", "-1"]);
    let entry = [&NOW.to_le_bytes()[..], &3u32.to_le_bytes()].concat();
    assert_eq!(log, [packed(0x1171, 61, &[NOW, 60e6, 3.0, NOW], &[]), entry]);
}

fn doubles(numbers: &[f64]) -> Vec<u8> {
    numbers.iter().flat_map(|number| number.to_le_bytes()).collect()
}

#[tokio::test]
async fn wide_counts_grants_and_companions_have_these_bytes() {
    let rig = Rig::new();
    let value = |index: usize| rig.redis.run::<Vec<u8>>(&["GET", &keys(&rig.redis)[index]]);

    let limiter = rig.node(Algorithm::FixedWindow, Quota::per_minute(1 << 40));
    _ = limiter.check_n("ann", 1 << 33).await.unwrap();
    let wide = packed(0xF271, 61, &[NOW + 60e6, 60e6, 2f64.powi(33), 0.0, 60e6], &[]);
    assert_eq!(value(0), wide);

    rig.redis.run::<()>(&["DEL", &keys(&rig.redis)[0]]);
    let limiter = rig.builder(Algorithm::TokenBucket, Quota::per_minute(1));
    let limiter = limiter.block_for([100 * SECOND, 200 * SECOND]).reveal_key(true).build().unwrap();
    limiter.grant("ann", 1).await.unwrap();
    assert_eq!(admitted(&limiter, "ann", 3).await, 2);
    assert_eq!(value(0)[50..], doubles(&[1.0, 1.0, NOW, NOW + 60e6, -1.0]));
    assert_eq!(keys(&rig.redis)[1], keys(&rig.redis)[0].clone() + ":x");
    // The serials of the block and of the grant come from the real clock.
    let [blocked, granted] =
        [50, 66].map(|at| f64::from_le_bytes(value(1)[at..at + 8].try_into().unwrap()));
    assert!(blocked > granted && granted > 0.0);
    let order = [0.0, 0.0, blocked, 0.0, granted, 0.0, 0.0, 0.0, NOW + 100e6];
    let numbers =
        [doubles(&[0.0, 0.0, 1.0, NOW + 86_500e6]), doubles(&order), doubles(&[0.0; 5])].concat();
    assert_eq!(value(1), [&0xE171u16.to_le_bytes()[..], &numbers, b"ann"].concat());
}

#[tokio::test]
async fn a_long_quota_ends_with_its_ledger() {
    let rig = Rig::new();
    let limiter = rig.node(Algorithm::FixedWindow, Quota::per_day(10));
    _ = limiter.check_n("ann", 3).await.unwrap();
    let value = rig.redis.run::<Vec<u8>>(&["GET", &keys(&rig.redis)[0]]);
    let (lineage, day) = (f64::from_le_bytes(value[58..66].try_into().unwrap()), 86_400e6);
    let head = [lineage, 0.0, day, 1.0];
    let period = [day, NOW, NOW + day, NOW + day, NOW, 10.0, 0.0, 1.0, 0.0, 1.0];
    let tally = [lineage, lineage, 3.0, 0.0, 0.0];
    assert_eq!(value[58..], [doubles(&head), doubles(&period), doubles(&tally)].concat());
}

#[tokio::test]
async fn a_key_lives_for_as_long_as_it_matters() {
    let redis = Redis::start();
    let store = store(&redis.url());
    let day = 86_400;
    let now: (i64, i64) = redis.run(&["TIME"]);
    // A window this wide ends at a known time, whenever the test runs.
    let window = Quota::new(4, 300 * day as u32 * SECOND);
    let to_its_end = 300 * day - now.0 % (300 * day);
    for (algorithm, quota, seconds) in [
        (Algorithm::TokenBucket, Quota::per_hour(4), 900),
        (Algorithm::LeakyBucket, Quota::per_hour(4), 900),
        (Algorithm::SlidingLog, Quota::per_hour(4), 3_600),
        // A long quota's ledger is kept through the period after its own.
        (Algorithm::TokenBucket, window, to_its_end + 300 * day),
        (Algorithm::SlidingLog, window, to_its_end + 300 * day),
        (Algorithm::FixedWindow, window, to_its_end),
        (Algorithm::SlidingWindow, window, to_its_end + 300 * day),
    ] {
        let limiter = strict(&format!("{algorithm:?} {seconds}"), quota, &store)
            .algorithm(algorithm)
            .build()
            .unwrap();
        limiter.peek("ann").await;
        assert_eq!(keys(&redis), [""; 0], "a peek wrote a key");
        _ = limiter.check("ann").await.unwrap();
        let key = keys(&redis).remove(0);
        let lives = |seconds: i64| {
            let ttl: i64 = redis.run(&["TTL", &key]);
            assert!((seconds - 60..=seconds + 1).contains(&ttl), "{algorithm:?}: {ttl}");
        };
        lives(seconds);
        limiter.block("ann", 1_000 * day as u32 * SECOND).await.unwrap();
        // A key that is written again gets an hour more, which spares later writes a new TTL.
        lives(1_000 * day + 3_600);
        redis.run::<()>(&["DEL", &key, &format!("{key}:x")]);
    }
    tower_quota::Store::nodes(&store);
    eventually("a heartbeat", async || redis.run(&["EXISTS", "tq:{s0}:v1nodes"])).await;
    assert!((1..=30).contains(&redis.run::<i64>(&["TTL", "tq:{s0}:v1nodes"])));
}
