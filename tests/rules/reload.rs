//! What a reload keeps and what it changes.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
};

use tower_quota::{Headers, Match, Quota, Rule, Rules, extract};

use crate::{
    site::*,
    support::http::{CLIENT, header, passes, request, send, status},
};

in_both_stores!(
    the_same_rules_grant_nothing,
    a_raised_quota_grants_the_difference,
    a_faster_rate_applies_at_once,
    a_lowered_quota_keeps_the_whole_debt,
    a_changed_algorithm_or_key_starts_afresh,
    state_follows_the_name_through_removal_and_reordering,
    a_rejected_set_changes_nothing,
    settings_made_in_code_survive,
    a_limiter_follows_its_rule,
    slots_stay_held,
);

async fn the_same_rules_grant_nothing(site: Site) {
    for algorithm in ALGORITHMS {
        let text = rule(&format!("limit = '3/hour'; algorithm = '{algorithm}'"));
        let layer = site.node(&text);
        assert_eq!(passes(&layer, CLIENT, 5).await, 3, "{algorithm}");
        reload(&layer, &text);
        assert_eq!(passes(&layer, CLIENT, 5).await, 0, "{algorithm}");
    }
}

async fn a_raised_quota_grants_the_difference(site: Site) {
    for algorithm in ALGORITHMS {
        let text = |count| rule(&format!("limit = '{count}/hour'; algorithm = '{algorithm}'"));
        let layer = site.node(&text(10));
        assert_eq!(passes(&layer, CLIENT, 50).await, 10, "{algorithm}");
        reload(&layer, &text(20));
        assert_eq!(passes(&layer, CLIENT, 50).await, 10, "{algorithm}");
    }
}

async fn a_faster_rate_applies_at_once(site: Site) {
    for algorithm in ALGORITHMS {
        let text = |limit| rule(&format!("limit = '{limit}'; algorithm = '{algorithm}'"));
        let layer = site.node(&text("1/hour"));
        assert_eq!(passes(&layer, CLIENT, 3).await, 1, "{algorithm}");
        reload(&layer, &text("100/s"));
        assert_eq!(status(&layer, "/").await, 200, "{algorithm}");
    }
}

async fn a_lowered_quota_keeps_the_whole_debt(site: Site) {
    for algorithm in ALGORITHMS {
        let text = |count| rule(&format!("limit = '{count}/hour'; algorithm = '{algorithm}'"));
        let layer = site.node(&text(20));
        assert_eq!(passes(&layer, CLIENT, 15).await, 15, "{algorithm}");
        reload(&layer, &text(5));
        assert_eq!(passes(&layer, CLIENT, 3).await, 0, "{algorithm}");
        reload(&layer, &text(20));
        assert_eq!(passes(&layer, CLIENT, 15).await, 5, "{algorithm}");
    }
}

async fn a_changed_algorithm_or_key_starts_afresh(site: Site) {
    let first = rule("limit = '2/hour'; key = 'header:a'");
    let layer = site.node(&first);
    let same_value = || get("/").header("a", "x").header("b", "x");
    assert_eq!(admitted(&layer, 3, same_value).await, 2);
    for change in ["key = 'header:b'", "key = 'header:a'; algorithm = 'sliding-log'"] {
        reload(&layer, &rule(&format!("limit = '2/hour'; {change}")));
        assert_eq!(admitted(&layer, 3, same_value).await, 2, "{change}");
    }
    reload(&layer, &first);
    assert_eq!(admitted(&layer, 3, same_value).await, 0, "going back grants nothing");
}

async fn state_follows_the_name_through_removal_and_reordering(site: Site) {
    let (api, wide) = (rule("limit = '2/hour'"), named("wide", "limit = '100/hour'"));
    let layer = site.node(&format!("{api}{wide}"));
    assert_eq!(passes(&layer, CLIENT, 3).await, 2);
    for _ in 0..3 {
        reload(&layer, "rule = []");
    }
    assert_eq!(passes(&layer, CLIENT, 200).await, 200);
    reload(&layer, &format!("{wide}{api}"));
    assert_eq!(passes(&layer, CLIENT, 3).await, 0);
    reload(&layer, &named("renamed", "limit = '2/hour'"));
    assert_eq!(passes(&layer, CLIENT, 3).await, 2);
}

async fn a_rejected_set_changes_nothing(site: Site) {
    let layer = site.node(&rule("limit = '2/hour'"));
    let good = || Rule::new("api", Quota::per_hour(100)).max_keys(1);
    let bad = Rule::new("other", Quota::per_hour(1)).key(extract::named("nobody"));
    for (second, named) in [(bad, "\"other\", field `key`"), (good(), "\"api\", field `name`")] {
        let error = layer.handle().reload(Rules::new().rule(good()).rule(second)).unwrap_err();
        assert!(error.to_string().contains(named), "{error}");
    }
    assert_eq!(passes(&layer, CLIENT, 5).await, 2);
    assert_eq!(passes(&layer, OTHER, 5).await, 2);
    assert_eq!(passes(&layer, CLIENT, 5).await, 0);
}

async fn settings_made_in_code_survive(site: Site) {
    let layer = site
        .builder("rule = []")
        .trusted_proxies(["10.0.0.0/8"])
        .forwarded_header("x-real-ip")
        .ipv6_prefix(64)
        .headers(Headers::None)
        .exempt(Match::new().path("/healthz"))
        .extractor("user", extract::ip())
        .on_refusal(|_, _| http::Response::builder().status(503).body("busy").unwrap())
        .build()
        .unwrap();
    let text = rule("limit = '1/hour'; key = 'user'");
    let via_proxy = |client| move || request("10.0.0.1", "/").header("x-real-ip", client);
    reload(&layer, &text);
    assert_eq!(admitted(&layer, 2, via_proxy("2001:db8:0:1::1")).await, 1);
    assert_eq!(admitted(&layer, 2, via_proxy("2001:db8:0:2::1")).await, 1);
    assert_eq!(admitted(&layer, 3, || get("/healthz")).await, 3);
    let refusal = send(&layer, via_proxy("2001:db8:0:2::2")()).await;
    assert_eq!((refusal.status().as_u16(), header(&refusal, "ratelimit")), (503, None));

    reload(&layer, &format!("headers = 'ietf'\nexempt = []\n{text}"));
    assert!(header(&call(&layer, "/healthz").await, "ratelimit").is_some());
    reload(&layer, &text);
    assert_eq!(header(&call(&layer, "/").await, "ratelimit"), None);
    assert_eq!(status(&layer, "/healthz").await, 200);
}

async fn a_limiter_follows_its_rule(site: Site) {
    let layer = site.node(&rule("limit = '2/hour'"));
    let limiter = layer.handle().limiter("api").unwrap();
    reload(&layer, "rule = []");
    assert!(layer.handle().limiter("api").is_none());
    assert_eq!(limiter.check(CLIENT).await.unwrap().remaining(), 1);
    reload(&layer, &rule("limit = '5/hour'"));
    assert_eq!(limiter.check_n(CLIENT, 3).await.unwrap().remaining(), 1);
    assert_eq!(passes(&layer, CLIENT, 3).await, 1);
}

async fn slots_stay_held(site: Site) {
    let layer = site.node(&rule("in_flight = 1"));
    let _held = layer.handle().limiter("api").unwrap().check(CLIENT).await.unwrap();
    reload(&layer, &rule("in_flight = 1"));
    assert_eq!(status(&layer, "/").await, 429);
    reload(&layer, &rule("in_flight = 2"));
    assert_eq!(status(&layer, "/").await, 200);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn a_hundred_reloads_under_load_lose_no_request_and_grant_nothing() {
    for site in [Site::in_memory(), Site::on_redis()] {
        let text = |round: usize| {
            let extra = named(&format!("extra-{}", round % 7), "limit = '1000000/s'");
            format!("{extra}{}", rule(&format!("limit = '{}/hour'", 300 - round % 2 * 100)))
        };
        let layer = site.node(&text(0));
        let (stop, sent) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicUsize::new(0)));
        let clients = [(); 8].map(|()| {
            let (layer, stop, sent) = (layer.clone(), stop.clone(), sent.clone());
            tokio::spawn(async move {
                let mut passed = 0;
                while !stop.load(SeqCst) {
                    let status = status(&layer, "/").await;
                    assert!(status == 200 || status == 429, "{status}");
                    passed += usize::from(status == 200);
                    sent.fetch_add(1, SeqCst);
                    tokio::task::yield_now().await;
                }
                passed
            })
        });
        for round in 1..=100 {
            let before = sent.load(SeqCst);
            reload(&layer, &text(round));
            while sent.load(SeqCst) < before + 5 && !clients.iter().any(|c| c.is_finished()) {
                tokio::task::yield_now().await;
            }
        }
        stop.store(true, SeqCst);
        let mut passed = 0;
        for client in clients {
            passed += client.await.unwrap();
        }
        assert_eq!(passed + passes(&layer, CLIENT, 301).await, 300);
    }
}

#[tokio::test]
async fn nodes_that_disagree_stay_within_the_larger_quota() {
    let site = Site::on_redis();
    for algorithm in ALGORITHMS {
        let text = |count| rule(&format!("limit = '{count}/min'; algorithm = '{algorithm}'"));
        let (old, new) = (site.node(&text(10)), site.node(&text(30)));
        let alone = site.node(&text(30));
        let (mut together, mut larger) = (0, 0);
        for _ in 0..30 {
            for _ in 0..10 {
                together += passes(&old, CLIENT, 1).await + passes(&new, CLIENT, 1).await;
            }
            larger += passes(&alone, OTHER, 20).await;
            site.wait(6);
        }
        assert!(
            larger * 9 / 10 <= together && together <= larger,
            "{algorithm}: {together} of {larger}"
        );
    }
}
