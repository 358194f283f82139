//! The settlements that have not been answered, by key.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Bound,
    sync::Arc,
};

use super::settlement::Settlement;
use crate::{
    algorithm::{Action, Operation},
    key::LONG,
    store::{Progress, Receipt, Settling, Target},
    table::Id,
};

/// The most settlements of one rule.
const MAX_UNANSWERED: usize = 2_000_000;
/// How many of a key's oldest settlements are looked at for one that has expired, and how many of its
/// newest for one to merge with.
const LOOK_AT: usize = 8;

/// What the node owes on one key. Both lists are in order of [rank](Settlement::rank).
#[derive(Debug)]
struct Account {
    target: Target,
    waiting: VecDeque<Settlement>,
    under_way: VecDeque<Settlement>,
    /// The requests that were decided without the store's answer, and have yet to become settlements.
    unresolved: usize,
}

impl Account {
    fn all(&self) -> impl Iterator<Item = &Settlement> {
        self.waiting.iter().chain(&self.under_way)
    }
}

fn insert(list: &mut VecDeque<Settlement>, settlement: Settlement) {
    list.reserve_exact(usize::from(list.is_empty()));
    list.insert(list.partition_point(|earlier| earlier.rank() < settlement.rank()), settlement);
}

/// It is a B-tree because that never stops to grow, and gives its memory back as it empties.
#[derive(Debug, Default)]
pub(super) struct Backlog {
    accounts: BTreeMap<Id, Account>,
    last_number: u64,
    pub waiting: usize,
    pub under_way: usize,
    /// How many of those are merges.
    pub merges: usize,
}

impl Backlog {
    pub(super) fn is_empty(&self) -> bool {
        self.accounts.is_empty()
    }

    /// The settlements that wait, and that would be lost with this node.
    pub(super) fn unsent(&self) -> usize {
        (self.waiting + self.under_way - self.merges).min(self.waiting)
    }

    fn account(&mut self, target: &Target) -> &mut Account {
        self.accounts.entry(target.id).or_insert_with(|| Account {
            target: Target { key: target.key.compact(LONG), ..*target },
            waiting: VecDeque::new(),
            under_way: VecDeque::new(),
            unresolved: 0,
        })
    }

    fn close_if_done(&mut self, id: Id) {
        if self
            .accounts
            .get(&id)
            .is_some_and(|account| account.unresolved == 0 && account.all().next().is_none())
        {
            self.accounts.remove(&id);
        }
    }

    pub(super) fn add_unresolved(&mut self, target: &Target) {
        self.account(target).unresolved += 1;
    }

    pub(super) fn resolve(&mut self, id: Id) {
        self.accounts.entry(id).and_modify(|account| account.unresolved -= 1);
        self.close_if_done(id);
    }

    /// Adds a new settlement. False if there is no room for it.
    pub(super) fn add(&mut self, target: &Target, mut new: Settlement) -> bool {
        self.last_number += 1;
        new.number = self.last_number;
        let (is_full, is_merge) = (self.waiting + self.under_way >= MAX_UNANSWERED, new.is_merge());
        let waiting = &mut self.account(target).waiting;
        let before = waiting.len();
        match new.operation.action {
            Action::Reset(_) | Action::Unblock(_) => {
                waiting.retain(|earlier| !earlier.is_undone_by(&new))
            }
            _ => {
                for index in (0..before.min(LOOK_AT)).rev() {
                    if waiting[index].is_undone_by(&new) {
                        waiting.remove(index);
                    }
                }
            }
        }
        // Nothing is merged across a reset, which comes first in a ledger's list.
        let reset = waiting
            .iter()
            .take(LOOK_AT)
            .rfind(|it| matches!(it.operation.action, Action::Reset(_)))
            .map_or(0, |it| it.number);
        let place = waiting.partition_point(|earlier| earlier.rank() < new.rank());
        let mut earlier = waiting.range_mut(..place).rev().take(LOOK_AT);
        let absorbed =
            earlier.any(|earlier| (is_merge || earlier.number > reset) && earlier.absorb(&new));
        let is_added = !absorbed && (!is_full || waiting.len() < before);
        if is_added {
            insert(waiting, new);
        }
        let after = waiting.len();
        self.waiting = self.waiting + after - before;
        self.merges += usize::from(is_added && is_merge);
        self.close_if_done(target.id);
        absorbed || is_added
    }

    /// Whether the store may lack something that counts against the key.
    pub(super) fn is_owed(&self, id: Id) -> bool {
        let owes = |it: &Settlement| it.must_precede_checks() && !it.is_merge();
        self.accounts
            .get(&id)
            .is_some_and(|account| account.unresolved > 0 || account.all().any(owes))
    }

    pub(super) fn awaits_merge(&self, id: Id) -> bool {
        let mut first = self
            .accounts
            .get(&id)
            .into_iter()
            .flat_map(|it| [it.waiting.front(), it.under_way.front()]);
        first.any(|first| first.is_some_and(Settlement::is_merge))
    }

    /// Whether a settlement waits that must reach the store before the key's next check.
    pub(super) fn holds_back_checks(&self, id: Id) -> bool {
        self.accounts
            .get(&id)
            .is_some_and(|account| account.waiting.iter().any(Settlement::must_precede_checks))
    }

    /// Counts the key's first waiting settlement as under way, and returns what to send for it at `now`.
    pub(super) fn start_next(
        &mut self,
        id: Id,
        sender: u64,
        now: u64,
    ) -> Option<(Target, Operation, Settling)> {
        let account = self.accounts.get_mut(&id)?;
        let next = account.waiting.pop_front()?;
        let has_receipt =
            |earlier: &&Settlement| earlier.number < next.number && earlier.receipt_for().is_some();
        let previous =
            account.under_way.iter().rfind(has_receipt).map_or(0, |earlier| earlier.number);
        let receipt = next.receipt_for().map(|keep_for| Receipt {
            sender,
            number: next.number,
            previous,
            keep_for,
        });
        let (operation, settling) =
            (next.operation_at(now), Settling { number: next.number, receipt, known: None });
        insert(&mut account.under_way, next);
        (self.waiting, self.under_way) = (self.waiting - 1, self.under_way + 1);
        Some((account.target.clone(), operation, settling))
    }

    /// The key's settlement of this number, while it is under way.
    pub(super) fn under_way(&mut self, id: Id, number: u64) -> Option<&mut Settlement> {
        self.accounts.get_mut(&id)?.under_way.iter_mut().find(|it| it.number == number)
    }

    /// Ends a try. `retries` says whether the settlement is to wait for another; if not, it is returned.
    pub(super) fn end(
        &mut self,
        id: Id,
        number: u64,
        retries: impl FnOnce(&mut Settlement) -> bool,
    ) -> Option<Settlement> {
        let account = self.accounts.get_mut(&id)?;
        let place = account.under_way.iter().position(|it| it.number == number)?;
        let mut settlement = account.under_way.remove(place)?;
        (self.under_way, settlement.unaccepted) = (self.under_way - 1, None);
        if retries(&mut settlement) {
            insert(&mut account.waiting, settlement);
            self.waiting += 1;
            return None;
        }
        self.merges -= usize::from(settlement.is_merge());
        self.close_if_done(id);
        Some(settlement)
    }

    /// The key's tries that no store had accepted when they began, and for which `is_due` holds.
    pub(super) fn unaccepted(
        &self,
        id: Id,
        is_due: impl Fn(tokio::time::Instant) -> bool,
    ) -> Vec<Arc<Progress>> {
        let tries = self.accounts.get(&id).into_iter().flat_map(|account| &account.under_way);
        tries
            .filter_map(|it| it.unaccepted.clone())
            .filter(|(_, since)| is_due(*since))
            .map(|(progress, _)| progress)
            .collect()
    }

    /// The first key after `cursor`.
    pub(super) fn key_after(&self, cursor: Option<Id>) -> Option<Id> {
        let start = cursor.map_or(Bound::Unbounded, Bound::Excluded);
        self.accounts.range((start, Bound::Unbounded)).next().map(|(id, _)| *id)
    }
}
