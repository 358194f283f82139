//! Takes the rules from a Nacos config, and follows its changes.
//!
//! ```sh
//! curl http://127.0.0.1:8848/nacos/v1/cs/configs -d dataId=rate-limits.toml -d group=DEFAULT_GROUP \
//!     --data-urlencode content@examples/rules.toml
//! cargo run --manifest-path examples/nacos/Cargo.toml -- 127.0.0.1:8848
//! ```
//!
//! It serves on 127.0.0.1:3000, or on the port in `PORT`. The Nacos client keeps a cache in `~/nacos`.
//! It uses the feature `config`.

use std::{env, error::Error, net::SocketAddr, sync::Arc};

use axum::Router;
use nacos_sdk::api::{
    config::{ConfigChangeListener, ConfigResponse, ConfigServiceBuilder},
    props::ClientProps,
};
use tokio::{net::TcpListener, sync::watch};
use tokio_stream::wrappers::WatchStream;
use tower_quota::RateLimitLayer;

const DATA_ID: &str = "rate-limits.toml";
const GROUP: &str = "DEFAULT_GROUP";

/// A watch channel keeps only the latest text, so a run of changes cannot queue up.
struct Latest(watch::Sender<String>);

impl ConfigChangeListener for Latest {
    fn notify(&self, config: ConfigResponse) {
        self.0.send_replace(config.content().clone());
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    tracing_subscriber::fmt().init();
    let server = env::args().nth(1).ok_or("give the address of Nacos, such as 127.0.0.1:8848")?;
    let client = ClientProps::new().server_addr(server).namespace("");
    let nacos = ConfigServiceBuilder::new(client).build().await?;

    // Listening starts before the first read, so that no change can fall between the two.
    let (latest, changes) = watch::channel(String::new());
    nacos.add_listener(DATA_ID.into(), GROUP.into(), Arc::new(Latest(latest))).await?;
    let first = nacos.get_config(DATA_ID.into(), GROUP.into()).await?;

    let layer = RateLimitLayer::builder().rules(first.content().parse()?).build()?;
    layer.handle().watch_stream(WatchStream::from_changes(changes))?;

    let app = Router::new().fallback(async || "hello\n").layer(layer);
    let port = env::var("PORT").map_or(Ok(3000), |port| port.parse())?;
    let listener = TcpListener::bind(("127.0.0.1", port)).await?;
    println!("listening on {}", listener.local_addr()?);
    Ok(axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?)
}
