//! Keys that come from the user's own code.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use http::StatusCode;
use tower_quota::{Extracted, KeyExtractor, KeySource, Quota, RequestView, Rule, Rules, extract};

use crate::{
    setup::*,
    support::{
        http::{request, send, text},
        logs::Logs,
    },
};

struct Token;

impl KeyExtractor for Token {
    fn extract(&self, request: &RequestView<'_>) -> Extracted {
        match request.header("token") {
            None => Extracted::Missing,
            Some("staff") => Extracted::Skip,
            Some("bad") => Extracted::refuse(StatusCode::UNAUTHORIZED, "a \"bad\" token\n"),
            Some(token) => token.into(),
        }
    }
}

/// [`Token`] as a look-up that takes its time, and the number of look-ups.
fn looked_up() -> (KeySource, Arc<AtomicUsize>) {
    let lookups = Arc::new(AtomicUsize::new(0));
    let counted = lookups.clone();
    let source = extract::from_async(move |request| {
        counted.fetch_add(1, SeqCst);
        let found = Token.extract(request);
        async {
            tokio::task::yield_now().await;
            found
        }
    });
    (source, lookups)
}

#[tokio::test]
async fn an_extractor_yields_a_key_no_key_a_skip_or_a_refusal() {
    let rule = || Rule::new("token", ONE);
    let closure = |request: &RequestView<'_>| Token.extract(request);
    for rule in [rule().key(Token), rule().key(closure), rule().key(looked_up().0)] {
        let layer = layer([rule]);
        for (token, expected) in
            [("a", 200), ("a", 429), ("b", 200), ("staff", 200), ("staff", 200), ("bad", 401)]
        {
            assert_eq!(send(&layer, get("/").header("token", token)).await.status(), expected);
        }
        for expected in [200, 429] {
            assert_eq!(send(&layer, get("/")).await.status(), expected);
        }
        let body = text(send(&layer, get("/").header("token", "bad")).await).await;
        let problem: serde_json::Value = serde_json::from_str(&body).unwrap();
        assert_eq!(problem["detail"], "a \"bad\" token\n");
    }
}

#[test]
fn a_rules_file_names_an_extractor_that_code_registered() {
    let rules: Rules =
        "[[rule]]\nname = 'a'\nkey = ['token', 'method']\nlimit = '1/min'".parse().unwrap();
    let layer = builder([]).rules(rules).extractor("token", Token).build().unwrap();
    assert_eq!(["a", "b", "a"].map(|t| code(&layer, get("/").header("token", t))), [200, 200, 429]);
}

#[tokio::test]
async fn a_client_that_a_plain_rule_refuses_causes_no_look_up() {
    for key in [extract::ip(), extract::global()] {
        let (source, lookups) = looked_up();
        let slow = Rule::new("slow", Quota::per_minute(9)).key(source);
        let layer = layer([slow, Rule::new("plain", ONE).key(key)]);
        for expected in [200, 429, 429] {
            assert_eq!(send(&layer, get("/")).await.status(), expected);
        }
        assert_eq!(lookups.load(SeqCst), 1);
    }
}

#[tokio::test]
async fn rules_share_a_look_up_and_other_paths_do_without() {
    let (source, lookups) = looked_up();
    let rule = |name| Rule::new(name, ONE).path("/api").key(source.clone());
    let layer = layer([rule("a"), rule("b")]);
    assert_eq!(code(&layer, get("/")), 200);
    assert_eq!(send(&layer, get("/api")).await.status(), 200);
    assert_eq!(lookups.load(SeqCst), 1);
}

#[tokio::test]
async fn what_ends_at_the_look_up_costs_the_plain_rules_nothing() {
    let layer = layer([Rule::new("ip", ONE), Rule::new("slow", ONE).key(looked_up().0)]);
    let with = |token| send(&layer, get("/").header("token", token));
    assert_eq!(send(&layer, request(OTHER, "/").header("token", "spent")).await.status(), 200);

    assert_eq!(with("spent").await.status(), 429);
    assert_eq!(with("bad").await.status(), 401);
    let mut pending = Pending::new();
    assert!(pending.start(with("abandoned")).is_none());
    pending.abandon(0);
    assert_eq!(with("fresh").await.status(), 200);
}

#[derive(Clone)]
struct User(u64);

fn by_user() -> Rule {
    Rule::new("user", ONE).key(extract::extension(|user: &User| user.0))
}

#[test]
fn an_extension_is_read_and_anonymous_requests_raise_no_alarm() {
    let (logs, layer) = (Logs::capture(), layer([by_user()]));
    assert_eq!([1, 2, 1].map(|id| code(&layer, get("/").extension(User(id)))), [200, 200, 429]);
    assert_eq!(code(&layer, get("/")), 200);
    assert_eq!(logs.count("auth layer"), 0);
}

#[test]
fn an_auth_layer_that_runs_too_late_is_warned_of_once() {
    let (logs, layer) = (Logs::capture(), layer([by_user()]));
    assert_eq!([(); 3].map(|()| code(&layer, get("/"))), [200, 429, 429]);
    assert_eq!((logs.count("auth layer"), logs.count("User")), (1, 1), "{}", logs.text());
}
