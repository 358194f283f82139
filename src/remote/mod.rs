//! A node's side of a limit that lives in a shared store.
//!
//! A request's [`check`] tries its lease, then the [`cache`], and only then the store. If that fails, the rule's
//! policy decides in [`fallback`]. [`charge`] tells the rest of that charge's life. Whatever the node then owes the
//! store waits in its [`outbox`], which also tells a store that has lost data what the cache knows.

mod admin;
mod cache;
mod call;
mod charge;
mod check;
mod fallback;
mod limit;
mod outbox;
mod prefetch;
mod slot;

pub use self::fallback::OnStoreError;
pub(crate) use self::{
    call::Call,
    charge::Payment,
    check::{Ask, Decided, RemoteCheck, Step},
    limit::{Remote, Settings},
    outbox::Outbox,
    slot::{SLOT_TTL, SharedSlot},
};
