//! One call to a store, whose answer a request or an admin action waits for.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll, ready},
};

use futures_util::FutureExt;
use smallvec::SmallVec;

use super::outbox::Outbox;
use crate::store::{Answer, Answers, Charge, Charging, StoreError};

/// Dropping it withdraws the charges that no store has accepted, so each gets an outcome.
pub(crate) struct Call {
    pub charges: SmallVec<[Charge; 3]>,
    charging: Charging,
}

impl Call {
    /// A call of charges that one store can decide together, each with its rule's outbox.
    pub(crate) fn start<'a>(charges: impl IntoIterator<Item = (&'a Arc<Outbox>, Charge)>) -> Self {
        let (mut all, mut store, mut is_caught_up) = (SmallVec::<[_; 3]>::new(), None, true);
        for (outbox, charge) in charges {
            // A store that has yet to hear what this node admitted would admit too much.
            is_caught_up &= outbox.catch_up(charge.progress().target.id);
            store = Some(&outbox.store);
            all.push(charge);
        }
        let charging = store
            .filter(|_| is_caught_up)
            .map_or(Charging::Ready(Vec::new()), |store| store.charge(all.to_vec()));
        Self { charges: all, charging }
    }

    /// The answer to a call of one charge.
    pub(super) async fn only(outbox: &Arc<Outbox>, charge: Charge) -> Result<Answer, StoreError> {
        let mut call = Self::start([(outbox, charge)]);
        poll_fn(|cx| call.poll(cx)).await.remove(0)
    }

    pub(crate) fn is_ready(&self) -> bool {
        matches!(self.charging, Charging::Ready(_))
    }

    /// One answer for each charge.
    pub(crate) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Answers> {
        let mut answers = ready!(self.charging.poll_unpin(cx));
        answers.resize(self.charges.len(), Err(StoreError::Unavailable));
        for (charge, _) in self.charges.iter().zip(&answers).filter(|(_, answer)| answer.is_err()) {
            charge.withdraw();
        }
        Poll::Ready(answers)
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.charges.iter().for_each(Charge::withdraw);
    }
}
