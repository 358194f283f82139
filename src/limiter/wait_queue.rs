//! The requests that wait for a rule's quota: one queue for each key, served in order of arrival.
//!
//! Only the front of a queue tries for the quota. A waiter that has booked a turn no longer counts as ahead
//! of the others, but keeps its number, so that it goes back to the front if a block cancels that turn.

use std::{
    collections::BTreeMap,
    future::poll_fn,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    task::{Poll, Waker},
};

use parking_lot::Mutex;

use crate::table::Id;

/// The most requests that wait for one key, and for one rule.
const MAX_PER_KEY: usize = 10_000;
const MAX_PER_RULE: usize = 100_000;
/// A key's queue may be no longer than this fraction of the rule's free places, so that a few keys cannot
/// take them all.
const FAIR_SHARE: usize = 8;
/// The most waiters that try at once.
const MAX_FRONT: u64 = 128;

/// A key, and whether the queue is that of its priority requests. Those have their own, or they would
/// stand behind requests that may not touch the reserve.
pub(super) type QueueId = (Id, bool);

#[derive(Debug, Default)]
pub(super) struct WaitQueues {
    /// The places in all queues. It changes only under the lock.
    places: AtomicUsize,
    queues: Mutex<BTreeMap<QueueId, WaitQueue>>,
}

#[derive(Debug, Default)]
struct WaitQueue {
    /// Those that have no turn yet, by their numbers.
    waiters: BTreeMap<u64, Waiter>,
    /// What they cost together.
    cost: u64,
    /// The same waiters, and those that have booked a turn.
    places: usize,
    next_number: u64,
    /// The front is the first waiter, and all whose numbers are below this.
    front_end: u64,
}

#[derive(Debug, Default)]
struct Waiter {
    cost: u64,
    waker: Option<Waker>,
    /// Whether quota was given back since its last try.
    nudged: bool,
}

impl WaitQueue {
    fn insert(&mut self, number: u64, cost: u64) {
        self.waiters.entry(number).or_insert_with(|| {
            self.cost = self.cost.wrapping_add(cost);
            Waiter { cost, ..Waiter::default() }
        });
    }

    /// Takes a waiter out, and lets the first `width` of the rest try.
    fn remove(&mut self, number: u64, width: u64) {
        let Some(waiter) = self.waiters.remove(&number) else { return };
        self.cost = self.cost.wrapping_sub(waiter.cost);
        let front_end = self.front_end;
        for (index, (&number, waiter)) in
            self.waiters.iter_mut().take(width.clamp(1, MAX_FRONT) as usize).enumerate()
        {
            if index > 0 {
                self.front_end = self.front_end.max(number + 1);
            }
            if number >= front_end {
                waiter.waker.iter().for_each(Waker::wake_by_ref);
            }
        }
    }

    fn is_at_front(&self, number: u64) -> bool {
        number < self.front_end || self.waiters.keys().next() == Some(&number)
    }
}

impl WaitQueues {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.places.load(SeqCst) == 0
    }

    /// The cost of the waiters that a new request would stand behind, if there are any.
    pub(super) fn cost_ahead(&self, (id, priority): QueueId) -> Option<u64> {
        let queues = self.queues.lock();
        let ahead = queues.range((id, priority)..=(id, true)).map(|(_, queue)| queue);
        ahead
            .filter(|queue| !queue.waiters.is_empty())
            .map(|queue| queue.cost)
            .reduce(u64::saturating_add)
    }

    /// Tells the front of the key's queues that quota was given back.
    #[inline]
    pub(super) fn nudge(&self, id: Id) {
        if self.is_empty() {
            return;
        }
        for (_, queue) in self.queues.lock().range_mut((id, false)..=(id, true)) {
            if let Some(first) = queue.waiters.values_mut().next() {
                first.nudged = true;
                first.waker.iter().for_each(Waker::wake_by_ref);
            }
        }
    }

    /// A place at the end of a queue, unless that is full.
    pub(super) fn join(self: &Arc<Self>, id: QueueId, cost: u64) -> Option<Place> {
        let mut queues = self.queues.lock();
        let taken = queues.get(&id).map_or(0, |queue| queue.places);
        let free = MAX_PER_RULE - self.places.load(SeqCst);
        if taken >= MAX_PER_KEY.min(free.div_ceil(FAIR_SHARE)) {
            return None;
        }
        self.places.fetch_add(1, SeqCst);
        let queue = queues.entry(id).or_default();
        let number = queue.next_number;
        (queue.next_number, queue.places) = (number + 1, queue.places + 1);
        queue.insert(number, cost);
        Some(Place { queues: self.clone(), id, number, cost })
    }
}

/// One request's place in a queue. Dropping it lets the rest move up.
#[derive(Debug)]
pub(super) struct Place {
    queues: Arc<WaitQueues>,
    id: QueueId,
    number: u64,
    cost: u64,
}

impl Place {
    fn queue<R>(&self, edit: impl FnOnce(&mut WaitQueue) -> R) -> R {
        edit(self.queues.queues.lock().entry(self.id).or_default())
    }

    /// Makes way, because this request has its turn. The next `width` waiters may try at once, which
    /// keeps a store's round trip from limiting the rate.
    pub(super) fn make_way(&self, width: u64) {
        self.queue(|queue| queue.remove(self.number, width));
    }

    /// Stands in the queue again after a refusal, and returns whether it is the first there.
    pub(super) fn step_back(&self) -> bool {
        self.queue(|queue| {
            queue.insert(self.number, self.cost);
            queue.front_end = queue.front_end.min(self.number);
            queue.is_at_front(self.number)
        })
    }

    /// Ends when this request may try.
    pub(super) async fn at_front(&self) {
        self.until(|queue| queue.is_at_front(self.number)).await;
    }

    /// Ends when quota has been given back.
    pub(super) async fn nudged(&self) {
        self.until(|queue| {
            queue
                .waiters
                .get_mut(&self.number)
                .is_some_and(|waiter| std::mem::take(&mut waiter.nudged))
        })
        .await;
    }

    async fn until(&self, happened: impl Fn(&mut WaitQueue) -> bool) {
        poll_fn(|cx| {
            self.queue(|queue| {
                if happened(queue) {
                    return Poll::Ready(());
                }
                if let Some(waiter) = queue.waiters.get_mut(&self.number) {
                    waiter.waker = Some(cx.waker().clone());
                }
                Poll::Pending
            })
        })
        .await;
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut queues = self.queues.queues.lock();
        self.queues.places.fetch_sub(1, SeqCst);
        let Some(queue) = queues.get_mut(&self.id) else { return };
        queue.remove(self.number, 1);
        queue.places -= 1;
        if queue.places == 0 {
            queues.remove(&self.id);
        }
    }
}
