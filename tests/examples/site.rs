//! A deployment on a manual clock, with or without a store.

use std::time::Duration;

use tower_quota::{Limiter, ManualClock, RateLimitLayer, RateLimitLayerBuilder};

use crate::support::stores::{Kind, Rig};

pub const MINUTE: u64 = 60;
pub const HOUR: u64 = 60 * MINUTE;
pub const DAY: u64 = 24 * HOUR;

/// The algorithms that admit a whole limit at once.
pub const ALGORITHMS: [&str; 4] = ["token-bucket", "fixed-window", "sliding-window", "sliding-log"];

pub struct Site {
    /// It starts at midnight on 1 January 2030.
    clock: ManualClock,
    rig: Option<Rig>,
}

impl Site {
    pub fn start(store: Option<Kind>) -> Self {
        let rig = store.map(Rig::start);
        Self { clock: rig.as_ref().map_or_else(ManualClock::new, |rig| rig.clock.clone()), rig }
    }

    pub fn layer(&self) -> RateLimitLayerBuilder {
        let builder = RateLimitLayer::builder().clock(self.clock.clone());
        self.rig.iter().fold(builder, |builder, rig| builder.store(rig.store()))
    }

    /// Two nodes with these rules. Without a store there is no fleet, so they are the same node.
    pub fn nodes(&self, rules: &str) -> [RateLimitLayer; 2] {
        let node = || self.layer().rules(rules.parse().unwrap()).build().unwrap();
        let first = node();
        [if self.rig.is_some() { node() } else { first.clone() }, first]
    }

    /// The limiters of one rule on two nodes.
    pub fn limiters(&self, name: &str, fields: &str) -> [Limiter; 2] {
        self.nodes(&rule(name, fields)).map(|node| node.handle().limiter(name).unwrap())
    }

    pub fn wait(&self, seconds: u64) {
        self.clock.advance(Duration::from_secs(seconds));
    }
}

/// The text of a rule. `; ` separates its fields.
pub fn rule(name: &str, fields: &str) -> String {
    format!("[[rule]]\nname = '{name}'\n{}\n", fields.replace("; ", "\n"))
}

/// Makes a test of each `async fn(Site)` without a store, and one for each store.
macro_rules! everywhere {
    ($($test:ident),+ $(,)?) => {
        everywhere!(@in no_store, None, $($test),+);
        everywhere!(@in memory, Some($crate::support::stores::Kind::Memory), $($test),+);
        everywhere!(@in redis, Some($crate::support::stores::Kind::Redis), $($test),+);
        everywhere!(@in sqlite, Some($crate::support::stores::Kind::Sqlite), $($test),+);
        everywhere!(@in postgres, Some($crate::support::stores::Kind::Postgres), $($test),+);
    };
    (@in $module:ident, $store:expr, $($test:ident),+) => {
        mod $module {$(
            #[tokio::test]
            async fn $test() {
                super::$test($crate::site::Site::start($store)).await;
            }
        )+}
    };
}

pub(crate) use everywhere;
