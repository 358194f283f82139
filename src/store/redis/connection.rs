//! A connection to one server that is made when needed, and never written to once it is known closed.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use redis::{
    AsyncConnectionConfig, Cmd, ConnectionInfo, FromRedisValue, PushInfo, PushKind, RedisError,
    aio::MultiplexedConnection,
};
use tokio::sync::Mutex;

use super::{deadline::within, settings::Settings};

/// The least time allowed for connecting, which may take several round trips. No caller waits for it
/// past the deadline.
const CONNECT: Duration = Duration::from_secs(1);

/// Why a call to Redis failed.
#[derive(Debug, thiserror::Error)]
pub(super) enum Fault {
    #[error("no answer within {0:?}")]
    Timeout(Duration),
    #[error("cannot connect: {0}")]
    Connect(RedisError),
    #[error("the server refused the connection's set-up: {0}")]
    Login(String),
    /// The call may have run.
    #[error("the connection was lost: {0}")]
    Dropped(RedisError),
    #[error("{0}")]
    Reply(String),
    #[error("the server is part of a cluster, so use a redis+cluster:// URL")]
    Redirect,
    #[error("the key holds another type (WRONGTYPE)")]
    Foreign,
}

impl Fault {
    pub(super) const KINDS: [&str; 4] = ["timeout", "connect", "dropped", "reply"];

    pub(super) fn kind(&self) -> usize {
        match self {
            Self::Timeout(_) => 0,
            Self::Connect(_) | Self::Login(_) => 1,
            Self::Dropped(_) => 2,
            Self::Reply(_) | Self::Redirect | Self::Foreign => 3,
        }
    }

    /// An error that Redis sent.
    pub(super) fn reply(error: &RedisError) -> Self {
        match error.code() {
            Some("MOVED" | "ASK" | "TRYAGAIN" | "CROSSSLOT") => Self::Redirect,
            // Before Redis 7, a script's error has the code ERR.
            _ if error.to_string().contains("WRONGTYPE") => Self::Foreign,
            _ => Self::Reply(explain(error)),
        }
    }

    fn connect(error: RedisError) -> Self {
        if error.is_io_error() { Self::Connect(error) } else { Self::Login(explain(&error)) }
    }
}

/// The error's text, with the fix where there is a usual one.
fn explain(error: &RedisError) -> String {
    let text = error.to_string();
    // Redis quotes the arguments of a command that it does not know, and HELLO's hold the password.
    let text = text.split(", with args").next().unwrap_or_default();
    // By text, since before Redis 7 a script's error has the code ERR.
    let fixes = [
        ("NOAUTH", "; put the password in the URL"),
        ("OOM", "; raise Redis's maxmemory"),
        ("read only replica", "; give the primary's address, or use a redis+sentinel:// URL"),
    ];
    let fix = fixes.iter().find(|(sign, _)| text.contains(sign)).map_or("", |(_, fix)| fix);
    format!("{text}{fix}")
}

impl From<RedisError> for Fault {
    fn from(error: RedisError) -> Self {
        if error.code().is_some() { Self::reply(&error) } else { Self::Dropped(error) }
    }
}

#[derive(Debug, Clone)]
pub(super) struct Open {
    pub redis: MultiplexedConnection,
    closed: Arc<AtomicBool>,
}

impl Open {
    /// Makes the next call use a new connection.
    pub(super) fn discard(&self) {
        self.closed.store(true, Relaxed);
    }
}

pub(super) struct Connection {
    pub info: ConnectionInfo,
    open: parking_lot::Mutex<Option<Open>>,
    connecting: Mutex<()>,
}

impl Connection {
    pub(super) fn new(info: ConnectionInfo) -> Self {
        Self { info, open: Default::default(), connecting: Mutex::default() }
    }

    pub(super) fn current(&self) -> Option<Open> {
        let mut open = self.open.lock();
        open.take_if(|open| open.closed.load(Relaxed));
        open.clone()
    }

    pub(super) async fn open(&self, settings: &Settings) -> Result<Open, Fault> {
        let _alone = self.connecting.lock().await;
        if let Some(open) = self.current() {
            return Ok(open);
        }
        let closed = Arc::new(AtomicBool::new(false));
        let flag = closed.clone();
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None)
            .set_push_sender(move |push: PushInfo| {
                flag.fetch_or(push.kind == PushKind::Disconnection, Relaxed);
                Ok::<_, ()>(())
            });
        let client = settings.client(self.info.clone()).map_err(Fault::connect)?;
        let redis = client.get_multiplexed_async_connection_with_config(&config);
        let redis = within(settings.deadline.max(CONNECT), redis).await?;
        let open = Open { redis: redis.map_err(Fault::connect)?, closed };
        Ok(self.open.lock().insert(open).clone())
    }

    /// Runs one command that is safe to repeat.
    pub(super) async fn query<T: FromRedisValue>(
        &self,
        settings: &Settings,
        command: &Cmd,
        deadline: Duration,
    ) -> Result<T, Fault> {
        let mut open = self.open(settings).await?;
        let reply = within(deadline, command.query_async(&mut open.redis)).await;
        reply.and_then(|reply| Ok(reply?)).inspect_err(|fault| {
            if !matches!(fault, Fault::Redirect | Fault::Foreign) {
                open.discard();
            }
        })
    }
}
