//! A key closure that takes the whole request, as tower_governor's extractors do.

use axum::extract::Request;
use tower_quota::{Quota, Rule};

fn main() {
    let by_host = |request: &Request| request.uri().to_string();
    let _ = Rule::new("api", Quota::per_second(1)).key(by_host);
}
