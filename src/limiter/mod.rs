//! Several limits, one verdict, all or nothing. Nothing here knows of HTTP.
//!
//! A `Spec` is built into a `Limit`. Each request makes one `Check` for each limit that applies, and an
//! `attempt` carries those to a verdict. A check that has to be settled later becomes a `Receipt`.

mod alone;
pub(crate) mod attempt;
mod builder;
mod check;
mod direct;
mod gate;
mod limit;
mod line;
mod observer;
mod offenders;
mod permit;
mod receipt;
mod remote;
mod spec;
mod validate;
pub(crate) mod verdict;
mod watchdog;

pub(crate) use self::{
    alone::{Taken, Undecided},
    builder::{Surroundings, surroundings_setters},
    check::{Check, Checks},
    gate::LoadSignal,
    limit::{Context, Limit, Standing},
    observer::{Hook, Observer},
    receipt::{Held, Receipt},
    spec::{Keying, Spec, spec_setters},
};
pub use self::{
    builder::LimiterBuilder, direct::Limiter, offenders::Offender, permit::Permit, spec::Scope,
};
