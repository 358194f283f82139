//! A quota for each signed-in user, with a limit on each address in front of the sign-in itself.
//!
//! ```sh
//! cargo run --example custom_key
//! curl -i -H 'authorization: Bearer ann-token' http://127.0.0.1:3001/    # the fourth is refused
//! curl -i -H 'authorization: Bearer bob-token' http://127.0.0.1:3001/    # Bob has his own quota
//! ```
//!
//! Crate features: `axum` (the default).

use std::net::SocketAddr;

use axum::{Extension, Router, extract::Request, http::StatusCode, middleware, routing::get};
use tokio::net::TcpListener;
use tower::ServiceBuilder;
use tower_quota::{Quota, RateLimitLayer, Rule, extract};

#[derive(Clone)]
struct User {
    name: &'static str,
}

async fn authenticate(mut request: Request) -> Result<Request, StatusCode> {
    let name = match request.headers().get("authorization").map(|value| value.as_bytes()) {
        Some(b"Bearer ann-token") => "ann",
        Some(b"Bearer bob-token") => "bob",
        _ => return Err(StatusCode::UNAUTHORIZED),
    };
    request.extensions_mut().insert(User { name });
    Ok(request)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    tracing_subscriber::fmt::init();

    let per_user =
        Rule::new("user", Quota::per_minute(3)).key(extract::extension(|user: &User| user.name));
    // A request goes through these from the top, so guessing tokens is limited too.
    let layers = ServiceBuilder::new()
        .layer(RateLimitLayer::new(Quota::per_minute(20)))
        .layer(middleware::map_request(authenticate))
        .layer(RateLimitLayer::builder().rule(per_user).build()?);
    let hello = async |Extension(user): Extension<User>| format!("hello, {}\n", user.name);
    let app = Router::new().route("/", get(hello)).layer(layers);

    let listener = TcpListener::bind("127.0.0.1:3001").await?;
    println!("listening on http://{}", listener.local_addr()?);
    Ok(axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?)
}
