use std::{collections::HashMap, time::Duration};

use super::{Id, Table, entry::Entry};
use crate::{
    algorithm::{Action, Issued, Kind, OpResult, Operation, Params, State, Ticket},
    clock::{Clock, ManualClock, SECOND},
    quota::Quota,
};

fn table(kind: Kind) -> (Table, ManualClock) {
    let clock = ManualClock::new();
    (Table::new(&"test".into(), kind, Clock::new(Some(clock.clone()))), clock)
}

fn params(kind: Kind, quota: Quota) -> Params {
    Params::new(kind, 0, 0).for_quota(quota).unwrap()
}

fn id(key: u32) -> Id {
    Id::of(&crate::Key::from(key))
}

fn take(table: &Table, key: u32, params: Params) -> OpResult {
    table.apply(id(key), &Operation::new(params, Action::Take, 1), table.clock.read())
}

/// Runs random operations under `quotas` on a table, and on entries that are never packed or dropped.
fn agrees_with_plain_entries(kind: Kind, quotas: &[Quota], one_quota: bool, seed: u64) {
    let ((table, clock), mut random) = (table(kind), fastrand::Rng::with_seed(seed));
    // One stripe, so that the keys share what they can.
    table.configure(100, one_quota);
    let mut plain: HashMap<u32, (Entry, Ticket)> = HashMap::new();
    for step in 0..2_000 {
        let scale = 10u64.pow(random.u32(..11));
        clock.advance(Duration::from_nanos(random.u64(..scale)));
        let key = random.u32(..4);
        let (entry, ticket) =
            plain.entry(key).or_insert_with(|| (Entry::new(State::new(kind)), Ticket::default()));
        let params = Params {
            several_periods: quotas.len() > 1 && seed.is_multiple_of(2),
            ..params(kind, quotas[random.usize(..quotas.len())])
        };
        let (action, cost) = match random.u8(..40) {
            0 => (Action::Reset(Issued::now()), 0),
            1 => (Action::Block(SECOND, Issued::now()), 0),
            2 => (Action::Force, 5_000_000.min(3 * params.burst)),
            3..8 => (Action::Refund(*ticket), 1),
            8..14 => (Action::Peek, 1),
            _ => (Action::Take, 1),
        };
        let operation = Operation::new(params, action, cost);
        let expected = entry.apply(&operation, table.now());
        let result = table.apply(id(key), &operation, table.clock.read());
        // A lineage is named by the real time.
        let unnamed = |it: OpResult| OpResult { ticket: Ticket { lineage: 0, ..it.ticket }, ..it };
        assert_eq!(
            unnamed(result),
            unnamed(expected),
            "{kind:?}, seed {seed}, step {step}: {operation:?}"
        );
        if action == Action::Take && result.allowed {
            *ticket = result.ticket;
        }
    }
}

#[test]
fn packing_changes_no_result() {
    let mixed = [Quota::per_second(2), Quota::per_minute(5), Quota::per_minute(9_000_000)];
    for seed in 0..20 {
        for kind in [Kind::Token, Kind::Leaky, Kind::Fixed, Kind::Sliding, Kind::Log] {
            let mixed = if kind == Kind::Log { &mixed[..2] } else { &mixed };
            mixed.iter().for_each(|&quota| agrees_with_plain_entries(kind, &[quota], true, seed));
            agrees_with_plain_entries(kind, mixed, false, seed);
        }
    }
}

#[test]
fn keys_with_more_periods_than_a_stripe_can_share_each_keep_their_own() {
    for kind in [Kind::Token, Kind::Fixed, Kind::Log] {
        let (table, _) = table(kind);
        table.configure(1_000, true);
        let params =
            |key: u32| params(kind, Quota::new(1, Duration::from_secs(60 + u64::from(key))));
        let first: Vec<_> = (0..300).map(|key| take(&table, key, params(key))).collect();
        for (key, first) in (0..).zip(first) {
            let second = take(&table, key, params(key));
            assert_eq!((first.allowed, second.allowed, second.wait), (true, false, first.next));
        }
    }
}

#[test]
fn a_hundred_of_the_longest_logs_fit_under_the_default_cap() {
    let ((table, _), params) = (table(Kind::Log), params(Kind::Log, Quota::per_day(100_000)));
    for key in 0..100 {
        take(&table, key, params);
        table.edit(id(key), &params, table.clock.read(), |entry, _| {
            let State::Log(log) = &mut entry.state else { panic!("{entry:?}") };
            log.algorithm.entries = vec![log.algorithm.entries[0]; 99_999].into();
            log.algorithm.total = 99_999;
        });
    }
    assert!((0..100).all(|key| take(&table, key, params).allowed));
    assert!((0..100).all(|key| !take(&table, key, params).allowed));
}

/// Blocks the key, which boxes it, and writes its number where a scan can read it.
fn block(table: &Table, key: u32, params: &Params, time: u64) {
    table.edit(id(key), params, table.clock.read(), |entry, now| {
        entry.state.set_block(time, now);
        entry.idle_at = now + time + u64::from(key);
    });
}

fn boxed(table: &Table) -> usize {
    let mut count = 0;
    std::iter::successors(Some(0), |&cursor| table.scan(cursor, |_, _| count += 1)).for_each(drop);
    count
}

#[test]
fn a_scan_visits_each_entry_that_stays_once_in_short_steps_while_the_table_grows() {
    let ((table, _), params) = (table(Kind::Token), params(Kind::Token, Quota::per_hour(5)));
    // Its one stripe outgrows the cap that it was made for.
    table.configure(1_000, true);
    take(&table, u32::MAX, params);
    table.configure(1_000_000, true);
    (0..5_000).for_each(|key| block(&table, key, &params, 3_600 * SECOND));

    let (mut visits, mut cursor, mut added) = (vec![0; 5_000], Some(0), 5_000);
    while let Some(at) = cursor {
        let mut in_step = 0;
        cursor = table.scan(at, |entry, _| {
            in_step += 1;
            let key = (entry.idle_at % SECOND) as usize;
            visits.get_mut(key).into_iter().for_each(|count| *count += 1);
        });
        assert!(in_step < 1_000, "{in_step} entries in one step");
        (added..added + 500).for_each(|key| block(&table, key, &params, 3_600 * SECOND));
        added += 500;
    }
    assert!(added > 10_000 && visits.iter().all(|&count| count == 1));
}

#[test]
fn an_entry_is_packed_again_once_its_block_is_over() {
    let (table, clock) = table(Kind::Fixed);
    let params = params(Kind::Fixed, Quota::per_hour(5));
    take(&table, 1, params);
    block(&table, 1, &params, SECOND);
    assert_eq!(boxed(&table), 1);
    clock.advance(Duration::from_secs(1));
    assert_eq!((take(&table, 1, params).remaining, boxed(&table)), (3, 0));
}

#[test]
fn a_table_without_requests_is_emptied_in_short_steps() {
    let (table, clock) = table(Kind::Token);
    let params = params(Kind::Token, Quota::per_minute(1));
    (0..50_000).for_each(|key| _ = take(&table, key, params));
    assert!((0..200).all(|_| !table.sweep_step()));
    assert!(!take(&table, 0, params).allowed);
    clock.advance(Duration::from_secs(61));
    let steps = (1..1_000).find(|_| table.sweep_step()).unwrap();
    assert!((50..200).contains(&steps), "{steps} steps");
}

#[test]
fn a_small_table_is_swept_only_now_and_then() {
    let ((table, clock), params) = (table(Kind::Token), params(Kind::Token, Quota::per_second(1)));
    table.configure(100, true);
    block(&table, 1, &params, SECOND);
    let gone_after = (1..100).find(|_| {
        clock.advance(Duration::from_secs(1));
        take(&table, 2, params);
        boxed(&table) == 0
    });
    assert_eq!(gone_after, Some(30));
}
