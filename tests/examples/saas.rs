//! `examples/saas.rs` with its rules. Account 7 is on the free plan, and signed up on a 15th; account 42 is
//! on `pro`, and signed up on a 31st.

use std::{
    io::{BufRead, BufReader},
    net::SocketAddr,
    process::{Command, Stdio},
    sync::{Arc, Mutex},
    time::{SystemTime, UNIX_EPOCH},
};

use axum::body::Body;
use http::{Request, Response, request::Builder};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    client::json_of,
    site::{DAY, HOUR, MINUTE, Site, everywhere},
    support::{
        eventually,
        http::{fetch, header, serve},
        process::{self, Process},
        server::stop,
        stores::Kind,
    },
};

#[path = "../../examples/saas.rs"]
#[expect(dead_code, reason = "its `main`")]
mod example;

everywhere!(
    a_contract_and_a_grant_change_a_month_that_ends_on_the_billing_day,
    support_lists_and_unblocks_a_script_that_exports_in_a_loop,
);

const REPORTS: &str = "/api/reports";
const EXPORT: &str = "/api/export";

#[derive(Clone, Copy)]
enum Caller {
    Key(&'static str),
    /// An anonymous client behind the proxy.
    At(&'static str),
}

const FREE: Caller = Caller::Key("free-key");
const PRO: Caller = Caller::Key("pro-key");
const VISITOR: Caller = Caller::At("203.0.113.7");

impl Caller {
    fn get(self, path: &str) -> Builder {
        match self {
            Self::Key(key) => Request::get(path).header("x-api-key", key),
            Self::At(address) => Request::get(path).header("x-forwarded-for", address),
        }
    }
}

struct Saas {
    site: Site,
    api: SocketAddr,
    support: SocketAddr,
}

impl Saas {
    async fn start(site: Site) -> Self {
        let app = example::app(site.layer()).unwrap();
        Self { api: serve(app.api).await, support: serve(app.support).await, site }
    }

    async fn get(&self, caller: Caller, path: &str) -> Response<Body> {
        fetch(self.api, caller.get(path)).await
    }

    /// How many of `count` requests pass, with `pause` seconds before each.
    async fn passes(&self, caller: Caller, path: &str, count: usize, pause: u64) -> usize {
        let mut passed = 0;
        for _ in 0..count {
            self.site.wait(pause);
            passed += usize::from(self.get(caller, path).await.status() == 200);
        }
        passed
    }

    async fn resources(&self, caller: Caller) -> Value {
        json_of(self.get(caller, "/rate_limit").await).await["resources"].take()
    }

    async fn left(&self, caller: Caller, rule: &str) -> u64 {
        self.resources(caller).await[rule]["remaining"].as_u64().unwrap()
    }

    async fn support(&self, method: &str, path: &str) -> Response<Body> {
        fetch(self.support, Request::builder().method(method).uri(path)).await
    }
}

/// The `Retry-After` and the error code of a 429.
async fn refusal(response: Response<Body>) -> (u64, String) {
    assert_eq!(response.status(), 429);
    let wait = header(&response, "retry-after").unwrap().parse().unwrap();
    (wait, json_of(response).await["error"]["code"].as_str().unwrap().into())
}

#[tokio::test]
async fn anonymous_callers_get_60_an_hour_and_a_wrong_key_gets_no_more() {
    let saas = Saas::start(Site::start(None)).await;
    assert_eq!(saas.passes(VISITOR, REPORTS, 59, 1).await, 59);
    assert_eq!(saas.get(VISITOR, EXPORT).await.status(), 401);

    let with_key = |key| fetch(saas.api, VISITOR.get(REPORTS).header("x-api-key", key));
    let refused = with_key("invented").await;
    assert_eq!(refused.status(), 429);
    let fields = ["content-type", "x-ratelimit-limit", "x-ratelimit-remaining"];
    assert_eq!(fields.map(|name| header(&refused, name).unwrap()), ["application/json", "60", "0"]);
    let error = json!({ "code": "rate_limited", "message": "The quota is used up" });
    assert_eq!(json_of(refused).await, json!({ "error": error }));

    assert_eq!(with_key("free-key").await.status(), 200, "signed in, at the same address");
    assert_eq!(saas.get(Caller::At("203.0.113.8"), REPORTS).await.status(), 200);
}

#[tokio::test]
async fn each_plan_has_its_burst_and_its_day() {
    let saas = Saas::start(Site::start(None)).await;
    assert_eq!(saas.passes(FREE, REPORTS, 25, 0).await, 20);
    assert_eq!(saas.passes(FREE, REPORTS, 185, 1).await, 180);
    assert_eq!(refusal(saas.get(FREE, REPORTS).await).await, (DAY - 185, "rate_limited".into()));
    for caller in [PRO, Caller::Key("staff-key")] {
        assert_eq!(saas.passes(caller, REPORTS, 210, 0).await, 210);
    }
    saas.site.wait(DAY - 185);
    assert_eq!((saas.left(FREE, "daily").await, saas.left(FREE, "monthly").await), (200, 800));
}

#[tokio::test]
async fn the_office_has_no_limit_and_no_client_can_claim_its_address() {
    let saas = Saas::start(Site::start(None)).await;
    assert_eq!(saas.passes(Caller::At("192.0.2.9"), REPORTS, 70, 0).await, 70);
    assert_eq!(saas.passes(Caller::At("192.0.2.9, 203.0.113.7"), REPORTS, 70, 0).await, 20);
}

#[tokio::test]
async fn rate_limit_shows_every_quota_of_the_caller_and_costs_none_that_is_billed() {
    let saas = Saas::start(Site::start(None)).await;
    assert_eq!(saas.passes(PRO, EXPORT, 2, 0).await + saas.passes(PRO, REPORTS, 1, 0).await, 3);
    let now = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
    for _ in 0..2 {
        let (before, resources) = (now(), saas.resources(PRO).await);
        for (rule, limit, used, full_in) in [
            ("daily", 100_000, 3, DAY),
            ("monthly", 1_000_000, 21, 30 * DAY),
            ("exports", 5, 2, 24),
        ] {
            let [shown @ .., reset] = ["limit", "used", "remaining", "reset"]
                .map(|field| resources[rule][field].as_u64().unwrap());
            assert_eq!(shown, [limit, used, limit - used], "{rule}");
            assert!((before..=now()).contains(&(reset - full_in)), "{rule}");
        }
    }
    for (caller, rules) in
        [(PRO, &["burst", "daily", "exports", "monthly"][..]), (VISITOR, &["anonymous", "burst"])]
    {
        let mut shown: Vec<_> =
            saas.resources(caller).await.as_object().unwrap().keys().cloned().collect();
        shown.sort();
        assert_eq!(shown, rules);
    }
}

#[tokio::test]
async fn a_month_from_the_31st_ends_on_the_last_day_of_february() {
    let saas = Saas::start(Site::start(None)).await;
    for days in [30, 28, 31] {
        assert_eq!(saas.get(PRO, EXPORT).await.status(), 200);
        saas.site.wait(days * DAY - 1);
        assert_eq!(saas.left(PRO, "monthly").await, 999_990);
        saas.site.wait(1);
        assert_eq!(saas.left(PRO, "monthly").await, 1_000_000);
    }
}

async fn a_contract_and_a_grant_change_a_month_that_ends_on_the_billing_day(site: Site) {
    let saas = Saas::start(site).await;
    assert_eq!(saas.passes(FREE, EXPORT, 2, 0).await, 2);
    assert_eq!(saas.support("PUT", "/accounts/7/contract/25").await.status(), 200);
    let refused = saas.get(FREE, EXPORT).await;
    assert_eq!(refusal(refused).await, (14 * DAY, "monthly_quota_used".into()));
    assert_eq!(saas.passes(FREE, REPORTS, 6, 0).await, 5);

    assert_eq!(saas.support("POST", "/accounts/7/grant/13").await.status(), 200);
    assert_eq!(saas.support("POST", "/accounts/8/grant/13").await.status(), 404);
    assert_eq!(saas.passes(FREE, EXPORT, 2, 0).await, 1);
    saas.site.wait(14 * DAY - 1);
    assert_eq!(saas.left(FREE, "monthly").await, 3);
    assert_eq!(saas.resources(FREE).await["monthly"]["used"], 35, "a grant hides no usage");
    saas.site.wait(1);
    assert_eq!(saas.left(FREE, "monthly").await, 25, "the grant ends with its month");

    // This month runs from 15 January to 15 February, and a grant before its first request lasts as long.
    assert_eq!(saas.support("POST", "/accounts/7/grant/100").await.status(), 200);
    saas.site.wait(31 * DAY - 1);
    assert_eq!(saas.left(FREE, "monthly").await, 125);
}

#[tokio::test]
async fn only_the_paid_plan_goes_on_beyond_its_month() {
    let site = Site::start(None);
    let app = example::app(site.layer()).unwrap();
    let (monthly, api) = (app.limits.limiter("monthly").unwrap(), serve(app.api).await);
    let support = serve(app.support).await;
    for (caller, id, limit, status, overage) in
        [(FREE, 7_u64, 1_000, 429, 0), (PRO, 42, 1_000_000, 200, 10)]
    {
        assert_eq!(fetch(api, caller.get(REPORTS)).await.status(), 200);
        monthly.as_last_seen(id).await.unwrap().unwrap().charge(id, limit - 1);
        assert_eq!(fetch(api, caller.get(EXPORT)).await.status(), status);
        let bill =
            json_of(fetch(support, Request::get(format!("/accounts/{id}/usage"))).await).await;
        assert_eq!(
            [&bill["used"], &bill["limit"], &bill["overage"]],
            [limit + overage, limit, overage]
        );
        let shown = json_of(fetch(api, caller.get("/rate_limit")).await).await;
        assert_eq!(shown["resources"]["monthly"]["used"], limit + overage);
    }
}

#[tokio::test]
async fn two_nodes_on_postgres_export_what_they_served_last_month() {
    /// Midnight on 1 January 2030, when the site's clock starts.
    const NEW_YEAR: u64 = 1_893_456_000;
    let (site, notices) = (Site::start(Some(Kind::Postgres)), Arc::new(Mutex::new(Vec::new())));
    let mut nodes = Vec::new();
    for _ in 0..2 {
        let notices = notices.clone();
        let builder = site.layer().on_threshold(move |notice| {
            notices.lock().unwrap().push((notice.key.to_string(), notice.share));
        });
        let app = example::app(builder).unwrap();
        let support = serve(app.support).await;
        for contract in ["/accounts/7/contract/50", "/accounts/42/contract/40"] {
            assert_eq!(fetch(support, Request::put(contract)).await.status(), 200);
        }
        nodes.push((serve(app.api).await, support, app.limits));
    }
    // Each node in turn gets an export and two reports. It returns the cost of those that were served.
    let call = async |caller: Caller, turns: usize| {
        let mut served = 0;
        for (api, ..) in nodes.iter().cycle().take(turns) {
            site.wait(MINUTE);
            for (path, cost) in [(EXPORT, 10), (REPORTS, 1), (REPORTS, 1)] {
                served += cost * u64::from(fetch(*api, caller.get(path)).await.status() == 200);
            }
        }
        for (.., limits) in &nodes {
            limits.flush().await.unwrap();
        }
        served
    };
    let export = async |node: usize| {
        let mut bills = json_of(fetch(nodes[node].1, Request::get("/usage/last")).await).await;
        bills.as_array_mut().unwrap().sort_by_key(|bill| bill["account"].to_string());
        bills
    };

    let (free, pro) = (call(FREE, 3).await, call(PRO, 3).await);
    assert_eq!(*notices.lock().unwrap(), [("42".into(), 0.8)], "36 is 90% of 40, and 72% of 50");
    let (free, pro) = (free + call(FREE, 3).await, pro + call(PRO, 3).await);
    assert_eq!((free, pro), (50, 72), "the free plan stops at its limit");
    assert_eq!(export(0).await, json!([]));

    // The months of both accounts end, and both go on.
    site.wait(30 * DAY);
    assert_eq!((call(FREE, 2).await, call(PRO, 2).await), (24, 24));
    let served = json!([
        {
            "account": "42", "start": NEW_YEAR - DAY, "end": NEW_YEAR + 30 * DAY,
            "used": pro, "limit": 40, "granted": 0, "overage": pro - 40,
        },
        {
            "account": "7", "start": NEW_YEAR - 17 * DAY, "end": NEW_YEAR + 14 * DAY,
            "used": free, "limit": 50, "granted": 0, "overage": 0,
        },
    ]);
    for (node, (_, support, _)) in nodes.iter().enumerate() {
        assert_eq!(export(node).await, served);
        let running = json_of(fetch(*support, Request::get("/accounts/42/usage")).await).await;
        assert_eq!([&running["start"], &running["used"]], [NEW_YEAR + 30 * DAY, 24]);
    }
    assert_eq!(*notices.lock().unwrap(), [("42".into(), 0.8), ("7".into(), 0.8)]);
}

async fn support_lists_and_unblocks_a_script_that_exports_in_a_loop(site: Site) {
    let saas = Saas::start(site).await;
    let blocked = async || json_of(saas.support("GET", "/blocked").await).await;
    assert_eq!(saas.passes(FREE, EXPORT, 7, 0).await, 5);
    saas.site.wait(MINUTE);
    assert_eq!(refusal(saas.get(FREE, EXPORT).await).await.0, HOUR - MINUTE);
    assert_eq!(saas.get(FREE, REPORTS).await.status(), 200);
    assert_eq!(
        blocked().await,
        json!([{ "rule": "exports", "client": "7", "seconds": HOUR - MINUTE }])
    );

    assert_eq!(saas.support("DELETE", "/blocked/nothing/7").await.status(), 404);
    assert_eq!(saas.support("DELETE", "/blocked/exports/7").await.status(), 200);
    assert_eq!(blocked().await, json!([]));
    assert_eq!(saas.get(FREE, EXPORT).await.status(), 200);
    assert_eq!(saas.left(FREE, "monthly").await, 1_000 - 61, "refused exports cost nothing");
}

#[tokio::test]
async fn with_no_flag_for_a_store_the_program_keeps_a_month_through_a_restart() {
    let (binary, folder) = (process::example("saas"), TempDir::new().unwrap());
    for used in [10, 20] {
        let mut command = Command::new(&binary);
        command.args(["--listen", "127.0.0.1:0", "--support", "127.0.0.1:0"]);
        let mut saas = Process::spawn(command.current_dir(&folder).stdout(Stdio::piped()));
        let line = BufReader::new(saas.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let api = line.strip_prefix("listening on ").unwrap().parse().unwrap();

        assert_eq!(fetch(api, FREE.get(EXPORT)).await.status(), 200);
        // On a loaded machine the export may have missed the store's deadline, and be written back.
        eventually("the store to have the export", async || {
            let limits = json_of(fetch(api, FREE.get("/rate_limit")).await).await;
            limits["resources"]["monthly"]["used"] == used
        })
        .await;
        assert!(stop(&mut saas, "INT").await.success());
    }
}
