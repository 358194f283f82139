//! The short way, for the usual request: one rule matches, with no turn to wait for and nothing to
//! settle. With no order to keep and nothing to give back, it needs a check only to go to the store.

use bytes::Bytes;
use http::Response;

use super::{
    fields::{Fields, Headers, Shown},
    respond,
    rule_set::{Active, RuleSet},
    selector::Keyless,
    view::RequestView,
};
use crate::{
    key::{Form, Key},
    limiter::{Undecided, attempt::Attempt, verdict::Denial},
};

/// A rule that can decide a request by itself.
#[derive(Clone, Copy)]
pub(crate) struct Sole<'a>(&'a RuleSet, &'a Active);

/// Why a request does not pass at once.
pub(crate) enum Stop {
    Denied(Denial),
    Keyless(Keyless),
    /// It has to wait for the store.
    Undecided(Undecided),
}

impl RuleSet {
    #[inline(always)]
    pub(crate) fn sole(&self, selected: &[u32]) -> Option<Sole<'_>> {
        let &[index] = selected else { return None };
        self.rules
            .get(index as usize)
            .filter(|rule| rule.decides_alone)
            .map(|rule| Sole(self, rule))
    }
}

impl Sole<'_> {
    /// Charges the request, and fills in its `fields`.
    #[inline(always)]
    pub(crate) fn decide(self, request: &RequestView<'_>, fields: &mut Fields) -> Result<(), Stop> {
        let selector = &self.1.selector;
        if !selector.applies(request) {
            Ok(())
        } else if selector.is_by_address() {
            // The default key has code of its own, in which it never leaves the registers.
            let Some(network) = request.network() else {
                return Err(Stop::Keyless(Keyless::NoAddress));
            };
            self.charge(&Key(Form::Address(network)), request, fields)
        } else {
            self.charge_other_key(request, fields)
        }
    }

    fn charge_other_key(self, request: &RequestView<'_>, fields: &mut Fields) -> Result<(), Stop> {
        match self.1.selector.key(request, &[]) {
            Ok(ref key) => self.charge(key, request, fields),
            Err(keyless) => Err(Stop::Keyless(keyless)),
        }
    }

    #[inline(always)]
    fn charge(self, key: &Key, request: &RequestView<'_>, fields: &mut Fields) -> Result<(), Stop> {
        let Self(rules, Active { selector, limit, labels, .. }) = self;
        let tier = selector.tier(limit, key, request, &[]).map_err(Stop::Keyless)?;
        let taken = limit.take_alone(key, tier, selector.cost(request)).map_err(Stop::Undecided)?;
        let (Some(taken), tier) = (taken, tier as usize) else { return Ok(()) };
        if let Some(labels) = labels.as_ref().filter(|_| rules.headers != Headers::None) {
            let (refuses, remaining, next) = (taken.reason.is_some(), taken.remaining, taken.next);
            *fields = Fields::of_one(
                rules.headers,
                &rules.clock,
                Shown { labels, tier, refuses, remaining, next },
            );
        }
        taken.denial().map_or(Ok(()), |denial| Err(Stop::Denied(denial)))
    }

    #[inline(always)]
    pub(crate) fn refuse(
        self,
        request: &RequestView<'_>,
        denial: Denial,
        fields: Fields,
    ) -> Response<Bytes> {
        respond::refused(request, std::iter::once(self.1), denial, None::<fn() -> _>, fields)
    }

    /// The response to a request that has no key, unless that only skips the rule.
    #[cold]
    pub(crate) fn reject(
        self,
        request: &RequestView<'_>,
        keyless: Keyless,
    ) -> Option<Response<Bytes>> {
        Some(self.0.reject(&self.1.limit, keyless)?.response(request))
    }

    /// `index` is the rule's own.
    #[inline]
    pub(crate) fn resume(self, attempt: &mut Attempt, index: u32, undecided: Undecided) {
        undecided.resume(attempt, &self.1.limit, index);
    }
}
