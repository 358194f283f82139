//! Those who wait: a bound on their number, and a line for each key whose turns cannot be booked.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use ahash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedMutexGuard};

use super::{
    check::Check,
    limit::{Limit, Standing},
};
use crate::{algorithm::Kind, store::local::Id};

/// The most requests that wait on one rule of one node.
const MAX_WAITERS: usize = 10_000;

#[derive(Debug, Default)]
pub(super) struct Lines {
    waiters: AtomicUsize,
    /// Each line, and how many stand in it. Priority requests have their own, or they would stand
    /// behind those that may not touch the reserve.
    lines: Mutex<HashMap<(Id, bool), (Line, usize)>>,
}

#[derive(Debug, Clone, Default)]
struct Line {
    /// Tokio's mutex is first come, first served, and only its holder tries for the quota.
    front: Arc<tokio::sync::Mutex<()>>,
    freed: Arc<Notify>,
}

impl Lines {
    pub(super) fn has_line(&self, id: Id) -> bool {
        self.waiters.load(SeqCst) > 0 && {
            let lines = self.lines.lock();
            lines.contains_key(&(id, true)) || lines.contains_key(&(id, false))
        }
    }

    /// Tells the first in the key's lines that something was given back.
    #[inline]
    pub(super) fn wake(&self, id: Id) {
        if self.waiters.load(SeqCst) > 0 {
            let lines = self.lines.lock();
            let both = [true, false].map(|priority| lines.get(&(id, priority)));
            both.into_iter().flatten().for_each(|(line, _)| line.freed.notify_one());
        }
    }
}

/// One of a rule's waiters, for as long as it lives.
pub(crate) struct Waiter(Arc<Standing>);

impl Waiter {
    pub(super) fn new(standing: &Arc<Standing>) -> Option<Self> {
        let before = standing.lines.waiters.fetch_add(1, SeqCst);
        Some(Self(standing.clone())).filter(|_| before < MAX_WAITERS)
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        self.0.lines.waiters.fetch_sub(1, SeqCst);
    }
}

pub(super) struct Place {
    limit: Arc<Limit>,
    id: (Id, bool),
    line: Line,
    since: u64,
    _front: Option<OwnedMutexGuard<()>>,
    _waiter: Waiter,
}

impl Place {
    pub(super) fn join(check: &Check<'_>) -> Option<Self> {
        let limit = Arc::clone(&check.limit);
        let _waiter = Waiter::new(&limit.standing)?;
        let id = (check.id, check.priority);
        let line = {
            let mut lines = limit.standing.lines.lines.lock();
            let (line, standing) = lines.entry(id).or_default();
            *standing += 1;
            line.clone()
        };
        Some(Self { id, line, since: limit.clock.now(), limit, _front: None, _waiter })
    }

    pub(super) fn is_for(&self, check: &Check<'_>) -> bool {
        self.id.0 == check.id
    }

    pub(super) async fn reach_the_front(&mut self) {
        self._front = Some(self.line.front.clone().lock_owned().await);
    }

    pub(super) async fn freed(&self) {
        self.line.freed.notified().await;
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let Limit { standing, reporter, clock, .. } = &*self.limit;
        if standing.space.kind == Kind::Slots {
            reporter.slot_awaited(clock.now().saturating_sub(self.since));
        }
        let mut lines = standing.lines.lines.lock();
        if let Some((_, standing)) = lines.get_mut(&self.id) {
            *standing -= 1;
            if *standing == 0 {
                lines.remove(&self.id);
            }
        }
    }
}
