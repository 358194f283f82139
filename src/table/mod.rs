//! Keys in this process's memory: capped, and cleaned by the requests that use them.
//!
//! A table is split by the keys' hashes into *stripes*, each with a lock of its own. A stripe holds one small *cell*
//! for each key. [`Stripes`] does that for any kind of [`Cell`].
//!
//! [`Table`] is the whole state of a rule on one server. Its usual states are packed into the cell, and any other is
//! boxed. Callers see neither form: they are handed an [`Entry`], which is unpacked before and packed after.

mod cell;
mod entry;
mod id;
mod packed;
mod prefetch;
mod records;
mod state_cell;
mod stripe;
mod stripes;
#[allow(clippy::module_inception)]
mod table;
#[cfg(test)]
mod tests;

pub(crate) use self::{
    cell::{Cell, Class, Tag},
    id::Id,
    stripes::{MAX_KEYS, Stripes},
    table::Table,
};
