//! Follows one namespace of Apollo through its long-poll API, as a stream for `Handle::watch_stream`.

use std::{error::Error, time::Duration};

use futures_util::{Stream, stream};
use reqwest::{Client, StatusCode};
use serde_json::{Value, json};

/// Apollo holds a poll for 60 seconds.
const TIMEOUT: Duration = Duration::from_secs(90);
const RETRY_AFTER: Duration = Duration::from_secs(1);
const CLUSTER: &str = "default";

type Failure = Box<dyn Error + Send + Sync>;

/// A namespace in a text format, such as `rate-limits.txt`, whose content is a rules file.
pub struct Namespace {
    client: Client,
    server: String,
    app: String,
    name: String,
    /// The notification whose release was last read. Apollo answers -1 at once.
    notification: i64,
    /// What that notification said of each namespace behind ours. A public one belongs to another app.
    messages: Value,
}

impl Namespace {
    /// `server` is the URL of Apollo's config service.
    pub fn new(server: &str, app: &str, name: &str) -> Self {
        let server = server.trim_end_matches('/').into();
        Self {
            client: Client::new(),
            server,
            app: app.into(),
            name: name.into(),
            notification: -1,
            messages: Value::Null,
        }
    }

    /// The text as it is now.
    pub async fn read(&self) -> Result<String, Failure> {
        self.read_at(&self.messages).await
    }

    /// The text, and then each new release of it. Errors are logged and tried again.
    pub fn changes(self) -> impl Stream<Item = String> + Send {
        stream::unfold(self, async |mut namespace| {
            loop {
                match namespace.poll().await {
                    Ok(Some(text)) => return Some((text, namespace)),
                    Ok(None) => {}
                    Err(error) => {
                        tracing::warn!(%error, "cannot follow Apollo; the rules stay as they are");
                        tokio::time::sleep(RETRY_AFTER).await;
                    }
                }
            }
        })
    }

    /// Waits for a release. `None` if there was none in the time that Apollo holds a poll.
    async fn poll(&mut self) -> Result<Option<String>, Failure> {
        let known = json!([{ "namespaceName": self.name, "notificationId": self.notification }]);
        let known = known.to_string();
        let query = [("appId", &*self.app), ("cluster", CLUSTER), ("notifications", &known)];
        let request = self.client.get(format!("{}/notifications/v2", self.server)).query(&query);
        let response = request.timeout(TIMEOUT).send().await?.error_for_status()?;
        if response.status() == StatusCode::NOT_MODIFIED {
            return Ok(None);
        }
        let news: Value = response.json().await?;
        let notification = news[0]["notificationId"].as_i64().ok_or("no notificationId")?;
        let messages = &news[0]["messages"];
        let text = self.read_at(messages).await?;
        // Only now, so that a failed read is announced again.
        (self.notification, self.messages) = (notification, messages.clone());
        Ok(Some(text))
    }

    /// A notification's `messages` keep a config service from answering with an older release from its cache.
    async fn read_at(&self, messages: &Value) -> Result<String, Failure> {
        let Self { server, app, name, .. } = self;
        let request = self.client.get(format!("{server}/configs/{app}/{CLUSTER}/{name}"));
        let messages = messages.is_object().then(|| messages.to_string());
        let request = request.query(&[("messages", messages)]).timeout(TIMEOUT);
        let release: Value = request.send().await?.error_for_status()?.json().await?;
        let text = release["configurations"]["content"].as_str();
        Ok(text.ok_or("the namespace has no content; make it in the txt format")?.into())
    }
}
