//! What limits are given in code, beside their rules: a store, a clock, a hook and a load signal.

use std::sync::Arc;

use super::{
    adaptive::LoadSignal,
    observe::{Hook, Observer},
};
use crate::{
    clock::{Clock, ManualClock},
    store::Store,
    usage::ThresholdHook,
};

/// What all the limits of one layer have in common.
#[derive(Debug, Clone)]
pub(crate) struct Context {
    pub store: Option<Arc<dyn Store>>,
    pub clock: Clock,
    pub observer: Arc<Observer>,
    pub on_threshold: OnThreshold,
    pub load: Option<LoadSignal>,
}

#[derive(Clone, Default)]
pub(crate) struct OnThreshold(pub Option<ThresholdHook>);

impl std::fmt::Debug for OnThreshold {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("OnThreshold")
    }
}

/// A [`Context`] as a builder collects it.
#[derive(Debug, Default)]
pub(crate) struct ContextBuilder {
    pub store: Option<Arc<dyn Store>>,
    pub clock: Option<ManualClock>,
    pub hook: Option<Hook>,
    pub on_threshold: OnThreshold,
    pub load: Option<LoadSignal>,
}

impl ContextBuilder {
    pub(crate) fn build(self) -> Context {
        let Self { store, clock, hook, on_threshold, load } = self;
        Context {
            store,
            clock: Clock::new(clock),
            observer: Arc::new(Observer::new(hook)),
            on_threshold,
            load,
        }
    }
}

/// The setters that both builders share, for a type with a `context` field.
macro_rules! context_setters {
    () => {
        /// Shares the counts with all nodes that use the same store. Without one they stay in memory.
        pub fn store(mut self, store: impl $crate::Store) -> Self {
            self.context.store = Some(::std::sync::Arc::new(store));
            self
        }

        /// Goes by this clock in place of the system's, for tests.
        pub fn clock(mut self, clock: $crate::ManualClock) -> Self {
            self.context.clock = Some(clock);
            self
        }

        /// Calls `hook` for each rule that lets a request pass or refuses it. It runs on the request's
        /// thread, so keep it short.
        pub fn on_decision(
            mut self,
            hook: impl Fn(&$crate::Event<'_>) + Send + Sync + 'static,
        ) -> Self {
            self.context.hook = Some($crate::limiter::Hook(::std::sync::Arc::new(hook)));
            self
        }

        /// Calls `hook` when a key reaches a share of its rule's `notify_at`, once for each period in the whole
        /// fleet. It runs on a request's thread or on a background task, so keep it short.
        pub fn on_threshold(
            mut self,
            hook: impl Fn(&$crate::Threshold) + Send + Sync + 'static,
        ) -> Self {
            self.context.on_threshold.0 = Some(::std::sync::Arc::new(hook));
            self
        }

        /// Gives `adaptive` rules a load to go by, such as CPU use over its target. They lower their
        /// quota while it is 1 or more. Each reads it up to four times a second.
        pub fn load_signal(mut self, load: impl Fn() -> f64 + Send + Sync + 'static) -> Self {
            self.context.load = Some($crate::limiter::LoadSignal(::std::sync::Arc::new(load)));
            self
        }
    };
}

pub(crate) use context_setters;
