//! The shortest way, for the layer of three lines: one plain rule for every request, by address or for
//! all. There is then nothing to select, and the key never leaves the registers.

use std::sync::Arc;

use bytes::Bytes;
use http::{Request, Response};

use super::{
    alone::{Gets, Sole},
    fields::Fields,
    rule_set::RuleSet,
};
use crate::{
    key::{Form, Key},
    limiter::verdict::Denial,
};

pub(crate) struct PlainRules {
    rules: Arc<RuleSet>,
    by_address: bool,
}

impl PlainRules {
    pub(crate) fn of(rules: &Arc<RuleSet>) -> Option<Self> {
        let [rule] = &rules.rules[..] else { return None };
        let plain = rule.decides_alone && rule.limit.is_plain() && rules.exempt.is_empty();
        let by_address = rule.selector.is_by_address();
        (plain && rule.selector.is_plain()).then(|| Self { rules: rules.clone(), by_address })
    }

    /// Charges the request. `None`, with nothing done, if it has to go a longer way.
    #[inline(always)]
    pub(crate) fn decide<B>(&self, request: &Request<B>) -> Option<(Gets, Option<Denial>)> {
        let (rules, rule) = (&*self.rules, self.rules.rules.first()?);
        let client = match self.by_address {
            true => Some(rules.resolver.client(request.headers(), request.extensions())?),
            false => None,
        };
        let (taken, held) =
            rule.limit.take_plain(move || Key(client.map_or(Form::Global, Form::Address)))?;
        Some((Gets { fields: Sole(rules, rule).fields(0, &taken), held }, taken.denial()))
    }

    #[inline(never)]
    pub(crate) fn refuse<B>(
        &self,
        request: &Request<B>,
        denial: Denial,
        fields: Fields,
    ) -> Response<Bytes> {
        Sole(&self.rules, &self.rules.rules[0]).refuse(&self.rules.view(request), denial, fields)
    }
}
