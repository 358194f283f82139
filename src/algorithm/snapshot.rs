//! A key's state as a store reports it, and as a node offers it back.

use super::{
    algorithm_state::{AlgorithmState, Usage},
    bucket::Bucket,
    calendar::Calendar,
    ledger::Ledger,
    log::Log,
    operation::PastCharge,
    params::{Kind, Params},
    window::Window,
};

/// A key's state at one moment of the store's clock. Durations are nanoseconds from then.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Snapshot {
    /// The moment, and the width of the period that the operation had, in microseconds.
    pub at: u64,
    pub width: u64,
    pub usage: Usage,
    pub blocked_for: u64,
    /// What is left of a grant, and the time until that ends.
    pub grant: u64,
    pub grant_for: u64,
    pub pending: u64,
    /// The count of recent blocks.
    pub blocks: u64,
    /// The [serial](crate::clock::serial) at which a block was last lifted, or 0.
    pub lifted: u64,
    /// The serial at which a node received this.
    pub seen: u64,
    pub ledger: Option<Box<Ledger>>,
}

/// What a merge brings to a key: a snapshot, with its usage in terms that any algorithm can take.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Known {
    pub snapshot: Snapshot,
    /// Charges that would give a new key that usage, the older first. Their ages are as of the snapshot.
    pub charges: [PastCharge; 2],
    /// Whether it was counted under another algorithm.
    pub is_import: bool,
}

impl Known {
    /// The same, for a state whose clock is this many nanoseconds behind the time since the epoch.
    pub(crate) fn for_clock(mut self, behind: u64) -> Self {
        let by = -(behind as i64 / 1_000);
        self.snapshot.at = self.snapshot.at.saturating_add_signed(by);
        self.snapshot.ledger.iter_mut().for_each(|ledger| ledger.shift(by));
        self
    }
}

impl Snapshot {
    /// All of it but the ledger.
    pub(crate) fn numbers(&mut self) -> [&mut u64; 12] {
        let [first, second, third] = &mut self.usage;
        [
            &mut self.at,
            &mut self.width,
            first,
            second,
            third,
            &mut self.blocked_for,
            &mut self.grant,
            &mut self.grant_for,
            &mut self.pending,
            &mut self.blocks,
            &mut self.lifted,
            &mut self.seen,
        ]
    }

    /// The moment in nanoseconds. A store may report any number, so it is bounded.
    pub(crate) fn nanos(&self) -> u64 {
        self.at.min(1 << 52) * 1_000
    }

    /// The params of `rule` under which this state ages as it did in the store.
    pub(crate) fn params(&self, rule: Params) -> Params {
        let keeps_interval = rule.kind.is_bucket() && rule.warm_up == 0 && self.usage[1] > 0;
        Params {
            interval: if keeps_interval { self.usage[1] } else { rule.interval },
            period: self.width.max(1).saturating_mul(1_000),
            calendar: Calendar::default(),
            keeps_ledger: false,
            ..rule
        }
    }

    pub(crate) fn into_known(self, kind: Kind) -> Known {
        let as_charges = match kind {
            Kind::Token | Kind::Leaky => Bucket::as_charges,
            Kind::Fixed | Kind::Sliding => Window::as_charges,
            Kind::Log => Log::as_charges,
            Kind::Slots | Kind::Breaker => |_, _| Default::default(),
        };
        Known {
            charges: as_charges(self.width.saturating_mul(1_000), self.usage),
            snapshot: self,
            is_import: false,
        }
    }
}
