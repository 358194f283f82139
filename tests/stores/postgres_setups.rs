//! PostgreSQL as its operator may legally set it up, lock it or restore it.

use std::time::Instant;

use futures_util::future::join_all;
use sqlx::{Connection, PgConnection};
use tower_quota::{Backend, PostgresBackend, PostgresStore, Reason, Store, conformance};

use crate::{
    common::*,
    postgres::{as_user, is_refused_for, store},
    support::{eventually, logs::Logs, postgres::Postgres},
};

#[tokio::test]
async fn a_locked_table_leaves_no_session_waiting_behind() {
    let server = Postgres::start();
    let limiter = hundred(PostgresStore::open(server.url()).unwrap());
    reaches_store(&limiter).await;
    let mut holder = PgConnection::connect(&server.url()).await.unwrap();
    sqlx::raw_sql("BEGIN; LOCK tower_quota").execute(&mut holder).await.unwrap();
    let waiting = || server.run("SELECT pid FROM pg_stat_activity WHERE wait_event_type = 'Lock'");

    // Each call is dropped while its session waits, as the queue drops one that gets no answer.
    let backend = PostgresBackend::open(server.url()).unwrap();
    let keys = ["key".to_owned()];
    let calls =
        async { tokio::join!(backend.read(&keys), backend.list("", "", 1), backend.purge()) };
    let all_wait = eventually("three sessions", async || waiting().lines().count() >= 3);
    tokio::select! {
        _ = calls => panic!("the calls did not wait"),
        () = all_wait => {}
    }
    assert_eq!(reason(&limiter, "ann").await, Some(Reason::StoreUnavailable));
    let abandoned = waiting();
    eventually("the sessions to end", async || {
        assert_eq!(reason(&limiter, "ann").await, Some(Reason::StoreUnavailable));
        waiting().lines().all(|pid| !abandoned.lines().any(|old| old == pid))
    })
    .await;
    assert!(waiting().lines().count() <= 3);
    holder.close().await.unwrap();
    reaches_store(&limiter).await;
}

#[tokio::test]
async fn no_setting_of_the_server_changes_a_count() {
    let server = Postgres::with_settings(&[
        "fsync=off",
        "bytea_output=escape",
        "array_nulls=off",
        "exit_on_error=on",
        "standard_conforming_strings=off",
        "backslash_quote=off",
        "default_transaction_isolation=serializable",
        "quote_all_identifiers=on",
        "transform_null_equals=on",
        "DateStyle=German",
        "IntervalStyle=iso_8601",
        "TimeZone=Pacific/Chatham",
    ]);
    let backend = || PostgresBackend::open(server.url()).unwrap();
    conformance::check(&backend(), &backend()).await.unwrap();
    let nodes = [(); 3].map(|()| hundred(store(&server.url())));
    let totals = join_all(nodes.iter().map(|node| admitted(node, "ann", 50))).await;
    assert_eq!(totals.iter().sum::<usize>(), 100);
}

#[tokio::test]
async fn a_hot_standby_is_logged_once_until_it_is_promoted() {
    let mut server = Postgres::start();
    _ = hundred(store(&server.url())).check("ann").await.unwrap();
    server.restart_as_standby();
    let (logs, store) = (Logs::capture(), store(&server.url()));
    let limiter = hundred(store.clone());
    assert_eq!(limiter.try_peek("ann").await.unwrap().remaining(), 99);
    let start = Instant::now();
    while start.elapsed() < 2 * SECOND {
        // Heartbeats, reads and writes each meet the standby in their own way.
        store.nodes();
        assert_eq!(reason(&limiter, "ann").await, Some(Reason::StoreUnavailable));
        tokio::time::sleep(SECOND / 10).await;
        _ = limiter.try_peek("bob").await;
    }
    let lines = ["lost PostgreSQL", "read-only transaction", "PostgreSQL is back"];
    assert_eq!(lines.map(|line| logs.count(line)), [1, 1, 0], "{}", logs.text());
    server.run("SELECT pg_promote()");
    reaches_store(&limiter).await;
    assert_eq!(admitted(&limiter, "ann", 200).await, 99);
}

#[tokio::test]
async fn a_missing_function_is_made_again_and_a_missing_comment_is_no_matter() {
    let (server, logs) = (Postgres::start(), Logs::capture());
    let limiter = hundred(store(&server.url()));
    assert_eq!(limiter.check("ann").await.unwrap().remaining(), 99);
    server.run("DROP FUNCTION tower_quota_write");
    assert_eq!(limiter.check("ann").await.unwrap().remaining(), 98);
    // What `pg_dump --no-comments --table tower_quota` restores.
    server.run("DROP FUNCTION tower_quota_write; COMMENT ON TABLE tower_quota IS NULL");
    assert_eq!(hundred(store(&server.url())).check("ann").await.unwrap().remaining(), 97);
    assert_eq!(logs.count("lost PostgreSQL"), 0, "{}", logs.text());
}

#[tokio::test]
async fn a_role_that_may_not_create_is_told_of_the_schema() {
    let server = Postgres::start();
    server.run("REVOKE CREATE ON SCHEMA public FROM PUBLIC; CREATE USER app PASSWORD 'app-secret'");
    let url = as_user(&server, "app", "app-secret");
    is_refused_for(&url, "run PostgresStore::SCHEMA").await;
    server.run(PostgresStore::SCHEMA);
    server.run("GRANT ALL ON tower_quota TO app; DROP FUNCTION tower_quota_write");
    is_refused_for(&url, "run the CREATE FUNCTION of PostgresStore::SCHEMA").await;
}

#[tokio::test]
async fn default_privileges_give_nobody_the_table_that_the_store_makes() {
    let server = Postgres::start();
    server.run(
        r#"CREATE ROLE "Anon user"; CREATE USER app PASSWORD 'app-secret'; GRANT CREATE ON SCHEMA public TO app;
           ALTER DEFAULT PRIVILEGES FOR ROLE app GRANT ALL ON TABLES TO "Anon user", PUBLIC;
           SET ROLE app; CREATE TABLE orders ()"#,
    );
    _ = hundred(store(&as_user(&server, "app", "app-secret"))).check("ann").await.unwrap();
    let is_open = |table: &str| {
        let rights = "SELECT, INSERT, UPDATE, DELETE, TRUNCATE";
        server.run(&format!("SELECT has_table_privilege('Anon user', '{table}', '{rights}')"))
    };
    assert_eq!([is_open("orders"), is_open("tower_quota")], ["t", "f"]);
}

/// The command line's tests have the feature, and a server with TLS.
#[test]
fn a_url_that_needs_tls_opens_only_with_the_feature() {
    for mode in ["require", "verify-ca", "verify-full"] {
        let opened = PostgresStore::open(format!("postgres://app@127.0.0.1:1/shop?sslmode={mode}"));
        assert_eq!(opened.is_ok(), cfg!(feature = "postgres-tls"));
        assert!(opened.err().is_none_or(|error| error.to_string().contains("`postgres-tls`")));
    }
    PostgresStore::open("postgres://app@127.0.0.1:1/shop?sslmode=prefer").unwrap();
}
