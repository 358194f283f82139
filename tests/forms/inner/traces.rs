//! Random traces of every operation, alone, merged and in groups.

use std::time::Duration;

use fastrand::Rng;

use super::pair::{Both, KINDS, Pair, charge, params};
use crate::{
    algorithm::{
        Action, Anchor, BlockFor, Calendar, Issued, Kind, OpResult, Operation, Params, Past,
    },
    store::Charge,
};

const STEPS: usize = 60;

/// One rule: the quotas that a key may meet under it.
fn rule(random: &mut Rng, kind: Kind) -> Vec<Params> {
    let quotas: &[&str] = match kind {
        Kind::Slots => &["1", "2", "5"],
        Kind::Fixed => {
            &["3/s", "10/min", "7/day", "9/week", "20/month", "30/3months", "90000000000/day"]
        }
        Kind::Log => &["3/s", "5/2s", "10/min", "7/day", "20/month"],
        _ => &["3/s", "5/2s", "10/min", "7/day", "20/month", "8000000000/hour"],
    };
    let blocks = [&[][..], &[], &[3], &[2, 90, 100_000]][random.usize(..4)];
    let blocks = BlockFor(blocks.iter().copied().map(Duration::from_secs).collect());
    let (block_for, repeats) = blocks.split().unwrap_or_default();
    let zone = random.choice(["UTC", "America/New_York", "Australia/Lord_Howe"]).unwrap();
    let shared = Params {
        block_for,
        repeats,
        counts_responses: block_for > 0 && random.bool(),
        several_periods: random.bool(),
        calendar: if random.bool() {
            Calendar::in_zone(zone).unwrap()
        } else {
            Calendar::default()
        },
        ..params(kind, quotas[0])
    };
    let anchors = random.u8(..4) == 0;
    let mut tier = || {
        let text = random.choice(quotas).unwrap();
        let own = text.parse().map_or(params(kind, text), |quota| shared.for_quota(quota).unwrap());
        let tier = if kind == Kind::Slots { Params { burst: own.burst, ..shared } } else { own };
        let anchor = random.choice(["2029-01-31", "2028-02-29T09:30:00", "1700000000"]).unwrap();
        if anchors { tier.anchored(Anchor::parse(anchor.as_bytes()).unwrap()) } else { tier }
    };
    vec![tier(), tier(), tier()]
}

fn duration(random: &mut Rng, params: &Params) -> u64 {
    params.period / 1_000 * random.choice([0, 1, 10, 30, 50, 100, 170]).unwrap() / 100 * 1_000
}

fn take(random: &mut Rng, params: Params) -> Operation {
    let cost = random.choice([0, 1, 1, 1, 2, params.burst / 3, params.burst]).unwrap();
    let cost = if params.kind == Kind::Slots { 1 } else { cost.min(params.burst) };
    let waits = !params.kind.is_window() && params.kind != Kind::Slots && random.u8(..6) == 0;
    let max_wait = if waits { duration(random, &params) } else { 0 };
    Operation { max_wait, ..Operation::new(params, Action::Take, cost) }
}

/// An operation that is the same in both forms.
fn amendment(random: &mut Rng, take: Operation) -> Operation {
    let time = duration(random, &take.params);
    let lease =
        if take.params.kind == Kind::Token { Action::Lease(time / 8) } else { Action::Peek };
    let (past, issued) = (Past { age: time, ..Past::default() }, Issued::now());
    let actions = [
        Action::Probe,
        Action::Force,
        Action::Backdate(past),
        Action::Backdate(past),
        Action::Uncharge(past),
        Action::Reset(issued),
        Action::Block(time, issued),
        Action::Block(time / 2, issued),
        Action::Unblock(issued),
        Action::Unblock(issued),
        Action::Grant,
        lease,
    ];
    let action = random.choice(actions).unwrap();
    let cost = if let Action::Block(..) = action { random.u64(..2) } else { take.cost };
    Operation { cost, need: if action == lease { 1 } else { take.need }, ..take.with(action) }
}

/// Returns how many requests passed, and how many were refused.
fn trace(pair: &mut Pair, kind: Kind, seed: u64) -> [usize; 2] {
    let random = &mut Rng::with_seed(seed);
    let mut tiers = rule(random, kind);
    let is_metered = kind == Kind::Fixed && seed.is_multiple_of(2);
    // Costs go up to the limit with its overage, and Lua counts exactly up to 2^53.
    for (tier, overage) in tiers.iter_mut().zip([0, 2, 1 << 40]).filter(|_| is_metered) {
        let history = (seed / 2 % 3) as u8;
        *tier = Params { is_metered, keeps_ledger: true, history, ..*tier }.with_overage(overage);
    }
    pair.clear();
    pair.history = format!("seed {seed}, {tiers:?}");
    let (mut params, mut passed, mut refused) = (tiers[0], Vec::<(Operation, Both)>::new(), 0);
    for _ in 0..STEPS {
        // Each claim is made again at later steps, when it has been told or its usage is gone.
        let ledger =
            passed.last().and_then(|(_, both)| both.rust.1.ledger.clone()).filter(|_| is_metered);
        for (claim, amount) in ledger.iter().flat_map(|ledger| ledger.due(&[200_000, 600_000], 0)) {
            let notify = Operation::new(params, Action::Notify(claim), amount);
            let both = pair.run(&[vec![charge("ann", notify)]]).remove(0);
            assert_eq!(both.rust.0.allowed, both.lua.0.allowed, "{}", pair.history);
        }
        let take = take(random, params);
        match random.u8(..20) {
            0..=3 => pair.now += duration(random, &params) + 1_000 * random.u64(..2),
            4 => params = *random.choice(&tiers).unwrap(),
            5..=8 => _ = pair.agreed(amendment(random, take)),
            9..=11 if !passed.is_empty() => {
                let (charged, both) = &passed[random.usize(..passed.len())];
                let action = match kind {
                    Kind::Slots => random.choice([Action::Refund, Action::Renew, Action::Hold]),
                    _ => random.choice([Action::Refund, Action::Refund, |_| Action::Confirm]),
                };
                let cost = if random.bool() { charged.cost } else { charged.cost.div_ceil(2) };
                pair.settled(Operation { cost, ..*charged }, action.unwrap(), both);
            }
            12 if !passed.is_empty() => {
                let (charged, both) = &passed[random.usize(..passed.len())];
                if random.bool() {
                    pair.lose_data();
                }
                pair.merged(charged.params, both);
            }
            _ => match pair.agreed(take) {
                both if both.rust.0.allowed => {
                    passed.push((take, both));
                }
                _ => refused += 1,
            },
        }
        pair.agreed(Operation::new(params, Action::Peek, 1));
    }
    [passed.len(), refused]
}

fn seeds() -> u64 {
    std::env::var("TRACES").map_or(60, |traces| traces.parse().unwrap())
}

#[test]
fn every_operation_agrees() {
    let mut pair = Pair::new();
    for kind in KINDS {
        let counts: Vec<_> = (0..seeds()).map(|seed| trace(&mut pair, kind, seed)).collect();
        let [passed, refused] =
            [0, 1].map(|index| counts.iter().map(|it| it[index]).sum::<usize>());
        assert!(passed > 200 && refused > 200, "{kind:?}: {passed} passed, {refused} were refused");
    }
}

/// Calls of many jobs on few keys, so that jobs merge, form runs and meet each other's writes.
#[test]
fn calls_of_many_jobs_and_groups_agree() {
    let (mut pair, mut verdicts) = (Pair::new(), [0, 0]);
    for seed in 0..seeds() {
        let random = &mut Rng::with_seed(seed);
        pair.clear();
        pair.history = format!("seed {seed}");
        let kinds = match random.bool() {
            true => vec![Kind::Token, Kind::Fixed, Kind::Sliding],
            false => random.choose_multiple(KINDS, 3),
        };
        let rules: Vec<_> = kinds.into_iter().map(|kind| rule(random, kind)[0]).collect();
        for _ in 0..8 {
            let takes: Vec<_> = rules.iter().map(|&params| take(random, params)).collect();
            let (mut size, shares_last) = (random.usize(1..=3), random.bool());
            let jobs = (0..random.usize(1..12)).map(|_| {
                size = if random.u8(..5) == 0 { random.usize(1..=3) } else { size };
                let client = random.u32(..6);
                let key = |place| if shares_last && place == 2 { 99 } else { client };
                (0..size).map(|place| charge(key(place), takes[place])).collect()
            });
            let jobs: Vec<Vec<_>> = jobs.collect();
            // Jobs that merge share a snapshot, so only the verdicts are compared here, and all else below.
            for Both { rust: (rust, _), lua: (lua, _) } in pair.run(&jobs) {
                let verdict = |it: OpResult| (it.allowed, it.block_started, it.remaining);
                assert_eq!(verdict(rust), verdict(lua), "{}", pair.history);
                verdicts[usize::from(rust.allowed)] += 1;
            }
            let peek = |it: &Charge| vec![charge(it.key(), it.operation().with(Action::Peek))];
            let peeks: Vec<_> = jobs.iter().flatten().map(peek).collect();
            pair.run(&peeks).iter().for_each(|both| both.must_agree(&pair.history));
            pair.now += duration(random, &rules[0]);
        }
    }
    assert!(verdicts.iter().all(|&count| count > 500), "{verdicts:?}");
}
