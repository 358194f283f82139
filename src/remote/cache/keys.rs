//! One rule's cached keys, and how an answer changes them.

use std::sync::{
    Arc,
    atomic::{AtomicU8, AtomicU64, Ordering::Relaxed},
};

use super::{
    cell::CacheCell,
    entry::{CacheEntry, Head, Time},
};
use crate::{
    algorithm::{
        Action, CHARGED, Kind, Ledger, OpResult, Operation, Params, Past, REFUNDED, Snapshot, State,
    },
    clock::{Clock, Now, SECOND, serial},
    key::LONG,
    store::{Progress, Reply},
    table::{Id, Stripes, Tag},
};

/// How long a node refuses a key by itself before one request asks the store again.
const ASK_AGAIN: u64 = SECOND;
/// A longer text is kept as its digest, unless the store may need it.
const KEPT_TEXT: usize = 16;
/// How many of the latest keys are remembered as such.
const RECENT: usize = 32;
const UNKNOWN: u64 = u64::MAX / 2;

#[derive(Debug)]
pub(crate) struct Cache {
    kind: Kind,
    clock: Clock,
    entries: Stripes<CacheCell>,
    /// Keys that were lately answered, which are the first that a replica lacks.
    recent: [AtomicU64; RECENT],
    /// The latest [`CacheEntry::clock_offset`], for keys that have none of their own.
    clock_offset: AtomicU64,
    /// Changes when the rule comes back to this algorithm, so that the store looks under the others again.
    generation: AtomicU8,
}

/// What the outbox knows of a key whose answer has come.
pub(crate) struct OutboxView<O, M> {
    /// Whether the store may lack something that this node has done to the key.
    pub is_owed: O,
    /// Whether a merge of the key has yet to be answered.
    pub awaits_merge: M,
    /// The store's count of interruptions, while the cache has yet to be checked against the latest.
    pub unchecked: Option<u64>,
    pub reveals_key: bool,
}

/// An answer showed less than the node knew.
pub(crate) struct Loss {
    /// The part of the answered operation that a merge will hide, and that must be done again after it.
    pub redo: Option<Operation>,
}

impl Cache {
    pub(crate) fn new(rule: &Arc<str>, kind: Kind, clock: Clock) -> Self {
        let (recent, clock_offset) = (Default::default(), UNKNOWN.into());
        Self {
            kind,
            clock,
            entries: Stripes::new(rule),
            recent,
            clock_offset,
            generation: 1.into(),
        }
    }

    pub(crate) fn set_cap(&self, cap: usize) {
        self.entries.set_cap(cap);
    }

    /// Drops all that has expired, and says whether nothing is left.
    pub(crate) fn purge(&self) -> bool {
        self.entries.purge(self.clock.now())
    }

    /// Drops a bounded part of what has expired, and says whether nothing is left.
    pub(crate) fn sweep_step(&self) -> bool {
        self.entries.sweep_step(self.clock.now())
    }

    /// Windows follow the date, and the other algorithms only the passing of time.
    fn own_time(&self, now: Now) -> u64 {
        if self.kind.is_window() { now.wall } else { now.monotonic }
    }

    /// When a charge is made that the store has yet to get. `at` is the store's time in microseconds, which is left out
    /// as a guess until an answer has told it.
    pub(crate) fn charged_at(&self, at: u64) -> Past {
        let knows_time = self.clock_offset.load(Relaxed) != UNKNOWN;
        Past { age: 0, at: if knows_time { at } else { 0 }, lineage: serial() }
    }

    fn time(&self, entry: &CacheEntry, now: Now) -> Time {
        Time {
            store: self.own_time(now).wrapping_add(entry.clock_offset).min(u64::MAX / 2),
            monotonic: now.monotonic,
        }
    }

    /// Runs `edit` on the key's entry, or on a new one, which is kept if it then has anything to remember.
    #[inline]
    pub(crate) fn edit<R>(
        &self,
        id: Id,
        now: Now,
        edit: impl FnOnce(&mut CacheEntry, Time) -> R,
    ) -> R {
        self.entries.edit(id, now.monotonic, |stripe| {
            if let (Some(cell), ()) = stripe.find(Tag::of(id)) {
                return (cell.edit(self.kind, |entry| edit(entry, self.time(entry, now))), 0);
            }
            let known = Some(self.clock_offset.load(Relaxed)).filter(|&offset| offset != UNKNOWN);
            let clock_offset = known.unwrap_or(now.wall.wrapping_sub(self.own_time(now)));
            let mut entry = CacheEntry { clock_offset, ..CacheEntry::default() };
            let time = self.time(&entry, now);
            let output = edit(&mut entry, time);
            match entry.keep_until() > now.monotonic {
                true => {
                    (output, stripe.insert(CacheCell::new(id, self.kind, entry), 1, now.monotonic))
                }
                false => (output, 0),
            }
        })
    }

    /// Runs `edit` on the key's entry, if it has one.
    pub(crate) fn edit_known<R>(
        &self,
        id: Id,
        edit: impl FnOnce(&mut CacheEntry) -> R,
    ) -> Option<R> {
        self.edit_if(id, |_| true, edit)
    }

    /// The same if its head passes `test`, which spares unpacking the others.
    pub(crate) fn edit_if<R>(
        &self,
        id: Id,
        test: impl FnOnce(Head) -> bool,
        edit: impl FnOnce(&mut CacheEntry) -> R,
    ) -> Option<R> {
        self.entries.with(id, |cell, ()| test(cell.head()).then(|| cell.edit(self.kind, edit)))?
    }

    /// Runs `read` on the key's entry, if it has one. What that changes is not kept.
    pub(crate) fn peek<R>(&self, id: Id, read: impl FnOnce(&mut CacheEntry) -> R) -> Option<R> {
        self.entries.with(id, |cell, ()| cell.peek(read))
    }

    /// The ledger of all that the node knows of the key, and the store's time in microseconds.
    pub(crate) fn ledger(&self, id: Id, params: &Params, now: Now) -> (Ledger, u64) {
        self.edit(id, now, |entry, time| {
            let ledger = match &entry.local {
                Some(local) => local.state.to_ledger(params, time.store),
                None => entry.stored(self.kind).to_ledger(params, time.store),
            };
            (ledger, time.store / 1_000)
        })
    }

    /// Whether the store has looked for the key's usage under other algorithms, at this node's request.
    pub(crate) fn has_imported(&self, id: Id) -> bool {
        self.entries.with(id, |cell, ()| cell.head().generation)
            == Some(self.generation.load(Relaxed))
    }

    /// Makes [`has_imported`](Self::has_imported) false for every key.
    pub(crate) fn forget_imports(&self) {
        self.generation.store(self.generation.load(Relaxed) % u8::MAX + 1, Relaxed);
    }

    pub(crate) fn recent(&self) -> impl Iterator<Item = Id> {
        self.recent.iter().map(|id| Id(id.load(Relaxed)))
    }

    /// Adds some hundreds of the keys to `ids`. Starts at cursor 0, and returns the next cursor until the end.
    pub(crate) fn scan(&self, cursor: u64, ids: &mut Vec<Id>) -> Option<u64> {
        self.entries.scan(cursor, |cell| ids.push(cell.id))
    }

    /// Refuses `operation` without the store if that is sure to be right. `None` sends it to the store.
    #[inline]
    pub(crate) fn precheck(&self, id: Id, operation: &Operation, now: Now) -> Option<OpResult> {
        // A refusal that would start a block has to reach the store, so that all nodes see the block.
        let may_block = operation.params.block_for > 0 && operation.max_wait == 0;
        let check = |entry: &mut CacheEntry, is_due: &mut bool| {
            let time = self.time(entry, now);
            if self.kind == Kind::Slots {
                // The entry counts the slots that this node holds, and those alone may fill the limit.
                let own = entry.peek(operation, time);
                return (!own.allowed && !own.blocked && !may_block).then_some(own);
            }
            if entry.ask_at? <= now.monotonic {
                *is_due = true;
                return None;
            }
            // A cached log knows only its two ends, so it is exact only until the older has left.
            let answer = entry.last_answer.as_ref()?;
            let is_exact = self.kind != Kind::Log
                || time.store < (answer.at * 1_000).saturating_add(answer.usage[1]);
            // An answer's time is rounded up to a microsecond, so the store may be that much ahead.
            let refusal = entry.refusal(operation, time).filter(|result| result.wait > 1_000);
            refusal.filter(|result| result.blocked || is_exact && !may_block)
        };
        self.entries.with(id, |cell, ()| {
            let mut is_due = false;
            let refusal = (cell.is_refused() || self.kind == Kind::Slots)
                .then(|| cell.peek(|entry| check(entry, &mut is_due)));
            if is_due {
                cell.edit(self.kind, |entry| entry.ask_at = Some(now.monotonic + ASK_AGAIN));
            }
            refusal
        })??
    }

    /// Takes in the store's reply to `charge`. `applied` is the cost that the reply is the first to include.
    pub(crate) fn record(
        &self,
        charge: &Progress,
        Reply { result, snapshot, others_counted_alone, .. }: Reply,
        applied: u64,
        outbox_view: OutboxView<impl FnOnce() -> bool, impl FnOnce() -> bool>,
    ) -> Option<Loss> {
        let (Progress { target, operation, .. }, now) = (charge, self.clock.read());
        // Only a request's refusal makes the node refuse by itself.
        let is_refused =
            !result.allowed && matches!(operation.action, Action::Take | Action::Probe);
        let Some(mut answer) = snapshot else {
            // The charge went out as one with others, and the first of them has brought the answer.
            let refuse = |entry: &mut CacheEntry| {
                (entry.ask_at, entry.head.throttled) = (Some(now.monotonic + ASK_AGAIN), true)
            };
            if is_refused {
                self.entries.with(target.id, |cell, ()| {
                    (!cell.is_refused()).then(|| cell.edit(self.kind, refuse))
                });
            }
            return None;
        };
        let OutboxView { is_owed, awaits_merge, unchecked, reveals_key } = outbox_view;
        let clock_offset = answer.nanos().wrapping_sub(self.own_time(now).next_multiple_of(1_000));
        self.clock_offset.store(clock_offset, Relaxed);
        self.recent[target.id.spread(RECENT)].store(target.id.0, Relaxed);
        if answer.ledger.is_none() || answer.blocked_for > 0 {
            answer.seen = serial();
        }
        let is_blocked = answer.blocked_for > 0;

        self.edit(target.id, now, |entry, _| {
            entry.clock_offset = clock_offset;
            let (time, mut loss) = (self.time(entry, now), None);
            let blocked_for = answer.blocked_for;
            if let Some(known) = entry.last_answer.take() {
                answer.lifted = answer.lifted.max(known.lifted);
                let is_stale =
                    unchecked.is_some_and(|count| entry.head.interruptions != count as u8);
                // A merge's answer is the store's last word, unless the node has learnt more since it was sent.
                let was_sent = charge.known().iter().any(|sent| sent.snapshot == known);
                let may_be_behind = match operation.action {
                    Action::Merge if was_sent => awaits_merge(),
                    Action::Reset(_) | Action::Unblock(_) if known.ledger.is_none() => false,
                    _ => known.ledger.is_some() || is_stale || awaits_merge(),
                };
                if may_be_behind {
                    loss = self.compare(&mut answer, known, operation, applied);
                }
            }

            let is_take = operation.action == Action::Take;
            if self.kind == Kind::Slots && entry.local.is_some() {
                entry.local(self.kind).state.set_block(answer.blocked_for, time.store);
            } else if entry.local.is_some() && is_owed() {
                let local = entry.local(self.kind);
                local
                    .state
                    .set_block(blocked_for.max(local.state.blocked_for(time.store)), time.store);
                let counted = others_counted_alone + u64::from(charge.counted_alone.load(Relaxed));
                let uncounted = applied.saturating_sub(operation.cost.saturating_mul(counted));
                if is_take && uncounted > 0 {
                    entry.amend(&Operation::new(operation.params, Action::Force, uncounted), time);
                }
            } else {
                entry.local = None;
            }

            let lasts = match &answer.ledger {
                Some(ledger) => ledger.keep_until().saturating_sub(answer.at).saturating_mul(1_000),
                // A long quota's key stays known although it has used nothing.
                None if operation.params.keeps_ledger => operation.params.period,
                None if self.kind == Kind::Slots => 0,
                None => State::from_snapshot(self.kind, &answer)
                    .idle_at(&operation.params)
                    .saturating_sub(time.store),
            };
            let lasts = lasts.max(answer.blocked_for).max(result.full_in);
            let keep_until = if lasts > 0 { now.monotonic.saturating_add(lasts) } else { 0 };
            entry.head = Head {
                keep_until: keep_until.div_ceil(SECOND).try_into().unwrap_or(u32::MAX),
                interruptions: charge.interruptions as u8,
                generation: if charge.looks_back.load(Relaxed) {
                    self.generation.load(Relaxed)
                } else {
                    entry.head.generation
                },
                has_ledger: answer.ledger.is_some(),
                throttled: entry.head.throttled || !result.allowed,
            };
            if is_refused && (self.kind != Kind::Slots || is_blocked) || entry.ask_at.is_some() {
                entry.ask_at = Some(now.monotonic + ASK_AGAIN);
            }
            if entry.key.is_empty() || is_blocked && reveals_key {
                // A threshold may be reached by a merge, and is told with its key.
                let longest = if is_blocked && reveals_key || operation.params.is_metered {
                    LONG
                } else {
                    KEPT_TEXT
                };
                (entry.key, entry.shard) = (target.key.compact(longest).pack(), target.shard);
            }
            entry.last_answer = Some(answer);
            if let Some(Loss { redo: Some(redo) }) = &loss
                && entry.local.is_none()
            {
                entry.amend(redo, time);
            }
            loss
        })
    }

    /// If `answer` shows less than `known`, makes it the two merged.
    fn compare(
        &self,
        answer: &mut Snapshot,
        mut known: Snapshot,
        operation: &Operation,
        applied: u64,
    ) -> Option<Loss> {
        if known.seen <= answer.lifted {
            known.blocked_for = 0;
        }
        // Only under `block_for` does every answer say whether a block was lifted.
        let may_lack_block =
            known.blocked_for > 0 && answer.blocked_for == 0 && operation.params.block_for > 0;
        let (at, params) = (answer.at, known.params(operation.params));
        let now = answer.nanos();
        let past = match operation.action {
            Action::Backdate(past) | Action::Uncharge(past) if past.at > 0 => past,
            Action::Backdate(past) | Action::Uncharge(past) => {
                Past { at: at.saturating_sub(past.age / 1_000), ..past }
            }
            Action::Refund(ticket) => {
                ticket.past(at.saturating_sub(ticket.at).saturating_mul(1_000))
            }
            _ => Past { at, ..Past::default() },
        };
        let (counter, action) = match operation.action {
            Action::Refund(_) | Action::Uncharge(_) => (REFUNDED, Action::Uncharge(past)),
            _ => (CHARGED, Action::Backdate(past)),
        };
        // Answers from two servers can cross, and the older then proves nothing of its own charge.
        let is_latest = at >= known.at;
        let applied = if is_latest { applied } else { 0 };
        // The ledger need not have counted the refund of a charge from before it.
        let is_refund = matches!(action, Action::Uncharge(_));
        let is_counted = !is_refund || past.lineage > 0;
        let redo = |hidden| (hidden > 0).then(|| Operation::new(operation.params, action, hidden));
        let mut hidden = 0;
        if let (Some(ours), Some(theirs)) = (&answer.ledger, &known.ledger) {
            if is_counted && !(1..ours.reset).contains(&past.lineage) {
                let lacks_period = is_refund && !ours.holds(past.at) && theirs.holds(past.at);
                hidden = if lacks_period {
                    applied
                } else {
                    ours.hidden_by(theirs, past.at, counter, applied)
                };
            }
            if ours.covers(theirs, at) && !may_lack_block {
                // This charge alone may have made up for what an older copy lacks.
                return redo(hidden).map(|redo| Loss { redo: Some(redo) });
            }
        }

        // The request that this operation has just settled must not come back as pending with the merge.
        if is_latest && matches!(operation.action, Action::Confirm | Action::Refund(_)) {
            known.pending = known.pending.saturating_sub(operation.cost);
        }
        let mut state = State::from_snapshot(self.kind, answer);
        let is_plain_take =
            known.ledger.is_none() && answer.ledger.is_none() && operation.action == Action::Take;
        if is_plain_take {
            // Raising the key to what it had before would hide this charge too.
            state.apply(&Operation::new(operation.params, Action::Uncharge(past), applied), now);
        }
        let before = state.counted();
        let merge = Operation::new(params, Action::Merge, 0);
        let (seen, lifted) =
            (if answer.blocked_for > 0 { answer.seen } else { known.seen }, answer.lifted);
        if !state.apply_with(&merge, &[known.clone().into_known(self.kind)], now).0.raised {
            return redo(hidden).map(|redo| Loss { redo: Some(redo) });
        }
        if is_plain_take {
            hidden = state.counted().saturating_sub(before).min(applied);
        }
        // Without a ledger, what is sent must be as old as it is, or it would overrule a reset that came since.
        *answer = match known.ledger {
            Some(_) => Snapshot { seen, lifted, ..state.snapshot(&params, now) },
            None if answer.ledger.is_some() => return None,
            None => known,
        };
        Some(Loss { redo: redo(hidden) })
    }
}
