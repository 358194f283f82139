//! The service for HTTP and gRPC.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use http::{Request, Response};
use tower_service::Service;

use super::{
    Http,
    admission::{self, Deciding, Stage},
    body::ResponseBody,
    future::ResponseFuture,
    waiting::Waiting,
};
use crate::{
    http::{AsyncExtractor, Gets, Pass, RuleSet, Selection, Sole, Stop},
    limiter::{Attempt, Check, Checks, Reach, Undecided, advance},
};

/// The service that a [`RateLimitLayer`](super::RateLimitLayer) makes.
///
/// The inner service must be `Clone`: a request that has to wait gives up the readiness it came with,
/// and readies a clone once it has passed. Wrap one that is not in tower's `Buffer`.
#[derive(Debug, Clone)]
pub struct RateLimit<S, K = Http> {
    pub(super) inner: S,
    pub(super) limits: K,
}

impl<S, ReqBody: 'static, ResBody> Service<Request<ReqBody>> for RateLimit<S>
where
    S: Service<Request<ReqBody>, Response = Response<ResBody>> + Clone,
{
    type Response = Response<ResponseBody<ResBody>>;
    type Error = S::Error;
    type Future = ResponseFuture<S, ReqBody>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    #[inline]
    fn call(&mut self, request: Request<ReqBody>) -> Self::Future {
        if let Some(plain) = self.limits.0.plain()
            && let Some((gets, denial)) = plain.decide(&request)
        {
            return match denial {
                Some(denial) => {
                    ResponseFuture::refused(plain.refuse(&request, denial, gets.fields), request)
                }
                None => ResponseFuture::passing(|| self.inner.call(request), gets),
            };
        }
        self.call_by_rules(request)
    }
}

impl<S: Clone> RateLimit<S> {
    #[inline(never)]
    fn call_by_rules<B: 'static>(&mut self, request: Request<B>) -> ResponseFuture<S, B>
    where
        S: Service<Request<B>>,
    {
        let shared = &*self.limits.0;
        let rules = shared.rules.load();
        let (mut room, mut gets) = (Selection::new(), Gets::default());
        let view = rules.view(&request);
        let selected = rules.select(&view, &mut room);
        match rules.sole(selected) {
            Some(sole) if !shared.needs_checks() => match sole.decide(&view, &mut gets) {
                Ok(()) => {}
                Err(Stop::Denied(denial)) => {
                    let response = sole.refuse(&view, denial, gets.fields);
                    drop(view);
                    return ResponseFuture::refused(response, request);
                }
                Err(Stop::Keyless(keyless)) => {
                    if let Some(response) = sole.reject(&view, keyless) {
                        drop(view);
                        return ResponseFuture::refused(response, request);
                    }
                }
                Err(Stop::Undecided(undecided)) => {
                    drop(view);
                    return self.wait_for_store(&rules, sole, selected[0], undecided, request);
                }
            },
            _ if selected.is_empty() && !shared.expose_verdict => {}
            _ => {
                drop(view);
                return self.call_with_checks(&rules, selected, request);
            }
        }
        drop(view);
        ResponseFuture::passing(|| self.inner.call(request), gets)
    }

    #[inline(never)]
    fn wait_for_store<B: 'static>(
        &mut self,
        rules: &Arc<RuleSet>,
        sole: Sole<'_>,
        index: u32,
        undecided: Undecided,
        request: Request<B>,
    ) -> ResponseFuture<S, B>
    where
        S: Service<Request<B>>,
    {
        let mut waiting = self.wait(rules, Attempt::empty(), Vec::new(), request);
        sole.resume(&mut waiting.attempt, index, undecided);
        ResponseFuture::waiting(waiting)
    }

    #[inline(always)]
    fn wait<B>(
        &mut self,
        rules: &Arc<RuleSet>,
        attempt: Attempt,
        extractors: Vec<AsyncExtractor>,
        request: Request<B>,
    ) -> Box<Waiting<S, Request<B>, Deciding>>
    where
        S: Service<Request<B>>,
    {
        let deciding = Deciding {
            shared: self.limits.0.clone(),
            rules: rules.clone(),
            stage: Stage::Checking(extractors),
        };
        Waiting::new(attempt, &mut self.inner, request, deciding)
    }

    #[inline(never)]
    fn call_with_checks<B: 'static>(
        &mut self,
        rules: &Arc<RuleSet>,
        selected: &[u32],
        mut request: Request<B>,
    ) -> ResponseFuture<S, B>
    where
        S: Service<Request<B>>,
    {
        let shared = &self.limits.0;
        let (mut checks, mut futures) = (Checks::new(), Vec::new());
        let view = rules.view(&request);
        if let Err(rejection) =
            rules.collect(selected, &view, Pass::First(&mut futures), &mut checks)
        {
            let response = rejection.response(&view);
            drop(view);
            return ResponseFuture::refused(response, request);
        }
        let reach = if futures.is_empty() { Reach::Whole } else { Reach::Part };
        let next = advance(&mut checks, reach);
        if next.is_some() || (reach == Reach::Part && !checks.iter().any(Check::refuses)) {
            drop(view);
            let attempt = Attempt::new(&mut checks, next, reach);
            return ResponseFuture::waiting(self.wait(rules, attempt, futures, request));
        }
        if let Some(response) = admission::refusal(shared, rules, &view, &checks) {
            drop(view);
            return ResponseFuture::refused(response, request);
        }
        drop(view);
        let admission = admission::admit(shared, rules, request.extensions_mut(), &mut checks);
        ResponseFuture::running(self.inner.call(request), admission)
    }
}

#[cfg(feature = "tonic")]
impl<S: tonic::server::NamedService, K> tonic::server::NamedService for RateLimit<S, K> {
    const NAME: &'static str = S::NAME;
}
