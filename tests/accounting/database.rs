//! What an operator does to PostgreSQL's table while nodes use it.

use std::time::Duration;

use sqlx::{Connection, PgConnection};
use tower_quota::{ManualClock, StoreOptions};

use crate::{
    node::Node,
    site::{OTHER, rule},
    support::{http::CLIENT, postgres::Postgres, stores::PATIENT},
};

async fn node(postgres: &Postgres, clock: &ManualClock, deadline: Duration) -> Node {
    let store = StoreOptions::new().clock(clock.clone()).deadline(deadline).open(postgres.url());
    Node::on(store.unwrap(), clock, &rule("limit = '1000/month'")).await
}

#[tokio::test]
async fn a_flush_finds_a_truncated_table_and_a_restored_dump_doubles_nothing() {
    let (postgres, clock) = (Postgres::start(), ManualClock::new());
    let stored = async || 1_000 - node(&postgres, &clock, PATIENT).await.stored().await;
    let one = node(&postgres, &clock, PATIENT).await;
    _ = one.limiter().check_n(CLIENT, 600).await.unwrap();
    postgres.run("CREATE TABLE dump AS SELECT * FROM tower_quota; TRUNCATE tower_quota");
    one.0.handle().flush().await.unwrap();
    assert_eq!(stored().await, 600);

    postgres.run("TRUNCATE tower_quota");
    assert_eq!(one.admits(6).await, 6);
    postgres.run("TRUNCATE tower_quota; INSERT INTO tower_quota SELECT * FROM dump");
    one.0.handle().flush().await.unwrap();
    assert_eq!(stored().await, 606);
}

#[tokio::test]
async fn a_row_that_is_held_loses_no_charge_and_holds_up_no_other_client() {
    let (postgres, clock) = (Postgres::start(), ManualClock::new());
    let one = node(&postgres, &clock, Duration::from_secs(2)).await;
    let limiter = one.limiter();
    assert_eq!(one.admits(1).await, 1);
    let mut holder = PgConnection::connect(&postgres.url()).await.unwrap();
    let hold = "BEGIN; SELECT 1 FROM tower_quota WHERE key LIKE '%203.0.113.7' FOR UPDATE";
    assert_eq!(sqlx::raw_sql(hold).fetch_all(&mut holder).await.unwrap().len(), 1);
    for round in 1..=12 {
        let (held, other) = tokio::join!(limiter.check(CLIENT), limiter.check(OTHER));
        assert!(held.is_ok() && other.is_ok());
        assert_eq!(limiter.try_peek(OTHER).await.unwrap().remaining(), 1_000 - round);
    }
    holder.close().await.unwrap();
    one.stored().await;
    assert_eq!(node(&postgres, &clock, PATIENT).await.stored().await, 987);
}
