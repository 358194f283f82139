//! Where a rule takes its key from.
//!
//! A client can invent a header, a token, a query value, a cookie or a field of the body, and so get a
//! fresh quota with each request. Pair every such key with a rule on [`ip`].
//!
//! ```
//! use tower_quota::{Quota, RateLimitLayer, Rule, extract};
//!
//! let layer = RateLimitLayer::builder()
//!     .rule(Rule::new("per-ip", Quota::per_second(50)))
//!     .rule(Rule::new("api", Quota::per_hour(1_000)).key([extract::header("x-api-key"), extract::route()]))
//!     .build()?;
//! # Ok::<(), tower_quota::Error>(())
//! ```

pub(crate) mod address;
pub(crate) mod body;
mod builtin;
mod extractor;
pub(crate) mod fields;
mod forwarded;
pub(crate) mod ranges;
pub(crate) mod source;
pub(crate) mod view;

pub use self::{
    builtin::*,
    extractor::{Extracted, KeyExtractor},
};
