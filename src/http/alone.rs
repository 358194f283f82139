//! The short way, for a request that one rule matches, with no turn to wait for and nothing to settle
//! but a slot. With no order to keep and nothing to give back, it needs a check only to go to the
//! store.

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
    limiter::{Attempt, Held, Taken, Undecided, verdict::Denial},
};

/// A rule that can decide a request by itself.
#[derive(Clone, Copy)]
pub(crate) struct Sole<'a>(pub(super) &'a RuleSet, pub(super) &'a Active);

/// What a request gets from its one rule.
#[derive(Default)]
pub(crate) struct Gets {
    pub fields: Fields,
    pub held: Option<Held>,
}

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
    /// Charges the request, and fills in what it `gets`.
    #[inline(always)]
    pub(crate) fn decide(self, request: &RequestView<'_>, gets: &mut Gets) -> Result<(), Stop> {
        let selector = &self.1.selector;
        if !selector.applies(request) {
            Ok(())
        } else if selector.is_by_address() {
            // The default key has code of its own, in which it never leaves the registers.
            let network = request.network().ok_or(Stop::Keyless(Keyless::NoAddress))?;
            self.charge(&Key(Form::Address(network)), request, gets)
        } else {
            self.charge_other_key(request, gets)
        }
    }

    fn charge_other_key(self, request: &RequestView<'_>, gets: &mut Gets) -> Result<(), Stop> {
        match self.1.selector.key(request, &[]) {
            Ok(ref key) => self.charge(key, request, gets),
            Err(keyless) => Err(Stop::Keyless(keyless)),
        }
    }

    #[inline(always)]
    fn charge(self, key: &Key, request: &RequestView<'_>, gets: &mut Gets) -> Result<(), Stop> {
        let Active { selector, limit, .. } = self.1;
        let tier = selector.tier(limit, key, request, &[]).map_err(Stop::Keyless)?;
        let taken = limit.take_alone(key, tier, selector.cost(request), &mut gets.held);
        let Some(taken) = taken.map_err(Stop::Undecided)? else { return Ok(()) };
        gets.fields = self.fields(tier, &taken);
        taken.denial().map_or(Ok(()), |denial| Err(Stop::Denied(denial)))
    }

    #[inline(always)]
    pub(super) fn fields(self, tier: u32, taken: &Taken) -> Fields {
        let Self(RuleSet { headers, clock, .. }, Active { labels, .. }) = self;
        let (tier, refuses) = (tier as usize, taken.reason.is_some());
        let Some(labels) = labels.as_ref().filter(|_| *headers != Headers::None) else {
            return Fields::None;
        };
        let shown = Shown { labels, tier, refuses, remaining: taken.remaining, next: taken.next };
        Fields::of_one(*headers, clock, shown)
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
