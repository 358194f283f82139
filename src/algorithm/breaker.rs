//! The circuit breaker over a service's responses.

use std::{collections::VecDeque, time::Duration};

use super::{
    algorithm_state::{AlgorithmState, Elapsed},
    operation::Ticket,
    params::{Kind, Params},
};
use crate::clock::{SECOND, nanos};

/// How long a key's responses are remembered when no more come.
const MEMORY: u64 = 600 * SECOND;

/// When a rule stops sending requests to a failing service.
///
/// Once `failure_rate` of the last `window` responses are failures, it refuses for `open_for`. Then it
/// lets one probe through, and closes if that succeeds.
///
/// ```
/// use std::time::Duration;
/// use tower_quota::{Breaker, Rule};
///
/// let breaker = Breaker::new().failure_rate(0.25).window(40).open_for(Duration::from_secs(5));
/// let rule = Rule::named("search").breaker(breaker).path("/search");
/// ```
#[derive(Debug, Clone, Copy, PartialEq)]
#[must_use]
pub struct Breaker {
    failure_rate: f64,
    window: u32,
    open_for: Duration,
}

impl Breaker {
    /// A breaker that opens for 1 second when 5 of the last 10 responses have failed.
    pub const fn new() -> Self {
        Self { failure_rate: 0.5, window: 10, open_for: Duration::from_secs(1) }
    }

    /// Sets the share of failures, above 0 and up to 1, at which it opens.
    pub const fn failure_rate(self, failure_rate: f64) -> Self {
        Self { failure_rate, ..self }
    }

    /// Sets how many responses it looks back on, from 1 to 1,000.
    pub const fn window(self, window: u32) -> Self {
        Self { window, ..self }
    }

    /// Sets how long it refuses before it lets a probe through.
    pub const fn open_for(self, open_for: Duration) -> Self {
        Self { open_for, ..self }
    }

    pub(crate) fn params(&self) -> Result<Params, &'static str> {
        if !(self.failure_rate > 0.0 && self.failure_rate <= 1.0) {
            Err("`failure_rate` must be above 0 and at most 1")
        } else if !(1..=1_000).contains(&self.window) {
            Err("`window` must be from 1 to 1000")
        } else if self.open_for.is_zero() || self.open_for.as_secs() > 86_400 {
            Err("`open_for` must be above 0 and at most a day")
        } else {
            // The margin keeps 0.28 of 25 at 7, which a double puts just above.
            let trip = ((self.failure_rate * f64::from(self.window) - 1e-9).ceil() as u16).max(1);
            Ok(Params {
                trip,
                ..Params::new(Kind::Breaker, self.window.into(), nanos(self.open_for))
            })
        }
    }
}

impl Default for Breaker {
    fn default() -> Self {
        Self::new()
    }
}

#[derive(Debug, Default)]
pub(crate) struct Circuit {
    recent: VecDeque<bool>,
    failures: u16,
    /// While open, the time until the next probe may go.
    open: Option<u64>,
    /// Rises each time the circuit opens or closes, so that older requests no longer count.
    round: u64,
}

impl Circuit {
    fn turn(&mut self, open: Option<u64>) {
        *self = Self { open, round: self.round + 1, ..Self::default() };
    }
}

impl AlgorithmState for Circuit {
    fn advance(&mut self, params: &Params, Elapsed { nanos: elapsed, .. }: Elapsed) {
        self.open = self.open.map(|left| left.min(params.period).saturating_sub(elapsed));
    }

    fn wait(&self, _params: &Params, _need: u64, _now: u64) -> u64 {
        self.open.unwrap_or(0)
    }

    /// A probe holds the circuit open for another period, so one that hangs is followed by the next.
    fn spend(&mut self, params: &Params, _cost: u64, _delay: u64, _now: u64) -> u64 {
        self.open = self.open.map(|_| params.period);
        self.round
    }

    fn refund(&mut self, _params: &Params, _cost: u64, ticket: Ticket, _now: u64) {
        if ticket.position == self.round {
            self.open = self.open.map(|_| 0);
        }
    }

    fn left(&self, _params: &Params, _now: u64) -> (u64, u64) {
        (self.open.is_none().into(), self.open.unwrap_or(0))
    }

    fn busy_for(&self, _params: &Params, _now: u64) -> u64 {
        self.open.unwrap_or(0) + MEMORY
    }

    fn full_in(&self, _params: &Params, _now: u64) -> u64 {
        self.open.unwrap_or(0)
    }

    fn reset(&mut self, _params: &Params, _now: u64) {
        self.turn(None);
    }

    fn report(&mut self, params: &Params, ticket: Ticket, failed: bool) -> bool {
        if ticket.position != self.round {
            return false;
        }
        if self.open.is_some() {
            self.turn(failed.then_some(params.period));
            return false;
        }
        self.recent.push_back(failed);
        self.failures += u16::from(failed);
        while self.recent.len() > params.burst as usize {
            self.failures -= u16::from(self.recent.pop_front() == Some(true));
        }
        let trips = self.recent.len() == params.burst as usize && self.failures >= params.trip;
        if trips {
            self.turn(Some(params.period));
        }
        trips
    }
}
