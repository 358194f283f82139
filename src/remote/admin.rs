//! Looks at and changes one key of a shared limit outside of a request.

use futures_util::future::join_all;

use super::{
    call::Call,
    check::{Ask, sum},
    outbox::Settlement,
};
use crate::{
    algorithm::{Action, Ledger, OpResult},
    store::{Outcome, StoreError},
};

impl Ask<'_> {
    /// Does the operation on each of the key's shards, and waits for the store. A grant is divided among them.
    pub(crate) async fn run(self) -> Result<OpResult, StoreError> {
        let results = join_all(self.remote.all_shards().map(|shard| self.run_on(shard))).await;
        if self.operation.action != Action::Peek {
            // This node's lease would go on admitting a blocked key, or refusing one that has quota again.
            self.remote.outbox.cache.edit_known(self.id, |entry| entry.prefetch.take());
        }
        Ok(sum(results.into_iter().collect::<Result<Vec<_>, _>>()?.into_iter()))
    }

    async fn run_on(&self, shard: Option<u16>) -> Result<OpResult, StoreError> {
        let (outbox, target, mut operation, now) =
            (&self.remote.outbox, self.target(shard), self.on_shard(shard), self.now);
        if let (Action::Grant, Some(shard)) = (operation.action, shard) {
            let (cost, shards) = (operation.cost, u64::from(self.remote.shards));
            operation.cost = cost / shards + u64::from(u64::from(shard) < cost % shards);
        }
        let charge = outbox.charge(target.clone(), operation);
        // These take effect on this node at once, and wait for the store if it is away. A grant does neither,
        // since a caller who sees an error may well try it again.
        if let Action::Block(..) | Action::Unblock(_) | Action::Reset(_) = operation.action {
            outbox.cache.edit(target.id, now, |entry, time| entry.amend(&operation, time));
            let outbox = outbox.clone();
            charge.progress().on_end(move |outcome| {
                if let Outcome::NotRun | Outcome::InDoubt = outcome {
                    outbox.keep(&target, Settlement::new(operation, now));
                }
            });
        }
        Call::only(outbox, charge).await.map(|answer| answer.result)
    }

    /// The ledger of all that the node knows of the key, and the store's time in microseconds.
    pub(crate) fn ledger(&self) -> (Ledger, u64) {
        let shard = self.remote.all_shards().next().flatten();
        self.remote.outbox.cache.ledger(self.id.of_shard(shard), &self.operation.params, self.now)
    }

    /// Sends the claims that the key's last answer calls for.
    pub(crate) fn claim_thresholds(&self) {
        self.remote.outbox.claim_thresholds(self.id, || self.target(None));
    }

    /// Does a late charge or a reset on this node at once, and leaves the store to the outbox.
    pub(crate) fn send(&self) {
        let (outbox, is_reset) =
            (&self.remote.outbox, matches!(self.operation.action, Action::Reset(_)));
        let current = self.remote.current_shard();
        for shard in self.remote.all_shards().filter(|&shard| is_reset || shard == current) {
            let (target, mut operation) = (self.target(shard), self.on_shard(shard));
            let owed = outbox.owe(&target);
            outbox.cache.edit(target.id, self.now, |entry, time| {
                if let Action::Backdate(past) = &mut operation.action {
                    *past = outbox.cache.charged_at(time.store / 1_000);
                }
                entry.amend(&operation, time);
            });
            outbox.keep(&target, Settlement::new(operation, self.now));
            drop(owed);
            outbox.catch_up(target.id);
        }
    }
}
