//! All that the table can know of one key.

use tokio::sync::oneshot;

use crate::algorithm::{Action, Reading, State, Step, lease::Lease};

#[derive(Debug)]
pub(crate) struct Entry {
    pub state: State,
    /// When `state` can be forgotten; `u64::MAX` while a slot is held.
    pub idle_at: u64,
    /// The tokens in use at the last change, by which entries that expire together are ranked.
    pub(super) used: u32,
    /// Whether the key was ever refused. Such keys are the last to be evicted.
    pub throttled: bool,
    pub refused: Option<Refused>,
    pub prefetch: Option<Box<Prefetch>>,
}

/// The shared store has refused this key, so the mirror may answer for it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Refused {
    /// When one request goes to the store again.
    pub ask_at: u64,
    /// When the mirror stops being exact.
    pub exact_until: u64,
}

#[derive(Debug)]
pub(crate) struct Prefetch {
    pub lease: Lease,
    pub idle_at: u64,
    /// Requests that wait for the renewal in flight. They are woken by being dropped.
    pub waiting: Vec<oneshot::Sender<()>>,
}

impl Entry {
    pub(super) fn new(state: State, idle_at: u64, throttled: bool) -> Self {
        Self { state, idle_at, used: 0, throttled, refused: None, prefetch: None }
    }

    #[inline]
    pub(crate) fn apply(&mut self, step: &Step, now: u64) -> Reading {
        let (reading, idle_at) = self.state.apply(step, now);
        if let Some(idle_at) = idle_at {
            self.idle_at = idle_at;
            self.used = step.pace.burst.saturating_sub(reading.remaining);
        }
        self.throttled |= throttles(step, &reading);
        reading
    }

    pub(super) fn keep_until(&self) -> u64 {
        self.idle_at.max(self.prefetch.as_ref().map_or(0, |prefetch| prefetch.idle_at))
    }
}

#[inline(always)]
pub(super) fn throttles(step: &Step, reading: &Reading) -> bool {
    reading.blocked || (!reading.allowed && !matches!(step.action, Action::Peek))
}
