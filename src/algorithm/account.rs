//! The logic that all algorithms share: blocks, waits, and what is kept after a step.

use super::{
    pace::Pace,
    step::{Action, Reading, Snapshot, Step, Ticket},
};

/// One algorithm's state for one key. The default is a key that has used nothing.
pub(crate) trait Meter: Default {
    /// Moves on by `elapsed` to `now`, and over to `pace` if the quota has changed.
    fn advance(&mut self, pace: &Pace, elapsed: u64, now: u64);

    /// The time until `need` is there; 0 if it is.
    fn wait(&self, pace: &Pace, need: u32, now: u64) -> u64;

    /// Spends `cost` for a request whose turn comes after `delay`. Returns its ticket's mark.
    fn spend(&mut self, pace: &Pace, cost: u32, delay: u64, now: u64) -> u64;

    fn refund(&mut self, pace: &Pace, cost: u32, ticket: Ticket, now: u64);

    /// What is left, and the time until there is more.
    fn left(&self, pace: &Pace, now: u64) -> (u32, u64);

    /// The time until this state is as good as a new one.
    fn busy_for(&self, pace: &Pace, now: u64) -> u64;

    fn snapshot(&self, _now: u64) -> Snapshot {
        Snapshot::default()
    }

    fn restore(_pace: &Pace, _snapshot: Snapshot, _now: u64) -> Self {
        Self::default()
    }

    fn reset(&mut self, pace: &Pace, now: u64) {
        *self = Self::default();
        self.advance(pace, 0, now);
    }

    /// How warm it is under a pace with a warm-up, from 0 to 1.
    fn warmth(&self, _pace: &Pace) -> f64 {
        1.0
    }

    /// Takes up to `want` tokens, in whole `unit`s, for use within `life`, and returns how many.
    fn lease(&mut self, _pace: &Pace, _want: u32, _unit: u32, _life: u64) -> u32 {
        0
    }

    /// Notes how a request ended, and returns whether that opened a breaker.
    fn report(&mut self, _pace: &Pace, _ticket: Ticket, _failed: bool) -> bool {
        false
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Account<M> {
    /// When the rest was last true.
    pub stamp: u64,
    /// How much longer the key is blocked.
    pub blocked: u64,
    pub meter: M,
}

impl<M: Meter> Account<M> {
    /// Does `step`, and says whether the account must be kept. A refusal keeps nothing, so what was
    /// used goes on draining at the faster rate until a charge under the new quota passes.
    #[inline(always)]
    pub(crate) fn run(&mut self, step: &Step, now: u64) -> (Reading, bool) {
        self.run_by(step, now, |meter| meter.wait(&step.pace, step.need, now))
    }

    /// The same, for a caller that has a quicker way to the meter's [`wait`](Meter::wait).
    #[inline(always)]
    pub(crate) fn run_by(
        &mut self,
        step: &Step,
        now: u64,
        wait: impl FnOnce(&M) -> u64,
    ) -> (Reading, bool) {
        let Step { ref pace, action, cost, patience, .. } = *step;
        // After time steps back, counting starts again from the new time.
        let mut keep = now < self.stamp;
        let elapsed = now.saturating_sub(self.stamp);
        self.stamp = now;
        self.blocked = self.blocked.saturating_sub(elapsed);
        self.meter.advance(pace, elapsed, now);

        let mut reading = Reading { allowed: true, ..Reading::default() };
        if let Action::Take | Action::Probe | Action::Peek = action {
            let wait = wait(&self.meter);
            reading.allowed = self.blocked == 0 && wait <= patience;
            if reading.allowed && matches!(action, Action::Take) {
                reading.ticket = Ticket { at: now, mark: self.meter.spend(pace, cost, wait, now) };
                keep = true;
            } else if !reading.allowed && !matches!(action, Action::Peek) && self.blocked == 0 {
                self.blocked = pace.block_for;
                keep |= pace.block_for > 0;
            }
            reading.wait = wait.max(self.blocked);
        } else {
            self.amend(step, &mut reading, now);
            keep = true;
        }
        self.describe(pace, &mut reading, now);
        (reading, keep)
    }

    fn amend(&mut self, step: &Step, reading: &mut Reading, now: u64) {
        let Step { ref pace, cost, .. } = *step;
        match step.action {
            Action::Force => _ = self.meter.spend(pace, cost, 0, now),
            Action::Refund(ticket) => self.meter.refund(pace, cost, ticket, now),
            Action::Reset => {
                self.blocked = 0;
                self.meter.reset(pace, now);
            }
            Action::Block(time) => self.blocked = time,
            Action::Lease(life) if self.blocked == 0 => {
                reading.granted = self.meter.lease(pace, cost, step.need, life);
            }
            Action::Lease(_) => reading.wait = self.blocked,
            Action::Report(ticket, failed) => {
                reading.granted = self.meter.report(pace, ticket, failed).into();
            }
            // A slot in memory has no lease to lose.
            Action::Renew(_) | Action::Take | Action::Probe | Action::Peek => {}
        }
    }

    /// Fills in what is left.
    #[inline(always)]
    pub(crate) fn describe(&self, pace: &Pace, reading: &mut Reading, now: u64) {
        reading.blocked = self.blocked > 0;
        (reading.remaining, reading.next) = match reading.blocked {
            true => (0, reading.wait.max(self.blocked)),
            false => self.meter.left(pace, now),
        };
        if pace.warm_up > 0 {
            reading.warmth = (self.meter.warmth(pace) * 100.0) as u8;
        }
        if !reading.allowed {
            reading.next = reading.next.min(reading.wait);
        }
    }

    /// The time from which the account can be forgotten.
    pub(crate) fn idle_at(&self, pace: &Pace) -> u64 {
        self.stamp.saturating_add(self.blocked.max(self.meter.busy_for(pace, self.stamp)))
    }
}
