//! A seeded simulation of the accounting, on virtual time.
//!
//! The nodes are real layers, each with its own `BackendStore` and queue. Only the database and the network are
//! simulated. A seed draws a fleet, its rules, its traffic and its faults. After each round the network heals,
//! every node flushes, and the database is compared with a ledger of the requests that ran.
//!
//! `SEEDS=10000` runs that many seeds, and `FIRST_SEED` says from which. `TRACE=1` prints what happens.
//!
//! A seed repeats exactly only within one process. An outbox goes through its keys in the order of their hashes, whose
//! secret each process draws anew, so a seed that fails may need a few runs to fail again.

mod audit;
mod billing;
mod database;
mod doubts;
mod forgetful;
mod ledger;
mod network;
mod node;
mod run;
mod sabotage;
mod scenario;
mod server;
#[path = "../support/mod.rs"]
mod support;

use self::{ledger::Report, run::run, sabotage::Without};

const QUICK_SEEDS: u64 = 150;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect("a number"))
}

#[test]
fn the_store_ends_with_what_ran() {
    let (first, count) = (setting("FIRST_SEED", 0), setting("SEEDS", QUICK_SEEDS));
    let (mut total, mut failed) = (Report::default(), Vec::new());
    for seed in first..first + count {
        let report = run(seed, None);
        report.violations.iter().for_each(|violation| println!("seed {seed}: {violation}"));
        failed.extend((!report.violations.is_empty()).then_some(seed));
        report.counts.iter().for_each(|(what, count)| total.count(what, *count));
    }
    println!("{count} seeds from {first}: {:#?}", total.counts);
    assert!(failed.is_empty(), "{} seeds failed: {failed:?}", failed.len());
    if count >= QUICK_SEEDS {
        // A simulation in which little goes wrong, or in which most counts are in doubt, shows nothing.
        let count = |what| total.counts[what];
        assert!(2 * count("counts compared exactly") > count("counts compared within a doubt"));
        assert!(count("counts that were exact") > 3 * count("counts that were off"));
        assert!(count("closed periods") > 0 && count("thresholds that could not repeat") > 0);
        for what in [
            "calls in doubt",
            "empty restarts",
            "evictions",
            "older copies",
            "deaths",
            "grants",
            "blocks",
            "refusals",
            "dropped requests",
            "periods compared exactly",
            "thresholds that had to be told",
        ] {
            assert!(count(what) > 20, "too few {what}");
        }
    }
}

/// Each of these once broke a promise, in a corner that the quick seeds do not reach.
#[test]
fn seeds_that_found_a_fault_pass() {
    for seed in [
        22, 87, 153, 154, 185, 236, 256, 450, 560, 765, 775, 863, 1_155, 1_191, 2_421, 2_906,
        3_354, 3_711, 3_867, 4_579, 4_837, 7_745, 8_249, 9_067, 9_773, 10_809, 11_471, 11_887,
        13_727, 19_561, 36_825, 45_408, 57_902, 58_091,
    ] {
        assert_eq!(run(seed, None).violations, [""; 0], "seed {seed}");
        assert_eq!(run::run_unbilled(seed).violations, [""; 0], "seed {seed}, unbilled");
    }
}

#[test]
fn a_seed_repeats_its_run() {
    for seed in 0..5 {
        assert_eq!(run(seed, None), run(seed, None), "seed {seed}");
    }
    assert_ne!(run(0, None), run(1, None));
}

/// Asserts that some quick seed finds a violation that starts with `symptom`.
fn is_caught(without: Without, symptom: &str) {
    let mut violations = (0..QUICK_SEEDS).flat_map(|seed| run(seed, Some(without)).violations);
    assert!(violations.any(|violation| violation.starts_with(symptom)));
}

/// `LUA_SEEDS` sets another number of them.
#[test]
fn some_seeds_pass_on_the_real_lua() {
    let seeds: Vec<_> = (0..setting("LUA_SEEDS", 8)).collect();
    for some in seeds.chunks(8) {
        std::thread::scope(|scope| {
            for &seed in some {
                scope.spawn(move || {
                    assert_eq!(run::run_on(seed, None, true).violations, [""; 0], "seed {seed}")
                });
            }
        });
    }
}

#[test]
fn it_fails_without_kept_settlements() {
    is_caught(Without::KeptSettlements, "invented");
    is_caught(Without::KeptSettlements, "slots held");
}

#[test]
fn it_fails_without_write_back() {
    is_caught(Without::WriteBack, "lost");
    is_caught(Without::WriteBack, "usage lost");
    is_caught(Without::WriteBack, "block lost");
}

#[test]
fn it_fails_without_merges() {
    is_caught(Without::Merges, "lost");
    is_caught(Without::Merges, "block lost");
}
