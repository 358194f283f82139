//! The header fields that tell a client where it stands. The IETF's are a draft, so their format is
//! kept to this file.

use std::fmt::Write;

use http::{HeaderMap, HeaderName, HeaderValue, header::Entry};
use percent_encoding::{CONTROLS, utf8_percent_encode};
use smallvec::SmallVec;

use crate::{
    algorithm::Kind,
    clock::{Clock, SECOND},
    limiter::{Check, Limit},
    quota::Quota,
};

static POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
static STATE: HeaderName = HeaderName::from_static("ratelimit");
static X_LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
static X_REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
static X_RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");

/// Which header fields responses carry. A refusal has `Retry-After` under each.
///
/// ```
/// use tower_quota::{Headers, RateLimitLayer};
///
/// let builder = RateLimitLayer::builder().headers(Headers::XRateLimit);
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "config", derive(serde::Deserialize), serde(rename_all = "kebab-case"))]
#[non_exhaustive]
pub enum Headers {
    /// `RateLimit-Policy: "api";q=100;w=60` and `RateLimit: "api";r=50;t=1`, with an item for each rule.
    #[default]
    Ietf,
    /// `X-RateLimit-Limit`, `-Remaining` and `-Reset` of the rule with least left. The reset is the Unix
    /// time at which there is more.
    #[cfg_attr(feature = "config", serde(rename = "x-ratelimit"))]
    XRateLimit,
    /// None of them.
    None,
}

/// The parts of one rule's fields that no request changes.
#[derive(Debug)]
pub(super) struct Labels {
    /// `"name";r=`
    state: Box<[u8]>,
    /// One for each tier.
    policies: Box<[HeaderValue]>,
}

impl Labels {
    pub(super) fn new(limit: &Limit) -> Self {
        // A structured string is ASCII, so other text is percent-encoded.
        let ascii = utf8_percent_encode(limit.name(), CONTROLS).to_string();
        let name = format!("\"{}\"", ascii.replace('\\', "\\\\").replace('"', "\\\""));
        let policies = limit
            .tiers()
            .iter()
            .map(|tier| value(policy(&name, tier.quota, tier.pace.burst).as_bytes()));
        Self { state: format!("{name};r=").into_bytes().into(), policies: policies.collect() }
    }
}

fn policy(name: &str, quota: Option<Quota>, slots: u32) -> String {
    let mut policy = format!("{name};q=");
    // The window is whole seconds, so a period that is not is stretched, and its count with it.
    let _ = match quota.map(|quota| (u128::from(quota.count()), quota.period().as_nanos())) {
        Some((count, period)) => {
            let seconds = period.div_ceil(SECOND.into());
            let count = (count * seconds * u128::from(SECOND) / period).min(999_999_999_999_999);
            write!(policy, "{count};w={}", seconds.min(999_999_999_999_999))
        }
        None => write!(policy, "{slots};qu=\"concurrent-requests\""),
    };
    policy
}

/// All that is passed here is visible ASCII, or was a header value before.
#[inline]
fn value(text: &[u8]) -> HeaderValue {
    HeaderValue::from_bytes(text).unwrap_or(const { HeaderValue::from_static("") })
}

type Text = SmallVec<[u8; 128]>;

/// One response's fields, ready to be added to it.
#[derive(Debug, Default)]
pub(crate) enum Fields {
    #[default]
    None,
    Ietf {
        policy: HeaderValue,
        state: HeaderValue,
    },
    XRateLimit {
        limit: u32,
        remaining: u32,
        reset: u64,
    },
}

impl Fields {
    #[inline]
    pub(super) fn new<'a, 'c: 'a>(
        style: Headers,
        clock: &Clock,
        shown: impl Iterator<Item = (&'a Labels, &'a Check<'c>)> + Clone,
    ) -> Self {
        match style {
            Headers::None => Self::None,
            Headers::Ietf => Self::ietf(shown),
            Headers::XRateLimit => {
                let tightest = shown
                    .map(|(_, check)| check)
                    .min_by_key(|check| (!check.refuses(), check.remaining()));
                tightest.map_or(Self::None, |check| Self::XRateLimit {
                    limit: check
                        .tier()
                        .1
                        .quota
                        .map_or(check.tier().1.pace.burst, |quota| quota.count()),
                    remaining: check.remaining(),
                    reset: clock.wall().saturating_add(check.next()).div_ceil(SECOND),
                })
            }
        }
    }

    #[inline]
    fn ietf<'a, 'c: 'a>(shown: impl Iterator<Item = (&'a Labels, &'a Check<'c>)> + Clone) -> Self {
        let mut state = Text::new();
        let mut number = itoa::Buffer::new();
        for (labels, check) in shown.clone() {
            if !state.is_empty() {
                state.extend_from_slice(b", ");
            }
            state.extend_from_slice(&labels.state);
            state.extend_from_slice(number.format(check.remaining()).as_bytes());
            if check.tier().1.pace.kind != Kind::Slots {
                state.extend_from_slice(b";t=");
                state.extend_from_slice(number.format(check.next().div_ceil(SECOND)).as_bytes());
            }
        }
        let mut policies = shown.map(|(labels, check)| &labels.policies[check.tier().0]).peekable();
        let policy = match (policies.next(), policies.peek()) {
            (None, _) => return Self::None,
            (Some(only), None) => only.clone(),
            (Some(first), Some(_)) => join(first, policies),
        };
        Self::Ietf { policy, state: value(&state) }
    }

    /// Adds the fields to those that an inner layer may have set.
    #[inline]
    pub(crate) fn add_to(self, headers: &mut HeaderMap) {
        match self {
            Self::None => {}
            Self::Ietf { policy, state } => {
                add_items(headers, &POLICY, policy);
                add_items(headers, &STATE, state);
            }
            Self::XRateLimit { limit, remaining, reset } => {
                let inner = headers
                    .get(&X_REMAINING)
                    .and_then(|value| value.to_str().ok()?.parse::<u32>().ok());
                if inner.is_none_or(|inner| remaining < inner) {
                    for (name, number) in [
                        (&X_LIMIT, limit.into()),
                        (&X_REMAINING, remaining.into()),
                        (&X_RESET, reset),
                    ] {
                        // A response whose map is full goes without.
                        let _ = headers.try_insert(name, number_value(number));
                    }
                }
            }
        }
    }
}

#[inline]
pub(super) fn number_value(number: u64) -> HeaderValue {
    value(itoa::Buffer::new().format(number).as_bytes())
}

fn join<'a>(first: &HeaderValue, rest: impl Iterator<Item = &'a HeaderValue>) -> HeaderValue {
    let mut list = Text::from_slice(first.as_bytes());
    for items in rest {
        list.extend_from_slice(b", ");
        list.extend_from_slice(items.as_bytes());
    }
    value(&list)
}

/// One line, since many clients read only the first.
#[inline]
fn add_items(headers: &mut HeaderMap, name: &HeaderName, items: HeaderValue) {
    match headers.try_entry(name) {
        Ok(Entry::Vacant(entry)) => _ = entry.try_insert(items),
        Ok(Entry::Occupied(mut entry)) => _ = entry.insert(join(&items, entry.iter())),
        Err(_) => {}
    }
}
