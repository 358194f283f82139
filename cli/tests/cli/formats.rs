//! Logs as servers really write them.

use std::io::Write;

use flate2::{Compression, write::GzEncoder};
use serde_json::json;

use crate::support::{Folder, assert_has, clients, combined, gets, rule, totals};

/// Refuses every request, under a key that shows all that was read from its line.
const SHOW_ALL: &str =
    "limit = '0/s'; key = ['ip', 'method', 'path', 'query:q', 'header:user-agent']";
const ALB_TAIL: &str = r#"ECDHE-RSA-AES128-GCM-SHA256 TLSv1.2 arn:aws:elasticloadbalancing:us-east-2:123456789012:targetgroup/t/73e2 "Root=1-58337281-1d84" "example.com" "-" 1 2026-03-02T12:00:00.364000Z "forward" "-" "-" "10.0.0.1:80" "200" "-" "-""#;

/// The key of the only request of `line` under these rule fields, and the time at which it arrived.
#[track_caller]
fn read(fields: &str, line: impl AsRef<[u8]>, flags: &str) -> (String, String) {
    let report = Folder::with_rules(&rule(fields)).replay(line, flags);
    assert_eq!(totals(&report), [1, 1, 0], "{report:#}");
    let text = |value: &serde_json::Value| value.as_str().unwrap().to_owned();
    (text(&report["rules"][0]["worst"][0]["client"]), text(&report["from"]))
}

#[track_caller]
fn key(source: &str, line: impl AsRef<[u8]>, flags: &str) -> String {
    read(&format!("limit = '0/s'; key = '{source}'"), line, flags).0
}

#[test]
fn every_format_gives_the_same_request() {
    let alb = format!(
        r#"https 2026-03-02T12:00:02.186641Z app/lb/50dc 192.0.2.7:2817 10.0.0.1:80 0.086 1.7 0.037 200 200 0 57 "POST https://example.com:443/a/b?q=x HTTP/1.1" "agent 1" {ALB_TAIL}"#
    );
    let lines = [
        r#"192.0.2.7 - - [02/Mar/2026:12:00:00 +0000] "POST /a/b?q=x HTTP/1.1" 200 5 "-" "agent 1""#,
        r#"192.0.2.7 - - [02/Mar/2026:04:30:00 -0730] "POST /a/b?q=x HTTP/2.0" 200 - "http://a/ b" "agent 1" "-""#,
        r#"example.com:443 192.0.2.7 - - [02/Mar/2026:13:00:00 +0100] "POST /a/b?q=x HTTP/1.1" 200 5 "-" "agent 1""#,
        r#"192.0.2.7 - ann [x] b [02/Mar/2026:12:00:00 +0000] "POST /a/b?q=x" 200 5 "-" "agent 1""#,
        r#"::ffff:192.0.2.7 - "" [2026-03-02T21:00:00+09:00] "POST http://example.com/a/b?q=x HTTP/1.1" 200 5 "-" "agent 1""#,
        r#"192.0.2.7 - - [02/Mar/2026:12:00:03 +0000] "POST /a/b?q=x HTTP/1.1" 200 5 "-" "agent 1" rt=3.400 ua="a b""#,
        &alb,
        r#"{"level":"info","ts":1772452801.25,"request":{"remote_ip":"192.0.2.7","remote_port":"1","method":"POST","host":"example.com","uri":"/a/b?q=x","headers":{"User-Agent":["agent 1"]},"tls":{"resumed":false}},"duration":1.2,"status":200,"resp_headers":{"Server":["Caddy"]}}"#,
        r#"{"ts":"2026-03-02T13:00:01.250+0100","request":{"remote_addr":"192.0.2.7:50876","method":"POST","uri":"/a/b?q=x","headers":{"User-Agent":["agent 1"]}},"duration":"1.2s","status":200}"#,
        r#"{"start_time":"2026-03-02T12:00:00.310Z","method":"POST","path":"/a/b?q=x","response_code":200,"duration":4000,"user_agent":"agent 1","x_forwarded_for":null,"downstream_remote_address":"192.0.2.7:40112"}"#,
        r#"{"start_time":"2026-03-02T12:00:00.310Z","method":"POST","path":"/a/b?q=x","response_code":"0","duration":"-","user-agent":"agent 1","x-forwarded-for":"10.1.1.1,192.0.2.7"}"#,
        r#"{"timestamp":"2026-03-02T12:00:00.310Z","method":"POST","path":"/a/b?q=x","response_code":200,"duration":4000,"user_agent":"agent 1","client_ip":"192.0.2.7"}"#,
        r#"{"time_local":"02/Mar/2026:12:00:00 +0000","remote_addr":"192.0.2.7","request":"POST \/a\/b?q=x HTTP\/1.1","status":"200","request_time":"0.004","http_user_agent":"agent 1"}"#,
        r#"{"msec":"1772452800.500","remote_addr":"192.0.2.7","request_method":"POST","uri":"/a/b","args":"q=x","status":200,"http_user_agent":"agent 1"}"#,
        r#"{"timestamp":1772452800500,"ip":"192.0.2.7","method":"POST","url":"https://example.com/a/b?q=x","status":200,"user_agent":"agent 1"}"#,
    ];
    for line in lines {
        let expected = ("192.0.2.7|POST|/a/b|x|agent 1".into(), "2026-03-02T12:00:00Z".into());
        assert_eq!(read(SHOW_ALL, line, ""), expected, "{line}");
    }
}

#[test]
fn the_common_format_has_no_headers() {
    let line = r#"192.0.2.7 - frank [02/Mar/2026:12:00:00 +0000] "GET /a HTTP/1.0" 200 2326"#;
    assert_eq!(key("ip", line, ""), "192.0.2.7");
    assert_eq!(key("user", line, "--field user=remote_user"), "frank");
}

#[test]
fn ipv6_clients_are_grouped_as_the_layer_groups_them() {
    let alb = |client: &str| {
        format!(
            r#"h2 2026-03-02T12:00:01Z app/lb/5 {client} - -1 -1 -1 460 - 0 0 "GET https://example.com:443/ HTTP/2.0" "-" {ALB_TAIL}"#
        )
    };
    let envoy = crate::support::envoy("[2001:db8:0:1ff::9]", 0, 1, 200);
    for line in [
        gets("2001:db8:0:1ab::1", [0]),
        alb("2001:db8:0:100:1:2:3:4:46532"),
        alb("[2001:db8:0:100::9]:5002"),
        envoy,
    ] {
        assert_eq!(key("ip", &line, ""), "2001:db8:0:100::/56", "{line}");
    }
}

#[test]
fn escapes_are_undone() {
    let line = |agent: &str| gets("192.0.2.7", [0]).replace("curl/8.5.0", agent);
    for (logged, sent) in [
        (r#"a \"b\" c"#, r#"a "b" c"#),
        (r"a \x22b\x22", r#"a "b""#),
        (r"a\\", r"a\"),
        (r"caf\xC3\xA9", "café"),
    ] {
        assert_eq!(key("header:user-agent", line(logged), ""), sent);
    }
    let quoted = combined("192.0.2.7", 0, r#"GET /a b?q=\"<x>\"\xC3\xA9"#, 200);
    assert_eq!(key("query:q", quoted, ""), "\"<x>\"é");
}

#[test]
fn bytes_that_are_not_utf8_do_not_cost_a_line() {
    let text = b"192.0.2.7 - - [02/Mar/2026:12:00:00 +0000] \"GET /\xff\xfe HTTP/1.1\" 200 5 \"-\" \"caf\xe9\"\n";
    let json = b"{\"ts\":1772452800,\"ip\":\"192.0.2.7\",\"method\":\"GET\",\"path\":\"/\xff\",\"user_agent\":\"caf\xe9\"}";
    for line in [&text[..], json] {
        assert_eq!(key("header:user-agent", line, ""), "caf\u{fffd}");
    }
}

#[test]
fn line_ends_a_bom_blank_lines_gzip_and_standard_input_change_nothing() {
    let folder = Folder::with_rules(&rule("limit = '2/min'"));
    let log = gets("192.0.2.7", 0..5);
    let gzip = |text: &str| {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(text.as_bytes()).unwrap();
        encoder.finish().unwrap()
    };
    let two_members = [gzip(&gets("192.0.2.7", 0..2)), gzip(&gets("192.0.2.7", 2..5))].concat();
    let windows = format!("\u{feff}{}", log.replace('\n', "\r\n\r\n"));
    let bare_cr = log.replace('\n', "\r");
    for bytes in
        [log.trim_end().into(), bare_cr.into(), windows.clone().into(), gzip(&windows), two_members]
    {
        assert_eq!(totals(&folder.replay(&bytes, "")), [5, 3, 0]);
        let piped = folder.run_with(&["replay", "rules.toml", "-", "--json"], &bytes);
        assert_eq!(totals(&piped.json()), [5, 3, 0]);
    }
    let whole = gzip(&log);
    folder.write("cut.gz", &whole[..whole.len() - 12]);
    folder.run("replay rules.toml cut.gz").fails_with(&["cannot read cut.gz"]);
}

#[test]
fn a_flag_maps_other_fields() {
    let text = gets("192.0.2.7", [0]).replace('\n', " \"-\" k-1 tenant=\"a b\"\n");
    assert_eq!(key("header:X-Api-Key", &text, "--field header:x-api-key=11"), "k-1");
    assert_eq!(key("tenant", &text, ""), "a b");
    assert_eq!(key("account", &text, "--field account=$tenant"), "a b");

    let json = r#"{"at":"2026-03-02T12:00:00Z","src":{"addr":"192.0.2.7"},"verb":"GET","to":"/","auth":{"id":42},"s":"x1"}"#;
    let flags = "--field start=at --field ip=src.addr --field method=verb --field path=to";
    assert_eq!(key("ip", json, flags), "192.0.2.7");
    assert_eq!(key("account", json, &format!("{flags} --field account=auth.id")), "42");
    assert_eq!(key("cookie:sid", json, &format!("{flags} --field cookie:sid=s")), "x1");
    assert_eq!(key("bearer", json, &format!("{flags} --field bearer=s")), "x1");

    let folder = Folder::with_rules(&rule("limit = '1/s'; key = 'account'"));
    folder.write("access.log", text);
    folder
        .run("replay rules.toml access.log --field tenant=account")
        .fails_with(&["\"tenant\", which no rule reads"]);
    folder.run("replay rules.toml access.log --field tenant").fails_with(&["TARGET=FIELD"]);
}

#[test]
fn headers_are_found_under_each_servers_names() {
    let json = |fields: &str| {
        format!(r#"{{"ts":1772452800,"ip":"192.0.2.7","method":"GET","path":"/",{fields}}}"#)
    };
    for fields in [
        r#""http_x_api_key":"k""#,
        r#""x-api-key":"k""#,
        r#""request":{"headers":{"X-Api-Key":["k"]}}"#,
    ] {
        assert_eq!(key("header:x-api-key", json(fields), ""), "k");
    }
    for fields in [
        r#""http_host":"A.example""#,
        r#""authority":"a.example:443""#,
        r#""request":{"host":"a.example"}"#,
    ] {
        assert_eq!(key("host", json(fields), ""), "a.example");
    }
    assert_eq!(
        key("host", combined("192.0.2.7", 0, "GET http://a.example:80?x", 200), ""),
        "a.example"
    );
    assert_eq!(key("cookie:sid", json(r#""http_cookie":"a=1; sid=s""#), ""), "s");
    assert_eq!(key("cookie:sid", json(r#""cookie_sid":"s""#), ""), "s");
    // Caddy hides credentials, and all who sent one must not become one client.
    let hidden = json(r#""request":{"headers":{"Authorization":["REDACTED"]}}"#);
    assert_eq!(key("header:authorization", hidden, ""), "192.0.2.7");
}

#[test]
fn the_forwarding_header_counts_only_from_trusted_proxies() {
    let line = |peer: &str| gets(peer, [0]).replace('\n', " \"203.0.113.9, 198.51.100.4\"\n");
    let log = line("10.0.0.1") + &line("192.0.2.7") + &gets("192.0.2.8, 10.0.0.2", [0]);
    let trusting =
        Folder::with_rules(&format!("trusted_proxies = ['10.0.0.0/8']\n{}", rule("limit = '0/s'")));
    let report = trusting.replay(&log, "");
    assert_eq!(
        clients(&report["rules"][0]["worst"]),
        [("198.51.100.4", 1), ("192.0.2.7", 1), ("192.0.2.8", 1)]
    );
    let report = Folder::with_rules(&rule("limit = '0/s'")).replay(&log, "");
    assert_eq!(
        clients(&report["rules"][0]["worst"]),
        [("10.0.0.1", 1), ("192.0.2.7", 1), ("10.0.0.2", 1)]
    );
}

#[test]
fn unreadable_lines_are_counted_and_the_first_of_each_cause_are_shown() {
    let good = gets("192.0.2.7", [0]);
    let no_request = |request: &str| good.replace("GET / HTTP/1.1", request);
    let log = [
        good.clone(),
        "nonsense\r\n".repeat(10),
        good[..60].to_owned() + "\n",
        "{\"ts\":17\n".into(),
        good.replace("02/Mar", "31/Feb"),
        good.replace("192.0.2.7", "host.example.com"),
        no_request("-")
            + &no_request("")
            + &no_request(r"\x16\x03\x01")
            + &no_request("CONNECT a.example:443 HTTP/1.1"),
        good.replace("curl", &"x".repeat(3 << 20)),
        good.clone(),
    ];
    let folder = Folder::with_rules(&rule("limit = '1/min'"));
    let report = folder.replay(log.concat(), "");
    assert_eq!(totals(&report), [2, 1, 19]);
    let causes = report["unreadable_lines"].as_array().unwrap();
    let counts: Vec<_> = causes.iter().map(|lines| lines["count"].as_u64().unwrap()).collect();
    assert_eq!(counts, [11, 1, 1, 1, 4, 1]);
    assert_eq!(causes[0]["examples"].as_array().unwrap().len(), 3);
    assert_eq!(
        causes[0]["examples"][0],
        json!({"file": "access.log", "line": 2, "text": "nonsense"})
    );
    let text = folder.run("replay rules.toml access.log").success();
    assert_has(
        &text,
        &["19 unreadable lines", "access.log:2: nonsense", "access.log:15: host.example.com"],
    );
}

#[test]
fn a_file_with_no_readable_line_is_an_error_that_names_the_formats() {
    let folder = Folder::with_rules(&rule("limit = '1/min'"));
    folder.write("good.log", gets("192.0.2.7", [0]));
    folder.write("error.log", "2026/03/02 12:00:00 [error] 7#7: *1 open() failed\n");
    folder.write("empty.log", "");
    let formats = ["no readable line", "combined", "ALB", "JSON"];
    for logs in ["error.log", "good.log error.log", "empty.log", "-"] {
        folder.run(&format!("replay rules.toml {logs}")).fails_with(&formats);
        folder.run(&format!("suggest rules.toml {logs}")).fails_with(&formats);
    }
    folder.run("replay rules.toml good.log missing.log").fails_with(&["cannot read missing.log"]);
    // A log that has just been rotated is empty.
    assert_eq!(
        totals(&folder.run("replay rules.toml empty.log good.log --json").json()),
        [1, 0, 0]
    );
}

#[test]
fn damaged_lines_are_read_or_counted_and_never_crash() {
    let folder = Folder::with_rules(&rule(&SHOW_ALL.replace("0/s", "3/min")));
    let (mut random, mut log, mut lines) = (fastrand::Rng::with_seed(1), Vec::new(), 0);
    for format in ["combined", "caddy", "alb"] {
        for line in crate::support::sample_lines(format, 2_000) {
            let mut line = line.into_bytes();
            for _ in 0..random.usize(1..4) {
                let at = random.usize(1..line.len());
                match random.u8(..3) {
                    0 => line.truncate(at + 1),
                    1 => line[at] = random.choice(*b"\"\\[] ,:=-9.{}\xff\0\x1b").unwrap(),
                    _ => line.insert(at, b'9'),
                }
            }
            log.extend(line.into_iter().chain([b'\n']));
            lines += 1;
        }
    }
    let [requests, _, unreadable] = totals(&folder.replay(log, "--html page.html"));
    assert_eq!(requests + unreadable, lines);
    assert!(requests > 1_000 && unreadable > 1_000, "{requests} and {unreadable}");
}

/// The line of `gets`, with `tail` after its user agent.
fn with_tail(peer: &str, tail: &str) -> String {
    gets(peer, [0]).replace('\n', &format!(" {tail}\n"))
}

fn behind(proxies: &str, limit: &str) -> Folder {
    let rule = rule(&format!("limit = '{limit}'"));
    Folder::with_rules(&format!("trusted_proxies = {proxies}\n{rule}"))
}

#[test]
fn hops_are_counted_as_the_server_behind_the_proxy_counts_them() {
    let forged: String =
        (1..=6).map(|n| with_tail("192.0.2.7", &format!("\"203.0.113.{n}\""))).collect();
    let report = behind("1", "2/min").replay(forged, "");
    assert_eq!(clients(&report["rules"][0]["worst"]), [("192.0.2.7", 4)]);
    assert_eq!(report["notes"], json!([]));

    let nginx = with_tail("10.0.0.1", "\"203.0.113.9, 192.0.2.7\"");
    let envoy = r#"{"start_time":"2026-03-02T12:00:00Z","method":"GET","path":"/","x-forwarded-for":"192.0.2.7,10.0.0.1","downstream_remote_address":"10.0.0.1:9"}"#;
    let not_envoy = r#"{"ts":1772452800,"request":"GET /","response_code":200,"remote_addr":"192.0.2.7","x_forwarded_for":"203.0.113.9"}"#;
    for (proxies, line, flags, client, is_noted) in [
        ("1", &*nginx, "", "10.0.0.1", true),
        ("2", &nginx, "", "192.0.2.7", true),
        ("1", &nginx, "--app-log", "192.0.2.7", false),
        ("['10.0.0.0/8']", &nginx, "", "192.0.2.7", false),
        ("1", not_envoy, "", "192.0.2.7", false),
        ("2", envoy, "", "192.0.2.7", false),
        ("2", &gets("192.0.2.7, 10.0.0.1", [0]), "", "192.0.2.7", false),
    ] {
        let report = behind(proxies, "0/min").replay(line, flags);
        assert_eq!(clients(&report["rules"][0]["worst"]), [(client, 1)], "{proxies}: {line}");
        assert_eq!(
            report["notes"].to_string().contains("--app-log"),
            is_noted,
            "{proxies}: {line}"
        );
    }
}

#[test]
fn a_clients_text_is_never_a_fields_name() {
    let fields = "limit = '0/s'; key = 'account'";
    for tail in [
        r#""ts=1700000000""#,
        r#""-" "time=dark""#,
        r#""rt=90.5""#,
        r#""account=admin""#,
        "ts=1700000000",
        "start_time=1700000000",
        "account=admin; rt=90.5",
    ] {
        let expected = ("192.0.2.7".into(), "2026-03-02T12:00:00Z".into());
        assert_eq!(read(fields, with_tail("192.0.2.7", tail), ""), expected, "{tail}");
    }
    let line = with_tail("192.0.2.7", "msec=1772452805.5");
    assert_eq!(read(fields, line, "--field time=msec").1, "2026-03-02T12:00:05Z");
}

#[test]
fn ingress_nginx_traefik_and_envoy_have_their_own_columns() {
    let combined = |second: u8, tail: &str| {
        format!(
            r#"192.0.2.7 - - [02/Mar/2026:12:00:0{second} +0000] "POST /a/b?q=x HTTP/1.1" 200 5 "-" "agent 1" {tail}"#
        )
    };
    let ingress = combined(3, "412 3.004 [shop-web-80] [] 10.1.0.4:80 5 3.004 200 9f2c");
    let traefik = combined(0, r#"17 "web@docker" "http://10.1.0.4:80" 3004ms"#);
    let envoy = [
        r#"[2026-03-02T12:00:00.310Z] "POST /a/b?q=x HTTP/2" 200 - 12 5 3004 3001 "192.0.2.7" "agent 1" "9f2c" "shop.example" "10.1.0.4:80""#,
        r#"[2026-03-02T12:00:00.310Z] "POST /a/b?q=x HTTP/2" 200 - via_upstream - "-" 12 5 3004 3001 "-" "agent 1" "9f2c" "shop.example" "10.1.0.4:80" outbound|80||web 10.1.0.2:50 10.1.0.2:8080 192.0.2.7:40112 - default"#,
        r#"{":authority":"shop.example","downstream_remote_address":"192.0.2.7:40112","duration":3004,"method":"POST","response_code":200,"response_flags":"-","start_time":"2026-03-02T12:00:00.310Z","user-agent":"agent 1","x-envoy-origin-path":"/a/b?q=x","x-forwarded-for":"192.0.2.7"}"#,
    ];
    let one_slot = Folder::with_rules(&rule("in_flight = 1"));
    for line in envoy.into_iter().chain([&*ingress, &traefik]) {
        let expected = ("192.0.2.7|POST|/a/b|x|agent 1".into(), "2026-03-02T12:00:00Z".into());
        assert_eq!(read(SHOW_ALL, line, ""), expected, "{line}");
        // The slot is still held two seconds on, and is free after four.
        let report = one_slot.replay(format!("{line}\n{}", gets("192.0.2.7", [2, 4])), "");
        assert_eq!(totals(&report), [3, 1, 0], "{line}");
    }
    for line in envoy {
        assert_eq!(key("host", line, ""), "shop.example");
    }
    for line in [ingress, traefik, combined(0, "0.004"), combined(0, r#""theme=dark""#)] {
        let notes = behind("2", "5/min").replay(&line, "")["notes"].to_string();
        assert_has(&notes, &["lacks header:x-forwarded-for"]);
    }
    // A format of the user's own is not taken for the default.
    let custom = r#"[2026-03-02T12:00:00.310Z] "GET / HTTP/2" 200 - 12 5 "10.1.0.4" "192.0.2.7""#;
    assert_has(&one_slot.replay(custom, "")["notes"].to_string(), &["No client address"]);
    assert_eq!(key("ip", custom, "--field ip=8"), "192.0.2.7");
}

fn caddy(logger: &str, duration: &str) -> String {
    let request = r#"{"remote_ip":"192.0.2.7","method":"GET","uri":"/"}"#;
    format!(
        "{{\"ts\":1772452800.5,\"logger\":\"{logger}\",\"request\":{request},\"duration\":{duration},\"status\":502}}\n"
    )
}

#[test]
fn only_caddys_access_log_counts() {
    let loggers = ["http.handlers.reverse_proxy", "http.log.error.log0", "http.log.access.log0"];
    let log = loggers.map(|logger| caddy(logger, "0.01")).concat();
    let report = Folder::with_rules(&rule("limit = '1/min'")).replay(log, "");
    assert_eq!(totals(&report), [1, 0, 2]);
    assert_has(&report["unreadable_lines"].to_string(), &["Caddy's own messages"]);
}

#[test]
fn a_duration_in_another_unit_gets_a_message_that_names_the_flag() {
    let folder = Folder::with_rules(&rule("limit = '1/min'"));
    for nanos in ["14000000", "400000000"] {
        let line = caddy("http.log.access", nanos);
        folder.write("access.log", format!("{{\"ts\":1772452800.1,\"msg\":\"serving\"}}\n{line}"));
        folder.run("replay rules.toml access.log").fails_with(&["line 2", "--field duration_ns="]);
        let report = folder.replay(line, "--field duration_ns=duration");
        assert_eq!(report["from"], "2026-03-02T12:00:00Z");
    }
    let millis = caddy("http.log.access", "14");
    assert_has(&folder.replay(&millis, "")["notes"].to_string(), &["--field duration_ms="]);
    assert_eq!(folder.replay(&millis, "--field duration_ms=duration")["notes"], json!([]));
}

#[test]
fn a_query_in_a_field_of_its_own_is_read_or_noted() {
    let json = |field: &str| {
        format!(r#"{{"ts":1772452800,"ip":"192.0.2.7","method":"GET","path":"/",{field}}}"#)
    };
    for field in [r#""request_query":"q=x""#, r#""query":"?q=x""#] {
        assert_eq!(key("query:q", json(field), ""), "x");
    }
    let unknown = json(r#""params":"q=x""#);
    let report = Folder::with_rules(&rule("limit = '1/min'; key = 'query:q'")).replay(&unknown, "");
    assert_has(&report["notes"].to_string(), &["lacks its key query:q", "--field query=FIELD"]);
    assert_eq!(key("query:q", unknown, "--field query=params"), "x");
}

#[test]
fn what_alb_answers_itself_does_not_count() {
    let alb = |action: &str| {
        format!(
            "http 2026-03-02T12:00:01Z app/lb/5 192.0.2.7:2817 - -1 -1 -1 301 - 0 0 \"GET http://example.com:80/ HTTP/1.1\" \"-\" {}\n",
            ALB_TAIL.replace("forward", action)
        )
    };
    let folder = Folder::with_rules(&rule("limit = '1/min'"));
    let answered = ["redirect", "waf,fixed-response", "waf", "authenticate", "-"];
    folder.write("answered.log", answered.map(alb).concat());
    let report = folder.replay(alb("waf,forward"), "answered.log");
    assert_eq!(totals(&report), [1, 0, 5]);
    assert_has(&report["unreadable_lines"].to_string(), &["no application saw"]);
    folder.run("replay rules.toml answered.log").fails_with(&["the load balancer answered it"]);
}
