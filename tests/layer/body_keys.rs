//! Keys from a request's body and its Basic credentials, and keys without letter case.

use std::{convert::Infallible, net::SocketAddr, pin::pin, time::Duration};

use axum::{Router, body::Body};
use bytes::Bytes;
use futures_util::{FutureExt, stream};
use http::{HeaderMap, Request, Response, request::Builder};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
    sync::mpsc,
};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tower::{Layer, ServiceExt, service_fn};
use tower_quota::{Effect, LintKind, ManualClock, RateLimitLayer, Rules};

use crate::support::http::{CLIENT, request, serve, text};

/// One rule, with `;` between its fields.
fn rule(name: &str, fields: &str) -> String {
    format!("[[rule]]\nname = '{name}'\n{}\n", fields.replace("; ", "\n"))
}

fn layer_on(clock: &ManualClock, rules: &str) -> RateLimitLayer {
    RateLimitLayer::builder().clock(clock.clone()).rules(rules.parse().unwrap()).build().unwrap()
}

fn layer(fields: &str) -> RateLimitLayer {
    layer_on(&ManualClock::new(), &rule("a", fields))
}

fn post() -> Builder {
    request(CLIENT, "/").method("POST")
}

/// Sends the request to a handler that answers with the request's body.
async fn echo(layer: &RateLimitLayer, head: Builder, body: impl Into<Body>) -> Response<Body> {
    let handler = service_fn(async |request: Request<Body>| {
        Ok::<_, Infallible>(Response::new(request.into_body()))
    });
    layer.layer(handler).oneshot(head.body(body.into()).unwrap()).await.unwrap().map(Body::new)
}

async fn status(layer: &RateLimitLayer, head: Builder, body: &str) -> u16 {
    echo(layer, head, body.to_owned()).await.status().as_u16()
}

/// A body that comes as the test sends it.
fn channel() -> (mpsc::UnboundedSender<Result<String, Infallible>>, Body) {
    let (sender, receiver) = mpsc::unbounded_channel();
    (sender, Body::from_stream(UnboundedReceiverStream::new(receiver)))
}

/// The status of a request that is written to a socket as it is.
async fn raw_status(server: SocketAddr, rest: &str) -> String {
    let (mut socket, mut line) = (TcpStream::connect(server).await.unwrap(), String::new());
    socket.write_all(format!("POST / HTTP/1.1\r\nhost: a\r\n{rest}").as_bytes()).await.unwrap();
    BufReader::new(socket).read_line(&mut line).await.unwrap();
    line[9..12].into()
}

#[tokio::test]
async fn no_spelling_of_a_field_gets_a_fresh_quota() {
    let json = [
        r#"{"a":{"i/d":7}}"#,
        r#" {"\u0061" : {"i\/d":"\u0037"}}"#,
        r#"{"i/d":1,"b":[{"a":2}],"a":{"i/d":7.0}}"#,
        r#"{"a":{"i/d":70e-1}}"#,
    ];
    let form = ["id=7", "x=1&%69d=%37", "id=007", "id=%2B7"];
    for (key, [first, spellings @ ..], other) in
        [("json:/a/i~1d", json, r#"{"a":{"i/d":8}}"#), ("form:id", form, "id=8")]
    {
        let layer = layer(&format!("limit = '1/min'; key = '{key}'"));
        assert_eq!(status(&layer, post(), first).await, 200);
        for body in spellings {
            for kind in ["application/ld+json; charset=utf-8", "text/plain"] {
                assert_eq!(status(&layer, post().header("content-type", kind), body).await, 429);
            }
        }
        assert_eq!(status(&layer, post(), other).await, 200);
        assert_eq!(status(&layer, post(), "").await, 200, "by its address");
        assert_eq!(status(&layer, post(), "other").await, 429, "by its address");
    }
}

#[tokio::test]
async fn the_form_of_a_get_is_its_query() {
    let layer = layer("limit = '1/min'; key = 'form:user'");
    assert_eq!(status(&layer, post().uri("/?user=bob"), "user=ann").await, 200);
    assert_eq!(status(&layer, request(CLIENT, "/?user=ann"), "user=bob").await, 429);
    assert_eq!(status(&layer, post(), "user=bob").await, 200);
    assert_eq!(status(&layer, post(), "user=cy&%75ser=di").await, 400);
}

#[tokio::test]
async fn a_field_that_cannot_be_read_gets_past_no_key_cost_or_condition() {
    let nested = |depth| format!(r#"{{"x":{}{}}}"#, "[".repeat(depth), "]".repeat(depth));
    for field in ["key = 'json:/a/n'", "cost = 'json:/a/n'", "when.matches.'json:/a/n' = '9'"] {
        let layer = layer(&format!("limit = '1/min'; {field}"));
        for body in [
            r#"{"a":{"n":1,"\u006e":9}}"#,
            r#"{"a":{},"a":{"n":9}}"#,
            r#"{"a":[9]}"#,
            r#"{"a":{"n":{"9":null}}}"#,
            r#"{"a":{"n":9}} x"#,
            "\u{feff}{}",
            &nested(127),
        ] {
            assert_eq!(status(&layer, post(), body).await, 400, "{field}: {body}");
        }
        assert_eq!(status(&layer, post().header("content-encoding", "gzip"), "x").await, 400);
        assert_eq!(status(&layer, post(), &nested(126)).await, 200, "nothing was charged");
    }
}

#[tokio::test]
async fn a_body_gives_the_plan_the_cost_and_a_condition() {
    let layer = layer(
        "limit = '1/min'; plan = 'json:/plan'; plans.pro = '10/min'; cost = 'json:/n/1'; \
         when.has = 'json:/tools'",
    );
    let body = r#"{"plan":"pro","n":[1,0.5e1],"tools":[]}"#;
    for expected in [200, 200, 429] {
        assert_eq!(status(&layer, post(), body).await, expected);
    }
    assert_eq!(status(&layer, post(), r#"{"n":[1,5],"tools":null}"#).await, 200);
}

#[tokio::test]
async fn the_handler_gets_the_same_bytes_and_trailers_also_past_a_shadow_rule_that_gives_up() {
    for (max_body, shadow) in [(99, false), (3, true)] {
        let rule = rule("a", &format!("limit = '1/min'; key = 'json:/a'; shadow = {shadow}"));
        let layer = layer_on(&ManualClock::new(), &format!("max_body = {max_body}\n{rule}"));
        let trailers = HeaderMap::from_iter([("x-sum".parse().unwrap(), 7.into())]);
        let data = ["{\"", "a\": ", "1 }"].map(|text| Frame::data(Bytes::from(text)));
        let frames = data.into_iter().chain([Frame::trailers(trailers.clone())]);
        let body = Body::new(StreamBody::new(stream::iter(frames.map(Ok::<_, Infallible>))));
        let echoed = echo(&layer, post(), body).await.into_body().collect().await.unwrap();
        assert_eq!(echoed.trailers(), Some(&trailers));
        assert_eq!(echoed.to_bytes(), r#"{"a": 1 }"#);
    }
}

#[tokio::test]
async fn a_body_is_not_read_unless_a_rule_needs_it_and_the_others_have_passed() {
    let rules = rule("ip", "limit = '1/min'")
        + &rule("model", "limit = '9/min'; path = '/chat'; key = 'json:/model'");
    let layer = layer_on(&ManualClock::new(), &rules);
    for (path, expected) in [("/upload", 200), ("/chat", 429)] {
        let (_sender, body) = channel();
        assert_eq!(echo(&layer, post().uri(path), body).now_or_never().unwrap().status(), expected);
    }
}

#[tokio::test]
async fn a_body_that_stalls_or_trickles_gets_a_408_and_a_steady_one_passes() {
    let clock = ManualClock::new();
    let layer = layer_on(&clock, &rule("a", "limit = '1/min'; key = 'form:a'"));
    for (bytes_a_second, expected) in [(0, (408, 10)), (1, (408, 11)), (1_000, (200, 30))] {
        let (sender, body) = channel();
        let (mut response, mut sender) = (pin!(echo(&layer, post(), body)), Some(sender));
        let mut seconds = 0;
        let response = loop {
            if let Some(response) = response.as_mut().now_or_never() {
                break response;
            }
            clock.advance(Duration::from_secs(1));
            seconds += 1;
            sender.take_if(|_| seconds == 30);
            if let Some(sender) = sender.as_ref().filter(|_| bytes_a_second > 0) {
                sender.send(Ok("x".repeat(bytes_a_second))).unwrap();
            }
        };
        assert_eq!((response.status().as_u16(), seconds), expected);
    }
}

#[tokio::test]
async fn over_a_socket_a_body_gives_its_key_and_one_too_large_gets_a_413() {
    let rules = format!("max_body = '1 kB'\n{}", rule("a", "limit = '1/min'; key = 'form:a'"));
    let app = Router::new().fallback(async |body: String| body);
    let server = serve(app.layer(layer_on(&ManualClock::new(), &rules))).await;
    let chunked = |length: usize| {
        let filler = "x".repeat(length);
        format!(
            "transfer-encoding: chunked\r\n\r\n4\r\na=1&\r\n{length:x}\r\n{filler}\r\n0\r\n\r\n"
        )
    };
    assert_eq!(raw_status(server, "content-length: 1025\r\n\r\n").await, "413");
    assert_eq!(raw_status(server, &chunked(1_021)).await, "413");
    assert_eq!(raw_status(server, &chunked(1_020)).await, "200");
    assert_eq!(raw_status(server, "content-length: 3\r\n\r\na=1").await, "429");
}

#[tokio::test]
async fn a_type_of_body_that_cannot_be_rebuilt_gets_a_500() {
    let handler = service_fn(async |_| Ok::<_, Infallible>(Response::new(Body::empty())));
    let service = layer("limit = '1/min'; key = 'form:a'").layer(handler);
    let response = service.oneshot(post().body(String::from("a=1")).unwrap()).await.unwrap();
    assert_eq!(response.status(), 500);
    assert!(text(response.map(Body::new)).await.contains("to read request bodies"));
}

#[tokio::test]
async fn a_basic_user_has_one_key_in_any_case_also_in_overrides_and_for_the_handle() {
    let layer =
        layer("limit = '1/min'; key = 'basic'; ignore_case = true; overrides.ANN = '2/min'");
    let limiter = layer.handle().limiter("a").unwrap();
    // These are "ann:x", " Ann :y" without its padding, "ANN:" and "bob:x".
    for (credentials, expected) in [
        ("Basic YW5uOng=", 200),
        ("basic IEFubiA6eQ", 200),
        ("Basic QU5OOg==", 429),
        ("Basic Ym9iOng=", 200),
    ] {
        assert_eq!(status(&layer, post().header("authorization", credentials), "").await, expected);
    }
    assert_eq!(limiter.peek(" aNN").await.remaining(), 0);
    assert_eq!(limiter.peek("cy").await.remaining(), 1);
}

#[tokio::test]
async fn ignore_case_holds_in_a_list_and_charges_a_repeated_cookie_once() {
    let layer = layer("limit = '2/min'; key = ['header:x-org', 'cookie:u']; ignore_case = true");
    for (org, expected) in [("Acme", 200), ("ACME", 200), ("acme", 429)] {
        let head = post().header("x-org", org).header("cookie", "u=%C3%89va; u=%C3%A9VA");
        assert_eq!(status(&layer, head, "").await, expected);
    }
    assert_eq!(layer.handle().limiter("a").unwrap().peek(("aCME", "ÉVA")).await.remaining(), 0);
}

#[tokio::test]
async fn explain_takes_a_body() {
    let handle = layer("limit = '9/min'; key = 'json:/model'; cost = 'json:/n'").handle();
    let request = post().body(()).unwrap();
    let explained = handle.explain_with_body(&request, r#"{"model":"large","n":3}"#).await;
    let effect = &explained.rules[0].effect;
    assert!(matches!(effect, Effect::Charged { keys, cost: 3, .. } if *keys == ["large".into()]));
}

#[test]
fn a_bad_pointer_is_an_error_and_a_settled_cost_is_no_lint() {
    let parse = |fields| rule("a", &format!("limit = '9/min'; {fields}")).parse::<Rules>();
    for fields in ["key = 'json:model'", "key = 'json:/a~b'"] {
        assert!(parse(fields).unwrap_err().to_string().contains("is not a JSON pointer"));
    }
    assert_eq!(parse("cost = 'json:/n'").unwrap().lint()[0].kind, LintKind::InventedCost);
    assert_eq!(parse("cost = 'json:/n'; settle_from = 'header:x-n'").unwrap().lint(), []);
}
