//! The Rust form and the Lua form, compared one operation at a time. `cargo test --lib forms` runs these.

mod garbage;
mod lint;
mod long_logs;
mod merges;
mod pair;
#[allow(dead_code, reason = "these tests use a part of it")]
#[path = "../../support/process.rs"]
mod process;
#[allow(dead_code, reason = "these tests use a part of it")]
#[path = "../../support/redis.rs"]
mod redis;

mod traces;
