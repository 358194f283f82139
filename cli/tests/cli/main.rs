//! Runs the `tower-quota` binary as a user would.

mod admin;
mod check;
mod explain;
mod formats;
mod live;
mod merging;
mod notes;
mod page;
// Only Linux has all of 127.0.0.0/8 on its loopback interface, for the clients to come from.
#[cfg(target_os = "linux")]
mod proxies;
mod replay;
mod suggest;
mod support;
mod usage;

/// The library's helpers for starting servers, of which these tests need a part.
#[allow(dead_code)]
#[path = "../../../tests/support"]
mod servers {
    pub mod postgres;
    pub mod process;
    pub mod redis;
}
