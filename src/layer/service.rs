//! The service for HTTP and gRPC.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use http::{Request, Response};
use tower_service::Service;

use super::{
    active_rules::{Checks, Pass},
    admission::{Admission, ForHandler, admit},
    body::ResponseBody,
    deciding::{Deciding, Stage},
    drain::drain,
    future::ResponseFuture,
    refuse,
    shared::LayerRules,
    state::State,
};
use crate::limiter::{Check, PendingDecision, Phase, evaluate, verdict};

/// Marks a [`RateLimitLayer`](super::RateLimitLayer) for HTTP and gRPC.
#[derive(Debug, Clone)]
pub struct Http(pub(super) Arc<LayerRules>);

/// The service that a [`RateLimitLayer`](super::RateLimitLayer) makes.
///
/// The inner service must be `Clone`: a request that has to wait gives up the readiness it came with,
/// and readies a clone once it has passed. Wrap one that is not in tower's `Buffer`.
#[derive(Debug, Clone)]
pub struct RateLimit<S, K = Http> {
    pub(super) inner: S,
    pub(super) limits: K,
}

impl<S, K> RateLimit<S, K> {
    /// The inner service.
    pub fn get_ref(&self) -> &S {
        &self.inner
    }

    /// The inner service, to change it.
    pub fn get_mut(&mut self) -> &mut S {
        &mut self.inner
    }

    /// Takes the limit off the inner service.
    pub fn into_inner(self) -> S {
        self.inner
    }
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

    fn call(&mut self, mut request: Request<ReqBody>) -> Self::Future {
        let layer = &self.limits.0;
        let rules = layer.rules.load();
        let now = rules.clock.read();
        layer.shared.do_upkeep(now);

        let (mut admission, mut for_handler) = (Admission::default(), ForHandler::default());
        // The checks borrow their keys from the request, which can move on only once they are gone.
        let response = 'refused: {
            let (pending, extractors) = 'waits: {
                {
                    let view = rules.set.view(&request);
                    let (mut checks, mut extractors) = (Checks::new(), Vec::new());
                    let pass = Pass::First(&mut extractors);
                    if let Err(rejection) = rules.collect(&view, pass, now, &mut checks) {
                        break 'refused refuse::rejection(layer, &view, *rejection);
                    }
                    let checks = &mut checks[..];
                    let phase =
                        if extractors.is_empty() { Phase::Complete } else { Phase::BeforeLookups };
                    let wait = evaluate(checks, phase, now);
                    if wait.is_some()
                        || (phase == Phase::BeforeLookups && !checks.iter().any(Check::refuses))
                    {
                        break 'waits (PendingDecision::new(checks, wait, phase, now), extractors);
                    }
                    if let Some(denial) = verdict::conclude(checks, now) {
                        break 'refused refuse::refusal(layer, &rules, &view, checks, denial, now);
                    }
                    admit(layer, &rules, &request, checks, now, (&mut admission, &mut for_handler));
                }
                for_handler.add_to(&mut request);
                let future = self.inner.call(request);
                return ResponseFuture { state: State::Running { future, admission } };
            };
            let (layer, rules) = (layer.clone(), Arc::clone(&rules));
            let deciding = Deciding { layer, rules, stage: Stage::Checking(extractors) };
            let state = State::waiting(pending, &mut self.inner, request, deciding);
            return ResponseFuture { state };
        };
        drain(request);
        ResponseFuture { state: State::Refused { refusal: Some(response) } }
    }
}

#[cfg(feature = "tonic")]
impl<S: tonic::server::NamedService, K> tonic::server::NamedService for RateLimit<S, K> {
    const NAME: &'static str = S::NAME;
}
