//! The text of each query.
//!
//! Queries carry their values as literals and go by the simple protocol. That is one round trip, and it
//! leaves nothing on the connection, which PgBouncer's transaction mode would lose. `sqlx` prepares even an
//! unnamed statement in a round trip of its own, after which PgBouncer may pick another server connection.
//!
//! So each query sets, for its own transaction, every server setting that it relies on.

use std::fmt::{self, Display, Write};

use base64::{display::Base64Display, engine::general_purpose::STANDARD};

use crate::store::backend::Change;

/// This is a stored format. `docs/internals/stored-formats.md` describes it, and a change needs a new version.
pub(super) const SCHEMA: &str =
    concat!(include_str!("table.sql"), "\n", include_str!("function.sql"));
/// The comment that `SCHEMA` puts on the table.
pub(super) const FORMAT: &str = "tower-quota format 1";
/// The rows that one purge looks at.
pub(super) const PURGE_STEP: i64 = 1_000;

/// How long a batch waits for a row before it looks for the keys that are locked.
const LOCK_PATIENCE_MS: usize = 150;

/// What a query starts with, unless it sets a limit of its own on waiting. A session that waits for a lock outlives
/// its connection, so the server must give up before the queue does, which is after 5 s.
const SETTINGS: &str =
    "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '3s';";

/// A string literal that means the same under every server setting.
struct Text<'a>(&'a str);

impl Display for Text<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("E'")?;
        for piece in self.0.split_inclusive(['\'', '\\']) {
            f.write_str(piece)?;
            if let Some(special @ ('\'' | '\\')) = piece.chars().next_back() {
                f.write_char(special)?;
            }
        }
        f.write_char('\'')
    }
}

/// Each of `items` as `show` writes it, with commas between them.
fn commas<T>(
    items: &[T],
    show: impl Fn(&T, &mut fmt::Formatter<'_>) -> fmt::Result,
) -> impl Display {
    fmt::from_fn(move |f| {
        items.iter().enumerate().try_for_each(|(index, item)| {
            f.write_str(if index == 0 { "" } else { "," })?;
            show(item, f)
        })
    })
}

fn key_array(keys: &[String]) -> impl Display {
    fmt::from_fn(move |f| write!(f, "ARRAY[{}]::text[]", commas(keys, |key, f| Text(key).fmt(f))))
}

/// One row: whether the table exists, its comment, whether it has our columns, and whether the function exists.
///
/// `to_regclass` also finds a table that another node has made since the query began, and whose comment and columns
/// the query cannot see. So the table counts only if the query sees it in `pg_class`.
pub(super) fn find_schema() -> String {
    format!(
        "{SETTINGS}
         SELECT found IS NOT NULL, obj_description(found, 'pg_class'),
             ARRAY(
                 SELECT attname || ' ' || typname FROM pg_attribute JOIN pg_type ON pg_type.oid = atttypid
                 WHERE attrelid = found AND attnum > 0 AND NOT attisdropped ORDER BY attnum
             ) = ARRAY['key text', 'version int8', 'expires timestamptz', 'value bytea'],
             to_regprocedure('tower_quota_write(text[], bigint[], text[], bigint[], bigint)') IS NOT NULL
         FROM (SELECT (SELECT oid FROM pg_class WHERE oid = to_regclass('tower_quota')) AS found) AS our_table"
    )
}

/// The nodes of a fleet may all find the schema missing at once, so they take turns.
fn create(statements: &str) -> String {
    format!(
        "{SETTINGS}
         DO $create$ DECLARE grantee text; BEGIN
             PERFORM pg_advisory_xact_lock(hashtext('tower_quota'));
             {statements}
         EXCEPTION WHEN duplicate_table THEN
             NULL;
         END $create$"
    )
}

/// Default privileges may give each new table to a role that the public can use, so they are taken back. The
/// function needs no such care, since it runs with its caller's rights.
pub(super) fn create_schema() -> String {
    create(&format!(
        "{SCHEMA}
         FOR grantee IN
             SELECT DISTINCT CASE acl.grantee WHEN 0 THEN 'PUBLIC' ELSE acl.grantee::regrole::text END
             FROM pg_class, aclexplode(relacl) AS acl
             WHERE pg_class.oid = to_regclass('tower_quota') AND acl.grantee <> relowner
         LOOP
             EXECUTE 'REVOKE ALL ON tower_quota FROM ' || grantee;
         END LOOP;"
    ))
}

pub(super) fn create_function() -> String {
    create(include_str!("function.sql"))
}

/// A row for each key that is present, and then one with the time in microseconds.
pub(super) fn read(keys: &[String]) -> String {
    format!("{SETTINGS} {}", select(keys))
}

fn select(keys: &[String]) -> String {
    format!(
        "SET LOCAL bytea_output = hex;
         SELECT key, version, value FROM tower_quota WHERE key = ANY ({}) AND version <> 0;
         SELECT (extract(epoch FROM clock_timestamp()) * 1000000)::bigint",
        key_array(keys)
    )
}

/// Starts a transaction, locks `keys` in order, and reads them. An absent key is locked by a row of
/// version 0. The server ends the transaction if this node stalls while it holds the locks.
pub(super) fn lock_and_read(keys: &[String]) -> String {
    format!(
        "BEGIN ISOLATION LEVEL READ COMMITTED;
         SET LOCAL lock_timeout = {LOCK_PATIENCE_MS};
         SET LOCAL idle_in_transaction_session_timeout = '1s';
         INSERT INTO tower_quota SELECT key, 0, now(), '' FROM unnest({}) AS key ORDER BY key COLLATE \"C\"
         ON CONFLICT (key) DO UPDATE SET version = 0 WHERE false;
         {}",
        key_array(keys),
        select(keys)
    )
}

/// One row that says whether the changes were made. The version is random, so that it does not repeat when
/// a key is removed and made again. Unless it `is_patient`, it is cancelled soon if it has to wait.
pub(super) fn write(changes: &[Change], is_patient: bool) -> String {
    let patience = if is_patient { 3_000 } else { LOCK_PATIENCE_MS } + changes.len() / 4;
    format!(
        "SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
         SET LOCAL statement_timeout = {patience};
         SET LOCAL array_nulls = on;
         SET LOCAL exit_on_error = off;
         SELECT tower_quota_write(ARRAY[{}]::text[], '{{{}}}', '{{{}}}', '{{{}}}', {})",
        commas(changes, |change, f| Text(&change.key).fmt(f)),
        commas(changes, |change, f| (change.expected.unwrap_or(0) as i64).fmt(f)),
        commas(changes, |change, f| match &change.value {
            Some(value) => write!(f, "\"{}\"", Base64Display::new(value, &STANDARD)),
            None => f.write_str("NULL"),
        }),
        commas(changes, |change, f| (change.ttl.as_millis() + 1).fmt(f)),
        fastrand::i64(1..),
    )
}

/// Changes nothing, but fails where every write would: on a standby, without a right, or under a table lock.
pub(super) fn try_write() -> String {
    format!(
        "{SETTINGS}
         INSERT INTO tower_quota SELECT * FROM tower_quota WHERE false
         ON CONFLICT (key) DO UPDATE SET version = 0;
         {}",
        write(&[], true)
    )
}

/// A row for each of `keys` that another session has locked.
pub(super) fn locked(keys: &[String]) -> String {
    let keys = key_array(keys);
    format!(
        "SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
         SET LOCAL lock_timeout = {LOCK_PATIENCE_MS};
         SELECT key FROM tower_quota WHERE key = ANY ({keys})
         EXCEPT SELECT key FROM (SELECT key FROM tower_quota WHERE key = ANY ({keys}) FOR UPDATE SKIP LOCKED) AS free"
    )
}

pub(super) fn list(prefix: &str, after: &str, limit: usize) -> String {
    let (prefix, after) = (Text(prefix), Text(after));
    format!(
        "{SETTINGS}
         SELECT key FROM tower_quota
         WHERE key >= {prefix} AND key > {after} AND key < {prefix} || chr(127) AND version <> 0
         ORDER BY key LIMIT {limit}"
    )
}

/// One row: the last key that was looked at, how many were, and how many were removed.
///
/// It walks the keys in order, since an index of expiry times would have to change with every write. It
/// skips rows that are locked, so it waits for no writer and cannot be part of a deadlock.
pub(super) fn purge(after: &str) -> String {
    format!(
        "{SETTINGS}
         WITH seen AS (
             SELECT key, expires FROM tower_quota WHERE key > {} ORDER BY key LIMIT {PURGE_STEP}
         ), expired AS (
             SELECT key FROM tower_quota
             WHERE key = ANY (ARRAY(SELECT key FROM seen WHERE expires < now())) AND expires < now()
             FOR UPDATE SKIP LOCKED
         ), removed AS (
             DELETE FROM tower_quota WHERE key = ANY (ARRAY(SELECT key FROM expired)) RETURNING 1
         )
         SELECT coalesce(max(key), ''), count(*), (SELECT count(*) FROM removed) FROM seen",
        Text(after)
    )
}
