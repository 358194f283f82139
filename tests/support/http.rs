//! Requests in memory and over real sockets.

use std::{
    convert::Infallible,
    future::{Ready, ready},
    net::{IpAddr, SocketAddr},
};

use axum::{Router, body::Body, extract::ConnectInfo};
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tower::{Layer, ServiceExt, service_fn};
use tower_quota::RateLimitLayer;

pub const CLIENT: &str = "203.0.113.7";

/// A GET of `uri` from the peer at `address`.
pub fn request(address: &str, uri: &str) -> http::request::Builder {
    let peer = SocketAddr::new(address.parse::<IpAddr>().unwrap(), 4_711);
    Request::get(uri).extension(ConnectInfo(peer))
}

/// Answers 200, or the status that `?status=N` asks for.
pub fn answer(request: Request<Body>) -> Ready<Result<Response<Body>, Infallible>> {
    let status =
        request.uri().query().and_then(|query| query.strip_prefix("status=")).unwrap_or("200");
    ready(Ok(Response::builder().status(status).body(Body::empty()).unwrap()))
}

/// Sends `request` through `layer` to [`answer`], in memory.
pub async fn send(layer: &RateLimitLayer, request: http::request::Builder) -> Response<Body> {
    let request = request.body(Body::empty()).unwrap();
    layer.layer(service_fn(answer)).oneshot(request).await.unwrap().map(Body::new)
}

/// The status of a GET of `uri` from [`CLIENT`].
pub async fn status(layer: &RateLimitLayer, uri: &str) -> u16 {
    send(layer, request(CLIENT, uri)).await.status().as_u16()
}

/// How many of `count` GETs from `address`, one after another, pass.
pub async fn passes(layer: &RateLimitLayer, address: &str, count: usize) -> usize {
    let mut passed = 0;
    for _ in 0..count {
        passed += usize::from(send(layer, request(address, "/")).await.status() == 200);
    }
    passed
}

pub fn header<'a, B>(response: &'a Response<B>, name: &str) -> Option<&'a str> {
    response.headers().get(name).map(|value| value.to_str().unwrap())
}

pub async fn text(response: Response<Body>) -> String {
    String::from_utf8(response.into_body().collect().await.unwrap().to_bytes().into()).unwrap()
}

/// Serves `app` on a loopback port until the test's runtime ends.
pub async fn serve(app: Router) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let app = app.into_make_service_with_connect_info::<SocketAddr>();
    tokio::spawn(axum::serve(listener, app).into_future());
    address
}

/// Sends `request` on a new connection.
pub async fn fetch(server: SocketAddr, request: http::request::Builder) -> Response<Body> {
    let socket = TokioIo::new(TcpStream::connect(server).await.unwrap());
    let (mut sender, connection) = hyper::client::conn::http1::handshake(socket).await.unwrap();
    tokio::spawn(connection);
    sender.send_request(request.body(Body::empty()).unwrap()).await.unwrap().map(Body::new)
}
