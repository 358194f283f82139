//! A check's way through a shared limit: its lease, its shards, its mirror, the store and its policy.

use std::sync::atomic::Ordering::Relaxed;

use super::{
    check::{Check, Needs, Paid, Stage},
    remote::{Begun, Remote},
};
use crate::{
    algorithm::{Action, Kind, Reading, Step, Ticket},
    clock::SECOND,
    decision::Reason,
    key::Key,
    store::{
        Answer, Charge, OnStoreError,
        local::Id,
        mirror::{self, Fallback},
        prefetch::Leased,
    },
};

/// How many renewals a request waits for before it is checked exactly, besides one for each shard.
const RENEWALS: u16 = 3;

/// How far a check has come on its way to the store.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Walk {
    shard: Option<u16>,
    /// The shards that have turned it down.
    tried: u16,
    /// Why the most telling of those did, if not for being empty.
    reason: Option<Reason>,
    renewals: u16,
    /// Whether the mirror has let it go to the store.
    screened: bool,
    /// When a slot was asked for, from which its lease is counted.
    pub asked_at: u64,
}

impl Check<'_> {
    pub(super) fn remote(&self) -> Option<&Remote> {
        self.limit.remote.as_ref()
    }

    /// The mirror's entry for one shard, and the step for that shard's part of the quota.
    pub(super) fn on_shard(&self, shard: Option<u16>) -> (Id, Step) {
        match shard.zip(self.remote()) {
            Some((index, remote)) => {
                let pace = self.step.pace.shard(index, remote.shards);
                (self.limit.table.id(&self.key, shard), Step { pace, ..self.step })
            }
            None => (self.id, self.step),
        }
    }

    pub(super) fn charge_on(&self, shard: Option<u16>, action: Action) -> Charge {
        let step = self.on_shard(shard).1.with(action);
        Charge { space: self.limit.standing.space.clone(), key: self.key.clone(), shard, step }
    }

    /// The same charge as the one that it is about to make, or has made, with another action.
    pub(super) fn charge(&self, action: Action) -> Charge {
        self.charge_on(self.walk.shard, action)
    }

    /// The charge to send now.
    pub(super) fn depart(&mut self) -> Charge {
        if self.step.pace.kind == Kind::Slots {
            self.walk.asked_at = self.limit.clock.now();
        }
        self.charge(Action::Take)
    }

    /// Whether it can go to the store in one atomic step with others.
    pub(super) fn joins_others(&self) -> bool {
        let alone = |remote: &Remote| remote.shards > 1 || remote.prefetcher.is_some();
        !self.limit.is_shadow() && self.remote().is_some_and(|remote| !alone(remote))
    }

    /// Takes in what the node has found out so far.
    pub(super) fn resume(&mut self, begun: Begun) -> Needs {
        match begun {
            Begun::Leased(Leased::Decided(reading)) => self.decide(reading, Paid::Lease),
            Begun::Leased(Leased::Renewal(renewal)) => {
                self.walk.renewals += 1;
                return Needs::Renewal(renewal);
            }
            Begun::Leased(Leased::Unanswered(shard, others)) => {
                let shards = self.remote().map_or(1, |remote| remote.shards);
                (self.walk.shard, self.walk.tried) = ((shards > 1).then_some(shard), shards - 1);
                self.walk.reason = others.is_none().then_some(Reason::StoreUnavailable);
                self.reading = others.unwrap_or(Reading::refused(SECOND));
                self.fall_back();
            }
            Begun::Leased(Leased::Exact) => self.walk.renewals = u16::MAX,
            Begun::Screened(screened) => self.walk.screened = screened,
        }
        if self.stage == Stage::Open { Needs::Store } else { Needs::Nothing }
    }

    pub(super) fn take_without_store(&mut self) -> Needs {
        if let Some(Remote { prefetcher: Some(prefetcher), shards, .. }) = self.remote()
            && self.walk.renewals < RENEWALS + shards
        {
            let leased = prefetcher.spend(&self.key, self.id, &self.step, self.walk.renewals);
            if let needs @ (Needs::Nothing | Needs::Renewal(_)) = self.resume(Begun::Leased(leased))
            {
                return needs;
            }
        }
        if self.walk.shard.is_none() {
            self.walk.shard = self.remote().and_then(Remote::home);
        }
        while self.stage == Stage::Open && !std::mem::replace(&mut self.walk.screened, true) {
            let (id, step) = self.on_shard(self.walk.shard);
            if step.need > step.pace.burst {
                self.turned_down(Reading::refused(u64::MAX), Some(Reason::Impossible));
            } else if let Some(reading) = mirror::screen(&self.limit.table, id, &step) {
                self.turned_down(reading, None);
            }
        }
        if self.stage == Stage::Open { Needs::Store } else { Needs::Nothing }
    }

    pub(super) fn screen_remote(&mut self) -> Option<Reading> {
        let remote = self.remote()?;
        if let Some(prefetcher) = &remote.prefetcher {
            return prefetcher.screen(self.id, &self.step);
        }
        if remote.shards > 1 || std::mem::replace(&mut self.walk.screened, true) {
            return None;
        }
        mirror::screen(&self.limit.table, self.id, &self.step)
    }

    /// What the mirror knows of the key.
    pub(super) fn recall(&self) -> Reading {
        let shards = self.remote().into_iter().flat_map(Remote::all_shards);
        sum(shards.map(|shard| {
            let (id, step) = self.on_shard(shard);
            self.limit.table.apply(id, &step.with(Action::Peek))
        }))
    }

    /// Takes in the store's answer. `spent` is false if another charge of the same call was refused.
    pub(super) fn answered(&mut self, answer: &Answer, spent: bool) {
        let (id, step) = self.on_shard(self.walk.shard);
        mirror::record(&self.limit.table, id, &step, answer);
        if !answer.reading.allowed {
            return self.turned_down(answer.reading, None);
        }
        self.passed(answer.reading, Paid::Store);
        if !spent {
            self.stage = Stage::Clear;
        } else if step.pace.kind == Kind::Slots {
            // The node counts the slots that it holds, to go on from if the store fails.
            self.limit.table.apply(id, &step.with(Action::Force));
        }
    }

    /// Decides by the policy, since the store could not.
    pub(super) fn fall_back(&mut self) {
        let Some(remote) = self.remote() else { return };
        remote.fallbacks.count(1);
        let by_default =
            if self.key == Key::GLOBAL { OnStoreError::Split } else { OnStoreError::Local };
        let (id, step) = self.on_shard(self.walk.shard);
        let policy = remote.policy.unwrap_or(by_default);
        match mirror::fall_back(&self.limit.table, id, &step, policy, remote.store.nodes()) {
            Fallback::Counted(share, reading) if reading.allowed => {
                (self.id, self.step.cost) = (id, share.cost);
                if self.walk.shard.is_some() {
                    self.step.pace = step.pace;
                }
                self.passed(reading, Paid::Node);
            }
            Fallback::Counted(_, reading) => self.turned_down(reading, None),
            Fallback::Allow => {
                let reading =
                    Reading { allowed: true, remaining: step.pace.burst, ..Reading::default() };
                self.passed(reading, Paid::Nothing);
            }
            Fallback::Deny => {
                self.turned_down(Reading::refused(SECOND), Some(Reason::StoreUnavailable))
            }
        }
    }

    pub(super) fn refund_remote(&self, paid: Paid) {
        let Some(remote) = self.remote() else { return };
        match &remote.prefetcher {
            Some(prefetcher) if paid == Paid::Lease => {
                prefetcher.refund(self.id, self.cost, self.reading.ticket)
            }
            _ => {
                remote.store.settle(self.charge(Action::Refund(self.reading.ticket)));
                // The store's ticket means nothing to the mirror, which keeps its own time.
                let (table, (id, step)) = (&self.limit.table, self.on_shard(self.walk.shard));
                mirror::amend(
                    table,
                    id,
                    &step.with(Action::Refund(Ticket { at: table.now(), mark: 0 })),
                );
            }
        }
    }

    fn passed(&mut self, mut reading: Reading, paid: Paid) {
        if let Some((shard, remote)) = self.walk.shard.zip(self.remote()) {
            remote.home.store(shard, Relaxed);
            if let (Some(prefetcher), Paid::Store) = (&remote.prefetcher, paid) {
                prefetcher.drawn_on(self.id, shard, &reading);
            }
            reading.remaining = match paid {
                // A node empties its home shard first, so that one says little of the others.
                Paid::Store => self.recall().remaining,
                _ => reading.remaining.saturating_mul(remote.shards.into()),
            };
        }
        self.decide(reading, paid);
    }

    /// Moves on to the next shard, or refuses with the shortest wait once all have been tried.
    fn turned_down(&mut self, mut reading: Reading, reason: Option<Reason>) {
        let prefetcher = self.remote().and_then(|remote| remote.prefetcher.as_ref());
        if let Some((prefetcher, shard)) = prefetcher.zip(self.walk.shard) {
            // The next try may go by a lease, for which a resting shard is not asked.
            reading.wait = reading.wait.max(prefetcher.rest(self.id, shard));
        }
        let shards = self.remote().map_or(1, |remote| remote.shards);
        // A shard that is empty says more than one that is down, and that more than one too small.
        let worth = |reason: Option<Reason>, wait: u64| (reason.is_some(), wait);
        if self.walk.tried == 0
            || worth(reason, reading.wait) < worth(self.walk.reason, self.reading.wait)
        {
            (self.reading, self.walk.reason) = (reading, reason);
        }
        self.walk.tried += 1;
        if self.walk.tried < shards {
            (self.walk.shard, self.walk.screened) =
                (self.walk.shard.map(|shard| (shard + 1) % shards), false);
            return;
        }
        self.decide(self.reading, Paid::Nothing);
        if let Some(reason) = self.walk.reason {
            self.stage = Stage::Refused(reason);
        }
    }
}

/// One key's reading, from those of its shards.
pub(super) fn sum(readings: impl Iterator<Item = Reading>) -> Reading {
    let add = |all: Reading, one: Reading| Reading {
        allowed: all.allowed || one.allowed,
        blocked: all.blocked && one.blocked,
        remaining: all.remaining.saturating_add(one.remaining),
        wait: all.wait.min(one.wait),
        next: all.next.min(one.next),
        ..all
    };
    readings.reduce(add).unwrap_or_default()
}
