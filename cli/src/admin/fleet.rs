//! Joins a fleet as one more node, with the limiters that each name can stand for.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, anyhow, ensure};
use tower_quota::{Limiter, Quota, RateLimitLayer, Rule, StoreOptions};

use crate::{rules_file, terminal::printable};

/// How long the store may take. A new process has to connect first, so this is far above a server's.
const DEADLINE: Duration = Duration::from_secs(5);

/// The rules and the store that the servers use.
#[derive(Debug, clap::Args)]
pub struct FleetOptions {
    /// The rules file that the servers use
    #[arg(value_name = "RULES")]
    rules_file: PathBuf,

    /// The store's URL: redis://HOST, sqlite:PATH, postgres://USER@HOST/DATABASE and so on
    #[arg(long, value_name = "URL", env = "TOWER_QUOTA_STORE", hide_env_values = true)]
    store: String,

    /// The prefix of the store's keys, if the servers set one
    #[arg(long)]
    prefix: Option<String>,

    /// Only this rule, or the `Limiter` of this name. It can be repeated
    #[arg(long = "rule", value_name = "NAME")]
    pub rules: Vec<String>,
}

/// The most `history` that a limiter can have.
const MAX_HISTORY: u32 = 36;

pub struct Fleet {
    /// Those that `--rule` names, or else all that count in the store.
    pub limits: Vec<Limit>,
    names_in_file: String,
    _layer: Option<RateLimitLayer>,
}

/// One name. A store keeps the counts of a layer's rule apart from those of a `Limiter` that was built alone.
pub struct Limit {
    pub name: String,
    /// `None` if the file lacks it.
    pub rule: Option<Rule>,
    pub in_layer: Option<Limiter>,
    pub alone: Option<Limiter>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Layer,
    Alone,
}

impl FleetOptions {
    pub fn join(&self) -> anyhow::Result<Fleet> {
        let rules = rules_file::load(&self.rules_file)?;
        let names_in_file = rules.iter().map(Rule::name).collect::<Vec<_>>().join(", ");
        for name in &self.rules {
            let is_per_node = rules.get(name).is_some_and(Rule::is_per_node);
            ensure!(!is_per_node, "rule {name:?} counts on each node, and not in the store");
        }
        let rules = rules.retain(|rule| match &self.rules[..] {
            [] => !rule.is_per_node(),
            names => names.iter().any(|name| name == rule.name()),
        });

        // A mistyped path must not look like an empty store.
        let mut options = StoreOptions::new().deadline(DEADLINE).must_exist(true);
        if let Some(prefix) = &self.prefix {
            options = options.prefix(prefix);
        }
        let store = options.open(&self.store).context("cannot open the store")?;
        // The layer serves no request, so its extractors are never called.
        let builder = rules_file::builder(rules.clone(), |_| rules_file::constant(None));
        let layer = rules.iter().next().map(|_| builder.store(store.clone()).build()).transpose();
        let layer = layer.with_context(|| format!("cannot use {}", self.rules_file.display()))?;

        let of_rule = |rule: &Rule| Limit {
            name: rule.name().into(),
            rule: Some(rule.clone()),
            in_layer: layer.as_ref().and_then(|layer| layer.handle().limiter(rule.name())),
            // If only a layer can build the rule, no server has it as a `Limiter`.
            alone: rule.to_limiter().store(store.clone()).build().ok(),
        };
        let mut limits: Vec<_> = rules.iter().map(of_rule).collect();
        for name in &self.rules {
            if limits.iter().all(|limit| limit.name != *name) {
                // The store has each client's real quota, which takes the place of this one.
                let builder = Limiter::builder(name).limit(Quota::per_month(0));
                let alone = builder.history(MAX_HISTORY).store(store.clone()).build().ok();
                limits.push(Limit { name: name.clone(), rule: None, in_layer: None, alone });
            }
        }
        Ok(Fleet { limits, names_in_file, _layer: layer })
    }
}

impl Fleet {
    /// The error for a name that the file lacks, and under which the store has nothing either.
    pub fn no_such_rule(&self, name: &str) -> anyhow::Error {
        anyhow!(
            "no rule is named {name:?}, and the store has nothing to show for a Limiter of that name; \
             the rules are: {}",
            self.names_in_file
        )
    }
}

impl Limit {
    pub fn limiters(&self) -> impl Iterator<Item = (Origin, &Limiter)> {
        let in_layer = self.in_layer.iter().map(|limiter| (Origin::Layer, limiter));
        in_layer.chain(self.alone.iter().map(|limiter| (Origin::Alone, limiter)))
    }

    /// The name as a table shows it.
    pub fn label(&self, origin: Origin) -> String {
        let suffix = if origin == Origin::Alone { " (Limiter)" } else { "" };
        printable(&self.name) + suffix
    }
}
