//! Waits for what [`evaluate`] could not do at once, and then calls it again.

use std::{
    future::poll_fn,
    task::{Context, Poll, ready},
};

use futures_util::{FutureExt, future::BoxFuture};

use super::{
    check::{BOOK_AHEAD, Check, OwnedChecks, Status},
    evaluate::{Phase, Wait, evaluate},
    wait_queue::Place,
};
use crate::{
    algorithm::Kind,
    clock::{MILLISECOND, Now},
    decision::Reason,
};

/// A verdict that has to be waited for. Dropping it gives back all that its checks hold, and whatever the
/// store still grants them.
pub(crate) struct PendingDecision {
    pub checks: OwnedChecks,
    /// When `evaluate` last ran.
    pub now: Now,
    phase: Phase,
    wait: Option<Wait>,
    queued: Option<Queued>,
}

/// The request's stay in a queue.
struct Queued {
    /// The check whose queue it is.
    index: usize,
    since: u64,
    stay: Stay,
}

enum Stay {
    /// It is trying for the quota.
    Trying(Place),
    /// It sleeps. The future gives the place back, with whether that was in time for another try.
    Asleep(BoxFuture<'static, (Place, bool)>),
}

impl PendingDecision {
    /// Takes over `checks`, for which `evaluate` has returned `wait`.
    #[inline]
    pub(crate) fn new(
        checks: &mut [Check<'_>],
        wait: Option<Wait>,
        phase: Phase,
        now: Now,
    ) -> Self {
        // Collecting would copy each check several times, and round the allocation up to a power of two.
        let mut pending = Self { checks: OwnedChecks::new(), now, phase, wait, queued: None };
        pending.checks.reserve_exact(checks.len());
        pending.checks.extend(checks.iter_mut().map(Check::detach));
        // Requests are served in the order of their calls, whenever their futures are first polled.
        pending.queue_if_asked();
        pending
    }

    /// Waits for the verdict of `checks`, and returns the time at which it fell.
    pub(crate) async fn decide(checks: &mut [Check<'static>], wait: Wait, now: Now) -> Now {
        // It is boxed, so that the future of a caller who need not wait stays small.
        let mut pending = Box::new(Self::new(checks, Some(wait), Phase::Complete, now));
        poll_fn(|cx| pending.poll(cx)).await;
        checks.swap_with_slice(&mut pending.checks);
        pending.now
    }

    /// Adds the checks that had to wait for async extractors.
    pub(crate) fn complete(&mut self, rest: &mut [Check<'_>], now: Now) {
        self.checks.extend(rest.iter_mut().map(Check::detach));
        self.checks.sort_by_key(|check| check.label);
        (self.phase, self.now) = (Phase::Complete, now);
        self.wait = evaluate(&mut self.checks, self.phase, now);
    }

    /// Ready once the checks of this phase are decided.
    pub(crate) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        loop {
            self.queue_if_asked();
            match &mut self.wait {
                None => break,
                Some(Wait::Store(call)) => {
                    let answers = ready!(call.poll(cx));
                    self.read_clock();
                    if let Some(Wait::Store(call)) = self.wait.take() {
                        call.finish(&mut self.checks, &answers, self.now);
                    }
                }
                Some(Wait::Renewal(renewal)) => {
                    _ = ready!(renewal.poll_unpin(cx));
                    self.read_clock();
                }
                Some(Wait::Queue(_)) => {
                    let Some(Queued { stay, .. }) = &mut self.queued else { break };
                    let Stay::Asleep(sleep) = stay else { break };
                    let (place, in_time) = ready!(sleep.poll_unpin(cx));
                    *stay = Stay::Trying(place);
                    self.read_clock();
                    self.wake_up(in_time);
                }
            }
            self.wait = evaluate(&mut self.checks, self.phase, self.now);
        }
        self.leave_queue();
        Poll::Ready(())
    }

    fn read_clock(&mut self) {
        self.now = self.checks.first().map_or(self.now, |check| check.limit().clock.read());
    }

    /// Takes a place in the queue that `evaluate` has named, and goes to sleep there.
    #[inline]
    fn queue_if_asked(&mut self) {
        while let Some(Wait::Queue(index)) = self.wait
            && !matches!(self.queued, Some(Queued { stay: Stay::Asleep(_), .. }))
        {
            if !self.go_to_sleep(index) {
                self.wait = evaluate(&mut self.checks, self.phase, self.now);
            }
        }
    }

    /// False if the queue is full, which refuses the check for good.
    fn go_to_sleep(&mut self, index: usize) -> bool {
        if self.queued.as_ref().is_some_and(|queued| queued.index != index) {
            self.leave_queue();
        }
        let now = self.now.monotonic;
        let booked = self.checks.iter().filter(|check| check.status == Status::Booked);
        let turn = booked.map(|check| now.saturating_add(check.balance.wait)).max();
        let check = &mut self.checks[index];
        let (place, since, is_new) = match self.queued.take() {
            Some(Queued { stay: Stay::Trying(place), since, .. }) => (Some(place), since, false),
            _ => (check.limit().queues.join(check.queue_id(), check.cost), now, true),
        };
        let Some(place) = place else {
            if check.status == Status::Booked {
                check.give_back();
                check.refuse(Reason::Exhausted, check.balance.wait);
            }
            check.deadline = 0;
            return false;
        };
        let (clock, deadline) = (check.limit().clock.clone(), check.deadline);
        let sleep = if let Some(turn) = turn {
            place.make_way(front_width(check));
            async move {
                clock.sleep_until(turn).await;
                (place, true)
            }
            .boxed()
        } else {
            // A slot may have come free just before the place was taken, with nobody there to be told.
            let tries_at_once = is_new && check.is_slot();
            let retry_at =
                (place.step_back() && !tries_at_once).then(|| retry_at(check, now).min(deadline));
            async move {
                if let Some(time) = retry_at {
                    clock.before(time, place.nudged()).await;
                }
                let in_time = clock.before(deadline, place.at_front()).await;
                (place, in_time)
            }
            .boxed()
        };
        self.queued = Some(Queued { index, since, stay: Stay::Asleep(sleep) });
        true
    }

    /// Makes the checks ready for the try that follows a sleep. One that is not `in_time` is the last.
    fn wake_up(&mut self, in_time: bool) {
        let now = self.now;
        if !in_time {
            self.leave_queue();
        }
        for check in &mut self.checks {
            check.has_queued = in_time;
            if !in_time {
                check.deadline = 0;
            }
            if check.status == Status::Booked && check.peek_cached(0, now).blocked {
                check.give_back();
            } else if check.status == Status::Booked {
                (check.status, check.has_turn) = (Status::Passed, true);
            }
            check.reopen();
        }
    }

    fn leave_queue(&mut self) {
        let Some(Queued { index, since, stay }) = self.queued.take() else { return };
        let check = &self.checks[index];
        if let (Stay::Trying(place), Status::Passed) = (&stay, check.status) {
            place.make_way(front_width(check));
        }
        if check.is_slot() {
            check.limit().reporter.slot_awaited(since, &check.limit().clock);
        }
    }
}

impl Drop for PendingDecision {
    fn drop(&mut self) {
        if let Some(Wait::Store(call)) = self.wait.take() {
            call.abandon(&self.checks, self.now);
        }
        self.leave_queue();
    }
}

/// When the first in a queue tries again, unless quota is given back before that.
fn retry_at(check: &Check<'_>, now: u64) -> u64 {
    now.saturating_add(match check.status {
        Status::Refused(Reason::Blocked) => check.balance.wait,
        // Another node's release is not announced, and nor is an adaptive bound that has risen.
        _ if check.is_slot() && (check.remote().is_some() || check.limit().adaptive) => {
            fastrand::u64(10..40) * MILLISECOND
        }
        _ if check.is_slot() => u64::MAX,
        _ if check.books_turns() && check.balance.wait > BOOK_AHEAD => {
            check.balance.wait - BOOK_AHEAD
        }
        _ => check.balance.wait.max(1),
    })
}

/// How many of those behind a request that has just got its turn are likely to get theirs too. In memory
/// they can follow one by one.
fn front_width(check: &Check<'_>) -> u64 {
    let params = check.params();
    let to_book = || BOOK_AHEAD.saturating_sub(check.balance.wait) / params.refill(1).max(1);
    let tokens = match params.kind {
        _ if check.remote().is_none() => 0,
        Kind::Leaky => to_book(),
        Kind::Token if check.books_turns() => check.remaining().saturating_add(to_book()),
        _ => check.remaining(),
    };
    tokens / check.cost.max(1)
}
