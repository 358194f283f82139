//! Prefetch and shards: a simulated fleet on virtual time, and the same code on real parts.

#[path = "../support/mod.rs"]
mod support;

mod cluster;
mod fleet;
mod leases;
mod lua;
mod policies;
mod rig;
mod servers;
mod verdicts;
