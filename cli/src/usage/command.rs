//! Reads a rule's usage from the store. It prints nothing until all is read, so a part never looks like the whole.

use std::{io::Write, time::Duration};

use anyhow::{Context, ensure};
use futures_util::{StreamExt, stream};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tower_quota::{PeriodUsage, Usage};

use super::{
    output::{self, Widths},
    ranking::{Ranking, Row},
};
use crate::admin::{FleetOptions, Origin};

#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    fleet: FleetOptions,

    /// The periods to list
    #[arg(long, value_enum, default_value_t = Period::Current)]
    period: Period,

    /// Only this many of the highest rows
    #[arg(long, value_name = "COUNT")]
    top: Option<usize>,

    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,

    /// Print a JSON list
    #[arg(long)]
    json: bool,
}

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
enum Period {
    /// The one that is running
    Current,
    /// The one before that
    Last,
    /// The one that is running, and all that `history` keeps
    All,
}

impl Period {
    fn of(self, usage: &Usage) -> impl Iterator<Item = &PeriodUsage> {
        let current = Some(&usage.current).filter(|period| period.used > 0 || period.granted > 0);
        let (first, rest) = match self {
            Self::Current => (current, &[][..]),
            Self::Last => (usage.last(), &[][..]),
            Self::All => (current, &usage.closed[..]),
        };
        first.into_iter().chain(rest)
    }
}

pub async fn run(options: &Options, out: &mut dyn Write) -> anyhow::Result<()> {
    ensure!(options.fleet.rules.len() == 1, "usage is listed for one rule; name it with --rule");
    let fleet = options.fleet.join()?;
    let limit = fleet.limits.first().context("the rule is not in the store")?;
    let listings = limit.limiters().map(|(origin, limiter)| {
        limiter.all_usage().map(move |usage| usage.map(|usage| (origin, usage)))
    });
    let mut listing = stream::iter(listings).flatten();

    // The spinner is hidden unless standard error is a terminal.
    let style = ProgressStyle::with_template("{spinner} {human_pos} clients read")?;
    let progress =
        ProgressBar::new_spinner().with_style(style).with_finish(ProgressFinish::AndClear);
    progress.enable_steady_tick(Duration::from_millis(200));
    let mut ranking = Ranking::new(options.top.unwrap_or(usize::MAX));
    let (mut widths, mut in_layer, mut alone) = (Widths::default(), false, false);
    while let Some(item) = listing.next().await {
        let (origin, usage) = item.with_context(|| format!("cannot list rule {:?}", limit.name))?;
        in_layer |= origin == Origin::Layer;
        alone |= origin == Origin::Alone;
        for period in options.period.of(&usage) {
            let row = Row::new(usage.client.to_string(), period);
            widths.fit(&row);
            ranking.push(row).context("cannot sort in a temporary file")?;
        }
        progress.inc(1);
    }
    drop(progress);

    match (in_layer, alone) {
        (false, false) if limit.rule.is_none() => return Err(fleet.no_such_rule(&limit.name)),
        (false, false) => eprintln!("note: the store has no client of this rule; check --prefix"),
        (true, true) => {
            eprintln!("note: a rule and a Limiter have this name, so a client can have two rows");
        }
        _ => {}
    }
    Ok(match options {
        Options { csv: true, .. } => output::csv(ranking, out),
        Options { json: true, .. } => output::json(ranking, out),
        _ => output::table(ranking, &widths, out),
    }?)
}
