//! What a database must do to hold limits.

use std::time::{Duration, SystemTime};

/// Versioned bytes in a database. [`BackendStore`](crate::BackendStore) makes a [`Store`](crate::Store) of
/// it, and [`conformance`](crate::conformance) tests it.
///
/// A back end knows nothing of limits. The store reads a batch of keys, runs the algorithms, and writes the
/// results unless a key has changed meanwhile. Keys are printable ASCII of at most 600 bytes, and no call
/// names a key twice. Calls may overlap, and a call's future may be dropped at any point.
///
/// ```
/// use std::{collections::HashMap, sync::Mutex, time::SystemTime};
/// use tower_quota::{Backend, BackendError, BackendStore, Change, Record, Records};
///
/// /// Never forgets a key, which a real back end must do once its TTL has passed.
/// #[derive(Default)]
/// struct Map(Mutex<HashMap<String, Record>>);
///
/// impl Backend for Map {
///     fn location(&self) -> String {
///         "a map".into()
///     }
///
///     async fn read(&self, keys: &[String]) -> Result<Records, BackendError> {
///         let map = self.0.lock().unwrap();
///         let found = keys.iter().map(|key| map.get(key).cloned()).collect();
///         Ok(Records { found, now: SystemTime::now() })
///     }
///
///     async fn write(&self, changes: &[Change]) -> Result<bool, BackendError> {
///         let mut map = self.0.lock().unwrap();
///         if changes.iter().any(|it| map.get(&it.key).map(|old| old.version) != it.expected) {
///             return Ok(false);
///         }
///         for change in changes {
///             if let Some(value) = change.value.clone() {
///                 let version = change.expected.unwrap_or(0) + 1;
///                 map.insert(change.key.clone(), Record { version, value });
///             }
///         }
///         Ok(true)
///     }
/// }
///
/// let store = BackendStore::new(Map::default());
/// ```
pub trait Backend: Send + Sync + 'static {
    /// The database's name in log lines.
    const PRODUCT: &'static str = "the store";

    /// The default for the longest that a request waits. A decision takes a read and a write.
    const DEADLINE: Duration = Duration::from_millis(250);

    /// Where the data is, for logs and metrics. It must hold no password.
    fn location(&self) -> String;

    /// Reads `keys`, and then the database's clock. It must see every write that has been confirmed.
    fn read(&self, keys: &[String]) -> impl Future<Output = Result<Records, BackendError>> + Send;

    /// Makes all of `changes` and returns `true`, or none of them. It returns `false` if a key's version
    /// is not the expected one. At least one change has a value.
    fn write(&self, changes: &[Change]) -> impl Future<Output = Result<bool, BackendError>> + Send;

    /// Reads `keys`, and writes what `decide` makes of them, which may be nothing.
    ///
    /// The store calls this after a conflict. A database that has locks should hold them on `keys` from the
    /// read to the write. Without that, a busy node that is near the database can keep a distant one from
    /// ever writing a key that both use.
    fn update(
        &self,
        keys: &[String],
        decide: impl FnOnce(Records) -> Vec<Change> + Send,
    ) -> impl Future<Output = Result<bool, BackendError>> + Send {
        async move {
            let changes = decide(self.read(keys).await?);
            if changes.is_empty() { Ok(true) } else { self.write(&changes).await }
        }
    }

    /// The first `limit` keys, in byte order, that start with `prefix` and are greater than `after`.
    ///
    /// Only [`Handle::blocked`](crate::Handle::blocked) and [`Handle::usage`](crate::Handle::usage) need this.
    /// The default, `None`, says that the database cannot list keys.
    fn list(
        &self,
        _prefix: &str,
        _after: &str,
        _limit: usize,
    ) -> impl Future<Output = Result<Option<Vec<String>>, BackendError>> + Send {
        async { Ok(None) }
    }

    /// How often the back end has replaced a broken connection without returning an error. The database may have
    /// lost data each time, so the store then checks it against what the node knows.
    fn reconnections(&self) -> u64 {
        0
    }

    /// Looks at the next thousand or so keys, removes those whose TTL has passed, and returns how many it
    /// removed. Repeated calls must come to every key.
    ///
    /// The store calls this in the background, more often while keys are being made or removed. The default
    /// does nothing, for a database that expires keys by itself.
    fn purge(&self) -> impl Future<Output = Result<usize, BackendError>> + Send {
        async { Ok(0) }
    }

    /// Leaves the data as it should be when the process exits. [`Handle::flush`](crate::Handle::flush) calls this
    /// last, and the back end may be used afterwards. The default does nothing.
    fn flush(&self) -> impl Future<Output = Result<(), BackendError>> + Send {
        async { Ok(()) }
    }
}

/// What a [`Backend`] holds under one key.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Record {
    /// A number that changes with each write. A key that is removed and made again must not repeat one.
    pub version: u64,
    /// The bytes that were written.
    pub value: Vec<u8>,
}

/// A [`Backend`]'s answer to a read.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Records {
    /// One entry for each key, in order. A record whose TTL has passed may still be among them.
    pub found: Vec<Option<Record>>,
    /// The database's time, taken after the keys were read. The whole fleet counts by it.
    pub now: SystemTime,
}

/// One key's part in a [`Backend`]'s write.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Change {
    /// The key.
    pub key: String,
    /// The version that the key must have; `None` if it must be absent.
    pub expected: Option<u64>,
    /// The new bytes. With `None`, the version is only checked, and the key need not be locked.
    pub value: Option<Vec<u8>>,
    /// How long the new bytes must be kept. It is at most 100 years.
    pub ttl: Duration,
}

type Cause = Box<dyn std::error::Error + Send + Sync>;

/// Why a call to a [`Backend`] failed. The cause is logged, so it must hold no password.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BackendError {
    /// The database cannot be reached, or is busy. Nothing was written.
    #[error("the database cannot be reached")]
    Unreachable(#[source] Cause),
    /// The database needs an operator: a wrong login, a missing right, a full disk, or data that is not
    /// ours. Nothing was written.
    #[error("the database refused the call")]
    Refused(#[source] Cause),
    /// Somebody else keeps these keys locked. Nothing was written. The store goes on with the other keys, and tries
    /// these again at once, so return this only after a short wait for the locks.
    #[error("some keys are locked")]
    Locked(Vec<String>, #[source] Cause),
    /// A write was sent and may have been made. The store does not repeat a request's charge, so that none is
    /// counted twice. Use this whenever the outcome of a write is not certain.
    #[error("a write may or may not have been made")]
    InDoubt(#[source] Cause),
}

impl BackendError {
    pub(crate) fn cause(&self) -> &Cause {
        let (Self::Unreachable(cause)
        | Self::Refused(cause)
        | Self::Locked(_, cause)
        | Self::InDoubt(cause)) = self;
        cause
    }
}
