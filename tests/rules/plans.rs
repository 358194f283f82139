//! Plans and overrides.

use tower_quota::{Quota, RateLimitLayer, Rule, Rules, extract};

use crate::{
    site::*,
    support::http::{CLIENT, header, passes, send},
};

in_both_stores!(
    an_override_comes_before_a_plan_and_that_before_the_limit,
    a_changed_plan_applies_at_once_and_keeps_what_was_used,
    what_was_used_drains_at_the_faster_rate,
    overrides_take_addresses_and_keys_of_several_parts,
    a_monthly_quota_ends_with_the_calendars_month,
);

fn selling(site: &Site, fields: &str) -> RateLimitLayer {
    let text = rule(&format!("key = 'header:x-api-key'; plan = 'tier'; {fields}"));
    site.builder(&text).extractor("tier", extract::header("x-plan")).build().unwrap()
}

async fn bought(layer: &RateLimitLayer, key: &str, plan: &str, count: usize) -> usize {
    admitted(layer, count, || with_key(key).header("x-plan", plan)).await
}

async fn an_override_comes_before_a_plan_and_that_before_the_limit(site: Site) {
    let from_text = selling(
        &site,
        "limit = '2/h'; plans = { pro = '5/h', staff = 'unlimited' }; \
         overrides = { vip = '7/h', banned = '0/h' }",
    );
    let from_code = site.node("rule = []");
    let rule = Rule::new("code", Quota::per_hour(2))
        .key(extract::header("x-api-key"))
        .plan(extract::header("x-plan"))
        .plans([("pro", Quota::per_hour(5)), ("staff", Quota::unlimited())])
        .overrides([("vip", Quota::per_hour(7)), ("banned", Quota::per_hour(0))]);
    from_code.handle().reload(Rules::new().rule(rule)).unwrap();
    for layer in [&from_code, &from_text] {
        for (key, plan, expected) in [
            ("a", "", 2),
            ("b", "unheard-of", 2),
            ("c", "pro", 5),
            ("d", "staff", 20),
            ("vip", "pro", 7),
            ("banned", "staff", 0),
        ] {
            assert_eq!(bought(layer, key, plan, 20).await, expected, "{key}");
        }
    }
    let response = send(&from_text, with_key("e").header("x-plan", "pro")).await;
    assert_eq!(header(&response, "ratelimit-policy"), Some("\"api\";q=5;w=3600"));
    let limiter = from_text.handle().limiter("api").unwrap();
    assert_eq!(limiter.with_plan("pro").peek("e").await.remaining(), 4);
}

async fn a_changed_plan_applies_at_once_and_keeps_what_was_used(site: Site) {
    for algorithm in ALGORITHMS {
        let fields =
            format!("limit = '2/h'; plans = {{ pro = '10/h' }}; algorithm = '{algorithm}'");
        let layer = selling(&site, &fields);
        assert_eq!(bought(&layer, "a", "free", 5).await, 2, "{algorithm}");
        assert_eq!(bought(&layer, "a", "pro", 5).await, 5, "{algorithm}");
        assert_eq!(bought(&layer, "a", "free", 5).await, 0, "{algorithm}");
        assert_eq!(bought(&layer, "a", "pro", 5).await, 3, "{algorithm}");
    }
}

async fn what_was_used_drains_at_the_faster_rate(site: Site) {
    let layer = selling(&site, "limit = '5/day'; plans = { pro = '10/min' }");
    assert_eq!(bought(&layer, "down", "pro", 10).await, 10);
    assert_eq!(bought(&layer, "up", "free", 10).await, 5);
    site.wait(60);
    assert_eq!(bought(&layer, "down", "free", 20).await, 5);
    assert_eq!(bought(&layer, "up", "pro", 20).await, 10);
}

async fn overrides_take_addresses_and_keys_of_several_parts(site: Site) {
    let layer = site.node(&rule(
        "limit = '1/h'; [rule.overrides]; '203.0.113.7' = '3/h'; '2001:db8:0:100::/56' = '4/h'",
    ));
    for (client, expected) in [(CLIENT, 3), (OTHER, 1), ("2001:db8:0:1ff::9", 4)] {
        assert_eq!(passes(&layer, client, 9).await, expected, "{client}");
    }
    let fields =
        "limit = '1/h'; key = ['header:x-api-key', 'method']; overrides = { 'a|GET' = '3/h' }";
    reload(&layer, &rule(fields));
    assert_eq!(admitted(&layer, 9, || with_key("a")).await, 3);
    assert_eq!(admitted(&layer, 9, || with_key("a").method("PUT")).await, 1);
}

async fn a_monthly_quota_ends_with_the_calendars_month(site: Site) {
    let layer = selling(
        &site,
        "limit = '1/month'; plans = { pro = '3/month' }; algorithm = 'fixed-window'",
    );
    // The clock starts on the first of January.
    for (days, expected) in [(0, 3), (30, 0), (1, 3), (27, 0), (1, 3)] {
        site.wait(days * 86_400);
        assert_eq!(bought(&layer, "a", "pro", 5).await, expected, "{days}");
    }
}
