//! The report says what the log cannot tell, and only that.

use crate::support::{Folder, assert_has, envoy, gets, rule, totals};

fn notes(rules: &str, log: &str) -> Vec<String> {
    serde_json::from_value(Folder::with_rules(rules).replay(log, "")["notes"].clone()).unwrap()
}

#[test]
fn what_the_log_lacks_is_named() {
    let combined = gets("192.0.2.1", 0..3);
    let bare = r#"{"ts":1772452800.5,"ip":"192.0.2.1","method":"GET","path":"/"}"#;
    for (fields, log, phrase) in [
        ("limit = '5/min'; key = 'header:x-api-key'", &*combined, "lacks its key header:x-api-key"),
        ("limit = '5/min'; key = ['account', 'method']", &combined, "--field account=FIELD"),
        ("limit = '5/min'; key = 'cookie:sid'", &combined, "lacks its key cookie:sid"),
        ("limit = '5/min'; key = 'basic'", &combined, "--field header:authorization=FIELD"),
        ("limit = '5/min'; key = 'route'", &combined, "lacks its key route"),
        ("limit = '5/min'; plan = 'tier'; plans = { pro = '9/min' }", &combined, "lacks tier"),
        ("limit = '5/min'; when = { host = 'a.example' }", &combined, "lacks host"),
        ("limit = '5/min'; key = 'json:/model'", &combined, "needs json:/model from the request's"),
        ("limit = '5/min'; cost = 'form:n'", &combined, "needs form:n from the request's body"),
        ("in_flight = 2", &combined, "no durations"),
        (
            "in_flight = 2",
            r#"{"time":1772452800,"ip":"::1","request":"GET /","duration":9}"#,
            "no durations",
        ),
        ("limit = '5/s'", &combined, "whole seconds"),
        ("limit = '600/min'; burst = 10", &combined, "whole seconds"),
        ("limit = '5/min'; count = [401]", bare, "no statuses"),
        ("limit = '5/min'; scope = 'node'", &combined, "one node"),
    ] {
        let notes = notes(&rule(fields), log);
        assert_eq!(notes.len(), 1, "{fields}: {notes:?}");
        assert_has(&notes[0], &["Rule \"limit\"", phrase]);
    }
    let behind_proxy = format!("trusted_proxies = 1\n{}", rule("limit = '5/min'"));
    assert_has(&notes(&behind_proxy, &combined).concat(), &["lacks header:x-forwarded-for"]);
    assert_has(
        &notes(&rule("limit = '5/min'"), &gets("unix:", 0..2)).concat(),
        &["2 lines", "0.0.0.0"],
    );
}

#[test]
fn a_rule_on_the_body_is_replayed_by_address() {
    let folder = Folder::with_rules(&rule("limit = '2/hour'; key = 'json:/model'"));
    let log = gets("192.0.2.1", 0..3) + &gets("192.0.2.2", 3..5);
    let by_address = Folder::with_rules(&rule("limit = '2/hour'")).replay(&log, "");
    assert_eq!(totals(&folder.replay(&log, "")), totals(&by_address));
}

#[test]
fn a_log_that_tells_enough_has_no_note() {
    let (combined, precise) = (gets("192.0.2.1", 0..3), envoy("192.0.2.1", 0, 5, 200));
    for (fields, log) in [
        ("limit = '5/min'; key = 'header:user-agent'; count = [401]", &combined),
        ("limit = '5/s'; algorithm = 'fixed-window'", &combined),
        ("limit = '5/min'; key = 'route'; path = '/'", &combined),
        ("limit = '5/s'", &precise),
        ("in_flight = 2", &precise),
    ] {
        assert_eq!(notes(&rule(fields), log), [""; 0], "{fields}");
    }
}

#[test]
fn every_form_of_the_report_has_the_notes() {
    let folder = Folder::with_rules(&rule("in_flight = 2"));
    folder.write("access.log", gets("192.0.2.1", 0..3));
    let replayed = folder.run("replay rules.toml access.log --html page.html").success();
    for text in
        [replayed, folder.read("page.html"), folder.run("suggest rules.toml access.log").success()]
    {
        assert_has(&text, &["What the log cannot tell", "no durations"]);
    }
}
