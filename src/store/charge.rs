//! What passes between a limiter and a [`Store`](super::Store).

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use crate::{
    algorithm::{Action, Kind, Reading, Snapshot, Step},
    key::Key,
};

/// What a rule's state belongs to. A change of any part starts afresh; a change of quota does not.
#[derive(Debug)]
pub(crate) struct Space {
    pub rule: Arc<str>,
    pub kind: Kind,
    /// How the rule's key is written in a rules file.
    pub keyed_by: String,
    /// The end of this space's Redis keys.
    #[cfg(feature = "redis")]
    pub suffix: std::sync::OnceLock<String>,
}

impl Space {
    pub(crate) fn new(rule: &str, kind: Kind, keyed_by: &str) -> Self {
        Self {
            rule: rule.into(),
            kind,
            keyed_by: keyed_by.into(),
            #[cfg(feature = "redis")]
            suffix: Default::default(),
        }
    }

    pub(crate) fn identity(&self) -> (Arc<str>, Kind, String) {
        (self.rule.clone(), self.kind, self.keyed_by.clone())
    }
}

/// One operation on one key of one rule.
#[derive(Debug, Clone)]
pub struct Charge {
    pub(crate) space: Arc<Space>,
    pub(crate) key: Key,
    pub(crate) shard: Option<u16>,
    pub(crate) step: Step,
}

impl Charge {
    /// The rule's name.
    pub fn rule(&self) -> &str {
        &self.space.rule
    }

    /// The key that is charged.
    pub fn key(&self) -> &Key {
        &self.key
    }

    /// Which part of the key's quota is charged, if the rule has `shards`.
    pub fn shard(&self) -> Option<u16> {
        self.shard
    }

    /// The tokens that are asked for.
    pub fn cost(&self) -> u32 {
        self.step.cost
    }

    /// Whether a node asks for tokens ahead of need, and not for one request.
    pub fn is_lease(&self) -> bool {
        matches!(self.step.action, Action::Lease(_))
    }
}

/// A store's answer to one [`Charge`].
#[derive(Debug, Clone, Copy)]
pub struct Answer {
    pub(crate) reading: Reading,
    /// The key's state after the call that this charge went in.
    pub(crate) snapshot: Snapshot,
    /// Whether a later charge of the same call brings the same state, so the mirror can wait for that.
    pub(crate) followed: bool,
}

impl Answer {
    /// Whether the charge passed.
    pub fn is_allowed(&self) -> bool {
        self.reading.allowed
    }
}

/// Why a store could not answer a [`Charge`]. The rule's `on_store_error` policy then decides.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum StoreError {
    /// The store is down, or did not answer in time.
    #[error("the store is unavailable")]
    Unavailable,
    /// Too many charges are waiting for the store.
    #[error("the store's queue is full")]
    QueueFull,
    /// The key holds a value that this crate did not write.
    #[error("the store holds a foreign value under this key")]
    ForeignValue,
}

/// One result for each charge, in order.
pub type Answers = Vec<Result<Answer, StoreError>>;

/// The answers to a call, now or later.
pub enum Charging {
    /// The answers are known.
    Ready(Answers),
    /// The call is under way.
    Pending(Pin<Box<dyn Future<Output = Answers> + Send>>),
}

impl Charging {
    /// The answer to a call of one charge.
    pub(crate) async fn only(self) -> Result<Answer, StoreError> {
        self.await.pop().unwrap_or(Err(StoreError::Unavailable))
    }
}

impl Future for Charging {
    type Output = Answers;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Answers> {
        match &mut *self {
            Self::Ready(answers) => Poll::Ready(std::mem::take(answers)),
            Self::Pending(future) => future.as_mut().poll(cx),
        }
    }
}

impl fmt::Debug for Charging {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ready(answers) => f.debug_tuple("Ready").field(answers).finish(),
            Self::Pending(_) => f.write_str("Pending"),
        }
    }
}
