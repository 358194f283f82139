//! How long a block lasts, and what starts one.

use std::time::Duration;

use axum::body::Body;
use futures_util::future::join_all;
use tokio::sync::Semaphore;
use tower::{Layer, ServiceExt, service_fn};
use tower_quota::RateLimitLayer;

use crate::{common::*, site::*, support::http::answer};

in_both_stores!(
    a_try_before_retry_after_starts_no_second_block,
    each_repeat_takes_the_next_duration,
    only_counted_responses_start_a_block,
    a_reset_or_a_day_without_a_block_starts_the_list_again,
);

async fn a_try_before_retry_after_starts_no_second_block(site: Site) {
    for algorithm in ["token-bucket", "fixed-window", "sliding-log"] {
        site.clock.set(time("2030-01-01T00:00:00Z"));
        let (layer, _) =
            selling(&site, &format!("limit = '1/6s'; block_for = '4s'; algorithm = '{algorithm}'"));
        assert_eq!(told_to_wait(&layer, ann()).await, None, "{algorithm}");
        assert_eq!(told_to_wait(&layer, ann()).await, Some(6), "{algorithm}");
        site.wait(5);
        assert_eq!(told_to_wait(&layer, ann()).await, Some(1), "{algorithm}");
        site.clock.advance(Duration::from_millis(1_300));
        assert_eq!(told_to_wait(&layer, ann()).await, None, "{algorithm}");
    }
}

/// Sends six requests at once, which get `status` only when one of them has been refused.
async fn six_at_once(layer: &RateLimitLayer, status: u16) {
    let refused = &Semaphore::new(0);
    let service = layer.layer(service_fn(move |request| async move {
        drop(refused.acquire().await);
        answer(request).await
    }));
    let calls = (0..6).map(async |_| {
        let request = ann().uri(format!("/?status={status}")).body(Body::empty()).unwrap();
        let response = service.clone().oneshot(request).await.unwrap();
        refused.close();
        response.status().as_u16()
    });
    let statuses = join_all(calls).await;
    assert_eq!(statuses.iter().filter(|&&it| it == status).count(), 5, "{statuses:?}");
    layer.handle().flush().await.unwrap();
}

async fn only_counted_responses_start_a_block(site: Site) {
    for algorithm in ALGORITHMS {
        let fields =
            format!("limit = '5/min'; count = [401]; block_for = '15m'; algorithm = '{algorithm}'");
        let (layer, limiter) = selling(&site, &fields);
        six_at_once(&layer, 200).await;
        assert_eq!(left(&limiter).await, 5, "{algorithm}");
        six_at_once(&layer, 401).await;
        site.wait(1);
        assert_eq!(told_to_wait(&layer, ann()).await, Some(899), "{algorithm}");
    }
}

/// Goes over a limit of 1, and returns the block's seconds once it is over.
async fn offend(site: &Site, layer: &RateLimitLayer) -> u64 {
    assert_eq!(told_to_wait(layer, ann()).await, None);
    let seconds = told_to_wait(layer, ann()).await.unwrap();
    site.wait(seconds - 1);
    assert_eq!(told_to_wait(layer, ann()).await, Some(1));
    site.wait(1);
    seconds
}

async fn each_repeat_takes_the_next_duration(site: Site) {
    for algorithm in ALGORITHMS {
        let fields = format!(
            "limit = '1/s'; block_for = ['1m', '1h', '2d', '3d']; algorithm = '{algorithm}'"
        );
        let (layer, _) = selling(&site, &fields);
        for expected in [60, 3_600, 2 * DAY, 3 * DAY, 3 * DAY] {
            assert_eq!(offend(&site, &layer).await, expected, "{algorithm}");
        }
    }
}

async fn a_reset_or_a_day_without_a_block_starts_the_list_again(site: Site) {
    let (layer, limiter) = selling(&site, "limit = '1/s'; block_for = ['1m', '1h', '2h']");
    assert_eq!(offend(&site, &layer).await, 60);
    site.wait(DAY - 1);
    assert_eq!(offend(&site, &layer).await, 3_600);
    site.wait(DAY);
    assert_eq!(offend(&site, &layer).await, 60);
    limiter.reset("ann").await.unwrap();
    assert_eq!(offend(&site, &layer).await, 60);
}
