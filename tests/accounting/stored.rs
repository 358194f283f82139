//! What 0.2.0 stored opens whole. `stored-0.2.0.txt` has the bytes that it wrote, under a manual clock.
//!
//! Each key had used 60 of 100. `granted` then got a grant of 50 and used 20 more, and `blocked` a block of 30 s.
//! Under `plans`, `ann` used 900 of a month, and two days later 30 of a day.

use std::time::Duration;

use tower_quota::{Algorithm, Limiter, Quota};

use crate::support::{
    eventually,
    stores::{Kind, Rig},
};

crate::on_every_server!(usage_grants_and_blocks_open_whole);

async fn load(rig: &Rig) {
    let empty =
        Limiter::builder("empty").limit(Quota::per_day(1)).store(rig.store()).build().unwrap();
    eventually("the table", async || empty.try_peek("ann").await.is_ok()).await;
    let mut rows = Vec::new();
    for line in include_str!("stored-0.2.0.txt").lines() {
        let [command, key, hex] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
        match (rig.kind, command) {
            (Kind::Sqlite, "ROW") => rows.push(format!("('{key}', 1, 1 << 62, x'{hex}')")),
            (Kind::Postgres, "ROW") => rows.push(format!("('{key}', 1, '2100-01-01', '\\x{hex}')")),
            (Kind::Redis, "SET" | "RPUSH") => {
                let bytes = (0..hex.len())
                    .step_by(2)
                    .map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap());
                let mut connection =
                    ::redis::Client::open(rig.url()).unwrap().get_connection().unwrap();
                ::redis::cmd(command)
                    .arg(key)
                    .arg(bytes.collect::<Vec<_>>())
                    .exec(&mut connection)
                    .unwrap();
            }
            _ => {}
        }
    }
    if !rows.is_empty() {
        rig.run_sql(format!("INSERT INTO tower_quota VALUES {}", rows.join(", ")));
    }
}

async fn usage_grants_and_blocks_open_whole(rig: Rig) {
    load(&rig).await;
    let (store, mut limiters) = (rig.store(), Vec::new());
    let builder = |name: &str| Limiter::builder(name).clock(rig.clock.clone()).store(store.clone());
    for (name, algorithm) in [
        ("token", Algorithm::TokenBucket),
        ("fixed", Algorithm::FixedWindow),
        ("sliding", Algorithm::SlidingWindow),
        ("log", Algorithm::SlidingLog),
    ] {
        for (period, quota) in [("hour", Quota::per_hour(100)), ("month", Quota::per_month(100))] {
            let name = format!("{name}-{period}");
            let limiter = builder(&name).limit(quota).algorithm(algorithm).build().unwrap();
            let wait = limiter.try_peek("blocked").await.unwrap().retry_after();
            assert_eq!(wait, Some(Duration::from_secs(30)), "{name}");
            for (key, left) in [("used", 40), ("granted", 70)] {
                assert_eq!(limiter.check(key).await.unwrap().remaining(), left - 1, "{name} {key}");
                assert_eq!(
                    limiter.try_peek(key).await.unwrap().remaining(),
                    left - 1,
                    "{name} {key}"
                );
            }
            limiters.push(limiter);
        }
    }
    rig.clock.advance(Duration::from_secs(30));
    for limiter in limiters {
        assert_eq!(limiter.try_peek("blocked").await.unwrap().remaining(), 40);
    }

    rig.clock.advance(Duration::from_secs(2 * 86_400));
    let plans =
        builder("plans").limit(Quota::per_day(100)).plans([("pro", Quota::per_month(1_000))]);
    let plans = plans.build().unwrap();
    assert_eq!(plans.try_peek("ann").await.unwrap().remaining(), 70);
    assert_eq!(plans.with_plan("pro").try_peek("ann").await.unwrap().remaining(), 70);
}
