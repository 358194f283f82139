//! Long quotas, calendars, changes of period, blocks and grants, in memory and on Redis; and the upgrade from 0.1.0.

mod blocks;
mod calendar;
mod common;
mod defaults;
mod grants;
mod listing;
mod plans;
#[allow(dead_code, reason = "this suite uses a part of it")]
#[path = "../rules/site.rs"]
mod site;
#[path = "../support/mod.rs"]
mod support;
mod thresholds;
mod true_costs;
mod upgrade;
mod usage;
