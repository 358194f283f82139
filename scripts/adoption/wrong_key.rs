//! A key closure that returns something that is no key.

use tower_quota::{Quota, RequestView, Rule};

fn main() {
    let has_token = |request: &RequestView<'_>| request.header("authorization").is_some();
    let _ = Rule::new("api", Quota::per_second(1)).key(has_token);
}
