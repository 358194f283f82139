//! A charge that is a request's whole verdict.

use std::{
    borrow::{Borrow, Cow},
    sync::Arc,
};

use super::{
    advance::Next,
    attempt::Attempt,
    check::{Check, Needs},
    limit::{Limit, Rank, Tier},
    receipt::Held,
    remote::Begun,
    verdict::{self, Denial},
};
use crate::{
    algorithm::{Action, Kind, Reading, Step},
    decision::{Outcome, Reason},
    key::Key,
    store::local::Id,
};

/// The part of a reading that a response shows.
pub(crate) struct Taken {
    /// Why it was refused, if it was.
    pub reason: Option<Reason>,
    wait: u64,
    pub remaining: u32,
    /// Nanoseconds until there is more.
    pub next: u64,
    /// Whether it took an in-flight slot.
    holds: bool,
    burst: u32,
}

impl Taken {
    #[inline(always)]
    fn of(Step { pace, .. }: &Step, reading: &Reading) -> Self {
        let Reading { allowed, wait, remaining, next, .. } = *reading;
        let (reason, holds) = (verdict::reason(pace.kind, reading), pace.kind == Kind::Slots);
        Self { reason, wait, remaining, next, holds: holds && allowed, burst: pace.burst }
    }

    #[inline(always)]
    pub(crate) fn denial(&self) -> Option<Denial> {
        self.reason.map(|reason| Denial::new(reason, self.wait))
    }
}

/// A charge that the node could not decide by itself.
pub(crate) struct Undecided {
    key: Key,
    tier: u32,
    cost: u32,
    begun: Begun,
}

impl Undecided {
    /// Carries on from where the node stopped, in an [empty](Attempt::empty) attempt.
    #[inline]
    pub(crate) fn resume(self, attempt: &mut Attempt, limit: &Arc<Limit>, label: u32) {
        Check::add(
            &mut attempt.checks,
            Cow::Owned(limit.clone()),
            self.key,
            self.tier,
            self.cost,
            false,
            label,
        );
        match attempt.checks.first_mut().map(|check| check.resume(self.begun)) {
            Some(Needs::Renewal(renewal)) => attempt.wait_for(Next::Renewal(renewal)),
            _ => attempt.advance(),
        }
    }
}

impl Limit {
    /// Whether a charge needs no turn, and leaves nothing to settle but a slot in memory.
    pub(crate) fn decides_alone(&self) -> bool {
        let simple = |Tier { pace, patience, reserve, .. }: &Tier| match pace.kind {
            Kind::Breaker => false,
            Kind::Slots if self.remote.is_some() => false,
            _ => (*patience, *reserve, pace.warm_up) == (0, 0, 0),
        };
        self.rank != Rank::Shadow && !self.adaptive && self.tiers().iter().all(simple)
    }

    /// Whether it is in memory, and on one plain pace.
    pub(crate) fn is_plain(&self) -> bool {
        let plain = matches!(self.tiers(), [Tier { plain: Some(_), unlimited: false, .. }]);
        plain && self.remote.is_none()
    }

    /// Charges and reports, for a limit that [decides alone](Self::decides_alone). `None` if the tier is
    /// unlimited.
    #[inline(always)]
    pub(crate) fn take_alone(
        self: &Arc<Self>,
        key: &Key,
        tier: u32,
        cost: u32,
        held: &mut Option<Held>,
    ) -> Result<Option<Taken>, Undecided> {
        let Some(Tier { pace, plain, unlimited: false, .. }) = self.tiers().get(tier as usize)
        else {
            return Ok(None);
        };
        let (id, step) = (self.table.id(key, None), || Step::new(*pace, Action::Take, cost));
        let taken = match &self.remote {
            _ if !pace.can_hold(cost) => Taken {
                reason: Some(Reason::Impossible),
                ..Taken::of(&step(), &Reading::default())
            },
            None => self.table.take(id, plain.as_ref(), &step(), Taken::of),
            Some(remote) => match remote.begin(&self.table, key, id, &step(), Taken::of) {
                Ok(taken) => taken,
                Err(begun) => return Err(Undecided { key: key.clone(), tier, cost, begun }),
            },
        };
        *held = self.conclude(|| key, id, cost, &taken);
        Ok(Some(taken))
    }

    /// The same for one request, on a limit that also [is plain](Self::is_plain). `None`, with nothing
    /// done, if the key cannot be packed.
    #[inline(always)]
    pub(crate) fn take_plain(
        self: &Arc<Self>,
        key: impl Fn() -> Key,
    ) -> Option<(Taken, Option<Held>)> {
        let id = self.table.id(&key(), None);
        let plain = self.tiers().first()?.plain.as_ref()?;
        let taken = self.table.take_packed(id, plain, 1, Taken::of)?;
        let held = self.conclude(key, id, 1, &taken);
        Some((taken, held))
    }

    #[inline(always)]
    fn conclude<K: Borrow<Key>>(
        self: &Arc<Self>,
        key: impl Fn() -> K,
        id: Id,
        cost: u32,
        taken: &Taken,
    ) -> Option<Held> {
        // The slot has its guard before the user's hook can panic.
        let held = taken.holds.then(|| Held::new(self, id));
        let outcome = taken.reason.map_or(Outcome::Allowed, Outcome::Refused);
        if self.reporter.wants(outcome) {
            self.reporter.decided(key().borrow(), id, outcome, cost, taken.remaining, taken.burst);
        }
        held
    }
}
