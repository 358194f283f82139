//! `notify_at`: each share once for a key and a period, in the whole fleet.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::join_all;
use tower_quota::{Limiter, RateLimitLayer, Store, Threshold};

use crate::{
    common::*,
    site::{named, rules},
    support::{eventually, http::send, stores::Rig},
};

everywhere!(each_share_is_told_once_in_each_period, only_settled_usage_reaches_a_threshold);

/// Nodes with one rule, and what their hooks have been told.
struct Fleet {
    nodes: Vec<(RateLimitLayer, Limiter)>,
    told: Arc<Mutex<Vec<Threshold>>>,
}

impl Fleet {
    fn new(
        clock: &tower_quota::ManualClock,
        stores: Vec<Option<Arc<dyn Store>>>,
        fields: &str,
    ) -> Self {
        let (name, told) = (fastrand::u64(..).to_string(), Arc::<Mutex<Vec<_>>>::default());
        let text =
            named(&name, &format!("key = 'header:x-api-key'; limit = '100/month'; {fields}"));
        let node = |store: Option<Arc<dyn Store>>| {
            let (builder, told) =
                (RateLimitLayer::builder().rules(rules(&text)).clock(clock.clone()), told.clone());
            let builder =
                builder.on_threshold(move |threshold| told.lock().unwrap().push(threshold.clone()));
            let layer = store
                .into_iter()
                .fold(builder, |builder, store| builder.store(store))
                .build()
                .unwrap();
            let limiter = layer.handle().limiter(&name).unwrap();
            (layer, limiter)
        };
        Self { nodes: stores.into_iter().map(node).collect(), told }
    }

    /// Three nodes on the place's store, or one in memory.
    fn at((clock, store): &Place, fields: &str) -> Self {
        Self::new(clock, vec![store.clone(); if store.is_some() { 3 } else { 1 }], fields)
    }

    async fn send(&self, count: usize, status: u16) {
        let nodes = self.nodes.iter().cycle().take(count);
        join_all(nodes.map(|(layer, _)| send(layer, ann().uri(format!("/?status={status}")))))
            .await;
    }

    /// The shares that have been told since the last call.
    async fn news(&self) -> Vec<f64> {
        for (_, limiter) in &self.nodes {
            eventually("a flush", async || limiter.flush().await.is_ok()).await;
        }
        let mut shares =
            Vec::from_iter(self.told.lock().unwrap().drain(..).map(|threshold| threshold.share));
        shares.sort_by(f64::total_cmp);
        shares
    }
}

async fn each_share_is_told_once_in_each_period(place: Place) {
    let fleet = Fleet::at(&place, "notify_at = [1.0, 0.8, 1.5]; overage = 'unlimited'");
    fleet.send(79, 200).await;
    assert_eq!(fleet.news().await, [0.0; 0]);
    fleet.send(1, 200).await;
    eventually("the hook, with no flush", async || !fleet.told.lock().unwrap().is_empty()).await;
    let Threshold { key, period, .. } = fleet.told.lock().unwrap()[0].clone();
    assert_eq!(
        (key.to_string(), period.start, period.used),
        ("ann".into(), time("2030-01-01T00:00:00Z"), 80)
    );
    assert_eq!(fleet.news().await, [0.8]);
    fleet.send(90, 200).await;
    assert_eq!(fleet.news().await, [1.0, 1.5]);

    place.0.advance(secs(31 * DAY));
    fleet.nodes[0].1.charge("ann", 120);
    assert_eq!(fleet.news().await, [0.8, 1.0]);
    fleet.nodes[0].1.reset("ann").await.unwrap();
    fleet.send(20, 200).await;
    assert_eq!(fleet.news().await, [0.0; 0]);
}

async fn only_settled_usage_reaches_a_threshold(place: Place) {
    let fleet = Fleet::at(&place, "notify_at = 0.8");
    let (first, last) = (&fleet.nodes[0].1, &fleet.nodes.last().unwrap().1);
    let estimate = first.check_n("ann", 90).await.unwrap();
    _ = last.check("ann").await.unwrap();
    fleet.send(3, 200).await;
    assert_eq!(fleet.news().await, [0.0; 0]);
    estimate.settle(70);
    assert_eq!(fleet.news().await, [0.0; 0]);
    last.check("ann").await.unwrap().settle(6);
    assert_eq!(fleet.news().await, [0.8]);
    first.check_n("ann", 10).await.unwrap().refund();
    assert_eq!(fleet.news().await, [0.0; 0]);

    let fleet = Fleet::at(&place, "notify_at = 0.8; count = [401]; cost = 40");
    fleet.send(1, 401).await;
    fleet.send(1, 200).await;
    assert_eq!(fleet.news().await, [0.0; 0]);
    fleet.send(1, 401).await;
    assert_eq!(fleet.news().await, [0.8]);

    let fleet = Fleet::at(
        &place,
        "notify_at = 0.8; cost = 40\n[[rule]]; name = 'node'; key = 'global'; scope = 'node'; limit = '1/day'",
    );
    for _ in 0..3 {
        fleet.send(1, 200).await;
    }
    assert_eq!(fleet.news().await, [0.0; 0], "another rule has refused all but the first");
}

mod on_servers {
    use super::*;

    crate::on_every_server!(a_threshold_is_told_once_through_an_outage_and_a_loss);

    async fn a_threshold_is_told_once_through_an_outage_and_a_loss(mut rig: Rig) {
        let stores = (0..2).map(|_| Some(rig.store_within(Duration::from_secs(3)))).collect();
        let fleet =
            Fleet::new(&rig.clock, stores, "notify_at = [0.5, 0.9]; on_store_error = 'local'");
        fleet.send(40, 200).await;
        assert_eq!(fleet.news().await, [0.0; 0]);
        rig.stop();
        for (_, limiter) in &fleet.nodes {
            // A charge that is sent before the node has noticed would be in doubt.
            assert!(limiter.try_peek("bob").await.is_err());
        }
        fleet.send(20, 200).await;
        rig.restart();
        assert_eq!(fleet.news().await, [0.5]);
        rig.restart_empty();
        assert_eq!(fleet.news().await, [0.0; 0]);
        fleet.send(40, 200).await;
        assert_eq!(fleet.news().await, [0.9]);
    }
}
