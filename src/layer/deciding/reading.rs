//! Reads a request's body for the rules, and puts one in its place that gives the handler the same.

use std::{
    any::{Any, type_name},
    sync::atomic::Ordering::Relaxed,
};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use http::{Request, StatusCode};

use super::{ActiveRules, LayerRules};
use crate::extract::Extracted;

pub(in crate::layer) struct Read {
    /// The whole body, or the refusal that each of its fields gives.
    pub content: Result<Bytes, Extracted>,
    /// A body of the request's type, if the request's own was taken.
    replacement: Option<Box<dyn Any + Send>>,
}

impl Read {
    pub(super) fn restore<B: 'static>(&mut self, request: &mut Request<B>) {
        if let Some(body) = self.replacement.take().and_then(|body| body.downcast().ok()) {
            *request.body_mut() = *body;
        }
    }
}

/// The layer takes any type of body, but it can make only axum's.
pub(super) fn start<B: 'static>(
    layer: &LayerRules,
    #[cfg_attr(not(feature = "axum"), expect(unused_variables))] rules: &ActiveRules,
    request: &mut Request<B>,
) -> BoxFuture<'static, Read> {
    #[cfg(feature = "axum")]
    if let Some(request) = (request as &mut dyn Any).downcast_mut() {
        return of_axum::start(rules, request);
    }
    if (request.body() as &dyn Any).is::<()>() {
        return untouched(Ok(Bytes::new()));
    }
    if !layer.shared.logged_body_type.swap(true, Relaxed) {
        tracing::error!(
            body = type_name::<B>(),
            "a rate limit needs a field of the request's body, but cannot rebuild a body of this type, so the \
             request gets a 500. Turn on tower-quota's `axum` feature, and add the layer with `Router::layer`, \
             or put `.map_request(|request: Request<_>| request.map(axum::body::Body::new))` before it"
        );
    }
    let message = "the server is not set up to read request bodies for its rate limits";
    untouched(Err(Extracted::refuse(StatusCode::INTERNAL_SERVER_ERROR, message)))
}

fn untouched(content: Result<Bytes, Extracted>) -> BoxFuture<'static, Read> {
    std::future::ready(Read { content, replacement: None }).boxed()
}

#[cfg(feature = "axum")]
mod of_axum {
    use std::{
        future::poll_fn,
        pin::Pin,
        task::{Context, Poll},
    };

    use axum::body::Body;
    use bytes::{Bytes, BytesMut};
    use futures_util::{FutureExt, future::BoxFuture};
    use http::{Request, StatusCode, header::CONTENT_LENGTH};
    use http_body::{Body as _, Frame, SizeHint};

    use super::{ActiveRules, Read, untouched};
    use crate::{
        clock::{Clock, MILLISECOND, SECOND},
        extract::{Extracted, body},
    };

    /// The longest pause in a body. Each byte wins back `TIME_PER_BYTE` of it, so a trickle also ends.
    const PATIENCE: u64 = 10 * SECOND;
    const TIME_PER_BYTE: u64 = MILLISECOND;

    pub(super) fn start(
        rules: &ActiveRules,
        request: &mut Request<Body>,
    ) -> BoxFuture<'static, Read> {
        let (clock, max_body) = (rules.clock.clone(), rules.set.max_body);
        let declared = request.headers().get(CONTENT_LENGTH).and_then(|it| it.to_str().ok());
        let length = declared.and_then(|it| it.parse().ok()).unwrap_or(0);
        let length = request.body().size_hint().lower().max(length);
        if let Some(refusal) = body::unreadable(request.headers(), length, max_body) {
            return untouched(Err(refusal));
        }
        let rest = Some(std::mem::take(request.body_mut()));
        async move {
            let mut replay = Replay { data: Bytes::new(), last: None, rest };
            let content = replay.fill(&clock, max_body).await.map(|()| replay.data.clone());
            Read { content, replacement: Some(Box::new(Body::new(replay))) }
        }
        .boxed()
    }

    /// What was read of a body, and then the rest. A shadow rule lets a body pass that was not read to its end.
    struct Replay {
        data: Bytes,
        /// The trailers or the error that ended the reading.
        last: Option<Result<Frame<Bytes>, axum::Error>>,
        rest: Option<Body>,
    }

    impl Replay {
        async fn fill(&mut self, clock: &Clock, max_body: usize) -> Result<(), Extracted> {
            let mut deadline = clock.now().saturating_add(PATIENCE);
            while let Some(rest) = &mut self.rest {
                let mut frame = None;
                let next = poll_fn(|cx| Pin::new(&mut *rest).poll_frame(cx).map(|it| frame = it));
                if !clock.before(deadline, next).await {
                    let message = "the body came too slowly";
                    return Err(Extracted::refuse(StatusCode::REQUEST_TIMEOUT, message));
                }
                match frame.map(|frame| frame.map(Frame::into_data)) {
                    None => self.rest = None,
                    Some(Ok(Ok(data))) => {
                        let won = (data.len() as u64).saturating_mul(TIME_PER_BYTE);
                        let latest = clock.now().saturating_add(PATIENCE);
                        deadline = deadline.saturating_add(won).min(latest);
                        self.append(data);
                        if self.data.len() > max_body {
                            return Err(body::too_large(max_body));
                        }
                    }
                    Some(Ok(Err(trailers))) => (self.last, self.rest) = (Some(Ok(trailers)), None),
                    Some(Err(error)) => {
                        (self.last, self.rest) = (Some(Err(error)), None);
                        return Err(Extracted::refuse(
                            StatusCode::BAD_REQUEST,
                            "the body broke off",
                        ));
                    }
                }
            }
            Ok(())
        }

        /// A body that comes in one frame is not copied.
        fn append(&mut self, more: Bytes) {
            if self.data.is_empty() {
                self.data = more;
            } else {
                let mut data = BytesMut::from(std::mem::take(&mut self.data));
                data.extend_from_slice(&more);
                self.data = data.freeze();
            }
        }
    }

    impl http_body::Body for Replay {
        type Data = Bytes;
        type Error = axum::Error;

        fn poll_frame(
            mut self: Pin<&mut Self>,
            cx: &mut Context<'_>,
        ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
            if !self.data.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.data)))));
            }
            match &mut self.rest {
                Some(rest) => Pin::new(rest).poll_frame(cx),
                None => Poll::Ready(self.last.take()),
            }
        }

        fn is_end_stream(&self) -> bool {
            self.data.is_empty() && self.last.is_none() && self.rest.is_none()
        }

        fn size_hint(&self) -> SizeHint {
            // With an exact size, a proxy's HTTP/1 client would not send chunks, and so drop the trailers.
            if self.last.is_none() && self.rest.is_none() {
                return SizeHint::with_exact(self.data.len() as u64);
            }
            let mut hint = SizeHint::new();
            hint.set_lower(self.data.len() as u64);
            hint
        }
    }
}
