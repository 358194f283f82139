//! Opens the file, and makes sure that it is ours before anything is written to it.
//!
//! This is a stored format. `docs/internals/stored-formats.md` describes it, and a change needs a new version.

use std::{fs::File, io, path::Path, time::Duration};

use sqlx::{
    AssertSqlSafe, ConnectOptions, Connection, SqliteConnection,
    sqlite::{SqliteConnectOptions, SqliteSynchronous},
};

use crate::store::backend::contract::BackendError;

/// "tquo", in the header field that says which program a file belongs to.
const APPLICATION_ID: i64 = 0x7471_756f;
const FORMAT: i64 = 1;
/// How long a statement waits for another process's write.
const BUSY_TIMEOUT: Duration = Duration::from_secs(3);

// SQLite's result codes. The low byte of an extended code is its primary code.
const BUSY: i32 = 5;
const IO_ERROR: i32 = 10;
const IO_ERROR_IN_WRITE: i32 = 778;

/// Makes the file, for its owner alone, since it holds clients' addresses. SQLite gives the files beside it the
/// same mode. Closing a file drops every lock that this process has on it, so one that exists is not opened.
pub(super) fn create_if_missing(path: &Path) -> io::Result<()> {
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    match options.write(true).create_new(true).open(path) {
        Ok(_) => Ok(()),
        Err(_) if path.is_file() => Ok(()),
        Err(_) if path.exists() => Err(io::Error::other("it is not a file")),
        Err(cause) => Err(cause),
    }
}

pub(super) async fn connect(
    path: &Path,
    sync_every_write: bool,
) -> Result<SqliteConnection, BackendError> {
    create_if_missing(path)
        .map_err(|cause| BackendError::Refused(format!("cannot make the file: {cause}").into()))?;
    let options = SqliteConnectOptions::new()
        .filename(path)
        .busy_timeout(BUSY_TIMEOUT)
        .synchronous(match sync_every_write {
            true => SqliteSynchronous::Full,
            false => SqliteSynchronous::Normal,
        })
        // On macOS a plain sync leaves the data in the drive's cache.
        .pragma("fullfsync", if sync_every_write { "ON" } else { "OFF" })
        .pragma("checkpoint_fullfsync", "ON")
        // Each key that changes writes its whole page, and each checkpoint waits for the disk twice.
        // In a smaller page, the row of a long quota would need an overflow page of its own.
        .page_size(2_048)
        .pragma("wal_autocheckpoint", "8000")
        .pragma("cache_size", "-65536")
        .pragma("temp_store", "MEMORY")
        .disable_statement_logging();
    let mut connection = options.connect().await.map_err(classify)?;
    if is_empty(&mut connection).await? {
        create_table(&mut connection).await?;
    }
    // SQLite does not wait for a busy file here, as when several processes start at once.
    let mut tries_left = 100;
    loop {
        match sqlx::query("PRAGMA journal_mode = WAL").execute(&mut connection).await {
            Err(error) if code(&error) == Some(BUSY) && tries_left > 0 => tries_left -= 1,
            Err(error) => return Err(classify(error)),
            // The first read in WAL mode makes the `-wal` and `-shm` files.
            Ok(_) => return is_empty(&mut connection).await.map(|_| connection),
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// Whether the file is still to be set up. It is an error if the file is not ours.
async fn is_empty(connection: &mut SqliteConnection) -> Result<bool, BackendError> {
    let header = sqlx::query_as(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)
         FROM pragma_application_id, pragma_user_version",
    );
    let problem = match header.fetch_one(connection).await.map_err(classify)? {
        (0, 0, 0i64) => return Ok(true),
        (APPLICATION_ID, FORMAT, _) => return Ok(false),
        (APPLICATION_ID, format, _) => {
            format!("the file has format {format}, and this version reads only format {FORMAT}")
        }
        _ => "the file is another program's database; give the store a file of its own".into(),
    };
    Err(BackendError::Refused(problem.into()))
}

async fn create_table(connection: &mut SqliteConnection) -> Result<(), BackendError> {
    let mut transaction = connection.begin_with("BEGIN IMMEDIATE").await.map_err(classify)?;
    if is_empty(&mut transaction).await? {
        let schema = format!(
            "CREATE TABLE tower_quota (
                 key TEXT PRIMARY KEY,
                 version INTEGER NOT NULL,
                 expires INTEGER NOT NULL,
                 value BLOB NOT NULL
             ) STRICT, WITHOUT ROWID;
             PRAGMA application_id = {APPLICATION_ID};
             PRAGMA user_version = {FORMAT};"
        );
        sqlx::raw_sql(AssertSqlSafe(schema)).execute(&mut *transaction).await.map_err(classify)?;
    }
    transaction.commit().await.map_err(classify)
}

pub(super) fn code(error: &sqlx::Error) -> Option<i32> {
    error.as_database_error()?.code()?.parse().ok()
}

pub(super) fn classify(error: sqlx::Error) -> BackendError {
    match code(&error) {
        Some(code) if code & 0xff == BUSY => BackendError::Unreachable(error.into()),
        // A commit that was written in part does not count. One whose sync failed may.
        Some(code) if code & 0xff == IO_ERROR && code != IO_ERROR_IN_WRITE => {
            BackendError::InDoubt(error.into())
        }
        Some(_) => BackendError::Refused(error.into()),
        None => BackendError::InDoubt(error.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn sync_every_write_asks_the_drive_to_empty_its_cache() {
        let folder = tempfile::tempdir().unwrap();
        let mut connection = connect(&folder.path().join("quota.db"), true).await.unwrap();
        for (pragma, expected) in [("PRAGMA fullfsync", 1), ("PRAGMA synchronous", 2)] {
            let value = sqlx::query_scalar::<_, i64>(pragma).fetch_one(&mut connection).await;
            assert_eq!(value.unwrap(), expected, "{pragma}");
        }
    }
}
