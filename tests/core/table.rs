//! Which keys the table drops at its cap.

use std::ops::Range;

use tower_quota::{
    Algorithm::{self, *},
    Limiter, ManualClock, Quota, Rule,
};

use crate::{setup::*, support::http::request};

const COUNTING: [Algorithm; 4] = [TokenBucket, FixedWindow, SlidingWindow, SlidingLog];

fn capped(algorithm: Algorithm, quota: Quota, cap: usize) -> (Limiter, ManualClock) {
    let clock = ManualClock::new();
    let builder = Limiter::builder("test").limit(quota).algorithm(algorithm).max_keys(cap);
    (builder.clock(clock.clone()).build().unwrap(), clock)
}

/// One call for each of `keys`, all of which must pass.
fn flood(limiter: &Limiter, keys: Range<u32>) {
    keys.for_each(|key| _ = now(limiter.check(key)).unwrap());
}

/// How many of `keys` the limiter remembers a charge of.
fn held(limiter: &Limiter, keys: Range<u32>) -> usize {
    let whole = remaining(limiter, "never seen");
    keys.filter(|&key| now(limiter.peek(key)).remaining() < whole).count()
}

#[test]
fn a_flood_of_new_clients_neither_frees_a_refused_one_nor_is_locked_out() {
    for algorithm in COUNTING {
        let rule = Rule::new("ip", Quota::per_hour(1)).algorithm(algorithm);
        let layer = builder([rule]).max_keys(100).build().unwrap();
        assert_eq!([(); 2].map(|()| code(&layer, get("/"))), [200, 429]);
        for n in 0..5_000 {
            assert_eq!(code(&layer, request(&format!("10.0.{}.{}", n / 256, n % 256), "/")), 200);
        }
        assert_eq!(code(&layer, get("/")), 429, "{algorithm:?}");
    }
}

#[test]
fn the_cap_is_hard_and_is_used_in_full() {
    for algorithm in COUNTING {
        for cap in [1, 100, 5_000] {
            let (limiter, _) = capped(algorithm, Quota::per_hour(5), cap);
            flood(&limiter, 0..12_000);
            let held = held(&limiter, 0..12_000);
            // A log's key may weigh more than one.
            let least = if algorithm == SlidingLog { cap.div_ceil(2) } else { cap };
            assert!((least..=cap).contains(&held), "{algorithm:?} holds {held} of {cap}");
        }
    }
}

#[test]
fn refused_keys_that_fill_half_the_table_all_outlast_a_flood() {
    let (limiter, _) = capped(TokenBucket, Quota::per_hour(1), 4_096);
    flood(&limiter, 0..2_000);
    (0..2_000).for_each(|key| _ = now(limiter.check(key)).unwrap_err());
    flood(&limiter, 2_000..40_000);
    assert_eq!(held(&limiter, 0..2_000), 2_000);
}

#[test]
fn refused_keys_that_nearly_fill_the_table_outlast_a_flood() {
    let (limiter, _) = capped(TokenBucket, Quota::per_hour(1), 4_096);
    flood(&limiter, 0..3_700);
    (0..3_700).for_each(|key| _ = now(limiter.check(key)).unwrap_err());
    flood(&limiter, 3_700..20_000);
    assert_eq!(held(&limiter, 0..3_700), 3_700);
}

#[test]
fn a_table_full_of_refused_keys_still_admits_and_limits_a_new_one() {
    let (limiter, _) = capped(TokenBucket, Quota::per_hour(1), 50);
    for key in 0..500 {
        assert_eq!([(); 2].map(|()| now(limiter.check(key)).is_ok()), [true, false]);
    }
    assert_eq!(held(&limiter, 0..500), 50);
}

#[test]
fn a_key_that_owes_much_outlasts_those_that_owe_little() {
    for algorithm in [TokenBucket, FixedWindow, SlidingWindow] {
        let (limiter, _) = capped(algorithm, Quota::per_hour(10), 100);
        now(limiter.check_n("heavy", 9)).unwrap();
        flood(&limiter, 0..5_000);
        assert_eq!(remaining(&limiter, "heavy"), 1, "{algorithm:?}");
    }
}

#[test]
fn refilled_keys_go_first_even_if_they_were_refused() {
    let (limiter, clock) = capped(TokenBucket, ONE, 1_000);
    flood(&limiter, 0..1_000);
    (0..1_000).for_each(|key| _ = now(limiter.check(key)).unwrap_err());
    clock.advance(secs(60));
    flood(&limiter, 1_000..1_100);
    assert_eq!(held(&limiter, 1_000..1_100), 100);
}

#[test]
fn log_entries_count_towards_the_cap() {
    let (limiter, _) = capped(SlidingLog, Quota::per_hour(1_000), 1_000);
    (0..50).for_each(|key| (0..200).for_each(|_| flood(&limiter, key..key + 1)));
    let held = held(&limiter, 0..50);
    assert!((1..=5).contains(&held), "{held}");
}

#[test]
fn held_slots_stay() {
    let lock = Limiter::builder("lock").in_flight(1).max_keys(10).build().unwrap();
    let _held = now(lock.check("ann")).unwrap();
    flood(&lock, 0..1_000);
    assert!(now(lock.check("ann")).is_err());
}
