//! A script's reply, taken apart.
//!
//! It is a row for each entry of the call. A row is one byte for an operation that did not run; or the value
//! that was stored, if all passed at once; or else a zero, flags, Redis's time, the count that passed, the wait,
//! the ticket's position, what is left of the block, the algorithm's usage, and what the flags announce.

use bytes::Buf;
use smallvec::SmallVec;

use crate::{
    algorithm::{Action, Kind, Ledger, OpResult, Operation, Snapshot, State, Ticket},
    store::answer::{Reply, StoreError},
};

const RAN: u8 = 0;
const FOREIGN: u8 = 2;
/// The call had done all the work on long logs that one may, or an earlier settlement has yet to run.
const NOT_RUN: u8 = 3;
/// The first byte of every stored value.
const STORED: u8 = 0x71;

// The flags.
const HAS_EXTRAS: u8 = 1;
const HAS_LEDGER: u8 = 2;
const HAD_RUN: u8 = 4;
const RAISED: u8 = 8;
const PROVES_LOSS: u8 = 16;
const BLOCK_STARTED: u8 = 32;

/// What the script said of one operation.
#[derive(Debug)]
pub(super) struct Row {
    /// How many of the merged charges passed.
    passes: u64,
    /// How many of those after the first the node has already counted by itself.
    others_counted_alone: u64,
    /// As the first that was refused sees it, or else the last that passed.
    result: OpResult,
    /// The same for those that passed before one was refused.
    passed: Option<Box<OpResult>>,
    /// The first of the merged charges takes it.
    snapshot: Option<Snapshot>,
    had_run: bool,
}

impl Row {
    /// Notes that the node has counted the charge at `turn` by itself.
    pub(super) fn note_counted_alone(&mut self, turn: u64) {
        self.others_counted_alone += u64::from((1..self.passes).contains(&turn));
    }
}

/// Whether each of several such operations can be told its own answer from their one row.
pub(super) fn can_merge(operation: &Operation) -> bool {
    matches!(operation.action, Action::Take)
        && operation.max_wait == 0
        && operation.params.kind != Kind::Slots
}

/// A row for each entry, which is an operation and how many times it was done. `None` is a reply that is not
/// our script's.
pub(super) fn rows<'a>(
    mut reply: &[u8],
    entries: impl ExactSizeIterator<Item = (&'a Operation, u16)>,
) -> Option<SmallVec<[Result<Row, StoreError>; 1]>> {
    let mut rows = SmallVec::with_capacity(entries.len());
    for (operation, times) in entries {
        rows.push(match reply.try_get_u8().ok()? {
            FOREIGN => Err(StoreError::ForeignValue),
            NOT_RUN => Err(StoreError::QueueFull),
            status => Ok(row(&mut reply, status, operation, times.into())?),
        });
    }
    reply.is_empty().then_some(rows)
}

fn row(reply: &mut &[u8], status: u8, operation: &Operation, times: u64) -> Option<Row> {
    let params = &operation.params;
    let mut snapshot = Snapshot { width: params.width(), ..Snapshot::default() };
    let (flags, passes, wait, position) = match status {
        RAN => {
            let flags = reply.try_get_u8().ok()?;
            snapshot.at = number(reply)?;
            let head = (flags, number(reply)?, number(reply)?, number(reply)?);
            let Snapshot { usage, blocked_for, grant, grant_for, pending, blocks, lifted, .. } =
                &mut snapshot;
            let extras = [grant, grant_for, pending, blocks, lifted]
                .into_iter()
                .filter(|_| flags & HAS_EXTRAS != 0);
            for field in [blocked_for].into_iter().chain(usage).chain(extras) {
                *field = number(reply)?;
            }
            head
        }
        STORED => (0, times, 0, stored(reply, params.kind, &mut snapshot)?),
        _ => return None,
    };
    let ledger = match flags & HAS_LEDGER {
        0 => None,
        _ => Some(Box::new(Ledger::read(|| number(reply))?)),
    };
    let leasing = matches!(operation.action, Action::Lease(_));
    let lineage = ledger.as_ref().map_or(0, |ledger| ledger.lineage);
    let mut result = OpResult {
        allowed: leasing || passes >= times || flags & HAD_RUN != 0,
        block_started: flags & BLOCK_STARTED != 0,
        raised: flags & RAISED != 0,
        proves_loss: flags & PROVES_LOSS != 0,
        granted: if leasing { passes } else { 0 },
        wait,
        ticket: Ticket { at: snapshot.at, position, lineage },
        ..OpResult::default()
    };
    let describe = |result: &mut OpResult, snapshot: &Snapshot| {
        let state = State::from_snapshot(params.kind, snapshot);
        state.describe(params, result, state.stamp());
    };
    describe(&mut result, &snapshot);
    let passed = (!result.allowed && passes > 0).then(|| {
        // The wait and the block belong to those that were refused afterwards.
        let mut passed =
            Box::new(OpResult { allowed: true, block_started: false, wait: 0, ..result });
        describe(&mut passed, &Snapshot { blocked_for: 0, ..snapshot.clone() });
        passed
    });
    if ledger.is_some() && params.kind.is_window() {
        // The ledger says all that these do.
        (snapshot.usage, snapshot.grant, snapshot.grant_for) = Default::default();
    }
    snapshot.ledger = ledger;
    let (snapshot, had_run) = (Some(snapshot), flags & HAD_RUN != 0);
    Some(Row { passes, others_counted_alone: 0, result, passed, snapshot, had_run })
}

/// No number of the script's is above 2^62. The bound keeps a garbled reply from overflowing a sum.
fn number(reply: &mut &[u8]) -> Option<u64> {
    reply.try_get_f64_le().ok().map(|number| (number as i64).clamp(0, 1 << 62) as u64)
}

/// Reads a stored bucket or window from its second byte, and returns the ticket's position.
fn stored(value: &mut &[u8], kind: Kind, snapshot: &mut Snapshot) -> Option<u64> {
    value.try_get_u8().ok()?;
    let (now, _blocked, _expires) = (number(value)?, number(value)?, number(value)?);
    let (position, second) = (number(value)?, number(value)?);
    snapshot.at = now;
    snapshot.usage = if kind.is_bucket() {
        [position, second, number(value)?]
    } else {
        let (count, last, _nearest) =
            (value.try_get_u32_le().ok()?, value.try_get_u32_le().ok()?, number(value)?);
        [count.into(), last.into(), position.saturating_sub(now).saturating_mul(1_000)]
    };
    Some(position)
}

/// The reply for the one that came at `turn` among those merged into `row`.
pub(super) fn answer(
    row: &mut Result<Row, StoreError>,
    operation: &Operation,
    turn: u64,
) -> Result<Reply, StoreError> {
    let row = row.as_mut().map_err(|error| *error)?;
    let mut result = row.result;
    result.block_started &= turn == row.passes;
    if can_merge(operation) && turn < row.passes {
        result = row.passed.as_deref().copied().unwrap_or(result);
        result.remaining =
            result.remaining.saturating_add((row.passes - turn - 1).saturating_mul(operation.cost));
    }
    let times = if can_merge(operation) { row.passes } else { (!row.had_run).into() };
    Ok(Reply {
        result,
        snapshot: row.snapshot.take(),
        times,
        others_counted_alone: row.others_counted_alone,
    })
}
