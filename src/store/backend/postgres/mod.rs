//! The store in a PostgreSQL table.

mod backend;
mod connections;
mod schema;
mod sql;

use sqlx::PgPool;

pub use self::backend::PostgresBackend;
use super::store::BackendStore;
use crate::error::Error;

/// A [`Store`](crate::Store) in PostgreSQL, which makes rules hold across all the nodes that share it.
///
/// It makes the table `tower_quota` if that is missing, and works through PgBouncer in transaction mode.
/// TLS needs the `postgres-tls` feature. [`PostgresBackend`] shows how to set options.
///
/// ```
/// use tower_quota::{PostgresStore, Quota, RateLimitLayer, Rule};
///
/// let layer = RateLimitLayer::builder()
///     .rule(Rule::new("monthly", Quota::per_month(10_000)))
///     .store(PostgresStore::open("postgres://app@127.0.0.1/shop")?)
///     .build()?;
/// # Ok::<(), tower_quota::Error>(())
/// ```
pub type PostgresStore = BackendStore<PostgresBackend>;

impl PostgresStore {
    /// The SQL that makes the store's table and function, for a role that may not do so itself.
    pub const SCHEMA: &str = sql::SCHEMA;

    /// A store at `url`, which keeps up to three connections. It does not wait for PostgreSQL.
    ///
    /// # Errors
    /// If the URL is malformed, or needs TLS without the `postgres-tls` feature.
    pub fn open(url: impl AsRef<str>) -> Result<Self, Error> {
        PostgresBackend::open(url).map(Self::new)
    }

    /// A store that borrows a connection from `pool` for each call.
    pub fn from_pool(pool: PgPool) -> Self {
        Self::new(PostgresBackend::from_pool(pool))
    }
}
