//! What a limiter asks of a shared store.

use std::{pin::Pin, sync::Arc};

use super::{
    answer::StoreError,
    charge::{Charge, Charging},
    listing::{BlockQuery, Listing},
    status::StoreStatus,
};

/// State that several nodes share.
///
/// To keep state in a database of your own, implement `Backend` and not this trait. A `Store` of your own
/// wraps another, for example to route charges between two, or to add delay and faults in a test. It should
/// pass on every method. The cache, write-back, prefetch, shards and the `on_store_error` policies work on
/// top of any store.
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

    /// Applies a refund or a late charge. It must not wait, and may be called from `Drop`. A charge that
    /// is dropped before it reaches one of this crate's stores is sent again later.
    fn settle(&self, charge: Charge);

    /// Charges with the same number can be decided in one atomic step.
    fn partition(&self, _charge: &Charge) -> u16 {
        0
    }

    /// The number of nodes last seen alive, for [`OnStoreError::Split`](crate::OnStoreError::Split).
    fn nodes(&self) -> u32 {
        1
    }

    /// The store's news for its limiters. Without it, a store that has lost data is told of a key only when
    /// that key's next answer shows the loss.
    fn status(&self) -> Option<StoreStatus> {
        None
    }

    /// One page of a rule's keys, for [`Handle::blocked`](crate::Handle::blocked) and
    /// [`Handle::usage`](crate::Handle::usage).
    fn blocked(&self, _query: BlockQuery) -> Listing {
        Box::pin(async { Err(StoreError::CannotList) })
    }

    /// The last step of [`Handle::flush`](crate::Handle::flush), in which SQLite makes its file whole.
    fn flush(&self) -> Pin<Box<dyn Future<Output = Result<(), StoreError>> + Send + '_>> {
        Box::pin(async { Ok(()) })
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

    fn status(&self) -> Option<StoreStatus> {
        S::status(self)
    }

    fn blocked(&self, query: BlockQuery) -> Listing {
        S::blocked(self, query)
    }

    fn flush(&self) -> Pin<Box<dyn Future<Output = Result<(), StoreError>> + Send + '_>> {
        S::flush(self)
    }
}

impl std::fmt::Debug for dyn Store {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Store")
    }
}
