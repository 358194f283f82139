//! The way from [`Store::charge`](super::Store::charge) to one server and back, for any kind of server.
//!
//! A [`Queue`] turns charges into a [`Job`] and hands it to its worker task. The worker keeps jobs in a
//! backlog that is fair between clients, gives them to a [`Transport`] in batches, times out their callers,
//! opens and closes the server's breaker, and reports each interruption. All time here is
//! Tokio's, so tests can pause it.

mod backlog;
mod fault;
mod handle;
mod health;
mod job;
mod runtime;
mod session;
mod shared;
mod stopwatch;
#[cfg(test)]
mod tests;
mod transport;
mod waitlist;
mod waker;
mod window;
mod worker;

pub(crate) use self::{
    fault::Fault,
    handle::Queue,
    job::Job,
    runtime::{RuntimeBinding, Task},
    transport::{Options, Transport},
};
