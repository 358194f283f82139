//! How much a key may use, and how that is written as text.

use std::{fmt, str::FromStr, time::Duration};

use crate::error::Error;

/// The largest count. Redis's Lua counts in doubles, which are exact up to here.
pub(crate) const MAX_COUNT: u64 = 1 << 53;
const MAX_DECIMALS: u32 = 9;

const DAY: u64 = 86_400;
const MONTH: u64 = 30 * DAY;
const YEAR: u64 = 365 * DAY;

/// Each unit's seconds, form and spellings. The last spelling is the one displayed.
const UNITS: [(u64, Form, &[&str]); 7] = [
    (YEAR, Form::Years, &["y", "year"]),
    (MONTH, Form::Months, &["month"]),
    (7 * DAY, Form::Weeks, &["w", "week"]),
    (DAY, Form::Plain, &["d", "day"]),
    (3_600, Form::Plain, &["h", "hour"]),
    (60, Form::Plain, &["m", "minute", "min"]),
    (1, Form::Plain, &["sec", "second", "s"]),
];

/// A number of requests in a period of time.
///
/// A period of a day or more is counted in a fixed window by default, and a shorter one in a token bucket.
/// A bucket starts full, so its first period admits the burst plus the rate. The burst is the count unless
/// [`burst`](Self::burst) sets it. A count of 0 refuses everything, and the largest is 2^53.
///
/// ```
/// use std::time::Duration;
/// use tower_quota::Quota;
///
/// assert_eq!("100/s".parse(), Ok(Quota::per_second(100)));
/// assert_eq!("1000 / 10 min".parse(), Ok(Quota::new(1000, Duration::from_secs(600))));
/// assert_eq!("0.2/s".parse(), Ok(Quota::new(1, Duration::from_secs(5))));
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Quota {
    count: u64,
    burst: Option<u64>,
    overage: Option<Overage>,
    period: Duration,
    /// How many times the count and the period are those that were written: 2 for `1.5/s`, which is 3 in 2 s.
    scale: u32,
    form: Form,
}

/// How much more than its limit and its grants a key may use in a period: a number, or [`UNLIMITED`](Self::UNLIMITED).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Overage(pub(crate) u64);

impl Overage {
    /// Every request passes, and is counted.
    pub const UNLIMITED: Self = Self(u64::MAX);
}

impl From<u64> for Overage {
    fn from(amount: u64) -> Self {
        Self(amount)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Form {
    Plain,
    Weeks,
    Months,
    Years,
    InFlight,
    Unlimited,
}

impl Quota {
    /// `count` requests in each `period`.
    pub const fn new(count: u64, period: Duration) -> Self {
        Self { count, burst: None, overage: None, period, scale: 1, form: Form::Plain }
    }

    /// `count` requests a second.
    pub const fn per_second(count: u64) -> Self {
        Self::new(count, Duration::from_secs(1))
    }

    /// `count` requests a minute.
    pub const fn per_minute(count: u64) -> Self {
        Self::new(count, Duration::from_secs(60))
    }

    /// `count` requests an hour.
    pub const fn per_hour(count: u64) -> Self {
        Self::new(count, Duration::from_secs(3_600))
    }

    /// `count` requests a day.
    pub const fn per_day(count: u64) -> Self {
        Self::new(count, Duration::from_secs(DAY))
    }

    /// `count` requests a week. A fixed window's week starts on Monday.
    pub const fn per_week(count: u64) -> Self {
        Self { form: Form::Weeks, ..Self::new(count, Duration::from_secs(7 * DAY)) }
    }

    /// `count` requests a month: the calendar's for a fixed window, and 30 days otherwise.
    pub const fn per_month(count: u64) -> Self {
        Self { form: Form::Months, ..Self::new(count, Duration::from_secs(MONTH)) }
    }

    /// `count` requests a year: the calendar's for a fixed window, and 365 days otherwise.
    pub const fn per_year(count: u64) -> Self {
        Self { form: Form::Years, ..Self::new(count, Duration::from_secs(YEAR)) }
    }

    /// `slots` requests at once, for a plan or an override of an `in_flight` rule.
    pub const fn in_flight(slots: u64) -> Self {
        Self { form: Form::InFlight, ..Self::per_second(slots) }
    }

    /// No limit, for a plan or an override. A fixed window that is billed still counts what such a request
    /// costs, and any other rule is skipped for it.
    pub const fn unlimited() -> Self {
        Self { form: Form::Unlimited, ..Self::per_second(u64::MAX) }
    }

    /// Sets how many requests a token bucket admits at once, or how many a leaky bucket queues.
    #[must_use]
    pub const fn burst(self, burst: u64) -> Self {
        Self { burst: Some(burst), ..self }
    }

    /// Sets how much more than this passes in a fixed window, in place of the rule's `overage`.
    #[must_use]
    pub fn overage(self, overage: impl Into<Overage>) -> Self {
        Self { overage: Some(overage.into()), ..self }
    }

    pub(crate) fn own_overage(&self) -> Option<Overage> {
        self.overage
    }

    /// The quota that a store has recorded. `months` is 0 unless the period is the calendar's.
    pub(crate) fn recorded(count: u64, period: Duration, months: u8) -> Self {
        let form = match (months, period.as_secs()) {
            (0, seconds) if seconds.is_multiple_of(7 * DAY) => Form::Weeks,
            (0, _) => Form::Plain,
            (_, seconds) if seconds.is_multiple_of(YEAR) => Form::Years,
            _ => Form::Months,
        };
        Self { form, ..Self::new(count, period) }
    }

    /// The number of requests in each period.
    pub const fn count(&self) -> u64 {
        self.count
    }

    /// The length of the period.
    pub const fn period(&self) -> Duration {
        self.period
    }

    /// The number of requests admitted at once.
    pub const fn burst_size(&self) -> u64 {
        match self.burst {
            Some(burst) => burst,
            None => self.count.div_ceil(self.scale as u64),
        }
    }

    pub(crate) fn has_own_burst(&self) -> bool {
        self.burst.is_some()
    }

    /// The number in [`Quota::in_flight`].
    pub(crate) fn slots(&self) -> Option<u64> {
        (self.form == Form::InFlight).then_some(self.count)
    }

    /// The period in calendar months, or 0 if it is not written in months or years.
    pub(crate) fn months(&self) -> u8 {
        let months = match self.form {
            Form::Months => self.period.as_secs() / MONTH,
            Form::Years => self.period.as_secs() / YEAR * 12,
            _ => 0,
        };
        months.try_into().unwrap_or(u8::MAX)
    }

    pub(crate) fn is_weeks(&self) -> bool {
        self.form == Form::Weeks
    }

    /// Whether the period is a day or more.
    pub(crate) fn is_long(&self) -> bool {
        self.period.as_secs() >= DAY
    }

    pub(crate) fn is_unlimited(&self) -> bool {
        self.form == Form::Unlimited
    }

    /// This quota with at least the burst of `rule`, if it has none of its own and is at least as fast.
    pub(crate) fn inheriting_burst(self, rule: Self) -> Self {
        let scaled =
            |quota: Self, by: Self| u128::from(quota.count).saturating_mul(by.period.as_nanos());
        let is_slower = scaled(self, rule) < scaled(rule, self);
        match self.has_own_burst() || is_slower || self.burst_size() >= rule.burst_size() {
            true => self,
            false => self.burst(rule.burst_size()),
        }
    }
}

/// A decimal number as a fraction in its lowest terms.
fn fraction(text: &str) -> Option<(u64, u32)> {
    let (whole, decimals) = text.split_once('.').unwrap_or((text, "0"));
    let digits = u32::try_from(decimals.len()).ok().filter(|&digits| digits <= MAX_DECIMALS)?;
    let decimals: u32 = decimals.parse().ok().filter(|_| !decimals.starts_with('+'))?;
    let mut scale = 10u32.pow(digits);
    let mut count =
        u128::from(whole.parse::<u64>().ok()?) * u128::from(scale) + u128::from(decimals);
    for prime in [2, 5] {
        while scale.is_multiple_of(prime) && count.is_multiple_of(prime.into()) {
            (count, scale) = (count / u128::from(prime), scale / prime);
        }
    }
    (count <= MAX_COUNT.into()).then_some((count as u64, scale))
}

impl FromStr for Quota {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let bad = |why: &str| {
            Error::Text(format!(
                "{text:?} is not a limit: {why}; write it like \"100/s\" or \"1000/10m\""
            ))
        };
        let clean = text.split_whitespace().collect::<String>().to_lowercase();
        if clean == "unlimited" {
            return Ok(Self::unlimited());
        }
        let (count, period) = clean.split_once('/').ok_or_else(|| bad("it has no `/`"))?;
        let (count, scale) = fraction(&count.replace('_', "")).ok_or_else(|| {
            bad("the count must be a number from 0 to 9007199254740992, with up to 9 decimals")
        })?;
        let unit = period.trim_start_matches(|c: char| c.is_ascii_digit());
        let times: u32 = match &period[..period.len() - unit.len()] {
            "" => 1,
            digits => digits.parse().map_err(|_| bad("the period is too long"))?,
        };
        // "ms" is a millisecond to every reader, so it must not pass as the plural of "m".
        let singular = unit.strip_suffix('s').filter(|rest| rest.len() > 1).unwrap_or(unit);
        let &(seconds, form, _) = UNITS
            .iter()
            .find(|(.., spellings)| spellings.contains(&singular))
            .ok_or_else(|| bad("the unit must be s, min, hour, day, week, month or year"))?;
        match (u64::from(times) * seconds).saturating_mul(scale.into()) {
            0 => Err(bad("the period is zero")),
            period if period > u32::MAX.into() => Err(bad("the period is too long")),
            period => Ok(Self {
                // `0.2/s` is `1/5s` in every respect.
                scale: if count > 1 { scale } else { 1 },
                form,
                ..Self::new(count, Duration::from_secs(period))
            }),
        }
    }
}

impl fmt::Display for Quota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scale = u64::from(self.scale);
        match self.form {
            Form::Unlimited => return f.write_str("unlimited"),
            Form::InFlight => return self.count.fmt(f),
            _ => write!(f, "{}", self.count / scale)?,
        }
        if scale > 1 {
            let decimals = self.count % scale * 10u64.pow(MAX_DECIMALS) / scale;
            write!(f, ".{}", format!("{decimals:09}").trim_end_matches('0'))?;
        }
        let period = self.period / self.scale;
        let unit = UNITS.iter().find(|(length, form, _)| {
            *form == self.form
                && period.subsec_nanos() == 0
                && period.as_secs().is_multiple_of(*length)
        });
        match unit {
            Some((length, _, [.., name])) if period.as_secs() == *length => write!(f, "/{name}"),
            Some((length, _, [.., name])) => write!(f, "/{}{name}", period.as_secs() / length),
            _ => write!(f, "/{period:?}"),
        }
    }
}
