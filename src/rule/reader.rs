//! Reads the value of one key source from a request.

use std::{borrow::Cow, sync::Arc};

use http::StatusCode;
use smallvec::SmallVec;

use super::{
    fit::Fit,
    index::AnyOf,
    pattern::{self, Pattern},
};
use crate::{
    extract::{
        Extracted, fields,
        source::{AsyncExtractor, Extractors, KeySource, Source},
        view::RequestView,
    },
    key::{Key, Part},
};

/// The most values of one cookie that a request is charged under.
const MAX_COOKIES: usize = 8;

/// What the async extractors of a request gave.
pub(crate) type Awaited = [(AsyncExtractor, Extracted)];

pub(super) type Paths = Arc<AnyOf<Pattern>>;

/// What a key source may refer to.
#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    /// The `path` of the rule that the source belongs to.
    pub paths: Option<&'a Paths>,
    /// `None` until there is a layer. Names are then left as they are.
    pub extractors: Option<&'a Extractors>,
}

/// A single key source that is known to work.
pub(super) struct Reader {
    pub source: Source,
    /// The source as the rule writes it, for messages.
    pub written: String,
    /// The rule's paths, if the value depends on them.
    paths: Option<Paths>,
}

impl Reader {
    /// A reader for each part of a source.
    pub(super) fn all(source: &Source, context: Context<'_>) -> Result<Vec<Self>, String> {
        let mut readers = Vec::with_capacity(source.parts().len());
        for part in source.parts() {
            // An extractor that is registered as `path`, `bearer` or `basic` comes before the built-in.
            let registered =
                matches!(part, Source::Named(_) | Source::Path | Source::Bearer | Source::Basic)
                    .then(|| context.extractors?.get(&part.to_string()));
            let resolved = registered.flatten().map_or(part, |KeySource(source)| source);
            for source in resolved.parts() {
                readers.push(Self::new(source, part.to_string(), context)?);
            }
        }
        if readers.is_empty() { Err("the list is empty".into()) } else { Ok(readers) }
    }

    /// The reader of a source that may not be a list.
    pub(super) fn one(source: &Source, context: Context<'_>) -> Result<Self, String> {
        let [reader] = Self::all(source, context)?
            .try_into()
            .map_err(|_| "it takes one source, not a list")?;
        Ok(reader)
    }

    fn new(source: &Source, written: String, context: Context<'_>) -> Result<Self, String> {
        let captured = |name| {
            context.paths.is_some_and(|paths| paths.items.iter().all(|path| path.captures(name)))
        };
        match source {
            Source::Named(name) if context.extractors.is_some() => Err(format!(
                "{name:?} is not one of ip, global, header:NAME, query:NAME, cookie:NAME, param:NAME, \
                 json:/POINTER, form:NAME, bearer, basic, path, route, method and host, and no extractor is \
                 registered under that name"
            )),
            Source::Invalid(problem) => Err(problem.clone()),
            Source::Query(name) | Source::Cookie(name) if name.is_empty() => {
                Err("the name is empty".into())
            }
            Source::Param(name) if !captured(name) => {
                Err(format!("each `path` of the rule must capture {{{name}}}"))
            }
            _ => {
                let uses_paths = matches!(source, Source::Param(_) | Source::Route);
                let paths = context.paths.filter(|_| uses_paths).cloned();
                Ok(Self { source: source.clone(), written, paths })
            }
        }
    }

    /// A text that two readers share only if they give the same value for every request.
    pub(super) fn identity(&self) -> String {
        let code: *const () = match &self.source {
            Source::Custom(extractor) => Arc::as_ptr(extractor).cast(),
            Source::Async(AsyncExtractor::Future(launch)) => Arc::as_ptr(launch).cast(),
            _ => self.paths.as_ref().map_or(std::ptr::null(), |paths| Arc::as_ptr(paths).cast()),
        };
        format!("{} {code:p}", self.source)
    }

    /// What this source yields, as a part of a key.
    pub(super) fn part(&self) -> Part {
        match &self.source {
            Source::Async(AsyncExtractor::Body(field)) if field.is_form() => Part::FormValue,
            Source::Async(AsyncExtractor::Body(_)) => Part::Text,
            Source::Ip => Part::Ip,
            Source::Global => Part::Global,
            Source::Method => Part::Method,
            Source::Host => Part::Host,
            Source::Path => Part::Path,
            Source::Custom(_) | Source::Async(_) | Source::Named(_) => Part::Any,
            _ => Part::Text,
        }
    }

    /// Whether the value comes from the path, the method or the body.
    pub(super) fn is_about_the_target(&self) -> bool {
        matches!(self.source, Source::Param(_) | Source::Route | Source::Path | Source::Method)
            || self.source.body_field().is_some()
    }

    /// This reader for `has`, to which any JSON value but `null` is one.
    pub(super) fn for_presence(mut self) -> Self {
        if let Source::Async(AsyncExtractor::Body(field)) = &mut self.source {
            field.is_presence = true;
        }
        self
    }

    pub(super) fn lookup(&self) -> Option<&AsyncExtractor> {
        if let Source::Async(extractor) = &self.source { Some(extractor) } else { None }
    }

    /// The source's value, which is the first if the request has several.
    pub(super) fn read(&self, request: &RequestView<'_>, awaited: &Awaited) -> Extracted {
        match &self.source {
            Source::Ip => request.client_ip().into(),
            Source::Global => Key::GLOBAL.into(),
            Source::Header(_) | Source::Bearer => text(self.borrow(request)),
            Source::Basic => text(fields::basic(request).as_deref()),
            Source::Host => text(Some(request.host().as_bytes())),
            Source::Query(name) => query(request, name),
            Source::Cookie(name) => match distinct_cookies(request, name).as_slice() {
                values if values.len() > MAX_COOKIES => Extracted::refuse(
                    StatusCode::BAD_REQUEST,
                    format!("the request has over {MAX_COOKIES} cookies named `{name}`"),
                ),
                values => values.first().map(|value| &**value).into(),
            },
            Source::Param(name) => pattern::capture(self.patterns(), request.paths(), name).into(),
            Source::Path => request.paths().1.into(),
            Source::Route => self.route(request).into(),
            Source::Method => request.method().as_str().into(),
            Source::Custom(extractor) => extractor.extract(request),
            Source::Async(extractor) => {
                result_of(extractor, awaited).cloned().unwrap_or(Extracted::Missing)
            }
            Source::Named(_) | Source::All(_) | Source::Invalid(_) => Extracted::Missing,
        }
    }

    /// The text of a source that lies in the request as it is. `None` for any other source.
    #[inline(always)]
    pub(super) fn borrow<'a>(&self, request: &RequestView<'a>) -> Option<&'a [u8]> {
        match &self.source {
            Source::Header(name) => Some(request.headers().get(name)?.as_bytes().trim_ascii()),
            Source::Bearer => fields::bearer(request),
            _ => None,
        }
    }

    /// The values after the first that a request is also charged under. Only a cookie has any.
    pub(super) fn read_others(&self, request: &RequestView<'_>) -> Vec<Key> {
        let Source::Cookie(name) = &self.source else { return Vec::new() };
        distinct_cookies(request, name).iter().skip(1).map(|value| Key::from(&**value)).collect()
    }

    /// Calls `found` with every value that a handler might read. An empty one is no value.
    pub(super) fn each_value(
        &self,
        request: &RequestView<'_>,
        awaited: &Awaited,
        mut found: impl FnMut(Option<&[u8]>),
    ) {
        let mut found = |value: &[u8]| found(Some(value).filter(|value| !value.is_empty()));
        match &self.source {
            Source::Header(name) => fields::headers(request, name).for_each(found),
            Source::Query(name) => fields::query(request, name).for_each(|v| found(v.as_bytes())),
            Source::Cookie(name) => fields::cookies(request, name).for_each(|value| found(&value)),
            Source::Bearer => fields::bearer(request).into_iter().for_each(found),
            Source::Ip => {
                request.client_ip().iter().for_each(|ip| found(ip.to_string().as_bytes()))
            }
            _ => {
                if let Extracted::Key(key) = self.read(request, awaited) {
                    found(&key.to_bytes())
                }
            }
        }
    }

    /// Whether the source has a value that is `wanted`. It is `Maybe` if only some of its values are, or
    /// if its look-up is not done yet.
    pub(super) fn fit(
        &self,
        request: &RequestView<'_>,
        awaited: &Awaited,
        wanted: impl Fn(&[u8]) -> bool,
    ) -> Fit {
        if self.lookup().is_some_and(|extractor| result_of(extractor, awaited).is_none()) {
            return Fit::Maybe;
        }
        let mut so_far = None;
        self.each_value(request, awaited, |value| {
            let fit = Fit::from(value.is_some_and(&wanted));
            so_far = Some(so_far.map_or(fit, |before| fit.either(before)));
        });
        so_far.unwrap_or(Fit::No)
    }

    fn patterns(&self) -> &[Pattern] {
        self.paths.as_ref().map_or(&[], |paths| &paths.items)
    }

    fn route<'a>(&'a self, request: &'a RequestView<'_>) -> Option<&'a str> {
        #[cfg(feature = "axum")]
        if let Some(matched) = request.extensions().get::<axum::extract::MatchedPath>() {
            return Some(matched.as_str());
        }
        let matching = |pattern: &&Pattern| pattern.fit(request.paths()) != Fit::No;
        self.patterns().iter().find(matching).map(Pattern::text)
    }
}

/// An empty value is no value.
#[inline(always)]
fn text(bytes: Option<&[u8]>) -> Extracted {
    match bytes {
        Some(bytes @ [_, ..]) => Extracted::Key(bytes.into()),
        _ => Extracted::Missing,
    }
}

pub(super) fn result_of<'a>(
    extractor: &AsyncExtractor,
    awaited: &'a Awaited,
) -> Option<&'a Extracted> {
    awaited.iter().find(|(done, _)| done == extractor).map(|(_, extracted)| extracted)
}

/// A handler may read the first value or the last, so two that differ would count under the wrong key.
fn query(request: &RequestView<'_>, name: &str) -> Extracted {
    let mut values = fields::query(request, name);
    match values.next() {
        Some(first) if values.any(|other| other != first) => Extracted::refuse(
            StatusCode::BAD_REQUEST,
            format!("the query gives `{name}` different values"),
        ),
        first => first.as_deref().filter(|value| !value.is_empty()).into(),
    }
}

/// A browser sends a cookie twice if two paths or domains have set it, so unlike a repeated query value
/// that is no error. Reading stops one value past the bound.
fn distinct_cookies<'a>(
    request: &'a RequestView<'_>,
    name: &'a str,
) -> SmallVec<[Cow<'a, [u8]>; 2]> {
    let mut values = SmallVec::new();
    for value in fields::cookies(request, name) {
        if values.len() <= MAX_COOKIES && !values.contains(&value) {
            values.push(value);
        }
    }
    values
}
