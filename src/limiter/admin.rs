//! Looks at and changes one key outside of a request, wherever that key lives.

use std::{collections::HashSet, sync::Arc, time::Duration};

use super::{
    check::{Check, Status},
    limit::Limit,
};
use crate::{
    algorithm::{Action, Issued, Kind, OpResult, Operation, Params, Past},
    clock::Now,
    decision::Decision,
    key::Key,
    remote::Ask,
    store::{BlockPage, BlockQuery, StoreError},
};

/// A client that is locked out. See [`Handle::blocked`](crate::Handle::blocked).
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct BlockedClient {
    /// The rule that has blocked it.
    pub rule: Arc<str>,
    /// Its key, if that is an address or the rule has `reveal_key`.
    pub key: Option<Key>,
    /// How much longer the block lasts.
    pub remaining: Duration,
}

/// Where a key stands, and whether the store said so.
pub(super) type Peeked = (Decision, Result<(), StoreError>);

/// Where the check's key stands. While the store cannot answer, this is what the node last saw.
pub(crate) async fn peek(mut check: Check<'_>) -> Peeked {
    let mut answered = Ok(());
    if check.status == Status::Open {
        let now = check.limit().clock.read();
        // The question is whether a request would pass now, or within the rule's `max_wait`.
        let max_wait = check.deadline.saturating_sub(now.monotonic);
        let result = run(&check, Action::Peek, check.cost, now).await;
        answered = result.map(drop);
        let mut result = result.unwrap_or_else(|_| check.peek_cached(check.need, now));
        result.allowed |= !result.blocked && check.books_turns() && result.wait <= max_wait;
        check.observe(&result);
    }
    (check.decision(), answered)
}

/// Does an admin's `action` on the check's key, in memory or in its store.
pub(super) async fn run(
    check: &Check<'_>,
    action: Action,
    cost: u64,
    now: Now,
) -> Result<OpResult, StoreError> {
    let (limit, id) = (check.limit(), check.id);
    let operation = &match action {
        Action::Peek => check.operation(action, now),
        _ => Operation::new(*check.params(), action, cost),
    };
    let result = match check.remote() {
        Some(remote) => Ask { remote, key: &check.key.get(), id, operation, now }.run().await,
        None => Ok(limit.table.apply(id, operation, now)),
    };
    if matches!(action, Action::Block(..)) && check.remote().is_none() {
        check.list_as_blocked(now);
    }
    if check.traits.meters && !check.traits.is_shared {
        check.meter(now);
    }
    if action != Action::Peek {
        limit.queues.nudge(id);
    }
    result
}

impl Check<'_> {
    /// Charges the key for work that is already done, even if that leaves a debt.
    pub(super) fn charge_late(&self, cost: u64) {
        if !self.uncounted && !matches!(self.kind(), Kind::Slots | Kind::Breaker) {
            self.amend(Action::Backdate(Past::default()), cost);
            if self.traits.meters && !self.traits.is_shared {
                self.meter(self.limit().clock.read());
            }
        }
    }

    /// Gives the key its whole quota again, without waiting for the store.
    pub(crate) fn reset_key(&mut self) {
        self.amend(Action::Reset(Issued::now()), 0);
        self.limit().queues.nudge(self.id);
        self.note_refund(u64::MAX);
    }

    fn amend(&self, action: Action, cost: u64) {
        let (id, now) = (self.id, self.limit().clock.read());
        let operation = &Operation::new(*self.params(), action, cost);
        match self.remote() {
            Some(remote) => Ask { remote, key: &self.key.get(), id, operation, now }.send(),
            None => _ = self.limit().table.apply(id, operation, now),
        }
    }

    /// Notes the text of a key that has just been blocked in memory, so that it can be listed.
    #[cold]
    pub(super) fn list_as_blocked(&self, now: Now) {
        let limit = self.limit();
        limit.table.edit(self.id, self.params(), now, |entry, _| {
            entry.list_as_blocked(&self.key.get(), limit.reporter.reveal_key)
        });
    }
}

impl Limit {
    /// One page of the limit's blocked keys, or with `usage` of all its keys.
    pub(super) async fn page(
        &self,
        usage: Option<Params>,
        cursor: Option<Vec<u8>>,
    ) -> Result<BlockPage, StoreError> {
        let query = BlockQuery { namespace: self.state.namespace.clone(), usage, cursor };
        tokio::task::coop::consume_budget().await;
        match &self.remote {
            Some(remote) => remote.outbox.store.blocked(query).await,
            None => Ok(BlockPage::of_table(&self.table, &query)),
        }
    }
}

/// Adds the limit's blocked keys to `found`, until that has `most`.
pub(crate) async fn blocked(
    limit: &Limit,
    found: &mut Vec<BlockedClient>,
    most: usize,
) -> Result<(), StoreError> {
    let (mut cursor, mut listed) = (None::<Vec<u8>>, HashSet::new());
    while found.len() < most {
        let page = limit.page(None, cursor).await?;
        for (key, remaining) in page.blocks {
            let key = key.filter(|key| limit.reporter.reveal_key || key.is_address());
            // A store may show a key twice, and a key with shards is blocked in each.
            if found.len() < most && key.as_ref().is_none_or(|key| listed.insert(key.clone())) {
                found.push(BlockedClient {
                    rule: limit.name().clone(),
                    key,
                    remaining: Duration::from_nanos(remaining),
                });
            }
        }
        cursor = page.next;
        if cursor.is_none() {
            break;
        }
    }
    Ok(())
}
