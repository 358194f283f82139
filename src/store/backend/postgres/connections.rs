//! Lends connections, from the user's pool or from a few of our own.

use parking_lot::Mutex;
use sqlx::{
    AssertSqlSafe, ConnectOptions, PgConnection, PgPool, Postgres,
    pool::PoolConnection,
    postgres::{PgConnectOptions, PgRow},
};

/// One each for the batch, the purge and a listing.
const MAX_IDLE: usize = 3;

pub(super) enum Connections {
    Pool(PgPool),
    /// A pool of `sqlx` would ping at each loan and return, and would hide why it cannot connect.
    Own {
        options: Box<PgConnectOptions>,
        idle: Mutex<Vec<PgConnection>>,
    },
}

enum Lent {
    Pooled(PoolConnection<Postgres>),
    Own(PgConnection),
}

/// A connection for one call. It is closed unless it is given back, so that one which has failed, or whose
/// call was dropped inside a transaction, is never used again.
pub(super) struct Loan<'a> {
    from: &'a Connections,
    lent: Option<Lent>,
}

impl Connections {
    pub(super) async fn borrow(&self) -> sqlx::Result<Loan<'_>> {
        let lent = match self {
            Self::Pool(pool) => Lent::Pooled(pool.acquire().await?),
            Self::Own { options, idle } => {
                let reused = idle.lock().pop();
                Lent::Own(match reused {
                    Some(connection) => connection,
                    None => options.connect().await?,
                })
            }
        };
        Ok(Loan { from: self, lent: Some(lent) })
    }
}

impl Loan<'_> {
    pub(super) async fn query(&mut self, sql: String) -> sqlx::Result<Vec<PgRow>> {
        let connection = match &mut self.lent {
            Some(Lent::Pooled(connection)) => &mut **connection,
            Some(Lent::Own(connection)) => connection,
            None => return Err(sqlx::Error::PoolClosed),
        };
        sqlx::raw_sql(AssertSqlSafe(sql)).fetch_all(connection).await
    }

    pub(super) fn give_back(mut self) {
        if let (Some(Lent::Own(connection)), Connections::Own { idle, .. }) =
            (self.lent.take(), self.from)
        {
            let mut idle = idle.lock();
            if idle.len() < MAX_IDLE {
                idle.push(connection);
            }
        }
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        match (self.lent.take(), self.from) {
            (Some(Lent::Pooled(connection)), _) => drop(connection.detach()),
            // What broke this connection, such as a restart, has probably broken the idle ones.
            (Some(Lent::Own(_)), Connections::Own { idle, .. }) => idle.lock().clear(),
            _ => {}
        }
    }
}

pub(super) fn has_code(error: &sqlx::Error, code: &str) -> bool {
    error.as_database_error().and_then(|error| error.code()).is_some_and(|found| found == code)
}

pub(super) fn only(mut rows: Vec<PgRow>) -> sqlx::Result<PgRow> {
    rows.pop().ok_or(sqlx::Error::RowNotFound)
}
