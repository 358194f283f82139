//! An adaptive limit in front of a backend with 20 workers, for a load generator to rush.
//!
//! ```sh
//! scripts/rush 600     # runs this under wrk for ten minutes
//! ```
//!
//! A request takes 50 ms, so it can serve 400 a second; the ceiling is ten times that. Every ten
//! seconds it prints what it served. It uses the default features.

use std::{
    error::Error,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use axum::{
    Router,
    extract::{Request, State},
    middleware::{self, Next},
    response::Response,
    routing::get,
};
use tokio::{net::TcpListener, sync::Semaphore, time};
use tower_quota::{Quota, RateLimitLayer, Rule};

const REPORT_EVERY: Duration = Duration::from_secs(10);

/// The latency of each request, or `None` if it was shed.
type Log = Arc<Mutex<Vec<Option<Duration>>>>;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let rule = Rule::new("backend", Quota::per_second(4_000)).adaptive(true);
    let workers = Arc::new(Semaphore::new(20));
    let work = async move || {
        let _worker = workers.acquire().await;
        time::sleep(Duration::from_millis(50)).await;
    };

    let log = Log::default();
    tokio::spawn(report(log.clone()));

    let app = Router::new()
        .route("/", get(work))
        .layer(RateLimitLayer::builder().rule(rule).build()?)
        .layer(middleware::from_fn_with_state(log, record));
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    println!("listening on {}", listener.local_addr()?);
    Ok(axum::serve(listener, app).await?)
}

async fn record(State(log): State<Log>, request: Request, next: Next) -> Response {
    let start = Instant::now();
    let response = next.run(request).await;
    log.lock().unwrap().push(response.status().is_success().then(|| start.elapsed()));
    response
}

async fn report(log: Log) {
    println!("offered/s  served/s  p99 of those served");
    let mut reports = time::interval(REPORT_EVERY);
    loop {
        reports.tick().await;
        let all = std::mem::take(&mut *log.lock().unwrap());
        let mut served: Vec<_> = all.iter().flatten().collect();
        served.sort();
        if let Some(p99) = served.get(served.len() * 99 / 100) {
            let rate = |count: usize| count as f64 / REPORT_EVERY.as_secs_f64();
            println!("{:9.0} {:9.0}  {} ms", rate(all.len()), rate(served.len()), p99.as_millis());
        }
    }
}
