//! An outbox's background work: it sends what waits, and checks a store that may have lost data.
//!
//! After an interruption, and in a flush, a *round* merges a sample of the cached keys into the store. That changes
//! nothing in a store that has its data. If it does change a key, the round goes on to merge them all.

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use tokio::{
    runtime,
    task::yield_now,
    time::{Instant, timeout},
};

use super::{
    sender::{Outbox, Round},
    task::{MAX_UNDER_WAY, Next, RETRY_EVERY, Work},
};
use crate::{clock::timeout_unless_paused, store::StoreError, table::Id};

/// The keys in a sample, besides the latest ones. It is enough to meet each server of a large cluster.
const SAMPLE: usize = 256;
/// A round adds no more merges while this many are unanswered.
const MAX_MERGES: usize = 2 * MAX_UNDER_WAY;
/// The task pauses after this many keys in a row that the store did not take.
const MAX_FAILURES: usize = 64;
/// How long a store that wraps another may hold a settlement before it is sent again.
const PATIENCE: Duration = Duration::from_secs(2);
/// How long a flush goes on while the store takes nothing.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

impl Outbox {
    /// Waits until the store has answered all settlements and has all that the cache knows of long quotas, or has
    /// taken nothing for a while.
    pub(crate) async fn flush(self: &Arc<Self>) -> Result<(), StoreError> {
        self.recovery.is_wanted.store(true, SeqCst);
        let (mut cursor, mut last_ended, mut stalled) =
            (None, self.ended.load(SeqCst), Duration::ZERO);
        loop {
            let changed = self.changed.notified();
            let next = self.step(&mut cursor);
            let is_empty = || self.backlog(|backlog| backlog.is_empty());
            if is_empty() && self.hearing.load(SeqCst) == 0 && is_empty() && !self.is_recovering() {
                self.tell_thresholds();
                // Outside a runtime there is no timer.
                return match runtime::Handle::try_current() {
                    Ok(_) => {
                        let flushed =
                            timeout_unless_paused(FLUSH_TIMEOUT, self.store.flush()).await;
                        flushed.unwrap_or(Err(StoreError::Unavailable))
                    }
                    Err(_) => Ok(()),
                };
            }
            if next == Next::Step {
                yield_now().await;
                continue;
            }
            if std::mem::replace(&mut last_ended, self.ended.load(SeqCst)) != last_ended {
                stalled = Duration::ZERO;
            }
            if stalled >= FLUSH_TIMEOUT || runtime::Handle::try_current().is_err() {
                return Err(StoreError::Unavailable);
            }
            let start = Instant::now();
            _ = timeout(RETRY_EVERY, changed).await;
            // Any longer wait was a pause of this process, for which the store is not to blame.
            stalled += start.elapsed().min(RETRY_EVERY);
        }
    }

    fn is_recovering(&self) -> bool {
        self.recovery.round.lock().is_some()
            || self.recovery.is_wanted.load(SeqCst)
            || self.unchecked().is_some()
    }

    /// Takes one bounded step of a round.
    fn recover(self: &Arc<Self>) {
        let (recovery, mut ids) = (&self.recovery, Vec::new());
        let current = &mut *recovery.round.lock();
        let unchecked = self.unchecked();
        let is_outdated = unchecked.is_some()
            && current.as_ref().is_none_or(|round| round.interruptions != unchecked);
        if is_outdated || current.is_none() && recovery.is_wanted.swap(false, SeqCst) {
            if current.as_ref().is_some_and(|round| round.interruptions.is_none()) {
                recovery.is_wanted.store(true, SeqCst);
            }
            ids.extend(self.cache.recent());
            let (mut cursor, enough) = (Some(0), ids.len() + SAMPLE);
            while let Some(at) = cursor.filter(|_| ids.len() < enough) {
                cursor = self.cache.scan(at, &mut ids);
            }
            *current = Some(Round { interruptions: unchecked, cursor });
        }
        let Some(round) = current else { return };
        let merges = self.merges.load(SeqCst);
        match round.cursor.filter(|_| recovery.found_loss.load(SeqCst)) {
            _ if !ids.is_empty() => {}
            Some(cursor) if merges < MAX_MERGES => round.cursor = self.cache.scan(cursor, &mut ids),
            None if merges == 0 && self.hearing.load(SeqCst) == 0 => {
                // A loss may have been found since that was read.
                if round.cursor.is_none() || !recovery.found_loss.load(SeqCst) {
                    round.interruptions.inspect(|&count| recovery.checked.store(count, SeqCst));
                    recovery.found_loss.store(false, SeqCst);
                    *current = None;
                    self.changed.notify_waiters();
                }
                return;
            }
            _ => {}
        }
        ids.into_iter().for_each(|id| self.probe(id, round.interruptions));
    }

    /// Sends a bounded part of the backlog, from `cursor` on.
    fn send_some(self: &Arc<Self>, cursor: &mut Option<Id>) -> Next {
        let (mut failures, is_whole_round) = (0, cursor.is_none());
        for _ in 0..MAX_UNDER_WAY {
            let (next, under_way) =
                self.backlog(|backlog| (backlog.key_after(*cursor), backlog.under_way));
            if failures == MAX_FAILURES {
                return Next::BackOff;
            } else if under_way >= MAX_UNDER_WAY && !self.is_wrapped.load(SeqCst) {
                return Next::Wait;
            }
            *cursor = next;
            let Some(id) = next else {
                return match failures {
                    0 if is_whole_round || self.unsent.load(SeqCst) == 0 => Next::Wait,
                    0 => Next::Step,
                    _ => Next::BackOff,
                };
            };
            self.withdraw(id, |since| since.elapsed() >= PATIENCE);
            self.unchecked().into_iter().for_each(|count| self.probe(id, Some(count)));
            failures = if self.send_key(id) { 0 } else { failures + 1 };
        }
        Next::Step
    }
}

impl Work for Outbox {
    fn step(self: &Arc<Self>, cursor: &mut Option<Id>) -> Next {
        self.recover();
        let next = self.send_some(cursor);
        self.tell_thresholds();
        let (unsent, unanswered) =
            self.backlog(|backlog| (backlog.unsent(), backlog.waiting + backlog.under_way));
        self.gauge.set(unsent as f64);
        let merges = self.merges.load(SeqCst);
        let has_more = self.recovery.found_loss.load(SeqCst)
            && self.recovery.round.lock().as_ref().is_some_and(|it| it.cursor.is_some());
        match next {
            Next::Wait
                if self.is_recovering() && (merges == 0 || has_more && merges < MAX_MERGES) =>
            {
                Next::Step
            }
            Next::Wait if unanswered == 0 => Next::Idle,
            next => next,
        }
    }
}
