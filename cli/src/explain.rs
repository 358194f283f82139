//! The `explain` command: what the rules make of one request.

use std::{
    io::Write,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
};

use anyhow::{Context, ensure};
use http::{HeaderName, HeaderValue, Method, Request, Uri, header};
use tower_quota::{Effect, Rule, RuleExplanation};

use crate::{
    limits, rules_file,
    terminal::{Table, printable},
};

#[derive(Debug, clap::Args)]
pub struct Explain {
    /// The rules file
    rules: PathBuf,

    /// Such as GET
    #[arg(value_parser = |text: &str| text.to_ascii_uppercase().parse::<Method>())]
    method: Method,

    /// A whole URL, or a path with its query
    url: Uri,

    /// A header of the request, such as 'x-forwarded-for: 198.51.100.7'
    #[arg(short = 'H', long = "header", value_name = "NAME: VALUE", value_parser = parse_header)]
    headers: Vec<(HeaderName, HeaderValue)>,

    /// The request's body, for `json:` and `form:` sources, or @FILE to read it from a file
    #[arg(short = 'd', long, value_name = "TEXT")]
    body: Option<String>,

    /// The address that the connection comes from, which is the proxy's if there is one
    #[arg(long, value_name = "ADDRESS", default_value = "192.0.2.1", value_parser = parse_peer)]
    peer: IpAddr,

    /// What one of the program's extractors yields for this request. The others yield nothing
    #[arg(long = "extractor", value_name = "NAME=VALUE", value_parser = parse_extractor)]
    extractors: Vec<(String, String)>,
}

fn parse_header(text: &str) -> anyhow::Result<(HeaderName, HeaderValue)> {
    let (name, value) = text.split_once(':').context("write it as 'NAME: VALUE'")?;
    Ok((name.trim().parse()?, HeaderValue::from_bytes(value.trim().as_bytes())?))
}

fn parse_peer(text: &str) -> anyhow::Result<IpAddr> {
    Ok(text.parse().or_else(|error| text.parse().map(|it: SocketAddr| it.ip()).or(Err(error)))?)
}

fn parse_extractor(text: &str) -> anyhow::Result<(String, String)> {
    let (name, value) = text.split_once('=').context("write it as NAME=VALUE")?;
    Ok((name.trim().into(), value.into()))
}

pub async fn run(options: &Explain, out: &mut dyn Write) -> anyhow::Result<()> {
    let rules = rules_file::load(&options.rules)?;
    let sources = rules.sources();
    for (name, _) in &options.extractors {
        let is_read = sources.iter().any(|source| source.extractor_name() == Some(name));
        ensure!(is_read, "--extractor names {name:?}, which no rule reads");
    }
    let given = |name: &str| {
        let value = options.extractors.iter().rfind(|(given, _)| given == name);
        rules_file::constant(value.map(|(_, value)| value.clone()))
    };
    let layer = rules_file::builder(rules.clone(), given).build();
    let layer = layer.with_context(|| format!("cannot use {}", options.rules.display()))?;
    let body = options.body.as_deref().unwrap_or_default();
    let body = match body.strip_prefix('@') {
        Some(file) => std::fs::read(file).with_context(|| format!("cannot read {file}"))?,
        None => body.into(),
    };
    let explanation = layer.handle().explain_with_body(&request(options)?, body).await;

    match explanation.client {
        Some(client) if client != options.peer => {
            writeln!(out, "Client: {client}, through the proxy {}", options.peer)?;
        }
        _ => writeln!(out, "Client: {}, the connection's peer", options.peer)?,
    }
    if explanation.exempt {
        writeln!(out, "The request is exempt, so no rule applies.")?;
    } else if explanation.priority {
        writeln!(out, "The request has priority, so it may use what rules keep in `reserve`.")?;
    }
    let mut table = Table::new(&["Rule", "Applies", ""]);
    for (rule, explained) in rules.iter().zip(&explanation.rules) {
        let (applies, details) = describe(rule, explained);
        table.row([printable(rule.name()), applies.into(), printable(&details)]);
    }
    write!(out, "\n{table}")?;
    Ok(())
}

fn request(options: &Explain) -> anyhow::Result<Request<()>> {
    let url = &options.url;
    ensure!(
        url.scheme().is_some() || url.authority().is_none(),
        "the URL must start with /, http:// or https://"
    );
    let target = url.path_and_query().map_or("/", |target| target.as_str());
    let builder = Request::builder().method(&options.method).uri(target);
    let mut request = builder.extension(SocketAddr::new(options.peer, 0)).body(())?;
    request.headers_mut().extend(options.headers.iter().cloned());
    // As with curl, a `Host` header comes before the URL's host.
    if let Some(host) = url.host() {
        request.headers_mut().entry(header::HOST).or_insert(host.parse()?);
    }
    Ok(request)
}

fn describe(rule: &Rule, explained: &RuleExplanation) -> (&'static str, String) {
    match &explained.effect {
        Effect::Charged { keys, plan, quota, cost, period, has_unreadable_anchor, .. } => {
            let keys: Vec<_> = keys.iter().map(ToString::to_string).collect();
            let quota = quota.map_or_else(|| limits::describe(rule), limits::describe_quota);
            let plan = plan.as_ref().map(|plan| format!(" (plan {plan})")).unwrap_or_default();
            let mut details =
                format!("key {}; quota {quota}{plan}; cost {cost}", keys.join(" and "));
            if let Some(period) = period {
                let [start, end] =
                    [period.start, period.end].map(humantime::format_rfc3339_seconds);
                details += &format!("; period {start} to {end}");
            }
            if *has_unreadable_anchor {
                details += " (the anchor is no date or time, so it is left out)";
            }
            (if explained.shadow { "in shadow" } else { "yes" }, details)
        }
        Effect::Skipped(why) => ("no", why.clone()),
        Effect::Rejected(status, why) => ("rejects", format!("{status}: {why}")),
        other => ("", format!("{other:?}")),
    }
}
