//! Opens whichever store a URL names.

use std::{sync::Arc, time::Duration};

use super::interface::Store;
use crate::{clock::ManualClock, error::Error};

/// The store at `url`, with the default options. It does not wait for a server.
///
/// | URL | Store | Feature |
/// | --- | --- | --- |
/// | `redis://host`, and the others that it takes | `RedisStore` | `redis` |
/// | `sqlite:PATH` | `SqliteStore` | `sqlite` |
/// | `postgres://user@host/database` | `PostgresStore` | `postgres` |
///
/// ```
/// use tower_quota::{Quota, RateLimitLayer, Rule, open_store};
///
/// let layer = RateLimitLayer::builder()
///     .rule(Rule::new("per-ip", Quota::per_second(50)))
///     .store(open_store("postgres://app@127.0.0.1/shop")?)
///     .build()?;
/// # Ok::<(), tower_quota::Error>(())
/// ```
///
/// # Errors
/// If the URL is malformed or needs a feature that is off, or SQLite's file cannot be made.
pub fn open_store(url: impl AsRef<str>) -> Result<Arc<dyn Store>, Error> {
    StoreOptions::new().open(url)
}

/// [`open_store`] with options that every kind of store has. One that is not set has that store's default.
///
/// ```
/// use std::time::Duration;
/// use tower_quota::StoreOptions;
///
/// let options = StoreOptions::new().prefix("shop").deadline(Duration::from_secs(5));
/// let store = options.open("redis://127.0.0.1")?;
/// # Ok::<(), tower_quota::Error>(())
/// ```
#[derive(Debug, Clone, Default)]
#[must_use]
#[cfg_attr(not(feature = "sqlite"), allow(dead_code))]
pub struct StoreOptions {
    prefix: Option<String>,
    deadline: Option<Duration>,
    clock: Option<ManualClock>,
    must_exist: bool,
}

/// Sets `options` on a store's builder, and opens it.
#[cfg(any(feature = "redis", feature = "sqlite", feature = "postgres"))]
macro_rules! open_with {
    ($options:expr, $builder:expr) => {{
        let (options, mut builder) = ($options.clone(), $builder);
        if let Some(prefix) = options.prefix {
            builder = builder.prefix(prefix);
        }
        if let Some(deadline) = options.deadline {
            builder = builder.deadline(deadline);
        }
        if let Some(clock) = options.clock {
            builder = builder.clock(clock);
        }
        Ok(Arc::new(builder.open()?))
    }};
}

impl StoreOptions {
    /// Each store's defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets what every key starts with. Stores with one prefix are one fleet.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: Some(prefix.into()), ..self }
    }

    /// Sets the longest that a request waits for the store.
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline: Some(deadline), ..self }
    }

    /// Counts by this clock in place of the store's own, for tests.
    pub fn clock(self, clock: ManualClock) -> Self {
        Self { clock: Some(clock), ..self }
    }

    /// Whether a missing SQLite file is an error; by default it is made. A tool that inspects a store
    /// wants this, so that a mistyped path does not look like an empty store.
    pub fn must_exist(self, must_exist: bool) -> Self {
        Self { must_exist, ..self }
    }

    /// The store at `url`.
    ///
    /// # Errors
    /// As for [`open_store`], or if an option cannot work.
    pub fn open(&self, url: impl AsRef<str>) -> Result<Arc<dyn Store>, Error> {
        let url = url.as_ref();
        let (scheme, _) = url.split_once(':').unwrap_or_default();
        let feature = match scheme.split('+').next() {
            Some("redis" | "rediss") => "redis",
            Some("postgres" | "postgresql") => "postgres",
            Some("sqlite") => "sqlite",
            _ => {
                let problem = "it must start with redis://, postgres:// or sqlite:";
                return Err(Error::setting("url", problem));
            }
        };
        match feature {
            #[cfg(feature = "redis")]
            "redis" => open_with!(self, super::redis::RedisStore::builder(url)),
            #[cfg(feature = "postgres")]
            "postgres" => {
                use super::backend::{PostgresBackend, PostgresStore};
                open_with!(self, PostgresStore::builder(PostgresBackend::open(url)?))
            }
            #[cfg(feature = "sqlite")]
            "sqlite" => {
                use super::backend::{SqliteBackend, SqliteStore};
                let backend = SqliteBackend::from_url(url, self.must_exist)?;
                open_with!(self, SqliteStore::builder(backend))
            }
            _ => Err(Error::setting("url", format!("it needs tower-quota's `{feature}` feature"))),
        }
    }
}
