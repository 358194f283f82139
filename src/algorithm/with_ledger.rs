//! Runs an operation on an algorithm's state and on the key's [`Ledger`] together.
//!
//! A window that has a ledger has no state of its own: it is read from the ledger for each operation. A bucket or a
//! log keeps its state and decides by it, and the ledger counts beside it.

use super::{
    algorithm_state::AlgorithmState,
    extras::{Extras, Grant},
    key_state::KeyState,
    ledger::{CHARGED, Entered, GRANTED, Ledger, REFUNDED},
    operation::{Action, OpResult, Operation, Past, PastCharge, Ticket},
    params::{Kind, Params},
    snapshot::Known,
};

/// The lineages of usage from before a key had a ledger, and of its grant. They are the same for every key, so
/// that such usage counts once however often it is found.
const OLD_USAGE: u64 = 0;
const OLD_GRANT: u64 = 1;

/// Whether `ledger` has a charge that was made before the key had one. A window's ticket names the window's end.
fn is_in(ledger: &Ledger, params: &Params, ticket: Ticket, now: u64) -> bool {
    ledger.periods.iter().any(|period| {
        period.tallies.first().is_some_and(|tally| tally.first == OLD_USAGE)
            && (!params.kind.is_window() || period.end == ticket.position || ticket.position > now)
    })
}

impl<A: AlgorithmState> KeyState<A> {
    /// A ledger of what a key without one had used when it was last written, at `stamp`.
    pub(super) fn to_ledger(
        &self,
        params: &Params,
        extras: &Extras,
        stamp: u64,
        now: u64,
    ) -> Ledger {
        let mut ledger = Ledger::new();
        let shorter = extras.shorter.iter().flat_map(|window| window.periods(params, stamp, now));
        for (mut period, count) in
            self.algorithm.periods(params, stamp, now).into_iter().chain(shorter)
        {
            if count > 0 && period.keep_until > now / 1_000 {
                period.tally(OLD_USAGE).charged = count;
                period.charged_at = (stamp / 1_000).min(period.end - 1);
                ledger.periods.push(period);
            }
        }
        if extras.grant.until > now {
            if ledger.periods.iter().all(|period| period.end <= now / 1_000) {
                ledger.enter(params, now / 1_000);
            }
            for period in ledger.periods.iter_mut().filter(|period| period.end > now / 1_000) {
                let tally = period.tally(OLD_GRANT);
                (tally.granted, tally.charged) = (extras.grant.given, extras.grant.spent);
            }
        }
        ledger
    }

    /// Merges each of `known`, and then does any operation. Also says whether the state has changed by more than
    /// the passing of time.
    pub(super) fn run_with_ledger(
        &mut self,
        operation: &Operation,
        extras: &mut Extras,
        known: &[Known],
        now: u64,
    ) -> (OpResult, bool) {
        let (params, is_merge) = (&operation.params, operation.action == Action::Merge);
        let (mut changed, stamp, idle) = (false, self.stamp, self.idle_for(now));
        // A reset leaves a billed window's usage on record.
        let needs_ledger = params.keeps_ledger
            || params.is_billed() && matches!(operation.action, Action::Reset(_) | Action::Grant)
            || self.algorithm.has_other_period(params, now)
            || known.iter().any(|known| known.snapshot.ledger.is_some());
        let is_converted = extras.ledger.is_none() && needs_ledger;
        if is_converted {
            // A merge does not know the calendar, which only a window's own state could stand in for.
            let ledger = if is_merge && !params.kind.is_window() {
                Ledger::new()
            } else {
                self.to_ledger(params, extras, stamp, now)
            };
            changed = params.kind.is_window() && !ledger.periods.is_empty();
            (extras.ledger, extras.shorter) = (Some(ledger), None);
        }

        let is_longer = |ledger: &Ledger| {
            ledger.periods.iter().any(|it| it.width > params.width() && it.end > now / 1_000)
        };
        let keeps_longer = operation.keeps_longer_period()
            || params.kind == Kind::Log && extras.ledger.as_ref().is_some_and(is_longer);
        changed |= self.advance(params, keeps_longer, now);
        let raised = known
            .iter()
            .fold(false, |raised, known| self.merge(params, extras, known, now) | raised);

        let claim = if let Action::Notify(claim) = operation.action { Some(claim) } else { None };
        let (mut result, ran) = match extras.ledger.take_if(|_| !is_merge && claim.is_none()) {
            None if let Some(claim) = claim => {
                let amount = operation.cost.saturating_add(extras.pending.count);
                let allowed =
                    extras.ledger.as_mut().is_some_and(|ledger| ledger.claim(claim, amount));
                (OpResult { allowed, ..self.run_with(operation, extras, idle, now).0 }, allowed)
            }
            None => self.run_with(operation, extras, idle, now),
            Some(mut ledger) => {
                let outcome = self.run_beside(operation, extras, &mut ledger, idle, now);
                extras.ledger = Some(ledger);
                outcome
            }
        };
        let changed = changed || raised || ran;
        // A bucket or a log would convert to less at a later time, so no node may see a ledger that was not stored.
        extras.ledger.take_if(|_| is_converted && !(raised || ran) && !params.kind.is_window());
        if let Some(ledger) = &mut extras.ledger {
            ledger.bound();
            result.ticket.lineage = if ledger.periods.is_empty() { 0 } else { ledger.lineage };
            if params.kind.is_window() {
                (self.algorithm, extras.grant) = Default::default();
            }
        }
        if is_merge {
            // Without a ledger, a write since the snapshot may explain why there was less.
            let is_unexplained = |known: &Known| {
                known.snapshot.ledger.is_some() || stamp / 1_000 <= known.snapshot.at
            };
            (result.raised, result.proves_loss) =
                (raised, raised && known.iter().any(is_unexplained));
        }
        (result, changed)
    }

    fn run_beside(
        &mut self,
        operation: &Operation,
        extras: &mut Extras,
        ledger: &mut Ledger,
        idle: u64,
        now: u64,
    ) -> (OpResult, bool) {
        let Operation { ref params, action, cost, .. } = *operation;
        let micros = now / 1_000;
        let (own, entered) = ledger.enter(params, micros);
        let recovered = self.read_ledger(params, extras, (ledger, own), now);

        let past = match action {
            Action::Backdate(past) | Action::Uncharge(past) => past,
            Action::Refund(ticket) => ticket.past(0),
            _ => Past::default(),
        };
        // A refund from a later lineage shows that the store has gone back. In the older lineage, it would be forgotten
        // with a reset that a merge brings back.
        if matches!(action, Action::Refund(_)) && past.lineage > ledger.lineage {
            ledger.lineage = past.lineage;
            ledger.start_lineage();
        }
        let is_done = match action {
            Action::Reset(issued) => issued.is_late && issued.serial <= ledger.reset,
            _ => ledger.forgives(past.lineage),
        };
        let operation = if is_done {
            Operation { cost: 0, ..operation.with(Action::Confirm) }
        } else {
            *operation
        };
        let (mut result, ran) = self.run_with(&operation, extras, idle, now);

        let time =
            if past.at > 0 { past.at.min(micros) } else { micros.saturating_sub(past.age / 1_000) };
        let (counter, amount) = match action {
            Action::Take if result.allowed => (CHARGED, cost),
            Action::Force | Action::Backdate(_) => (CHARGED, cost),
            Action::Lease(_) => (CHARGED, result.granted),
            // A charge from before the key had a ledger may have expired without getting into it.
            Action::Refund(ticket)
                if ticket.lineage == OLD_USAGE && !is_in(ledger, params, ticket, micros) =>
            {
                (REFUNDED, 0)
            }
            Action::Refund(_) | Action::Uncharge(_) => (REFUNDED, cost),
            Action::Grant => {
                ledger.start_lineage();
                (GRANTED, cost)
            }
            Action::Reset(issued) if !is_done => {
                ledger.reset = issued.after(ledger.lineage);
                if ledger.lineage < ledger.reset {
                    ledger.start_lineage();
                }
                (CHARGED, 0)
            }
            _ => (CHARGED, 0),
        };
        if amount > 0 {
            ledger.add((params, own), [time, micros], past.lineage, counter, amount);
        }
        if recovered || result.allowed && matches!(action, Action::Take | Action::Lease(_)) {
            ledger.last_width = params.width();
        }

        if params.kind.is_window() && !matches!(action, Action::Take | Action::Probe | Action::Peek)
        {
            self.read_ledger(params, extras, (ledger, own), now);
            self.describe(params, Some(&extras.grant), &mut result, now);
        }
        // A window records the quota of a request that it refuses too, so that an operator sees why.
        let is_request = matches!(action, Action::Take | Action::Probe);
        let is_recorded = (is_request && params.kind.is_window()
            || action == Action::Take && result.allowed)
            && ledger.periods[own].apply(params);
        let changed = ran || recovered || is_recorded || entered == Entered::Moved;
        // A request that is confirmed after its day must not start the next, which takes in a longer period's usage.
        if entered == Entered::Made && (!changed || action == Action::Confirm && own > 0) {
            ledger.periods.remove(own);
        }
        (result, changed)
    }

    /// Sets a window from the ledger's period at `own`. A bucket or a log that has run under a shorter period gets
    /// back what it forgot there, and only that returns true.
    fn read_ledger(
        &mut self,
        params: &Params,
        extras: &mut Extras,
        (ledger, own): (&Ledger, usize),
        now: u64,
    ) -> bool {
        let period = &ledger.periods[own];
        let standing = period.standing(ledger.reset);
        if params.kind.is_window() {
            let previous = ledger.previous(own).filter(|_| params.kind == Kind::Sliding);
            let last = previous.map_or(0, |previous| previous.standing(ledger.reset).counted);
            let left = (period.end - now / 1_000) * 1_000;
            self.algorithm = A::from_usage(params.period, [standing.counted, last, left], now);
            extras.grant = Grant {
                given: standing.grant_left,
                until: period.end.saturating_mul(1_000),
                ..Grant::default()
            };
            return false;
        }
        // A log holds all of its period whatever the rule's other quotas, but a bucket may have drained since.
        let may_have_forgotten = (params.several_periods || params.kind == Kind::Log)
            && (1..params.width()).contains(&ledger.last_width);
        if !may_have_forgotten {
            return false;
        }
        // The ledger gives a refund from before a grant to the grant. The key has then paid from the grant what the
        // ledger counts against the quota.
        let from_grant = (extras.grant.spent.saturating_sub(standing.grant_spent))
            .min(standing.grant_left.saturating_sub(extras.grant.left()));
        let cost = standing.counted.saturating_sub(from_grant);
        let age = (now / 1_000).saturating_sub(period.charged_at).saturating_mul(1_000);
        self.algorithm.raise(params, [PastCharge::default(), PastCharge { cost, age }], now)
    }
}
