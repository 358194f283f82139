//! Takes one seed's fleet through its rounds.

use std::{
    cell::{Cell, RefCell},
    mem::take,
    sync::{Arc, Mutex, atomic::Ordering::Relaxed},
    time::{Duration, SystemTime},
};

use fastrand::Rng;
use futures_util::future::join_all;
use tokio::{runtime, task::JoinSet, time::Instant};
use tower_quota::{ManualClock, Reason, Rules};
use tracing_subscriber::layer::SubscriberExt;

use crate::{
    audit::{Auditor, is_within_limit},
    database::Database,
    doubts::Doubts,
    ledger::{Costs, Ledger, Report, client_name},
    network::{Link, Network, pause},
    node::{Node, Refused},
    sabotage::Without,
    scenario::{Algorithm, Event, Request, Round, Scenario, Way},
    server::Server,
};

/// How long a node may take to return to its store, and how long it may refuse a key by its cache.
const RETURN: u64 = 500;
const CACHED_REFUSAL: u64 = 1_000;
const SLOT_TTL: u64 = 8_000;
/// How long a charge that is never settled stays pending.
const PENDING_FOR: Duration = Duration::from_secs(300);

pub fn run(seed: u64, without: Option<Without>) -> Report {
    run_on(seed, without, false)
}

/// On Redis a run takes real time, and does not repeat exactly.
pub fn run_on(seed: u64, without: Option<Without>, on_redis: bool) -> Report {
    // Billing has a generator of its own, so that a seed has the same faults with and without it.
    play(seed, without, on_redis, Some(Rng::with_seed(!seed)))
}

pub fn run_unbilled(seed: u64) -> Report {
    play(seed, None, false, None)
}

fn play(seed: u64, without: Option<Without>, on_redis: bool, billing: Option<Rng>) -> Report {
    // The limiters draw from this thread's generator.
    fastrand::seed(seed);
    let (mut scenario, rounds) = Scenario::draw(&mut Rng::new());
    if let Some(mut random) = billing {
        scenario.draw_billing(&mut random);
    }
    let mut events = rounds.iter().flat_map(|round| &round.events);
    let loses_data = events.any(|(_, it)| {
        matches!(it, Event::EmptyRestart | Event::GoBack { .. } | Event::Evict { .. })
    });
    let (clock, ledger) = (ManualClock::new(), Arc::<Ledger>::default());
    let _log = tracing::subscriber::set_default(
        tracing_subscriber::registry().with(Doubts { ledger: ledger.clone(), loses_data }),
    );
    // Tokio's paused time moves only while its thread is parked, and the limiters' clock follows it.
    let (follower, followed) = (clock.clone(), Mutex::new(None));
    let follow = Arc::new(move || {
        let before = followed.lock().unwrap().replace(Instant::now());
        follower.advance(before.map_or(Duration::ZERO, |before| before.elapsed()));
    });
    let follow_first = follow.clone();
    let mut runtime = runtime::Builder::new_current_thread();
    if on_redis {
        runtime.enable_io();
    }
    runtime.enable_time().start_paused(!on_redis).on_thread_unpark(move || follow());
    runtime.build().unwrap().block_on(async {
        follow_first();
        let fleet = Fleet::new(scenario, ledger.clone(), clock, without, on_redis);
        for round in &rounds {
            fleet.disturb(round).await;
            fleet.settle().await;
            fleet.audit(false).await;
        }
        fleet.serve_those_within_their_limits().await;
        fleet.outwait_doubted_slots().await;
        fleet.outwait_pending_charges().await;
        ledger.take_report()
    })
}

struct Fleet {
    scenario: Arc<Scenario>,
    editions: [Rules; 2],
    network: Arc<Network>,
    server: Server,
    clock: ManualClock,
    without: Option<Without>,
    nodes: RefCell<Vec<Node>>,
    dead: RefCell<Vec<Node>>,
    /// Whether anything has gone wrong yet.
    is_disturbed: Cell<bool>,
    /// Whether a node has died, or the data has gone back.
    has_orphans: Cell<bool>,
    ledger: Arc<Ledger>,
    auditor: Auditor,
}

impl Fleet {
    fn new(
        scenario: Scenario,
        ledger: Arc<Ledger>,
        clock: ManualClock,
        without: Option<Without>,
        on_redis: bool,
    ) -> Self {
        let scenario = Arc::new(scenario);
        let editions: [Rules; 2] = [0, 1].map(|it| scenario.rules_text(it).parse().unwrap());
        let network = Arc::new(Network::new(Database::new(clock.clone())));
        network.trace(|| format!("{scenario:?}"));
        let (auditor, server) = (
            Auditor::new(&scenario, clock.clone()),
            Server::new(network.clone(), clock.clone(), on_redis),
        );
        let (nodes, dead) = Default::default();
        let fleet = Self {
            scenario,
            editions,
            network,
            server,
            clock,
            without,
            nodes,
            dead,
            is_disturbed: on_redis.into(),
            has_orphans: false.into(),
            ledger,
            auditor,
        };
        *fleet.nodes.borrow_mut() =
            (0..fleet.scenario.nodes).map(|place| fleet.start_node(place, place)).collect();
        fleet
    }

    fn start_node(&self, place: usize, number: usize) -> Node {
        let (link, rules) =
            (Link::new(self.network.clone(), place, Rng::new()), self.editions[0].clone());
        let store = self.server.store(link.clone(), self.without);
        Node::new(
            self.scenario.clone(),
            self.ledger.clone(),
            rules,
            link,
            self.clock.clone(),
            store,
            number,
        )
    }

    fn node(&self, place: usize) -> Node {
        self.nodes.borrow()[place].clone()
    }

    /// Does an event that is not a request. An admin action goes on in `actions`.
    fn make_happen(&self, event: Event, actions: &mut JoinSet<()>) {
        self.network.trace(|| format!("{event:?}"));
        let (ledger, rules) = (self.ledger.clone(), &self.scenario.rules);
        self.is_disturbed.set(self.is_disturbed.get() || !matches!(event, Event::Save));
        self.has_orphans.set(
            self.has_orphans.get() || matches!(event, Event::Death { .. } | Event::GoBack { .. }),
        );
        let loses = |client: &str| match event {
            Event::Evict { client: evicted } => client == client_name(evicted),
            event => matches!(event, Event::EmptyRestart | Event::GoBack { .. }),
        };
        for (rule, client) in rules
            .iter()
            .flat_map(|rule| (0..self.scenario.clients).map(move |it| (rule, client_name(it))))
        {
            ledger.edit(&rule.name, &client, |entry| entry.losses += u64::from(loses(&client)));
        }
        match event {
            Event::Request { .. } => {}
            Event::Reload { node, edition } => {
                self.node(node).handle().reload(self.editions[edition].clone()).unwrap()
            }
            Event::EmptyRestart => {
                self.server.lose(None);
                ledger.count("empty restarts");
            }
            Event::Evict { client } => {
                self.server.lose(Some(&client_name(client)));
                ledger.count("evictions");
            }
            Event::Save => self.server.save(),
            Event::GoBack { choice } if self.server.go_back(choice) => {
                ledger.count("older copies");
                // A key that goes back may miss what other nodes settle before its merge.
                for (rule, client) in rules
                    .iter()
                    .flat_map(|rule| (0..self.scenario.clients).map(move |it| (rule, it)))
                {
                    let has_others =
                        self.scenario.nodes > 1 || rule.algorithm != rule.other_algorithm;
                    ledger.edit(&rule.name, &client_name(client), |entry| {
                        entry.may_lack_charges |= has_others;
                        entry.may_lack_refunds |= has_others;
                    });
                }
            }
            Event::GoBack { .. } => {}
            Event::Death { node } => {
                let successor =
                    self.start_node(node, self.scenario.nodes + self.dead.borrow().len());
                let dead = std::mem::replace(&mut self.nodes.borrow_mut()[node], successor);
                dead.link.is_dead.store(true, Relaxed);
                self.dead.borrow_mut().push(dead);
                ledger.count("deaths");
            }
            Event::Reset { node, rule, client } => {
                let (limiter, client) =
                    (self.node(node).limiter(&rules[rule]), client_name(client));
                let number = self.node(node).number;
                ledger.edit(&rules[rule].name, &client, |entry| {
                    // The node may die with the reset, and one that has to wait also forgives what ran meanwhile.
                    entry.by_node.entry(number).or_default().given_back +=
                        entry.ran + entry.running;
                    entry.forgiven += entry.ran + entry.running + entry.in_round.given_back;
                    // A request that has ended may still have its charge on the way.
                    entry.excess += entry.in_round.ran;
                    entry.start_afresh();
                    (entry.may_lack_charges, entry.may_lose_block) = (true, true);
                });
                ledger.count("resets");
                actions.spawn(async move { _ = limiter.reset(client).await });
            }
            Event::Grant { node, rule, client, amount } => {
                let (node, rule, client) =
                    (self.node(node), rules[rule].clone(), client_name(client));
                let fresh_starts = ledger.get(&rule.name, &client).fresh_starts;
                ledger.count("grants");
                actions.spawn(async move {
                    let is_made = node.limiter(&rule).grant(&*client, amount).await.is_ok();
                    ledger.edit(&rule.name, &client, |entry| {
                        match is_made && entry.fresh_starts == fresh_starts && fresh_starts == 0 {
                            true => {
                                entry.granted += amount;
                                entry.in_round.given_back += amount;
                                entry.by_node.entry(node.number).or_default().given_back += amount;
                            }
                            false => entry.perhaps_granted += amount,
                        }
                    });
                });
            }
            Event::Midnight => {
                let day =
                    self.clock.now().duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs()
                        / 86_400;
                // The week starts on a Monday, and the run on a Tuesday. So it takes six days to end.
                if ledger.count("midnights") <= 4 {
                    self.clock
                        .set(SystemTime::UNIX_EPOCH + Duration::from_secs((day + 1) * 86_400));
                    ledger.edit_all(|name, entry| {
                        // A block of an hour is over.
                        entry.may_lose_block = true;
                        // The date jumps, so a node may be a day out about its store's time until the next answer.
                        entry.excess += entry.in_round.ran;
                        entry.may_lack_charges = true;

                        match rules.iter().any(|it| it.name == name && it.has_longer_plan) {
                            // Only the day begins anew, and a day's charges and grants need not be the week's.
                            true => {
                                entry.fresh_starts += 1;
                                entry.missing += entry.ran + entry.running;
                                entry.perhaps_granted += take(&mut entry.granted);
                            }
                            false => entry.start_afresh(),
                        }
                    });
                }
            }
        }
    }

    /// Plays a round until its last request and its last fault have ended.
    async fn disturb(&self, Round { outages, events }: &Round) {
        let (start, mut requests) = (self.network.now(), JoinSet::new());
        let until =
            async |time: u64| pause((start + time).saturating_sub(self.network.now())).await;
        self.network.trace(|| format!("{outages:?}"));
        self.network.schedule(outages);
        self.is_disturbed.set(self.is_disturbed.get() || !outages.is_empty());
        let mut actions = JoinSet::new();
        for &(time, event) in events {
            until(time).await;
            match event {
                Event::Request { node, request } => {
                    let served = self.node(node).serve(request);
                    requests.spawn(async move { (request.client, served.await) });
                }
                event => self.make_happen(event, &mut actions),
            }
        }
        actions.join_all().await;
        for (client, refused) in requests.join_all().await {
            self.check_refusal(client, &refused);
        }
        until(outages.iter().map(|outage| outage.during.end).max().unwrap_or(0)).await;
    }

    /// Whatever the faults, a client that has asked for no more than its quota is not told that it is over.
    fn check_refusal(&self, client: usize, refused: &Refused) {
        for rule in &self.scenario.rules {
            let entry = self.ledger.get(&rule.name, &client_name(client));
            let is_over = refused.contains(&(rule.name.clone(), Reason::Exhausted));
            let may_be = rule.algorithm == Algorithm::LeakyBucket;
            if is_over && !may_be && entry.offered <= rule.least_limit() {
                self.ledger.violation(format!("refused early: {entry:?} under {rule:?}"));
            }
        }
    }

    /// Flushes every node, on a network that has healed.
    async fn settle(&self) {
        pause(RETURN).await;
        let settle = async |node: &Node| {
            if let Err(error) = node.handle().flush().await {
                self.ledger.violation(format!("flush failed: {error}"));
            }
        };
        let nodes = self.nodes.borrow().clone();
        join_all(nodes.iter().map(settle)).await;
        self.ledger.edit_all(|_, entry| {
            let Costs { ran, given_back } = take(&mut entry.in_round);
            // A charge can be missed while its refund counts, and the other way round.
            let refunds = if take(&mut entry.may_lack_refunds) { given_back } else { 0 };
            entry.missing += if take(&mut entry.may_lack_charges) { ran + refunds } else { 0 };
            entry.excess += refunds;
            // What only a dead node knew is gone.
            for dead in self.dead.borrow().iter() {
                let Costs { ran, given_back } =
                    entry.by_node.remove(&dead.number).unwrap_or_default();
                (entry.missing, entry.excess, entry.may_lose_block) =
                    (entry.missing + ran, entry.excess + given_back, true);
            }
        });
    }

    /// A dead node's slots, and those in an older copy, stay until their TTL ends.
    fn may_hold_lost_slots(&self) -> bool {
        self.scenario.rules.iter().any(|rule| rule.algorithm == Algorithm::InFlight)
            && self.has_orphans.get()
    }

    async fn audit(&self, doubted_slots_expired: bool) {
        if self.may_hold_lost_slots() {
            pause(SLOT_TTL).await;
        }
        self.network.trace(|| "audit".into());
        // A healthy fleet keeps the limit together. In any other, each node keeps it.
        let bound = if self.is_disturbed.get() {
            self.scenario.nodes + self.dead.borrow().len()
        } else {
            1
        };
        self.auditor
            .audit(
                &self.scenario,
                &self.network,
                &self.server,
                bound as u64,
                &self.ledger,
                doubted_slots_expired,
            )
            .await;
    }

    /// Each node gets one request, and so does each client.
    async fn serve_those_within_their_limits(&self) {
        pause(CACHED_REFUSAL).await;
        let Scenario { nodes, clients, ref rules } = *self.scenario;
        for turn in 0..nodes.max(clients) {
            let (node, client) = (self.node(turn % nodes), turn % clients);
            let entry = |name: &str| self.ledger.get(name, &client_name(client));
            if rules.iter().all(|rule| is_within_limit(rule, &entry(&rule.name))) {
                let way = Way::Http { fails: false, leaves_after: None };
                let request = Request { client, cost: 1, on_plan: false, takes: 0, way };
                let refused = node.clone().serve(request).await;
                node.handle().flush().await.unwrap();
                self.ledger.count("requests that had to pass");
                if !refused.is_empty() {
                    let text = format!("refused within its limit: client{client} by {refused:?}");
                    self.ledger.violation(text);
                }
            }
        }
    }

    async fn outwait_pending_charges(&self) {
        if self.ledger.times("delayed thresholds") > 0 {
            self.clock.advance(PENDING_FOR);
            self.settle().await;
            self.auditor.audit_delayed(&self.scenario, &self.server, &self.ledger).await;
        }
    }

    async fn outwait_doubted_slots(&self) {
        let Scenario { clients, ref rules, .. } = *self.scenario;
        let mut slot_rules = rules.iter().filter(|rule| rule.algorithm == Algorithm::InFlight);
        let doubts = |rule: &str, client| self.ledger.get(rule, &client_name(client)).doubts;
        if slot_rules.any(|rule| (0..clients).any(|client| doubts(&rule.name, client) > 0)) {
            pause(SLOT_TTL).await;
            self.audit(true).await;
        }
    }
}
