//! A checked set of rules, which finds those that may match a request.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, atomic::AtomicBool},
};

use http::Request;
use smallvec::SmallVec;

use super::{
    collection::Rules,
    condition::Match,
    definition::Rule,
    fit::Fit,
    headers::HeaderFamilies,
    index::Index,
    matcher::Matchers,
    reader::{Awaited, Context},
    rejection::{self, Keyless, Rejection},
    selector::{ExemptAndPriority, Selector, check_prefixes},
};
use crate::{
    error::Error,
    extract::{address::Resolver, body::MAX_BODY, source::Extractors, view::RequestView},
    limiter::Spec,
};

const MAX_RULES: usize = 10_000;
/// The most segments in all paths and hosts together. It bounds the memory of patterns and indexes.
const MAX_SEGMENTS: usize = 250_000;

/// The indices of some rules.
pub(crate) type Selection = SmallVec<[u32; 8]>;

pub(crate) struct RuleSet {
    /// One for each rule, in the order in which they were written.
    pub selectors: Vec<Selector>,
    pub families: HeaderFamilies,
    pub max_body: usize,
    /// Every rule's index, for a set that has no `index`.
    all: Vec<u32>,
    index: Option<Index>,
    pub(super) exempt_and_priority: Arc<ExemptAndPriority>,
    resolver: Resolver,
    logged_no_address: AtomicBool,
}

impl RuleSet {
    /// Checks `rules`. Also returns each rule's spec, for its limit to be built from.
    pub(crate) fn new(rules: Rules, extractors: &Extractors) -> Result<(Self, Vec<Spec>), Error> {
        let mut set = Self::check(&rules, Some(extractors))?;
        let mut first_with_key = HashMap::new();
        for (index, selector) in (0..).zip(&mut set.selectors) {
            selector.key_id = match selector.recheck {
                // Its `key` also judges its conditions, so the result is its own.
                Some(_) => index,
                None => *first_with_key.entry(selector.key.identity()).or_insert(index),
            };
        }
        set.index = Index::new(&set.selectors, Selector::needs);
        let Rules { list, settings, .. } = rules;
        let specs = list
            .into_iter()
            .map(|rule| Spec { max_keys: rule.spec.max_keys.or(settings.max_keys), ..rule.spec });
        Ok((set, specs.collect()))
    }

    /// Finds what is wrong whatever the layer. That leaves an extractor that is not registered, and a
    /// field that does not go with the store.
    #[cfg(feature = "config")]
    pub(crate) fn validate(rules: &Rules) -> Result<(), Error> {
        let set = Self::check(rules, None)?;
        rules.iter().zip(&set.selectors).try_for_each(|(rule, selector)| {
            rule.spec.validate(&selector.keying)?;
            rule.spec.validate_tiers()
        })
    }

    /// The set without its index. Without `extractors`, their names are not checked.
    pub(super) fn check(rules: &Rules, extractors: Option<&Extractors>) -> Result<Self, Error> {
        check_size(rules)?;
        let settings = &rules.settings;
        check_prefixes(settings.ipv4_prefix, settings.ipv6_prefix)
            .map_err(|(field, problem)| Error::setting(field, problem))?;
        if settings.max_keys == Some(0) {
            return Err(Error::setting("max_keys", "it must be at least 1"));
        }
        if settings.max_body == Some(0) {
            return Err(Error::setting("max_body", "it must be at least 1"));
        }
        let families = settings.headers.unwrap_or_default();
        families.check().map_err(|problem| Error::setting("headers", problem))?;
        let mut names = HashSet::new();
        if let Some(twin) = rules.iter().find(|rule| !names.insert(rule.name())) {
            return Err(twin.spec.error("name", "two rules have this name"));
        }
        let matchers = |field, written: &Option<Vec<Match>>| {
            Matchers::new(
                written.as_deref().unwrap_or_default(),
                Context { paths: None, extractors },
            )
            .map_err(|problem| Error::setting(field, problem))
        };
        let exempt_and_priority = Arc::new(ExemptAndPriority {
            exempt: matchers("exempt", &settings.exempt)?,
            priority: matchers("priority", &settings.priority)?,
        });
        let resolver =
            Resolver::new(settings.trusted_proxies.as_ref(), settings.forwarded_header.as_deref())?;
        let selectors = rules
            .iter()
            .map(|rule| Selector::new(rule, settings, &exempt_and_priority, extractors));
        Ok(Self {
            selectors: selectors.collect::<Result<_, _>>()?,
            families,
            max_body: settings.max_body.unwrap_or(MAX_BODY),
            all: (0..rules.list.len() as u32).collect(),
            index: None,
            exempt_and_priority,
            resolver,
            logged_no_address: false.into(),
        })
    }

    #[inline]
    pub(crate) fn view<'a, B>(&'a self, request: &'a Request<B>) -> RequestView<'a> {
        RequestView::of(request, &self.resolver)
    }

    /// The rules that may apply, in order; each one's `applies` decides. They are kept in `buffer` if
    /// they depend on the request.
    #[inline(always)]
    pub(crate) fn select<'a>(
        &'a self,
        request: &RequestView<'_>,
        buffer: &'a mut Selection,
    ) -> &'a [u32] {
        match &self.index {
            _ if self.exempt_and_priority.exempt.surely_match(request, &[]) => &[],
            None => &self.all,
            Some(index) => look_up(index, request, buffer),
        }
    }

    /// Whether every request of this caller is exempt, whatever its path and method.
    pub(crate) fn is_exempt_caller(&self, request: &RequestView<'_>) -> bool {
        self.exempt_and_priority.exempt.fit_caller(request, &[]) == Fit::Yes
    }

    /// Whether the request may use what rules keep in `reserve`.
    pub(crate) fn priority(&self, request: &RequestView<'_>, awaited: &Awaited) -> bool {
        self.exempt_and_priority.priority.surely_match(request, awaited)
    }

    /// The answer to a request that has no key for `rule`, unless that only skips the rule.
    #[cold]
    pub(crate) fn rejection(&self, rule: &str, keyless: Keyless) -> Option<Box<Rejection>> {
        match keyless {
            Keyless::Skip => None,
            Keyless::NoAddress => Some(rejection::no_address(rule, &self.logged_no_address)),
            Keyless::Rejected(rejection) => Some(rejection),
        }
    }
}

fn look_up<'a>(index: &Index, request: &RequestView<'_>, buffer: &'a mut Selection) -> &'a [u32] {
    index.find(request, &mut |rule| buffer.push(rule));
    if buffer.len() > 1 {
        buffer.sort_unstable();
        buffer.dedup();
    }
    buffer
}

fn check_size(rules: &Rules) -> Result<(), Error> {
    let conditions = rules.iter().flat_map(Rule::conditions).chain(rules.settings.conditions());
    let problem = match (rules.list.len(), conditions.map(Match::segments).sum::<usize>()) {
        (count, _) if count > MAX_RULES => {
            format!("there are {count} rules, and the limit is {MAX_RULES}")
        }
        (_, count) if count > MAX_SEGMENTS => {
            format!("the paths and hosts have {count} segments, and the limit is {MAX_SEGMENTS}")
        }
        _ => return Ok(()),
    };
    Err(Error::setting("rule", problem))
}
