//! The `tower-quota` command. It uses only the library's public API, and decides every request with
//! the real layer.

mod admin;
mod check;
mod explain;
mod limits;
mod log;
mod notes;
mod player;
mod replay;
mod rules_file;
mod sample;
mod suggest;
mod terminal;
mod usage;

use std::{
    io::{self, BufWriter, Write},
    process::ExitCode,
};

use clap::Parser;
use tracing_subscriber::filter::LevelFilter;

/// See who a rate limit would refuse before it is deployed, and manage clients once it is.
///
/// The exit code is 0, or 2 with the reason on standard error.
#[derive(Debug, Parser)]
#[command(name = "tower-quota", version)]
enum Command {
    /// Check a rules file, for example in CI
    Check(check::Check),
    /// Show what the rules make of one request
    Explain(explain::Explain),
    /// Replay access logs, and show who the rules would have refused
    Replay(replay::Replay),
    /// Find the smallest limits that leave 99%, 99.9% and all of a log's clients untouched
    Suggest(suggest::Suggest),
    #[command(flatten)]
    Admin(admin::Admin),
    /// List what each client of a rule has used, highest first
    Usage(usage::Options),
    /// Print a made-up access log
    Sample(sample::Sample),
    /// Replay a made-up log, and show the page
    Demo(sample::Demo),
}

fn main() -> ExitCode {
    let command = Command::parse();
    let mut out = BufWriter::new(io::stdout());
    let result = run(&command, &mut out);
    let flushed = out.flush();
    match result.and_then(|()| Ok(flushed?)) {
        Ok(()) => ExitCode::SUCCESS,
        // The reader has all it wants, as `| head` does.
        Err(error) if error.downcast_ref().is_some_and(is_broken_pipe) => ExitCode::SUCCESS,
        Err(error) => {
            let lines: Vec<_> = format!("{error:#}").lines().map(terminal::printable).collect();
            eprintln!("error: {}", lines.join("\n"));
            ExitCode::from(2)
        }
    }
}

fn is_broken_pipe(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::BrokenPipe
}

/// The library logs why a store cannot be reached, and what looks wrong in rules that it accepts.
fn show_library_warnings() {
    let subscriber = tracing_subscriber::fmt().with_max_level(LevelFilter::WARN);
    subscriber.without_time().with_target(false).with_writer(io::stderr).init();
}

fn run(command: &Command, out: &mut dyn Write) -> anyhow::Result<()> {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build();
    if matches!(command, Command::Check(_) | Command::Admin(_) | Command::Usage(_)) {
        show_library_warnings();
    }
    match command {
        Command::Explain(options) => runtime()?.block_on(explain::run(options, out)),
        Command::Admin(command) => runtime()?.block_on(admin::run(command, out)),
        Command::Usage(options) => runtime()?.block_on(usage::run(options, out)),
        Command::Check(options) => check::run(options, out),
        Command::Replay(options) => replay::run(options, out),
        Command::Suggest(options) => suggest::run(options, out),
        Command::Sample(options) => Ok(sample::sample(options, out)?),
        Command::Demo(options) => sample::demo(options, out),
    }
}
