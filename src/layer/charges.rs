//! The estimates that a running request has paid, and how true costs replace them.
//!
//! An estimate is settled once it has both a cost and an end. The handler or the response gives the cost, and
//! the response gives the end, so that `count` and a refusal from inside come before any cost.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use http::{HeaderMap, HeaderName, Request};
use parking_lot::Mutex;

use super::active_rules::ActiveRules;
use crate::{
    limiter::{Check, End, OwnedChecks},
    quota::MAX_COUNT,
    rule::parse_cost,
};

/// What a request was charged in advance, for its handler to replace with the true cost.
///
/// It has the request's rules that have a [`cost`](crate::Rule::cost) other than 1 or a list, or a
/// [`settle_from`](crate::Rule::settle_from), from every layer that the request has passed. If there are any, it is
/// in the request's extensions. With axum it is an extractor, which never fails.
///
/// A clone may outlive the response. An estimate that nobody has settled when the last one is dropped stays.
///
/// ```
/// use tower_quota::Charges;
///
/// async fn search(charges: Charges) -> String {
///     let rows = ["ann", "bob"];
///     charges.settle("rows", rows.len() as u64);
///     rows.join("\n")
/// }
/// ```
#[derive(Clone, Default)]
pub struct Charges(Option<Arc<Estimates>>);

struct Estimates {
    own: Vec<Estimate>,
    /// Those of a layer outside this one.
    outer: Charges,
}

/// What one rule has charged a request.
pub(super) struct Estimate {
    rule: Arc<str>,
    /// The label of the rule's checks.
    pub label: u32,
    /// `None` if nothing was charged, as under an unlimited plan.
    charged: Option<u64>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// One for each of the request's keys, until they are settled.
    checks: OwnedChecks,
    cost: Option<u64>,
    end: Option<End>,
}

impl Charges {
    /// Replaces what `rule` has charged with `cost`. A lower cost is given back, and a higher one is charged even
    /// if that leaves a debt. It does not wait, and can be called from `Drop`.
    ///
    /// Called before the handler returns, it takes effect with the response, and shows in its header fields.
    ///
    /// Returns `false`, and changes nothing, if the charge is settled already, or if the request is under no such
    /// rule with a `cost` or a `settle_from`. The latter is logged, once in a process.
    pub fn settle(&self, rule: &str, cost: u64) -> bool {
        static WARNED: AtomicBool = AtomicBool::new(false);

        let (mut is_known, mut is_taken) = (false, false);
        for estimate in self.all().filter(|estimate| *estimate.rule == *rule) {
            is_known = true;
            is_taken |= estimate.set_cost(cost);
        }
        if !is_known && !WARNED.swap(true, Relaxed) {
            tracing::warn!(
                rule,
                "`Charges::settle` did nothing: the request is under no rule of this name that has a \
                 `settle_from`, or a `cost` other than 1 or a list"
            );
        }
        is_taken
    }

    /// Takes the charges of those `checks` that are estimates.
    #[inline(never)]
    pub(super) fn take<B>(
        request: &Request<B>,
        rules: &ActiveRules,
        checks: &mut [Check<'_>],
    ) -> Option<Self> {
        let mut own = Vec::new();
        for checks in checks.chunk_by_mut(|one, other| one.label == other.label) {
            let first = &checks[0];
            if rules.selector(first).accepts_true_cost {
                let (rule, label) = (first.limit().name().clone(), first.label);
                let held =
                    checks.iter_mut().filter(|check| check.is_held() || check.owes_in_shadow());
                let checks: OwnedChecks = held.map(Check::detach_charge).collect();
                let charged = checks.first().map(Check::cost);
                let state = Mutex::new(State { checks, ..State::default() });
                own.push(Estimate { rule, label, charged, state });
            }
        }
        let outer = || request.extensions().get().cloned().unwrap_or_default();
        (!own.is_empty()).then(|| Self(Some(Arc::new(Estimates { own, outer: outer() }))))
    }

    /// The estimates of the layer that made it.
    pub(super) fn own(&self) -> &[Estimate] {
        self.0.as_ref().map_or(&[], |estimates| &estimates.own)
    }

    /// The estimate that has taken over the charge of `check`.
    pub(super) fn of(&self, check: &Check<'_>) -> Option<&Estimate> {
        self.own().iter().find(|estimate| estimate.label == check.label)
    }

    fn all(&self) -> impl Iterator<Item = &Estimate> {
        let layers = std::iter::successors(Some(self), |it| Some(&it.0.as_ref()?.outer));
        layers.flat_map(Self::own)
    }
}

impl Estimate {
    pub(super) fn is_charged(&self) -> bool {
        self.charged.is_some()
    }

    /// The cost that replaces a charge, if one is known.
    pub(super) fn true_cost(&self) -> Option<u64> {
        self.charged.and(self.state.lock().cost)
    }

    /// Returns whether this cost is the first, and so the one that counts.
    fn set_cost(&self, cost: u64) -> bool {
        self.update(|state| {
            let is_first = state.cost.is_none();
            state.cost.get_or_insert(cost.min(MAX_COUNT));
            is_first
        })
    }

    /// Takes the cost from the field `name`, if all its values are the same number.
    pub(super) fn read_cost(&self, fields: &HeaderMap, name: &HeaderName) {
        let mut costs = fields.get_all(name).iter().map(|value| parse_cost(value.as_bytes()));
        if let Some(Some(cost)) = costs.next()
            && costs.all(|other| other == Some(cost))
        {
            self.set_cost(cost);
        }
    }

    /// Lets a true cost take effect, now or when it comes.
    pub(super) fn end(&self, end: End) {
        self.update(|state| state.end = Some(end));
    }

    /// The same, unless it has an end already.
    pub(super) fn abandon(&self, end: End) {
        self.update(|state| _ = state.end.get_or_insert(end));
    }

    /// Settles it now, at the true cost if that is known.
    pub(super) fn close(&self, end: End) {
        self.update(|state| (state.cost, state.end) = (state.cost.or(self.charged), Some(end)));
    }

    /// Gives all of it back, whatever the true cost.
    pub(super) fn refund(&self, end: End) {
        self.update(|state| (state.cost, state.end) = (Some(0), Some(end)));
    }

    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let output = change(&mut state);
        if let (Some(cost), Some(end)) = (state.cost, state.end) {
            let mut checks = std::mem::take(&mut state.checks);
            // Settling may run the user's `on_threshold`.
            drop(state);
            checks.iter_mut().for_each(|check| check.settle_estimate(cost, end));
        }
        output
    }
}

impl Drop for Estimate {
    fn drop(&mut self) {
        let end = self.state.get_mut().end;
        self.close(end.unwrap_or(End::Abandoned));
    }
}

impl fmt::Debug for Charges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rules: Vec<_> = self.all().map(|estimate| &estimate.rule).collect();
        f.debug_struct("Charges").field("rules", &rules).finish()
    }
}

#[cfg(feature = "axum")]
impl<S: Sync> axum::extract::FromRequestParts<S> for Charges {
    type Rejection = std::convert::Infallible;

    async fn from_request_parts(
        parts: &mut http::request::Parts,
        _: &S,
    ) -> Result<Self, Self::Rejection> {
        Ok(parts.extensions.get().cloned().unwrap_or_default())
    }
}
