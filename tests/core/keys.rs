//! The built-in forms of a key, lists of them, and requests that have none.

use axum::{Router, body::Body, routing};
use http::{HeaderValue, request::Builder};
use tower::ServiceExt;
use tower_quota::{KeySource, OnMissingKey, RateLimitLayer, Rule, extract};

use crate::{
    setup::*,
    support::http::{CLIENT, request, send, text},
};

fn by(form: &str) -> Rule {
    Rule::new("test", ONE).key(form.parse::<KeySource>().unwrap())
}

fn key(rule: Rule, request: Builder) -> String {
    let layer = builder([rule]).expose_verdict(true).build().unwrap();
    verdict(&layer, request).decisions()[0].key().to_string()
}

#[test]
fn each_form_reads_its_part_of_the_request() {
    let cookies = |lines: &[&str]| lines.iter().fold(get("/"), |r, line| r.header("cookie", *line));
    for (form, request, expected) in [
        ("ip", get("/"), CLIENT),
        ("global", get("/"), "global"),
        ("method", get("/").method("PATCH"), "PATCH"),
        ("header:X-Api-Key", get("/").header("x-api-key", "Abc"), "Abc"),
        ("header:k", get("/").header("k", "first").header("k", "second"), "first"),
        ("query:k", get("/?kk=1&k=a%20b+c&z"), "a b c"),
        ("query:k", get("/?%6b=a&k=%61"), "a"),
        ("cookie:sid", cookies(&["sid2=x; xsid=y; sid=a=b; sid=z"]), "a=b"),
        ("cookie:sid", cookies(&["theme=dark", "sid=\"%61\"", "sid=z"]), "a"),
        ("cookie:sid", cookies(&["sid; %73id = a "]), "a"),
        ("host", get("/").header("host", "API.Example.com.:8443"), "api.example.com"),
        ("host", get("/").header("host", "[::1]:80"), "[::1]"),
        ("host", get("/").header("host", "[::1]"), "[::1]"),
        ("host", get("https://example.org:1/").header("host", "other"), "example.org"),
    ] {
        assert_eq!(key(by(form), request), expected, "{form}");
    }
}

#[test]
fn a_capture_is_decoded_and_comes_from_the_raw_match_first() {
    for (pattern, path, expected) in [
        ("/users/{id}/posts", "/users/%61nn/posts", "ann"),
        ("/users/{id}/posts", "/users/a%2Fb/posts", "a/b"),
        ("/users/{id}/posts", "/users/%2561/posts", "%61"),
        ("/users/{id}/posts", "//users/%2561/./posts/", "%61"),
        ("/users/{*id}", "/users/ann/../bob", "ann/../bob"),
    ] {
        assert_eq!(key(by("param:id").path(pattern), get(path)), expected, "{path}");
    }
}

#[test]
fn without_a_router_the_route_is_the_pattern_that_matched() {
    let rule = by("route").path("/users/{id}").path("/teams/{id}");
    assert_eq!(key(rule, get("/teams/7")), "/teams/{id}");
}

#[tokio::test]
async fn under_axum_all_paths_of_a_route_share_a_bucket() {
    let ok = routing::get(async || ());
    let app = Router::new().route("/users/{id}", ok.clone()).route("/teams/{id}", ok);
    let app = app.layer(layer([by("route")]));
    for (path, expected) in [("/users/1", 200), ("/users/2", 429), ("/teams/1", 200)] {
        let response = app.clone().oneshot(get(path).body(Body::empty()).unwrap()).await;
        assert_eq!(response.unwrap().status(), expected, "{path}");
    }
}

#[test]
fn a_query_key_with_two_values_is_a_400_that_costs_nothing() {
    let layer = layer([Rule::new("ip", ONE), by("query:k")]);
    let response = now(send(&layer, get("/?k=a&k=b")));
    assert_eq!(response.status(), 400);
    assert!(now(text(response)).contains("`k`"));
    assert_eq!(code(&layer, get("/?k=a")), 200);
}

#[test]
fn the_parts_of_a_key_do_not_run_together() {
    let layer = layer([Rule::new("test", ONE).key([extract::header("a"), extract::header("b")])]);
    let pairs = [("aa", "b"), ("a", "ab"), ("a|", "b"), ("a", "|b"), ("a\\", "|b"), ("a\\|", "b")];
    for expected in [200, 429] {
        let codes = pairs.map(|(a, b)| code(&layer, get("/").header("a", a).header("b", b)));
        assert_eq!(codes, [expected; 6]);
    }
}

#[test]
fn a_list_may_hold_the_address() {
    let layer = layer([Rule::new("test", ONE).key([extract::ip(), extract::method()])]);
    let calls = [(CLIENT, "GET"), (CLIENT, "PUT"), (OTHER, "GET"), (CLIENT, "GET")];
    let codes = calls.map(|(peer, method)| code(&layer, request(peer, "/").method(method)));
    assert_eq!(codes, [200, 200, 200, 429]);
}

#[test]
fn long_and_binary_keys_are_told_apart() {
    let layer = layer([by("header:k")]);
    let value = |last| HeaderValue::from_bytes(&[&[0xff; 8_000][..], &[last]].concat()).unwrap();
    let codes = [0xfe, 0xfd, 0xfe].map(|last| code(&layer, get("/").header("k", value(last))));
    assert_eq!(codes, [200, 200, 429]);
}

#[test]
fn a_request_without_its_key_is_counted_under_its_address() {
    for form in ["header:k", "query:k", "cookie:k"] {
        let layer = layer([by(form)]);
        let empty = get("/?k=").header("k", "").header("cookie", "k=");
        let codes = [get("/"), empty, request(OTHER, "/")].map(|request| code(&layer, request));
        assert_eq!(codes, [200, 429, 200], "{form}");
    }
}

#[test]
fn no_key_that_a_client_sends_spends_the_quota_of_an_address() {
    let alone = layer([by("header:k")]);
    let listed = layer([Rule::new("test", ONE).key([extract::header("k"), extract::method()])]);
    for layer in [alone, listed] {
        for forged in [CLIENT.to_owned(), format!("\\@{CLIENT}")] {
            assert_eq!(code(&layer, request(OTHER, "/").header("k", forged)), 200);
        }
        assert_eq!(code(&layer, get("/")), 200);
    }
}

#[test]
fn a_missing_key_may_skip_the_rule_or_refuse_the_request() {
    let under = |policy| -> RateLimitLayer { layer([by("header:k").on_missing_key(policy)]) };
    let (skip, refuse) = (under(OnMissingKey::Skip), under(OnMissingKey::Refuse));
    assert_eq!([code(&skip, get("/")), code(&skip, get("/"))], [200, 200]);

    let response = now(send(&refuse, get("/")));
    assert_eq!(response.status(), 400);
    assert!(now(text(response)).contains("header:k"));
    for layer in [skip, refuse] {
        assert_eq!([(); 2].map(|()| code(&layer, get("/").header("k", "a"))), [200, 429]);
    }
}
