//! One script call: the checks in it, merged and packed.
//!
//! `ARGV[1]` is runs of operations that do the same to keys in a row. A run is its first and last key, how
//! many times, whether it opens or closes a group, and its step, of which the rarer half may be left out.
//! All numbers are little-endian, and `f64` where they may be large. `ARGV[2]` is a manual clock's time.

use bytes::BufMut;
use hashbrown::HashTable;
use redis::Cmd;
use smallvec::SmallVec;

use super::{
    job::Job,
    layout::Name,
    program::{Program, meter, program},
    reply::{self, Row, merges},
};
use crate::algorithm::{Action, Step};

/// The most bytes of one run.
const RUN: usize = 72;

struct Operation {
    key: u16,
    step: u16,
    times: u16,
    role: Role,
}

/// An operation's part among those that are decided together. The Lua goes by the same numbers.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Alone,
    First,
    Last,
    Between,
}

impl Operation {
    /// Whether `next` does the same to the next key.
    fn runs_on_to(&self, next: &Self) -> bool {
        (self.key + 1, self.step, self.times, self.role, Role::Alone)
            == (next.key, next.step, next.times, Role::Alone, next.role)
    }
}

/// A job's place in a call: its first operation, and its turn among those merged into that one.
struct Place {
    operation: usize,
    turn: u32,
}

pub(super) struct Call {
    pub jobs: Vec<Job>,
    places: SmallVec<[Place; 1]>,
    /// Each key as the job and the charge that first named it.
    keys: SmallVec<[(usize, usize); 1]>,
    operations: SmallVec<[Operation; 2]>,
    steps: SmallVec<[Step; 1]>,
    meters: u8,
}

impl Call {
    pub(super) fn new(jobs: Vec<Job>, hasher: &ahash::RandomState) -> Self {
        let mut places = SmallVec::with_capacity(jobs.len());
        let mut keys = SmallVec::with_capacity(jobs.len());
        let mut operations = SmallVec::<[Operation; 2]>::with_capacity(jobs.len());
        let mut steps = SmallVec::<[Step; 1]>::new();
        let mut meters = 0;
        // Each key's index, and the latest operation on it.
        let mut seen = HashTable::<(&Name, usize, usize)>::new();
        let hash = |name: &Name| hasher.hash_one(name.as_slice());
        seen.reserve(if jobs.len() > 1 { jobs.len() } else { 0 }, |(name, ..)| hash(name));

        for (job_index, job) in jobs.iter().enumerate() {
            let mut place = Place { operation: operations.len(), turn: 0 };
            for (part, (name, step)) in job.parts.iter().enumerate() {
                meters |= 1 << meter(step.pace.kind);
                let role = match (part == 0, part + 1 == job.parts.len()) {
                    (true, true) => Role::Alone,
                    (true, false) => Role::First,
                    (false, true) => Role::Last,
                    (false, false) => Role::Between,
                };
                let recent = steps.iter().rev().take(8).position(|known| known == step);
                let index = recent.map(|back| steps.len() - 1 - back).unwrap_or_else(|| {
                    steps.push(*step);
                    steps.len() - 1
                }) as u16;
                let mut key = keys.len();
                if jobs.len() > 1 {
                    let entry = seen.entry(
                        hash(name),
                        |(known, ..)| *known == name,
                        |(name, ..)| hash(name),
                    );
                    let (_, known, latest) = entry.or_insert((name, key, usize::MAX)).into_mut();
                    key = *known;
                    if let Some(earlier) = operations.get_mut(*latest)
                        && (earlier.step, earlier.role, role) == (index, Role::Alone, Role::Alone)
                        && merges(step)
                    {
                        place = Place { operation: *latest, turn: earlier.times.into() };
                        earlier.times += 1;
                        continue;
                    }
                    *latest = operations.len();
                }
                if key == keys.len() {
                    keys.push((job_index, part));
                }
                operations.push(Operation { key: key as u16, step: index, times: 1, role });
            }
            places.push(place);
        }
        drop(seen);
        Self { jobs, places, keys, operations, steps, meters }
    }

    /// The command, by digest unless Redis has said that it lacks the script. `time` is a manual
    /// clock's; real time then says nothing of when a key may expire, so each gets an hour more.
    pub(super) fn command(&self, with_source: bool, time: Option<u64>) -> Cmd {
        let runs = || self.operations.chunk_by(Operation::runs_on_to);
        let mut batch = SmallVec::<[u8; 2 * RUN]>::with_capacity(RUN * runs().count());
        for run in runs() {
            let Operation { key, step, times, role } = run[0];
            let mut bytes = [0; RUN];
            let mut rest = &mut bytes[..];
            [key + 1, key + run.len() as u16, times].into_iter().for_each(|n| rest.put_u16_le(n));
            rest.put_u8(role as u8);
            put_step(&mut rest, &self.steps[usize::from(step)]);
            let length = RUN - rest.len();
            batch.extend_from_slice(&bytes[..length]);
        }

        let Program { source, digest } = program(self.meters);
        let mut command =
            Cmd::with_capacity(self.keys.len() + 4, self.keys.len() * 48 + batch.len() + 64);
        match with_source {
            true => command.arg("EVAL").arg(source),
            false => command.arg("EVALSHA").arg(digest),
        };
        command.arg(self.keys.len());
        for &(job, part) in &self.keys {
            command.arg(self.jobs[job].parts[part].0.as_slice());
        }
        command.arg(batch.as_slice()).arg(time.map(|time| time / 1_000));
        command
    }

    /// The rows of `reply`, unless it is not the reply to this call.
    pub(super) fn read(&self, reply: &[u8]) -> Option<Vec<Option<Row>>> {
        let operations = self.operations.iter();
        reply::rows(
            reply,
            operations.map(|operation| (&self.steps[usize::from(operation.step)], operation.times)),
        )
    }

    /// Hands each job its answers. Returns how many operations found a value that is not ours.
    pub(super) fn answer(mut self, rows: &[Option<Row>]) -> usize {
        for (job, place) in self.jobs.iter_mut().zip(&self.places) {
            let parts = job.parts.iter().zip(&rows[place.operation..]);
            let answers =
                parts.map(|((_, step), row)| reply::answer(row, step, place.turn)).collect();
            job.finish(answers);
        }
        rows.iter().filter(|row| row.is_none()).count()
    }
}

fn put_step(batch: &mut impl BufMut, step: &Step) {
    let Step { pace, action, cost, need, patience } = *step;
    let (action, first, second) = match action {
        Action::Take => (1, 0, 0),
        Action::Probe => (2, 0, 0),
        // Breakers never leave the node.
        Action::Peek | Action::Report(..) => (3, 0, 0),
        Action::Force => (4, 0, 0),
        Action::Refund(ticket) => (5, ticket.at, ticket.mark),
        Action::Reset => (6, 0, 0),
        Action::Block(time) => (7, time, 0),
        Action::Lease(life) => (8, life, 0),
        Action::Renew(ticket) => (9, ticket.at, ticket.mark),
    };
    batch.put_slice(&[action, meter(pace.kind), pace.kind as u8]);
    batch.put_u32_le(pace.burst);
    batch.put_f64_le(pace.span as f64);
    batch.put_u32_le(cost);
    batch.put_u32_le(need);
    let rare = [pace.warm_up, pace.block_for, patience, first, second];
    let more = pace.calendar || rare != [0; 5];
    batch.put_u8(more.into());
    if more {
        batch.put_u8(pace.calendar.into());
        rare.into_iter().for_each(|number| batch.put_f64_le(number as f64));
    }
}
