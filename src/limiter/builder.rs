//! Sets up a [`Limiter`] that belongs to no layer.

use std::sync::Arc;

use super::{
    Context, Hook, Keying, Limit, Limiter, LoadSignal, Observer, Spec, Standing, spec_setters,
};
use crate::{
    clock::{Clock, ManualClock},
    error::Error,
    store::{OnStoreError, Store},
};

/// Sets up a [`Limiter`]. Its fields are those of a [`Rule`](crate::Rule) that need no HTTP.
///
/// ```
/// use tower_quota::{Algorithm, Limiter, Quota};
///
/// let tokens = Limiter::builder("tokens")
///     .limit(Quota::per_month(100_000))
///     .algorithm(Algorithm::FixedWindow)
///     .plans([("pro", Quota::per_month(5_000_000))])
///     .build()?;
/// # Ok::<(), tower_quota::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct LimiterBuilder {
    spec: Spec,
    surroundings: Surroundings,
}

/// What a layer or a limiter is given in code, as opposed to what its rules say.
#[derive(Debug, Default)]
pub(crate) struct Surroundings {
    pub store: Option<Arc<dyn Store>>,
    pub clock: Option<ManualClock>,
    pub hook: Option<Hook>,
    pub load: Option<LoadSignal>,
}

impl Surroundings {
    pub(crate) fn into_context(self) -> Context {
        let Self { store, clock, hook, load } = self;
        Context { store, clock: Clock::new(clock), observer: Arc::new(Observer::new(hook)), load }
    }
}

/// The setters that both builders share, for a type with a `surroundings` field.
macro_rules! surroundings_setters {
    () => {
        /// Shares the counts with all nodes that use the same store. Without one they stay in memory.
        pub fn store(mut self, store: impl $crate::Store) -> Self {
            self.surroundings.store = Some(::std::sync::Arc::new(store));
            self
        }

        /// Goes by this clock in place of the system's, for tests.
        pub fn clock(mut self, clock: $crate::ManualClock) -> Self {
            self.surroundings.clock = Some(clock);
            self
        }

        /// Calls `hook` for each rule that lets a request pass or refuses it. It runs on the request's
        /// thread, so keep it short.
        pub fn on_decision(
            mut self,
            hook: impl Fn(&$crate::Event<'_>) + Send + Sync + 'static,
        ) -> Self {
            self.surroundings.hook = Some($crate::limiter::Hook(::std::sync::Arc::new(hook)));
            self
        }

        /// Gives `adaptive` rules a load to go by, such as CPU use over its target. They lower their
        /// quota while it is 1 or more. Each reads it up to four times a second.
        pub fn load_signal(mut self, load: impl Fn() -> f64 + Send + Sync + 'static) -> Self {
            self.surroundings.load = Some($crate::limiter::LoadSignal(::std::sync::Arc::new(load)));
            self
        }
    };
}

pub(crate) use surroundings_setters;

impl LimiterBuilder {
    pub(super) fn new(name: String) -> Self {
        Self { spec: Spec { name, ..Spec::default() }, surroundings: Surroundings::default() }
    }

    spec_setters!();
    surroundings_setters!();

    /// Makes the limiter.
    ///
    /// # Errors
    /// If a field cannot work, or does not go with another.
    pub fn build(mut self) -> Result<Limiter, Error> {
        if self.spec.in_flight.is_some() {
            // A lock that each node grants for itself is no lock.
            self.spec.on_store_error.get_or_insert(OnStoreError::Deny);
        }
        let context = self.surroundings.into_context();
        let standing = Arc::new(Standing::new(&self.spec, &Keying::any(), &context));
        let limit = Limit::new(&self.spec, Keying::any(), &context, standing)?;
        limit.activate();
        Ok(Limiter::over(Arc::new(limit)))
    }
}
