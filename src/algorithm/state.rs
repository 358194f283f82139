//! One key's account, whichever algorithm it is for.

use super::{
    account::{Account, Meter},
    breaker::Circuit,
    bucket::Bucket,
    log::Log,
    pace::{Kind, Pace},
    slots::Slots,
    step::{Reading, Snapshot, Step},
    window::Window,
};

#[derive(Debug)]
pub(crate) enum State {
    Bucket(Account<Bucket>),
    Window(Account<Window>),
    Slots(Account<Slots>),
    Log(Box<Account<Log>>),
    Breaker(Box<Account<Circuit>>),
}

macro_rules! each {
    ($state:expr, $account:ident => $body:expr) => {
        match $state {
            State::Bucket($account) => $body,
            State::Window($account) => $body,
            State::Slots($account) => $body,
            State::Log($account) => $body,
            State::Breaker($account) => $body,
        }
    };
}

impl State {
    pub(crate) fn new(kind: Kind) -> Self {
        match kind {
            Kind::Token | Kind::Leaky => Self::Bucket(Account::default()),
            Kind::Fixed | Kind::Sliding => Self::Window(Account::default()),
            Kind::Slots => Self::Slots(Account::default()),
            Kind::Log => Self::Log(Box::default()),
            Kind::Breaker => Self::Breaker(Box::default()),
        }
    }

    /// The account that another node described with `snapshot` and `reading`.
    pub(crate) fn restore(pace: &Pace, snapshot: Snapshot, reading: &Reading, now: u64) -> Self {
        let mut state = Self::new(pace.kind);
        each!(&mut state, account => {
            account.stamp = now;
            account.blocked = if reading.blocked { reading.wait } else { 0 };
            account.meter = Meter::restore(pace, snapshot, now);
        });
        state
    }

    /// Does `step`. If that changed the account, also returns when it can be forgotten.
    #[inline]
    pub(crate) fn apply(&mut self, step: &Step, now: u64) -> (Reading, Option<u64>) {
        match self {
            Self::Bucket(account) => on_trial(account, step, now),
            Self::Window(account) => on_trial(account, step, now),
            Self::Slots(account) => in_place(account, step, now),
            Self::Log(account) => in_place(account, step, now),
            Self::Breaker(account) => in_place(account, step, now),
        }
    }

    /// The account as it stands at `now`, under `pace`.
    pub(crate) fn snapshot(&self, pace: &Pace, now: u64) -> Snapshot {
        fn advanced<M: Meter>(mut account: Account<M>, pace: &Pace, now: u64) -> Snapshot {
            account.meter.advance(pace, now.saturating_sub(account.stamp), now);
            account.meter.snapshot(now)
        }
        match self {
            Self::Bucket(account) => advanced(*account, pace, now),
            Self::Window(account) => advanced(*account, pace, now),
            other => each!(other, account => account.meter.snapshot(now)),
        }
    }

    #[cfg(feature = "redis")]
    pub(crate) fn describe(&self, pace: &Pace, reading: &mut Reading, now: u64) {
        each!(self, account => account.describe(pace, reading, now));
    }

    pub(crate) fn idle_at(&self, pace: &Pace) -> u64 {
        each!(self, account => account.idle_at(pace))
    }

    /// How much of a table's cap this state takes.
    pub(crate) fn weight(&self) -> usize {
        match self {
            Self::Log(account) => account.meter.len().max(1),
            _ => 1,
        }
    }
}

fn on_trial<M: Meter + Copy>(
    kept: &mut Account<M>,
    step: &Step,
    now: u64,
) -> (Reading, Option<u64>) {
    let mut trial = *kept;
    let (reading, keep) = trial.run(step, now);
    if keep {
        *kept = trial;
    }
    (reading, keep.then(|| trial.idle_at(&step.pace)))
}

#[inline]
fn in_place<M: Meter>(account: &mut Account<M>, step: &Step, now: u64) -> (Reading, Option<u64>) {
    (account.run(step, now).0, Some(account.idle_at(&step.pace)))
}
