//! Who hears of decisions: metrics, the log, the user's hook and the list of the most refused.

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

use arc_swap::ArcSwapOption;

use super::offenders::Offenders;
use crate::{
    algorithm::{Kind, NotAnAnchor},
    clock::{Clock, SECOND},
    decision::{Event, Outcome},
    key::NoClient,
    quota::Quota,
    store::StoreError,
    table::Id,
    telemetry::{
        self, Counter, CounterHandle, Gauge, GaugeHandle, Histogram, HistogramHandle, Ratio,
        Throttle, WARN_EVERY,
    },
};

/// How long a rule keeps its handles to the recorder's series.
const HANDLES_LAST: u64 = SECOND;

#[derive(Clone)]
pub(crate) struct Hook(pub Arc<dyn Fn(&Event<'_>) + Send + Sync>);

impl fmt::Debug for Hook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Hook")
    }
}

/// What the rules of one layer report to together.
#[derive(Debug, Default)]
pub(crate) struct Observer {
    hook: Option<Hook>,
    pub offenders: Offenders,
    refusal_log: Throttle,
    /// One for each of [`CAUSES`].
    fallback_logs: [Throttle; CAUSES.len()],
    quota_log: Throttle,
    anchor_log: Throttle,
    probe_log: Throttle,
}

/// Why a store did not decide a check, as metrics are labelled.
const CAUSES: [&str; 5] = ["unavailable", "timeout", "reply_lost", "queue_full", "foreign_value"];

impl Observer {
    pub(crate) fn new(hook: Option<Hook>) -> Self {
        Self { hook, ..Self::default() }
    }

    pub(super) fn hears_of_passes(&self) -> bool {
        telemetry::ENABLED || self.hook.is_some()
    }
}

/// The series that a rule writes to for each request.
#[derive(Debug)]
struct Handles {
    made_at: u64,
    decisions: [CounterHandle; Outcome::LABELS.len()],
    near_limit: CounterHandle,
    slots: Option<(GaugeHandle, HistogramHandle)>,
}

/// One rule's way to the observer and to its metrics.
#[derive(Debug)]
pub(super) struct Reporter {
    pub reveal_key: bool,
    rule: Arc<str>,
    kind: Kind,
    observer: Arc<Observer>,
    handles: ArcSwapOption<Handles>,
    in_flight: OnceLock<Box<Gauge>>,
}

impl Reporter {
    pub(super) fn new(
        rule: &Arc<str>,
        kind: Kind,
        reveal_key: bool,
        observer: Arc<Observer>,
    ) -> Self {
        Self {
            reveal_key,
            rule: rule.clone(),
            kind,
            observer,
            handles: ArcSwapOption::empty(),
            in_flight: OnceLock::new(),
        }
    }

    #[inline]
    fn measure(&self, now: u64, measure: impl FnOnce(&Handles)) {
        if telemetry::ENABLED {
            match &*self.handles.load() {
                Some(handles) if now < handles.made_at + HANDLES_LAST => measure(handles),
                _ => measure(&self.register(now)),
            }
        }
    }

    #[cold]
    fn register(&self, now: u64) -> Arc<Handles> {
        let rule = &self.rule;
        let outcome = |label: &str| {
            Counter::new(telemetry::DECISIONS, &[("rule", rule), ("outcome", &label.into())])
                .handle()
        };
        let slots = || {
            let in_flight =
                self.in_flight.get_or_init(|| Gauge::of_rule(telemetry::IN_FLIGHT, rule).into());
            (in_flight.handle(), Histogram::of_rule(telemetry::SLOT_HELD, rule).handle())
        };
        // Registering starts each series at zero, which lets an alert see its first rise.
        let handles = Arc::new(Handles {
            made_at: now,
            decisions: Outcome::LABELS.map(outcome),
            near_limit: Counter::of_rule(telemetry::NEAR_LIMIT, rule).handle(),
            slots: (self.kind == Kind::Slots).then(slots),
        });
        self.handles.store(Some(handles.clone()));
        handles
    }

    #[inline]
    pub(super) fn decided(&self, event: &Event<'_>, id: Id, warmth: Option<f64>, now: u64) {
        let Event { outcome, remaining, capacity, key, .. } = *event;
        self.measure(now, |handles| {
            handles.decisions[outcome.index()].count(1);
            // Every request that passes a burst of 1 leaves nothing, which says nothing of the demand.
            if outcome == Outcome::Allowed && capacity > 1 && remaining < capacity.div_ceil(10) {
                handles.near_limit.count(1);
            }
        });
        if let Some(warmth) = warmth {
            Ratio::of_rule(telemetry::WARMTH, &self.rule).set(warmth);
        }
        if let Some(hook) = &self.observer.hook {
            hook.0(event);
        }
        if outcome == Outcome::Allowed {
            return;
        }
        let is_clients_doing =
            !matches!(outcome, Outcome::Refused(reason) if reason.is_unavailable());
        if let Some(key) = key.filter(|_| is_clients_doing) {
            self.observer.offenders.note(&self.rule, key, id);
        }
        if tracing::enabled!(tracing::Level::INFO) && self.observer.refusal_log.allows(now, SECOND)
        {
            // A text's `Debug` form escapes what could forge a line.
            let key = key.map(|key| key.to_string().chars().take(128).collect::<String>());
            tracing::info!(rule = ?self.rule, key = ?key, ?outcome, "refused a request (one a second is logged)");
        }
    }

    /// The rule's policy has decided a check, because the store could not.
    pub(super) fn fell_back(&self, error: StoreError, now: u64) {
        let index = match error {
            StoreError::Timeout => 1,
            StoreError::ReplyLost => 2,
            StoreError::QueueFull => 3,
            StoreError::ForeignValue => 4,
            _ => 0,
        };
        let (rule, cause) = (&self.rule, CAUSES[index]);
        if telemetry::ENABLED {
            Counter::of_rule(telemetry::FALLBACKS, rule).count(1);
            Counter::new(telemetry::FALLBACK_CAUSES, &[("rule", rule), ("cause", &cause.into())])
                .count(1);
        }
        if self.observer.fallback_logs[index].allows(now, WARN_EVERY) {
            tracing::warn!(
                ?rule,
                cause,
                "the store did not decide a check, so `on_store_error` did"
            );
        }
    }

    pub(super) fn unusable_quota(&self, quota: Quota, problem: &str, now: u64) {
        if self.observer.quota_log.allows(now, WARN_EVERY) {
            tracing::error!(rule = ?self.rule, %quota, problem, "a quota that was given at run time cannot work, so the rule's own applies");
        }
    }

    pub(super) fn unreadable_anchor(&self, problem: NotAnAnchor, now: u64) {
        Counter::of_rule(telemetry::UNREADABLE_ANCHORS, &self.rule).count(1);
        if self.observer.anchor_log.allows(now, WARN_EVERY) {
            tracing::error!(rule = ?self.rule, %problem, "a key's anchor cannot be read, so its periods follow the calendar");
        }
    }

    pub(super) fn no_such_client(&self, problem: &NoClient) {
        tracing::error!(rule = ?self.rule, %problem, "an admin call was given a key that no request can have");
    }

    pub(super) fn probe_without_outcome(&self, now: u64) {
        if self.observer.probe_log.allows(now, WARN_EVERY) {
            tracing::warn!(rule = ?self.rule, "a breaker's probe was dropped with no outcome, so the breaker stays open; call `Permit::succeed` when the work succeeds");
        }
    }

    pub(super) fn breaker_opened(&self) {
        Counter::of_rule(telemetry::BREAKER_TRIPS, &self.rule).count(1);
        tracing::debug!(rule = ?self.rule, "a breaker opened");
    }

    pub(super) fn slot_awaited(&self, since: u64, clock: &Clock) {
        Histogram::of_rule(telemetry::SLOT_WAIT, &self.rule).record(seconds(since, clock.now()));
    }

    #[inline]
    pub(super) fn slot_taken(&self, now: u64) {
        self.measure(now, |handles| {
            handles.slots.iter().for_each(|(in_flight, _)| in_flight.shift(1))
        });
    }

    #[inline]
    pub(super) fn slot_freed(&self, since: u64, clock: &Clock) {
        let now = if telemetry::ENABLED { clock.now() } else { since };
        self.measure(now, |handles| {
            if let Some((in_flight, held)) = &handles.slots {
                in_flight.shift(-1);
                held.record(seconds(since, now));
            }
        });
    }

    pub(super) fn slot_lost(&self) {
        Counter::of_rule(telemetry::SLOTS_LOST, &self.rule).count(1);
    }
}

fn seconds(from: u64, to: u64) -> f64 {
    to.saturating_sub(from) as f64 / SECOND as f64
}
