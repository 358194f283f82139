//! What decided checks add up to.

use std::time::Duration;

use super::check::{Check, Status};
use crate::{
    clock::Now,
    decision::{Decision, Event, Outcome, Reason, Refusal, Verdict},
};

/// Why a request is refused, and the nanoseconds until it could pass if it ever can.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Denial {
    pub reason: Reason,
    pub wait: Option<u64>,
}

impl Denial {
    fn new(reason: Reason, wait: u64) -> Self {
        Self {
            reason,
            wait: (!matches!(reason, Reason::Impossible | Reason::Rejected)).then_some(wait),
        }
    }

    /// A reason that can never pass outranks the client's others, and those the service's own.
    fn and(self, other: Self) -> Self {
        let weight =
            |denial: &Self| (denial.wait.is_none(), !denial.reason.is_unavailable(), denial.wait);
        let wait = self.wait.zip(other.wait).map(|(one, other)| one.max(other));
        Self { wait, ..std::cmp::max_by_key(other, self, weight) }
    }

    pub(crate) fn refusal(self, checks: &[Check<'_>]) -> Refusal {
        Refusal::new(self.reason, self.wait.map(Duration::from_nanos), verdict(checks))
    }
}

/// Reports the checks that decided the request, and returns the denial if there is one.
#[inline(always)]
pub(crate) fn conclude(checks: &[Check<'_>], now: Now) -> Option<Denial> {
    let mut all: Option<Denial> = None;
    for check in checks {
        let outcome = match check.status {
            Status::Passed if !check.traits.reports_passes || check.unlimited => continue,
            Status::Passed => Outcome::Allowed,
            Status::Refused(reason) if check.limit().is_shadow() => Outcome::Shadowed(reason),
            Status::Refused(reason) => {
                let denial = Denial::new(reason, check.balance.wait);
                all = Some(all.map_or(denial, |all| all.and(denial)));
                Outcome::Refused(reason)
            }
            _ => continue,
        };
        report(check, outcome, now);
    }
    all
}

fn report(check: &Check<'_>, outcome: Outcome, now: Now) {
    let limit = check.limit();
    let key = (limit.reporter.reveal_key || check.key.is_address()).then(|| check.key.get());
    let event = Event {
        rule: limit.name(),
        key: key.as_deref(),
        outcome,
        cost: check.cost,
        remaining: check.remaining(),
        quota: check.tier().quota,
        capacity: check.capacity(),
    };
    let warmth = (check.params().warm_up > 0).then(|| f64::from(check.warmth) / 100.0);
    limit.reporter.decided(&event, check.id, warmth, now.monotonic);
}

pub(crate) fn verdict(checks: &[Check<'_>]) -> Verdict {
    Verdict(checks.iter().filter(|check| check.is_visible()).map(Check::decision).collect())
}

impl Check<'_> {
    pub(crate) fn decision(&self) -> Decision {
        let reason = if let Status::Refused(reason) = self.status { Some(reason) } else { None };
        let wait = reason.and_then(|reason| Denial::new(reason, self.balance.wait).wait);
        let is_free = self.unlimited && reason.is_none();
        let time = |nanos| if is_free { Duration::ZERO } else { Duration::from_nanos(nanos) };
        Decision {
            rule: self.limit().name().clone(),
            key: self.key.get().into_owned(),
            quota: self.tier().quota,
            reason,
            capacity: if self.unlimited { u64::MAX } else { self.capacity() },
            remaining: if is_free { u64::MAX } else { self.remaining() },
            reset: time(self.balance.next),
            full_in: time(self.balance.full_in),
            retry_after: wait.map(Duration::from_nanos),
        }
    }
}
