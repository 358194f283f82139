//! Where time comes from. Inside the crate a time is a `u64` of nanoseconds.

use std::{
    collections::BTreeMap,
    pin::pin,
    sync::{
        Arc, LazyLock,
        atomic::{
            AtomicU64,
            Ordering::{Acquire, Relaxed, Release, SeqCst},
        },
    },
    time::{Duration, Instant, SystemTime},
};

use futures_util::future::{Either, select};
use parking_lot::Mutex;
use tokio::sync::oneshot;

pub(crate) const MILLISECOND: u64 = 1_000_000;
pub(crate) const SECOND: u64 = 1_000 * MILLISECOND;

/// How soon a change of the system's date is noticed, and how large it must be.
const WALL_READ_EVERY: u64 = 10 * MILLISECOND;
const DRIFT: u64 = MILLISECOND / 10;

pub(crate) fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

/// The time that is this many microseconds after the epoch.
pub(crate) fn from_micros(micros: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_micros(micros)
}

/// In nanoseconds, and 0 for an earlier time.
pub(crate) fn since_epoch(time: SystemTime) -> u64 {
    nanos(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default())
}

/// The microseconds since the epoch on this machine's own clock, also under a manual one. A serial orders events
/// that different nodes cause, such as a reset and a later grant, and names a ledger's lineages.
pub(crate) fn serial() -> u64 {
    since_epoch(SystemTime::now()) / 1_000
}

/// The output of `future`, or `None` if it takes longer than `limit` on Tokio's clock. A pause of this process uses up
/// at most a quarter of the limit, since the server that is waited for is not to blame for it.
pub(crate) async fn timeout_unless_paused<F: Future>(
    limit: Duration,
    future: F,
) -> Option<F::Output> {
    let mut future = pin!(future);
    for _ in 0..4 {
        if let Ok(output) = tokio::time::timeout(limit / 4, &mut future).await {
            return Some(output);
        }
    }
    None
}

/// A clock that moves only when told to, for testing limits without sleeping. It also drives waits.
///
/// ```
/// use std::time::Duration;
/// use tower_quota::{Limiter, ManualClock, Quota};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower_quota::Error> {
/// let clock = ManualClock::new();
/// let limiter = Limiter::builder("mail").limit(Quota::per_hour(1)).clock(clock.clone()).build()?;
/// assert!(limiter.check("ann").await.is_ok());
/// assert!(limiter.check("ann").await.is_err());
/// clock.advance(Duration::from_secs(3600));
/// assert!(limiter.check("ann").await.is_ok());
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct ManualClock(Arc<Manual>);

#[derive(Debug)]
struct Manual {
    elapsed: AtomicU64,
    wall: AtomicU64,
    sleepers: Mutex<BTreeMap<u64, Vec<oneshot::Sender<()>>>>,
}

impl ManualClock {
    /// A clock that stands at 2030-01-01 00:00:00 UTC, where a minute, a day and a month all start.
    pub fn new() -> Self {
        Self(Arc::new(Manual {
            elapsed: AtomicU64::new(0),
            wall: AtomicU64::new(1_893_456_000 * SECOND),
            sleepers: Mutex::default(),
        }))
    }

    /// Lets time pass, and wakes in order the waits that are then over.
    pub fn advance(&self, by: Duration) {
        let mut sleepers = self.0.sleepers.lock();
        for time in [&self.0.elapsed, &self.0.wall] {
            time.store(time.load(SeqCst).saturating_add(nanos(by)), SeqCst);
        }
        let now = self.0.elapsed.load(SeqCst);
        while let Some(due) = sleepers.first_entry().filter(|first| *first.key() <= now) {
            drop(due.remove());
        }
    }

    /// Sets the date and time without letting time pass, as an operator or NTP would. Only windows,
    /// which are aligned to UTC, and Redis go by it.
    pub fn set(&self, time: SystemTime) {
        self.0.wall.store(since_epoch(time), SeqCst);
    }

    /// A future that ends once the clock has been advanced by `time`. It needs no runtime.
    pub fn sleep(&self, time: Duration) -> impl Future<Output = ()> + Send + use<> {
        let clock = Clock::Manual(self.clone());
        let end = clock.now().saturating_add(nanos(time));
        async move { clock.sleep_until(end).await }
    }

    /// How far to advance the clock for the next wait to end, if anything waits on it.
    pub fn next_wake(&self) -> Option<Duration> {
        let mut sleepers = self.0.sleepers.lock();
        while let Some(first) = sleepers.first_entry() {
            if !first.get().iter().all(oneshot::Sender::is_closed) {
                let now = self.0.elapsed.load(SeqCst);
                return Some(Duration::from_nanos(first.key().saturating_sub(now)));
            }
            first.remove();
        }
        None
    }

    /// The date and time that the clock shows.
    pub fn now(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_nanos(self.0.wall.load(SeqCst))
    }
}

impl Default for ManualClock {
    fn default() -> Self {
        Self::new()
    }
}

/// The operating system's clocks. The date is kept as an offset from the monotonic clock, so that one read
/// gives a request both.
#[derive(Debug)]
pub(crate) struct SystemClock {
    start: Instant,
    wall_offset: AtomicU64,
    /// When the date is next read, to follow a clock that was set.
    next_wall_read: AtomicU64,
}

impl SystemClock {
    #[inline(always)]
    fn monotonic(&self) -> u64 {
        let elapsed = self.start.elapsed();
        elapsed.as_secs() * SECOND + u64::from(elapsed.subsec_nanos())
    }

    #[inline(always)]
    fn read(&self) -> Now {
        let monotonic = self.monotonic();
        if monotonic >= self.next_wall_read.load(Acquire) {
            self.read_wall();
        }
        Now { monotonic, wall: monotonic.wrapping_add(self.wall_offset.load(Relaxed)) }
    }

    #[cold]
    fn read_wall(&self) {
        let (before, wall, after) =
            (self.monotonic(), since_epoch(SystemTime::now()), self.monotonic());
        // The date was read somewhere between the two. An offset that fits that stays, so that the date
        // does not jitter, not even when this thread was paused between the reads.
        let expected = before.wrapping_add(self.wall_offset.load(Relaxed));
        if wall.wrapping_sub(expected).wrapping_add(DRIFT) > after - before + 2 * DRIFT {
            self.wall_offset.store(wall.wrapping_sub(after), Relaxed);
        }
        self.next_wall_read.store(after + WALL_READ_EVERY, Release);
    }
}

/// One reading of a [`Clock`].
#[derive(Debug, Clone, Copy)]
pub(crate) struct Now {
    /// Time since a fixed start. It never steps back.
    pub monotonic: u64,
    /// Time since the Unix epoch. It can step either way, by any amount.
    pub wall: u64,
}

#[derive(Debug, Clone)]
pub(crate) enum Clock {
    System(&'static SystemClock),
    Manual(ManualClock),
}

impl Clock {
    pub(crate) fn new(manual: Option<ManualClock>) -> Self {
        static SYSTEM: LazyLock<SystemClock> = LazyLock::new(|| SystemClock {
            start: Instant::now(),
            wall_offset: 0.into(),
            next_wall_read: 0.into(),
        });
        manual.map_or_else(|| Self::System(&SYSTEM), Self::Manual)
    }

    #[inline(always)]
    pub(crate) fn read(&self) -> Now {
        match self {
            Self::System(clock) => clock.read(),
            Self::Manual(ManualClock(clock)) => {
                Now { monotonic: clock.elapsed.load(SeqCst), wall: clock.wall.load(SeqCst) }
            }
        }
    }

    /// The [monotonic](Now::monotonic) time.
    #[inline]
    pub(crate) fn now(&self) -> u64 {
        self.read().monotonic
    }

    /// Whether `event` comes no later than the monotonic `time`.
    pub(crate) async fn before(&self, time: u64, event: impl Future) -> bool {
        if time == u64::MAX {
            event.await;
            return true;
        }
        matches!(select(pin!(event), pin!(self.sleep_until(time))).await, Either::Left(_))
    }

    pub(crate) async fn sleep_until(&self, time: u64) {
        match self {
            Self::System(_) => {
                tokio::time::sleep(Duration::from_nanos(time.saturating_sub(self.now()))).await;
            }
            Self::Manual(clock) => {
                let (alarm, rung) = oneshot::channel();
                {
                    let mut sleepers = clock.0.sleepers.lock();
                    if self.now() >= time {
                        return;
                    }
                    sleepers.entry(time).or_default().push(alarm);
                }
                // The alarm rings by being dropped.
                let _ = rung.await;
            }
        }
    }
}
