//! Rules: how they are written and checked, and which requests they match.
//!
//! `Rules`, `Rule`, `Match` and `Cost` are what the user writes. Checking them gives a `RuleSet`, a
//! `Selector`, a `Matcher` and a `CostReader`, which is what requests go through.

mod collection;
mod condition;
mod cost;
mod count;
mod definition;
mod explain;
mod fit;
mod glob;
mod headers;
mod index;
mod key_reader;
mod lint;
mod matcher;
mod pattern;
mod quota_fn;
mod reader;
mod rejection;
mod reply;
mod rule_set;
mod selector;

pub use self::{
    collection::Rules,
    condition::Match,
    cost::Cost,
    count::Counted,
    definition::{OnMissingKey, Rule},
    explain::{Effect, Explanation, RuleExplanation},
    headers::{HeaderFamilies, Headers},
    lint::{Lint, LintKind},
    reply::Reply,
};
pub(crate) use self::{
    collection::{Settings, settings_setters},
    cost::parse_cost,
    count::{Ending, GRPC_STATUS, is_grpc},
    quota_fn::QuotaFns,
    reader::Awaited,
    rejection::{Keyless, Rejection},
    reply::Canned,
    rule_set::{RuleSet, Selection},
    selector::Selector,
};
