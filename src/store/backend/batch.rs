//! Runs a batch of jobs on the records of their keys.

use ahash::AHashMap;

use super::{
    contract::{Change, Record, Records},
    layout::{Layout, Stored},
};
use crate::{
    algorithm::{Action, Kind, Operation},
    store::{
        answer::{Replies, Reply, StoreError},
        charge::Charge,
        queue::Job,
        run,
    },
};

pub(super) struct Batch<'a> {
    jobs: &'a mut [Job],
    layout: &'a Layout,
    /// For each charge of each job in turn, where its keys are.
    places: Vec<Places>,
    /// Each job's replies from the latest `decide`, and the keys that it would make.
    replies: Vec<Replies>,
    new_keys: usize,
}

/// The indexes of one charge's keys among those of the batch.
struct Places {
    own: usize,
    receipt: Option<usize>,
    /// Its keys under other algorithms, if it looks for them.
    others: Vec<(Kind, usize)>,
}

/// One key while a batch runs on it.
#[derive(Default)]
struct Entry {
    record: Option<Record>,
    /// Decoded at the first charge, which knows the algorithm.
    stored: Option<Result<Stored, StoreError>>,
    /// The number that a receipt has been given.
    receipt: Option<u64>,
    /// Set once the key has changed: the time from which it can be forgotten.
    idle_at: Option<u64>,
}

impl Entry {
    fn stored(&mut self, kind: Kind) -> Result<&mut Stored, StoreError> {
        let value = self.record.as_ref().map(|record| &record.value[..]);
        self.stored
            .get_or_insert_with(|| Stored::decode(kind, value))
            .as_mut()
            .map_err(|error| *error)
    }

    fn receipt(&self) -> u64 {
        let stored = || str::from_utf8(&self.record.as_ref()?.value).ok()?.parse().ok();
        self.receipt.or_else(stored).unwrap_or(0)
    }

    fn encode(self) -> Option<Vec<u8>> {
        self.receipt
            .map(|number| number.to_string().into())
            .or_else(|| Some(self.stored?.ok()?.encode()))
    }
}

fn run_one(
    charge: &Charge,
    operation: &Operation,
    places: &Places,
    entries: &mut [Entry],
    now: u64,
) -> Result<Reply, StoreError> {
    let receipt = charge.receipt().zip(places.receipt);
    let had_run = match receipt.map(|(receipt, place)| (receipt, entries[place].receipt())) {
        Some((receipt, last)) if receipt.number > last && receipt.previous > last => {
            return Err(StoreError::QueueFull);
        }
        Some((receipt, last)) => receipt.number <= last,
        None => false,
    };
    let mut known = charge.known().to_vec();
    for &(kind, place) in &places.others {
        if entries[place].record.is_some()
            && let Ok(other) = entries[place].stored(kind)
        {
            known.push(other.state.export(&operation.params, now, 0));
        }
    }
    let entry = &mut entries[places.own];
    let stored = entry.stored(operation.params.kind)?;
    let operation = if had_run { operation.with(Action::Peek) } else { *operation };
    let (mut reply, idle_at) = run::apply(&mut stored.state, charge, &operation, &known, now);
    stored.name_if_blocked(charge, reply.result.blocked);
    entry.idle_at = idle_at.or(entry.idle_at);
    if had_run {
        (reply.result.allowed, reply.times) = (true, 0);
    } else if let Some((receipt, place)) = receipt {
        (entries[place].receipt, entries[place].idle_at) =
            (Some(receipt.number), Some(now + receipt.keep_for));
    }
    Ok(reply)
}

impl<'a> Batch<'a> {
    /// A batch of `jobs`, and the keys that it needs, each once.
    pub(super) fn new(jobs: &'a mut [Job], layout: &'a Layout) -> (Self, Vec<String>) {
        let (mut indexes, mut keys) =
            (AHashMap::with_capacity(jobs.len()), Vec::with_capacity(jobs.len()));
        let mut index_of = |key: String| {
            *indexes.entry(key).or_insert_with_key(|key| {
                keys.push(key.clone());
                keys.len() - 1
            })
        };
        let places = jobs.iter().flat_map(Job::charges).map(|charge| Places {
            own: index_of(layout.key(charge)),
            receipt: charge.receipt().map(|receipt| index_of(layout.receipt_key(charge, receipt))),
            others: charge
                .other_kinds()
                .map(|kind| (kind, index_of(layout.key_under(charge, kind))))
                .collect(),
        });
        let places = places.collect();
        (Self { jobs, layout, places, replies: Vec::new(), new_keys: 0 }, keys)
    }

    /// Runs every job in order on `records`, and returns what must be written for the replies to hold.
    /// The jobs on the keys that it changes may have run from now on.
    pub(super) fn decide(&mut self, keys: &[String], records: Records) -> Vec<Change> {
        let now = self.layout.now(records.now);
        let found = records.found.into_iter().chain(std::iter::repeat(None)).take(keys.len());
        let mut entries: Vec<_> =
            found.map(|record| Entry { record, ..Entry::default() }).collect();
        let mut rest = &self.places[..];
        self.replies.clear();
        for job in self.jobs.iter_mut() {
            let (places, charges);
            (charges, (places, rest)) = (job.charges(), rest.split_at(job.charges().len()));
            let run = |place: usize, operation: &Operation| {
                run_one(&charges[place], operation, &places[place], &mut entries, now)
            };
            self.replies.push(run::all_or_none(charges, run));
            job.set_may_have_run(places.iter().any(|places| entries[places.own].idle_at.is_some()));
        }
        let changes = keys.iter().zip(entries).filter_map(|(key, entry)| {
            Some(Change {
                ttl: self.layout.ttl(entry.idle_at?, now),
                expected: entry.record.as_ref().map(|record| record.version),
                value: Some(entry.encode()?),
                key: key.clone(),
            })
        });
        let changes: Vec<_> = changes.collect();
        self.new_keys = changes.iter().filter(|change| change.expected.is_none()).count();
        changes
    }

    /// Notes that the changes were not written.
    pub(super) fn did_not_run(&mut self) {
        self.jobs.iter_mut().for_each(|job| job.set_may_have_run(false));
    }

    /// Answers the jobs, now that the changes are written. Returns how many keys were made.
    pub(super) fn finish(self) -> usize {
        self.jobs.iter_mut().zip(self.replies).for_each(|(job, replies)| job.finish(replies));
        self.new_keys
    }
}
