//! A caller's charges on their way through a queue.

use smallvec::SmallVec;
use tokio::sync::oneshot;

use super::layout::Name;
use crate::{
    algorithm::Step,
    store::{Answers, StoreError},
};

#[derive(Debug)]
pub(super) struct Job {
    /// Each charge's key and step. They are decided together.
    pub parts: SmallVec<[(Name, Step); 1]>,
    /// The Cluster slot of those keys; 0 on one server.
    pub slot: u16,
    /// `None` for a settlement, which nobody waits for.
    pub caller: Option<oneshot::Sender<Answers>>,
    /// How often a cluster has turned it away unrun.
    pub detours: u8,
    /// Whether it follows an `ASK` to the node that is importing its slot.
    pub asking: bool,
}

impl Job {
    /// Whether its caller has given up, so that it need not be charged.
    pub(super) fn is_abandoned(&self) -> bool {
        self.caller.as_ref().is_some_and(oneshot::Sender::is_closed)
    }

    pub(super) fn finish(&mut self, answers: Answers) {
        if let Some(caller) = self.caller.take() {
            let _ = caller.send(answers);
        }
    }

    pub(super) fn fail(mut self, error: StoreError) {
        let answers = vec![Err(error); self.parts.len()];
        self.finish(answers);
    }
}
