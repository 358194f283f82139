//! Deadlines that do not blame Redis for time in which this process stood still.
//!
//! A deadline is waited out in slices, so a stall of any length uses up only one, and a call that it kept
//! from being written still has the others.

use std::{
    pin::{Pin, pin},
    time::Duration,
};

use futures_util::future::{Either, select};
use tokio::time::{Instant, Sleep, sleep};

use super::connection::Fault;

const SLICES: u32 = 4;
/// A reply that came during the last slice passes through the socket's task and the queue's.
const LAST_LOOKS: u32 = 3;

/// Runs `future` for `deadline`.
pub(super) async fn within<F: Future>(deadline: Duration, future: F) -> Result<F::Output, Fault> {
    within_on(pin!(sleep(deadline / SLICES)), deadline, pin!(future)).await
}

/// A timer that serves one call after another. Putting it off is much cheaper than making a new one.
pub(super) struct Timer(Pin<Box<Sleep>>);

impl Timer {
    pub(super) fn new() -> Self {
        Self(Box::pin(sleep(Duration::ZERO)))
    }

    /// Runs `future` for `deadline` from now.
    pub(super) fn within<F: Future + Unpin>(
        &mut self,
        deadline: Duration,
        future: F,
    ) -> impl Future<Output = Result<F::Output, Fault>> {
        self.0.as_mut().reset(Instant::now() + deadline / SLICES);
        within_on(self.0.as_mut(), deadline, future)
    }
}

/// `timer` is set for the first slice.
async fn within_on<F: Future + Unpin>(
    mut timer: Pin<&mut Sleep>,
    deadline: Duration,
    mut future: F,
) -> Result<F::Output, Fault> {
    for next in 1..=SLICES + LAST_LOOKS {
        if let Either::Left((output, _)) = select(&mut future, timer.as_mut()).await {
            return Ok(output);
        }
        let wait = if next < SLICES { deadline / SLICES } else { Duration::from_micros(1) };
        timer.as_mut().reset(Instant::now() + wait);
    }
    Err(Fault::Timeout(deadline))
}
