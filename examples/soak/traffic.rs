//! The rules, and the callers that press on them.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use axum::body::Body;
use http::Request;
use http_body_util::BodyExt;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpStream, time::timeout};

use crate::ledger::{CLIENTS, LEDGERS, Ledger};

/// The rate a second, and the burst, of each rule that tests a policy.
pub const RATE: u64 = 50;
/// Each is a rule with one key for the fleet, which every caller presses on.
pub const POLICIES: [&str; 3] = ["deny", "split", "local"];
/// Each is a rule that sees a new client in every request.
const ALGORITHMS: [&str; 5] =
    ["token-bucket", "leaky-bucket", "fixed-window", "sliding-window", "sliding-log"];
/// Twenty times the store's deadline.
pub const HANG: Duration = Duration::from_secs(2);

/// Each edition changes the new clients' quota, and replaces one rule with another.
pub fn rules(edition: u32) -> String {
    let rule = |name: &str, path: &str, rest: String| {
        format!("[[rule]]\nname = '{name}'\npath = '/{path}'\n{rest}\n")
    };
    let by_client = format!("key = 'query:client'\nlimit = '{}/s'", 5 + edition % 2);
    let policies = POLICIES.map(|policy| {
        let rest = format!("key = 'global'\nlimit = '{RATE}/s'\non_store_error = '{policy}'");
        rule(policy, policy, rest)
    });
    let algorithms =
        ALGORITHMS.map(|name| rule(name, name, format!("{by_client}\nalgorithm = '{name}'")));
    let passing = rule(&format!("edition-{edition}"), "token-bucket", by_client);
    let ledgers =
        LEDGERS.map(|(name, limit)| rule(name, name, format!("key = 'query:client'\n{limit}")));
    policies.concat() + &algorithms.concat() + &ledgers.concat() + &passing
}

#[derive(Default)]
pub struct Tally {
    /// The count of each status, by rule.
    pub statuses: BTreeMap<(&'static str, u16), u64>,
    pub new_clients: u64,
    pub ledger: Ledger,
    /// Requests that hung or lost their connection.
    pub unanswered: u64,
    pub slowest: Duration,
}

impl Tally {
    pub fn admitted(&self, rule: &'static str) -> u64 {
        self.statuses.get(&(rule, 200)).copied().unwrap_or_default()
    }

    /// Answers that no rule should give: a new client always passes, and only `deny` and `split` answer 503.
    pub fn wrong(&self) -> u64 {
        let is_right = |rule, status| match status {
            // A long run can fill a client's log.
            429 => POLICIES.contains(&rule) || rule == "ledger-log",
            401 => rule == "ledger-failures",
            503 => matches!(rule, "deny" | "split"),
            _ => status == 200,
        };
        let wrong = self.statuses.iter().filter(|&(&(rule, status), _)| !is_right(rule, status));
        wrong.map(|(_, count)| count).sum()
    }
}

async fn connect(node: SocketAddr) -> SendRequest<Body> {
    let socket = TcpStream::connect(node).await.expect("a node has stopped");
    let (sender, connection) = http1::handshake(TokioIo::new(socket)).await.unwrap();
    tokio::spawn(connection);
    sender
}

async fn get(sender: &mut SendRequest<Body>, uri: String) -> hyper::Result<u16> {
    sender.ready().await?;
    let response = sender.send_request(Request::get(uri).body(Body::empty()).unwrap()).await?;
    let status = response.status().as_u16();
    response.into_body().collect().await.map(|_| status)
}

/// Sends one request after another to `node`, until `end`.
pub async fn call(node: SocketAddr, end: Instant, tally: Arc<Mutex<Tally>>) {
    let mut sender = connect(node).await;
    let ledgers = LEDGERS.map(|(name, _)| name);
    let rules = POLICIES.into_iter().chain(ALGORITHMS).chain(ledgers).cycle();
    for rule in rules.take_while(|_| Instant::now() < end) {
        let start = Instant::now();
        let known = ledgers.contains(&rule).then(|| fastrand::u32(..CLIENTS));
        let client = known.map_or_else(|| fastrand::u128(..), u128::from);
        let wish = if rule == "ledger-failures" && fastrand::bool() { 401 } else { 200 };
        let uri = format!("/{rule}?client={client}&status={wish}");
        let Ok(Ok(status)) = timeout(HANG, get(&mut sender, uri)).await else {
            tally.lock().unwrap().unanswered += 1;
            sender = connect(node).await;
            continue;
        };
        let mut tally = tally.lock().unwrap();
        *tally.statuses.entry((rule, status)).or_default() += 1;
        tally.new_clients += u64::from(ALGORITHMS.contains(&rule));
        if let Some(client) = known {
            tally.ledger.enter(rule, client, status);
        }
        tally.slowest = tally.slowest.max(start.elapsed());
    }
}
