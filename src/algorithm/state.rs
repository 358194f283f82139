//! One key's state, whichever algorithm it is for.

use super::{
    algorithm_state::{AlgorithmState, Usage},
    breaker::Circuit,
    bucket::Bucket,
    extras::Extras,
    holders::Holders,
    key_state::KeyState,
    ledger::Ledger,
    log::Log,
    operation::{Action, OpResult, Operation},
    params::{Kind, Params},
    slots::Slots,
    snapshot::{Known, Snapshot},
    window::Window,
};
use crate::quota::MAX_COUNT;

#[derive(Debug)]
pub(crate) enum State {
    Bucket(KeyState<Bucket>),
    Window(KeyState<Window>),
    Slots(KeyState<Slots>),
    Holders(Box<KeyState<Holders>>),
    Log(Box<KeyState<Log>>),
    Breaker(Box<KeyState<Circuit>>),
    /// One of the others, with parts that few keys have.
    Extended(Box<(State, Extras)>),
}

/// Evaluates `$body` with the `KeyState` of whichever algorithm, or `$extended` with that variant's box.
macro_rules! each {
    ($state:expr, $key_state:ident => $body:expr, $inner:pat => $extended:expr) => {
        match $state {
            State::Bucket($key_state) => $body,
            State::Window($key_state) => $body,
            State::Slots($key_state) => $body,
            State::Holders($key_state) => $body,
            State::Log($key_state) => $body,
            State::Breaker($key_state) => $body,
            State::Extended($inner) => $extended,
        }
    };
}

impl State {
    /// A new key's state on one node.
    #[inline]
    pub(crate) fn new(kind: Kind) -> Self {
        match kind {
            Kind::Token | Kind::Leaky => Self::Bucket(KeyState::default()),
            Kind::Fixed | Kind::Sliding => Self::Window(KeyState::default()),
            Kind::Slots => Self::Slots(KeyState::default()),
            Kind::Log => Self::Log(Box::default()),
            Kind::Breaker => Self::Breaker(Box::default()),
        }
    }

    /// A new key's state in a store that nodes share.
    pub(crate) fn shared(kind: Kind) -> Self {
        if kind == Kind::Slots { Self::Holders(Box::default()) } else { Self::new(kind) }
    }

    /// The state that a store described with `snapshot`.
    pub(crate) fn from_snapshot(kind: Kind, snapshot: &Snapshot) -> Self {
        let Snapshot { width, usage, blocked_for, grant, grant_for, pending, blocks, .. } =
            *snapshot;
        let (mut state, now) = (Self::new(kind), snapshot.nanos());
        each!(&mut state, key_state => {
            (key_state.stamp, key_state.blocked) = (now, blocked_for);
            key_state.algorithm = AlgorithmState::from_usage(width.saturating_mul(1_000), usage, now);
        }, _ => {});
        if grant | pending | blocks != 0 || snapshot.ledger.is_some() {
            let mut extras =
                Extras { ledger: snapshot.ledger.as_deref().cloned(), ..Extras::default() };
            extras.grant.add(grant, now, now.saturating_add(grant_for));
            extras.add_pending(pending, now);
            extras.add_blocks(blocks, now.saturating_add(blocked_for));
            state.put_extras(extras, now);
        }
        state
    }

    /// Does `operation`. If that changed the state by more than the passing of time, also returns when the
    /// state can be forgotten.
    #[inline(always)]
    pub(crate) fn apply(&mut self, operation: &Operation, now: u64) -> (OpResult, Option<u64>) {
        let Operation { ref params, action, .. } = *operation;
        if matches!(action, Action::Take | Action::Probe | Action::Peek) && params.is_plain() {
            match self {
                Self::Bucket(key_state) => return decide(key_state, operation, now),
                Self::Window(key_state) if !key_state.algorithm.has_other_period(params, now) => {
                    return decide(key_state, operation, now);
                }
                Self::Slots(key_state) => return decide(key_state, operation, now),
                _ => {}
            }
        }
        self.apply_with(operation, &[], now)
    }

    /// The same as [`apply`](Self::apply), after merging each of `known`.
    pub(crate) fn apply_with(
        &mut self,
        operation: &Operation,
        known: &[Known],
        now: u64,
    ) -> (OpResult, Option<u64>) {
        let mut new = Extras::default();
        let (state, extras) = match self {
            Self::Extended(extended) => (&mut extended.0, &mut extended.1),
            _ => (&mut *self, &mut new),
        };
        extras.expire(now);
        let (result, changed) = match state {
            Self::Bucket(kept) => {
                on_copy(kept, |it| it.run_with_ledger(operation, extras, known, now))
            }
            Self::Window(kept) => {
                on_copy(kept, |it| it.run_with_ledger(operation, extras, known, now))
            }
            Self::Log(key_state) => {
                let period = key_state.algorithm.period;
                let (result, changed) = key_state.run_with_ledger(operation, extras, known, now);
                (result, changed || period != 0 && period != key_state.algorithm.period)
            }
            other => {
                each!(other, it => it.run_with_ledger(operation, extras, known, now), _ => Default::default())
            }
        };
        match self {
            _ if !changed => {}
            Self::Extended(extended) if extended.1.idle_at() > now => {}
            Self::Extended(extended) => {
                *self = std::mem::replace(&mut extended.0, Self::new(Kind::Slots))
            }
            _ => self.put_extras(new, now),
        }
        (result, changed.then(|| self.idle_at(&operation.params)))
    }

    /// Gives `extras` to a state that has none, if anything is left of them.
    pub(super) fn put_extras(&mut self, mut extras: Extras, now: u64) {
        extras.expire(now);
        if extras.idle_at() > now || extras.shorter.is_some() {
            *self =
                Self::Extended(Box::new((std::mem::replace(self, Self::new(Kind::Slots)), extras)));
        }
    }

    /// The key's ledger if it has one, and the cost that is pending at `now`.
    pub(crate) fn ledger_mut(&mut self, now: u64) -> Option<(&mut Ledger, u64)> {
        let Self::Extended(extended) = self else { return None };
        let Extras { ledger, pending, .. } = &mut extended.1;
        Some((ledger.as_mut()?, if pending.until > now { pending.count } else { 0 }))
    }

    /// Records the key's [name](super::name_of) unless the ledger has it, and returns whether it did.
    pub(crate) fn record_name(&mut self, name: impl FnOnce() -> Box<[u64]>) -> bool {
        let Some((ledger, _)) = self.ledger_mut(0).filter(|(ledger, _)| ledger.name.is_empty())
        else {
            return false;
        };
        ledger.name = name();
        !ledger.name.is_empty()
    }

    /// The key's ledger, or one of what it has used so far. `now` is the time since the epoch.
    pub(crate) fn to_ledger(&self, params: &Params, now: u64) -> Ledger {
        self.export(params, now, 0).snapshot.ledger.map(|ledger| *ledger).unwrap_or_default()
    }

    /// The state without its extras, and the extras if it has any.
    pub(super) fn parts(&self) -> (&Self, Option<&Extras>) {
        match self {
            Self::Extended(extended) => (&extended.0, Some(&extended.1)),
            state => (state, None),
        }
    }

    /// The state as it stands at `now`, under `params`.
    pub(crate) fn snapshot(&self, params: &Params, now: u64) -> Snapshot {
        fn usage<A: AlgorithmState>(
            mut key_state: KeyState<A>,
            params: &Params,
            now: u64,
        ) -> Usage {
            key_state.advance(params, false, now);
            key_state.algorithm.usage(params, now)
        }
        let (state, extras) = self.parts();
        let mut extras = extras.cloned().unwrap_or_default();
        extras.expire(now);
        let usage = match state {
            Self::Bucket(key_state) => usage(*key_state, params, now),
            Self::Window(_) if extras.ledger.is_some() => Usage::default(),
            Self::Window(key_state) => usage(*key_state, params, now),
            Self::Log(key_state) => {
                key_state.algorithm.usage_after(params, now.saturating_sub(key_state.stamp))
            }
            other => each!(other, it => it.algorithm.usage(params, now), _ => Usage::default()),
        };
        Snapshot {
            // Rounding down would make a copy refill before the state does.
            at: now.div_ceil(1_000),
            width: params.width(),
            usage,
            blocked_for: self.blocked_for(now),
            grant: extras.grant.left(),
            grant_for: extras.grant.until.saturating_sub(now),
            pending: extras.pending.count,
            blocks: extras.blocks.count,
            lifted: extras.order.lifted,
            seen: 0,
            ledger: extras.ledger.map(Box::new),
        }
    }

    /// A state that decides as this one does under `params`.
    pub(crate) fn copy(&self, params: &Params, now: u64) -> Self {
        Self::from_snapshot(params.kind, &self.snapshot(params, now))
    }

    /// What a key that was counted under this algorithm brings to the one of `params`. `now` is the time since the
    /// epoch, and this state's clock is `behind` that.
    pub(crate) fn export(&self, params: &Params, now: u64, behind: u64) -> Known {
        let (state, extras) = self.parts();
        let (mut extras, stamp) =
            (extras.cloned().unwrap_or_default(), self.stamp().wrapping_add(behind));
        extras.grant.until = extras.grant.until.wrapping_add(behind);
        extras.ledger.iter_mut().for_each(|ledger| ledger.shift(behind as i64 / 1_000));
        let own = || each!(state, it => it.to_ledger(params, &extras, stamp, now), _ => Default::default());
        let at = stamp / 1_000;
        let snapshot = Snapshot {
            at,
            blocked_for: self.blocked_for(self.stamp()),
            grant: MAX_COUNT,
            grant_for: params.end_of_window(now / 1_000).saturating_sub(at).saturating_mul(1_000),
            // Any lifting of a block under the new algorithm came later.
            seen: 1,
            ledger: Some(Box::new(extras.ledger.clone().unwrap_or_else(own))),
            ..Snapshot::default()
        };
        Known { snapshot, charges: Default::default(), is_import: true }
    }

    /// Fills in what is left of a state that is up to date.
    #[cfg(feature = "redis")]
    #[inline]
    pub(crate) fn describe(&self, params: &Params, result: &mut OpResult, now: u64) {
        let (state, extras) = self.parts();
        let grant = extras.map(|extras| &extras.grant);
        each!(state, it => it.describe(params, grant, result, now), _ => {});
    }

    /// The time from which the state can be forgotten.
    pub(crate) fn idle_at(&self, params: &Params) -> u64 {
        each!(self, it => it.idle_at(params), it => it.0.idle_at(params).max(it.1.idle_at()))
    }

    /// The cost that counted when the state was last brought up to date.
    pub(crate) fn counted(&self) -> u64 {
        let (state, extras) = self.parts();
        match extras.and_then(|extras| extras.ledger.as_ref()) {
            Some(ledger) => {
                ledger.periods.iter().map(|it| it.standing(ledger.reset).counted).max().unwrap_or(0)
            }
            None => each!(state, it => it.algorithm.counted_after(0), _ => 0),
        }
    }

    /// When the state was last brought up to date; 0 if it is new.
    pub(crate) fn stamp(&self) -> u64 {
        each!(self, it => it.stamp, it => it.0.stamp())
    }

    /// What is left of the key's block at `now`.
    #[inline]
    pub(crate) fn blocked_for(&self, now: u64) -> u64 {
        each!(self, it => it.blocked.saturating_sub(now.saturating_sub(it.stamp)), it => it.0.blocked_for(now))
    }

    /// Makes the key's block last just this long from `now`.
    pub(crate) fn set_block(&mut self, time: u64, now: u64) {
        let since =
            |stamp: u64| if time > 0 { time.saturating_add(now.saturating_sub(stamp)) } else { 0 };
        each!(self, it => it.blocked = since(it.stamp), it => it.0.set_block(time, now));
    }

    pub(crate) fn is_blocked_at(&self, now: u64) -> bool {
        self.blocked_for(now) > 0
    }

    /// The number of a log's entries or of shared slots' holders, and at least 1.
    #[inline]
    pub(crate) fn weight(&self) -> usize {
        match self.parts().0 {
            Self::Log(key_state) => key_state.algorithm.entries.len().max(1),
            Self::Holders(key_state) => key_state.algorithm.expiries.len().max(1),
            _ => 1,
        }
    }
}

/// Runs `run` on a copy of `kept`, which replaces it only if `run` says that it has changed.
#[inline(always)]
fn on_copy<T: Copy>(
    kept: &mut T,
    run: impl FnOnce(&mut T) -> (OpResult, bool),
) -> (OpResult, bool) {
    let mut copy = *kept;
    let (result, changed) = run(&mut copy);
    if changed {
        *kept = copy;
    }
    (result, changed)
}

#[inline(always)]
fn decide<A: AlgorithmState + Copy>(
    kept: &mut KeyState<A>,
    operation: &Operation,
    now: u64,
) -> (OpResult, Option<u64>) {
    let (result, changed) = on_copy(
        kept,
        #[inline(always)]
        |it| it.run(operation, now),
    );
    (result, if changed { Some(kept.idle_at(&operation.params)) } else { None })
}
