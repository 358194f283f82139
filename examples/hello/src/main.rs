//! An axum server that gives each client address 5 requests at once, and one more every 2 seconds.
//!
//! ```sh
//! cargo run -p hello
//! for n in 1 2 3 4 5 6; do curl -i http://127.0.0.1:3000/; done
//! ```

use std::net::SocketAddr;

use axum::{Router, routing::get};
use tokio::net::TcpListener;
use tower_quota::{Quota, RateLimitLayer};

#[tokio::main]
async fn main() -> std::io::Result<()> {
    let app = Router::new()
        .route("/", get(async || "hello\n"))
        .layer(RateLimitLayer::new(Quota::per_minute(30).burst(5)));

    let listener = TcpListener::bind("127.0.0.1:3000").await?;
    println!("listening on http://{}", listener.local_addr()?);
    // The connect info is how the layer learns each client's address.
    axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await
}
