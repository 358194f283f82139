//! [`Rules`](crate::Rules) from text, and the sources that such a text is watched in.

mod file;
mod parse;
mod table;
mod watch;

pub use self::watch::Watch;

/// The longest text of rules.
const MAX_TEXT: usize = 16 << 20;
