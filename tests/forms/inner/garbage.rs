//! Bytes that we did not write: in a reply, and in a store's value.

use fastrand::Rng;

use super::pair::{KINDS, Pair, START, call, charge, params};
use crate::algorithm::{Action, Kind, Operation, Params, Past, State, Ticket};

fn any_params(kind: Kind) -> Params {
    params(kind, if kind == Kind::Slots { "3" } else { "3/min" })
}

/// `bytes` with a few of them changed, or cut short, or with more at the end.
fn garbled(random: &mut Rng, bytes: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    match random.u8(..8) {
        0 => bytes.truncate(random.usize(..bytes.len())),
        1 => bytes.push(random.u8(..)),
        _ => {
            for _ in 0..random.usize(1..6) {
                let (at, any) = (random.usize(..bytes.len()), random.u8(..));
                bytes[at] = random.choice([0, 0x43, 0x7f, 0xff, any]).unwrap();
            }
        }
    }
    bytes
}

#[test]
fn any_reply_is_answers_or_none() {
    let (mut pair, random) = (Pair::new(), &mut Rng::with_seed(1));
    for kind in KINDS {
        let take = Operation::new(any_params(kind), Action::Take, 1);
        let mut jobs = vec![vec![charge("ann", take)]; 5];
        jobs.extend([vec![charge("bo", take)], vec![charge("cy", take.with(Action::Grant))]]);
        let call = call(&jobs);
        let reply = pair.reply(&call);
        let read = |reply: &[u8]| call.answers(jobs.iter().map(Vec::as_slice), reply);
        assert!((0..reply.len()).all(|length| read(&reply[..length]).is_none()), "{kind:?}");
        let answers = (0..5_000).filter_map(|_| read(&garbled(random, &reply)));
        assert!(answers.inspect(|it| assert_eq!(it.len(), jobs.len())).count() > 1_000, "{kind:?}");
    }
}

#[test]
fn any_value_is_refused_or_a_state_that_serves() {
    let random = &mut Rng::with_seed(2);
    for kind in KINDS {
        let take = Operation::new(any_params(kind), Action::Take, 1);
        let mut state = State::shared(kind);
        state.apply(&take, START);
        state.apply(&take.with(Action::Grant), START);
        state.apply(
            &Operation {
                params: Params { keeps_ledger: kind != Kind::Slots, ..take.params },
                ..take
            },
            START,
        );
        let (bytes, mut served) = (state.encode(), 0);
        for _ in 0..5_000 {
            let Ok(mut state) = State::decode(kind, &garbled(random, &bytes)) else { continue };
            let known = [state.snapshot(&take.params, START).into_known(kind)];
            let past = Past { age: 9_000, ..Past::default() };
            for action in [
                Action::Take,
                Action::Refund(Ticket::default()),
                Action::Backdate(past),
                Action::Merge,
            ] {
                state.apply_with(&take.with(action), &known, START + random.u64(..100_000_000_000));
            }
            served += 1;
        }
        assert!(served > 500, "{kind:?}: {served}");
    }
}

#[test]
fn a_value_has_these_bytes_and_no_other_version_or_kind_is_read() {
    let mut state = State::shared(Kind::Token);
    state.apply(&Operation::new(any_params(Kind::Token), Action::Take, 1), START);
    let mut bytes = state.encode();
    let numbers = [START, 0, 320_000_000_000, 320_000_000_000, 0].map(u64::to_le_bytes);
    assert_eq!(bytes, [b"tq\x01\x01", numbers.as_flattened()].concat());
    for foreign in [&b""[..], b"tq", b"tq:hello", &bytes[..20]] {
        assert!(State::decode(Kind::Token, foreign).is_err());
    }
    assert!(State::decode(Kind::Log, &bytes).is_err());
    bytes[2] = 3;
    assert!(State::decode(Kind::Token, &bytes).is_err());
}
