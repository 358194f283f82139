//! From a request's checks to a refusal, or to what the request carries while it runs.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll, ready},
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, join_all},
};
use http::{Request, Response};

use super::{
    active_rules::{ActiveRules, Checks, Pass},
    hold::Hold,
    refuse,
    shared::LayerRules,
    upgrade::InFlightSlot,
};
use crate::{
    clock::Now,
    decision::Verdict,
    extract::{Extracted, source::AsyncExtractor, view::RequestView},
    limiter::{Check, PendingDecision, verdict},
    response::{RefusalBody, headers::Fields},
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
    }
    if awaits_response {
        for_handler.slot = InFlightSlot::take(request, checks);
        admission.hold = Hold::new(
            checks,
            rules,
            shared,
            for_handler.slot.clone(),
            request.method().clone(),
            now,
        );
    } else {
        rules.write_fields(checks, now, &mut admission.fields);
    }
}

type Lookups = BoxFuture<'static, Vec<(AsyncExtractor, Extracted)>>;

/// The way to the verdict of a request that needs the store, a turn, or async extractors.
pub(super) struct Deciding {
    pub layer: Arc<LayerRules>,
    pub rules: Arc<ActiveRules>,
    pub stage: Stage,
}

pub(super) enum Stage {
    /// The checks in hand come first, and then these extractors.
    Checking(Vec<AsyncExtractor>),
    LookingUp(Lookups),
    Passed,
}

impl Deciding {
    /// Ready once the verdict stands, with the response if that is a refusal.
    pub(super) fn poll<B>(
        &mut self,
        pending: &mut PendingDecision,
        request: &Request<B>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Response<RefusalBody>>> {
        let Self { layer, rules, stage } = self;
        loop {
            match stage {
                Stage::Checking(extractors) => {
                    ready!(pending.poll(cx));
                    let PendingDecision { checks, now, .. } = pending;
                    if !extractors.is_empty() && !checks.iter().any(Check::refuses) {
                        *stage = Stage::LookingUp(look_up(extractors, &rules.set.view(request)));
                    } else if let Some(denial) = verdict::conclude(checks, *now) {
                        let view = rules.set.view(request);
                        return Poll::Ready(Some(refuse::refusal(
                            layer, rules, &view, checks, denial, *now,
                        )));
                    } else {
                        *stage = Stage::Passed;
                    }
                }
                Stage::LookingUp(lookups) => {
                    let awaited = ready!(lookups.poll_unpin(cx));
                    let (view, now, mut rest) =
                        (rules.set.view(request), rules.clock.read(), Checks::new());
                    if let Err(rejection) =
                        rules.collect(&view, Pass::Second(&awaited), now, &mut rest)
                    {
                        return Poll::Ready(Some(refuse::rejection(layer, &view, *rejection)));
                    }
                    pending.complete(&mut rest, now);
                    *stage = Stage::Checking(Vec::new());
                }
                Stage::Passed => return Poll::Ready(None),
            }
        }
    }
}

/// Runs each of `extractors` once, however many rules have it.
pub(super) fn look_up(extractors: &[AsyncExtractor], request: &RequestView<'_>) -> Lookups {
    let distinct = (0..).zip(extractors).filter(|&(index, one)| !extractors[..index].contains(one));
    let launched = distinct.map(|(_, one)| {
        let one = one.clone();
        one.0(request).map(|extracted| (one, extracted))
    });
    Box::pin(join_all(launched))
}
