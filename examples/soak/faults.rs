//! What is done to the fleet's Redis, second by second.

use std::time::{Duration, Instant};

use tokio::{task::block_in_place, time::sleep};

use crate::support::redis::{Proxy, Redis, Sentinels};

/// The seconds of one round of faults.
pub const ROUND: u64 = 30;
/// The round trip for a part of each round, and a stall that just outlasts the store's deadline.
const LATENCY: Duration = Duration::from_millis(60);
const STALL: Duration = Duration::from_millis(150);

pub enum Deployment {
    /// It is killed and starts from an old snapshot, stalls, evicts, freezes, slows down and restarts empty.
    OneServer(Redis, Proxy),
    /// Its primary is killed, and restarts empty as the replica is promoted.
    Sentinel(Sentinels),
}

/// The faults so far.
#[derive(Debug, Default)]
pub struct Faults {
    pub old_snapshots: u32,
    pub empty_restarts: u32,
    pub evictions: u32,
    pub failovers: u32,
    pub freezes: u32,
    pub stalls: u32,
    /// The time in which Redis could not answer.
    pub away: Duration,
}

impl Faults {
    pub fn count(&self) -> u32 {
        self.old_snapshots
            + self.empty_restarts
            + self.evictions
            + self.failovers
            + self.freezes
            + self.stalls
    }
}

impl Deployment {
    pub fn one_server() -> Self {
        let redis = Redis::start();
        let proxy = Proxy::to(redis.port);
        Self::OneServer(redis, proxy)
    }

    pub fn url(&self) -> String {
        match self {
            Self::OneServer(_, proxy) => proxy.url(),
            Self::Sentinel(group) => group.url(),
        }
    }

    /// Does what is due at this second of a round.
    pub async fn disturb(&mut self, moment: u64, faults: &mut Faults) {
        let start = Instant::now();
        let count = match (self, moment) {
            (Self::Sentinel(group), 5) => {
                block_in_place(|| group.fail_over());
                &mut faults.failovers
            }
            (Self::OneServer(redis, _), 2) => return redis.run(&["SAVE"]),
            (Self::OneServer(redis, _), 5) => {
                redis.process.kill();
                sleep(Duration::from_secs(4)).await;
                redis.restart();
                &mut faults.old_snapshots
            }
            (Self::OneServer(_, proxy), 12 | 27) => {
                proxy.stall();
                sleep(STALL).await;
                proxy.resume();
                &mut faults.stalls
            }
            (Self::OneServer(redis, _), 14) => {
                redis.evict_down_to(1, "volatile-lru");
                &mut faults.evictions
            }
            (Self::OneServer(redis, _), 16) => {
                redis.process.freeze();
                sleep(Duration::from_secs(3)).await;
                redis.process.thaw();
                &mut faults.freezes
            }
            (Self::OneServer(_, proxy), 20) => return proxy.set_latency(LATENCY),
            (Self::OneServer(redis, _), 24) => {
                redis.restart_empty();
                &mut faults.empty_restarts
            }
            (Self::OneServer(_, proxy), 29) => return proxy.set_latency(Duration::ZERO),
            _ => return,
        };
        *count += 1;
        faults.away += start.elapsed();
    }
}
