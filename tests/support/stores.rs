//! One store of each kind, which a test can stop, freeze and restart.

use std::{sync::Arc, time::Duration};

use sqlx::{Connection, SqliteConnection};
use tempfile::TempDir;
use tokio::sync::watch;
use tower_quota::{
    Backend, BackendError, BackendStore, Change, ManualClock, MemoryStore, Records, SqliteBackend,
    Store, StoreOptions,
};

use super::{postgres::Postgres, redis::Redis};

/// A deadline that a loaded machine does not miss.
pub const PATIENT: Duration = Duration::from_secs(20);

/// Makes a test of each `async fn name(rig: Rig)` for each store that can be stopped.
#[macro_export]
macro_rules! on_every_server {
    ($($name:ident),+ $(,)?) => {
        $crate::on_store!(redis, Redis, $($name),+);
        $crate::on_store!(sqlite, Sqlite, $($name),+);
        $crate::on_store!(postgres, Postgres, $($name),+);
    };
}

/// The same, and for `MemoryStore` too.
#[macro_export]
macro_rules! on_every_store {
    ($($name:ident),+ $(,)?) => {
        $crate::on_store!(memory, Memory, $($name),+);
        $crate::on_every_server!($($name),+);
    };
}

/// The tests of one store. One that waits for the manual clock by mistake fails, and does not hang.
#[macro_export]
macro_rules! on_store {
    ($module:ident, $kind:ident, $($name:ident),+) => {
        mod $module {
            use $crate::support::stores::{Kind, Rig};
            $(
                #[tokio::test]
                async fn $name() {
                    let test = super::$name(Rig::start(Kind::$kind));
                    let limit = std::time::Duration::from_secs(300);
                    tokio::time::timeout(limit, test).await.expect("the test hangs");
                }
            )+
        }
    };
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Memory,
    Redis,
    Sqlite,
    Postgres,
}

enum Server {
    Memory(MemoryStore),
    Redis(Redis),
    Sqlite(TempDir, watch::Sender<Gate>),
    Postgres(Postgres),
}

pub struct Rig {
    pub kind: Kind,
    /// What `store` and `store_within` count by. Give it to the limiters too.
    pub clock: ManualClock,
    server: Server,
}

impl Rig {
    pub fn start(kind: Kind) -> Self {
        let clock = ManualClock::new();
        let server = match kind {
            Kind::Memory => Server::Memory(MemoryStore::with_clock(clock.clone())),
            Kind::Redis => Server::Redis(Redis::start()),
            Kind::Sqlite => Server::Sqlite(TempDir::new().unwrap(), watch::Sender::new(Gate::Open)),
            Kind::Postgres => Server::Postgres(Postgres::start()),
        };
        Self { kind, clock, server }
    }

    /// A node's own store, on the manual clock, with a deadline that it does not miss.
    pub fn store(&self) -> Arc<dyn Store> {
        self.store_within(PATIENT)
    }

    pub fn store_within(&self, deadline: Duration) -> Arc<dyn Store> {
        self.open(deadline, Some(self.clock.clone()))
    }

    /// A node's own store, on the server's clock.
    pub fn store_in_real_time(&self, deadline: Duration) -> Arc<dyn Store> {
        self.open(deadline, None)
    }

    fn open(&self, deadline: Duration, clock: Option<ManualClock>) -> Arc<dyn Store> {
        match &self.server {
            Server::Memory(store) => {
                assert!(clock.is_some(), "this MemoryStore is on the manual clock");
                Arc::new(store.clone())
            }
            Server::Sqlite(folder, gate) => {
                let file = SqliteBackend::open(folder.path().join("quota.db")).unwrap();
                let builder = BackendStore::builder(Gated(file, gate.subscribe()));
                let builder =
                    clock.into_iter().fold(builder, |builder, clock| builder.clock(clock));
                Arc::new(builder.deadline(deadline).open().unwrap())
            }
            _ => {
                let options = clock.into_iter().fold(StoreOptions::new(), StoreOptions::clock);
                options.deadline(deadline).open(self.url()).unwrap()
            }
        }
    }

    /// For `open_store`. A SQLite store that is opened by its URL ignores `stop` and `freeze`.
    pub fn url(&self) -> String {
        match &self.server {
            Server::Memory(_) => panic!("a MemoryStore has no URL"),
            Server::Redis(redis) => redis.url(),
            Server::Sqlite(folder, _) => format!("sqlite:{}/quota.db", folder.path().display()),
            Server::Postgres(postgres) => postgres.url(),
        }
    }

    /// Runs a statement on the store's database.
    pub fn run_sql(&self, sql: String) {
        match &self.server {
            Server::Postgres(postgres) => _ = postgres.run(&sql),
            _ => _ = sqlite(&self.url(), sql.leak()).unwrap(),
        }
    }

    /// Calls get no answer until `thaw`, and then run.
    pub fn freeze(&self) {
        match &self.server {
            Server::Memory(_) => panic!("a MemoryStore cannot be frozen"),
            Server::Redis(redis) => redis.process.freeze(),
            Server::Sqlite(_, gate) => _ = gate.send_replace(Gate::Frozen),
            Server::Postgres(postgres) => postgres.freeze(),
        }
    }

    pub fn thaw(&self) {
        match &self.server {
            Server::Memory(_) => {}
            Server::Redis(redis) => redis.process.thaw(),
            Server::Sqlite(_, gate) => _ = gate.send_replace(Gate::Open),
            Server::Postgres(postgres) => postgres.thaw(),
        }
    }

    /// Calls fail until a restart. All that the store has confirmed is kept.
    pub fn stop(&mut self) {
        match &mut self.server {
            Server::Memory(_) => panic!("a MemoryStore cannot be stopped"),
            Server::Redis(redis) => {
                if redis.process.0.try_wait().unwrap().is_none() {
                    redis.process.thaw();
                    _ = redis.try_run::<()>(&["SHUTDOWN", "SAVE"]);
                    redis.process.0.wait().unwrap();
                }
            }
            Server::Sqlite(_, gate) => _ = gate.send_replace(Gate::Shut),
            Server::Postgres(postgres) => postgres.kill(),
        }
    }

    /// Stops it if it runs, and starts it with its data.
    pub fn restart(&mut self) {
        self.stop();
        match &mut self.server {
            Server::Redis(redis) => {
                redis.restart();
                while redis.try_run::<()>(&["PING"]).is_err() {}
            }
            Server::Postgres(postgres) => postgres.restart(),
            _ => self.thaw(),
        }
    }

    /// Stops it if it runs, and starts it without its data.
    pub fn restart_empty(&mut self) {
        self.stop();
        let url = self.url();
        match &mut self.server {
            Server::Postgres(postgres) => return postgres.restart_empty(),
            Server::Redis(redis) => _ = std::fs::remove_file(redis.dump_file()),
            _ => _ = sqlite(&url, "DELETE FROM tower_quota"),
        }
        self.restart();
    }
}

/// Runs SQL on a SQLite file from a thread of its own, and returns the first column of each row.
pub fn sqlite(url: &str, sql: &'static str) -> sqlx::Result<Vec<String>> {
    let run = async {
        let mut connection = SqliteConnection::connect(url).await?;
        let rows = sqlx::query_scalar(sql).fetch_all(&mut connection).await;
        connection.close().await.and(rows)
    };
    let runtime = || tokio::runtime::Builder::new_current_thread().build().unwrap();
    std::thread::scope(|scope| scope.spawn(|| runtime().block_on(run)).join().unwrap())
}

#[derive(Clone, Copy, PartialEq)]
enum Gate {
    Open,
    Frozen,
    Shut,
}

/// A SQLite file has no server to stop, so its calls pass a gate.
struct Gated(SqliteBackend, watch::Receiver<Gate>);

impl Gated {
    async fn pass(&self) -> Result<&SqliteBackend, BackendError> {
        match self.1.clone().wait_for(|gate| *gate != Gate::Frozen).await.as_deref() {
            Ok(Gate::Open) => Ok(&self.0),
            _ => Err(BackendError::Unreachable("the test has stopped it".into())),
        }
    }
}

impl Backend for Gated {
    const PRODUCT: &'static str = SqliteBackend::PRODUCT;

    fn location(&self) -> String {
        self.0.location()
    }

    async fn read(&self, keys: &[String]) -> Result<Records, BackendError> {
        self.pass().await?.read(keys).await
    }

    async fn write(&self, changes: &[Change]) -> Result<bool, BackendError> {
        self.pass().await?.write(changes).await
    }

    async fn update(
        &self,
        keys: &[String],
        decide: impl FnOnce(Records) -> Vec<Change> + Send,
    ) -> Result<bool, BackendError> {
        self.pass().await?.update(keys, decide).await
    }

    async fn list(
        &self,
        prefix: &str,
        after: &str,
        limit: usize,
    ) -> Result<Option<Vec<String>>, BackendError> {
        self.pass().await?.list(prefix, after, limit).await
    }
}
