//! What each algorithm provides. Times are nanoseconds.

use smallvec::SmallVec;

use super::{
    ledger::Period,
    operation::{PastCharge, Ticket},
    params::Params,
};

/// An algorithm's state with no absolute time in it. Each algorithm says what the numbers are.
pub(crate) type Usage = [u64; 3];

/// The time that has passed since a state was last written.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Elapsed {
    pub nanos: u64,
    pub now: u64,
    /// Whether usage that was counted under a longer period than the operation's must stay under it.
    pub keeps_longer: bool,
}

/// One algorithm's state for one key. The default is a key that has used nothing.
pub(crate) trait AlgorithmState: Default {
    /// Lets time pass, and moves over to `params` if the quota has changed.
    fn advance(&mut self, params: &Params, elapsed: Elapsed);

    /// The time until `need` is there; 0 if it is.
    fn wait(&self, params: &Params, need: u64, now: u64) -> u64;

    /// Spends `cost` for a request whose turn comes after `delay`. Returns its ticket's position.
    fn spend(&mut self, params: &Params, cost: u64, delay: u64, now: u64) -> u64;

    /// Gives back `cost`, which is all or part of what the ticket was charged, if that still counts.
    fn refund(&mut self, params: &Params, cost: u64, ticket: Ticket, now: u64);

    /// What is left, and the time until there is more.
    fn left(&self, params: &Params, now: u64) -> (u64, u64);

    /// The time until this state is as good as a new one.
    fn busy_for(&self, params: &Params, now: u64) -> u64;

    /// The time until the whole quota is there, or 0 if nobody can know.
    fn full_in(&self, _params: &Params, _now: u64) -> u64 {
        0
    }

    /// The time since the last charge, if the state was last written `idle` ago.
    fn since_last_charge(&self, idle: u64) -> u64 {
        idle
    }

    /// Adds as much of a past charge as would still count.
    fn backdate(&mut self, _params: &Params, _charge: PastCharge, _now: u64) {}

    /// Refunds a charge that has no ticket.
    fn uncharge(&mut self, _params: &Params, _charge: PastCharge, _now: u64) {}

    /// Adds up to `most` of `charges`, the newer first.
    fn backdate_up_to(&mut self, _: &Params, _charges: [PastCharge; 2], _most: u64, _now: u64) {}

    /// Raises the usage to what `charges` alone would leave, and returns whether it was lower.
    fn raise(&mut self, _params: &Params, _charges: [PastCharge; 2], _now: u64) -> bool {
        false
    }

    /// The cost that still counts once `elapsed` has passed since the last write.
    fn counted_after(&self, _elapsed: u64) -> u64 {
        0
    }

    /// A ledger's periods for this state, which was last written at `stamp`, each with its count.
    fn periods(&self, params: &Params, stamp: u64, now: u64) -> SmallVec<[(Period, u64); 2]> {
        let period = Period::new(params.kind, params.width(), params.window_at(now / 1_000));
        let count = self.counted_after(now.saturating_sub(stamp));
        (stamp / 1_000 >= period.start).then_some((period, count)).into_iter().collect()
    }

    /// Whether the state counts in another period than `params` would, so that only a ledger can hold both.
    fn has_other_period(&self, _params: &Params, _now: u64) -> bool {
        false
    }

    /// When a grant that is made now ends.
    fn end_of_period(&self, params: &Params, now: u64) -> u64 {
        now.saturating_add(params.period)
    }

    fn usage(&self, _params: &Params, _now: u64) -> Usage {
        Usage::default()
    }

    /// The state that has this usage under a period of this many nanoseconds.
    fn from_usage(_period: u64, _usage: Usage, _now: u64) -> Self {
        Self::default()
    }

    /// Past charges that would give a new key this usage, the older first.
    fn as_charges(_period: u64, _usage: Usage) -> [PastCharge; 2] {
        Default::default()
    }

    fn reset(&mut self, params: &Params, now: u64) {
        *self = Self::default();
        self.advance(params, Elapsed { nanos: 0, now, keeps_longer: false });
    }

    /// How warm a bucket with a warm-up is, from 0 to 1.
    fn warmth(&self, _params: &Params) -> f64 {
        1.0
    }

    /// Takes up to `want` tokens, in whole `unit`s, for use within `life`, and returns how many.
    fn lease(&mut self, _params: &Params, _want: u64, _unit: u64, _life: u64) -> u64 {
        0
    }

    /// Restarts the TTL of a shared slot, and returns whether its holder has it. With `put_back`, a holder
    /// that has lost its slot gets it again if there is room.
    fn renew(&mut self, _params: &Params, _ticket: Ticket, _put_back: bool) -> bool {
        true
    }

    /// Notes how a request ended, and returns whether that opened a breaker.
    fn report(&mut self, _params: &Params, _ticket: Ticket, _failed: bool) -> bool {
        false
    }
}
