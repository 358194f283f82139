//! The way to the verdict of a request that cannot be decided at once.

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
    refuse,
    shared::LayerRules,
};
use crate::{
    extract::{Extracted, source::AsyncExtractor, view::RequestView},
    limiter::{Check, PendingDecision, verdict},
    response::RefusalBody,
};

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
