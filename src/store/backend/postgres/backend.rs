//! Reads and writes records in the table.

use std::{
    collections::HashMap,
    fmt,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use sqlx::{
    ConnectOptions, PgPool, Row,
    postgres::{PgConnectOptions, PgDatabaseError, PgRow, PgSeverity, PgSslMode},
};

use super::{
    connections::{Connections, Loan, has_code, only},
    schema, sql,
};
use crate::{
    clock::from_micros,
    error::Error,
    store::backend::contract::{Backend, BackendError, Change, Record, Records},
};

// PostgreSQL's error codes.
const UNDEFINED_TABLE: &str = "42P01";
const UNDEFINED_FUNCTION: &str = "42883";
const LOCK_TIMEOUT: &str = "55P03";
const STATEMENT_TIMEOUT: &str = "57014";
const STALLED_IN_TRANSACTION: &str = "25P03";

/// The [`Backend`] of [`PostgresStore`](crate::PostgresStore). Use it to set options.
///
/// ```
/// use std::time::Duration;
/// use tower_quota::{PostgresBackend, PostgresStore};
///
/// let backend = PostgresBackend::open("postgres://app@127.0.0.1/shop")?;
/// let store = PostgresStore::builder(backend).deadline(Duration::from_secs(1)).open()?;
/// # Ok::<(), tower_quota::Error>(())
/// ```
pub struct PostgresBackend {
    connections: Connections,
    location: String,
    /// Whether the table has been found to be ours since the last error.
    table_checked: AtomicBool,
    /// While this is set, reads wait for a trial write. Otherwise a server that can only read would pass each probe,
    /// and be lost again at the next write.
    write_failed: AtomicBool,
    reconnections: AtomicU64,
    /// The last key that `purge` looked at.
    purged_to: Mutex<String>,
}

impl PostgresBackend {
    /// A back end at `url`, which keeps up to three connections. It does not wait for PostgreSQL.
    ///
    /// # Errors
    /// If the URL is malformed, or needs TLS without the `postgres-tls` feature.
    pub fn open(url: impl AsRef<str>) -> Result<Self, Error> {
        let url = url.as_ref();
        let Some(("postgres" | "postgresql", rest)) = url.split_once("://") else {
            return Err(Error::setting("url", "it must start with postgres://"));
        };
        if has_bare_delimiter(rest) {
            return Err(Error::setting("url", "percent-encode each /, ? and # in the password"));
        }
        if has_unknown_password(rest) {
            return Err(Error::setting("url", "the only parameter for a password is `password`"));
        }
        let options: PgConnectOptions =
            url.parse().map_err(|error| Error::external(format!("`url`: {error}"), error))?;
        let needs_tls = matches!(
            options.get_ssl_mode(),
            PgSslMode::Require | PgSslMode::VerifyCa | PgSslMode::VerifyFull
        );
        if needs_tls && !cfg!(feature = "postgres-tls") {
            let problem = "its `sslmode` needs tower-quota's `postgres-tls` feature";
            return Err(Error::setting("url", problem));
        }
        // PgBouncer refuses a client that sets `extra_float_digits`.
        let options = options.extra_float_digits(None).disable_statement_logging();
        let location = location(&options);
        Ok(Self::new(
            Connections::Own { options: options.into(), idle: Mutex::default() },
            location,
        ))
    }

    /// A back end that borrows a connection from `pool` for each call.
    pub fn from_pool(pool: PgPool) -> Self {
        let location = location(&pool.connect_options());
        Self::new(Connections::Pool(pool), location)
    }

    fn new(connections: Connections, location: String) -> Self {
        Self {
            connections,
            location,
            table_checked: false.into(),
            write_failed: false.into(),
            reconnections: 0.into(),
            purged_to: Mutex::default(),
        }
    }

    /// A connection to a database that has our table.
    async fn connect(&self) -> Result<Loan<'_>, BackendError> {
        let mut loan = self.connections.borrow().await.map_err(|error| self.not_run(error))?;
        if !self.table_checked.load(Relaxed) {
            let problem = schema::prepare(&mut loan).await.map_err(|error| self.not_run(error))?;
            if let Some(problem) = problem {
                return Err(BackendError::Refused(problem.into()));
            }
            if self.write_failed.load(Relaxed) {
                loan.query(sql::try_write()).await.map_err(|error| self.not_run(error))?;
                self.write_failed.store(false, Relaxed);
            }
            self.table_checked.store(true, Relaxed);
        }
        Ok(loan)
    }

    /// Runs a query that is safe to repeat. An idle connection may have been closed, or the table dropped,
    /// so after such a failure it is tried once more.
    async fn start(
        &self,
        sql: impl Fn() -> String,
    ) -> Result<(Loan<'_>, Vec<PgRow>), BackendError> {
        let mut retried = false;
        loop {
            let mut loan = self.connect().await?;
            let error = match loan.query(sql()).await {
                Ok(rows) => return Ok((loan, rows)),
                Err(error) => error,
            };
            let curable = is_disconnection(&error) || has_code(&error, UNDEFINED_TABLE);
            let error = self.not_run(error);
            if retried || !curable {
                return Err(error);
            }
            retried = true;
            self.reconnections.fetch_add(1, Relaxed);
        }
    }

    async fn fetch<T>(
        &self,
        sql: impl Fn() -> String,
        parse: impl FnOnce(Vec<PgRow>) -> sqlx::Result<T>,
    ) -> Result<T, BackendError> {
        let (loan, rows) = self.start(sql).await?;
        loan.give_back();
        parse(rows).map_err(|error| self.not_run(error))
    }

    /// Runs a query that writes and commits.
    async fn commit(&self, mut loan: Loan<'_>, sql: String) -> Result<bool, BackendError> {
        match loan.query(sql).await {
            Ok(rows) => {
                loan.give_back();
                let made = only(rows).and_then(|row| row.try_get(0));
                made.map_err(|error| BackendError::InDoubt(error.into()))
            }
            Err(error) if has_code(&error, STALLED_IN_TRANSACTION) => Ok(false),
            Err(error) if is_disconnection(&error) => {
                self.table_checked.store(false, Relaxed);
                Err(BackendError::InDoubt(error.into()))
            }
            Err(error) => {
                self.write_failed.store(true, Relaxed);
                Err(self.not_run(error))
            }
        }
    }

    /// `Ok` if `error` is a wait that ran out although none of `keys` is locked now.
    async fn blame_locks(&self, error: BackendError, keys: &[String]) -> Result<(), BackendError> {
        let has_waited =
            |it: &sqlx::Error| has_code(it, LOCK_TIMEOUT) || has_code(it, STATEMENT_TIMEOUT);
        if !error.cause().downcast_ref().is_some_and(has_waited) {
            return Err(error);
        }
        match self.fetch(|| sql::locked(keys), first_column).await? {
            locked if locked.is_empty() => Ok(()),
            locked => Err(BackendError::Locked(locked, error.cause().to_string().into())),
        }
    }

    /// The error of a call that has written nothing.
    fn not_run(&self, error: sqlx::Error) -> BackendError {
        self.table_checked.store(false, Relaxed);
        let code = error.as_database_error().and_then(|error| error.code());
        // These pass by themselves: a broken connection, a shutdown, too many clients, a lock timeout.
        let passes = match code.as_deref() {
            Some(code) => {
                ["08", "57", "53300", "55P03"].iter().any(|class| code.starts_with(class))
            }
            None => matches!(error, sqlx::Error::Io(_) | sqlx::Error::PoolTimedOut),
        };
        match passes {
            true => BackendError::Unreachable(error.into()),
            false => BackendError::Refused(error.into()),
        }
    }
}

/// Whether a password in the URL has a character that ends the host. Its parts would then be taken for a
/// port, a database or a parameter, and be logged as those.
fn has_bare_delimiter(after_scheme: &str) -> bool {
    let after_host = after_scheme.find(['/', '?']).map_or("", |end| &after_scheme[end..]);
    let before_first_value = after_host.split('=').next().unwrap_or_default();
    after_scheme.contains('#') || before_first_value.contains('@')
}

/// Whether the URL has a parameter such as `sslpassword`. `sqlx` logs the value of one that it does not know.
fn has_unknown_password(after_scheme: &str) -> bool {
    let (_, query) = after_scheme.split_once('?').unwrap_or_default();
    form_urlencoded::parse(query.as_bytes()).any(|(name, _)| {
        name != "password" && ["pass", "pwd"].iter().any(|part| name.to_lowercase().contains(part))
    })
}

fn location(options: &PgConnectOptions) -> String {
    let host = options.get_socket().and_then(|socket| socket.to_str());
    let host = host.unwrap_or(options.get_host());
    let database = options.get_database().unwrap_or(options.get_username());
    format!("postgres://{host}:{}/{database}", options.get_port())
}

/// Whether the connection has ended. Any other error has rolled its transaction back.
fn is_disconnection(error: &sqlx::Error) -> bool {
    let reply = error.as_database_error().and_then(|it| it.try_downcast_ref::<PgDatabaseError>());
    reply
        .is_none_or(|reply| reply.severity() != PgSeverity::Error || reply.code().starts_with("08"))
}

fn first_column(rows: Vec<PgRow>) -> sqlx::Result<Vec<String>> {
    rows.iter().map(|row| row.try_get(0)).collect()
}

fn records(keys: &[String], mut rows: Vec<PgRow>) -> sqlx::Result<Records> {
    let micros: i64 = rows.pop().ok_or(sqlx::Error::RowNotFound)?.try_get(0)?;
    let mut by_key = HashMap::with_capacity(rows.len());
    for row in &rows {
        let record = Record { version: row.try_get::<i64, _>(1)? as u64, value: row.try_get(2)? };
        by_key.insert(row.try_get::<&str, _>(0)?, record);
    }
    Ok(Records {
        found: keys.iter().map(|key| by_key.remove(key.as_str())).collect(),
        now: from_micros(micros.max(0) as u64),
    })
}

impl Backend for PostgresBackend {
    const PRODUCT: &'static str = "PostgreSQL";
    /// A commit waits for the disk, and on a busy key for the other nodes' commits too.
    const DEADLINE: Duration = Duration::from_millis(500);

    fn location(&self) -> String {
        self.location.clone()
    }

    async fn read(&self, keys: &[String]) -> Result<Records, BackendError> {
        self.fetch(|| sql::read(keys), |rows| records(keys, rows)).await
    }

    async fn write(&self, changes: &[Change]) -> Result<bool, BackendError> {
        match self.commit(self.connect().await?, sql::write(changes, false)).await {
            Err(error) => {
                // Connecting makes a missing function again.
                if !error.cause().downcast_ref().is_some_and(|it| has_code(it, UNDEFINED_FUNCTION))
                {
                    let keys: Vec<_> = changes.iter().map(|change| change.key.clone()).collect();
                    self.blame_locks(error, &keys).await?;
                }
                self.commit(self.connect().await?, sql::write(changes, true)).await
            }
            made => made,
        }
    }

    async fn update(
        &self,
        keys: &[String],
        decide: impl FnOnce(Records) -> Vec<Change> + Send,
    ) -> Result<bool, BackendError> {
        let (mut loan, rows) = match self.start(|| sql::lock_and_read(keys)).await {
            Ok(started) => started,
            Err(error) => return self.blame_locks(error, keys).await.map(|()| false),
        };
        let changes = decide(records(keys, rows).map_err(|error| self.not_run(error))?);
        if !changes.is_empty() {
            return self.commit(loan, sql::write(&changes, true) + "; COMMIT").await;
        }
        if loan.query("ROLLBACK".into()).await.is_ok() {
            loan.give_back();
        }
        Ok(true)
    }

    async fn list(
        &self,
        prefix: &str,
        after: &str,
        limit: usize,
    ) -> Result<Option<Vec<String>>, BackendError> {
        self.fetch(|| sql::list(prefix, after, limit), first_column).await.map(Some)
    }

    fn reconnections(&self) -> u64 {
        self.reconnections.load(Relaxed)
    }

    async fn purge(&self) -> Result<usize, BackendError> {
        let after = self.purged_to.lock().clone();
        let step = |rows| sqlx::FromRow::from_row(&only(rows)?);
        let (to, seen, removed): (String, i64, i64) =
            self.fetch(|| sql::purge(&after), step).await?;
        *self.purged_to.lock() = if seen == sql::PURGE_STEP { to } else { String::new() };
        Ok(removed as usize)
    }
}

impl fmt::Debug for PostgresBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PostgresBackend").field(&self.location).finish()
    }
}
