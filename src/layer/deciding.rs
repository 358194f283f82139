//! The way to the verdict of a request that cannot be decided at once.

mod reading;

use std::{
    sync::Arc,
    task::{Context, Poll, ready},
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, join_all},
};
use http::{Request, Response};

use super::{
    active_rules::{ActiveRules, Checks, Pass},
    admission::{Admission, ForHandler, admit},
    refuse,
    shared::LayerRules,
};
use crate::{
    extract::{
        Extracted,
        body::{self, Content},
        source::AsyncExtractor,
        view::RequestView,
    },
    limiter::{Check, PendingDecision, verdict},
    response::RefusalBody,
};

type Lookups = BoxFuture<'static, Vec<(AsyncExtractor, Extracted)>>;

/// The way to the verdict of a request that needs the store, a turn, its body, or async extractors.
pub(super) struct Deciding {
    pub layer: Arc<LayerRules>,
    pub rules: Arc<ActiveRules>,
    pub stage: Stage,
}

pub(super) enum Stage {
    /// The checks in hand come first, and then these extractors.
    Checking(Vec<AsyncExtractor>),
    /// The body comes first, and then these extractors.
    Reading(BoxFuture<'static, reading::Read>, Vec<AsyncExtractor>),
    LookingUp(Lookups),
}

impl Deciding {
    /// Ready once the verdict stands, with the response if that is a refusal.
    pub(super) fn poll<B: 'static>(
        &mut self,
        pending: &mut PendingDecision,
        request: &mut Request<B>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Response<RefusalBody>>> {
        let Self { layer, rules, stage } = self;
        loop {
            match stage {
                Stage::Checking(extractors) => {
                    ready!(pending.poll(cx));
                    let PendingDecision { checks, now, .. } = pending;
                    if !extractors.is_empty() && !checks.iter().any(Check::refuses) {
                        let mut fields = extractors.iter().filter_map(AsyncExtractor::body_field);
                        *stage = if fields.any(|field| field.needs_body(request.method())) {
                            Stage::Reading(
                                reading::start(layer, rules, request),
                                std::mem::take(extractors),
                            )
                        } else {
                            Stage::LookingUp(look_up(extractors, &rules.set.view(request), Ok(&[])))
                        };
                    } else {
                        return Poll::Ready(verdict::conclude(checks, *now).map(|denial| {
                            let view = rules.set.view(request);
                            refuse::refusal(layer, rules, &view, checks, denial, *now)
                        }));
                    }
                }
                Stage::Reading(reading, extractors) => {
                    let mut read = ready!(reading.poll_unpin(cx));
                    read.restore(request);
                    let view = rules.set.view(request);
                    *stage = Stage::LookingUp(look_up(extractors, &view, read.content.as_deref()));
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
            }
        }
    }

    pub(super) fn admit<B>(
        &self,
        pending: &mut PendingDecision,
        request: &mut Request<B>,
    ) -> Admission {
        let (mut admission, mut for_handler) = (Admission::default(), ForHandler::default());
        let filled = (&mut admission, &mut for_handler);
        admit(&self.layer, &self.rules, request, &mut pending.checks, pending.now, filled);
        for_handler.add_to(request);
        admission
    }
}

/// Runs each of `extractors` once, however many rules have it.
pub(super) fn look_up(
    extractors: &[AsyncExtractor],
    request: &RequestView<'_>,
    content: Content<'_>,
) -> Lookups {
    let distinct = (0..).zip(extractors).filter(|&(index, one)| !extractors[..index].contains(one));
    let (mut launched, mut fields) = (Vec::new(), Vec::new());
    for (_, one) in distinct {
        match one {
            AsyncExtractor::Body(field) => fields.push(field),
            AsyncExtractor::Future(launch) => {
                let one = one.clone();
                launched.push(launch(request).map(|extracted| (one, extracted)));
            }
        }
    }
    let values = body::read(&fields, request, content);
    let read: Vec<_> = fields.into_iter().cloned().map(AsyncExtractor::Body).zip(values).collect();
    Box::pin(join_all(launched).map(|mut awaited| {
        awaited.extend(read);
        awaited
    }))
}
