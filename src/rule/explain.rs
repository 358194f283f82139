//! What the rules make of one request, in words, without charging it.

use std::{net::IpAddr, ops::Range, time::SystemTime};

use http::StatusCode;

use super::{
    fit::Fit,
    matcher::{Matcher, Test, distinct},
    reader::Awaited,
    rejection::Rejection,
    rule_set::RuleSet,
    selector::Selector,
};
use crate::{
    algorithm::Anchor,
    extract::{source::AsyncExtractor, view::RequestView},
    key::Key,
    quota::Quota,
};

/// What the rules make of one request.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Explanation {
    /// The client's address, through the trusted proxies.
    pub client: Option<IpAddr>,
    /// Whether the request matches `exempt`, so that no rule applies.
    pub exempt: bool,
    /// Whether the request matches `priority`.
    pub priority: bool,
    /// Every rule, in the order in which they were written.
    pub rules: Vec<RuleExplanation>,
}

/// What one rule makes of a request.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct RuleExplanation {
    /// The rule's name.
    pub name: String,
    /// Whether the rule only counts and reports.
    pub shadow: bool,
    /// What the rule would do.
    pub effect: Effect,
}

/// What a rule would do with a request.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Effect {
    /// The rule applies.
    #[non_exhaustive]
    Charged {
        /// The key. There are several only if the request has the key's cookie with several values.
        keys: Vec<Key>,
        /// The name of the request's plan.
        plan: Option<Key>,
        /// The first key's quota. `None` under `in_flight` and `breaker`.
        quota: Option<Quota>,
        /// What the request costs.
        cost: u64,
        /// The start and end of a fixed window's present period.
        period: Option<Range<SystemTime>>,
        /// Whether the request has an anchor that is no date or time, and so is left out.
        has_unreadable_anchor: bool,
    },
    /// The rule does not apply, for this reason.
    Skipped(String),
    /// The request is answered with this status and message, and no rule is charged.
    Rejected(StatusCode, String),
}

type QuotaAndPeriod = (Option<Quota>, Option<Range<SystemTime>>);

impl RuleSet {
    /// Every look-up that `explain` can need.
    pub(crate) fn all_lookups(&self, request: &RequestView<'_>) -> Vec<AsyncExtractor> {
        let matching = self.selectors.iter().filter(|selector| selector.applies(request));
        let exempt_and_priority = self
            .exempt_and_priority
            .exempt
            .lookups
            .iter()
            .chain(&self.exempt_and_priority.priority.lookups);
        distinct(matching.flat_map(|selector| &selector.awaits).chain(exempt_and_priority))
    }

    /// `rules` has each rule's name, and whether it is a shadow. `quota_of` is given a rule's index, the
    /// key, the plan, what `quota_fn` gave and the anchor.
    pub(crate) fn explain<'a>(
        &self,
        request: &RequestView<'_>,
        awaited: &Awaited,
        rules: impl Iterator<Item = (&'a str, bool)>,
        quota_of: impl Fn(usize, &Key, Option<&Key>, Option<Quota>, Option<Anchor>) -> QuotaAndPeriod,
    ) -> Explanation {
        let exempt = self.exempt_and_priority.exempt.surely_match(request, awaited);
        let effect = |index, name, selector: &Selector| {
            let exemption = exempt.then(|| "the request is exempt".to_owned());
            let is_read = selector.applies(request)
                && !self.exempt_and_priority.exempt.surely_match(request, &[]);
            let body = if is_read { selector.check_body(awaited) } else { Ok(()) };
            if body.is_ok()
                && let Some(reason) = exemption.or_else(|| mismatch(selector, request, awaited))
            {
                return Effect::Skipped(reason);
            }
            let key = body.and_then(|()| selector.key(request, awaited));
            match key.and_then(|key| Ok((key, selector.plan(request, awaited)?))) {
                Ok((key, plan)) => {
                    let anchor = selector.anchor(request, awaited);
                    let (quota, period) = quota_of(
                        index,
                        &key,
                        plan.as_ref(),
                        selector.quota(request),
                        anchor.unwrap_or(None),
                    );
                    Effect::Charged {
                        quota,
                        period,
                        has_unreadable_anchor: anchor.is_err(),
                        keys: [vec![key], selector.more_keys(request, awaited).unwrap_or_default()]
                            .concat(),
                        cost: selector.cost(request, awaited),
                        plan,
                    }
                }
                Err(keyless) => match self.rejection(name, keyless).map(|rejection| *rejection) {
                    Some(Rejection(status, message)) => Effect::Rejected(status, message.into()),
                    None => Effect::Skipped(format!(
                        "the request has no key `{}`, or an extractor skips it",
                        selector.keying.form
                    )),
                },
            }
        };
        let rules =
            rules.zip(&self.selectors).enumerate().map(|(index, ((name, shadow), rule))| {
                RuleExplanation { name: name.into(), shadow, effect: effect(index, name, rule) }
            });
        Explanation {
            client: request.client_ip(),
            exempt,
            priority: self.priority(request, awaited),
            rules: rules.collect(),
        }
    }
}

/// Why the request is not one of the rule's.
fn mismatch(selector: &Selector, request: &RequestView<'_>, awaited: &Awaited) -> Option<String> {
    let first_failure = |matcher: &Matcher| {
        matcher.0.iter().find(|test| test.fit(request, awaited) == Fit::No).map(failure)
    };
    if let Some(reason) = first_failure(&selector.route) {
        Some(reason)
    } else if !selector.when.may_match(request, awaited) {
        let reasons: Vec<_> = selector.when.all().iter().filter_map(first_failure).collect();
        Some(format!("`when`: {}", reasons.join("; ")))
    } else {
        selector
            .except
            .surely_match(request, awaited)
            .then(|| "the request matches `except`".into())
    }
}

fn failure(test: &Test) -> String {
    fn any<'a>(texts: impl Iterator<Item = &'a str>) -> String {
        texts.collect::<Vec<_>>().join(" or ")
    }
    match test {
        Test::Methods(methods) => {
            format!("the method is not {}", any(methods.iter().map(|method| method.as_str())))
        }
        Test::Path(paths) => {
            format!("the path is not {}", any(paths.items.iter().map(|path| path.text())))
        }
        Test::Host(globs) => {
            format!("the host is not {}", any(globs.items.iter().map(|glob| &*glob.text)))
        }
        Test::Ips(_) => "the client's address is not in `ips`".into(),
        Test::Has(reader) => format!("`{}` has no value", reader.written),
        Test::Matches(reader, globs) => {
            format!("`{}` is not {}", reader.written, any(globs.iter().map(|glob| &*glob.text)))
        }
    }
}
