//! What the suite's tests share: a service that misbehaves on request, and a view of the metrics.

use std::{io, pin::Pin, task::Poll, time::Duration};

use axum::{Router, body::Body, routing::get};
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
use http::Response;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};
use tower::ServiceExt;
use tower_quota::{ManualClock, RateLimitLayer, RedisStore, Rules};

use crate::support::{
    http::{CLIENT, answer, request},
    redis::Redis,
};

pub const SECOND: Duration = Duration::from_secs(1);

/// One `[[rule]]` named `r` with these fields, and whatever tables follow them.
pub fn rules(fields: &str) -> Rules {
    format!("[[rule]]\nname = \"r\"\n{fields}").parse().unwrap()
}

pub fn layer(fields: &str) -> (RateLimitLayer, ManualClock) {
    let clock = ManualClock::new();
    (RateLimitLayer::builder().rules(rules(fields)).clock(clock.clone()).build().unwrap(), clock)
}

/// A store that is patient with a loaded machine, and goes by `clock` if there is one.
pub fn store(redis: &Redis, clock: Option<&ManualClock>) -> RedisStore {
    let builder = RedisStore::builder(redis.url()).deadline(20 * SECOND);
    clock.into_iter().cloned().fold(builder, |builder, clock| builder.clock(clock)).open().unwrap()
}

fn explode<T>() -> T {
    std::panic::resume_unwind(Box::new("the handler's own panic"))
}

/// Other paths than these answer as [`answer`] does.
pub fn app(layer: &RateLimitLayer) -> Router {
    let chunk = || stream::iter([io::Result::Ok(Bytes::from_static(b"chunk"))]);
    let broken = || stream::iter([Err(io::Error::other("broken"))]);
    Router::new()
        .route("/hang", get(std::future::pending::<()>))
        .route("/panic", get(async || explode::<()>()))
        .route("/chunks", get(async move || Body::from_stream(chunk().chain(chunk()))))
        .route("/endless", get(async move || Body::from_stream(chunk().chain(stream::pending()))))
        .route("/broken-body", get(async move || Body::from_stream(chunk().chain(broken()))))
        .route(
            "/panicking-body",
            get(async move || Body::from_stream(chunk().inspect(|_| explode()))),
        )
        .fallback(answer)
        .layer(layer.clone())
}

pub type Call = Pin<Box<dyn Future<Output = Response<Body>> + Send>>;

/// A request to [`app`] in memory, which starts when it is first polled.
pub fn call(layer: &RateLimitLayer, uri: &str) -> Call {
    let request = request(CLIENT, uri).body(Body::empty()).unwrap();
    app(layer).oneshot(request).map(Result::unwrap).boxed()
}

/// A request that has been polled once, and has no response yet.
pub async fn begun(layer: &RateLimitLayer, uri: &str) -> Call {
    let mut call = call(layer, uri);
    assert!(poll(&mut call).await.is_none(), "{uri} was answered at once");
    call
}

pub async fn poll<F: Future + Unpin>(future: &mut F) -> Option<F::Output> {
    match futures_util::poll!(tokio::task::unconstrained(future)) {
        Poll::Ready(output) => Some(output),
        Poll::Pending => None,
    }
}

pub struct Metrics(PrometheusRecorder);

impl Metrics {
    pub fn new() -> Self {
        Self(PrometheusBuilder::new().build_recorder())
    }

    /// Records this thread's metrics while the guard lives.
    pub fn record(&self) -> metrics::LocalRecorderGuard<'_> {
        metrics::set_default_local_recorder(&self.0)
    }

    /// The value of a series of the rule `r`, given without the crate's prefix.
    #[track_caller]
    pub fn get(&self, name: &str) -> f64 {
        self.series(&format!("{name}{{rule=\"r\"}}"))
    }

    #[track_caller]
    pub fn decisions(&self, outcome: &str) -> f64 {
        self.series(&format!("decisions_total{{rule=\"r\",outcome=\"{outcome}\"}}"))
    }

    #[track_caller]
    fn series(&self, series: &str) -> f64 {
        let all = self.0.handle().render();
        let value =
            all.lines().find_map(|line| line.strip_prefix("tower_quota_")?.strip_prefix(series));
        value.unwrap_or_else(|| panic!("no {series} in {all}")).trim().parse().unwrap()
    }
}
