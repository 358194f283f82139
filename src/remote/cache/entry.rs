//! All that a node knows of one key of a shared rule.

use smallvec::SmallVec;
use tokio::sync::oneshot;

use crate::{
    algorithm::{Action, Kind, OpResult, Operation, Snapshot, State, lease::Lease},
    table::Class,
};

#[derive(Debug, Default)]
pub(crate) struct CacheEntry {
    pub head: Head,
    /// The [packed](crate::key::Key::pack) key, and its shard. The table has only their hash.
    pub key: SmallVec<[u8; 24]>,
    pub shard: Option<u16>,
    pub last_answer: Option<Snapshot>,
    /// What the store's clock is ahead of this node's, in nanoseconds. It wraps.
    pub clock_offset: u64,
    /// Set if the store has refused the key, so that the node may refuse it again by itself. At this monotonic time
    /// one request goes to the store again.
    pub ask_at: Option<u64>,
    pub local: Option<Box<Local>>,
    pub prefetch: Option<Box<Prefetch>>,
}

/// What can be read of an entry without unpacking it.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Head {
    /// The monotonic second from which the last answer no longer matters.
    pub keep_until: u32,
    /// The low bits of the store's count of interruptions, as of which the last answer has been checked.
    pub interruptions: u8,
    /// The cache's generation in which the store looked for the key under other algorithms; 0 if it never has.
    pub generation: u8,
    pub has_ledger: bool,
    /// Whether the key was ever refused. Keys that never were are evicted first.
    pub throttled: bool,
}

/// The last answer together with what this node has done since, and that the store may not have yet.
#[derive(Debug)]
pub(crate) struct Local {
    pub state: State,
    /// The node's share under `split`: the same, but each unit of a cost counts this many times.
    pub share: Option<(State, u64)>,
    /// The monotonic time from which it no longer matters.
    pub keep_until: u64,
}

#[derive(Debug)]
pub(crate) struct Prefetch {
    pub lease: Lease,
    pub idle_at: u64,
    /// Requests that wait for the renewal in flight. They are woken by being dropped.
    pub waiting: Vec<oneshot::Sender<()>>,
}

/// One moment, in nanoseconds on both clocks.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Time {
    pub store: u64,
    pub monotonic: u64,
}

impl CacheEntry {
    /// The state as the store last had it. Of slots, that is only their block.
    pub(crate) fn stored(&self, kind: Kind) -> State {
        match &self.last_answer {
            Some(answer) if kind == Kind::Slots => {
                State::from_snapshot(kind, &Snapshot { usage: [0; 3], ..answer.clone() })
            }
            Some(answer) => State::from_snapshot(kind, answer),
            None => State::new(kind),
        }
    }

    pub(crate) fn local(&mut self, kind: Kind) -> &mut Local {
        let local = self.local.take().unwrap_or_else(|| {
            Box::new(Local { state: self.stored(kind), share: None, keep_until: 0 })
        });
        self.local.insert(local)
    }

    /// Where the key stands, for all that this node knows.
    pub(crate) fn peek(&mut self, operation: &Operation, time: Time) -> OpResult {
        let peek = operation.with(Action::Peek);
        match &mut self.local {
            Some(local) => local.state.apply(&peek, time.store).0,
            None => self.stored(peek.params.kind).apply(&peek, time.store).0,
        }
    }

    /// The refusal of `operation`, for a key that the store has refused before.
    pub(crate) fn refusal(&mut self, operation: &Operation, time: Time) -> Option<OpResult> {
        self.ask_at?;
        Some(self.peek(operation, time)).filter(|result| !result.allowed)
    }

    /// Does `operation` on this node, ahead of the store.
    pub(crate) fn apply(&mut self, operation: &Operation, time: Time) -> OpResult {
        let local = self.local(operation.params.kind);
        let (result, idle_at) = local.state.apply(operation, time.store);
        if let Some(idle_at) = idle_at {
            local.keep_until = time.monotonic.saturating_add(idle_at.saturating_sub(time.store));
            if idle_at == u64::MAX {
                local.keep_until = u64::MAX;
            }
        }
        self.head.throttled |= !result.allowed;
        result
    }

    /// The same for a settlement or an admin action. The next request asks the store again.
    pub(crate) fn amend(&mut self, operation: &Operation, time: Time) {
        self.ask_at = None;
        self.apply(operation, time);
        if let Some((share, weight)) = &mut self.local(operation.params.kind).share {
            let weight = if operation.action == Action::Grant { 1 } else { *weight };
            share.apply(
                &Operation { cost: operation.cost.saturating_mul(weight), ..*operation },
                time.store,
            );
        }
    }

    /// What evicting the key would forgive.
    pub(super) fn eviction_cost(&self, kind: Kind) -> (Class, u64) {
        let state = match &self.local {
            Some(local) => &local.state,
            None => &self.stored(kind),
        };
        match state.blocked_for(state.stamp()) {
            0 if self.head.throttled => (Class::Refused, state.counted()),
            0 => (Class::NeverRefused, state.counted()),
            blocked_for => (Class::Blocked, blocked_for),
        }
    }
}
