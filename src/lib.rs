//! Rate limiting for Tower, axum and tonic: in memory or SQLite for one server, or on Redis or PostgreSQL for a fleet.
//!
//! ```no_run
//! use std::net::SocketAddr;
//! use axum::{Router, routing::get};
//! use tower_quota::{Quota, RateLimitLayer};
//!
//! # #[tokio::main] async fn main() -> std::io::Result<()> {
//! // 60 requests a minute for each client address.
//! let app = Router::new()
//!     .route("/", get(|| async { "hello" }))
//!     .layer(RateLimitLayer::new(Quota::per_minute(60)));
//!
//! let listener = tokio::net::TcpListener::bind("127.0.0.1:3000").await?;
//! axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await
//! # }
//! ```
//!
//! The [`manual`] has a page for each task. Read its [usual mistakes](manual::getting_started#usual-mistakes) first.
//!
//! | To | Start at |
//! | --- | --- |
//! | limit an HTTP or gRPC server | [`RateLimitLayer`], [`Rule`], [`extract`] |
//! | limit any other service, or an outbound client | [`RateLimitLayer::keyed`] |
//! | limit from a handler or a job, or take a lock | [`Limiter`] |
//! | share limits across a fleet, or keep them through a restart | `RedisStore`, `PostgresStore`, `SqliteStore`, [`Backend`] |
//! | charge what a response turns out to cost | [`Rule::settle_from`], [`Charges`] |
//! | bill what each client has used | [`Usage`], [`Threshold`] |
//! | change rules while running | [`Handle`], [`Rules`] |
//! | test your limits without sleeping | [`ManualClock`], [`MemoryStore`] |
//!
//! | Feature | Adds |
//! | --- | --- |
//! | `axum` (default) | axum's peer address, full path and route; a [`Refusal`] as a response |
//! | `tonic` | tonic's peer address; the layer on one service; a [`Refusal`] as a `Status` |
//! | `redis` | `RedisStore`, on one server |
//! | `redis-cluster`, `redis-sentinel`, `redis-tls` | its other kinds of URL |
//! | `sqlite`, `postgres` | `SqliteStore` and `PostgresStore` |
//! | `postgres-tls` | TLS to PostgreSQL |
//! | `config` | [`Rules`] from TOML, and watching a file, a Redis key or a stream |
//! | `metrics` | counters, gauges and histograms through the `metrics` crate |

#![cfg_attr(docsrs, feature(doc_cfg))]

mod algorithm;
mod clock;
#[cfg(feature = "config")]
mod config;
mod decision;
mod error;
pub mod extract;
mod key;
mod layer;
mod limiter;
#[cfg(any(doc, doctest))]
pub mod manual;
mod quota;
mod remote;
mod response;
mod rule;
mod store;
mod table;
mod telemetry;
mod usage;

// What a feature gates is named here, so that the compiler tells a user which feature is missing.
#[cfg(feature = "config")]
pub use self::config::Watch;
#[cfg(feature = "redis-tls")]
pub use self::store::RedisCertificates;
#[cfg(feature = "postgres")]
pub use self::store::{PostgresBackend, PostgresStore};
#[cfg(feature = "redis")]
pub use self::store::{RedisCredentials, RedisStore, RedisStoreBuilder};
#[cfg(feature = "sqlite")]
pub use self::store::{SqliteBackend, SqliteStore};
pub use self::{
    algorithm::*,
    clock::ManualClock,
    decision::{Decision, Event, Outcome, Reason, Refusal, Verdict},
    error::{Cause, Error},
    extract::{
        Extracted, KeyExtractor,
        address::TrustedProxies,
        source::{IntoKeySource, KeySource},
        view::RequestView,
    },
    key::Key,
    layer::{
        Charges, Handle, Http, InFlightSlot, Keyed, KeyedError, KeyedFuture, RateLimit,
        RateLimitLayer, RateLimitLayerBuilder, ResponseBody, ResponseFuture,
    },
    limiter::{BlockedClient, Limiter, LimiterBuilder, Offender, Permit, Scope},
    quota::{Overage, Quota},
    remote::OnStoreError,
    response::{IntoRefusalResponse, RefusalBody},
    rule::{Reply, *},
    store::*,
    usage::{PeriodUsage, Threshold, Usage},
};

/// Without this, the compiler would only say that `FromStr` is missing.
#[cfg(not(feature = "config"))]
#[doc(hidden)]
impl std::str::FromStr for Rules {
    type Err = Error;

    fn from_str(_: &str) -> Result<Self, Error> {
        Err(Error::Text("to read rules from text, turn on tower-quota's `config` feature".into()))
    }
}
