//! What a request that has passed carries while it runs.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use http::Request;

use super::{
    active_rules::ActiveRules, charges::Charges, hold::Hold, shared::LayerRules,
    upgrade::InFlightSlot,
};
use crate::{
    clock::Now,
    decision::Verdict,
    limiter::{Check, verdict},
    response::headers::Fields,
};

/// What a request that has passed carries until its response.
#[derive(Debug, Default)]
pub(super) struct Admission {
    /// Empty if `hold` is not, since what the response does to a charge shows in its fields.
    pub fields: Fields,
    pub hold: Hold,
}

/// What a request that has passed gets in its extensions, once its checks no longer borrow from it.
#[derive(Default)]
pub(super) struct ForHandler {
    verdict: Option<Verdict>,
    slot: Option<InFlightSlot>,
    charges: Option<Charges>,
}

impl ForHandler {
    #[inline(always)]
    pub(super) fn add_to<B>(&mut self, request: &mut Request<B>) {
        if let Some(ours) = &mut self.verdict {
            // An outer layer may have left its own.
            request.extensions_mut().get_or_insert_default::<Verdict>().0.append(&mut ours.0);
        }
        if let Some(slot) = self.slot.take() {
            request.extensions_mut().insert(slot);
        }
        if let Some(charges) = self.charges.take() {
            request.extensions_mut().insert(charges);
        }
    }
}

/// Commits the checks of a request that is about to run, and fills in its empty `admission` and `for_handler`.
#[inline(always)]
pub(super) fn admit<B>(
    layer: &LayerRules,
    rules: &Arc<ActiveRules>,
    request: &Request<B>,
    checks: &mut [Check<'_>],
    now: Now,
    (admission, for_handler): (&mut Admission, &mut ForHandler),
) {
    let shared = &layer.shared;
    if shared.expose_verdict {
        for_handler.verdict = Some(verdict::verdict(checks));
    }
    let mut awaits_response = !checks.is_empty() && shared.may_refuse_inside.load(Relaxed);
    for check in checks.iter_mut() {
        check.commit(now);
        awaits_response |= check.awaits_end();
    }
    if rules.has_response_rules {
        awaits_response |= checks.iter().any(|check| rules.selector(check).reads_response());
        if checks.iter().any(|check| rules.selector(check).accepts_true_cost) {
            for_handler.charges = Charges::take(request, rules, checks);
            awaits_response = true;
        }
    }
    if awaits_response {
        for_handler.slot = InFlightSlot::take(request, checks);
        admission.hold = Hold::new(
            checks,
            rules,
            shared,
            for_handler.slot.clone(),
            for_handler.charges.clone().unwrap_or_default(),
            request.method().clone(),
            now,
        );
    } else {
        rules.write_fields(checks, now, &mut admission.fields);
    }
}
