//! Key sources as they are written, in code or in a rules file.

use std::{collections::HashMap, fmt, str::FromStr, sync::Arc};

use futures_util::future::BoxFuture;
use http::{HeaderName, header};

use super::{
    body::BodyField,
    extractor::{Extracted, KeyExtractor},
    view::RequestView,
};
use crate::error::Error;

/// Where a key comes from. The functions in [`extract`](crate::extract) make one, and so does the text of a rules file.
///
/// ```
/// use tower_quota::{KeySource, Quota, Rule};
///
/// let source: KeySource = "header:x-api-key".parse()?;
/// let rule = Rule::new("api", Quota::per_hour(1_000)).key(source);
/// # Ok::<(), tower_quota::Error>(())
/// ```
#[derive(Clone)]
pub struct KeySource(pub(crate) Source);

impl KeySource {
    /// The sources of a list, or else this one.
    pub fn parts(&self) -> impl Iterator<Item = KeySource> {
        self.0.parts().iter().cloned().map(KeySource)
    }

    /// The name under which the program must register an extractor for this source.
    pub fn extractor_name(&self) -> Option<&str> {
        if let Source::Named(name) = &self.0 { Some(name) } else { None }
    }

    /// Whether this is a `json:` or a `form:` source.
    pub fn reads_body(&self) -> bool {
        self.0.body_field().is_some()
    }

    /// The header that this source reads, also for a cookie, `bearer`, `basic` and the host.
    pub fn header_name(&self) -> Option<&HeaderName> {
        static STANDARD: [HeaderName; 3] = [header::COOKIE, header::AUTHORIZATION, header::HOST];
        match &self.0 {
            Source::Header(name) => Some(name),
            Source::Cookie(_) => Some(&STANDARD[0]),
            Source::Bearer | Source::Basic => Some(&STANDARD[1]),
            Source::Host => Some(&STANDARD[2]),
            _ => None,
        }
    }
}

/// What [`Rule::key`](crate::Rule::key) takes: a [`KeySource`], a list of them, or a [`KeyExtractor`].
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a source of keys",
    note = "use a function of `tower_quota::extract`, such as `extract::header(\"x-api-key\")`, or an array of them",
    note = "wrap a closure in `extract::from_fn(|request| ..)`, and return an owned key: a `String`, a number, a `Key`, an `Option` of one, or an `Extracted`"
)]
pub trait IntoKeySource {
    /// Makes the source.
    fn into_key_source(self) -> KeySource;
}

impl IntoKeySource for KeySource {
    fn into_key_source(self) -> Self {
        self
    }
}

impl IntoKeySource for Vec<KeySource> {
    fn into_key_source(self) -> KeySource {
        let parts = self.into_iter().flat_map(|KeySource(source)| match source {
            Source::All(parts) => parts,
            part => vec![part],
        });
        match <[Source; 1]>::try_from(parts.collect::<Vec<_>>()) {
            Ok([only]) => KeySource(only),
            Err(parts) => KeySource(Source::All(parts)),
        }
    }
}

impl<const N: usize> IntoKeySource for [KeySource; N] {
    fn into_key_source(self) -> KeySource {
        Vec::from(self).into_key_source()
    }
}

#[diagnostic::do_not_recommend]
impl<E: KeyExtractor> IntoKeySource for E {
    fn into_key_source(self) -> KeySource {
        KeySource(Source::Custom(Arc::new(self)))
    }
}

/// The extractors that are registered in code, by name.
pub(crate) type Extractors = HashMap<String, KeySource>;

type Launch = dyn Fn(&RequestView<'_>) -> BoxFuture<'static, Extracted> + Send + Sync;

/// A source whose value has to be waited for.
#[derive(Clone)]
pub(crate) enum AsyncExtractor {
    Future(Arc<Launch>),
    Body(BodyField),
}

impl AsyncExtractor {
    pub(crate) fn body_field(&self) -> Option<&BodyField> {
        if let Self::Body(field) = self { Some(field) } else { None }
    }
}

impl PartialEq for AsyncExtractor {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Future(ours), Self::Future(theirs)) => Arc::ptr_eq(ours, theirs),
            (Self::Body(ours), Self::Body(theirs)) => ours == theirs,
            _ => false,
        }
    }
}

#[derive(Clone)]
pub(crate) enum Source {
    Ip,
    Global,
    Header(HeaderName),
    Query(String),
    Cookie(String),
    Param(String),
    Bearer,
    Basic,
    Path,
    Route,
    Method,
    Host,
    Named(String),
    Custom(Arc<dyn KeyExtractor>),
    Async(AsyncExtractor),
    All(Vec<Source>),
    /// A source that cannot work, and why. It is reported when the rule is built.
    Invalid(String),
}

impl Source {
    pub(super) fn header(name: &str) -> Self {
        let name = name.trim();
        let invalid = |_| Self::Invalid(format!("{name:?} is not a header name"));
        HeaderName::try_from(name).map_or_else(invalid, Self::Header)
    }

    pub(crate) fn parts(&self) -> &[Self] {
        match self {
            Self::All(parts) => parts,
            part => std::slice::from_ref(part),
        }
    }

    pub(crate) fn body_field(&self) -> Option<&BodyField> {
        if let Self::Async(extractor) = self { extractor.body_field() } else { None }
    }

    pub(super) fn of_body(field: Result<BodyField, String>) -> Self {
        field.map_or_else(Self::Invalid, |field| Self::Async(AsyncExtractor::Body(field)))
    }

    /// Whether a client can give this source any value that it likes, and still be served.
    pub(crate) fn can_be_invented(&self) -> bool {
        matches!(
            self,
            Self::Header(_)
                | Self::Query(_)
                | Self::Cookie(_)
                | Self::Param(_)
                | Self::Bearer
                | Self::Basic
                | Self::Async(AsyncExtractor::Body(_))
        )
    }

    /// Whether all clients share the values of this source.
    pub(crate) fn names_no_client(&self) -> bool {
        matches!(self, Self::Global | Self::Path | Self::Route | Self::Method | Self::Host)
    }
}

impl FromStr for KeySource {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (form, name) =
            text.split_once(':').map_or((text, None), |(form, name)| (form, Some(name.trim())));
        Ok(Self(match (form.trim().to_ascii_lowercase().as_str(), name) {
            ("ip", None) => Source::Ip,
            ("global", None) => Source::Global,
            ("bearer", None) => Source::Bearer,
            ("basic", None) => Source::Basic,
            ("path", None) => Source::Path,
            ("route", None) => Source::Route,
            ("method", None) => Source::Method,
            ("host", None) => Source::Host,
            ("header", Some(name)) => Source::header(name),
            ("query", Some(name)) => Source::Query(name.into()),
            ("cookie", Some(name)) => Source::Cookie(name.into()),
            ("param", Some(name)) => Source::Param(name.into()),
            ("json", Some(pointer)) => Source::of_body(BodyField::json(pointer)),
            ("form", Some(name)) => Source::of_body(BodyField::form(name)),
            (_, None) => Source::Named(text.trim().into()),
            _ => {
                return Err(Error::Text(format!(
                    "{text:?} must start with header:, query:, cookie:, param:, json: or form:"
                )));
            }
        }))
    }
}

/// As a rules file writes it. Part of the Redis layout is a digest of this.
impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip => f.write_str("ip"),
            Self::Global => f.write_str("global"),
            Self::Header(name) => write!(f, "header:{name}"),
            Self::Query(name) => write!(f, "query:{name}"),
            Self::Cookie(name) => write!(f, "cookie:{name}"),
            Self::Param(name) => write!(f, "param:{name}"),
            Self::Bearer => f.write_str("bearer"),
            Self::Basic => f.write_str("basic"),
            Self::Async(AsyncExtractor::Body(field)) => field.fmt(f),
            Self::Path => f.write_str("path"),
            Self::Route => f.write_str("route"),
            Self::Method => f.write_str("method"),
            Self::Host => f.write_str("host"),
            Self::Named(name) => f.write_str(name),
            Self::Custom(_) | Self::Async(_) | Self::Invalid(_) => f.write_str("custom"),
            Self::All(parts) => {
                f.write_str(&parts.iter().map(Self::to_string).collect::<Vec<_>>().join(","))
            }
        }
    }
}

/// As a rules file writes it, with commas in a list. A closure or a future shows as `custom`.
impl fmt::Display for KeySource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for KeySource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "KeySource({})", self.0)
    }
}
