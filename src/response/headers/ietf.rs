//! `RateLimit-Policy` and `RateLimit`. They are a draft, so their format is kept to this file.

use http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{CONTROLS, utf8_percent_encode};

use super::text::{Piece, Text};
use crate::{clock::SECOND, limiter::Tier};

const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
const STATE: HeaderName = HeaderName::from_static("ratelimit");
const SEPARATOR: &[u8] = b", ";
/// The largest integer of a structured field.
const MAX_NUMBER: u64 = 999_999_999_999_999;

/// The rule's name as a structured string. That is ASCII, so other text is percent-encoded.
pub(super) fn quoted(rule: &str) -> Box<[u8]> {
    let ascii = utf8_percent_encode(rule, CONTROLS).to_string();
    format!("\"{}\"", ascii.replace('\\', "\\\\").replace('"', "\\\"")).into_bytes().into()
}

/// One item of `RateLimit-Policy`, for the rule with this quoted `name`. Its quota is at least `least`.
pub(super) fn policy(name: &[u8], tier: &Tier, least: u64) -> HeaderValue {
    let mut text = Text::new();
    text.push(name);
    match tier.quota {
        Some(quota) => {
            // The window is whole seconds, so a period that is not is stretched, and its count with it.
            let period = quota.period().as_nanos();
            let seconds = period.div_ceil(SECOND.into());
            let count =
                u128::from(quota.count()).saturating_mul(seconds * u128::from(SECOND)) / period;
            push_number(&mut text, b";q=", count.try_into().unwrap_or(u64::MAX).max(least));
            push_number(&mut text, b";w=", seconds.try_into().unwrap_or(u64::MAX));
        }
        None => {
            push_number(&mut text, b";q=", tier.params.burst);
            text.push(b";qu=\"concurrent-requests\"");
        }
    }
    value(text.bytes())
}

/// What an item of `RateLimit` starts with, for the rule with this quoted `name`.
pub(super) fn state_start(name: &[u8], is_draft_12: bool) -> Piece {
    Piece::new(&[SEPARATOR, name, if is_draft_12 { b";a=" } else { b";r=" }].concat())
}

/// Adds an item to the text of `RateLimit`. `next` is the nanoseconds until there is more than `remaining`,
/// which nobody knows for slots.
#[inline(always)]
pub(super) fn push_state(
    text: &mut Text,
    start: &Piece,
    remaining: u64,
    next: Option<u64>,
    is_draft_12: bool,
) {
    let label = if is_draft_12 { b";w=" } else { b";t=" };
    text.push_numbers(
        start,
        remaining.min(MAX_NUMBER),
        next.map(|next| (label, next.div_ceil(SECOND))),
    );
}

pub(super) fn push_item(list: &mut Text, item: &[u8]) {
    list.push(SEPARATOR);
    list.push(item);
}

/// The field of a list in which each item starts with a separator.
#[inline(always)]
pub(super) fn list(items: &Text) -> HeaderValue {
    value(items.bytes().get(SEPARATOR.len()..).unwrap_or_default())
}

fn push_number(text: &mut Text, label: &[u8], number: u64) {
    text.push_number(label, number.min(MAX_NUMBER));
}

/// All that is passed here is visible ASCII, or was a header value before.
#[inline(always)]
pub(crate) fn value(text: &[u8]) -> HeaderValue {
    HeaderValue::from_bytes(text).unwrap_or(const { HeaderValue::from_static("") })
}

/// Adds the two fields to those that an inner layer may have set.
#[inline(always)]
pub(super) fn add_to(headers: &mut HeaderMap, policies: HeaderValue, states: HeaderValue) {
    if let Ok(true) = headers.try_append(POLICY, policies) {
        join_lines(headers, POLICY);
    }
    if let Ok(true) = headers.try_append(STATE, states) {
        join_lines(headers, STATE);
    }
}

/// Makes one line of a field, with ours, the last, first. Many clients read only one.
#[cold]
fn join_lines(headers: &mut HeaderMap, name: HeaderName) {
    let mut lines: Vec<_> = headers.get_all(&name).iter().map(HeaderValue::as_bytes).collect();
    lines.rotate_right(1);
    lines.retain(|line| !line.is_empty());
    let _ = headers.try_insert(name, value(&lines.join(&b", "[..])));
}
