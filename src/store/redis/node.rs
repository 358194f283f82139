//! One Redis server: its queue, and the client that the queue's worker calls.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use futures_util::future::select;
use parking_lot::Mutex;
use redis::{Pipeline, Value};

use super::{
    batch::{Batcher, Redirect},
    codec::layout,
    connection::Connection,
    errors,
    sharding::Sharding,
    side::SideClient,
    url::Endpoint,
};
use crate::store::{
    queue::{Fault, Job, Queue, RuntimeBinding, Transport},
    status::StoreStatus,
};

const HEARTBEAT: &str = concat!(include_str!("lua/clock.lua"), include_str!("lua/nodes.lua"));
/// The hash tag of the probe and the heartbeats, where one server holds all keys.
const FIRST_TAG: &str = "s0";

/// What all servers of one store share.
#[derive(Clone)]
pub(super) struct Context {
    pub batcher: Arc<Batcher>,
    pub status: StoreStatus,
    pub binding: Arc<RuntimeBinding>,
}

pub(super) struct Node {
    pub queue: Queue,
    pub side: SideClient,
    /// A hash tag that this server holds, for its probes and heartbeats. `None` while it holds no keys.
    pub tag: Arc<Mutex<Option<String>>>,
}

impl Node {
    /// The server that holds all keys.
    pub(super) fn single(context: &Context, endpoint: Endpoint) -> Self {
        Self::new(context, endpoint, Some(FIRST_TAG.into()), drop)
    }

    pub(super) fn new(
        context: &Context,
        endpoint: Endpoint,
        tag: Option<String>,
        on_redirect: impl Fn(Redirect) + Send + Sync + 'static,
    ) -> Self {
        let Context { batcher, status, binding } = context.clone();
        let tag = Arc::new(Mutex::new(tag));
        let options = batcher.settings.queue_options(&endpoint.address);
        let on_redirect = Box::new(on_redirect);
        let client = NodeClient {
            batcher,
            endpoint: endpoint.clone(),
            tag: tag.clone(),
            on_redirect,
            refused: false.into(),
            node: status.node().into(),
        };
        let queue = Queue::new(client, options, status, binding);
        Self { queue, side: SideClient::new(endpoint), tag }
    }
}

struct NodeClient {
    node: String,
    batcher: Arc<Batcher>,
    endpoint: Endpoint,
    tag: Arc<Mutex<Option<String>>>,
    on_redirect: Box<dyn Fn(Redirect) + Send + Sync>,
    /// Whether the server refused the latest batch.
    refused: AtomicBool,
}

impl NodeClient {
    /// Whether `reply` says that only its own key's hash slot is on the move.
    fn is_redirect(&self, reply: &Value) -> bool {
        matches!(reply, Value::ServerError(error) if errors::is_redirect(error))
            && self.batcher.settings.url.is_cluster()
    }
}

impl Transport for NodeClient {
    type Connection = Connection;

    async fn connect(&self) -> Result<Connection, Fault> {
        let connection = Connection::open(&self.batcher.settings, &self.endpoint).await?;
        // A server that allows EVAL and refuses EVALSHA would otherwise seem to be back on each connection.
        if self.refused.load(Relaxed) {
            connection.has_script.store(true, Relaxed);
        }
        Ok(connection)
    }

    async fn closed(&self, connection: &Connection) -> Fault {
        let Some(provider) = &self.batcher.settings.credentials else {
            return connection.closed().await;
        };
        select(pin!(connection.closed()), pin!(connection.renew_login(provider)))
            .await
            .factor_first()
            .0
    }

    async fn run(&self, connection: &Connection, jobs: &mut Vec<Job>) -> Result<(), Fault> {
        let result = self.batcher.run(connection, jobs, &self.on_redirect).await;
        self.refused.store(matches!(result, Err(Fault::Reply(_))), Relaxed);
        result
    }

    /// The `SET` fails where Redis would refuse a charge.
    async fn probe(&self, connection: &Connection) -> Result<(), Fault> {
        let Batcher { settings, sharding, .. } = &*self.batcher;
        let Some(tag) = self.tag.lock().clone() else { return Ok(()) };
        let (key, is_learning) =
            (layout::probe(&settings.prefix, &tag, &self.node), !sharding.is_known());
        let mut pipeline = Pipeline::new();
        pipeline.cmd("SET").arg(&key).arg("").arg("EX").arg(60);
        if is_learning {
            Sharding::add_questions(&mut pipeline, &settings.prefix, &key);
        }
        pipeline.cmd("DEL").arg(&key);
        let mut replies = connection.pipeline(&pipeline).await?;
        replies.pop();
        let mut replies = replies.into_iter();
        match replies.next().ok_or_else(errors::unexpected_reply)? {
            set if self.is_redirect(&set) => return Ok(()),
            set => errors::parse::<()>(set)?,
        }
        if is_learning { sharding.learn(replies.collect()) } else { Ok(()) }
    }

    async fn heartbeat(&self, connection: &Connection, node: &str) -> Result<Option<u32>, Fault> {
        let Some(tag) = self.tag.lock().clone() else { return Ok(None) };
        let key = layout::nodes(&self.batcher.settings.prefix, &tag);
        match connection
            .command(redis::cmd("EVAL").arg(HEARTBEAT).arg(1).arg(key).arg(node))
            .await?
        {
            reply if self.is_redirect(&reply) => Ok(None),
            Value::ServerError(error) if errors::mentions(&error, "WRONGTYPE") => {
                Err(Fault::ForeignValue)
            }
            reply => errors::parse(reply).map(Some),
        }
    }
}
