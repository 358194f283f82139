//! Runs the `tower-quota` binary as a user would.

mod admin;
mod check;
mod explain;
mod formats;
mod live;
mod merging;
mod notes;
mod page;
mod replay;
mod suggest;
mod support;

/// The library's helpers for starting servers, of which these tests need a part.
#[allow(dead_code)]
#[path = "../../../tests/support"]
mod servers {
    pub mod postgres;
    pub mod process;
    pub mod redis;
}
