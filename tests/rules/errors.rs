//! Rules that cannot work, and what their errors say.

use proptest::prelude::*;
use tower_quota::{Error, MemoryStore, RateLimitLayer, Rules};

use crate::{
    site::*,
    support::{logs::Logs, seeded},
};

fn build(text: &str) -> Result<RateLimitLayer, Error> {
    RateLimitLayer::builder().rules(text.parse()?).store(MemoryStore::new()).build()
}

#[track_caller]
fn error(text: &str) -> String {
    build(text).expect_err(text).to_string()
}

/// The field that is blamed, then the fields that follow `limit = '10/s'`.
const BESIDE_A_LIMIT: &str = r#"
    brust          | brust = 5
    Limit          | Limit = '5/s'
    path           | path = 'api'
    path           | path = '/a/{'
    path           | path = '//{/{x}'
    path           | path = '/{/a}'
    path           | path = []
    path           | path = '/api/v*/buy'
    path           | path = '/v1*'
    path           | path = '/files/{name}.*'
    when           | when = {}
    when           | when = []
    when           | when = '/api'
    when           | when = { prefix = 'api' }
    when           | when = { prefix = '/api/*' }
    when           | when = { prefix = '/api/{*rest}' }
    when           | when = { prefix = [] }
    when           | when = { host = '' }
    when           | when = { host = 'example.com:443' }
    when           | when = { host = 'https://example.com' }
    when           | when = { host = '.example.com' }
    when           | when = { host = '[a-z].example.com' }
    when           | when = { has = [] }
    when           | when = { has = 'nobody' }
    when           | when = { has = 'param:id' }
    when           | when = { matches = {} }
    when           | when = { matches = '*bot*' }
    when           | when = { matches = { path = [] } }
    when           | when = { matches = { path = '' } }
    when           | when = { matches = { path = '*.{png,jpg}' } }
    when           | when = { matches = { 'header:a' = '[Bb]ot' } }
    when           | when = { matches = { 'user-agent' = '*bot*' } }
    cost           | cost = '5'
    cost           | cost = -1
    cost           | cost = []
    cost           | cost = [{ cost = 5 }]
    cost           | cost = [{ path = '/a' }]
    cost           | cost = [{ path = '/a', cost = -1 }]
    cost           | cost = 'nobody'
    ipv4_prefix    | ipv4_prefix = 33
    ipv6_prefix    | ipv6_prefix = 0
    timezone       | timezone = 'Asia/Tokyo'
    anchor         | anchor = 'header:since'
    count          | count = ['499-400']
    count          | count = ['40x']
    count          | count = ['0xx']
    reset_on       | reset_on = []
    reset_on       | reset_on = 'success'
    reset_on       | reset_on = 200; key = 'global'
    block_for      | block_for = []
    block_for      | block_for = ['1m', '0s']
    block_for      | block_for = '1m'; key = 'path'
    overrides      | overrides = { a = { burst = 5 } }
    overrides      | overrides = { a = { limit = '5/s', brust = 5 } }
    methods        | methods = ['GET, POST']
    methods        | methods = []
    key            | key = 'heder:x'
    key            | key = 'header:a b'
    key            | key = 'query:'
    key            | key = 'param:id'
    key            | key = 'nobody'
    key            | key = []
    on_missing_key | on_missing_key = 'maybe'
    except         | except = {}
    except         | except = { paths = '/a' }
    except         | except = { ips = ['10.0.0.0/33'] }
    algorithm      | algorithm = 'gcra2'
    burst          | burst = 0
    burst          | burst = -1
    burst          | burst = 5000000000
    burst          | burst = 5; algorithm = 'fixed-window'
    cost           | cost = 1.5
    max_wait       | max_wait = 5
    max_wait       | max_wait = 'soon'
    max_wait       | max_wait = '1s'; algorithm = 'fixed-window'
    max_wait       | max_wait = '1s'; algorithm = 'sliding-window'
    scope          | scope = 'fleet'
    scope          | scope = 'shared'; adaptive = true
    on_store_error | on_store_error = 'ignore'
    shards         | shards = 0
    shards         | shards = 11
    plans          | plans = { pro = '1/s' }
    plans          | plan = 'host'; plans = { pro = 'lots' }
    plans          | plan = 'host'; plans = { pro = '2/s' }; shards = 4
    plan           | plan = 'nobody'; plans = { pro = '1/s' }
    overrides      | overrides = { a = 5 }
    overrides      | overrides = { 10.0.0.1 = '5/s' }
    overrides      | overrides = { '10.0.0.0/8' = '5/s' }
    overrides      | overrides = { '2001:db8::/32' = '5/s' }
    shadow         | shadow = 'yes'
    count          | count = []
    count          | count = [16]
    count          | count = ['unauthorised']
    block_for      | block_for = '0s'
    block_for      | block_for = '11years'
    block_for      | block_for = '1m'; key = 'global'
    block_for      | block_for = '1m'; key = ['route', 'method', 'host']
    warm_up        | warm_up = '1m'; algorithm = 'sliding-log'
    in_flight      | in_flight = 5
    breaker        | breaker = {}
    reserve        | reserve = 1
    reserve        | reserve = nan
    response       | response = { status = 99 }
    response       | response = { code = 200 }
    response       | response = { content_type = "a\r\nx-forged: 1" }
    max_keys       | max_keys = 0
    reveal_key     | reveal_key = 1
"#;

const ALONE: &str = "
    limit     | path = '/a'
    limit     | limit = 100
    limit     | limit = '100'
    limit     | limit = '1,000/s'
    limit     | limit = '1.5.0/s'
    limit     | limit = '-1/s'
    limit     | limit = '10/0s'
    limit     | limit = '10/500ms'
    limit     | limit = '10/fortnight'
    limit     | limit = '100001/day'; algorithm = 'sliding-log'
    share_by  | in_flight = 2; share_by = 'ip'
    burst     | in_flight = 2; burst = 2
    count     | in_flight = 2; count = [401]
    reset_on  | in_flight = 2; reset_on = [200]
    overrides | in_flight = 2; overrides = { a = '5/s' }
    timezone  | limit = '10/day'; timezone = 'Mars/Olympus'
    anchor    | limit = '10/day'; anchor = 'nobody'
    breaker   | breaker = { failure_rate = 2 }
    breaker   | breaker = { windows = 2 }
";

#[track_caller]
fn blames(field: &str, fields: &str) {
    let error = error(&rule(fields));
    assert!(error.starts_with(&format!("rule \"api\", field `{field}`: ")), "{fields}: {error}");
}

#[test]
fn each_error_names_its_rule_and_field() {
    for (table, start) in [(BESIDE_A_LIMIT, "limit = '10/s'; "), (ALONE, "")] {
        for (field, fields) in table.lines().filter_map(|line| line.split_once(" | ")) {
            blames(field.trim(), &format!("{start}{fields}"));
        }
    }
}

#[test]
fn prefetch_and_shards_need_a_plain_token_bucket() {
    for (field, spread) in [("prefetch", "prefetch = true"), ("shards", "shards = 2")] {
        build(&rule(&format!("limit = '10/s'; {spread}"))).unwrap();
        blames(field, &format!("in_flight = 5; {spread}"));
        for other in [
            "algorithm = 'leaky-bucket'",
            "algorithm = 'fixed-window'",
            "algorithm = 'sliding-window'",
            "algorithm = 'sliding-log'",
            "count = [401]",
            "reset_on = [200]",
            "block_for = '1m'",
            "max_wait = '1s'",
            "warm_up = '1m'",
            "reserve = 0.1",
            "scope = 'node'",
        ] {
            blames(field, &format!("limit = '10/s'; {spread}; {other}"));
        }
    }
}

#[test]
fn each_error_in_a_setting_names_it() {
    for (field, setting) in [
        ("trusted_proxy", "trusted_proxy = 1"),
        ("trusted_proxies", "trusted_proxies = ['proxy.internal']"),
        ("trusted_proxies", "trusted_proxies = -1"),
        ("forwarded_header", "forwarded_header = 'a b'"),
        ("ipv6_prefix", "ipv6_prefix = 129"),
        ("headers", "headers = 'all'"),
        ("headers", "headers = []"),
        ("headers", "headers = ['ietf', 'ietf-12']"),
        ("headers", "headers = ['none', 'ietf']"),
        ("ipv4_prefix", "ipv4_prefix = 0"),
        ("exempt", "exempt = { has = 'nobody' }"),
        ("max_keys", "max_keys = 0"),
        ("exempt", "[[exempt]]"),
        ("exempt", "[[exempt]]\nip = '10.0.0.1'"),
        ("priority", "[[priority]]"),
        ("rules", "[[rules]]\nname = 'a'"),
    ] {
        let error = error(&format!("{setting}\n{}", rule("limit = '1/s'")));
        assert!(error.starts_with(&format!("`{field}`: ")), "{setting}: {error}");
    }
}

#[test]
fn names_are_present_distinct_and_printable() {
    let api = rule("limit = '1/s'");
    assert_eq!(error(&api.repeat(2)), "rule \"api\", field `name`: two rules have this name");
    assert!(error(&format!("{api}[[rule]]\nlimit = '1/s'")).contains("number 2\", field `name`"));
    for name in ["", " ", "a\\r\\nb", &"n".repeat(129)] {
        let error = error(&format!("[[rule]]\nname = \"{name}\"\nlimit = '1/s'"));
        assert!(error.contains("field `name`") && !error.contains('\n'), "{error}");
    }
}

#[test]
fn a_slip_that_is_hard_to_see_is_spelled_out() {
    for (text, advice) in [
        (rule("limit\u{a0}= '1/s'"), "the line has U+00A0"),
        (rule("limit = “1/s”"), "the line has U+201C"),
        (format!("```toml\n{}```", rule("limit = '1/s'")), "remove the Markdown fence"),
        (rule("limit = '1/s'; path = '/v1*'"), "\"/v1/{*rest}\""),
        (rule("limit = '1/s'; path = '/api/v*/buy'"), "\"/api/v{version}/buy\""),
        ("trusted_proxies = '1'\nrule = []".into(), "write a whole number, without quotes"),
        (rule("limit = '1/s'; burst = '5'"), "`burst`: write a whole number, without quotes"),
    ] {
        assert!(error(&text).contains(advice), "{}", error(&text));
    }
}

#[test]
fn a_file_that_cannot_be_read_gives_the_cause_as_its_source() {
    let folder = tempfile::tempdir().unwrap();
    let error = Rules::from_file(folder.path().join("rules.toml")).unwrap_err();
    let source = std::error::Error::source(&error).and_then(|why| why.downcast_ref());
    assert_eq!(source.map(std::io::Error::kind), Some(std::io::ErrorKind::NotFound));
}

#[test]
fn a_text_without_rules_does_not_switch_limiting_off() {
    for text in ["", " \r\n", "\u{feff}", "# the rules\n", "[[exempt]]\npath = '/healthz'\n"] {
        assert!(error(text).contains("write `rule = []`"), "{text:?}");
    }
    build("rule = []").unwrap();
}

#[test]
fn ten_thousand_rules_are_the_most() {
    let one = |n| named(&format!("r{n}"), &format!("path = '/{n}'; limit = '1/s'"));
    let text: String = (0..10_000).map(one).collect();
    build(&text).unwrap();
    assert!(error(&(text + &one(10_000))).contains("10001 rules, and the limit is 10000"));
}

#[test]
fn deep_nesting_is_an_error_and_no_crash() {
    for text in [format!("a = {}", "[".repeat(100_000)), format!("{}a = 1", "a.".repeat(100_000))] {
        assert!(matches!(text.parse::<Rules>(), Err(Error::Text(_))));
    }
}

#[test]
fn no_error_or_warning_shows_the_key_of_an_override() {
    let logs = Logs::capture();
    for overrides in [
        "s3cret = 'lots'",
        "s3cret = '1/s', s3cret = '2/s'",
        "s3cret '1/s'",
        "a.s3cret = '1/s'",
        "s3cret = { limit = '1/s', burst = 0 }",
    ] {
        let error = error(&rule(&format!("limit = '1/s'; overrides = {{ {overrides} }}")));
        assert!(!error.contains("s3cret"), "{error}");
    }
    let text = rule("limit = '1/s'; overrides = { s3cret = '2/s' }");
    assert!(!format!("{:?} {:?}", rules(&text), build(&text).unwrap()).contains("s3cret"));
    assert_eq!((logs.count("never apply"), logs.count("s3cret")), (1, 0));
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn any_mix_of_fields_builds_or_is_blamed(
        limit in "(0|1|7|4294967295)/(|1|999|4294967295)(s|min|day|month)",
        fields in proptest::sample::subsequence(vec![
            "algorithm = 'leaky-bucket'", "burst = 4294967295", "cost = 4294967295", "max_wait = '10years'",
            "block_for = '10years'", "warm_up = '1ns'", "reserve = 0.999", "adaptive = true", "shards = 256",
            "prefetch = true", "shadow = true", "max_keys = 9223372036854775807", "count = [200]",
        ], 0..4),
    ) {
        match build(&rule(&format!("limit = '{limit}'; {}", fields.join("; ")))) {
            Ok(layer) => {
                let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build();
                let status = runtime.unwrap().block_on(call(&layer, "/")).status().as_u16();
                prop_assert!([200, 429].contains(&status));
            }
            Err(error) => prop_assert!(error.to_string().starts_with("rule \"api\", field `")),
        }
    }
}
