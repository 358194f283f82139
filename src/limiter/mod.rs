//! Several limits, one verdict, all or nothing. Nothing here knows of HTTP.
//!
//! A `Spec` is built into a `Limit`. A request makes one `Check` for each limit that applies, and
//! `evaluate` charges them. What it cannot do at once, a `PendingDecision` waits for, and then calls
//! `evaluate` again. Each check holds its charge, and gives it back unless it is committed.

mod adaptive;
mod admin;
mod builder;
mod check;
mod context;
mod evaluate;
mod limit;
#[allow(clippy::module_inception)]
mod limiter;
mod lines;
mod metering;
mod observe;
mod offenders;
mod pending;
mod permit;
mod reservation;
mod rule_state;
mod settings;
mod store_call;
mod terms;
pub(crate) mod verdict;
mod wait_queue;

pub(crate) use self::{
    adaptive::LoadSignal,
    admin::{blocked, peek},
    check::{Check, OwnedChecks},
    context::{Context, ContextBuilder, context_setters},
    evaluate::{Phase, evaluate},
    limit::{Limit, Tier},
    metering::all_usage,
    observe::{Hook, Observer},
    pending::PendingDecision,
    reservation::End,
    rule_state::RuleState,
    settings::{Spec, spec_setters},
    terms::Terms,
};
pub use self::{
    admin::BlockedClient, builder::LimiterBuilder, limiter::Limiter, offenders::Offender,
    permit::Permit, settings::Scope,
};
