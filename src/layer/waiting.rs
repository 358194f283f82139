//! A request that waits for its verdict, and then for the service.

use std::task::{Context, Poll, ready};

use futures_util::future::BoxFuture;
use tower_service::Service;

/// `Kept` is what stays outside the boxed verdict, since it need not be `Send`.
pub(super) struct Waiting<S, Kept, Passed, Refused> {
    verdict: BoxFuture<'static, Result<Passed, Refused>>,
    passed: Option<Passed>,
    kept: Option<Kept>,
    pub service: S,
}

pub(super) enum Waited<Kept, Passed, Refused, E> {
    /// The service is ready to be called.
    Passed(Kept, Passed),
    Refused(Refused),
    Failed(E),
}

impl<S: Clone, Kept, Passed, Refused> Waiting<S, Kept, Passed, Refused> {
    /// Gives up the readiness that `service` holds, which others could use in the meantime.
    pub(super) fn new(
        verdict: BoxFuture<'static, Result<Passed, Refused>>,
        service: &mut S,
        kept: Kept,
    ) -> Box<Self> {
        *service = service.clone();
        Box::new(Self { verdict, passed: None, kept: Some(kept), service: service.clone() })
    }
}

impl<S, Kept, Passed, Refused> Waiting<S, Kept, Passed, Refused> {
    pub(super) fn poll<R>(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Waited<Kept, Passed, Refused, S::Error>>
    where
        S: Service<R>,
    {
        if self.passed.is_none() {
            match ready!(self.verdict.as_mut().poll(cx)) {
                Ok(passed) => self.passed = Some(passed),
                Err(refused) => return Poll::Ready(Waited::Refused(refused)),
            }
        }
        match (ready!(self.service.poll_ready(cx)), self.kept.take().zip(self.passed.take())) {
            (Err(error), _) => Poll::Ready(Waited::Failed(error)),
            (Ok(()), Some((kept, passed))) => Poll::Ready(Waited::Passed(kept, passed)),
            // It has been polled again after its end.
            (Ok(()), None) => Poll::Pending,
        }
    }
}
