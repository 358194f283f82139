//! A lock that is held on a majority of several stores.

mod lock;
mod members;

use std::{fmt, sync::Arc};

use futures_util::future::BoxFuture;

use self::members::Members;
use super::{
    answer::StoreError,
    charge::{Charge, Charging},
    interface::Store,
    listing::{BlockQuery, Listing},
    status::StoreStatus,
};
use crate::{algorithm::Kind, error::Error};

/// Keeps locks out of calls with other charges. Redis's hash slots are all below it.
const LOCK_PARTITION: u16 = u16::MAX;

/// A [`Store`] whose locks survive the loss of a minority of its members, in the manner of Redlock.
///
/// A lock is a rule with `in_flight = 1`. It is granted and kept while a majority of the members agree,
/// and its fencing number only rises. Every other rule goes to the first member alone.
///
/// The members must fail independently, so each is a different server, and every node must have the same
/// members.
///
/// ```
/// use tower_quota::{Limiter, MemoryStore, QuorumStore};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let quorum = QuorumStore::new([MemoryStore::new(), MemoryStore::new(), MemoryStore::new()])?;
/// let lock = Limiter::builder("jobs").in_flight(1).store(quorum).build()?;
/// let permit = lock.check("report").await?;
/// assert!(lock.check("report").await.is_err());
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct QuorumStore(Arc<Members>);

impl QuorumStore {
    /// A quorum of `members`. To mix kinds of store, give each as an `Arc<dyn Store>`, which is what
    /// [`open_store`](crate::open_store) returns.
    ///
    /// # Errors
    /// If the number of members is even, or one of them is given twice.
    pub fn new(members: impl IntoIterator<Item = impl Store>) -> Result<Self, Error> {
        let stores = members.into_iter().map(|member| Arc::new(member) as Arc<dyn Store>);
        Ok(Self(Arc::new(Members::new(stores.collect())?)))
    }
}

/// A majority cannot bound more than one holder: with three members, three can each have two slots of two.
fn is_lock(charge: &Charge) -> bool {
    charge.operation().params.kind == Kind::Slots && charge.operation().params.burst <= 1
}

impl Store for QuorumStore {
    fn charge(&self, charges: Vec<Charge>) -> Charging {
        match charges.first().is_some_and(is_lock) {
            true => Charging::Pending(Box::pin(lock::decide(self.0.clone(), charges))),
            false => self.0.first().charge(charges),
        }
    }

    fn settle(&self, charge: Charge) {
        match is_lock(&charge) {
            true => lock::settle(&self.0, charge),
            false => self.0.first().settle(charge),
        }
    }

    fn partition(&self, charge: &Charge) -> u16 {
        if is_lock(charge) { LOCK_PARTITION } else { self.0.first().partition(charge) }
    }

    fn nodes(&self) -> u32 {
        self.0.first().nodes()
    }

    fn status(&self) -> Option<StoreStatus> {
        self.0.first().status()
    }

    fn blocked(&self, query: BlockQuery) -> Listing {
        self.0.first().blocked(query)
    }

    fn flush(&self) -> BoxFuture<'_, Result<(), StoreError>> {
        self.0.first().flush()
    }
}

impl fmt::Debug for QuorumStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QuorumStore").field("members", &self.0.all().len()).finish()
    }
}
