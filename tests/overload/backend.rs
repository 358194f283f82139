//! A seeded simulation of a backend with a fixed number of workers and a queue, behind a real limiter.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
    time::Duration,
};

use futures_util::FutureExt;
use tower_quota::{Limiter, LimiterBuilder, ManualClock, Permit};

/// How service times vary about their mean.
#[derive(Debug, Clone, Copy)]
pub enum Noise {
    /// By a tenth either way.
    Slight,
    Exponential,
    /// One request in ten is 20 times as slow as the rest, and each is log-normal.
    Mixed,
}

#[derive(Debug, Clone, Copy)]
pub struct Backend {
    pub workers: usize,
    /// The mean service time, in seconds.
    pub service: f64,
    pub noise: Noise,
}

impl Backend {
    pub const fn new(workers: usize, service: f64, noise: Noise) -> Self {
        Self { workers, service, noise }
    }

    /// Requests a second.
    pub fn capacity(&self) -> f64 {
        self.workers as f64 / self.service
    }

    pub fn unloaded_p99(&self) -> f64 {
        let mut random = fastrand::Rng::with_seed(0);
        p99((0..10_000).map(|_| self.draw(&mut random)).collect())
    }

    fn draw(&self, random: &mut fastrand::Rng) -> f64 {
        self.service
            * match self.noise {
                Noise::Slight => 0.9 + 0.2 * random.f64(),
                Noise::Exponential => exponential(random),
                Noise::Mixed => {
                    let normal = (2.0 * exponential(random)).sqrt()
                        * (std::f64::consts::TAU * random.f64()).cos();
                    let route = if random.f64() < 0.1 { 20.0 } else { 1.0 };
                    route / 2.9 * (0.5 * normal - 0.125).exp()
                }
            }
    }
}

fn exponential(random: &mut fastrand::Rng) -> f64 {
    -(1.0 - random.f64()).ln()
}

fn p99(mut latencies: Vec<f64>) -> f64 {
    let Some(last) = latencies.len().checked_sub(1) else { return f64::NAN };
    *latencies.select_nth_unstable_by(last * 99 / 100, f64::total_cmp).1
}

/// What happened in some seconds. A request counts in the second that it was refused or answered in.
#[derive(Debug, Clone, Default)]
pub struct Tally {
    seconds: f64,
    pub offered: f64,
    pub shed: f64,
    pub failed: f64,
    pub priority_offered: f64,
    pub priority_shed: f64,
    latencies: Vec<f64>,
}

impl Tally {
    /// Successes a second.
    pub fn goodput(&self) -> f64 {
        self.goodput_within(f64::INFINITY)
    }

    pub fn goodput_within(&self, deadline: f64) -> f64 {
        self.latencies.iter().filter(|&&latency| latency <= deadline).count() as f64 / self.seconds
    }

    pub fn p99(&self) -> f64 {
        p99(self.latencies.clone())
    }
}

struct Job {
    permit: Permit,
    arrived: f64,
}

pub struct Simulation {
    pub backend: Backend,
    /// The share of requests that have priority.
    pub priority: f64,
    /// The share of requests that fail whatever the load.
    pub broken: f64,
    /// The backend fails a request at once if this many wait.
    pub queue_limit: usize,
    /// No more than this many are under way, as with a load generator's connections.
    pub clients: usize,
    limiters: [Limiter; 2],
    clock: ManualClock,
    random: fastrand::Rng,
    now: u64,
    queue: VecDeque<Job>,
    /// By the nanosecond at which they end.
    working: BTreeMap<u64, Job>,
    seconds: Vec<Tally>,
}

impl Simulation {
    pub fn new(rule: LimiterBuilder, backend: Backend, seed: u64) -> Self {
        let clock = ManualClock::new();
        let limiter = rule.clock(clock.clone()).build().unwrap();
        Self {
            backend,
            priority: 0.0,
            broken: 0.0,
            queue_limit: usize::MAX,
            clients: usize::MAX,
            limiters: [limiter.clone(), limiter.with_priority()],
            clock,
            random: fastrand::Rng::with_seed(seed),
            now: 0,
            queue: VecDeque::new(),
            working: BTreeMap::new(),
            seconds: Vec::new(),
        }
    }

    /// Offers Poisson arrivals at `rate` a second, and returns what became of these `seconds`.
    pub fn run(&mut self, seconds: usize, rate: f64) -> Tally {
        let span = self.seconds.len()..self.seconds.len() + seconds;
        self.seconds.resize(span.end, Tally::default());
        let end = span.end as u64 * 1_000_000_000;
        while self.now < end {
            let arrival = end.min(self.now + (exponential(&mut self.random) / rate * 1e9) as u64);
            while let Some(first) = self.working.first_entry().filter(|job| *job.key() < arrival) {
                let (time, job) = first.remove_entry();
                self.move_to(time);
                self.answer(job);
            }
            self.move_to(arrival);
            if arrival < end && self.queue.len() + self.working.len() < self.clients {
                self.arrive();
            }
        }
        self.tally(span)
    }

    pub fn tally(&self, span: Range<usize>) -> Tally {
        let mut sum = Tally { seconds: span.len() as f64, ..Tally::default() };
        for second in &self.seconds[span] {
            sum.offered += second.offered;
            sum.shed += second.shed;
            sum.failed += second.failed;
            sum.priority_offered += second.priority_offered;
            sum.priority_shed += second.priority_shed;
            sum.latencies.extend(&second.latencies);
        }
        sum
    }

    fn move_to(&mut self, time: u64) {
        self.clock.advance(Duration::from_nanos(time - self.now));
        self.now = time;
    }

    fn second(&mut self) -> &mut Tally {
        &mut self.seconds[(self.now / 1_000_000_000) as usize]
    }

    fn arrive(&mut self) {
        let priority = self.random.f64() < self.priority;
        let verdict = self.limiters[usize::from(priority)].check(0u64).now_or_never().unwrap();
        let second = self.second();
        second.offered += 1.0;
        second.shed += f64::from(verdict.is_err());
        second.priority_offered += f64::from(priority);
        second.priority_shed += f64::from(priority && verdict.is_err());
        let Ok(permit) = verdict else { return };
        if self.queue.len() >= self.queue_limit {
            return self.fail(permit);
        }
        self.queue.push_back(Job { permit, arrived: self.now as f64 });
        self.employ();
    }

    fn answer(&mut self, Job { permit, arrived }: Job) {
        if self.random.f64() < self.broken {
            self.fail(permit);
        } else {
            let latency = (self.now as f64 - arrived) / 1e9;
            self.second().latencies.push(latency);
        }
        self.employ();
    }

    fn fail(&mut self, permit: Permit) {
        self.second().failed += 1.0;
        permit.fail();
    }

    fn employ(&mut self) {
        while self.working.len() < self.backend.workers
            && let Some(job) = self.queue.pop_front()
        {
            let ends = self.now + (self.backend.draw(&mut self.random) * 1e9) as u64;
            let free = (ends..).find(|time| !self.working.contains_key(time)).unwrap();
            self.working.insert(free, job);
        }
    }
}
