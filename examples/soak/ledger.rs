//! Rules whose counts in Redis must end equal to the requests that ran.

use std::{collections::BTreeMap, time::Duration};

use tower_quota::{RateLimitLayer, RedisStore};

/// Each rule's name, and its settings. Nothing expires within a run, and every request costs 1.
pub const LEDGERS: [(&str, &str); 4] = [
    ("ledger-window", "limit = '100000000/year'"),
    ("ledger-log", "limit = '100000/week'\nalgorithm = 'sliding-log'"),
    ("ledger-failures", "limit = '100000000/year'\ncount = [401]"),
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
    pub async fn compare(&self, rule: &'static str, rules: &str, redis: &str) -> (u64, u64, u64) {
        let store = RedisStore::builder(redis).deadline(Duration::from_secs(5)).open().unwrap();
        let layer = RateLimitLayer::builder().rules(rules.parse().unwrap()).store(store);
        let limiter = layer.build().unwrap().handle().limiter(rule).unwrap();
        let (mut total, mut missing, mut excess) = (0, 0, 0);
        for client in 0..CLIENTS {
            let stored = limiter.try_peek(client.to_string()).await.unwrap();
            let ran = self.0.get(&(rule, client)).copied().unwrap_or_default();
            total += ran;
            let stored = stored.limit() - stored.remaining();
            missing += ran.saturating_sub(stored);
            excess += stored.saturating_sub(ran);
        }
        (total, missing, excess)
    }
}
