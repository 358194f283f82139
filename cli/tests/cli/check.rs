//! `check`: exit 0, or 2 with the reason.

use crate::support::{Folder, assert_has, rule};

const PER_IP: &str = "[[rule]]\nname = 'per-ip'\nlimit = '50/s'\n";

#[test]
fn good_rules_pass() {
    let folder = Folder::with_rules(&(rule("limit = '5/min'; key = 'header:x-api-key'") + PER_IP));
    assert_has(&folder.run("check rules.toml").success(), &["rules.toml is valid: 2 rules"]);
    let sample = Folder::with_rules(include_str!("../../src/sample/rules.toml"));
    sample.run("check rules.toml").success();
}

#[test]
fn what_would_stop_the_layer_from_building_fails() {
    for (rules, reason) in [
        ("[[rule]\n".into(), "line 1"),
        (rule("limit = '5/fortnight'"), "`limit`"),
        (rule("limit = '5/min'; brust = 3"), "brust"),
        (rule("limit = '5/min'; overrides = { '10.0.0.0/8' = '9/min' }"), "`overrides`"),
    ] {
        Folder::with_rules(&rules).run("check rules.toml").fails_with(&["rules.toml", reason]);
    }
    Folder::with_rules("").run("check missing.toml").fails_with(&["missing.toml"]);
}

#[test]
fn extractors_must_be_named() {
    let folder = Folder::with_rules(&rule(
        "limit = '5/min'; key = 'account'; plan = 'tier'; plans = { pro = '9/min' }",
    ));
    folder.run("check rules.toml").fails_with(&["--extractor account"]);
    folder.run("check rules.toml --extractor account").fails_with(&["--extractor tier"]);
    folder.run("check rules.toml --extractor account --extractor tier").success();
    folder.run("check rules.toml --extractor account,tier").success();
}

#[test]
fn an_in_flight_rule_may_queue_with_or_without_a_store() {
    let folder = Folder::with_rules(&rule("in_flight = 2; max_wait = '1s'"));
    folder.run("check rules.toml").success();
    folder.run("check rules.toml --with-store").success();
}

#[test]
fn a_rule_that_can_never_match_fails() {
    let rules =
        format!("[[exempt]]\npath = '/login'\n{}", rule("limit = '5/min'; path = '/login'"));
    Folder::with_rules(&rules).run("check rules.toml").fails_with(&[
        "1 problem",
        "\"limit\"",
        "never",
    ]);
}

#[test]
fn a_key_that_clients_can_invent_needs_a_rule_on_the_address() {
    let folder = Folder::with_rules(&rule("limit = '5/min'; key = 'header:x-api-key'"));
    folder.run("check rules.toml").fails_with(&["\"limit\"", "header:x-api-key"]);
    folder.run("check rules.toml --allow-invented-keys").success();
}
