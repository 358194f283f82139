//! Where fixed windows of a day or more start: months, weeks, time zones and anchors.
//!
//! Times here are microseconds since the epoch, as in a window's state.

use std::num::NonZeroU16;

use jiff::{
    SignedDuration, Timestamp,
    civil::{Date, DateTime, date},
    tz::TimeZone,
};

use super::interned::Interned;

const DAY: i64 = 86_400;
/// A month's room in `Calendar::offset`.
const MONTH: i64 = 31 * DAY;
const EPOCH: DateTime = date(1970, 1, 1).at(0, 0, 0, 0);
/// 1970-01-05 was a Monday.
const FIRST_MONDAY: u32 = 4 * DAY as u32;

static ZONES: Interned<TimeZone> = Interned::new();
static UTC: TimeZone = TimeZone::UTC;

/// The date or time from which one key's periods run.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Anchor {
    /// A date or time with no offset, which is read in the rule's zone.
    Local(DateTime),
    Instant(Timestamp),
    /// A [`Calendar::offset`] that a store has recorded.
    Offset(u32),
}

#[derive(Debug, Clone, Copy, thiserror::Error)]
#[error(
    "an anchor is a day of the month, a date like 2031-05-17, that with a time and perhaps an offset, or the \
     seconds or milliseconds since 1970"
)]
pub(crate) struct NotAnAnchor;

impl Anchor {
    pub(crate) fn parse(text: &[u8]) -> Result<Self, NotAnAnchor> {
        let text = str::from_utf8(text).ok().filter(|text| text.len() <= 80).ok_or(NotAnAnchor)?;
        let text = text.trim().trim_matches('"');
        // Only a time has a fraction. `15.06` is no day.
        let whole = text
            .split_once('.')
            .filter(|(whole, _)| whole.len() > 2)
            .map_or(text, |(whole, _)| whole);
        let is_number = text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
        if is_number { whole.parse().ok().and_then(Self::of_number) } else { Self::of_date(text) }
            .ok_or(NotAnAnchor)
    }

    /// A number's size tells its unit. Each range of times is the years from 1973 to 2286, so a number outside of
    /// them, such as 20260615, is more likely a mistake than a time.
    fn of_number(number: i64) -> Option<Self> {
        if let 1..=31 = number {
            return Some(Self::Local(date(1970, 1, number as i8).at(0, 0, 0, 0)));
        }
        let mut readings =
            [1, 1_000, 1_000_000, 1_000_000_000].into_iter().map(|per_second| number / per_second);
        let seconds = readings.find(|seconds| (100_000_000..10_000_000_000).contains(seconds))?;
        Timestamp::from_second(seconds).ok().map(Self::Instant)
    }

    /// Reads ISO 8601 and RFC 2822. SQL, Ruby and Go put a space before the offset, or write `UTC`.
    fn of_date(text: &str) -> Option<Self> {
        let instant = |text: &str| text.parse().ok().map(Self::Instant);
        let spaced = || match text.split(' ').collect::<Vec<_>>()[..] {
            [date, time, "UTC" | "GMT" | "Z"] => instant(&format!("{date}T{time}Z")),
            [date, "UTC" | "GMT"] => instant(&format!("{date}T00:00Z")),
            [date, time, offset] | [date, time, offset, _] => {
                instant(&format!("{date}T{time}{offset}"))
            }
            _ => None,
        };
        let mailed =
            || jiff::fmt::rfc2822::parse(text).ok().map(|time| Self::Instant(time.timestamp()));
        instant(text).or_else(|| text.parse().ok().map(Self::Local)).or_else(spaced).or_else(mailed)
    }
}

/// The default is windows that are counted from the epoch, in UTC.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Calendar {
    zone: Option<NonZeroU16>,
    /// A window's length in months, or 0 if it is a number of seconds on the zone's clocks.
    months: u8,
    /// Whether `offset` comes from one key's anchor.
    anchored: bool,
    /// The seconds from 1970-01-01 on the zone's clocks to the start of some window. Where windows are
    /// months, each month counts as 31 days.
    offset: u32,
}

impl Calendar {
    /// The calendar of the IANA zone `name`.
    pub(crate) fn in_zone(name: &str) -> Option<Self> {
        let zone = TimeZone::get(name).ok().filter(|zone| !zone.is_unknown())?;
        Some(Self { zone: Some(ZONES.add(&zone)?), ..Self::default() })
    }

    /// The same zone, with windows of `months` (0 for none), or with weeks that start on Monday.
    pub(super) fn with_unit(self, months: u8, weeks: bool) -> Self {
        let offset = if weeks { FIRST_MONDAY } else { 0 };
        Self { months, offset, anchored: false, zone: self.zone }
    }

    /// The same windows, moved so that one of them starts at `anchor`.
    pub(super) fn anchored(self, anchor: Anchor, width: u64) -> Self {
        let start = match anchor {
            Anchor::Offset(offset) => return Self { offset, anchored: true, ..self },
            Anchor::Local(start) => start,
            Anchor::Instant(start) => self.zone().to_datetime(start),
        };
        let offset = self.position(start).rem_euclid(self.length(width)) as u32;
        Self { offset, anchored: true, ..self }
    }

    /// All of it but the zone, as a number above 0. This is a stored format.
    pub(super) fn to_number(self) -> u64 {
        u64::from(self.offset) << 10
            | u64::from(self.months) << 2
            | u64::from(self.anchored) << 1
            | 1
    }

    /// The same zone, with the windows that [`to_number`](Self::to_number) gave this number for.
    pub(super) fn with_number(self, number: u64) -> Self {
        Self {
            offset: (number >> 10) as u32,
            months: (number >> 2) as u8,
            anchored: number & 2 != 0,
            ..self
        }
    }

    pub(super) fn months(self) -> u8 {
        self.months
    }

    pub(super) fn anchor(self) -> Option<Anchor> {
        self.anchored.then_some(Anchor::Offset(self.offset))
    }

    #[inline(always)]
    pub(crate) fn is_anchored(self) -> bool {
        self.anchored
    }

    /// The end of the window that holds `time`. `width` is the windows' usual length.
    pub(super) fn end_of_window(self, width: u64, time: u64) -> u64 {
        self.locate(width, time).1
    }

    /// The start of the window that is `shift` windows after the one that holds `time`, for each shift.
    pub(crate) fn starts<const N: usize>(
        self,
        width: u64,
        time: u64,
        shifts: [i64; N],
    ) -> [u64; N] {
        let index = self.locate(width, time).0;
        shifts.map(|shift| self.start(width, index + shift))
    }

    /// The number of the window that holds `time`, and its end.
    fn locate(self, width: u64, time: u64) -> (i64, u64) {
        let instant = Timestamp::from_microsecond(time as i64).unwrap_or(Timestamp::MAX);
        let position = self.position(self.zone().to_datetime(instant)) - i64::from(self.offset);
        let index = position.div_euclid(self.length(width));
        // A short month, or a change of the zone's clocks, can put `time` in the window on either side.
        match self.start(width, index + 1) {
            end if end <= time => (index + 1, self.start(width, index + 2)),
            end => match self.start(width, index) {
                start if start > time => (index - 1, start),
                _ => (index, end),
            },
        }
    }

    /// The start of the window with this number. A time that the zone skips counts as the one that far after
    /// the gap's start, and a time that it repeats as the first of the two.
    fn start(self, width: u64, index: i64) -> u64 {
        let position = index * self.length(width) + i64::from(self.offset);
        let start = match self.months {
            0 => EPOCH.checked_add(SignedDuration::from_secs(position)),
            _ => Self::in_month(position.div_euclid(MONTH), position.rem_euclid(MONTH)),
        };
        let start = start.and_then(|start| self.zone().to_timestamp(start));
        start.unwrap_or(Timestamp::MAX).as_microsecond().max(0) as u64
    }

    /// The time that is `seconds` into a month since 1970. A day that the month lacks is its last.
    fn in_month(month: i64, seconds: i64) -> Result<DateTime, jiff::Error> {
        let (year, month) = (1970 + month.div_euclid(12), month.rem_euclid(12) + 1);
        let first = Date::new(year as i16, month as i8, 1)?;
        let day = (seconds / DAY).min(i64::from(first.days_in_month()) - 1);
        first.at(0, 0, 0, 0).checked_add(SignedDuration::from_secs(day * DAY + seconds % DAY))
    }

    /// `time` in the unit of `offset`.
    fn position(self, time: DateTime) -> i64 {
        if self.months == 0 {
            return time.duration_since(EPOCH).as_secs();
        }
        let month = (i64::from(time.year()) - 1970) * 12 + i64::from(time.month()) - 1;
        let first = time.date().first_of_month().at(0, 0, 0, 0);
        month * MONTH + time.duration_since(first).as_secs()
    }

    /// A window's length in the unit of `offset`.
    fn length(self, width: u64) -> i64 {
        match self.months {
            0 => (width / 1_000_000) as i64,
            months => i64::from(months) * MONTH,
        }
    }

    fn zone(self) -> &'static TimeZone {
        ZONES.get(self.zone).unwrap_or(&UTC)
    }
}
