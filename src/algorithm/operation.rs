//! What can be asked of a key's state, and what it answers. Durations are nanoseconds.

use super::params::{Kind, Params};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Operation {
    pub params: Params,
    pub action: Action,
    /// What is spent or given back.
    pub cost: u64,
    /// What must be there for a request to pass: the cost, and any reserve on top.
    pub need: u64,
    /// How long the caller would wait for a turn. A caller who would wait starts no block.
    pub max_wait: u64,
}

impl Operation {
    #[inline]
    pub(crate) fn new(params: Params, action: Action, cost: u64) -> Self {
        Self { params, action, cost, need: cost, max_wait: 0 }
    }

    #[inline]
    pub(crate) fn with(self, action: Action) -> Self {
        Self { action, ..self }
    }

    /// Whether a bucket or a log keeps usage that was counted under a longer period. Only a request moves a key to
    /// a shorter period, and a log moves only if the rule no longer has the longer one.
    #[inline]
    pub(crate) fn keeps_longer_period(&self) -> bool {
        match (self.action, self.params.kind) {
            (Action::Take, Kind::Log) => self.params.several_periods,
            (Action::Take | Action::Probe | Action::Peek | Action::Lease(_), kind) => {
                !kind.is_bucket()
            }
            _ => true,
        }
    }

    /// The operations that make the charge of `ticket` end at `kept`, which may be more than its cost.
    pub(crate) fn settlements(self, ticket: Ticket, kept: u64) -> impl Iterator<Item = Self> {
        let Self { params, cost, .. } = self;
        let confirmed = if params.counts_responses { kept.min(cost) } else { 0 };
        let all = [
            (Action::Refund(ticket), cost.saturating_sub(kept)),
            (Action::Confirm, confirmed),
            (Action::Backdate(ticket.past(0)), kept.saturating_sub(cost)),
        ];
        let needed = all.into_iter().filter(|&(_, cost)| cost > 0);
        needed.map(move |(action, cost)| Self::new(params, action, cost))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Action {
    /// Spends the cost if it is there. A refusal starts the rule's block.
    Take,
    /// Refuses as `Take` would, but spends nothing.
    Probe,
    /// Changes nothing.
    Peek,
    /// Spends the cost as `Take` would, even if that leaves a debt.
    Force,
    /// Spends the cost as if in the past, even into debt. Only what would still count is added.
    Backdate(Past),
    /// Gives back the cost, which is all or part of what the ticket was charged; or frees its slot.
    Refund(Ticket),
    /// Gives back a cost that was charged in the past and has no ticket of this store's.
    Uncharge(Past),
    /// Says that the cost stays charged, so that it is no longer pending.
    Confirm,
    /// Forgets the key's usage, block, earlier blocks and grant. Slots stay held.
    Reset(Issued),
    /// Refuses the key for at least this long. The cost, 0 or 1, is added to the count of its blocks.
    Block(u64, Issued),
    /// Ends a block and keeps the usage.
    Unblock(Issued),
    /// Adds the cost to the key's quota until its period ends.
    Grant,
    /// Only takes in what a node [knows](super::Known) of the key, which comes beside the operation.
    Merge,
    /// Takes up to the cost from a bucket, in multiples of the need, to be spent within this time.
    Lease(u64),
    /// Restarts the TTL of the ticket's slot. It is refused if the slot is lost.
    Renew(Ticket),
    /// The same, but a lost slot is put back under its fencing number if there is room.
    Hold(Ticket),
    /// Tells a breaker whether the ticket's request failed.
    Report(Ticket, bool),
    /// Marks a threshold as told, if the cost is used without what is pending. It is allowed only the first time.
    Notify(Claim),
}

/// One threshold of one of a [`Ledger`](super::Ledger)'s periods.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Claim {
    /// The period's width and end, in microseconds.
    pub width: u64,
    pub end: u64,
    /// Millionths of the limit.
    pub share: u64,
}

/// What a charge is settled by. Only the store that made it can read it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Ticket {
    /// The store's time in microseconds.
    pub at: u64,
    /// Where the charge went: a place in a bucket's queue, a window, a log entry or a fencing number.
    pub position: u64,
    /// The [`Ledger`](super::Ledger)'s lineage that counted it; 0 if the key has no ledger.
    pub lineage: u64,
}

impl Ticket {
    pub(crate) fn age(self, now: u64) -> u64 {
        (now / 1_000).saturating_sub(self.at) * 1_000
    }

    pub(crate) fn past(self, age: u64) -> Past {
        Past { age, at: self.at, lineage: self.lineage }
    }
}

/// When a cost was incurred.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Past {
    /// How long ago, which is what an algorithm goes by.
    pub age: u64,
    /// The store's time in microseconds, which decides a ledger's period. If it is 0, the age does.
    pub at: u64,
    /// A [serial](crate::clock::serial) from that time, or 0. What came before a reset does not count.
    pub lineage: u64,
}

/// When a reset, a block or its end was asked for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Issued {
    pub serial: u64,
    /// Whether it has waited for the store. It then leaves alone what others have done since.
    pub is_late: bool,
}

impl Issued {
    pub(crate) fn now() -> Self {
        Self { serial: crate::clock::serial(), is_late: false }
    }

    /// Whether it overrules what was done at `serial`.
    pub(super) fn follows(self, serial: u64) -> bool {
        !self.is_late || self.serial >= serial
    }

    /// Its place after what was done at `serial`, which a node whose clock is behind must still get.
    pub(super) fn after(self, serial: u64) -> u64 {
        if self.is_late { self.serial } else { self.serial.max(serial + 1) }
    }
}

/// A cost, and how long ago it was charged.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct PastCharge {
    pub cost: u64,
    pub age: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct OpResult {
    pub allowed: bool,
    pub blocked: bool,
    /// Whether it was this refusal that started the block.
    pub block_started: bool,
    /// Whether a merge added anything, and whether that proves that the store had lost it.
    pub raised: bool,
    pub proves_loss: bool,
    /// The tokens that a lease got, or 1 for a report that opened a breaker.
    pub granted: u64,
    pub remaining: u64,
    /// How warm a bucket with a warm-up is, in percent.
    pub warmth: u8,
    /// If allowed, the time until the caller's turn. If not, the time until it would pass.
    pub wait: u64,
    /// The time until there is more than `remaining`.
    pub next: u64,
    /// The time until the whole quota is there; 0 for slots.
    pub full_in: u64,
    pub ticket: Ticket,
}

impl OpResult {
    pub(crate) fn refused(wait: u64) -> Self {
        Self { wait, next: wait, full_in: wait, ..Self::default() }
    }
}
