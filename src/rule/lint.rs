//! Finds rules that can be built, but do not limit what their author meant them to.

use std::fmt;

use super::{
    collection::Rules,
    cost::CostReader,
    definition::Rule,
    matcher::{Matcher, Test},
    rule_set::RuleSet,
    selector::Selector,
};
use crate::extract::source::Source;

/// A likely mistake in a rule, from [`Rules::lint`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Lint {
    /// The rule's name.
    pub rule: String,
    /// The kind of mistake.
    pub kind: LintKind,
    /// What is wrong, and how to fix it.
    pub message: String,
}

/// The kind of a [`Lint`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LintKind {
    /// No request can match the rule.
    NeverMatches,
    /// A client can invent the rule's key, and no rule on `ip` limits the same requests.
    InventedKey,
    /// A client can choose its own cost, or leave it out and be charged 1.
    InventedCost,
}

impl fmt::Display for Lint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rule {:?}: {}", self.rule, self.message)
    }
}

impl Rules {
    /// Finds rules that can never match, keys that a client can invent with no `ip` rule beside them, and
    /// costs that a client can choose.
    /// It reports only what it can prove, and nothing for rules that cannot be built.
    ///
    /// ```
    /// use tower_quota::{LintKind, Quota, Rule, Rules, extract};
    ///
    /// let by_token = Rule::new("api", Quota::per_hour(1_000)).key(extract::bearer());
    /// let rules = Rules::new().rule(by_token);
    /// assert_eq!(rules.lint()[0].kind, LintKind::InventedKey);
    /// assert!(rules.rule(Rule::new("per-ip", Quota::per_second(50))).lint().is_empty());
    /// ```
    pub fn lint(&self) -> Vec<Lint> {
        let Ok(set) = RuleSet::check(self, None) else { return Vec::new() };
        let rules = || self.iter().zip(&set.selectors);
        let by_address: Vec<_> = rules()
            .filter(|(rule, selector)| {
                rule.quota().is_some() && !rule.is_shadow() && is_by_address(selector)
            })
            .collect();
        let lint = |(rule, selector): (&Rule, &Selector)| {
            let exempt = set.exempt_and_priority.exempt.all();
            let live: Vec<_> = cases(selector)
                .filter(|case| is_possible(case) && !is_within(case, selector.except.all()))
                .collect();
            let (kind, message) = if live.iter().all(|case| is_within(case, exempt)) {
                let reason = match (cases(selector).any(|case| is_possible(&case)), live.len()) {
                    (false, _) => "no request meets all of its `path`, `methods` and `when`",
                    (true, 0) => "its `except` covers all of its requests",
                    (true, _) => "`exempt` covers all of its requests",
                };
                (LintKind::NeverMatches, format!("it can never match: {reason}"))
            } else {
                let invented = selector.key.parts.iter().find(|p| p.source.can_be_invented())?;
                if by_address.iter().any(|(_, guard)| live.iter().any(|c| may_apply(guard, c))) {
                    return None;
                }
                let message = format!(
                    "a client can invent `{}` and get a fresh quota each time; add a rule with \
                     key = \"ip\" for the same requests",
                    invented.written
                );
                (LintKind::InventedKey, message)
            };
            Some(Lint { rule: rule.name().into(), kind, message })
        };
        rules().flat_map(|rule| [lint(rule), invented_cost(rule)]).flatten().collect()
    }
}

fn invented_cost((rule, selector): (&Rule, &Selector)) -> Option<Lint> {
    let CostReader::Source(reader) = &selector.cost else { return None };
    let message = format!(
        "a client can choose its cost `{}`, and a request without it costs 1; have the handler refuse a request \
         whose work is more than that says, or take the cost from an extractor",
        reader.written
    );
    (reader.source.can_be_invented() && rule.settle_from.is_none()).then(|| Lint {
        rule: rule.name().into(),
        kind: LintKind::InventedCost,
        message,
    })
}

/// Whether the rule's key has the address, and nothing that a client can invent.
fn is_by_address(selector: &Selector) -> bool {
    let sources = || selector.key.parts.iter().map(|part| &part.source);
    sources().any(|source| matches!(source, Source::Ip))
        && !sources().any(|source| source.can_be_invented() || matches!(source, Source::Path))
}

/// The tests that a request passes, for each way in which it can match the rule.
fn cases(selector: &Selector) -> impl Iterator<Item = Vec<&Test>> {
    let when = selector.when.all();
    let tables = when.iter().map(|table| &*table.0).chain(when.is_empty().then_some(&[][..]));
    tables.map(|tests| selector.route.0.iter().chain(tests).collect())
}

fn is_possible(case: &[&Test]) -> bool {
    case.iter().all(|one| case.iter().all(|other| !excludes(one, other)))
}

/// Whether each request of the case matches one of `tables`.
fn is_within(case: &[&Test], tables: &[Matcher]) -> bool {
    let holds = |test| is_universal(test) || case.iter().any(|known| implies(known, test));
    tables.iter().any(|table| table.0.iter().all(holds))
}

/// Whether the rule may apply to a request of the case.
fn may_apply(selector: &Selector, case: &[&Test]) -> bool {
    cases(selector)
        .map(|own| [&own, case].concat())
        .any(|both| is_possible(&both) && !is_within(&both, selector.except.all()))
}

fn is_universal(test: &Test) -> bool {
    let Test::Path(paths) = test else { return false };
    let has = |start: &str| paths.items.iter().any(|path| path.text().starts_with(start));
    has("/{*") && paths.items.iter().any(|path| path.text() == "/")
}

/// Whether it is known that no request passes both tests.
fn excludes(one: &Test, other: &Test) -> bool {
    match (one, other) {
        (Test::Ips(ranges), _) => ranges.is_empty(),
        _ if std::ptr::eq(one, other) => false,
        (Test::Methods(one), Test::Methods(other)) => !one.iter().any(|m| other.contains(m)),
        (Test::Path(one), Test::Path(other)) => {
            one.items.iter().all(|a| other.items.iter().all(|b| a.is_disjoint(b)))
        }
        (Test::Host(one), Test::Host(other)) => one.items.iter().all(|a| {
            !a.text.contains(['*', '?']) && !other.items.iter().any(|b| b.matches(&a.text))
        }),
        _ => false,
    }
}

/// Whether it is known that each request which passes `known` passes `test`.
fn implies(known: &Test, test: &Test) -> bool {
    match (known, test) {
        (Test::Methods(known), Test::Methods(test)) => known.iter().all(|m| test.contains(m)),
        (Test::Path(known), Test::Path(test)) => {
            known.items.iter().all(|path| test.items.iter().any(|wider| wider.covers(path)))
        }
        (Test::Host(known), Test::Host(test)) => {
            known.items.iter().all(|host| test.items.iter().any(|wider| wider.covers(host)))
        }
        (Test::Ips(known), Test::Ips(test)) => test.contains_all(known),
        (Test::Has(known) | Test::Matches(known, _), Test::Has(test)) => {
            known.identity() == test.identity()
        }
        (Test::Matches(known, globs), Test::Matches(test, wider)) => {
            known.identity() == test.identity()
                && globs.iter().all(|glob| wider.iter().any(|wider| wider.covers(glob)))
        }
        _ => false,
    }
}
