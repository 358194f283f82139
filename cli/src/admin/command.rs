//! Runs the commands, and prints where the client stands afterwards.

use std::{io::Write, time::Duration};

use anyhow::{Context, bail, ensure};
use tower_quota::{Algorithm, Reason, Rule, StoreError};

use super::{
    client::{ClientOptions, Target},
    fleet::FleetOptions,
};
use crate::{
    limits,
    terminal::{Table, counted, duration, number, printable},
};

#[derive(Debug, clap::Subcommand)]
pub enum Admin {
    /// Show what one client has left in a live store
    Status(ClientOptions),
    /// Refuse one client for a time, on every node
    Block {
        #[command(flatten)]
        client: ClientOptions,
        /// How long, such as 15m or 7days
        #[arg(long = "for", value_name = "DURATION", value_parser = humantime::parse_duration)]
        time: Duration,
    },
    /// End one client's block, and keep what it has used
    Unblock(ClientOptions),
    /// Give one client more quota under one rule, until its period ends
    Grant {
        #[command(flatten)]
        client: ClientOptions,
        /// How much more
        #[arg(value_parser = clap::value_parser!(u64).range(1..))]
        amount: u64,
    },
    /// Give one client its whole quota again, and end its block
    Reset(ClientOptions),
    /// List the clients that are blocked in a live store
    Blocked {
        #[command(flatten)]
        fleet: FleetOptions,
        /// The most clients to list
        #[arg(long, value_name = "COUNT", default_value_t = 1_000)]
        top: usize,
    },
}

pub async fn run(command: &Admin, out: &mut dyn Write) -> anyhow::Result<()> {
    let options = match command {
        Admin::Blocked { fleet, top } => return list_blocked(fleet, *top, out).await,
        Admin::Block { time, .. } if time.is_zero() => {
            bail!("--for must be above 0; `unblock` ends a block")
        }
        Admin::Status(client)
        | Admin::Unblock(client)
        | Admin::Reset(client)
        | Admin::Block { client, .. }
        | Admin::Grant { client, .. } => client,
    };
    let fleet = options.fleet.join()?;
    let targets = options.targets(&fleet).await?;
    let mut notes = options.notes(&fleet, &targets);
    let chosen = choose(command, options, targets, &mut notes).await;
    let outcome = match chosen {
        Ok(targets) => apply(command, &options.client, &targets, out).await,
        Err(error) => Err(error),
    };
    notes.iter().try_for_each(|note| writeln!(out, "{}", printable(note)))?;
    outcome
}

/// Those of `targets` that `command` acts on. It is an error if there is none.
async fn choose<'a>(
    command: &Admin,
    options: &ClientOptions,
    mut targets: Vec<Target<'a>>,
    notes: &mut Vec<String>,
) -> anyhow::Result<Vec<Target<'a>>> {
    let client = &*options.client;
    let never_seen = format!(
        "{client:?} was never seen, or all that it used has expired; check the key and --prefix"
    );
    let is_known = targets.iter().any(|target| target.has_seen_client);
    match command {
        Admin::Status(_) if !is_known => notes.push(never_seen),
        Admin::Reset(_) | Admin::Unblock(_) if !is_known => bail!("nothing was done: {never_seen}"),
        Admin::Reset(_) => targets.retain(|target| target.has_seen_client),
        Admin::Unblock(_) => {
            for target in std::mem::take(&mut targets) {
                if target.limiter.try_peek(client).await?.reason() == Some(Reason::Blocked) {
                    targets.push(target);
                }
            }
            ensure!(!targets.is_empty(), "nothing was done: {client:?} has no block");
        }
        // A rule blocks an address's network and a `Limiter` its text, so no one `unblock` would end both.
        Admin::Block { .. } if !options.is_address() => {
            let twins: Vec<_> = targets.iter().filter_map(|it| options.unseen_twin(it)).collect();
            targets.extend(twins);
        }
        Admin::Grant { .. } => {
            let mut names: Vec<_> = targets.iter().map(|target| &*target.limit.name).collect();
            names.dedup();
            ensure!(
                names.len() == 1,
                "a grant is for one rule; pick one of {} with --rule",
                names.join(", ")
            );
            if let Some(twin) = options.unseen_twin(&targets[0]) {
                let mut receiver = "the layer's rule";
                if !targets[0].has_keys().await && twin.has_keys().await {
                    (targets[0], receiver) = (twin, "the Limiter that was built alone");
                }
                notes.push(format!("{client:?} was never seen, so the grant is for {receiver}"));
            }
        }
        _ => {}
    }
    Ok(targets)
}

/// Does `command` under each of `targets`. Those that were done before one fails are still printed.
async fn apply(
    command: &Admin,
    client: &str,
    targets: &[Target<'_>],
    out: &mut dyn Write,
) -> anyhow::Result<()> {
    let mut table = Table::new(&["Rule", "Limit", ">Left", "Full in", "Next request", ">Used"]);
    let mut outcome = Ok(());
    for target @ Target { limit, limiter, .. } in targets {
        let changed = async {
            match command {
                Admin::Block { time, .. } => limiter.block(client, *time).await?,
                Admin::Unblock(_) => limiter.unblock(client).await?,
                Admin::Grant { amount, .. } => limiter.grant(client, *amount).await?,
                Admin::Reset(_) => limiter.reset(client).await?,
                Admin::Status(_) | Admin::Blocked { .. } => {}
            }
            cells(target, client, matches!(command, Admin::Status(_))).await
        };
        match changed.await {
            Ok(cells) => table.row(cells),
            Err(error) => {
                outcome = Err(failure(error)).with_context(|| format!("rule {:?}", limit.name));
                break;
            }
        }
    }
    if !table.is_empty() {
        write!(out, "{table}")?;
    }
    outcome
}

fn failure(error: StoreError) -> anyhow::Error {
    match error {
        StoreError::Timeout | StoreError::ReplyLost => {
            anyhow::anyhow!(
                "{error}, so a change may have been made; see `status` before you repeat one"
            )
        }
        _ => error.into(),
    }
}

async fn cells(
    target: &Target<'_>,
    client: &str,
    is_status: bool,
) -> Result<[String; 6], StoreError> {
    let (name, rule) = (target.limit.label(target.origin), target.limit.rule.as_ref());
    let decision = target.limiter.try_peek(client).await?;
    let has_slots = rule.and_then(Rule::slots).is_some();
    let wait = decision.retry_after().map(duration);
    let is_unknown = is_status && !target.has_seen_client;
    let next = match (decision.reason(), wait) {
        _ if is_unknown => "never seen".into(),
        (None, _) => "passes".into(),
        (Some(Reason::Blocked), Some(wait)) => format!("blocked for {wait}"),
        (Some(Reason::InFlight), _) => "refused until a slot is free".into(),
        (Some(_), Some(wait)) => format!("refused for {wait}"),
        (Some(_), None) => "refused".into(),
    };
    let limit = match decision.quota().filter(|_| !has_slots) {
        Some(quota) => limits::describe_quota(quota),
        None => format!("{} in flight", decision.limit()),
    };
    let left = Some(decision.remaining()).filter(|_| decision.limit() != u64::MAX && !is_unknown);
    let full_in =
        Some(decision.full_in()).filter(|time| !time.is_zero() && !has_slots && !is_unknown);
    let is_fixed =
        rule.is_none_or(|rule| rule.resolved_algorithm() == Some(Algorithm::FixedWindow));
    let used = match is_fixed && !is_unknown {
        true => number(target.limiter.usage(client).await?.current.used),
        false => "-".into(),
    };
    let (left, full_in) = (left.map_or("-".into(), number), full_in.map_or("-".into(), duration));
    Ok([name, limit, left, full_in, next, used])
}

async fn list_blocked(
    options: &FleetOptions,
    top: usize,
    out: &mut dyn Write,
) -> anyhow::Result<()> {
    let (fleet, mut blocked) = (options.join()?, Vec::new());
    for limit in &fleet.limits {
        let before = blocked.len();
        for (origin, limiter) in limit.limiters() {
            let clients = limiter.blocked(top.saturating_add(1) - blocked.len()).await?;
            blocked.extend(clients.into_iter().map(|client| (limit.label(origin), client)));
        }
        if limit.rule.is_none() && blocked.len() == before && before <= top {
            return Err(fleet.no_such_rule(&limit.name));
        }
    }
    let has_more = blocked.len() > top;
    blocked.truncate(top);
    blocked.sort_by_key(|(label, client)| (label.clone(), std::cmp::Reverse(client.remaining)));

    let mut table = Table::new(&["Rule", "Client", "Blocked for"]);
    for (label, client) in &blocked {
        let hidden = || "(hidden: the rule has no `reveal_key`)".into();
        let key = client.key.as_ref().map_or_else(hidden, |key| printable(&key.to_string()));
        table.row([label.clone(), key, duration(client.remaining)]);
    }
    if !table.is_empty() {
        writeln!(out, "{table}")?;
    }
    let blocks = counted(blocked.len() as u64, "block");
    writeln!(out, "{blocks}{}", if has_more { ", and more that --top lists" } else { "" })?;
    Ok(())
}
