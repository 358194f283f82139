//! Waits for what [`advance`] could not do at once, and gives back all that it took if it is dropped.

use std::{
    future::poll_fn,
    task::{Context, Poll, ready},
};

use futures_util::FutureExt;
use tokio::runtime;

use super::{
    advance::{Next, Reach, absorb, advance},
    check::{Check, Checks},
    line::{self, InLine},
};

/// A verdict that has to be waited for.
pub(crate) struct Attempt {
    /// What these hold is given back when the attempt is dropped, unless they are [kept](Self::keep).
    pub checks: Checks<'static>,
    next: Option<Next>,
    reach: Reach,
    /// Its place in a line and its deadline, from one try to the next.
    in_line: Option<Box<InLine>>,
}

impl Attempt {
    #[inline]
    pub(crate) fn new(checks: &mut Checks<'_>, next: Option<Next>, reach: Reach) -> Self {
        let checks = checks.drain(..).map(Check::into_owned).collect();
        Self { checks, next, reach, in_line: None }
    }

    /// An attempt with no checks yet.
    #[inline(always)]
    pub(crate) fn empty() -> Self {
        Self { checks: Checks::new(), next: None, reach: Reach::Whole, in_line: None }
    }

    /// Decides `checks`. The wait is boxed, so that a caller's future stays small.
    pub(crate) async fn finish(checks: &mut Checks<'static>, next: Next) {
        let mut attempt = Box::new(Self::new(checks, Some(next), Reach::Whole));
        poll_fn(|cx| attempt.poll(cx)).await;
        std::mem::swap(checks, &mut attempt.checks);
    }

    /// Adds the checks that were still to come.
    pub(crate) fn complete(&mut self, rest: Checks<'_>) {
        self.checks.extend(rest.into_iter().map(Check::into_owned));
        self.checks.sort_by_key(|check| check.label);
        self.reach = Reach::Whole;
        self.advance();
    }

    #[inline(never)]
    pub(super) fn advance(&mut self) {
        self.next = advance(&mut self.checks, self.reach);
    }

    pub(super) fn wait_for(&mut self, next: Next) {
        self.next = Some(next);
    }

    /// Lets the charges stand.
    pub(crate) fn keep(&mut self) {
        self.checks.clear();
    }

    /// Ready once the checks within reach are decided.
    pub(crate) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while let Some(next) = &mut self.next {
            match next {
                Next::Answers(asked, charging) => {
                    let answers = ready!(charging.poll_unpin(cx));
                    absorb(&mut self.checks, asked, answers);
                }
                Next::Renewal(renewal) => _ = ready!(renewal.poll_unpin(cx)),
                Next::Turn(turn) => {
                    ready!(turn.poll_unpin(cx));
                    break;
                }
                &mut Next::Line(index) => {
                    let wait = line::stand(&self.checks[index], self.in_line.take());
                    self.next = wait.map(|wait| Next::InLine(index, wait));
                    continue;
                }
                Next::InLine(index, wait) => {
                    self.in_line = ready!(wait.poll_unpin(cx));
                    if self.in_line.is_none() {
                        break;
                    }
                    self.checks.iter_mut().for_each(Check::reopen);
                    self.checks[*index].first_in_line = true;
                }
            }
            self.advance();
        }
        (self.next, self.in_line) = (None, None);
        Poll::Ready(())
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        self.checks.iter_mut().for_each(|check| check.settle(true, None));
        // The store may be granting a charge at this moment, and only its answer can give that back.
        if let Some(Next::Answers(asked, charging)) = self.next.take()
            && let Ok(runtime) = runtime::Handle::try_current()
        {
            let mut checks = std::mem::take(&mut self.checks);
            runtime.spawn(async move {
                let answers = charging.await;
                absorb(&mut checks, &asked, answers);
                checks.iter_mut().for_each(|check| check.settle(true, None));
            });
        }
    }
}
