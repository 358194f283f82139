//! The functions that make a key source.

use std::{
    any::type_name,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use super::{
    body::BodyField,
    extractor::Extracted,
    source::{AsyncExtractor, KeySource, Source},
    view::RequestView,
};

/// The client's address, with IPv6 grouped by its prefix. This is the default key.
pub fn ip() -> KeySource {
    KeySource(Source::Ip)
}

/// One key for all requests.
pub fn global() -> KeySource {
    KeySource(Source::Global)
}

/// The first value of a header.
pub fn header(name: impl AsRef<str>) -> KeySource {
    KeySource(Source::header(name.as_ref()))
}

/// A decoded query value. A request that repeats it with different values gets a 400.
pub fn query(name: impl Into<String>) -> KeySource {
    KeySource(Source::Query(name.into()))
}

/// A decoded cookie. A request that has it with several values is charged under each, since the handler
/// may read any of them; one with over eight gets a 400.
pub fn cookie(name: impl Into<String>) -> KeySource {
    KeySource(Source::Cookie(name.into()))
}

/// A decoded capture of the rule's own `path`.
pub fn param(name: impl Into<String>) -> KeySource {
    KeySource(Source::Param(name.into()))
}

/// The route: axum's `MatchedPath`, or else the rule's pattern that matched.
pub fn route() -> KeySource {
    KeySource(Source::Route)
}

/// The token of an `Authorization: Bearer` header.
pub fn bearer() -> KeySource {
    KeySource(Source::Bearer)
}

/// The user name of an `Authorization: Basic` header. The password is not checked.
pub fn basic() -> KeySource {
    KeySource(Source::Basic)
}

/// The string, number or boolean at a JSON pointer into the request's body, whatever its `Content-Type`.
///
/// The body is read once the rules that need no look-up have passed, up to
/// [`max_body`](crate::Rules::max_body), and the handler gets it unchanged. It must be axum's `Body`. A
/// request that has the field twice, or whose JSON is broken, gets a 400.
///
/// ```
/// use tower_quota::{Quota, Rule, extract};
///
/// let rule = Rule::new("tokens", Quota::per_minute(100_000))
///     .key([extract::bearer(), extract::json("/model")])
///     .cost(extract::json("/max_tokens"));
/// ```
pub fn json(pointer: impl AsRef<str>) -> KeySource {
    KeySource(Source::of_body(BodyField::json(pointer.as_ref())))
}

/// A decoded field of a URL-encoded form: of the query for a GET, or else of the body, which is read as for
/// [`json`]. As a key, `+7` and `007` are `7`, since they are to a handler that takes a number.
pub fn form(name: impl AsRef<str>) -> KeySource {
    KeySource(Source::of_body(BodyField::form(name.as_ref())))
}

/// The normalised path, without the query.
pub fn path() -> KeySource {
    KeySource(Source::Path)
}

/// The request's method.
pub fn method() -> KeySource {
    KeySource(Source::Method)
}

/// The host that was asked for, in lower case and without its port.
pub fn host() -> KeySource {
    KeySource(Source::Host)
}

/// The extractor that was registered under this name with
/// [`extractor`](crate::RateLimitLayerBuilder::extractor).
pub fn named(name: impl Into<String>) -> KeySource {
    KeySource(Source::Named(name.into()))
}

/// What a closure makes of the request. Its argument needs no type annotation here.
pub fn from_fn<K: Into<Extracted>>(
    extract: impl Fn(&RequestView<'_>) -> K + Send + Sync + 'static,
) -> KeySource {
    KeySource(Source::Custom(Arc::new(extract)))
}

/// What a future makes of the request. Rules that need no future are checked first, so a client that
/// they refuse causes no look-up.
///
/// ```
/// use tower_quota::{Quota, Rule, extract};
///
/// # async fn account_of(token: String) -> Option<u64> { None }
/// let account = extract::from_async(|request| {
///     let token = request.header("x-api-key").map(str::to_owned);
///     async move { account_of(token?).await }
/// });
/// let rule = Rule::new("account", Quota::per_minute(600)).key(account);
/// ```
pub fn from_async<F>(extract: impl Fn(&RequestView<'_>) -> F + Send + Sync + 'static) -> KeySource
where
    F: Future<Output: Into<Extracted>> + Send + 'static,
{
    KeySource(Source::Async(AsyncExtractor::Future(Arc::new(move |request| {
        let future = extract(request);
        Box::pin(async { future.await.into() })
    }))))
}

/// What `key` makes of the `T` that an auth layer left in the request's extensions.
///
/// ```
/// use tower_quota::{Quota, Rule, extract};
///
/// #[derive(Clone)]
/// struct User { id: u64 }
///
/// let rule = Rule::new("user", Quota::per_minute(600)).key(extract::extension(|user: &User| user.id));
/// ```
pub fn extension<T, K>(key: impl Fn(&T) -> K + Send + Sync + 'static) -> KeySource
where
    T: Send + Sync + 'static,
    K: Into<Extracted>,
{
    // Only the first request can warn: once one has had the extension, the layers are in order.
    let seen = AtomicBool::new(false);
    from_fn(move |request| {
        let found = request.extensions().get::<T>();
        if !seen.load(Relaxed) && !seen.swap(true, Relaxed) && found.is_none() {
            tracing::warn!(
                extension = type_name::<T>(),
                "the first request lacked the extension that a rule takes its key from. If it was not \
                 anonymous, the auth layer runs too late: add it after the rate limit with \
                 `Router::layer`, or before it in a `ServiceBuilder`"
            );
        }
        found.map_or(Extracted::Missing, |value| key(value).into())
    })
}
