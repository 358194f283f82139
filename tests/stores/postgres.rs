//! PostgreSQL when it fails, when it refuses us, and behind PgBouncer.

use std::cell::Cell;

use futures_util::future::{join, join_all};
use tower_quota::{
    Backend, Limiter, PostgresBackend, PostgresStore, Quota, RateLimitLayer, Reason, Rule,
};

use crate::{
    common::*,
    support::{
        eventually,
        http::{request, send},
        logs::Logs,
        postgres::{PASSWORD, PgBouncer, Postgres},
        redis::Proxy,
        stores::PATIENT,
    },
};

const LIMIT: u64 = 1_000_000;

pub fn store(url: &str) -> PostgresStore {
    PostgresStore::builder(PostgresBackend::open(url).unwrap()).deadline(PATIENT).open().unwrap()
}

fn million(store: PostgresStore) -> Limiter {
    strict(store).limit(Quota::per_month(LIMIT)).build().unwrap()
}

pub fn as_user(server: &Postgres, user: &str, password: &str) -> String {
    server.url().replace(&format!("quota:{PASSWORD}"), &format!("{user}:{password}"))
}

/// Checks that every request gets the rule's policy, and that the log has `cause` once and no password.
pub async fn is_refused_for(url: &str, cause: &str) {
    let (logs, limiter) = (Logs::capture(), hundred(store(url)));
    for _ in 0..6 {
        assert_eq!(reason(&limiter, "ann").await, Some(Reason::StoreUnavailable), "{cause}");
        tokio::time::sleep(SECOND / 10).await;
    }
    assert_eq!(logs.count(cause), 1, "{}", logs.text());
    assert_eq!(logs.count("secret"), 0, "{}", logs.text());
}

#[tokio::test]
async fn under_load_a_freeze_a_kill_and_a_restart_lose_no_charge() {
    const CALLERS: u64 = 24;
    let mut server = Postgres::start();
    let open = || PostgresStore::builder(PostgresBackend::open(server.url()).unwrap());
    let nodes = [(); 3].map(|()| million(open().deadline(SECOND).open().unwrap()));
    let (passed, unavailable, done) = (Cell::new(0), Cell::new(0), Cell::new(false));
    let callers = join_all(nodes.iter().cycle().take(CALLERS as usize).map(async |node| {
        while !done.get() {
            let count = if node.check("ann").await.is_ok() { &passed } else { &unavailable };
            count.set(count.get() + 1);
            tokio::time::sleep(SECOND / 500).await;
        }
    }));
    let faults = async {
        let rises = async |count: &Cell<u64>| {
            let before = count.get();
            eventually("more decisions", async || count.get() > before + 20 * CALLERS).await;
        };
        rises(&passed).await;
        server.freeze();
        rises(&unavailable).await;
        server.thaw();
        rises(&passed).await;
        server.kill();
        rises(&unavailable).await;
        server.restart();
        join_all(nodes.iter().map(reaches_store)).await;
        rises(&passed).await;
        done.set(true);
    };
    join(callers, faults).await;
    // A request that was refused may stay charged only if the kill cut off the reply to its commit.
    let observer = million(store(&server.url()));
    let charged = async || LIMIT - observer.peek("ann").await.remaining();
    eventually("late charges to be given back", async || charged().await <= passed.get() + CALLERS)
        .await;
    assert!(charged().await >= passed.get());
}

#[tokio::test]
async fn nodes_that_start_together_all_accept_the_table_that_one_of_them_makes() {
    let server = Postgres::start();
    for _ in 0..60 {
        let nodes = [(); 8].map(|()| PostgresBackend::open(server.url()).unwrap());
        let keys = ["ann".to_owned()];
        for read in join_all(nodes.iter().map(|node| node.read(&keys))).await {
            assert_eq!(read.unwrap().found, [None]);
        }
        server.run("DROP TABLE tower_quota");
    }
}

#[tokio::test]
async fn a_restart_between_two_requests_fails_neither() {
    let mut server = Postgres::start();
    let limiter = hundred(store(&server.url()));
    assert_eq!(limiter.check("ann").await.unwrap().remaining(), 99);
    server.restart();
    assert_eq!(limiter.check("ann").await.unwrap().remaining(), 98);
}

#[tokio::test]
async fn nodes_behind_pgbouncer_take_keys_in_any_order_without_a_deadlock() {
    let server = Postgres::start();
    let bouncer = PgBouncer::start(&server);
    let layer = |order: [&str; 2]| {
        let rule = |name: &str| Rule::new(name, Quota::per_month(40));
        let builder = RateLimitLayer::builder().rule(rule(order[0])).rule(rule(order[1]));
        builder.store(store(&bouncer.url())).build().unwrap()
    };
    let layers = [["a", "b"], ["b", "a"], ["a", "b"], ["b", "a"]].map(layer);
    let node = async |(seed, layer): (u64, &RateLimitLayer)| {
        let (mut random, mut passed) = (fastrand::Rng::with_seed(seed), 0);
        for _ in 0..15 {
            let mut clients: Vec<_> = (0..20).map(|n| format!("10.0.0.{n}")).collect();
            random.shuffle(&mut clients);
            let responses = join_all(clients.iter().map(|ip| send(layer, request(ip, "/")))).await;
            passed += responses.iter().filter(|response| response.status() == 200).count();
        }
        passed
    };
    assert_eq!(join_all((0..).zip(&layers).map(node)).await.iter().sum::<usize>(), 20 * 40);
    assert!(!server.log().contains("ERROR"), "{}", server.log());
}

#[tokio::test]
async fn a_distant_node_gets_its_turn_on_a_key_that_a_near_one_keeps_writing() {
    let server = Postgres::start();
    let proxy = Proxy::to(server.port);
    proxy.set_latency(SECOND / 50);
    let near = million(store(&server.url()));
    let far = million(store(
        &server.url().replace(&format!(":{}", server.port), &format!(":{}", proxy.port)),
    ));
    let (done, near_passed) = (Cell::new(false), Cell::new(0));
    let busy = async {
        while !done.get() {
            _ = near.check("ann").await.unwrap();
            near_passed.set(near_passed.get() + 1);
        }
    };
    let distant = async {
        assert_eq!(join_all((0..5).map(|_| reason(&far, "ann"))).await, [None; 5]);
        for _ in 0..5 {
            _ = far.check("ann").await.unwrap();
        }
        done.set(true);
    };
    join(busy, distant).await;
    assert_eq!(near.peek("ann").await.remaining(), LIMIT - near_passed.get() - 10);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_that_stalls_while_it_holds_a_row_is_cut_off() {
    let server = Postgres::start();
    let limiter = hundred(store(&server.url()));
    _ = limiter.check("ann").await.unwrap();
    let keys = [server.run("SELECT key FROM tower_quota WHERE key LIKE '%:api:%'")];
    let stalled = PostgresBackend::open(server.url()).unwrap();
    let update = stalled.update(&keys, |records| {
        let check = tokio::spawn(async move { limiter.check("ann").await.unwrap().remaining() });
        let handle = tokio::runtime::Handle::current();
        assert_eq!(tokio::task::block_in_place(|| handle.block_on(check)).unwrap(), 98);
        let expected = records.found[0].as_ref().map(|record| record.version);
        vec![tower_quota::Change {
            key: keys[0].clone(),
            expected,
            value: Some(vec![0]),
            ttl: MINUTE,
        }]
    });
    assert!(!update.await.unwrap_or(false));
    assert_eq!(hundred(store(&server.url())).peek("ann").await.remaining(), 98);
}

#[tokio::test]
async fn a_wrong_login_or_a_missing_right_is_logged_once_and_the_schema_mends_it() {
    let server = Postgres::start();
    server.run("REVOKE CREATE ON SCHEMA public FROM PUBLIC; CREATE USER app PASSWORD 'app-secret'");
    let url = as_user(&server, "app", "app-secret");
    is_refused_for(&as_user(&server, "app", "wrong-secret"), "password authentication failed")
        .await;
    is_refused_for(&format!("{url}2"), "database \"postgres2\" does not exist").await;
    is_refused_for(&url, "permission denied for schema").await;
    server.run(PostgresStore::SCHEMA);
    server.run("GRANT SELECT ON tower_quota TO app");
    is_refused_for(&url, "permission denied for table").await;

    let limiter = hundred(store(&url));
    assert_eq!(reason(&limiter, "ann").await, Some(Reason::StoreUnavailable));
    server.run("GRANT INSERT, UPDATE, DELETE ON tower_quota TO app");
    reaches_store(&limiter).await;
    assert_eq!(admitted(&limiter, "ann", 200).await, 100);
}

#[tokio::test]
async fn a_table_that_is_not_ours_or_cannot_be_written_is_logged_once_and_left_as_it_is() {
    let server = Postgres::start();
    let rows = || server.run("SELECT * FROM tower_quota ORDER BY 1");
    server.run("CREATE TABLE tower_quota AS SELECT 'theirs' AS key");
    is_refused_for(&server.url(), "is not ours").await;
    assert_eq!(rows(), "theirs");
    server.run("DROP TABLE tower_quota");

    _ = hundred(store(&server.url())).check("ann").await.unwrap();
    let before = rows();
    server.run("COMMENT ON TABLE tower_quota IS 'tower-quota format 2'");
    is_refused_for(&server.url(), "tower-quota format 2").await;
    server.run("COMMENT ON TABLE tower_quota IS 'tower-quota format 1'");

    // The error that PostgreSQL gives when it cannot extend the table's file.
    server.run(
        "CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql
         AS 'BEGIN RAISE disk_full USING MESSAGE = ''No space left on device''; END';
         CREATE TRIGGER fail BEFORE UPDATE ON tower_quota EXECUTE FUNCTION fail()",
    );
    is_refused_for(&server.url(), "No space left on device").await;
    server.run("DROP TRIGGER fail ON tower_quota");

    server.run("ALTER DATABASE postgres SET default_transaction_read_only = on");
    is_refused_for(&server.url(), "read-only transaction").await;
    assert_eq!(rows(), before);
}

#[tokio::test]
async fn on_a_users_pool_it_keeps_no_connection_and_leaves_no_transaction_open() {
    let server = Postgres::start();
    let pool = sqlx::postgres::PgPoolOptions::new().max_connections(2);
    let pool = pool.connect(&server.url()).await.unwrap();
    let open = || PostgresStore::builder(PostgresBackend::from_pool(pool.clone()));
    let nodes = [(); 4].map(|()| hundred(open().deadline(PATIENT).open().unwrap()));
    let totals = join_all(nodes.iter().map(|node| admitted(node, "ann", 50))).await;
    assert_eq!(totals.iter().sum::<usize>(), 100);
    let _both = (pool.acquire().await.unwrap(), pool.acquire().await.unwrap());
    assert_eq!(
        server.run("SELECT count(*) FROM pg_stat_activity WHERE state LIKE 'idle in%'"),
        "0"
    );
}

#[test]
fn a_bad_url_is_an_error_without_its_password() {
    for url in [
        "",
        "mysql://app:secret@127.0.0.1/shop",
        "postgres://app:secret@127.0.0.1:port/shop",
        "postgres://app:secret@127.0.0.1/shop?sslmode=sometimes",
        "postgres://app@127.0.0.1/shop?sslpassword=secret",
        "postgres://app@127.0.0.1/shop?Password=secret",
        "postgres://app:1/secret@127.0.0.1/shop",
        "postgres://app:1?secret@127.0.0.1/shop",
        "postgres://app:1#secret@127.0.0.1/shop",
    ] {
        let error = PostgresStore::open(url).unwrap_err();
        assert!(error.to_string().starts_with("`url`"), "{error}");
        assert!(!format!("{error:?}").contains("secret"), "{error:?}");
    }
    for url in ["app:secret@127.0.0.1:1/shop", "127.0.0.1:1/shop?user=app@corp&password=secret"] {
        let backend = PostgresBackend::open(format!("postgres://{url}")).unwrap();
        assert_eq!(backend.location(), "postgres://127.0.0.1:1/shop");
        assert!(!format!("{:?}", PostgresStore::builder(backend)).contains("secret"));
    }
}
