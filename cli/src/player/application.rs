//! The service behind the layer, which answers each request as the log says that it was answered.

use std::{
    convert::Infallible,
    future::{Ready, ready},
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{Either, LocalBoxFuture},
};
use http::{Request, Response, StatusCode};
use parking_lot::Mutex;
use tower_quota::ManualClock;
use tower_service::Service;

use super::recorder::Recorder;

/// A request's extension that tells the [`Application`] how the log says that it was answered.
#[derive(Clone, Copy, Default)]
pub struct Logged {
    pub status: StatusCode,
    pub duration: Duration,
}

/// Stands in for the program behind the layer.
#[derive(Clone)]
pub struct Application {
    pub clock: ManualClock,
    pub recorder: Arc<Mutex<Recorder>>,
}

impl Service<Request<()>> for Application {
    type Response = Response<String>;
    type Error = Infallible;
    type Future = Either<Ready<Answer>, LocalBoxFuture<'static, Answer>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<()>) -> Self::Future {
        let Logged { status, duration } = request.extensions().get().copied().unwrap_or_default();
        let mut response = Response::default();
        *response.status_mut() = status;
        // A response that no rule waits for may as well come at once.
        match self.recorder.lock().passed() && !duration.is_zero() {
            true => Either::Right(self.clock.sleep(duration).map(|()| Ok(response)).boxed_local()),
            false => Either::Left(ready(Ok(response))),
        }
    }
}

type Answer = Result<Response<String>, Infallible>;
