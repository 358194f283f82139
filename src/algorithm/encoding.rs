//! A key's state as bytes, for stores that keep opaque values.
//!
//! This is a stored format, and a change needs a new version. It is `tq`, the version and the kind, then
//! little-endian `u64`s: the ledger (only in version 2), the stamp, the block, the algorithm's fields, and the
//! extras if the key has any.

use bytes::{Buf, BufMut};

use super::{
    extras::{Extras, Order},
    key_state::KeyState,
    ledger::Ledger,
    log::{MAX_COST, MAX_ENTRIES},
    params::{DAY, Kind, MAX_DEBT},
    state::State,
    window::Window,
};
use crate::quota::MAX_COUNT;

const MAGIC: &[u8] = b"tq";
const VERSION: u8 = 1;
const VERSION_WITH_LEDGER: u8 = 2;
/// The bound on nanoseconds, under which two can be added.
const NANOS: u64 = u64::MAX / 2;
const MICROS: u64 = NANOS / 1_000;

/// Bytes that this version did not write for this kind of limit. They must be left as they are.
#[derive(Debug)]
pub(crate) struct NotAState;

/// A number of a state, and the most that it can be.
type Field<'a> = (&'a mut u64, u64);

fn window_fields(Window { end, width, count, last, nearest }: &mut Window) -> [Field<'_>; 5] {
    [(end, MICROS), (width, 366 * DAY), (count, MAX_COUNT), (last, MAX_COUNT), (nearest, MICROS)]
}

/// Shows `visit` each number of the extras but the ledger's, in stored order.
fn visit_extras(extras: &mut Extras, visit: impl FnMut(Field<'_>)) {
    let Extras { grant, pending, blocks, order, shorter, .. } = extras;
    let Order { blocked, lifted, granted, reset, until } = order;
    let [first, second, third, fourth, fifth] = &mut [0; 5];
    let counts = [&mut grant.given, &mut grant.spent, &mut pending.count, &mut blocks.count];
    let times = [&mut grant.from, &mut grant.until, &mut pending.until, &mut blocks.until];
    // The five numbers in between are unused.
    let order = [first, until, second, blocked, third, granted, lifted, reset, fourth, fifth];
    (counts.into_iter().map(|count| (count, MAX_COUNT)))
        .chain(times.into_iter().chain(order).map(|number| (number, NANOS)))
        .chain(window_fields(shorter.get_or_insert_default()))
        .for_each(visit);
    shorter.take_if(|window| window.width == 0);
}

fn put<A>(bytes: &mut Vec<u8>, kind: Kind, key_state: &KeyState<A>, fields: &[u64]) {
    bytes[3] = kind as u8;
    [key_state.stamp, key_state.blocked].iter().chain(fields).for_each(|&n| bytes.put_u64_le(n));
}

/// Reads numbers, and notes whether one was missing or out of range.
struct Reader<'a> {
    rest: &'a [u8],
    valid: bool,
}

impl Reader<'_> {
    fn number(&mut self, most: u64) -> u64 {
        let number = self.rest.try_get_u64_le().ok().filter(|&number| number <= most);
        self.valid &= number.is_some();
        number.unwrap_or(0)
    }

    fn fill<'a>(&mut self, fields: impl IntoIterator<Item = Field<'a>>) {
        fields.into_iter().for_each(|(field, most)| *field = self.number(most));
    }

    fn head<'a, A>(&mut self, key_state: &'a mut KeyState<A>) -> &'a mut A {
        self.fill([(&mut key_state.stamp, NANOS), (&mut key_state.blocked, u64::MAX)]);
        &mut key_state.algorithm
    }

    /// A count, and then that many pairs.
    fn pairs<C: FromIterator<(u64, u64)>>(&mut self, most: (u64, u64)) -> C {
        let count = self.number(self.rest.len() as u64 / 16);
        (0..count).map(|_| (self.number(most.0), self.number(most.1))).collect()
    }
}

impl State {
    /// The bytes of a state that began as [`State::shared`].
    pub(crate) fn encode(&self) -> Vec<u8> {
        let (state, extras) = self.parts();
        let mut bytes = Vec::with_capacity(64 + 16 * self.weight());
        let ledger =
            extras.and_then(|extras| extras.ledger.as_ref()).filter(|it| !it.periods.is_empty());
        bytes.extend(MAGIC);
        bytes.extend([if ledger.is_some() { VERSION_WITH_LEDGER } else { VERSION }, 0]);
        ledger.inspect(|ledger| ledger.write(|number| bytes.put_u64_le(number)));
        let out = &mut bytes;
        let put_pair = |out: &mut Vec<u8>, first: u64, second: u64| {
            out.put_u64_le(first);
            out.put_u64_le(second);
        };
        match state {
            Self::Bucket(it @ KeyState { algorithm: bucket, .. }) => {
                put(out, Kind::Token, it, &[bucket.debt, bucket.interval, bucket.warm_up_left]);
            }
            Self::Window(it) => {
                let fields = window_fields(&mut { it.algorithm }).map(|(field, _)| *field);
                put(out, Kind::Fixed, it, &fields);
            }
            Self::Log(it) => {
                let log = &it.algorithm;
                put(out, Kind::Log, it, &[log.time, log.period, log.entries.len() as u64]);
                log.entries.iter().for_each(|&(time, cost)| put_pair(out, time, cost));
            }
            Self::Holders(it) => {
                let holders = &it.algorithm;
                let count = holders.expiries.len() as u64;
                put(out, Kind::Slots, it, &[holders.time, holders.fence, count]);
                holders.expiries.iter().for_each(|(&fence, &expiry)| put_pair(out, fence, expiry));
            }
            // These never leave their node.
            Self::Slots(_) | Self::Breaker(_) | Self::Extended(_) => {}
        }
        let extras = extras.map(|extras| Extras { ledger: None, ..*extras });
        if let Some(mut extras) = extras.filter(|extras| extras.idle_at() > 0) {
            visit_extras(&mut extras, |(field, _)| out.put_u64_le(*field));
        }
        bytes
    }

    /// The state that [`encode`](Self::encode) wrote for a limit of this kind.
    pub(crate) fn decode(kind: Kind, bytes: &[u8]) -> Result<Self, NotAState> {
        let Some(&[version, stored_kind, ref rest @ ..]) = bytes.strip_prefix(MAGIC) else {
            return Err(NotAState);
        };
        let (mut state, mut reader) = (Self::shared(kind), Reader { rest, valid: true });
        let ledger = match version {
            VERSION => None,
            VERSION_WITH_LEDGER => {
                Some(Ledger::read(|| reader.rest.try_get_u64_le().ok()).ok_or(NotAState)?)
            }
            _ => return Err(NotAState),
        };
        let is_sound = match &mut state {
            Self::Bucket(it) => {
                let bucket = reader.head(it);
                reader.fill([(&mut bucket.debt, MAX_DEBT), (&mut bucket.interval, u64::MAX)]);
                bucket.warm_up_left = reader.number(NANOS);
                stored_kind == Kind::Token as u8
            }
            Self::Window(it) => {
                let window = reader.head(it);
                reader.fill(window_fields(window));
                stored_kind == Kind::Fixed as u8
            }
            Self::Log(it) => {
                let log = reader.head(it);
                reader.fill([(&mut log.time, NANOS), (&mut log.period, 366 * DAY)]);
                log.entries = reader.pairs((NANOS, MAX_COST));
                log.total = log.entries.iter().map(|&(_, cost)| cost).sum();
                stored_kind == Kind::Log as u8
                    && log.time >= 366 * DAY
                    && log.entries.len() <= MAX_ENTRIES
                    && log.entries.iter().is_sorted_by_key(|&(time, _)| time)
            }
            Self::Holders(it) => {
                let holders = reader.head(it);
                reader.fill([(&mut holders.time, NANOS), (&mut holders.fence, NANOS)]);
                holders.expiries = reader.pairs((NANOS, u64::MAX));
                stored_kind == Kind::Slots as u8
            }
            Self::Slots(_) | Self::Breaker(_) | Self::Extended(_) => false,
        };
        let mut extras = Extras { ledger, ..Extras::default() };
        if !reader.rest.is_empty() {
            visit_extras(&mut extras, |field| reader.fill([field]));
        }
        state.put_extras(extras, 0);
        (is_sound && reader.valid && reader.rest.is_empty()).then_some(state).ok_or(NotAState)
    }
}
