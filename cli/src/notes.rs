//! What a log cannot tell about a set of rules. Each note says how the result is off.

use std::{
    collections::BTreeSet,
    io::{self, Write},
    net::Ipv6Addr,
    time::Duration,
};

use http::{HeaderValue, Method, StatusCode, uri::PathAndQuery};
use tower_quota::{Algorithm, KeySource, Quota, Rule, Rules};

use crate::{
    log::{Entry, Mapping, Summary, UnreadableLines, X_FORWARDED_FOR},
    player::Player,
    terminal::{counted, printable},
};

/// A quota that refills faster than this is decided by the timing within a few seconds.
const FINE_TIMING: Duration = Duration::from_secs(10);

pub fn notes(rules: &Rules, mapping: &Mapping, log: &Summary) -> Vec<String> {
    let mut notes = Vec::new();
    if log.without_address > 0 {
        notes.push(format!(
            "No client address is in {}. Such lines count as one client, 0.0.0.0. Name the field with \
             --field ip=FIELD.",
            counted(log.without_address, "line")
        ));
    }
    if log.late > 0 {
        notes.push(format!(
            "Too far out of order, and replayed late: {}. Raise --reorder to put such lines in their place.",
            counted(log.late, "line")
        ));
    }
    if log.whole_durations > 0 && log.fractional_durations == 0 {
        notes.push(
            "The durations are whole numbers, and are taken for seconds. Give their unit with \
             --field duration_ms=FIELD or --field duration=FIELD."
                .into(),
        );
    }
    if log.with_private_hop > log.requests / 2 && counts_hops(rules) {
        notes.push(
            "Most lines have a private address and an X-Forwarded-For. The log is taken for a proxy's, \
             so that address is appended to the header, and is the first hop that `trusted_proxies` \
             counts. If the application wrote the log, pass --app-log."
                .into(),
        );
    }
    let of_a_rule: Vec<_> = rules.iter().flat_map(Rule::sources).map(|it| it.to_string()).collect();
    for source in lacking(rules.sources(), mapping, log) {
        if !of_a_rule.contains(&source) {
            notes.push(format!(
                "The log lacks {source}, which `trusted_proxies`, `exempt` or `priority` reads. \
                 Requests are replayed without it. If it is logged, name its field with --field {}=FIELD.",
                flag_target(&source)
            ));
        }
    }
    for source in of_the_body(rules.sources()).iter().filter(|it| !of_a_rule.contains(it)) {
        notes.push(format!(
            "`exempt` or `priority` needs {source} from the request's body, which a log lacks. \
             Requests are replayed without it."
        ));
    }
    for rule in rules.iter() {
        let about = |note| format!("Rule {:?}: {note}", rule.name());
        notes.extend(rule_notes(rule, mapping, log).into_iter().map(about));
    }
    notes.iter().map(|note| printable(note)).collect()
}

/// Writes the notes and the unreadable lines at the end of a report for the terminal.
pub fn write(
    notes: &[String],
    unreadable: &[UnreadableLines],
    out: &mut dyn Write,
) -> io::Result<()> {
    if !notes.is_empty() {
        writeln!(out, "\nWhat the log cannot tell:")?;
        notes.iter().try_for_each(|note| writeln!(out, "- {note}"))?;
    }
    for lines in unreadable {
        writeln!(out, "\n{}: {}", counted(lines.count, "unreadable line"), lines.cause)?;
        for example in &lines.examples {
            writeln!(out, "  {}:{}: {}", example.file, example.line, example.text)?;
        }
    }
    Ok(())
}

/// Whether `trusted_proxies` believes any peer, as a number does. The rules do not show the setting, so
/// a layer is asked whom it counts when a peer that nobody would list forwards for an IPv4 client.
fn counts_hops(rules: &Rules) -> bool {
    let probe = rules.clone().retain(|_| false).rule(Rule::new("probe", Quota::per_minute(1)));
    let entry = Entry {
        start: 0,
        duration: Duration::ZERO,
        peer: Ipv6Addr::from_bits(u128::MAX).into(),
        method: Method::GET,
        target: PathAndQuery::from_static("/probe"),
        status: StatusCode::OK,
        headers: vec![(X_FORWARDED_FOR, HeaderValue::from_static("192.0.2.1"))],
    };
    let keys = Player::new(&probe).and_then(|mut player| {
        player.send(&entry, drop);
        player.finish(drop)
    });
    keys.iter().flatten().flatten().any(|client| client.to_string().contains('.'))
}

/// What `--field` calls the place of `source`. All parameters of a query are in one field.
fn flag_target(source: &str) -> &str {
    match source {
        "basic" => "header:authorization",
        _ if source.starts_with("query:") => "query",
        _ => source,
    }
}

/// Those of `sources` that no line had, each once.
fn lacking(
    sources: impl IntoIterator<Item = KeySource>,
    mapping: &Mapping,
    log: &Summary,
) -> BTreeSet<String> {
    sources
        .into_iter()
        .filter(|source| log.lacks(source, mapping))
        .map(|it| it.to_string())
        .collect()
}

fn of_the_body(sources: Vec<KeySource>) -> BTreeSet<String> {
    sources.iter().filter(|source| source.reads_body()).map(ToString::to_string).collect()
}

fn rule_notes(rule: &Rule, mapping: &Mapping, log: &Summary) -> Vec<String> {
    let mut notes = Vec::new();
    let key: Vec<_> = rule.key_source().parts().map(|part| part.to_string()).collect();
    for source in lacking(rule.sources(), mapping, log) {
        let (what, effect) = match key.contains(&source) {
            true => {
                ("its key ", "so `on_missing_key` decides: by default, clients count by address")
            }
            false => ("", "so requests are replayed without it"),
        };
        notes.push(format!(
            "the log lacks {what}{source}, {effect}. If it is logged, name its field with --field {}=FIELD.",
            flag_target(&source)
        ));
    }
    for source in of_the_body(rule.sources()) {
        let effect = match key.contains(&source) {
            true => "so `on_missing_key` decides: by default, clients count by address",
            false => "so requests are replayed without it",
        };
        notes.push(format!(
            "it needs {source} from the request's body, which a log lacks, {effect}."
        ));
    }
    if key.iter().any(|part| part == "route") && rule.paths().is_empty() {
        notes.push(
            "the log lacks its key route, so `on_missing_key` decides. List the routes in `path`."
                .into(),
        );
    }
    if rule.slots().is_some() && log.with_duration == 0 {
        notes.push(
            "the log has no durations, so each request ends at once, and `in_flight` refuses too \
             little. If they are logged, name their field with --field duration=FIELD."
                .into(),
        );
    }
    if rule.counts_responses() && log.with_status == 0 {
        notes.push("the log has no statuses, so every response is taken for a 200.".into());
    }
    if log.in_whole_seconds > log.requests / 2 && needs_fine_timing(rule, log) {
        notes.push(
            "its limit is finer than the log's timestamps, which are whole seconds. Each second's \
             requests are replayed at one instant, so the refusals are an estimate."
                .into(),
        );
    }
    if rule.is_per_node() {
        notes.push("it counts on each node, and all these logs are replayed as one node.".into());
    }
    notes
}

fn needs_fine_timing(rule: &Rule, log: &Summary) -> bool {
    let Some(quota) = rule.quota().filter(|quota| quota.count() > 0) else {
        return rule.slots().is_some() && log.with_duration > 0;
    };
    let refill = quota.period().as_secs_f64() * quota.burst_size() as f64 / quota.count() as f64;
    match rule.resolved_algorithm() {
        // Such windows start on whole seconds, so a request is in the right one.
        Some(Algorithm::FixedWindow) => quota.period().subsec_nanos() != 0,
        _ => refill < FINE_TIMING.as_secs_f64(),
    }
}
