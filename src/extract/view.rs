//! A request without its body.

use std::{
    borrow::Cow,
    cell::{Cell, OnceCell},
    fmt,
    net::IpAddr,
};

use http::{Extensions, HeaderMap, Method, Request, Uri, header::HOST};

use super::address::Resolver;
use crate::key::{Network, normal};

/// What an extractor or a callback sees of a request.
///
/// ```
/// use tower_quota::{Quota, RequestView, Rule};
///
/// let by_tenant = |request: &RequestView<'_>| request.path().split('/').nth(1).map(str::to_owned);
/// let rule = Rule::new("tenant", Quota::per_second(100)).key(by_tenant);
/// ```
pub struct RequestView<'a> {
    method: &'a Method,
    uri: &'a Uri,
    headers: &'a HeaderMap,
    extensions: &'a Extensions,
    resolver: &'a Resolver,
    // These are worked out at most once, however many rules ask.
    client: Cell<Option<Option<Network>>>,
    path: Cell<Option<&'a str>>,
    /// It is set with `path`, unless that may be taken as it is.
    normal_path: OnceCell<Cow<'a, str>>,
    host: OnceCell<Cow<'a, str>>,
}

impl<'a> RequestView<'a> {
    #[inline(always)]
    pub(crate) fn of<B>(request: &'a Request<B>, resolver: &'a Resolver) -> Self {
        Self {
            method: request.method(),
            uri: request.uri(),
            headers: request.headers(),
            extensions: request.extensions(),
            resolver,
            client: Cell::new(None),
            path: Cell::new(None),
            normal_path: OnceCell::new(),
            host: OnceCell::new(),
        }
    }

    /// The request's method.
    #[inline]
    pub fn method(&self) -> &'a Method {
        self.method
    }

    /// The full URI, also inside a nested axum router.
    #[inline]
    pub fn uri(&self) -> &'a Uri {
        #[cfg(feature = "axum")]
        if let Some(axum::extract::OriginalUri(uri)) = self.extensions.get() {
            return uri;
        }
        self.uri
    }

    /// The full path, as it was sent.
    #[inline]
    pub fn path(&self) -> &'a str {
        self.uri().path()
    }

    /// The request's headers.
    #[inline]
    pub fn headers(&self) -> &'a HeaderMap {
        self.headers
    }

    /// The first value of a header, if it is there and is UTF-8.
    pub fn header(&self, name: &str) -> Option<&'a str> {
        str::from_utf8(self.headers.get(name)?.as_bytes()).ok()
    }

    /// What the server and outer layers have left on the request.
    #[inline]
    pub fn extensions(&self) -> &'a Extensions {
        self.extensions
    }

    /// The client's address, through the trusted proxies and before IPv6 grouping. `None` if the server
    /// does not pass on its peer's address.
    pub fn client_ip(&self) -> Option<IpAddr> {
        self.network().map(Network::address)
    }

    #[inline(always)]
    pub(crate) fn network(&self) -> Option<Network> {
        if let Some(client) = self.client.get() {
            return client;
        }
        let client = self.resolver.client(self.headers, self.extensions);
        self.client.set(Some(client));
        client
    }

    /// The path as it was sent, and normalised.
    #[inline]
    pub(crate) fn paths(&self) -> (&str, &str) {
        let raw = self.path.get().unwrap_or_else(|| {
            let raw = self.path();
            self.path.set(Some(raw));
            if !normal::is_plain_path(raw) {
                _ = self.normal_path.set(normal::path(raw));
            }
            raw
        });
        (raw, self.normal_path.get().map_or(raw, |normal| normal))
    }

    /// The normalised host, which is empty if the request names none.
    #[inline]
    pub(crate) fn host(&self) -> &str {
        self.host.get_or_init(|| {
            let header = || str::from_utf8(self.headers.get(HOST)?.as_bytes()).ok();
            normal::host(self.uri().host().or_else(header).unwrap_or_default())
        })
    }
}

impl fmt::Debug for RequestView<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RequestView")
            .field("method", self.method)
            .field("path", &self.path())
            .finish_non_exhaustive()
    }
}
