//! A long quota's usage belongs to the rule's name and the key, and an outage sends nobody away for long.

use std::time::Duration;

use futures_util::future::join_all;
use tower_quota::{Limiter, ManualClock, Quota, Reason, RedisStore};

use crate::{
    node::Node,
    site::{call, rule, rules},
    support::{
        eventually,
        http::CLIENT,
        redis::{Proxy, Redis},
        stores::{PATIENT, Rig},
    },
};

const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3_600);

mod everywhere {
    use super::{
        a_reload_that_changes_the_algorithm_grants_nothing,
        a_run_time_quota_is_kept_by_a_process_that_never_saw_it,
        an_hour_that_is_used_up_counts_in_the_day, only_unblock_shortens_a_block,
    };

    crate::on_every_store!(
        a_reload_that_changes_the_algorithm_grants_nothing,
        an_hour_that_is_used_up_counts_in_the_day,
        a_run_time_quota_is_kept_by_a_process_that_never_saw_it,
        only_unblock_shortens_a_block,
    );
}

crate::on_every_server!(
    a_refusal_by_the_share_is_a_503_for_a_minute_at_most,
    a_key_that_the_node_has_never_seen_gets_a_tenth_of_a_share,
    a_request_without_the_plan_erases_nothing_of_the_month,
    a_flood_of_new_keys_evicts_those_that_have_used_least,
    a_restored_log_refuses_no_longer_than_it_would_have,
);

async fn a_reload_that_changes_the_algorithm_grants_nothing(rig: Rig) {
    let node = Node::start(&rig, "limit = '10/month'").await;
    assert_eq!(node.admits(12).await, 10);
    let overridden = "overrides = { '198.51.100.9' = { limit = '50/month', burst = 50 } }";
    for edit in ["burst = 10", "", overridden, "algorithm = 'sliding-log'", ""] {
        node.0.handle().reload(rules(&rule(&format!("limit = '10/month'; {edit}")))).unwrap();
        assert_eq!(node.admits(12).await, 0, "{edit}");
    }
}

async fn an_hour_that_is_used_up_counts_in_the_day(rig: Rig) {
    let node = Node::start(&rig, "limit = '100/hour'").await;
    assert_eq!(node.admits(101).await, 100);
    node.0.handle().reload(rules(&rule("limit = '100/day'"))).unwrap();
    assert_eq!(node.admits(5).await, 0);
}

async fn a_run_time_quota_is_kept_by_a_process_that_never_saw_it(rig: Rig) {
    let process = async || Node::start(&rig, "limit = '100/day'").await.limiter();
    let monthly = |limiter: Limiter| limiter.with_quota(Quota::per_month(1_000));
    _ = monthly(process().await).check_n(CLIENT, 900).await.unwrap();
    rig.clock.advance(48 * HOUR);
    _ = process().await.check(CLIENT).await.unwrap();
    assert_eq!(monthly(process().await).peek(CLIENT).await.remaining(), 99);
}

async fn only_unblock_shortens_a_block(rig: Rig) {
    let limiter = Node::start(&rig, "limit = '100/day'").await.limiter();
    limiter.block(CLIENT, MINUTE).await.unwrap();
    limiter.block(CLIENT, Duration::from_secs(1)).await.unwrap();
    assert_eq!(limiter.peek(CLIENT).await.retry_after(), Some(MINUTE));
    limiter.unblock(CLIENT).await.unwrap();
    assert!(limiter.check(CLIENT).await.is_ok());
}

async fn a_refusal_by_the_share_is_a_503_for_a_minute_at_most(mut rig: Rig) {
    let stores = [(); 3].map(|()| rig.store());
    let text = rule("limit = '1000/month'");
    let nodes =
        join_all(stores.iter().map(|store| Node::on(store.clone(), &rig.clock, &text))).await;
    eventually("the node count", async || stores.each_ref().map(|store| store.nodes()) == [3; 3])
        .await;
    _ = nodes[0].limiter().check_n(CLIENT, 700).await.unwrap();
    rig.stop();
    nodes[0].has_lost_the_store().await;
    assert_eq!(nodes[0].admits(200).await, 100);
    let response = call(&nodes[0].0, "/").await;
    let wait: u64 = response.headers()["retry-after"].to_str().unwrap().parse().unwrap();
    assert!(response.status() == 503 && wait <= 60, "{response:?}");
}

async fn a_key_that_the_node_has_never_seen_gets_a_tenth_of_a_share(mut rig: Rig) {
    rig.stop();
    for (limit, expected) in [(1_000, 100), (50, 10), (5, 5)] {
        let limiter =
            Limiter::builder("api").limit(Quota::per_month(limit)).clock(rig.clock.clone());
        let limiter = limiter.store(rig.store()).build().unwrap();
        let checks = join_all((0..200).map(|_| limiter.check(CLIENT))).await;
        assert_eq!(checks.iter().flatten().count(), expected);
    }
}

async fn a_request_without_the_plan_erases_nothing_of_the_month(mut rig: Rig) {
    let fields = "limit = '10/2s'; plan = 'header:tier'; plans = { pro = '1000/month' }";
    let node = Node::start(&rig, fields).await;
    let pro = node.limiter().with_plan("pro");
    _ = pro.check_n(CLIENT, 1_000).await.unwrap();
    rig.clock.advance(MINUTE);
    assert_eq!(node.admits(1).await, 1);
    rig.clock.advance(MINUTE);
    rig.stop();
    node.has_lost_the_store().await;
    assert!(pro.check(CLIENT).await.is_err());
    rig.restart_empty();
    node.stored().await;
    let newcomer = Node::start(&rig, fields).await.limiter().with_plan("pro");
    assert_eq!(newcomer.try_peek(CLIENT).await.unwrap().remaining(), 0);
}

async fn a_flood_of_new_keys_evicts_those_that_have_used_least(mut rig: Rig) {
    let node = Node::start(&rig, "limit = '1000/month'; max_keys = 1000").await;
    let limiter = node.limiter();
    _ = limiter.check_n(CLIENT, 1_000).await.unwrap();
    rig.stop();
    node.has_lost_the_store().await;
    for key in 0..20_000 {
        _ = limiter.check(key).await;
    }
    assert_eq!(node.admits(5).await, 0);
}

#[tokio::test]
async fn a_late_reset_undoes_only_what_came_before_it() {
    let (redis, clock, text) = (Redis::start(), ManualClock::new(), rule("limit = '100/month'"));
    let proxy = Proxy::to(redis.port);
    let store =
        |url| RedisStore::builder(url).clock(clock.clone()).deadline(PATIENT).open().unwrap();
    let late = Node::on(store(proxy.url()), &clock, &text).await;
    let other = Node::on(store(redis.url()), &clock, &text).await;
    assert_eq!(other.admits(60).await, 60);
    proxy.cut();
    late.has_lost_the_store().await;
    assert!(late.limiter().reset(CLIENT).await.is_err());
    other.limiter().grant(CLIENT, 7).await.unwrap();
    other.limiter().block(CLIENT, MINUTE).await.unwrap();
    proxy.resume();
    late.stored().await;
    assert_eq!(other.limiter().try_peek(CLIENT).await.unwrap().reason(), Some(Reason::Blocked));
    clock.advance(MINUTE);
    assert_eq!(other.stored().await, 107);
}

async fn a_restored_log_refuses_no_longer_than_it_would_have(mut rig: Rig) {
    let fields = "limit = '100/day'; algorithm = 'sliding-log'";
    let node = Node::start(&rig, fields).await;
    for _ in 0..10 {
        assert_eq!(node.admits(10).await, 10);
        rig.clock.advance(2 * HOUR);
    }
    rig.restart_empty();
    assert_eq!(node.stored().await, 0);
    let newcomer = Node::start(&rig, fields).await.limiter();
    assert_eq!(newcomer.check(CLIENT).await.unwrap_err().reason(), Reason::Exhausted);
    rig.clock.advance(4 * HOUR);
    for tens in 1..=10 {
        assert!(newcomer.peek(CLIENT).await.remaining() >= 10 * tens, "{tens}");
        rig.clock.advance(2 * HOUR);
    }
}
