//! Sends one rule's settlements to its store, in order for each key.

use std::{
    fmt,
    hash::BuildHasher,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst},
    },
};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use super::{
    backlog::Backlog,
    doubts::{Doubts, Miscount},
    settlement::Settlement,
    task::Task,
};
use crate::{
    algorithm::{Action, Operation, Params},
    clock::{Clock, SECOND},
    key::Key,
    remote::cache::{Cache, Head},
    store::{Charge, Namespace, Outcome, Progress, Store, StoreStatus, Target},
    table::Id,
    telemetry::{self, Gauge},
    usage::{Threshold, Thresholds},
};

pub(crate) struct Outbox {
    pub store: Arc<dyn Store>,
    /// The store's status. Behind a wrapper that hides it, this is a default that never changes.
    pub status: StoreStatus,
    pub clock: Clock,
    pub(in crate::remote) cache: Cache,
    pub(super) namespace: Arc<Namespace>,
    pub(super) this: Weak<Self>,
    pub(super) reveal_key: AtomicBool,
    /// The rule's own quota, under which a merge is sent.
    params: Mutex<Params>,
    pub(super) thresholds: Mutex<Option<Thresholds>>,
    /// The thresholds that this node is to tell. A reply is heard inside the store's own code, where no hook may run.
    pub(super) won: Mutex<Vec<Threshold>>,
    /// This outbox's name in receipts.
    sender: u64,
    backlog: Mutex<Backlog>,
    /// The backlog's numbers, to read without its lock. `unsent` also counts a settlement that is being handed over.
    pub(super) unsent: AtomicUsize,
    pub(super) merges: AtomicUsize,
    /// Held while a key's settlements leave the backlog, so that nothing of that key overtakes them.
    sending: Mutex<()>,
    /// Whether a store that wraps another has ever delayed passing a settlement on.
    pub(super) is_wrapped: AtomicBool,
    /// Counts the times that the node knew more than the store: it admitted a request alone, or found a loss.
    pub(in crate::remote) divergences: AtomicU64,
    /// The number of [`Owed`] guards that are alive, for all of the rule's keys.
    owed: AtomicUsize,
    pub(super) recovery: Recovery,
    /// Counts the settlements that have ended, which is how a flush sees that the store takes them.
    pub(super) ended: AtomicU64,
    /// The settlements whose replies are being taken in.
    pub(super) hearing: AtomicUsize,
    /// Wakes a flush.
    pub(super) changed: Notify,
    pub(super) task: Arc<Task>,
    pub(super) doubts: Doubts,
    pub(super) gauge: Gauge,
}

/// How far the cache has been checked against a store that may have lost data.
#[derive(Debug, Default)]
pub(super) struct Recovery {
    /// The store's count of interruptions as of the last round that was finished.
    pub checked: AtomicU64,
    /// Whether a flush has asked for a round.
    pub is_wanted: AtomicBool,
    /// Whether a probe has added anything to the store.
    pub found_loss: AtomicBool,
    pub round: Mutex<Option<Round>>,
}

#[derive(Debug)]
pub(super) struct Round {
    /// The count of interruptions that it answers. `None` for a flush's round, which leaves short limits alone.
    pub interruptions: Option<u64>,
    /// Where the cache's keys that have not been sent begin.
    pub cursor: Option<u64>,
}

/// While this lives, a key's cached usage includes a request that the store may not have counted, and a flush waits.
#[derive(Debug)]
pub(crate) struct Owed(Arc<Outbox>, Id);

impl Outbox {
    pub(crate) fn new(store: Arc<dyn Store>, namespace: Arc<Namespace>, clock: Clock) -> Arc<Self> {
        let status = store.status().unwrap_or_default();
        Arc::new_cyclic(|this| Self {
            cache: Cache::new(&namespace.rule, namespace.kind, clock.clone()),
            this: this.clone(),
            reveal_key: false.into(),
            params: Params::new(namespace.kind, 0, 0).into(),
            thresholds: Mutex::default(),
            won: Mutex::default(),
            // The thread's own generator may be seeded alike in each process.
            sender: std::hash::RandomState::new().hash_one(std::process::id()),
            backlog: Mutex::default(),
            unsent: 0.into(),
            merges: 0.into(),
            sending: Mutex::default(),
            is_wrapped: false.into(),
            divergences: 0.into(),
            owed: 0.into(),
            recovery: Recovery { checked: status.interruptions().into(), ..Recovery::default() },
            ended: 0.into(),
            hearing: 0.into(),
            changed: Notify::new(),
            task: Arc::default(),
            doubts: Doubts::new(namespace.rule.clone()),
            gauge: Gauge::of_rule(telemetry::UNSENT, &namespace.rule),
            store,
            status,
            clock,
            namespace,
        })
    }

    /// Puts a limit's settings in force.
    pub(in crate::remote) fn configure(
        &self,
        params: Params,
        max_keys: usize,
        reveal_key: bool,
        thresholds: Option<Thresholds>,
    ) {
        *self.thresholds.lock() = thresholds;
        *self.params.lock() = params;
        self.cache.set_cap(max_keys);
        self.reveal_key.store(reveal_key, SeqCst);
    }

    pub(super) fn params(&self) -> Params {
        *self.params.lock()
    }

    /// Notes that the rule has counted under another algorithm since it last used this outbox.
    pub(crate) fn resume(&self) {
        self.cache.forget_imports();
    }

    /// Drops all that has expired, and says whether nothing is left to remember or to send.
    pub(crate) fn purge(&self) -> bool {
        self.cache.purge() && self.backlog.lock().is_empty()
    }

    /// Drops a bounded part of what has expired, and says whether the cache is empty.
    pub(crate) fn sweep_step(&self) -> bool {
        self.cache.sweep_step()
    }

    /// Runs `edit` on the backlog. It must not touch the cache, whose lock is taken first.
    pub(super) fn backlog<R>(&self, edit: impl FnOnce(&mut Backlog) -> R) -> R {
        let mut backlog = self.backlog.lock();
        let before = backlog.waiting;
        let output = edit(&mut backlog);
        self.unsent.fetch_add(backlog.waiting.wrapping_sub(before), SeqCst);
        self.merges.store(backlog.merges, SeqCst);
        output
    }

    /// `operation` on `target`, as the store takes it.
    #[inline]
    pub(in crate::remote) fn charge(
        self: &Arc<Self>,
        target: Target,
        operation: Operation,
    ) -> Charge {
        Charge::new(self.clone(), self.progress(target, operation))
    }

    #[inline]
    fn progress(&self, target: Target, operation: Operation) -> Progress {
        let looks_back = operation.params.keeps_ledger && !self.cache.has_imported(target.id);
        let mut progress = Progress::new(target, operation);
        (progress.looks_back, progress.interruptions) =
            (looks_back.into(), self.status.interruptions());
        progress
    }

    /// The count of divergences, unless a request that the node has admitted alone has yet to be written back. A call
    /// may go by the store's answer alone if it began with a count here, and the count has not moved since.
    #[inline]
    pub(in crate::remote) fn divergences_unless_owed(&self) -> Option<u64> {
        Some(self.divergences.load(SeqCst)).filter(|_| self.owed.load(SeqCst) == 0)
    }

    pub(in crate::remote) fn owe(self: &Arc<Self>, target: &Target) -> Owed {
        self.owed.fetch_add(1, SeqCst);
        self.backlog(|backlog| backlog.add_unresolved(target));
        Owed(self.clone(), target.id)
    }

    /// Sends a settlement now, or keeps it until the store takes it.
    pub(in crate::remote) fn send(self: &Arc<Self>, target: &Target, settlement: Settlement) {
        self.probe_if_unchecked(target.id);
        self.add(target, settlement);
        self.send_key(target.id);
    }

    /// Keeps a settlement for the background task. It does not call the store, so a store's own code may use it.
    pub(in crate::remote) fn keep(self: &Arc<Self>, target: &Target, settlement: Settlement) {
        self.add(target, settlement);
        self.task.send_now.notify_one();
    }

    fn add(self: &Arc<Self>, target: &Target, settlement: Settlement) {
        let miscount = settlement.miscount();
        if !self.backlog(|backlog| backlog.add(target, settlement)) {
            self.give_up(target, miscount, "backlog_full");
        }
        self.start_task();
    }

    /// Sends what the store must know before it decides a check of this key. False if it could not be told.
    #[inline]
    pub(in crate::remote) fn catch_up(self: &Arc<Self>, id: Id) -> bool {
        self.probe_if_unchecked(id);
        self.unsent.load(SeqCst) == 0
            || self.send_key(id)
            || !self.backlog.lock().holds_back_checks(id)
    }

    /// The store's count of interruptions, unless the cache has been checked since the latest.
    #[inline]
    pub(super) fn unchecked(&self) -> Option<u64> {
        Some(self.status.interruptions())
            .filter(|&count| count != self.recovery.checked.load(SeqCst))
    }

    #[inline]
    fn probe_if_unchecked(self: &Arc<Self>, id: Id) {
        if let count @ Some(_) = self.unchecked() {
            self.probe(id, count);
        }
    }

    /// Queues a merge of a cached key, unless that has been done since this count of `interruptions`. Without a count,
    /// it is done for any key that has a ledger.
    pub(super) fn probe(self: &Arc<Self>, id: Id, interruptions: Option<u64>) {
        let is_due = |head: Head| {
            let has_answer = u64::from(head.keep_until) * SECOND > self.clock.now();
            has_answer
                && interruptions.map_or(head.has_ledger, |count| head.interruptions != count as u8)
        };
        let target = self.cache.edit_if(id, is_due, |entry| {
            entry.head.interruptions =
                interruptions.map_or(entry.head.interruptions, |count| count as u8);
            Some(Target { key: Key::unpack(&entry.key)?, shard: entry.shard, id })
        });
        if let Some(Some(target)) = target {
            let mut merge = self.merge();
            merge.is_probe = true;
            self.add(&target, merge);
        }
    }

    /// A merge. It takes what the cache knows when it is sent.
    pub(super) fn merge(&self) -> Settlement {
        Settlement::new(Operation::new(self.params(), Action::Merge, 0), self.clock.read())
    }

    /// Sends the key's settlements in order. False if the store did not take them all.
    pub(super) fn send_key(self: &Arc<Self>, id: Id) -> bool {
        let _sending = self.sending.lock();
        loop {
            self.unsent.fetch_add(1, SeqCst);
            let next =
                self.backlog(|backlog| backlog.start_next(id, self.sender, self.clock.now()));
            let is_taken = next.map(|(target, mut operation, mut settling)| {
                if operation.action == Action::Merge {
                    let answer = self.cache.peek(id, |entry| entry.last_answer.clone()).flatten();
                    operation.params =
                        answer.as_ref().map_or(operation.params, |it| it.params(operation.params));
                    operation.params.keeps_ledger = false;
                    settling.known =
                        Some(answer.unwrap_or_default().into_known(operation.params.kind));
                }
                let (number, mut progress) = (settling.number, self.progress(target, operation));
                progress.settling = Some(Box::new(settling));
                self.hand_over(Charge::new(self.clone(), progress), number)
            });
            self.unsent.fetch_sub(1, SeqCst);
            if is_taken != Some(true) {
                return is_taken.is_none();
            }
        }
    }

    /// False if the store has turned the settlement down at once.
    fn hand_over(&self, charge: Charge, number: u64) -> bool {
        let progress = charge.progress().clone();
        self.store.settle(charge);
        if !progress.is_taken() {
            self.is_wrapped.store(true, SeqCst);
            let unaccepted = Some((progress.clone(), Instant::now()));
            self.backlog(|backlog| {
                backlog.under_way(progress.target.id, number).map(|it| it.unaccepted = unaccepted)
            });
            self.task.retry_later.notify_one();
        }
        !matches!(progress.outcome(), Some(Outcome::NotRun | Outcome::InDoubt))
    }

    /// Takes back the key's settlements that a store which wraps another has held since a time for which `is_due`
    /// holds. It may have dropped them.
    pub(in crate::remote) fn withdraw(&self, id: Id, is_due: impl Fn(Instant) -> bool) {
        if self.is_wrapped.load(SeqCst) {
            self.backlog(|backlog| backlog.unaccepted(id, is_due))
                .iter()
                .for_each(|progress| progress.withdraw(self));
        }
    }

    /// Counts and logs a charge or a settlement that is given up.
    pub(in crate::remote) fn give_up(
        &self,
        target: &Target,
        miscount: Miscount,
        cause: &'static str,
    ) {
        self.log_doubt(target, miscount, cause);
        self.doubts.give_up(1, cause, self.clock.now());
    }

    pub(super) fn log_doubt(&self, target: &Target, miscount: Miscount, cause: &'static str) {
        let key = Some(&target.key).filter(|key| key.is_address() || self.reveal_key.load(SeqCst));
        self.doubts.log(key, miscount, cause);
    }

    #[inline]
    pub(super) fn start_task(self: &Arc<Self>) {
        self.task.start(self, &self.status);
    }
}

impl fmt::Debug for Outbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Outbox").field(&self.namespace.rule).finish()
    }
}

impl Drop for Outbox {
    fn drop(&mut self) {
        self.task.send_now.notify_one();
        let backlog = self.backlog.get_mut();
        if let unsent @ 1.. = backlog.waiting + backlog.under_way - backlog.merges {
            self.doubts.give_up(unsent, "shutdown", self.clock.now());
        }
    }
}

impl Drop for Owed {
    fn drop(&mut self) {
        self.0.backlog(|backlog| backlog.resolve(self.1));
        self.0.owed.fetch_sub(1, SeqCst);
        self.0.changed.notify_waiters();
    }
}
