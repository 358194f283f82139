//! What passes between a limiter and a [`Store`](super::Store), and how the limiter learns what became of it.
//!
//! One of this crate's stores [accepts](Charge::accept) a charge, and then owns it until it tells its [`Outcome`],
//! also if nobody waits for the answer any more. A charge that no store has accepted, because one that wraps it holds
//! it or has dropped it, can be [withdrawn](Progress::withdraw), and then never runs.

use std::{
    fmt,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll},
};

use parking_lot::Mutex;

use super::{
    answer::{Answer, Answers, Replies, Reply, StoreError},
    namespace::{COUNTING, Namespace},
};
use crate::{
    algorithm::{Action, Kind, Known, Operation, Ticket, name_of},
    key::Key,
    table::Id,
};

/// One operation on one key of one rule.
#[derive(Clone)]
pub struct Charge {
    sender: Arc<dyn Sender>,
    progress: Arc<Progress>,
}

/// A rule's side of its store.
pub(crate) trait Sender: Send + Sync {
    fn namespace(&self) -> &Namespace;

    /// Whether the store may keep a key's text beside a block, for listing it.
    fn reveals_key(&self) -> bool;

    /// Takes in how a charge ended, before anybody who waits for it. The replies on one key come in the order in
    /// which they ran. This runs inside the store's own code, so it must not call the store.
    fn hear(&self, progress: &Progress, outcome: Outcome, reply: Option<Reply>);
}

/// A sender that ignores how its charges end.
#[cfg(test)]
impl Sender for Namespace {
    fn namespace(&self) -> &Namespace {
        self
    }

    fn reveals_key(&self) -> bool {
        false
    }

    fn hear(&self, _: &Progress, _: Outcome, _: Option<Reply>) {}
}

/// A key, or one shard of it.
#[derive(Debug, Clone)]
pub(crate) struct Target {
    pub key: Key,
    pub shard: Option<u16>,
    /// Its entry in the node's cache.
    pub id: Id,
}

/// What lets a store run a settlement once, however often it is sent. The store keeps the number of each sender's
/// last settlement on a key.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Receipt {
    pub sender: u64,
    pub number: u64,
    /// The number of the settlement that has to run first, or 0.
    pub previous: u64,
    /// In nanoseconds.
    pub keep_for: u64,
}

/// The fields that a settlement has and a request's charge lacks.
#[derive(Debug, Default)]
pub(crate) struct Settling {
    /// Its sender's number for it.
    pub number: u64,
    /// `None` if running it twice does no harm.
    pub receipt: Option<Receipt>,
    /// In a merge, the node's copy of the key's state.
    pub known: Option<Known>,
}

/// A charge and how far it has got. It does not point to its sender, so the sender can keep it without a cycle.
pub(crate) struct Progress {
    pub target: Target,
    pub operation: Operation,
    pub settling: Option<Box<Settling>>,
    /// Whether the store is to look for the key's usage under other algorithms.
    pub looks_back: AtomicBool,
    /// Whether the node has counted the request by itself, because the answer did not come in time.
    pub counted_alone: AtomicBool,
    /// The store's count of interruptions when this was made.
    pub interruptions: u64,
    stage: Mutex<Stage>,
}

/// What became of a charge.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Outcome {
    /// It ran, and it and all others of its call passed.
    Spent(Ticket),
    /// It ran and changed nothing, since it or another of its call was refused.
    Refused,
    /// It did not run, and may be sent again.
    NotRun,
    /// It can never run: its key holds a foreign value.
    Rejected,
    /// It may have run.
    InDoubt,
}

type Callback = Box<dyn FnOnce(Outcome) + Send>;

#[derive(Default)]
struct Stage {
    is_taken: bool,
    is_withdrawn: bool,
    outcome: Option<Outcome>,
    callbacks: Vec<Callback>,
}

impl Progress {
    pub(crate) fn new(target: Target, operation: Operation) -> Self {
        let (looks_back, counted_alone, stage) = Default::default();
        Self {
            target,
            operation,
            settling: None,
            looks_back,
            counted_alone,
            interruptions: 0,
            stage,
        }
    }

    /// Makes the caller the one who tells the outcome, unless the charge was withdrawn. A store that wraps others may
    /// try it again.
    fn take(&self) -> bool {
        let mut stage = self.stage.lock();
        if !stage.is_withdrawn {
            (stage.is_taken, stage.outcome) = (true, None);
        }
        !stage.is_withdrawn
    }

    /// The node's copy of the key's state if this is a merge, and otherwise nothing.
    pub(crate) fn known(&self) -> &[Known] {
        self.settling.as_ref().map_or(&[], |settling| settling.known.as_slice())
    }

    /// Whether a store has accepted it, or it has been withdrawn.
    pub(crate) fn is_taken(&self) -> bool {
        self.stage.lock().is_taken
    }

    /// Ends it as not run, unless a store has accepted it.
    pub(crate) fn withdraw(&self, sender: &dyn Sender) {
        let mut stage = self.stage.lock();
        if !stage.is_taken {
            (stage.is_taken, stage.is_withdrawn) = (true, true);
            drop(stage);
            self.end(sender, Outcome::NotRun, None);
        }
    }

    pub(crate) fn outcome(&self) -> Option<Outcome> {
        self.stage.lock().outcome
    }

    /// Calls `callback` once the outcome is known. It may run inside the store's own code, so it must not call the
    /// store.
    pub(crate) fn on_end(&self, callback: impl FnOnce(Outcome) + Send + 'static) {
        let mut stage = self.stage.lock();
        let Some(outcome) = stage.outcome else { return stage.callbacks.push(Box::new(callback)) };
        drop(stage);
        callback(outcome);
    }

    fn end(&self, sender: &dyn Sender, outcome: Outcome, reply: Option<Reply>) {
        sender.hear(self, outcome, reply);
        let callbacks = {
            let mut stage = self.stage.lock();
            stage.outcome = Some(outcome);
            std::mem::take(&mut stage.callbacks)
        };
        callbacks.into_iter().for_each(|callback| callback(outcome));
    }
}

impl Charge {
    /// The rule's name.
    pub fn rule(&self) -> &str {
        &self.namespace().rule
    }

    /// The key that is charged. When a node tells the store of a key that it remembers, a text of over 16 bytes is
    /// only its digest, which is equal to it.
    pub fn key(&self) -> &Key {
        &self.progress.target.key
    }

    /// Which part of the key's quota is charged, if the rule has `shards`.
    pub fn shard(&self) -> Option<u16> {
        self.progress.target.shard
    }

    /// The tokens that are asked for.
    pub fn cost(&self) -> u64 {
        self.operation().cost
    }

    /// Whether a node asks for tokens ahead of need, and not for one request.
    pub fn is_lease(&self) -> bool {
        matches!(self.operation().action, Action::Lease(_))
    }

    pub(crate) fn new(sender: Arc<dyn Sender>, progress: Progress) -> Self {
        Self { sender, progress: Arc::new(progress) }
    }

    pub(crate) fn progress(&self) -> &Arc<Progress> {
        &self.progress
    }

    pub(crate) fn withdraw(&self) {
        self.progress.withdraw(&*self.sender);
    }

    pub(crate) fn operation(&self) -> &Operation {
        &self.progress.operation
    }

    pub(super) fn namespace(&self) -> &Namespace {
        self.sender.namespace()
    }

    pub(super) fn reveals_key(&self) -> bool {
        self.sender.reveals_key()
    }

    pub(super) fn receipt(&self) -> Option<Receipt> {
        self.progress.settling.as_ref()?.receipt
    }

    pub(super) fn known(&self) -> &[Known] {
        self.progress.known()
    }

    pub(super) fn looks_back(&self) -> bool {
        self.progress.looks_back.load(Relaxed)
    }

    /// The other algorithms under which the store is to look for the key's usage.
    pub(super) fn other_kinds(&self) -> impl Iterator<Item = Kind> {
        COUNTING.into_iter().filter(|&kind| self.looks_back() && kind != self.namespace().kind)
    }

    /// The key's name for its ledger. It is empty unless the rule has `history`, and the ledger may lack it.
    pub(super) fn name(&self) -> Box<[u64]> {
        let may_lack_it = self.looks_back() || self.progress.settling.is_some();
        if self.operation().params.history > 0 && may_lack_it {
            name_of(self.key())
        } else {
            Box::default()
        }
    }

    /// Leaves the search under other algorithms to the key's next charge.
    #[cfg(feature = "redis-cluster")]
    pub(super) fn stop_looking_back(&self) {
        self.progress.looks_back.store(false, Relaxed);
    }

    /// Takes over the charges of one call, for a store that will [`end`](Self::end) them. If one was withdrawn, the
    /// others end at once, and this is false.
    pub(super) fn accept(call: &[Self]) -> bool {
        let accepted = call.iter().take_while(|charge| charge.progress.take()).count();
        if accepted < call.len() {
            Self::fail(&call[..accepted], StoreError::Unavailable);
        }
        accepted == call.len()
    }

    /// Tells how an accepted call ended, and returns its answers. Hold no lock that a sender may take.
    pub(super) fn end(call: &[Self], replies: Replies) -> Answers {
        let is_spent = replies.iter().flatten().all(|reply| reply.result.allowed);
        let end = |(charge, reply): (&Self, Result<Reply, StoreError>)| {
            let outcome = match &reply {
                Ok(reply) if is_spent => Outcome::Spent(reply.result.ticket),
                Ok(_) => Outcome::Refused,
                Err(StoreError::ReplyLost) => Outcome::InDoubt,
                Err(StoreError::ForeignValue) => Outcome::Rejected,
                Err(_) => Outcome::NotRun,
            };
            let answer = reply.as_ref().map_err(|error| *error).map(Reply::answer);
            charge.progress.end(&*charge.sender, outcome, reply.ok());
            answer
        };
        call.iter().zip(replies).map(end).collect()
    }

    pub(super) fn fail(call: &[Self], error: StoreError) -> Answers {
        Self::end(call, call.iter().map(|_| Err(error)).collect())
    }
}

impl fmt::Debug for Charge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Charge")
            .field("rule", &self.rule())
            .field("progress", &self.progress)
            .finish()
    }
}

impl fmt::Debug for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Progress")
            .field("target", &self.target)
            .field("operation", &self.operation)
            .finish_non_exhaustive()
    }
}

/// The answers to a call, now or later.
pub enum Charging {
    /// The answers are known.
    Ready(Answers),
    /// The call is under way.
    Pending(Pin<Box<dyn Future<Output = Answers> + Send>>),
}

impl Charging {
    /// The answer to a call of one charge.
    pub(crate) async fn only(self) -> Result<Answer, StoreError> {
        self.await.pop().unwrap_or(Err(StoreError::Unavailable))
    }
}

impl Future for Charging {
    type Output = Answers;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Answers> {
        match &mut *self {
            Self::Ready(answers) => Poll::Ready(std::mem::take(answers)),
            Self::Pending(future) => future.as_mut().poll(cx),
        }
    }
}

impl fmt::Debug for Charging {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ready(answers) => f.debug_tuple("Ready").field(answers).finish(),
            Self::Pending(_) => f.write_str("Pending"),
        }
    }
}
