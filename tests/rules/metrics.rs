//! What a Prometheus recorder sees.

use std::{collections::BTreeSet, net::Ipv4Addr, time::Duration};

use metrics::{LocalRecorderGuard, set_default_local_recorder};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tower_quota::{Limiter, Quota, RateLimitLayer, RedisStore, Rules};

use crate::{
    documents::read,
    site::*,
    support::{
        eventually,
        http::{CLIENT, passes, status},
        redis::Proxy,
        server::sum,
    },
};

in_both_stores!(decisions_are_counted_by_rule_and_outcome);

/// Records this thread's metrics, and so those of a current-thread runtime's tasks.
struct Scrape(PrometheusHandle, #[expect(dead_code)] LocalRecorderGuard<'static>);

impl Scrape {
    fn start() -> Self {
        let recorder = Box::leak(Box::new(PrometheusBuilder::new().build_recorder()));
        Self(recorder.handle(), set_default_local_recorder(recorder))
    }

    fn sum(&self, parts: &[&str]) -> f64 {
        sum(&self.0.render(), parts)
    }

    fn series(&self) -> usize {
        self.0.render().lines().filter(|line| line.starts_with("tower_quota_")).count()
    }
}

/// The metrics that a text names, without the suffixes of a histogram's series.
fn names(text: &str) -> BTreeSet<String> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let name = |word: &str| {
        let base = ["_bucket", "_sum", "_count"].iter().find_map(|end| word.strip_suffix(end));
        Some(base.unwrap_or(word).strip_prefix("tower_quota_")?.to_owned())
    };
    words.filter_map(name).filter(|name| !name.is_empty()).collect()
}

async fn decisions_are_counted_by_rule_and_outcome(site: Site) {
    let scrape = Scrape::start();
    let layer =
        site.node(&(rule("limit = '5/h'") + &named("trial", "limit = '2/h'; shadow = true")));
    assert_eq!(passes(&layer, CLIENT, 8).await, 5);
    layer.handle().limiter("api").unwrap().block(OTHER, Duration::from_secs(9)).await.unwrap();
    assert_eq!(passes(&layer, OTHER, 1).await, 0);
    let outcomes = |rule: &str| {
        ["allowed", "refused", "blocked", "unavailable", "shadowed"]
            .map(|outcome| scrape.sum(&["decisions_total{", rule, outcome]))
    };
    assert_eq!(outcomes("\"api\""), [5.0, 3.0, 1.0, 0.0, 0.0]);
    assert_eq!(outcomes("\"trial\""), [2.0, 0.0, 0.0, 0.0, 3.0]);
    assert_eq!(scrape.sum(&["near_limit_total", "\"api\""]), 1.0);
}

#[tokio::test]
async fn a_hundred_thousand_clients_add_no_series() {
    let (scrape, site) = (Scrape::start(), Site::in_memory());
    let layer = site.node(&format!("max_keys = 1000\n{}", rule("limit = '1/h'")));
    let limiter = layer.handle().limiter("api").unwrap();
    let mut series = Vec::new();
    for clients in [0..2_000, 2_000..100_000] {
        for client in clients.map(Ipv4Addr::from_bits) {
            drop(limiter.check(client).await);
        }
        site.wait(1);
        passes(&layer, CLIENT, 2).await;
        series.push(scrape.series());
    }
    assert_eq!(series[0], series[1]);
    assert_eq!([scrape.sum(&["_keys{"]), scrape.sum(&["_keys_max{"])], [1_000.0; 2]);
    assert_eq!(scrape.sum(&["keys_evicted_total"]), 99_001.0);
}

#[tokio::test]
async fn layers_add_up_in_a_gauge_and_take_their_part_with_them() {
    let (scrape, site) = (Scrape::start(), Site::in_memory());
    let [small, large] =
        [10, 500].map(|cap| site.node(&rule(&format!("limit = '1/h'; max_keys = {cap}"))));
    for layer in [&small, &large] {
        passes(layer, CLIENT, 1).await;
    }
    let gauges = || ["_keys{", "_keys_max{", "reload_rejected"].map(|name| scrape.sum(&[name]));
    let bad = || rules(&rule("limit = '1/h'; key = 'nobody'"));
    for _ in 0..2 {
        small.handle().reload(bad()).unwrap_err();
    }
    reload(&large, &rule("limit = '1/h'; max_keys = 500"));
    assert_eq!(gauges(), [2.0, 510.0, 1.0], "one layer's success hides no other's rejection");
    assert_eq!(["applied", "rejected"].map(|o| scrape.sum(&["reloads_total", o])), [1.0, 2.0]);

    drop(small);
    assert_eq!(gauges(), [1.0, 500.0, 0.0]);
    large.handle().reload(bad()).unwrap_err();
    site.wait(7_200);
    for _ in 0..2 {
        large.handle().reload(Rules::new()).unwrap();
    }
    assert_eq!(gauges(), [0.0; 3]);
}

#[tokio::test]
async fn a_name_cannot_break_a_label() {
    let scrape = Scrape::start();
    status(&Site::in_memory().node(&named(r#"a",x="\"#, "limit = '1/h'")), "/").await;
    assert_eq!(scrape.sum(&[r#"decisions_total{rule="a\",x=\"\\",outcome="allowed"}"#]), 1.0);
}

#[tokio::test]
async fn settlements_show_while_they_wait_and_when_they_are_given_up() {
    let (scrape, site) = (Scrape::start(), Site::on_redis());
    let proxy = Proxy::to(site.redis.as_ref().unwrap().port);
    let store = RedisStore::builder(proxy.url()).clock(site.clock.clone());
    let store = store.deadline(Duration::from_secs(20)).open().unwrap();
    let limiter = Limiter::builder("api").limit(Quota::per_hour(100)).clock(site.clock.clone());
    let limiter = limiter.store(store).build().unwrap();
    let shows = async |parts: &[&str], value| {
        eventually(&parts.concat(), async || scrape.sum(parts) == value).await;
    };
    let is_back =
        async || eventually("Redis", async || limiter.try_peek("ann").await.is_ok()).await;
    let cut = async || {
        proxy.cut();
        eventually("the outage", async || {
            _ = limiter.try_peek("ann").await;
            scrape.sum(&["store_breaker_open"]) == 1.0
        })
        .await;
    };

    is_back().await;
    cut().await;
    for key in ["ann", "ann", "bob"] {
        drop(limiter.check(key).await.unwrap());
    }
    assert_eq!(scrape.sum(&["fallback_causes_total{rule=\"api\",cause=\"unavailable\"}"]), 3.0);
    assert_eq!(scrape.sum(&["fallback_decisions_total"]), 3.0);
    shows(&["unsent_settlements{rule=\"api\"}"], 2.0).await;
    proxy.resume();
    shows(&["unsent_settlements"], 0.0).await;
    limiter.flush().await.unwrap();
    assert_eq!(scrape.sum(&["settlements_dropped_total"]), 0.0);

    // A settlement whose reply is lost is sent again, and counts once.
    proxy.lose_reply_to(b"backdate");
    limiter.charge("cy", 1);
    limiter.flush().await.unwrap();
    is_back().await;
    assert_eq!(
        (proxy.replies_to_lose(), limiter.try_peek("cy").await.unwrap().remaining()),
        (0, 99)
    );
    assert_eq!(scrape.sum(&["settlements_dropped_total"]), 0.0);

    // The store's own probe may be the call whose reply is lost.
    eventually("a lost reply", async || {
        is_back().await;
        proxy.lose_replies(1);
        _ = limiter.check("ann").await;
        limiter.flush().await.unwrap();
        scrape.sum(&["settlements_dropped_total{rule=\"api\",cause=\"reply_lost\"}"]) > 0.0
    })
    .await;

    cut().await;
    limiter.charge("bob", 1);
    shows(&["unsent_settlements"], 1.0).await;
    drop(limiter);
    shows(&["settlements_dropped_total", "shutdown"], 1.0).await;
    shows(&["unsent_settlements"], 0.0).await;
}

#[tokio::test]
async fn monitoring_and_the_manual_name_the_metrics_that_are_emitted() {
    let (scrape, mut site) = (Scrape::start(), Site::on_redis());
    let text = [
        named("capped", "limit = '5/h'; max_keys = 1; scope = 'node'; path = '/'"),
        named("adaptive", "limit = '100/s'; adaptive = true; path = '/'"),
        named("warm", "limit = '100/s'; warm_up = '1m'; shadow = true; path = '/'"),
        named("leased", "limit = '10000/s'; prefetch = true; path = '/leased'"),
        named("breaker", "breaker = { window = 1 }; path = '/failing'"),
        named("queue", "in_flight = 1; max_wait = '1m'; scope = 'node'; path = '/queue'"),
    ];
    let layer: RateLimitLayer = site.node(&text.concat());
    reload(&layer, &text.concat());
    for client in [CLIENT, OTHER] {
        site.wait(1);
        assert_eq!(passes(&layer, client, 1).await, 1);
    }
    assert_eq!(status(&layer, "/failing?status=500").await, 500);
    eventually("a lease", async || {
        site.clock.advance(Duration::from_millis(1));
        admitted(&layer, 20, || get("/leased")).await;
        scrape.sum(&["lease_tokens_total", "granted"]) > 0.0
    })
    .await;
    let slot = layer.handle().limiter("queue").unwrap().check(CLIENT).await.unwrap();
    assert_eq!(scrape.sum(&["in_flight{", "queue"]), 1.0);
    let release = async {
        tokio::task::yield_now().await;
        drop(slot);
    };
    assert_eq!(tokio::join!(status(&layer, "/queue"), release).0, 200);

    let lock = Limiter::builder("lock").in_flight(1).store(site.store().unwrap());
    let held = lock.clock(site.clock.clone()).build().unwrap().check("job").await.unwrap();
    site.redis.as_mut().unwrap().process.kill();
    eventually("Redis to be lost", async || {
        site.wait(1);
        status(&layer, "/leased").await;
        ["store_breaker_open", "store_errors_total", "fallback_decisions"]
            .iter()
            .all(|name| scrape.sum(&[name]) > 0.0)
    })
    .await;
    site.wait(10);
    drop(held);
    assert_eq!(scrape.sum(&["slots_lost_total"]), 1.0);
    let billed = Limiter::builder("billed").limit(Quota::per_month(5)).notify_at([0.2]);
    _ = billed.build().unwrap().with_anchor("soon").check("ann").await;
    let late = Limiter::builder("late").limit(Quota::per_hour(5)).store(site.store().unwrap());
    late.build().unwrap().charge("ann", 1);
    eventually("settlements that wait, and one that is given up", async || {
        ["unsent_settlements", "settlements_dropped_total"]
            .iter()
            .all(|name| scrape.sum(&[name]) > 0.0)
    })
    .await;

    let (scraped, manual) = (scrape.0.render(), read("docs/operating.md"));
    let labels = scraped
        .split(',')
        .filter_map(|rest| rest.strip_prefix("kind=\"").or(rest.strip_prefix("cause=\"")));
    let labels: BTreeSet<_> = labels.filter_map(|rest| rest.split('"').next()).collect();
    assert!(labels.contains("data_lost") && labels.contains("shutdown"), "{labels:?}");
    for label in labels {
        assert!(manual.contains(&format!("\n| `{label}` |")), "{label}");
    }

    let emitted = names(&scraped);
    assert_eq!(names(&read("monitoring/dashboard.json")), emitted);
    assert_eq!(names(&manual), emitted);
    let source = read("src/telemetry/names.rs");
    let declared =
        source.lines().filter_map(|line| line.split_once(" = \"")?.1.split_once("\", \""));
    assert_eq!(declared.map(|(name, _)| name.to_owned()).collect::<BTreeSet<_>>(), emitted);
    let in_alerts = names(&(read("monitoring/alerts.yml") + &read("monitoring/alerts.test.yml")));
    assert!(!in_alerts.is_empty() && in_alerts.is_subset(&emitted), "{in_alerts:?}");
}
