//! The layer for any other service, an outbound client too.

use std::{
    any::Any,
    error::Error,
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use pin_project_lite::pin_project;
use tower_service::Service;

use super::{
    layer::RateLimitLayer,
    service::RateLimit,
    state::{State, StateProjection, Waiting},
};
use crate::{
    clock::Now,
    decision::Refusal,
    key::Key,
    limiter::{Check, End, Limiter, PendingDecision, Phase, evaluate},
};

/// Marks a [`RateLimitLayer`] for requests of type `R` that need not be HTTP.
pub struct Keyed<R>(Arc<Settings<R>>);

type Read<R, T> = Arc<dyn Fn(&R) -> T + Send + Sync>;

struct Settings<R> {
    limiter: Limiter,
    key: Read<R, Key>,
    cost: Option<Read<R, u64>>,
}

/// The error of a [`keyed`](RateLimitLayer::keyed) service. It converts into tower's `BoxError`, also if the
/// inner service's error is one.
#[derive(Debug)]
pub enum KeyedError<E> {
    /// The limiter refused the request, and the inner service was not called.
    Refused(Refusal),
    /// The inner service failed.
    Inner(E),
}

impl<E: fmt::Display> fmt::Display for KeyedError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused(refusal) => refusal.fmt(f),
            Self::Inner(error) => error.fmt(f),
        }
    }
}

/// A `BoxError` is no `Error` itself, so `E` cannot be required to be one. The source is that of a `BoxError`
/// or an `io::Error`; for that of any other type, match on [`Inner`](KeyedError::Inner).
impl<E: fmt::Debug + fmt::Display + 'static> Error for KeyedError<E> {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        let Self::Inner(error) = self else { return None };
        let error: &dyn Any = error;
        match error.downcast_ref::<Box<dyn Error + Send + Sync>>() {
            Some(boxed) => Some(&**boxed),
            None => error.downcast_ref::<std::io::Error>()?.source(),
        }
    }
}

impl<R> RateLimitLayer<Keyed<R>> {
    /// A layer for any service, which charges each request to `limiter` under the key that `key` gives.
    ///
    /// Requests wait as the limiter's `max_wait` allows. A slot is held until the response comes, and
    /// an error counts as a failure to a breaker or an adaptive limit.
    ///
    /// ```
    /// use tower::{ServiceBuilder, ServiceExt};
    /// use tower_quota::{KeyedError, Limiter, Quota, RateLimitLayer};
    ///
    /// struct Mail { to: String }
    ///
    /// # #[tokio::main(flavor = "current_thread")] async fn main() {
    /// let mailer = ServiceBuilder::new()
    ///     .layer(RateLimitLayer::keyed(Limiter::new(Quota::per_hour(1)), |mail: &Mail| mail.to.clone()))
    ///     .service_fn(|_: Mail| async { Ok::<_, std::io::Error>("sent") });
    ///
    /// assert!(mailer.clone().oneshot(Mail { to: "ann".into() }).await.is_ok());
    /// assert!(matches!(mailer.oneshot(Mail { to: "ann".into() }).await, Err(KeyedError::Refused(_))));
    /// # }
    /// ```
    pub fn keyed<K: Into<Key>>(
        limiter: Limiter,
        key: impl Fn(&R) -> K + Send + Sync + 'static,
    ) -> Self {
        Self(Keyed(Arc::new(Settings {
            limiter,
            key: Arc::new(move |request| key(request).into()),
            cost: None,
        })))
    }

    /// Takes the cost from each request, in place of 1.
    #[must_use]
    pub fn cost_fn(self, cost: impl Fn(&R) -> u64 + Send + Sync + 'static) -> Self {
        let Settings { limiter, key, .. } = &*self.0.0;
        Self(Keyed(Arc::new(Settings {
            limiter: limiter.clone(),
            key: key.clone(),
            cost: Some(Arc::new(cost)),
        })))
    }
}

impl<S: Service<R> + Clone, R> Service<R> for RateLimit<S, Keyed<R>> {
    type Response = S::Response;
    type Error = KeyedError<S::Error>;
    type Future = KeyedFuture<S, R>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.inner.poll_ready(cx).map_err(KeyedError::Inner)
    }

    fn call(&mut self, request: R) -> Self::Future {
        let Settings { limiter, key, cost } = &*self.limits.0;
        let cost = cost.as_ref().map_or(1, |cost| cost(&request));
        let (check, now) = limiter.open(key(&request), cost, None);
        let mut checks = [check];
        let state = if let wait @ Some(_) = evaluate(&mut checks, Phase::Complete, now) {
            let pending = PendingDecision::new(&mut checks, wait, Phase::Complete, now);
            State::waiting(pending, &mut self.inner, request, self.limits.clone())
        } else if let Err(refusal) = limiter.conclude(&checks, now) {
            State::Refused { refusal: Some(refusal) }
        } else {
            let admission = commit(&mut checks[0], now);
            State::Running { future: self.inner.call(request), admission }
        };
        KeyedFuture { state }
    }
}

/// Returns the check if the response has to settle it.
#[inline]
fn commit(check: &mut Check<'_>, now: Now) -> Option<Box<Check<'static>>> {
    check.commit(now);
    if !check.awaits_end() {
        check.settle(check.cost(), End::Succeeded);
    }
    check.is_held().then(|| Box::new(check.detach()))
}

pin_project! {
    /// The response of a [`keyed`](RateLimitLayer::keyed) service.
    pub struct KeyedFuture<S, R>
    where
        S: Service<R>,
    {
        #[pin]
        state: State<S::Future, Option<Box<Check<'static>>>, Refusal, Waiting<S, R, Keyed<R>>>,
    }
}

impl<S: Service<R>, R> Future for KeyedFuture<S, R> {
    type Output = Result<S::Response, KeyedError<S::Error>>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut state = self.project().state;
        let waited = state.as_mut().poll_wait(
            cx,
            |Keyed(settings), pending, _, cx| {
                ready!(pending.poll(cx));
                Poll::Ready(settings.limiter.conclude(&pending.checks, pending.now).err())
            },
            |_, pending, _| commit(&mut pending.checks[0], pending.now),
            drop,
        );
        ready!(waited).map_err(KeyedError::Inner)?;
        match state.project() {
            StateProjection::Running { future, admission } => {
                // If the service panics, unwinding drops the check, which then counts a failure.
                let held = admission.take();
                let Poll::Ready(result) = future.poll(cx) else {
                    *admission = held;
                    return Poll::Pending;
                };
                if let Some(mut check) = held {
                    let end = if result.is_ok() { End::Succeeded } else { End::Failed };
                    check.settle(check.cost(), end);
                }
                Poll::Ready(result.map_err(KeyedError::Inner))
            }
            StateProjection::Refused { refusal } => {
                refusal.take().map_or(Poll::Pending, |it| Poll::Ready(Err(KeyedError::Refused(it))))
            }
            StateProjection::Waiting { .. } => Poll::Pending,
        }
    }
}

impl<R> Clone for Keyed<R> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<R> fmt::Debug for Keyed<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Keyed").field(&self.0.limiter).finish()
    }
}

impl<S: Service<R>, R> fmt::Debug for KeyedFuture<S, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyedFuture").finish_non_exhaustive()
    }
}
