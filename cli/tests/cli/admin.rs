//! The commands for a live store, beside a layer that serves requests on the same store.

use std::{convert::Infallible, net::SocketAddr, time::Duration};

use http::{Request, Response};
use tower::{Layer, ServiceExt, service_fn};
use tower_quota::{RateLimitLayer, RequestView, StoreOptions, extract};

use crate::{
    servers::{
        postgres::{PASSWORD, Postgres},
        process::free_port,
        redis::Redis,
    },
    support::{Folder, assert_has},
};

const RULES: &str = r#"
    [[rule]]
    name = "per-ip"
    limit = "100/day"
    algorithm = "sliding-log"

    [[rule]]
    name = "api"
    path = "/api"
    key = "account"
    limit = "3/day"
    algorithm = "sliding-log"
    plan = "header:x-plan"
    plans = { pro = "9/day" }

    [[rule]]
    name = "login"
    path = "/login"
    key = ["ip", "header:x-account"]
    limit = "1/day"
    algorithm = "sliding-log"
    block_for = "2days"
    reveal_key = true

    [[rule]]
    name = "billed"
    path = "/billed"
    key = "header:x-account"
    on_missing_key = "skip"
    limit = "2/year"
    anchor = "header:x-since"

    [[rule]]
    name = "own"
    key = "global"
    limit = "9000/s"
    scope = "node"
"#;

/// The day from which every account's year runs: half a year ago, so that no year ends during a test.
fn anchor() -> String {
    (jiff::Timestamp::now() - jiff::SignedDuration::from_hours(180 * 24)).strftime("%F").to_string()
}

struct Fleet {
    folder: Folder,
    url: String,
}

impl Fleet {
    fn tool(&self, command: &str, arguments: &str) -> crate::support::Output {
        self.folder
            .run(&format!("{command} rules.toml {arguments} --store {} --prefix shop", self.url))
    }

    /// How many of `count` requests pass. They go to a new node, which has cached nothing.
    async fn passed(&self, count: usize, peer: &str, path: &str, account: &str) -> usize {
        let store =
            StoreOptions::new().prefix("shop").deadline(Duration::from_secs(30)).open(&self.url);
        let from_header =
            |request: &RequestView<'_>| request.header("x-account").map(str::to_owned);
        let builder = RateLimitLayer::builder().rules(RULES.parse().unwrap()).store(store.unwrap());
        let layer = builder.extractor("account", extract::from_fn(from_header)).build().unwrap();
        let application = service_fn(async |_| Ok::<_, Infallible>(Response::new(String::new())));
        let mut passed = 0;
        for _ in 0..count {
            let request =
                Request::get(path).header("x-account", account).header("x-since", anchor());
            let request =
                request.extension(SocketAddr::new(peer.parse().unwrap(), 1)).body(()).unwrap();
            let response = layer.layer(application).oneshot(request).await.unwrap();
            passed += usize::from(response.status().is_success());
        }
        layer.handle().flush().await.unwrap();
        passed
    }

    async fn is_managed_from_the_command_line(&self) {
        assert_eq!(self.passed(5, "192.0.2.1", "/api", "ann").await, 3);
        assert_has(&self.tool("status", "192.0.2.1").success(), &["per-ip 100/day 97"]);
        assert_has(&self.tool("status", "ann").success(), &["api 3/day 0", "refused for"]);
        assert_has(&self.tool("status", "ann --plan pro").success(), &["api 9/day 6"]);

        assert_has(&self.tool("grant", "ann 2 --rule api").success(), &["api 3/day 2"]);
        assert_eq!(self.passed(5, "192.0.2.1", "/api", "ann").await, 2);
        assert_has(&self.tool("reset", "ann").success(), &["api 3/day 3 - passes"]);
        assert_eq!(self.passed(1, "192.0.2.1", "/api", "ann").await, 1);

        assert_has(&self.tool("block", "ann --for 1h --rule api").success(), &["blocked for"]);
        assert_has(
            &self.tool("block", "2001:db8:0:1ff::1 --for 1h --rule per-ip").success(),
            &["blocked for"],
        );
        assert_eq!(self.passed(1, "192.0.2.1", "/api", "ann").await, 0);
        assert_eq!(self.passed(1, "2001:db8:0:100::7", "/", "bob").await, 0);
        assert_eq!(self.passed(2, "192.0.2.2", "/login", "eve").await, 1);
        let blocked = self.tool("blocked", "").success();
        assert_has(
            &blocked,
            &["api (hidden", "login 192.0.2.2|eve", "per-ip 2001:db8:0:100::/56", "3 blocks"],
        );
        assert!(!blocked.contains("ann"));
        assert_has(&self.tool("blocked", "--top 1").success(), &["1 block, and more"]);

        // What `blocked` prints is what `unblock` takes, and what was used stays.
        for client in ["ann", "2001:db8:0:100::/56", "192.0.2.2|eve"] {
            assert!(!self.tool("unblock", client).success().contains("blocked"));
        }
        assert_eq!(self.tool("blocked", "").success(), "0 blocks\n");
        assert_eq!(self.passed(5, "2001:db8:0:100::7", "/api", "ann").await, 2);

        let billed = format!("--rule billed --anchor {}", anchor());
        assert_eq!(self.passed(3, "192.0.2.3", "/billed", "kim").await, 2);
        assert_has(&self.tool("status", &format!("kim {billed}")).success(), &["billed 2/year 0"]);
        self.tool("grant", &format!("kim 4 {billed}")).success();
        assert_eq!(self.passed(9, "192.0.2.3", "/billed", "kim").await, 4);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn clients_in_redis() {
    let redis = Redis::start();
    Fleet { folder: Folder::with_rules(RULES), url: redis.url() }
        .is_managed_from_the_command_line()
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn clients_in_sqlite() {
    let folder = Folder::with_rules(RULES);
    let url = format!("sqlite:{}", folder.path("limits.db").display());
    Fleet { folder, url }.is_managed_from_the_command_line().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn clients_in_postgres_over_tls() {
    let server = Postgres::with_tls();
    let fleet = |options: &str| Fleet {
        folder: Folder::with_rules(RULES),
        url: format!("{}?{options}", server.url()),
    };
    let verified = format!("sslmode=verify-full&sslrootcert={}", server.certificate().display());
    fleet(&verified).is_managed_from_the_command_line().await;
    for options in ["sslmode=require", "sslmode=prefer"] {
        assert_has(&fleet(options).tool("status", "ann").success(), &["api 3/day 0"]);
    }
    for (options, cause) in
        [("sslmode=disable", "no encryption"), ("sslmode=verify-full", "UnknownIssuer")]
    {
        let output = fleet(options).tool("status", "ann");
        assert!(!output.stderr.contains(PASSWORD));
        output.fails_with(&[cause]);
    }
}

#[test]
fn a_store_that_cannot_answer_is_an_error_and_not_an_empty_store() {
    let redis = Redis::with_config("requirepass right", &[]);
    let commands = [("status", "192.0.2.1"), ("block", "192.0.2.1 --for 1h"), ("blocked", "")];
    for (url, cause) in [
        (format!("redis://:s3cret@127.0.0.1:{}", redis.port), "password"),
        (format!("redis://:s3cret@127.0.0.1:{}", free_port()), "refused"),
        ("sqlite:mistyped.db".into(), "mistyped.db"),
        ("memcached://:s3cret@127.0.0.1".into(), "redis://"),
    ] {
        let fleet = Fleet { folder: Folder::with_rules(RULES), url };
        for (command, arguments) in commands {
            let output = fleet.tool(command, arguments);
            assert!(output.stdout.is_empty() && !output.stderr.contains("s3cret"));
            output.fails_with(&[cause]);
        }
        assert!(!fleet.folder.path("mistyped.db").exists());
    }
}

#[test]
fn a_client_or_a_rule_that_cannot_be_meant_is_an_error() {
    let redis = Redis::start();
    let fleet = Fleet { folder: Folder::with_rules(RULES), url: redis.url() };
    fleet.tool("status", "ann --rule apl").fails_with(&["\"apl\"", "per-ip, api"]);
    fleet.tool("status", "global --rule own").fails_with(&["each node"]);
    fleet.tool("status", "global").fails_with(&["--rule"]);
    fleet.tool("block", "ann --for 1h --rule per-ip").fails_with(&["counts by address"]);
    fleet.tool("block", "10.0.0.0/8 --for 1h").fails_with(&["range"]);
    fleet.tool("block", "ann --for 0s").fails_with(&["--for"]);
    fleet.tool("grant", "ann 5").fails_with(&["api, billed", "--rule"]);
    fleet.tool("grant", "ann 5 --rule billed --anchor soon").fails_with(&["--anchor"]);
    assert_eq!(fleet.tool("blocked", "").success(), "0 blocks\n");
}
