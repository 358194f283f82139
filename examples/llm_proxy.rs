//! A gateway to a language model: tokens a minute for each account and model, and fair turns at the upstream.
//!
//! The limits are in `llm_proxy.toml`. A reply's length is known only when its stream ends. So a request pays
//! its `max_tokens` first, which keeps parallel streams within the limit, and that is settled afterwards.
//!
//! ```sh
//! cargo run --example llm_proxy    # for several nodes, add `-- redis://HOST`
//! curl -iN 127.0.0.1:3000/v1/completions -H 'authorization: Bearer ann-key' \
//!     --json '{"model": "small", "prompt": "tell me a story", "max_tokens": 500}'
//! ```
//!
//! A stand-in for the model repeats the prompt, and a word is a token. It uses the features `config` and `redis`.

use std::{convert::Infallible, error::Error, time::Duration};

use axum::{
    Json, Router, body::Body, extract::Request, http::StatusCode, middleware, routing::post,
};
use futures_util::{Stream, StreamExt, stream};
use serde::Deserialize;
use serde_json::json;
use tokio::net::TcpListener;
use tower_quota::{Charges, RateLimitLayer, RateLimitLayerBuilder, extract, open_store};

#[derive(Clone)]
struct Account(&'static str);

#[derive(Deserialize)]
pub(crate) struct Completion {
    pub prompt: String,
    max_tokens: usize,
}

/// Settles the estimate when the stream is dropped: at its end, or when the client hangs up.
struct Usage {
    charges: Charges,
    tokens: u64,
}

impl Usage {
    fn count_token(&mut self) {
        self.tokens += 1;
    }
}

impl Drop for Usage {
    fn drop(&mut self) {
        self.charges.settle("tokens", self.tokens);
    }
}

/// A stand-in for your own check. If unchecked tokens were keys, each invented one would get a fresh quota.
async fn authenticate(mut request: Request) -> Result<Request, StatusCode> {
    let account = match request.headers().get("authorization").map(|value| value.as_bytes()) {
        Some(b"Bearer ann-key") => Account("ann"),
        Some(b"Bearer bob-key") => Account("bob"),
        _ => return Err(StatusCode::UNAUTHORIZED),
    };
    request.extensions_mut().insert(account);
    Ok(request)
}

/// A real upstream must refuse a model that it does not have, since each name has its own quota.
pub(crate) fn echo(Completion { prompt, max_tokens }: Completion) -> impl Stream<Item = String> {
    let words: Vec<_> = prompt.split_whitespace().take(max_tokens).map(str::to_owned).collect();
    stream::iter(words).then(async |word| {
        tokio::time::sleep(Duration::from_millis(10)).await;
        word + " "
    })
}

pub(crate) fn app<Reply: Stream<Item = String> + Send + 'static>(
    limits: RateLimitLayerBuilder,
    upstream: impl Fn(Completion) -> Reply + Clone + Send + Sync + 'static,
) -> Result<Router, tower_quota::Error> {
    let limits = limits
        .rules(include_str!("llm_proxy.toml").parse()?)
        .extractor("account", extract::extension(|account: &Account| account.0))
        .on_refusal(|refusal, _| {
            let (message, rule) = (refusal.message(), refusal.rules().next());
            let error = json!({ "message": message, "type": rule, "code": "rate_limit_exceeded" });
            (refusal.status(), Json(json!({ "error": error })))
        });
    let complete = move |charges: Charges, Json(completion): Json<Completion>| async move {
        let tokens = completion.prompt.split_whitespace().count() as u64;
        let mut usage = Usage { charges, tokens };
        let reply = upstream(completion).inspect(move |_| usage.count_token());
        Body::from_stream(reply.map(Ok::<_, Infallible>))
    };
    let app = Router::new().route("/v1/completions", post(complete));
    Ok(app.layer(limits.build()?).layer(middleware::map_request(authenticate)))
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let mut limits = RateLimitLayer::builder();
    if let Some(url) = std::env::args().nth(1) {
        limits = limits.store(open_store(url)?);
    }
    let listener = TcpListener::bind("127.0.0.1:3000").await?;
    Ok(axum::serve(listener, app(limits, echo)?).await?)
}
