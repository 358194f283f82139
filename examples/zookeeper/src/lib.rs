//! A [`Backend`] in ZooKeeper, written against tower-quota's public API.
//!
//! Each key is a child of `/tower-quota/keys`. ZooKeeper lists children in one reply, so this suits locks
//! and some thousands of keys.

use std::{
    collections::BTreeSet,
    time::{Duration, SystemTime},
};

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use tokio::sync::Mutex;
use tower_quota::{Backend, BackendError, Change, Record, Records};
use zookeeper_client::{
    Acls, Client, CreateMode, CreateOptions, Error, MultiReadResult, MultiWriteError, Stat,
};

/// A node's version starts at 0 again when it is made again. So each purge raises the version of this
/// parent, which is the upper half of every record's version, and each write checks it.
const KEYS: &str = "/tower-quota/keys";
/// ZooKeeper tells its time only as the time of a write, so this node is written to read the clock.
const CLOCK: &str = "/tower-quota/clock";
/// The default of the server's `multiRead.maxOps`.
const MAX_READS: usize = 1_000;
const PERSISTENT: CreateOptions<'_> = CreateMode::Persistent.with_acls(Acls::anyone_all());
const ESCAPED: &AsciiSet = &CONTROLS.add(b'/').add(b'%').add(b'.');

pub struct ZooKeeper {
    servers: String,
    client: Mutex<Option<Client>>,
    /// The paths that the current round of `purge` has still to look at.
    to_purge: Mutex<Vec<String>>,
}

/// A key's node. Its data is the TTL in milliseconds, and then the value.
struct Node {
    stat: Stat,
    ttl_ms: i64,
    value: Vec<u8>,
}

impl ZooKeeper {
    /// A back end on `servers`, such as `10.0.0.1:2181,10.0.0.2:2181`. It connects when it is first used.
    pub fn new(servers: impl Into<String>) -> Self {
        Self { servers: servers.into(), client: Mutex::default(), to_purge: Mutex::default() }
    }

    /// The client, with a new session if the last one has ended.
    async fn client(&self) -> Result<Client, Error> {
        let mut kept = self.client.lock().await;
        if let Some(client) = kept.as_ref().filter(|client| !client.state().is_terminated()) {
            return Ok(client.clone());
        }
        let client = Client::connect(&self.servers).await?;
        client.mkdir(KEYS, &PERSISTENT).await?;
        client.mkdir(CLOCK, &PERSISTENT).await?;
        Ok(kept.insert(client).clone())
    }

    /// The version of `KEYS`, the node at each of `paths`, and the time in milliseconds.
    async fn read_nodes(&self, paths: &[String]) -> Result<(i32, Vec<Option<Node>>, i64), Error> {
        let client = self.client().await?;
        // The server that we talk to may be behind the leader.
        client.sync(KEYS).await?;
        // `KEYS` is read first, so that a purge between two calls fails the write that follows.
        let paths: Vec<_> = [KEYS].into_iter().chain(paths.iter().map(String::as_str)).collect();
        let mut results = Vec::with_capacity(paths.len());
        for some in paths.chunks(MAX_READS) {
            let mut reader = client.new_multi_reader();
            some.iter().try_for_each(|path| reader.add_get_data(path))?;
            results.extend(reader.commit().await?);
        }
        let mut results = results.into_iter();
        let Some(MultiReadResult::Data { stat: parent, .. }) = results.next() else {
            self.client.lock().await.take();
            return Err(Error::NoNode);
        };
        let nodes = results.map(|result| match result {
            MultiReadResult::Data { data, stat } if data.len() >= 8 => {
                let ttl_ms = i64::from_be_bytes(std::array::from_fn(|index| data[index]));
                Ok(Some(Node { stat, ttl_ms, value: data[8..].into() }))
            }
            MultiReadResult::Error { err: Error::NoNode } => Ok(None),
            MultiReadResult::Error { err } => Err(err),
            _ => Err(Error::UnexpectedError(format!("a node under {KEYS} is not ours"))),
        });
        let nodes = nodes.collect::<Result<_, _>>()?;
        Ok((parent.version, nodes, client.set_data(CLOCK, &[], None).await?.mtime))
    }

    async fn write_nodes(client: &Client, changes: &[Change]) -> Result<(), MultiWriteError> {
        let mut writer = client.new_multi_writer();
        let purges = changes.iter().filter_map(|change| Some((change.expected? >> 32) as i32));
        for version in purges.collect::<BTreeSet<_>>() {
            writer.add_check_version(KEYS, version)?;
        }
        for Change { key, expected, value, ttl } in changes {
            let (path, ttl_ms) = (path(key), ttl.as_millis() as i64 + 1);
            let data = value.as_ref().map(|value| [&ttl_ms.to_be_bytes()[..], value].concat());
            match (expected.map(|version| version as i32), data) {
                (Some(version), Some(data)) => writer.add_set_data(&path, &data, Some(version))?,
                (Some(version), None) => writer.add_check_version(&path, version)?,
                (None, Some(data)) => writer.add_create(&path, &data, &PERSISTENT)?,
                (None, None) => {
                    writer.add_create(&path, &[], &PERSISTENT)?;
                    writer.add_delete(&path, None)?;
                }
            }
        }
        writer.commit().await.map(drop)
    }

    async fn remove_expired(&self) -> Result<usize, MultiWriteError> {
        let client = self.client().await?;
        let mut to_purge = self.to_purge.lock().await;
        if to_purge.is_empty() {
            let children = client.list_children(KEYS).await?;
            to_purge.extend(children.iter().map(|child| format!("{KEYS}/{child}")));
        }
        let rest = to_purge.len().saturating_sub(1_000);
        let paths = to_purge.split_off(rest);
        let (_, nodes, now) = self.read_nodes(&paths).await?;
        let (mut writer, mut removed) = (client.new_multi_writer(), 0);
        for (path, node) in paths.iter().zip(nodes) {
            if let Some(node) = node.filter(|node| node.stat.mtime + node.ttl_ms < now) {
                writer.add_delete(path, Some(node.stat.version))?;
                removed += 1;
            }
        }
        if removed > 0 {
            writer.add_set_data(KEYS, &[], None)?;
            writer.commit().await?;
        }
        Ok(removed)
    }
}

fn path(key: &str) -> String {
    format!("{KEYS}/{}", utf8_percent_encode(key, ESCAPED))
}

fn is_conflict(error: &MultiWriteError) -> bool {
    let MultiWriteError::OperationFailed { source, .. } = error else { return false };
    matches!(source, Error::BadVersion | Error::NodeExists | Error::NoNode)
}

/// The error of a call that has written no key.
fn not_written(error: Error) -> BackendError {
    match error {
        Error::NoAuth | Error::AuthFailed | Error::QuotaExceeded | Error::UnexpectedError(_) => {
            BackendError::Refused(error.into())
        }
        _ => BackendError::Unreachable(error.into()),
    }
}

impl Backend for ZooKeeper {
    const PRODUCT: &'static str = "ZooKeeper";
    const DEADLINE: Duration = Duration::from_secs(3);

    fn location(&self) -> String {
        self.servers.clone()
    }

    async fn read(&self, keys: &[String]) -> Result<Records, BackendError> {
        let paths: Vec<_> = keys.iter().map(|key| path(key)).collect();
        let (purges, nodes, now) = self.read_nodes(&paths).await.map_err(not_written)?;
        let record = |node: Node| Record {
            version: u64::from(purges as u32) << 32 | u64::from(node.stat.version as u32),
            value: node.value,
        };
        Ok(Records {
            found: nodes.into_iter().map(|node| node.map(record)).collect(),
            now: SystemTime::UNIX_EPOCH + Duration::from_millis(now as u64),
        })
    }

    async fn write(&self, changes: &[Change]) -> Result<bool, BackendError> {
        let client = self.client().await.map_err(not_written)?;
        match Self::write_nodes(&client, changes).await {
            Ok(()) => Ok(true),
            Err(error) if is_conflict(&error) => Ok(false),
            Err(MultiWriteError::OperationFailed { source, .. }) => Err(not_written(source)),
            Err(error) => Err(BackendError::InDoubt(error.into())),
        }
    }

    async fn purge(&self) -> Result<usize, BackendError> {
        match self.remove_expired().await {
            Err(error) if is_conflict(&error) => Ok(0),
            removed => removed.map_err(|error| not_written(error.into())),
        }
    }
}
