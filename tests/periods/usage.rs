//! What an invoice is made from.

use std::collections::BTreeMap;

use axum::{Router, body::Body, routing};
use futures_util::{StreamExt, TryStreamExt};
use tower::ServiceExt;
use tower_quota::{
    Limiter, ManualClock, PeriodUsage, Quota, RateLimitLayer, Refusal, Rules, StoreError, Usage,
};

use crate::{
    common::*,
    site::{named, rule, rules},
    support::{
        http::{header, send},
        stores::Rig,
    },
};

everywhere!(
    used_is_the_cost_of_what_ran,
    a_shadow_rule_and_an_unlimited_plan_record_all_that_ran,
    a_request_belongs_to_the_period_that_admitted_it,
    overage_passes_and_is_counted,
    history_keeps_its_closed_periods,
    every_key_is_listed_once_with_its_text,
    a_record_keeps_the_quota_and_the_anchor_that_were_last_applied,
);

fn numbers(period: &PeriodUsage) -> [u64; 4] {
    [period.used, period.limit, period.granted, period.overage]
}

async fn usage(limiter: &Limiter) -> Usage {
    limiter.flush().await.unwrap();
    limiter.usage("ann").await.unwrap()
}

async fn current(limiter: &Limiter) -> [u64; 4] {
    numbers(&usage(limiter).await.current)
}

async fn used_is_the_cost_of_what_ran(place: Place) {
    for fields in [
        "limit = '1000/month'",
        "limit = '1000/month'; history = 1",
        "limit = '1000/min'; history = 1",
    ] {
        let (_, in_debt) = node(&place, fields);
        assert_eq!(current(&in_debt).await, [0, 1_000, 0, 0], "{fields}");
        in_debt.charge("ann", 1_500);
        assert_eq!(current(&in_debt).await, [1_500, 1_000, 0, 500], "{fields}");
        in_debt.reset("ann").await.unwrap();
        _ = in_debt.check_n("ann", 7).await.unwrap();
        assert_eq!((current(&in_debt).await[0], left(&in_debt).await), (1_507, 993), "{fields}");

        let (_, granted) = node(&place, fields);
        granted.grant("ann", 500).await.unwrap();
        _ = granted.check_n("ann", 300).await.unwrap();
        granted.check_n("ann", 900).await.unwrap().refund();
        assert!(granted.check_n("ann", 1_201).await.is_err());
        assert_eq!(current(&granted).await, [300, 1_000, 500, 0], "{fields}");
    }
    assert_eq!(node(&place, "limit = '9/s'").1.usage("ann").await, Err(StoreError::NoUsage));
}

async fn a_shadow_rule_and_an_unlimited_plan_record_all_that_ran(place: Place) {
    let plans = "plan = 'header:x-plan'; plans = { staff = 'unlimited' }";
    for (fields, status, expected) in [
        ("shadow = true", 200, [1_500, 1_000, 0, 500]),
        ("shadow = true; count = [401]", 401, [1_500, 1_000, 0, 500]),
        ("shadow = true; count = [401]", 200, [0, 1_000, 0, 0]),
        (&format!("{plans}; history = 1"), 200, [1_500, u64::MAX, 0, 0]),
    ] {
        let (layer, limiter) = node(&place, &format!("limit = '1000/month'; cost = 100; {fields}"));
        for _ in 0..15 {
            let response =
                send(&layer, ann().header("x-plan", "staff").uri(format!("/?status={status}")))
                    .await;
            assert_eq!(
                (response.status().as_u16(), header(&response, "ratelimit")),
                (status, None)
            );
        }
        assert_eq!(current(&limiter).await, expected, "{fields}");
    }
}

async fn a_request_belongs_to_the_period_that_admitted_it(place: Place) {
    for (limit, length) in [("1000/day", DAY), ("1000/min", 60)] {
        for (history, actual) in [("history = 2", 400), ("history = 2", 30), ("", 400)] {
            let (_, limiter) =
                node(&place, &format!("limit = '{limit}'; algorithm = 'fixed-window'; {history}"));
            place.0.advance(secs(length - 1));
            let permit = limiter.check_n("ann", 100).await.unwrap();
            place.0.advance(secs(1));
            _ = limiter.check("ann").await.unwrap();
            permit.settle(actual);
            let usage = usage(&limiter).await;
            let last = usage.last().map(|period| period.used);
            assert_eq!(
                (usage.current.used, last),
                (1, (!history.is_empty()).then_some(actual)),
                "{limit} {history}"
            );
        }
    }
}

async fn overage_passes_and_is_counted(place: Place) {
    let plans = "plans = { pro = { limit = '20/month', overage = 'unlimited' }, plus = '12/month', \
                 hard = { limit = '12/month', overage = 0 }, none = '0/month' }";
    for (plan, limit, passes) in
        [("free", 10, 15), ("pro", 20, 40), ("plus", 12, 17), ("hard", 12, 12), ("none", 0, 0)]
    {
        let (layer, limiter) = node(
            &place,
            &format!("limit = '10/month'; overage = 5; plan = 'header:x-plan'; {plans}"),
        );
        for sent in 1..=40 {
            let response = send(&layer, ann().header("x-plan", plan)).await;
            assert_eq!(response.status() == 200, sent <= passes, "{plan}, request {sent}");
            let more_in = if limit > 0 { 31 * DAY } else { 0 };
            let told = format!(";r={};t={more_in}", u64::saturating_sub(limit, sent));
            assert!(
                header(&response, "ratelimit").unwrap().ends_with(&told),
                "{plan}: {response:?}"
            );
            assert!(
                header(&response, "ratelimit-policy").unwrap().contains(&format!(";q={limit};"))
            );
        }
        assert_eq!(
            current(&limiter.with_plan(plan)).await,
            [passes, limit, 0, passes - limit],
            "{plan}"
        );
    }
    let (_, limiter) = node(&place, "limit = '10/month'; overage = 5");
    limiter.grant("ann", 3).await.unwrap();
    _ = limiter.check_n("ann", 18).await.unwrap();
    assert!(limiter.check("ann").await.is_err());
    assert_eq!(current(&limiter).await, [18, 10, 3, 5]);
}

async fn history_keeps_its_closed_periods(place: Place) {
    let (_, limiter) = node(&place, "limit = '100/month'; history = 2");
    for (days, cost) in [(31, 10), (28, 20), (31, 30), (30, 40)] {
        _ = limiter.check_n("ann", cost).await.unwrap();
        place.0.advance(secs(days * DAY));
    }
    let closed =
        async || Vec::from_iter(usage(&limiter).await.closed.iter().map(|period| period.used));
    let may = usage(&limiter).await;
    assert_eq!(
        (may.current.start, may.current.end),
        (time("2030-05-01T00:00:00Z"), time("2030-06-01T00:00:00Z"))
    );
    assert_eq!((may.current.used, may.last().unwrap().start), (0, time("2030-04-01T00:00:00Z")));
    place.0.advance(secs(31 * DAY - 1));
    assert_eq!(closed().await, [40, 30]);
    place.0.advance(secs(30 * DAY));
    assert_eq!((closed().await, usage(&limiter).await.last()), (vec![40], None));
    assert_eq!(left(&limiter).await, 100);
}

async fn listed(limiter: &Limiter) -> BTreeMap<String, u64> {
    limiter.flush().await.unwrap();
    let all: Vec<_> = limiter.all_usage().try_collect().await.unwrap();
    let by_key =
        BTreeMap::from_iter(all.iter().map(|usage| (usage.client.to_string(), usage.current.used)));
    assert_eq!(by_key.len(), all.len());
    by_key
}

async fn every_key_is_listed_once_with_its_text(place: Place) {
    let (layer, limiter) = node(&place, "limit = '5000/month'; history = 1");
    let odd = ["=1+1", "a|b", "名前", &"k".repeat(300)].map(String::from);
    let keys = (0..1_300).map(|number| format!("customer-{number}")).chain(odd);
    let mut expected = BTreeMap::from_iter(keys.zip(1..));
    futures_util::future::join_all(
        expected.iter().map(async |(key, &cost)| _ = limiter.check_n(key, cost).await.unwrap()),
    )
    .await;
    send(&layer, crate::support::http::request("192.0.2.1", "/")).await;
    expected.insert("192.0.2.1".into(), 1);
    assert_eq!(listed(&limiter).await, expected);

    assert_eq!(
        layer.handle().usage("none").collect::<Vec<_>>().await,
        [Err(StoreError::NoSuchRule)]
    );
    let (_, plain) = node(&place, "limit = '5/month'");
    assert_eq!(plain.all_usage().collect::<Vec<_>>().await, [Err(StoreError::NoHistory)]);
}

async fn a_record_keeps_the_quota_and_the_anchor_that_were_last_applied(place: Place) {
    let fields = "limit = '10/month'; history = 1; anchor = 'since'; plan = 'header:x-plan'; plans = { pro = '50/month' }";
    let (_, limiter) = node(&place, fields);
    assert!(limiter.as_last_seen("ann").await.unwrap().is_none());
    let seen = async || limiter.as_last_seen("ann").await.unwrap().unwrap().peek("ann").await;
    let on_the_31st = limiter.with_anchor("31");
    _ = on_the_31st.with_plan("pro").check_n("ann", 20).await.unwrap();
    assert_eq!((seen().await.remaining(), current(&limiter).await), (30, [20, 50, 0, 0]));
    _ = on_the_31st.with_quota(Quota::per_month(77)).check("ann").await.unwrap();
    assert_eq!((seen().await.quota(), seen().await.remaining()), (Some(Quota::per_month(77)), 56));
    assert!(on_the_31st.check("ann").await.is_err());
    assert!(!seen().await.is_allowed(), "a refusal records its quota too");

    place.0.advance(secs(40 * DAY));
    limiter.as_last_seen("ann").await.unwrap().unwrap().grant("ann", 5).await.unwrap();
    let next = usage(&limiter).await.current;
    assert_eq!((next.end, numbers(&next)), (time("2030-02-28T00:00:00Z"), [0, 10, 5, 0]));
}

mod on_servers {
    use super::*;

    crate::on_every_server!(
        history_and_texts_come_back_after_a_loss,
        a_key_from_before_history_is_listed
    );

    async fn history_and_texts_come_back_after_a_loss(mut rig: Rig) {
        let (_, limiter) =
            node(&(rig.clock.clone(), Some(rig.store())), "limit = '100/month'; history = 2");
        let key = "a-customer-whose-name-is-long";
        _ = limiter.check_n(key, 60).await.unwrap();
        rig.clock.advance(secs(31 * DAY));
        _ = limiter.check_n(key, 5).await.unwrap();
        rig.restart_empty();
        crate::support::eventually("a flush", async || limiter.flush().await.is_ok()).await;
        let usage = limiter.all_usage().try_next().await.unwrap().unwrap();
        assert_eq!(
            (usage.client.to_string(), usage.current.used, usage.last().unwrap().used),
            (key.into(), 5, 60)
        );
    }

    async fn a_key_from_before_history_is_listed(rig: Rig) {
        for (name, limit) in [("long", Quota::per_month(100)), ("short", Quota::per_hour(100))] {
            let builder = || {
                let builder = Limiter::builder(name)
                    .limit(limit)
                    .algorithm(tower_quota::Algorithm::FixedWindow);
                builder.store(rig.store()).clock(rig.clock.clone())
            };
            _ = builder().build().unwrap().check_n("ann", 60).await.unwrap();
            let limiter = builder().history(1).build().unwrap();
            let usage = limiter.all_usage().try_next().await.unwrap().unwrap();
            assert_eq!((usage.client, usage.current.used), ("ann".into(), 60), "by its digest");
            _ = limiter.check("ann").await.unwrap();
            assert_eq!(listed(&limiter).await, [("ann".into(), 61)].into());
        }
    }
}

#[test]
fn usage_fields_that_cannot_work_are_errors() {
    for (fields, problem) in [
        ("limit = '9/month'; burst = 20; history = 1", "needs a fixed window"),
        ("in_flight = 3; notify_at = 0.8", "needs a fixed window"),
        ("limit = '9/s'; algorithm = 'sliding-log'; overage = 1", "needs a fixed window"),
        ("limit = '9/month'; history = 0", "from 1 to 36"),
        ("limit = '9/month'; notify_at = [80]", "not percentages"),
        ("limit = '9/month'; notify_at = [nan]", "shares above 0"),
        ("limit = '9/month'; overage = -1", "a whole number, or"),
        ("limit = 'unlimited'; history = 1", "a `limit` with a period"),
    ] {
        let error = rule(fields).parse::<Rules>().unwrap_err().to_string();
        assert!(error.contains(problem), "{fields}: {error}");
    }
}

#[tokio::test]
async fn a_refusal_by_a_handles_limiter_gives_the_layers_charges_back() {
    for headers in ["ietf", "x-ratelimit"] {
        let text =
            named("api", "limit = '5/hour'") + &named("mail", "limit = '1/day'; path = '/never'");
        let builder =
            RateLimitLayer::builder().rules(rules(&format!("headers = '{headers}'\n{text}")));
        let layer = builder.clock(ManualClock::new()).build().unwrap();
        let mail = layer.handle().limiter("mail").unwrap();
        let handler = async move || mail.check("192.0.2.1").await.map(drop) as Result<(), Refusal>;
        let app = Router::new().route("/", routing::get(handler)).layer(layer);
        let call = async || app.clone().oneshot(ann().body(Body::empty()).unwrap()).await.unwrap();
        assert_eq!(call().await.status(), 200);
        for _ in 0..8 {
            let response = call().await;
            assert_eq!(header(&response, "retry-after"), Some("86400"));
            let all = |name| {
                Vec::from_iter(
                    response.headers().get_all(name).iter().map(|it| it.to_str().unwrap()),
                )
            };
            match headers {
                "ietf" => assert_eq!(all("ratelimit"), ["\"api\";r=4;t=720, \"mail\";r=0;t=86400"]),
                _ => assert_eq!(
                    [all("x-ratelimit-limit"), all("x-ratelimit-remaining")],
                    [["1"], ["0"]]
                ),
            }
        }
    }
}
