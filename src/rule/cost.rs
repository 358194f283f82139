//! What a request costs.

use std::{fmt, sync::Arc};

use super::{
    condition::Match,
    fit::Fit,
    matcher::Matcher,
    reader::{Awaited, Context, Reader},
};
use crate::{
    extract::{
        source::{AsyncExtractor, KeySource},
        view::RequestView,
    },
    quota::MAX_COUNT,
};

type CostFn = Arc<dyn Fn(&RequestView<'_>) -> u64 + Send + Sync>;

/// What [`Rule::cost`](crate::Rule::cost) takes: a number, conditions with a cost each, or a key source
/// that yields a number.
///
/// ```
/// use tower_quota::{Match, Quota, Rule, extract};
///
/// let rule = || Rule::new("api", Quota::per_hour(1_000));
/// let flat = rule().cost(2);
/// let by_route = rule().cost([(Match::new().path("/export"), 10), (Match::new().prefix("/search"), 3)]);
/// let by_size = rule().cost(extract::query("page_size"));
/// ```
#[derive(Clone)]
pub struct Cost(Written);

#[derive(Clone)]
enum Written {
    Fixed(u64),
    List(Vec<(Match, u64)>),
    Source(KeySource),
    Fn(CostFn),
}

impl Cost {
    pub(super) fn of_fn(cost: CostFn) -> Self {
        Self(Written::Fn(cost))
    }

    pub(super) fn conditions(&self) -> impl Iterator<Item = &Match> {
        let list = if let Written::List(list) = &self.0 { &list[..] } else { &[] };
        list.iter().map(|(condition, _)| condition)
    }

    pub(super) fn source(&self) -> Option<&KeySource> {
        if let Written::Source(source) = &self.0 { Some(source) } else { None }
    }
}

impl From<u64> for Cost {
    fn from(cost: u64) -> Self {
        Self(Written::Fixed(cost))
    }
}

/// The first condition that matches sets the cost. If none does, it is 1.
impl From<Vec<(Match, u64)>> for Cost {
    fn from(list: Vec<(Match, u64)>) -> Self {
        Self(Written::List(list))
    }
}

impl<const N: usize> From<[(Match, u64); N]> for Cost {
    fn from(list: [(Match, u64); N]) -> Self {
        Vec::from(list).into()
    }
}

/// A fraction is rounded up. A value that is missing, negative or no number counts as 1.
impl From<KeySource> for Cost {
    fn from(source: KeySource) -> Self {
        Self(Written::Source(source))
    }
}

impl fmt::Debug for Cost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Written::Fixed(cost) => cost.fmt(f),
            Written::List(list) => list.fmt(f),
            Written::Source(source) => source.fmt(f),
            Written::Fn(_) => f.write_str("fn"),
        }
    }
}

/// A [`Cost`] that is known to work.
pub(super) enum CostReader {
    Fixed(u64),
    List(Vec<(Matcher, u64)>),
    Source(Box<Reader>),
    Fn(CostFn),
}

impl CostReader {
    pub(super) fn new(cost: Option<&Cost>, context: Context<'_>) -> Result<Self, String> {
        let Some(Cost(written)) = cost else { return Ok(Self::Fixed(1)) };
        Ok(match written {
            Written::Fixed(cost) => Self::Fixed(*cost),
            Written::List(list) if list.is_empty() => {
                return Err(
                    "the list is empty; write it like [{ path = \"/export\", cost = 10 }]".into()
                );
            }
            Written::List(list) => {
                let entry = |(when, cost): &(Match, u64)| Ok((Matcher::new(when, context)?, *cost));
                Self::List(list.iter().map(entry).collect::<Result<_, String>>()?)
            }
            Written::Source(KeySource(source)) => {
                Self::Source(Reader::one(source, context)?.into())
            }
            Written::Fn(cost) => Self::Fn(cost.clone()),
        })
    }

    /// The async extractors that it reads.
    pub(super) fn lookups(&self) -> Vec<&AsyncExtractor> {
        match self {
            Self::List(list) => list.iter().flat_map(|(matcher, _)| matcher.lookups()).collect(),
            Self::Source(reader) => reader.lookup().into_iter().collect(),
            Self::Fixed(_) | Self::Fn(_) => Vec::new(),
        }
    }

    /// A request that can be read in several ways costs the most that any of them does.
    #[inline]
    pub(super) fn read(&self, request: &RequestView<'_>, awaited: &Awaited) -> u64 {
        match self {
            Self::Fixed(cost) => *cost,
            Self::Fn(cost) => cost(request),
            Self::List(list) => first_match(list, request, awaited),
            Self::Source(reader) => largest_value(reader, request, awaited),
        }
    }
}

fn first_match(list: &[(Matcher, u64)], request: &RequestView<'_>, awaited: &Awaited) -> u64 {
    let mut most = 0;
    for (matcher, cost) in list {
        match matcher.fit(request, awaited) {
            Fit::No => {}
            Fit::Maybe => most = most.max(*cost),
            Fit::Yes => return most.max(*cost),
        }
    }
    most.max(1)
}

fn largest_value(reader: &Reader, request: &RequestView<'_>, awaited: &Awaited) -> u64 {
    let mut most = None;
    reader.each_value(request, awaited, |value| {
        most = most.max(Some(value.and_then(parse_cost).unwrap_or(1)));
    });
    most.unwrap_or(1)
}

/// The cost that a request or a response gives as text, with a fraction rounded up. It takes every spelling that a
/// handler's own parser is likely to, such as `+5`, `1e3` and `.5`, so that none of them gets work for less.
pub(crate) fn parse_cost(value: &[u8]) -> Option<u64> {
    let text = str::from_utf8(value).ok()?.trim();
    let digits = text.strip_prefix('+').unwrap_or(text);
    // The check of the first character leaves out "inf", "NaN" and negative numbers.
    let digits =
        Some(digits).filter(|it| it.starts_with(|c: char| c.is_ascii_digit() || c == '.'))?;
    let whole = digits.parse().or_else(|_| digits.parse::<f64>().map(|float| float.ceil() as u64));
    // This is above every quota, and far from overflowing.
    Some(whole.ok()?.min(MAX_COUNT + 1))
}
