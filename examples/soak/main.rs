//! Three `server` nodes under load and reloads, while their Redis suffers the faults of `faults.rs`. A fifth as long
//! again follows on Sentinel.
//!
//! ```sh
//! scripts/soak 600
//! ```
//!
//! It prints what it saw, and exits with 1 if a promise was broken. It needs `redis-server` and `ps`, and
//! uses the features `config`, `metrics` and `redis`.

mod faults;
mod ledger;
#[path = "../../tests/support/mod.rs"]
mod support;
mod traffic;

use std::{
    path::{Path, PathBuf},
    process::{Command, ExitCode},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use clap::Parser;
use faults::{Deployment, Faults, ROUND};
use ledger::{CLIENTS, LEDGERS};
use support::{redis::Sentinels, server::Server};
use tokio::{task::JoinSet, time::sleep};
use traffic::{HANG, POLICIES, RATE, Tally, call, rules};

const NODES: usize = 3;
const CALLERS: usize = 48;

/// The seconds that a node may take to return to Redis.
const RETURN: f64 = 3.0;

#[derive(Parser)]
struct Flags {
    /// How long to run, rounded down to whole rounds of 30 s.
    #[arg(default_value_t = 600, value_parser = clap::value_parser!(u64).range(ROUND..))]
    seconds: u64,
    /// The `tower-quota` program, whose `usage` command reads the fixed windows.
    #[arg(long)]
    cli: PathBuf,
}

/// What was done to the fleet, and what that cost it.
#[derive(Default)]
struct History {
    faults: Faults,
    reloads: u32,
    /// Each second's resident megabytes of the largest node.
    memory: Vec<f64>,
}

fn megabytes(node: &Server) -> f64 {
    let ps =
        Command::new("ps").args(["-o", "rss=", "-p", &node.process.0.id().to_string()]).output();
    String::from_utf8(ps.unwrap().stdout).unwrap().trim().parse::<f64>().unwrap() / 1_024.0
}

async fn disturb(redis: &mut Deployment, nodes: &[Server], seconds: u64) -> History {
    let (mut faults, mut reloads, mut memory) = (Faults::default(), 0, Vec::new());
    let ticks = || tokio::time::interval(Duration::from_secs(1));
    let on_redis = async {
        let mut ticks = ticks();
        for second in 0..seconds {
            ticks.tick().await;
            redis.disturb(second % ROUND, &mut faults).await;
        }
    };
    let on_nodes = async {
        let mut ticks = ticks();
        for second in 0..seconds {
            ticks.tick().await;
            // Seven does not divide a round, so reloads meet every fault.
            if second % 7 == 3 {
                reloads += 1;
                nodes.iter().for_each(|node| std::fs::write(&node.rules, rules(reloads)).unwrap());
            }
            memory.push(nodes.iter().map(megabytes).fold(0.0, f64::max));
        }
    };
    tokio::join!(on_redis, on_nodes);
    History { faults, reloads, memory }
}

/// The least and the most that a policy's rule may admit in `seconds`.
fn promise(policy: &str, history: &History, seconds: f64) -> (f64, f64) {
    let (rate, outages) = (RATE as f64, f64::from(history.faults.count()));
    let down = history.faults.away.as_secs_f64();
    let away = down + outages * RETURN;
    // The first burst, and a new one each time that Redis starts empty or has been left to refill.
    let exact = rate * (seconds + 1.0 + outages);
    match policy {
        "deny" => (rate * (seconds - away), exact - rate * (down - outages).max(0.0)),
        // A node may be on its share while another is back on Redis.
        "split" => (0.95 * rate * seconds, exact + rate * outages),
        _ => (0.95 * rate * seconds, exact + rate * away * (NODES - 1) as f64),
    }
}

#[tokio::main]
async fn main() -> ExitCode {
    let Flags { seconds, cli } = Flags::parse();
    let rounds = seconds / ROUND;
    let alone = run(Deployment::one_server(), rounds * ROUND, &cli).await;
    let sentinel =
        run(Deployment::Sentinel(Sentinels::start()), rounds.div_ceil(5) * ROUND, &cli).await;
    if alone && sentinel { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Returns whether every promise was kept.
async fn run(mut redis: Deployment, seconds: u64, cli: &Path) -> bool {
    let nodes = [(); NODES].map(|()| Server::start(&rules(0), Some(&redis.url())));
    // The nodes count one another by their heartbeats.
    sleep(Duration::from_secs(2)).await;

    let (tally, start) = (Arc::<Mutex<Tally>>::default(), Instant::now());
    let end = start + Duration::from_secs(seconds);
    let callers =
        nodes.iter().cycle().take(CALLERS).map(|node| call(node.address, end, tally.clone()));
    let callers: JoinSet<()> = callers.collect();
    let history = disturb(&mut redis, &nodes, seconds).await;
    callers.join_all().await;
    let (tally, elapsed) =
        (std::mem::take(&mut *tally.lock().unwrap()), start.elapsed().as_secs_f64());

    let History { faults, reloads, memory } = &history;
    let requests: u64 = tally.statuses.values().sum();
    println!("{elapsed:.0} s, {requests} requests, {} new clients", tally.new_clients);
    println!("{faults:.0?}, {reloads} reloads");
    let mut all_kept = true;
    let mut check = |kept: bool, figures: String| {
        println!("{} {figures}", if kept { "ok    " } else { "BROKEN" });
        all_kept &= kept;
    };
    check(tally.wrong() == 0, format!("{} answers were a 500 or otherwise wrong", tally.wrong()));
    let (unanswered, slowest) = (tally.unanswered, tally.slowest);
    check(
        unanswered == 0,
        format!("{unanswered} had no answer in {HANG:?}; the slowest took {slowest:.0?}"),
    );
    for policy in POLICIES {
        let (admitted, (least, most)) =
            (tally.admitted(policy), promise(policy, &history, elapsed));
        let figures = format!("{policy} admitted {admitted}, of {least:.0} to {most:.0} allowed");
        check((least..=most).contains(&(admitted as f64)), figures);
    }
    // The nodes send what they still owe.
    sleep(Duration::from_secs_f64(RETURN)).await;
    for (rule, _) in LEDGERS {
        let (ran, missing, excess) = tally.ledger.compare(rule, &rules(0), &redis.url(), cli).await;
        let mut in_doubt = 0.0;
        for node in &nodes {
            in_doubt += node.metric(&["settlements_dropped_total", rule, "reply_lost"]).await;
        }
        let figures = format!(
            "{rule} must hold {ran}; Redis lacks {missing} and has {excess} too many, with {in_doubt} calls in doubt"
        );
        // A key that has gone back to an older copy may miss what the other nodes charged before the merge.
        let before_merges =
            (faults.old_snapshots + faults.failovers) * CLIENTS * (NODES as u32 - 1);
        check(
            excess as f64 <= in_doubt && missing as f64 <= in_doubt + f64::from(before_merges),
            figures,
        );
    }
    let (first, second) = memory.split_at(memory.len() / 2);
    let [first, second] = [first, second].map(|half| half.iter().copied().fold(0.0, f64::max));
    let figures =
        format!("a node peaked at {first:.1} MB in the first half, {second:.1} MB in the second");
    if seconds > ROUND {
        check(second <= 1.1 * first + 2.0, figures);
    } else {
        println!("       {figures}; one round is too short to judge that");
    }
    for node in &nodes {
        let applied = node.metric(&["reloads_total", "applied"]).await;
        let back = node.metric(&["store_breaker"]).await == 0.0;
        let figures =
            format!("{} applied {applied} reloads; on Redis at the end: {back}", node.address);
        // The last edition may not have been read yet.
        check(back && applied + 1.0 >= f64::from(*reloads), figures);
    }
    all_kept
}
