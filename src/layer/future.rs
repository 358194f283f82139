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
    admission::Admission,
    body::ResponseBody,
    deciding::Deciding,
    drain::drain,
    state::{State, StateProjection, Waiting},
};
use crate::response::RefusalBody;

pin_project! {
    /// The response of a [`RateLimit`](super::RateLimit) for HTTP and gRPC.
    pub struct ResponseFuture<S, B>
    where
        S: Service<Request<B>>,
    {
        #[pin]
        pub(super) state: State<S::Future, Admission, Response<RefusalBody>, Waiting<S, Request<B>, Deciding>>,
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
        ready!(state.as_mut().poll_wait(cx, Deciding::poll, Deciding::admit, drain))?;
        match state.project() {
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
                polled.map_ok(|it| it.map(|body| ResponseBody::inner(body, std::mem::take(hold))))
            }
            StateProjection::Refused { refusal } => refusal
                .take()
                .map_or(Poll::Pending, |it| Poll::Ready(Ok(it.map(ResponseBody::ours)))),
            StateProjection::Waiting { .. } => Poll::Pending,
        }
    }
}

impl<S: Service<Request<B>>, B> fmt::Debug for ResponseFuture<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
