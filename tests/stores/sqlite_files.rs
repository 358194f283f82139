//! What an operator may do to SQLite's files: name, copy, delete, protect and damage them.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use futures_util::future::join_all;
use tower_quota::{Reason, open_store};

use crate::{
    child::{self, Child},
    common::*,
    sqlite::{file, store},
    support::logs::Logs,
};

const SUFFIXES: [&str; 3] = ["", "-wal", "-shm"];

/// What `key` has left in a copy of the file alone. Another process copies it, since closing a file drops this
/// process's locks on it.
async fn left_in_copy(path: &str, key: &str) -> u64 {
    let (_folder, copy) = file();
    assert!(std::process::Command::new("cp").args([path, &copy]).status().unwrap().success());
    hundred(store(&copy)).try_peek(key).await.unwrap().remaining()
}

#[test]
fn a_urls_parameters_are_no_part_of_the_name() {
    let (folder, path) = file();
    let error =
        |query: &str| open_store(format!("sqlite://{path}?{query}")).unwrap_err().to_string();
    assert!(error("mode=rw").contains("no such file"));
    for query in ["mode=ro", "mode=memory", "vfs=unix-none"] {
        assert!(error(query).contains("takes only"), "{query}");
    }
    let misnamed = format!("{path}?mode=rwc");
    fs::write(&misnamed, "").unwrap();
    assert!(error("mode=rwc").contains("rename"));
    fs::remove_file(misnamed).unwrap();

    for end in ["?mode=rwc", "?mode=rw", "%3F"] {
        open_store(format!("sqlite://{path}{end}")).unwrap();
    }
    let mut names: Vec<_> =
        fs::read_dir(&folder).unwrap().map(|it| it.unwrap().file_name()).collect();
    names.sort();
    assert_eq!(names, ["quota.db", "quota.db?"]);
}

#[tokio::test]
async fn new_files_are_their_owners_alone_and_a_flush_makes_the_database_whole() {
    let (_folder, path) = file();
    let limiter = hundred(open_store(format!("sqlite:{path}")).unwrap());
    reaches_store(&limiter).await;
    assert_eq!(admitted(&limiter, "ann", 30).await, 30);
    for suffix in SUFFIXES {
        let mode = fs::metadata(format!("{path}{suffix}")).unwrap().permissions().mode();
        assert_eq!(mode & 0o777, 0o600, "{suffix}");
    }
    limiter.flush().await.unwrap();
    assert_eq!(left_in_copy(&path, "ann").await, 70);
}

#[tokio::test]
async fn files_that_are_deleted_in_use_are_noticed_and_written_again() {
    let cases = [&[""][..], &["-wal"], &["-shm"], &["-wal", "-shm"], &SUFFIXES];
    // With no request after the deletion, the flush is the first to meet it.
    for (deleted, later) in cases.into_iter().flat_map(|deleted| [(deleted, 5), (deleted, 0)]) {
        let ((_folder, path), logs) = (file(), Logs::capture());
        let limiter = hundred(store(&path));
        assert_eq!(admitted(&limiter, "ann", 30).await, 30);
        deleted.iter().for_each(|suffix| fs::remove_file(format!("{path}{suffix}")).unwrap());
        assert_eq!(admitted(&limiter, "bob", later).await, later);
        limiter.flush().await.unwrap();
        assert_eq!(logs.count("deleted or replaced"), 1, "{deleted:?}: {}", logs.text());
        let left = [left_in_copy(&path, "ann").await, left_in_copy(&path, "bob").await];
        assert_eq!(left, [70, 100 - later as u64], "{deleted:?}");
    }
}

#[tokio::test]
async fn a_read_only_folder_is_used_once_it_is_mended() {
    if let Some(path) = child::argument() {
        let set_modes = |folder, file| {
            let set = |path: &Path, mode| fs::set_permissions(path, Permissions::from_mode(mode));
            SUFFIXES.iter().for_each(|it| set(format!("{path}{it}").as_ref(), file).unwrap());
            set(Path::new(&path).parent().unwrap(), folder).unwrap();
        };
        set_modes(0o500, 0o400);
        let (logs, limiter) = (Logs::capture(), hundred(store(&path)));
        for _ in 0..6 {
            assert_eq!(reason(&limiter, "ann").await, Some(Reason::StoreUnavailable));
            tokio::time::sleep(SECOND / 10).await;
            _ = limiter.try_peek("bob").await;
        }
        assert_eq!(logs.count("readonly database"), 1, "{}", logs.text());
        set_modes(0o700, 0o600);
        reaches_store(&limiter).await;
        return child::say(admitted(&limiter, "ann", 200).await);
    }
    // The child gets all three files, as a process leaves them when it exits.
    let ((_folder, path), (_other, copy)) = (file(), file());
    let limiter = hundred(store(&path));
    assert_eq!(admitted(&limiter, "ann", 30).await, 30);
    for suffix in SUFFIXES {
        fs::copy(format!("{path}{suffix}"), format!("{copy}{suffix}")).unwrap();
    }
    // Root obeys a file's mode only without this capability.
    let setup = r#"[ "$(id -u)" != 0 ] || set -- setpriv --bounding-set=-dac_override "$@""#;
    assert_eq!(Child::spawn(setup, &copy).hear().await.as_deref(), Some("70"));
}

#[tokio::test]
async fn a_corrupt_page_is_logged_once_and_a_new_file_mends_it() {
    let ((_folder, path), (_other, copy)) = (file(), file());
    let keys: Vec<_> = (0..200).map(|n| format!("client {n}")).collect();
    let limiter = hundred(store(&path));
    join_all(keys.iter().map(|key| reason(&limiter, key.as_str()))).await;
    limiter.flush().await.unwrap();
    let mut bytes = fs::read(&path).unwrap();
    bytes[10 * 1_024..][..1_024].fill(0xff);
    fs::write(&copy, bytes).unwrap();

    let (logs, limiter) = (Logs::capture(), hundred(store(&copy)));
    let reasons = join_all(keys.iter().map(|key| reason(&limiter, key.as_str()))).await;
    assert!(reasons.contains(&Some(Reason::StoreUnavailable)), "no key is on that page");
    for key in keys.iter().take(8) {
        tokio::time::sleep(SECOND / 10).await;
        assert_eq!(reason(&limiter, key.as_str()).await, Some(Reason::StoreUnavailable));
    }
    let lines = ["lost SQLite", "the file is corrupt", "SQLite is back"];
    assert_eq!(lines.map(|line| logs.count(line)), [1, 1, 0], "{}", logs.text());
    fs::remove_file(&copy).unwrap();
    reaches_store(&limiter).await;
    assert_eq!(admitted(&limiter, "ann", 200).await, 100);
}
