//! The rules in force: from a request to its checks.

use std::{
    borrow::Cow,
    sync::{Arc, OnceLock, atomic::AtomicBool},
};

use bytes::Bytes;
use http::Request;
use smallvec::SmallVec;

use super::{
    address::Resolver,
    count::Count,
    extract::Extracted,
    fields::{Headers, Labels},
    matcher::Matchers,
    path_index::PathIndex,
    refusal::Rejection,
    rules::{Checked, Rules},
    selector::{self, Keyless, Selector},
    source::{AsyncExtractor, Extractors},
    view::RequestView,
};
use crate::{
    algorithm::Kind,
    clock::Clock,
    error::Error,
    limiter::{Check, Checks, Keying, Limit, Spec},
};

pub(crate) type Selection = SmallVec<[u32; 8]>;

pub(super) struct Active {
    pub selector: Selector,
    pub limit: Arc<Limit>,
    /// Whether it takes the short way when it is the only rule to match.
    pub decides_alone: bool,
    /// `None` for a rule that clients are not told of.
    pub labels: Option<Labels>,
    reserves: bool,
    /// The usual body of a refusal by this rule alone.
    pub problem: OnceLock<Bytes>,
}

pub(crate) struct RuleSet {
    pub(super) rules: Vec<Active>,
    /// The rules that have no path.
    everywhere: Vec<u32>,
    /// Each pattern of the others, as its rule and its place in that rule.
    by_path: Option<PathIndex<(u32, u32)>>,
    pub(super) exempt: Matchers,
    priority: Matchers,
    pub(super) resolver: Resolver,
    pub(super) headers: Headers,
    pub(super) clock: Clock,
    said_no_address: AtomicBool,
}

/// Which of the matching rules to make checks for.
pub(crate) enum Pass<'a> {
    /// Those that need no future. The futures that the others need are added to the list.
    First(&'a mut Vec<AsyncExtractor>),
    /// The others, with what their futures gave.
    Second(&'a [(AsyncExtractor, Extracted)]),
}

impl RuleSet {
    /// `limit` builds each rule's limit, on the state that the rule's name already has.
    pub(crate) fn new(
        mut rules: Rules,
        extractors: &Extractors,
        clock: Clock,
        mut limit: impl FnMut(&Spec, Keying) -> Result<Limit, Error>,
    ) -> Result<Self, Error> {
        let Checked { selectors, exempt, priority, resolver } = rules.check(Some(extractors))?;
        let (mut everywhere, mut by_path, mut active) =
            (Vec::new(), None, Vec::with_capacity(selectors.len()));
        for ((index, rule), selector) in (0..).zip(&mut rules.list).zip(selectors) {
            if selector.patterns.is_empty() {
                everywhere.push(index);
            }
            for (place, pattern) in (0..).zip(&selector.patterns) {
                let by_path: &mut PathIndex<_> = by_path.get_or_insert_default();
                pattern.forms().for_each(|form| by_path.insert(form, (index, place)));
            }
            let spec = &mut rule.spec;
            spec.max_keys = spec.max_keys.or(rules.settings.max_keys);
            let limit = Arc::new(limit(spec, selector.keying.clone())?);
            let labels =
                (!spec.shadow && spec.kind() != Kind::Breaker).then(|| Labels::new(&limit));
            active.push(Active {
                decides_alone: limit.decides_alone()
                    && selector.awaits.is_empty()
                    && selector.count.is_none(),
                selector,
                limit,
                labels,
                reserves: spec.reserve > 0.0,
                problem: OnceLock::new(),
            });
        }
        let headers = rules.settings.headers.unwrap_or_default();
        Ok(Self {
            rules: active,
            everywhere,
            by_path,
            exempt,
            priority,
            resolver,
            headers,
            clock,
            said_no_address: false.into(),
        })
    }

    pub(crate) fn limits(&self) -> impl Iterator<Item = &Arc<Limit>> {
        self.rules.iter().map(|rule| &rule.limit)
    }

    #[inline]
    pub(crate) fn view<'a, B>(&'a self, request: &'a Request<B>) -> RequestView<'a> {
        RequestView::of(request, &self.resolver)
    }

    /// The rules whose paths match, in order. `room` holds them if they are not the same for all.
    #[inline(always)]
    pub(crate) fn select<'a>(
        &'a self,
        request: &RequestView<'_>,
        room: &'a mut Selection,
    ) -> &'a [u32] {
        match &self.by_path {
            _ if self.exempt.matches(request) => &[],
            None => &self.everywhere,
            Some(by_path) => {
                self.match_paths(by_path, request, room);
                room
            }
        }
    }

    /// Adds a check for each of the selected rules that applies.
    #[inline(always)]
    pub(crate) fn collect<'a>(
        &'a self,
        indices: &[u32],
        request: &RequestView<'_>,
        mut pass: Pass<'_>,
        checks: &mut Checks<'a>,
    ) -> Result<(), Box<Rejection>> {
        if indices.len() > 1 {
            checks.reserve(indices.len());
        }
        for &index in indices {
            let Active { selector, limit, reserves, .. } = &self.rules[index as usize];
            if !selector.applies(request) {
                continue;
            }
            let awaited = match (&mut pass, selector.awaits.is_empty()) {
                (Pass::First(_), true) => &[][..],
                (Pass::Second(awaited), false) => awaited,
                (Pass::First(futures), false) => {
                    futures.extend(selector.awaits.iter().cloned());
                    continue;
                }
                (Pass::Second(_), true) => continue,
            };
            let found = selector.key(request, awaited).and_then(|key| {
                let tier = selector.tier(limit, &key, request, awaited)?;
                let priority = *reserves && self.priority.matches(request);
                Check::add(
                    checks,
                    Cow::Borrowed(limit),
                    key,
                    tier,
                    selector.cost(request),
                    priority,
                    index,
                );
                Ok(())
            });
            if let Some(rejection) = found.err().and_then(|keyless| self.reject(limit, keyless)) {
                return Err(rejection);
            }
        }
        Ok(())
    }

    fn match_paths(
        &self,
        by_path: &PathIndex<(u32, u32)>,
        request: &RequestView<'_>,
        matching: &mut Selection,
    ) {
        let paths @ (raw, normal) = request.paths();
        matching.extend(self.everywhere.iter().copied());
        let mut consider = |(rule, place): (u32, u32)| {
            if self.rules[rule as usize].selector.patterns[place as usize].limits(paths) {
                matching.push(rule);
            }
        };
        by_path.find(raw, &mut consider);
        if !std::ptr::eq(raw, normal) {
            by_path.find(normal, &mut consider);
        }
        if matching.len() > 1 {
            matching.sort_unstable();
            matching.dedup();
        }
    }

    /// The answer to a request that has no key for `limit`, unless that only skips the rule.
    #[cold]
    pub(super) fn reject(&self, limit: &Limit, keyless: Keyless) -> Option<Box<Rejection>> {
        let rejection = match keyless {
            Keyless::Skip => return None,
            Keyless::NoAddress => selector::no_address(limit.name(), &self.said_no_address),
            Keyless::Rejected(rejection) => rejection,
        };
        (!limit.is_shadow()).then_some(rejection)
    }

    #[inline]
    pub(super) fn rule_of(&self, check: &Check<'_>) -> &Active {
        &self.rules[check.label as usize]
    }

    /// The responses that the check's rule counts, if not all.
    #[inline]
    pub(crate) fn count(&self, check: &Check<'_>) -> Option<&Arc<Count>> {
        self.rule_of(check).selector.count.as_ref()
    }
}
