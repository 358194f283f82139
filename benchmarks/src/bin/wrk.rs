//! A real axum server under `wrk`, with and without a layer. The server has one thread, and so has `wrk`.

use std::{net::SocketAddr, process::Command};

use axum::{
    Router,
    http::{HeaderName, HeaderValue},
    response::Response,
    routing::get,
    serve::ListenerExt,
};
use tower::util::MapResponseLayer;
use tower_quota::{Headers, Quota, RateLimitLayer};
use tower_quota_benchmarks::{
    layers::{GENEROUS, builder, rule},
    row,
    table::{at_least, heading, median, times},
    tower_governor,
};

const ROUNDS: usize = 15;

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
    let without_headers = builder(rule()).headers(Headers::None).build().unwrap();
    let servers = [
        (serve(app()).await, false),
        (serve(app().layer(RateLimitLayer::new(GENEROUS))).await, false),
        (serve(app().layer(RateLimitLayer::new(Quota::per_hour(1)))).await, true),
        (serve(app().layer(tower_governor!(use_headers()))).await, false),
        (serve(app().layer(without_headers)).await, false),
        (serve(app().layer(MapResponseLayer::new(add_constant_fields))).await, false),
    ];
    let rounds: Vec<_> = (0..ROUNDS)
        .map(|_| servers.map(|(server, refused)| requests_a_second(server, refused)))
        .collect();
    let rate = |of: usize| {
        format!("{:.0}k/s", median(rounds.iter().map(|round| round[of]).collect()) / 1e3)
    };
    let ratio =
        |of: usize, to: usize| median(rounds.iter().map(|round| round[of] / round[to]).collect());

    heading("A real server under wrk", &["Server", "Requests", "Against", "Ratio", "Must"]);
    row!("no layer", rate(0), "", "", "");
    row!(
        "tower-quota, allowed",
        rate(1),
        "no layer",
        times(ratio(1, 0)),
        at_least(ratio(1, 0), 0.95)
    );
    row!(
        "tower-quota, all refused",
        rate(2),
        "allowed",
        times(ratio(2, 1)),
        at_least(ratio(2, 1), 1.0)
    );
    row!("tower_governor with headers, allowed", rate(3), "no layer", times(ratio(3, 0)), "");
    row!("tower-quota with no headers, allowed", rate(4), "no layer", times(ratio(4, 0)), "");
    row!("a layer that only adds the same fields", rate(5), "no layer", times(ratio(5, 0)), "");
}
