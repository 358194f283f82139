//! The stripes of one table, and the upkeep that spans them: the cap and the sweep.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use parking_lot::Mutex;

use super::{
    cell::{Cell, Class, Tag},
    id::Id,
    prefetch::{MapAddress, prefetch},
    stripe::Stripe,
};
use crate::{
    clock::{MILLISECOND, SECOND},
    telemetry::{self, Counter, Gauge, Throttle},
};

/// The default cap on one rule's keys.
pub(crate) const MAX_KEYS: usize = 1_000_000;
/// One step of the sweep is owed for each of these that passes, up to `BACKLOG`.
const SWEEP_EVERY: u64 = 5 * MILLISECOND;
const BACKLOG: u64 = 20 * SECOND;
/// The places that one step of the sweep looks at.
const SWEEP_STEP: usize = 1_024;
/// The time for which the sweep rests after a round.
const REST: u64 = SECOND;
/// A table of at most this weight has little memory to give back, so its sweep rests for longer.
/// Otherwise every request to a quiet server would take a step.
const SMALL: usize = 4_096;
const SMALL_REST: u64 = 30 * SECOND;
/// About how many entries one step of a scan visits.
const SCAN_STEP: usize = 512;
/// The number of [positions](Tag::position) in a stripe.
const POSITIONS: u64 = 1 << 16;
/// Eviction takes this many samples before it will drop a key that was refused, and as many again
/// before it will drop one that is blocked.
const SAMPLES_A_CLASS: usize = 4;
/// The least time between two warnings that blocks are being dropped.
const BLOCK_WARNING_EVERY: u64 = 60 * SECOND;

/// Keeps what two threads write off each other's cache lines.
#[derive(Debug, Default)]
#[repr(align(128))]
struct CachePadded<T>(T);

#[derive(Debug)]
struct LazyStripe<C: Cell> {
    /// Made at first use, so that a rule with few keys takes little room.
    made: OnceLock<Box<CachePadded<Mutex<Stripe<C>>>>>,
    map: MapAddress,
}

impl<C: Cell> LazyStripe<C> {
    fn new() -> Self {
        Self { made: OnceLock::new(), map: MapAddress::default() }
    }

    #[inline(always)]
    fn get(&self) -> Option<&CachePadded<Mutex<Stripe<C>>>> {
        self.made.get().map(|stripe| &**stripe)
    }
}

#[derive(Debug)]
pub(crate) struct Stripes<C: Cell> {
    /// Made at first use, so that a rule which sees no traffic takes no room.
    stripes: OnceLock<Box<[LazyStripe<C>]>>,
    cap: AtomicUsize,

    next_sweep: AtomicU64,
    /// The number of the stripe that the sweep has reached.
    sweeping: AtomicUsize,
    /// When the sweep last finished a round; `u64::MAX` during one.
    resting_since: AtomicU64,
    /// The sum of the keys' weights. It changes only under the lock of the stripe that changed.
    weight: CachePadded<AtomicUsize>,
    rule: Arc<str>,
    warning: Throttle,
    keys: Gauge,
    keys_max: Gauge,
    evicted: Counter,
}

impl<C: Cell> Stripes<C> {
    pub(crate) fn new(rule: &Arc<str>) -> Self {
        Self {
            stripes: OnceLock::new(),
            cap: MAX_KEYS.into(),

            next_sweep: 0.into(),
            sweeping: 0.into(),
            resting_since: u64::MAX.into(),
            weight: CachePadded::default(),
            rule: rule.clone(),
            warning: Throttle::default(),
            keys: Gauge::of_rule(telemetry::KEYS, rule),
            keys_max: Gauge::of_rule(telemetry::KEYS_MAX, rule),
            evicted: Counter::of_rule(telemetry::KEYS_EVICTED, rule),
        }
    }

    pub(crate) fn set_cap(&self, cap: usize) {
        self.cap.store(cap, Relaxed);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.weight.0.load(Relaxed) == 0
    }

    /// Runs `edit` on the key's stripe. It returns its output, and the weight that the stripe gained.
    #[inline(always)]
    pub(crate) fn edit<R>(
        &self,
        id: Id,
        now: u64,
        edit: impl FnOnce(&mut Stripe<C>) -> (R, isize),
    ) -> R {
        let mut stripe = self.stripe(id).lock();
        let (output, gained) = edit(&mut stripe);
        if gained != 0 {
            self.weight.0.fetch_add(gained as usize, Relaxed);
            self.lazy_stripe(id).map.note(&stripe.cells);
        }
        drop(stripe);
        if gained > 0 {
            self.evict_to_cap(id, now);
        }
        let due = self.next_sweep.load(Relaxed);
        // The sweep is due, or so far off that the wall clock must have been set back.
        if due.wrapping_sub(now).wrapping_sub(1) > BACKLOG {
            self.sweep_as_due(due, now);
        }
        output
    }

    /// Runs `run` on the key's cell, if it has one. That must leave its weight as it is.
    #[inline]
    pub(crate) fn with<R>(&self, id: Id, run: impl FnOnce(&mut C, &C::Shared) -> R) -> Option<R> {
        let mut stripe = self.stripe(id).lock();
        let (cell, shared) = stripe.find(Tag::of(id));
        Some(run(cell?, shared))
    }

    pub(crate) fn remove(&self, id: Id) {
        self.weight.0.fetch_sub(self.stripe(id).lock().remove(Tag::of(id)), Relaxed);
    }

    /// Shows `visit` some hundreds of the cells. Starts at cursor 0, and returns the next cursor until the end.
    ///
    /// A cursor counts positions through all the stripes. A key's position depends only on its hash, so
    /// it is visited once however its stripe changes between the steps.
    pub(crate) fn scan(&self, cursor: u64, visit: impl FnMut(&C)) -> Option<u64> {
        let (number, start) = (cursor / POSITIONS, cursor % POSITIONS);
        let mut end = POSITIONS;
        if let Some(stripe) = self.stripes.get()?.get(number as usize)?.get() {
            let stripe = stripe.0.lock();
            let steps = stripe.len().div_ceil(SCAN_STEP).max(1) as u64;
            end = end.min(start + POSITIONS.div_ceil(steps));
            stripe.visit(start as u32..end as u32, visit);
        }
        Some(number * POSITIONS + end)
    }

    /// Sweeps every stripe, and says whether no key is left.
    pub(crate) fn purge(&self, now: u64) -> bool {
        for stripe in self.stripes.get().into_iter().flatten().filter_map(LazyStripe::get) {
            let mut stripe = stripe.0.lock();
            self.weight.0.fetch_sub(stripe.sweep(now, usize::MAX).freed, Relaxed);
        }
        self.publish_unused()
    }

    /// Takes one step of the sweep, and says whether no key is left.
    pub(crate) fn sweep_step(&self, now: u64) -> bool {
        self.sweep(now);
        self.publish_unused()
    }

    /// Sets the gauges of a table that has no traffic, and says whether it is empty.
    fn publish_unused(&self) -> bool {
        let weight = self.weight.0.load(Relaxed);
        self.keys.set(weight as f64);
        if weight == 0 {
            self.keys_max.set(0.0);
        }
        weight == 0
    }

    #[inline(always)]
    fn stripes(&self) -> &[LazyStripe<C>] {
        self.stripes.get_or_init(|| {
            // Enough for threads to miss each other, and for one stripe's growth to be a short pause.
            let cap = self.cap.load(Relaxed);
            let count = (cap / 1_024).min(128).max(cap / 8_192).clamp(1, 1 << 16);
            (0..count.next_power_of_two()).map(|_| LazyStripe::new()).collect()
        })
    }

    #[inline(always)]
    fn lazy_stripe(&self, id: Id) -> &LazyStripe<C> {
        let stripes = self.stripes();
        &stripes[(id.0 >> 48) as usize & (stripes.len() - 1)]
    }

    #[inline(always)]
    fn stripe(&self, id: Id) -> &Mutex<Stripe<C>> {
        &self.lazy_stripe(id).made.get_or_init(|| Box::new(CachePadded(Stripe::new().into()))).0
    }

    /// Starts to load what an [`edit`](Self::edit) of this key will read.
    #[inline(always)]
    pub(crate) fn prefetch(&self, id: Id) {
        let lazy = self.lazy_stripe(id);
        if let Some(stripe) = lazy.get() {
            lazy.map.prefetch::<C>(Tag::of(id).hash());
            prefetch(std::ptr::from_ref(stripe).addr());
            prefetch(std::ptr::from_ref(stripe).addr() + 64);
        }
    }

    fn is_over_cap(&self) -> bool {
        self.weight.0.load(Relaxed) > self.cap.load(Relaxed)
    }

    /// Evicts down to the cap, in a bounded number of steps. The key `spare`, which has just grown, stays.
    #[inline(never)]
    fn evict_to_cap(&self, spare: Id, now: u64) {
        if !self.is_over_cap() {
            return;
        }
        let stripes = self.stripes();
        let first = fastrand::usize(..stripes.len());
        let others = (first..first + 2 * stripes.len().min(128))
            .filter_map(|turn| Some(&stripes[turn % stripes.len()].get()?.0));
        // The stripe that grew goes first. Otherwise stripes drift in size under a long flood, until one
        // has only refused keys left to give.
        let own = self.stripe(spare);
        let turns = std::iter::once(own).chain(others).chain([own; 2 * SAMPLES_A_CLASS]);
        let mut in_vain = 0;
        for stripe in turns.take_while(|_| self.is_over_cap()) {
            let highest = match in_vain / SAMPLES_A_CLASS {
                0 => Class::NeverRefused,
                1 => Class::Refused,
                _ => Class::Blocked,
            };
            let mut stripe = stripe.lock();
            let evicted = stripe.evict(Tag::of(spare), highest, now);
            in_vain += usize::from(evicted.is_none());
            let Some((class, weight)) = evicted else { continue };
            self.weight.0.fetch_sub(weight, Relaxed);
            drop(stripe);
            self.evicted.count((class != Class::Idle).into());
            if class == Class::Blocked {
                self.warn_of_dropped_block(now);
            }
        }
    }

    fn warn_of_dropped_block(&self, now: u64) {
        if self.warning.allows(now, BLOCK_WARNING_EVERY) {
            tracing::warn!(
                rule = &*self.rule,
                max_keys = self.cap.load(Relaxed),
                "blocked keys fill the rule's cap, so blocks are dropped early; raise max_keys"
            );
        }
    }

    /// Takes the step of the sweep that was `due`, unless another thread has.
    #[cold]
    fn sweep_as_due(&self, due: u64, now: u64) {
        let rested = now.checked_sub(self.resting_since.load(Relaxed));
        let rest = if self.weight.0.load(Relaxed) <= SMALL { SMALL_REST } else { REST };
        let rests = rested.is_some_and(|time| time < rest);
        let at = if due == 0 || rests { now } else { due.clamp(now.saturating_sub(BACKLOG), now) };
        if self.next_sweep.compare_exchange(due, at + SWEEP_EVERY, Relaxed, Relaxed).is_err() {
            return;
        }
        if !rests && self.sweep(now) > SWEEP_STEP / 8 {
            // Many keys have expired, so the next request takes another step.
            self.next_sweep.store(at.max(1), Relaxed);
            self.resting_since.store(u64::MAX, Relaxed);
        }
        self.keys.set(self.weight.0.load(Relaxed) as f64);
        self.keys_max.set(self.cap.load(Relaxed) as f64);
    }

    /// Drops what has expired among the next `SWEEP_STEP` places, and returns its weight.
    fn sweep(&self, now: u64) -> usize {
        let Some(stripes) = self.stripes.get() else { return 0 };
        let (mut number, mut budget, mut freed) = (self.sweeping.load(Relaxed), SWEEP_STEP, 0);
        while budget > 0 && number < stripes.len() {
            let Some(stripe) = stripes[number].get() else {
                (number, budget) = (number + 1, budget - 1);
                continue;
            };
            let mut stripe = stripe.0.lock();
            let swept = stripe.sweep(now, budget);
            self.weight.0.fetch_sub(swept.freed, Relaxed);
            number += usize::from(swept.finished);
            freed += swept.freed;
            // Taking a lock costs about as much as looking at 16 places.
            budget = budget.saturating_sub(swept.looked_at.max(16));
        }
        self.sweeping.store(number % stripes.len(), Relaxed);
        self.resting_since.store(if number == stripes.len() { now } else { u64::MAX }, Relaxed);
        freed
    }
}
