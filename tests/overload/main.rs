//! Staying up under overload: warm-up, in-flight limits, the lock, adaptive limits, reserves and breakers.

#[path = "../support/mod.rs"]
mod support;

mod adaptive;
mod backend;
mod breaker;
mod fair_shares;
mod faults;
mod in_flight;
mod keyed;
mod lock;
mod reserve;
mod rig;
mod shedding;
mod warm_up;
