//! One server's breaker, and what the log and the metrics say about that server.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{fault::Fault, transport::Options};
use crate::{
    clock::nanos,
    telemetry::{self, Counter, Gauge, Histogram, Throttle, WARN_EVERY},
};

/// The most lines that say a server is lost, in any `WARN_EVERY`.
const MAX_OUTAGES: usize = 5;

/// Why a check was not decided by the server. `KINDS` has the metric's label for each.
#[derive(Debug, Clone, Copy)]
pub(super) enum Cause {
    Timeout,
    Connect,
    Dropped,
    Reply,
    QueueFull,
    ForeignValue,
    Overloaded,
    Redirects,
    DataLost,
}

const KINDS: [&str; 9] = [
    "timeout",
    "connect",
    "dropped",
    "reply",
    "queue_full",
    "foreign_value",
    "overloaded",
    "redirects",
    "data_lost",
];

#[derive(Debug)]
pub(super) struct Health {
    product: &'static str,
    server: Arc<str>,
    down: AtomicBool,
    /// Whether the server last refused a batch. A probe needs fewer rights than a batch, so the log says that
    /// the server is back only once it has decided one.
    refusing: AtomicBool,
    /// Set from the line that says the server is lost to the one that says it is back.
    logged_outage: Mutex<Option<Outage>>,
    outage_logs: [Throttle; MAX_OUTAGES],
    warning_logs: [Throttle; KINDS.len()],
    started: Instant,
    pub latency: Histogram,
    errors: [Counter; KINDS.len()],
    breaker: Gauge,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Outage {
    Unreachable,
    /// This is the greater, so it is logged also after the server was merely unreachable.
    Refusing,
}

impl Health {
    pub(super) fn new(options: &Options) -> Self {
        let label = ("server", &options.server);
        let errors =
            |kind: &str| Counter::new(telemetry::STORE_ERRORS, &[label, ("kind", &kind.into())]);
        Self {
            product: options.product,
            server: options.server.clone(),
            down: false.into(),
            refusing: false.into(),
            logged_outage: Mutex::default(),
            outage_logs: Default::default(),
            warning_logs: Default::default(),
            started: Instant::now(),
            latency: Histogram::new(telemetry::STORE_LATENCY, &[label]),
            errors: KINDS.map(errors),
            breaker: Gauge::new(telemetry::STORE_BREAKER, &[label]),
        }
    }

    #[inline]
    pub(super) fn is_down(&self) -> bool {
        self.down.load(Relaxed)
    }

    /// Writes every series, for a recorder that is new or has dropped idle ones. A counter that starts at zero
    /// lets an alert see its first rise.
    pub(super) fn publish(&self) {
        self.breaker.set(u8::from(self.is_down()).into());
        self.errors.iter().for_each(|errors| errors.count(0));
    }

    /// Opens the breaker.
    pub(super) fn open(&self, fault: &Fault) {
        let cause = match fault {
            Fault::Timeout(_) => Cause::Timeout,
            Fault::Connect(_) | Fault::Login(_) => Cause::Connect,
            Fault::Dropped(_) => Cause::Dropped,
            Fault::Reply(_) => Cause::Reply,
            Fault::ForeignValue => Cause::ForeignValue,
        };
        self.errors[cause as usize].count(1);
        self.down.store(true, Relaxed);
        self.publish();
        let outage = Some(if fault.is_refusal() { Outage::Refusing } else { Outage::Unreachable });
        let mut logged = self.logged_outage.lock();
        if outage <= *logged || !self.outage_logs.iter().any(|log| self.may_log(log)) {
            return;
        }
        *logged = outage;
        tracing::error!(
            server = &*self.server,
            cause = %fault,
            "lost {}; each rule's on_store_error policy applies until it is back",
            self.product
        );
    }

    /// Closes the breaker, since the server has answered a probe in time.
    pub(super) fn close(&self) {
        if self.down.swap(false, Relaxed) && !self.refusing.load(Relaxed) {
            self.log_return();
        }
        self.publish();
    }

    pub(super) fn refused_batch(&self) {
        self.refusing.store(true, Relaxed);
    }

    #[inline]
    pub(super) fn decided_batch(&self) {
        if self.refusing.load(Relaxed) && !self.is_down() {
            self.refusing.store(false, Relaxed);
            self.log_return();
        }
    }

    fn may_log(&self, throttle: &Throttle) -> bool {
        throttle.allows(nanos(self.started.elapsed()), WARN_EVERY)
    }

    fn log_return(&self) {
        if self.logged_outage.lock().take().is_some() {
            tracing::info!(server = &*self.server, "{} is back", self.product);
        }
    }

    /// Logs the end of an outage, for a server that another has replaced.
    #[cfg(any(feature = "redis-cluster", feature = "redis-sentinel"))]
    pub(super) fn retire(&self) {
        if self.logged_outage.lock().take().is_some() {
            tracing::info!(replaced = &*self.server, "{} is back on another server", self.product);
        }
    }

    /// Counts and logs trouble that leaves the breaker closed.
    pub(super) fn warn(&self, cause: Cause, count: usize) {
        if count == 0 {
            return;
        }
        self.errors[cause as usize].count(count as u64);
        if !self.may_log(&self.warning_logs[cause as usize]) {
            return;
        }
        let problem = match cause {
            Cause::Timeout | Cause::Connect | Cause::Reply | Cause::Dropped => {
                "the connection was lost with calls under way, whose checks get their on_store_error policy"
            }
            Cause::QueueFull => {
                "the queue is full, so the busiest client's checks get their on_store_error policy"
            }
            Cause::ForeignValue => {
                "a key under our prefix holds a value that is not ours; delete it or change the prefix"
            }
            Cause::Overloaded => {
                "checks cannot be decided within the deadline, so they get their on_store_error policy"
            }
            Cause::Redirects => {
                "checks were turned away again and again, so they get their on_store_error policy"
            }
            Cause::DataLost => {
                "it has lost its data or some of it, so this node sends it the counts that it knows"
            }
        };
        tracing::warn!(server = &*self.server, "{}: {problem}", self.product);
    }
}
