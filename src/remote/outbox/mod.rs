//! What a node owes its store: refunds, releases, blocks, the requests that it admitted alone, and what the store has
//! lost.
//!
//! Each shared rule has an [`Outbox`]. A settlement goes to the store at once if it can. Otherwise it waits in a
//! bounded backlog, merged with others for its key, until a background task or the key's next request sends it.
//! It is sent until it is answered. A receipt makes it count once, unless repeating it does no harm.

mod backlog;
mod doubts;
mod hearing;
mod recovery;
mod sender;
mod settlement;
mod task;
mod thresholds;

pub(crate) use self::sender::Outbox;
pub(super) use self::{doubts::Miscount, sender::Owed, settlement::Settlement};
