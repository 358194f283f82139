//! The store in a SQLite file.

mod backend;
mod file;
mod link;
mod url;

use std::path::Path;

pub use self::backend::SqliteBackend;
use super::store::BackendStore;
use crate::error::Error;

/// A [`Store`](crate::Store) in a SQLite file, which keeps one server's limits across restarts.
///
/// A request is admitted once its charge is in the file, so that survives `kill -9`. Several processes
/// on one machine can share the file. [`SqliteBackend`] shows how to set options.
///
/// ```
/// use tower_quota::{Quota, RateLimitLayer, Rule, SqliteStore};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("quota.db");
/// let layer = RateLimitLayer::builder()
///     .rule(Rule::new("monthly", Quota::per_month(10_000)))
///     .store(SqliteStore::open(path)?)
///     .build()?;
/// # Ok::<(), tower_quota::Error>(())
/// ```
pub type SqliteStore = BackendStore<SqliteBackend>;

impl SqliteStore {
    /// A store in the file at `path`, which is made if it is missing.
    ///
    /// # Errors
    /// If the file cannot be made, or `path` names something other than a file.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        SqliteBackend::open(path).map(Self::new)
    }
}
