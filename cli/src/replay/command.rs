//! Runs a replay, and writes its report.

use std::{
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::Context;
use tower_quota::Rules;

use super::{
    comparison::{Comparison, Side},
    html,
    peaks::PeakMeter,
    report::{Replayed, Report},
    tally::Tally,
    text,
};
use crate::{
    log::{self, LogOptions, Mapping},
    notes::notes,
    player::Player,
    rules_file,
    terminal::printable,
};

#[derive(Debug, clap::Args)]
pub struct Replay {
    /// The rules file
    pub rules: PathBuf,

    #[command(flatten)]
    pub logs: LogOptions,

    /// Also replay these older rules, and show who is newly refused
    #[arg(long, value_name = "OLD")]
    pub against: Option<PathBuf>,

    /// Write one self-contained page with plots
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,

    /// Show the page in a browser
    #[arg(long, requires = "html")]
    pub open: bool,

    /// Print the report as JSON
    #[arg(long)]
    pub json: bool,

    /// How many clients are listed for each rule
    #[arg(long, value_name = "COUNT", default_value_t = Replay::TOP)]
    pub top: usize,
}

impl Replay {
    pub const TOP: usize = 10;
}

pub fn run(options: &Replay, out: &mut dyn Write) -> anyhow::Result<()> {
    let report = replay(options)?;
    // The page comes first, so that a closed pipe such as `| head` does not cost it.
    if let Some(path) = &options.html {
        std::fs::write(path, html::page(&report))
            .with_context(|| format!("cannot write {}", path.display()))?;
        if options.open && open::that_detached(path).is_err() {
            eprintln!("No browser could be started. Open {} in one.", path.display());
        }
    }
    if options.json {
        writeln!(out, "{}", serde_json::to_string_pretty(&report)?)?;
    } else {
        text::write(&report, out)?;
        if let Some(path) = &options.html {
            writeln!(out, "\nThe page is {}", path.display())?;
        }
    }
    Ok(())
}

/// One rules file on its way through the logs.
struct Run {
    file: String,
    rules: Rules,
    player: Player,
}

impl Run {
    fn new(path: &Path) -> anyhow::Result<Self> {
        let rules = rules_file::load(path)?;
        let player =
            Player::new(&rules).with_context(|| format!("cannot use {}", path.display()))?;
        Ok(Self { file: printable(&path.to_string_lossy()), rules, player })
    }
}

fn replay(options: &Replay) -> anyhow::Result<Report> {
    let mut new = Run::new(&options.rules)?;
    let mut old = options.against.as_deref().map(Run::new).transpose()?;
    let meter = options.html.as_ref().map(|_| PeakMeter::start(new.rules.clone()));
    let runs = || std::iter::once(&new).chain(&old);
    let sources: Vec<_> = runs().flat_map(|run| run.rules.sources()).collect();
    let mapping = Mapping::new(&sources, &options.logs.fields, options.logs.app_log)?;
    let mut tallies = Comparison::new(runs().map(|run| Tally::new(&run.rules)).collect());

    let summary = log::read(&options.logs, &mapping, |batch| {
        if let Some(meter) = &meter {
            meter.send(batch.clone());
        }
        for entry in batch.iter() {
            new.player.send(entry, |verdict| tallies.add(Side::New, verdict));
            if let Some(old) = &mut old {
                old.player.send(entry, |verdict| tallies.add(Side::Old, verdict));
            }
        }
        Ok(())
    })?;

    let mut notes = notes(&new.rules, &mapping, &summary);
    if let Some(old) = &old {
        let mut of_old = self::notes(&old.rules, &mapping, &summary);
        of_old.retain(|note| !notes.contains(note));
        notes.extend(of_old.iter().map(|note| format!("In {}: {note}", old.file)));
    }
    let mut ended = Vec::new();
    for (side, run) in [(Side::New, Some(new)), (Side::Old, old)] {
        if let Some(Run { file, rules, player }) = run {
            ended.push((file, rules, player.finish(|verdict| tallies.add(side, verdict))?));
        }
    }
    let replayed = ended.into_iter().zip(tallies.into_tallies());
    let replayed: Vec<_> = replayed
        .map(|((file, rules, keys), tally)| Replayed { file, rules, keys, tally })
        .collect();
    let mut report = Report::new(&replayed[0], replayed.get(1), options.top);
    report.add_log(options.logs.names(), summary, notes);
    if let Some(meter) = meter {
        report.add_peaks(meter.finish()?, &replayed[0]);
    }
    Ok(report)
}
