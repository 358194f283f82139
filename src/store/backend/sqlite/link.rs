//! Keeps one connection to the file, and replaces it when the file is deleted, replaced or mended.
//!
//! SQLite notices none of these: it goes on with the files that it opened, and with the rights that it had then.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::SystemTime,
};

use sqlx::{Connection, SqliteConnection};

use super::file::{classify, code, connect};
use crate::store::backend::contract::BackendError;

// SQLite's primary result codes.
const READ_ONLY: i32 = 8;
const CORRUPT: i32 = 11;
const CANNOT_OPEN: i32 = 14;
const NOT_A_DATABASE: i32 = 26;

/// A file's device and inode; `None` if it is missing.
type Identity = Option<(u64, u64)>;

#[derive(Debug)]
pub(super) struct Link {
    pub sync_every_write: bool,
    path: PathBuf,
    open: Option<Open>,
    /// Counts the times that a file was deleted or replaced.
    losses: Arc<AtomicU64>,
    /// While this is set, a connection that can only read is of no use.
    was_read_only: bool,
    damage: Option<Damage>,
}

#[derive(Debug)]
struct Open {
    connection: SqliteConnection,
    /// The database, its `-wal` and its `-shm`, as they were opened.
    files: [(PathBuf, Identity); 3],
}

/// A corrupt page fails only the calls that reach it, so the store would be lost and back by turns. All calls
/// fail instead, until the file has changed.
#[derive(Debug)]
struct Damage {
    cause: String,
    file: (Identity, Option<SystemTime>),
}

impl Link {
    pub(super) fn new(path: PathBuf, losses: Arc<AtomicU64>) -> Self {
        Self {
            sync_every_write: false,
            path,
            open: None,
            losses,
            was_read_only: false,
            damage: None,
        }
    }

    pub(super) fn is_open(&self) -> bool {
        self.open.is_some()
    }

    /// A connection to the file that is at the path now.
    pub(super) async fn connection(&mut self) -> Result<&mut SqliteConnection, BackendError> {
        if let Some(damage) = self.damage.as_ref().filter(|it| it.file == stamp(&self.path)) {
            return Err(BackendError::Refused(damage.cause.clone().into()));
        }
        self.damage = None;
        if let Some(file) = self.open.as_ref().and_then(Open::lost_file) {
            tracing::warn!(
                file = %file.display(),
                "SQLite: a file was deleted or replaced while in use, so it is opened again"
            );
            self.losses.fetch_add(1, Relaxed);
            if let Some(open) = self.open.take() {
                open.abandon().await;
            }
        }
        let open = match self.open.take() {
            Some(open) => open,
            None => self.connect().await?,
        };
        Ok(&mut self.open.insert(open).connection)
    }

    async fn connect(&mut self) -> Result<Open, BackendError> {
        let mut connection = connect(&self.path, self.sync_every_write).await?;
        if self.was_read_only {
            let trial = sqlx::query("DELETE FROM tower_quota WHERE false");
            trial.execute(&mut connection).await.map_err(classify)?;
            self.was_read_only = false;
        }
        // SQLite keeps its other files beside the target of a symbolic link.
        let target = fs::canonicalize(&self.path).unwrap_or_else(|_| self.path.clone());
        let beside = |suffix: &str| {
            let mut name = target.clone().into_os_string();
            name.push(suffix);
            PathBuf::from(name)
        };
        let files = [self.path.clone(), beside("-wal"), beside("-shm")].map(|path| {
            let identity = identity(&path);
            (path, identity)
        });
        Ok(Open { connection, files })
    }

    /// Passes a call's result on, and closes a connection that would go on failing once the file is mended.
    pub(super) async fn outcome<T>(&mut self, result: sqlx::Result<T>) -> Result<T, BackendError> {
        let error = match result {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        let Some(code @ (READ_ONLY | CANNOT_OPEN | CORRUPT | NOT_A_DATABASE)) =
            code(&error).map(|code| code & 0xff)
        else {
            return Err(classify(error));
        };
        if let Some(open) = self.open.take() {
            _ = open.connection.close().await;
        }
        if matches!(code, READ_ONLY | CANNOT_OPEN) {
            self.was_read_only = true;
            return Err(classify(error));
        }
        let cause = format!("the file is corrupt, so restore it or delete it: {error}");
        self.damage = Some(Damage { cause: cause.clone(), file: stamp(&self.path) });
        Err(BackendError::Refused(cause.into()))
    }
}

impl Open {
    fn lost_file(&self) -> Option<&Path> {
        self.files.iter().find(|(path, opened)| identity(path) != *opened).map(|(path, _)| &**path)
    }

    /// Closes the connection after one of its files has gone.
    async fn abandon(mut self) {
        let [(database, opened), beside @ ..] = &self.files;
        // A deleted `-wal` can still be read through this connection, unless another process has begun a new one.
        if beside.iter().all(|(path, opened)| [None, *opened].contains(&identity(path))) {
            _ = sqlx::query("PRAGMA wal_checkpoint(TRUNCATE)").execute(&mut self.connection).await;
        }
        // The old database's `-wal` and `-shm` would corrupt the one that takes its place.
        if identity(database) != *opened {
            for (path, _) in beside.iter().filter(|(path, opened)| identity(path) == *opened) {
                _ = fs::remove_file(path);
            }
        }
        _ = self.connection.close().await;
    }
}

#[cfg(unix)]
fn identity(path: &Path) -> Identity {
    use std::os::unix::fs::MetadataExt;
    fs::metadata(path).ok().map(|file| (file.dev(), file.ino()))
}

/// Windows lets nobody delete or replace a file that SQLite has open.
#[cfg(not(unix))]
fn identity(path: &Path) -> Identity {
    path.exists().then_some((0, 0))
}

fn stamp(path: &Path) -> (Identity, Option<SystemTime>) {
    (identity(path), fs::metadata(path).and_then(|file| file.modified()).ok())
}
