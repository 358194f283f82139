//! One script call: the checks in it, merged and packed.
//!
//! All numbers are little-endian, and `f64` where Lua must do sums with them. `ARGV[1]` is a header (the
//! time or 0, seconds added to each TTL, the number of operations, whether to `MGET`), then runs of
//! operations (the first key, how many keys in a row, where their step lies, how many times, the size of
//! their group), then the steps.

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

const HEADER: usize = 13;
const RUN: usize = 12;
const STEP: usize = 64;

struct Operation {
    key: u16,
    step: u16,
    times: u16,
    together: u16,
}

impl Operation {
    /// Whether `next` does the same to the next key.
    fn runs_on_to(&self, next: &Self) -> bool {
        (self.key + 1, self.step, self.times, self.together, 1)
            == (next.key, next.step, next.times, 1, next.together)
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
            let together = job.parts.len() as u16;
            for (part, (name, step)) in job.parts.iter().enumerate() {
                meters |= 1 << meter(step.pace.kind);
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
                        && (earlier.step, earlier.together, together) == (index, 1, 1)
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
                operations.push(Operation { key: key as u16, step: index, times: 1, together });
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
        let steps_at = HEADER + RUN * runs().count();
        let mut batch = Vec::with_capacity(steps_at + STEP * self.steps.len());
        batch.put_f64_le(time.map_or(0, |time| time / 1_000) as f64);
        batch.put_u16_le(if time.is_some() { 3_600 } else { 0 });
        batch.put_u16_le(self.operations.len() as u16);
        batch.put_u8((self.meters & 0b11 != 0).into());
        for run in runs() {
            let Operation { key, step, times, together } = run[0];
            batch.put_u16_le(key + 1);
            batch.put_u16_le(run.len() as u16);
            batch.put_u32_le((steps_at + STEP * usize::from(step) + 1) as u32);
            batch.put_u16_le(times);
            batch.put_u16_le(together);
        }
        self.steps.iter().for_each(|step| put_step(&mut batch, step));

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
        command.arg(batch);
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

fn put_step(batch: &mut Vec<u8>, step: &Step) {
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
    batch.put_slice(&[action, meter(pace.kind), pace.kind as u8, pace.calendar.into()]);
    batch.put_u32_le(pace.burst);
    [pace.span, pace.warm_up, pace.block_for]
        .iter()
        .for_each(|&time| batch.put_f64_le(time as f64));
    batch.put_u32_le(cost);
    batch.put_u32_le(need);
    [patience, first, second].iter().for_each(|&number| batch.put_f64_le(number as f64));
}
