//! The checks that a running request holds, and how its response settles them.

use std::{
    fmt,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use http::{HeaderMap, Method, Response};

use super::{
    active_rules::ActiveRules,
    charges::{Charges, Estimate},
    shared::Shared,
    upgrade::InFlightSlot,
};
use crate::{
    clock::Now,
    decision::{RefusedInside, Verdict},
    limiter::{Check, End, OwnedChecks, Terms},
    response::grpc_web::TrailerReader,
    rule::{Ending, Selector},
};

/// Dropping it frees its slots. A charge whose response has not ended by then stays.
#[derive(Default)]
pub(super) struct Hold(Option<Box<Held>>);

struct Held {
    checks: OwnedChecks,
    rules: Arc<ActiveRules>,
    shared: Arc<Shared>,
    method: Method,
    /// When the checks were decided.
    now: Now,
    upgrade: Option<InFlightSlot>,
    /// The charges that are estimates. Their checks are still in `checks`, for the header fields.
    charges: Charges,
    /// How the response ends, as far as its head says, and whether that is final.
    ending: Option<(Ending, bool)>,
    grpc_web: Option<Box<TrailerReader>>,
}

impl Hold {
    #[inline(never)]
    pub(super) fn new(
        checks: &mut [Check<'_>],
        rules: &Arc<ActiveRules>,
        shared: &Arc<Shared>,
        upgrade: Option<InFlightSlot>,
        charges: Charges,
        method: Method,
        now: Now,
    ) -> Self {
        let checks = checks.iter_mut().map(Check::detach).collect();
        let (rules, shared) = (rules.clone(), shared.clone());
        Self(Some(Box::new(Held {
            checks,
            rules,
            shared,
            method,
            now,
            upgrade,
            charges,
            ending: None,
            grpc_web: None,
        })))
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// Runs the user's code. A panic there drops the checks as it unwinds, and so counts as a failure
    /// wherever it is caught.
    #[inline(always)]
    pub(super) fn around<T>(&mut self, run: impl FnOnce() -> T) -> T {
        let held = self.0.take();
        let output = run();
        self.0 = held;
        output
    }

    /// Settles what the response's head decides, and adds the header fields as they then stand. The body has
    /// to carry the rest.
    #[inline(always)]
    pub(super) fn responded<B>(&mut self, response: &mut Response<B>) {
        if let Some(held) = &mut self.0
            && !held.responded(response)
        {
            self.0 = None;
        }
    }

    /// Takes in a part of the body, in which gRPC-Web sends its trailers.
    pub(super) fn read(&mut self, data: &[u8]) {
        if let Some(reader) = self.0.as_mut().and_then(|held| held.grpc_web.as_mut()) {
            reader.read(data);
            if let Some(trailers) = reader.trailers() {
                self.ended(Some(&trailers));
            }
        }
    }

    /// The body has ended, perhaps with trailers.
    pub(super) fn ended(&mut self, trailers: Option<&HeaderMap>) {
        if let Some(mut held) = self.0.take()
            && let Some((ending, was_final)) = held.ending
        {
            let ending = trailers.map_or(ending, |trailers| ending.with_trailers(trailers));
            trailers.into_iter().for_each(|trailers| held.read_costs(trailers));
            if !was_final {
                held.settle(ending);
            }
            held.free_slots(ending);
        }
    }

    /// The service or the body gave an error.
    pub(super) fn failed(&mut self) {
        let Some(mut held) = self.0.take() else { return };
        held.charges.own().iter().for_each(|estimate| estimate.abandon(End::Failed));
        for check in &mut held.checks {
            check.settle(check.cost(), End::Failed);
        }
    }
}

impl Held {
    /// Returns whether anything is still held.
    fn responded<B>(&mut self, response: &mut Response<B>) -> bool {
        let is_ours = |inside: &&RefusedInside| inside.layer == Arc::as_ptr(&self.shared).addr();
        if let Some(inside) = refused_inside(response).filter(is_ours) {
            self.checks.iter_mut().for_each(Check::give_back);
            self.charges.own().iter().for_each(|estimate| estimate.refund(End::NotRun));
            self.show_true_costs();
            self.charges = Charges::default();
            self.show_refusals(&inside.unreported);
        }
        self.read_costs(response.headers());
        let (ending, is_final) =
            *self.ending.insert(Ending::of(response.status(), response.headers()));
        if is_final {
            self.settle(ending);
        } else {
            self.end_estimates_before_status();
            self.grpc_web = TrailerReader::for_response(response.headers()).map(Box::new);
        }
        self.rules.fields(&self.checks, self.now).add_to(response.headers_mut());
        if self.upgrade.as_ref().is_some_and(|slot| slot.is_left_behind(response.status()))
            && !self.shared.warned_of_upgrade.swap(true, Relaxed)
        {
            tracing::warn!(
                "an upgraded connection is not counted by its `in_flight` rule; take the extractor \
                 `tower_quota::InFlightSlot` in the handler, and move it into `on_upgrade`"
            );
        }
        let awaits_trailer = |estimate: &Estimate| {
            self.selector(estimate).settle_from.is_some() && estimate.true_cost().is_none()
        };
        if is_final && !self.charges.own().iter().any(awaits_trailer) {
            self.charges = Charges::default();
        }
        self.upgrade.is_some()
            || !self.charges.own().is_empty()
            || self.checks.iter().any(|check| check.is_held())
    }

    fn selector(&self, estimate: &Estimate) -> &Selector {
        &self.rules.set.selectors[estimate.label as usize]
    }

    /// Takes the true costs from the response's headers or trailers.
    fn read_costs(&self, fields: &HeaderMap) {
        for estimate in self.charges.own() {
            if let Some(name) = &self.selector(estimate).settle_from {
                estimate.read_cost(fields, name);
            }
        }
    }

    /// Applies `count` and `reset_on` to every charge but the slots. It runs once, when the status is final.
    fn settle(&mut self, ending: Ending) {
        let end = end_of(ending);
        for check in self.checks.iter_mut().filter(|check| !check.is_slot()) {
            let (selector, estimate) = (self.rules.selector(check), self.charges.of(check));
            let is_counted = selector.count.as_ref().is_none_or(|count| count.lists(ending));
            let is_charged = estimate.map_or(check.is_held(), Estimate::is_charged);
            let resets =
                is_charged && !check.owes_in_shadow() && selector.resets_on(&self.method, ending);
            match estimate {
                Some(estimate) if !is_counted => estimate.refund(end),
                // A refund after the reset would come off what later requests have used.
                Some(estimate) if resets => estimate.close(end),
                // Its true cost can still come.
                Some(estimate) => estimate.end(end),
                None => check.settle_estimate(if is_counted { check.cost() } else { 0 }, end),
            }
            let refunded = (is_charged && !is_counted).then_some(0);
            if let Some(cost) = estimate.map_or(refunded, Estimate::true_cost) {
                check.note_true_cost(cost);
            }
            if resets {
                check.reset_key();
            }
        }
    }

    fn free_slots(&mut self, ending: Ending) {
        for check in self.checks.iter_mut().filter(|check| check.is_slot()) {
            check.settle(check.cost(), end_of(ending));
        }
    }

    /// At the head of a gRPC response, ends the estimates that have no use for the status in its trailers.
    fn end_estimates_before_status(&mut self) {
        for estimate in self.charges.own() {
            let mut checks = self.checks.iter().filter(|check| check.label == estimate.label);
            if self.selector(estimate).count.is_none() && !checks.any(Check::awaits_end) {
                estimate.end(End::Succeeded);
            }
        }
        self.show_true_costs();
    }

    /// Makes what the checks say is left agree with the true costs that are known.
    fn show_true_costs(&mut self) {
        for check in &mut self.checks {
            if let Some(cost) = self.charges.of(check).and_then(Estimate::true_cost) {
                check.note_true_cost(cost);
            }
        }
    }

    /// Adds a check for each refusal by a handle's limiter, so that the response's one set of fields has it.
    fn show_refusals(&mut self, verdict: &Verdict) {
        for decision in verdict.decisions().iter().filter(|decision| !decision.is_allowed()) {
            let mut limits = (0..).zip(self.rules.limits());
            let Some((label, limit)) = limits.find(|(_, limit)| *limit.name() == decision.rule)
            else {
                continue;
            };
            let (plan, anchor, quota) = (None, Ok(None), decision.quota);
            let terms = Terms {
                cost: 0,
                plan,
                tenant: None,
                quota,
                anchor,
                priority: false,
                cost_may_change: false,
                max_wait: None,
            };
            let mut check = Check::new(limit.clone(), decision.key.clone(), terms, self.now);
            check.label = label;
            check.refuse_as(decision);
            self.checks.insert(self.checks.partition_point(|it| it.label <= label), check);
        }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        // A server does not poll a body that is empty, so its head is all there is to go by.
        if let Some((ending, true)) = self.ending.filter(|_| !std::thread::panicking()) {
            self.free_slots(ending);
        }
        let end = if std::thread::panicking() { End::Failed } else { End::Abandoned };
        self.charges.own().iter().for_each(|estimate| estimate.abandon(end));
    }
}

fn refused_inside<B>(response: &Response<B>) -> Option<&RefusedInside> {
    // tonic leaves a handler's `Status` in the extensions of the response that it makes from it.
    #[cfg(feature = "tonic")]
    if let Some(status) = response.extensions().get::<tonic::Status>()
        && let Some(inside) = std::error::Error::source(status).and_then(|it| it.downcast_ref())
    {
        return Some(inside);
    }
    response.extensions().get()
}

fn end_of(ending: Ending) -> End {
    if ending.failed() { End::Failed } else { End::Succeeded }
}

impl fmt::Debug for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hold").finish_non_exhaustive()
    }
}
