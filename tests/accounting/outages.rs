//! A store that is away, frozen, or back without its data.

use std::time::Duration;

use futures_util::future::join_all;
use tower_quota::{Limiter, Quota, Reason, StoreError};

use crate::{
    node::Node,
    site::{ALGORITHMS, call, named, rule},
    support::{
        eventually,
        http::{CLIENT, status},
        logs::Logs,
        stores::{Kind, Rig},
    },
};

crate::on_every_server!(
    one_node_keeps_a_monthly_limit_through_three_outages,
    what_is_spent_around_a_freeze_is_recorded_once,
    a_late_charge_waits_for_the_store_under_every_policy,
    refunds_and_releases_wait_for_the_store,
    a_lock_out_from_an_outage_lasts_on_every_node,
    a_store_that_returns_empty_is_told_what_the_node_knows,
    two_nodes_restore_the_latest_count_once,
    successes_before_an_outage_do_not_count_in_it,
    a_fleets_excess_is_not_granted_again,
);

async fn one_node_keeps_a_monthly_limit_through_three_outages(mut rig: Rig) {
    let mut nodes = Vec::new();
    for algorithm in ALGORITHMS {
        let fields =
            format!("limit = '100/month'; algorithm = '{algorithm}'; on_store_error = 'local'");
        nodes.push((Node::start(&rig, &fields).await, 0));
    }
    for _ in 0..3 {
        for is_away in [false, true] {
            if is_away {
                rig.stop();
            }
            for (node, passed) in &mut nodes {
                if is_away {
                    node.has_lost_the_store().await;
                }
                *passed += node.admits(if is_away { 25 } else { 10 }).await;
            }
        }
        rig.restart();
        for (node, passed) in &nodes {
            assert_eq!(node.stored().await, 100 - *passed as u64);
        }
    }
    for (node, passed) in nodes {
        assert_eq!(passed + node.admits(100).await, 100);
    }
}

async fn what_is_spent_around_a_freeze_is_recorded_once(rig: Rig) {
    let store = rig.store_within(Duration::from_millis(100));
    let node = Node::on(store, &rig.clock, &rule("limit = '100000/month'")).await;
    let spend =
        async || join_all((0..50).map(|_| node.admits(40))).await.into_iter().sum::<usize>();
    let before = spend().await;
    rig.freeze();
    let during = spend().await;
    rig.thaw();
    assert_eq!(before + during + spend().await, 6_000);
    assert_eq!(100_000 - node.stored().await, 6_000);
}

async fn a_late_charge_waits_for_the_store_under_every_policy(mut rig: Rig) {
    let policies = ["local", "split", "allow", "deny"];
    let text: String = policies
        .map(|name| named(name, &format!("limit = '100/day'; on_store_error = '{name}'")))
        .concat();
    let node = Node::on(rig.store(), &rig.clock, &(text + &rule("limit = '100/day'"))).await;
    let limiters = policies.map(|name| node.0.handle().limiter(name).unwrap());
    rig.stop();
    node.has_lost_the_store().await;
    for limiter in &limiters {
        (0..7).for_each(|_| limiter.charge(CLIENT, 6));
    }
    rig.restart();
    node.stored().await;
    for limiter in limiters {
        assert_eq!(limiter.try_peek(CLIENT).await.unwrap().remaining(), 58);
    }
}

async fn refunds_and_releases_wait_for_the_store(mut rig: Rig) {
    let text = rule("limit = '10/day'; count = [401]") + &named("slots", "in_flight = 5");
    let node = Node::on(rig.store(), &rig.clock, &text).await;
    let running = join_all((0..4).map(|_| node.begin())).await;
    rig.stop();
    node.has_lost_the_store().await;
    for (request, status) in running.into_iter().zip([200, 200, 200, 401]) {
        request.unwrap().end(status).await;
    }
    rig.restart();
    assert_eq!(node.stored().await, 9);
    assert_eq!(
        node.0.handle().limiter("slots").unwrap().try_peek(CLIENT).await.unwrap().remaining(),
        5
    );
}

const LOGIN: &str = "limit = '2/min'; count = [401]; block_for = '15m'";

async fn a_lock_out_from_an_outage_lasts_on_every_node(mut rig: Rig) {
    let (node, other) = (Node::start(&rig, LOGIN).await, Node::start(&rig, LOGIN).await);
    rig.stop();
    node.has_lost_the_store().await;
    for expected in [401, 401, 429] {
        assert_eq!(status(&node.0, "/?status=401").await, expected);
    }
    rig.clock.advance(Duration::from_secs(300));
    rig.restart();
    node.stored().await;
    other.stored().await;
    for node in [node, other] {
        assert_eq!(call(&node.0, "/").await.headers()["retry-after"], "600");
    }
}

async fn a_store_that_returns_empty_is_told_what_the_node_knows(mut rig: Rig) {
    let text =
        rule("limit = '3/month'") + &named("login", LOGIN) + &named("slots", "in_flight = 2");
    let node = Node::on(rig.store(), &rig.clock, &text).await;
    let limiters =
        |node: &Node| ["api", "login", "slots"].map(|name| node.0.handle().limiter(name).unwrap());
    let [quota, login, slots] = limiters(&node);
    _ = quota.check_n(CLIENT, 3).await.unwrap();
    _ = login.check_n(CLIENT, 2).await.unwrap();
    let held = [slots.check(CLIENT).await.unwrap(), slots.check(CLIENT).await.unwrap()];
    let reasons = async |node: &Node| {
        join_all(
            limiters(node)
                .map(async |limiter| limiter.check(CLIENT).await.err().map(|it| it.reason())),
        )
        .await
    };
    let refused = [Some(Reason::Exhausted), Some(Reason::Blocked), Some(Reason::InFlight)];
    assert_eq!(reasons(&node).await, refused);

    rig.restart_empty();
    // By then the node no longer trusts its own refusals, and asks the store.
    rig.clock.advance(Duration::from_secs(2));
    node.stored().await;
    assert_eq!(reasons(&node).await, refused);
    let newcomer = Node::on(rig.store(), &rig.clock, &text).await;
    let [.., their_slots] = limiters(&newcomer);
    eventually("the slots", async || {
        their_slots.try_peek(CLIENT).await.is_ok_and(|it| it.remaining() == 0)
    })
    .await;
    assert_eq!(reasons(&newcomer).await, refused);
    assert!(held.iter().all(|permit| !permit.is_lost()));
}

async fn two_nodes_restore_the_latest_count_once(mut rig: Rig) {
    for algorithm in ALGORITHMS {
        let fields =
            format!("limit = '100/month'; algorithm = '{algorithm}'; on_store_error = 'local'");
        let (early, late) = (Node::start(&rig, &fields).await, Node::start(&rig, &fields).await);
        early.admits(10).await;
        rig.clock.advance(Duration::from_secs(1));
        late.admits(20).await;
        rig.stop();
        early.has_lost_the_store().await;
        early.admits(5).await;
        rig.restart_empty();
        early.stored().await;
        assert_eq!(late.stored().await, 65, "{algorithm}");
        // The next algorithm would take over this one's usage.
        drop((early, late));
        rig.restart_empty();
    }
}

async fn successes_before_an_outage_do_not_count_in_it(mut rig: Rig) {
    let mut nodes = Vec::new();
    for algorithm in ALGORITHMS {
        let node = Node::start(
            &rig,
            &format!("limit = '5/hour'; count = [401]; algorithm = '{algorithm}'"),
        )
        .await;
        for request in join_all((0..5).map(|_| node.begin())).await {
            request.unwrap().end(200).await;
        }
        nodes.push(node);
    }
    rig.stop();
    for node in nodes {
        node.has_lost_the_store().await;
        assert_eq!(node.admits(10).await, 10);
    }
}

async fn a_fleets_excess_is_not_granted_again(mut rig: Rig) {
    let fields = "limit = '10/min'; on_store_error = 'local'";
    let nodes = [Node::start(&rig, fields).await, Node::start(&rig, fields).await];
    rig.stop();
    for node in &nodes {
        node.has_lost_the_store().await;
        assert_eq!(node.admits(20).await, 10);
    }
    rig.restart();
    join_all(nodes.iter().map(Node::stored)).await;
    // Twenty were admitted, so the bucket is in debt for one minute and full after two.
    rig.clock.advance(Duration::from_secs(60));
    assert_eq!(nodes[0].admits(5).await, 0);
    rig.clock.advance(Duration::from_secs(60));
    assert_eq!(nodes[1].admits(20).await, 10);
}

#[tokio::test]
async fn a_long_quota_starts_afresh_by_a_reset_and_not_by_deleting_its_key() {
    let redis = crate::support::redis::Redis::start();
    let clock = tower_quota::ManualClock::new();
    let store = tower_quota::RedisStore::builder(redis.url())
        .clock(clock.clone())
        .deadline(Duration::from_secs(20));
    let node = Node::on(store.open().unwrap(), &clock, &rule("limit = '3/month'")).await;
    assert_eq!(node.admits(5).await, 3);
    let keys: Vec<String> = redis.run(&["KEYS", "*:api:*"]);
    redis.run::<()>(&["DEL", &keys[0]]);
    clock.advance(Duration::from_secs(2));
    assert_eq!(node.admits(5).await, 0);
    node.limiter().reset(CLIENT).await.unwrap();
    redis.run::<()>(&["CLIENT", "KILL", "TYPE", "normal"]);
    assert_eq!(node.stored().await, 3);
}

#[tokio::test]
async fn a_block_and_a_reset_from_an_operator_wait_for_the_store() {
    let mut rig = Rig::start(Kind::Redis);
    let node = Node::start(&rig, "limit = '3/day'").await;
    node.admits(3).await;
    rig.stop();
    node.has_lost_the_store().await;
    assert_eq!(node.limiter().reset(CLIENT).await, Err(StoreError::Unavailable));
    assert_eq!(
        node.limiter().block("192.0.2.1", Duration::from_secs(60)).await,
        Err(StoreError::Unavailable)
    );
    assert_eq!(node.admits(1).await, 1);
    rig.restart();
    assert_eq!(node.stored().await, 2);
    let other = Node::start(&rig, "limit = '3/day'").await;
    assert_eq!(other.limiter().peek("192.0.2.1").await.reason(), Some(Reason::Blocked));
}

#[tokio::test]
async fn a_flush_gives_up_on_a_store_that_stays_away_and_what_is_then_dropped_is_logged() {
    let (mut rig, logs) = (Rig::start(Kind::Sqlite), Logs::capture());
    let node = Node::start(&rig, "limit = '3/day'").await;
    rig.stop();
    node.has_lost_the_store().await;
    node.admits(1).await;
    assert_eq!(logs.count("the store did not decide a check"), 1, "{}", logs.text());
    tokio::time::pause();
    assert_eq!(node.0.handle().flush().await, Err(StoreError::Unavailable));
    drop(node);
    assert_eq!(logs.count("gave up a settlement"), 1, "{}", logs.text());
}

/// `WRITE_BACK_KEYS` sets another number of keys.
#[tokio::test]
async fn many_keys_are_written_back_while_requests_go_on_being_decided() {
    let keys: u64 = std::env::var("WRITE_BACK_KEYS").map_or(30_000, |keys| keys.parse().unwrap());
    let mut rig = Rig::start(Kind::Redis);
    let builder = || {
        Limiter::builder("api")
            .limit(Quota::per_day(1_000_000))
            .max_keys(2_000_000)
            .clock(rig.clock.clone())
            .store(rig.store())
    };
    let (limiter, other) = (builder().build().unwrap(), builder().build().unwrap());
    rig.stop();
    eventually("the loss", async || limiter.try_peek("ann").await == Err(StoreError::Unavailable))
        .await;
    for key in 0..keys {
        _ = limiter.check_n(key, 2).await.unwrap();
    }
    rig.restart();
    eventually("the return", async || limiter.try_peek("ann").await.is_ok()).await;

    // Each peek has to wait for what is under way, which must be a small part of the whole.
    let (mut flush, mut answered) = (std::pin::pin!(limiter.flush()), 0);
    loop {
        tokio::select! {
            flushed = &mut flush => break flushed.unwrap(),
            peek = limiter.try_peek("ann") => answered += u64::from(peek.is_ok()),
        }
    }
    assert!(answered > keys / 3_000, "{answered}");
    eventually("the other node", async || other.try_peek("ann").await.is_ok()).await;
    for key in (0..keys).step_by(keys as usize / 100) {
        assert_eq!(other.try_peek(key).await.unwrap().remaining(), 999_998);
    }
}
