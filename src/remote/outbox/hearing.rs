//! What an outbox does when it hears how a charge ended.

use std::sync::atomic::Ordering::SeqCst;

use super::{doubts::Miscount, sender::Outbox, settlement::Settlement, task::MAX_UNDER_WAY};
use crate::{
    algorithm::Action,
    remote::cache::OutboxView,
    store::{Namespace, Outcome, Progress, Reply, Sender},
};

/// A reply calls for no more claims after this many losses in a row. A store that keeps nothing would answer each
/// claim with a loss, and each merge with a reason to claim. The key's next request or a flush starts afresh.
const MAX_LOSSES: u8 = 3;

impl Sender for Outbox {
    fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    fn reveals_key(&self) -> bool {
        self.reveal_key.load(SeqCst)
    }

    fn hear(&self, charge: &Progress, outcome: Outcome, reply: Option<Reply>) {
        let Some(settling) = &charge.settling else {
            return reply.into_iter().for_each(|reply| self.record(charge, outcome, reply, None));
        };
        // A flush must not end between this settlement and those that its reply calls for.
        self.hearing.fetch_add(1, SeqCst);
        let ended = self.end_settlement(charge, settling.number, outcome, reply.as_ref());
        if let Some(reply) = reply {
            self.record(charge, outcome, reply, ended);
        }
        self.hearing.fetch_sub(1, SeqCst);
        if !matches!(outcome, Outcome::NotRun | Outcome::InDoubt) {
            self.changed.notify_waiters();
        }
    }
}

impl Outbox {
    /// Returns the settlement, unless it has to be sent again.
    fn end_settlement(
        &self,
        charge: &Progress,
        number: u64,
        outcome: Outcome,
        reply: Option<&Reply>,
    ) -> Option<Settlement> {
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
            return None;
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
        Some(settlement)
    }

    /// Takes a reply into the cache, and starts to mend a loss that it shows.
    fn record(&self, charge: &Progress, outcome: Outcome, reply: Reply, ended: Option<Settlement>) {
        let Progress { target, operation, .. } = charge;
        let (was_in_doubt, losses) =
            ended.map_or((false, 0), |it| (it.in_doubt_since.is_some(), it.losses));
        let applied = match (outcome, operation.action) {
            (Outcome::Spent(_), Action::Lease(_)) => reply.result.granted,
            (
                Outcome::Spent(_),
                Action::Take | Action::Backdate(_) | Action::Refund(_) | Action::Uncharge(_),
            ) => operation.cost.saturating_mul(reply.times),
            _ => 0,
        };
        let outbox_view = OutboxView {
            is_owed: || self.backlog(|backlog| backlog.is_owed(target.id)),
            awaits_merge: || {
                self.merges.load(SeqCst) > 0
                    && self.backlog(|backlog| backlog.awaits_merge(target.id))
            },
            unchecked: self.unchecked(),
            reveals_key: self.reveals_key(),
        };
        let mut next = if operation.params.is_metered {
            self.follow_up(charge, &reply, was_in_doubt)
        } else {
            Vec::new()
        };
        let loss = self.cache.record(charge, reply, applied, outbox_view);
        let losses = losses.saturating_add(loss.is_some().into());
        if losses >= MAX_LOSSES {
            next.clear();
        }
        if (loss.is_some() || !next.is_empty() || !self.task.is_running())
            && let Some(this) = self.this.upgrade()
        {
            let keep = |mut settlement: Settlement| {
                settlement.losses = losses;
                this.keep(target, settlement)
            };
            this.start_task();
            if let Some(loss) = loss {
                self.divergences.fetch_add(1, SeqCst);
                keep(self.merge());
                loss.redo
                    .into_iter()
                    .for_each(|redo| keep(Settlement::new(redo, self.clock.read())));
                self.status.suspect_loss();
            }
            next.into_iter().for_each(keep);
        }
    }
}
