//! What a layer's services, its routes' layers and its handles have in common.

use std::{
    fmt,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use arc_swap::ArcSwap;
use http::Response;
use parking_lot::Mutex;

use super::{active_rules::ActiveRules, registry::Registry};
use crate::{
    clock::{MILLISECOND, Now, SECOND},
    decision::Refusal,
    error::Error,
    extract::view::RequestView,
    limiter::Observer,
    response::RefusalBody,
    rule::{Rule, Rules},
    telemetry::{self, Counter, Gauge},
};

/// The most characters of a rejection that are logged.
const MAX_CAUSE: usize = 1_000;
/// One step of upkeep is owed for each of these that passes, up to `MAX_BACKLOG`.
const UPKEEP_EVERY: u64 = 5 * MILLISECOND;
const MAX_BACKLOG: u64 = 60 * SECOND;

type Respond = dyn Fn(&Refusal, &RequestView<'_>) -> Response<RefusalBody> + Send + Sync;

#[derive(Clone)]
pub(super) struct OnRefusal(pub Arc<Respond>);

impl fmt::Debug for OnRefusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("OnRefusal")
    }
}

/// The rules of one layer: of the one that was built, or of a route's.
pub(super) struct LayerRules {
    pub rules: Arc<ArcSwap<ActiveRules>>,
    pub shared: Arc<Shared>,
    pub is_route: bool,
}

pub(crate) struct Shared {
    /// The rules of the layer that was built.
    pub(super) rules: Arc<ArcSwap<ActiveRules>>,
    pub(super) on_refusal: Option<OnRefusal>,
    pub(super) expose_verdict: bool,
    /// Whether a route's layer or a handle's limiter may refuse a request that has passed, which then needs its charges back.
    pub(super) may_refuse_inside: AtomicBool,
    pub(super) warned_of_upgrade: AtomicBool,
    pub(super) warned_of_preflight: AtomicBool,
    pub(super) logged_body_type: AtomicBool,
    pub(super) observer: Arc<Observer>,
    pub(super) reloads: Mutex<Reloads>,
    /// When a request next does some upkeep; `u64::MAX` while there is none to do.
    next_upkeep: AtomicU64,
}

pub(super) struct Reloads {
    pub registry: Registry,
    routes: Vec<(Rule, Weak<ArcSwap<ActiveRules>>)>,
    /// The rules before these, kept so that no request is the one that has to free them.
    previous: Option<Arc<ActiveRules>>,
    is_rejected: bool,
    rejected_gauge: Gauge,
}

impl Shared {
    /// `rules` must have all that was given in code.
    pub(super) fn start(
        mut registry: Registry,
        rules: Rules,
        observer: Arc<Observer>,
        on_refusal: Option<OnRefusal>,
        expose_verdict: bool,
    ) -> Result<Arc<LayerRules>, Error> {
        let rules = registry.complete(rules);
        let active = registry.build(rules.clone())?;
        registry.replace(active.limits());
        registry.keep(rules);
        let rejected_gauge = Gauge::new(telemetry::RELOAD_REJECTED, &[]);
        let shared = Arc::new(Self {
            rules: Arc::new(ArcSwap::new(active)),
            on_refusal,
            expose_verdict,
            may_refuse_inside: false.into(),
            warned_of_upgrade: false.into(),
            warned_of_preflight: false.into(),
            logged_body_type: false.into(),
            observer,
            reloads: Reloads {
                registry,
                routes: Vec::new(),
                previous: None,
                is_rejected: false,
                rejected_gauge,
            }
            .into(),
            next_upkeep: u64::MAX.into(),
        });
        Ok(Arc::new(LayerRules { rules: shared.rules.clone(), shared, is_route: false }))
    }

    pub(super) fn add_route(self: &Arc<Self>, rule: Rule) -> Result<Arc<LayerRules>, Error> {
        let Reloads { registry, routes, .. } = &mut *self.reloads.lock();
        if registry.limit(rule.name()).is_some() {
            return Err(name_is_taken(&rule));
        }
        let active = registry.build(route_rules(&rule, &registry.rules))?;
        active.limits().for_each(|limit| registry.add(limit));
        let rules = Arc::new(ArcSwap::new(active));
        routes.push((rule, Arc::downgrade(&rules)));
        self.may_refuse_inside.store(true, Relaxed);
        Ok(Arc::new(LayerRules { rules, shared: self.clone(), is_route: true }))
    }

    /// Applies `rules`, or says why the old ones stay.
    pub(crate) fn offer(&self, rules: Result<Rules, Error>) -> Result<(), Error> {
        let mut reloads = self.reloads.lock();
        let count = rules.and_then(|rules| self.apply(&mut reloads, rules));
        for (outcome, happened) in [("applied", count.is_ok()), ("rejected", count.is_err())] {
            Counter::new(telemetry::RELOADS, &[("outcome", &outcome.into())])
                .count(happened.into());
        }
        reloads.is_rejected = count.is_err();
        reloads.rejected_gauge.set(u8::from(count.is_err()).into());
        self.next_upkeep.store(self.rules.load().clock.now(), Relaxed);
        match &count {
            Ok(rules) => tracing::info!(rules, "new rate limit rules are in force"),
            Err(error) => {
                // It may quote a huge value. A text's `Debug` form keeps it to one line.
                let cause: String = error.to_string().chars().take(MAX_CAUSE).collect();
                tracing::error!(?cause, "new rate limit rules were rejected; the old ones stay")
            }
        }
        count.map(drop)
    }

    /// Returns the number of rules now in force. If it fails, nothing has changed.
    fn apply(&self, reloads: &mut Reloads, rules: Rules) -> Result<usize, Error> {
        let Reloads { registry, routes, previous, .. } = reloads;
        let rules = registry.complete(rules);
        let active = registry.build(rules.clone())?;
        // Routes are built again, since they follow the layer's settings.
        routes.retain(|(_, route)| route.strong_count() > 0);
        let mut rebuilt = Vec::with_capacity(routes.len());
        for (rule, _) in routes.iter() {
            if rules.get(rule.name()).is_some() {
                return Err(name_is_taken(rule));
            }
            rebuilt.push(registry.build(route_rules(rule, &rules))?);
        }
        registry.replace(active.limits().chain(rebuilt.iter().flat_map(|route| route.limits())));
        for (route, rebuilt) in routes.iter().map(|(_, route)| route.upgrade()).zip(rebuilt) {
            route.inspect(|route| route.store(rebuilt));
        }
        *previous = Some(self.rules.swap(active));
        registry.keep(rules);
        Ok(registry.rules.iter().len())
    }

    /// Frees the keys of removed rules, which get no requests of their own to do that.
    #[inline(always)]
    pub(super) fn do_upkeep(&self, now: Now) {
        if now.monotonic >= self.next_upkeep.load(Relaxed) {
            self.upkeep_step(now.monotonic);
        }
    }

    #[cold]
    fn upkeep_step(&self, now: u64) {
        // A request never waits for a reload.
        let Some(mut reloads) = self.reloads.try_lock() else { return };
        let due = self.next_upkeep.load(Relaxed).clamp(now.saturating_sub(MAX_BACKLOG), now);
        if reloads.is_rejected {
            // A recorder may drop a gauge that is not set again.
            reloads.rejected_gauge.set(1.0);
        }
        let next = match reloads.registry.sweep_step((due / UPKEEP_EVERY) as usize) {
            true => due + UPKEEP_EVERY,
            false if reloads.is_rejected => now + SECOND,
            false => u64::MAX,
        };
        self.next_upkeep.store(next, Relaxed);
    }
}

/// A route's rule, under the settings of its layer's `rules`.
fn route_rules(rule: &Rule, rules: &Rules) -> Rules {
    Rules { settings: rules.settings.clone(), ..Rules::new().rule(rule.clone()) }
}

fn name_is_taken(rule: &Rule) -> Error {
    Error::rule(rule.name(), "name", "a route's rule and another rule have this name")
}

impl fmt::Debug for LayerRules {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.rules.load().limits().map(|limit| limit.name())).finish()
    }
}

impl fmt::Debug for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.rules.load().limits().map(|limit| limit.name())).finish()
    }
}
