//! What a store gives its queue: the calls to its server, and their limits.

use std::{sync::Arc, time::Duration};

use super::{fault::Fault, job::Job};
use crate::error::Error;

/// The calls to one server. The queue times each of them, and drops one that has no answer after some
/// seconds. After any fault it makes a new connection.
pub(crate) trait Transport: Send + Sync + 'static {
    type Connection: Send + Sync;

    /// Whether a break in the calls means that data may have been lost.
    const HOLDS_DATA: bool = true;

    fn connect(&self) -> impl Future<Output = Result<Self::Connection, Fault>> + Send;

    /// Ends when the connection does. It is polled for as long as the connection is in use, so it may drive
    /// the socket.
    fn closed(&self, _connection: &Self::Connection) -> impl Future<Output = Fault> + Send {
        std::future::pending()
    }

    /// Runs one batch and finishes its jobs.
    ///
    /// After `Ok`, a job that is left unfinished did not run: the queue probes the server and sends it again.
    /// After `Err` it fails, as [`Job::set_may_have_run`] says.
    fn run(
        &self,
        connection: &Self::Connection,
        jobs: &mut Vec<Job>,
    ) -> impl Future<Output = Result<(), Fault>> + Send;

    /// Checks that the server works. This is what closes the breaker.
    fn probe(
        &self,
        connection: &Self::Connection,
    ) -> impl Future<Output = Result<(), Fault>> + Send;

    /// Notes that `node` is alive, and returns how many nodes are.
    fn heartbeat(
        &self,
        connection: &Self::Connection,
        node: &str,
    ) -> impl Future<Output = Result<Option<u32>, Fault>> + Send;
}

#[derive(Debug, Clone)]
pub(crate) struct Options {
    /// What the log calls the server, such as "Redis".
    pub product: &'static str,
    /// The server's address, for the log and the metrics.
    pub server: Arc<str>,
    /// The longest that a caller waits.
    pub deadline: Duration,
    /// The most jobs that wait to be sent.
    pub max_queue: usize,
    /// A batch takes no more jobs once it has this many charges.
    pub batch_size: usize,
    /// The most calls that are under way at once. More than one needs a pipeline: each call is written when it
    /// is first polled, and calls run and end in that order.
    pub max_batches: usize,
}

impl Options {
    pub(crate) const MAX_QUEUE: usize = 65_536;

    /// Checks the two options that users set.
    pub(crate) fn check(deadline: Duration, max_queue: usize) -> Result<(), Error> {
        if deadline.is_zero() || deadline.as_secs() > 3_600 {
            return Err(Error::setting("deadline", "it must be above 0 and at most an hour"));
        }
        if max_queue == 0 {
            return Err(Error::setting("max_queue", "it must be at least 1"));
        }
        Ok(())
    }
}
