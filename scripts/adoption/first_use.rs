//! The README's program, and two requests to it.

use std::net::SocketAddr;

use axum::{Router, routing::get};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use tower_quota::{Quota, RateLimitLayer};

#[tokio::main]
async fn main() -> std::io::Result<()> {
    let app = Router::new()
        .route("/", get(|| async { "hello" }))
        .layer(RateLimitLayer::new(Quota::per_hour(1)));
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    let app = app.into_make_service_with_connect_info::<SocketAddr>();
    tokio::spawn(axum::serve(listener, app).into_future());

    println!("{} then {}", status(address).await?, status(address).await?);
    Ok(())
}

async fn status(server: SocketAddr) -> std::io::Result<String> {
    let (mut socket, mut response) = (TcpStream::connect(server).await?, String::new());
    socket.write_all(b"GET / HTTP/1.0\r\n\r\n").await?;
    socket.read_to_string(&mut response).await?;
    Ok(response.split(' ').nth(1).unwrap_or_default().into())
}
