//! What a seed draws: a fleet, its rules, and rounds of requests and faults. Times are milliseconds.

use std::{fmt::Write, ops::Range};

use fastrand::Rng;

use crate::billing::{HISTORY, SHARES};

/// How long a request waits for the database.
pub const DEADLINE: u64 = 100;
/// How long requests arrive in each round.
pub const TRAFFIC: u64 = 2_500;
pub const MAX_COST: u64 = 3;
const ROUNDS: usize = 2;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Algorithm {
    TokenBucket,
    LeakyBucket,
    FixedWindow,
    SlidingWindow,
    SlidingLog,
    InFlight,
}

#[derive(Debug, Clone)]
pub struct Rule {
    pub name: String,
    pub algorithm: Algorithm,
    /// The algorithm in odd editions of the rules.
    pub other_algorithm: Algorithm,
    /// The limit in even and in odd editions of the rules: so many a day, or at once. The plan has twice that.
    /// No usage expires within a run, so a key's count is the sum of its costs.
    pub limits: [u64; 2],
    pub has_plan: bool,
    /// Whether the plan is by the week.
    pub has_longer_plan: bool,
    /// Whether only a 401 stays charged.
    pub counts_failures: bool,
    pub blocks: bool,
    /// Whether it has `history` and `notify_at`.
    pub is_billed: bool,
    pub policy: &'static str,
}

impl Rule {
    fn draw(name: String, random: &mut Rng) -> Self {
        use Algorithm::*;
        let kinds = [TokenBucket, FixedWindow, SlidingWindow, SlidingLog, InFlight];
        // A leaky bucket this slow refuses nearly everything, which leaves little for the other rules.
        let algorithm = if random.u8(..12) == 0 { LeakyBucket } else { pick(random, &kinds) };
        let limit = pick(random, if algorithm == InFlight { &[1, 4, 30] } else { &[8, 40, 600] });
        let is_quota = !matches!(algorithm, InFlight | LeakyBucket);
        let has_plan = random.bool();
        let changes = is_quota && random.u8(..5) == 0;
        let other_algorithm = if changes { pick(random, &kinds[..4]) } else { algorithm };
        let has_periods = [algorithm, other_algorithm]
            .iter()
            .all(|it| matches!(it, FixedWindow | SlidingWindow | SlidingLog));
        Self {
            name,
            algorithm,
            other_algorithm,
            limits: [limit, limit + random.u64(..=limit / 2)],
            has_plan,
            has_longer_plan: has_plan && has_periods && random.bool(),
            counts_failures: is_quota && random.u8(..3) == 0,
            blocks: is_quota && random.u8(..3) == 0,
            is_billed: false,
            policy: pick(random, &["local", "local", "split", "split", "allow", "deny"]),
        }
    }

    pub fn least_limit(&self) -> u64 {
        self.limits[0]
    }

    pub fn greatest_limit(&self) -> u64 {
        // Requests without the plan have their day's quota, whatever the week has used.
        self.limits[1] * (1 + u64::from(self.has_plan) + u64::from(self.has_longer_plan))
    }

    pub fn longest_period(&self) -> &'static str {
        if self.has_longer_plan { "week" } else { "day" }
    }

    /// The lines that say where the rule's counts are stored.
    pub fn identity(&self, edition: usize) -> String {
        let algorithm = match [self.algorithm, self.other_algorithm][edition % 2] {
            Algorithm::TokenBucket => "algorithm = 'token-bucket'",
            Algorithm::LeakyBucket => "algorithm = 'leaky-bucket'\nmax_wait = '1ms'",
            Algorithm::FixedWindow => "algorithm = 'fixed-window'",
            Algorithm::SlidingWindow => "algorithm = 'sliding-window'",
            Algorithm::SlidingLog => "algorithm = 'sliding-log'",
            Algorithm::InFlight => "",
        };
        format!("[[rule]]\nname = '{}'\nkey = 'header:client'\n{algorithm}\n", self.name)
    }

    fn text(&self, edition: usize) -> String {
        let (limit, mut text) = (self.limits[edition % 2], self.identity(edition));
        let mut line = |line: &str| writeln!(text, "{line}").unwrap();
        line(&format!("on_store_error = '{}'\nreveal_key = true", self.policy));
        let plan = if self.algorithm == Algorithm::InFlight {
            line(&format!("in_flight = {limit}"));
            format!("{}", 2 * limit)
        } else {
            line(&format!("limit = '{limit}/day'\ncost = 'header:cost'"));
            format!("'{}/{}'", 2 * limit, self.longest_period())
        };
        if self.has_plan {
            line(&format!("plan = 'header:plan'\nplans = {{ pro = {plan} }}"));
        }
        if self.counts_failures {
            line("count = [401]");
        }
        if self.is_billed {
            line(&format!("history = {HISTORY}\nnotify_at = {SHARES:?}"));
        }
        if self.blocks {
            line("block_for = '1h'");
        }
        text
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// A read and a write together take about the deadline.
    Slow,
    /// Calls fail at once, and do not run.
    Refused,
    /// Calls and replies are held until the fault ends.
    Stalled,
    /// Some writes end in doubt, whether or not they were made.
    Lossy,
}

#[derive(Debug, Clone)]
pub struct Outage {
    pub fault: Fault,
    pub during: Range<u64>,
    /// One bit for each node that it hits.
    pub nodes: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Way {
    /// Through the layer. The handler answers 401 if `fails`, and the client may leave after some time.
    Http { fails: bool, leaves_after: Option<u64> },
    /// `Limiter::check_n` on one rule, and then `Permit::settle` with the true cost. A plan's quota comes by
    /// `with_quota`.
    Estimate { rule: usize, actual: u64 },
    /// `Limiter::charge` on one rule.
    LateCharge { rule: usize },
}

#[derive(Debug, Clone, Copy)]
pub struct Request {
    pub client: usize,
    pub cost: u64,
    pub on_plan: bool,
    /// How long its work takes.
    pub takes: u64,
    pub way: Way,
}

#[derive(Debug, Clone, Copy)]
pub enum Event {
    Request {
        node: usize,
        request: Request,
    },
    Reload {
        node: usize,
        edition: usize,
    },
    EmptyRestart,
    /// A copy of the data is saved.
    Save,
    /// The database goes back to one of the copies.
    GoBack {
        choice: usize,
    },
    /// The database loses one client's keys.
    Evict {
        client: usize,
    },
    /// The node ends without a flush, and a new one takes its place.
    Death {
        node: usize,
    },
    Reset {
        node: usize,
        rule: usize,
        client: usize,
    },
    Grant {
        node: usize,
        rule: usize,
        client: usize,
        amount: u64,
    },
    /// The date moves on to the start of the next day.
    Midnight,
}

#[derive(Debug)]
pub struct Round {
    pub outages: Vec<Outage>,
    /// In order, each with its time since the round began.
    pub events: Vec<(u64, Event)>,
}

#[derive(Debug)]
pub struct Scenario {
    pub nodes: usize,
    pub clients: usize,
    pub rules: Vec<Rule>,
}

fn pick<T: Copy>(random: &mut Rng, from: &[T]) -> T {
    from[random.usize(..from.len())]
}

impl Scenario {
    pub fn draw(random: &mut Rng) -> (Self, Vec<Round>) {
        let most_nodes = pick(random, &[1, 3, 3, 3, 6, 6, 20]);
        let rules = 0..pick(random, &[1, 1, 2, 3]);
        let scenario = Self {
            nodes: random.usize(1..=most_nodes),
            clients: random.usize(1..=5),
            rules: rules.map(|index| Rule::draw(format!("rule{index}"), random)).collect(),
        };
        let rounds: Vec<_> = (0..ROUNDS).map(|_| scenario.draw_round(random)).collect();
        (scenario, rounds)
    }

    /// Bills two in three of the rules that are fixed windows in every edition.
    pub fn draw_billing(&mut self, random: &mut Rng) {
        for rule in &mut self.rules {
            let is_fixed = [rule.algorithm, rule.other_algorithm] == [Algorithm::FixedWindow; 2];
            rule.is_billed = is_fixed && random.u8(..3) > 0;
        }
    }

    pub fn rules_text(&self, edition: usize) -> String {
        self.rules.iter().map(|rule| rule.text(edition)).collect()
    }

    fn draw_round(&self, random: &mut Rng) -> Round {
        let mut outages: Vec<_> = (0..random.u8(..5)).map(|_| draw_outage(random)).collect();
        let mut events = Vec::new();
        for _ in 0..random.u8(4..20) {
            // Requests come in bursts, some of them just as a fault begins.
            let start = match random.choice(&outages).filter(|_| random.bool()) {
                Some(outage) => outage.during.start.saturating_sub(random.u64(..60)),
                None => random.u64(..TRAFFIC),
            };
            for _ in 0..random.u8(1..7) {
                let (node, request) = (random.usize(..self.nodes), self.draw_request(random));
                events.push((start + random.u64(..40), Event::Request { node, request }));
            }
        }
        for _ in 0..random.u8(..4) {
            let (node, edition) = (random.usize(..self.nodes), random.usize(..2));
            events.push((random.u64(..TRAFFIC), Event::Reload { node, edition }));
        }
        if random.u8(..3) == 0 {
            let at = random.u64(..TRAFFIC);
            let during = at..at + pick(random, &[0, 30, 600]);
            outages.push(Outage { fault: Fault::Refused, during, nodes: u32::MAX });
            events.push((at, Event::EmptyRestart));
        }
        let has_only_days = self
            .rules
            .iter()
            .all(|it| [it.algorithm, it.other_algorithm] == [Algorithm::FixedWindow; 2]);
        for _ in 0..random.u8(..4) {
            let (node, rule, client) = (
                random.usize(..self.nodes),
                random.usize(..self.rules.len()),
                random.usize(..self.clients),
            );
            let has_quota =
                !matches!(self.rules[rule].algorithm, Algorithm::InFlight | Algorithm::LeakyBucket);
            let event = match random.u8(..14) {
                0 | 1 => Event::GoBack { choice: random.usize(..) },
                2..5 => Event::Evict { client },
                5 => Event::Death { node },
                6 if has_quota => Event::Reset { node, rule, client },
                7 | 8 if has_quota => {
                    Event::Grant { node, rule, client, amount: random.u64(1..20) }
                }
                9..12 if has_only_days => Event::Midnight,
                _ => Event::Save,
            };
            events.push((random.u64(..TRAFFIC), event));
        }
        events.push((random.u64(..TRAFFIC), Event::Save));
        events.sort_by_key(|&(at, _)| at);
        Round { outages, events }
    }

    fn draw_request(&self, random: &mut Rng) -> Request {
        let (client, rule) = (random.usize(..self.clients), random.usize(..self.rules.len()));
        let has_quota = self.rules[rule].algorithm != Algorithm::InFlight;
        let way = match random.u8(..12) {
            0 if has_quota => Way::Estimate { rule, actual: random.u64(..=MAX_COST) },
            1 if has_quota && client != 0 => Way::LateCharge { rule },
            // The first client never fails a login, and sees its requests through.
            _ if client == 0 => Way::Http { fails: false, leaves_after: None },
            _ => Way::Http {
                fails: random.bool(),
                leaves_after: (random.u8(..5) == 0).then(|| random.u64(..2 * DEADLINE)),
            },
        };
        // The longest work outlasts the renewal of a slot.
        let most = if random.u8(..40) == 0 { 3_000 } else { pick(random, &[0, 30, 400]) };
        let (cost, takes) = (random.u64(1..=MAX_COST), random.u64(..=most));
        Request { client, cost, on_plan: random.u8(..3) == 0, takes, way }
    }
}

fn draw_outage(random: &mut Rng) -> Outage {
    use Fault::*;
    let fault = pick(random, &[Slow, Slow, Refused, Refused, Stalled, Stalled, Lossy]);
    // The queue gives up on a call after five seconds, and a slot's TTL is eight.
    let most = if random.u8(..25) == 0 { 10_000 } else { pick(random, &[2 * DEADLINE, 1_200]) };
    let start = random.u64(..TRAFFIC);
    let nodes = if random.bool() { u32::MAX } else { random.u32(..) };
    Outage { fault, during: start..start + random.u64(most / 4..most), nodes }
}
