//! The algorithms: state and time in, a result out. No clocks, locks or I/O.
//!
//! A key's [`State`] is one algorithm's state inside a [`KeyState`], which adds blocks. Everything that can
//! be done to it is an [`Operation`]. An operation brings its own [`Params`], so the state outlives a change
//! of quota. The Lua under `store/redis/lua` has the same shape, file for file.

pub(crate) mod adaptive;
mod algorithm_state;
mod block_for;
mod breaker;
mod bucket;
mod calendar;
mod encoding;
mod extras;
mod gcra;
mod holders;
mod interned;
mod key_state;
pub(crate) mod lease;
mod ledger;
mod log;
mod merge;
mod metering;
mod operation;
mod params;
mod slots;
mod snapshot;
mod state;
mod window;
mod with_ledger;

pub(crate) use self::{
    algorithm_state::AlgorithmState,
    bucket::Bucket,
    calendar::{Anchor, Calendar, NotAnAnchor},
    key_state::KeyState,
    ledger::{AppliedQuota, CHARGED, Ledger, REFUNDED},
    metering::{MILLIONTHS, name_of},
    operation::{Action, Claim, Issued, OpResult, Operation, Past, Ticket},
    params::{DAY, Kind, Params, TICKS_PER_NANO},
    slots::Slots,
    snapshot::{Known, Snapshot},
    state::State,
    window::Window,
};
pub use self::{block_for::BlockFor, breaker::Breaker, params::Algorithm};
