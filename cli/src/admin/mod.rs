//! The commands that look at and change clients in a live store.

mod client;
mod command;
mod fleet;

pub use self::{
    command::{Admin, run},
    fleet::{FleetOptions, Origin},
};
