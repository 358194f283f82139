//! The whole crate behind flags, for trying a rules file.
//!
//! ```sh
//! cargo run --example server -- --listen 127.0.0.1:3000 --rules examples/rules.toml
//! ```
//!
//! It answers every path and method with 200, or as `?status=N&sleep_ms=N` asks, and reloads its rules
//! file when that changes. It uses the features `config`, `metrics` and `redis`.

use std::{error::Error, io::IsTerminal, net::SocketAddr, path::PathBuf, process, time::Duration};

use axum::{
    Router,
    extract::{Query, rejection::QueryRejection},
    http::StatusCode,
    routing::get,
    serve::ListenerExt,
};
use clap::Parser;
use metrics_exporter_prometheus::PrometheusBuilder;
use serde::Deserialize;
use tokio::net::TcpListener;
use tower_quota::{RateLimitLayer, RedisStore, Rules};

#[derive(Parser)]
struct Flags {
    /// The address to serve on.
    #[arg(long)]
    listen: SocketAddr,
    /// The rules file.
    #[arg(long)]
    rules: PathBuf,
    /// The URL of a Redis to share the limits in.
    #[arg(long)]
    redis: Option<String>,
    /// The address to serve /metrics on.
    #[arg(long)]
    admin: Option<SocketAddr>,
}

#[derive(Default, Deserialize)]
struct Wish {
    status: Option<u16>,
    sleep_ms: Option<u64>,
}

#[tokio::main]
async fn main() {
    let colour = std::io::stderr().is_terminal();
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_ansi(colour).init();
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
    if let Some(url) = flags.redis {
        builder = builder.store(RedisStore::open(url)?);
    }
    let layer = builder.build()?;
    layer.handle().watch_file(flags.rules)?;

    let app = Router::new().fallback(answer).layer(layer);
    let listener = TcpListener::bind(flags.listen).await?;
    println!("listening on {}", listener.local_addr()?);
    let listener = listener.tap_io(|socket| drop(socket.set_nodelay(true)));
    Ok(axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?)
}

async fn answer(wish: Result<Query<Wish>, QueryRejection>) -> StatusCode {
    let Query(wish) = wish.unwrap_or_default();
    if let Some(time) = wish.sleep_ms {
        tokio::time::sleep(Duration::from_millis(time)).await;
    }
    wish.status.and_then(|status| StatusCode::from_u16(status).ok()).unwrap_or(StatusCode::OK)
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
