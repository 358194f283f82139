//! Rules whose counts in Redis must end equal to the requests that ran.

use std::{collections::BTreeMap, path::Path, process::Command, time::Duration};

use serde_json::Value;
use tempfile::NamedTempFile;
use tower_quota::{RateLimitLayer, RedisStore};

/// Each rule's name, and its settings. Nothing expires within a run, and every request costs 1.
pub const LEDGERS: [(&str, &str); 4] = [
    ("ledger-window", "limit = '100000000/year'\nhistory = 1"),
    ("ledger-log", "limit = '100000/week'\nalgorithm = 'sliding-log'"),
    ("ledger-failures", "limit = '100000000/year'\ncount = [401]\nhistory = 1"),
    ("ledger-slots", "in_flight = 1000"),
];
pub const CLIENTS: u32 = 256;

/// What each client must have used under each rule.
#[derive(Default)]
pub struct Ledger(BTreeMap<(&'static str, u32), u64>);

impl Ledger {
    pub fn enter(&mut self, rule: &'static str, client: u32, status: u16) {
        let counts = match rule {
            "ledger-slots" => false,
            "ledger-failures" => status == 401,
            _ => status == 200,
        };
        *self.0.entry((rule, client)).or_default() += u64::from(counts);
    }

    /// The rule's total in the ledger, what Redis lacks of its clients' counts, and what it has too much.
    pub async fn compare(
        &self,
        rule: &'static str,
        rules: &str,
        redis: &str,
        cli: &Path,
    ) -> (u64, u64, u64) {
        let has_history =
            LEDGERS.iter().any(|&(name, text)| name == rule && text.contains("history"));
        let stored = if has_history {
            listed(rule, rules, redis, cli)
        } else {
            peeked(rule, rules, redis).await
        };
        let (mut total, mut missing, mut excess) = (0, 0, 0);
        for (client, stored) in (0..CLIENTS).zip(stored) {
            let ran = self.0.get(&(rule, client)).copied().unwrap_or_default();
            total += ran;
            missing += ran.saturating_sub(stored);
            excess += stored.saturating_sub(ran);
        }
        (total, missing, excess)
    }
}

/// What each client has used, as `tower-quota usage` lists it.
fn listed(rule: &str, rules: &str, redis: &str, cli: &Path) -> Vec<u64> {
    let file = NamedTempFile::with_suffix(".toml").unwrap();
    std::fs::write(&file, rules).unwrap();
    let mut command = Command::new(cli);
    command.arg("usage").arg(file.path());
    command.args(["--rule", rule, "--store", redis, "--period", "current", "--json"]);
    let output = command.output().expect("--cli names the tower-quota program");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let mut used = vec![0; CLIENTS as usize];
    for row in serde_json::from_slice::<Vec<Value>>(&output.stdout).unwrap() {
        let client: usize = row["client"].as_str().unwrap().parse().unwrap();
        // A client that is listed twice would be billed twice, and so shows as an excess.
        used[client] += row["used"].as_u64().unwrap();
    }
    used
}

/// What each client has used under a rule that keeps no usage, from what it has left.
async fn peeked(rule: &str, rules: &str, redis: &str) -> Vec<u64> {
    let store = RedisStore::builder(redis).deadline(Duration::from_secs(5)).open().unwrap();
    let layer = RateLimitLayer::builder().rules(rules.parse().unwrap()).store(store);
    let limiter = layer.build().unwrap().handle().limiter(rule).unwrap();
    let mut used = Vec::new();
    for client in 0..CLIENTS {
        let stored = limiter.try_peek(client.to_string()).await.unwrap();
        used.push(stored.limit() - stored.remaining());
    }
    used
}
