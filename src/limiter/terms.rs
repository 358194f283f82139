//! Works out a check's quota, cost and deadline from what its request asks.

use std::{borrow::Cow, sync::Arc};

use super::{
    check::{Check, Status},
    limit::{Limit, Tier},
    lines::Tenant,
};
use crate::{
    algorithm::{Anchor, Kind, NotAnAnchor, Params},
    clock::Now,
    decision::Reason,
    key::Key,
    quota::Quota,
    table::Id,
};

/// What a request asks of a limit, beside its key.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Terms<'a> {
    pub cost: u64,
    pub plan: Option<&'a Key>,
    /// Whose turn it takes when it waits.
    pub tenant: Option<&'a Key>,
    pub quota: Option<Quota>,
    pub anchor: Result<Option<Anchor>, NotAnAnchor>,
    /// Whether it may use the reserve.
    pub priority: bool,
    /// Whether the caller can change its cost afterwards.
    pub cost_may_change: bool,
    /// How long it would wait, in place of the limit's `max_wait`.
    pub max_wait: Option<u64>,
}

impl Check<'_> {
    #[inline(always)]
    pub(crate) fn new(limit: Arc<Limit>, key: Key, terms: Terms<'_>, now: Now) -> Self {
        let mut check = Self::blank(Cow::Owned(limit), 0, terms.cost);
        check.set_key(key);
        check.set_terms(terms, now);
        check
    }

    /// Works out the quota and the cost, once the key is known.
    pub(crate) fn set_terms(&mut self, terms: Terms<'_>, now: Now) {
        let given;
        (self.tier, given) = self.limit.tier_for(&self.key, terms.plan, terms.quota);
        if let Some(tier) = given {
            let extra = self.extra.get_or_insert_default();
            (extra.params, extra.tier) = (Some(tier.params), Some(tier));
        }
        let &Tier {
            reserve, max_wait, unlimited, uncounted, params: Params { overage, .. }, ..
        } = self.tier();
        (self.uncounted, self.has_overage) = (uncounted, overage > 0);
        let max_wait = terms.max_wait.unwrap_or(max_wait);
        self.cost = if matches!(self.kind(), Kind::Slots | Kind::Breaker) { 1 } else { terms.cost };
        (self.need, self.priority, self.unlimited) = (self.cost, terms.priority, unlimited);
        let anchor = terms.anchor.unwrap_or_else(|problem| {
            self.limit.reporter.unreadable_anchor(problem, now.monotonic);
            None
        });
        if max_wait | reserve != 0 || uncounted || anchor.is_some() || self.limit.adaptive {
            self.adjust(anchor, reserve, max_wait, now);
        } else if !self.params().may_pass(self.cost) {
            self.status = Status::Refused(Reason::Impossible);
        }
        if let Some(tenant) = terms.tenant {
            let tenant = Tenant { id: Id::of(tenant), weight: self.limit.weight_of(terms.plan) };
            self.extra.get_or_insert_default().tenant = Some(tenant);
        }
        if terms.cost_may_change && self.limit.thresholds.is_some() {
            self.set_params(Params { counts_responses: true, ..*self.params() });
            self.traits.awaits_end = true;
        }
        if !self.limit.earlier_tables.is_empty() {
            self.take_over_key(now);
        }
    }

    /// Brings in what a long quota's key has used under the algorithms that its rule had before.
    #[cold]
    fn take_over_key(&self, now: Now) {
        let (limit, params) = (self.limit(), self.params());
        for earlier in
            limit.earlier_tables.iter().filter(|table| params.is_long() && !table.is_empty())
        {
            limit.table.take_over(earlier, self.id, params, now);
        }
    }

    /// Applies the terms that most requests do not have.
    #[inline(never)]
    fn adjust(&mut self, anchor: Option<Anchor>, reserve: u64, mut max_wait: u64, now: Now) {
        if self.uncounted {
            (self.cost, self.need) = (0, 0);
            self.extra.iter_mut().for_each(|extra| extra.params = None);
        }
        if let Some(anchor) = anchor {
            self.set_params(self.params().anchored(anchor));
        }
        if self.uncounted {
            return;
        }
        match self.kind() {
            _ if self.priority || reserve == 0 => {}
            // What a leaky bucket keeps back is the end of its queue.
            Kind::Leaky => max_wait = (max_wait as f64 * (1.0 - self.limit.reserve)) as u64,
            _ => self.need = self.cost.saturating_add(reserve),
        }
        if max_wait > 0 && self.kind() != Kind::Breaker {
            self.deadline = now.monotonic.saturating_add(max_wait);
        }
        let share = if self.limit.adaptive { self.limit.state.adaptive.share() } else { 1.0 };
        if !self.params().may_pass(self.need) {
            self.status = Status::Refused(Reason::Impossible);
        } else if share < 1.0 && self.params().can_hold(self.need) {
            let part = |whole: u64| (whole as f64 * share).round() as u64;
            self.need = self.cost + part(self.need - self.cost);
            let params = self.params();
            self.set_params(params.scaled(share, part(params.burst).max(self.need).max(1)));
            self.lowered = true;
        }
    }

    fn set_params(&mut self, params: Params) {
        self.extra.get_or_insert_default().params = Some(params);
    }
}
