//! A tonic server with a limit, and a client that runs into it and waits as long as it is told to.
//! The service is gRPC's health check, so no `protoc` is needed.
//!
//! ```sh
//! cargo run --example tonic
//! ```
//!
//! Crate features: `tonic`.

use tonic::transport::{Endpoint, Server, server::TcpIncoming};
use tonic_health::{
    pb::{HealthCheckRequest, health_client::HealthClient},
    server::health_reporter,
};
use tonic_types::StatusExt;
use tower_quota::{Quota, RateLimitLayer};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse()?)?;
    let address = incoming.local_addr()?;
    let (_reporter, health) = health_reporter();
    let server = Server::builder()
        .layer(RateLimitLayer::new(Quota::per_minute(30).burst(3)))
        .add_service(health);
    tokio::spawn(server.serve_with_incoming(incoming));

    let mut client =
        HealthClient::new(Endpoint::new(format!("http://{address}"))?.connect().await?);
    for call in 1..=5 {
        match client.check(HealthCheckRequest::default()).await {
            Ok(response) => println!("call {call}: {:?}", response.get_ref().status()),
            Err(status) => {
                let retry = status.get_details_retry_info().and_then(|info| info.retry_delay);
                let Some(wait) = retry else { return Err(status.into()) };
                println!("call {call}: {:?}, retry in {wait:.1?}", status.code());
                tokio::time::sleep(wait).await;
            }
        }
    }
    Ok(())
}
