//! The states of a response future, for HTTP and `keyed` alike: a request that waits goes on to run or to be refused.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use pin_project_lite::pin_project;
use tower_service::Service;

use crate::limiter::PendingDecision;

pin_project! {
    #[project = StateProjection]
    pub(super) enum State<F, Admission, Refusal, W> {
        Running { #[pin] future: F, admission: Admission },
        Refused { refusal: Option<Refusal> },
        Waiting { waiting: Box<W> },
    }
}

/// A request that waits for its verdict, and then for the service. `D` is what its kind of layer decides it with.
pub(super) struct Waiting<S, R, D> {
    pending: PendingDecision,
    /// `None` once it has left this state.
    request: Option<R>,
    decider: D,
    has_passed: bool,
    service: S,
}

impl<S: Service<R>, R, D, Admission, Refusal>
    State<S::Future, Admission, Refusal, Waiting<S, R, D>>
{
    /// Gives up the readiness that `service` holds, which others could use in the meantime.
    #[inline]
    pub(super) fn waiting(pending: PendingDecision, service: &mut S, request: R, decider: D) -> Self
    where
        S: Clone,
    {
        *service = service.clone();
        let (request, service) = (Some(request), service.clone());
        let waiting = Box::new(Waiting { pending, request, decider, has_passed: false, service });
        Self::Waiting { waiting }
    }

    /// Ready once the request runs or is refused. The error is that of the service's `poll_ready`.
    ///
    /// `poll_verdict` is ready with the refusal, if there is one. Then the request goes to `discard`, and otherwise
    /// `admit` commits its checks.
    #[inline]
    pub(super) fn poll_wait(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        poll_verdict: impl FnOnce(
            &mut D,
            &mut PendingDecision,
            &mut R,
            &mut Context<'_>,
        ) -> Poll<Option<Refusal>>,
        admit: impl FnOnce(&D, &mut PendingDecision, &mut R) -> Admission,
        discard: fn(R),
    ) -> Poll<Result<(), S::Error>> {
        let StateProjection::Waiting { waiting } = self.as_mut().project() else {
            return Poll::Ready(Ok(()));
        };
        let Waiting { pending, request, decider, has_passed, service } = &mut **waiting;
        if !*has_passed
            && let Some(kept) = request
            && let refusal @ Some(_) = ready!(poll_verdict(decider, pending, kept, cx))
        {
            request.take().into_iter().for_each(discard);
            self.set(Self::Refused { refusal });
            return Poll::Ready(Ok(()));
        }
        *has_passed = true;
        ready!(service.poll_ready(cx))?;
        let Some(mut request) = request.take() else { return Poll::Pending };
        let admission = admit(decider, pending, &mut request);
        let future = service.call(request);
        self.set(Self::Running { future, admission });
        Poll::Ready(Ok(()))
    }
}
