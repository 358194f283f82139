//! Finds one rule's blocked keys, or all its keys' usage, on one server: a short `SCAN` for its names, then a read of each key's state.
//!
//! These are plain commands on one key each, so they hold Redis for no longer than a request does, and a Cluster
//! node or a sharding proxy takes them whatever hash slots the keys are in.

use bytes::Buf;
use redis::{Cmd, Pipeline, Value};

use super::layout;
use crate::{
    algorithm::{Kind, Ledger, Params, Snapshot, State},
    key::Key,
    store::{listing::BlockQuery, namespace::Namespace},
};

/// About how many of the server's keys one `SCAN` looks at.
const SCANNED: usize = 1_000;
/// The second byte of a stored state's tag is its algorithm's, and the first is this.
const TAG: u8 = 0x71;
/// The whole tags of a window, and of one whose counts are doubles.
const WINDOW: u16 = 0xF171;
const WIDE_WINDOW: u16 = 0xF271;
/// The bytes of a grant after a state.
const GRANT_SIZE: usize = 40;
/// The bytes of a companion before the key's text.
const COMPANION_SIZE: usize = 146;

pub(crate) struct Listing {
    /// How the names of the rule's keys start and end.
    start: String,
    end: String,
    kind: Kind,
    is_for_usage: bool,
}

/// The reads for the names that one `SCAN` found.
pub(crate) struct Reads {
    pipeline: Pipeline,
    /// Each name's key, or `None` where the name has only its digest, and so its companion is read too.
    keys: Vec<Option<Key>>,
}

impl Listing {
    pub(crate) fn new(prefix: &str, query: &BlockQuery) -> Self {
        let namespace = &query.namespace;
        Self {
            start: format!("{prefix}:{{"),
            end: namespace.suffix().into(),
            kind: namespace.kind,
            is_for_usage: query.usage.is_some(),
        }
    }

    /// The `SCAN` from `cursor`. Its reply is the next cursor and the names.
    pub(crate) fn scan(&self, cursor: u64) -> Cmd {
        // The prefix is a user's text, so each of its characters is escaped. The end has no special ones.
        let start: String = self.start.chars().flat_map(|character| ['\\', character]).collect();
        let mut scan = redis::cmd("SCAN");
        scan.arg(cursor)
            .arg("MATCH")
            .arg(format!("{start}*{}", self.end))
            .arg("COUNT")
            .arg(SCANNED);
        scan
    }

    pub(crate) fn read(&self, names: Vec<Vec<u8>>) -> Reads {
        let mut reads = Reads { pipeline: Pipeline::new(), keys: Vec::new() };
        for name in &names {
            let inner = name.strip_prefix(self.start.as_bytes());
            let inner = inner.and_then(|inner| inner.strip_suffix(self.end.as_bytes()));
            let Some(client) = inner.and_then(layout::client_to_list) else { continue };
            match self.kind {
                Kind::Log => reads.pipeline.cmd("LRANGE").arg(name).arg(0).arg(0),
                Kind::Slots => reads.pipeline.cmd("ZRANGEBYSCORE").arg(name).arg(-1).arg(-1),
                _ => reads.pipeline.cmd("MGET").arg(name),
            };
            let read = if self.is_for_usage {
                Namespace::read_client_or_digest
            } else {
                Namespace::read_client
            };
            let key = read(client);
            if key.is_none() && !self.is_for_usage {
                reads.pipeline.cmd("MGET").arg(layout::companion(name).as_slice());
            }
            reads.keys.push(key);
        }
        reads
    }
}

impl Reads {
    /// The commands, which go to the server that was scanned. There may be none.
    pub(crate) fn pipeline(&self) -> &Pipeline {
        &self.pipeline
    }

    /// The keys that are blocked at `now`, the server's time in microseconds, each with the nanoseconds left. A key
    /// whose read failed, because it has moved or is of another type, is left out.
    pub(crate) fn blocks(self, replies: Vec<Value>, now: u64) -> Vec<(Option<Key>, u64)> {
        let mut values = replies.into_iter().map(|reply| match reply {
            Value::Array(values) => match values.into_iter().next() {
                Some(Value::BulkString(value)) => value,
                _ => Vec::new(),
            },
            _ => Vec::new(),
        });
        let blocks = self.keys.into_iter().filter_map(|key| {
            let state = values.next()?;
            let key = key.or_else(|| {
                let companion = values.next()?;
                companion.get(COMPANION_SIZE..).filter(|text| !text.is_empty()).map(Key::from)
            });
            Some((key, blocked_for(&state, now)?))
        });
        blocks.collect()
    }

    /// Each key's ledger at `now`. `None` if a read has failed, since a bill must leave nobody out.
    pub(crate) fn ledgers(
        self,
        replies: Vec<Value>,
        params: &Params,
        now: u64,
    ) -> Option<Vec<(Option<Key>, Ledger)>> {
        let mut ledgers = Vec::with_capacity(replies.len());
        for (key, reply) in self.keys.into_iter().zip(replies) {
            let Value::Array(values) = reply else { return None };
            if let [Value::BulkString(window)] = &values[..] {
                ledgers.extend(ledger(window, params, now).map(|ledger| (key, ledger)));
            }
        }
        Some(ledgers)
    }
}

/// The ledger that follows a stored window, or else one of that window's count.
fn ledger(mut window: &[u8], params: &Params, now: u64) -> Option<Ledger> {
    let number = |bytes: &mut &[u8]| bytes.try_get_f64_le().ok().map(|number| number as u64);
    let window = &mut window;
    let tag = window.try_get_u16_le().ok()?;
    let (at, _blocked, _expires) = (number(window)?, number(window)?, number(window)?);
    let (end, width) = (number(window)?, number(window)?);
    let (count, _last) = match tag {
        WINDOW => (window.try_get_u32_le().ok()?.into(), window.try_get_u32_le().ok()?.into()),
        WIDE_WINDOW => (number(window)?, number(window)?),
        _ => return None,
    };
    let _nearest = number(window)?;
    if !matches!(window.len(), 0 | GRANT_SIZE) {
        return Ledger::read(|| number(window));
    }
    let (granted, from_grant) = (number(window).unwrap_or(0), number(window).unwrap_or(0));
    let left = end.saturating_sub(at).saturating_mul(1_000);
    let usage = [count.saturating_add(from_grant), 0, left];
    let snapshot =
        Snapshot { at, width, usage, grant: granted, grant_for: left, ..Snapshot::default() };
    Some(State::from_snapshot(Kind::Fixed, &snapshot).to_ledger(params, now.saturating_mul(1_000)))
}

/// What is left at `now` of the block in a stored state, if anything.
fn blocked_for(mut state: &[u8], now: u64) -> Option<u64> {
    let [tag, _] = state.try_get_u16_le().ok()?.to_le_bytes();
    let (stamp, blocked) =
        (state.try_get_f64_le().ok()? as u64, state.try_get_f64_le().ok()? as u64);
    let left = blocked.saturating_sub(now.saturating_sub(stamp).saturating_mul(1_000));
    (tag == TAG && left > 0).then_some(left)
}
