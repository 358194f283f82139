//! The [`Store`] that is made from a [`Backend`], and its options.

use std::{fmt, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;

use super::{
    contract::Backend, layout::Layout, listing, purge::Purger, transport::BackendTransport,
};
use crate::{
    clock::ManualClock,
    error::Error,
    store::{
        answer::StoreError,
        charge::{Charge, Charging},
        interface::Store,
        listing::{BlockQuery, Listing},
        queue::{Options, Queue, RuntimeBinding, Task},
        status::StoreStatus,
    },
};

/// The most charges in one read and write. Each may name five keys.
const BATCH_SIZE: usize = 1_000;
const MAX_PREFIX: usize = 64;

/// A [`Store`] that runs this crate's algorithms on the bytes in a [`Backend`].
///
/// Requests that arrive while one batch is under way go together in the next, and each key is read and
/// written once however many of them name it. Its tasks run on the Tokio runtime that it is made or first
/// used in, and end with its last clone.
pub struct BackendStore<B>(Arc<Parts<B>>);

struct Parts<B> {
    backend: Arc<B>,
    layout: Layout,
    queue: Queue,
    status: StoreStatus,
    _purge: Arc<Task>,
}

impl<B: Backend> BackendStore<B> {
    /// A store on `backend` with the default options. It does not wait for the database.
    pub fn new(backend: B) -> Self {
        Self::builder(backend).start()
    }

    /// Starts on a store with other options.
    pub fn builder(backend: B) -> BackendStoreBuilder<B> {
        BackendStoreBuilder {
            backend,
            layout: Layout { prefix: "tq".into(), clock: None },
            deadline: B::DEADLINE,
            max_queue: Options::MAX_QUEUE,
        }
    }
}

impl<B: Backend> Store for BackendStore<B> {
    fn charge(&self, charges: Vec<Charge>) -> Charging {
        self.0.queue.charge(charges)
    }

    fn settle(&self, charge: Charge) {
        self.0.queue.settle(charge);
    }

    fn nodes(&self) -> u32 {
        self.0.status.nodes_on_demand()
    }

    fn status(&self) -> Option<StoreStatus> {
        Some(self.0.status.clone())
    }

    fn blocked(&self, query: BlockQuery) -> Listing {
        let parts = self.0.clone();
        Box::pin(async move { listing::page(&*parts.backend, &parts.layout, query).await })
    }

    fn flush(&self) -> BoxFuture<'_, Result<(), StoreError>> {
        Box::pin(async {
            self.0.backend.flush().await.map_err(|error| {
                let (server, cause) = (self.0.backend.location(), error.cause());
                tracing::warn!(server, %cause, "cannot flush {}", B::PRODUCT);
                StoreError::Unavailable
            })
        })
    }
}

impl<B> Clone for BackendStore<B> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<B> fmt::Debug for BackendStore<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("BackendStore").field(&self.0.status.place()).finish()
    }
}

/// Sets up a [`BackendStore`].
#[derive(Debug)]
#[must_use]
pub struct BackendStoreBuilder<B> {
    backend: B,
    layout: Layout,
    deadline: Duration,
    max_queue: usize,
}

impl<B: Backend> BackendStoreBuilder<B> {
    /// Sets what every key starts with; `tq` by default. Stores with one prefix are one fleet.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.layout.prefix = prefix.into();
        self
    }

    /// Sets the longest that a request waits for the database; [`Backend::DEADLINE`] by default.
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// Sets how many requests may wait for the database; 65,536 by default. The rest get their rule's
    /// `on_store_error` policy.
    pub fn max_queue(self, max_queue: usize) -> Self {
        Self { max_queue, ..self }
    }

    /// Counts by this clock in place of the database's own, for tests. Keys then live an hour longer.
    pub fn clock(mut self, clock: ManualClock) -> Self {
        self.layout.clock = Some(clock);
        self
    }

    /// Makes the store. It does not wait for the database.
    ///
    /// # Errors
    /// If an option cannot work.
    pub fn open(self) -> Result<BackendStore<B>, Error> {
        Options::check(self.deadline, self.max_queue)?;
        let prefix = &self.layout.prefix;
        if prefix.len() > MAX_PREFIX || !prefix.bytes().all(|byte| byte.is_ascii_graphic()) {
            let problem = "it must be at most 64 printable ASCII characters, with no spaces";
            return Err(Error::setting("prefix", problem));
        }
        Ok(self.start())
    }

    fn start(self) -> BackendStore<B> {
        let Self { backend, layout, deadline, max_queue } = self;
        let (server, backend, binding) =
            (backend.location(), Arc::new(backend), RuntimeBinding::new());
        let status = StoreStatus::new(format!("{server}, prefix {:?}", layout.prefix));
        let purger = Arc::new(Purger::default());
        let transport = BackendTransport {
            backend: backend.clone(),
            layout: layout.clone(),
            purger: purger.clone(),
            status: status.clone(),
            max_backoff: deadline / 4,
            reconnections: backend.reconnections().into(),
        };
        let options = Options {
            product: B::PRODUCT,
            server: server.into(),
            deadline,
            max_queue,
            batch_size: BATCH_SIZE,
            // Two batches of one node would conflict with each other, and could swap a key's charges.
            max_batches: 1,
        };
        let queue = Queue::new(transport, options, status.clone(), binding.clone());
        let purged = backend.clone();
        let _purge = binding.spawn(move || purger.clone().run(purged.clone()));
        BackendStore(Arc::new(Parts { backend, layout, queue, status, _purge }))
    }
}
