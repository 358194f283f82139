//! Which requests a rule, an exception and an exemption apply to.

use axum::{Router, body::Body, routing};
use http::{Method, request::Builder};
use tower::ServiceExt;
use tower_quota::{Match, Quota, RateLimitLayerBuilder, Rule};

use crate::{
    setup::*,
    support::http::{header, request, send},
};

fn closed() -> Rule {
    Rule::new("closed", Quota::per_minute(0))
}

fn applies(rule: Rule, request: Builder) -> bool {
    code(&layer([rule]), request) == 429
}

#[test]
fn no_spelling_of_a_path_gets_round_its_limit() {
    for path in [
        "/a/login",
        "/a//login",
        "//a/login",
        "/a/login/",
        "/a/login//",
        "/a/login/.",
        "/a/./login",
        "/b/../a/login",
        "/../../a/login",
        "/a/login/x/..",
        "/%61/%6Cogin",
        "/a%2flogin",
        "/a/%2e/login",
        "/a/b/%2E%2e/login",
        "/a/login?x=/..",
        "http://example.com/a/login",
    ] {
        for pattern in ["/a/login", "/a/login/", "/{x}/login", "/a/{*rest}"] {
            assert!(applies(closed().path(pattern), get(path)), "{pattern} on {path}");
        }
    }
}

#[test]
fn other_paths_are_left_alone() {
    for path in ["/", "/a", "/a/login2", "/a/login/x", "/A/login", "/a/.login", "/a/%256Cogin", "*"]
    {
        assert!(!applies(closed().path("/a/login"), get(path)), "{path}");
    }
}

#[test]
fn patterns_follow_axum() {
    let deep = "/s".repeat(40);
    for (pattern, path, expected) in [
        ("/", "/", true),
        ("/", "//", true),
        ("/users/{id}", "/users/..", true),
        ("/users/{id}", "/users/a%2Fb", true),
        ("/users/{id}", "/users/a/b", false),
        ("/users/{id}", "/users", false),
        ("/api/{*rest}", "/api/a/b/c", true),
        ("/api/{*rest}", "/api/../x", true),
        ("/api/{*rest}", "/api", false),
        ("/v{version}/x", "/v2/x", true),
        ("/{name}.json", "/a.json", true),
        ("/{name}.json", "/a.xml", false),
        ("/café", "/caf%C3%A9", true),
        ("/caf%C3%A9", "/caf%c3%a9", true),
        (&deep, &deep, true),
        (&deep, &deep[2..], false),
    ] {
        assert_eq!(applies(closed().path(pattern), get(path)), expected, "{pattern} on {path}");
    }
}

#[test]
fn every_rule_that_matches_applies_and_each_only_once() {
    let five = |name| Rule::new(name, Quota::per_minute(5));
    let layer = layer([
        five("api").path("/api/{*rest}"),
        five("other").path("/other"),
        five("login").path("/api/login").path("/api/{action}"),
    ]);
    let response = now(send(&layer, get("/api/login")));
    assert_eq!(header(&response, "ratelimit"), Some(r#""api";r=4;t=12, "login";r=4;t=12"#));
}

#[tokio::test]
async fn a_layer_inside_a_nested_router_sees_the_full_path() {
    let inner = || {
        let limits = layer([Rule::new("login", ONE).path("/api/login")]);
        Router::new().route("/login", routing::get(async || ())).layer(limits)
    };
    for app in [Router::new().nest("/api", inner()), Router::new().nest_service("/api", inner())] {
        for expected in [200, 429] {
            let response = app.clone().oneshot(get("/api/login").body(Body::empty()).unwrap());
            assert_eq!(response.await.unwrap().status(), expected);
        }
    }
}

#[test]
fn a_get_rule_covers_head() {
    let covered = |listed: Method| {
        ["GET", "HEAD", "POST"]
            .map(|m| applies(closed().methods([listed.clone()]), get("/").method(m)))
    };
    assert_eq!(covered(Method::GET), [true, true, false]);
    assert_eq!(covered(Method::HEAD), [false, true, false]);
    assert_eq!(covered(Method::POST), [false, false, true]);
}

/// A closed layer with this many exemptions that no test's request matches.
fn among(others: usize) -> RateLimitLayerBuilder {
    let other =
        |n| Match::new().path(format!("/other/{n}")).path("/healthz").methods([Method::PUT]);
    (0..others).map(other).fold(builder([closed()]), RateLimitLayerBuilder::exempt)
}

#[test]
fn a_favour_needs_both_the_raw_and_the_normal_path() {
    let public = Match::new().path("/public/{*rest}").path("/healthz");
    let exempt = |others| among(others).exempt(public.clone()).build().unwrap();
    for layer in [exempt(0), exempt(50), layer([closed().except(public.clone())])] {
        for (path, expected) in [
            ("/healthz", 200),
            ("/healthz?full", 200),
            ("/public/a%20b/", 200),
            ("/public/../admin", 429),
            ("/public/%2e%2e%2fadmin", 429),
            ("/admin/../public/a", 429),
            ("/admin/../healthz", 429),
            ("/healthz/", 429),
        ] {
            assert_eq!(code(&layer, get(path)), expected, "{path}");
        }
    }
}

#[test]
fn all_that_an_exemption_gives_must_match() {
    let probe = Match::new().path("/healthz").methods([Method::GET]).ips(["203.0.113.0/24"]);
    for others in [0, 50] {
        let pathless = Match::new().methods([Method::OPTIONS]);
        let layer = among(others).exempt(probe.clone()).exempt(pathless).build().unwrap();
        for exempt in [get("/healthz"), get("/").method("OPTIONS")] {
            let exempt = now(send(&layer, exempt));
            assert_eq!((exempt.status().as_u16(), exempt.headers().len()), (200, 0));
        }
        for near_miss in [get("/"), get("/healthz").method("POST"), request(OTHER, "/healthz")] {
            assert_eq!(code(&layer, near_miss), 429);
        }
    }
}

#[test]
fn an_exception_holds_for_its_own_rule_alone() {
    let layer = layer([closed().except(Match::new().path("/open")), Rule::new("other", ONE)]);
    assert_eq!([(); 2].map(|()| code(&layer, get("/open"))), [200, 429]);
}
