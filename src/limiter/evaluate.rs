//! The one way from a request's checks to its verdict.
//!
//! [`evaluate`] does all that the node can do at once, which for limits in memory is everything. If it has to
//! wait it says for what, and is called again afterwards.

use std::task::{Context, Poll, Waker};

use tokio::sync::oneshot;

use super::{
    check::{Balance, Check, Paid, Status},
    limit::Rank,
    store_call::StoreCall,
};
use crate::{
    algorithm::{Action, Kind, OpResult},
    clock::{Now, SECOND},
    decision::Reason,
    remote::{RemoteCheck, Step},
};

/// How much of the request is known.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    /// All its checks are there.
    Complete,
    /// Async extractors will bring more checks, so only keys that name a client are charged yet.
    BeforeLookups,
}

/// What stands between the checks and their verdict.
pub(crate) enum Wait {
    Store(StoreCall),
    /// The renewal of a lease.
    Renewal(oneshot::Receiver<()>),
    /// The check at this index has to stand in its key's queue, or has booked a turn there.
    Queue(usize),
}

/// Charges all the checks or none. `None` once the verdict stands.
#[inline(always)]
pub(crate) fn evaluate(checks: &mut [Check<'_>], phase: Phase, now: Now) -> Option<Wait> {
    // One bit for each rank that has open checks.
    let (mut ranks, mut is_held_up) = (0u8, false);
    for check in &*checks {
        ranks |= u8::from(check.status == Status::Open) << check.traits.rank as u8;
        is_held_up |= check.holds_up();
    }
    if phase == Phase::BeforeLookups {
        ranks &= 1 << Rank::NodeClient as u8 | 1 << Rank::StoreClient as u8;
    }
    while ranks != 0 && !is_held_up {
        let rank = ranks.trailing_zeros() as u8;
        ranks &= ranks - 1;
        for index in 0..checks.len() {
            let check = &mut checks[index];
            if check.status != Status::Open || check.traits.rank as u8 != rank {
                continue;
            }
            if stands_behind_others(check, now) {
                is_held_up = true;
            } else if !check.traits.is_shared {
                charge_table(check, now);
                is_held_up = check.holds_up();
            } else {
                if let wait @ Some(_) = charge_remote(checks, index, phase, now) {
                    return wait;
                }
                is_held_up = checks.iter().any(Check::holds_up);
            }
            if is_held_up {
                break;
            }
        }
    }
    if is_held_up || (phase == Phase::BeforeLookups && precheck(checks, now)) {
        return roll_back_or_queue(checks, now);
    }
    None
}

#[inline(never)]
fn charge_table(check: &mut Check<'_>, now: Now) {
    if check.uncounted {
        // An unlimited quota is only checked for a block.
        return check.decide(&check.peek_cached(0, now), Paid::Nothing);
    }
    let limit = check.limit();
    let is_adaptive = limit.adaptive;
    if is_adaptive
        && !limit
            .state
            .adaptive
            .admit(if check.priority { limit.reserve } else { 0.0 }, now.monotonic)
    {
        return check.refuse(Reason::Shed, SECOND);
    }
    let operation = check.operation(Action::Take, now);
    let Check { limit, id, balance, warmth, ticket, .. } = check;
    let (mut allowed, mut blocked, mut block_started) = (false, false, false);
    limit.table.take(
        *id,
        &operation,
        now,
        #[inline(always)]
        |result| {
            (*balance, *warmth, *ticket) = (Balance::of(result), result.warmth, result.ticket);
            (allowed, blocked, block_started) =
                (result.allowed, result.blocked, result.block_started);
        },
    );
    if !allowed {
        if is_adaptive {
            check.limit().state.adaptive.finish(None, None);
        }
        if block_started {
            check.list_as_blocked(now);
        }
        check.has_tested_block = check.deadline == 0;
    }
    check.set_status(allowed, blocked, Paid::Table);
}

/// Carries the check at `index` through its shared limit, until it is decided or has to wait.
#[inline(never)]
fn charge_remote(checks: &mut [Check<'_>], index: usize, phase: Phase, now: Now) -> Option<Wait> {
    while checks[index].status == Status::Open {
        match checks[index].on_remote(Action::Take, now, RemoteCheck::try_without_store)? {
            Step::Decided(decided) => {
                checks[index].decide_remote(decided);
                break;
            }
            Step::Renewal(renewal) => return Some(Wait::Renewal(renewal)),
            Step::Store if precheck(checks, now) => break,
            Step::Store => {}
        }
        let is_due =
            |check: &Check<'_>| phase == Phase::Complete || check.traits.rank <= Rank::StoreClient;
        let call = StoreCall::start(checks, index, Action::Take, is_due, now);
        if let wait @ Some(_) = finish_or_wait(call, checks, now) {
            return wait;
        }
        if checks.iter().any(Check::refuses) {
            break;
        }
    }
    None
}

fn finish_or_wait(mut call: StoreCall, checks: &mut [Check<'_>], now: Now) -> Option<Wait> {
    let polled = if call.is_ready() {
        call.poll(&mut Context::from_waker(Waker::noop()))
    } else {
        Poll::Pending
    };
    let Poll::Ready(answers) = polled else { return Some(Wait::Store(call)) };
    call.finish(checks, &answers, now);
    None
}

/// Whether the node knows by itself that the request cannot pass now. That spares the store, or a look-up.
fn precheck(checks: &mut [Check<'_>], now: Now) -> bool {
    checks
        .iter_mut()
        .filter(|check| check.status == Status::Open && !check.limit().is_shadow())
        .any(|check| {
            if !stands_behind_others(check, now) {
                check.precheck(now);
            }
            check.refuses()
        })
}

/// Refuses the check for now if other requests wait for its key, with the time until its turn would come.
#[inline(always)]
fn stands_behind_others(check: &mut Check<'_>, now: Now) -> bool {
    !check.limit().queues.is_empty() && estimate_turn(check, now)
}

#[cold]
fn estimate_turn(check: &mut Check<'_>, now: Now) -> bool {
    let may_pass = check.has_queued || check.uncounted || check.limit().is_shadow();
    let tenant = check.tenant().unwrap_or_default();
    let Some(ahead) =
        check.limit().queues.cost_ahead(check.queue_id(), tenant, check.cost).filter(|_| !may_pass)
    else {
        return false;
    };
    let (params, need) = (*check.params(), check.need);
    let total = ahead.saturating_add(need).max(1);
    // A window or a log lets `burst` through in each period.
    let periods = (total - 1) / params.burst.max(1);
    let is_periodic = params.kind.is_window() || params.kind == Kind::Log;
    let result =
        check.peek_cached(if is_periodic { total - periods * params.burst } else { need }, now);
    let wait = result.wait.saturating_add(match params.kind {
        Kind::Token => params.refill(ahead.saturating_sub(result.remaining.saturating_sub(need))),
        Kind::Leaky => params.refill(ahead),
        _ if is_periodic => params.period.saturating_mul(periods),
        _ => SECOND.saturating_sub(result.wait),
    });
    check.observe(&OpResult { allowed: false, remaining: 0, wait, next: wait, ..result });
    true
}

/// Gives back what the request holds, and finds out whether it can wait for what stands in its way.
#[inline(never)]
fn roll_back_or_queue(checks: &mut [Check<'_>], now: Now) -> Option<Wait> {
    for check in checks.iter_mut() {
        match check.status {
            Status::Open if check.limit().is_shadow() => check.status = Status::Withdrawn,
            Status::Open => peek(check, now),
            // Its cost is too high, but the client is still told what it has left.
            Status::Refused(Reason::Impossible) if check.params().burst > 0 => {
                check.observe(&OpResult { wait: 0, ..check.peek_cached(0, now) });
                check.status = Status::Refused(Reason::Impossible);
            }
            Status::Passed if !check.has_turn => check.give_back(),
            _ => {}
        }
    }
    let Some(refused) = checks.iter().position(Check::refuses) else {
        let booked = checks.iter().enumerate().filter(|(_, check)| check.status == Status::Booked);
        return booked
            .max_by_key(|(_, check)| check.balance.wait)
            .map(|(index, _)| Wait::Queue(index));
    };
    let booked = |check: &&mut Check<'_>| matches!(check.status, Status::Booked | Status::Passed);
    checks.iter_mut().filter(booked).for_each(Check::give_back);
    if checks.iter().filter(|check| check.refuses()).all(|check| can_wait(check, now)) {
        return Some(Wait::Queue(refused));
    }
    start_blocks(checks, now)
}

/// Finds out where an open check stands, and charges nothing.
fn peek(check: &mut Check<'_>, now: Now) {
    if !stands_behind_others(check, now) {
        check.observe(&check.peek_cached(check.need, now));
    }
}

fn can_wait(check: &Check<'_>, now: Now) -> bool {
    let Some(time_left @ 1..) = check.deadline.checked_sub(now.monotonic) else { return false };
    match check.status {
        // Nobody knows when a slot comes free.
        Status::Refused(Reason::InFlight | Reason::Shed) if check.is_slot() => true,
        Status::Refused(Reason::StoreUnavailable) => {
            check.extra.as_ref().is_some_and(|extra| extra.remote.is_over_share)
                && check.balance.wait <= time_left
        }
        Status::Refused(Reason::Exhausted | Reason::Blocked | Reason::Shed) => {
            check.balance.wait <= time_left
        }
        _ => false,
    }
}

/// The request is refused for good. Each rule with `block_for` that would have refused it starts its block,
/// whichever rule came first and wherever each is counted.
fn start_blocks(checks: &mut [Check<'_>], now: Now) -> Option<Wait> {
    for index in 0..checks.len() {
        let check = &mut checks[index];
        let is_due = match check.status {
            Status::Refused(Reason::Exhausted | Reason::InFlight) => !can_wait(check, now),
            // Only the store can tell whether a shared rule would have refused.
            Status::Withdrawn => {
                check.remote().is_some() && check.deadline == 0 && !check.uncounted
            }
            _ => false,
        };
        if !is_due
            || check.has_tested_block
            || check.params().block_for == 0
            || check.limit().is_shadow()
        {
            continue;
        }
        (check.has_tested_block, check.deadline) = (true, 0);
        check.restart_remote();
        if check.remote().is_some() {
            let call = StoreCall::start(checks, index, Action::Probe, |_| false, now);
            if let wait @ Some(_) = finish_or_wait(call, checks, now) {
                return wait;
            }
        } else {
            let result =
                check.limit().table.apply(check.id, &check.operation(Action::Probe, now), now);
            if result.block_started {
                check.list_as_blocked(now);
            }
            check.take_probe(&result);
        }
    }
    None
}
