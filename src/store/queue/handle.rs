//! The store's end of a queue.

use std::{
    pin::Pin,
    sync::{Arc, Once},
    task::{Context, Poll},
    time::Duration,
};

use futures_util::future::BoxFuture;
use tokio::{runtime::Handle, task::coop::unconstrained, time::sleep};

use super::{
    job::{Caller, Job},
    runtime::{RuntimeBinding, Task},
    shared::Shared,
    stopwatch::SLICES,
    transport::{Options, Transport},
    worker::batch_worker,
};
use crate::store::{
    answer::{Answers, StoreError},
    charge::{Charge, Charging},
    status::StoreStatus,
};

/// The most charges that are decided together. Lua in Redis can unpack under 8,000 keys.
const MAX_TOGETHER: usize = 4_096;

/// The queue to one server. Its worker ends when this is dropped.
pub(crate) struct Queue {
    shared: Arc<Shared>,
    binding: Arc<RuntimeBinding>,
    _worker: Arc<Task>,
}

impl Queue {
    pub(crate) fn new(
        transport: impl Transport,
        options: Options,
        status: StoreStatus,
        binding: Arc<RuntimeBinding>,
    ) -> Self {
        let shared = Arc::new(Shared::new(options, status));
        let parts = (Arc::new(transport), shared.clone());
        // The worker yields by itself. Tokio's budget could stop a call half way, and let the next overtake it.
        let _worker =
            binding.spawn(move || unconstrained(batch_worker(parts.0.clone(), parts.1.clone())));
        Self { shared, binding, _worker }
    }

    pub(crate) fn charge(&self, charges: Vec<Charge>) -> Charging {
        let error = if !(1..=MAX_TOGETHER).contains(&charges.len()) {
            StoreError::QueueFull
        } else if !self.start() || self.is_down() || !Charge::accept(&charges) {
            StoreError::Unavailable
        } else {
            let caller = Caller::new(charges.len());
            self.shared.push(Job::new(charges, Some(caller.clone())));
            let (binding, deadline) = (self.binding.clone(), self.shared.options.deadline);
            return Charging::Pending(Box::pin(Waiting { caller, binding, deadline, timer: None }));
        };
        Charging::Ready(vec![Err(error); charges.len()])
    }

    pub(crate) fn settle(&self, charge: Charge) {
        let mut job = match vec![charge] {
            charges if Charge::accept(&charges) => Job::new(charges, None),
            _ => return,
        };
        if self.binding.start() { self.shared.push(job) } else { job.fail(StoreError::Unavailable) }
    }

    /// Whether the server's breaker is open.
    #[inline]
    pub(crate) fn is_down(&self) -> bool {
        self.shared.health.is_down()
    }

    /// Starts the store's tasks unless they run. False if there is no runtime for them.
    #[inline]
    pub(crate) fn start(&self) -> bool {
        static LOGGED: Once = Once::new();
        let started = self.binding.start();
        if !started {
            LOGGED.call_once(|| {
                tracing::error!(
                    "a {} store was used outside a Tokio runtime, so on_store_error applies; run the \
                     service under #[tokio::main] or Runtime::block_on",
                    self.shared.options.product
                );
            });
        }
        started
    }
}

/// For a store whose data moves between servers.
#[cfg(any(feature = "redis-cluster", feature = "redis-sentinel"))]
impl Queue {
    /// Takes over a job that did not run where it was first queued.
    pub(crate) fn forward(&self, job: Job) {
        self.shared.push(job);
    }

    /// Counts a retry of a job that this server turned away, and returns whether it may have one.
    #[cfg(feature = "redis-cluster")]
    pub(crate) fn may_retry(&self, job: &mut Job) -> bool {
        self.shared.may_retry(job)
    }

    /// Notes that another server has taken this one's place.
    pub(crate) fn retire(&self) {
        self.shared.health.retire();
    }
}

/// A caller's wait. The worker times it out, which spares each request a timer.
struct Waiting {
    caller: Arc<Caller>,
    binding: Arc<RuntimeBinding>,
    deadline: Duration,
    /// Only for a caller on another runtime than the worker's, since nobody may be driving that one.
    timer: Option<BoxFuture<'static, ()>>,
}

impl Future for Waiting {
    type Output = Answers;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Answers> {
        let answers = self.caller.poll(cx);
        if answers.is_ready() || self.binding.is_here() || Handle::try_current().is_err() {
            return answers;
        }
        let slice = self.deadline / SLICES;
        // One slice more than the deadline, so that a worker which runs is the first to time out.
        let timer = self.timer.get_or_insert_with(|| {
            Box::pin(async move {
                for _ in 0..=SLICES {
                    sleep(slice).await;
                }
            })
        });
        std::task::ready!(timer.as_mut().poll(cx));
        self.binding.leave_if_idle();
        self.caller.time_out();
        self.caller.poll(cx)
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        self.caller.leave();
    }
}
