//! A shop under a rush: checkout keeps running, and recommendations give way to a fallback.
//!
//! ```sh
//! cargo run --example degrade
//! ```
//!
//! It plays its own customers, and prints what they got. It uses the default features.

use std::{collections::BTreeMap, error::Error, sync::Arc, time::Duration};

use axum::{
    Router,
    body::{Body, to_bytes},
    extract::State,
    http::{Request, Response, StatusCode},
    routing::get,
};
use tokio::{sync::Semaphore, task::JoinSet, time};
use tower::ServiceExt;
use tower_quota::{Match, RateLimitLayer, Rule};

/// Ten connections and 50 ms a query make 200 queries a second.
async fn query(database: &Semaphore, answer: &'static str) -> &'static str {
    let _connection = database.acquire().await;
    time::sleep(Duration::from_millis(50)).await;
    answer
}

fn shop() -> Result<Router, tower_quota::Error> {
    // Recommendations may fill 12 of the 30 slots. Beyond that they get a list that needs no query.
    let database = Rule::named("database").in_flight(30).reserve(0.6);
    let layer = RateLimitLayer::builder()
        .rule(database)
        .priority(Match::new().path("/checkout"))
        .on_refusal(|_, request| match request.uri().path() {
            "/recommendations" => Response::new("bestsellers"),
            _ => {
                let mut response = Response::new("try again");
                *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
                response
            }
        })
        .build()?;

    type Database = State<Arc<Semaphore>>;
    Ok(Router::new()
        .route("/checkout", get(async |State(pool): Database| query(&pool, "order placed").await))
        .route(
            "/recommendations",
            get(async |State(pool): Database| query(&pool, "picked for you").await),
        )
        .with_state(Arc::new(Semaphore::new(10)))
        .layer(layer))
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let shop = shop()?;
    for (name, rate) in [("a calm day", 100), ("a rush", 600)] {
        let mut customers = JoinSet::new();
        let mut arrivals = time::interval(Duration::from_secs(1) / rate);
        for customer in 0..3 * rate {
            arrivals.tick().await;
            let path = if customer % 5 == 0 { "/checkout" } else { "/recommendations" };
            let response = shop.clone().oneshot(Request::get(path).body(Body::empty())?);
            customers.spawn(async move {
                let Ok(response) = response.await;
                (path, to_bytes(response.into_body(), 1_024).await)
            });
        }

        let mut answers = BTreeMap::<_, u32>::new();
        for (path, body) in customers.join_all().await {
            *answers.entry((path, body?)).or_default() += 1;
        }
        println!("{name}, {rate} requests a second:");
        for ((path, body), count) in answers {
            println!("{count:6}  {path:17} {}", String::from_utf8_lossy(&body));
        }
    }
    Ok(())
}
