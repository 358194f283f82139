//! The options of a [`RedisStore`].

use std::time::Duration;

use super::{RedisStore, fleet::Fleet, settings::Settings};
use crate::{
    clock::{Clock, ManualClock},
    error::Error,
};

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
pub struct RedisStoreBuilder(pub(super) Result<Settings, Error>);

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

    /// Sets how many requests may wait for one server; 65,536 by default. The rest get their rule's
    /// `on_store_error` policy.
    pub fn max_queue(self, max_queue: usize) -> Self {
        self.with(|settings| settings.max_queue = max_queue)
    }

    /// Counts by this clock in place of Redis's own, for tests. Keys then live an hour longer.
    pub fn clock(self, clock: ManualClock) -> Self {
        self.with(|settings| settings.clock = Some(Clock::new(Some(clock))))
    }

    /// Trusts these PEM certificates in place of the system's.
    #[cfg(feature = "redis-tls")]
    pub fn root_certificate(self, pem: impl Into<Vec<u8>>) -> Self {
        self.with(|settings| settings.certificates.root_cert = Some(pem.into()))
    }

    /// Presents this PEM certificate and key to a server that asks for one.
    #[cfg(feature = "redis-tls")]
    pub fn client_certificate(
        self,
        certificate: impl Into<Vec<u8>>,
        key: impl Into<Vec<u8>>,
    ) -> Self {
        let client =
            redis::ClientTlsConfig { client_cert: certificate.into(), client_key: key.into() };
        self.with(|settings| settings.certificates.client_tls = Some(client))
    }

    /// Makes the store. It does not wait for Redis.
    ///
    /// # Errors
    /// If the URL is malformed or needs a feature that is off, or an option cannot work.
    pub fn open(self) -> Result<RedisStore, Error> {
        let settings = self.0?;
        if settings.prefix.contains(['{', '}']) {
            return Err(Error::setting("prefix", "a brace would change the keys' Cluster slots"));
        }
        if settings.deadline.is_zero() || settings.deadline.as_secs() > 3_600 {
            return Err(Error::setting("deadline", "it must be above 0 and at most an hour"));
        }
        if settings.max_queue == 0 {
            return Err(Error::setting("max_queue", "it must be at least 1"));
        }
        #[cfg(feature = "redis-tls")]
        check_certificates(&settings)?;
        settings
            .client(settings.data.clone())
            .map_err(|error| Error::setting("certificate", error))?;
        Ok(RedisStore(Fleet::new(settings)))
    }
}

/// The client would ignore these mistakes: it would send plain text, or trust nobody.
#[cfg(feature = "redis-tls")]
fn check_certificates(settings: &Settings) -> Result<(), Error> {
    use rustls::pki_types::{CertificateDer, pem::PemObject};

    let redis::TlsCertificates { client_tls, root_cert } = &settings.certificates;
    for pem in root_cert.iter().chain(client_tls.iter().map(|client| &client.client_cert)) {
        if !matches!(settings.data.addr(), redis::ConnectionAddr::TcpTls { .. }) {
            return Err(Error::setting("certificate", "it needs a URL that starts with rediss"));
        }
        if CertificateDer::from_pem_slice(pem).is_err() {
            return Err(Error::setting("certificate", "it must be the contents of a PEM file"));
        }
    }
    Ok(())
}
