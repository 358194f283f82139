//! Tells a shared rule's thresholds once in a fleet.
//!
//! A node that sees settled usage beyond a threshold sends a *claim*. The store grants the first, and that node tells
//! the hook. A claim waits and is repeated like any settlement.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use super::{sender::Outbox, settlement::Settlement};
use crate::{
    algorithm::{Action, Claim, MILLIONTHS, Operation, Snapshot},
    store::{Progress, Reply, Target},
    table::Id,
    usage::Threshold,
};

impl Outbox {
    /// The claims that `answer` calls for.
    fn claims(&self, answer: &Snapshot) -> Vec<Settlement> {
        let shares = self.thresholds.lock().as_ref().map(|it| it.shares.clone());
        let (Some(ledger), Some(shares)) = (&answer.ledger, shares) else { return Vec::new() };
        ledger
            .due(&shares, answer.pending)
            .map(|(claim, amount)| self.claim(answer, claim, amount))
            .collect()
    }

    fn claim(&self, answer: &Snapshot, claim: Claim, amount: u64) -> Settlement {
        let params = answer.params(self.params());
        Settlement::new(Operation::new(params, Action::Notify(claim), amount), self.clock.read())
    }

    /// Sends the claims that the key's last answer calls for. Call it once a request's charge stands.
    pub(crate) fn claim_thresholds(self: &Arc<Self>, id: Id, target: impl Fn() -> Target) {
        let claims = self
            .cache
            .peek(id, |entry| entry.last_answer.as_ref().map(|answer| self.claims(answer)));
        for claim in claims.flatten().unwrap_or_default() {
            self.send(&target(), claim);
            self.tell_thresholds();
        }
    }

    /// What has to be sent after this reply to a metered rule's charge. `was_in_doubt` says that an earlier try may
    /// have run.
    pub(super) fn follow_up(
        &self,
        charge: &Progress,
        reply: &Reply,
        was_in_doubt: bool,
    ) -> Vec<Settlement> {
        let Progress { target, operation, .. } = charge;
        let Some((answer, ledger)) =
            reply.snapshot.as_ref().and_then(|it| Some((it, it.ledger.as_ref()?)))
        else {
            return Vec::new();
        };
        if let Action::Notify(claim @ Claim { share: 1.., .. }) = operation.action
            && (reply.result.allowed || was_in_doubt)
            && let Some(period) = ledger.told(claim, &operation.params)
        {
            let (rule, share) =
                (self.namespace.rule.clone(), claim.share as f64 / MILLIONTHS as f64);
            let key = if target.key.is_digest() { ledger.key() } else { None }
                .unwrap_or_else(|| target.key.clone());
            self.won.lock().push(Threshold { rule, key, share, period });
            self.task.send_now.notify_one();
        }
        // Another rule may still refuse a request that has passed, so its own claims wait until it runs. A key at its
        // limit gets only refusals, which must tell a threshold that a pending charge had held back.
        let stands = charge.settling.is_some()
            || charge.counted_alone.load(Relaxed)
            || operation.action != Action::Peek && !reply.result.allowed;
        let mut next = if stands { self.claims(answer) } else { Vec::new() };
        // The key's record has expired and been made anew. Any settlement brings its name, so an empty claim will do.
        let lacks_name =
            operation.params.history > 0 && ledger.name.is_empty() && !ledger.periods.is_empty();
        if lacks_name && charge.settling.is_none() && !target.key.is_digest() {
            next.push(self.claim(answer, Claim::default(), 0));
        }
        next
    }

    /// Calls the hook for the claims that were won.
    pub(super) fn tell_thresholds(&self) {
        let won = std::mem::take(&mut *self.won.lock());
        let thresholds = (!won.is_empty()).then(|| self.thresholds.lock().clone()).flatten();
        thresholds.inspect(|thresholds| won.iter().for_each(&*thresholds.tell));
    }
}
