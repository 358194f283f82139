//! A cached key as its table holds it. Most are only a last answer, which is packed into few bytes.

use smallvec::SmallVec;

use super::entry::{CacheEntry, Head};
use crate::{
    algorithm::{Kind, Ledger, Snapshot},
    clock::SECOND,
    table::{Cell, Class, Id, Tag},
};

const HEAD_SIZE: usize = 8;
/// The place in the head of the byte that has these flags, and the kind above them.
const FLAGS: usize = 6;
const HAS_LEDGER: u8 = 1;
const THROTTLED: u8 = 2;
const REFUSED: u8 = 4;
const KINDS: [Kind; 6] =
    [Kind::Token, Kind::Leaky, Kind::Fixed, Kind::Sliding, Kind::Log, Kind::Slots];

// A number's first byte is the number itself, or one of these with a count added.
/// Followed by that many bytes.
const WHOLE: u8 = 128;
/// The same, for a number of millions, as a whole second in microseconds is.
const MILLIONS: u8 = 144;
/// The same as the large number that came at this place. Times and lineages repeat.
const REPEAT: u8 = 160;

#[derive(Debug)]
pub(super) struct CacheCell {
    pub id: Id,
    form: Form,
}

#[derive(Debug)]
enum Form {
    Packed(Box<[u8]>),
    Boxed(Box<(CacheEntry, Kind)>),
}

const _: () = assert!(size_of::<CacheCell>() <= 24);

#[derive(Default)]
struct Writer {
    bytes: SmallVec<[u8; 160]>,
    large: SmallVec<[u64; 16]>,
}

impl Writer {
    fn put(&mut self, number: u64) {
        if number < WHOLE.into() {
            return self.bytes.push(number as u8);
        }
        if let Some(place) =
            self.large.iter().take((u8::MAX - REPEAT).into()).position(|&large| large == number)
        {
            return self.bytes.push(REPEAT + place as u8);
        }
        self.large.push(number);
        let (form, number) = if number.is_multiple_of(1_000_000) {
            (MILLIONS, number / 1_000_000)
        } else {
            (WHOLE, number)
        };
        let length = number.ilog2() as u8 / 8 + 1;
        self.bytes.push(form + length);
        self.bytes.extend_from_slice(&number.to_le_bytes()[..length.into()]);
    }
}

struct Reader<'a> {
    rest: &'a [u8],
    large: SmallVec<[u64; 16]>,
}

impl Reader<'_> {
    fn next(&mut self) -> Option<u64> {
        let (unit, length) = match *self.rest.split_off_first()? {
            small @ ..WHOLE => return Some(small.into()),
            first @ REPEAT.. => return self.large.get(usize::from(first - REPEAT)).copied(),
            first @ MILLIONS.. => (1_000_000, first - MILLIONS),
            first => (1, first - WHOLE),
        };
        let bytes = self.rest.split_off(..length.into())?;
        let number =
            unit * bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte));
        self.large.push(number);
        Some(number)
    }
}

/// The head, the key, and numbers. `None` for an entry that has more than a last answer.
fn pack(kind: Kind, entry: &mut CacheEntry) -> Option<Writer> {
    let CacheEntry { head, key, shard, last_answer, clock_offset, ask_at, local, prefetch } = entry;
    let answer = last_answer.as_mut().filter(|_| local.is_none() && prefetch.is_none())?;
    let mut writer = Writer::default();
    let flags = u8::from(head.has_ledger) * HAS_LEDGER
        + u8::from(head.throttled) * THROTTLED
        + u8::from(ask_at.is_some()) * REFUSED;
    writer.bytes.extend_from_slice(&head.keep_until.to_le_bytes());
    writer.bytes.extend_from_slice(&[
        head.interruptions,
        head.generation,
        flags | (kind as u8) << 4,
        key.len().try_into().ok()?,
    ]);
    writer.bytes.extend_from_slice(key);
    // The offset is kept to the microsecond, with its sign in the lowest bit.
    let offset = *clock_offset as i64 / 1_000;
    [shard.map_or(0, |shard| u64::from(shard) + 1), (offset << 1 ^ offset >> 63) as u64]
        .into_iter()
        .for_each(|it| writer.put(it));
    ask_at.inspect(|&time| writer.put(time.next_multiple_of(1_000_000)));
    answer.numbers().into_iter().for_each(|number| writer.put(*number));
    answer.ledger.iter().for_each(|ledger| ledger.write(|number| writer.put(number)));
    Some(writer)
}

fn head(bytes: &[u8]) -> Head {
    let [a, b, c, d, interruptions, generation, flags, _] =
        *bytes.first_chunk().unwrap_or(&[0; HEAD_SIZE]);
    let keep_until = u32::from_le_bytes([a, b, c, d]);
    let (has_ledger, throttled) = (flags & HAS_LEDGER != 0, flags & THROTTLED != 0);
    Head { keep_until, interruptions, generation, has_ledger, throttled }
}

fn unpack(bytes: &[u8]) -> Option<CacheEntry> {
    let head = head(bytes);
    let (key, rest) = bytes.get(HEAD_SIZE..)?.split_at_checked(bytes[HEAD_SIZE - 1].into())?;
    let mut reader = Reader { rest, large: SmallVec::new() };
    let (shard, offset) = (reader.next()?.checked_sub(1).map(|shard| shard as u16), reader.next()?);
    let ask_at = if bytes[FLAGS] & REFUSED != 0 { Some(reader.next()?) } else { None };
    let mut answer = Snapshot::default();
    for number in answer.numbers() {
        *number = reader.next()?;
    }
    answer.ledger = Ledger::read(|| reader.next()).map(Box::new);
    let clock_offset = (((offset >> 1) as i64 ^ -(offset as i64 & 1)) * 1_000) as u64;
    let (key, last_answer) = (key.into(), Some(answer));
    Some(CacheEntry { head, key, shard, last_answer, clock_offset, ask_at, ..Default::default() })
}

impl CacheCell {
    pub(super) fn new(id: Id, kind: Kind, mut entry: CacheEntry) -> Self {
        let packed = pack(kind, &mut entry).map(|writer| Form::Packed(writer.bytes[..].into()));
        Self { id, form: packed.unwrap_or_else(|| Form::Boxed(Box::new((entry, kind)))) }
    }

    #[inline]
    pub(super) fn head(&self) -> Head {
        match &self.form {
            Form::Packed(bytes) => head(bytes),
            Form::Boxed(boxed) => boxed.0.head,
        }
    }

    /// Whether the store has refused the key.
    #[inline]
    pub(super) fn is_refused(&self) -> bool {
        match &self.form {
            Form::Packed(bytes) => bytes[FLAGS] & REFUSED != 0,
            Form::Boxed(boxed) => boxed.0.ask_at.is_some(),
        }
    }

    /// Runs `read` on the entry. What it changes may be lost, which spares packing it again.
    pub(super) fn peek<R>(&mut self, read: impl FnOnce(&mut CacheEntry) -> R) -> R {
        match &mut self.form {
            Form::Packed(bytes) => read(&mut unpack(bytes).unwrap_or_default()),
            Form::Boxed(boxed) => read(&mut boxed.0),
        }
    }

    pub(super) fn edit<R>(&mut self, kind: Kind, edit: impl FnOnce(&mut CacheEntry) -> R) -> R {
        match &mut self.form {
            Form::Packed(bytes) => {
                let mut entry = unpack(bytes).unwrap_or_default();
                let output = edit(&mut entry);
                match pack(kind, &mut entry) {
                    Some(writer) if writer.bytes.len() == bytes.len() => {
                        bytes.copy_from_slice(&writer.bytes)
                    }
                    Some(writer) => *bytes = writer.bytes[..].into(),
                    None => self.form = Form::Boxed(Box::new((entry, kind))),
                }
                output
            }
            Form::Boxed(boxed) => {
                let output = edit(&mut boxed.0);
                if let Some(writer) = pack(kind, &mut boxed.0) {
                    self.form = Form::Packed(writer.bytes[..].into());
                }
                output
            }
        }
    }
}

impl CacheEntry {
    pub(super) fn keep_until(&self) -> u64 {
        let local = self.local.as_ref().map_or(0, |local| local.keep_until);
        let prefetch = self.prefetch.as_ref().map_or(0, |prefetch| prefetch.idle_at);
        (u64::from(self.head.keep_until) * SECOND).max(local).max(prefetch)
    }
}

impl Cell for CacheCell {
    type Shared = ();

    #[inline]
    fn tag(&self) -> Tag {
        Tag::of(self.id)
    }

    fn keep_until(&self, (): &()) -> u64 {
        match &self.form {
            Form::Packed(bytes) => u64::from(head(bytes).keep_until) * SECOND,
            Form::Boxed(boxed) => boxed.0.keep_until(),
        }
    }

    fn eviction_cost(&self, (): &(), _now: u64) -> (Class, u64) {
        match &self.form {
            Form::Packed(bytes) => {
                let kind = KINDS.into_iter().find(|&kind| kind as u8 == bytes[FLAGS] >> 4);
                unpack(bytes)
                    .zip(kind)
                    .map_or((Class::Idle, 0), |(entry, kind)| entry.eviction_cost(kind))
            }
            Form::Boxed(boxed) => boxed.0.eviction_cost(boxed.1),
        }
    }

    fn release(self, (): &mut ()) -> usize {
        1
    }
}
