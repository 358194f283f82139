//! Governor's GCRA step, which decides whether a bucket has room.
//!
//! A bucket's debt is GCRA's theoretical arrival time seen from now. So governor's clock always reads
//! zero, and its "nanoseconds" can be ticks.

use std::{num::NonZeroU32, sync::LazyLock};

use governor::{RateLimiter, middleware::NoOpMiddleware, nanos::Nanos, state::StateStore};

use super::params::TICKS_PER_NANO;

/// It keeps no state, and whether the last token of a burst is there depends on no rate. So one serves all buckets.
static GOVERNOR: LazyLock<RateLimiter<u64, Debt, Zero, NoOpMiddleware<Nanos>>> =
    LazyLock::new(|| RateLimiter::new(governor::Quota::per_second(NonZeroU32::MIN), Debt, Zero));

/// The nanoseconds until a bucket with this `debt` holds `need`. `interval` is the ticks between two tokens.
#[inline(always)]
pub(super) fn wait(debt: u64, need: u64, interval: u64, burst: u64) -> u64 {
    // Governor counts tokens in 32 bits. So it is asked about the last token of `need` alone, and the
    // rest of the burst is taken off the debt.
    let spare = interval.saturating_mul(burst.max(1).saturating_sub(need));
    match GOVERNOR.check_key(&debt.saturating_sub(spare)) {
        Ok(()) => 0,
        Err(not_until) => not_until.earliest_possible().as_u64().div_ceil(TICKS_PER_NANO),
    }
}

/// Governor's view of a bucket. The key is the debt. Governor's new value is dropped, since the bucket may
/// be charged later, or by another amount than was checked.
#[derive(Debug)]
struct Debt;

impl StateStore for Debt {
    type Key = u64;

    #[inline(always)]
    fn measure_and_replace<T, F, E>(&self, debt: &u64, step: F) -> Result<T, E>
    where
        F: Fn(Option<Nanos>) -> Result<(T, Nanos), E>,
    {
        step(Some(Nanos::from(*debt))).map(|(outcome, _)| outcome)
    }
}

#[derive(Debug)]
struct Zero;

impl governor::clock::Clock for Zero {
    type Instant = Nanos;

    #[inline(always)]
    fn now(&self) -> Nanos {
        Nanos::default()
    }
}
