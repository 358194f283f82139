//! What backdated charges and merges add up to, in both forms.

use super::pair::{Both, Pair, params};
use crate::{
    algorithm::{Action, Issued, Kind, Operation, Params, Past},
    clock::SECOND,
};

const COUNTING: [Kind; 4] = [Kind::Token, Kind::Fixed, Kind::Sliding, Kind::Log];

impl Pair {
    fn doing(&mut self, params: Params, action: Action, cost: u64) -> Both {
        self.agreed(Operation::new(params, action, cost))
    }

    fn remaining(&mut self, params: Params) -> u64 {
        self.doing(params, Action::Peek, 1).lua.0.remaining
    }
}

#[test]
fn a_backdated_charge_adds_only_what_would_still_count() {
    let mut pair = Pair::new();
    // It is 1:30 under 10 a minute, and 6 are charged as of 12, 42 and 100 seconds ago.
    for (kind, expected) in [
        (Kind::Token, [6, 10, 10]),
        (Kind::Fixed, [4, 10, 10]),
        (Kind::Sliding, [4, 7, 10]),
        (Kind::Log, [4, 4, 10]),
    ] {
        for (age, expected) in [12, 42, 100].into_iter().zip(expected) {
            pair.clear();
            pair.now += 90 * SECOND;
            let ten = params(kind, "10/min");
            pair.doing(ten, Action::Backdate(Past { age: age * SECOND, ..Past::default() }), 6);
            assert_eq!(pair.remaining(ten), expected, "{kind:?}, {age} s ago");
        }
    }
}

#[test]
fn the_latest_merge_counts_once_in_any_order_and_adds_to_what_came_since() {
    let mut pair = Pair::new();
    for kind in COUNTING {
        for order in [[0, 1, 2, 2], [2, 1, 0, 2], [1, 1, 2, 0], [0, 2, 0, 1]] {
            pair.clear();
            let hundred = params(kind, "100/day");
            let answers = [10, 20, 30].map(|cost| {
                pair.now += SECOND;
                pair.doing(hundred, Action::Take, cost)
            });
            pair.lose_data();
            for node in order {
                pair.now += SECOND;
                pair.doing(hundred, Action::Take, 1);
                pair.merged(hundred, &answers[node]);
            }
            assert_eq!(pair.remaining(hundred), 36, "{kind:?}, {order:?}");
            pair.settled(Operation::new(hundred, Action::Take, 20), Action::Refund, &answers[1]);
            assert_eq!(pair.remaining(hundred), 56, "{kind:?}, {order:?}");
        }
    }
}

#[test]
fn a_refund_between_two_merges_stays_given() {
    let mut pair = Pair::new();
    for kind in COUNTING {
        pair.clear();
        let ten = params(kind, "10/day");
        let [first, second] = [3, 4].map(|cost| {
            pair.now += SECOND;
            pair.doing(ten, Action::Take, cost)
        });
        pair.lose_data();
        pair.merged(ten, &first);
        pair.settled(Operation::new(ten, Action::Take, 3), Action::Refund, &first);
        pair.merged(ten, &second);
        assert_eq!(pair.remaining(ten), 6, "{kind:?}");
    }
}

#[test]
fn a_merge_brings_back_a_grant_and_a_block_unless_a_later_one_has_none() {
    let mut pair = Pair::new();
    for kind in COUNTING {
        pair.clear();
        let ten = params(kind, "10/day");
        pair.doing(ten, Action::Grant, 5);
        pair.doing(ten, Action::Take, 2);
        let blocked = pair.doing(ten, Action::Block(60 * SECOND, Issued::now()), 0);
        pair.now += SECOND;
        let unblocked = pair.doing(ten, Action::Unblock(Issued::now()), 0);
        pair.lose_data();
        pair.merged(ten, &blocked);
        assert_eq!(pair.doing(ten, Action::Peek, 1).lua.0.wait, 59 * SECOND, "{kind:?}");
        pair.merged(ten, &unblocked);
        pair.merged(ten, &blocked);
        assert_eq!(pair.remaining(ten), 13, "{kind:?}");
    }
}

#[test]
fn a_merge_that_comes_after_a_reset_changes_nothing() {
    let mut pair = Pair::new();
    for kind in COUNTING {
        pair.clear();
        let ten = params(kind, "10/day");
        let [first, second] = [3, 4].map(|cost| pair.doing(ten, Action::Take, cost));
        pair.lose_data();
        pair.merged(ten, &first);
        pair.doing(ten, Action::Reset(Issued::now()), 0);
        pair.merged(ten, &second);
        assert_eq!(pair.remaining(ten), 10, "{kind:?}");
    }
}

#[test]
fn a_holder_is_put_back_under_its_number_while_there_is_room() {
    let (mut pair, two) = (Pair::new(), params(Kind::Slots, "2"));
    let tickets = [(); 2].map(|()| pair.doing(two, Action::Take, 1).lua.0.ticket);
    pair.lose_data();
    let mut passes = |action| pair.doing(two, action, 1).lua.0.allowed;
    assert!(!passes(Action::Renew(tickets[1])));
    assert!(passes(Action::Hold(tickets[1])) && passes(Action::Hold(tickets[1])));
    assert!(pair.doing(two, Action::Take, 1).lua.0.ticket.position > tickets[1].position);
    assert!(!pair.doing(two, Action::Hold(tickets[0]), 1).lua.0.allowed);
    pair.now += 8 * SECOND;
    assert_eq!(pair.remaining(two), 2);
}

#[test]
fn a_short_limit_is_raised_to_what_is_known_and_never_added_to() {
    let mut pair = Pair::new();
    for kind in COUNTING {
        pair.clear();
        let ten = params(kind, "10/hour");
        let known = pair.doing(ten, Action::Take, 6);
        assert!(!pair.merged(ten, &known), "{kind:?}");
        pair.lose_data();
        pair.doing(ten, Action::Take, 2);
        assert_eq!([(); 2].map(|()| pair.merged(ten, &known)), [true, false], "{kind:?}");
        assert_eq!(pair.remaining(ten), 4, "{kind:?}");
    }
}

#[test]
fn any_number_of_losses_counts_nothing_twice() {
    let (mut pair, thousand) = (Pair::new(), params(Kind::Fixed, "1000/month"));
    let mut answers = vec![pair.doing(thousand, Action::Take, 10)];
    for _ in 0..30 {
        pair.lose_data();
        pair.doing(thousand, Action::Take, 10);
        answers.iter().for_each(|known| _ = pair.merged(thousand, known));
        answers.push(pair.doing(thousand, Action::Peek, 1));
    }
    assert_eq!(pair.remaining(thousand), 690);
}

#[test]
fn a_bucket_drains_once_however_many_merges_restore_it() {
    // A token drains in 100 s.
    let (mut pair, quota) = (Pair::new(), params(Kind::Token, "864/day"));
    let answers = [10; 4].map(|cost| pair.doing(quota, Action::Take, cost));
    pair.lose_data();
    pair.now += 500 * SECOND;
    answers.iter().for_each(|known| _ = pair.merged(quota, known));
    assert_eq!(pair.remaining(quota), 864 - 40 + 5);
}

#[test]
fn refunds_in_any_order_give_back_a_grant_and_the_quota_beside_it() {
    let mut pair = Pair::new();
    let [slow, fast] = ["10/day", "20/day"]
        .map(|quota| Params { several_periods: true, ..params(Kind::Token, quota) });
    pair.doing(slow, Action::Grant, 3);
    let from_grant = pair.doing(fast, Action::Take, 3);
    let from_quota = pair.doing(slow, Action::Take, 3);
    pair.now += SECOND;
    pair.settled(Operation::new(slow, Action::Take, 3), Action::Refund, &from_quota);
    pair.settled(Operation::new(fast, Action::Take, 3), Action::Refund, &from_grant);
    assert_eq!(pair.remaining(slow), 13);
}

#[test]
fn a_longer_period_does_not_count_again_what_a_grant_has_paid() {
    let mut pair = Pair::new();
    let [day, week] = ["10/day", "20/week"]
        .map(|quota| Params { several_periods: true, ..params(Kind::Log, quota) });
    let before_grant = pair.doing(day, Action::Take, 2);
    pair.now += SECOND;
    pair.doing(day, Action::Grant, 8);
    pair.doing(day, Action::Take, 3);
    pair.settled(Operation::new(day, Action::Take, 2), Action::Refund, &before_grant);
    assert_eq!(pair.remaining(week), 20 + 8 - 3);
}

#[test]
fn a_log_that_takes_over_under_a_day_keeps_what_the_week_has_used() {
    let mut pair = Pair::new();
    for action in [Action::Take, Action::Backdate(Past::default())] {
        pair.clear();
        pair.doing(params(Kind::Sliding, "20/week"), Action::Take, 5);
        pair.taken_over(Operation::new(params(Kind::Log, "10/day"), action, 1));
        assert_eq!(pair.remaining(params(Kind::Log, "20/week")), 14, "{action:?}");
    }
}

#[test]
fn a_request_that_is_confirmed_after_its_day_starts_no_period() {
    let (mut pair, [day, week]) =
        (Pair::new(), ["10/day", "20/week"].map(|it| params(Kind::Fixed, it)));
    pair.doing(day, Action::Take, 5);
    pair.now += 86_400 * SECOND;
    pair.doing(week, Action::Take, 1);
    let ledger = pair.doing(day, Action::Confirm, 5).lua.1.ledger.unwrap();
    assert_eq!(ledger.periods.iter().map(|it| it.width).collect::<Vec<_>>(), [week.width()]);
}

#[test]
fn requests_that_run_during_a_loss_stay_pending_once_and_start_no_block() {
    let mut pair = Pair::new();
    for is_metered in [false, true] {
        pair.clear();
        let ten = params(Kind::Fixed, "10/day");
        let login = Params { counts_responses: true, block_for: 60 * SECOND, is_metered, ..ten };
        let answers = [3, 4].map(|cost| pair.doing(login, Action::Take, cost));
        pair.lose_data();
        pair.doing(login, Action::Take, 2);
        answers.iter().for_each(|known| _ = pair.merged(login, known));
        let (result, snapshot) = pair.doing(login, Action::Take, 5).lua;
        assert_eq!((result.allowed, result.blocked, snapshot.pending), (false, false, 9));
    }
}

#[test]
fn a_day_that_is_restored_has_what_the_week_has_counted_since_the_loss() {
    let mut pair = Pair::new();
    for kind in [Kind::Fixed, Kind::Sliding] {
        let [day, week] = ["10/day", "20/week"].map(|quota| params(kind, quota));
        for (is_refund, expected) in [(true, 9), (false, 4)] {
            pair.clear();
            pair.doing(day, Action::Take, 1);
            let known = pair.doing(week, Action::Take, 3);
            pair.lose_data();
            match is_refund {
                true => pair.settled(Operation::new(week, Action::Take, 3), Action::Refund, &known),
                false => _ = pair.doing(week, Action::Take, 2),
            }
            assert_eq!([(); 2].map(|()| pair.merged(day, &known)), [true, false], "{kind:?}");
            assert_eq!([day, week].map(|it| pair.remaining(it)), [expected, expected + 10]);
        }
    }
}

#[test]
fn a_reset_under_another_algorithm_ends_only_a_block_from_before_it() {
    let mut pair = Pair::new();
    let [fixed, sliding] = [Kind::Fixed, Kind::Sliding].map(|kind| params(kind, "10/day"));
    for (is_reset_later, expected) in [(true, 9), (false, 0)] {
        pair.clear();
        pair.doing(fixed, Action::Take, 4);
        pair.taken_over(Operation::new(sliding, Action::Take, 1));
        if !is_reset_later {
            pair.doing(sliding, Action::Reset(Issued::now()), 0);
        }
        pair.doing(fixed, Action::Block(60 * SECOND, Issued::now()), 0);
        if is_reset_later {
            pair.doing(sliding, Action::Reset(Issued::now()), 0);
        }
        let blocked = pair.doing(fixed, Action::Peek, 1);
        pair.taken_over(Operation::new(fixed, Action::Take, 1));
        pair.merged(fixed, &blocked);
        assert_eq!(pair.remaining(fixed), expected);
    }
}

#[test]
fn a_log_does_not_take_back_its_own_week_from_another_algorithms_day() {
    let mut pair = Pair::new();
    let [day, week] = ["10/day", "20/week"].map(|quota| params(Kind::Log, quota));
    pair.doing(week, Action::Take, 2);
    pair.taken_over(Operation::new(params(Kind::Fixed, "10/day"), Action::Take, 1));
    pair.taken_over(Operation::new(day, Action::Take, 5));
    assert_eq!(pair.remaining(week), 20 - 2 - 1 - 5);
}

#[test]
fn a_refund_that_reaches_a_copy_from_before_a_reset_stays_given() {
    let mut pair = Pair::new();
    for kind in [Kind::Fixed, Kind::Sliding] {
        pair.clear();
        let ten = params(kind, "10/day");
        pair.doing(ten, Action::Take, 2);
        let running = pair.then_go_back(|pair| {
            pair.doing(ten, Action::Reset(Issued::now()), 0);
            pair.doing(ten, Action::Take, 1);
            pair.doing(ten, Action::Take, 4)
        });
        pair.settled(Operation::new(ten, Action::Take, 4), Action::Refund, &running);
        pair.merged(ten, &running);
        assert_eq!(pair.remaining(ten), 9, "{kind:?}");
    }
}

#[test]
fn a_request_that_is_forced_is_pending_and_starts_no_block() {
    let mut pair = Pair::new();
    for kind in COUNTING {
        pair.clear();
        let ten = params(kind, "10/hour");
        let login = Params { counts_responses: true, block_for: 60 * SECOND, ..ten };
        pair.doing(login, Action::Force, 10);
        let (result, snapshot) = pair.doing(login, Action::Take, 1).lua;
        assert_eq!((result.allowed, result.blocked, snapshot.pending), (false, false, 10));
    }
}
