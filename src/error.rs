//! What can go wrong while limits are set up. Serving a request never returns these.

use std::fmt::Display;

/// A rule, a setting or a store that cannot work. The message names the cause.
///
/// ```
/// use tower_quota::{Quota, RateLimitLayer, Rule};
///
/// let rule = Rule::new("api", Quota::per_second(5).burst(0));
/// let error = RateLimitLayer::builder().rule(rule).build().unwrap_err();
/// assert!(error.to_string().starts_with("rule \"api\", field `burst`:"));
/// ```
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// One field of one rule is wrong.
    #[error("rule {rule:?}, field `{field}`: {problem}")]
    Rule {
        /// The rule's name.
        rule: String,
        /// The field, as the rules file spells it.
        field: String,
        /// What is wrong with it.
        problem: String,
    },
    /// A setting that belongs to no rule is wrong.
    #[error("`{field}`: {problem}")]
    Setting {
        /// The setting, as the rules file or the builder spells it.
        field: String,
        /// What is wrong with it.
        problem: String,
    },
    /// A text could not be read or understood.
    #[error("{0}")]
    Text(String),
}

impl Error {
    pub(crate) fn rule(rule: &str, field: &str, problem: impl Display) -> Self {
        Self::Rule { rule: rule.into(), field: field.into(), problem: problem.to_string() }
    }

    pub(crate) fn setting(field: &str, problem: impl Display) -> Self {
        Self::Setting { field: field.into(), problem: problem.to_string() }
    }
}
