//! The header fields that tell a client where it stands. The IETF's are a draft, so their format is
//! kept to this file.

use std::{
    fmt::Write,
    sync::{LazyLock, OnceLock},
};

use http::{
    HeaderMap, HeaderName, HeaderValue,
    header::{CONTENT_TYPE, RETRY_AFTER},
};
use percent_encoding::{CONTROLS, utf8_percent_encode};
use smallvec::SmallVec;

use crate::{
    algorithm::Kind,
    clock::{Clock, SECOND},
    limiter::Limit,
    quota::Quota,
};

pub(super) const PROBLEM_JSON: HeaderValue = HeaderValue::from_static("application/problem+json");
const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
const STATE: HeaderName = HeaderName::from_static("ratelimit");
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
    /// The length of the quoted name that each policy starts with.
    name: u32,
    /// Whether there is a time at which more quota comes.
    resets: bool,
    tiers: Box<[Terms]>,
}

#[derive(Debug)]
struct Terms {
    policy: HeaderValue,
    pinned: OnceLock<Option<&'static HeaderValue>>,
    limit: u32,
}

impl Terms {
    #[inline(always)]
    fn pinned(&self) -> Option<&'static HeaderValue> {
        *self.pinned.get_or_init(|| pin(&self.policy))
    }
}

const PINNED_POLICIES: usize = 64;
const PINNED_LENGTH: usize = 64;

/// A copy of `policy` in a static table, if it is among the first few that are sent.
/// Responses share it with no count of references, which all threads would otherwise contend for.
#[cold]
fn pin(policy: &HeaderValue) -> Option<&'static HeaderValue> {
    static PINNED: [OnceLock<(SmallVec<[u8; PINNED_LENGTH]>, OnceLock<HeaderValue>)>;
        PINNED_POLICIES] = [const { OnceLock::new() }; PINNED_POLICIES];
    let text = Some(policy.as_bytes()).filter(|text| text.len() <= PINNED_LENGTH)?;
    let mut places =
        PINNED.iter().map(|place| place.get_or_init(|| (text.into(), OnceLock::new())));
    let (text, value) = places.find(|(pinned, _)| **pinned == *text)?;
    let text = str::from_utf8(text).ok()?;
    Some(value.get_or_init(|| HeaderValue::from_static(text)))
}

impl Labels {
    pub(super) fn new(limit: &Limit) -> Self {
        // A structured string is ASCII, so other text is percent-encoded.
        let ascii = utf8_percent_encode(limit.name(), CONTROLS).to_string();
        let name = format!("\"{}\"", ascii.replace('\\', "\\\\").replace('"', "\\\""));
        let tiers = limit.tiers().iter().map(|tier| Terms {
            policy: value(policy(&name, tier.quota, tier.pace.burst).as_bytes()),
            pinned: OnceLock::new(),
            limit: tier.quota.map_or(tier.pace.burst, |quota| quota.count()),
        });
        Self {
            name: name.len() as u32,
            resets: limit.tiers()[0].pace.kind != Kind::Slots,
            tiers: tiers.collect(),
        }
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

/// Where a client stands under one rule.
#[derive(Clone, Copy)]
pub(super) struct Shown<'a> {
    pub labels: &'a Labels,
    pub tier: usize,
    pub refuses: bool,
    pub remaining: u32,
    /// Nanoseconds until there is more.
    pub next: u64,
}

impl Shown<'_> {
    #[inline(always)]
    fn terms(&self) -> &Terms {
        &self.labels.tiers[self.tier]
    }

    #[inline(always)]
    fn state(&self) -> State {
        let seconds = if self.labels.resets { self.next.div_ceil(SECOND) } else { NO_RESET };
        State { name: self.labels.name, remaining: self.remaining, seconds }
    }
}

/// One item of the `RateLimit` field, but for its name, which its policy starts with.
#[derive(Debug, Clone, Copy)]
pub(crate) struct State {
    /// The length of that name.
    name: u32,
    remaining: u32,
    seconds: u64,
}

const NO_RESET: u64 = u64::MAX;
/// Room for both numbers and their labels.
const NUMBERS: usize = 32;
/// Room for a name of which each byte is escaped, and the numbers.
const LONGEST_ITEM: usize = 3 * 128 + 2 + NUMBERS;

impl State {
    /// For a policy that is [pinned](pin), and so short.
    #[inline(always)]
    fn value(self, policy: &HeaderValue) -> HeaderValue {
        value(self.write(policy, &mut [0; PINNED_LENGTH + NUMBERS]))
    }

    /// Writes the item at the end of `text`, from the right, as digits come.
    #[inline(always)]
    fn write<'a>(self, policy: &HeaderValue, text: &'a mut [u8]) -> &'a [u8] {
        let name = &policy.as_bytes()[..self.name as usize];
        let mut start = text.len();
        if self.seconds != NO_RESET {
            start = put_digits(text, start, self.seconds) - 3;
            text[start..start + 3].copy_from_slice(b";t=");
        }
        let end = put_digits(text, start, self.remaining.into()) - 3;
        text[end..end + 3].copy_from_slice(b";r=");
        text[end - name.len()..end].copy_from_slice(name);
        &text[end - name.len()..]
    }
}

/// Writes `number` so that it ends at `end`, and returns where it starts.
#[inline(always)]
fn put_digits(text: &mut [u8], mut end: usize, mut number: u64) -> usize {
    // Three digits at a time, since each division has to wait for the one before it.
    while number >= 1_000 {
        let three = (number % 1_000) as u16;
        (end, number) = (end - 3, number / 1_000);
        text[end..end + 3].copy_from_slice(
            &[three / 100, three / 10 % 10, three % 10].map(|digit| b'0' + digit as u8),
        );
    }
    loop {
        end -= 1;
        text[end] = b'0' + (number % 10) as u8;
        number /= 10;
        if number == 0 {
            return end;
        }
    }
}

/// One response's fields, ready to be added to it.
#[derive(Debug, Default)]
pub(crate) enum Fields {
    #[default]
    None,
    /// One rule's. Its text is written only when it is added, which spares moving it about.
    Item {
        policy: &'static HeaderValue,
        state: State,
    },
    /// The policies and the states, written out.
    Lists(Box<[HeaderValue; 2]>),
    XRateLimit {
        limit: u32,
        remaining: u32,
        reset: u64,
    },
}

impl Fields {
    #[inline(always)]
    pub(super) fn of_one(style: Headers, clock: &Clock, shown: Shown<'_>) -> Self {
        match style {
            Headers::None => Self::None,
            Headers::Ietf => match shown.terms().pinned() {
                Some(policy) => Self::Item { policy, state: shown.state() },
                None => Self::lists(std::iter::once(shown)),
            },
            Headers::XRateLimit => Self::XRateLimit {
                limit: shown.terms().limit,
                remaining: shown.remaining,
                reset: clock.wall().saturating_add(shown.next).div_ceil(SECOND),
            },
        }
    }

    pub(super) fn of_all<'a>(
        style: Headers,
        clock: &Clock,
        all: impl Iterator<Item = Shown<'a>> + Clone,
    ) -> Self {
        if style == Headers::Ietf && all.clone().nth(1).is_some() {
            return Self::lists(all);
        }
        let tightest = all.min_by_key(|shown| (!shown.refuses, shown.remaining));
        tightest.map_or(Self::None, |shown| Self::of_one(style, clock, shown))
    }

    #[inline(never)]
    fn lists<'a>(all: impl Iterator<Item = Shown<'a>>) -> Self {
        let (mut policy, mut state) = (List::default(), List::default());
        let text = &mut [0; LONGEST_ITEM];
        for shown in all {
            policy.push(shown.terms().policy.as_bytes());
            state.push(shown.state().write(&shown.terms().policy, text));
        }
        Self::Lists(Box::new([value(&policy.0), value(&state.0)]))
    }

    /// All the headers of a refusal with a problem body. For the usual set, filling in a copy of a map
    /// that has its names is much cheaper than making one.
    #[inline(always)]
    pub(super) fn for_problem(self, wait: Option<u64>) -> HeaderMap {
        static USUAL: LazyLock<HeaderMap> = LazyLock::new(|| {
            let names = [CONTENT_TYPE, RETRY_AFTER, POLICY, STATE];
            names.into_iter().map(|name| (name, PROBLEM_JSON)).collect()
        });
        match (self, wait) {
            (Self::Item { policy, state }, Some(wait)) => {
                let mut headers = USUAL.clone();
                for (name, value) in &mut headers {
                    match name.as_str() {
                        "retry-after" => *value = retry_after(wait),
                        "ratelimit-policy" => *value = policy.clone(),
                        "ratelimit" => *value = state.value(policy),
                        _ => {}
                    }
                }
                headers
            }
            (fields, wait) => {
                let mut headers = HeaderMap::from_iter([(CONTENT_TYPE, PROBLEM_JSON)]);
                fields.add_to_refusal(&mut headers, wait);
                headers
            }
        }
    }

    /// A `Retry-After` that a callback has set stays.
    pub(super) fn add_to_refusal(self, headers: &mut HeaderMap, wait: Option<u64>) {
        if let Some(wait) = wait.filter(|_| !headers.contains_key(RETRY_AFTER)) {
            let _ = headers.try_insert(RETRY_AFTER, retry_after(wait));
        }
        self.add_to(headers);
    }

    /// Adds the fields to those that an inner layer may have set.
    #[inline(always)]
    pub(crate) fn add_to(self, headers: &mut HeaderMap) {
        match self {
            Self::None => {}
            Self::Item { policy, state } => {
                add_items(headers, || POLICY, policy.clone());
                add_items(headers, || STATE, state.value(policy));
            }
            Self::Lists(lists) => add_lists(headers, *lists),
            Self::XRateLimit { limit, remaining, reset } => {
                add_tightest(headers, limit, remaining, reset)
            }
        }
    }
}

fn add_lists(headers: &mut HeaderMap, [policy, state]: [HeaderValue; 2]) {
    add_items(headers, || POLICY, policy);
    add_items(headers, || STATE, state);
}

fn add_tightest(headers: &mut HeaderMap, limit: u32, remaining: u32, reset: u64) {
    let inner =
        headers.get(&X_REMAINING).and_then(|value| value.to_str().ok()?.parse::<u32>().ok());
    if inner.is_none_or(|inner| remaining < inner) {
        for (name, number) in
            [(&X_LIMIT, limit.into()), (&X_REMAINING, remaining.into()), (&X_RESET, reset)]
        {
            // A response whose map is full goes without.
            let _ = headers.try_insert(name, number_value(number));
        }
    }
}

/// Rounded up, so that waiting that long is enough.
#[inline]
fn retry_after(wait: u64) -> HeaderValue {
    number_value(wait.div_ceil(SECOND).max(1))
}

#[inline]
fn number_value(number: u64) -> HeaderValue {
    value(itoa::Buffer::new().format(number).as_bytes())
}

#[derive(Default)]
struct List(SmallVec<[u8; 256]>);

impl List {
    #[inline]
    fn push(&mut self, items: &[u8]) {
        if !self.0.is_empty() {
            self.0.extend_from_slice(b", ");
        }
        self.0.extend_from_slice(items);
    }
}

#[inline(always)]
fn add_items(headers: &mut HeaderMap, name: impl Fn() -> HeaderName, items: HeaderValue) {
    if let Ok(true) = headers.try_append(name(), items) {
        join_lines(headers, name());
    }
}

/// Makes one line of a field, with ours, the last, first. Many clients read only one.
#[cold]
fn join_lines(headers: &mut HeaderMap, name: HeaderName) {
    let (mut lines, mut list) = (headers.get_all(&name).into_iter(), List::default());
    lines.next_back().into_iter().chain(lines).for_each(|line| list.push(line.as_bytes()));
    let _ = headers.try_insert(name, value(&list.0));
}
