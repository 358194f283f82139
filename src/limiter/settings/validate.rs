//! The one validation of a limit, whether it came from code or from a file.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use super::spec::{Scope, Spec};
use crate::{
    algorithm::{Anchor, Calendar, Kind, MILLIONTHS, Params},
    clock::nanos,
    error::Error,
    key::Keying,
    quota::Quota,
    remote::SLOT_TTL,
};

/// The longest block, wait or warm-up.
pub(in crate::limiter) const LONGEST: Duration = Duration::from_secs(10 * 366 * 86_400);
/// The longest window.
const YEAR: Duration = Duration::from_secs(366 * 86_400);
const MAX_SHARDS: u32 = 256;
const MAX_HISTORY: u32 = 36;
const MAX_THRESHOLDS: usize = 32;
const MAX_NAME: usize = 128;

impl Spec {
    pub(crate) fn error(&self, field: &str, problem: impl std::fmt::Display) -> Error {
        Error::rule(&self.name, field, problem)
    }

    /// Fails on the first of `fields` that is set.
    pub(crate) fn forbid(&self, fields: &[(&str, bool)], problem: &str) -> Result<(), Error> {
        fields
            .iter()
            .find(|(_, set)| *set)
            .map_or(Ok(()), |(field, _)| Err(self.error(field, problem)))
    }

    pub(crate) fn kind(&self) -> Kind {
        match (self.in_flight, self.breaker) {
            (Some(_), _) => Kind::Slots,
            (_, Some(_)) => Kind::Breaker,
            _ if self.defaults_to_window() => Kind::Fixed,
            _ => self.algorithm.unwrap_or_default().into(),
        }
    }

    /// Whether the period of the `limit`, or of any plan, is a day or more. People bill for such quotas.
    pub(crate) fn is_long_quota(&self) -> bool {
        self.limit.iter().chain(self.plans.iter().map(|(_, quota)| quota)).any(Quota::is_long)
    }

    /// A bucket would admit twice a long quota in its first period, so that is counted in a fixed window
    /// unless the rule asks for something that only a bucket can do.
    fn defaults_to_window(&self) -> bool {
        let needs_bucket = || {
            self.prefetch
                || self.shard_count() > 1
                || self.warm_up.is_some()
                || !self.max_wait.is_zero()
                || self.quotas().any(|quota| quota.has_own_burst() || quota.period() > YEAR)
        };
        let is_billed = self.is_long_quota() || self.usage_fields().iter().any(|(_, set)| *set);
        self.algorithm.is_none() && is_billed && !needs_bucket()
    }

    /// The fields that need a fixed window, and whether each is set.
    fn usage_fields(&self) -> [(&'static str, bool); 3] {
        let has_overage =
            self.overage.is_some() || self.quotas().any(|quota| quota.own_overage().is_some());
        [
            ("overage", has_overage),
            ("history", self.history.is_some()),
            ("notify_at", !self.notify_at.is_empty()),
        ]
    }

    /// The shares of `notify_at` in millionths, in order.
    pub(crate) fn shares(&self) -> Arc<[u64]> {
        let shares = self.notify_at.iter().map(|share| (share * MILLIONTHS as f64).round() as u64);
        shares.collect::<BTreeSet<_>>().into_iter().collect()
    }

    fn validate_usage(&self) -> Result<(), Error> {
        let fields = self.usage_fields();
        if self.kind() != Kind::Fixed {
            self.forbid(&fields, "it needs a fixed window, with no `burst` or `max_wait`")?;
        }
        if self.adaptive {
            self.forbid(&fields, "it does not work with `adaptive`")?;
        }
        if self.limit.is_some_and(|quota| quota.is_unlimited()) {
            self.forbid(
                &fields,
                "it needs a `limit` with a period; to refuse nobody, set `overage = \"unlimited\"`",
            )?;
        }
        let is_too_long = self.history.is_some_and(|periods| !(1..=MAX_HISTORY).contains(&periods));
        self.forbid(&[("history", is_too_long)], "it must be from 1 to 36")?;
        let is_a_share = |share: &f64| (0.000_001..=1_000.0).contains(share);
        let is_wrong =
            !self.notify_at.iter().all(is_a_share) || self.notify_at.len() > MAX_THRESHOLDS;
        self.forbid(
            &[("notify_at", is_wrong)],
            "write up to 32 shares above 0 and up to 1000, such as [0.8, 1.0]",
        )
    }

    /// The `limit` with its `burst`, the plans and the overrides.
    fn quotas(&self) -> impl Iterator<Item = Quota> {
        let plans = self.plans.iter().map(|(_, quota)| *quota);
        self.quota().into_iter().chain(plans).chain(self.overrides.iter().map(|(_, quota)| *quota))
    }

    pub(crate) fn shard_count(&self) -> u32 {
        self.shards.unwrap_or(1)
    }

    pub(crate) fn is_per_node(&self) -> bool {
        self.scope == Some(Scope::Node) || self.adaptive || self.breaker.is_some()
    }

    /// The `limit` with its `burst`.
    pub(crate) fn quota(&self) -> Option<Quota> {
        self.limit.map(|quota| self.burst.map_or(quota, |burst| quota.burst(burst)))
    }

    /// A plan's or an override's quota, with the burst that it gets in a bucket.
    pub(crate) fn tier_quota(&self, quota: Quota, kind: Kind) -> Quota {
        self.quota().filter(|_| kind.is_bucket()).map_or(quota, |own| quota.inheriting_burst(own))
    }

    /// What all of the rule's quotas have in common. It reads every plan and override.
    fn shared_params(&self) -> Result<Params, Error> {
        let kind = self.kind();
        let mut params = match (self.in_flight, self.breaker) {
            (Some(slots), _) => Params::new(kind, slots, SLOT_TTL),
            (_, Some(breaker)) => breaker.params().map_err(|why| self.error("breaker", why))?,
            _ => Params::new(kind, 0, 0),
        };
        if let Some(block_for) = &self.block_for {
            (params.block_for, params.repeats) =
                block_for.split().map_err(|why| self.error("block_for", why))?;
        }
        // Neither a block nor a threshold goes by a charge that may yet be refunded.
        params.counts_responses =
            self.counts_responses && (self.block_for.is_some() || !self.notify_at.is_empty());
        if let Some(name) = &self.timezone {
            params.calendar = Calendar::in_zone(name.trim()).ok_or_else(|| {
                let hint = "write an IANA name like \"Asia/Tokyo\"";
                self.error("timezone", format_args!("{name:?} is not a known time zone; {hint}"))
            })?;
        }
        let mut periods = self.quotas().filter(|it| !it.is_unlimited()).map(|it| it.period());
        let first = periods.next();
        Ok(Params {
            warm_up: self.warm_up.map_or(0, nanos),
            is_metered: self.history.is_some() || !self.notify_at.is_empty(),
            history: self.history.unwrap_or(0).min(MAX_HISTORY) as u8,
            several_periods: self.quota_varies || periods.any(|period| Some(period) != first),
            ..params
        })
    }

    /// The params of `quota`, or of the slots or the breaker, from those of another of the rule's quotas. It takes no
    /// longer for a rule with many plans or overrides. An error is put down to `field` if given.
    pub(crate) fn params_from(
        &self,
        other: Params,
        quota: Option<Quota>,
        field: Option<&str>,
    ) -> Result<Params, Error> {
        let blame = |own: &str, problem: &str| match (field, quota) {
            (Some(field), Some(quota)) => self.error(field, format_args!("\"{quota}\": {problem}")),
            _ => self.error(own, problem),
        };
        let params = match quota {
            Some(quota) => other.for_quota(self.tier_quota(quota, other.kind)),
            _ if matches!(other.kind, Kind::Slots | Kind::Breaker) => Ok(other),
            _ => Err(("limit", "a rule needs one of `limit`, `in_flight` and `breaker`")),
        };
        let params = params.map_err(|(own, problem)| blame(own, problem))?;
        if params.burst > 0 && params.burst < self.shard_count().into() {
            return Err(blame("shards", "there are more shards than burst"));
        }
        Ok(params)
    }

    /// Checks the plans and overrides without building them.
    #[cfg(feature = "config")]
    pub(crate) fn validate_tiers(&self) -> Result<(), Error> {
        let shared = self.shared_params()?;
        let plans = self.plans.iter().map(|(_, quota)| (*quota, "plans"));
        let mut tiers = plans.chain(self.overrides.iter().map(|(_, quota)| (*quota, "overrides")));
        tiers.try_for_each(|(quota, field)| {
            self.params_from(shared, Some(quota), Some(field)).map(drop)
        })
    }

    /// Checks that each override names one client. It needs the final address prefixes.
    pub(crate) fn validate_addresses(&self, keying: &Keying) -> Result<(), Error> {
        let mut unusable = 0;
        for (key, _) in &self.overrides {
            match keying.keys_for(key.clone()) {
                Err(why) if why.is_range() => {
                    let hint = "or leave the range out of the rule with `except`";
                    return Err(self.error("overrides", format_args!("{why}, {hint}")));
                }
                other => unusable += usize::from(other.is_err()),
            }
        }
        if unusable > 0 {
            tracing::warn!(
                rule = ?self.name,
                overrides = unusable,
                "overrides that no request can have as its key never apply; check the rule's `key`"
            );
        }
        Ok(())
    }

    /// Checks all but the plans and overrides, whose params are checked as they are worked out.
    pub(crate) fn validate(&self, keying: &Keying) -> Result<Params, Error> {
        if self.name.trim().is_empty()
            || self.name.len() > MAX_NAME
            || self.name.contains(char::is_control)
        {
            return Err(self.error("name", "it must be 1 to 128 bytes, with no control characters"));
        }
        let kind = self.kind();
        let waits = !self.max_wait.is_zero();
        let sharded = self.shard_count() > 1;
        let (block_for, warm_up) =
            (("block_for", self.block_for.is_some()), ("warm_up", self.warm_up.is_some()));
        let (max_wait, reserve) = (("max_wait", waits), ("reserve", self.reserve > 0.0));
        let (adaptive, spread) =
            (("adaptive", self.adaptive), [("prefetch", self.prefetch), ("shards", sharded)]);

        if matches!(kind, Kind::Slots | Kind::Breaker) {
            let second = [
                ("in_flight", kind == Kind::Slots && self.limit.is_some()),
                (
                    "breaker",
                    self.breaker.is_some() && (self.limit.is_some() || self.in_flight.is_some()),
                ),
            ];
            self.forbid(&second, "a rule takes only one of `limit`, `in_flight` and `breaker`")?;
            let of_a_limit = [
                ("burst", self.burst.is_some()),
                ("algorithm", self.algorithm.is_some()),
                ("plans", kind == Kind::Breaker && !self.plans.is_empty()),
                ("overrides", kind == Kind::Breaker && !self.overrides.is_empty()),
            ];
            self.forbid(&of_a_limit, "it needs a `limit`")?;
        }
        if kind == Kind::Breaker {
            self.forbid(
                &[max_wait, block_for, adaptive, reserve],
                "it does not work with `breaker`",
            )?;
        }
        if kind != Kind::Token {
            self.forbid(&[spread[0], spread[1], warm_up], "it works only on a token bucket")?;
        }
        if let Some((other, _)) =
            [block_for, max_wait, warm_up, reserve, adaptive].iter().find(|(_, set)| *set)
        {
            self.forbid(&spread, &format!("it does not work with `{other}`"))?;
        }
        if self.is_per_node() {
            self.forbid(&spread, "it does not work on a rule whose `scope` is `node`")?;
            self.forbid(
                &[("scope", self.scope == Some(Scope::Shared))],
                "`breaker` and `adaptive` are always `node`",
            )?;
        }
        if kind.is_window() {
            self.forbid(
                &[max_wait],
                "a window has no turns to wait for; use a bucket or a sliding log",
            )?;
        }
        if kind != Kind::Fixed || !(self.quota_varies || self.quotas().any(|it| it.is_long())) {
            self.forbid(
                &[
                    ("timezone", self.timezone.is_some()),
                    ("anchor", self.anchored || self.fixed_anchor.is_some()),
                ],
                "it needs a fixed window of a day or more, such as `limit = \"1000/month\"` alone",
            )?;
        }
        if keying.wide {
            self.forbid(
                &[block_for],
                "this key names no client, so one client could lock out all",
            )?;
        }

        let bad_time = |time: &Duration| time.is_zero() || *time > LONGEST;
        let times = [
            ("block_for", self.block_for.iter().flat_map(|times| &times.0).any(bad_time)),
            ("warm_up", self.warm_up.iter().any(bad_time)),
            ("max_wait", self.max_wait > LONGEST),
        ];
        self.forbid(&times, "it must be above 0 and at most 10 years")?;
        self.forbid(
            &[("shards", !(1..=MAX_SHARDS).contains(&self.shard_count()))],
            "it must be from 1 to 256",
        )?;
        self.forbid(
            &[("reserve", !(0.0..1.0).contains(&self.reserve))],
            "it must be from 0 to below 1",
        )?;
        self.forbid(&[("max_keys", self.max_keys == Some(0))], "it must be at least 1")?;
        self.anchor()?;
        self.validate_usage()?;
        let has_no_weight = self.weights.iter().any(|(_, weight)| *weight == 0);
        self.forbid(&[("weights", has_no_weight)], "each must be 1 or more")?;
        self.params_from(self.shared_params()?, self.quota(), None)
    }

    pub(crate) fn anchor(&self) -> Result<Option<Anchor>, Error> {
        let anchor = self.fixed_anchor.as_ref().map(|text| Anchor::parse(text.as_bytes()));
        anchor.transpose().map_err(|problem| self.error("anchor", problem))
    }
}
