//! What the suites of the shared stores ask of a limiter.

use futures_util::future::join_all;
use tower_quota::{Algorithm, Key, Limiter, Reason};

use super::eventually;

/// The algorithms that admit a whole limit at once; a leaky bucket spaces it out.
pub const AT_ONCE: [Algorithm; 4] = [
    Algorithm::TokenBucket,
    Algorithm::FixedWindow,
    Algorithm::SlidingWindow,
    Algorithm::SlidingLog,
];

/// Why `key` is refused, if it is.
pub async fn reason(limiter: &Limiter, key: impl Into<Key>) -> Option<Reason> {
    limiter.check(key).await.err().map(|refusal| refusal.reason())
}

/// How many of `count` checks that start together pass.
pub async fn admitted(limiter: &Limiter, key: &str, count: usize) -> usize {
    let reasons = join_all((0..count).map(|_| reason(limiter, key))).await;
    reasons.iter().filter(|reason| reason.is_none()).count()
}

/// Waits until the store decides for a limiter under `deny`. It charges nothing.
pub async fn reaches_store(limiter: &Limiter) {
    eventually("the store to decide", async || limiter.check_n("probe", 0).await.is_ok()).await;
}
