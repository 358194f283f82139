//! A charge that is a request's whole verdict.

use super::{
    limit::{Limit, Rank, Tier},
    verdict::Denial,
};
use crate::{
    algorithm::Kind,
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
    pub(crate) fn denial(&self) -> Option<Denial> {
        self.reason.map(|reason| Denial {
            reason,
            wait: (reason != Reason::Impossible).then_some(self.wait),
        })
    }
}

impl Limit {
    /// Whether a charge is decided in memory, at once, and leaves nothing to settle.
    pub(crate) fn decides_alone(&self) -> bool {
        let plain = |Tier { pace, patience, reserve, .. }: &Tier| {
            !matches!(pace.kind, Kind::Slots | Kind::Breaker)
                && (*patience, *reserve, pace.warm_up) == (0, 0, 0)
        };
        matches!(self.rank, Rank::NodeClient | Rank::NodeWide)
            && !self.adaptive
            && self.tiers().iter().all(plain)
    }

    /// Charges and reports, for a limit that [decides alone](Self::decides_alone). `None` if the tier is
    /// unlimited.
    #[inline(always)]
    pub(crate) fn take_alone(&self, key: &Key, tier: usize, cost: u32) -> Option<Taken> {
        let Tier { pace, .. } = self.tiers().get(tier).filter(|tier| !tier.unlimited)?;
        let id = self.table.id(key, None);
        let taken = if pace.can_hold(cost) {
            self.table.take(id, pace, cost, |reading| {
                let reason = if reading.blocked { Reason::Blocked } else { Reason::Exhausted };
                let reason = (!reading.allowed).then_some(reason);
                Taken {
                    reason,
                    wait: reading.wait,
                    remaining: reading.remaining,
                    next: reading.next,
                }
            })
        } else {
            Taken { reason: Some(Reason::Impossible), wait: 0, remaining: 0, next: 0 }
        };
        let outcome = taken.reason.map_or(Outcome::Allowed, Outcome::Refused);
        self.reporter.decided(key, id, outcome, cost, taken.remaining, pace.burst);
        Some(taken)
    }
}
