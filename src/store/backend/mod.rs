//! A shared store in any database that can compare and swap.
//!
//! The store's queue hands a batch of jobs to `transport`, which reads their keys through the [`Backend`],
//! has `batch` run the algorithms, and writes the results back. `layout` says what keys and values look like.

mod batch;
pub mod conformance;
mod contract;
mod heartbeat;
mod layout;
mod listing;
#[cfg(feature = "postgres")]
mod postgres;
mod purge;
#[cfg(feature = "sqlite")]
mod sqlite;
mod store;
mod transport;

#[cfg(feature = "postgres")]
pub use self::postgres::*;
#[cfg(feature = "sqlite")]
pub use self::sqlite::*;
pub use self::{
    contract::{Backend, BackendError, Change, Record, Records},
    store::{BackendStore, BackendStoreBuilder},
};
