//! Merges logs by time.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap},
    path::{Path, PathBuf},
    sync::mpsc::{SyncSender, sync_channel},
    thread,
};

use anyhow::{bail, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::{
    entry::Entry,
    file::{FORMATS, LogFile, Parser, display_name, is_stdin},
    mapping::{FieldFlag, Mapping},
    sorter::{Batch, Sorter},
    summary::Summary,
};

/// How many requests are read from one file before the merge looks at the others again.
const BLOCK: usize = 64;
/// The memory that is allowed for each line that `--reorder` holds back: 64 MB in all by default.
const BYTES_PER_LINE: usize = 1_280;

/// The logs to read, and how.
#[derive(Debug, clap::Args)]
pub struct LogOptions {
    /// Access logs, plain or gzipped, in any order. `-` is standard input
    #[arg(value_name = "LOG", required = true)]
    pub paths: Vec<PathBuf>,

    /// Where the log keeps something, such as `header:x-api-key=api_key` or `account=remote_user`
    ///
    /// TARGET is a header, a cookie, `bearer`, `host` or an extractor's name, as the rules write it,
    /// or one of time, start, ip, request, method, path, query, status, duration, duration_ms,
    /// duration_us and duration_ns. FIELD is a JSON field (`a.b` if nested), a column's name or number, or the
    /// NAME of a trailing `NAME=VALUE`.
    #[arg(long = "field", value_name = "TARGET=FIELD")]
    pub fields: Vec<FieldFlag>,

    /// The logs have X-Forwarded-For as the application saw it, so the logged address is not appended
    ///
    /// Without this, a log is taken for that of the proxy in front of the application.
    #[arg(long)]
    pub app_log: bool,

    /// How many lines are held back, so that those out of order can be put in their place
    #[arg(long, value_name = "LINES", default_value_t = LogOptions::REORDER)]
    pub reorder: usize,
}

impl LogOptions {
    pub const REORDER: usize = 50_000;

    /// The most memory that the lines which are held back may take.
    fn reorder_bytes(&self) -> usize {
        self.reorder.max(Self::REORDER).saturating_mul(BYTES_PER_LINE)
    }

    /// What the report calls each log.
    pub fn names(&self) -> Vec<String> {
        self.paths.iter().map(|path| display_name(path)).collect()
    }
}

/// Gives `each` every request of the logs, in the order of arrival. The logs are read on another
/// thread meanwhile.
pub fn read(
    options: &LogOptions,
    mapping: &Mapping,
    each: impl FnMut(Batch) -> anyhow::Result<()>,
) -> anyhow::Result<Summary> {
    ensure!(
        options.paths.iter().filter(|path| is_stdin(path)).count() <= 1,
        "standard input can be read only once"
    );
    let summary = thread::scope(|scope| {
        let (sender, batches) = sync_channel(8);
        let reader = scope.spawn(move || merge(options, mapping, sender));
        batches.into_iter().try_for_each(each)?;
        reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })?;
    if summary.requests == 0 {
        if let Some(lines) = summary.unreadable.values().next() {
            bail!("{} has no request to replay: {}", options.names().join(", "), lines.cause);
        }
        bail!("{} has no readable line: it is empty.\n{FORMATS}", options.names().join(", "));
    }
    // Late lines all arrive at one instant, so many of them would be refused for no reason.
    if summary.late > summary.requests / 100 {
        bail!(
            "{} of {} lines are more than {} lines, or {} MB, out of order. Give each log as an argument of \
             its own and not joined to others, or raise --reorder",
            summary.late,
            summary.requests,
            options.reorder,
            options.reorder_bytes() / 1_000_000
        );
    }
    Ok(summary)
}

/// Reads from whichever file is furthest behind. A file stays closed until its time has come, since
/// a day of ALB's logs can be thousands of files.
fn merge(
    options: &LogOptions,
    mapping: &Mapping,
    sender: SyncSender<Batch>,
) -> anyhow::Result<Summary> {
    let progress = progress_bar(&options.paths);
    let mut behind = BinaryHeap::new();
    for (index, path) in options.paths.iter().enumerate() {
        behind.push(Reverse((first_time(path, mapping)?, index)));
    }
    let mut open = BTreeMap::new();
    let (mut parser, mut sorter) =
        (Parser::new(mapping), Sorter::new(sender, options.reorder_bytes()));
    while let Some(Reverse((_, index))) = behind.pop() {
        let mut file = match open.remove(&index) {
            Some(file) => file,
            None => LogFile::open(&options.paths[index], &progress)?,
        };
        if let Some(time) = read_block(&mut file, &mut parser, |entry| sorter.insert(entry))? {
            behind.push(Reverse((time, index)));
            open.insert(index, file);
        }
        // Each open file may be up to two blocks ahead of the others.
        sorter.release_all_but(options.reorder.saturating_add(open.len() * 2 * BLOCK))?;
    }
    Ok(Summary { late: sorter.finish()?, ..parser.summary })
}

/// Returns the earliest time in the block, or `None` if the file had no more. Going by the earliest
/// keeps one line with a date far ahead from holding up the rest of its file.
fn read_block(
    file: &mut LogFile,
    parser: &mut Parser<'_>,
    mut each: impl FnMut(Entry) -> anyhow::Result<()>,
) -> anyhow::Result<Option<u64>> {
    let mut earliest = None;
    for _ in 0..BLOCK {
        let Some(entry) = file.next(parser)? else { break };
        earliest = Some(entry.start.min(earliest.unwrap_or(u64::MAX)));
        each(entry)?;
    }
    Ok(earliest)
}

/// When the log at `path` starts. A pipe cannot be read twice, so it counts as the earliest.
fn first_time(path: &Path, mapping: &Mapping) -> anyhow::Result<u64> {
    if is_stdin(path) || path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
        return Ok(0);
    }
    let mut file = LogFile::open(path, &ProgressBar::hidden())?;
    Ok(read_block(&mut file, &mut Parser::new(mapping), |_| Ok(()))?.unwrap_or(0))
}

/// A bar that draws itself only on a terminal, and clears itself when dropped.
fn progress_bar(paths: &[PathBuf]) -> ProgressBar {
    let size = |path: &PathBuf| path.metadata().ok().filter(|it| it.is_file()).map(|it| it.len());
    let (bar, template) = match paths.iter().map(size).sum() {
        Some(total) => (ProgressBar::new(total), "{wide_bar} {bytes} of {total_bytes}, {eta} left"),
        None => (ProgressBar::no_length(), "{spinner} {bytes} read"),
    };
    bar.with_style(ProgressStyle::with_template(template).expect("the template is valid"))
        .with_finish(ProgressFinish::AndClear)
}
