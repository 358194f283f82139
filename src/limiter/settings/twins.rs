//! Warns of two limits in this process that count under one name in one store, with different quotas.

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock},
};

use parking_lot::Mutex;

use super::spec::Spec;
use crate::{algorithm::Kind, remote::Outbox, store::Namespace};

/// A store's address, and a rule's name, algorithm and key in it.
type Name = (String, (Arc<str>, Kind, String));

/// The quotas of the limits in force, as text. Each limit finds its own again by the text's address.
static IN_FORCE: LazyLock<Mutex<HashMap<Name, Vec<Arc<str>>>>> = LazyLock::new(Mutex::default);

#[derive(Debug)]
pub(in crate::limiter) struct Registration {
    name: Name,
    quota: Arc<str>,
}

impl Registration {
    pub(in crate::limiter) fn new(
        outbox: &Outbox,
        namespace: &Namespace,
        spec: &Spec,
    ) -> Option<Self> {
        let quota = match spec.quota() {
            Some(quota) if quota.burst_size() == quota.count() => quota.to_string(),
            Some(quota) => format!("{quota} with a burst of {}", quota.burst_size()),
            None => format!("{} in flight", spec.in_flight?),
        };
        Some(Self {
            name: (outbox.store.status()?.place().into(), namespace.identity()),
            quota: quota.into(),
        })
    }

    pub(in crate::limiter) fn announce(&self) {
        let mut in_force = IN_FORCE.lock();
        let quotas = in_force.entry(self.name.clone()).or_default();
        let other = quotas.iter().find(|other| **other != self.quota).cloned();
        quotas.push(self.quota.clone());
        drop(in_force);
        if let Some(other) = other {
            tracing::warn!(
                rule = ?self.name.1.0,
                quota = &*self.quota,
                other_quota = &*other,
                "two rules of this name have different quotas and share their counts in one store; rename \
                 one, or give its store another prefix"
            );
        }
    }

    pub(in crate::limiter) fn withdraw(&self) {
        let mut in_force = IN_FORCE.lock();
        let Some(quotas) = in_force.get_mut(&self.name) else { return };
        quotas.retain(|quota| !Arc::ptr_eq(quota, &self.quota));
        if quotas.is_empty() {
            in_force.remove(&self.name);
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.withdraw();
    }
}
