//! The order of a wait queue. Each tenant has a line, in order of arrival, and the line of the tenant that has had
//! least for its weight goes first. Requests without a tenant stand in one line.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap},
};

use ahash::HashMap;

use crate::table::Id;

/// A cost of 1 under a weight of 1.
const UNIT: u128 = 1 << 40;
/// The most tenants whose usage is remembered while they have nobody waiting.
const MAX_RESTING: usize = 10_000;

#[derive(Debug, Clone, Copy)]
pub(super) struct Tenant {
    pub id: Id,
    pub weight: u32,
}

impl Default for Tenant {
    fn default() -> Self {
        Self { id: Id::default(), weight: 1 }
    }
}

fn usage(cost: u64, weight: u64) -> u128 {
    u128::from(cost) * UNIT / u128::from(weight.max(1))
}

#[derive(Debug, Default)]
struct Line {
    /// Each waiter's number, and its cost.
    waiters: BTreeMap<u64, u64>,
    cost: u64,
    weight: u64,
    /// The slots that the tenant holds, or the cost that it has been served, over its weight.
    usage: u128,
    /// Of two lines with the same usage, the one that has waited longer for a turn goes first.
    since: u64,
}

#[derive(Debug, Default)]
pub(super) struct Lines {
    lines: HashMap<Id, Line>,
    /// The lines that have waiters, by `usage` and `since`, and by their length.
    by_turn: BTreeSet<(u128, u64, Id)>,
    by_length: BTreeSet<(usize, Id)>,
    /// The empty lines whose usage is above `level`.
    resting: BTreeSet<(u128, Id)>,
    /// The usage of a tenant that has had just its share of a rate. A tenant that comes starts there, so it saves
    /// nothing up while it is away. For slots it stays 0.
    level: u128,
    /// The sums over the lines that have waiters.
    cost: u64,
    weight: u64,
    next_since: u64,
}

impl Lines {
    /// Changes a line, and keeps the indexes and the sums in step with it.
    fn edit(&mut self, id: Id, edit: impl FnOnce(&mut Line)) {
        let since = self.next_since;
        self.next_since += 1;
        let line = self.lines.entry(id).or_default();
        if line.waiters.is_empty() {
            self.resting.remove(&(line.usage, id));
            (line.usage, line.since) = (line.usage.max(self.level), since);
        } else {
            self.by_turn.remove(&(line.usage, line.since, id));
            self.by_length.remove(&(line.waiters.len(), id));
            self.cost = self.cost.wrapping_sub(line.cost);
            self.weight -= line.weight;
        }
        edit(line);
        if line.waiters.is_empty() {
            self.resting.insert((line.usage, id));
        } else {
            self.by_turn.insert((line.usage, line.since, id));
            self.by_length.insert((line.waiters.len(), id));
            self.cost = self.cost.wrapping_add(line.cost);
            self.weight += line.weight;
        }
        while let Some(&(usage, id)) = self.resting.first()
            && (usage <= self.level || self.resting.len() > MAX_RESTING)
        {
            self.resting.pop_first();
            self.lines.remove(&id);
        }
    }

    pub(super) fn insert(&mut self, tenant: Tenant, number: u64, cost: u64) {
        self.edit(tenant.id, |line| {
            line.waiters.insert(number, cost);
            (line.cost, line.weight) = (line.cost.wrapping_add(cost), tenant.weight.into());
        });
    }

    /// Takes out a waiter, which has been `served` this much of a rate.
    pub(super) fn remove(&mut self, tenant: Tenant, number: u64, served: Option<u64>) {
        if let Some(cost) = served {
            let least = self.by_turn.first().map_or(0, |&(usage, ..)| usage);
            self.level = least.max(self.level.saturating_add(usage(cost, self.weight)));
        }
        let since = self.next_since;
        self.edit(tenant.id, |line| {
            line.cost = line.cost.wrapping_sub(line.waiters.remove(&number).unwrap_or(0));
            if let Some(cost) = served {
                line.usage = line.usage.saturating_add(usage(cost, line.weight));
                line.since = since;
            }
        });
    }

    /// Counts a slot that `tenant` has taken, or has freed.
    pub(super) fn count_slot(&mut self, tenant: Tenant, is_taken: bool) {
        let (slot, since) = (usage(1, tenant.weight.into()), self.next_since);
        self.edit(tenant.id, |line| {
            line.usage = if is_taken { line.usage + slot } else { line.usage.saturating_sub(slot) };
            line.since = since;
        });
    }

    pub(super) fn first(&self) -> Option<u64> {
        let (.., id) = self.by_turn.first()?;
        self.lines[id].waiters.keys().next().copied()
    }

    /// The waiters, in the order in which they would be served if nobody came or left.
    pub(super) fn in_order(&self) -> impl Iterator<Item = u64> {
        let mut unopened = self.by_turn.iter().map(|&(usage, since, id)| (usage, since, id, 0));
        // Each entry is a line's usage, its `since`, its tenant, and the least number that is left in it.
        let mut open: BinaryHeap<_> = unopened.next().map(Reverse).into_iter().collect();
        let mut since = self.next_since;
        std::iter::from_fn(move || {
            loop {
                let Reverse((used, _, id, from)) = open.pop()?;
                if from == 0 {
                    open.extend(unopened.next().map(Reverse));
                }
                let line = &self.lines[&id];
                if let Some((&number, &cost)) = line.waiters.range(from..).next() {
                    since += 1;
                    let used = used.saturating_add(usage(cost, line.weight));
                    open.push(Reverse((used, since, id, number + 1)));
                    return Some(number);
                }
            }
        })
    }

    /// About what would be served before a new request of `tenant`, if anybody waits: its own line, and the others'
    /// share beside that.
    pub(super) fn cost_ahead(&self, tenant: Tenant, cost: u64) -> Option<u64> {
        self.by_turn.first()?;
        let line = self.lines.get(&tenant.id).filter(|line| !line.waiters.is_empty());
        let (own_cost, own_weight) = line.map_or((0, 0), |line| (line.cost, line.weight));
        let beside = u128::from(own_cost.saturating_add(cost))
            * u128::from(self.weight - own_weight)
            / u128::from(tenant.weight);
        Some((beside + u128::from(own_cost)).min(self.cost.into()) as u64)
    }

    /// The newest waiter of the longest line, unless that of `tenant` would be as long with one more.
    pub(super) fn newest_of_longest(&self, tenant: Tenant) -> Option<u64> {
        let own = self.lines.get(&tenant.id).map_or(0, |line| line.waiters.len());
        let (_, id) = self.by_length.last().filter(|(length, _)| *length > own + 1)?;
        self.lines[id].waiters.keys().next_back().copied()
    }
}
