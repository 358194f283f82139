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

/// A server that comes and goes is logged as lost at most `LOSSES` times in `QUIET`.
const QUIET: Duration = Duration::from_secs(30);
const LOSSES: u8 = 5;

#[derive(Debug)]
pub(super) struct Health {
    server: Arc<str>,
    down: AtomicBool,
    /// Whether the server last refused a charge. A probe needs fewer rights than a charge, so only a
    /// charge that it takes shows that it is back.
    doubted: AtomicBool,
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
    /// Whether the loss that was last logged was a refusal, until the server is said to be back.
    lost: Option<bool>,
    /// When the first of the latest losses was logged, and how many have been.
    losses: Option<(Instant, u8)>,
    foreign: Option<Instant>,
}

impl Health {
    pub(super) fn new(server: Arc<str>) -> Self {
        let label = ("server", &server);
        let errors =
            |kind: &str| Counter::new(telemetry::STORE_ERRORS, &[label, ("kind", &kind.into())]);
        Self {
            down: false.into(),
            doubted: false.into(),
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
        if matches!(fault, Fault::Dropped(_)) {
            return;
        }
        if !self.down.swap(true, Relaxed) {
            self.breaker.set(1.0);
            self.tripped.notify_one();
        }
        let mut logged = self.logged.lock();
        // A server that refuses us after it was merely away is news: it needs an operator.
        let refuses = !matches!(fault, Fault::Timeout(_) | Fault::Connect(_));
        if logged.lost.is_some_and(|refused| refused || !refuses) {
            return;
        }
        logged.losses.take_if(|(since, _)| since.elapsed() >= QUIET);
        let (_, losses) = logged.losses.get_or_insert((Instant::now(), 0));
        if *losses == LOSSES {
            return;
        }
        *losses += 1;
        logged.lost = Some(refuses);
        tracing::error!(
            server = &*self.server,
            cause = %fault,
            "lost Redis; each rule's on_store_error policy applies until it is back"
        );
    }

    /// Redis answered a charge with an error.
    pub(super) fn doubt(&self) {
        self.doubted.store(true, Relaxed);
    }

    pub(super) fn is_doubted(&self) -> bool {
        self.doubted.load(Relaxed)
    }

    /// Redis decided a batch.
    #[inline]
    pub(super) fn decided(&self) {
        if self.is_doubted() && !self.is_down() {
            self.doubted.store(false, Relaxed);
            self.say_back();
        }
    }

    /// Redis answered a probe.
    pub(super) fn succeeded(&self) {
        self.breaker.set(0.0);
        // A series that starts at zero lets an alert see its first rise.
        self.errors
            .iter()
            .chain([&self.queue_full, &self.foreign])
            .for_each(|errors| errors.count(0));
        if self.down.swap(false, Relaxed) && !self.is_doubted() {
            self.say_back();
        }
    }

    fn say_back(&self) {
        if self.logged.lock().lost.take().is_some() {
            tracing::info!(server = &*self.server, "Redis is back");
        }
    }

    /// The server is no longer ours to worry about, as after a failover.
    pub(super) fn retire(&self) {
        self.down.store(true, Relaxed);
        self.breaker.set(0.0);
        if self.logged.lock().lost.take().is_some() {
            tracing::info!(replaced = &*self.server, "Redis is back on another server");
        }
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
