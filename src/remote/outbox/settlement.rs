//! An operation that a node owes its store, in a form that can wait and be merged with the next.

use std::sync::Arc;

use tokio::time::Instant;

use super::doubts::Miscount;
use crate::{
    algorithm::{Action, DAY, Issued, Kind, Operation, Params, Past},
    clock::{Now, SECOND},
    store::Progress,
};

/// Charges on a sliding log are merged if they lie within this fraction of its period.
const LOG_STEPS: u64 = 256;
/// Nanoseconds by which two ways to work out the same moment in a bucket may differ.
const ROUNDING: u64 = 4;

#[derive(Debug)]
pub(crate) struct Settlement {
    /// As of `first`. Its ages and times grow stale while it waits.
    pub(super) operation: Operation,
    /// The monotonic times of the first and the last operation that it stands for.
    first: u64,
    last: u64,
    /// In a bucket, the time that the earlier debt still needed at `first`. A charge drains only after that.
    prior_debt: u64,
    /// The end of the period that a charge counts in.
    period_end: u64,
    /// Its place in its outbox's order.
    pub(super) number: u64,
    /// The monotonic time of the first try that may have run.
    pub(super) in_doubt_since: Option<u64>,
    /// The try under way and when it began, if a store that wraps another has yet to pass it on.
    pub(super) unaccepted: Option<(Arc<Progress>, Instant)>,
    /// Whether it is a merge that is only sent to see whether the store has lost anything.
    pub(super) is_probe: bool,
    /// How many losses were found by the replies that led up to it, each calling for the next settlement.
    pub(super) losses: u8,
}

/// How much counts of a cost that was spread over this time. A bucket's debt has no end of its own, so after
/// a long outage under `allow` it would refuse its key for longer still. Like a window or a log, it therefore
/// forgets what went over the rate more than one period before the last charge.
fn still_owed(params: &Params, cost: u64, spread: u64) -> u64 {
    let period = if params.kind.is_bucket() { params.refill(params.burst) } else { u64::MAX };
    if spread <= period {
        return cost;
    }
    let (periods, burst) = (spread as f64 / period as f64, params.burst as f64);
    cost.min((periods * burst + burst.max(cost as f64 / periods)).ceil() as u64)
}

impl Settlement {
    /// `operation`, as of `at`.
    pub(crate) fn new(operation: Operation, at: Now) -> Self {
        let params = &operation.params;
        let period_end = match operation.action {
            Action::Backdate(past) if params.kind.is_window() || params.keeps_ledger => {
                params.end_of_window(if past.at > 0 { past.at } else { at.wall / 1_000 })
            }
            _ => 0,
        };
        let (first, last) = (at.monotonic, at.monotonic);
        Self {
            operation,
            first,
            last,
            prior_debt: 0,
            period_end,
            number: 0,
            in_doubt_since: None,
            unaccepted: None,
            is_probe: false,
            losses: 0,
        }
    }

    pub(crate) fn after_debt(self, prior_debt: u64) -> Self {
        Self { prior_debt, ..self }
    }

    /// The operation to send at this monotonic time.
    pub(super) fn operation_at(&self, now: u64) -> Operation {
        let Operation { params, action, mut cost, .. } = self.operation;
        let aged = |past: Past, since: u64| Past {
            age: past.age.saturating_add(now.saturating_sub(since)),
            ..past
        };
        let late = |issued: Issued| Issued { is_late: true, ..issued };
        let action = match action {
            Action::Backdate(past) => {
                cost = still_owed(&params, cost, self.last - self.first);
                Action::Backdate(aged(
                    past,
                    match params.kind {
                        // A bucket drains from the first on, and a log holds the last for longest.
                        Kind::Token | Kind::Leaky => self.first.saturating_add(self.prior_debt),
                        Kind::Log => self.last,
                        // The middle is least likely to slip into another window on its way.
                        _ => self.first.midpoint(self.last),
                    },
                ))
            }
            Action::Uncharge(past) => Action::Uncharge(aged(past, self.first)),
            Action::Block(time, issued) => {
                Action::Block(time.saturating_sub(now.saturating_sub(self.first)), late(issued))
            }
            Action::Unblock(issued) => Action::Unblock(late(issued)),
            Action::Reset(issued) => Action::Reset(late(issued)),
            other => other,
        };
        Operation::new(params, action, cost)
    }

    pub(super) fn is_merge(&self) -> bool {
        self.operation.action == Action::Merge
    }

    /// Its place among its key's settlements. What the store has lost comes before all that has happened since. A
    /// ledger's reset comes next, so that the charges from before it are counted as such.
    pub(super) fn rank(&self) -> (u8, u64) {
        match self.operation.action {
            Action::Merge => (0, self.number),
            Action::Reset(_) if self.operation.params.keeps_ledger => (1, self.number),
            _ => (2, self.number),
        }
    }

    /// Whether the store would admit too much for as long as it lacks this.
    pub(super) fn must_precede_checks(&self) -> bool {
        matches!(self.operation.action, Action::Backdate(_) | Action::Block(..) | Action::Merge)
    }

    /// For how long the store must remember that this has run. `None` if running it twice does no harm.
    pub(super) fn receipt_for(&self) -> Option<u64> {
        let Operation { params, action, .. } = self.operation;
        let adds = matches!(
            action,
            Action::Backdate(_) | Action::Refund(_) | Action::Uncharge(_) | Action::Confirm
        );
        let matters_for =
            if params.several_periods { DAY } else { params.period.saturating_mul(2) };
        (adds && params.kind != Kind::Slots).then_some(matters_for.clamp(60 * SECOND, DAY))
    }

    /// By how much the key's count is off if this never runs.
    pub(super) fn miscount(&self) -> Miscount {
        match self.operation {
            Operation { action: Action::Backdate(_), cost, .. } => {
                Miscount { missing: cost, excess: 0 }
            }
            Operation { action: Action::Uncharge(_) | Action::Refund(_), cost, .. } => {
                Miscount { missing: 0, excess: cost }
            }
            _ => Miscount::default(),
        }
    }

    /// Takes in a later settlement of the same key, if one can stand for both.
    pub(super) fn absorb(&mut self, later: &Self) -> bool {
        let Operation { ref params, ref mut action, ref mut cost, .. } = self.operation;
        if *params != later.operation.params && later.operation.action != Action::Merge {
            return false;
        }
        match (action, later.operation.action) {
            (Action::Merge, Action::Merge) => {
                self.is_probe &= later.is_probe;
                self.losses = self.losses.min(later.losses);
                true
            }
            (Action::Notify(claim), Action::Notify(later)) => *claim == later,
            _ if self.in_doubt_since.is_some() || later.first < self.first => false,
            (Action::Backdate(past), Action::Backdate(later_past)) => {
                let since_first = later.first - self.first;
                let together = match params.kind {
                    // Until a bucket has refilled, it is all the same when each token was taken.
                    Kind::Token | Kind::Leaky => {
                        let drained = self.prior_debt.saturating_add(params.refill(*cost));
                        since_first.saturating_add(later.prior_debt)
                            <= drained.saturating_add(ROUNDING)
                    }
                    Kind::Log => since_first <= params.period / LOG_STEPS,
                    _ => true,
                };
                if !together || self.period_end != later.period_end || past.age != later_past.age {
                    return false;
                }
                (*cost, self.last) =
                    (cost.saturating_add(later.operation.cost), later.last.max(self.last));
                past.lineage = past.lineage.max(later_past.lineage);
                true
            }
            (Action::Backdate(_), Action::Uncharge(_)) => {
                let covers = later.first <= self.last && later.operation.cost <= *cost;
                *cost -= if covers { later.operation.cost } else { 0 };
                covers
            }
            (Action::Block(time, issued), Action::Block(later_time, later_issued)) => {
                (*time, *issued) = (
                    (*time).max(later_time.saturating_add(later.first - self.first)),
                    later_issued,
                );
                true
            }
            _ => false,
        }
    }

    /// Whether a later settlement of the same key leaves nothing of this one to send.
    pub(super) fn is_undone_by(&self, later: &Self) -> bool {
        let Operation { ref params, action, cost, .. } = self.operation;
        match (action, later.operation.action) {
            (Action::Block(..) | Action::Unblock(_), Action::Unblock(_) | Action::Reset(_)) => true,
            (Action::Reset(_), Action::Reset(_)) => true,
            // A ledger records all that ran, and a reset leaves slots with their holders.
            _ if self.is_merge()
                || params.keeps_ledger
                || params.is_metered
                || params.kind == Kind::Slots =>
            {
                false
            }
            (_, Action::Reset(_)) => true,
            (Action::Backdate(_), Action::Backdate(_)) if !params.several_periods => {
                let expires = match params.kind.is_bucket() {
                    true => self
                        .first
                        .saturating_add(self.prior_debt)
                        .saturating_add(params.refill(cost)),
                    // A sliding window remembers two periods.
                    false => self.last.saturating_add(params.period.saturating_mul(2)),
                };
                expires < later.first
            }
            _ => false,
        }
    }
}
