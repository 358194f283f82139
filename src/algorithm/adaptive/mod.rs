//! The adaptive limit: how much of its ceiling a node lets through.
//!
//! It has two handles. Latency sets a bound on the requests that run at once: there is none until
//! [`Watch`] sees a standing queue, and then [`Bound`] keeps the service just busy until the rush is
//! over. Errors and the load signal lower the [`Share`] of the quota instead, since a service can fail
//! without being slow.

mod bound;
mod share;
mod watch;

use self::{bound::Bound, watch::Watch};
pub(crate) use self::{share::Share, watch::FIRST};
use crate::clock::{MILLISECOND, SECOND};

/// The shortest time that anything is judged over, and the longest if responses keep coming.
const WINDOW: u64 = 250 * MILLISECOND;
const LONG_WINDOW: u64 = 2 * SECOND;

#[derive(Debug, Default)]
pub(crate) struct Controller {
    running: u32,
    watch: Watch,
    bound: Option<Bound>,
    pub share: Share,
}

impl Controller {
    /// The requests that may run at once, if latency asks for a bound.
    pub(crate) fn bound(&self) -> Option<f64> {
        self.bound.as_ref().map(Bound::usual)
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.running == 0
    }

    /// Starts a request unless too many run. `reserve` is the share kept for it on top of the bound.
    pub(crate) fn admit(&mut self, reserve: f64, now: u64) -> bool {
        self.tick(now);
        if self.is_idle() {
            self.watch.fresh = Moments::default();
        }
        let admitted = self.bound.as_mut().is_none_or(|bound| bound.admits(self.running, reserve));
        self.running += u32::from(admitted);
        admitted
    }

    /// Ends a request: `Some(failed)` if it ran, `None` if it never did.
    pub(crate) fn finish(&mut self, failed: Option<bool>, now: u64) {
        self.tick(now);
        self.running = self.running.saturating_sub(1);
        let Some(failed) = failed else { return };
        self.share.count(failed);
        self.bound.iter_mut().for_each(Bound::count);
    }

    /// Takes in how long a request ran. `first` marks the [`FIRST`] to start since it was idle.
    pub(crate) fn time(&mut self, latency: u64, first: bool, now: u64) {
        match &mut self.bound {
            Some(bound) => bound.time(latency, now),
            None => {
                let queue = self.watch.time(latency as f64, first, self.running, now);
                self.bound =
                    queue.map(|rate| Bound::new(self.watch.usual, rate, self.running, now));
            }
        }
    }

    fn tick(&mut self, now: u64) {
        if let Some(bound) = &mut self.bound
            && !bound.tick(self.running, now)
        {
            self.watch.resume(bound.unloaded, now);
            self.bound = None;
        }
    }
}

/// The mean of some latencies, and the mean of their squares.
#[derive(Debug, Clone, Copy, Default)]
struct Moments {
    count: f64,
    mean: f64,
    square: f64,
}

impl Moments {
    fn add(&mut self, latency: f64) {
        self.count += 1.0;
        self.blend(Self { count: 1.0, mean: latency, square: latency * latency }, 1.0 / self.count);
    }

    fn blend(&mut self, other: Self, weight: f64) {
        self.mean += weight * (other.mean - self.mean);
        self.square += weight * (other.square - self.square);
    }

    /// The variance over the squared mean: 0 if all take the same time, and large for a mix of routes.
    fn spread(&self) -> f64 {
        (self.square / (self.mean * self.mean) - 1.0).max(0.0)
    }
}
