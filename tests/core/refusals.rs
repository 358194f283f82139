//! What a refused HTTP client gets.

use axum::{Router, body::Body, routing};
use http::Response;
use http_body::Body as _;
use serde_json::{Value, json};
use tower::ServiceExt;
use tower_http::cors::CorsLayer;
use tower_quota::{Quota, ResponseBody, Rule};

use crate::{
    setup::*,
    support::http::{header, send, text},
};

pub fn problem(response: Response<Body>) -> Value {
    assert_eq!(header(&response, "content-type"), Some("application/problem+json"));
    serde_json::from_str(&now(text(response))).unwrap()
}

#[test]
fn the_body_is_a_problem_that_names_the_rules_that_refused() {
    let rules = [("\"a\"", ONE), ("roomy", Quota::per_minute(9)), ("b", Quota::per_hour(1))];
    let (layer, clock) = timed(rules.map(|(name, quota)| Rule::new(name, quota)));
    assert_eq!(code(&layer, get("/")), 200);
    let expected = json!({
        "type": "https://iana.org/assignments/http-problem-types#quota-exceeded",
        "title": "The quota is used up",
        "status": 429,
        "violated-policies": ["\"a\"", "b"],
    });
    assert_eq!(problem(now(send(&layer, get("/")))), expected);
    clock.advance(secs(60));
    assert_eq!(problem(now(send(&layer, get("/"))))["violated-policies"], json!(["b"]));
}

#[test]
fn retry_after_is_rounded_up_and_never_zero() {
    for (quota, expected) in [(Quota::per_second(5), "1"), (Quota::new(1, millis(2_001)), "3")] {
        let layer = layer([Rule::new("a", quota.burst(1))]);
        assert_eq!(code(&layer, get("/")), 200);
        assert_eq!(header(&now(send(&layer, get("/"))), "retry-after"), Some(expected));
    }
}

#[test]
fn a_callback_replaces_the_refusal_and_still_gets_the_fields() {
    let builder = builder([Rule::new("a", ONE)]).on_refusal(|refusal, request| {
        let rules: Vec<_> = refusal.rules().collect();
        let body = format!("{} {rules:?} {:?}", request.path(), refusal.retry_after());
        Response::builder().status(418).header("x-own", "yes").body(body).unwrap()
    });
    let layer = builder.build().unwrap();
    assert_eq!(code(&layer, get("/tea")), 200);
    let response = now(send(&layer, get("/tea")));
    assert_eq!(response.status(), 418);
    let fields = ["x-own", "retry-after", "ratelimit"].map(|name| header(&response, name).unwrap());
    assert_eq!(fields, ["yes", "60", "\"a\";r=0;t=60"]);
    assert_eq!(now(text(response)), "/tea [\"a\"] Some(60s)");
}

#[test]
fn a_callbacks_own_retry_after_stays() {
    let builder = builder([Rule::new("a", ONE)])
        .on_refusal(|_, _| Response::builder().header("retry-after", 90).body("").unwrap());
    let layer = builder.build().unwrap();
    let [_, refused] = [(); 2].map(|()| now(send(&layer, get("/"))));
    assert_eq!(refused.headers().get_all("retry-after").iter().collect::<Vec<_>>(), ["90"]);
}

#[test]
fn a_refusal_passes_through_cors_outside_it() {
    let stack = tower::ServiceBuilder::new()
        .layer(CorsLayer::permissive())
        .layer(layer([Rule::new("a", Quota::per_minute(0))]));
    let app = Router::new().route("/", routing::get(async || ())).layer(stack);
    let request = get("/").header("origin", "https://example.com").body(Body::empty()).unwrap();
    let response = now(app.oneshot(request)).unwrap();
    assert_eq!(response.status(), 429);
    assert_eq!(header(&response, "access-control-allow-origin"), Some("*"));
}

#[test]
fn bodies_know_their_size_and_their_end() {
    let layer = layer([Rule::new("a", ONE)]);
    let [passed, refused] = [(); 2].map(|()| now(send(&layer, get("/"))));
    assert!(passed.body().is_end_stream() && !refused.body().is_end_stream());
    assert_eq!(passed.body().size_hint().exact(), Some(0));
    assert_eq!(refused.body().size_hint().exact(), Some(now(text(refused)).len() as u64));
    assert!(ResponseBody::<Body>::default().is_end_stream());
}
