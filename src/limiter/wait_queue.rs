//! The requests that wait for a rule's quota: one queue for each key, served in the order of its [`Lines`].
//!
//! Only the front of a queue tries for the quota. A waiter that has booked a turn no longer counts as ahead
//! of the others, but keeps its number, so that it goes back to the front if a block cancels that turn.
//!
//! A turn that has others booked behind it cannot be refunded, and the first in a queue is also the nearest to
//! giving up. So a waiter that leaves passes its turn on, or callers who retry would waste every one.

use std::{
    collections::{BTreeMap, BTreeSet},
    future::poll_fn,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    task::{Poll, Waker},
};

use parking_lot::Mutex;

use super::lines::{Lines, Tenant};
use crate::{
    algorithm::{Kind, OpResult, Params},
    remote::{Call, Payment, RemoteCheck},
    table::Id,
};

/// The most requests that wait for one key, and for one rule.
const MAX_PER_KEY: usize = 10_000;
const MAX_PER_RULE: usize = 100_000;
/// A key's queue may be no longer than this fraction of the rule's free places, so that a few keys cannot
/// take them all.
const FAIR_SHARE: usize = 8;
/// The most waiters that try at once.
const MAX_FRONT: u64 = 128;
/// One in this many of a node's shared slots is offered to the other nodes when it comes free.
const OFFER_EVERY: usize = 8;

/// A key, and whether the queue is that of its priority requests. Those have their own, or they would
/// stand behind requests that may not touch the reserve.
pub(super) type QueueId = (Id, bool);

/// What a request waits for. It can use the turn of another that has the same cost and params.
#[derive(Debug, Clone, Copy)]
pub(super) struct Demand {
    pub cost: u64,
    pub params: Params,
    pub deadline: u64,
    pub tenant: Tenant,
}

/// A charge for a moment that is still to come.
pub(super) struct Turn {
    /// The monotonic time of that moment. While the store is being asked, it is the latest that it can be.
    pub at: u64,
    pub charge: TurnCharge,
}

pub(super) enum TurnCharge {
    /// With no payment, it is in the rule's table.
    Made(OpResult, Option<Payment>),
    Asked(Call, RemoteCheck),
}

impl std::fmt::Debug for Turn {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Turn").field("at", &self.at).finish_non_exhaustive()
    }
}

#[derive(Debug, Default)]
pub(super) struct WaitQueues {
    /// The places in all queues. It changes only under the lock.
    places: AtomicUsize,
    /// The shared slots that have come free while requests waited.
    freed: AtomicUsize,
    queues: Mutex<BTreeMap<QueueId, WaitQueue>>,
}

#[derive(Debug, Default)]
struct WaitQueue {
    /// Those that have no turn yet, by their numbers.
    waiters: BTreeMap<u64, Waiter>,
    lines: Lines,
    /// Those that sleep until their turn.
    booked: BTreeMap<u64, (Waiter, Box<Turn>)>,
    /// Those that have lost their places to other tenants, and have yet to notice.
    evicted: BTreeSet<u64>,
    /// All of these, and those that are between two sleeps.
    places: usize,
    /// The slots that tenants hold. The queue stays while there are any, since it counts them.
    slots: usize,
    next_number: u64,
    /// The front is the first waiter, and these.
    front: BTreeSet<u64>,
    /// The waiter that was last woken as the first.
    first: Option<u64>,
}

#[derive(Debug)]
struct Waiter {
    demand: Demand,
    waker: Option<Waker>,
    /// Whether quota was given back since its last try, or it has been passed a turn.
    nudged: bool,
    is_asleep: bool,
    /// Whether it went to sleep as the first, and so waits for a time or a nudge.
    awaits_retry: bool,
}

impl Waiter {
    fn new(demand: Demand) -> Self {
        Self { demand, waker: None, nudged: false, is_asleep: true, awaits_retry: false }
    }

    fn nudge(&mut self) {
        self.nudged = true;
        self.wake();
    }

    fn wake(&self) {
        self.waker.iter().for_each(Waker::wake_by_ref);
    }
}

impl WaitQueue {
    fn insert(&mut self, number: u64, demand: Demand) {
        let waiter = self.waiters.entry(number).or_insert_with(|| {
            self.lines.insert(demand.tenant, number, demand.cost);
            Waiter::new(demand)
        });
        waiter.is_asleep = true;
        self.wake_first();
    }

    /// Wakes the first waiter if it has just become that. One that was overtaken may have missed a nudge meanwhile.
    fn wake_first(&mut self) {
        let first = self.lines.first();
        if std::mem::replace(&mut self.first, first) != first
            && let Some(waiter) = first.and_then(|first| self.waiters.get_mut(&first))
        {
            waiter.nudged |= waiter.awaits_retry;
            waiter.wake();
        }
    }

    /// Gives `turn` to the first waiter that has none, or else to the one that has the last. Returns the turn that
    /// is left over.
    fn pass_on(&mut self, mut turn: Box<Turn>, from: Demand) -> Option<Box<Turn>> {
        let can_use = |Waiter { demand, is_asleep, .. }: &Waiter| {
            (demand.cost, demand.params) == (from.cost, from.params)
                && demand.deadline >= turn.at
                && *is_asleep
        };
        let heir = self
            .lines
            .in_order()
            .take(MAX_FRONT as usize)
            .find(|number| can_use(&self.waiters[number]));
        if let Some(number) = heir {
            let mut heir = self.serve(number, 1)?;
            heir.nudge();
            self.booked.insert(number, (heir, turn));
            return None;
        }
        let latest = self.booked.values_mut().rev().take(MAX_FRONT as usize);
        let latest = latest.filter(|(waiter, _)| can_use(waiter)).max_by_key(|(_, its)| its.at);
        if let Some((waiter, its)) = latest.filter(|(_, its)| its.at > turn.at) {
            std::mem::swap(its, &mut turn);
            waiter.nudge();
        }
        Some(turn)
    }

    /// Takes out a waiter that has its turn, and lets the first `width` of the rest try.
    fn serve(&mut self, number: u64, width: u64) -> Option<Waiter> {
        let served = self.remove(number, true)?;
        if width > 1 {
            for number in self.lines.in_order().take(width.min(MAX_FRONT) as usize) {
                if self.front.insert(number) {
                    self.waiters[&number].wake();
                }
            }
        }
        Some(served)
    }

    fn remove(&mut self, number: u64, is_served: bool) -> Option<Waiter> {
        let removed = self.waiters.remove(&number)?;
        let Demand { cost, params, tenant, .. } = removed.demand;
        // A slot counts for as long as it is held.
        self.lines.remove(
            tenant,
            number,
            (is_served && params.kind != Kind::Slots).then_some(cost),
        );
        self.front.remove(&number);
        self.wake_first();
        Some(removed)
    }

    /// Makes room for a request of `tenant`, at the cost of the tenant that has most waiters.
    fn evict_for(&mut self, tenant: Tenant) -> Option<()> {
        let number = self.lines.newest_of_longest(tenant)?;
        self.remove(number, false)?.wake();
        self.evicted.insert(number);
        Some(())
    }

    fn is_at_front(&self, number: u64) -> bool {
        self.first == Some(number) || self.front.contains(&number)
    }

    fn is_unused(&self) -> bool {
        self.places == 0 && self.slots == 0
    }
}

impl WaitQueues {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.places.load(SeqCst) == 0
    }

    /// The cost of the waiters that a new request would stand behind, if there are any.
    pub(super) fn cost_ahead(
        &self,
        (id, priority): QueueId,
        tenant: Tenant,
        cost: u64,
    ) -> Option<u64> {
        let queues = self.queues.lock();
        let ahead = queues.range((id, priority)..=(id, true)).map(|(_, queue)| queue);
        ahead.filter_map(|queue| queue.lines.cost_ahead(tenant, cost)).reduce(u64::saturating_add)
    }

    /// Tells the front of the key's queues that quota was given back.
    #[inline]
    pub(super) fn nudge(&self, id: Id) {
        if self.is_empty() {
            return;
        }
        for (_, queue) in self.queues.lock().range_mut((id, false)..=(id, true)) {
            if let Some(first) = queue.first.and_then(|first| queue.waiters.get_mut(&first)) {
                first.nudge();
            }
        }
    }

    /// Whether the slot that has just come free is left for any node to take. A node's own waiters hear of it
    /// first, so otherwise a busy node would keep every slot that it has.
    pub(super) fn offers_slot_to_fleet(&self) -> bool {
        !self.is_empty() && self.freed.fetch_add(1, SeqCst) % OFFER_EVERY == OFFER_EVERY - 1
    }

    /// Counts a slot for `tenant`, until the result is dropped.
    pub(super) fn count_slot(self: &Arc<Self>, id: QueueId, tenant: Tenant) -> TenantSlot {
        let mut queues = self.queues.lock();
        let queue = queues.entry(id).or_default();
        queue.slots += 1;
        queue.lines.count_slot(tenant, true);
        queue.wake_first();
        TenantSlot { queues: self.clone(), id, tenant }
    }

    /// A place at the end of the tenant's line, unless the queue is full and no other tenant has more waiters.
    pub(super) fn join(self: &Arc<Self>, id: QueueId, demand: Demand) -> Option<Place> {
        let mut queues = self.queues.lock();
        let taken = queues.get(&id).map_or(0, |queue| queue.places - queue.evicted.len());
        let free = MAX_PER_RULE.saturating_sub(self.places.load(SeqCst));
        if taken >= MAX_PER_KEY.min(free.div_ceil(FAIR_SHARE)) {
            queues.get_mut(&id)?.evict_for(demand.tenant)?;
        }
        self.places.fetch_add(1, SeqCst);
        let queue = queues.entry(id).or_default();
        let number = queue.next_number;
        (queue.next_number, queue.places) = (number + 1, queue.places + 1);
        queue.insert(number, demand);
        Some(Place { queues: self.clone(), id, number, demand })
    }
}

/// A slot that a tenant holds.
#[derive(Debug)]
pub(super) struct TenantSlot {
    queues: Arc<WaitQueues>,
    id: QueueId,
    tenant: Tenant,
}

impl Drop for TenantSlot {
    fn drop(&mut self) {
        let mut queues = self.queues.queues.lock();
        let Some(queue) = queues.get_mut(&self.id) else { return };
        queue.slots -= 1;
        queue.lines.count_slot(self.tenant, false);
        queue.wake_first();
        if queue.is_unused() {
            queues.remove(&self.id);
        }
    }
}

/// One request's place in a queue. Dropping it lets the rest move up.
#[derive(Debug)]
pub(super) struct Place {
    queues: Arc<WaitQueues>,
    id: QueueId,
    number: u64,
    demand: Demand,
}

impl Place {
    fn queue<R>(&self, edit: impl FnOnce(&mut WaitQueue) -> R) -> R {
        edit(self.queues.queues.lock().entry(self.id).or_default())
    }

    /// Makes way, because this request has its turn. The next `width` waiters may try at once, which
    /// keeps a store's round trip from limiting the rate.
    pub(super) fn make_way(&self, width: u64) {
        self.queue(|queue| queue.serve(self.number, width));
    }

    /// Makes way, and leaves the request's turn with the queue while it sleeps.
    pub(super) fn book(&self, turn: Box<Turn>, width: u64) {
        self.queue(|queue| {
            queue.serve(self.number, width);
            queue.booked.insert(self.number, (Waiter::new(self.demand), turn));
        });
    }

    /// Ends a sleep, and returns the turn that the request now has. That may not be the one that it booked.
    pub(super) fn wake_up(&self) -> Option<Box<Turn>> {
        self.queue(|queue| {
            queue
                .waiters
                .entry(self.number)
                .and_modify(|waiter| (waiter.is_asleep, waiter.awaits_retry) = (false, false));
            queue.booked.remove(&self.number).map(|(_, turn)| turn)
        })
    }

    /// Offers `turn` to the others. The caller gives back the one that is returned.
    pub(super) fn pass_on(&self, turn: Box<Turn>) -> Option<Box<Turn>> {
        self.queue(|queue| queue.pass_on(turn, self.demand))
    }

    /// Stands in the queue again after a refusal, and returns whether it is the first there.
    pub(super) fn step_back(&self) -> bool {
        self.queue(|queue| {
            if queue.evicted.contains(&self.number) {
                return false;
            }
            queue.insert(self.number, self.demand);
            queue.front.split_off(&self.number);
            let is_first = queue.first == Some(self.number);
            queue.waiters.entry(self.number).and_modify(|waiter| waiter.awaits_retry = is_first);
            is_first
        })
    }

    /// Whether it has lost its place to another tenant.
    pub(super) fn is_evicted(&self) -> bool {
        self.queue(|queue| queue.evicted.contains(&self.number))
    }

    /// Ends when this request may try, or has been passed a turn.
    pub(super) async fn at_front(&self) {
        self.until(|queue| queue.is_at_front(self.number)).await;
    }

    /// Ends when quota has been given back, or the request has been passed a turn.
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
                if let Some((waiter, _)) = queue.booked.get_mut(&self.number) {
                    waiter.waker = Some(cx.waker().clone());
                    return if waiter.nudged { Poll::Ready(()) } else { Poll::Pending };
                }
                if happened(queue) || queue.evicted.contains(&self.number) {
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
        queue.remove(self.number, false);
        queue.evicted.remove(&self.number);
        queue.places -= 1;
        if queue.is_unused() {
            queues.remove(&self.id);
        }
    }
}
