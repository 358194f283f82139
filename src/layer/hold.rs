//! The receipts that a running request holds, and when its response settles them.

use std::{fmt, sync::Arc};

use http::{HeaderMap, StatusCode};
use smallvec::SmallVec;

use crate::{
    http::{Count, Ending, RuleSet},
    limiter::{Checks, Receipt},
};

/// Dropping it frees its slots. A charge whose response has not ended by then stays.
pub(super) struct Hold {
    receipts: SmallVec<[(Receipt, Option<Arc<Count>>); 1]>,
    /// How the response ends, as far as its head says, and whether that is final.
    ending: Option<(Ending, bool)>,
}

impl Hold {
    pub(super) fn new(rules: &RuleSet, checks: &mut Checks<'_>) -> Box<Self> {
        let mut hold = Box::new(Self { receipts: SmallVec::new(), ending: None });
        while let Some(check) = checks.pop() {
            let count = rules.count(&check).cloned();
            if check.needs_settling() || count.is_some() {
                hold.receipts.push((Receipt::new(check), count));
            }
        }
        hold
    }

    /// Settles what the response's head decides. Returns itself if the body has to carry the rest.
    pub(super) fn responded(
        mut self: Box<Self>,
        status: StatusCode,
        headers: &HeaderMap,
    ) -> Option<Box<Self>> {
        let (ending, is_final) = *self.ending.insert(Ending::of(status, headers));
        if is_final {
            self.settle(ending, false);
        }
        (!is_final || self.receipts.iter().any(|(receipt, _)| receipt.is_slot())).then_some(self)
    }

    /// The body has ended, perhaps with trailers.
    pub(super) fn ended(&mut self, trailers: Option<&HeaderMap>) {
        if let Some((ending, _)) = self.ending {
            self.settle(trailers.map_or(ending, |trailers| ending.with_trailers(trailers)), true);
        }
    }

    /// The service or the body gave an error.
    pub(super) fn failed(&mut self) {
        self.receipts.iter_mut().for_each(|(receipt, _)| receipt.settle(false, Some(true)));
    }

    fn settle(&mut self, ending: Ending, slots_too: bool) {
        for (receipt, count) in
            self.receipts.iter_mut().filter(|(receipt, _)| slots_too || !receipt.is_slot())
        {
            receipt.settle(
                count.as_ref().is_some_and(|count| !count.lists(ending)),
                Some(ending.failed()),
            );
        }
    }
}

impl fmt::Debug for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hold").finish_non_exhaustive()
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.failed();
        } else if let Some((ending, true)) = self.ending {
            // A server does not poll a body that is empty, so its head is all there is to go by.
            self.settle(ending, true);
        }
    }
}
