//! The `usage` command, which lists what each client of a rule has used.

mod command;
mod output;
mod ranking;

pub use self::command::{Options, run};
