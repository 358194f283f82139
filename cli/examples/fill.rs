//! Charges many clients of a rule once each, so that `bench-usage` has something to list.
//!
//! Arguments: RULES RULE STORE_URL COUNT

use std::time::Duration;

use anyhow::{Context, bail};
use futures_util::{StreamExt, TryStreamExt, stream};
use tower_quota::{RateLimitLayer, Rules, StoreOptions};

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [rules, rule, url, count] = &arguments[..] else {
        bail!("the arguments are RULES RULE STORE_URL COUNT");
    };
    let store = StoreOptions::new().deadline(Duration::from_secs(30)).open(url)?;
    let layer = RateLimitLayer::builder().rules(Rules::from_file(rules)?).store(store).build()?;
    let limiter = &layer.handle().limiter(rule).context("no rule has this name")?;
    let charge = async |index: u64| {
        limiter.check_n(format!("customer-{index:027}"), 1 + index % 997).await.map(drop)
    };
    stream::iter(0..count.parse()?).map(Ok).try_for_each_concurrent(1_000, charge).await?;
    Ok(limiter.flush().await?)
}
