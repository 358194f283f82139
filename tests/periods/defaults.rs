//! Logins, billing days and grants, as people set them up.

use http::{Method, Request};
use tower_quota::{
    Backend, BackendError, BackendStore, Change, Effect, Limiter, LintKind, ManualClock,
    MemoryStore, Quota, RateLimitLayer, Reason, Records, Rule, Rules, StoreError,
};

use crate::{
    common::*,
    site::{ALGORITHMS, rule, rules},
    support::{
        http::{CLIENT, header, request, send, status, text},
        logs::Logs,
    },
};

everywhere!(
    a_block_runs_from_the_charge_that_used_up_the_quota,
    a_moved_anchor_ends_the_period_when_the_client_was_told,
    a_grant_passes_under_a_limit_of_zero,
    a_grant_before_any_use_is_within_the_limit_and_ends_with_the_month,
);

fn in_memory(fields: &str) -> RateLimitLayer {
    node(&(ManualClock::new(), None), fields).0
}

#[tokio::test]
async fn a_safe_method_resets_only_if_the_rule_names_it() {
    let login = "path = '/login'; limit = '3/hour'; count = [401]; reset_on = '2xx'";
    for (between, methods, guesses) in [
        (Method::GET, "", 3),
        (Method::HEAD, "", 3),
        (Method::OPTIONS, "", 3),
        (Method::HEAD, "methods = ['GET', 'POST']", 3),
        (Method::GET, "methods = ['GET', 'POST']", 10),
        (Method::POST, "", 10),
    ] {
        let (layer, mut passed) = (in_memory(&format!("{login}; {methods}")), 0);
        for _ in 0..10 {
            let guess = ann().method("POST").uri("/login?status=401");
            passed += usize::from(send(&layer, guess).await.status() == 401);
            send(&layer, ann().method(&between).uri("/login")).await;
        }
        assert_eq!(passed, guesses, "{between} with {methods:?}");
    }
}

async fn a_block_runs_from_the_charge_that_used_up_the_quota(place: Place) {
    for algorithm in ALGORITHMS {
        // A bucket of three an hour would have refilled by the retry.
        let limit = if algorithm == "token-bucket" { "'1/hour'; burst = 3" } else { "'3/hour'" };
        for (block_for, left) in [("1h", 15 * 60), ("2h", 75 * 60)] {
            let fields = format!(
                "limit = {limit}; algorithm = '{algorithm}'; count = [401]; block_for = '{block_for}'"
            );
            let ((layer, limiter), clock) = (node(&place, &fields), &place.0);
            clock.set(time("2030-01-01T10:05:00Z"));
            for _ in 0..3 {
                assert_eq!(send(&layer, ann().uri("/?status=401")).await.status(), 401);
            }
            limiter.flush().await.unwrap();
            clock.advance(secs(30 * 60));
            _ = limiter.check("bob").await;
            limiter.peek("ann").await;
            clock.advance(secs(15 * 60));
            assert_eq!(told_to_wait(&layer, ann()).await, Some(left), "{fields}");
            clock.advance(secs(left));
            assert_eq!(told_to_wait(&layer, ann()).await, None, "{fields}");
        }
    }
}

async fn a_moved_anchor_ends_the_period_when_the_client_was_told(place: Place) {
    for (moved_to, wait) in [("2029-12-10T00:00:03Z", 3), ("2029-11-20", 10 * DAY)] {
        let ((layer, _), clock) = (node(&place, "limit = '2/month'; anchor = 'since'"), &place.0);
        clock.set(time("2030-01-10T00:00:00Z"));
        for _ in 0..2 {
            assert_eq!(told_to_wait(&layer, ann().header("x-since", "2029-11-05")).await, None);
        }
        let moved = || ann().header("x-since", moved_to);
        assert_eq!(told_to_wait(&layer, moved()).await, Some(wait));
        clock.advance(secs(wait - 1));
        assert_eq!(told_to_wait(&layer, moved()).await, Some(1));
        clock.advance(secs(1));
        assert_eq!(told_to_wait(&layer, moved()).await, None);
    }
}

/// The end of the period that `explain` shows, and whether it says that the anchor cannot be read.
async fn explained(
    layer: &RateLimitLayer,
    request: http::request::Builder,
) -> (std::time::SystemTime, bool) {
    match layer.handle().explain(&request.body(()).unwrap()).await.rules.remove(0).effect {
        Effect::Charged { period, has_unreadable_anchor, .. } => {
            (period.unwrap().end, has_unreadable_anchor)
        }
        other => panic!("{other:?}"),
    }
}

#[tokio::test]
async fn a_billing_day_is_read_in_its_common_forms() {
    for anchor in [
        "15",
        "1781481600",
        "1781481600.25",
        "1781481600000",
        "1781481600000000",
        "2026-06-15",
        "\"2026-06-15T00:00:00.000Z\"",
        "2026-06-15 00:00:00",
        "2026-06-15 00:00:00+00",
        "2026-06-15 00:00:00 UTC",
        "2026-06-15 02:00:00 +0200",
        "2026-06-15 00:00:00 +0000 UTC",
        "Mon, 15 Jun 2026 00:00:00 GMT",
    ] {
        let (layer, request) =
            (in_memory("limit = '1/month'; anchor = 'since'"), || ann().header("x-since", anchor));
        assert_eq!(told_to_wait(&layer, request()).await, None);
        assert_eq!(told_to_wait(&layer, request()).await, Some(14 * DAY), "{anchor}");
        assert_eq!(explained(&layer, request()).await, (time("2030-01-15T00:00:00Z"), false));
    }
}

#[tokio::test]
async fn an_anchor_that_cannot_be_read_is_logged_and_counted() {
    for anchor in ["20260615", "32", "0", "15.06.2026", "06/15/2026", "soon"] {
        let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
        let (_recording, logs) = (metrics::set_default_local_recorder(&recorder), Logs::capture());
        let (layer, request) =
            (in_memory("limit = '1/month'; anchor = 'since'"), || ann().header("x-since", anchor));
        assert_eq!(told_to_wait(&layer, request()).await, None);
        assert_eq!(told_to_wait(&layer, request()).await, Some(31 * DAY), "{anchor}");
        assert_eq!(logs.count("anchor cannot be read"), 1, "{anchor}");
        assert_eq!(
            crate::support::server::sum(&recorder.handle().render(), &["unreadable_anchors_total"]),
            2.0
        );
        assert_eq!(explained(&layer, request()).await, (time("2030-02-01T00:00:00Z"), true));
    }
}

#[tokio::test]
async fn a_date_in_the_rules_is_the_anchor_of_all_keys() {
    for anchor in ["2026-04-01", "'2026-04-01'", "2026-04-01T00:00:00Z"] {
        let (layer, limiter) =
            node(&(ManualClock::new(), None), &format!("limit = '1/year'; anchor = {anchor}"));
        _ = limiter.check("ann").await.unwrap();
        assert_eq!(told_to_wait(&layer, ann()).await, Some(90 * DAY), "{anchor}");
    }
    let error = rule("limit = '1/year'; anchor = 20260401").parse::<Rules>().unwrap_err();
    assert!(error.to_string().contains("a date like 2031-05-17"), "{error}");
}

async fn a_grant_passes_under_a_limit_of_zero(place: Place) {
    for limit in [0, 10] {
        let (_, limiter) = node(&place, &format!("limit = '{limit}/month'"));
        assert_eq!(limiter.check_n("ann", 100).await.unwrap_err().reason(), Reason::Impossible);
        limiter.grant("ann", 500).await.unwrap();
        for _ in 0..5 {
            _ = limiter.check_n("ann", 100).await.unwrap();
        }
        assert_eq!(
            limiter.check_n("ann", limit + 1).await.unwrap_err().reason(),
            Reason::Impossible
        );
        assert_eq!(left(&limiter).await, limit);
    }
}

async fn a_grant_before_any_use_is_within_the_limit_and_ends_with_the_month(place: Place) {
    let (layer, limiter) = node(&place, "limit = '10/month'");
    limiter.grant("ann", 500).await.unwrap();
    let decision = limiter.peek("ann").await;
    assert_eq!(
        (decision.remaining(), decision.limit(), decision.reset()),
        (510, 510, secs(31 * DAY))
    );
    let response = send(&layer, ann()).await;
    assert!(header(&response, "ratelimit").unwrap().ends_with(";r=509;t=2678400"));
    assert!(header(&response, "ratelimit-policy").unwrap().contains(";q=510;"));
}

#[tokio::test]
async fn a_refused_preflight_is_logged_once_with_its_fix() {
    for fields in ["limit = '9/s'; on_missing_key = 'refuse'", "limit = '1/hour'"] {
        let (logs, layer) = (Logs::capture(), in_memory(fields));
        for _ in 0..4 {
            send(
                &layer,
                request(CLIENT, "/")
                    .method("OPTIONS")
                    .header("access-control-request-method", "PUT"),
            )
            .await;
        }
        assert_eq!(logs.count("put the `CorsLayer` outside"), 1, "{fields}");
    }
}

#[test]
fn lint_reports_a_cost_that_a_client_can_choose() {
    let kinds = |cost| {
        Vec::from_iter(
            rules(&rule(&format!("limit = '9/s'; cost = {cost}"))).lint().iter().map(|it| it.kind),
        )
    };
    assert_eq!(kinds("'header:content-length'"), [LintKind::InventedCost]);
    assert_eq!([kinds("'weight'"), kinds("3")], [[], []]);
}

#[tokio::test]
async fn clients_behind_a_sites_own_nat64_are_counted_apart() {
    for [one, other] in [
        ["64:ff9b:1::192.0.2.21", "64:ff9b:1::192.0.2.22"],
        ["64:ff9b:1:7::192.0.2.21", "64:ff9b:1:7::192.0.2.22"],
        ["64:ff9b:1:c000:2:1500::", "64:ff9b:1:c000:2:1600::"],
    ] {
        let layer = RateLimitLayer::new(Quota::per_hour(1));
        for (client, code) in [(one, 200), (other, 200), (one, 429)] {
            assert_eq!(send(&layer, request(client, "/")).await.status(), code, "{client}");
        }
    }
}

/// A back end without `list`.
struct Empty;

impl Backend for Empty {
    fn location(&self) -> String {
        "nowhere".into()
    }

    async fn read(&self, keys: &[String]) -> Result<Records, BackendError> {
        Ok(Records { found: vec![None; keys.len()], now: std::time::SystemTime::now() })
    }

    async fn write(&self, _: &[Change]) -> Result<bool, BackendError> {
        Ok(true)
    }
}

#[tokio::test]
async fn a_refusal_says_what_is_so() {
    let shared =
        Limiter::builder("r").limit(Quota::per_hour(9)).store(MemoryStore::new()).build().unwrap();
    assert!(
        shared
            .try_check("ann")
            .unwrap_err()
            .to_string()
            .contains("cannot wait for this limiter's store")
    );

    let unlisted = RateLimitLayer::builder()
        .rule(Rule::new("r", Quota::per_hour(9)))
        .store(BackendStore::new(Empty));
    assert_eq!(unlisted.build().unwrap().handle().blocked(9).await, Err(StoreError::CannotList));

    let layer = RateLimitLayer::new(Quota::per_hour(1));
    assert_eq!([status(&layer, "/").await, status(&layer, "/").await], [200, 429]);
    layer.handle().limiter("default").unwrap().block(CLIENT, secs(60)).await.unwrap();
    let peer = std::net::SocketAddr::new(CLIENT.parse().unwrap(), 1);
    let body = text(send(&layer, Request::get("/").extension(peer)).await).await;
    assert!(body.contains("The client is blocked"), "{body}");
}
