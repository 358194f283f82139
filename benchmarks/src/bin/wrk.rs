//! A real axum server under `wrk`, with and without a layer. The server has one thread, and so has `wrk`.

use std::{net::SocketAddr, process::Command};

use axum::{
    Router,
    http::{HeaderName, HeaderValue},
    response::Response,
    routing::get,
    serve::ListenerExt,
};
use tower::{layer::util::Identity, util::MapResponseLayer};
use tower_quota::{Headers, Quota, RateLimitLayer};
use tower_quota_benchmarks::{
    layers::{GENEROUS, REFILLING, builder, rule},
    row,
    table::{at_least, heading, median},
    tower_governor,
};

const ROUNDS: usize = 31;
/// The places of the servers that have goals, and of the one with no layer.
const BARE: usize = 0;
const ALLOWED: usize = 1;
const REFUSED: usize = 2;

async fn serve(app: Router) -> SocketAddr {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let listener = listener.tap_io(|socket| drop(socket.set_nodelay(true)));
    tokio::spawn(
        axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>())
            .into_future(),
    );
    address
}

fn requests_a_second(server: SocketAddr, refused: bool) -> f64 {
    let output =
        Command::new("wrk").args(["-t1", "-c64", "-d1s", &format!("http://{server}/")]).output();
    let report = String::from_utf8(output.expect("scripts/bench installs wrk").stdout).unwrap();
    assert_eq!(report.contains("Non-2xx"), refused, "{report}");
    report
        .split("Requests/sec:")
        .nth(1)
        .unwrap()
        .split_whitespace()
        .next()
        .unwrap()
        .parse()
        .unwrap()
}

/// What sending our two fields costs the server and the client, with no limiter behind them.
fn add_constant_fields(mut response: Response) -> Response {
    let headers = response.headers_mut();
    headers.insert(
        const { HeaderName::from_static("ratelimit-policy") },
        const { HeaderValue::from_static("\"default\";q=1;w=1") },
    );
    headers.insert(
        const { HeaderName::from_static("ratelimit") },
        const { HeaderValue::from_static("\"default\";r=249999999;t=1") },
    );
    response
}

#[tokio::main(flavor = "multi_thread", worker_threads = 1)]
async fn main() {
    let app = || Router::new().route("/", get(|| async { "hello" }));
    let limited = |quota| app().layer(RateLimitLayer::new(quota));
    let without_headers = builder(rule()).headers(Headers::None).build().unwrap();
    let apps = [
        ("no layer", app()),
        ("allowed", limited(GENEROUS)),
        ("all refused", limited(Quota::per_hour(1))),
        ("allowed, from a bucket that stays full", limited(Quota::per_second(REFILLING))),
        ("allowed, no headers", app().layer(without_headers)),
        ("tower_governor with headers", app().layer(tower_governor!(use_headers()))),
        ("a layer that does nothing", app().layer(Identity::new())),
        (
            "a layer that only adds the same fields",
            app().layer(MapResponseLayer::new(add_constant_fields)),
        ),
    ];
    let mut servers = Vec::new();
    for (name, app) in apps {
        servers.push((name, serve(app).await, Vec::new()));
    }
    for round in 0..ROUNDS {
        for turn in 0..servers.len() {
            let index = (round + turn) % servers.len();
            let (_, address, rates) = &mut servers[index];
            rates.push(requests_a_second(*address, index == REFUSED));
        }
    }

    heading("A real server under wrk", &["Server", "Requests", "Against", "Ratio", "Must"]);
    for (index, (name, _, rates)) in servers.iter().enumerate() {
        let (against, must) = match index {
            ALLOWED => (BARE, Some(0.95)),
            REFUSED => (ALLOWED, Some(1.0)),
            _ => (BARE, None),
        };
        let (against, _, theirs) = &servers[against];
        let ratio = median(rates.iter().zip(theirs).map(|(own, theirs)| own / theirs).collect());
        let rate = format!("{:.0}k/s", median(rates.clone()) / 1e3);
        row!(
            name,
            rate,
            against,
            format!("{ratio:.3}x"),
            must.map(|must| at_least(ratio, must)).unwrap_or_default()
        );
    }
}
