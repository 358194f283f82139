//! The commands show what the servers counted and enforce, under a layer's rule and under a `Limiter` built alone.

use std::time::Duration;

use serde_json::{Value, json};
use tower_quota::{Limiter, Quota, RateLimitLayer, Rules, StoreOptions};

use crate::{
    servers::{postgres::Postgres, redis::Redis},
    support::{Folder, assert_has},
};

const RULES: &str = r#"
    [[rule]]
    name = "yearly"
    key = "header:org"
    limit = "10/year"
    plan = "header:plan"
    plans = { pro = { limit = "100/year", overage = "unlimited" }, vip = "unlimited" }
    history = 2

    [[rule]]
    name = "tokens"
    key = ["header:org", "header:model"]
    limit = "5/day"

    [[rule]]
    name = "jobs"
    limit = "2/year"
    history = 1

    [[rule]]
    name = "brief"
    key = "header:org"
    limit = "9/s"
    algorithm = "fixed-window"
    history = 36
"#;

fn column(rows: &Value, name: &str) -> Value {
    rows.as_array().unwrap().iter().map(|row| row[name].clone()).collect()
}

async fn commands_tell_what_the_servers_did(url: &str) {
    let folder = Folder::with_rules(RULES);
    let tool = |command: &str, arguments: &str| {
        folder.run(&format!("{command} rules.toml {arguments} --store {url}"))
    };
    let store = StoreOptions::new().deadline(Duration::from_secs(30)).open(url).unwrap();
    let rules: Rules = RULES.parse().unwrap();
    let layer = RateLimitLayer::builder().rules(rules.clone()).store(store.clone());
    let layer = layer.build().unwrap();
    let yearly = layer.handle().limiter("yearly").unwrap();
    _ = layer.handle().limiter("brief").unwrap().check_n("kim", 4).await.unwrap();
    let brief_ends = std::time::Instant::now() + Duration::from_secs(1);
    _ = yearly.with_plan("pro").check_n("acme", 120).await.unwrap();
    _ = yearly.with_quota(Quota::per_year(70)).check_n("deal", 30).await.unwrap();
    _ = yearly.with_plan("vip").check_n("vip", 50).await.unwrap();
    _ = yearly.check_n("=a,\"b\"", 3).await.unwrap();
    layer.handle().flush().await.unwrap();

    // A plan or a quota from code needs no flag.
    assert_has(&tool("status", "acme").success(), &["100/year", "passes 120", "'acme|MODEL'"]);
    assert_has(&tool("status", "deal").success(), &["yearly 70/year 40", "passes 30"]);
    assert_has(&tool("grant", "deal 5 --rule yearly").success(), &["yearly 70/year 45"]);
    for unknown in
        ["nobody", "acme --prefix wrong", "nobody --anchor 15", "nobody --anchor 1780000000"]
    {
        let status = tool("status", unknown).success();
        assert!(status.contains("never seen") && !status.contains("passes"), "{status}");
    }
    tool("status", "acme --plan por").fails_with(&["\"por\"", "pro, vip"]);
    tool("status", "acme --anchor 20310517").fails_with(&["--anchor"]);
    tool("reset", "nobody").fails_with(&["never seen"]);
    tool("unblock", "acme").fails_with(&["no block"]);

    let rows = tool("usage", "--rule yearly --json").json();
    assert_eq!(column(&rows, "client"), json!(["acme", "vip", "deal", "=a,\"b\""]));
    assert_eq!(column(&rows, "used"), json!([120, 50, 30, 3]));
    assert_eq!(column(&rows, "limit"), json!([100, null, 70, 10]));
    assert_eq!(column(&rows, "granted"), json!([0, 0, 5, 0]));
    assert_eq!(column(&rows, "overage"), json!([20, 0, 0, 0]));
    assert!(rows[0]["start"].as_str().unwrap().ends_with("-01-01T00:00:00Z"));
    assert_has(
        &tool("usage", "--rule yearly --csv").success(),
        &["\n\"'=a,\"\"b\"\"\",", "Z,50,,0,0\n"],
    );
    assert_has(&tool("usage", "--rule yearly --top 1").success(), &["120 100 0 20", "1 row"]);
    assert_eq!(tool("usage", "--rule yearly --period last --json").json(), json!([]));
    tool("usage", "").fails_with(&["--rule"]);
    tool("usage", "--rule yealry").fails_with(&["\"yealry\"", "yearly, tokens"]);
    let failed = tool("usage", "--rule tokens --json");
    assert_eq!(failed.stdout, "");
    failed.fails_with(&["history"]);

    // The file describes one of these limiters, and lacks the other.
    for name in ["jobs", "mail"] {
        let builder = Limiter::builder(name).limit(Quota::per_year(2)).history(1);
        let limiter = builder.store(store.clone()).build().unwrap();
        _ = limiter.check_n("ann", 2).await.unwrap();
        limiter.flush().await.unwrap();
        let (ann, row) = (format!("ann --rule {name}"), format!("{name} (Limiter)"));
        assert_has(&tool("status", &ann).success(), &[&row, "2/year 0", "refused for"]);
        assert_has(&tool("block", &format!("{ann} --for 1h")).success(), &["blocked for"]);
        assert_has(&tool("blocked", &format!("--rule {name}")).success(), &[&row, "1 block"]);
        assert_has(&tool("reset", &ann).success(), &["2/year 2", "passes 2"]);
        assert_eq!(limiter.try_peek("ann").await.unwrap().remaining(), 2);
        let rows = tool("usage", &format!("--rule {name} --json")).json();
        assert_eq!((column(&rows, "client"), column(&rows, "used")), (json!(["ann"]), json!([2])));
    }
    assert_has(
        &tool("block", "new --for 1h --rule yearly").success(),
        &["yearly 10/year", "yearly (Limiter)"],
    );

    // The store's clock ends a period, so a manual one cannot.
    tokio::time::sleep_until(brief_ends.into()).await;
    assert_eq!(tool("usage", "--rule brief --json").json(), json!([]));
    assert_eq!(
        column(&tool("usage", "--rule brief --period all --json").json(), "used"),
        json!([4])
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn usage_in_redis() {
    let redis = Redis::start();
    commands_tell_what_the_servers_did(&redis.url()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn usage_in_sqlite() {
    let folder = Folder::with_rules("");
    let url = format!("sqlite:{}", folder.path("limits.db").display());
    commands_tell_what_the_servers_did(&url).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn usage_in_postgres() {
    let server = Postgres::with_tls();
    commands_tell_what_the_servers_did(&server.url()).await;
}
