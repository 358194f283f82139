//! The response future for HTTP and gRPC.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

use http::{Request, Response};
use pin_project_lite::pin_project;
use tower_service::Service;

use super::{
    admission::{Admission, ForHandler, admit},
    body::ResponseBody,
    deciding::Deciding,
    drain::drain,
    waiting::Waiting,
};
use crate::response::RefusalBody;

type WaitingRequest<S, B> = Waiting<S, Request<B>, Deciding>;

pin_project! {
    /// The response of a [`RateLimit`](super::RateLimit) for HTTP and gRPC.
    pub struct ResponseFuture<S, B>
    where
        S: Service<Request<B>>,
    {
        #[pin]
        state: State<S::Future, WaitingRequest<S, B>>,
    }
}

pin_project! {
    #[project = StateProjection]
    enum State<F, W> {
        Running { #[pin] future: F, admission: Admission },
        Refused { response: Response<RefusalBody> },
        Waiting { waiting: Box<W> },
    }
}

impl<S: Service<Request<B>>, B: 'static> ResponseFuture<S, B> {
    #[inline]
    pub(super) fn running(future: S::Future, admission: Admission) -> Self {
        Self { state: State::Running { future, admission } }
    }

    #[inline]
    pub(super) fn refused(response: Response<RefusalBody>, request: Request<B>) -> Self {
        drain(request);
        Self { state: State::Refused { response } }
    }

    pub(super) fn waiting(waiting: Box<WaitingRequest<S, B>>) -> Self {
        Self { state: State::Waiting { waiting } }
    }
}

impl<S, B: 'static, ResBody> Future for ResponseFuture<S, B>
where
    S: Service<Request<B>, Response = Response<ResBody>>,
{
    type Output = Result<Response<ResponseBody<ResBody>>, S::Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut state = self.project().state;
        loop {
            match state.as_mut().project() {
                StateProjection::Running { future, admission: Admission { fields, hold } } => {
                    // The response gets its fields where it lies, since each move of it is slow.
                    let mut polled = hold.around(|| future.poll(cx));
                    match &mut polled {
                        Poll::Pending => {}
                        Poll::Ready(Err(_)) => hold.failed(),
                        Poll::Ready(Ok(response)) => {
                            hold.responded(response);
                            fields.add_to(response.headers_mut());
                        }
                    }
                    return polled.map_ok(|it| {
                        it.map(|body| ResponseBody::inner(body, std::mem::take(hold)))
                    });
                }
                StateProjection::Refused { response } => {
                    return Poll::Ready(Ok(std::mem::take(response).map(ResponseBody::ours)));
                }
                StateProjection::Waiting { waiting } => {
                    let Waiting { pending, request: kept, extra, .. } = &mut **waiting;
                    let Some(request) = kept else { return Poll::Pending };
                    let next = if let Some(response) = ready!(extra.poll(pending, request, cx)) {
                        kept.take().into_iter().for_each(drain);
                        State::Refused { response }
                    } else {
                        let mut request = ready!(waiting.poll_ready(cx))?;
                        let Waiting {
                            pending, extra: Deciding { layer, rules, .. }, service, ..
                        } = &mut **waiting;
                        let (mut admission, mut for_handler) =
                            (Admission::default(), ForHandler::default());
                        let filled = (&mut admission, &mut for_handler);
                        admit(layer, rules, &request, &mut pending.checks, pending.now, filled);
                        for_handler.add_to(&mut request);
                        State::Running { future: service.call(request), admission }
                    };
                    state.set(next);
                }
            }
        }
    }
}

impl<S: Service<Request<B>>, B> fmt::Debug for ResponseFuture<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
