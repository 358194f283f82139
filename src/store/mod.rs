//! The [`Store`] that a fleet shares, and the stores that come with this crate.

mod answer;
mod backend;
mod charge;
mod interface;
mod listing;
mod memory;
mod namespace;
mod open;
mod queue;
mod quorum;
#[cfg(feature = "redis")]
pub(crate) mod redis;
mod run;
mod status;

#[cfg(feature = "redis")]
pub use self::redis::*;
pub(crate) use self::{
    answer::Reply,
    charge::{Outcome, Progress, Receipt, Sender, Settling, Target},
    namespace::{COUNTING, Namespace},
    status::NodeCountWanted,
};
pub use self::{
    answer::{Answer, Answers, StoreError},
    backend::*,
    charge::{Charge, Charging},
    interface::Store,
    listing::{BlockPage, BlockQuery, Listing},
    memory::MemoryStore,
    open::*,
    quorum::*,
    status::StoreStatus,
};
