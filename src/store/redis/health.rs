//! One server's breaker, and what is said about it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::connection::Fault;
use crate::telemetry::{self, Counter, Gauge, Histogram};

/// A server that comes and goes, as with a missing ACL right, logs the same fault once in this time.
const QUIET: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub(super) struct Health {
    server: Arc<str>,
    down: AtomicBool,
    /// Rings when the breaker opens, so that probing starts at once.
    pub tripped: Notify,
    logged: Mutex<Logged>,
    pub latency: Histogram,
    errors: [Counter; 4],
    queue_full: Counter,
    foreign: Counter,
    breaker: Gauge,
}

#[derive(Debug, Default)]
struct Logged {
    reply: Option<(String, Instant)>,
    lost: bool,
    foreign: Option<Instant>,
}

impl Health {
    pub(super) fn new(server: Arc<str>) -> Self {
        let label = ("server", &server);
        let errors =
            |kind: &str| Counter::new(telemetry::STORE_ERRORS, &[label, ("kind", &kind.into())]);
        Self {
            down: false.into(),
            tripped: Notify::new(),
            logged: Mutex::default(),
            latency: Histogram::new(telemetry::STORE_LATENCY, &[label]),
            errors: Fault::KINDS.map(errors),
            queue_full: errors("queue_full"),
            foreign: errors("foreign_value"),
            breaker: Gauge::new(telemetry::STORE_BREAKER, &[label]),
            server,
        }
    }

    #[inline]
    pub(super) fn is_down(&self) -> bool {
        self.down.load(Relaxed)
    }

    /// Counts a fault. A lost connection alone does not open the breaker: a new one may work at once.
    pub(super) fn failed(&self, fault: &Fault) {
        self.errors[fault.kind()].count(1);
        if matches!(fault, Fault::Dropped(_)) || self.down.swap(true, Relaxed) {
            return;
        }
        self.breaker.set(1.0);
        self.tripped.notify_one();
        let mut logged = self.logged.lock();
        if let Fault::Reply(_) | Fault::Redirect = fault {
            let reply = fault.to_string();
            if logged
                .reply
                .as_ref()
                .is_some_and(|(last, at)| *last == reply && at.elapsed() < QUIET)
            {
                return;
            }
            logged.reply = Some((reply, Instant::now()));
        }
        logged.lost = true;
        tracing::error!(
            server = &*self.server,
            cause = %fault,
            "lost Redis; each rule's on_store_error policy applies until it is back"
        );
    }

    pub(super) fn succeeded(&self) {
        self.breaker.set(0.0);
        // A series that starts at zero lets an alert see its first rise.
        self.errors
            .iter()
            .chain([&self.queue_full, &self.foreign])
            .for_each(|errors| errors.count(0));
        if self.down.swap(false, Relaxed) && std::mem::take(&mut self.logged.lock().lost) {
            tracing::info!(server = &*self.server, "Redis is back");
        }
    }

    /// The server is no longer ours to worry about, as after a failover.
    pub(super) fn retire(&self) {
        self.down.store(true, Relaxed);
        self.breaker.set(0.0);
    }

    pub(super) fn queue_is_full(&self) {
        self.queue_full.count(1);
    }

    pub(super) fn found_foreign_values(&self, count: usize) {
        self.foreign.count(count as u64);
        let mut logged = self.logged.lock();
        if logged.foreign.is_none_or(|at| at.elapsed() >= QUIET) {
            logged.foreign = Some(Instant::now());
            tracing::warn!(
                server = &*self.server,
                "a key under our prefix holds a value that is not ours; delete it or change the prefix"
            );
        }
    }
}
