//! The parts of a key's state that few keys have. Times are nanoseconds on the state's clock.

use super::{
    ledger::Ledger,
    params::{DAY, Params},
    window::Window,
};
use crate::{clock::SECOND, quota::MAX_COUNT};

/// Pending charges count as settled this long after the last of them, in case their node has died.
const PENDING_FOR: u64 = 300 * SECOND;

#[derive(Debug, Clone, Default)]
pub(crate) struct Extras {
    pub grant: Grant,
    /// The cost of the requests whose responses are not known yet.
    pub pending: Expiring,
    /// How many blocks the key has had without a day between them.
    pub blocks: Expiring,
    pub order: Order,
    pub ledger: Option<Ledger>,
    /// The window of a key's second period, as version 0.2 stored it. It is only read, into a ledger.
    pub shorter: Option<Window>,
}

/// A count that is forgotten at a set time.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Expiring {
    pub count: u64,
    pub until: u64,
}

/// Extra quota, which is spent before the key's own.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Grant {
    pub given: u64,
    pub spent: u64,
    pub from: u64,
    pub until: u64,
}

/// The [serials](crate::clock::serial) at which a shared key was last blocked, unblocked, granted and reset. They
/// keep a merge or a late admin action from undoing what came after it.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Order {
    pub blocked: u64,
    pub lifted: u64,
    pub granted: u64,
    pub reset: u64,
    pub until: u64,
}

impl Extras {
    /// Drops each part whose time is over.
    pub(super) fn expire(&mut self, now: u64) {
        if self.grant.until <= now {
            self.grant = Grant::default();
        }
        for expiring in [&mut self.pending, &mut self.blocks] {
            if expiring.until <= now || expiring.count == 0 {
                *expiring = Expiring::default();
            }
        }
        if self.order.until <= now {
            self.order = Order::default();
        }
        self.ledger.take_if(|ledger| {
            ledger.expire(now / 1_000);
            ledger.periods.is_empty()
        });
    }

    /// The time from which all parts can be forgotten; 0 if there are none.
    pub(super) fn idle_at(&self) -> u64 {
        let ledger =
            self.ledger.as_ref().map_or(0, |ledger| ledger.keep_until().saturating_mul(1_000));
        self.grant
            .until
            .max(self.pending.until)
            .max(self.blocks.until)
            .max(self.order.until)
            .max(ledger)
    }

    /// Keeps the order until at least `until`, and returns it to be changed. In memory nothing comes late.
    pub(super) fn order_until(&mut self, is_shared: bool, until: u64) -> &mut Order {
        self.order.until = if is_shared { self.order.until.max(until) } else { 0 };
        &mut self.order
    }

    /// Notes a request that has passed, and returns the part of its cost that the key's own quota pays.
    pub(super) fn take(&mut self, params: &Params, cost: u64, now: u64) -> u64 {
        if params.counts_responses {
            self.add_pending(cost, now);
        }
        self.grant.spend(cost)
    }

    pub(super) fn add_pending(&mut self, cost: u64, now: u64) {
        let count = self.pending.count.saturating_add(cost).min(MAX_COUNT);
        self.pending = Expiring { count, until: now.saturating_add(PENDING_FOR) };
    }

    pub(super) fn settle_pending(&mut self, cost: u64) {
        self.pending.count = self.pending.count.saturating_sub(cost);
    }

    /// Counts `count` more blocks, the last of which ends at `end`.
    pub(super) fn add_blocks(&mut self, count: u64, end: u64) {
        self.blocks = Expiring { count: self.blocks.count + count, until: end.saturating_add(DAY) };
    }
}

impl Grant {
    pub(super) fn left(&self) -> u64 {
        self.given.saturating_sub(self.spent)
    }

    pub(super) fn add(&mut self, amount: u64, now: u64, until: u64) {
        if self.until == 0 {
            self.from = now;
        }
        self.given = self.given.saturating_add(amount).min(MAX_COUNT);
        self.until = self.until.max(until);
    }

    /// Pays as much of `cost` as it can, and returns the rest.
    pub(super) fn spend(&mut self, cost: u64) -> u64 {
        let paid = self.left().min(cost);
        self.spent += paid;
        cost - paid
    }

    /// Takes back as much of a charge made `age` ago as it may have paid, and returns the rest.
    pub(super) fn refund(&mut self, cost: u64, age: u64, now: u64) -> u64 {
        let is_since = (now / 1_000).saturating_sub(age / 1_000) >= self.from / 1_000;
        let paid = if is_since { self.spent.min(cost) } else { 0 };
        self.spent -= paid;
        cost - paid
    }
}
