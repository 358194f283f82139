//! What a node remembers of a shared store's answers.
//!
//! It lets the node refuse a flood without asking the store, go on from the last count when the store fails, and
//! tell a store what it has lost. Each key has one answer, on the store's own clock.

mod cell;
mod entry;
mod keys;

pub(super) use self::{
    entry::{CacheEntry, Head, Prefetch, Time},
    keys::{Cache, OutboxView},
};
