//! Writes the sample, and replays it for the demo.

use std::{
    fs::{self, File},
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
};

use anyhow::Context;

use super::{format::Format, traffic::Traffic};
use crate::{
    log::LogOptions,
    replay::{self, Replay},
};

const RULES: &str = include_str!("rules.toml");

#[derive(Debug, clap::Args)]
pub struct Sample {
    /// How many days of traffic, each about 170,000 lines from the same clients
    #[arg(long, default_value_t = 1)]
    days: u16,

    #[arg(long, value_enum, default_value_t = Format::Combined)]
    format: Format,

    /// The same seed gives the same log
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

#[derive(Debug, clap::Args)]
pub struct Demo {
    /// Where to write access.log, rules.toml and report.html
    #[arg(default_value = "tower-quota-demo")]
    folder: PathBuf,

    /// Do not show the page in a browser
    #[arg(long)]
    no_open: bool,
}

pub fn sample(options: &Sample, out: &mut dyn Write) -> io::Result<()> {
    let mut traffic = Traffic::new(options.days, options.seed);
    traffic.try_for_each(|request| options.format.write(&request, out))?;
    out.flush()
}

pub fn demo(options: &Demo, out: &mut dyn Write) -> anyhow::Result<()> {
    let folder = &options.folder;
    let (rules, log) = (folder.join("rules.toml"), folder.join("access.log"));
    fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    write_if_missing(&rules, |file| file.write_all(RULES.as_bytes()))?;
    write_if_missing(&log, |file| {
        sample(&Sample { days: 1, format: Format::Combined, seed: 1 }, file)
    })?;
    let replay = Replay {
        rules,
        logs: LogOptions {
            paths: vec![log],
            fields: Vec::new(),
            app_log: false,
            reorder: LogOptions::REORDER,
        },
        against: None,
        html: Some(folder.join("report.html")),
        open: !options.no_open,
        json: false,
        top: Replay::TOP,
    };
    replay::run(&replay, out)
}

/// A file that is there already stays: it may be rules that were edited since, or a real log.
fn write_if_missing(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> anyhow::Result<()> {
    let written = File::create_new(path).map(BufWriter::new).and_then(|mut file| {
        write(&mut file)?;
        file.flush()
    });
    match written {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        written => written.with_context(|| format!("cannot write {}", path.display())),
    }
}
