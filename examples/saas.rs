//! An API that is sold in plans: a rate for each account, and a quota for the calendar month.
//!
//! ```sh
//! cargo run --example saas
//! curl -i -H 'x-api-key: free-key' http://127.0.0.1:3000/reports   # or pro-key, or staff-key
//! ```
//!
//! It uses the feature `config`.

use std::{error::Error, net::SocketAddr};

use axum::{
    Extension, Router, extract::Request, http::StatusCode, middleware::map_request, routing::get,
};
use tokio::net::TcpListener;
use tower_quota::{Quota, RateLimitLayer, Verdict, extract};

const RULES: &str = r#"
    [[rule]]
    name = "rate"
    key = "account"
    limit = "5/s"
    plan = "plan"
    plans = { pro = "100/s", staff = "unlimited" }

    [[rule]]
    name = "monthly"
    key = "account"
    algorithm = "fixed-window"
    limit = "1000/month"
    plan = "plan"
    plans = { pro = "1000000/month", staff = "unlimited" }
    overrides = { "42" = "5000000/month" }
    response = { status = 402, body = "This month's quota is used up.\n" }
"#;

#[derive(Clone)]
struct Account {
    id: u64,
    plan: &'static str,
}

/// The plan comes from our own records, so a client cannot claim a better one.
async fn authenticate(mut request: Request) -> Result<Request, StatusCode> {
    let account = match request.headers().get("x-api-key").map(|key| key.as_bytes()) {
        Some(b"free-key") => Account { id: 7, plan: "free" },
        Some(b"pro-key") => Account { id: 42, plan: "pro" },
        Some(b"staff-key") => Account { id: 1, plan: "staff" },
        _ => return Err(StatusCode::UNAUTHORIZED),
    };
    request.extensions_mut().insert(account);
    Ok(request)
}

async fn reports(Extension(verdict): Extension<Verdict>) -> String {
    match verdict.get("monthly") {
        Some(month) => format!("{} requests are left this month\n", month.remaining()),
        None => "your plan is unlimited\n".into(),
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let plans = RateLimitLayer::builder()
        .rules(RULES.parse()?)
        .extractor("account", extract::extension(|account: &Account| account.id))
        .extractor("plan", extract::extension(|account: &Account| account.plan))
        .expose_verdict(true)
        .build()?;

    // The last layer runs first, so guessing keys is limited too.
    let app = Router::new()
        .route("/reports", get(reports))
        .layer(plans)
        .layer(map_request(authenticate))
        .layer(RateLimitLayer::new(Quota::per_second(200)));

    let listener = TcpListener::bind("127.0.0.1:3000").await?;
    Ok(axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?)
}
