//! Finds the limiters that count one client, each with the quota that the servers last gave it.

use std::{net::IpAddr, time::Duration};

use anyhow::{Context, ensure};
use futures_util::StreamExt;
use tower_quota::{Limiter, Quota, Rule, StoreError};

use super::fleet::{Fleet, FleetOptions, Limit, Origin};

/// How long to look for any key of a limiter. To find that there is none, Redis has to read all its keys.
const SEARCH_TIME: Duration = Duration::from_secs(1);
const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// One client of a fleet.
#[derive(Debug, clap::Args)]
pub struct ClientOptions {
    #[command(flatten)]
    pub fleet: FleetOptions,

    /// An address, a key, `global`, or the parts of a list with `|` between them
    pub client: String,

    /// The client's plan, in place of the quota and anchor that it last had
    #[arg(long)]
    plan: Option<String>,

    /// The day, date or time from which the client's periods run, in place of the one that it last had
    #[arg(long, value_name = "DATE", value_parser = parse_anchor)]
    anchor: Option<String>,
}

/// `with_anchor` passes over an anchor that it cannot read, which would hide a typing error. A builder refuses it.
fn parse_anchor(text: &str) -> anyhow::Result<String> {
    let builder = Limiter::builder("anchor").limit(Quota::per_month(1)).anchor_at(text);
    ensure!(
        builder.build().is_ok(),
        "write it like 15, 2026-01-31, 2026-01-31T09:00:00Z, or as the seconds since 1970"
    );
    Ok(text.into())
}

/// A limiter that a command is meant for.
pub struct Target<'a> {
    pub limit: &'a Limit,
    pub origin: Origin,
    pub limiter: Limiter,
    pub has_seen_client: bool,
}

impl ClientOptions {
    /// Each limiter that has seen the client, and the layer's for a rule under which none has. There is at least one.
    pub async fn targets<'a>(&self, fleet: &'a Fleet) -> anyhow::Result<Vec<Target<'a>>> {
        let mut targets = Vec::new();
        for limit in self.limits(fleet) {
            let found = self.targets_of(limit).await;
            let found = found.with_context(|| format!("rule {:?}", limit.name))?;
            if found.is_empty() && limit.rule.is_none() {
                return Err(fleet.no_such_rule(&limit.name));
            }
            targets.extend(found);
        }
        ensure!(
            !targets.is_empty(),
            "no rule in the store counts by such a key; name one with --rule{}",
            self.list_notes(fleet, &[]).map(|note| format!("\n{note}")).collect::<String>()
        );
        if let Some(plan) = &self.plan {
            let rules = targets.iter().filter_map(|target| target.limit.rule.as_ref());
            let mut plans: Vec<_> = rules.flat_map(Rule::plan_names).collect();
            plans.sort_unstable();
            plans.dedup();
            let known = if plans.is_empty() { "none".into() } else { plans.join(", ") };
            ensure!(plans.contains(&&**plan), "no plan is named {plan:?}; the plans are: {known}");
        }
        Ok(targets)
    }

    fn limits<'a>(&self, fleet: &'a Fleet) -> impl Iterator<Item = &'a Limit> + use<'a> {
        let is_named = !self.fleet.rules.is_empty();
        let limits = fleet.limits.iter();
        limits.filter(move |limit| is_named || !limit.rule.as_ref().is_some_and(Rule::is_shadow))
    }

    async fn targets_of<'a>(&self, limit: &'a Limit) -> Result<Vec<Target<'a>>, StoreError> {
        let mut found = Vec::new();
        if let Some(alone) = &limit.alone {
            match alone.as_last_seen(&*self.client).await {
                Ok(None) | Err(StoreError::NoSuchClient) => {}
                seen => found.push(self.target(limit, Origin::Alone, alone, seen?)),
            }
        }
        let Some((rule, in_layer)) = limit.rule.as_ref().zip(limit.in_layer.as_ref()) else {
            return Ok(found);
        };
        if can_name(rule, &self.client) || found.is_empty() && !self.fleet.rules.is_empty() {
            let seen = in_layer.as_last_seen(&*self.client).await?;
            if seen.is_some() || found.is_empty() {
                found.insert(0, self.target(limit, Origin::Layer, in_layer, seen));
            }
        }
        Ok(found)
    }

    fn target<'a>(
        &self,
        limit: &'a Limit,
        origin: Origin,
        plain: &Limiter,
        seen: Option<Limiter>,
    ) -> Target<'a> {
        let has_seen_client = seen.is_some();
        let has_plan =
            |plan: &&str| limit.rule.iter().flat_map(Rule::plan_names).any(|name| name == *plan);
        let mut limiter = match self.plan.as_deref().filter(has_plan) {
            Some(plan) => plain.with_plan(plan),
            None => seen.unwrap_or_else(|| plain.clone()),
        };
        if let Some(anchor) = &self.anchor {
            limiter = limiter.with_anchor(anchor);
        }
        Target { limit, origin, limiter, has_seen_client }
    }

    /// If nobody has seen the client, the `Limiter` built alone that may be meant as well as `target`.
    pub fn unseen_twin<'a>(&self, target: &Target<'a>) -> Option<Target<'a>> {
        let alone = target.limit.alone.as_ref().filter(|_| !target.has_seen_client)?;
        Some(self.target(target.limit, Origin::Alone, alone, None))
    }

    /// What the rows of `targets` leave out or assume.
    pub fn notes(&self, fleet: &Fleet, targets: &[Target<'_>]) -> Vec<String> {
        let mut notes: Vec<_> = self.list_notes(fleet, targets).collect();
        for target in targets.iter().filter(|it| it.has_seen_client && self.plan.is_none()) {
            let Some(rule) = &target.limit.rule else { continue };
            let is_short = rule.quota().is_none_or(|quota| quota.period() < DAY);
            if is_short && rule.plan_names().next().is_some() {
                notes.push(format!(
                    "{}: without `history`, a limit under a day does not record its plan, so the row is for \
                     the default plan; pass --plan for another",
                    rule.name()
                ));
            }
        }
        notes.dedup();
        notes
    }

    /// For each rule that was left out because its key is a list, how to ask for it.
    fn list_notes(&self, fleet: &Fleet, targets: &[Target<'_>]) -> impl Iterator<Item = String> {
        let is_left_out = |limit: &&Limit| targets.iter().all(|it| it.limit.name != limit.name);
        self.limits(fleet).filter(is_left_out).filter_map(|limit| {
            let parts = Some(key_parts(limit.rule.as_ref()?)).filter(|parts| parts.len() > 1)?;
            let placeholder =
                |part: &String| part.rsplit([':', '/']).next().unwrap_or(part).to_uppercase();
            let mut example: Vec<_> = parts.iter().map(placeholder).collect();
            let own = parts.iter().position(|part| (part == "ip") == self.is_address());
            if let Some(own) = own.filter(|_| !self.client.contains('|') && self.client != "global")
            {
                example[own].clone_from(&self.client);
            }
            let (name, example) = (&limit.name, example.join("|"));
            Some(format!("{name}: left out, as its key is a list; ask for '{example}'"))
        })
    }

    pub fn is_address(&self) -> bool {
        is_address(&self.client)
    }
}

impl Target<'_> {
    /// Whether the store soon shows any key of this limiter. Only one with `history` can tell.
    pub async fn has_keys(&self) -> bool {
        let first = tokio::time::timeout(SEARCH_TIME, self.limiter.all_usage().next()).await;
        matches!(first, Ok(Some(Ok(_))))
    }
}

fn key_parts(rule: &Rule) -> Vec<String> {
    rule.key_source().parts().map(|part| part.to_string()).collect()
}

fn is_address(client: &str) -> bool {
    client.split('/').next().is_some_and(|text| text.parse::<IpAddr>().is_ok())
}

/// Whether `client` can be one client of `rule`. An address can under most keys, since a request that
/// lacks its key is counted by address. A rule that counts by route, say, has to be named.
fn can_name(rule: &Rule, client: &str) -> bool {
    match &key_parts(rule)[..] {
        [part] if part == "global" => client == "global",
        _ if client == "global" => false,
        [part] if part == "ip" => is_address(client),
        [part] => !matches!(&**part, "route" | "method" | "host" | "path"),
        parts => client.split('|').count() == parts.len(),
    }
}
