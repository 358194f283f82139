//! A shared store inside one process.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;

use super::{
    answer::{Reply, StoreError},
    charge::{Charge, Charging},
    interface::Store,
    listing::{BlockPage, BlockQuery, Listing},
    run,
    status::StoreStatus,
};
use crate::{
    algorithm::{Kind, Operation, State},
    clock::{Clock, ManualClock},
    table::{Id, Table},
};

/// A [`Store`] in this process's memory, for testing a fleet without Redis: give a clone to each node.
///
/// One server needs no store at all, and is faster without.
///
/// ```
/// use tower_quota::{Limiter, MemoryStore, Quota};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower_quota::Error> {
/// let store = MemoryStore::new();
/// let node = || Limiter::builder("api").limit(Quota::per_hour(1)).store(store.clone()).build();
/// assert!(node()?.check("ann").await.is_ok());
/// assert!(node()?.check("ann").await.is_err());
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct MemoryStore {
    clock: Clock,
    tables: Arc<Mutex<Tables>>,
    status: StoreStatus,
}

type Tables = HashMap<(Arc<str>, Kind, String), Table>;

impl MemoryStore {
    /// An empty store on the system's clock.
    pub fn new() -> Self {
        Self::on(Clock::new(None))
    }

    /// An empty store on a manual clock.
    pub fn with_clock(clock: ManualClock) -> Self {
        Self::on(Clock::new(Some(clock)))
    }

    fn on(clock: Clock) -> Self {
        let tables = Arc::<Mutex<Tables>>::default();
        let status = StoreStatus::new(format!("memory at {tables:p}"));
        Self { clock, tables, status }
    }

    fn run(&self, tables: &mut Tables, charge: &Charge, operation: &Operation) -> Reply {
        let (namespace, params, now) = (charge.namespace(), &operation.params, self.clock.read());
        // A text and its digest are one key, but have different hashes.
        let id = Id::of(&charge.key().compact(0)).of_shard(charge.shard());
        let mut known = charge.known().to_vec();
        for kind in charge.other_kinds() {
            let other = tables.get(&(namespace.rule.clone(), kind, namespace.keyed_by.clone()));
            known.extend(other.and_then(|other| other.export(id, params, now)));
        }
        let table = tables
            .entry(namespace.identity())
            .or_insert_with(|| Table::on_wall_clock(&namespace.rule, self.clock.clone()));
        table.edit(id, params, now, |entry, now| {
            // A new entry only counts slots, where a shared store has to know their holders.
            if matches!(entry.state, State::Slots(_)) {
                entry.state = State::shared(params.kind);
            }
            let (reply, idle_at) = run::apply(&mut entry.state, charge, operation, &known, now);
            entry.note(operation, &reply.result, idle_at);
            if reply.result.blocked {
                entry.list_as_blocked(charge.key(), charge.reveals_key());
            }
            reply
        })
    }
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::new()
    }
}

impl Store for MemoryStore {
    fn charge(&self, charges: Vec<Charge>) -> Charging {
        if !Charge::accept(&charges) {
            return Charging::Ready(vec![Err(StoreError::Unavailable); charges.len()]);
        }
        // The lock is held to the end, so that senders hear the replies in order.
        let tables = &mut self.tables.lock();
        let replies = run::all_or_none(&charges, |place, operation| {
            Ok(self.run(tables, &charges[place], operation))
        });
        Charging::Ready(Charge::end(&charges, replies))
    }

    fn settle(&self, charge: Charge) {
        drop(self.charge(vec![charge]));
    }

    fn status(&self) -> Option<StoreStatus> {
        Some(self.status.clone())
    }

    fn blocked(&self, query: BlockQuery) -> Listing {
        let tables = self.tables.lock();
        let table = tables.get(&query.namespace.identity());
        let page = table.map(|table| BlockPage::of_table(table, &query));
        Box::pin(async { Ok(page.unwrap_or_default()) })
    }
}
