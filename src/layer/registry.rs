//! What outlives a reload: the rules and settings made in code, and each rule name's state.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use super::active_rules::ActiveRules;
use crate::{
    decision::Responder,
    error::Error,
    extract::source::Extractors,
    key::Keying,
    limiter::{Context, Limit, Limiter, RuleState, Spec},
    rule::{QuotaFns, Rule, Rules, Settings},
};

/// The most states that are kept for rules which are no longer in force.
const MAX_RETIRED: usize = 10_000;

pub(super) struct Registry {
    context: Context,
    extractors: Extractors,
    settings: Settings,
    /// The rules that were added one by one in code, each with its place among the first rules.
    coded: Vec<(usize, Rule)>,
    /// The functions that rules from text inherit.
    quota_fns: QuotaFns,
    /// The layer's rules in force, with their settings.
    pub rules: Rules,
    /// A name has several if its algorithm or its key has changed.
    states: HashMap<Arc<str>, Vec<Arc<RuleState>>>,
    /// The limiters that have been handed out.
    limiters: HashMap<Arc<str>, Limiter>,
    /// The limits of the layer and of its routes.
    in_force: HashMap<Arc<str>, Arc<Limit>>,
    /// The states of removed rules that may still hold keys.
    retired: Vec<Arc<RuleState>>,
}

impl Registry {
    pub(super) fn new(
        context: Context,
        extractors: Extractors,
        settings: Settings,
        coded: Vec<(usize, Rule)>,
    ) -> Self {
        let (quota_fns, rules, states, limiters, in_force, retired) = Default::default();
        Self {
            context,
            extractors,
            settings,
            coded,
            quota_fns,
            rules,
            states,
            limiters,
            in_force,
            retired,
        }
    }

    /// `rules` with what was given in code wherever they leave it out.
    pub(super) fn complete(&self, mut rules: Rules) -> Rules {
        if rules.is_from_text {
            rules.inherit(&self.quota_fns);
        }
        let names: HashSet<_> = rules.iter().map(|rule| rule.name().to_owned()).collect();
        for (place, rule) in self.coded.iter().filter(|(_, rule)| !names.contains(rule.name())) {
            rules.list.insert(rules.list.len().min(*place), rule.clone());
        }
        rules.settings = rules.settings.over(self.settings.clone());
        rules
    }

    /// Notes that `rules` are now in force.
    pub(super) fn keep(&mut self, rules: Rules) {
        // A text may drop a rule and a later one bring it back.
        if !rules.is_from_text || self.quota_fns.len() > MAX_RETIRED {
            self.quota_fns.clear();
        }
        self.quota_fns.extend(rules.quota_fns());
        self.rules = rules;
    }

    /// Builds `rules` on the state that their names have. It changes nothing.
    pub(super) fn build(&self, rules: Rules) -> Result<Arc<ActiveRules>, Error> {
        let limit = |spec: &Spec, keying: Keying| {
            spec.validate_addresses(&keying)?;
            let known = self.states.get(spec.name.as_str()).into_iter().flatten();
            let earlier = known.clone().filter(|state| state.precedes(spec, &keying));
            let earlier: Vec<_> = earlier.collect();
            let state = known.clone().find(|state| state.is_for(spec, &keying)).cloned();
            let new = || Arc::new(RuleState::new(spec, &keying, &self.context));
            let state = state.unwrap_or_else(new);
            Limit::new(spec, keying, &self.context, state, &earlier)
        };
        ActiveRules::new(rules, &self.extractors, self.context.clock.clone(), limit).map(Arc::new)
    }

    /// Puts these limits in force in place of all others.
    pub(super) fn replace<'a>(&mut self, limits: impl Iterator<Item = &'a Arc<Limit>>) {
        let before = std::mem::take(&mut self.in_force);
        before.values().for_each(|limit| limit.deactivate());
        for limit in limits {
            if !before
                .get(limit.name())
                .is_some_and(|before| Arc::ptr_eq(before.state(), limit.state()))
            {
                limit.state().outbox().inspect(|outbox| outbox.resume());
            }
            self.add(limit);
        }
        self.retire();
    }

    /// Puts one more limit in force.
    pub(super) fn add(&mut self, limit: &Arc<Limit>) {
        limit.activate();
        let states = self.states.entry(limit.name().clone()).or_default();
        if !states.iter().any(|state| Arc::ptr_eq(state, limit.state())) {
            states.push(limit.state().clone());
        }
        if let Some(limiter) = self.limiters.get(limit.name()) {
            limiter.replace(limit.clone());
        }
        self.in_force.insert(limit.name().clone(), limit.clone());
    }

    /// Forgets the states that no rule uses, once all in them has expired.
    fn retire(&mut self) {
        let Self { states, limiters, in_force, retired, .. } = self;
        limiters.retain(|name, limiter| in_force.contains_key(name) || limiter.has_clones());
        retired.clear();
        states.retain(|name, states| {
            let current = in_force.get(name).map(|limit| limit.state());
            // A limiter of a removed rule goes on charging its last state.
            let is_held = limiters.contains_key(name) && current.is_none();
            states.retain(|state| {
                if current.is_some_and(|current| Arc::ptr_eq(current, state)) {
                    return true;
                }
                let stays = retired.len() < MAX_RETIRED && (is_held || !state.purge());
                retired.extend(stays.then(|| state.clone()));
                stays
            });
            !states.is_empty()
        });
    }

    /// Frees a little of what has expired under removed rules. Returns whether they hold any more.
    pub(super) fn sweep_step(&mut self, turn: usize) -> bool {
        if let Some(index) = turn.checked_rem(self.retired.len())
            && self.retired[index].sweep_step()
        {
            self.retired.swap_remove(index);
        }
        !self.retired.is_empty()
    }

    pub(super) fn limit(&self, rule: &str) -> Option<Arc<Limit>> {
        self.in_force.get(rule).cloned()
    }

    /// The limits in force, by name.
    pub(super) fn limits(&self) -> Vec<Arc<Limit>> {
        let mut limits: Vec<_> = self.in_force.values().cloned().collect();
        limits.sort_by(|one, other| one.name().cmp(other.name()));
        limits
    }

    /// The states of all rules, removed ones too.
    pub(super) fn states(&self) -> impl Iterator<Item = &Arc<RuleState>> {
        self.states.values().flatten()
    }

    pub(super) fn limiter(&mut self, rule: &str, responder: Responder) -> Option<Limiter> {
        let (name, limit) = self.in_force.get_key_value(rule)?;
        let new = || Limiter::over(limit.clone(), Some(responder));
        Some(self.limiters.entry(name.clone()).or_insert_with(new).clone())
    }
}
