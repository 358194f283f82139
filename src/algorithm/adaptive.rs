//! The adaptive limit: how much of its ceiling a node lets through.
//!
//! It has two handles. Latency sets a bound on the requests that run at once: by Little's law a
//! service is just busy at `throughput × unloaded latency`, and the bound is half as much again.
//! The unloaded latency is measured, not averaged, once there is a bound: a short probe halves it, so
//! the queue empties, and so the baseline cannot drift up under lasting overload. Errors and the load
//! signal instead lower the share of the quota, since a service can fail without being slow.

use crate::clock::{MILLISECOND, SECOND};

/// A window closes when it is this old and has `ENOUGH` responses, or at `LONG_WINDOW` with `FEW`.
const WINDOW: u64 = 250 * MILLISECOND;
const LONG_WINDOW: u64 = 2 * SECOND;
const ENOUGH: u32 = 100;
const FEW: u32 = 10;
/// The bound, as a multiple of what keeps the service just busy.
const HEADROOM: f64 = 1.5;
/// Latency above this multiple of the baseline is a queue.
const QUEUEING: f64 = 2.0;
/// Latency below this multiple of the baseline is not.
const NO_QUEUE: f64 = 1.2;
const PROBE_EVERY: u64 = 8 * SECOND;
const MIN_SHARE: f64 = 0.01;

#[derive(Debug, Default)]
struct Window {
    start: u64,
    /// Requests running, summed over time.
    area: f64,
    running_at_start: u32,
    done: u32,
    failed: u32,
    shed: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Phase {
    Steady,
    /// The bound is lowered to this, and the queue is emptying.
    Draining(f64),
    /// The bound is lowered to this, and the window measures the baseline.
    Measuring(f64),
}

#[derive(Debug)]
pub(crate) struct Controller {
    running: u32,
    stamp: u64,
    window: Window,
    phase: Phase,
    bound: f64,
    baseline: f64,
    /// Windows that the baseline was learnt from.
    learnt: u32,
    /// Windows in a row that looked like a queue.
    strikes: u32,
    probed: u64,
    share: f64,
    /// When the share was last looked at, and whether errors have been seen since.
    shared: u64,
    failing: bool,
}

impl Controller {
    pub(crate) fn new() -> Self {
        Self {
            running: 0,
            stamp: 0,
            window: Window::default(),
            phase: Phase::Steady,
            bound: f64::INFINITY,
            baseline: 0.0,
            learnt: 0,
            strikes: 0,
            probed: 0,
            share: 1.0,
            shared: 0,
            failing: false,
        }
    }

    /// The share of the quota to allow.
    pub(crate) fn share(&self) -> f64 {
        self.share
    }

    /// The requests that may run at once; infinite while latency asks for no bound.
    pub(crate) fn bound(&self) -> f64 {
        match self.phase {
            Phase::Steady => self.bound,
            Phase::Draining(bound) | Phase::Measuring(bound) => bound,
        }
    }

    /// Starts a request unless too many run. `reserve` is the share kept for it on top of the bound,
    /// and `ceiling` the most that the rule itself lets an ordinary request find running.
    pub(crate) fn admit(&mut self, reserve: f64, ceiling: f64, now: u64) -> bool {
        self.tick(now);
        let bound = match reserve > 0.0 {
            true => self.bound / (1.0 - reserve) + 2.0 * self.bound.sqrt(),
            false => self.bound(),
        };
        let running = f64::from(self.running) + 1.0;
        self.window.shed |= running > bound.min(ceiling);
        let admitted = running <= bound;
        self.running += u32::from(admitted);
        admitted
    }

    /// Ends a request: `Some(failed)` if it ran, `None` if it never did.
    pub(crate) fn finish(&mut self, failed: Option<bool>, now: u64) {
        self.tick(now);
        self.running = self.running.saturating_sub(1);
        self.window.done += u32::from(failed.is_some());
        self.window.failed += u32::from(failed == Some(true));
        if let Phase::Draining(bound) = self.phase
            && f64::from(self.running) <= bound
        {
            self.enter(Phase::Measuring(bound));
        }
    }

    /// Whether it is time for [`steer`](Self::steer).
    pub(crate) fn wants_load(&self, now: u64) -> bool {
        now >= self.shared + WINDOW
    }

    /// Moves the share, by the errors seen and a `load` that is too high from 1.
    pub(crate) fn steer(&mut self, load: f64, now: u64) {
        let windows = (now.saturating_sub(self.shared) / WINDOW).min(32) as i32;
        let factor = if self.failing || load >= 1.0 { 0.7 } else { 1.2f64.powi(windows) };
        self.share = (self.share * factor).clamp(MIN_SHARE, 1.0);
        self.shared = now;
        // Few responses come while the share is low, so errors count until a window says otherwise.
        self.failing &= self.window.failed > 0 || self.window.done == 0;
    }

    fn enter(&mut self, phase: Phase) {
        self.phase = phase;
        self.window =
            Window { start: self.stamp, running_at_start: self.running, ..Window::default() };
    }

    fn tick(&mut self, now: u64) {
        let elapsed = now.saturating_sub(self.stamp);
        self.stamp += elapsed;
        self.window.area += f64::from(self.running) * elapsed as f64;
        if self.running == 0 && self.window.done == 0 {
            self.window.start = self.stamp;
        }
        let (age, done) = (self.stamp - self.window.start, self.window.done);
        if (age >= WINDOW && done >= ENOUGH) || (age >= LONG_WINDOW && done >= FEW) {
            let next = self.judge(age as f64);
            self.enter(next);
        }
    }

    fn judge(&mut self, age: f64) -> Phase {
        let Window { area, done, failed, shed, running_at_start, .. } = self.window;
        self.failing = failed >= 3 && failed * 10 > done;
        // Little's law gives the mean latency, with the requests that have not ended in it.
        let latency = area / f64::from(done);
        let throughput = f64::from(done) / age;
        let busy = |baseline: f64| throughput * baseline;
        let probe = |bound: f64| Phase::Draining((bound / 2.0).max(1.0));

        match self.phase {
            Phase::Draining(_) if self.running < running_at_start => return self.phase,
            Phase::Draining(bound) => return Phase::Measuring(bound),
            Phase::Measuring(bound) => {
                let fell = latency < 0.7 * self.baseline;
                (self.baseline, self.probed, self.strikes) = (latency, self.stamp, 0);
                if fell && bound > 1.0 {
                    // There was a queue in the old baseline, and there may be one in this.
                    self.bound = HEADROOM * busy(latency) + 2.0;
                    return probe(self.bound);
                }
                self.bound = 2.0 * bound + 1.0;
                return Phase::Steady;
            }
            Phase::Steady => {}
        }

        if self.learnt == 0 {
            self.baseline = latency;
        }
        self.learnt = self.learnt.saturating_add(1);
        let backlog = self.running.saturating_sub(running_at_start);
        let queueing = latency > QUEUEING * self.baseline || backlog > done / 3 + FEW;
        self.strikes = if queueing { self.strikes + 1 } else { 0 };
        let fit = HEADROOM * busy(self.baseline) + 2.0;

        if shed {
            // Shedding with no queue behind it means that the bound is too tight for the traffic's noise.
            let roomy = latency < NO_QUEUE * self.baseline && self.bound.is_finite();
            self.bound = if roomy { fit.max(self.bound * 1.25) } else { fit };
            let due = self.probed == 0 || self.stamp >= self.probed + PROBE_EVERY;
            if self.strikes >= 2 || due {
                return probe(fit);
            }
        } else if self.strikes >= 3 {
            self.bound = fit;
            return probe(fit);
        } else if !queueing {
            // The baseline falls freely, but rises ever more slowly, or it would follow a queue.
            let most = self.baseline * (0.5 / f64::from(self.learnt)).max(0.002);
            self.baseline += (0.1 * (latency - self.baseline)).min(most);
            self.bound *= 1.25;
            if self.bound > 20.0 * fit {
                self.bound = f64::INFINITY;
            }
        }
        Phase::Steady
    }
}
