//! A limit, ready to check requests: all that can be worked out beforehand is.

use std::sync::Arc;

use ahash::HashMap;

use super::{
    context::Context,
    gate::Gate,
    line::Lines,
    observer::Reporter,
    remote::Remote,
    spec::{Keying, Spec},
};
use crate::{
    algorithm::{Kind, Pace},
    clock::{Clock, nanos},
    error::Error,
    key::Key,
    quota::Quota,
    store::{
        Space,
        local::{MAX_KEYS, Plain, Table},
    },
};

/// The part of a limit that outlives a reload.
#[derive(Debug)]
pub(crate) struct Standing {
    pub(super) space: Arc<Space>,
    pub(super) table: Arc<Table>,
    pub(super) lines: Lines,
    pub(super) gate: Gate,
}

impl Standing {
    pub(crate) fn new(spec: &Spec, keying: &Keying, context: &Context) -> Self {
        let space = Arc::new(Space::new(&spec.name, spec.kind(), &keying.form));
        Self {
            table: Arc::new(Table::new(&space.rule, space.kind, context.clock.clone())),
            lines: Lines::default(),
            gate: Gate::new(&space.rule, context),
            space,
        }
    }

    /// Whether it is the state of such a limit, as opposed to one that only has its name.
    pub(crate) fn is_for(&self, spec: &Spec, keying: &Keying) -> bool {
        self.space.kind == spec.kind() && self.space.keyed_by == keying.form
    }

    /// Drops what has expired, and says whether nothing is left.
    pub(crate) fn purge(&self) -> bool {
        self.table.purge()
    }
}

/// One of the quotas that a limit can apply: its own, a plan's or an override's.
#[derive(Debug)]
pub(crate) struct Tier {
    pub quota: Option<Quota>,
    pub pace: Pace,
    pub(super) plain: Option<Plain>,
    /// What is kept back for priority requests.
    pub(super) reserve: u32,
    pub(super) patience: u64,
    pub(super) unlimited: bool,
}

/// The order in which limits are charged. Keys that name a client come first, so a refused client
/// takes nothing from a wider rule even for a moment; and the store's limits lie together.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Rank {
    NodeClient,
    StoreClient,
    StoreWide,
    NodeWide,
    Shadow,
}

#[derive(Debug)]
pub(crate) struct Limit {
    pub(super) table: Arc<Table>,
    /// The limit's own comes first.
    tiers: Box<[Tier]>,
    plans: HashMap<Key, u32>,
    overrides: HashMap<Key, u32>,
    pub(super) remote: Option<Remote>,
    pub(super) rank: Rank,
    pub(super) adaptive: bool,
    pub(super) reserve: f64,
    pub(super) reporter: Reporter,
    pub(super) standing: Arc<Standing>,
    pub(super) clock: Clock,
    pub(super) keying: Keying,
    max_keys: usize,
}

impl Limit {
    /// Builds the limit without touching `standing`, so that a rejected reload changes nothing.
    pub(crate) fn new(
        spec: &Spec,
        keying: Keying,
        context: &Context,
        standing: Arc<Standing>,
    ) -> Result<Self, Error> {
        let pace = spec.validate(&keying)?;
        let store = context.store.clone().filter(|_| !spec.is_per_node());
        if pace.kind == Kind::Slots && store.is_some() && !spec.max_wait.is_zero() {
            return Err(spec.error(
                "max_wait",
                "a shared `in_flight` cannot queue; set its `scope` to `node`",
            ));
        }
        let mut tiers = vec![Tier::new(spec, spec.quota(), pace)];
        let mut known = HashMap::default();
        let mut tier_of = |quota: Quota, field| -> Result<u32, Error> {
            if let Some(&index) = known.get(&quota) {
                return Ok(index);
            }
            tiers.push(Tier::new(spec, Some(quota), spec.pace(Some(quota), Some(field))?));
            Ok(*known.entry(quota).or_insert(tiers.len() as u32 - 1))
        };
        let plans =
            spec.plans.iter().map(|(name, quota)| Ok((name.into(), tier_of(*quota, "plans")?)));
        let plans = plans.collect::<Result<_, Error>>()?;
        let overrides = spec.overrides.iter();
        let overrides = overrides
            .map(|(key, quota)| Ok((keying.regroup(key.clone()), tier_of(*quota, "overrides")?)));
        let overrides = overrides.collect::<Result<_, Error>>()?;
        Ok(Self {
            table: standing.table.clone(),
            tiers: tiers.into(),
            plans,
            overrides,
            rank: match (store.is_some(), keying.wide) {
                _ if spec.shadow => Rank::Shadow,
                (false, false) => Rank::NodeClient,
                (true, false) => Rank::StoreClient,
                (true, true) => Rank::StoreWide,
                (false, true) => Rank::NodeWide,
            },
            remote: store.map(|store| Remote::new(store, spec, &standing)),
            adaptive: spec.adaptive,
            reserve: spec.reserve,
            reporter: Reporter::new(&standing.space.rule, spec.reveal_key, context),
            standing,
            clock: context.clock.clone(),
            keying,
            max_keys: spec.max_keys.unwrap_or(MAX_KEYS),
        })
    }

    /// Puts this limit's settings in force on the state that it took over.
    pub(crate) fn activate(&self) {
        self.table.configure(self.max_keys, self.plans.is_empty() && !self.adaptive);
    }

    pub(crate) fn name(&self) -> &Arc<str> {
        &self.standing.space.rule
    }

    pub(crate) fn standing(&self) -> &Arc<Standing> {
        &self.standing
    }

    #[inline]
    pub(crate) fn tiers(&self) -> &[Tier] {
        &self.tiers
    }

    #[inline]
    pub(crate) fn is_shadow(&self) -> bool {
        self.rank == Rank::Shadow
    }

    /// The index of the tier that holds for `key`.
    #[inline(always)]
    pub(crate) fn tier_for(&self, key: &Key, plan: Option<&Key>) -> u32 {
        if self.tiers.len() == 1 {
            return 0;
        }
        let by_plan = || self.plans.get(plan?);
        self.overrides.get(key).or_else(by_plan).copied().unwrap_or(0)
    }
}

impl Tier {
    fn new(spec: &Spec, quota: Option<Quota>, pace: Pace) -> Self {
        let reserve = ((f64::from(pace.burst) * spec.reserve).round() as u32)
            .min(pace.burst.saturating_sub(1));
        let patience = match (pace.kind, nanos(spec.max_wait)) {
            (Kind::Leaky, 0) => pace.refill(pace.burst),
            (Kind::Leaky, max_wait) => pace.refill(pace.burst).min(max_wait),
            (_, max_wait) => max_wait,
        };
        Self {
            quota,
            pace,
            plain: Plain::of(&pace),
            reserve,
            patience,
            unlimited: quota.is_some_and(|quota| quota.is_unlimited()),
        }
    }
}
