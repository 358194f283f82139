//! Rules and what they match, keys, the client's address, and a verdict as HTTP or gRPC.

mod address;
mod alone;
mod count;
pub mod extract;
mod fields;
mod forwarded;
mod grpc;
mod matcher;
mod path;
mod path_index;
mod plain;
mod read;
mod refusal;
mod reply;
mod respond;
mod rule;
mod rule_set;
mod rules;
mod selector;
mod source;
mod view;

pub use self::{
    address::TrustedProxies,
    count::Counted,
    extract::{Extracted, KeyExtractor},
    fields::Headers,
    matcher::Match,
    reply::Reply,
    rule::{OnMissingKey, Rule},
    rules::Rules,
    source::{IntoKeySource, KeySource},
    view::RequestView,
};
pub(crate) use self::{
    alone::{Gets, Sole, Stop},
    count::{Count, Ending},
    fields::Fields,
    plain::PlainRules,
    refusal::OnRefusal,
    rule_set::{Pass, RuleSet, Selection},
    rules::{Settings, settings_setters},
    source::{AsyncExtractor, Extractors},
};
