//! The header fields that tell a client where it stands.

mod ietf;
mod policies;
mod text;
mod x_ratelimit;

use std::borrow::Cow;

use http::{HeaderMap, HeaderValue};

pub(super) use self::ietf::value;
pub(crate) use self::policies::Policies;
use self::{
    policies::Fingerprint,
    text::{Piece, Text},
    x_ratelimit::{XRateLimit, slack},
};
use crate::{
    clock::Now,
    limiter::{Check, Limit},
    rule::{HeaderFamilies, Headers},
};

/// The text of one rule's fields that no request changes.
#[derive(Debug)]
pub(crate) struct RuleText {
    name: Box<[u8]>,
    /// The start of its item in `RateLimit`.
    state_start: Piece,
    /// The policy of each of the limit's tiers.
    policies: Box<[Policy]>,
}

#[derive(Debug)]
struct Policy {
    fingerprint: Fingerprint,
    item: HeaderValue,
    burst: u64,
}

impl RuleText {
    pub(crate) fn new(limit: &Limit, families: HeaderFamilies) -> Self {
        let name = ietf::quoted(limit.name());
        Self {
            policies: limit
                .tiers()
                .iter()
                .map(|tier| Policy {
                    fingerprint: fastrand::u64(..),
                    item: ietf::policy(&name, tier, 0),
                    burst: tier.params.limit(),
                })
                .collect(),
            state_start: ietf::state_start(&name, families.contains(Headers::Ietf12)),
            name,
        }
    }

    /// `None` if the check's quota was given at run time, or a grant has raised it.
    #[inline(always)]
    fn fixed_policy(&self, check: &Check<'_>) -> Option<&Policy> {
        self.policies.get(check.tier_index()?).filter(|policy| check.remaining() <= policy.burst)
    }

    fn policy(&self, check: &Check<'_>) -> Cow<'_, HeaderValue> {
        let granted =
            if check.remaining() > check.tier().params.limit() { check.capacity() } else { 0 };
        match self.fixed_policy(check) {
            Some(policy) => Cow::Borrowed(&policy.item),
            None => Cow::Owned(ietf::policy(&self.name, check.tier(), granted)),
        }
    }
}

/// The check that holds the client back most.
fn tightest<'a, 'b>(checks: impl IntoIterator<Item = &'a Check<'b>>) -> Option<&'a Check<'b>> {
    checks.into_iter().min_by_key(|check| slack(check))
}

/// One response's fields, ready to be added to it.
#[derive(Debug, Default)]
pub(crate) struct Fields {
    /// `RateLimit-Policy` and `RateLimit`.
    ietf: Option<(HeaderValue, HeaderValue)>,
    x_ratelimit: Option<XRateLimit>,
}

impl Fields {
    /// `text_of` gives the text of a check's rule, unless clients are not told of that rule. Checks of one
    /// rule lie next to each other.
    #[inline(always)]
    pub(crate) fn write<'a>(
        &mut self,
        (families, policies): (HeaderFamilies, &Policies),
        checks: &[Check<'_>],
        text_of: impl Fn(&Check<'_>) -> Option<&'a RuleText>,
        now: Now,
    ) {
        let is_draft_12 = families.contains(Headers::Ietf12);
        if families.contains(Headers::Ietf) || is_draft_12 {
            let shown = || {
                checks.chunk_by(|one, next| one.label == next.label).filter_map(
                    #[inline(always)]
                    |same_rule| {
                        let check =
                            if let [only] = same_rule { only } else { tightest(same_rule)? };
                        Some((check, text_of(check).filter(|_| !check.is_unlimited())?))
                    },
                )
            };
            let (mut states, mut combination) = (Text::new(), Some(0u64));
            for (check, text) in shown() {
                let next = (!check.is_slot()).then(|| check.next());
                ietf::push_state(
                    &mut states,
                    &text.state_start,
                    check.remaining(),
                    next,
                    is_draft_12,
                );
                let own = text.fixed_policy(check).map(|policy| policy.fingerprint);
                combination = combination.zip(own).map(|(sum, own)| sum.wrapping_add(own));
            }
            let join = || {
                let mut joined = Text::new();
                shown().for_each(|(check, text)| {
                    ietf::push_item(&mut joined, text.policy(check).as_bytes())
                });
                ietf::list(&joined)
            };
            if !states.is_empty() {
                let policy =
                    combination.map_or_else(join, |combination| policies.get(combination, join));
                self.ietf = Some((policy, ietf::list(&states)));
            }
        }
        if families.contains(Headers::XRateLimit) {
            let shown =
                checks.iter().filter(|check| text_of(check).is_some() && !check.is_unlimited());
            self.x_ratelimit = tightest(shown).map(|check| XRateLimit::of(check, now));
        }
    }

    /// Moves the fields into a response's headers, beside those that an inner layer may have set.
    #[inline(always)]
    pub(crate) fn add_to(&mut self, headers: &mut HeaderMap) {
        if let Some((policies, states)) = self.ietf.take() {
            ietf::add_to(headers, policies, states);
        }
        if let Some(x_ratelimit) = self.x_ratelimit.take() {
            x_ratelimit.add_to(headers);
        }
    }
}
