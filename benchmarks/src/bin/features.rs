//! The time that each feature adds to a bare service in memory, through each interface, on small and
//! large inputs.

use std::{
    convert::Infallible,
    future::ready,
    hint::black_box,
    time::{Duration, Instant},
};

use axum::{
    Router,
    body::{Body, Bytes},
    routing::get,
};
use http::{
    HeaderName, HeaderValue, Request, Response, Uri,
    header::{AUTHORIZATION, CONTENT_TYPE},
};
use tower::{Layer, service_fn};
use tower_quota::{
    Algorithm, Breaker, Headers, Limiter, LimiterBuilder, Match, OnMissingKey, Quota,
    RateLimitLayer, RateLimitLayerBuilder, Rule, Rules, extract,
};
use tower_quota_benchmarks::{
    layers::{BY_ADDRESS, Bare, GENEROUS, MONTHLY, THREE, builder, from_text, ours, rule},
    race::{Runner, added, at_once, call, each, expecting},
    row, saas,
    table::{Rounds, heading},
    tower_governor,
    traffic::{address, behind_a_proxy, request},
    wanted,
};

const KEYS: u32 = 10_000;

fn main() {
    let sections: [(&str, fn()); 9] = [
        ("features", features),
        ("fields", fields),
        ("usage", usage),
        ("inputs", inputs),
        ("body", body),
        ("rules", rules),
        ("interfaces", interfaces),
        ("limiter", without_http),
        ("waiters", waiters),
    ];
    sections.into_iter().filter(|(name, _)| wanted(name)).for_each(|(_, section)| section());
}

/// Requests for `uri`, with a header that takes one of `values` if there are any.
fn requests(
    uri: &str,
    name: &'static str,
    values: Vec<String>,
) -> impl Fn(u32) -> Request<Body> + Clone + use<> {
    let uri: Uri = uri.parse().unwrap();
    let values: Vec<HeaderValue> = values.iter().map(|value| value.parse().unwrap()).collect();
    move |client| {
        let mut request = request(client);
        *request.uri_mut() = uri.clone();
        if !values.is_empty() {
            request.headers_mut().insert(name, values[client as usize % values.len()].clone());
        }
        request
    }
}

/// One row: the layer on these requests, beside the plain layer on plain ones in the same rounds.
fn time(
    case: &str,
    layer: RateLimitLayerBuilder,
    requests: impl Fn(u32) -> Request<Body> + Clone + Send + 'static,
) {
    let runners = [
        expecting(200, ours(layer), requests.clone()),
        expecting(200, Bare, request),
        expecting(200, ours(builder(rule())), request),
    ];
    let [own, plain_bare, plain] = added(KEYS, expecting(200, Bare, requests), runners);
    row!(case, own.ns(), own.over(&plain.minus(&plain_bare)).times());
}

const COLUMNS: [&str; 3] = ["Case", "Adds", "Of the default rule's"];

fn features() {
    heading("Features, with headers, 10,000 keys", &COLUMNS);
    let window = |algorithm| Rule::new("default", Quota::per_hour(100_000)).algorithm(algorithm);
    let fast = Quota::per_second(100_000_000);
    let overrides = (0..100_000).map(|client| (address(client), GENEROUS.burst(200_000_000)));
    for (case, rule) in [
        ("fixed window", window(Algorithm::FixedWindow)),
        ("sliding window", window(Algorithm::SlidingWindow)),
        ("sliding log", window(Algorithm::SlidingLog)),
        (
            "leaky bucket, no wait",
            Rule::new("default", Quota::per_second(4_000_000_000))
                .algorithm(Algorithm::LeakyBucket),
        ),
        (
            "`plans`",
            rule().plan(extract::from_fn(|_| "pro")).plans([("pro", GENEROUS.burst(200_000_000))]),
        ),
        ("100,000 `overrides`", rule().overrides(overrides)),
        ("`count`, refunded", rule().count([401])),
        ("`block_for`", rule().block_for(Duration::from_secs(60))),
        ("`shadow`", rule().shadow(true)),
        ("`warm_up`", Rule::new("default", fast).warm_up(Duration::from_millis(100))),
        ("`in_flight`", Rule::named("default").in_flight(100)),
        ("`adaptive`", Rule::named("default").in_flight(100).adaptive(true)),
        ("`reserve`", rule().reserve(0.2)),
        ("`breaker`", Rule::named("default").breaker(Breaker::new())),
    ] {
        time(case, builder(rule), request);
    }
    time("`X-RateLimit-*` headers", builder(rule()).headers(Headers::XRateLimit), request);
    time("`expose_verdict`", builder(rule()).expose_verdict(true), request);
}

/// A call takes up to milliseconds, so the rounds are shorter than those of `added`.
fn body() {
    let columns = ["Body", "A key from it adds", "Parsing it into a `Value`", "Of that"];
    heading("A key from a chat request's JSON, with the field last", &columns);
    let text =
        "Say how a \"token bucket\" differs from a sliding window, in plain words.\n".repeat(2);
    let message = serde_json::json!({ "role": "user", "content": text });
    for (case, size, calls) in [("2 kB", 2_000, 2_000), ("1 MB", 1_000_000, 5)] {
        let messages = vec![&message; size / message.to_string().len()];
        let json =
            Bytes::from(serde_json::json!({ "messages": messages, "model": "large" }).to_string());
        let sent = json.clone();
        let requests = move |client| request(client).map(|_| Body::from(sent.clone()));
        let keyed = rule().key(extract::json("/model")).on_missing_key(OnMissingKey::Refuse);
        let mut runners = [
            expecting(200, ours(builder(keyed)), requests.clone()),
            expecting(200, ours(builder(rule())), requests),
            each(move |_| {
                drop(black_box(serde_json::from_slice::<serde_json::Value>(&json).unwrap()))
            }),
        ];
        let clients = vec![0; calls];
        let mut time = |runner: &mut Runner| {
            let start = Instant::now();
            runner(&clients);
            start.elapsed().as_nanos() as f64 / calls as f64
        };
        let rounds: Vec<_> = (0..51).map(|_| runners.each_mut().map(&mut time)).collect();
        let key: Rounds = rounds.iter().map(|[keyed, plain, _]| keyed - plain).collect();
        let value: Rounds = rounds.iter().map(|[.., value]| *value).collect();
        row!(case, key.ns(), value.ns(), key.over(&value).times());
    }
}

fn fields() {
    let columns = ["Field", "Adds", "Of the rule's without it"];
    heading("One rule by address, from text and behind a proxy, with one more field", &columns);
    let proxied = behind_a_proxy();
    let requests = move |client| {
        let mut request = proxied(client);
        let headers = request.headers_mut();
        headers
            .insert(AUTHORIZATION, const { HeaderValue::from_static("Bearer 0123456789abcdef") });
        headers.insert(
            const { HeaderName::from_static("x-cost") },
            const { HeaderValue::from_static("2") },
        );
        headers.insert(
            const { HeaderName::from_static("x-since") },
            const { HeaderValue::from_static("2024-01-31") },
        );
        request
    };
    // Under `path` and `bearer` all requests have one key, so the limits are far above the others'.
    let bucket = "name = 'a'\nlimit = '1/s'\nburst = 250000000";
    let month = "name = 'a'\nlimit = '1000000/month'";
    let compare = |case: &str, layers: [RateLimitLayerBuilder; 2]| {
        let runners = layers.map(|layer| expecting(200, ours(layer), requests.clone()));
        let [with, without] = added(KEYS, expecting(200, Bare, requests.clone()), runners);
        row!(case, with.ns(), with.over(&without).times());
    };
    for (rule, field) in [
        (bucket, "when = { prefix = '/api' }"),
        (bucket, "when = { host = '*.example.com' }"),
        (bucket, "when = { has = 'header:x-api-key' }"),
        (bucket, "when = { matches = { 'header:user-agent' = ['*bot*', '*client*'] } }"),
        (bucket, "cost = [{ path = '/export', cost = 10 }, { prefix = '/api', cost = 2 }]"),
        (bucket, "cost = 'header:x-cost'"),
        (bucket, "key = 'path'"),
        (bucket, "key = 'bearer'"),
        (bucket, "ipv4_prefix = 24"),
        (bucket, "overrides = { '192.0.2.1' = { limit = '5/s', burst = 50 } }"),
        (bucket, "count = '4xx'"),
        (bucket, "reset_on = '2xx'"),
        (bucket, "block_for = ['1m', '15m', '1h']"),
        (month, "timezone = 'Asia/Tokyo'"),
        (month, "anchor = 'header:x-since'"),
    ] {
        compare(
            &format!("`{field}`"),
            [from_text(&[format!("{rule}\n{field}")]), from_text(&[rule])],
        );
    }
    let plain = || from_text(&[bucket]);
    compare("`headers = 'ietf-12'`", [plain().headers(Headers::Ietf12), plain()]);
    let both = plain().headers([Headers::Ietf, Headers::XRateLimit]);
    compare("`headers = ['ietf', 'x-ratelimit']`", [both, plain()]);
    let in_code = |rule: Rule| builder(rule).trusted_proxies(1);
    compare("`quota_fn`", [in_code(rule().quota_fn(|_| GENEROUS)), in_code(rule())]);
}

/// A row that sets the second layer against the first.
fn against_the_first(cases: [&str; 2], layers: [RateLimitLayerBuilder; 2]) {
    let requests = saas::requests();
    let runners = layers.map(|layer| expecting(200, ours(layer), requests.clone()));
    let [first, second] = added(KEYS, expecting(200, Bare, requests), runners);
    row!(cases[1], second.ns(), cases[0], first.ns(), second.over(&first).times());
}

fn usage() {
    heading(
        "A month that is billed, behind a proxy",
        &["Rule", "Adds", "Against", "Which adds", "Ratio"],
    );
    against_the_first(
        ["a plain month", "`overage`, `history` and `notify_at`"],
        MONTHLY.map(|rule| from_text(&[rule]).on_threshold(|told| _ = black_box(told))),
    );
}

fn inputs() {
    heading("Inputs, with headers, 10,000 keys", &COLUMNS);
    let keys = |length: usize| (0..KEYS).map(|client| format!("{client:k>length$}")).collect();
    let by_header = || builder(rule().key(extract::header("x-api-key")));
    time("header key, 32 bytes", by_header(), requests("/", "x-api-key", keys(32)));
    time("header key, 1,000 bytes", by_header(), requests("/", "x-api-key", keys(1_000)));
    let composite = || builder(rule().key([extract::header("x-api-key"), extract::ip()]));
    time("header and address, 32 bytes", composite(), requests("/", "x-api-key", keys(32)));
    time("header and address, 1,000 bytes", composite(), requests("/", "x-api-key", keys(1_000)));
    let cookies = (0..KEYS)
        .map(|client| format!("theme=dark; _ga=GA1.2.1234567890.1234567890; sid={client:032}"));
    time(
        "third cookie",
        builder(rule().key(extract::cookie("sid"))),
        requests("/", "cookie", cookies.collect()),
    );
    time(
        "third query value",
        builder(rule().key(extract::query("key"))),
        requests("/?page=2&sort=name&key=abcdef", "", vec![]),
    );
    let by_param = builder(rule().path("/users/{id}/posts").key(extract::param("id")));
    time("path capture", by_param, requests("/users/12345/posts", "", vec![]));

    for trusted in [0, 30] {
        let chain = |client| format!("{}{}", address(client).ip(), ", 10.1.2.3".repeat(trusted));
        let layer = builder(rule()).trusted_proxies(trusted + 1);
        let case = format!("`X-Forwarded-For` through {} trusted", trusted + 1);
        time(&case, layer, requests("/", "x-forwarded-for", (0..KEYS).map(chain).collect()));
    }
    let forged = |client| format!("{}{}", "198.51.100.1, ".repeat(500), address(client).ip());
    let chains = requests("/", "x-forwarded-for", (0..KEYS).map(forged).collect());
    time("`X-Forwarded-For` behind 500 forged hops", builder(rule()).trusted_proxies(1), chains);

    let api = || builder(rule().path("/api/{*rest}"));
    time("path of 3 segments", api(), requests("/api/users/42", "", vec![]));
    time(
        "path of 200 segments",
        api(),
        requests(&format!("/api{}", "/segment".repeat(199)), "", vec![]),
    );
    time(
        "the same, to be normalised",
        api(),
        requests(&format!("/api/{}", "/segment".repeat(199)), "", vec![]),
    );
    let exempt = (0..100)
        .fold(builder(rule()), |layer, n| layer.exempt(Match::new().path(format!("/health/{n}"))));
    time("100 exemptions, none matching", exempt, requests("/api/users/42", "", vec![]));
}

fn rules() {
    heading("Rules, with headers, 10,000 keys", &COLUMNS);
    for count in [3, 30] {
        let all: Rules = (0..count).map(|n| Rule::new(format!("rule-{n}"), GENEROUS)).collect();
        time(
            &format!("{count} rules, all matching"),
            RateLimitLayer::builder().rules(all),
            request,
        );
    }
    heading("Rule sets, behind a proxy", &["Rules", "Adds", "Against", "Which adds", "Ratio"]);
    against_the_first(["the three rules", "`saas`"], [from_text(&THREE), saas::layer(None)]);
    let for_host = |n| {
        let host = if n == 500 { "api".to_owned() } else { format!("tenant-{n}") };
        let rule = BY_ADDRESS.replace("per-ip", &host);
        format!("{rule}\nwhen = {{ host = '{host}.example.com' }}")
    };
    let layers = [from_text(&[BY_ADDRESS]), from_text(&Vec::from_iter((0..1_000).map(for_host)))];
    against_the_first(["one rule", "1,000 told apart by host"], layers);

    heading("Rules with paths, one matching", &["Rules", "Adds", "Of one rule's"]);
    let requests = requests("/service-0/users/42", "", vec![]);
    let counts = [1, 100, 1_000, 10_000];
    let layer = |count| {
        let all = (0..count).map(|n| {
            Rule::new(format!("rule-{n}"), GENEROUS).path(format!("/service-{n}/users/{{id}}"))
        });
        expecting(200, ours(RateLimitLayer::builder().rules(all.collect())), requests.clone())
    };
    let all = added(KEYS, expecting(200, Bare, requests.clone()), counts.map(layer));
    for (count, own) in counts.into_iter().zip(&all) {
        row!(count, own.ns(), own.over(&all[0]).times());
    }
}

fn interfaces() {
    heading("Interfaces, 10,000 keys", &["Interface", "tower-quota", "tower_governor", "Ratio"]);
    let beside = |case: &str, bare: Runner, runners: [Runner; 2]| {
        let [own, theirs] = added(KEYS, bare, runners);
        row!(case, own.ns(), theirs.ns(), theirs.over(&own).times());
    };
    let layer = || RateLimitLayer::new(GENEROUS);
    let router = || Router::new().route("/", get(|| async {}));
    let routed = |router: Router| expecting(200, router.with_state::<()>(()), request);
    let layered =
        [routed(router().layer(layer())), routed(router().layer(tower_governor!(use_headers())))];
    beside("axum `Router`, with headers", routed(router()), layered);

    let typed = || {
        tower::ServiceExt::<Request<Body>>::map_response(Bare, |mut response: Response<Body>| {
            response
                .headers_mut()
                .insert(CONTENT_TYPE, const { HeaderValue::from_static("text/plain") });
            response
        })
    };
    let runners = [
        expecting(200, layer().layer(typed()), request),
        expecting(200, tower_governor!(use_headers()).layer(typed()), request),
    ];
    beside(
        "a response that has a content type, with headers",
        expecting(200, typed(), request),
        runners,
    );

    let grpc = |client| {
        let mut request = Request::new(Body::empty());
        let peer = tonic::transport::server::TcpConnectInfo {
            local_addr: None,
            remote_addr: Some(address(client)),
        };
        request.extensions_mut().insert(peer);
        request.headers_mut().insert("content-type", HeaderValue::from_static("application/grpc"));
        request
    };
    // The race's first pass uses up each client's one request.
    let refusing = ours(builder(Rule::new("default", Quota::per_hour(1))));
    let runners = [expecting(200, layer().layer(Bare), grpc), expecting(200, refusing, grpc)];
    let [allowed, refused] = added(KEYS, expecting(200, Bare, grpc), runners);
    row!("gRPC, with headers", allowed.ns(), "", "");
    row!("gRPC, refused with `RetryInfo`", refused.ns(), "", "");
}

fn without_http() {
    heading("Without HTTP, 10,000 keys", &["Rule", "`keyed`", "`Limiter::check`"]);
    let hourly =
        |algorithm| Limiter::builder("a").limit(Quota::per_hour(100_000)).algorithm(algorithm);
    let leaky = || hourly(Algorithm::LeakyBucket).limit(Quota::per_second(4_000_000_000));
    let cases: [(&str, &dyn Fn() -> LimiterBuilder); 6] = [
        ("token bucket", &|| Limiter::builder("a").limit(GENEROUS)),
        ("leaky bucket, no wait", &leaky),
        ("fixed window", &|| hourly(Algorithm::FixedWindow)),
        ("sliding window", &|| hourly(Algorithm::SlidingWindow)),
        ("sliding log", &|| hourly(Algorithm::SlidingLog)),
        ("`in_flight`", &|| Limiter::builder("a").in_flight(100)),
    ];
    for (case, builder) in cases {
        let [for_keyed, limiter] = [(); 2].map(|()| builder().build().unwrap());
        let mut bare = service_fn(|client: u32| ready(Ok::<_, Infallible>(client)));
        let mut keyed =
            RateLimitLayer::keyed(for_keyed, |client: &u32| address(*client)).layer(bare);
        let runners = [
            each(move |client| _ = black_box(call(&mut keyed, client))),
            each(move |client| {
                assert!(black_box(&at_once(limiter.check(address(client)))).is_ok())
            }),
        ];
        let [keyed, limiter] =
            added(KEYS, each(move |client| _ = black_box(call(&mut bare, client))), runners);
        row!(case, keyed.ns(), limiter.ns());
    }
}

#[tokio::main(flavor = "current_thread")]
async fn waiters() {
    heading("Waiters for one lock, served in order", &["Waiters", "Time for each"]);
    for count in [100, 1_000, 10_000] {
        let mut rounds = Vec::new();
        for _ in 0..9 {
            let lock = Limiter::builder("lock").in_flight(1).build().unwrap();
            let (held, start) = (lock.check("key").await, Instant::now());
            let mut tasks = tokio::task::JoinSet::new();
            for lock in vec![lock; count] {
                tasks.spawn(async move { lock.wait("key").await.map(drop).unwrap() });
            }
            tasks.spawn(async move { drop(held) });
            tasks.join_all().await;
            rounds.push(start.elapsed().as_nanos() as f64 / count as f64);
        }
        row!(count, Rounds(rounds).ns());
    }
}
