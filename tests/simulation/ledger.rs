//! What the clients and the handlers saw.

use std::{collections::BTreeMap, sync::Mutex};

use crate::billing::Bill;

/// One client under one rule.
#[derive(Debug, Clone, Default)]
pub struct Entry {
    /// The cost of the work that ran and counts, which is what the store must hold.
    pub ran: u64,
    /// The part of `ran` that was charged after the fact, and so may pass the limit.
    pub unchecked: u64,
    /// The cost of everything that was asked for, whether or not it ran.
    pub offered: u64,
    /// The cost of the requests that a rule may have charged and then had to give back.
    pub given_back: u64,
    /// Whether a request was told that it is blocked.
    pub told_blocked: bool,
    /// Whether the last audit found a block, which it then checked to be earned.
    pub is_blocked: bool,
    /// The most that the store may lack, and may hold too much, for calls whose fate cannot be known.
    pub missing: u64,
    pub excess: u64,
    pub doubts: u64,
    /// The cost of the requests that have begun and not ended.
    pub running: u64,
    /// What has been granted, for certain and perhaps.
    pub granted: u64,
    pub perhaps_granted: u64,
    /// How many times the key's quota has begun anew, by a reset or with a new day.
    pub fresh_starts: u64,
    /// What had run before the resets, and how often the store has lost data of the key.
    pub forgiven: u64,
    pub losses: u64,
    /// Whether a block may be gone for a good reason, or with all who knew of it.
    pub may_lose_block: bool,
    /// What was run and given back in this round, and by each node in all rounds.
    pub in_round: Costs,
    pub by_node: BTreeMap<usize, Costs>,
    /// Whether the store may lack what was run in this round, and what was given back.
    pub may_lack_charges: bool,
    pub may_lack_refunds: bool,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Costs {
    pub ran: u64,
    /// Refunds, grants and resets: all that lowers a count.
    pub given_back: u64,
}

impl Entry {
    /// Enters the end of a request on the node of this number, of whose `cost` `kept` stays.
    pub fn end(&mut self, node: usize, cost: u64, kept: u64) {
        let given_back = cost.saturating_sub(kept);
        (self.ran, self.given_back) = (self.ran + kept, self.given_back + given_back);
        for sums in [&mut self.in_round, self.by_node.entry(node).or_default()] {
            (sums.ran, sums.given_back) = (sums.ran + kept, sums.given_back + given_back);
        }
    }

    /// Nothing that has ended counts any more. What is running may or may not.
    pub fn start_afresh(&mut self) {
        (self.ran, self.unchecked, self.missing) = (0, 0, self.missing + self.running);
        self.perhaps_granted += std::mem::take(&mut self.granted);
        self.fresh_starts += 1;
    }
}

#[derive(Debug, Default)]
pub struct Ledger {
    entries: Mutex<BTreeMap<(String, String), Entry>>,
    bills: Mutex<BTreeMap<(String, String), Bill>>,
    report: Mutex<Report>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Report {
    pub violations: Vec<String>,
    pub counts: BTreeMap<&'static str, u64>,
}

impl Report {
    pub fn count(&mut self, what: &'static str, count: u64) {
        *self.counts.entry(what).or_default() += count;
    }
}

pub fn client_name(client: usize) -> String {
    format!("client{client}")
}

impl Ledger {
    pub fn edit<R>(&self, rule: &str, client: &str, edit: impl FnOnce(&mut Entry) -> R) -> R {
        edit(self.entries.lock().unwrap().entry((rule.into(), client.into())).or_default())
    }

    pub fn edit_bill<R>(&self, rule: &str, client: &str, edit: impl FnOnce(&mut Bill) -> R) -> R {
        edit(self.bills.lock().unwrap().entry((rule.into(), client.into())).or_default())
    }

    /// How often it has happened.
    pub fn times(&self, what: &'static str) -> u64 {
        self.report.lock().unwrap().counts.get(what).copied().unwrap_or_default()
    }

    pub fn edit_all(&self, mut edit: impl FnMut(&str, &mut Entry)) {
        self.entries.lock().unwrap().iter_mut().for_each(|((rule, _), entry)| edit(rule, entry));
    }

    pub fn get(&self, rule: &str, client: &str) -> Entry {
        self.edit(rule, client, |entry| entry.clone())
    }

    /// Returns how often it has now happened.
    pub fn count(&self, what: &'static str) -> u64 {
        let mut report = self.report.lock().unwrap();
        report.count(what, 1);
        report.counts[what]
    }

    pub fn violation(&self, text: String) {
        self.report.lock().unwrap().violations.push(text);
    }

    pub fn take_report(&self) -> Report {
        std::mem::take(&mut self.report.lock().unwrap())
    }
}
