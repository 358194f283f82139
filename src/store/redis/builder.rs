//! The options of a [`RedisStore`].

use std::{fmt::Display, time::Duration};

#[cfg(feature = "redis-tls")]
use super::tls::RedisCertificates;
use super::{
    credentials::{RedisCredentials, provider},
    settings::Settings,
    store::RedisStore,
    url::Url,
};
use crate::{clock::ManualClock, error::Error, store::queue::Options};

impl RedisStore {
    /// A store at `url` with the default options. It does not wait for Redis.
    ///
    /// # Errors
    /// If the URL is malformed or needs a feature that is off.
    pub fn open(url: impl AsRef<str>) -> Result<Self, Error> {
        Self::builder(url).open()
    }

    /// Starts on a store at `url` with other options.
    pub fn builder(url: impl AsRef<str>) -> RedisStoreBuilder {
        RedisStoreBuilder(Url::parse(url.as_ref()).map(Settings::new))
    }
}

/// Sets up a [`RedisStore`].
///
/// ```
/// use std::time::Duration;
/// use tower_quota::RedisStore;
///
/// let store = RedisStore::builder("redis://127.0.0.1:6379/2")
///     .prefix("shop")
///     .deadline(Duration::from_millis(50))
///     .open()?;
/// # Ok::<(), tower_quota::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct RedisStoreBuilder(Result<Settings, Error>);

impl RedisStoreBuilder {
    fn with(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        if let Ok(settings) = &mut self.0 {
            change(settings);
        }
        self
    }

    /// Sets what every key starts with; `tq` by default. Stores with one prefix are one fleet.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        self.with(|settings| settings.prefix = prefix.into())
    }

    /// Sets the longest that a request waits for Redis, reconnects included; 100 ms by default.
    pub fn deadline(self, deadline: Duration) -> Self {
        self.with(|settings| settings.deadline = deadline)
    }

    /// Sets how many requests may wait for one server; 65,536 by default. Past that, the busiest
    /// client's get their rule's `on_store_error` policy.
    pub fn max_queue(self, max_queue: usize) -> Self {
        self.with(|settings| settings.max_queue = max_queue)
    }

    /// Counts by this clock in place of Redis's own, for tests. Keys then live an hour longer.
    pub fn clock(self, clock: ManualClock) -> Self {
        self.with(|settings| settings.clock = Some(clock))
    }

    /// Takes the login from `fetch` in place of the URL, for a password that changes, such as an IAM token.
    ///
    /// `fetch` is called for each new connection, and once a minute for each open one, which logs in again if the
    /// login has changed. So it should keep a token for as long as that is fresh. Its errors are logged.
    ///
    /// ```
    /// use tower_quota::{RedisCredentials, RedisStore};
    ///
    /// let store = RedisStore::builder("redis://127.0.0.1")
    ///     .credentials(|| async {
    ///         let token = tokio::fs::read_to_string("/run/secrets/redis-token").await?;
    ///         Ok::<_, std::io::Error>(RedisCredentials::new("quota", token.trim()))
    ///     })
    ///     .open()?;
    /// # Ok::<(), tower_quota::Error>(())
    /// ```
    pub fn credentials<F, E>(self, fetch: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<RedisCredentials, E>> + Send + 'static,
        E: Display,
    {
        self.with(|settings| settings.credentials = Some(provider(fetch)))
    }

    /// Trusts these PEM certificates in place of the system's.
    #[cfg(feature = "redis-tls")]
    pub fn root_certificate(self, pem: impl Into<Vec<u8>>) -> Self {
        self.with(|Settings { tls, .. }| {
            tls.certificates = tls.certificates.clone().root_certificate(pem)
        })
    }

    /// Presents this PEM certificate and key to a server that asks for one.
    #[cfg(feature = "redis-tls")]
    pub fn client_certificate(
        self,
        certificate: impl Into<Vec<u8>>,
        key: impl Into<Vec<u8>>,
    ) -> Self {
        self.with(|Settings { tls, .. }| {
            tls.certificates = tls.certificates.clone().client_certificate(certificate, key);
        })
    }

    /// Calls `fetch` for the certificates of each new connection, for those that are renewed while the program
    /// runs. Its errors are logged.
    ///
    /// ```
    /// use tokio::fs::read;
    /// use tower_quota::{RedisCertificates, RedisStore};
    ///
    /// let store = RedisStore::builder("rediss://127.0.0.1:6380")
    ///     .certificates(|| async {
    ///         let (certificate, key) = (read("node.pem").await?, read("node.key").await?);
    ///         Ok::<_, std::io::Error>(RedisCertificates::new().client_certificate(certificate, key))
    ///     })
    ///     .open()?;
    /// # Ok::<(), tower_quota::Error>(())
    /// ```
    #[cfg(feature = "redis-tls")]
    pub fn certificates<F, E>(self, fetch: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<RedisCertificates, E>> + Send + 'static,
        E: Display,
    {
        self.with(|settings| settings.tls.provider = Some(provider(fetch)))
    }

    /// Makes the store. It does not wait for Redis.
    ///
    /// # Errors
    /// If the URL is malformed or needs a feature that is off, or an option cannot work.
    pub fn open(self) -> Result<RedisStore, Error> {
        #[cfg_attr(not(feature = "redis-tls"), allow(unused_mut))]
        let mut settings = self.0?;
        if settings.prefix.contains(['{', '}']) {
            return Err(Error::setting("prefix", "a brace would change the keys' hash slots"));
        }
        Options::check(settings.deadline, settings.max_queue)?;
        #[cfg(feature = "redis-tls")]
        settings
            .tls
            .prepare(settings.url.security)
            .map_err(|problem| Error::setting("certificate", problem))?;
        Ok(RedisStore::new(settings))
    }
}
