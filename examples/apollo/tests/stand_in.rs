//! Runs the example against a stand-in for the two endpoints that Apollo documents for other clients.

use std::{
    collections::HashMap,
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use axum::{
    Json, Router,
    extract::{Query, State},
    http::StatusCode,
    routing::get,
};
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::watch, time};

/// The namespace is public, so its releases go by the name of the app that owns it.
const WATCHED: &str = "platform+default+rate-limits.txt";

#[derive(Default)]
struct Apollo {
    /// The latest notification's id, and the text of its release.
    release: watch::Sender<(i64, String)>,
    /// The config service reloads this only for a read whose `messages` name a newer release.
    cached: Mutex<Option<(i64, String)>>,
    reads_to_fail: AtomicU32,
    idle_polls: AtomicU32,
}

impl Apollo {
    fn publish(&self, limit: &str) {
        let text = format!("[[rule]]\nname = 'api'\nlimit = '{limit}'");
        self.release.send_modify(|release| *release = (release.0 + 1, text));
    }
}

async fn notifications(
    State(apollo): State<Arc<Apollo>>,
    Query(query): Query<HashMap<String, String>>,
) -> Result<Json<Value>, StatusCode> {
    let known: Value = serde_json::from_str(&query["notifications"]).unwrap();
    assert_eq!((&*query["appId"], &*query["cluster"]), ("shop", "default"));
    assert_eq!(known[0]["namespaceName"], "rate-limits.txt");
    let mut release = apollo.release.subscribe();
    let newer = release.wait_for(|(id, _)| Some(*id) > known[0]["notificationId"].as_i64());
    let Ok(Ok(newer)) = time::timeout(Duration::from_millis(100), newer).await else {
        apollo.idle_polls.fetch_add(1, SeqCst);
        return Err(StatusCode::NOT_MODIFIED);
    };
    Ok(Json(json!([{
        "namespaceName": "rate-limits.txt",
        "notificationId": newer.0,
        "messages": { "details": { WATCHED: newer.0 } },
    }])))
}

async fn configs(
    State(apollo): State<Arc<Apollo>>,
    Query(query): Query<HashMap<String, String>>,
) -> Result<Json<Value>, StatusCode> {
    if apollo.reads_to_fail.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)).is_ok() {
        return Err(StatusCode::INTERNAL_SERVER_ERROR);
    }
    let messages = query.get("messages").map(|it| serde_json::from_str::<Value>(it).unwrap());
    let named = messages.and_then(|messages| messages["details"][WATCHED].as_i64());
    let mut cached = apollo.cached.lock().unwrap();
    cached.take_if(|(id, _)| named > Some(*id));
    let (id, text) = cached.get_or_insert_with(|| apollo.release.borrow().clone());
    Ok(Json(json!({ "configurations": { "content": text }, "releaseKey": id.to_string() })))
}

struct Example(Child);

impl Drop for Example {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

async fn eventually(what: &str, condition: impl AsyncFn() -> bool) {
    let start = Instant::now();
    while !condition().await {
        assert!(start.elapsed().as_secs() < 60, "still waiting for {what}");
        time::sleep(Duration::from_millis(50)).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn it_follows_a_public_namespace_through_idle_polls_bad_text_and_a_failed_read() {
    let apollo = Arc::new(Apollo::default());
    apollo.publish("1000/hour");
    let routes = Router::new()
        .route("/notifications/v2", get(notifications))
        .route("/configs/shop/default/rate-limits.txt", get(configs));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let server = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, routes.with_state(apollo.clone())).into_future());

    let mut command = Command::new(env!("CARGO_BIN_EXE_apollo"));
    command.args([&server, "shop"]).env("PORT", "0").env("NO_PROXY", "127.0.0.1");
    let mut example = Example(command.stdout(Stdio::piped()).spawn().unwrap());
    let mut lines = BufReader::new(example.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    let address = lines.find_map(|line| Some(line.strip_prefix("listening on ")?.to_owned()));
    let url = format!("http://{}", address.unwrap());
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let has_limit = async |limit: u32| {
        let response = client.get(&url).send().await.unwrap();
        response.headers()["ratelimit-policy"].to_str().unwrap().contains(&format!("q={limit};"))
    };
    let idle = async || {
        let before = apollo.idle_polls.load(SeqCst);
        eventually("idle polls", async || apollo.idle_polls.load(SeqCst) > before + 1).await;
    };
    assert!(has_limit(1000).await);

    idle().await;
    apollo.publish("2000/hour");
    eventually("the second release", async || has_limit(2000).await).await;

    apollo.publish("many");
    idle().await;
    assert!(has_limit(2000).await);

    apollo.reads_to_fail.store(1, SeqCst);
    apollo.publish("3000/hour");
    eventually("the release whose first read failed", async || has_limit(3000).await).await;
}
