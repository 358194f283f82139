//! What a replay reports, on logs small enough to work out by hand.

use serde_json::json;

use crate::support::{
    Folder, assert_has, clients, combined, envoy, gets, rule, sample_lines, totals,
};

const TWO_RULES: &str = r#"
    [[exempt]]
    path = "/healthz"

    [[rule]]
    name = "all"
    limit = "5/hour"

    [[rule]]
    name = "login"
    path = "/login"
    limit = "2/hour"
    response = { status = 200, body = "slow down" }
"#;

fn logins(client: &str, statuses: &[u16]) -> String {
    (0..)
        .zip(statuses)
        .map(|(second, &status)| combined(client, second, "POST /login", status))
        .collect()
}

#[test]
fn each_rule_has_its_requests_refusals_and_worst_clients() {
    let folder = Folder::with_rules(TWO_RULES);
    let log = logins("192.0.2.1", &[200; 3])
        + &logins("192.0.2.2", &[200; 6])
        + &gets("192.0.2.3", 10..16);
    let report = folder.replay(log + &combined("192.0.2.3", 20, "GET /healthz", 200), "");
    assert_eq!(totals(&report), [16, 6, 0]);
    // A request that `login` refuses still matched `all`, and costs nothing there.
    let counts = |rule: usize| {
        ["requests", "refused", "clients", "clients_refused"]
            .map(|it| report["rules"][rule][it].clone())
    };
    assert_eq!([counts(0), counts(1)], [[15, 1, 3, 1], [9, 5, 2, 2]]);
    assert_eq!(
        report["rules"][1]["worst"][0],
        json!({"client": "192.0.2.2", "requests": 6, "refused": 4,
               "first_refused": "2026-03-02T12:00:02Z", "last_refused": "2026-03-02T12:00:05Z"})
    );
    let text = folder.run("replay rules.toml access.log --top 1").success();
    assert_has(
        &text,
        &[
            "16 requests",
            "6 refused (37.5%)",
            "login 2/hour ip 9 5 55.6% 2 2",
            "192.0.2.2 6 4",
            "and 1 more",
        ],
    );
}

#[test]
fn count_goes_by_the_logged_status() {
    let folder = Folder::with_rules(&rule("limit = '2/hour'; count = [401]; block_for = '2h'"));
    let log =
        logins("192.0.2.1", &[200, 401, 200, 200, 200]) + &logins("192.0.2.2", &[401, 401, 200]);
    let report = folder.replay(log + &gets("192.0.2.2", [7_000, 7_300]), "");
    assert_eq!(clients(&report["rules"][0]["worst"]), [("192.0.2.2", 2)]);
}

#[test]
fn windows_follow_the_calendar_of_the_log() {
    let folder = Folder::with_rules(&rule("limit = '1/month'; algorithm = 'fixed-window'"));
    let april = 29 * 86_400 + 12 * 3_600;
    let report = folder.replay(gets("192.0.2.1", [0, april - 1, april]), "");
    assert_eq!(totals(&report), [3, 1, 0]);
    assert_eq!(report["rules"][0]["worst"][0]["first_refused"], "2026-03-31T23:59:59Z");
}

#[test]
fn in_flight_holds_a_slot_for_the_logged_duration() {
    let folder = Folder::with_rules(&rule("in_flight = 1"));
    let starts = [0, 499, 500, 900, 1_000];
    let log: String = starts.map(|start| envoy("192.0.2.1", start, 500, 200)).concat();
    assert_eq!(totals(&folder.replay(log, "")), [5, 2, 0]);

    // Caddy logs when a response ends, so these two ran at the same time.
    let caddy = |end: &str, duration: &str| {
        format!(
            r#"{{"ts":{end},"request":{{"remote_ip":"192.0.2.1","method":"GET","uri":"/"}},"duration":{duration},"status":200}}"#
        ) + "\n"
    };
    assert_eq!(
        totals(&folder.replay(caddy("1772452801.5", "1e-3") + &caddy("1772452803.0", "2"), "")),
        [2, 1, 0]
    );
}

#[test]
fn requests_wait_as_long_as_the_rule_lets_them() {
    let burst = |duration| envoy("192.0.2.1", 0, duration, 200).repeat(6);
    for (fields, log, refused, delayed, longest) in [
        ("limit = '1/s'; max_wait = '3500ms'", burst(0), 2, 3, 3.0),
        ("limit = '2/s'; algorithm = 'leaky-bucket'", burst(0), 3, 2, 1.0),
        ("in_flight = 2; max_wait = '1s'", burst(700), 2, 2, 0.7),
    ] {
        let report = Folder::with_rules(&rule(fields)).replay(log, "");
        let found = (totals(&report), &report["delayed"], &report["longest_delay_seconds"]);
        assert_eq!(found, ([6, refused, 0], &json!(delayed), &json!(longest)), "{fields}");
    }
}

#[test]
fn a_rule_in_shadow_shows_its_clients_and_adds_nothing_to_the_total() {
    let report = Folder::with_rules(&rule("limit = '1/min'; shadow = true"))
        .replay(gets("192.0.2.1", 0..4), "");
    assert_eq!(totals(&report), [4, 0, 0]);
    assert_eq!(clients(&report["rules"][0]["worst"]), [("192.0.2.1", 3)]);
}

#[test]
fn a_missing_key_can_be_a_refusal() {
    let folder =
        Folder::with_rules(&rule("limit = '9/min'; key = 'query:k'; on_missing_key = 'refuse'"));
    let report =
        folder.replay(gets("192.0.2.1", 0..2) + &combined("192.0.2.1", 3, "GET /?k=1", 200), "");
    assert_eq!((totals(&report), &report["rejected"]), ([3, 2, 0], &json!(2)));
}

#[test]
fn against_shows_who_is_newly_refused_and_who_no_longer_is() {
    let folder = Folder::with_rules(&rule("limit = '3/hour'"));
    folder.write("old.toml", TWO_RULES);
    let log = gets("192.0.2.1", 0..3) + &gets("192.0.2.2", 0..5) + &gets("192.0.2.3", 0..7);
    let report = folder.replay(log + &logins("192.0.2.4", &[200; 3]), "--against old.toml");
    let against = &report["against"];
    assert_eq!((&report["refused"], &against["refused"]), (&json!(6), &json!(3)));
    assert_eq!(against["newly_refused"]["requests"], 4);
    assert_eq!(clients(&against["newly_refused"]["worst"]), [("192.0.2.2", 2)]);
    assert_eq!(against["no_longer_refused"]["requests"], 1);
    assert_eq!(clients(&against["no_longer_refused"]["worst"]), [("192.0.2.4", 1)]);
    let text = folder.run("replay rules.toml access.log --against old.toml").success();
    assert_has(&text, &["Newly refused: 4 requests", "limit 192.0.2.2 5 2", "login 192.0.2.4 3 1"]);
}

#[test]
fn bad_rules_are_an_error_that_names_their_file() {
    let folder = Folder::with_rules(&rule("limit = '3/hour'"));
    folder.write("access.log", gets("192.0.2.1", [0]));
    folder.write("bad.toml", rule("limit = 'lots'"));
    for arguments in [
        "replay bad.toml access.log",
        "suggest bad.toml access.log",
        "replay rules.toml access.log --against bad.toml",
    ] {
        folder.run(arguments).fails_with(&["bad.toml", "`limit`"]);
    }
}

#[test]
fn the_sample_is_the_same_traffic_in_every_format() {
    let folder = Folder::with_rules(&rule("limit = '40/day'"));
    let reports = ["combined", "caddy", "alb"]
        .map(|format| folder.replay(sample_lines(format, 3_000).join("\n"), ""));
    assert!(totals(&reports[0])[1] > 100);
    for report in &reports {
        assert_eq!(totals(report), [3_000, totals(&reports[0])[1], 0]);
    }
}

#[test]
fn the_demo_finds_the_scraper_and_keeps_rules_that_were_edited() {
    let folder = Folder::with_rules("");
    let text = folder.run("demo shop --no-open").success();
    assert_has(&text, &["0 unreadable lines", "198.51.100.23", "198.51.100.66", "shop-7"]);
    assert_has(&folder.read("shop/report.html"), &["198.51.100.23", "<svg"]);
    folder.write("shop/rules.toml", rule("limit = '9000/s'"));
    assert_has(&folder.run("demo shop --no-open").success(), &["\n0 refused"]);
}

#[test]
fn a_long_key_is_cut_and_still_told_from_others() {
    let line = |end: &str| {
        crate::support::combined("192.0.2.7", 0, &format!("GET /{}{end}", "a".repeat(60_000)), 200)
    };
    let folder = Folder::with_rules(&rule("limit = '1/min'; key = 'path'"));
    let report = folder.replay(["x", "y", "x", "y", "x"].map(line).concat(), "");
    let worst = clients(&report["rules"][0]["worst"]);
    assert_eq!(worst.iter().map(|(_, refused)| *refused).collect::<Vec<_>>(), [2, 1]);
    assert!(worst.iter().all(|(key, _)| key.starts_with("/aaa") && key.len() < 300));
}
