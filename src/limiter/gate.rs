//! An adaptive rule's controller, with its clock, its lock and the user's load signal.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;

use super::limit::Context;
use crate::{
    algorithm::adaptive::Controller,
    clock::Clock,
    telemetry::{self, Gauge},
};

#[derive(Clone)]
pub(crate) struct LoadSignal(pub Arc<dyn Fn() -> f64 + Send + Sync>);

impl fmt::Debug for LoadSignal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("LoadSignal")
    }
}

#[derive(Debug)]
pub(super) struct Gate {
    controller: Mutex<Controller>,
    /// The bits of the controller's share, to read without the lock.
    share: AtomicU64,
    clock: Clock,
    load: Option<LoadSignal>,
    share_gauge: Gauge,
    bound_gauge: Gauge,
}

impl Gate {
    pub(super) fn new(rule: &Arc<str>, context: &Context) -> Self {
        Self {
            controller: Mutex::new(Controller::new()),
            share: 1f64.to_bits().into(),
            clock: context.clock.clone(),
            load: context.load.clone(),
            share_gauge: Gauge::of_rule(telemetry::ADAPTIVE_SHARE, rule),
            bound_gauge: Gauge::of_rule(telemetry::ADAPTIVE_CONCURRENCY, rule),
        }
    }

    pub(super) fn share(&self) -> f64 {
        f64::from_bits(self.share.load(Relaxed))
    }

    pub(super) fn admit(&self, reserve: f64, ceiling: f64) -> bool {
        let now = self.clock.now();
        let mut controller = self.controller.lock();
        if controller.wants_load(now) {
            controller.steer(self.load.as_ref().map_or(0.0, |load| load.0()), now);
            self.share.store(controller.share().to_bits(), Relaxed);
            self.share_gauge.set(controller.share());
            self.bound_gauge
                .set(Some(controller.bound()).filter(|bound| bound.is_finite()).unwrap_or(0.0));
        }
        controller.admit(reserve, ceiling, now)
    }

    pub(super) fn finish(&self, failed: Option<bool>) {
        let now = self.clock.now();
        self.controller.lock().finish(failed, now);
    }
}
