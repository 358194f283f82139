//! The same keys twice, on one clock: in Rust and in Redis.

use std::{
    collections::HashMap,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use super::redis::Redis;
use crate::{
    algorithm::{Action, Kind, Known, OpResult, Operation, Params, Snapshot, State, Ticket},
    clock::{SECOND, serial},
    key::Key,
    quota::Quota,
    store::{
        Charge, Namespace, Progress, Reply, Settling, Target, answer::Replies, redis::codec::Call,
        run,
    },
    table::Id,
};

/// 2030-01-01 00:00:00 UTC.
pub const START: u64 = 1_893_456_000 * SECOND;
pub const KINDS: [Kind; 6] =
    [Kind::Token, Kind::Leaky, Kind::Fixed, Kind::Sliding, Kind::Log, Kind::Slots];

/// What each form answered.
#[derive(Debug, Clone)]
pub struct Both {
    pub rust: (OpResult, Snapshot),
    pub lua: (OpResult, Snapshot),
}

pub struct Pair {
    pub redis: Redis,
    connection: ::redis::Connection,
    has_script: bool,
    /// Each key as a store of opaque values holds it, so that every operation also tests the encoding.
    stored: HashMap<(Kind, Key), Vec<u8>>,
    pub now: u64,
    /// What has happened, for a failure's message.
    pub history: String,
}

pub fn params(kind: Kind, quota: &str) -> Params {
    let quota = quota.parse().map_or_else(|_| quota.parse().unwrap(), Quota::in_flight);
    Params { is_shared: true, ..Params::new(kind, 0, 8 * SECOND) }.for_quota(quota).unwrap()
}

fn charge_with(key: Key, operation: Operation, known: Option<Known>) -> Charge {
    let mut progress = Progress::new(Target { id: Id::of(&key), key, shard: None }, operation);
    progress.settling =
        known.map(|known| Box::new(Settling { known: Some(known), ..Settling::default() }));
    Charge::new(Arc::new(Namespace::new("rule", operation.params.kind, "")), progress)
}

pub fn charge(key: impl Into<Key>, operation: Operation) -> Charge {
    charge_with(key.into(), operation, None)
}

/// The merge that a node sends for its last answer.
fn merge(params: Params, (_, snapshot): &(OpResult, Snapshot)) -> Charge {
    let operation = Operation::new(snapshot.params(params), Action::Merge, 0);
    charge_with("ann".into(), operation, Some(snapshot.clone().into_known(params.kind)))
}

fn heard(Reply { result, snapshot, .. }: Reply) -> (OpResult, Snapshot) {
    (result, Snapshot { seen: serial(), ..snapshot.unwrap_or_default() })
}

pub fn call(jobs: &[Vec<Charge>]) -> Call {
    Call::new(jobs.iter().map(Vec::as_slice), "tq", &ahash::RandomState::new())
}

impl Pair {
    pub fn new() -> Self {
        let redis = Redis::start();
        let connection = ::redis::Client::open(redis.url()).unwrap().get_connection().unwrap();
        let (stored, history) = Default::default();
        Self { redis, connection, has_script: false, stored, now: START, history }
    }

    pub fn clear(&mut self) {
        ::redis::cmd("FLUSHALL").exec(&mut self.connection).unwrap();
        (self.stored, self.history) = Default::default();
        self.now = START;
    }

    /// The script's reply to one call of these jobs.
    pub fn reply(&mut self, call: &Call) -> Vec<u8> {
        let with_source = !std::mem::replace(&mut self.has_script, true);
        let reply = call.command(with_source, Some(self.now)).query(&mut self.connection);
        reply.unwrap_or_else(|error| panic!("{}\n{error}", self.history))
    }

    pub fn in_lua(&mut self, jobs: &[Vec<Charge>]) -> Vec<Replies> {
        let call = call(jobs);
        call.answers(jobs.iter().map(Vec::as_slice), &self.reply(&call)).unwrap()
    }

    fn in_rust(&mut self, charge: &Charge, action: Action) -> (OpResult, Snapshot) {
        let Operation { params, .. } = *charge.operation();
        let name = (params.kind, charge.key().clone());
        let decoded =
            self.stored.get(&name).map(|bytes| State::decode(params.kind, bytes).unwrap());
        let mut state = decoded.unwrap_or_else(|| State::shared(params.kind));
        let mut known = charge.known().to_vec();
        for ((kind, key), bytes) in &self.stored {
            if charge.progress().looks_back.load(Relaxed) && *kind != name.0 && *key == name.1 {
                known.push(State::decode(*kind, bytes).unwrap().export(&params, self.now, 0));
            }
        }
        let (result, idle_at) =
            state.apply_with(&charge.operation().with(action), &known, self.now);
        if idle_at.is_some() {
            self.stored.insert(name, state.encode());
        }
        (result, Snapshot { seen: serial(), ..state.snapshot(&params, self.now) })
    }

    fn job_in_rust(&mut self, job: &[Charge]) -> Vec<(OpResult, Snapshot)> {
        let replies = run::all_or_none(job, |index, operation| {
            let (result, snapshot) = self.in_rust(&job[index], operation.action);
            Ok(Reply { result, snapshot: Some(snapshot), times: 1, ..Reply::default() })
        });
        replies.into_iter().flatten().map(heard).collect()
    }

    /// Runs `jobs` in both forms, in one script call, and returns each charge's answers.
    pub fn run(&mut self, jobs: &[Vec<Charge>]) -> Vec<Both> {
        for (key, operation) in jobs.iter().flatten().map(|it| (it.key(), it.operation())) {
            let Operation { params, action, cost, need, max_wait } = operation;
            let Params { kind, burst, period, .. } = params;
            self.history += &format!(
                "\n{} us, {key} {kind:?} {burst}/{period}: {action:?} {cost} need {need} wait {max_wait}",
                (self.now as i64 - START as i64) / 1_000
            );
        }
        let rust: Vec<_> = jobs.iter().flat_map(|job| self.job_in_rust(job)).collect();
        let lua = self.in_lua(jobs).into_iter().flatten().map(Result::unwrap);
        rust.into_iter().zip(lua).map(|(rust, it)| Both { rust, lua: heard(it) }).collect()
    }

    /// Runs one operation on the key `ann`, and checks that both forms agree.
    #[track_caller]
    pub fn agreed(&mut self, operation: Operation) -> Both {
        let both = self.run(&[vec![charge("ann", operation)]]).remove(0);
        both.must_agree(&self.history);
        both
    }

    /// The same from a node that first meets the key, and so takes over what other algorithms have counted.
    #[track_caller]
    pub fn taken_over(&mut self, operation: Operation) {
        let charge = charge("ann", operation);
        charge.progress().looks_back.store(true, Relaxed);
        self.run(&[vec![charge]])[0].must_agree(&self.history);
    }

    /// Settles in each form the charge that it answered with `charged`, and checks that they agree.
    #[track_caller]
    pub fn settled(&mut self, operation: Operation, action: fn(Ticket) -> Action, charged: &Both) {
        let [in_rust, in_lua] =
            [&charged.rust, &charged.lua].map(|(result, _)| action(result.ticket));
        self.history +=
            &format!("\n{in_lua:?} {} under {}", operation.cost, operation.params.period);
        let rust = self.in_rust(&charge("ann", operation), in_rust);
        let lua =
            self.in_lua(&[vec![charge("ann", operation.with(in_lua))]])[0][0].clone().unwrap();
        Both { rust, lua: heard(lua) }.must_agree(&self.history);
    }

    /// Merges into each form what a node knows that last heard `known` from it. Returns whether that added anything.
    #[track_caller]
    pub fn merged(&mut self, params: Params, known: &Both) -> bool {
        self.history += &format!("\nmerge {:?}", known.lua.1);
        let (rust, _) = self.in_rust(&merge(params, &known.rust), Action::Merge);
        let lua = self.in_lua(&[vec![merge(params, &known.lua)]])[0][0].clone().unwrap().result;
        assert_eq!(rust.raised, lua.raised, "{}", self.history);
        lua.raised
    }

    /// Runs `work`, and then puts both forms back as they were, as a store that starts from an older copy.
    pub fn then_go_back<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let stored = self.stored.clone();
        for key in self.redis.run::<Vec<String>>(&["KEYS", "*"]) {
            assert!(self.redis.run::<bool>(&["COPY", &key, &key, "DB", "1", "REPLACE"]));
        }
        let output = work(self);
        self.redis.run::<()>(&["SWAPDB", "0", "1"]);
        self.stored = stored;
        self.history += "\nthe data goes back";
        output
    }

    /// Empties both forms, as a store that has lost its data.
    pub fn lose_data(&mut self) {
        let (now, history) = (self.now, std::mem::take(&mut self.history));
        self.clear();
        (self.now, self.history) = (now, history + "\nthe data is lost");
    }
}

/// Each period's times, quota and threshold, and what was charged, refunded and granted in it.
/// Lineages are left out, since they are named by the real time.
fn tallies(snapshot: &Snapshot) -> Vec<[u64; 10]> {
    let periods = snapshot
        .ledger
        .iter()
        .flat_map(|ledger| &ledger.periods)
        .filter(|it| !it.tallies.is_empty());
    let mut all: Vec<_> = periods
        .map(|period| {
            let sums = period
                .tallies
                .iter()
                .fold([0; 3], |[a, b, c], it| [a + it.charged, b + it.refunded, c + it.granted]);
            let crate::algorithm::AppliedQuota { burst, overage, calendar } = period.quota;
            [
                period.start,
                period.end,
                period.keep_until,
                burst,
                overage,
                calendar,
                period.told,
                sums[0],
                sums[1],
                sums[2],
            ]
        })
        .collect();
    all.sort_unstable();
    all
}

impl Both {
    /// Times of months are past what a double holds to the nanosecond, so they need only be near.
    #[track_caller]
    pub fn must_agree(&self, history: &str) {
        let exact = |(it, snapshot): &(OpResult, Snapshot)| {
            let flags = (it.allowed, it.blocked, it.block_started);
            (
                flags,
                it.granted,
                it.remaining,
                it.ticket.at,
                snapshot.grant,
                snapshot.pending,
                snapshot.blocks,
                tallies(snapshot),
            )
        };
        let times = |(it, snapshot): &(OpResult, Snapshot)| {
            [it.wait, it.next, it.full_in, snapshot.grant_for, snapshot.blocked_for]
        };
        let near =
            times(&self.rust).iter().zip(times(&self.lua)).all(|(a, b)| a.abs_diff(b) <= 1_000);
        let Self { rust, lua } = self;
        assert!(exact(rust) == exact(lua) && near, "{history}\nRust {rust:?}\nLua  {lua:?}");
    }
}
