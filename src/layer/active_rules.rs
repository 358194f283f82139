//! The rules in force: from a request to its checks.

use std::{
    borrow::Cow,
    sync::{Arc, OnceLock},
};

use bytes::Bytes;
use smallvec::SmallVec;

use crate::{
    algorithm::Kind,
    clock::{Clock, Now},
    error::Error,
    extract::{
        source::{AsyncExtractor, Extractors},
        view::RequestView,
    },
    key::{Key, Keying},
    limiter::{Check, Limit, Spec, Terms},
    response::headers::{Fields, Policies, RuleText},
    rule::{Awaited, Keyless, Rejection, RuleSet, Rules, Selection, Selector},
};

/// The checks of one request. Each one's label is the index of its rule.
pub(super) type Checks<'a> = SmallVec<[Check<'a>; 4]>;

pub(super) struct ActiveRule {
    pub limit: Arc<Limit>,
    /// `None` for a rule that clients are not told of.
    text: Option<RuleText>,
    has_reserve: bool,
    /// The cost, if it is the same for every request and a check needs no other terms.
    plain_cost: Option<u64>,
    /// The usual body of a refusal by this rule alone.
    pub problem: OnceLock<Bytes>,
}

pub(super) struct ActiveRules {
    pub set: RuleSet,
    /// One for each of the set's selectors.
    pub rules: Vec<ActiveRule>,
    pub clock: Clock,
    /// Whether any rule [reads the response](Selector::reads_response), or charges an estimate.
    pub has_response_rules: bool,
    policies: Policies,
}

/// Which of the matching rules to make checks for.
pub(super) enum Pass<'a> {
    /// Those that need no async extractor. The extractors of the others are added to the list.
    First(&'a mut Vec<AsyncExtractor>),
    /// The others, with what their extractors gave.
    Second(&'a Awaited),
}

impl ActiveRules {
    /// `limit` builds each rule's limit, on the state that the rule's name already has.
    pub(super) fn new(
        rules: Rules,
        extractors: &Extractors,
        clock: Clock,
        mut limit: impl FnMut(&Spec, Keying) -> Result<Limit, Error>,
    ) -> Result<Self, Error> {
        let (set, specs) = RuleSet::new(rules, extractors)?;
        let mut rules = Vec::with_capacity(specs.len());
        for (spec, selector) in specs.iter().zip(&set.selectors) {
            let limit = Arc::new(limit(spec, selector.keying.clone())?);
            let text = (!spec.shadow && spec.kind() != Kind::Breaker)
                .then(|| RuleText::new(&limit, set.families));
            rules.push(ActiveRule {
                plain_cost: selector
                    .fixed_cost
                    .filter(|&cost| !selector.accepts_true_cost && !limit.needs_terms(cost)),
                limit,
                text,
                has_reserve: spec.reserve > 0.0,
                problem: OnceLock::new(),
            });
        }
        let has_response_rules =
            set.selectors.iter().any(|it| it.reads_response() || it.accepts_true_cost);
        Ok(Self { set, rules, clock, has_response_rules, policies: Policies::default() })
    }

    pub(super) fn limits(&self) -> impl Iterator<Item = &Arc<Limit>> {
        self.rules.iter().map(|rule| &rule.limit)
    }

    #[inline(always)]
    pub(super) fn selector(&self, check: &Check<'_>) -> &Selector {
        &self.set.selectors[check.label as usize]
    }

    /// Adds a check for each rule of this pass that applies to the request.
    #[inline(always)]
    pub(super) fn collect<'a>(
        &'a self,
        request: &RequestView<'a>,
        mut pass: Pass<'_>,
        now: Now,
        checks: &mut Checks<'a>,
    ) -> Result<(), Box<Rejection>> {
        let mut buffer = Selection::new();
        for &index in self.set.select(request, &mut buffer) {
            let selector = &self.set.selectors[index as usize];
            if !selector.applies(request) {
                continue;
            }
            let awaited = match (&mut pass, selector.awaits.is_empty()) {
                (Pass::First(_), true) => &[][..],
                (Pass::Second(awaited), false) => awaited,
                (Pass::First(extractors), false) => {
                    extractors.extend(selector.awaits.iter().cloned());
                    continue;
                }
                (Pass::Second(_), true) => continue,
            };
            if let Err(keyless) = self.add_checks(index, request, awaited, now, checks) {
                let limit = &self.rules[index as usize].limit;
                if let Some(rejection) =
                    self.set.rejection(limit.name(), keyless).filter(|_| !limit.is_shadow())
                {
                    return Err(rejection);
                }
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn add_checks<'a>(
        &'a self,
        index: u32,
        request: &RequestView<'a>,
        awaited: &Awaited,
        now: Now,
        checks: &mut Checks<'a>,
    ) -> Result<(), Keyless> {
        let selector = &self.set.selectors[index as usize];
        if !awaited.is_empty() {
            selector.check_body(awaited)?;
        }
        let (check, earlier) = self.push_check(index, checks);
        // A key is read and hashed once, however many rules count under it.
        let same_key = |check: &&Check<'_>| self.selector(check).key_id == selector.key_id;
        let keyed = match earlier.iter().find(same_key) {
            Some(other) => {
                check.share_key(other);
                Ok(())
            }
            None => check.read_key(
                #[inline(always)]
                |key| selector.read_key(request, awaited, key),
            ),
        };
        if let Err(keyless) = keyed {
            checks.pop();
            return Err(keyless);
        }
        if self.rules[index as usize].plain_cost.is_none() {
            self.set_terms(request, awaited, now, checks)?;
        }
        if let Some(keys) = selector.more_keys(request, awaited) {
            for key in keys {
                self.add_check_of(index, key, request, awaited, now, checks)?;
            }
        }
        Ok(())
    }

    #[cold]
    pub(super) fn add_check_of<'a>(
        &'a self,
        index: u32,
        key: Key,
        request: &RequestView<'_>,
        awaited: &Awaited,
        now: Now,
        checks: &mut Checks<'a>,
    ) -> Result<(), Keyless> {
        self.push_check(index, checks).0.set_key(key);
        self.set_terms(request, awaited, now, checks)
    }

    /// Adds a check for the rule at `index`, and returns it and the checks before it.
    #[inline(always)]
    fn push_check<'a, 'c>(
        &'a self,
        index: u32,
        checks: &'c mut Checks<'a>,
    ) -> (&'c mut Check<'a>, &'c [Check<'a>]) {
        let (ActiveRule { limit, plain_cost, .. }, count) =
            (&self.rules[index as usize], checks.len());
        if count == checks.capacity() {
            checks.reserve(1);
        }
        // A `push` that cannot grow the list cannot unwind either, and so builds the check in its place.
        assert!(checks.len() < checks.capacity());
        checks.push(Check::blank(Cow::Borrowed(limit), index, plain_cost.unwrap_or(0)));
        let (earlier, new) = checks.split_at_mut(count);
        (&mut new[0], earlier)
    }

    /// Gives the last of `checks` its terms, or removes it if its plan or tenant cannot be read.
    fn set_terms(
        &self,
        request: &RequestView<'_>,
        awaited: &Awaited,
        now: Now,
        checks: &mut Checks<'_>,
    ) -> Result<(), Keyless> {
        let Some(check) = checks.last_mut() else { return Ok(()) };
        let (selector, rule) = (self.selector(check), &self.rules[check.label as usize]);
        let read = selector
            .plan(request, awaited)
            .and_then(|plan| Ok((plan, selector.tenant(request, awaited)?)));
        let Ok((plan, tenant)) = &read else {
            checks.pop();
            return read.map(drop);
        };
        let terms = Terms {
            cost: selector.cost(request, awaited),
            plan: plan.as_ref(),
            tenant: tenant.as_ref(),
            quota: selector.quota(request),
            anchor: selector.anchor(request, awaited),
            priority: rule.has_reserve && self.set.priority(request, awaited),
            cost_may_change: selector.accepts_true_cost,
            max_wait: None,
        };
        check.set_terms(terms, now);
        Ok(())
    }

    /// The header fields for decided checks.
    pub(super) fn fields(&self, checks: &[Check<'_>], now: Now) -> Fields {
        let mut fields = Fields::default();
        self.write_fields(checks, now, &mut fields);
        fields
    }

    pub(super) fn write_fields(&self, checks: &[Check<'_>], now: Now, fields: &mut Fields) {
        fields.write(
            (self.set.families, &self.policies),
            checks,
            #[inline(always)]
            |check| self.rules[check.label as usize].text.as_ref(),
            now,
        )
    }
}
