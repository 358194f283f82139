//! How a node decides a shared rule by itself, while the store cannot.

use super::cache::{Cache, CacheEntry, Time};
use crate::{
    algorithm::{Action, Kind, OpResult, Operation, Params},
    clock::Now,
    quota::MAX_COUNT,
    table::Id,
};

/// What a rule does while its store cannot answer.
///
/// Under each of them, a key that the store has refused stays refused until its wait is over, and what
/// the node admits is written to the store when that returns.
///
/// ```
/// use tower_quota::{OnStoreError, Quota, Rule};
///
/// let rule = Rule::new("login", Quota::per_minute(5)).on_store_error(OnStoreError::Deny);
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "config", derive(serde::Deserialize), serde(rename_all = "kebab-case"))]
#[non_exhaustive]
pub enum OnStoreError {
    /// Each node applies the whole quota, going on from what it last saw. This is the default.
    Local,
    /// Each node applies its share, by the nodes last seen alive. This is the default for the key `global`,
    /// and for a limit whose period is a day or more. A request that is only over the share gets a 503.
    Split,
    /// Requests pass.
    Allow,
    /// Requests get 503 or `UNAVAILABLE`. This is the default for a [`Limiter`](crate::Limiter)'s slots.
    Deny,
}

/// Under `split`, a long quota's key that the node has never seen gets this part of a share, but at least this many
/// requests.
const UNSEEN_PART: u64 = 10;
const UNSEEN_REQUESTS: u64 = 10;

/// How a policy decided.
#[derive(Debug, Clone, Copy)]
pub(super) enum Fallback {
    /// By the limit itself, as far as this node knows it.
    Decided(OpResult),
    /// The limit may have room, but this node's share has none.
    OverShare(OpResult),
    Deny,
}

/// `nodes` is asked only under `split`.
pub(super) fn decide(
    cache: &Cache,
    id: Id,
    operation: &Operation,
    policy: OnStoreError,
    nodes: impl FnOnce() -> u32,
    now: Now,
) -> Fallback {
    // Whatever the policy, only a grant lets more than the limit pass, and only a block refuses an unlimited plan.
    let Params { burst, overage, .. } = operation.params;
    let policy = if operation.need > burst || (burst, overage) == (MAX_COUNT, 0) {
        OnStoreError::Local
    } else {
        policy
    };
    let nodes = if policy == OnStoreError::Split { nodes().max(1).into() } else { 1 };
    cache.edit(id, now, |entry, time| match policy {
        OnStoreError::Local => Fallback::Decided(entry.apply(operation, time)),
        OnStoreError::Split => split(entry, operation, nodes, time),
        OnStoreError::Allow | OnStoreError::Deny => match entry.refusal(operation, time) {
            Some(refusal) => Fallback::Decided(refusal),
            None if policy == OnStoreError::Deny => Fallback::Deny,
            None => {
                entry.ask_at = None;
                let action =
                    if operation.action == Action::Take { Action::Force } else { Action::Peek };
                let ticket = entry.apply(&operation.with(action), time).ticket;
                Fallback::Decided(OpResult {
                    allowed: true,
                    remaining: operation.params.burst,
                    ticket,
                    ..OpResult::default()
                })
            }
        },
    })
}

fn split(entry: &mut CacheEntry, operation: &Operation, nodes: u64, time: Time) -> Fallback {
    let Operation { params, action, cost, need, .. } = *operation;
    if action != Action::Take || !entry.peek(operation, time).allowed {
        return Fallback::Decided(entry.apply(operation, time));
    }
    // A client that is over one node's share may be within its limit, so that starts no block.
    let params = Params { block_for: 0, ..params };
    let is_unseen = entry.last_answer.is_none() && params.is_long();
    let on_share = if params.kind == Kind::Slots {
        // The entry counts only this node's slots, so the limit itself is divided.
        entry.peek(
            &Operation {
                params: Params { burst: (params.burst / nodes).max(need), ..params },
                ..*operation
            },
            time,
        )
    } else if nodes > 1 || is_unseen {
        let local = entry.local(params.kind);
        let (share, weight) = local.share.get_or_insert_with(|| {
            let mut share = local.state.copy(&params, time.store);
            if is_unseen {
                let allowed =
                    (params.burst / nodes / UNSEEN_PART).max(cost.saturating_mul(UNSEEN_REQUESTS));
                let withheld = params.burst.saturating_sub(allowed.saturating_mul(nodes));
                share.apply(&Operation::new(params, Action::Force, withheld), time.store);
            }
            (share, nodes)
        });
        // Counting each request once for every node divides the rate, and also what the fleet had left.
        let (cost, need) =
            (cost.saturating_mul(*weight), need.saturating_mul(*weight).min(params.burst));
        let result = share.apply(&Operation { params, cost, need, ..*operation }, time.store).0;
        OpResult { remaining: result.remaining / *weight, ..result }
    } else {
        return Fallback::Decided(entry.apply(operation, time));
    };
    if !on_share.allowed {
        return Fallback::OverShare(on_share);
    }
    let whole = entry.apply(operation, time);
    let remaining = on_share.remaining.saturating_sub((params.kind == Kind::Slots).into());
    Fallback::Decided(OpResult { ticket: whole.ticket, remaining, ..on_share })
}
