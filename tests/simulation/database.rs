//! The simulated database: versioned bytes, and a clock.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use tower_quota::{Backend, BackendError, Change, ManualClock, Record, Records};

#[derive(Clone)]
pub struct Database {
    clock: ManualClock,
    data: Arc<Mutex<Data>>,
}

#[derive(Clone)]
struct Data {
    /// Each record, and when it expires.
    records: BTreeMap<String, (Record, SystemTime)>,
    last_version: u64,
    last_time: SystemTime,
}

impl Database {
    pub fn new(clock: ManualClock) -> Self {
        let data = Data { records: BTreeMap::new(), last_version: 0, last_time: clock.now() };
        Self { clock, data: Arc::new(data.into()) }
    }

    /// Another database with the same data.
    pub fn copy(&self) -> Self {
        Self { data: Arc::new(self.data.lock().unwrap().clone().into()), ..self.clone() }
    }

    /// Removes the keys for which `is_lost` holds.
    pub fn lose(&self, is_lost: impl Fn(&str) -> bool) {
        self.data.lock().unwrap().records.retain(|key, _| !is_lost(key));
    }

    /// Goes back to what `copy` holds.
    pub fn restore(&self, copy: &Self) {
        self.data.lock().unwrap().records = copy.data.lock().unwrap().records.clone();
    }

    pub fn get(&self, keys: &[String]) -> Records {
        let data = &mut *self.data.lock().unwrap();
        // Virtual time moves in milliseconds, but a server takes some time over each call.
        let now = self.clock.now().max(data.last_time + Duration::from_micros(1));
        data.last_time = now;
        data.records.retain(|_, (_, expires)| *expires > now);
        let found = keys.iter().map(|key| data.records.get(key).map(|(record, _)| record.clone()));
        Records { found: found.collect(), now }
    }

    pub fn put(&self, changes: &[Change]) -> bool {
        let Data { records, last_version, last_time } = &mut *self.data.lock().unwrap();
        let version = |key| records.get(key).map(|(record, _)| record.version);
        if changes.iter().any(|change| version(&change.key) != change.expected) {
            return false;
        }
        for Change { key, value, ttl, .. } in changes {
            let Some(value) = value.clone() else { continue };
            *last_version += 1;
            let record = Record { version: *last_version, value };
            records.insert(key.clone(), (record, *last_time + *ttl));
        }
        true
    }
}

/// With no network in between.
impl Backend for Database {
    fn location(&self) -> String {
        format!("{:p}", self.data)
    }

    async fn read(&self, keys: &[String]) -> Result<Records, BackendError> {
        Ok(self.get(keys))
    }

    async fn write(&self, changes: &[Change]) -> Result<bool, BackendError> {
        Ok(self.put(changes))
    }
}
