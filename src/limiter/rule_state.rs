//! The part of a limit that outlives a reload.

use std::sync::Arc;

use super::{adaptive::AdaptiveLimiter, context::Context, settings::Spec, wait_queue::WaitQueues};
use crate::{
    key::Keying,
    remote::Outbox,
    store::{COUNTING, Namespace},
    table::Table,
};

#[derive(Debug)]
pub(crate) struct RuleState {
    pub(super) namespace: Arc<Namespace>,
    /// The keys' states, unless the rule is shared.
    pub(super) table: Arc<Table>,
    pub(super) queues: Arc<WaitQueues>,
    pub(super) adaptive: AdaptiveLimiter,
    /// `None` if there is no store.
    pub(super) outbox: Option<Arc<Outbox>>,
}

impl RuleState {
    pub(crate) fn new(spec: &Spec, keying: &Keying, context: &Context) -> Self {
        let Context { store, clock, load, .. } = context;
        let namespace = Arc::new(Namespace::new(&spec.name, spec.kind(), &keying.form));
        let table = Arc::new(Table::new(&namespace.rule, namespace.kind, clock.clone()));
        let outbox = |store| Outbox::new(store, namespace.clone(), clock.clone());
        Self {
            outbox: store.clone().map(outbox),
            adaptive: AdaptiveLimiter::new(&namespace.rule, clock.clone(), load.clone()),
            queues: Arc::default(),
            table,
            namespace,
        }
    }

    /// Whether it is the state of such a limit, as opposed to one that only has its name.
    pub(crate) fn is_for(&self, spec: &Spec, keying: &Keying) -> bool {
        self.namespace.kind == spec.kind() && self.namespace.keyed_by == keying.form
    }

    /// Whether it counted the same keys under another algorithm, so that a long quota takes over its usage.
    pub(crate) fn precedes(&self, spec: &Spec, keying: &Keying) -> bool {
        let kinds = [self.namespace.kind, spec.kind()];
        kinds[0] != kinds[1]
            && kinds.iter().all(|kind| COUNTING.contains(kind))
            && self.namespace.keyed_by == keying.form
    }

    pub(crate) fn outbox(&self) -> Option<&Arc<Outbox>> {
        self.outbox.as_ref()
    }

    /// Drops all that has expired, and says whether nothing is left.
    pub(crate) fn purge(&self) -> bool {
        self.table.purge() && self.outbox.iter().all(|outbox| outbox.purge())
    }

    /// Drops a bounded part of what has expired, and says whether the table is empty.
    pub(crate) fn sweep_step(&self) -> bool {
        self.table.sweep_step() & self.outbox.iter().all(|outbox| outbox.sweep_step())
    }
}
