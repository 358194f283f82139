//! The logic that all algorithms share: deciding, blocks and grants.

use super::{
    algorithm_state::{AlgorithmState, Elapsed},
    extras::{Expiring, Extras, Grant},
    operation::{Action, Issued, OpResult, Operation, PastCharge, Ticket},
    params::{DAY, Kind, Params},
};
use crate::clock::serial;

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct KeyState<A> {
    /// The time at which the other fields were true.
    pub stamp: u64,
    /// How much longer the key is blocked.
    pub blocked: u64,
    pub algorithm: A,
}

impl<A: AlgorithmState> KeyState<A> {
    /// Decides a `Take`, `Probe` or `Peek` for a key that has no extras, under plain params. Also says whether
    /// the state has changed by more than the passing of time.
    #[inline(always)]
    pub(crate) fn run(&mut self, operation: &Operation, now: u64) -> (OpResult, bool) {
        let idle = self.idle_for(now);
        let stepped_back = self.advance(&operation.params, operation.keeps_longer_period(), now);
        let (result, changed) = self.decide(operation, None, idle, now);
        (result, changed || stepped_back)
    }

    /// The time since the state was last written; 0 if it is new.
    #[inline(always)]
    pub(super) fn idle_for(&self, now: u64) -> u64 {
        if self.stamp == 0 && self.algorithm.counted_after(0) == 0 {
            0
        } else {
            now.saturating_sub(self.stamp)
        }
    }

    /// Does any operation on a state that is up to date, and says whether that changed it. `idle` is what
    /// [`idle_for`](Self::idle_for) was before the state was brought up to date.
    pub(super) fn run_with(
        &mut self,
        operation: &Operation,
        extras: &mut Extras,
        idle: u64,
        now: u64,
    ) -> (OpResult, bool) {
        if let Action::Take | Action::Probe | Action::Peek = operation.action {
            return self.decide(operation, Some(extras), idle, now);
        }
        let ticket = Ticket { at: now / 1_000, ..Ticket::default() };
        let mut result = OpResult { allowed: true, ticket, ..OpResult::default() };
        self.amend(operation, extras, &mut result, now);
        result.wait = self.blocked;
        self.describe(&operation.params, Some(&extras.grant), &mut result, now);
        (result, !matches!(operation.action, Action::Merge | Action::Notify(_)))
    }

    /// Returns whether time has stepped back. Counting then starts again from the new time.
    #[inline(always)]
    pub(super) fn advance(&mut self, params: &Params, keeps_longer: bool, now: u64) -> bool {
        let stamp = std::mem::replace(&mut self.stamp, now);
        let nanos = now.saturating_sub(stamp);
        self.blocked = self.blocked.saturating_sub(nanos);
        self.algorithm.advance(params, Elapsed { nanos, now, keeps_longer });
        now < stamp
    }

    /// A refusal is no change unless it starts a block. So after a move to a slower quota, what was used goes
    /// on draining at the faster rate until a request passes.
    #[inline(always)]
    fn decide(
        &mut self,
        operation: &Operation,
        mut extras: Option<&mut Extras>,
        idle: u64,
        now: u64,
    ) -> (OpResult, bool) {
        let Operation { ref params, action, mut cost, need, max_wait } = *operation;
        let mut changed = false;
        let wait = match &extras {
            Some(extras) => self.wait_with_grant(params, need, &extras.grant, now),
            None => self.algorithm.wait(params, need, now),
        };
        let allowed = self.blocked == 0 && wait <= max_wait;
        let ticket = Ticket { at: now / 1_000, ..Ticket::default() };
        let mut result = OpResult { allowed, ticket, ..OpResult::default() };

        if allowed && matches!(action, Action::Take) {
            if let Some(extras) = &mut extras {
                cost = extras.take(params, cost, now);
            }
            result.ticket.position = self.algorithm.spend(params, cost, wait, now);
            changed = true;
        } else if !allowed && params.block_for > 0 && self.blocked == 0 {
            result.block_started =
                self.start_block(operation, extras.as_deref_mut(), [wait, idle], now);
            changed |= result.block_started;
        }
        result.wait = wait.max(self.blocked);
        self.describe(params, extras.map(|extras| &extras.grant), &mut result, now);
        (result, changed)
    }

    /// The time until `need` is there, if `spare` of it need not come from the key's quota.
    #[inline(always)]
    fn wait_with_spare(&self, params: &Params, need: u64, spare: u64, now: u64) -> u64 {
        match need.saturating_sub(spare) {
            0 if spare > 0 => 0,
            need => self.algorithm.wait(params, need, now),
        }
    }

    fn wait_with_grant(&self, params: &Params, need: u64, grant: &Grant, now: u64) -> u64 {
        match self.wait_with_spare(params, need, grant.left(), now) {
            wait if grant.left() == 0 || now.saturating_add(wait) < grant.until => wait,
            _ => self.algorithm.wait(params, need, now),
        }
    }

    /// Blocks a key that was refused for `wait`, and says whether it did. The block runs from the charge that used up
    /// the quota. It lasts at least for the wait, so that a try in between cannot start another one which outlasts
    /// the first refusal's `Retry-After`.
    fn start_block(
        &mut self,
        operation: &Operation,
        extras: Option<&mut Extras>,
        [wait, idle]: [u64; 2],
        now: u64,
    ) -> bool {
        let Operation { ref params, action, need, max_wait, .. } = *operation;
        let mut none = Extras::default();
        let extras = extras.unwrap_or(&mut none);
        let spare = extras.grant.left() + extras.pending.count;
        let refused_without_pending = self.wait_with_spare(params, need, spare, now) > 0;
        let starts = action != Action::Peek
            && max_wait == 0
            && refused_without_pending
            && need <= params.burst;
        if starts {
            // Slots are used up for as long as they are held.
            let served =
                if params.kind == Kind::Slots { 0 } else { self.algorithm.since_last_charge(idle) };
            let time = params.block_after(extras.blocks.count).saturating_sub(served).max(wait);
            self.block(params, extras, (time, 1), serial(), now);
        }
        starts
    }

    /// Blocks the key for at least `time`, and adds `repeats` to the count of its blocks unless it is blocked.
    pub(super) fn block(
        &mut self,
        params: &Params,
        extras: &mut Extras,
        (time, repeats): (u64, u64),
        serial: u64,
        now: u64,
    ) {
        let end = now.saturating_add(time);
        if time > self.blocked && params.repeats.grow() {
            extras.add_blocks(if self.blocked == 0 { repeats } else { 0 }, end);
        }
        self.blocked = self.blocked.max(time);
        let order = extras.order_until(params.is_shared, end);
        order.blocked = order.blocked.max(serial);
    }

    /// Ends the block. That is remembered for as long as another node may know of the block, or of what a reset
    /// forgets with it.
    pub(super) fn lift(&mut self, params: &Params, extras: &mut Extras, serial: u64, now: u64) {
        let matters_for = std::mem::take(&mut self.blocked)
            .max(params.block_for)
            .max((2 * params.period).min(DAY));
        let order = extras.order_until(params.is_shared, now.saturating_add(matters_for));
        order.lifted = order.lifted.max(serial);
    }

    fn reset(&mut self, params: &Params, extras: &mut Extras, issued: Issued, now: u64) {
        if issued.follows(extras.order.blocked) {
            self.lift(params, extras, issued.after(extras.order.blocked), now);
            extras.blocks = Expiring::default();
        }
        if issued.follows(extras.order.granted) {
            extras.grant = Grant::default();
        }
        extras.order.reset = extras.order.reset.max(issued.serial);
        extras.pending = Expiring::default();
        self.algorithm.reset(params, now);
    }

    fn amend(
        &mut self,
        operation: &Operation,
        extras: &mut Extras,
        result: &mut OpResult,
        now: u64,
    ) {
        let Operation { ref params, action, cost, need, .. } = *operation;
        match action {
            Action::Force => {
                result.ticket.position =
                    self.algorithm.spend(params, extras.take(params, cost, now), 0, now);
            }
            Action::Backdate(past) => {
                // A request belongs to the fixed window that admitted it, however late it is settled.
                let admitted =
                    if params.kind == Kind::Fixed && past.at > 0 { past.at } else { u64::MAX };
                let age = past.age.max((now / 1_000).saturating_sub(admitted) * 1_000);
                self.algorithm.backdate(
                    params,
                    PastCharge { cost: extras.grant.spend(cost), age },
                    now,
                );
            }
            Action::Refund(ticket) => {
                extras.settle_pending(cost);
                let cost = extras.grant.refund(cost, ticket.age(now), now);
                self.algorithm.refund(params, cost, ticket, now);
            }
            Action::Uncharge(past) => {
                extras.settle_pending(cost);
                let cost = extras.grant.refund(cost, past.age, now);
                self.algorithm.uncharge(params, PastCharge { cost, age: past.age }, now);
            }
            Action::Confirm => extras.settle_pending(cost),
            Action::Reset(issued) => self.reset(params, extras, issued, now),
            Action::Block(time, issued) if issued.follows(extras.order.lifted) => {
                self.block(params, extras, (time, cost), issued.after(extras.order.lifted), now);
            }
            Action::Unblock(issued) if issued.follows(extras.order.blocked) => {
                self.lift(params, extras, issued.after(extras.order.blocked), now);
            }
            Action::Grant if !matches!(params.kind, Kind::Slots | Kind::Breaker) => {
                let until = self.algorithm.end_of_period(params, now);
                extras.grant.add(cost, now, until);
                extras.order_until(params.is_shared, until).granted = serial();
            }
            Action::Lease(life) if self.blocked == 0 => {
                let from_grant = extras.grant.left().min(cost) / need.max(1) * need;
                extras.grant.spend(from_grant);
                result.granted =
                    from_grant + self.algorithm.lease(params, cost - from_grant, need, life);
            }
            Action::Renew(ticket) | Action::Hold(ticket) => {
                let put_back = matches!(action, Action::Hold(_));
                result.allowed = self.algorithm.renew(params, ticket, put_back);
                result.ticket.position = ticket.position;
            }
            Action::Report(ticket, failed) => {
                result.granted = self.algorithm.report(params, ticket, failed).into();
            }
            Action::Block(..) | Action::Unblock(_) | Action::Grant | Action::Lease(_) => {}
            Action::Take | Action::Probe | Action::Peek | Action::Merge | Action::Notify(_) => {}
        }
    }

    /// Fills in what is left, with what is left of the `grant`.
    #[inline(always)]
    pub(super) fn describe(
        &self,
        params: &Params,
        grant: Option<&Grant>,
        result: &mut OpResult,
        now: u64,
    ) {
        result.blocked = self.blocked > 0;
        (result.remaining, result.next) = match result.blocked {
            true => (0, result.wait.max(self.blocked)),
            false => {
                let (remaining, next) = self.algorithm.left(params, now);
                match grant.filter(|grant| grant.left() > 0) {
                    // A full quota gains nothing, so the next change is the grant's end.
                    Some(grant) if next == 0 => {
                        (remaining.saturating_add(grant.left()), grant.until.saturating_sub(now))
                    }
                    Some(grant) => (remaining.saturating_add(grant.left()), next),
                    None => (remaining, next),
                }
            }
        };
        result.full_in = self.algorithm.full_in(params, now).max(self.blocked);
        if params.warm_up > 0 {
            result.warmth = (self.algorithm.warmth(params) * 100.0) as u8;
        }
        if !result.allowed {
            result.next = result.next.min(result.wait);
        }
    }

    /// The time from which the state can be forgotten.
    #[inline(always)]
    pub(crate) fn idle_at(&self, params: &Params) -> u64 {
        self.stamp.saturating_add(self.blocked.max(self.algorithm.busy_for(params, self.stamp)))
    }
}
