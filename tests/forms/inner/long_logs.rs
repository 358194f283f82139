//! A call reads a bounded part of a log, however much it holds.

use super::pair::{Pair, START, charge, params};
use crate::{
    algorithm::{Action, Kind, Operation, Ticket},
    clock::{MILLISECOND, SECOND},
    store::StoreError,
};

const ENTRIES: u64 = 99_000;
/// Reading a whole log takes 387 chunks.
const MOST_CHUNKS: u64 = 80;

/// A log of `100000/day` with 99,000 entries a millisecond apart, of which the first costs `first_cost`.
fn filled(first_cost: u32) -> Pair {
    let mut pair = Pair::new();
    let take = Operation::new(params(Kind::Log, "100000/day"), Action::Take, 1);
    pair.in_lua(&[vec![charge("ann", Operation { cost: first_cost.into(), ..take })]]);
    let key: [String; 1] = pair.redis.run(&["KEYS", "*"]);
    // The script would need a call for each millisecond.
    let fill = "local state = { struct.unpack('<Hddddddd', redis.call('LINDEX', KEYS[1], 0)) }
        for n = 1, ARGV[1] - 1 do redis.call('RPUSH', KEYS[1], struct.pack('<dI4', state[8] + 1000 * n, 1)) end
        state[7], state[8] = state[7] + ARGV[1] - 1, state[8] + 1000 * (ARGV[1] - 1)
        redis.call('LSET', KEYS[1], 0, struct.pack('<Hddddddd', unpack(state, 1, 8)))";
    pair.redis.run::<()>(&["EVAL", fill, "1", &key[0], &ENTRIES.to_string()]);
    pair.now += ENTRIES * MILLISECOND;
    pair
}

/// What is left after `operation`, and its wait.
fn bounded(pair: &mut Pair, operation: Operation) -> (u64, u64) {
    let before = pair.redis.calls("lrange");
    let result = pair.in_lua(&[vec![charge("ann", operation)]])[0][0].as_ref().unwrap().result;
    let chunks = pair.redis.calls("lrange") - before;
    assert!(chunks <= MOST_CHUNKS, "{operation:?} read {chunks} chunks");
    (result.remaining, result.wait)
}

#[test]
fn a_lowered_limit_finds_its_wait_without_reading_the_log() {
    for first_cost in [1, 5] {
        let lowered = Operation::new(params(Kind::Log, "1000/day"), Action::Take, 1);
        // The newest 999 may stay.
        assert_eq!(bounded(&mut filled(first_cost), lowered), (0, 86_399 * SECOND));
    }
}

#[test]
fn a_shorter_period_counts_its_own_entries() {
    for first_cost in [1, 5] {
        let mut pair = filled(first_cost);
        let short = params(Kind::Log, "5000/2s");
        assert_eq!(bounded(&mut pair, Operation::new(short, Action::Peek, 1)), (3_001, 0));
        assert_eq!(bounded(&mut pair, Operation::new(short, Action::Take, 1)), (3_000, 0));
    }
}

#[test]
fn entries_that_expire_together_are_dropped_over_several_calls() {
    let mut pair = filled(5);
    pair.now = START + 86_400 * SECOND + 97_999 * MILLISECOND;
    let peek = Operation::new(params(Kind::Log, "100000/day"), Action::Peek, 1);
    for _ in 0..20 {
        assert_eq!(bounded(&mut pair, peek), (99_000, 0));
    }
    let key: [String; 1] = pair.redis.run(&["KEYS", "*"]);
    assert_eq!(pair.redis.run::<u64>(&["LLEN", &key[0]]), 1_001);
}

#[test]
fn refunds_from_deep_in_a_log_are_put_off_and_none_is_lost() {
    let (mut pair, daily) = (filled(1), params(Kind::Log, "100000/day"));
    let refund = |entry: u64| {
        let at = START / 1_000 + entry * 1_000;
        vec![charge(
            "ann",
            Operation::new(daily, Action::Refund(Ticket { at, position: at, lineage: 0 }), 1),
        )]
    };
    let (mut jobs, mut calls) = ((50_000..50_020).map(refund).collect::<Vec<_>>(), 0);
    while !jobs.is_empty() {
        let mut answers = pair.in_lua(&jobs).into_iter();
        jobs.retain(|_| matches!(answers.next().unwrap()[0], Err(StoreError::QueueFull)));
        calls += 1;
    }
    assert!((5..=20).contains(&calls), "{calls}");
    assert_eq!(bounded(&mut pair, Operation::new(daily, Action::Peek, 1)).0, 1_020);
}
