//! The runtime that a store's tasks run on.
//!
//! A store may be opened before any runtime exists, and may outlive several. So each task is kept as a
//! function that makes it, and is started again whenever the store moves.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use arc_swap::ArcSwapOption;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::{
    runtime::{self, Handle},
    task::AbortHandle,
    time,
};

/// A runtime that has not run our tasks for this long is taken to be one that nobody drives.
const IDLE_AFTER: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct RuntimeBinding {
    /// Whether a runtime is running the tasks.
    running: AtomicBool,
    runtime_id: ArcSwapOption<runtime::Id>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    runtime: Option<Handle>,
    /// The number of moves so far.
    moves: u64,
    /// When the runtime last ran `pulse`.
    last_pulse: Option<time::Instant>,
    pulse: Option<AbortOnDrop>,
    tasks: Vec<Weak<Task>>,
}

struct AbortOnDrop(AbortHandle);

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// A task of a store. It ends when this is dropped.
pub(crate) struct Task {
    make: Box<dyn Fn() -> BoxFuture<'static, ()> + Send + Sync>,
    running: Mutex<Option<AbortOnDrop>>,
}

impl Task {
    fn start(&self, runtime: &Handle) {
        let task = AbortOnDrop(runtime.spawn((self.make)()).abort_handle());
        let _before = self.running.lock().replace(task);
    }
}

impl RuntimeBinding {
    /// A binding on the caller's runtime, if there is one.
    pub(crate) fn new() -> Arc<Self> {
        let binding = Arc::<Self>::default();
        binding.start();
        binding
    }

    /// Runs `make()` on the store's runtime, now or when there is one, and again after each move.
    pub(crate) fn spawn<F>(&self, make: impl Fn() -> F + Send + Sync + 'static) -> Arc<Task>
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let task =
            Arc::new(Task { make: Box::new(move || Box::pin(make())), running: Mutex::default() });
        let mut state = self.state.lock();
        state.tasks.retain(|task| task.strong_count() > 0);
        state.tasks.push(Arc::downgrade(&task));
        let runtime = state.runtime.clone();
        drop(state);
        runtime.inspect(|runtime| task.start(runtime));
        task
    }

    /// Moves the tasks to the caller's runtime unless they are running. False if there is none.
    #[inline]
    pub(crate) fn start(self: &Arc<Self>) -> bool {
        self.running.load(Relaxed) || self.move_here()
    }

    #[cold]
    fn move_here(self: &Arc<Self>) -> bool {
        let Ok(runtime) = Handle::try_current() else { return false };
        let mut state = self.state.lock();
        if self.running.swap(true, Relaxed) {
            return true;
        }
        self.runtime_id.store(Some(runtime.id().into()));
        (state.runtime, state.last_pulse) = (Some(runtime.clone()), Some(time::Instant::now()));
        state.moves += 1;
        let tasks: Vec<_> = state.tasks.iter().filter_map(Weak::upgrade).collect();
        let watchdog = Watchdog { binding: Arc::downgrade(self), moves: state.moves };
        // A runtime that is shutting down drops a new task at once, and `Watchdog` then takes this lock.
        drop(state);
        let pulse = AbortOnDrop(runtime.spawn(watchdog.pulse()).abort_handle());
        let _before = self.state.lock().pulse.replace(pulse);
        tasks.iter().for_each(|task| task.start(&runtime));
        true
    }

    /// Whether the caller runs on the store's runtime.
    #[inline]
    pub(super) fn is_here(&self) -> bool {
        Handle::try_current()
            .is_ok_and(|here| self.runtime_id.load().as_deref() == Some(&here.id()))
    }

    /// Lets the next caller move the tasks if their runtime stands idle, as after `block_on` has returned.
    pub(super) fn leave_if_idle(&self) {
        let state = self.state.lock();
        if state.last_pulse.is_some_and(|at| at.elapsed() > IDLE_AFTER) {
            self.running.store(false, Relaxed);
        }
    }
}

/// Lives in a task of its own, so that a runtime which shuts down drops it.
struct Watchdog {
    binding: Weak<RuntimeBinding>,
    moves: u64,
}

impl Watchdog {
    fn if_current(&self, change: impl FnOnce(&RuntimeBinding, &mut State)) {
        let Some(binding) = self.binding.upgrade() else { return };
        let state = &mut *binding.state.lock();
        if state.moves == self.moves {
            change(&binding, state);
        }
    }

    /// Shows that the runtime runs.
    async fn pulse(self) {
        loop {
            self.if_current(|_, state| state.last_pulse = Some(time::Instant::now()));
            time::sleep(IDLE_AFTER / 2).await;
        }
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.if_current(|binding, _| binding.running.store(false, Relaxed));
    }
}
