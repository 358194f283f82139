//! Reads and writes records in the file.
//!
//! A batch goes in as one statement and comes out as one row, since each statement and each row crosses
//! between this thread and the connection's.

use std::{
    io,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use sqlx::{Connection, Row, SqliteConnection};
use tokio::sync::Mutex;

use super::{file::create_if_missing, link::Link};
use crate::{
    clock::{MILLISECOND, since_epoch},
    error::Error,
    store::backend::contract::{Backend, BackendError, Change, Record, Records},
};

/// The rows that one `purge` looks at.
const PURGE_STEP: i64 = 1_000;

/// The [`Backend`] of [`SqliteStore`](crate::SqliteStore). Use it to set options.
///
/// ```
/// use tower_quota::{SqliteBackend, SqliteStore};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("quota.db");
/// let backend = SqliteBackend::open(path)?.sync_every_write(true);
/// let store = SqliteStore::builder(backend).prefix("shop").open()?;
/// # Ok::<(), tower_quota::Error>(())
/// ```
#[derive(Debug)]
pub struct SqliteBackend {
    path: PathBuf,
    link: Mutex<Link>,
    /// The link's count of lost files, to read without its lock.
    losses: Arc<AtomicU64>,
    /// The last key that `purge` looked at.
    purged_to: Mutex<String>,
}

impl SqliteBackend {
    /// A back end in the file at `path`, which is made if it is missing. Its contents are first read by
    /// the first call.
    ///
    /// # Errors
    /// If the file cannot be made, or `path` names something other than a file.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let error = |problem: String| Error::setting("path", format!("{path:?}: {problem}"));
        let failed = |cause: io::Error| Error::external(error(cause.to_string()), cause);
        if path == Path::new(":memory:") {
            return Err(error("limits in memory need no store".into()));
        }
        let absolute = std::path::absolute(path).map_err(failed)?;
        if absolute.to_str().is_none() {
            return Err(error("SQLite needs a path in UTF-8".into()));
        }
        create_if_missing(&absolute).map_err(failed)?;
        let losses = Arc::<AtomicU64>::default();
        Ok(Self {
            link: Link::new(absolute.clone(), losses.clone()).into(),
            path: absolute,
            losses,
            purged_to: Mutex::default(),
        })
    }

    /// Whether each batch waits for the disk; off by default. What was admitted survives a crash of the
    /// process either way. With this, it also survives a power cut.
    #[must_use]
    pub fn sync_every_write(mut self, sync_every_write: bool) -> Self {
        self.link.get_mut().sync_every_write = sync_every_write;
        self
    }
}

fn epoch_ms(time: SystemTime) -> i64 {
    (since_epoch(time) / MILLISECOND) as i64
}

fn json<T>(value: serde_json::Result<T>) -> sqlx::Result<T> {
    value.map_err(|error| sqlx::Error::Decode(error.into()))
}

async fn read(connection: &mut SqliteConnection, keys: &[String]) -> sqlx::Result<Records> {
    // Each record's place among the keys, version and length, and then their values end to end.
    let statement = sqlx::query(
        "SELECT json_group_array(json_array(wanted.key, version, length(stored.value))),
             CAST(coalesce(group_concat(stored.value, ''), '') AS BLOB)
         FROM json_each(?) AS wanted CROSS JOIN tower_quota AS stored ON stored.key = wanted.value",
    );
    let row = statement.bind(json(serde_json::to_string(keys))?).fetch_one(connection).await?;
    let records: Vec<(usize, i64, usize)> = json(serde_json::from_str(row.try_get(0)?))?;
    let (mut values, mut found) = (row.try_get::<&[u8], _>(1)?, vec![None; keys.len()]);
    for (index, version, length) in records {
        let value = values.split_off(..length).unwrap_or_default().into();
        found[index] = Some(Record { version: version as u64, value });
    }
    Ok(Records { found, now: SystemTime::now() })
}

async fn write(connection: &mut SqliteConnection, changes: &[Change]) -> sqlx::Result<bool> {
    // Each change is its key, expected version, expiry, and where its value is in `values`.
    let (mut values, mut rows) = (Vec::new(), Vec::with_capacity(changes.len()));
    let now = SystemTime::now();
    for Change { key, expected, value, ttl } in changes {
        let expected = expected.map(|version| version as i64);
        let length = value.as_ref().map(Vec::len);
        rows.push((key, expected, epoch_ms(now + *ttl) + 1, values.len() + 1, length));
        values.extend_from_slice(value.as_deref().unwrap_or_default());
    }
    let statement = sqlx::query(
        "WITH change(key, expected, expires, start, length) AS MATERIALIZED (
             SELECT value ->> 0, value ->> 1, value ->> 2, value ->> 3, value ->> 4 FROM json_each(?1)
         )
         INSERT INTO tower_quota (key, version, expires, value)
         SELECT key, ?3, expires, substr(?2, start, length) FROM change
         WHERE length IS NOT NULL AND NOT EXISTS (
             SELECT 1 FROM change LEFT JOIN tower_quota USING (key) WHERE version IS NOT expected
         )
         ON CONFLICT DO UPDATE
         SET version = excluded.version, expires = excluded.expires, value = excluded.value",
    );
    // A random version does not repeat when a key is removed and made again.
    let statement =
        statement.bind(json(serde_json::to_string(&rows))?).bind(values).bind(fastrand::i64(1..));
    Ok(statement.execute(connection).await?.rows_affected() > 0)
}

/// Takes one step on from the key `from`. It walks the keys in order, since an index of expiry times would slow
/// every write.
async fn purge(connection: &mut SqliteConnection, from: &mut String) -> sqlx::Result<usize> {
    let now = epoch_ms(SystemTime::now());
    let step = sqlx::query_as(
        "SELECT coalesce(max(key), ''), count(*), count(*) FILTER (WHERE expires < ?2)
         FROM (SELECT key, expires FROM tower_quota WHERE key > ?1 ORDER BY key LIMIT ?3)",
    );
    let step = step.bind(&*from).bind(now).bind(PURGE_STEP).fetch_one(&mut *connection);
    let (to, seen, expired): (String, i64, i64) = step.await?;
    if expired > 0 {
        let delete =
            sqlx::query("DELETE FROM tower_quota WHERE key > ? AND key <= ? AND expires < ?");
        delete.bind(&*from).bind(&to).bind(now).execute(connection).await?;
    }
    *from = if seen == PURGE_STEP { to } else { String::new() };
    Ok(expired as usize)
}

impl Backend for SqliteBackend {
    const PRODUCT: &'static str = "SQLite";
    /// A file is never far away. It is slow only while another process writes or the disk stalls, and
    /// waiting for that keeps the count exact.
    const DEADLINE: Duration = Duration::from_secs(1);

    fn location(&self) -> String {
        format!("sqlite:{}", self.path.display())
    }

    async fn read(&self, keys: &[String]) -> Result<Records, BackendError> {
        let mut link = self.link.lock().await;
        let records = read(link.connection().await?, keys).await;
        link.outcome(records).await
    }

    async fn write(&self, changes: &[Change]) -> Result<bool, BackendError> {
        let mut link = self.link.lock().await;
        let made = write(link.connection().await?, changes).await;
        link.outcome(made).await
    }

    async fn update(
        &self,
        keys: &[String],
        decide: impl FnOnce(Records) -> Vec<Change> + Send,
    ) -> Result<bool, BackendError> {
        let mut link = self.link.lock().await;
        let connection = link.connection().await?;
        let locked = async {
            let mut transaction = connection.begin_with("BEGIN IMMEDIATE").await?;
            let changes = decide(read(&mut transaction, keys).await?);
            let made = changes.is_empty() || write(&mut transaction, &changes).await?;
            transaction.commit().await.map(|()| made)
        };
        let made = locked.await;
        link.outcome(made).await
    }

    async fn list(
        &self,
        prefix: &str,
        after: &str,
        limit: usize,
    ) -> Result<Option<Vec<String>>, BackendError> {
        let keys = sqlx::query_scalar(
            "SELECT key FROM tower_quota
             WHERE key >= max(?1, ?2) AND key <> ?2 AND key < ?1 || char(127) ORDER BY key LIMIT ?3",
        );
        let keys = keys.bind(prefix).bind(after).bind(limit as i64);
        let mut link = self.link.lock().await;
        let keys = keys.fetch_all(link.connection().await?).await;
        link.outcome(keys).await.map(Some)
    }

    fn reconnections(&self) -> u64 {
        self.losses.load(Relaxed)
    }

    async fn purge(&self) -> Result<usize, BackendError> {
        let mut from = self.purged_to.lock().await;
        let mut link = self.link.lock().await;
        let removed = purge(link.connection().await?, &mut from).await;
        link.outcome(removed).await
    }

    /// Copies the `-wal` into the file. A passive checkpoint holds up no other process that uses it.
    async fn flush(&self) -> Result<(), BackendError> {
        let mut link = self.link.lock().await;
        if !link.is_open() {
            return Ok(());
        }
        let checkpoint = sqlx::query("PRAGMA wal_checkpoint(PASSIVE)");
        let done = checkpoint.execute(link.connection().await?).await;
        link.outcome(done).await.map(drop)
    }
}
