//! The pure steps: state and time in, decision out. No clocks, locks or I/O.
//!
//! Every limit is a [`Meter`](account::Meter) inside an [`Account`], and everything that can be done
//! to one is a [`Step`]. A step brings its [`Pace`], so the state outlives a change of quota. The
//! Lua under `store/redis/lua` has the same shape, file for file.

mod account;
pub(crate) mod adaptive;
mod breaker;
mod bucket;
mod gcra;
pub(crate) mod lease;
mod log;
mod pace;
mod slots;
mod state;
mod step;
mod window;

pub(crate) use self::{
    account::Account,
    bucket::{Bucket, TICKS_PER_NANO},
    gcra::Gcra,
    pace::{Kind, Pace},
    slots::Slots,
    state::State,
    step::{Action, Reading, Snapshot, Step, Ticket},
};
pub use self::{breaker::Breaker, pace::Algorithm};
