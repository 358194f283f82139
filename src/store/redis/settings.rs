//! A store's URL and options, and what all of its servers' clients share.

use std::{fmt, sync::Arc, time::Duration};

#[cfg(feature = "redis-tls")]
use super::tls::Tls;
use super::{
    credentials::{Provider, RedisCredentials},
    url::{Address, Url},
};
use crate::{
    clock::{ManualClock, since_epoch},
    store::queue::Options,
};

const DEADLINE: Duration = Duration::from_millis(100);
/// The charges in one batch, which bounds how long a script keeps Redis from other clients.
const BATCH_SIZE: usize = 128;
/// Enough for 16,000 charges in each round trip to a distant server.
pub(super) const MAX_BATCHES: usize = 128;

pub(super) struct Settings {
    pub url: Url,
    pub prefix: String,
    pub deadline: Duration,
    pub max_queue: usize,
    pub clock: Option<ManualClock>,
    pub credentials: Option<Provider<RedisCredentials>>,
    #[cfg(feature = "redis-tls")]
    pub tls: Tls,
}

impl Settings {
    pub(super) fn new(url: Url) -> Self {
        Self {
            url,
            prefix: "tq".into(),
            deadline: DEADLINE,
            max_queue: Options::MAX_QUEUE,
            clock: None,
            credentials: None,
            #[cfg(feature = "redis-tls")]
            tls: Tls::default(),
        }
    }

    pub(super) fn queue_options(&self, server: &Address) -> Options {
        Options {
            product: "Redis",
            server: Arc::from(server.to_string()),
            deadline: self.deadline,
            max_queue: self.max_queue,
            batch_size: BATCH_SIZE,
            max_batches: MAX_BATCHES,
        }
    }

    /// The nanoseconds since the epoch, if a manual clock stands in for Redis's own.
    pub(super) fn manual_time(&self) -> Option<u64> {
        self.clock.as_ref().map(|clock| since_epoch(clock.now()))
    }

    fn seeds(&self) -> Vec<String> {
        self.url.seeds.iter().map(Address::to_string).collect()
    }

    /// Where the counts are kept, without the login.
    pub(super) fn place(&self) -> String {
        let mut seeds = self.seeds();
        seeds.sort();
        #[cfg(feature = "redis-sentinel")]
        if let super::url::Mode::Sentinel { primary, .. } = &self.url.mode {
            seeds.push(format!("primary {primary}"));
        }
        format!(
            "Redis at {}, database {}, prefix {}",
            seeds.join(", "),
            self.url.database,
            self.prefix
        )
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Settings")
            .field("mode", &self.url.mode)
            .field("seeds", &self.seeds())
            .field("prefix", &self.prefix)
            .field("deadline", &self.deadline)
            .finish_non_exhaustive()
    }
}
