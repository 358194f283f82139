//! Sends one operation to several members, and gathers what they say.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::{runtime, sync::Semaphore, time};

use crate::{
    algorithm::{Action, Operation, Snapshot},
    error::Error,
    store::{
        answer::{Answer, Answers, Reply, StoreError},
        charge::{Charge, Outcome, Progress, Sender, Settling},
        interface::Store,
        namespace::Namespace,
    },
};

const RETRY_EVERY: Duration = Duration::from_millis(250);
/// The most releases that wait for members at once. One that is not retried ends with the slot's TTL.
const MAX_RETRIES: usize = 1_024;

pub(super) type Member = Arc<dyn Store>;
pub(super) type Vote = Result<Answer, StoreError>;

pub(super) struct Members {
    stores: Vec<Member>,
    retries: Arc<Semaphore>,
}

/// The TTL of the slot that `charge` is for.
pub(super) fn ttl(charge: &Charge) -> Duration {
    Duration::from_nanos(charge.operation().params.period)
}

/// How long a member has to answer, whatever its own deadline. One that hangs must not use up the time for which the
/// others have granted the lock.
fn member_timeout(charge: &Charge) -> Duration {
    ttl(charge) / 4
}

/// The sender of a member's charge. It has the rule of the quorum's own charge, and counts answers if asked to.
struct MemberSender(Charge, Option<Arc<Tally>>);

impl Sender for MemberSender {
    fn namespace(&self) -> &Namespace {
        self.0.namespace()
    }

    fn reveals_key(&self) -> bool {
        self.0.reveals_key()
    }

    fn hear(&self, _: &Progress, _: Outcome, reply: Option<Reply>) {
        if let Some(tally) = &self.1 {
            tally.count(reply.map(|reply| reply.answer()));
        }
    }
}

/// One member's charge that does `operation` to the key of `charge`.
fn for_member(charge: &Charge, operation: Operation, tally: Option<&Arc<Tally>>) -> Charge {
    let mut progress = Progress::new(charge.progress().target.clone(), operation);
    let known = charge.known().first().cloned();
    progress.settling =
        known.map(|known| Box::new(Settling { known: Some(known), ..Settling::default() }));
    Charge::new(Arc::new(MemberSender(charge.clone(), tally.cloned())), progress)
}

/// Tells the limiter how the quorum's own charges ended.
pub(super) fn end(call: &[Charge], votes: &[Vote]) -> Answers {
    let reply = |answer: Answer| {
        let blocked_for = if answer.result.blocked { answer.result.next } else { 0 };
        let snapshot = Snapshot { at: answer.at, blocked_for, ..Snapshot::default() };
        Reply { result: answer.result, snapshot: Some(snapshot), times: 1, ..Reply::default() }
    };
    Charge::end(call, votes.iter().map(|vote| vote.map(reply)).collect())
}

/// Each member's answer to `operation` on the key of `charge`.
pub(super) async fn ask(members: &[Member], charge: &Charge, operation: Operation) -> Vec<Vote> {
    let calls = members.iter().map(|member| {
        let call = member.charge(vec![for_member(charge, operation, None)]);
        time::timeout(member_timeout(charge), call.only())
    });
    let votes = join_all(calls).await;
    votes.into_iter().map(|vote| vote.unwrap_or(Err(StoreError::Timeout))).collect()
}

impl Members {
    pub(super) fn new(stores: Vec<Member>) -> Result<Self, Error> {
        if stores.len().is_multiple_of(2) {
            let problem = format!("a quorum needs an odd number, and has {}", stores.len());
            return Err(Error::setting("members", problem));
        }
        let mut places = HashSet::new();
        for status in stores.iter().filter_map(|store| store.status()) {
            if !status.place().is_empty() && !places.insert(status.place().to_owned()) {
                return Err(Error::setting(
                    "members",
                    format!("{} is given twice", status.place()),
                ));
            }
        }
        Ok(Self { stores, retries: Arc::new(Semaphore::new(MAX_RETRIES)) })
    }

    pub(super) fn all(&self) -> &[Member] {
        &self.stores
    }

    pub(super) fn first(&self) -> &dyn Store {
        &*self.stores[0]
    }

    pub(super) fn majority(&self) -> usize {
        self.stores.len() / 2 + 1
    }

    /// The answer that a majority agree on, which may be a refusal.
    pub(super) fn agreed(&self, answers: &[Answer]) -> Vote {
        let (allowed, refused): (Vec<&Answer>, _) = answers.iter().partition(|it| it.is_allowed());
        let agreeing = [allowed, refused].into_iter().find(|side| side.len() >= self.majority());
        agreeing.map(|side| *side[0]).ok_or(StoreError::Unavailable)
    }

    /// Hands `operation` on the key of `charge` to `members` as a settlement, and gives each answer to `tally`.
    ///
    /// A member that misses a release would refuse the lock until the TTL ends, so it is told again.
    pub(super) fn settle(
        &self,
        members: &[Member],
        charge: &Charge,
        operation: Operation,
        tally: Option<&Arc<Tally>>,
    ) {
        for member in members {
            let its_charge = for_member(charge, operation, tally);
            member.settle(its_charge.clone());
            let (member, charge, retries) = (member.clone(), charge.clone(), self.retries.clone());
            its_charge.progress().on_end(move |outcome| {
                if matches!(
                    (operation.action, outcome),
                    (Action::Refund(_), Outcome::NotRun | Outcome::InDoubt)
                ) && let Ok(runtime) = runtime::Handle::try_current()
                    && let Ok(room) = retries.try_acquire_owned()
                {
                    runtime.spawn(async move {
                        _ = time::timeout(ttl(&charge), send_until_run(member, &charge, operation))
                            .await;
                        drop(room);
                    });
                }
            });
            // A member's wrapper may never pass the charge on, and the tally would wait for it.
            if !its_charge.progress().is_taken()
                && let Ok(runtime) = runtime::Handle::try_current()
            {
                runtime.spawn(async move {
                    time::sleep(member_timeout(&its_charge)).await;
                    its_charge.withdraw();
                });
            }
        }
    }
}

async fn send_until_run(member: Member, charge: &Charge, operation: Operation) {
    loop {
        time::sleep(RETRY_EVERY).await;
        if member.charge(vec![for_member(charge, operation, None)]).only().await.is_ok() {
            return;
        }
    }
}

/// The members' answers to a settlement. The limiter is told when the last has come or failed, so that after a flush
/// no working member still holds a released lock. Once a majority agree, the rest get only [`member_timeout`].
pub(super) struct Tally {
    members: Arc<Members>,
    charge: Charge,
    /// `None` once the limiter has been told.
    votes: Mutex<Option<Vec<Option<Answer>>>>,
}

impl Tally {
    pub(super) fn new(members: &Arc<Members>, charge: Charge) -> Arc<Self> {
        Arc::new(Self { members: members.clone(), charge, votes: Mutex::new(Some(Vec::new())) })
    }

    fn count(self: &Arc<Self>, answer: Option<Answer>) {
        let mut guard = self.votes.lock();
        let Some(votes) = &mut *guard else { return };
        votes.push(answer);
        if votes.len() == self.members.all().len() {
            drop(guard);
            self.close();
        } else if self.result(votes).is_ok()
            && let Ok(runtime) = runtime::Handle::try_current()
        {
            let (tally, timeout) = (Arc::downgrade(self), member_timeout(&self.charge));
            runtime.spawn(async move {
                time::sleep(timeout).await;
                tally.upgrade().inspect(|tally| tally.close());
            });
        }
    }

    fn result(&self, votes: &[Option<Answer>]) -> Vote {
        self.members.agreed(&Vec::from_iter(votes.iter().flatten().copied()))
    }

    fn close(&self) {
        let Some(votes) = self.votes.lock().take() else { return };
        end(std::slice::from_ref(&self.charge), &[self.result(&votes)]);
    }
}
