//! Classes and ranges of responses, `reset_on`, lists of blocks, and families of header fields.

use axum::body::Body;
use http::{Request, Response};
use tower::{Layer, ServiceExt, service_fn};
use tower_quota::{Headers, ManualClock, Quota, Rule, Rules};

use crate::{
    setup::*,
    support::http::{header, send},
};

#[tokio::test]
async fn a_class_or_a_range_counts_its_statuses_and_no_others() {
    let in_code = Rule::new("api", Quota::per_hour(1)).count([400..=499]);
    let texts = ["'4xx'", "['4XX']", "'400-499'", "[400, ' 401 - 498 ', '499']"];
    let texts =
        texts.map(|count| rules(&named("api", &format!("limit = '1/hour'; count = {count}"))));
    for rules in texts.into_iter().chain([Rules::new().rule(in_code)]) {
        for (status, next) in [(399, 200), (400, 429), (451, 429), (499, 429), (500, 200)] {
            let layer = builder(rules.clone()).build().unwrap();
            assert_eq!(codes(&layer, &[&format!("/?status={status}"), "/"]).await, [status, next]);
        }
    }
}

const LOGIN: &str =
    "limit = '3/hour'; count = ['4xx', 'unauthenticated']; reset_on = '2xx'; methods = 'GET'";

#[tokio::test]
async fn a_success_gives_the_whole_quota_back() {
    let (layer, bad) = (layer(&named("login", LOGIN)), "/?status=401");
    let requests = [bad, bad, "/?status=204", bad, bad, "/?status=302", bad, "/"];
    assert_eq!(codes(&layer, &requests).await, [401, 401, 204, 401, 401, 302, 401, 429]);
}

#[tokio::test]
async fn a_failed_grpc_call_is_no_success_though_its_status_is_200() {
    for (code, left) in [("0", 2), ("5", 1), ("16", 0)] {
        let layer = layer(&named("login", LOGIN));
        assert_eq!(codes(&layer, &["/?status=401"]).await, [401]);
        let grpc = service_fn(async |_: Request<Body>| {
            let response = Response::builder().header("content-type", "application/grpc");
            response.header("grpc-status", code).body(Body::empty())
        });
        layer.layer(grpc).oneshot(get("/").body(Body::empty()).unwrap()).await.unwrap();
        assert_eq!(decisions(&layer, get("/")).await[0].2, left, "{code}");
    }
}

#[tokio::test]
async fn each_block_takes_the_next_duration_of_a_list() {
    let clock = ManualClock::new();
    let rules = rules(&named("login", "limit = '1/s'; block_for = ['1m', '5m']"));
    let layer = builder(rules).clock(clock.clone()).build().unwrap();
    for expected in ["60", "300", "300"] {
        assert_eq!(code(&layer, get("/")).await, 200);
        assert_eq!(header(&send(&layer, get("/")).await, "retry-after"), Some(expected));
        clock.advance(secs(301));
    }
}

#[tokio::test]
async fn responses_carry_each_family_that_is_listed() {
    let (draft_10, draft_12) = (Some("\"api\";r=99;t=36"), Some("\"api\";a=99;w=36"));
    let text = |headers| builder(rules(&format!("headers = {headers}\n{}", rule(""))));
    let both = builder(rules(&rule(""))).headers([Headers::Ietf, Headers::XRateLimit]);
    for (builder, expected) in [
        (text("'ietf-12'"), (draft_12, None)),
        (text("['X-RateLimit', 'ietf_12']"), (draft_12, Some("99"))),
        (text("['none']"), (None, None)),
        (both, (draft_10, Some("99"))),
    ] {
        let response = send(&builder.build().unwrap(), get("/")).await;
        let fields = (header(&response, "ratelimit"), header(&response, "x-ratelimit-remaining"));
        assert_eq!(fields, expected);
    }
}
