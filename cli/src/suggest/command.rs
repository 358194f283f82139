//! Runs the searches, and writes what they found.

use std::{io::Write, path::PathBuf, time::Duration};

use ahash::HashMap;
use anyhow::Context;
use indicatif::{ProgressBar, ProgressFinish};
use serde::Serialize;
use tower_quota::Rules;

use super::{
    search::{Search, TARGETS, Trial},
    spool::{Match, Spool},
};
use crate::{
    limits,
    log::{self, Entry, LogOptions, Mapping, Summary, UnreadableLines},
    notes::{self, notes},
    player::Player,
    rules_file,
    terminal::{Table, counted, number, printable},
};

#[derive(Debug, clap::Args)]
pub struct Suggest {
    /// The rules file. Each rule keeps its period, its algorithm and all else
    rules: PathBuf,

    #[command(flatten)]
    logs: LogOptions,

    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Debug, Serialize)]
struct Report {
    requests: u64,
    unreadable: u64,
    rules: Vec<RuleReport>,
    notes: Vec<String>,
    unreadable_lines: Vec<UnreadableLines>,
}

#[derive(Debug, Serialize)]
struct RuleReport {
    name: String,
    current: String,
    /// Those that go by the rule's own limit.
    clients: u64,
    /// Those that only ever had a plan or an override.
    clients_left_out: u64,
    suggestions: Vec<Suggestion>,
}

/// The fields to write into the rule. It has none if no limit is enough.
#[derive(Debug, Serialize)]
struct Suggestion {
    untouched_percent: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    limit: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    burst: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    in_flight: Option<u64>,
    clients_refused: Option<u64>,
}

pub fn run(options: &Suggest, out: &mut dyn Write) -> anyhow::Result<()> {
    let rules = rules_file::load(&options.rules)?;
    Player::new(&rules).with_context(|| format!("cannot use {}", options.rules.display()))?;
    let mapping = Mapping::new(&rules.sources(), &options.logs.fields, options.logs.app_log)?;
    // A breaker has no limit to choose.
    let rules = rules.retain(|rule| !rule.is_breaker());
    let settings = rules.clone().retain(|_| false);
    let mut searches: Vec<_> =
        rules.iter().map(|rule| Search::new(rule, settings.clone())).collect();

    let (mut spool, summary) = sort_by_client(&rules, &options.logs, &mapping, &mut searches)?;
    run_trials(&mut searches, &mut spool)?;

    let report = Report {
        requests: summary.requests,
        unreadable: summary.unreadable_count(),
        rules: searches.iter().map(RuleReport::new).collect::<anyhow::Result<_>>()?,
        notes: notes(&rules, &mapping, &summary),
        unreadable_lines: summary.unreadable.into_values().collect(),
    };
    match options.json {
        true => writeln!(out, "{}", serde_json::to_string_pretty(&report)?)?,
        false => write_text(&report, out)?,
    }
    Ok(())
}

/// Spools each request with the rules that it matches and its client under each. The rules run in
/// shadow for this, so that none hides a request from another.
fn sort_by_client(
    rules: &Rules,
    logs: &LogOptions,
    mapping: &Mapping,
    searches: &mut [Search],
) -> anyhow::Result<(Spool, Summary)> {
    let mut player = Player::new(&rules.clone().map(|rule| rule.shadow(true)))?;
    let (mut spool, mut matches) = (Spool::new()?, Vec::<Match>::new());
    let mut sort = |entry: &Entry| {
        matches.clear();
        // With no duration and no rule that waits, the verdict comes before `send` returns.
        player.send(&Entry { duration: Duration::ZERO, ..entry.clone() }, |verdict| {
            for decision in &verdict.decisions {
                searches[decision.rule].saw(decision.client, decision.used.is_some());
                matches.extend(decision.used.map(|_| (decision.rule, decision.client)));
            }
        });
        if matches.is_empty() { Ok(()) } else { spool.push(&matches, entry) }
    };
    let summary = log::read(logs, mapping, |batch| batch.iter().try_for_each(&mut sort))?;
    Ok((spool, summary))
}

/// Each pass over the spool serves the next trial of every search that is not finished.
fn run_trials(searches: &mut [Search], spool: &mut Spool) -> anyhow::Result<()> {
    let progress = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
    for pass in 1.. {
        let mut trials: HashMap<usize, Trial> = HashMap::default();
        for (index, search) in searches.iter().enumerate() {
            trials.extend(search.next_trial()?.map(|trial| (index, trial)));
        }
        if trials.is_empty() {
            break;
        }
        progress.set_message(format!("trying limits, pass {pass}"));
        spool.scan(
            &mut trials,
            |trials, (rule, client)| trials.get(&rule).is_some_and(|trial| trial.wants(client)),
            |trials, (rule, client), entry| {
                trials.get_mut(&rule).into_iter().for_each(|trial| trial.send(client, entry));
            },
        )?;
        for (index, trial) in trials {
            searches[index].learn_from(trial)?;
        }
    }
    Ok(())
}

impl RuleReport {
    fn new(search: &Search) -> anyhow::Result<Self> {
        let suggestion = |target: u64| {
            let found = search.smallest(target);
            let rule =
                found.map(|(count, _)| limits::with_count(&search.rule, count)).transpose()?;
            let quota = rule.as_ref().and_then(|rule| rule.quota());
            anyhow::Ok(Suggestion {
                untouched_percent: target as f64 / 10.0,
                limit: quota.map(|quota| quota.to_string()),
                burst: quota.filter(|_| limits::is_bucket(&search.rule)).map(|it| it.burst_size()),
                in_flight: rule.and_then(|rule| rule.slots()),
                clients_refused: found.map(|(_, refused)| refused),
            })
        };
        let targets = TARGETS.into_iter().filter(|_| search.clients() > 0);
        Ok(Self {
            name: printable(search.rule.name()),
            current: limits::describe(&search.rule),
            clients: search.clients(),
            clients_left_out: search.others(),
            suggestions: targets.map(suggestion).collect::<Result<_, _>>()?,
        })
    }
}

fn write_text(report: &Report, out: &mut dyn Write) -> std::io::Result<()> {
    let unreadable = counted(report.unreadable, "unreadable line");
    writeln!(out, "{}, {unreadable}", counted(report.requests, "request"))?;
    for rule in &report.rules {
        write!(
            out,
            "\n{} is {} now, and has {}",
            rule.name,
            rule.current,
            counted(rule.clients, "client")
        )?;
        match rule.clients_left_out {
            0 => writeln!(out)?,
            others => writeln!(out, " beside {} with a plan or an override", number(others))?,
        }
        let mut table = Table::new(&[">Untouched", ">Clients refused", "Smallest limit"]);
        for suggestion in &rule.suggestions {
            let fields = match (&suggestion.limit, suggestion.burst, suggestion.in_flight) {
                (Some(limit), Some(burst), _) => format!("limit = \"{limit}\", burst = {burst}"),
                (Some(limit), ..) => format!("limit = \"{limit}\""),
                (.., Some(slots)) => format!("in_flight = {slots}"),
                _ => "none that this rule can take is enough".into(),
            };
            let refused = suggestion.clients_refused.map(number).unwrap_or_default();
            table.row([format!("{}%", suggestion.untouched_percent), refused, fields]);
        }
        if !rule.suggestions.is_empty() {
            write!(out, "{table}")?;
        }
    }
    notes::write(&report.notes, &report.unreadable_lines, out)
}
