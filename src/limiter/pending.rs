//! Waits for what [`evaluate`] could not do at once, and then calls it again.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll, ready},
};

use futures_util::{FutureExt, future::BoxFuture};

use super::{
    check::{BOOK_AHEAD, Balance, Check, OwnedChecks, Paid, Status},
    evaluate::{Phase, Wait, evaluate},
    store_call::StoreCall,
    wait_queue::{Demand, Place, Turn, TurnCharge},
};
use crate::{
    algorithm::{Kind, OpResult},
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
    place: Arc<Place>,
    /// `None` while it tries for the quota. The future says whether it ended in time for another try.
    sleep: Option<BoxFuture<'static, bool>>,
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
                    let Some(Queued { sleep: Some(sleep), .. }) = &mut self.queued else { break };
                    let in_time = ready!(sleep.poll_unpin(cx));
                    self.wake_up(in_time);
                    if matches!(self.wait, Some(Wait::Store(_))) {
                        continue;
                    }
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
            && !matches!(self.queued, Some(Queued { sleep: Some(_), .. }))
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
        let check = &mut self.checks[index];
        let demand = Demand {
            cost: check.cost,
            params: *check.params(),
            deadline: check.deadline,
            tenant: check.tenant().unwrap_or_default(),
        };
        let (place, since, is_new) = match self.queued.take() {
            Some(Queued { place, since, .. }) => (Some(place), since, false),
            None => (check.limit().queues.join(check.queue_id(), demand).map(Arc::new), now, true),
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
        let (kept, is_booked) = (place.clone(), check.status == Status::Booked);
        let sleep = if is_booked {
            let (width, turn) = (front_width(check), give_up_turn(check, now));
            let at = turn.at;
            place.book(turn, width);
            async move {
                clock.before(at, place.nudged()).await;
                true
            }
            .boxed()
        } else {
            // A slot may have come free just before the place was taken, with nobody there to be told. A tenant may
            // be first although it was told to wait behind others.
            let tries_at_once = is_new && (check.is_slot() || check.tenant().is_some());
            let retry_at =
                (place.step_back() && !tries_at_once).then(|| retry_at(check, now).min(deadline));
            async move {
                if let Some(time) = retry_at {
                    clock.before(time, place.nudged()).await;
                }
                clock.before(deadline, place.at_front()).await
            }
            .boxed()
        };
        self.queued = Some(Queued { index, since, place: kept, sleep: Some(sleep) });
        true
    }

    /// Makes the checks ready for the try that follows a sleep. One that is not `in_time` is the last.
    fn wake_up(&mut self, in_time: bool) {
        let asleep_since = self.now.monotonic;
        self.read_clock();
        let now = self.now;
        for check in self.checks.iter_mut().filter(|check| check.status == Status::Booked) {
            check.balance.wait =
                check.balance.wait.saturating_sub(now.monotonic.saturating_sub(asleep_since));
        }
        let turn = self.queued.as_mut().and_then(|queued| {
            queued.sleep = None;
            queued.place.wake_up()
        });
        let is_evicted = self.queued.as_ref().is_some_and(|queued| queued.place.is_evicted());
        let in_time = (in_time && !is_evicted) || turn.is_some();
        if !in_time {
            self.leave_queue();
        }
        let asked = turn.and_then(|turn| self.take_turn(*turn));
        for check in &mut self.checks {
            check.has_queued = in_time;
            if !in_time {
                check.deadline = 0;
            }
            if check.status == Status::Booked && check.peek_cached(0, now).blocked {
                check.give_back();
            } else if check.status == Status::Booked && check.balance.wait == 0 {
                (check.status, check.has_turn) = (Status::Passed, true);
            }
            if check.status != Status::Open {
                check.reopen();
            }
        }
        self.wait = asked.map(Wait::Store);
    }

    /// Makes `turn` the charge of the check that is queued. Returns the call, if the store has yet to answer.
    fn take_turn(&mut self, Turn { at, charge }: Turn) -> Option<StoreCall> {
        let index = self.queued.as_ref()?.index;
        let check = &mut self.checks[index];
        match charge {
            TurnCharge::Made(result, payment) => {
                let paid = if payment.is_some() { Paid::Remote } else { Paid::Table };
                if payment.is_some() {
                    check.extra.get_or_insert_default().payment = payment;
                }
                check.decide(
                    &OpResult { wait: at.saturating_sub(self.now.monotonic), ..result },
                    paid,
                );
                check.status = Status::Booked;
                None
            }
            TurnCharge::Asked(call, remote) => {
                (check.extra.get_or_insert_default().remote, check.status) = (remote, Status::Open);
                Some(StoreCall::resume(index, call))
            }
        }
    }

    /// Offers the turn of a request that is leaving, or its call for one, to the others in its queue.
    fn pass_turn_on(&mut self) -> Option<()> {
        let Queued { index, place, .. } = self.queued.as_ref()?;
        let check = &mut self.checks[*index];
        let is_asking =
            |wait: &mut Wait| matches!(wait, Wait::Store(call) if call.charges_only(*index));
        let turn = match self.wait.take_if(|wait| check.books_turns() && is_asking(wait)) {
            Some(Wait::Store(call)) => Box::new(Turn {
                at: self.now.monotonic.saturating_add(BOOK_AHEAD),
                charge: TurnCharge::Asked(
                    call.into_call(),
                    check.extra.get_or_insert_default().remote,
                ),
            }),
            _ => place.wake_up()?,
        };
        let left_over = place.pass_on(turn)?;
        self.wait = self.take_turn(*left_over).map(Wait::Store);
        Some(())
    }

    fn leave_queue(&mut self) {
        let Some(Queued { index, since, place, .. }) = self.queued.take() else { return };
        let check = &self.checks[index];
        if check.status == Status::Passed {
            place.make_way(front_width(check));
        }
        if check.is_slot() {
            check.limit().reporter.slot_awaited(since, &check.limit().clock);
        }
    }
}

impl Drop for PendingDecision {
    fn drop(&mut self) {
        self.pass_turn_on();
        if let Some(Wait::Store(call)) = self.wait.take() {
            call.abandon(&self.checks, self.now);
        }
        self.leave_queue();
    }
}

/// Takes the charge out of a check that has booked a turn.
fn give_up_turn(check: &mut Check<'_>, now: u64) -> Box<Turn> {
    let (Balance { remaining, next, full_in, wait }, ticket) = (check.balance, check.ticket);
    let result =
        OpResult { allowed: true, remaining, next, full_in, ticket, ..OpResult::default() };
    let payment = check.extra.as_mut().and_then(|extra| extra.payment.take());
    check.paid = Paid::Nothing;
    Box::new(Turn { at: now.saturating_add(wait), charge: TurnCharge::Made(result, payment) })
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
        // A node knows only the ends of a shared log, so its wait may be too long.
        _ if check.kind() == Kind::Log && check.remote().is_some() && check.next() > 0 => {
            check.next().min(check.balance.wait.saturating_sub(BOOK_AHEAD).max(MILLISECOND))
        }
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
