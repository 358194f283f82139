//! The response body: the inner service's, or our own bytes.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use super::hold::Hold;

pin_project! {
    /// The body of a [`RateLimit`](super::RateLimit)'s response. It holds the request's in-flight slots
    /// until it ends or is dropped.
    #[derive(Debug)]
    pub struct ResponseBody<B> {
        #[pin]
        kind: Kind<B>,
    }
}

pin_project! {
    #[project = KindProjection]
    #[derive(Debug)]
    enum Kind<B> {
        Inner { #[pin] body: B, hold: Hold },
        Ours { bytes: Bytes },
    }
}

impl<B> ResponseBody<B> {
    #[inline]
    pub(super) fn inner(body: B, hold: Hold) -> Self {
        Self { kind: Kind::Inner { body, hold } }
    }

    #[inline]
    pub(super) fn ours(bytes: Bytes) -> Self {
        Self { kind: Kind::Ours { bytes } }
    }
}

impl<B> Default for ResponseBody<B> {
    fn default() -> Self {
        Self::ours(Bytes::new())
    }
}

impl<B: Body<Data = Bytes>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    #[inline]
    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let (mut body, hold) = match self.project().kind.project() {
            KindProjection::Inner { body, hold } => (body, hold),
            KindProjection::Ours { bytes } => {
                return Poll::Ready(
                    (!bytes.is_empty()).then(|| Ok(Frame::data(std::mem::take(bytes)))),
                );
            }
        };
        let frame = ready!(hold.around(|| body.as_mut().poll_frame(cx)));
        let more = || matches!(&frame, Some(Ok(frame)) if frame.is_data()) && !body.is_end_stream();
        if !hold.is_nothing() && !more() {
            let hold = hold.take();
            match &frame {
                Some(Err(_)) => hold.failed(),
                Some(Ok(frame)) => hold.ended(frame.trailers_ref()),
                None => hold.ended(None),
            }
        }
        Poll::Ready(frame)
    }

    #[inline]
    fn is_end_stream(&self) -> bool {
        match &self.kind {
            Kind::Inner { body, .. } => body.is_end_stream(),
            Kind::Ours { bytes } => bytes.is_empty(),
        }
    }

    #[inline]
    fn size_hint(&self) -> SizeHint {
        match &self.kind {
            Kind::Inner { body, .. } => body.size_hint(),
            Kind::Ours { bytes } => SizeHint::with_exact(bytes.len() as u64),
        }
    }
}
