//! One script call: the checks in it, merged and packed, and its reply taken apart.
//!
//! All numbers are little-endian, and `f64` where Lua must do sums with them. `ARGV[1]` is a header
//! (the time or 0, seconds added to each TTL, the number of operations, whether to `MGET`), the
//! operations (key, where its step lies, how many times, the size of its group), then the steps. The
//! reply is Redis's time, then for each operation its status, count granted, wait, mark and snapshot.

use std::sync::OnceLock;

use bytes::{Buf, BufMut};
use hashbrown::HashTable;
use redis::Cmd;
use smallvec::SmallVec;

use super::{job::Job, layout::Name};
use crate::{
    algorithm::{Action, Kind, Reading, Snapshot, State, Step, Ticket},
    store::{Answer, Answers, StoreError},
};

const HEADER: usize = 13;
const OPERATION: usize = 10;
const STEP: usize = 63;
const REPLY: usize = 49;
const BLOCKED: u8 = 1;
const FOREIGN: u8 = 2;

const METERS: [&str; 4] = [
    include_str!("lua/bucket.lua"),
    include_str!("lua/window.lua"),
    include_str!("lua/log.lua"),
    include_str!("lua/slots.lua"),
];

fn meter(kind: Kind) -> usize {
    match kind {
        Kind::Token | Kind::Leaky => 0,
        Kind::Fixed | Kind::Sliding => 1,
        Kind::Log => 2,
        Kind::Slots | Kind::Breaker => 3,
    }
}

/// The source and digest of the script for a set of meters. Redis defines a script's functions anew
/// on each call, so a call should not carry those that it does not use.
fn script(meters: usize) -> &'static (String, String) {
    static SCRIPTS: [OnceLock<(String, String)>; 16] = [const { OnceLock::new() }; 16];
    SCRIPTS[meters].get_or_init(|| {
        let used = METERS.iter().enumerate().filter(|(bit, _)| meters >> bit & 1 == 1);
        let used: String = used.map(|(_, source)| *source).collect();
        let source =
            [include_str!("lua/prelude.lua"), &used, include_str!("lua/account.lua")].concat();
        let digest = redis::Script::new(&source).get_hash().to_owned();
        (source, digest)
    })
}

struct Operation {
    key: u16,
    step: u16,
    times: u16,
    together: u16,
}

/// A job's place in a call: its first operation, and its turn among those merged into that one.
struct Place {
    operation: usize,
    turn: u32,
}

pub(super) struct Call {
    pub jobs: Vec<Job>,
    places: Vec<Place>,
    /// Each key as the job and the charge that first named it.
    keys: Vec<(usize, usize)>,
    operations: Vec<Operation>,
    steps: SmallVec<[Step; 2]>,
    meters: usize,
}

impl Call {
    pub(super) fn new(jobs: Vec<Job>, hasher: &ahash::RandomState) -> Self {
        let mut places = Vec::with_capacity(jobs.len());
        let mut keys = Vec::with_capacity(jobs.len());
        let mut operations = Vec::<Operation>::with_capacity(jobs.len());
        let mut steps = SmallVec::<[Step; 2]>::new();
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
        let steps_at = HEADER + OPERATION * self.operations.len();
        let mut batch = Vec::with_capacity(steps_at + STEP * self.steps.len());
        batch.put_f64_le(time.map_or(0, |time| time / 1_000) as f64);
        batch.put_u16_le(if time.is_some() { 3_600 } else { 1 });
        batch.put_u16_le(self.operations.len() as u16);
        batch.put_u8((self.meters & 0b11 != 0).into());
        for operation in &self.operations {
            batch.put_u16_le(operation.key + 1);
            batch.put_u32_le((steps_at + STEP * usize::from(operation.step) + 1) as u32);
            batch.put_u16_le(operation.times);
            batch.put_u16_le(operation.together);
        }
        self.steps.iter().for_each(|step| put_step(&mut batch, step));

        let (source, digest) = script(self.meters);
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

    pub(super) fn fits(&self, reply: &[u8]) -> bool {
        reply.len() == 8 + REPLY * self.operations.len()
    }

    /// Hands each job its answers from a reply that [`fits`](Self::fits). Returns how many
    /// operations found a value that is not ours.
    pub(super) fn answer(self, mut reply: &[u8]) -> usize {
        let now = reply.get_f64_le() as u64;
        for (job, place) in self.jobs.into_iter().zip(self.places) {
            let rows = reply[REPLY * place.operation..].chunks_exact(REPLY);
            let answers: Answers = job
                .parts
                .iter()
                .zip(rows)
                .map(|((_, step), row)| read(row, step, place.turn, now))
                .collect();
            job.finish(answers);
        }
        reply.iter().step_by(REPLY).filter(|&&status| status == FOREIGN).count()
    }
}

/// Whether each of several such steps can be told its own answer from their one reply.
fn merges(step: &Step) -> bool {
    step.action == Action::Take && step.patience == 0 && step.pace.kind != Kind::Slots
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
    batch.put_slice(&[action, pace.kind as u8, pace.calendar.into()]);
    batch.put_u32_le(pace.burst);
    [pace.span, pace.warm_up, pace.block_for]
        .iter()
        .for_each(|&time| batch.put_f64_le(time as f64));
    batch.put_u32_le(cost);
    batch.put_u32_le(need);
    [patience, first, second].iter().for_each(|&number| batch.put_f64_le(number as f64));
}

fn read(mut row: &[u8], step: &Step, turn: u32, now: u64) -> Result<Answer, StoreError> {
    let status = row.get_u8();
    if status == FOREIGN {
        return Err(StoreError::ForeignValue);
    }
    let [granted, wait, mark, x, y, z] = [(); 6].map(|()| row.get_f64_le() as u64);
    let (granted, snapshot): (u32, Snapshot) = (granted as u32, [x, y, z]);
    let leasing = matches!(step.action, Action::Lease(_));
    let allowed = leasing || turn < granted;
    // The wait and the block belong to the first that was refused, not to those merged ahead of it.
    let passed_at_once = allowed && merges(step);
    let mut reading = Reading {
        allowed,
        blocked: status == BLOCKED && !passed_at_once,
        granted: if leasing { granted } else { 0 },
        wait: if passed_at_once { 0 } else { wait },
        ticket: Ticket { at: now, mark },
        ..Reading::default()
    };
    let now = now.saturating_mul(1_000);
    State::restore(&step.pace, snapshot, &reading, now).describe(&step.pace, &mut reading, now);
    if passed_at_once {
        let behind = (granted - turn - 1).saturating_mul(step.cost);
        reading.remaining = reading.remaining.saturating_add(behind);
    }
    Ok(Answer { reading, snapshot })
}
