//! What holds a run's data: the simulated database, or a real Redis that runs the Lua.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tower_quota::{BackendStore, ManualClock, RedisStore, Store};

use crate::{
    database::Database,
    network::{Link, Network, pause, stored_name},
    sabotage::{Saboteur, Without},
    scenario::{DEADLINE, Fault},
    support::redis::{Proxy, Redis},
};

pub struct Server {
    network: Arc<Network>,
    clock: ManualClock,
    redis: Option<Redis>,
    copies: Mutex<Vec<Database>>,
}

/// Makes the Redis database `ARGV[2]` a copy of `ARGV[1]`.
const COPY: &str = "redis.call('SELECT', ARGV[2]) redis.call('FLUSHDB') redis.call('SELECT', ARGV[1])
    for _, key in ipairs(redis.call('KEYS', '*')) do redis.call('COPY', key, key, 'DB', ARGV[2]) end";
/// The Redis database that the auditor reads. Saved copies come after it.
const AUDITED: usize = 1;

impl Server {
    pub fn new(network: Arc<Network>, clock: ManualClock, on_redis: bool) -> Self {
        Self { network, clock, redis: on_redis.then(Redis::start), copies: Mutex::default() }
    }

    pub fn is_real(&self) -> bool {
        self.redis.is_some()
    }

    /// A node's store, which has the faults of `link`.
    pub fn store(&self, link: Link, without: Option<Without>) -> Arc<dyn Store> {
        let Some(redis) = &self.redis else { return Arc::new(Saboteur::new(link, without)) };
        let proxy = Proxy::to(redis.port);
        let store = RedisStore::builder(proxy.url()).clock(self.clock.clone());
        tokio::spawn(async move {
            loop {
                let has = |fault| link.lasts(fault).is_some();
                proxy.set_latency(Duration::from_millis(if has(Fault::Slow) {
                    DEADLINE
                } else {
                    0
                }));
                proxy.lose_replies((has(Fault::Lossy) && fastrand::u8(..3) == 0).into());
                match (has(Fault::Refused), has(Fault::Stalled)) {
                    (true, _) => proxy.cut(),
                    (_, true) => proxy.stall(),
                    _ => proxy.resume(),
                }
                pause(5).await;
            }
        });
        Arc::new(store.open().unwrap())
    }

    /// A store on a copy of the data, with no faults.
    pub fn audited(&self) -> Arc<dyn Store> {
        let Some(redis) = &self.redis else {
            return Arc::new(BackendStore::new(self.network.database.copy()));
        };
        self.copy_in_redis(0, AUDITED);
        let store =
            RedisStore::builder(format!("{}/{AUDITED}", redis.url())).clock(self.clock.clone());
        Arc::new(store.deadline(Duration::from_secs(20)).open().unwrap())
    }

    fn copy_in_redis(&self, from: usize, to: usize) {
        self.redis
            .iter()
            .for_each(|redis| redis.run(&["EVAL", COPY, "0", &from.to_string(), &to.to_string()]));
    }

    pub fn save(&self) {
        let mut copies = self.copies.lock().unwrap();
        copies.push(self.network.database.copy());
        self.copy_in_redis(0, AUDITED + copies.len());
    }

    /// Goes back to one of the saved copies. False if there is none.
    pub fn go_back(&self, choice: usize) -> bool {
        let copies = self.copies.lock().unwrap();
        let Some(index) = choice.checked_rem(copies.len()) else { return false };
        self.network.database.restore(&copies[index]);
        self.copy_in_redis(AUDITED + 1 + index, 0);
        true
    }

    /// Loses one client's keys, or all.
    pub fn lose(&self, client: Option<&str>) {
        let name = client.map(stored_name).unwrap_or_default();
        self.network.database.lose(|key| key.contains(&name));
        let delete =
            "for _, key in ipairs(redis.call('KEYS', ARGV[1])) do redis.call('DEL', key) end";
        self.redis.iter().for_each(|redis| redis.run(&["EVAL", delete, "0", &format!("*{name}*")]));
    }
}
