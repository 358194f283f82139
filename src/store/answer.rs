//! What a store says of a charge.

use smallvec::SmallVec;

use crate::algorithm::{OpResult, Snapshot};

/// A store's answer to one [`Charge`](super::Charge).
#[derive(Debug, Clone, Copy)]
pub struct Answer {
    pub(crate) result: OpResult,
    /// The store's time in microseconds, and the algorithm's usage. A quorum reads its members' slots from them.
    pub(crate) at: u64,
    pub(crate) usage: [u64; 3],
}

/// All that a store says of a charge. The charge's sender hears it, and the caller gets the [`Answer`].
#[derive(Debug, Clone, Default)]
pub(crate) struct Reply {
    pub result: OpResult,
    /// The key's state afterwards. Of equal charges that ran as one, only the first has it.
    pub snapshot: Option<Snapshot>,
    /// How many such charges the snapshot is the first to include. It is 0 for a settlement that had run before.
    pub times: u64,
    /// How many of those, this one aside, the node has already counted by itself.
    pub others_counted_alone: u64,
}

/// One result for each charge of a call, in order.
pub(crate) type Replies = SmallVec<[Result<Reply, StoreError>; 1]>;

impl Reply {
    pub(super) fn answer(&self) -> Answer {
        let (at, usage) = self.snapshot.as_ref().map(|it| (it.at, it.usage)).unwrap_or_default();
        Answer { result: self.result, at, usage }
    }
}

impl Answer {
    /// Whether the charge passed.
    pub fn is_allowed(&self) -> bool {
        self.result.allowed
    }
}

/// Why a store could not answer a [`Charge`](super::Charge), or an admin call was not carried out. For a
/// request, the rule's `on_store_error` policy then decides.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum StoreError {
    /// The store is down, so the charge was not sent.
    #[error("the store is unavailable")]
    Unavailable,
    /// The store did not answer within its deadline. If the charge still runs, the limiter hears of it.
    #[error("the store did not answer in time")]
    Timeout,
    /// The charge was sent and its reply was lost, so it may have run.
    #[error("the store's reply was lost")]
    ReplyLost,
    /// Too many charges are waiting for the store.
    #[error("the store's queue is full")]
    QueueFull,
    /// No request can have this key under the rule, so nothing was done. The log says what the rule takes.
    #[error("the key names no client of this rule")]
    NoSuchClient,
    /// The rule has no quota to do this to: it limits requests in flight, or is a breaker.
    #[error("the rule has no quota")]
    NoQuota,
    /// Only a fixed window has usage.
    #[error("usage needs a rule that counts in a fixed window")]
    NoUsage,
    /// The keys of a rule can be listed with their usage only if it has `history`.
    #[error("listing usage needs a rule with `history`")]
    NoHistory,
    /// No rule in force has this name.
    #[error("no rule has this name")]
    NoSuchRule,
    /// The store has no way to list its keys: its [`Backend`](crate::Backend) lacks `list`.
    #[error("the store cannot list its keys")]
    CannotList,
    /// The key holds a value that this crate did not write.
    #[error("the store holds a foreign value under this key")]
    ForeignValue,
}

/// One result for each charge, in order.
pub type Answers = Vec<Result<Answer, StoreError>>;
