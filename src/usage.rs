//! What keys have used, for invoices and warnings.

use std::{fmt, sync::Arc, time::SystemTime};

use crate::key::Key;

/// What one key has used under a fixed window.
///
/// ```
/// use tower_quota::{Limiter, Overage, Quota};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let monthly = Limiter::builder("monthly").limit(Quota::per_month(1_000)).overage(Overage::UNLIMITED).build()?;
/// _ = monthly.check_n("ann", 1_200).await?;
/// let month = monthly.usage("ann").await?.current;
/// assert_eq!((month.used, month.limit, month.overage), (1_200, 1_000, 200));
/// # Ok(()) }
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The key. One that has not been charged since its rule got `history` may have only its digest.
    pub client: Key,
    /// The period that is running.
    pub current: PeriodUsage,
    /// The closed periods that `history` keeps and in which the key was active, the latest first.
    pub closed: Vec<PeriodUsage>,
}

impl Usage {
    /// The period just before the current one, if the key was active in it.
    pub fn last(&self) -> Option<&PeriodUsage> {
        self.closed.first().filter(|period| period.end >= self.current.start)
    }
}

/// What one key has used in one period.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct PeriodUsage {
    /// The period's first moment.
    pub start: SystemTime,
    /// The next period's first moment.
    pub end: SystemTime,
    /// The cost of what ran. A grant, a reset, a debt, an unlimited plan or `shadow` does not change or cap it.
    pub used: u64,
    /// The limit that was last applied to the key in this period; `u64::MAX` if that was unlimited.
    pub limit: u64,
    /// The sum of its grants.
    pub granted: u64,
    /// What was used beyond `limit` and `granted`.
    pub overage: u64,
}

/// A key has reached a share of `notify_at`. See
/// [`on_threshold`](crate::RateLimitLayerBuilder::on_threshold).
///
/// The rule, the key, the period's start and the share name the event. It is told once in a fleet, but can be
/// repeated after the store has lost data or a reply.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Threshold {
    /// The rule's name.
    pub rule: Arc<str>,
    /// The key, whether or not the rule has `reveal_key`.
    pub key: Key,
    /// The share of the limit, to six decimals.
    pub share: f64,
    /// The period as it stood when the share was reached.
    pub period: PeriodUsage,
}

pub(crate) type ThresholdHook = Arc<dyn Fn(&Threshold) + Send + Sync>;

/// A rule's `notify_at`, and who hears of it.
#[derive(Clone)]
pub(crate) struct Thresholds {
    /// Millionths of the limit, in order.
    pub shares: Arc<[u64]>,
    pub tell: ThresholdHook,
}

impl fmt::Debug for Thresholds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.shares.fmt(f)
    }
}
