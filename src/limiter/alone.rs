//! A charge that is a request's whole verdict.

use std::{borrow::Cow, sync::Arc};

use super::{
    attempt::{Attempt, Next},
    check::{Check, Needs},
    limit::{Limit, Rank, Tier},
    remote::Begun,
    verdict::Denial,
};
use crate::{
    algorithm::{Action, Kind, Reading, Step},
    decision::{Outcome, Reason},
    key::Key,
};

pub(crate) struct Taken {
    /// Why it was refused, if it was.
    pub reason: Option<Reason>,
    wait: u64,
    pub remaining: u32,
    /// Nanoseconds until there is more.
    pub next: u64,
}

impl Taken {
    #[inline(always)]
    fn of(reading: &Reading) -> Self {
        let reason = if reading.blocked { Reason::Blocked } else { Reason::Exhausted };
        let reason = (!reading.allowed).then_some(reason);
        Self { reason, wait: reading.wait, remaining: reading.remaining, next: reading.next }
    }

    #[inline(always)]
    pub(crate) fn denial(&self) -> Option<Denial> {
        self.reason.map(|reason| Denial {
            reason,
            wait: (reason != Reason::Impossible).then_some(self.wait),
        })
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
    /// Whether a charge needs no turn, and leaves nothing to settle.
    pub(crate) fn decides_alone(&self) -> bool {
        let plain = |Tier { pace, patience, reserve, .. }: &Tier| {
            !matches!(pace.kind, Kind::Slots | Kind::Breaker)
                && (*patience, *reserve, pace.warm_up) == (0, 0, 0)
        };
        self.rank != Rank::Shadow && !self.adaptive && self.tiers().iter().all(plain)
    }

    /// Charges and reports, for a limit that [decides alone](Self::decides_alone). `None` if the tier is
    /// unlimited.
    #[inline(always)]
    pub(crate) fn take_alone(
        &self,
        key: &Key,
        tier: u32,
        cost: u32,
    ) -> Result<Option<Taken>, Undecided> {
        let Some(Tier { pace, unlimited: false, .. }) = self.tiers().get(tier as usize) else {
            return Ok(None);
        };
        let id = self.table.id(key, None);
        let taken = match &self.remote {
            _ if !pace.can_hold(cost) => {
                Taken { reason: Some(Reason::Impossible), wait: 0, remaining: 0, next: 0 }
            }
            None => self.table.take(id, pace, cost, Taken::of),
            Some(remote) => match remote.begin(
                &self.table,
                key,
                id,
                &Step::new(*pace, Action::Take, cost),
                Taken::of,
            ) {
                Ok(taken) => taken,
                Err(begun) => return Err(Undecided { key: key.clone(), tier, cost, begun }),
            },
        };
        let outcome = taken.reason.map_or(Outcome::Allowed, Outcome::Refused);
        self.reporter.decided(key, id, outcome, cost, taken.remaining, pace.burst);
        Ok(Some(taken))
    }
}
