//! A second connection to a server, made when it is needed, for reads that must not hold up charges.

use std::time::Duration;

use parking_lot::Mutex;
use redis::{Cmd, Pipeline, Value};

use super::{connection::Connection, errors, settings::Settings, url::Endpoint};
use crate::{clock::timeout_unless_paused, store::queue::Fault};

/// The least time allowed for an answer, connecting included.
const MIN_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) struct SideClient {
    pub endpoint: Endpoint,
    idle: Mutex<Option<Connection>>,
}

impl SideClient {
    pub(super) fn new(endpoint: Endpoint) -> Self {
        Self { endpoint, idle: Mutex::default() }
    }

    /// Runs `command` on a server that holds data.
    pub(super) async fn query(&self, settings: &Settings, command: Cmd) -> Result<Value, Fault> {
        let mut replies = self.pipeline(settings, Pipeline::new().add_command(command)).await?;
        replies.pop().ok_or_else(errors::unexpected_reply)
    }

    /// Runs `pipeline` on a server that holds data.
    pub(super) async fn pipeline(
        &self,
        settings: &Settings,
        pipeline: &Pipeline,
    ) -> Result<Vec<Value>, Fault> {
        // Connecting is a future of some kilobytes, which each caller's future would hold several times.
        self.run(Box::pin(Connection::open(settings, &self.endpoint)), settings, pipeline).await
    }

    /// Runs `pipeline` on the idle connection, or else on the one that `open` makes.
    pub(super) async fn run(
        &self,
        open: impl Future<Output = Result<Connection, Fault>>,
        settings: &Settings,
        pipeline: &Pipeline,
    ) -> Result<Vec<Value>, Fault> {
        let run = async |connection: Connection| {
            let replies = connection.driving(connection.pipeline(pipeline)).await?;
            // An error may be that of a login which has expired.
            if !matches!(replies.last(), Some(Value::ServerError(_))) {
                *self.idle.lock() = Some(connection);
            }
            Ok(replies)
        };
        let (idle, patience) = (self.idle.lock().take(), settings.deadline.max(MIN_TIMEOUT));
        let replies = async {
            // The server may have closed the idle connection meanwhile.
            if let Some(connection) = idle
                && let Ok(replies) = run(connection).await
            {
                return Ok(replies);
            }
            run(open.await?).await
        };
        timeout_unless_paused(patience, replies).await.unwrap_or(Err(Fault::Timeout(patience)))
    }
}
