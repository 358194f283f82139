//! The jobs that wait to be sent, and the order in which they go.
//!
//! Clients take turns, so that one client's flood delays only that client. Settlements get every fourth turn.
//! Jobs on one key keep their order, with one exception: on a key that several clients share, a check may be
//! overtaken by another client's check or by a settlement.

use std::collections::VecDeque;

use hashbrown::{HashTable, hash_table::Entry};

use super::job::Job;
use crate::key::Key;

/// One client's jobs, oldest first. Most clients have only one, which needs no allocation.
struct Flow {
    client: u64,
    first: Option<Job>,
    rest: VecDeque<Job>,
}

impl Flow {
    fn len(&self) -> usize {
        usize::from(self.first.is_some()) + self.rest.len()
    }

    fn pop(&mut self) -> Option<Job> {
        self.first.take().or_else(|| self.rest.pop_front())
    }
}

#[derive(Default)]
struct RoundRobin {
    flows: HashTable<Flow>,
    /// Each client in `flows`, once.
    turns: VecDeque<u64>,
}

impl RoundRobin {
    fn flow(&mut self, client: u64) -> Option<&mut Flow> {
        self.flows.find_mut(client, |flow| flow.client == client)
    }

    /// Returns how many jobs the client now has.
    fn push(&mut self, client: u64, job: Job) -> usize {
        match self.flows.entry(client, |flow| flow.client == client, |flow| flow.client) {
            Entry::Occupied(mut flow) => {
                flow.get_mut().rest.push_back(job);
                flow.get().len()
            }
            Entry::Vacant(place) => {
                place.insert(Flow { client, first: Some(job), rest: VecDeque::new() });
                self.turns.push_back(client);
                1
            }
        }
    }

    fn pop(&mut self) -> Option<Job> {
        loop {
            let client = self.turns.pop_front()?;
            let mut flow = self.flows.find_entry(client, |flow| flow.client == client).ok()?;
            let job = flow.get_mut().pop();
            match flow.get().len() {
                0 => drop(flow.remove()),
                _ => self.turns.push_back(client),
            }
            if job.is_some() {
                return job;
            }
        }
    }
}

#[derive(Default)]
pub(super) struct Backlog {
    /// Jobs whose turn has come: those that the server turned away, and a check behind its settlements.
    next: VecDeque<Job>,
    /// Checks by client. A settlement joins them if its key has a check waiting.
    checks: RoundRobin,
    /// Settlements by key.
    settlements: RoundRobin,
    /// The client that was last seen to have the most checks, and how many.
    heaviest: (u64, usize),
    hasher: ahash::RandomState,
    turn: u8,
    len: usize,
}

impl Backlog {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// A job's client is its address if it has one, since a client can make up any number of other keys.
    fn client(&self, job: &Job) -> u64 {
        let keys = job.charges().iter().map(|charge| charge.key());
        self.hasher.hash_one(keys.min_by_key(|key| (!key.is_address(), **key == Key::GLOBAL)))
    }

    /// Adds `job`. If that makes more than `limit`, it returns the newest job of the heaviest client.
    pub(super) fn push(&mut self, job: Job, limit: usize) -> Option<Job> {
        let (client, mut evicted) = (self.client(&job), None);
        if self.len >= limit {
            let own = self.checks.flow(client).map_or(0, |flow| flow.len());
            let heaviest = self.checks.flow(self.heaviest.0).filter(|flow| flow.len() > own + 1);
            evicted = heaviest.and_then(|flow| flow.rest.pop_back());
            if evicted.is_none() {
                return Some(job);
            }
            self.len -= 1;
        }
        self.len += 1;
        if job.caller.is_none() && self.checks.flow(client).is_none() {
            self.settlements.push(client, job);
        } else if let count @ 2.. = self.checks.push(client, job) {
            let (heaviest, most) = self.heaviest;
            if client == heaviest
                || count >= most
                || self.checks.flow(heaviest).is_none_or(|flow| flow.len() < count)
            {
                self.heaviest = (client, count);
            }
        }
        evicted
    }

    /// Puts jobs that did not run ahead of all others.
    pub(super) fn put_back(&mut self, jobs: Vec<Job>) {
        self.len += jobs.len();
        jobs.into_iter().rev().for_each(|job| self.next.push_front(job));
    }

    pub(super) fn pop(&mut self) -> Option<Job> {
        let job = self.next.pop_front().or_else(|| self.pop_in_turn())?;
        self.len -= 1;
        Some(job)
    }

    fn pop_in_turn(&mut self) -> Option<Job> {
        if self.settlements.turns.is_empty() {
            return self.checks.pop();
        }
        self.turn = (self.turn + 1) % 4;
        if self.turn == 0
            && let Some(settlement) = self.settlements.pop()
        {
            return Some(settlement);
        }
        let Some(check) = self.checks.pop() else { return self.settlements.pop() };
        // A check must see the refunds and releases that came before it.
        for charge in check.charges() {
            if let Some(flow) = self.settlements.flow(self.hasher.hash_one(Some(charge.key()))) {
                self.next.extend(std::iter::from_fn(|| flow.pop()));
            }
        }
        self.next.push_back(check);
        self.next.pop_front()
    }
}
