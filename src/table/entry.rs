//! All that the table can know of one key.

use crate::{
    algorithm::{Action, OpResult, Operation, State},
    key::{Key, LONG},
};

/// This many entries of a log take about as much memory as one key that is boxed.
const LOG_ENTRIES_A_KEY: usize = 16;

#[derive(Debug)]
pub(crate) struct Entry {
    pub state: State,
    /// When `state` can be forgotten; `u64::MAX` while a slot is held.
    pub idle_at: u64,
    /// The tokens in use at the last change, by which keys that expire together are ranked for eviction.
    pub(super) used: u64,
    /// Whether the key was ever refused. Keys that never were are evicted first.
    pub throttled: bool,
    /// The key of a blocked entry, if it may be listed. The table has only its hash.
    pub key: Option<Box<Key>>,
}

impl Entry {
    /// The entry of a key that has used nothing.
    pub(super) fn new(state: State) -> Self {
        Self { state, idle_at: 0, used: 0, throttled: false, key: None }
    }

    #[inline(always)]
    pub(crate) fn apply(&mut self, operation: &Operation, now: u64) -> OpResult {
        let (result, idle_at) = self.state.apply(operation, now);
        self.note(operation, &result, idle_at);
        result
    }

    /// Takes in what an operation on the state has returned.
    #[inline(always)]
    pub(crate) fn note(&mut self, operation: &Operation, result: &OpResult, idle_at: Option<u64>) {
        if let Some(idle_at) = idle_at {
            self.idle_at = idle_at;
            self.used = operation.params.burst.saturating_sub(result.remaining);
        }
        self.throttled |=
            result.blocked || (!result.allowed && !matches!(operation.action, Action::Peek));
    }

    pub(crate) fn list_as_blocked(&mut self, key: &Key, reveal_key: bool) {
        self.key = (reveal_key || key.is_address()).then(|| key.compact(LONG).into());
    }

    /// How much of the table's cap this key takes: 1, or more for a long log.
    pub(super) fn weight(&self) -> usize {
        self.state.weight().div_ceil(LOG_ENTRIES_A_KEY).max(1)
    }
}
