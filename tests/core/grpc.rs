//! A real tonic client against a real tonic server.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use axum::body::Body;
use http::{Request, StatusCode};
use http_body::Body as _;
use hyper_util::{
    client::legacy::Client,
    rt::{TokioExecutor, TokioIo},
};
use tokio::net::{TcpStream, UnixListener};
use tokio_rustls::{TlsAcceptor, TlsConnector, rustls};
use tokio_stream::{StreamExt, wrappers::UnixListenerStream};
use tonic::{
    Code, Status,
    transport::{Channel, Endpoint, Server, server::TcpIncoming},
};
use tonic_health::{
    ServingStatus,
    pb::{
        HealthCheckRequest, HealthCheckResponse,
        health_client::HealthClient,
        health_server::{Health, HealthServer},
    },
    server::health_reporter,
};
use tonic_types::StatusExt;
use tonic_web::{GrpcWebClientLayer, GrpcWebLayer};
use tower::{Layer, service_fn};
use tower_quota::{Extracted, Limiter, OnMissingKey, Quota, RateLimitLayer, Rule, extract};

use crate::{
    setup::*,
    support::http::{header, send},
};

pub fn listen() -> (TcpIncoming, SocketAddr) {
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = incoming.local_addr().unwrap();
    (incoming, address)
}

pub async fn connect(server: SocketAddr) -> HealthClient<Channel> {
    HealthClient::new(Endpoint::new(format!("http://{server}")).unwrap().connect().await.unwrap())
}

async fn whole_server(layer: RateLimitLayer) -> HealthClient<Channel> {
    let (incoming, address) = listen();
    let router = Server::builder().layer(layer).add_service(health_reporter().1);
    tokio::spawn(router.serve_with_incoming(incoming));
    connect(address).await
}

pub fn ask() -> HealthCheckRequest {
    HealthCheckRequest::default()
}

#[track_caller]
pub fn assert_exhausted(status: &Status, wait: Option<Duration>, pushback: &str) {
    assert_eq!(status.code(), Code::ResourceExhausted, "{status:?}");
    assert_eq!(status.get_details_retry_info().and_then(|info| info.retry_delay), wait);
    assert_eq!(status.metadata().get("grpc-retry-pushback-ms").unwrap(), pushback);
}

#[tokio::test]
async fn a_layer_on_the_server_refuses_with_retry_info_that_is_enough() {
    let (layer, clock) = timed([Rule::new("ip", ONE)]);
    let mut client = whole_server(layer).await;
    let response = client.check(ask()).await.unwrap();
    assert_eq!(response.metadata().get("ratelimit").unwrap(), "\"ip\";r=0;t=60");

    clock.advance(Duration::from_micros(1_500));
    let wait = Duration::from_micros(59_998_500);
    let status = client.check(ask()).await.unwrap_err();
    assert_exhausted(&status, Some(wait), "59999");
    assert_eq!(status.message(), "The quota is used up");
    assert_exhausted(&client.watch(ask()).await.unwrap_err(), Some(wait), "59999");

    clock.advance(wait);
    client.check(ask()).await.unwrap();
}

#[tokio::test]
async fn a_layer_on_one_service_charges_a_stream_once_and_only_its_method() {
    let (incoming, address) = listen();
    let (reporter, health) = health_reporter();
    let layer = layer([Rule::new("watch", ONE).path("/grpc.health.v1.Health/Watch")]);
    tokio::spawn(Server::builder().add_service(layer.layer(health)).serve_with_incoming(incoming));
    let mut client = connect(address).await;

    let mut stream = client.watch(ask()).await.unwrap().into_inner();
    assert_eq!(stream.next().await.unwrap().unwrap().status, 1);
    assert_exhausted(&client.watch(ask()).await.unwrap_err(), Some(secs(60)), "60000");
    reporter.set_service_status("", ServingStatus::NotServing).await;
    assert_eq!(stream.next().await.unwrap().unwrap().status, 2);
    client.check(ask()).await.unwrap();
}

#[tokio::test]
async fn what_can_never_pass_tells_the_client_not_to_retry() {
    let rule = Rule::new("closed", Quota::per_second(0)).path("/grpc.health.v1.Health/{method}");
    let status = whole_server(layer([rule])).await.check(ask()).await.unwrap_err();
    assert_exhausted(&status, None, "-1");
}

#[tokio::test]
async fn a_wait_too_long_for_the_pushback_is_whole_in_retry_info() {
    let mut client = whole_server(layer([Rule::new("ip", Quota::per_month(1).burst(1))])).await;
    client.check(ask()).await.unwrap();
    let status = client.check(ask()).await.unwrap_err();
    assert_exhausted(&status, Some(secs(30 * 86_400)), "2147483647");
}

#[tokio::test]
async fn a_request_that_is_turned_away_gets_the_matching_code() {
    let keyless =
        Rule::new("a", ONE).key(extract::header("k")).on_missing_key(OnMissingKey::Refuse);
    let status = whole_server(layer([keyless])).await.check(ask()).await.unwrap_err();
    assert_eq!(status.code(), Code::InvalidArgument);

    for message in ["100% falsch: größe\r\nx: y", " padded "] {
        let refuse =
            extract::from_fn(move |_| Extracted::refuse(StatusCode::UNAUTHORIZED, message));
        let mut client = whole_server(layer([Rule::new("a", ONE).key(refuse)])).await;
        let status = client.check(ask()).await.unwrap_err();
        assert_eq!((status.code(), status.message()), (Code::Unauthenticated, message));
    }
}

#[test]
fn a_message_has_no_space_at_its_ends_which_http_2_forbids() {
    let refuse = extract::from_fn(|_| Extracted::refuse(StatusCode::FORBIDDEN, " no way "));
    let request = get("/").header("content-type", "application/grpc");
    let response = now(send(&layer([Rule::new("a", ONE).key(refuse)]), request));
    assert_eq!(header(&response, "grpc-message"), Some("%20no%20way%20"));
}

#[tokio::test]
async fn a_grpc_web_client_reads_the_refusal_on_either_side_of_the_translation() {
    let limits = || layer([Rule::new("ip", ONE)]);
    let server = || Server::builder().accept_http1(true);
    let ((first, outside), (second, inside)) = (listen(), listen());
    let router =
        server().layer(limits()).layer(GrpcWebLayer::new()).add_service(health_reporter().1);
    tokio::spawn(router.serve_with_incoming(first));
    let router =
        server().layer(GrpcWebLayer::new()).layer(limits()).add_service(health_reporter().1);
    tokio::spawn(router.serve_with_incoming(second));

    for address in [outside, inside] {
        let http =
            GrpcWebClientLayer::new().layer(Client::builder(TokioExecutor::new()).build_http());
        let mut client =
            HealthClient::with_origin(http, format!("http://{address}").parse().unwrap());
        client.check(ask()).await.unwrap();
        assert_exhausted(&client.check(ask()).await.unwrap_err(), Some(secs(60)), "60000");
    }
}

#[test]
fn a_refusal_is_trailers_only_in_the_requests_content_type() {
    let layer = layer([Rule::new("closed", Quota::per_second(0))]);
    for kind in ["application/grpc", "application/grpc+proto", "application/grpc-web-text"] {
        let response: http::Response<Body> =
            now(send(&layer, get("/").header("content-type", kind)));
        assert_eq!(response.status(), 200);
        assert_eq!(header(&response, "content-type"), Some(kind));
        assert_eq!(header(&response, "grpc-status"), Some("8"));
        assert!(response.body().is_end_stream());
    }
    let no_peer = now(send(&layer, Request::get("/").header("content-type", "application/grpc")));
    assert_eq!(header(&no_peer, "grpc-status"), Some("13"));
}

#[tokio::test]
async fn a_callback_may_answer_with_a_status_of_its_own() {
    let builder = builder([Rule::new("closed", Quota::per_second(0))])
        .on_refusal(|_, _| Status::permission_denied("upgrade").into_http::<String>());
    let status = whole_server(builder.build().unwrap()).await.check(ask()).await.unwrap_err();
    assert_eq!((status.code(), status.message()), (Code::PermissionDenied, "upgrade"));
    assert!(status.metadata().contains_key("ratelimit"));
}

/// A service whose handler asks a limiter of its own.
struct Jobs(Limiter);

#[tonic::async_trait]
impl Health for Jobs {
    type WatchStream = tokio_stream::Empty<Result<HealthCheckResponse, Status>>;

    async fn check(
        &self,
        _: tonic::Request<HealthCheckRequest>,
    ) -> Result<tonic::Response<HealthCheckResponse>, Status> {
        drop(self.0.check("127.0.0.1").await?);
        Ok(HealthCheckResponse::default().into())
    }

    async fn watch(
        &self,
        _: tonic::Request<HealthCheckRequest>,
    ) -> Result<tonic::Response<Self::WatchStream>, Status> {
        Err(Status::unimplemented("watch"))
    }
}

#[tokio::test]
async fn a_status_from_a_handles_limiter_gives_back_the_charges_of_that_layer_only() {
    let limits =
        || layer([Rule::new("ip", Quota::per_hour(10)), Rule::new("jobs", ONE).path("/never")]);
    let (ours, another) = (limits(), limits());
    let jobs = HealthServer::new(Jobs(ours.handle().limiter("jobs").unwrap()));
    let per_ip = [&ours, &another].map(|layer| layer.handle().limiter("ip").unwrap());
    let (incoming, address) = listen();
    let router = Server::builder().layer(ours).layer(another).add_service(jobs);
    tokio::spawn(router.serve_with_incoming(incoming));
    let mut client = connect(address).await;

    client.check(ask()).await.unwrap();
    let status = client.check(ask()).await.unwrap_err();
    assert_exhausted(&status, Some(secs(60)), "60000");
    assert_eq!(per_ip.map(|limiter| remaining(&limiter, "127.0.0.1")), [9, 8]);
    let fields = format!("{:?}", Vec::from_iter(status.metadata().get_all("ratelimit")));
    assert!(fields.contains(r#"\"jobs\";r=0;t=60"#), "{fields}");
}

#[tokio::test]
async fn the_peer_is_found_under_the_users_own_tls() {
    let identity = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    let certificate = identity.cert.der().clone();
    let key = identity.signing_key.serialize_der().try_into().unwrap();
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let config = rustls::ServerConfig::builder_with_provider(provider.clone());
    let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let acceptor = TlsAcceptor::from(Arc::new(
        config.with_single_cert(vec![certificate.clone()], key).unwrap(),
    ));
    let (incoming, address) = listen();
    let incoming = incoming.then(move |socket| acceptor.accept(socket.unwrap()));
    let router =
        Server::builder().layer(layer([Rule::new("ip", ONE)])).add_service(health_reporter().1);
    tokio::spawn(router.serve_with_incoming(incoming));

    let mut roots = rustls::RootCertStore::empty();
    roots.add(certificate).unwrap();
    let config = rustls::ClientConfig::builder_with_provider(provider);
    let config =
        config.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
    let tls = TlsConnector::from(Arc::new(config.with_no_client_auth()));
    let connector = service_fn(move |_| {
        let tls = tls.clone();
        async move {
            let socket = TcpStream::connect(address).await?;
            tls.connect("localhost".try_into().unwrap(), socket).await.map(TokioIo::new)
        }
    });
    let channel = Endpoint::from_static("http://localhost").connect_with_connector(connector).await;
    let mut client = HealthClient::new(channel.unwrap());
    client.check(ask()).await.unwrap();
    assert_exhausted(&client.check(ask()).await.unwrap_err(), Some(secs(60)), "60000");
}

#[tokio::test]
async fn on_a_unix_socket_a_hop_count_finds_the_client() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("grpc.sock");
    let incoming = UnixListenerStream::new(UnixListener::bind(&path).unwrap());
    let layer = builder([Rule::new("ip", ONE)]).trusted_proxies(1).build().unwrap();
    let router = Server::builder().layer(layer).add_service(health_reporter().1);
    tokio::spawn(router.serve_with_incoming(incoming));

    let mut client = HealthClient::new(
        Endpoint::new(format!("unix://{}", path.display())).unwrap().connect().await.unwrap(),
    );
    for (address, passes) in [("192.0.2.1", true), ("192.0.2.1", false), ("192.0.2.2", true)] {
        let mut request = tonic::Request::new(ask());
        request.metadata_mut().insert("x-forwarded-for", address.parse().unwrap());
        assert_eq!(client.check(request).await.is_ok(), passes);
    }
}
