//! A request that waits for its verdict, and then for the service.

use std::task::{Context, Poll, ready};

use tower_service::Service;

use crate::limiter::Attempt;

/// `Extra` is what its kind of service needs beside these.
pub(super) struct Waiting<S, R, Extra> {
    pub attempt: Attempt,
    /// `None` once it has gone to the service.
    pub request: Option<R>,
    pub extra: Extra,
    service: S,
}

impl<S: Service<R>, R, Extra> Waiting<S, R, Extra> {
    /// Gives up the readiness that `service` holds, which others could use in the meantime.
    #[inline]
    pub(super) fn new(attempt: Attempt, service: &mut S, request: R, extra: Extra) -> Box<Self>
    where
        S: Clone,
    {
        *service = service.clone();
        Box::new(Self { attempt, request: Some(request), extra, service: service.clone() })
    }

    /// Calls the service once it is ready.
    #[inline]
    pub(super) fn poll_call(&mut self, cx: &mut Context<'_>) -> Poll<Result<S::Future, S::Error>> {
        ready!(self.service.poll_ready(cx))?;
        self.request
            .take()
            .map_or(Poll::Pending, |request| Poll::Ready(Ok(self.service.call(request))))
    }
}
