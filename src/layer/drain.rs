//! Reads the rest of a refused HTTP/2 request, in the background.
//!
//! The `h2` crate counts each small frame that comes for a dropped body against its connection, and ends
//! the connection after about 2,000, with the calls that were allowed. A gRPC message is such a frame,
//! and often comes just after its call was refused.

use std::{any::Any, future::poll_fn, pin::Pin, time::Duration};

use bytes::Bytes;
use http::{Request, Version};
use http_body::Body;
use tokio::{runtime, sync::Semaphore, time::timeout};

/// A client that sends more, or takes longer, has its stream reset.
const MAX_BYTES: usize = 16 << 10;
const PATIENCE: Duration = Duration::from_secs(1);
/// The bodies that may be read at once. Any others are dropped unread.
static READERS: Semaphore = Semaphore::const_new(10_000);

/// The layer takes any type of body, so it can read only those that it knows: hyper's, tonic's and axum's.
#[inline]
pub(super) fn drain<B: 'static>(request: Request<B>) {
    if request.version() == Version::HTTP_2 {
        let body = &mut Some(request.into_body());
        drain_as::<hyper::body::Incoming>(body);
        #[cfg(feature = "tonic")]
        drain_as::<tonic::body::Body>(body);
        #[cfg(feature = "axum")]
        drain_as::<axum::body::Body>(body);
    }
}

/// Reads `body` if it is an `Option<B>`.
fn drain_as<B: Body<Data = Bytes> + Send + Unpin + 'static>(body: &mut dyn Any) {
    let body = body.downcast_mut::<Option<B>>().and_then(Option::take);
    let Some(mut body) = body.filter(|body| !body.is_end_stream()) else { return };
    let (Ok(runtime), Ok(reader)) = (runtime::Handle::try_current(), READERS.try_acquire()) else {
        return;
    };
    let read = async move {
        let (mut bytes, _reader) = (0, reader);
        while bytes < MAX_BYTES
            && let Some(Ok(frame)) = poll_fn(|cx| Pin::new(&mut body).poll_frame(cx)).await
        {
            bytes += frame.data_ref().map_or(0, Bytes::len).max(1);
        }
    };
    runtime.spawn(async { timeout(PATIENCE, read).await });
}
