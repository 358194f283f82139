//! An API that is sold in plans. Its limits are in `saas.toml`, and its counts survive a restart.
//!
//! ```sh
//! cargo run --example saas                    # or: -- --store redis://127.0.0.1
//! curl -i 127.0.0.1:3000/api/reports          # anonymous
//! curl -i 127.0.0.1:3000/api/export -H 'x-api-key: free-key'    # or pro-key, or staff-key
//! curl 127.0.0.1:3000/rate_limit -H 'x-api-key: free-key'
//! curl 127.0.0.1:3001/accounts/7/usage                  # this month so far
//! curl 127.0.0.1:3001/usage/last                        # every account's last month, for the invoices
//! curl -X PUT 127.0.0.1:3001/accounts/7/contract/5000   # 5,000 a month from now on
//! curl -X POST 127.0.0.1:3001/accounts/7/grant/500      # 500 more in this month
//! curl 127.0.0.1:3001/blocked
//! curl -X DELETE 127.0.0.1:3001/blocked/exports/7
//! ```
//!
//! The support routes ask for no login, so they have their own port. It uses the features `config` and `sqlite`.

use std::{
    collections::HashMap,
    error::Error,
    net::SocketAddr,
    sync::{Arc, RwLock},
    time::{SystemTime, UNIX_EPOCH},
};

use axum::{
    Extension, Json, Router,
    extract::{Path, Request, State},
    http::StatusCode,
    middleware::map_request_with_state,
    response::{IntoResponse, Response},
    routing::{delete, get, post, put},
};
use clap::Parser;
use futures_util::TryStreamExt;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tower_quota::{
    BlockedClient, Decision, Handle, Key, Limiter, Overage, PeriodUsage, Quota, RateLimitLayer,
    RateLimitLayerBuilder, Refusal, Rules, StoreError, Threshold, extract, open_store,
};

#[derive(Clone)]
struct Account {
    id: u64,
    plan: &'static str,
    signed_up: &'static str,
    /// A monthly quota that was agreed in place of the plan's.
    contract: Option<Quota>,
}

/// A stand-in for the table of accounts in your database, by API key.
type Accounts = Arc<RwLock<HashMap<&'static str, Account>>>;

fn accounts() -> Accounts {
    let account = |id, plan, signed_up| Account { id, plan, signed_up, contract: None };
    Arc::new(RwLock::new(HashMap::from([
        ("free-key", account(7, "free", "2025-03-15")),
        ("pro-key", account(42, "pro", "2024-01-31")),
        ("staff-key", account(1, "staff", "2023-06-01")),
    ])))
}

/// The rules read the account from our own records, so a client cannot claim a better plan. A caller with a
/// wrong key stays anonymous, and is limited as such.
async fn authenticate(State(accounts): State<Accounts>, mut request: Request) -> Request {
    let key = request.headers().get("x-api-key").and_then(|key| key.to_str().ok());
    if let Some(account) = key.and_then(|key| accounts.read().unwrap().get(key).cloned()) {
        request.extensions_mut().insert(account);
    }
    request
}

fn limits(builder: RateLimitLayerBuilder) -> Result<RateLimitLayer, tower_quota::Error> {
    let rules: Rules = include_str!("saas.toml").parse()?;
    // A contract is read with each request, so a change to the table needs no reload.
    let rules = rules.map(|rule| match rule.name() {
        "monthly" => rule.quota_fn(|request| request.extensions().get::<Account>()?.contract),
        _ => rule,
    });
    builder
        .rules(rules)
        .extractor("account", extract::extension(|account: &Account| account.id))
        .extractor("plan", extract::extension(|account: &Account| account.plan))
        .extractor("signed_up", extract::extension(|account: &Account| account.signed_up))
        .on_refusal(|refusal, _request| refused(refusal))
        .build()
}

/// The one shape of this API's errors.
fn error(status: StatusCode, code: &str, message: &str) -> Response {
    (status, Json(json!({ "error": { "code": code, "message": message } }))).into_response()
}

/// The layer adds `Retry-After` and the `X-RateLimit` fields to this.
fn refused(refusal: &Refusal) -> Response {
    let is_monthly = refusal.rules().any(|rule| rule == "monthly");
    let code = if is_monthly { "monthly_quota_used" } else { "rate_limited" };
    error(refusal.status(), code, refusal.message())
}

/// One server of the fleet hears of each account's 80%. A real one would queue an email here.
fn notice(Threshold { key, period, .. }: &Threshold) {
    tracing::warn!("account {key} has used {} of its {} this month", period.used, period.limit);
}

fn monthly(limits: &Handle) -> Limiter {
    limits.limiter("monthly").expect("saas.toml has this rule")
}

fn seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

async fn export(account: Option<Extension<Account>>) -> Response {
    match account {
        Some(Extension(account)) => Json(json!({ "rows_of": account.id })).into_response(),
        None => error(StatusCode::UNAUTHORIZED, "unauthorized", "An export needs an API key"),
    }
}

/// Every quota of the caller, as GitHub reports them. It is outside `/api`, so it costs none of a day or month.
async fn rate_limit(State(limits): State<Handle>, request: Request) -> Answer {
    let resource = |quota: &Decision| {
        let (limit, remaining) = (quota.limit(), quota.remaining());
        let (used, reset) = (limit.saturating_sub(remaining), SystemTime::now() + quota.full_in());
        json!({ "limit": limit, "used": used, "remaining": remaining, "reset": seconds(reset) })
    };
    let verdict = limits.peek_request(&request).await;
    let mut all: Value = verdict.decisions().iter().map(|it| (it.rule(), resource(it))).collect();
    // After a grant or with overage, what is left does not tell what was used.
    let id = request.extensions().get::<Account>().map(|account| account.id);
    if let Some((id, month)) = id.zip(all.get_mut("monthly")) {
        month["used"] = monthly(&limits).usage(id).await.map_err(status_of)?.current.used.into();
    }
    Ok(Json(json!({ "resources": all })))
}

type Answer<T = Json<Value>> = Result<T, StatusCode>;

fn status_of(error: StoreError) -> StatusCode {
    match error {
        StoreError::NoSuchClient => StatusCode::NOT_FOUND,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    }
}

async fn contract(State(all): State<Accounts>, Path((id, limit)): Path<(u64, u64)>) -> Answer<()> {
    let mut accounts = all.write().unwrap();
    let account = accounts.values_mut().find(|it| it.id == id).ok_or(StatusCode::NOT_FOUND)?;
    let overage = if account.plan == "pro" { Overage::UNLIMITED } else { 0.into() };
    account.contract = Some(Quota::per_month(limit).overage(overage));
    Ok(())
}

/// A grant lasts until the account's month ends, and the limiter remembers when that is.
async fn grant(State(limits): State<Handle>, Path((id, amount)): Path<(u64, u64)>) -> Answer<()> {
    let monthly = monthly(&limits).as_last_seen(id).await.map_err(status_of)?;
    monthly.ok_or(StatusCode::NOT_FOUND)?.grant(id, amount).await.map_err(status_of)
}

fn bill(account: &Key, month: &PeriodUsage) -> Value {
    json!({
        "account": account.to_string(), "start": seconds(month.start), "end": seconds(month.end),
        "used": month.used, "limit": month.limit, "granted": month.granted, "overage": month.overage,
    })
}

async fn usage(State(limits): State<Handle>, Path(id): Path<u64>) -> Answer {
    let usage = monthly(&limits).usage(id).await.map_err(status_of)?;
    Ok(Json(bill(&usage.client, &usage.current)))
}

async fn last_month(State(limits): State<Handle>) -> Answer {
    let all: Vec<_> = limits.usage("monthly").try_collect().await.map_err(status_of)?;
    Ok(Json(all.iter().filter_map(|usage| Some(bill(&usage.client, usage.last()?))).collect()))
}

async fn blocked(State(limits): State<Handle>) -> Answer {
    let entry = |BlockedClient { rule, key, remaining, .. }| json!({ "rule": *rule, "client": key.as_ref().map(Key::to_string), "seconds": remaining.as_secs() });
    Ok(Json(limits.blocked(1_000).await.map_err(status_of)?.into_iter().map(entry).collect()))
}

async fn unblock(State(limits): State<Handle>, Path([rule, key]): Path<[String; 2]>) -> Answer<()> {
    limits.limiter(&rule).ok_or(StatusCode::NOT_FOUND)?.unblock(key).await.map_err(status_of)
}

pub(crate) struct App {
    pub api: Router,
    pub support: Router,
    pub limits: Handle,
}

/// `builder` says where the counts are kept, and who hears of a threshold.
pub(crate) fn app(builder: RateLimitLayerBuilder) -> Result<App, tower_quota::Error> {
    let (layer, accounts) = (limits(builder)?, accounts());
    let limits = layer.handle();
    // The last layer runs first, so the account is known when the rules ask for it.
    let api = Router::new()
        .route("/api/reports", get(async || Json(json!({ "reports": [] }))))
        .route("/api/export", get(export))
        .route("/rate_limit", get(rate_limit))
        .with_state(limits.clone())
        .layer(layer)
        .layer(map_request_with_state(accounts.clone(), authenticate));
    let support = Router::new()
        .route("/accounts/{id}/contract/{per_month}", put(contract).with_state(accounts))
        .route("/accounts/{id}/usage", get(usage))
        .route("/usage/last", get(last_month))
        .route("/accounts/{id}/grant/{amount}", post(grant))
        .route("/blocked", get(blocked))
        .route("/blocked/{rule}/{client}", delete(unblock))
        .with_state(limits.clone());
    Ok(App { api, support, limits })
}

#[derive(Parser)]
struct Flags {
    /// The address of the API.
    #[arg(long, default_value = "127.0.0.1:3000")]
    listen: SocketAddr,
    /// The address of the support routes.
    #[arg(long, default_value = "127.0.0.1:3001")]
    support: SocketAddr,
    /// Where to keep the counts: sqlite:PATH for one server, or redis:// or postgres:// for several.
    #[arg(long, default_value = "sqlite:saas.db")]
    store: String,
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let flags = Flags::parse();
    let builder = RateLimitLayer::builder().store(open_store(flags.store)?).on_threshold(notice);
    let App { api, support, limits } = app(builder)?;
    tokio::spawn(axum::serve(TcpListener::bind(flags.support).await?, support).into_future());
    let listener = TcpListener::bind(flags.listen).await?;
    println!("listening on {}", listener.local_addr()?);
    // server.rs shows how to stop on SIGTERM too.
    axum::serve(listener, api.into_make_service_with_connect_info::<SocketAddr>())
        .with_graceful_shutdown(async { _ = tokio::signal::ctrl_c().await })
        .await?;
    // Refunds, and what was admitted while the store was away, may not have been sent yet.
    Ok(limits.flush().await?)
}
