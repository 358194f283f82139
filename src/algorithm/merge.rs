//! Takes into a key's state what a node knows of it, or what it has used under another algorithm.
//!
//! A merge can be repeated at any time. A ledger is [joined](Ledger::join), and a bucket or a log beside it gains
//! what the ledger did. Usage that has no ledger, and a block, are only raised to what is known.
//! `store/redis/lua/merge.lua` is the Lua form.

use super::{
    algorithm_state::AlgorithmState,
    extras::{Extras, Grant},
    key_state::KeyState,
    ledger::{Entered, Ledger, Standing},
    operation::PastCharge,
    params::Params,
    snapshot::Known,
};
use crate::clock::{MILLISECOND, serial};

/// What `ledger` has under `params`. An import brings only the period that is running.
fn standing(ledger: &mut Ledger, params: &Params, known: &Known, now: u64) -> Standing {
    if !known.is_import {
        return ledger.standing();
    }
    let (own, entered) = ledger.enter(params, now / 1_000);
    let standing = ledger.periods[own].standing(ledger.reset);
    if entered == Entered::Made {
        ledger.periods.pop();
    }
    standing
}

/// Whether the key was reset under another algorithm after its block under this one, and not blocked there since.
fn imports_later_reset(extras: &Extras, known: &Known) -> bool {
    let (Some(ours), Some(theirs)) = (&extras.ledger, &known.snapshot.ledger) else { return false };
    known.is_import
        && known.snapshot.blocked_for == 0
        && theirs.reset > ours.reset.max(extras.order.blocked)
}

impl<A: AlgorithmState> KeyState<A> {
    /// Returns whether that changed anything. The state must be up to date, and have a ledger if `known` has.
    pub(super) fn merge(
        &mut self,
        params: &Params,
        extras: &mut Extras,
        known: &Known,
        now: u64,
    ) -> bool {
        let snapshot = &known.snapshot;
        let since = (now / 1_000).saturating_sub(snapshot.at).saturating_mul(1_000);
        let charges = known
            .charges
            .map(|charge| PastCharge { age: charge.age.saturating_add(since), ..charge });
        let grant_until = (snapshot.at.saturating_mul(1_000)).saturating_add(snapshot.grant_for);
        let grant = if grant_until > now { snapshot.grant } else { 0 };

        if self.blocked > 0 && imports_later_reset(extras, known) {
            // The block is lifted as of now, since nodes have seen it after the reset and would bring it back.
            self.lift(params, extras, serial(), now);
        }

        let sum_before = extras.ledger.as_ref().map_or(0, Ledger::sum_of_periods);
        let raised = match (&mut extras.ledger, &snapshot.ledger) {
            (Some(ours), Some(theirs)) if params.kind.is_window() => ours.join(theirs, now / 1_000),
            (Some(ours), Some(theirs)) => {
                ours.add_periods_of(theirs, now / 1_000);
                let before = standing(ours, params, known, now);
                let longest_before = ours.standing().counted;
                let raised = ours.join(theirs, now / 1_000);
                let after = standing(ours, params, known, now);
                let rise = |of: fn(&Standing) -> u64| of(&after) as i64 - of(&before) as i64;
                // A day that is imported may have started with a week's usage, which is counted already.
                let longest_rise = ours.standing().counted.saturating_sub(longest_before);
                let (mut counted, mut charges) =
                    (rise(|it| it.counted).min(longest_rise as i64), charges);
                if raised && (grant_until > now || extras.grant.until > 0) {
                    // The grant is as the ledger has it, but one that has ended does not come back.
                    let spent = (extras.grant.spent as i64 + rise(|it| it.grant_spent)).max(0);
                    let left = extras.grant.left() as i64 + rise(|it| it.grant_left);
                    let they_spent = theirs.standing().grant_spent;
                    let kept = left.clamp(0, (extras.grant.left() + grant + they_spent) as i64);
                    // What the snapshot paid from the grant may push other charges onto the key's own quota.
                    charges[1].cost += they_spent;
                    counted -= left - kept;
                    let until = extras.grant.until.max(grant_until);
                    extras.grant = match spent + kept {
                        0 => Grant::default(),
                        given => Grant { given: given as u64, spent: spent as u64, from: 0, until },
                    };
                }
                if known.is_import {
                    // Another algorithm has no debt of its own to bring, only a count and its age.
                    charges[1].cost = counted.max(0) as u64;
                    // What only a longer period has gained is read from the ledger when that is next used.
                    if raised && !(1..params.width()).contains(&ours.last_width) {
                        ours.last_width = params.width();
                    }
                }
                self.algorithm.backdate_up_to(params, charges, counted.max(0) as u64, now);
                let refunded = PastCharge { cost: (-counted).max(0) as u64, age: 0 };
                self.algorithm.uncharge(params, refunded, now);
                raised
            }
            (Some(_), None) if params.kind.is_window() => false,
            _ if snapshot.seen <= extras.order.reset => false,
            _ => {
                // A grant that is there may have been spent since.
                let adds_grant = extras.grant.until == 0 && grant > 0;
                if adds_grant {
                    extras.grant.add(grant, now, grant_until);
                }
                self.algorithm.raise(params, charges, now) || adds_grant
            }
        };
        // Pending cost comes back although it may have been settled since: too much only puts off a block or a
        // threshold, and too little starts one that was not earned. Many nodes know of the same cost, so a ledger
        // takes no more of it than the usage that this merge has added.
        let added =
            extras.ledger.as_ref().map(|ledger| ledger.sum_of_periods().saturating_sub(sum_before));
        let pending = snapshot.pending.min(added.unwrap_or(u64::MAX));
        if raised && pending > 0 {
            extras.add_pending(pending, now);
        }
        self.merge_block(params, extras, known, since, now) || raised
    }

    /// Of a block and its lifting, the later holds.
    fn merge_block(
        &mut self,
        params: &Params,
        extras: &mut Extras,
        known: &Known,
        since: u64,
        now: u64,
    ) -> bool {
        let snapshot = &known.snapshot;
        let left = snapshot.blocked_for.saturating_sub(since);
        if left > self.blocked.saturating_add(MILLISECOND) && snapshot.seen > extras.order.lifted {
            let repeats = snapshot.blocks.saturating_sub(extras.blocks.count);
            self.block(params, extras, (left, repeats), snapshot.seen, now);
            return true;
        }
        let is_lifted = snapshot.blocked_for == 0
            && self.blocked > 0
            && (1..snapshot.lifted).contains(&extras.order.blocked);
        if is_lifted {
            self.lift(params, extras, snapshot.lifted, now);
        }
        is_lifted
    }
}
