//! Each algorithm's Rust form and Lua form, held equal on random traces.

#[path = "../support/mod.rs"]
mod support;

use std::time::Duration;

use futures_util::future::join_all;
use support::redis::Redis;
use tower_quota::{
    Algorithm, Limiter, ManualClock, MemoryStore, OnStoreError, Permit, Quota, RateLimitLayer,
    Reason, RedisStore, Refusal, Rule, Rules,
};

const DAY: u64 = 86_400;
const TRACES: u64 = 60;
const STEPS: usize = 80;

/// From 1 a month to 10 million a second.
fn quota(random: &mut fastrand::Rng, algorithm: Algorithm, longest: u64) -> Quota {
    let most = if algorithm == Algorithm::SlidingLog { 100_000 } else { 10_000_000 };
    let count = random.choice([1, 2, 3, 7, 10, 60, 600, 40_000, 120_000, 9_999_991, 10_000_000]);
    let count: u64 = count.unwrap().min(most);
    let quota = match random.choice([1, 1, 7, 60, 3_600, DAY, 30 * DAY]).unwrap().min(longest) {
        seconds if seconds == 30 * DAY => Quota::per_month(count),
        seconds => Quota::new(count, Duration::from_secs(seconds)),
    };
    let has_burst = matches!(algorithm, Algorithm::TokenBucket | Algorithm::LeakyBucket);
    if has_burst && random.bool() { quota.burst(random.u64(1..=count * 2)) } else { quota }
}

/// A verdict, what is left, the time until there is more, and the wait.
#[derive(Debug)]
struct Seen(Option<Reason>, u64, Duration, Option<Duration>);

impl Seen {
    fn of(result: &Result<Permit, Refusal>) -> Self {
        match result {
            Ok(permit) => Self(None, permit.remaining(), permit.reset(), None),
            Err(refusal) => Self::decided(&refusal.verdict().decisions()[0]),
        }
    }

    fn decided(decision: &tower_quota::Decision) -> Self {
        Self(decision.reason(), decision.remaining(), decision.reset(), decision.retry_after())
    }

    /// Times of months are past what a double holds to the nanosecond.
    #[track_caller]
    fn must_equal(&self, lua: &Self, context: &str) {
        let near = |a: Duration, b: Duration| a.abs_diff(b) < Duration::from_micros(1);
        let waits = self.3.zip(lua.3).map_or(self.3 == lua.3, |(a, b)| near(a, b));
        assert!(
            self.0 == lua.0 && self.1 == lua.1 && near(self.2, lua.2) && waits,
            "{context}\nRust {self:?}\nLua  {lua:?}"
        );
    }
}

async fn trace(url: &str, algorithm: Algorithm, warms: bool, seed: u64) -> (usize, usize) {
    let mut random = fastrand::Rng::with_seed(seed);
    let clock = ManualClock::new();
    let store = RedisStore::builder(url).prefix(format!("trace{seed}")).clock(clock.clone());
    let store = store.deadline(Duration::from_secs(30)).open().unwrap();
    let (blocks, warm_up) = (random.u8(..5) == 0, Duration::from_secs(random.u64(1..100)));
    let rule = |quota: Quota| {
        let rule = Rule::new("rule", quota).algorithm(algorithm).on_store_error(OnStoreError::Deny);
        let rule = rule.key(tower_quota::extract::header("user"));
        let rule = if warms { rule.warm_up(warm_up) } else { rule };
        if blocks { rule.block_for(Duration::from_secs(3)) } else { rule }
    };
    let node = |quota| RateLimitLayer::builder().rule(rule(quota)).clock(clock.clone());
    // A store keeps a ledger for each long quota, and a node's own table only where it must. So the table is compared
    // under short quotas, and `MemoryStore` under all.
    let memory = (seed % 2 == 1).then(|| MemoryStore::with_clock(clock.clone()));
    let longest = if memory.is_some() { 30 * DAY } else { 3_600 };
    let mut current = quota(&mut random, algorithm, longest);
    let local = node(current).build().unwrap().handle();

    let mut permits: Vec<(Permit, Permit)> = Vec::new();
    let (mut passed, mut refused) = (0, 0);
    let mut history = format!("{algorithm:?}, seed {seed}, {current:?}");

    for _ in 0..STEPS {
        // A new node has an empty cache, so every answer is the Lua's.
        let remote = node(current).store(store.clone()).build().unwrap().handle();
        let lua = remote.limiter("rule").unwrap();
        let on_store =
            memory.clone().map(|store| node(current).store(store).build().unwrap().handle());
        let rust = on_store.as_ref().unwrap_or(&local).limiter("rule").unwrap();
        let burst = current.burst_size();

        let cost = random.choice([0, 1, 1, 1, 2, burst / 3, burst / 2, burst, burst + 1]).unwrap();
        if cost > burst {
            // Such a cost is refused without asking Redis, and shows what the node last saw.
            _ = (rust.peek("key").await, lua.peek("key").await);
        }
        let take = async |limiter: &Limiter| limiter.wait_for("key", cost, Duration::ZERO).await;
        match random.u8(..24) {
            0..=5 => {
                let interval = current.period() / current.count() as u32;
                let unit =
                    random.choice([interval, interval * burst as u32, current.period()]).unwrap();
                let time = unit.mul_f64(random.choice([0.01, 0.3, 0.5, 1.0, 1.7]).unwrap());
                let time = Duration::from_micros(time.as_micros() as u64 + random.u64(..2));
                history += &format!("\nadvance {time:?}");
                clock.advance(time);
            }
            6 => {
                current = quota(&mut random, algorithm, longest);
                history += &format!("\nchange to {current:?}");
                local.reload(Rules::new().rule(rule(current))).unwrap();
                continue;
            }
            7 | 8 if !permits.is_empty() => {
                let index = random.usize(..permits.len());
                history += &format!("\nrefund {index}");
                let (in_rust, in_lua) = permits.remove(index);
                in_rust.refund();
                in_lua.refund();
            }
            9 => {
                history += &format!("\ncharge {cost}");
                rust.charge("key", cost);
                lua.charge("key", cost);
            }
            10 if random.u8(..3) == 0 => {
                history += "\nreset";
                rust.reset("key").await.unwrap();
                lua.reset("key").await.unwrap();
            }
            11 if random.u8(..3) == 0 => {
                history += "\nblock";
                rust.block("key", Duration::from_millis(1_500)).await.unwrap();
                lua.block("key", Duration::from_millis(1_500)).await.unwrap();
            }
            12 | 13 => {
                let times = random.usize(2..6);
                history += &format!("\ntake {cost}, {times} at once");
                let in_rust = join_all((0..times).map(|_| take(&rust))).await;
                let in_lua = join_all((0..times).map(|_| take(&lua))).await;
                let seen =
                    |all: &[_]| all.iter().map(Seen::of).map(|s| (s.0, s.1)).collect::<Vec<_>>();
                assert_eq!(seen(&in_rust), seen(&in_lua), "{history}");
            }
            _ => {
                history += &format!("\ntake {cost}");
                let (in_rust, in_lua) = (take(&rust).await, take(&lua).await);
                let (expected, mut seen) = (Seen::of(&in_rust), Seen::of(&in_lua));
                if cost > burst {
                    // The node's cache has only the ends of a log, so it estimates when there is more.
                    seen.2 = expected.2;
                }
                expected.must_equal(&seen, &history);
                *if in_rust.is_ok() { &mut passed } else { &mut refused } += 1;
                permits.extend(in_rust.ok().zip(in_lua.ok()));
            }
        }
        let (in_rust, in_lua) = (rust.peek("key").await, lua.peek("key").await);
        Seen::decided(&in_rust).must_equal(&Seen::decided(&in_lua), &history);
    }
    (passed, refused)
}

async fn forms_agree(algorithm: Algorithm, warms: bool) {
    let redis = Redis::start();
    let traces = std::env::var("TRACES").map_or(TRACES, |traces| traces.parse().unwrap());
    let (mut passed, mut refused) = (0, 0);
    for seed in 0..traces {
        let counts = trace(&redis.url(), algorithm, warms, seed).await;
        (passed, refused) = (passed + counts.0, refused + counts.1);
    }
    assert!(passed > 200 && refused > 200, "{passed} passed and {refused} were refused");
}

#[tokio::test]
async fn token_bucket() {
    forms_agree(Algorithm::TokenBucket, false).await;
}

#[tokio::test]
async fn token_bucket_with_warm_up() {
    forms_agree(Algorithm::TokenBucket, true).await;
}

#[tokio::test]
async fn leaky_bucket() {
    forms_agree(Algorithm::LeakyBucket, false).await;
}

#[tokio::test]
async fn fixed_window() {
    forms_agree(Algorithm::FixedWindow, false).await;
}

#[tokio::test]
async fn sliding_window() {
    forms_agree(Algorithm::SlidingWindow, false).await;
}

#[tokio::test]
async fn sliding_log() {
    forms_agree(Algorithm::SlidingLog, false).await;
}
