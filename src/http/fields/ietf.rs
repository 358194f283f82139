//! `RateLimit-Policy` and `RateLimit`. They are a draft, so their format is kept to this file.

use std::{fmt::Write, sync::OnceLock};

use http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{CONTROLS, utf8_percent_encode};
use smallvec::SmallVec;

use super::value;
use crate::{clock::SECOND, quota::Quota};

pub(super) const POLICY_NAME: &str = "ratelimit-policy";
pub(super) const STATE_NAME: &str = "ratelimit";
pub(super) const POLICY: HeaderName = HeaderName::from_static(POLICY_NAME);
pub(super) const STATE: HeaderName = HeaderName::from_static(STATE_NAME);

const PINNED_POLICIES: usize = 64;
const PINNED_LENGTH: usize = 64;
/// Room for both numbers of a state, and their labels.
const NUMBERS: usize = 32;
/// Room for a name of which each byte is escaped, and the numbers.
const LONGEST_ITEM: usize = 3 * 128 + 2 + NUMBERS;
const NO_RESET: u64 = u64::MAX;

/// One item of `RateLimit-Policy`.
#[derive(Debug)]
pub(super) struct Policy {
    text: HeaderValue,
    pinned: OnceLock<Option<&'static HeaderValue>>,
    /// The length of the quoted name that it starts with.
    name: u32,
    /// Whether there is a time at which more quota comes.
    resets: bool,
}

impl Policy {
    /// Of a quota, or else of this many slots.
    pub(super) fn new(rule: &str, quota: Option<Quota>, slots: u32) -> Self {
        // A structured string is ASCII, so other text is percent-encoded.
        let ascii = utf8_percent_encode(rule, CONTROLS).to_string();
        let mut text = format!("\"{}\"", ascii.replace('\\', "\\\\").replace('"', "\\\""));
        let name = text.len() as u32;
        // The window is whole seconds, so a period that is not is stretched, and its count with it.
        let _ = match quota.map(|quota| (u128::from(quota.count()), quota.period().as_nanos())) {
            Some((count, period)) => {
                let seconds = period.div_ceil(SECOND.into());
                let count =
                    (count * seconds * u128::from(SECOND) / period).min(999_999_999_999_999);
                write!(text, ";q={count};w={}", seconds.min(999_999_999_999_999))
            }
            None => write!(text, ";q={slots};qu=\"concurrent-requests\""),
        };
        Self {
            text: value(text.as_bytes()),
            pinned: OnceLock::new(),
            name,
            resets: quota.is_some(),
        }
    }

    /// `next` is the nanoseconds until there is more than `remaining`.
    #[inline(always)]
    pub(super) fn state(&self, remaining: u32, next: u64) -> State {
        let seconds = if self.resets { next.div_ceil(SECOND) } else { NO_RESET };
        State { name: self.name, remaining, seconds }
    }

    #[inline(always)]
    pub(super) fn item(&self, state: State) -> Option<Item> {
        self.pinned.get_or_init(|| pin(&self.text)).map(|policy| Item { policy, state })
    }
}

/// A copy of `policy` in a static table, if it is among the first few that are sent.
/// Responses share it with no count of references, which all threads would otherwise contend for.
#[cold]
fn pin(policy: &HeaderValue) -> Option<&'static HeaderValue> {
    type Pinned = (SmallVec<[u8; PINNED_LENGTH]>, OnceLock<HeaderValue>);
    static PINNED: [OnceLock<Pinned>; PINNED_POLICIES] =
        [const { OnceLock::new() }; PINNED_POLICIES];
    let text = Some(policy.as_bytes()).filter(|text| text.len() <= PINNED_LENGTH)?;
    let mut places =
        PINNED.iter().map(|place| place.get_or_init(|| (text.into(), OnceLock::new())));
    let (text, value) = places.find(|(pinned, _)| **pinned == *text)?;
    let text = str::from_utf8(text).ok()?;
    Some(value.get_or_init(|| HeaderValue::from_static(text)))
}

/// One item of the `RateLimit` field, but for its name, which its policy starts with.
#[derive(Debug, Clone, Copy)]
pub(super) struct State {
    /// The length of that name.
    name: u32,
    remaining: u32,
    seconds: u64,
}

impl State {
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

/// One rule's two fields. The state's text is written only when it is added, which spares moving it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Item {
    pub(super) policy: &'static HeaderValue,
    state: State,
}

impl Item {
    #[inline(always)]
    pub(super) fn state(self) -> HeaderValue {
        value(self.state.write(self.policy, &mut [0; PINNED_LENGTH + NUMBERS]))
    }

    #[inline(always)]
    pub(super) fn add_to(self, headers: &mut HeaderMap) {
        let text = &mut [0; PINNED_LENGTH + NUMBERS];
        let state = self.state.write(self.policy, text);
        add_items(headers, || POLICY, self.policy.clone());
        add_items(headers, || STATE, value(state));
    }
}

/// The two fields of any number of rules, written out.
#[derive(Debug)]
pub(crate) struct Lists(HeaderValue, HeaderValue);

impl Lists {
    #[inline(never)]
    pub(super) fn new<'a>(items: impl Iterator<Item = (&'a Policy, State)>) -> Box<Self> {
        let (mut policies, mut states) = (List::default(), List::default());
        let text = &mut [0; LONGEST_ITEM];
        for (policy, state) in items {
            policies.push(policy.text.as_bytes());
            states.push(state.write(&policy.text, text));
        }
        Box::new(Self(value(&policies.0), value(&states.0)))
    }

    pub(super) fn add_to(self, headers: &mut HeaderMap) {
        add_items(headers, || POLICY, self.0);
        add_items(headers, || STATE, self.1);
    }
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
