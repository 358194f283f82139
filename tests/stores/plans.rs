//! One key under several quotas.

use tower_quota::{Algorithm, Quota};

use crate::{common::*, support::stores::Rig};

crate::on_every_store!(
    usage_carries_over_to_another_plan_and_an_override_wins,
    a_shorter_period_erases_nothing_of_a_longer_one,
    a_month_and_its_grant_end_with_the_calendar,
);

async fn usage_carries_over_to_another_plan_and_an_override_wins(rig: Rig) {
    for algorithm in AT_ONCE {
        let node = || {
            let limited = builder(&rig).algorithm(algorithm).limit(Quota::per_hour(5));
            let limited = limited.plans([("pro", Quota::per_hour(20))]);
            limited.overrides([("vip", Quota::per_hour(30))]).build().unwrap()
        };
        assert_eq!(admitted(&node(), "ann", 10).await, 5, "{algorithm:?}");
        assert_eq!(admitted(&node().with_plan("pro"), "ann", 40).await, 15, "{algorithm:?}");
        assert_eq!(admitted(&node(), "ann", 10).await, 0, "{algorithm:?}");
        assert_eq!(admitted(&node().with_plan("pro"), "vip", 40).await, 30, "{algorithm:?}");
    }
}

async fn a_shorter_period_erases_nothing_of_a_longer_one(rig: Rig) {
    for algorithm in [Algorithm::FixedWindow, Algorithm::SlidingWindow, Algorithm::SlidingLog] {
        let node = || {
            let limited = builder(&rig).algorithm(algorithm).limit(Quota::per_day(100));
            limited.plans([("pro", Quota::per_month(1_000))]).build().unwrap()
        };
        let key = &*format!("{algorithm:?}");
        _ = node().with_plan("pro").check_n(key, 900).await.unwrap();
        node().block(key, SECOND).await.unwrap();
        rig.clock.advance(25 * 60 * MINUTE);
        assert_eq!(node().with_plan("pro").peek(key).await.remaining(), 100, "{algorithm:?}");
    }
}

async fn a_month_and_its_grant_end_with_the_calendar(rig: Rig) {
    let node = || builder(&rig).limit(Quota::per_month(10)).build().unwrap();
    node().grant("ann", 5).await.unwrap();
    assert_eq!(admitted(&node(), "ann", 20).await, 15);
    // The clock starts on the first of January.
    rig.clock.advance(31 * 24 * 60 * MINUTE - SECOND);
    assert_eq!(node().check("ann").await.unwrap_err().retry_after(), Some(SECOND));
    rig.clock.advance(SECOND);
    assert_eq!(admitted(&node(), "ann", 20).await, 10);
}
