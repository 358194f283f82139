//! One file, several processes, crashes, and files that cannot be used.

use std::{fs, path::Path};

use futures_util::future::join_all;
use tempfile::TempDir;
use tower_quota::{Limiter, ManualClock, Quota, Reason, SqliteBackend, SqliteStore};

use crate::{
    child::{self, Child},
    common::*,
    support::{
        logs::Logs,
        stores::{PATIENT, sqlite},
    },
};

const LIMIT: u64 = 1_000_000;

pub fn file() -> (TempDir, String) {
    let folder = TempDir::new().unwrap();
    let path = format!("{}/quota.db", folder.path().display());
    (folder, path)
}

pub fn store(path: &str) -> SqliteStore {
    SqliteStore::builder(SqliteBackend::open(path).unwrap()).deadline(PATIENT).open().unwrap()
}

fn million(path: &str) -> Limiter {
    strict(store(path)).limit(Quota::per_month(LIMIT)).build().unwrap()
}

#[tokio::test]
async fn what_was_admitted_survives_kill_9() {
    const CALLERS: usize = 16;
    if let Some(path) = child::argument() {
        let limiter = million(&path);
        let caller = async |_| {
            loop {
                _ = limiter.check("ann").await.unwrap();
                child::say("admitted");
            }
        };
        join_all((0..CALLERS).map(caller)).await;
    }
    let (_folder, path) = file();
    let mut admitted = 0;
    for kills in 1..=3 {
        let mut child = Child::spawn("", &path);
        while child.hear().await.is_some() {
            admitted += 1;
            if admitted % 500 == 0 {
                child.process.kill();
            }
        }
        // Each caller may have been charged for one request of which it had not yet told us.
        let charged = (LIMIT - million(&path).peek("ann").await.remaining()) as usize;
        assert!(admitted >= kills * 500, "the child ended by itself");
        assert!(
            (admitted..=admitted + kills * CALLERS).contains(&charged),
            "{charged} of {admitted}"
        );
    }
}

#[tokio::test]
async fn processes_that_start_together_on_a_new_file_admit_exactly_the_limit() {
    if let Some(path) = child::argument() {
        let limiter = strict(store(&path)).limit(Quota::per_month(1_000)).build().unwrap();
        for _ in 0..100 {
            for reason in join_all((0..5).map(|_| reason(&limiter, "ann"))).await {
                child::say(format!("{reason:?}"));
            }
        }
        return;
    }
    let (_folder, path) = file();
    let mut heard = Vec::new();
    for mut child in [(); 4].map(|()| Child::spawn("", &path)) {
        while let Some(line) = child.hear().await {
            heard.push(line);
        }
    }
    let count = |outcome: &str| heard.iter().filter(|line| *line == outcome).count();
    assert_eq!((count("None"), count("Some(Exhausted)")), (1_000, 1_000));
}

#[tokio::test]
async fn a_full_disk_is_logged_once_and_loses_nothing() {
    if let Some(path) = child::argument() {
        let (logs, limiter) = (Logs::capture(), million(&path));
        let mut admitted = 0;
        while reason(&limiter, "ann").await.is_none() {
            admitted += 1;
        }
        for _ in 0..8 {
            tokio::time::sleep(SECOND / 10).await;
            assert_eq!(reason(&limiter, "ann").await, Some(Reason::StoreUnavailable));
        }
        assert_eq!(logs.count("disk I/O error"), 1, "{}", logs.text());
        return child::say(admitted);
    }
    let (_folder, path) = file();
    // No file may grow past 200 blocks, and a write that would is an error and not a signal.
    let mut child = Child::spawn("trap '' XFSZ; ulimit -f 200", &path);
    let admitted: u64 = child.hear().await.unwrap().parse().unwrap();
    assert!(admitted > 0);
    assert_eq!(million(&path).peek("ann").await.remaining(), LIMIT - admitted);
}

#[tokio::test]
async fn a_file_that_is_not_ours_is_logged_once_and_left_as_it_is() {
    let text = |path: &str| fs::write(path, "a shopping list\n".repeat(100)).unwrap();
    let database = |path: &str| {
        sqlite(&format!("sqlite:{path}?mode=rwc"), "CREATE TABLE orders (id)").unwrap();
    };
    let newer = |path: &str| {
        let header = "PRAGMA application_id = 0x7471756f; PRAGMA user_version = 2";
        sqlite(&format!("sqlite:{path}?mode=rwc"), header).unwrap();
    };
    let cases = [
        (text as fn(&str), "not a database"),
        (database, "another program's"),
        (newer, "has format 2"),
    ];
    for (make, cause) in cases {
        let ((folder, path), logs) = (file(), Logs::capture());
        make(&path);
        let (before, limiter) = (fs::read(&path).unwrap(), hundred(store(&path)));
        for _ in 0..4 {
            assert_eq!(reason(&limiter, "ann").await, Some(Reason::StoreUnavailable));
            tokio::time::sleep(SECOND / 10).await;
        }
        assert_eq!(logs.count(cause), 1, "{}", logs.text());
        assert_eq!(fs::read(&path).unwrap(), before);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    }
}

#[test]
fn a_bad_path_is_an_error_that_names_it() {
    let (folder, _) = file();
    let missing = folder.path().join("missing/quota.db");
    for (path, cause) in [
        (&*missing, "No such file"),
        (folder.path(), "not a file"),
        (Path::new(""), "empty"),
        (Path::new(":memory:"), "need no store"),
        (Path::new("a\0b"), "NUL"),
    ] {
        let error = SqliteStore::open(path).unwrap_err().to_string();
        assert!(error.contains(&format!("{path:?}")) && error.contains(cause), "{error}");
    }
}

#[tokio::test]
async fn a_path_is_never_read_as_a_uri() {
    let (folder, _) = file();
    let path = format!("{}/a b%20?mode=ro#.db", folder.path().display());
    assert_eq!(reason(&hundred(store(&path)), "ann").await, None);
    assert!(fs::metadata(&path).unwrap().len() > 0);
}

#[test]
fn it_opens_outside_a_runtime_and_outlives_one() {
    let (_folder, path) = file();
    let limiter = hundred(store(&path));
    for left in [99, 98] {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        assert_eq!(runtime.block_on(limiter.check("ann")).unwrap().remaining(), left);
    }
}

/// The key and the value are those of format 1. A change to them needs a new version.
#[tokio::test]
async fn a_stored_row_keeps_its_format_and_hides_its_key() {
    let (_folder, path) = file();
    let store = SqliteStore::builder(SqliteBackend::open(&path).unwrap()).clock(ManualClock::new());
    let limiter = strict(store.deadline(PATIENT).open().unwrap()).limit(Quota::per_month(10));
    _ = limiter.build().unwrap().check_n("an-api-key", 3).await.unwrap();
    let rows = "SELECT key || ' ' || hex(value) FROM tower_quota WHERE key LIKE 'tq:api:%'";
    let [row] = &sqlite(&format!("sqlite:{path}"), rows).unwrap()[..] else {
        panic!("not one row")
    };
    let head = "tq:api:v1f47DE:#Mf0poAmVQYTCpCp3Zaea 010074710203";
    // The lineage is named by the real time.
    let lineage = &row[head.len()..][..16];
    let (month, now, end, one) =
        ("00403D7F5B020000", "0020479416BA0600", "00C05B3186BC0600", "0100000000000000");
    let (zero, three) = ("0000000000000000", "0300000000000000");
    let (ten, months) = ("0A00000000000000", "0500000000000000");
    let ledger = [
        lineage, zero, month, one, month, now, end, end, now, ten, zero, months, zero, one,
        lineage, lineage, three, zero, zero,
    ];
    let state = ["0000D53533E8461A", zero, zero, zero, zero, zero, zero];
    assert_eq!(*row, format!("{head}{}{}", ledger.concat(), state.concat()));
}
