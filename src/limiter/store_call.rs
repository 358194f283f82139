//! One call to a store, for the checks of one request that it can decide together, and a check's side of it.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use smallvec::SmallVec;

use super::check::{Check, Paid, Status};
use crate::{
    algorithm::Action,
    clock::Now,
    remote::{Ask, Call, Decided, RemoteCheck},
    store::{Answers, Charge, Outcome},
};

pub(crate) struct StoreCall {
    /// The index of each charge's check.
    indexes: SmallVec<[usize; 3]>,
    action: Action,
    call: Call,
}

impl StoreCall {
    /// Sends the check at `first` to its store, with each other open check that `may_join` and that the
    /// store can decide in the same atomic step.
    pub(super) fn start(
        checks: &mut [Check<'_>],
        first: usize,
        action: Action,
        may_join: impl Fn(&Check<'_>) -> bool,
        now: Now,
    ) -> Self {
        let (mut indexes, mut charges) =
            (SmallVec::<[usize; 3]>::new(), SmallVec::<[Charge; 3]>::new());
        let mut partition = None;
        for index in [first].into_iter().chain((0..checks.len()).filter(|&index| index != first)) {
            let joins = |check: &Check<'_>| {
                // Limiters that are checked together may have different stores.
                let same_store = check
                    .remote()
                    .zip(checks[first].remote())
                    .filter(|(one, other)| Arc::ptr_eq(&one.outbox.store, &other.outbox.store));
                same_store.is_some_and(|(remote, _)| !remote.is_spread())
                    && !check.limit().is_shadow()
                    && may_join(check)
            };
            if index != first
                && !(checks[index].status == Status::Open
                    && joins(&checks[first])
                    && joins(&checks[index]))
            {
                continue;
            }
            let Some(charge) = checks[index].on_remote(action, now, RemoteCheck::charge) else {
                continue;
            };
            if let Some((head, remote)) = charges.first().zip(checks[index].remote()) {
                // A store judges each charge of a call by itself, so one key must not be in it twice.
                let (store, is_twice) = (&remote.outbox.store, |it: &Charge| {
                    it.key() == charge.key() && it.rule() == charge.rule()
                });
                if charges.iter().any(is_twice)
                    || store.partition(&charge)
                        != *partition.get_or_insert_with(|| store.partition(head))
                {
                    continue;
                }
            }
            indexes.push(index);
            charges.push(charge);
        }
        let outboxes = indexes.iter().filter_map(|&index| Some(&checks[index].remote()?.outbox));
        Self { call: Call::start(outboxes.zip(charges)), indexes, action }
    }

    /// The call for the check at `index` that another request has started.
    pub(super) fn resume(index: usize, call: Call) -> Self {
        Self { indexes: [index].into_iter().collect(), action: Action::Take, call }
    }

    /// Whether all that it does is to charge the check at `index`.
    pub(super) fn charges_only(&self, index: usize) -> bool {
        self.action == Action::Take && self.indexes[..] == [index]
    }

    pub(super) fn into_call(self) -> Call {
        self.call
    }

    pub(super) fn is_ready(&self) -> bool {
        self.call.is_ready()
    }

    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Answers> {
        self.call.poll(cx)
    }

    /// Takes the store's answers into the checks. A check that has none is decided by its policy.
    pub(super) fn finish(self, checks: &mut [Check<'_>], answers: &Answers, now: Now) {
        let is_spent = answers.iter().flatten().all(|answer| answer.is_allowed());
        let mut unanswered = SmallVec::<[_; 3]>::new();
        for ((&index, charge), answer) in self.indexes.iter().zip(&self.call.charges).zip(answers) {
            match answer {
                Ok(answer) => {
                    let decided = checks[index].on_remote(self.action, now, |it, ask| {
                        it.answered(ask, charge, answer.result, is_spent)
                    });
                    self.take(&mut checks[index], decided.flatten());
                }
                Err(cause) => unanswered.push((index, charge, *cause)),
            }
        }
        unanswered.sort_by_key(|&(index, ..)| checks[index].traits.rank);
        for (index, charge, cause) in unanswered {
            if self.action == Action::Take && checks.iter().any(Check::refuses) {
                // If the take may still stand, a probe would count this request twice and could start a block.
                checks[index].has_tested_block |=
                    charge.progress().outcome() != Some(Outcome::NotRun);
                checks[index].remote().inspect(|remote| remote.abandon(charge, now));
            } else {
                let decided = checks[index]
                    .on_remote(self.action, now, |it, ask| it.fall_back(ask, charge, cause));
                self.take(&mut checks[index], decided.flatten());
            }
        }
    }

    fn take(&self, check: &mut Check<'_>, decided: Option<Decided>) {
        check.has_tested_block |= check.deadline == 0;
        match decided {
            Some(decided) if self.action == Action::Probe => check.take_probe(&decided.result),
            Some(decided) => check.decide_remote(decided),
            None => {}
        }
    }

    /// Gives back whatever the call is charged, whenever that is known. Nobody waits for it any more.
    pub(super) fn abandon(self, checks: &[Check<'_>], now: Now) {
        for (&index, charge) in self.indexes.iter().zip(&self.call.charges) {
            checks[index].remote().inspect(|remote| remote.abandon(charge, now));
        }
    }
}

impl Check<'_> {
    /// Runs one step of `action` on a shared limit. `None` if the limit is not shared.
    #[inline]
    pub(super) fn on_remote<R>(
        &mut self,
        action: Action,
        now: Now,
        step: impl FnOnce(&mut RemoteCheck, &Ask<'_>) -> R,
    ) -> Option<R> {
        let (operation, limit) = (&self.operation(action, now), &self.limit);
        let remote = limit.remote.as_ref()?;
        self.key.own();
        let ask = Ask { remote, key: &self.key.get(), id: self.id, operation, now };
        let state = &mut self.extra.get_or_insert_default().remote;
        let output = step(state, &ask);
        if let Some(cause) = state.fell_back.take() {
            limit.reporter.fell_back(cause, now.monotonic);
        }
        Some(output)
    }

    /// Takes in how a shared limit decided.
    pub(super) fn decide_remote(&mut self, Decided { result, reason, payment }: Decided) {
        match payment {
            Some(payment) => {
                self.extra.get_or_insert_default().payment = Some(payment);
                self.decide(&result, Paid::Remote);
            }
            None if self.uncounted => self.decide(&result, Paid::Nothing),
            None => self.observe(&result),
        }
        self.status = reason.map_or(self.status, Status::Refused);
    }

    /// Forgets how far it has come on its way through a shared limit.
    pub(super) fn restart_remote(&mut self) {
        self.extra.iter_mut().for_each(|extra| extra.remote = RemoteCheck::default());
    }
}
