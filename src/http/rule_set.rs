//! The rules in force: from a request to its checks, and from decided checks to what the client sees.

use std::{
    borrow::Cow,
    sync::{Arc, OnceLock, atomic::AtomicBool},
};

use bytes::Bytes;
use http::{Request, Response, request::Parts};
use smallvec::SmallVec;

use super::{
    address::Resolver,
    count::Count,
    extract::Extracted,
    fields::{Fields, Headers, Labels},
    grpc,
    matcher::Matchers,
    path_index::PathIndex,
    refusal::{self, OnRefusal, Rejection},
    rules::{Checked, Rules},
    selector::{self, Keyless, Selector},
    source::{AsyncExtractor, Extractors},
    view::RequestView,
};
use crate::{
    algorithm::Kind,
    clock::Clock,
    decision::Reason,
    error::Error,
    limiter::{Check, Checks, Keying, Limit, Spec, verdict::Denial},
};

struct Active {
    selector: Selector,
    limit: Arc<Limit>,
    /// `None` for a rule that clients are not told of.
    labels: Option<Labels>,
    reserves: bool,
    /// The usual body of a refusal by this rule alone.
    problem: OnceLock<Bytes>,
}

pub(crate) struct RuleSet {
    rules: Vec<Active>,
    /// The rules that have no path.
    everywhere: Vec<u32>,
    /// Each pattern of the others, as its rule and its place in that rule.
    by_path: Option<PathIndex<(u32, u32)>>,
    exempt: Matchers,
    priority: Matchers,
    resolver: Resolver,
    headers: Headers,
    clock: Clock,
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

    pub(crate) fn view_parts<'a>(&'a self, parts: &'a Parts) -> RequestView<'a> {
        RequestView::of_parts(parts, &self.resolver)
    }

    /// Adds a check for each rule that applies, in the order of the rules.
    #[inline]
    pub(crate) fn collect<'a>(
        &'a self,
        request: &RequestView<'_>,
        mut pass: Pass<'_>,
        checks: &mut Checks<'a>,
    ) -> Result<(), Box<Rejection>> {
        if self.exempt.matches(request) {
            return Ok(());
        }
        let matching;
        let indices = match &self.by_path {
            None => &self.everywhere[..],
            Some(by_path) => {
                matching = self.matching(by_path, request);
                &matching[..]
            }
        };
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
                let tier = limit.tier_for(&key, selector.plan(request, awaited)?.as_ref());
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
            let rejection = match found {
                Ok(()) | Err(Keyless::Skip) => continue,
                Err(Keyless::NoAddress) => {
                    selector::no_address(limit.name(), &self.said_no_address)
                }
                Err(Keyless::Rejected(rejection)) => rejection,
            };
            if !limit.is_shadow() {
                return Err(rejection);
            }
        }
        Ok(())
    }

    fn matching(
        &self,
        by_path: &PathIndex<(u32, u32)>,
        request: &RequestView<'_>,
    ) -> SmallVec<[u32; 8]> {
        let paths @ (raw, normal) = request.paths();
        let mut matching = SmallVec::from_slice(&self.everywhere);
        let mut consider = |(rule, place): (u32, u32)| {
            if self.rules[rule as usize].selector.patterns[place as usize].limits(paths) {
                matching.push(rule);
            }
        };
        by_path.find(raw, &mut consider);
        if !std::ptr::eq(raw, normal) {
            by_path.find(normal, &mut consider);
        }
        matching.sort_unstable();
        matching.dedup();
        matching
    }

    #[inline]
    fn rule_of(&self, check: &Check<'_>) -> &Active {
        &self.rules[check.label as usize]
    }

    /// The responses that the check's rule counts, if not all.
    #[inline]
    pub(crate) fn count(&self, check: &Check<'_>) -> Option<&Arc<Count>> {
        self.rule_of(check).selector.count.as_ref()
    }

    #[inline]
    pub(crate) fn fields(&self, checks: &[Check<'_>]) -> Fields {
        let shown =
            checks.iter().filter_map(|check| Some((self.rule_of(check).labels.as_ref()?, check)));
        Fields::new(self.headers, &self.clock, shown)
    }

    pub(crate) fn refuse(
        &self,
        request: &RequestView<'_>,
        checks: &[Check<'_>],
        denial: Denial,
        callback: Option<&OnRefusal>,
    ) -> Response<Bytes> {
        let Denial { reason, wait } = denial;
        let refusing =
            || checks.iter().filter(|check| check.refuses()).map(|check| self.rule_of(check));
        let is_grpc = grpc::is_grpc(request.headers());
        let canned =
            refusing().find_map(|rule| rule.selector.response.as_ref()).filter(|_| !is_grpc);
        let mut response = match (canned, callback) {
            (Some(canned), _) => canned.response(reason),
            (_, Some(callback)) => callback.0(&denial.refusal(checks), request),
            _ if is_grpc => grpc::refusal(request.headers(), reason, refusal::title(reason), wait),
            _ => {
                let problem =
                    || refusal::problem(reason, refusing().map(|rule| &**rule.limit.name()));
                let mut rules = refusing();
                let alone = rules.next().filter(|_| rules.next().is_none());
                let usual =
                    alone.filter(|_| reason != Reason::Impossible && !reason.is_unavailable());
                refusal::with_problem(
                    reason,
                    usual.map_or_else(problem, |rule| rule.problem.get_or_init(problem).clone()),
                )
            }
        };
        refusal::add_retry_after(response.headers_mut(), wait);
        self.fields(checks).add_to(response.headers_mut());
        response
    }
}
