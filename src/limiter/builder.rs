//! Sets up a [`Limiter`] that belongs to no layer.

use std::sync::Arc;

use super::{
    context::{ContextBuilder, context_setters},
    limit::Limit,
    limiter::Limiter,
    rule_state::RuleState,
    settings::{Spec, spec_setters},
};
use crate::{error::Error, key::Keying, quota::Quota, remote::OnStoreError};

impl Limiter {
    /// A limiter named `default` that gives each key this quota, in memory.
    ///
    /// # Panics
    /// Where [`LimiterBuilder::build`] would return an error.
    #[track_caller]
    pub fn new(quota: Quota) -> Self {
        match Self::builder("default").limit(quota).build() {
            Ok(limiter) => limiter,
            Err(error) => panic!("{error}"),
        }
    }

    /// Starts on a limiter with other settings. In a store, limiters of one name share their counts.
    pub fn builder(name: impl Into<String>) -> LimiterBuilder {
        LimiterBuilder::new(Spec { name: name.into(), ..Spec::default() })
    }
}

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
    context: ContextBuilder,
}

impl LimiterBuilder {
    pub(crate) fn new(spec: Spec) -> Self {
        Self { spec, context: ContextBuilder::default() }
    }

    spec_setters!();
    context_setters!();

    /// Makes the limiter.
    ///
    /// # Errors
    /// If a field cannot work, or does not go with another.
    pub fn build(mut self) -> Result<Limiter, Error> {
        if self.spec.in_flight.is_some() {
            // A lock that each node grants for itself is no lock.
            self.spec.on_store_error.get_or_insert(OnStoreError::Deny);
        }
        let context = self.context.build();
        let state = Arc::new(RuleState::new(&self.spec, &Keying::any(), &context));
        let limit = Limit::new(&self.spec, Keying::any(), &context, state, &[])?;
        limit.activate();
        Ok(Limiter::over(Arc::new(limit), None))
    }
}
