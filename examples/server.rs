//! The whole crate behind flags, for trying a rules file.
//!
//! ```sh
//! cargo run --example server -- --listen 127.0.0.1:3000 --rules examples/rules.toml
//! ```
//!
//! It answers every path and method with 200, or as `?status=N&sleep_ms=N` asks, and `?cost=N` with the
//! header `x-cost: N`. It reloads its rules file when that changes. On Ctrl-C or SIGTERM it finishes its
//! requests, sends the store what it still owes, and exits.
//! It uses the features `config`, `metrics`, `redis`, `sqlite` and `postgres`.

use std::{
    error::Error,
    io::{self, IsTerminal},
    net::SocketAddr,
    path::PathBuf,
    process,
    time::Duration,
};

use axum::{
    Router,
    extract::{Query, rejection::QueryRejection},
    http::{HeaderValue, StatusCode},
    response::IntoResponse,
    routing::get,
    serve::ListenerExt,
};
use clap::Parser;
use metrics_exporter_prometheus::PrometheusBuilder;
use serde::Deserialize;
use tokio::{net::TcpListener, signal, sync::oneshot, time::timeout};
use tower_quota::{RateLimitLayer, RedisStore, Rules, open_store};

/// How long requests may go on after a signal. One slow client must not use up the time for the flush.
const DRAIN: Duration = Duration::from_secs(10);

#[derive(Parser)]
struct Flags {
    /// The address to serve on.
    #[arg(long)]
    listen: SocketAddr,
    /// The rules file.
    #[arg(long)]
    rules: PathBuf,
    /// Where to keep the counts: redis://HOST, postgres://USER@HOST/DATABASE or sqlite:PATH.
    #[arg(long, value_name = "URL")]
    store: Option<String>,
    /// The URL of a Redis to share the limits in.
    #[arg(long, value_name = "URL", conflicts_with = "store")]
    redis: Option<String>,
    /// The address to serve /metrics on.
    #[arg(long)]
    admin: Option<SocketAddr>,
}

#[derive(Default, Deserialize)]
struct Options {
    status: Option<u16>,
    sleep_ms: Option<u64>,
    /// Any text, so that a cost which cannot be read can be tried too.
    cost: Option<String>,
}

#[tokio::main]
async fn main() {
    let colour = io::stderr().is_terminal();
    tracing_subscriber::fmt().with_writer(io::stderr).with_ansi(colour).init();
    if let Err(error) = run(Flags::parse()).await {
        eprintln!("{error}");
        process::exit(2);
    }
}

async fn run(flags: Flags) -> Result<(), Box<dyn Error>> {
    let rules = Rules::from_file(&flags.rules)?;
    if let Some(admin) = flags.admin {
        serve_metrics(TcpListener::bind(admin).await?)?;
    }
    let mut builder = RateLimitLayer::builder().rules(rules);
    if let Some(url) = flags.store {
        builder = builder.store(open_store(url)?);
    } else if let Some(url) = flags.redis {
        builder = builder.store(RedisStore::open(url)?);
    }
    let layer = builder.build()?;
    let handle = layer.handle();
    handle.watch_file(flags.rules)?;

    serve_until_signal(flags.listen, Router::new().fallback(answer).layer(layer)).await?;
    // Refunds, releases and what this node admitted during an outage go to the store in the background.
    handle.flush().await.map_err(|error| format!("some counts were not saved: {error}").into())
}

async fn serve_until_signal(address: SocketAddr, app: Router) -> io::Result<()> {
    let signal = stop_signal()?;
    let listener = TcpListener::bind(address).await?;
    println!("listening on {}", listener.local_addr()?);
    let listener = listener.tap_io(|socket| drop(socket.set_nodelay(true)));
    let (stop, stopped) = oneshot::channel::<()>();
    let server = axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>())
        .with_graceful_shutdown(async { _ = stopped.await });
    let server = tokio::spawn(server.into_future());

    signal.await;
    drop(stop);
    if timeout(DRAIN, server).await.is_err() {
        tracing::warn!("some requests are still running after {DRAIN:?}, and are cut off");
    }
    Ok(())
}

/// Ends on Ctrl-C, or on the SIGTERM that systemd, Docker and Kubernetes send.
#[cfg(unix)]
fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    use signal::unix::{SignalKind, signal};

    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

#[cfg(not(unix))]
fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    Ok(async { _ = signal::ctrl_c().await })
}

async fn answer(options: Result<Query<Options>, QueryRejection>) -> impl IntoResponse {
    let Query(options) = options.unwrap_or_default();
    if let Some(time) = options.sleep_ms {
        tokio::time::sleep(Duration::from_millis(time)).await;
    }
    let status = options.status.and_then(|status| StatusCode::from_u16(status).ok());
    let cost = options.cost.and_then(|cost| HeaderValue::try_from(cost).ok());
    (status.unwrap_or(StatusCode::OK), cost.map(|cost| [("x-cost", cost)]), ())
}

fn serve_metrics(listener: TcpListener) -> Result<(), Box<dyn Error>> {
    let buckets = [0.000_25, 0.001, 0.002_5, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 10.0, 60.0];
    let metrics = PrometheusBuilder::new().set_buckets(&buckets)?.install_recorder()?;
    let upkeep = metrics.clone();
    tokio::spawn(async move {
        // The exporter holds every sample until this runs or it is scraped.
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            upkeep.run_upkeep();
        }
    });
    println!("metrics on {}", listener.local_addr()?);
    let admin = Router::new().route("/metrics", get(async move || metrics.render()));
    tokio::spawn(axum::serve(listener, admin).into_future());
    Ok(())
}
