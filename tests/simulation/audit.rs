//! Compares the database with the ledger, once the network has healed and every node has flushed.

use tower_quota::{Limiter, ManualClock, RateLimitLayer, Reason, Rules};

use crate::{
    billing::{self, HISTORY, Mishaps},
    ledger::{Entry, Ledger, client_name},
    network::Network,
    scenario::{Algorithm, MAX_COST, Rule, Scenario},
    server::Server,
};

/// The auditor's limit, which is above any count, so that what is left tells what is used.
const ROOM: u64 = 50_000;
const BURST: u64 = 1_000;
const DAY: f64 = 86_400.0;

pub struct Auditor {
    rules: Rules,
    clock: ManualClock,
}

/// What the database holds for one key.
#[derive(Debug)]
struct Stored {
    /// The cost that is charged less what was granted, or the slots that are held.
    used: i64,
    blocked: bool,
}

impl Auditor {
    pub fn new(scenario: &Scenario, clock: ManualClock) -> Self {
        let text = |rule: &Rule| {
            let limit = match rule.algorithm {
                Algorithm::InFlight => format!("in_flight = {ROOM}"),
                // A bucket drains at its reader's rate, so that must not be higher than the rule's.
                Algorithm::TokenBucket | Algorithm::LeakyBucket => {
                    format!("limit = '{}/day'\nburst = {BURST}", rule.least_limit())
                }
                _ => format!("limit = '{ROOM}/{}'", rule.longest_period()),
            };
            let history =
                if rule.is_billed { format!("history = {HISTORY}\n") } else { String::new() };
            format!("{}on_store_error = 'deny'\n{limit}\n{history}", rule.identity(0))
        };
        Self { rules: scenario.rules.iter().map(text).collect::<String>().parse().unwrap(), clock }
    }

    fn layer(&self, server: &Server) -> RateLimitLayer {
        let builder = RateLimitLayer::builder().rules(self.rules.clone()).clock(self.clock.clone());
        builder.store(server.audited()).build().unwrap()
    }

    /// Checks the bills of a store that has lost data, once no charge can be pending.
    pub async fn audit_delayed(&self, scenario: &Scenario, server: &Server, ledger: &Ledger) {
        let layer = self.layer(server);
        for rule in &scenario.rules {
            let limiter = layer.handle().limiter(&rule.name).unwrap();
            for client in (0..scenario.clients).map(client_name) {
                check_bill(&limiter, rule, &client, ledger, true, false).await;
            }
        }
    }

    /// Checks every key. `bound` is how many times its limit the fleet may have admitted, and `doubted_slots_expired`
    /// says that a TTL has passed since the last fault.
    pub async fn audit(
        &self,
        scenario: &Scenario,
        network: &Network,
        server: &Server,
        bound: u64,
        ledger: &Ledger,
        doubted_slots_expired: bool,
    ) {
        let layer = self.layer(server);
        for rule in &scenario.rules {
            let limiter = layer.handle().limiter(&rule.name).unwrap();
            for client in (0..scenario.clients).map(client_name) {
                let mut entry = ledger.get(&rule.name, &client);
                if rule.algorithm == Algorithm::InFlight && doubted_slots_expired {
                    entry.excess = 0;
                }
                entry.missing += drift(rule, &entry);
                entry.excess += drift(rule, &entry);
                let has_cause = server.is_real() || network.has_unanswered_write(&client);
                let may_delay = entry.losses > 0;
                check_bill(&limiter, rule, &client, ledger, has_cause, may_delay).await;
                // What is owed from before a reset counts if it reaches a store that has lost the reset.
                entry.excess += if entry.losses > 0 { entry.forgiven } else { 0 };
                let stored = read(&limiter, rule, &client).await;
                let checks = [("doubt without a cause", entry.doubts > 0 && !has_cause)];
                for (violation, _) in checks
                    .into_iter()
                    .chain(check(rule, &entry, &stored, bound))
                    .filter(|(_, is_found)| *is_found)
                {
                    let nodes = scenario.nodes;
                    ledger.violation(format!(
                        "{violation}: {client} has {stored:?} for {entry:?} under {rule:?} on {nodes} nodes"
                    ));
                }
                ledger.count(match entry.missing + entry.excess + kept_turns(rule, &entry) {
                    0 => "counts compared exactly",
                    _ => "counts compared within a doubt",
                });
                let is_right = stored.used == entry.ran as i64 - entry.granted as i64;
                ledger.count(if is_right {
                    "counts that were exact"
                } else {
                    "counts that were off"
                });
                ledger.edit(&rule.name, &client, |entry| entry.is_blocked = stored.blocked);
                if stored.blocked {
                    ledger.count("blocks");
                }
            }
        }
    }
}

async fn check_bill(
    limiter: &Limiter,
    rule: &Rule,
    client: &str,
    ledger: &Ledger,
    has_lost_reply: bool,
    may_delay: bool,
) {
    if !rule.is_billed {
        return;
    }
    let (entry, usage) = (ledger.get(&rule.name, client), limiter.usage(client).await.unwrap());
    let bill = ledger.edit_bill(&rule.name, client, |bill| bill.clone());
    let may_repeat = entry.losses > 0 || has_lost_reply;
    let mishaps = Mishaps { may_repeat, may_omit: ledger.times("deaths") > 0, may_delay };
    for broken in billing::check(rule, &entry, &bill, &usage, mishaps, ledger) {
        ledger.violation(format!("{broken}: {client} with {entry:?} under {rule:?}"));
    }
}

/// A blocked key shows no count, so the auditor ends the block in its copy of the database.
async fn read(limiter: &Limiter, rule: &Rule, client: &str) -> Stored {
    let mut decision = limiter.try_peek(client).await.unwrap();
    let blocked = decision.reason() == Some(Reason::Blocked);
    if blocked {
        limiter.unblock(client).await.unwrap();
        decision = limiter.try_peek(client).await.unwrap();
    }
    let used = match rule.algorithm {
        // Less than half a token drains in a run.
        Algorithm::LeakyBucket => {
            (decision.full_in().as_secs_f64() / DAY * rule.least_limit() as f64).round() as i64
        }
        Algorithm::TokenBucket => BURST as i64 - decision.remaining() as i64,
        _ => ROOM as i64 - decision.remaining() as i64,
    };
    Stored { used, blocked }
}

/// A window is read from its ledger. A bucket or a log only follows it, and after a loss may differ by a request that
/// was settled before the merge.
fn drift(rule: &Rule, entry: &Entry) -> u64 {
    let follows =
        |it| matches!(it, Algorithm::TokenBucket | Algorithm::LeakyBucket | Algorithm::SlidingLog);
    let has_drift = follows(rule.algorithm) || follows(rule.other_algorithm);
    if has_drift && entry.given_back > 0 { entry.losses * MAX_COST } else { 0 }
}

/// A leaky bucket does not hand out a turn again once others are queued behind it, with or without faults.
fn kept_turns(rule: &Rule, entry: &Entry) -> u64 {
    if rule.algorithm == Algorithm::LeakyBucket { entry.given_back } else { 0 }
}

/// Each promise about one key, and whether it is broken.
fn check(rule: &Rule, entry: &Entry, stored: &Stored, bound: u64) -> [(&'static str, bool); 6] {
    let is_slots = rule.algorithm == Algorithm::InFlight;
    let most = (entry.ran + entry.excess + kept_turns(rule, entry)) as i64 - entry.granted as i64;
    let grants = entry.granted + entry.perhaps_granted;
    // Without `count`, a charge that is later given back can start a block while it stands.
    let has_earned_block = match rule.counts_failures {
        // While nodes disagree on the algorithm, one may take over a charge that the other then gives back.
        true if entry.fresh_starts == 0 && rule.algorithm == rule.other_algorithm => {
            entry.ran + entry.excess + MAX_COST > rule.least_limit()
        }
        _ => entry.offered > rule.least_limit(),
    };
    let admitted = entry.ran - entry.unchecked;
    // While the store is away, a node does not know under one algorithm what it has counted under the other.
    let algorithms = 1 + u64::from(rule.algorithm != rule.other_algorithm);
    let allowed = bound * algorithms * (rule.greatest_limit() + grants);
    [
        ("lost", stored.used + ((entry.missing + grants) as i64) < entry.ran as i64),
        ("invented", !is_slots && stored.used > most),
        ("slots held", is_slots && stored.used > most),
        ("block lost", entry.told_blocked && !stored.blocked && !entry.may_lose_block),
        ("block not earned", stored.blocked && !has_earned_block),
        ("over the limit", rule.policy != "allow" && admitted > allowed + entry.missing),
    ]
}

/// Whether a healthy fleet must admit a request of cost 1 from this client.
pub fn is_within_limit(rule: &Rule, entry: &Entry) -> bool {
    let after_losses = drift(rule, entry) + entry.losses.min(1) * entry.forgiven;
    let used = entry.ran + entry.excess + kept_turns(rule, entry) + after_losses;
    match rule.algorithm {
        _ if entry.is_blocked => false,
        Algorithm::LeakyBucket => used == 0,
        _ => used < rule.least_limit(),
    }
}
