//! The one matcher of conditions, wherever they are used.

use std::sync::Arc;

use http::Method;

use super::{
    condition::Match,
    fit::Fit,
    glob::Glob,
    index::{AnyOf, Needs},
    pattern::Pattern,
    reader::{Awaited, Context, Paths, Reader},
};
use crate::extract::{
    ranges::Ranges,
    source::{AsyncExtractor, KeySource},
    view::RequestView,
};

/// One field of a condition.
pub(super) enum Test {
    Methods(Vec<Method>),
    Path(Paths),
    Host(AnyOf<Glob>),
    Ips(Ranges),
    Has(Reader),
    Matches(Reader, Vec<Glob>),
}

impl Test {
    #[inline]
    pub(super) fn fit(&self, request: &RequestView<'_>, awaited: &Awaited) -> Fit {
        match self {
            Self::Methods(methods) => methods.contains(request.method()).into(),
            Self::Path(patterns) => {
                let paths = request.paths();
                patterns.fit(request, |pattern| pattern.fit(paths))
            }
            Self::Host(globs) => {
                let host = request.host();
                globs.fit(request, |glob| (!host.is_empty() && glob.matches(host)).into())
            }
            Self::Ips(ranges) => request.network().is_some_and(|ip| ranges.contains(ip)).into(),
            Self::Has(reader) => reader.fit(request, awaited, |_| true),
            Self::Matches(reader, globs) => reader.fit(request, awaited, |value| {
                let value = String::from_utf8_lossy(value);
                globs.iter().any(|glob| glob.matches(&value))
            }),
        }
    }

    /// Whether it is about what is asked for, and not about who asks.
    fn is_about_the_target(&self) -> bool {
        match self {
            Self::Methods(_) | Self::Path(_) => true,
            Self::Host(_) | Self::Ips(_) => false,
            Self::Has(reader) | Self::Matches(reader, _) => reader.is_about_the_target(),
        }
    }
}

/// A [`Match`] that is known to work: tests that must all pass, the cheapest first.
pub(super) struct Matcher(pub Box<[Test]>);

impl Matcher {
    /// An error is a field and what is wrong with it. An empty `Match` takes every request.
    pub(super) fn of_fields(
        written: &Match,
        context: Context<'_>,
    ) -> Result<Self, (&'static str, String)> {
        let blame = |field| move |problem| (field, problem);
        let mut tests = Vec::new();
        if let Some(methods) = &written.methods {
            if methods.is_empty() {
                let problem = "the list is empty; leave it out to match every method";
                return Err(("methods", problem.into()));
            }
            let head = methods.contains(&Method::GET).then_some(Method::HEAD);
            tests.push(Test::Methods(methods.iter().cloned().chain(head).collect()));
        }
        let paths = each(&written.paths, Pattern::parse).map_err(blame("path"))?;
        let prefixes = each(&written.prefixes, Pattern::parse_prefix).map_err(blame("prefix"))?;
        for patterns in [paths, prefixes.into_iter().flatten().collect()] {
            if !patterns.is_empty() {
                tests.push(Test::Path(Arc::new(AnyOf::new(patterns, |pattern| Needs {
                    paths: pattern.spellings().collect(),
                    ..Needs::default()
                }))));
            }
        }
        if !written.hosts.is_empty() {
            let globs = each(&written.hosts, Glob::for_host).map_err(blame("host"))?;
            tests.push(Test::Host(AnyOf::new(globs, |glob| Needs {
                hosts: vec![&glob.text],
                ..Needs::default()
            })));
        }
        if let Some(ips) = &written.ips {
            tests.push(Test::Ips(Ranges::parse(ips).map_err(blame("ips"))?));
        }
        for KeySource(source) in &written.has {
            let readers = Reader::all(source, context).map_err(blame("has"))?;
            tests.extend(readers.into_iter().map(Reader::for_presence).map(Test::Has));
        }
        for (KeySource(source), globs) in &written.globs {
            if globs.is_empty() {
                return Err(("matches", format!("`{source}` needs a glob, such as \"*bot*\"")));
            }
            let reader = Reader::one(source, context).map_err(blame("matches"))?;
            let globs = each(globs, Glob::for_value).map_err(blame("matches"))?;
            tests.push(Test::Matches(reader, globs));
        }
        Ok(Self(tests.into()))
    }

    pub(super) fn new(written: &Match, context: Context<'_>) -> Result<Self, String> {
        match Self::of_fields(written, context) {
            Ok(matcher) if matcher.0.is_empty() => Err("it is empty, so it would match every \
                request; give it `path`, `prefix`, `host`, `methods`, `ips`, `has` or `matches`"
                .into()),
            Ok(matcher) => Ok(matcher),
            Err((field, problem)) => Err(format!("`{field}`: {problem}")),
        }
    }

    /// The worst fit of any test.
    #[inline]
    pub(super) fn fit(&self, request: &RequestView<'_>, awaited: &Awaited) -> Fit {
        let mut worst = Fit::Yes;
        for test in &self.0 {
            worst = worst.min(test.fit(request, awaited));
            if worst == Fit::No {
                break;
            }
        }
        worst
    }

    pub(super) fn paths(&self) -> Option<&Paths> {
        self.0.iter().find_map(|test| if let Test::Path(paths) = test { Some(paths) } else { None })
    }

    pub(super) fn needs(&self) -> Needs<'_> {
        let hosts = self.0.iter().flat_map(|test| match test {
            Test::Host(globs) => &*globs.items,
            _ => &[],
        });
        let patterns = self.paths().into_iter().flat_map(|paths| &paths.items);
        Needs {
            hosts: hosts.map(|glob| &*glob.text).collect(),
            paths: patterns.flat_map(Pattern::spellings).collect(),
        }
    }

    /// The async extractors that it reads.
    pub(super) fn lookups(&self) -> impl Iterator<Item = &AsyncExtractor> {
        self.0.iter().filter_map(|test| match test {
            Test::Has(reader) | Test::Matches(reader, _) => reader.lookup(),
            _ => None,
        })
    }
}

/// Conditions of which a request has to meet one.
pub(super) struct Matchers {
    any: AnyOf<Matcher>,
    /// The async extractors that they read.
    pub lookups: Vec<AsyncExtractor>,
}

impl Matchers {
    pub(super) fn new(written: &[Match], context: Context<'_>) -> Result<Self, String> {
        let matchers = written.iter().map(|one| Matcher::new(one, context));
        let matchers = matchers.collect::<Result<Vec<_>, _>>()?;
        let lookups = distinct(matchers.iter().flat_map(Matcher::lookups));
        Ok(Self { any: AnyOf::new(matchers, Matcher::needs), lookups })
    }

    #[inline]
    pub(super) fn all(&self) -> &[Matcher] {
        &self.any.items
    }

    /// Whether the request surely meets one, as `exempt`, `except` and `priority` need.
    #[inline]
    pub(super) fn surely_match(&self, request: &RequestView<'_>, awaited: &Awaited) -> bool {
        !self.all().is_empty() && self.fit(request, awaited) == Fit::Yes
    }

    /// Whether the request may meet one, which is enough for a limit. No conditions take every request.
    #[inline]
    pub(super) fn may_match(&self, request: &RequestView<'_>, awaited: &Awaited) -> bool {
        self.all().is_empty() || self.fit(request, awaited) != Fit::No
    }

    /// How well the request's caller fits, whatever path and method it asks for.
    pub(super) fn fit_caller(&self, request: &RequestView<'_>, awaited: &Awaited) -> Fit {
        let fit = |test: &Test| match test.is_about_the_target() {
            true => Fit::Maybe,
            false => test.fit(request, awaited),
        };
        self.all()
            .iter()
            .filter_map(|matcher| matcher.0.iter().map(fit).min())
            .max()
            .unwrap_or(Fit::No)
    }

    fn fit(&self, request: &RequestView<'_>, awaited: &Awaited) -> Fit {
        self.any.fit(request, |matcher| matcher.fit(request, awaited))
    }

    /// The hosts and paths that a request needs to meet any of them.
    pub(super) fn needs(&self) -> Needs<'_> {
        let (hosts, paths): (Vec<_>, Vec<_>) =
            self.all().iter().map(Matcher::needs).map(|needs| (needs.hosts, needs.paths)).unzip();
        fn union(lists: Vec<Vec<&str>>) -> Vec<&str> {
            if lists.iter().any(Vec::is_empty) { Vec::new() } else { lists.concat() }
        }
        Needs { hosts: union(hosts), paths: union(paths) }
    }
}

pub(super) fn distinct<'a>(all: impl Iterator<Item = &'a AsyncExtractor>) -> Vec<AsyncExtractor> {
    let mut distinct = Vec::new();
    for extractor in all {
        if !distinct.contains(extractor) {
            distinct.push(extractor.clone());
        }
    }
    distinct
}

fn each<T>(texts: &[String], parse: fn(&str) -> Result<T, String>) -> Result<Vec<T>, String> {
    texts.iter().map(|text| parse(text)).collect()
}
