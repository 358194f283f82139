//! `X-RateLimit-Limit`, `-Remaining` and `-Reset`, which have room for only one rule.

use std::cmp::Reverse;

use http::{HeaderMap, HeaderName};

use crate::{
    algorithm::Kind,
    clock::{Now, SECOND},
    limiter::Check,
};

static LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
static REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
static RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");

#[derive(Debug, Clone, Copy)]
pub(super) struct XRateLimit {
    limit: u64,
    remaining: u64,
    /// The Unix time at which there is more.
    reset: u64,
}

/// Orders checks by how much they hold a client back, the most first.
pub(super) fn slack(check: &Check<'_>) -> impl Ord + use<> {
    let remaining = if check.refuses() { 0 } else { check.remaining() };
    (!check.refuses(), remaining, Reverse(check.next()))
}

impl XRateLimit {
    pub(super) fn of(check: &Check<'_>, now: Now) -> Self {
        let tier = check.tier();
        let reset = now.wall.saturating_add(check.next());
        // Such a window ends on a whole second. The time until then may have been measured by a store, a
        // moment before `now`.
        let ends_on_a_second =
            tier.params.kind == Kind::Fixed && tier.params.period.is_multiple_of(SECOND);
        let tolerance = if ends_on_a_second { SECOND / 2 } else { 0 };
        Self {
            limit: tier
                .quota
                .map_or(0, |quota| quota.count())
                .max(tier.params.limit())
                .max(check.capacity()),
            remaining: check.remaining(),
            reset: reset.saturating_sub(tolerance).div_ceil(SECOND),
        }
    }

    /// An inner layer's fields stay if they are tighter.
    pub(super) fn add_to(self, headers: &mut HeaderMap) {
        let inner = |name| headers.get(name)?.to_str().ok()?.parse::<u64>().ok();
        let is_tighter = |remaining| {
            (self.remaining, Reverse(self.reset)) < (remaining, Reverse(inner(&RESET).unwrap_or(0)))
        };
        if inner(&REMAINING).is_none_or(is_tighter) {
            for (name, number) in
                [(&LIMIT, self.limit), (&REMAINING, self.remaining), (&RESET, self.reset)]
            {
                // A response whose map is full goes without.
                let _ = headers.try_insert(name, number.into());
            }
        }
    }
}
