//! Costs from a list of conditions and from a key source.

use tower_quota::{Match, Quota, RateLimitLayer, Rule, Rules, extract};

use crate::{
    setup::*,
    support::http::{header, send},
};

async fn cost(layer: RateLimitLayer, request: &str) -> u64 {
    100 - decisions(&layer, parse(request)).await[0].2
}

#[tokio::test]
async fn the_first_condition_that_matches_sets_the_cost() {
    let text = rule(
        "cost = [{ prefix = '/free', cost = 0 }, { path = '/export', cost = 10 }, { methods = 'POST', cost = 3 }]",
    );
    let in_code = Rule::new("api", Quota::per_hour(100)).cost([
        (Match::new().prefix("/free"), 0),
        (Match::new().path("/export"), 10),
        (Match::new().methods([http::Method::POST]), 3),
    ]);
    for rules in [rules(&text), Rules::new().rule(in_code)] {
        for (request, expected) in [
            ("/", 1),
            ("POST /export", 10),
            ("POST /", 3),
            ("POST /free/a", 0),
            ("//export/", 10),
            ("/free/../export", 10),
            ("/free/../other", 1),
        ] {
            let layer = builder(rules.clone()).build().unwrap();
            assert_eq!(cost(layer, request).await, expected, "{request}");
        }
    }
}

#[tokio::test]
async fn a_source_gives_a_number_or_counts_as_one() {
    let values = [("25", 25), ("+25", 25), ("007", 7), ("0", 0), ("2.1", 3), ("1e1", 10)];
    let fractions = [(".5", 1), (".5e2", 50), ("+.5e2", 50)];
    let no_numbers =
        ["", "-5", "abc", "5x", "NaN", "inf", "0x10", "1,000", ".", "++5"].map(|text| (text, 1));
    for source in ["header:account", "account", "slow_account"] {
        let layer = || layer(&rule(&format!("cost = '{source}'")));
        assert_eq!(cost(layer(), "/").await, 1);
        for (value, expected) in values.into_iter().chain(fractions).chain(no_numbers) {
            assert_eq!(cost(layer(), &format!("/ | account: {value}")).await, expected, "{value}");
        }
    }
}

#[tokio::test]
async fn a_repeated_value_costs_the_most() {
    for request in ["/?n=40&n=2", "/?n=2&n=40", "/?n=&n=40"] {
        let rule = Rule::new("api", Quota::per_hour(100)).cost(extract::query("n"));
        assert_eq!(cost(builder(Rules::new().rule(rule)).build().unwrap(), request).await, 40);
    }
}

#[tokio::test]
async fn a_huge_cost_is_refused_and_overflows_nothing() {
    for algorithm in
        ["token-bucket", "leaky-bucket", "fixed-window", "sliding-window", "sliding-log"]
    {
        let layer = layer(&rule(&format!("cost = 'query:n'; algorithm = '{algorithm}'")));
        for huge in ["4294967296", "18446744073709551615", "18446744073709551617", "1e999"] {
            let response = send(&layer, get(&format!("/?n={huge}"))).await;
            assert_eq!((response.status().as_u16(), header(&response, "retry-after")), (429, None));
        }
        assert_eq!(code(&layer, get("/?n=100")).await, 200, "{algorithm}");
    }
}
