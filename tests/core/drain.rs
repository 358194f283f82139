//! The bodies of refused HTTP/2 requests.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::body::Body;
use http::{Response, Version};
use hyper::{client, server};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    service::TowerToHyperService,
};
use tokio::{sync::oneshot, time::Instant};
use tonic::{
    Code,
    transport::{Channel, Server},
};
use tonic_health::{ServingStatus, pb::health_client::HealthClient, server::health_reporter};
use tower::{Layer, ServiceExt, service_fn};
use tower_quota::{Quota, RateLimitLayer, Rule, extract};

use crate::{
    grpc::{ask, connect, listen},
    setup::*,
    support::http::answer,
};

/// A call's message follows its headers, and so may find the call refused already.
#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn thousands_of_refusals_leave_the_connection_and_its_streams_alive() {
    // The first is refused with no check, the second with one, and the third after a wait.
    let later = extract::from_async(|_| async { "ann" });
    let rule = || Rule::new("ip", ONE);
    for rules in [vec![rule()], vec![rule(), Rule::new("other", ONE)], vec![rule().key(later)]] {
        let (incoming, address) = listen();
        let (reporter, health) = health_reporter();
        let router = Server::builder().layer(layer(rules)).add_service(health);
        tokio::spawn(router.serve_with_incoming(incoming.with_nodelay(Some(true))));
        let mut client = connect(address).await;
        let mut stream = client.watch(ask()).await.unwrap().into_inner();
        stream.message().await.unwrap().unwrap();

        let flood = |mut client: HealthClient<Channel>| async move {
            for _ in 0..150 {
                let status = client.check(ask()).await.unwrap_err();
                assert_eq!(status.code(), Code::ResourceExhausted, "{status:?}");
            }
        };
        (0..64)
            .map(|_| flood(client.clone()))
            .collect::<tokio::task::JoinSet<_>>()
            .join_all()
            .await;
        reporter.set_service_status("", ServingStatus::NotServing).await;
        stream.message().await.unwrap().unwrap();
    }
}

fn closed() -> RateLimitLayer {
    layer([Rule::new("all", Quota::per_minute(0)).key(extract::global())])
}

/// An endless body of frames of `size`. The future gives how many were read, and the milliseconds until
/// it was dropped.
fn endless(size: usize, pause: Duration) -> (Body, impl Future<Output = (usize, u128)>) {
    let (count, start) = (Arc::new(AtomicUsize::new(0)), Instant::now());
    let (held, dropped) = oneshot::channel::<()>();
    let frames = futures_util::stream::unfold((count.clone(), held), move |kept| async move {
        tokio::time::sleep(pause).await;
        kept.0.fetch_add(1, Relaxed);
        Some((Ok::<_, std::io::Error>(vec![0; size]), kept))
    });
    (Body::from_stream(frames), async move {
        dropped.await.unwrap_err();
        (count.load(Relaxed), start.elapsed().as_millis())
    })
}

#[tokio::test(start_paused = true)]
async fn a_refused_body_is_read_only_over_http2_and_within_bounds() {
    let read = async |version, size, pause| {
        let ((body, read), start) = (endless(size, pause), Instant::now());
        let request = get("/").version(version).body(body).unwrap();
        let response = closed().layer(service_fn(answer)).oneshot(request).await.unwrap();
        assert_eq!((response.status().as_u16(), start.elapsed()), (429, Duration::ZERO));
        read.await
    };
    let soon = Duration::from_millis(10);
    assert_eq!(read(Version::HTTP_11, 5, soon).await, (0, 0));
    assert_eq!(read(Version::HTTP_2, 4_096, soon).await, (4, 40));
    assert_eq!(read(Version::HTTP_2, 5, 30 * soon).await, (3, 1_000));
}

/// A pipe stands in for the socket, since a paused clock would not wait for one.
#[tokio::test(start_paused = true)]
async fn hypers_own_body_is_read_too() {
    let (near, far) = tokio::io::duplex(1 << 16);
    let service = service_fn(async |_| Ok::<_, Infallible>(Response::new(Body::empty())));
    let service = TowerToHyperService::new(closed().layer(service));
    let server = server::conn::http2::Builder::new(TokioExecutor::new());
    tokio::spawn(server.serve_connection(TokioIo::new(far), service));
    let (mut client, connection) =
        client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(near)).await.unwrap();
    tokio::spawn(connection);

    let (body, read) = endless(5, Duration::from_millis(300));
    let request = get("http://localhost/").method("POST").body(body).unwrap();
    assert_eq!(client.send_request(request).await.unwrap().status(), 429);
    assert_eq!(read.await, (3, 1_000));
}
