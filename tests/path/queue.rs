//! The wait queue.

use std::time::Duration;

use axum::body::Body;
use futures_util::future::join_all;
use http::Response;
use tower::{Layer, ServiceExt, service_fn};
use tower_quota::{
    Algorithm::*, Limiter, LimiterBuilder, ManualClock, MemoryStore, Quota, RateLimitLayer, Reason,
    Rule, extract,
};

use crate::{
    setup::*,
    support::{
        http::{CLIENT, request, status},
        stores::Rig,
    },
};

/// Runs `test` on a builder that counts in memory, and on one that counts in a store.
fn in_memory_and_in_a_store(
    builder: impl Fn() -> LimiterBuilder,
    test: impl Fn(Limiter, &ManualClock),
) {
    for has_store in [false, true] {
        let clock = ManualClock::new();
        let builder = builder().clock(clock.clone());
        let builder =
            if has_store { builder.store(MemoryStore::with_clock(clock.clone())) } else { builder };
        test(builder.build().unwrap(), &clock);
    }
}

/// Advances in steps of 10 ms, and returns each future that ends, with the milliseconds until then.
fn run_for<T>(
    pending: &mut Pending<T>,
    clock: &ManualClock,
    milliseconds: u64,
) -> Vec<(u64, usize, T)> {
    let step = |time| {
        clock.advance(millis(10));
        pending.poll().into_iter().map(move |(number, result)| (time, number, result))
    };
    (10..=milliseconds).step_by(10).flat_map(step).collect()
}

#[test]
fn callers_who_give_up_and_retry_are_served_at_the_full_rate() {
    for algorithm in [TokenBucket, LeakyBucket, SlidingLog] {
        let quota = if algorithm == LeakyBucket {
            Quota::per_second(10).burst(100)
        } else {
            Quota::per_second(10)
        };
        let rule = Rule::new("all", quota).algorithm(algorithm).key(extract::global());
        let (layer, clock) = timed([rule.max_wait(secs(10))]);
        let served = std::cell::Cell::new(0);
        let mut callers = Pending::new();
        for _ in 0..30 {
            callers.start(async {
                loop {
                    tokio::select! {
                        biased;
                        code = status(&layer, "/") => served.set(served.get() + usize::from(code == 200)),
                        () = clock.sleep(secs(2)) => {}
                    }
                    clock.sleep(millis(10)).await;
                }
            });
        }
        run_for(&mut callers, &clock, 5_000);
        served.set(0);
        run_for(&mut callers, &clock, 20_000);
        assert!((190..=201).contains(&served.get()), "{algorithm:?}: {}", served.get());
    }
}

#[test]
fn waiters_who_leave_leave_no_turns_behind() {
    for algorithm in [TokenBucket, SlidingLog] {
        let builder = || {
            Limiter::builder("r")
                .limit(Quota::per_second(1))
                .algorithm(algorithm)
                .max_wait(secs(30))
        };
        in_memory_and_in_a_store(builder, |limiter, clock| {
            let mut pending = Pending::new();
            let at_once = (0..26).filter_map(|_| pending.start(limiter.check("ann"))).count();
            (1..26).for_each(|number| pending.abandon(number));
            assert!(pending.start(limiter.check("ann")).is_none());
            let ended: Vec<_> = run_for(&mut pending, clock, 30_000)
                .into_iter()
                .map(|(at, _, it)| (at, it.is_ok()))
                .collect();
            assert_eq!((at_once, ended), (1, vec![(1_000, true)]), "{algorithm:?}");
        });
    }
}

#[test]
fn waiters_hold_no_slot_of_another_rule() {
    // At the higher rate, the waiters' turns are near enough to be booked.
    for quota in [Quota::per_second(1), Quota::per_second(200).burst(1)] {
        let paced = Rule::new("paced", quota).max_wait(secs(30));
        let (layer, clock) =
            timed([paced, Rule::named("slots").in_flight(10).key(extract::global())]);
        let mut pending = Pending::new();
        assert_eq!((0..12).filter_map(|_| pending.start(status(&layer, "/"))).count(), 1);
        assert_eq!(now(layer.handle().limiter("slots").unwrap().peek(())).remaining(), 10);
        assert_eq!(code(&layer, request(OTHER, "/")), 200);
        let ended: Vec<_> = run_for(&mut pending, &clock, 11_000)
            .into_iter()
            .map(|(_, number, code)| (number, code))
            .collect();
        assert_eq!(ended, (1..12).map(|number| (number, 200)).collect::<Vec<_>>());
    }
}

#[test]
fn one_clients_waiters_do_not_keep_another_from_queueing() {
    let (layer, _clock) = timed([Rule::named("slots").in_flight(2).max_wait(secs(30))]);
    let hangs = layer.layer(service_fn(|_| std::future::pending::<Result<Response<Body>, ()>>()));
    let call = |peer| hangs.clone().oneshot(request(peer, "/").body(Body::empty()).unwrap());
    let mut pending = Pending::new();
    let refused = (0..10_010).filter_map(|_| pending.start(call(CLIENT))).count();
    assert_eq!(refused, 8, "two run, and 10,000 wait");
    assert_eq!((0..1_000).filter_map(|_| pending.start(call(OTHER))).count(), 0);
}

#[test]
fn many_keys_with_long_queues_leave_room_for_a_new_one() {
    let (limiter, _clock) = limiter(FixedWindow, ONE);
    let mut pending = Pending::new();
    let mut waiting = 0;
    for key in 0..12 {
        waiting += (0..10_000).filter(|_| pending.start(limiter.wait(key)).is_none()).count();
    }
    assert!(waiting < 100_000, "{waiting}");
    assert_eq!((0..100).filter_map(|_| pending.start(limiter.wait("new"))).count(), 1);
}

#[test]
fn a_block_holds_those_who_wait_already() {
    // Under the higher rate, some have booked their turns when the block comes.
    for (algorithm, rate) in
        [(TokenBucket, 1), (TokenBucket, 50), (LeakyBucket, 50), (SlidingLog, 1), (FixedWindow, 1)]
    {
        let quota = if algorithm == TokenBucket {
            Quota::per_second(rate).burst(1)
        } else {
            Quota::per_second(rate)
        };
        in_memory_and_in_a_store(
            || Limiter::builder("r").limit(quota).algorithm(algorithm),
            |limiter, clock| {
                let mut pending = Pending::new();
                assert_eq!((0..9).filter_map(|_| pending.start(limiter.wait("ann"))).count(), 1);
                now(limiter.block("ann", secs(2))).unwrap();
                assert!(pending.start(limiter.wait("ann")).is_none(), "a new wait waits too");
                let ended = run_for(&mut pending, clock, 12_000);
                assert_eq!(ended[0].0, 2_000, "{algorithm:?} at {rate}");
                assert!(ended.iter().all(|(_, _, result)| result.is_ok()));
                assert_eq!(
                    ended.iter().map(|(_, number, _)| *number).collect::<Vec<_>>(),
                    (1..10).collect::<Vec<_>>()
                );
            },
        );
    }
}

#[test]
fn a_check_does_not_go_before_those_who_wait() {
    let (limiter, clock) = limiter(TokenBucket, Quota::per_second(1).burst(5));
    _ = now(limiter.check_n("ann", 5)).unwrap();
    let mut pending = Pending::new();
    assert!(pending.start(limiter.wait_for("ann", 5, Duration::MAX)).is_none());
    clock.advance(secs(2));
    let refusal = now(limiter.check("ann")).unwrap_err();
    assert_eq!((refusal.reason(), refusal.retry_after()), (Reason::Exhausted, Some(secs(4))));
    assert_eq!(run_for(&mut pending, &clock, 4_000)[0].0, 3_000);
}

#[test]
fn only_a_request_that_cannot_wait_long_enough_starts_a_block() {
    let builder =
        || Limiter::builder("r").limit(Quota::per_second(1)).max_wait(secs(2)).block_for(secs(60));
    in_memory_and_in_a_store(builder, |limiter, _| {
        let mut pending = Pending::new();
        assert_eq!((0..3).filter_map(|_| pending.start(limiter.check("ann"))).count(), 1);
        assert_ne!(now(limiter.peek("ann")).reason(), Some(Reason::Blocked));
        let refusal = now(limiter.check("ann")).unwrap_err();
        assert_eq!((refusal.reason(), refusal.retry_after()), (Reason::Blocked, Some(secs(60))));
    });
}

#[test]
fn a_waiter_who_has_not_reached_the_front_is_refused_at_its_deadline() {
    let clock = ManualClock::new();
    let lock = Limiter::builder("r").in_flight(1).clock(clock.clone()).build().unwrap();
    let _held = now(lock.check("job")).unwrap();
    let mut pending = Pending::new();
    [9, 1].into_iter().for_each(|timeout| {
        assert!(pending.start(lock.wait_for("job", 1, secs(timeout))).is_none())
    });
    let ended = run_for(&mut pending, &clock, 10_000).into_iter();
    let ended: Vec<_> =
        ended.map(|(at, number, result)| (at, number, result.unwrap_err().reason())).collect();
    assert_eq!(ended, [(1_000, 1, Reason::InFlight), (9_000, 0, Reason::InFlight)]);
}

#[test]
fn wait_gets_the_whole_rate_under_prefetch_and_shards() {
    for (prefetch, shards) in [(true, 1), (false, 4), (true, 4)] {
        let clock = ManualClock::new();
        let builder =
            Limiter::builder("r").limit(Quota::per_second(1_000)).prefetch(prefetch).shards(shards);
        let limiter = builder
            .store(MemoryStore::with_clock(clock.clone()))
            .clock(clock.clone())
            .build()
            .unwrap();
        let served = std::cell::Cell::new(0);
        let mut callers = Pending::new();
        for _ in 0..200 {
            callers.start(async {
                loop {
                    _ = limiter.wait("ann").await.unwrap();
                    served.set(served.get() + 1);
                }
            });
        }
        run_for(&mut callers, &clock, 2_000);
        served.set(0);
        run_for(&mut callers, &clock, 10_000);
        assert!((9_500..=10_500).contains(&served.get()), "{prefetch}, {shards}: {}", served.get());
    }
}

#[test]
fn two_rules_that_both_make_a_request_wait_serve_it_at_the_slower_rate() {
    let rule = |name, seconds| Rule::new(name, Quota::new(1, secs(seconds))).max_wait(secs(60));
    let (layer, clock): (RateLimitLayer, _) = timed([rule("fast", 1), rule("slow", 3)]);
    let mut pending = Pending::new();
    assert_eq!((0..4).filter_map(|_| pending.start(status(&layer, "/"))).count(), 1);
    let ended: Vec<_> =
        run_for(&mut pending, &clock, 10_000).into_iter().map(|(at, _, code)| (at, code)).collect();
    assert_eq!(ended, [(3_000, 200), (6_000, 200), (9_000, 200)]);
}

crate::on_every_server!(waiters_on_two_nodes_pass_once_each_and_never_early);

async fn waiters_on_two_nodes_pass_once_each_and_never_early(rig: Rig) {
    let node = || {
        Limiter::builder("r")
            .limit(Quota::per_second(2))
            .store(rig.store())
            .clock(rig.clock.clone())
            .build()
            .unwrap()
    };
    let (nodes, start) = ([node(), node()], rig.clock.now());
    let waits = join_all(nodes.iter().cycle().take(8).map(async |node| {
        _ = node.wait("ann").await.unwrap();
        rig.clock.now().duration_since(start).unwrap()
    }));
    let ticks = async {
        loop {
            // A call carries the manual clock's time. If a later one overtook it, the store's clock would step back.
            // So the clock stands until each waiter's call has had a round trip.
            for node in nodes.iter().cycle().take(16) {
                node.try_peek("bob").await.unwrap();
            }
            rig.clock.next_wake().into_iter().for_each(|time| rig.clock.advance(time));
        }
    };
    let mut times = tokio::select! { times = waits => times, () = ticks => unreachable!() };
    times.sort();
    assert!((0..).zip(&times[1..]).all(|(turn, time)| *time >= millis(500 * turn)), "{times:?}");
}
