//! Keeps a layer's rules equal to a text that lives elsewhere.

use std::{
    path::{Path, PathBuf},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use futures_util::{Stream, StreamExt, stream};
use tokio::{
    runtime,
    task::{AbortHandle, spawn_blocking},
    time,
};
use tracing::dispatcher;

use super::file::read_file;
use crate::{error::Error, layer::Handle};

const POLL: Duration = Duration::from_millis(500);

/// What a source holds, or why it cannot be read.
type Text = Result<String, Error>;

/// A task that follows a source of rules. It goes on when this is dropped, and ends with its layer.
#[derive(Debug)]
pub struct Watch(AbortHandle);

impl Watch {
    /// Stops following the source. The rules in force stay.
    pub fn stop(&self) {
        self.0.abort();
    }
}

/// A text that is broken, empty, missing or past a limit of size or nesting leaves the old rules in force. It is logged once,
/// and counted in the metrics.
impl Handle {
    /// Reloads from a file whenever its contents change, also through a symlink swap. A file applies once
    /// two reads 500 ms apart agree, since a half-written one is often valid.
    ///
    /// ```no_run
    /// use tower_quota::{RateLimitLayer, Rules};
    ///
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let layer = RateLimitLayer::builder().rules(Rules::from_file("rules.toml")?).build()?;
    /// layer.handle().watch_file("rules.toml")?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// If it is called outside a Tokio runtime.
    pub fn watch_file(&self, path: impl Into<PathBuf>) -> Result<Watch, Error> {
        let path: Arc<Path> = path.into().into();
        let reads = polls().then(move |()| {
            let path = path.clone();
            spawn_blocking(move || read_file(&path))
        });
        // A read is passed on only if it equals the one before.
        let mut before = None;
        let settled = reads.filter_map(move |read| {
            let read = read.ok();
            let agrees = std::mem::replace(&mut before, read.clone()) == read;
            std::future::ready(read.filter(|_| agrees))
        });
        self.follow(settled)
    }

    /// Reloads from a Redis string whenever it changes, so that one `SET` reconfigures the fleet. While
    /// Redis is lost, the rules stay as they are.
    ///
    /// # Errors
    /// If it is called outside a Tokio runtime.
    #[cfg(feature = "redis")]
    pub fn watch_redis(
        &self,
        store: &crate::store::redis::RedisStore,
        key: impl Into<String>,
    ) -> Result<Watch, Error> {
        let source = Arc::new((store.clone(), key.into()));
        self.follow(polls().filter_map(move |()| {
            let source = source.clone();
            async move {
                let (store, key) = &*source;
                let cannot_read = |why: &dyn std::fmt::Display| {
                    Error::Text(format!("cannot read Redis key {key:?}: {why}"))
                };
                Some(match store.read(key, super::bounds::MAX_TEXT).await? {
                    Ok(Some(bytes)) if bytes.is_empty() => {
                        Err(cannot_read(&"it is missing or empty"))
                    }
                    Ok(Some(bytes)) => String::from_utf8(bytes).map_err(|why| cannot_read(&why)),
                    Ok(None) => Err(super::bounds::too_long()),
                    Err(why) => Err(cannot_read(&why)),
                })
            }
        }))
    }

    /// Reloads from each text of a stream. This is where a config centre's client plugs in.
    ///
    /// ```
    /// use tower_quota::{Quota, RateLimitLayer};
    ///
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let layer = RateLimitLayer::new(Quota::per_minute(60));
    /// let (publish, texts) = tokio::sync::mpsc::channel::<String>(1);
    /// layer.handle().watch_stream(tokio_stream::wrappers::ReceiverStream::new(texts))?;
    /// publish.send("rule = []".into()).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// If it is called outside a Tokio runtime.
    pub fn watch_stream(
        &self,
        texts: impl Stream<Item: Into<String>> + Send + 'static,
    ) -> Result<Watch, Error> {
        self.follow(texts.map(|text| Ok(text.into())))
    }

    fn follow(&self, texts: impl Stream<Item = Text> + Send + 'static) -> Result<Watch, Error> {
        let runtime = runtime::Handle::try_current().map_err(|_| {
            Error::Text("watching rules needs a Tokio runtime; call this from `#[tokio::main]` or an async block".into())
        })?;
        let layer = Arc::downgrade(&self.0);
        let task = runtime.spawn(async move {
            let (mut texts, mut last) = (pin!(texts), None);
            while layer.strong_count() > 0 {
                let text = match time::timeout(POLL, texts.next()).await {
                    Ok(Some(text)) if last.as_ref() != Some(&text) => last.insert(text).clone(),
                    Ok(None) => break,
                    Ok(Some(_)) | Err(_) => continue,
                };
                let Some(handle) = layer.upgrade().map(Handle) else { break };
                let offer = move || handle.offer(text.and_then(|text| text.parse()));
                // The handle logs a rejection, to this task's subscriber. There is nobody else to tell.
                let log = dispatcher::get_default(Clone::clone);
                let _ = spawn_blocking(move || dispatcher::with_default(&log, offer)).await;
            }
        });
        Ok(Watch(task.abort_handle()))
    }
}

/// Ticks at once, and then one pause after each tick has been dealt with.
fn polls() -> impl Stream<Item = ()> {
    stream::once(async {}).chain(stream::repeat(()).then(|()| time::sleep(POLL)))
}
