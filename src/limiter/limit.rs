//! A limit, ready to check requests: all that can be worked out beforehand is.

use std::{
    ops::Range,
    sync::Arc,
    time::{Duration, SystemTime},
};

use ahash::HashMap;

use super::{
    context::Context, observe::Reporter, rule_state::RuleState, settings::Registration,
    settings::Spec, wait_queue::WaitQueues,
};
use crate::{
    algorithm::{Anchor, AppliedQuota, Kind, Params},
    clock::{Clock, from_micros, nanos},
    error::Error,
    key::{Key, KeyRef, Keying},
    quota::{MAX_COUNT, Overage, Quota},
    remote::{OnStoreError, Remote, Settings},
    table::{MAX_KEYS, Table},
    telemetry::{self, Counter},
    usage::{Threshold, Thresholds},
};

/// One of the quotas that a limit can apply: its own, a plan's, an override's or one given at run time.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Tier {
    pub quota: Option<Quota>,
    pub params: Params,
    /// What is kept back for priority requests.
    pub(super) reserve: u64,
    pub(super) max_wait: u64,
    pub(super) unlimited: bool,
    /// Whether it is unlimited and not [billed](Params::is_billed), so that it is only checked for a block.
    pub(super) uncounted: bool,
}

/// The order in which limits are charged. Keys that name a client come first, so a refused client
/// takes nothing from a wider rule even for a moment; and the store's limits lie together.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rank {
    NodeClient,
    StoreClient,
    StoreWide,
    NodeWide,
    Shadow,
}

/// What each pass over a request's checks asks of their limits. Each check has a copy.
#[derive(Debug, Clone, Copy)]
pub(super) struct Traits {
    pub rank: Rank,
    pub kind: Kind,
    pub is_shared: bool,
    /// Whether the end of a request has to free its charge, or has to be reported to it.
    pub awaits_end: bool,
    /// Whether metrics or a hook hear of the requests that pass.
    pub reports_passes: bool,
    /// Whether anything is recorded or told once a request runs: it has `history` or `notify_at`, or is in shadow.
    pub meters: bool,
}

#[derive(Debug)]
pub(crate) struct Limit {
    /// `table` and `queues` are those of `state`, kept here to spare each request a pointer.
    pub(super) table: Arc<Table>,
    pub(super) queues: Arc<WaitQueues>,
    /// The tables of the algorithms that the rule had before, which may still hold keys.
    pub(super) earlier_tables: Vec<Arc<Table>>,
    /// The limit's own comes first.
    tiers: Vec<Tier>,
    /// Each plan's and each override's index in `tiers`.
    plans: HashMap<Key, u32>,
    overrides: HashMap<Key, u32>,
    weights: HashMap<Key, u32>,
    pub(super) remote: Option<Remote>,
    pub(super) traits: Traits,
    pub(super) adaptive: bool,
    /// The share that is kept for priority requests.
    pub(super) reserve: f64,
    pub(super) max_wait: u64,
    anchor: Option<Anchor>,
    overage: Option<Overage>,
    pub(super) thresholds: Option<Thresholds>,
    /// Whether the rule has `count` or `settle_from`.
    pub(super) counts_responses: bool,
    pub(super) reporter: Reporter,
    pub(super) state: Arc<RuleState>,
    pub(super) clock: Clock,
    pub(super) keying: Keying,
    max_keys: usize,
    /// Whether a key's quota may change from one request to the next.
    quota_varies: bool,
    registration: Option<Registration>,
}

impl Limit {
    /// Builds the limit without touching `state`, so that a rejected reload changes nothing. A long quota in memory
    /// takes over each key from the `earlier` states, when it next meets that key.
    pub(crate) fn new(
        spec: &Spec,
        keying: Keying,
        context: &Context,
        state: Arc<RuleState>,
        earlier: &[&Arc<RuleState>],
    ) -> Result<Self, Error> {
        let outbox = state.outbox.clone().filter(|_| !spec.is_per_node());
        let params = Params { is_shared: outbox.is_some(), ..spec.validate(&keying)? };
        let params = spec.params_from(params, spec.quota(), None)?;
        let rule = &state.namespace.rule;
        let policy = spec.on_store_error.or(spec.is_long_quota().then_some(OnStoreError::Split));
        let settings =
            Settings { shards: spec.shard_count() as u16, prefetch: spec.prefetch, policy };
        let mut limit = Self {
            table: state.table.clone(),
            queues: state.queues.clone(),
            earlier_tables: earlier.iter().map(|state| state.table.clone()).collect(),
            tiers: Vec::with_capacity(1),
            plans: HashMap::default(),
            overrides: HashMap::default(),
            weights: spec.weights.iter().map(|(plan, weight)| (plan.into(), *weight)).collect(),
            traits: Traits {
                rank: match (outbox.is_some(), keying.wide) {
                    _ if spec.shadow => Rank::Shadow,
                    (false, false) => Rank::NodeClient,
                    (true, false) => Rank::StoreClient,
                    (true, true) => Rank::StoreWide,
                    (false, true) => Rank::NodeWide,
                },
                kind: params.kind,
                is_shared: outbox.is_some(),
                awaits_end: matches!(params.kind, Kind::Slots | Kind::Breaker)
                    || spec.adaptive
                    || params.counts_responses,
                reports_passes: context.observer.hears_of_passes(),
                meters: params.is_metered || spec.shadow && params.kind == Kind::Fixed,
            },
            registration: outbox
                .as_ref()
                .and_then(|outbox| Registration::new(outbox, &state.namespace, spec)),
            remote: outbox.map(|outbox| Remote::new(outbox, rule, settings)),
            adaptive: spec.adaptive,
            reserve: spec.reserve,
            max_wait: nanos(spec.max_wait),
            anchor: spec.anchor()?,
            overage: spec.overage,
            thresholds: (!spec.notify_at.is_empty()).then(|| thresholds(spec, context)),
            counts_responses: spec.counts_responses,
            reporter: Reporter::new(rule, params.kind, spec.reveal_key, context.observer.clone()),
            clock: context.clock.clone(),
            max_keys: spec.max_keys.unwrap_or(MAX_KEYS),
            quota_varies: spec.quota_varies || spec.adaptive || !spec.plans.is_empty(),
            keying,
            state,
        };
        limit.tiers.push(limit.tier(spec.quota(), params));
        let mut known = HashMap::default();
        for (name, quota) in &spec.plans {
            let tier = limit.add_tier(spec, *quota, "plans", &mut known)?;
            limit.plans.insert(name.into(), tier);
        }
        for (key, quota) in &spec.overrides {
            let tier = limit.add_tier(spec, *quota, "overrides", &mut known)?;
            let keys = limit.keying.keys_for(key.clone()).unwrap_or_default();
            limit.overrides.extend(keys.into_iter().map(|key| (key, tier)));
        }
        Ok(limit)
    }

    /// Whether a check that brings nothing but this cost needs its [terms](super::Check::set_terms) worked out.
    pub(crate) fn needs_terms(&self, cost: u64) -> bool {
        let [Tier { reserve: 0, max_wait: 0, unlimited: false, params, .. }] = self.tiers[..]
        else {
            return true;
        };
        self.adaptive
            || params.overage > 0
            || !params.may_pass(cost)
            || !self.earlier_tables.is_empty()
    }

    pub(super) fn weight_of(&self, plan: Option<&Key>) -> u32 {
        plan.and_then(|plan| self.weights.get(plan)).copied().unwrap_or(1)
    }

    /// The index of the tier for `quota`, which is added unless it is `known`.
    fn add_tier(
        &mut self,
        spec: &Spec,
        quota: Quota,
        field: &str,
        known: &mut HashMap<Quota, u32>,
    ) -> Result<u32, Error> {
        if let Some(&index) = known.get(&quota) {
            return Ok(index);
        }
        let params = spec.params_from(self.tiers[0].params, Some(quota), Some(field))?;
        self.tiers.push(self.tier(Some(spec.tier_quota(quota, params.kind)), params));
        Ok(*known.entry(quota).or_insert(self.tiers.len() as u32 - 1))
    }

    fn tier(&self, quota: Option<Quota>, params: Params) -> Tier {
        let unlimited = quota.is_some_and(|quota| quota.is_unlimited());
        let billed =
            self.tiers.first().map(|own| own.params).filter(|own| unlimited && own.is_billed());
        let reserve =
            if unlimited { 0 } else { (params.burst as f64 * self.reserve).round() as u64 };
        let inherited = self.overage.filter(|_| params.burst > 0 || self.tiers.is_empty());
        let params = match (billed, quota.and_then(|quota| quota.own_overage()).or(inherited)) {
            (Some(own), _) => Params { burst: MAX_COUNT, overage: 0, ..own },
            (None, Some(Overage(overage))) if params.kind == Kind::Fixed && !unlimited => {
                params.with_overage(overage)
            }
            _ => params,
        };
        Tier {
            unlimited,
            uncounted: unlimited && billed.is_none(),
            quota: quota.filter(|quota| quota.slots().is_none()),
            params: self.anchor.map_or(params, |anchor| params.anchored(anchor)),
            reserve: reserve.min(params.burst.saturating_sub(1)),
            // A leaky bucket's burst is the length of its queue.
            max_wait: match (params.kind, self.max_wait) {
                (Kind::Leaky, 0) => params.refill(params.burst),
                (Kind::Leaky, max_wait) => params.refill(params.burst).min(max_wait),
                (_, max_wait) => max_wait,
            },
        }
    }

    /// The tier for a quota that is given at run time. One that this limit cannot count is logged, and
    /// gives `None`.
    fn tier_of(&self, quota: Quota) -> Option<Tier> {
        let own = &self.tiers[0];
        let quota = match own.quota {
            Some(own_quota) if own.params.kind.is_bucket() => quota.inheriting_burst(own_quota),
            _ => quota,
        };
        let params = own.params.with_quota(quota);
        let params = params.inspect_err(|(_, problem)| {
            self.reporter.unusable_quota(quota, problem, self.clock.now())
        });
        Some(self.tier(Some(quota), params.ok()?))
    }

    /// Puts this limit's settings in force on the state that it took over.
    pub(crate) fn activate(&self) {
        self.table.configure(self.max_keys, !self.quota_varies);
        if let Some(remote) = &self.remote {
            remote.activate(
                self.tiers[0].params,
                self.max_keys,
                self.reporter.reveal_key,
                self.keying.form == "global",
                self.thresholds.clone(),
            );
        }
        self.registration.iter().for_each(Registration::announce);
    }

    /// Undoes what this limit asks of its store, once a reload has replaced or removed it.
    pub(crate) fn deactivate(&self) {
        self.remote.iter().for_each(Remote::deactivate);
        self.registration.iter().for_each(Registration::withdraw);
    }

    pub(crate) fn name(&self) -> &Arc<str> {
        &self.state.namespace.rule
    }

    pub(crate) fn state(&self) -> &Arc<RuleState> {
        &self.state
    }

    #[inline]
    pub(crate) fn tiers(&self) -> &[Tier] {
        &self.tiers
    }

    #[inline]
    pub(crate) fn is_shadow(&self) -> bool {
        self.traits.rank == Rank::Shadow
    }

    /// The tier that holds for `key`: its override's, the one of a `quota` that is given at run time, its
    /// plan's, or the limit's own. It is an index into [`tiers`](Self::tiers), unless it is made just now.
    #[inline(always)]
    pub(super) fn tier_for(
        &self,
        key: &KeyRef<'_>,
        plan: Option<&Key>,
        quota: Option<Quota>,
    ) -> (u32, Option<Box<Tier>>) {
        if self.tiers.len() == 1 && quota.is_none() {
            return (0, None);
        }
        if !self.overrides.is_empty()
            && let Some(&index) = self.overrides.get(&key.get())
        {
            return (index, None);
        }
        match quota.and_then(|quota| self.tier_of(quota)) {
            Some(tier) => (0, Some(Box::new(tier))),
            None => (plan.and_then(|plan| self.plans.get(plan)).copied().unwrap_or(0), None),
        }
    }

    /// The quota that a store has recorded for periods of this `width`.
    pub(super) fn recorded_quota(&self, width: u64, applied: AppliedQuota) -> Quota {
        let is_it = |tier: &&Tier| {
            let Params { burst, overage, .. } = tier.params;
            (tier.params.width(), burst, overage) == (width, applied.burst, applied.overage)
        };
        let limit = applied.burst - applied.overage;
        self.tiers.iter().find(is_it).and_then(|tier| tier.quota).unwrap_or_else(|| match limit {
            MAX_COUNT => Quota::unlimited(),
            _ => {
                let quota = Quota::recorded(limit, Duration::from_micros(width), applied.months());
                if applied.overage > 0 || self.overage.is_some() {
                    quota.overage(applied.overage)
                } else {
                    quota
                }
            }
        })
    }

    /// The quota that holds for `key`, and the start and end of its period if that is a fixed window.
    pub(crate) fn quota_and_period(
        &self,
        key: &Key,
        plan: Option<&Key>,
        quota: Option<Quota>,
        anchor: Option<Anchor>,
    ) -> (Option<Quota>, Option<Range<SystemTime>>) {
        let (index, given) = self.tier_for(&KeyRef::Owned(key.clone()), plan, quota);
        let Tier { quota, params, unlimited, .. } =
            given.map_or(self.tiers[index as usize], |tier| *tier);
        let period = (params.kind == Kind::Fixed && !unlimited).then(|| {
            let params = anchor.map_or(params, |anchor| params.anchored(anchor));
            let [start, end] = params.window_at(self.clock.read().wall / 1_000).map(from_micros);
            start..end
        });
        (quota, period)
    }
}

fn thresholds(spec: &Spec, context: &Context) -> Thresholds {
    let hook = context.on_threshold.0.clone();
    let tell = move |threshold: &Threshold| {
        let share = threshold.share.to_string().into();
        Counter::new(telemetry::THRESHOLDS, &[("rule", &threshold.rule), ("share", &share)])
            .count(1);
        hook.iter().for_each(|hook| hook(threshold));
    };
    Thresholds { shares: spec.shares(), tell: Arc::new(tell) }
}
