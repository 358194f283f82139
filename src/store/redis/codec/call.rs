//! One script call: its jobs, merged and packed for `batch.lua`.
//!
//! `ARGV[1]` is where its runs start, a serial, the operations and params that they refer to, and then the runs. A run is
//! jobs in a row that do the same to keys which lie evenly spaced in `KEYS`. `ARGV[2]` is a manual clock's time.

use std::{ops::Range, sync::atomic::Ordering::Relaxed};

use bytes::BufMut;
use hashbrown::HashTable;
use redis::Cmd;
use smallvec::SmallVec;

use super::{
    layout,
    pack::{self, Rare},
    program::PROGRAM,
    reply::{self, can_merge},
};
use crate::{
    algorithm::{Action, Operation, Params},
    clock::serial,
    store::{
        answer::Replies,
        charge::Charge,
        namespace::{COUNTING, Name},
    },
};

/// How many of the latest tasks or params are searched for an equal one.
const RECENT: usize = 8;

/// On a Cluster most calls have one job, which then needs no allocation for these lists.
type Few<T> = SmallVec<[T; 2]>;

/// What the script does to a key. Jobs that do the same share one.
struct Task {
    operation: Operation,
    rare: Option<Box<Rare>>,
}

/// One charge of a job, or the same charge of several jobs, which gets one row of the reply.
struct Entry {
    /// Indexes into the call's tasks and keys.
    task: u16,
    key: u16,
    times: u16,
    /// The number of charges in its job.
    job_size: u16,
}

/// A job's first entry, and its turn among the jobs that were merged into that entry.
struct Place {
    entry: usize,
    turn: u64,
}

/// The call's keys, each once.
#[derive(Default)]
struct Keys {
    names: Name,
    /// Where each key lies in `names`, and the latest entry on it.
    keys: Few<(Range<usize>, Option<usize>)>,
    /// Indexes into `keys`. It stays empty in a call of one job, whose keys all differ.
    by_name: HashTable<u16>,
}

impl Keys {
    fn index_of(&mut self, name: &[u8], hasher: Option<&ahash::RandomState>) -> u16 {
        let Self { names, keys, by_name } = self;
        let new = keys.len() as u16;
        let name_at = |&index: &u16| &names[keys[usize::from(index)].0.clone()];
        let index = hasher.map_or(new, |hasher| {
            let hash_at = |index: &u16| hasher.hash_one(name_at(index));
            *by_name
                .entry(hasher.hash_one(name), |it| name_at(it) == name, hash_at)
                .or_insert(new)
                .get()
        });
        if index == new {
            keys.push((names.len()..names.len() + name.len(), None));
            names.extend_from_slice(name);
        }
        index
    }
}

pub(crate) struct Call {
    keys: Keys,
    places: Few<Place>,
    entries: Few<Entry>,
    tasks: SmallVec<[Task; 1]>,
}

impl Call {
    /// A call for `jobs`, each of which is charges on different keys that are decided together.
    pub(crate) fn new<'a>(
        jobs: impl ExactSizeIterator<Item = &'a [Charge]>,
        prefix: &str,
        hasher: &ahash::RandomState,
    ) -> Self {
        let mut jobs = jobs.peekable();
        let charges = jobs.len() * jobs.peek().map_or(0, |job| job.len()).min(4);
        let hasher = (jobs.len() > 1).then_some(hasher);
        let mut call = Self {
            keys: Keys {
                names: Name::with_capacity(48 * charges),
                keys: Few::with_capacity(charges),
                by_name: HashTable::with_capacity(hasher.map_or(0, |_| charges)),
            },
            places: Few::with_capacity(jobs.len()),
            entries: Few::with_capacity(charges),
            tasks: SmallVec::new(),
        };
        for job in jobs {
            let mut place = Place { entry: call.entries.len(), turn: 0 };
            for charge in job {
                let entry = call.entry_for(charge, job.len() as u16, prefix, hasher);
                place = call.add(entry).unwrap_or(place);
            }
            call.places.push(place);
        }
        call
    }

    fn entry_for(
        &mut self,
        charge: &Charge,
        job_size: u16,
        prefix: &str,
        hasher: Option<&ahash::RandomState>,
    ) -> Entry {
        let mut name = Name::new();
        layout::write_name(&mut name, prefix, charge);
        let key = self.keys.index_of(&name, hasher);
        let (operation, rare) =
            (*charge.operation(), self.rare_parts(charge, (&name, key), hasher));
        let back = (self.tasks.iter().rev().take(RECENT)).position(|known| {
            known.operation == operation && known.rare.as_deref() == rare.as_ref()
        });
        if back.is_none() {
            self.tasks.push(Task { operation, rare: rare.map(Box::new) });
        }
        Entry { task: (self.tasks.len() - 1 - back.unwrap_or(0)) as u16, key, times: 1, job_size }
    }

    /// Names the other keys that `charge` needs beside its own, which is `name` at the index `key`.
    fn rare_parts(
        &mut self,
        charge: &Charge,
        (name, key): (&[u8], u16),
        hasher: Option<&ahash::RandomState>,
    ) -> Option<Rare> {
        let (operation, looks_back) = (charge.operation(), charge.looks_back());
        let needs_companion = layout::needs_companion(operation) || looks_back;
        if !needs_companion
            && matches!(operation.action, Action::Take | Action::Probe | Action::Peek)
        {
            return None;
        }
        let mut offset_of = |name: Name| self.keys.index_of(&name, hasher).wrapping_sub(key) as i16;
        Some(Rare {
            companion: if needs_companion { offset_of(layout::companion(name)) } else { 0 },
            receipt: charge
                .receipt()
                .map(|receipt| (offset_of(layout::receipt(name, receipt)), receipt)),
            others: looks_back.then(|| {
                COUNTING.map(|kind| {
                    if kind == operation.params.kind {
                        0
                    } else {
                        offset_of(layout::under(name, kind))
                    }
                })
            }),
            text: layout::text_beside_block(charge).unwrap_or_default().into(),
            name: charge.name(),
            known: charge.known().first().cloned().map(Box::new),
        })
    }

    fn task(&self, entry: &Entry) -> &Task {
        &self.tasks[usize::from(entry.task)]
    }

    /// Adds `entry`, or merges it into the latest on its key and returns its place there.
    fn add(&mut self, entry: Entry) -> Option<Place> {
        let latest = &mut self.keys.keys[usize::from(entry.key)].1;
        if let Some(index) = *latest
            && let earlier = &mut self.entries[index]
            && (earlier.task, earlier.job_size, entry.job_size) == (entry.task, 1, 1)
            && can_merge(&self.tasks[usize::from(entry.task)].operation)
        {
            earlier.times += 1;
            return Some(Place { entry: index, turn: u64::from(earlier.times) - 1 });
        }
        *latest = Some(self.entries.len());
        self.entries.push(entry);
        None
    }

    /// The command, by digest unless Redis has said that it lacks the script. `time` is a manual clock's.
    pub(crate) fn command(&self, with_source: bool, time: Option<u64>) -> Cmd {
        let time = time.map(|time| time / 1_000);
        let batch = self.pack(time);
        let Keys { names, keys, .. } = &self.keys;
        let mut command = Cmd::with_capacity(keys.len() + 5, names.len() + batch.len() + 80);
        match with_source {
            true => command.arg("EVAL").arg(&PROGRAM.source),
            false => command.arg("EVALSHA").arg(&PROGRAM.digest),
        };
        command.arg(keys.len());
        for (name, _) in keys {
            command.arg(&names[name.clone()]);
        }
        command.arg(batch.as_slice()).arg(time);
        command
    }

    fn pack(&self, time: Option<u64>) -> Vec<u8> {
        // Lua counts positions from 1.
        let position = |batch: &Vec<u8>| batch.len() as u32 + 1;
        let mut batch = Vec::with_capacity(200 * self.tasks.len());
        batch.put_u32_le(0);
        batch.put_f64_le(serial() as f64);
        // Each task's params, their position, and its own.
        let mut packed = Few::<(&Params, u32, u32)>::with_capacity(self.tasks.len());
        for Task { operation, rare } in &self.tasks {
            let params = &operation.params;
            let known = packed.iter().rev().take(RECENT).find(|(known, ..)| *known == params);
            let params_at = known.map(|&(_, at, _)| at).unwrap_or_else(|| {
                let at = position(&batch);
                pack::put_params(&mut batch, params, || time.unwrap_or_else(serial));
                at
            });
            packed.push((params, params_at, position(&batch)));
            batch.put_u32_le(params_at);

            pack::put_operation(&mut batch, operation, rare.as_deref());
        }
        let runs_at = position(&batch);
        batch[..4].copy_from_slice(&runs_at.to_le_bytes());

        let mut rest = &self.entries[..];
        while let Some(&Entry { times, job_size, .. }) = rest.first() {
            let size = usize::from(job_size);
            let jobs = jobs_in_run(rest, size);
            [jobs as u16, times, job_size].into_iter().for_each(|number| batch.put_u16_le(number));
            for (place, &Entry { task, key, .. }) in rest[..size].iter().enumerate() {
                let step = if jobs > 1 { rest[size + place].key.wrapping_sub(key) } else { 0 };
                batch.put_u32_le(packed[usize::from(task)].2);
                [key + 1, step].into_iter().for_each(|number| batch.put_u16_le(number));
            }
            rest = &rest[jobs * size..];
        }
        batch
    }

    /// Each job's answers, unless `reply` is not the reply to this call. `jobs` are those given to `new`.
    pub(crate) fn answers<'a>(
        &self,
        jobs: impl ExactSizeIterator<Item = &'a [Charge]> + Clone,
        reply: &[u8],
    ) -> Option<Vec<Replies>> {
        let asked = |entry: &Entry| (&self.task(entry).operation, entry.times);
        let mut rows = reply::rows(reply, self.entries.iter().map(asked))?;
        for (charges, place) in jobs.clone().zip(&self.places).filter(|(_, place)| place.turn > 0) {
            if charges[0].progress().counted_alone.load(Relaxed)
                && let Ok(row) = &mut rows[place.entry]
            {
                row.note_counted_alone(place.turn);
            }
        }
        let answers = jobs.zip(&self.places).map(|(charges, place)| {
            let rows = charges.iter().zip(&mut rows[place.entry..]);
            rows.map(|(charge, row)| reply::answer(row, charge.operation(), place.turn)).collect()
        });
        Some(answers.collect())
    }
}

/// How many jobs of `size` entries, from the first on, make one run.
fn jobs_in_run(entries: &[Entry], size: usize) -> usize {
    let step = |index: usize| entries[index].key.wrapping_sub(entries[index - size].key);
    let continues = |&index: &usize| {
        let (entry, before) = (&entries[index], &entries[index - size]);
        (entry.task, entry.times, entry.job_size) == (before.task, before.times, before.job_size)
            && (index < 2 * size || step(index) == step(index - size))
    };
    1 + (size..entries.len()).take_while(continues).count() / size
}
