//! Carries a request's checks to one verdict.
//!
//! [`advance`] does all that can be done at once, which for limits in memory is everything. What is
//! left is awaited by an [`Attempt`], which gives back all that it took if it is dropped on the way.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use smallvec::SmallVec;
use tokio::{runtime, sync::oneshot};

use super::{
    check::{Check, Checks, Needs, Stage},
    limit::Rank,
    line::{Place, Waiter},
};
use crate::{
    algorithm::Kind,
    clock::{Clock, MILLISECOND},
    decision::Reason,
    store::{Answers, Charge, Charging, StoreError},
};

const RANKS: [Rank; 5] =
    [Rank::NodeClient, Rank::StoreClient, Rank::StoreWide, Rank::NodeWide, Rank::Shadow];

/// How much of the request is known.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reach {
    Whole,
    /// More checks are to come, so only keys that name a client are charged yet.
    Part,
}

/// What stands between the checks and their verdict.
pub(crate) enum Next {
    /// The answers for the checks at these indices.
    Answers(SmallVec<[usize; 4]>, Charging),
    Renewal(oneshot::Receiver<()>),
    /// All have passed, and the request's turn comes at this time.
    Turn(u64, Clock, Waiter),
    /// The check at this index was refused, and may stand in line.
    Line(usize),
}

/// `None` once the verdict stands.
#[inline]
pub(crate) fn advance(checks: &mut [Check<'_>], reach: Reach) -> Option<Next> {
    if let ([check], Reach::Whole) = (&mut *checks, reach)
        && check.stage == Stage::Open
    {
        // One check has no order to keep and nothing to give back.
        match check.take_here() {
            Needs::Nothing if check.reading.wait == 0 => return None,
            Needs::Renewal(renewal) => return Some(Next::Renewal(renewal)),
            Needs::Nothing | Needs::Store => {}
        }
    }
    advance_in_order(checks, reach)
}

fn advance_in_order(checks: &mut [Check<'_>], reach: Reach) -> Option<Next> {
    if checks.iter().any(Check::refuses) {
        return refuse(checks);
    }
    let present = checks.iter().fold(0u8, |ranks, check| ranks | 1 << check.limit.rank as u8);
    let in_reach = |rank: &Rank| reach == Reach::Whole || *rank <= Rank::StoreClient;
    for rank in RANKS.into_iter().filter(|rank| present >> *rank as u8 & 1 == 1).filter(in_reach) {
        for index in 0..checks.len() {
            while checks[index].limit.rank == rank && checks[index].stage == Stage::Open {
                let refused = match checks[index].take_here() {
                    Needs::Nothing => checks[index].refuses(),
                    Needs::Renewal(renewal) => return Some(Next::Renewal(renewal)),
                    Needs::Store if screen(checks) => true,
                    Needs::Store => match ask(checks, index, in_reach) {
                        (asked, Charging::Ready(answers)) => absorb(checks, &asked, answers),
                        (asked, pending) => return Some(Next::Answers(asked, pending)),
                    },
                };
                if refused {
                    return refuse(checks);
                }
            }
        }
    }
    match reach {
        Reach::Part if screen(checks) => refuse(checks),
        Reach::Part => None,
        Reach::Whole => turn(checks),
    }
}

/// Whether the node can refuse the request by itself.
fn screen(checks: &mut [Check<'_>]) -> bool {
    checks.iter_mut().filter(|check| check.stage == Stage::Open && !check.limit.is_shadow()).any(
        |check| {
            check.screen();
            check.refuses()
        },
    )
}

/// Sends the check at `first` to the store, with all others that it can decide in the same step.
fn ask(
    checks: &mut [Check<'_>],
    first: usize,
    in_reach: impl Fn(&Rank) -> bool,
) -> (SmallVec<[usize; 4]>, Charging) {
    let mut asked = SmallVec::from_slice(&[first]);
    let mut charges = vec![checks[first].depart()];
    if checks.len() > 1 && checks[first].joins_others() {
        // Limiters that are checked together may have different stores.
        let partition = |check: &Check<'_>, charge: &Charge| {
            check
                .remote()
                .map(|remote| (Arc::as_ptr(&remote.store).addr(), remote.store.partition(charge)))
        };
        let wanted = partition(&checks[first], &charges[0]);
        for (index, check) in checks.iter_mut().enumerate() {
            if index != first
                && check.stage == Stage::Open
                && check.joins_others()
                && in_reach(&check.limit.rank)
            {
                let charge = check.depart();
                if partition(check, &charge) == wanted {
                    asked.push(index);
                    charges.push(charge);
                }
            }
        }
    }
    (
        asked,
        checks[first]
            .remote()
            .map_or(Charging::Ready(Vec::new()), |remote| remote.store.charge(charges)),
    )
}

/// Takes in the store's answers, and says whether the request is now refused.
fn absorb(checks: &mut [Check<'_>], asked: &[usize], mut answers: Answers) -> bool {
    answers.resize(asked.len(), Err(StoreError::Unavailable));
    let spent = answers.iter().flatten().all(|answer| answer.is_allowed());
    let mut unanswered = SmallVec::<[usize; 4]>::new();
    for (&index, answer) in asked.iter().zip(&answers) {
        match answer {
            Ok(answer) => checks[index].answered(answer, spent),
            Err(_) => unanswered.push(index),
        }
    }
    unanswered.sort_by_key(|&index| checks[index].limit.rank);
    asked.iter().any(|&index| checks[index].refuses())
        || unanswered.into_iter().any(|index| {
            checks[index].fall_back();
            checks[index].refuses()
        })
}

/// Gives back what was taken. The request may still stand in line if all that refused it allow that.
fn refuse(checks: &mut [Check<'_>]) -> Option<Next> {
    checks.iter_mut().for_each(Check::withdraw);
    let may_queue = |check: &Check<'_>| {
        check.line_patience > 0
            && matches!(
                check.stage,
                Stage::Refused(Reason::Exhausted | Reason::InFlight | Reason::Shed)
            )
    };
    let first = checks.iter().position(Check::refuses)?;
    checks.iter().filter(|check| check.refuses()).all(may_queue).then_some(Next::Line(first))
}

/// The wait for the latest of the turns that were booked, if there is room for one more waiter.
fn turn(checks: &mut [Check<'_>]) -> Option<Next> {
    let booked =
        checks.iter_mut().filter(|check| check.reading.wait > 0 && !check.limit.is_shadow());
    let latest = booked.max_by_key(|check| check.reading.wait)?;
    if let Some(waiter) = Waiter::new(&latest.limit.standing) {
        let clock = latest.limit.clock.clone();
        return Some(Next::Turn(clock.now().saturating_add(latest.reading.wait), clock, waiter));
    }
    latest.settle(true, None);
    latest.stage = Stage::Refused(Reason::Exhausted);
    checks.iter_mut().for_each(Check::withdraw);
    None
}

/// A verdict that has to be waited for.
pub(crate) struct Attempt {
    checks: Checks<'static>,
    next: Option<Next>,
    reach: Reach,
}

impl Attempt {
    pub(crate) fn new(checks: Checks<'_>, next: Option<Next>, reach: Reach) -> Self {
        Self { checks: checks.into_iter().map(Check::into_owned).collect(), next, reach }
    }

    /// The decided checks. It is boxed, so that a caller's future stays small for those decided at once.
    pub(crate) fn finish(
        checks: Checks<'static>,
        next: Next,
    ) -> BoxFuture<'static, Checks<'static>> {
        let mut attempt = Self { checks, next: Some(next), reach: Reach::Whole };
        Box::pin(async move {
            attempt.run().await;
            attempt.into_checks()
        })
    }

    pub(crate) fn is_refused(&self) -> bool {
        self.checks.iter().any(Check::refuses)
    }

    /// Adds the checks that were still to come.
    pub(crate) fn complete(&mut self, rest: Checks<'_>) {
        self.checks.extend(rest.into_iter().map(Check::into_owned));
        self.checks.sort_by_key(|check| check.label);
        self.reach = Reach::Whole;
        self.next = advance(&mut self.checks, self.reach);
    }

    /// The checks, once [`run`](Self::run) has ended. What they hold is now the caller's.
    pub(crate) fn into_checks(mut self) -> Checks<'static> {
        std::mem::take(&mut self.checks)
    }

    pub(crate) async fn run(&mut self) {
        let mut standing = None;
        while let Some(next) = &mut self.next {
            match next {
                Next::Answers(asked, charging) => {
                    let answers = charging.await;
                    absorb(&mut self.checks, asked, answers);
                }
                Next::Renewal(renewal) => _ = renewal.await,
                Next::Turn(time, clock, _waiter) => {
                    clock.sleep_until(*time).await;
                    break;
                }
                // Boxed, so that attempts which never queue stay small.
                &mut Next::Line(index) => {
                    match Box::pin(stand(&self.checks[index], &mut standing)).await {
                        true => {
                            self.checks.iter_mut().for_each(Check::reopen);
                            self.checks[index].first_in_line = true;
                        }
                        false => break,
                    }
                }
            }
            self.next = advance(&mut self.checks, self.reach);
        }
        self.next = None;
    }
}

/// Waits in line until `check` is worth another try. False if its patience ends first.
/// `standing` keeps its place and its deadline from one try to the next.
async fn stand(check: &Check<'_>, standing: &mut Option<(Place, u64)>) -> bool {
    let clock = &check.limit.clock;
    let now = clock.now();
    match standing {
        Some((place, deadline)) if place.is_for(check) => {
            let again = now.saturating_add(match check.step.pace.kind {
                // Another node's release is not announced, and nor is a bound that has risen.
                Kind::Slots if check.remote().is_some() || check.limit.adaptive => {
                    fastrand::u64(10..40) * MILLISECOND
                }
                Kind::Slots => u64::MAX,
                _ if now.saturating_add(check.reading.wait) > *deadline => return false,
                _ => check.reading.wait,
            });
            now < *deadline
                && (clock.before(again.min(*deadline), place.freed()).await || again <= *deadline)
        }
        _ => {
            let deadline = standing
                .take()
                .map_or(now.saturating_add(check.line_patience), |(_, deadline)| deadline);
            let Some(place) = Place::join(check) else { return false };
            clock.before(deadline, standing.insert((place, deadline)).0.reach_the_front()).await
        }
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
