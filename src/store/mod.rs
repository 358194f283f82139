//! Where state lives: in this process, or in a [`Store`] that a fleet shares.

mod charge;
pub(crate) mod local;
mod memory;
pub(crate) mod mirror;
pub(crate) mod prefetch;
#[cfg(feature = "redis")]
pub(crate) mod redis;

use std::sync::Arc;

pub(crate) use self::charge::Space;
pub use self::{
    charge::{Answer, Answers, Charge, Charging, StoreError},
    memory::MemoryStore,
    mirror::OnStoreError,
};

/// State that several nodes share.
///
/// `RedisStore` and [`MemoryStore`] are the two that the crate ships. A store of your own wraps one of
/// them, for example to route charges between two, or to add delay and faults in a test. The mirror,
/// prefetch, shards and the `on_store_error` policies work on top of any store.
///
/// ```
/// use tower_quota::{Charge, Charging, Limiter, Quota, Reason, OnStoreError, Store, StoreError};
///
/// struct Down;
///
/// impl Store for Down {
///     fn charge(&self, charges: Vec<Charge>) -> Charging {
///         Charging::Ready(charges.iter().map(|_| Err(StoreError::Unavailable)).collect())
///     }
///     fn settle(&self, _: Charge) {}
/// }
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower_quota::Error> {
/// let limiter = Limiter::builder("api")
///     .limit(Quota::per_second(5))
///     .on_store_error(OnStoreError::Deny)
///     .store(Down)
///     .build()?;
/// assert_eq!(limiter.check("ann").await.unwrap_err().reason(), Reason::StoreUnavailable);
/// # Ok(()) }
/// ```
pub trait Store: Send + Sync + 'static {
    /// Decides charges of one [`partition`](Self::partition) together, and answers each in order. If
    /// one is refused, none is spent. The answer must come within a deadline of the store's own.
    fn charge(&self, charges: Vec<Charge>) -> Charging;

    /// Applies a refund or a late charge. It must not wait, and may be called from `Drop`.
    fn settle(&self, charge: Charge);

    /// Charges with the same number can be decided in one atomic step.
    fn partition(&self, _charge: &Charge) -> u16 {
        0
    }

    /// The number of nodes last seen alive, for [`OnStoreError::Split`].
    fn nodes(&self) -> u32 {
        1
    }
}

impl<S: Store + ?Sized> Store for Arc<S> {
    fn charge(&self, charges: Vec<Charge>) -> Charging {
        S::charge(self, charges)
    }

    fn settle(&self, charge: Charge) {
        S::settle(self, charge);
    }

    fn partition(&self, charge: &Charge) -> u16 {
        S::partition(self, charge)
    }

    fn nodes(&self) -> u32 {
        S::nodes(self)
    }
}

impl std::fmt::Debug for dyn Store {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Store")
    }
}
