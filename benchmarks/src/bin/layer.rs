//! The time that each crate's layer adds to a bare service in memory, keyed by address.

use tower::Layer;
use tower_quota::{Headers, Quota, Rule};
use tower_quota_benchmarks::{
    layers::{self, BURST, Bare, REFILLING, builder, ours, request, rule},
    race::{self, added, added_on_threads, expecting},
    row,
    table::{at_least, heading, ns, times},
    tower_governor, wanted,
};

#[tokio::main(flavor = "current_thread")]
async fn main() {
    if wanted("one") {
        heading(
            "One thread",
            &["Case", "Keys", "tower-quota", "Peer", "Peer's time", "Ratio", "Must", "Aim"],
        );
        [1, 10_000, 700_000].into_iter().for_each(one_thread);
        full_bucket();
    }
    if wanted("two") {
        heading("Two threads", &["Case", "Keys", "tower-quota", "tower_governor", "Ratio"]);
        [1, 10_000, 700_000].into_iter().for_each(two_threads);
    }
}

fn one_thread(keys: u32) {
    let mut refusing = ours(builder(Rule::new("default", Quota::per_hour(1))));
    (0..keys).for_each(|client| drop(race::call(&mut refusing, request(client))));
    let [with_headers, plain, refused, tower_headers, tower_plain, axum] = added(
        keys,
        expecting(200, Bare, request),
        [
            expecting(200, ours(builder(rule())), request),
            expecting(200, ours(builder(rule()).headers(Headers::None)), request),
            expecting(429, refusing, request),
            expecting(200, layers::tower_governor_with_headers(), request),
            expecting(200, layers::tower_governor_plain(), request),
            expecting(200, layers::axum_governor(1), request),
        ],
    );
    let many = keys > 10_000;
    let rows = [
        (
            "allowed, with headers",
            with_headers,
            "tower_governor",
            tower_headers,
            if many { [1.3, 2.0] } else { [2.0, 3.0] },
        ),
        ("allowed, no headers", plain, "tower_governor", tower_plain, [1.0, 1.5]),
        (
            "allowed, with headers",
            with_headers,
            "axum-governor",
            axum,
            [if many { 3.0 } else { 5.0 }, 8.0],
        ),
        (
            "refused, with headers and body",
            refused,
            "tower_governor, allowed",
            tower_headers,
            [1.2, 2.0],
        ),
    ];
    for (case, own, peer, theirs, goals) in rows {
        compared(case, keys, own, peer, theirs, goals);
    }
}

/// One key whose fields are the same each time, where those of `one_thread` never are.
fn full_bucket() {
    let quota = Quota::per_second(REFILLING).burst(BURST);
    let tower = tower_governor!(per_nanosecond((1_000_000_000 / REFILLING).into()).use_headers());
    let runners = [
        expecting(200, ours(builder(Rule::new("default", quota))), request),
        expecting(200, tower.layer(Bare), request),
        expecting(200, layers::axum_governor(REFILLING), request),
    ];
    let [own, tower, axum] = added(1, expecting(200, Bare, request), runners);
    let case = "allowed, with headers, from a bucket that stays full";
    compared(case, 1, own, "tower_governor", tower, [2.0, 3.0]);
    compared(case, 1, own, "axum-governor", axum, [5.0, 8.0]);
}

fn compared(case: &str, keys: u32, own: f64, peer: &str, theirs: f64, [must, aim]: [f64; 2]) {
    let ratio = theirs / own;
    let (must, aim) = (at_least(ratio, must), at_least(ratio, aim));
    row!(case, keys, ns(own), peer, ns(theirs), times(ratio), must, aim);
}

fn two_threads(keys: u32) {
    macro_rules! twice {
        ($service:expr) => {{
            let service = $service;
            vec![expecting(200, Clone::clone(&service), request), expecting(200, service, request)]
        }};
    }
    let [with_headers, plain, tower_headers, tower_plain] = added_on_threads(
        keys,
        twice!(Bare),
        [
            twice!(ours(builder(rule()))),
            twice!(ours(builder(rule()).headers(Headers::None))),
            twice!(layers::tower_governor_with_headers()),
            twice!(layers::tower_governor_plain()),
        ],
    );
    for (case, own, theirs) in
        [("with headers", with_headers, tower_headers), ("no headers", plain, tower_plain)]
    {
        row!(case, keys, ns(own), ns(theirs), times(theirs / own));
    }
}
