//! The `check` command: whether a rules file can be deployed.

use std::{io::Write, path::PathBuf};

use anyhow::{Context, bail};
use tower_quota::{LintKind, MemoryStore, RateLimitLayer};

use crate::{rules_file, terminal::counted};

#[derive(Debug, clap::Args)]
pub struct Check {
    /// The rules file
    rules: PathBuf,

    /// The names of the extractors that the program registers
    #[arg(
        long = "extractor",
        visible_alias = "extractors",
        value_name = "NAME",
        value_delimiter = ','
    )]
    extractors: Vec<String>,

    /// The program has a shared store, such as Redis
    #[arg(long)]
    with_store: bool,

    /// Accept keys that a client can invent, because an outer layer has checked them
    #[arg(long)]
    allow_invented_keys: bool,

    /// Accept costs that a client can choose, because the handler holds it to them
    #[arg(long)]
    allow_invented_costs: bool,
}

pub fn run(options: &Check, out: &mut dyn Write) -> anyhow::Result<()> {
    let rules = rules_file::load(&options.rules)?;
    let mut builder = RateLimitLayer::builder().rules(rules.clone());
    for name in &options.extractors {
        builder = builder.extractor(name.trim(), rules_file::constant(None));
    }
    if options.with_store {
        builder = builder.store(MemoryStore::new());
    }
    let file = options.rules.display();
    let sources = rules.sources();
    let mut names = sources.iter().filter_map(|source| source.extractor_name());
    let unknown = names.find(|name| options.extractors.iter().all(|given| given.trim() != *name));
    builder.build().with_context(|| match unknown {
        Some(name) => format!(
            "cannot use {file} (if the program registers {name:?}, pass --extractor {name})"
        ),
        None => format!("cannot use {file}"),
    })?;

    let mut lints = rules.lint();
    lints.retain(|lint| !(options.allow_invented_keys && lint.kind == LintKind::InventedKey));
    lints.retain(|lint| !(options.allow_invented_costs && lint.kind == LintKind::InventedCost));
    if !lints.is_empty() {
        let list: String = lints.iter().map(|lint| format!("\n- {lint}")).collect();
        bail!("{file} loads, but has {}:{list}", counted(lints.len() as u64, "problem"));
    }
    writeln!(out, "{file} is valid: {}", counted(rules.iter().count() as u64, "rule"))?;
    Ok(())
}
