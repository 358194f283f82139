//! What an outbox does when it hears how a charge ended.

use std::sync::atomic::Ordering::SeqCst;

use super::{doubts::Miscount, sender::Outbox, settlement::Settlement, task::MAX_UNDER_WAY};
use crate::{
    algorithm::Action,
    remote::cache::Circumstances,
    store::{Namespace, Outcome, Progress, Reply, Sender},
};

impl Sender for Outbox {
    fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    fn reveals_key(&self) -> bool {
        self.reveal_key.load(SeqCst)
    }

    fn hear(&self, charge: &Progress, outcome: Outcome, reply: Option<Reply>) {
        let Some(settling) = &charge.settling else {
            return reply.into_iter().for_each(|reply| self.record(charge, outcome, reply, false));
        };
        // A flush must not end between this settlement and those that its reply calls for.
        self.hearing.fetch_add(1, SeqCst);
        let was_in_doubt = self.end_settlement(charge, settling.number, outcome, reply.as_ref());
        if let Some(reply) = reply {
            self.record(charge, outcome, reply, was_in_doubt);
        }
        self.hearing.fetch_sub(1, SeqCst);
        if !matches!(outcome, Outcome::NotRun | Outcome::InDoubt) {
            self.changed.notify_waiters();
        }
    }
}

impl Outbox {
    /// Returns whether an earlier try of the settlement may have run.
    fn end_settlement(
        &self,
        charge: &Progress,
        number: u64,
        outcome: Outcome,
        reply: Option<&Reply>,
    ) -> bool {
        let (target, now) = (&charge.target, self.clock.now());
        let retries = |settlement: &mut Settlement| {
            if outcome == Outcome::InDoubt {
                settlement.in_doubt_since.get_or_insert(now);
            }
            matches!(outcome, Outcome::NotRun | Outcome::InDoubt)
        };
        let (ended, under_way) =
            self.backlog(|backlog| (backlog.end(target.id, number, retries), backlog.under_way));
        let Some(settlement) = ended else {
            self.task.retry_later.notify_one();
            return false;
        };

        if outcome == Outcome::Rejected && !settlement.is_merge() {
            self.give_up(target, settlement.miscount(), "foreign_value");
        } else if settlement.in_doubt_since.is_some()
            && settlement.receipt_for().is_some()
            && reply.is_some_and(|it| it.times > 0)
        {
            // The store had no receipt. If it has lost that, the first try may still count through another node's merge.
            let Miscount { missing, excess } = settlement.miscount();
            self.log_doubt(target, Miscount { missing: excess, excess: missing }, "sent_again");
        }
        if settlement.is_probe && reply.is_some_and(|reply| reply.result.raised) {
            self.recovery.found_loss.store(true, SeqCst);
        }
        self.ended.fetch_add(1, SeqCst);
        if (settlement.is_merge() || self.unsent.load(SeqCst) > 0) && under_way <= MAX_UNDER_WAY / 2
        {
            self.task.send_now.notify_one();
        }
        settlement.in_doubt_since.is_some()
    }

    /// Takes a reply into the cache, and starts to mend a loss that it shows.
    fn record(&self, charge: &Progress, outcome: Outcome, reply: Reply, was_in_doubt: bool) {
        let Progress { target, operation, .. } = charge;
        let applied = match (outcome, operation.action) {
            (Outcome::Spent(_), Action::Lease(_)) => reply.result.granted,
            (
                Outcome::Spent(_),
                Action::Take | Action::Backdate(_) | Action::Refund(_) | Action::Uncharge(_),
            ) => operation.cost.saturating_mul(reply.times),
            _ => 0,
        };
        let circumstances = Circumstances {
            is_owed: || self.backlog(|backlog| backlog.is_owed(target.id)),
            awaits_merge: || {
                self.merges.load(SeqCst) > 0
                    && self.backlog(|backlog| backlog.awaits_merge(target.id))
            },
            unchecked: self.unchecked(),
            reveals_key: self.reveals_key(),
        };
        let next = if operation.params.is_metered {
            self.follow_up(charge, &reply, was_in_doubt)
        } else {
            Vec::new()
        };
        let loss = self.cache.record(charge, reply, applied, circumstances);
        if (loss.is_some() || !next.is_empty() || !self.task.is_running())
            && let Some(this) = self.this.upgrade()
        {
            this.start_task();
            if let Some(loss) = loss {
                self.divergences.fetch_add(1, SeqCst);
                this.keep(target, self.merge());
                loss.redo
                    .into_iter()
                    .for_each(|redo| this.keep(target, Settlement::new(redo, self.clock.read())));
                self.status.suspect_loss();
            }
            next.into_iter().for_each(|settlement| this.keep(target, settlement));
        }
    }
}
