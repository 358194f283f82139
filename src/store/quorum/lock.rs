//! Takes, renews and releases a lock on a majority of the members.
//!
//! On each member the lock is an ordinary key of shared slots. It is taken in two rounds.
//!
//! 1. **Claim.** The node holds a slot under a random *id*, on each member where the key has no holder. Only
//!    one node can do so on a majority. Each answer also has the member's time and last fencing number.
//! 2. **Confirm.** The node picks a fencing number above all of those, and holds both it and the id on every
//!    member that answered, whether or not there is room. A member remembers the highest number that was
//!    held. Any two majorities share a member, so the next holder's number is higher.
//!
//! A member with two holders thus knows of a confirmed lock, and its word alone turns a claim down. So the
//! lock stays taken when other members restart empty, and each renewal confirms it on them again.
//!
//! The ticket that the limiter keeps has the id in `at` and the fencing number in `position`.

use std::sync::Arc;

use futures_util::future::{join, join_all};
use tokio::time::Instant;

use super::members::{Member, Members, Tally, Vote, ask, end, ttl};
use crate::{
    algorithm::{Action, OpResult, Operation, Ticket},
    clock::SECOND,
    store::{
        answer::{Answer, Answers, StoreError},
        charge::Charge,
    },
};

/// Ids are below this and fencing numbers are not. In microseconds it is the year 2005, so an id does not
/// raise a member's fencing numbers.
const FIRST_FENCE: u64 = 1 << 50;
/// Room for the holders of every node that may be confirming or releasing at once.
const UNLIMITED: u64 = 1 << 16;

fn holders(answer: &Answer) -> u64 {
    answer.usage[0]
}

fn next_fence(answer: &Answer) -> u64 {
    answer.at.max(answer.usage[1] + 1)
}

/// The operation that does `action` to one holder of `charge`'s key.
fn on_holder(charge: &Charge, action: fn(Ticket) -> Action, position: u64) -> Operation {
    Operation::new(charge.operation().params, action(Ticket { position, ..Ticket::default() }), 1)
}

/// Has each of `holding` release the id or the fencing number `position`, and does not wait for them.
fn release(members: &Members, holding: &[Member], charge: &Charge, position: u64) {
    members.settle(holding, charge, on_holder(charge, Action::Refund, position), None);
}

/// The members whose vote passes `test`.
fn members_where(members: &[Member], votes: &[Vote], test: impl Fn(&Vote) -> bool) -> Vec<Member> {
    members.iter().zip(votes).filter(|(_, vote)| test(vote)).map(|(it, _)| it.clone()).collect()
}

fn answers(votes: &[Vote]) -> Vec<Answer> {
    votes.iter().flatten().copied().collect()
}

/// What a try has taken or may have. It is released when this is dropped, unless the try succeeds.
struct Claim<'a> {
    members: &'a Members,
    charge: &'a Charge,
    positions: Vec<u64>,
    may_hold: Vec<Member>,
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        for &position in &self.positions {
            release(self.members, &self.may_hold, self.charge, position);
        }
    }
}

/// Decides one call. If any of its locks is refused, the others are released.
pub(super) async fn decide(members: Arc<Members>, charges: Vec<Charge>) -> Answers {
    let claim = |charge| Claim { members: &members, charge, positions: vec![], may_hold: vec![] };
    let mut claims: Vec<_> = charges.iter().map(claim).collect();
    let votes = join_all(claims.iter_mut().map(decide_one)).await;
    if let Some(error) = votes.iter().find_map(|vote| vote.err()) {
        return vec![Err(error); votes.len()];
    }
    // The call is accepted only now. Until here its caller could leave, and the claims would be released.
    if !Charge::accept(&charges) {
        return vec![Err(StoreError::Unavailable); votes.len()];
    }
    if votes.iter().flatten().all(Answer::is_allowed) {
        claims.iter_mut().for_each(|claim| claim.positions.clear());
    }
    end(&charges, &votes)
}

async fn decide_one(claim: &mut Claim<'_>) -> Vote {
    let (members, charge) = (claim.members, claim.charge);
    let votes = match charge.operation().action {
        Action::Take => return take(claim).await,
        Action::Renew(ticket) | Action::Hold(ticket) => {
            return renew(members, charge, ticket).await;
        }
        Action::Refund(ticket) => {
            release(members, members.all(), charge, ticket.position);
            ask(members.all(), charge, on_holder(charge, Action::Refund, ticket.at)).await
        }
        _ => ask(members.all(), charge, *charge.operation()).await,
    };
    members.agreed(&answers(&votes))
}

async fn take(claim: &mut Claim<'_>) -> Vote {
    let (members, charge, start) = (claim.members, claim.charge, Instant::now());
    let id = fastrand::u64(1..FIRST_FENCE);
    (claim.positions, claim.may_hold) = (vec![id], members.all().to_vec());
    let votes = ask(members.all(), charge, on_holder(charge, Action::Hold, id)).await;
    let may_have_run = |vote: &Vote| !matches!(vote, Err(StoreError::Unavailable));
    let refused = |vote: &Vote| vote.is_ok_and(|answer| !answer.is_allowed());
    claim.may_hold =
        members_where(members.all(), &votes, |vote| may_have_run(vote) && !refused(vote));

    let answers = answers(&votes);
    if answers.len() < members.majority() {
        return Err(StoreError::Unavailable);
    }
    let granted = answers.iter().filter(|answer| answer.is_allowed()).count();
    let blocked = answers.iter().find(|answer| answer.result.blocked);
    let taken = answers.iter().filter(|it| !it.is_allowed()).max_by_key(|it| holders(it));
    if let Some(obstacle) =
        blocked.or(taken.filter(|it| holders(it) > 1 || granted < members.majority()))
    {
        let OpResult { blocked, next, ticket, .. } = obstacle.result;
        let refusal = OpResult::refused(if blocked { next } else { SECOND });
        let result = OpResult { blocked, ticket, ..refusal };
        return Ok(Answer { result, ..*obstacle });
    }

    let fence = answers.iter().map(next_fence).fold(FIRST_FENCE, u64::max);
    let ticket = Ticket { at: id, position: fence, lineage: 0 };
    claim.positions.push(fence);
    claim.may_hold = members_where(members.all(), &votes, may_have_run);
    let confirmed =
        confirm(&members_where(members.all(), &votes, Result::is_ok), charge, ticket).await;
    // The limiter counts the TTL from before this try, less a margin for drift. A try that has used half of
    // it, as when this process was paused, would leave the holder no time to renew.
    if confirmed < members.majority() || start.elapsed() > ttl(charge) / 2 {
        return Err(StoreError::Unavailable);
    }
    let mut answer = members.agreed(&answers)?;
    answer.result.ticket = ticket;
    Ok(answer)
}

/// Holds the id and the fencing number on `members`, and returns how many have both.
async fn confirm(members: &[Member], charge: &Charge, ticket: Ticket) -> usize {
    let force = |position| {
        let mut hold = on_holder(charge, Action::Hold, position);
        hold.params.burst = UNLIMITED;
        ask(members, charge, hold)
    };
    let (ids, fences) = join(force(ticket.at), force(ticket.position)).await;
    let held = |vote: &Vote| vote.is_ok_and(|answer| answer.is_allowed());
    ids.iter().zip(&fences).filter(|(id, fence)| held(id) && held(fence)).count()
}

/// Only a member that has held the id without a break counts towards a renewal.
async fn renew(members: &Members, charge: &Charge, ticket: Ticket) -> Vote {
    let votes = ask(members.all(), charge, on_holder(charge, Action::Renew, ticket.at)).await;
    let answer = members.agreed(&answers(&votes))?;
    if answer.is_allowed() {
        confirm(&members_where(members.all(), &votes, Result::is_ok), charge, ticket).await;
    }
    Ok(answer)
}

pub(super) fn settle(members: &Arc<Members>, charge: Charge) {
    if !Charge::accept(std::slice::from_ref(&charge)) {
        return;
    }
    let counted = match charge.operation().action {
        Action::Refund(ticket) => {
            release(members, members.all(), &charge, ticket.position);
            on_holder(&charge, Action::Refund, ticket.at)
        }
        // The first member has lost its data. The next renewal puts the holder back, if a majority agree.
        Action::Hold(ticket) | Action::Renew(ticket) => {
            on_holder(&charge, Action::Renew, ticket.at)
        }
        _ => *charge.operation(),
    };
    members.settle(members.all(), &charge, counted, Some(&Tally::new(members, charge.clone())));
}
