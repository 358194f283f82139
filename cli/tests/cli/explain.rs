//! `explain`: one request, rule by rule.

use crate::support::{Folder, assert_has};

const RULES: &str = r#"
    trusted_proxies = ["10.0.0.0/8"]

    [[exempt]]
    path = "/healthz"

    [[rule]]
    name = "per-ip"
    limit = "50/s"
    burst = 100

    [[rule]]
    name = "login"
    path = "/login"
    methods = ["POST"]
    in_flight = 2

    [[rule]]
    name = "api"
    when = { host = "api.example.com" }
    key = "header:x-api-key"
    on_missing_key = "refuse"
    limit = "1000/hour"
    plan = "tier"
    plans = { pro = "9000/hour" }
    cost = [{ path = "/export", cost = 10 }]
"#;

fn explain(arguments: &[&str]) -> String {
    Folder::with_rules(RULES)
        .run_with(&[&["explain", "rules.toml"], arguments].concat(), b"")
        .success()
}

#[test]
fn it_shows_the_client_and_each_rules_key_quota_and_cost() {
    let request =
        ["get", "https://api.example.com/export", "--peer", "10.0.0.1", "--extractor", "tier=pro"];
    let text = explain(
        &[&request[..], &["-H", "X-Forwarded-For: 198.51.100.7", "-H", "x-api-key:k1"]].concat(),
    );
    assert_has(
        &text,
        &[
            "Client: 198.51.100.7, through the proxy 10.0.0.1",
            "per-ip yes key 198.51.100.7; quota 50/s, burst 100; cost 1",
            "api yes key k1; quota 9000/hour (plan pro); cost 10",
            "login no",
        ],
    );
}

#[test]
fn it_says_why_a_rule_does_not_apply() {
    let line = |arguments: &[&str], rule: &str| {
        explain(arguments).lines().find(|line| line.starts_with(rule)).unwrap().to_owned()
    };
    assert_has(&line(&["GET", "/login"], "login"), &["login no", "method"]);
    assert_has(&line(&["POST", "/logout"], "login"), &["login no", "path"]);
    assert_has(&line(&["POST", "/login"], "login"), &["login yes", "2 in flight"]);
    assert_has(&line(&["GET", "http://api.example.com"], "api"), &["api rejects 400", "x-api-key"]);
    assert_has(&explain(&["GET", "/healthz"]), &["exempt"]);
}

#[test]
fn an_untrusted_peers_header_is_not_believed() {
    let text =
        explain(&["GET", "/", "--peer", "203.0.113.9:4000", "-H", "x-forwarded-for: 198.51.100.7"]);
    assert_has(&text, &["Client: 203.0.113.9", "key 203.0.113.9"]);
}

#[test]
fn bad_arguments_are_named() {
    let folder = Folder::with_rules(RULES);
    folder.run("explain rules.toml GET example.com").fails_with(&["must start with"]);
    folder.run("explain rules.toml GET / -H novalue").fails_with(&["NAME: VALUE"]);
    folder.run("explain rules.toml GET / --peer localhost").fails_with(&["--peer"]);
    folder.run("explain rules.toml GET / --extractor teir=pro").fails_with(&["\"teir\""]);
}

#[test]
fn a_body_gives_its_key_and_cost() {
    let folder = Folder::with_rules(
        "[[rule]]\nname = 'tokens'\nlimit = '99/min'\nkey = 'json:/model'\ncost = 'json:/n'",
    );
    folder.write("twice.json", r#"{"model":"a","n":1,"n":2}"#);
    let explain = |body| folder.run_with(&["explain", "rules.toml", "POST", "/", "-d", body], b"");
    assert_has(&explain(r#"{"model":"large","n":7}"#).success(), &["key large", "cost 7"]);
    assert_has(&explain("@twice.json").success(), &["400", "`json:/n` comes twice"]);
    explain("@absent.json").fails_with(&["cannot read absent.json"]);
}
