//! `examples/server.rs`: its stores, and how it stops.

use std::{net::TcpStream, process::Command};

use http::Request;
use tower_quota::{RateLimitLayer, StoreOptions};

use crate::{
    site::rule,
    support::{
        eventually,
        http::{fetch, header},
        redis::{Proxy, Redis, Sentinels},
        server::{BINARY, Server, exit_of, stop},
        stores::{Kind, PATIENT, Rig},
    },
};

crate::on_every_server!(what_it_admitted_stays_in_the_store_after_either_signal);

/// A quota that does not refill while a test runs.
fn three() -> String {
    rule("api", "limit = '3/year'; algorithm = 'token-bucket'")
}

/// What another node finds left of [`three`] in the store.
async fn left_in(url: &str) -> u64 {
    let store = StoreOptions::new().deadline(PATIENT).open(url).unwrap();
    let layer = RateLimitLayer::builder().rules(three().parse().unwrap()).store(store);
    layer
        .build()
        .unwrap()
        .handle()
        .limiter("api")
        .unwrap()
        .try_peek("127.0.0.1")
        .await
        .unwrap()
        .remaining()
}

async fn what_it_admitted_stays_in_the_store_after_either_signal(rig: Rig) {
    for (signal, left) in [("TERM", 2), ("INT", 1)] {
        let mut server = Server::with_flags(&three(), &["--store", &rig.url()]);
        assert_eq!(server.status("/").await, 200);
        assert!(stop(&mut server.process, signal).await.success(), "{}", server.log());
        assert_eq!(left_in(&rig.url()).await, left);
    }
}

#[tokio::test]
async fn a_request_that_is_running_at_the_signal_gets_its_answer() {
    let mut server = Server::start(&rule("api", "in_flight = 1"), None);
    let terminate = async {
        eventually("the request", async || server.metric(&["in_flight{"]).await == 1.0).await;
        server.process.signal("TERM");
    };
    assert_eq!(tokio::join!(server.status("/?sleep_ms=3000&status=201"), terminate).0, 201);
    assert!(exit_of(&mut server.process).await.success());
}

#[tokio::test]
async fn what_it_admitted_alone_reaches_a_store_that_returns_after_the_signal() {
    let redis = Redis::start();
    let proxy = Proxy::to(redis.port);
    proxy.cut();
    let mut server = Server::start(&three(), Some(&proxy.url()));
    assert_eq!([server.status("/").await, server.status("/").await], [200; 2]);
    server.process.signal("TERM");
    eventually("it to stop listening", async || TcpStream::connect(server.address).is_err()).await;
    proxy.resume();
    assert!(exit_of(&mut server.process).await.success(), "{}", server.log());
    assert_eq!(left_in(&redis.url()).await, 1);
}

#[tokio::test]
async fn it_says_so_and_fails_if_the_store_stays_away() {
    let mut rig = Rig::start(Kind::Redis);
    rig.stop();
    let mut server = Server::start(&three(), Some(&rig.url()));
    assert_eq!(server.status("/").await, 200);
    assert_eq!(stop(&mut server.process, "TERM").await.code(), Some(2));
    assert!(server.log().contains("some counts were not saved"), "{}", server.log());
}

#[test]
fn a_bad_store_is_exit_code_2_with_the_reason() {
    for (flags, reason) in [
        (&["--store", "mysql://127.0.0.1"][..], "must start with redis://"),
        (&["--store", "redis://127.0.0.1", "--redis", "redis://127.0.0.1"], "cannot be used with"),
    ] {
        let mut server = Command::new(&*BINARY);
        server.args(["--listen", "127.0.0.1:0", "--rules", "examples/rules.toml"]).args(flags);
        let output = server.current_dir(env!("CARGO_MANIFEST_DIR")).output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(2));
        assert!(said.contains(reason), "{said}");
    }
}

#[tokio::test]
async fn three_nodes_keep_a_month_through_a_failover_an_old_snapshot_and_an_eviction() {
    let (mut group, rules) = (Sentinels::start(), rule("api", "limit = '1000/year'"));
    let nodes = [(); 3].map(|()| Server::start(&rules, Some(&group.url())));
    let store = StoreOptions::new().deadline(PATIENT).open(group.url()).unwrap();
    let use_thirty_more = async |total: u64| {
        for node in nodes.iter().cycle().take(30) {
            assert_eq!(node.status("/").await, 200);
        }
        eventually(&format!("{total} in Redis"), async || {
            // A new layer knows nothing that it could tell Redis.
            let layer =
                RateLimitLayer::builder().rules(rules.parse().unwrap()).store(store.clone());
            let limiter = layer.build().unwrap().handle().limiter("api").unwrap();
            limiter.try_peek("127.0.0.1").await.is_ok_and(|it| it.remaining() == 1_000 - total)
        })
        .await;
    };
    use_thirty_more(30).await;
    group.fail_over();
    use_thirty_more(60).await;

    group.primary.run::<()>(&["SAVE"]);
    use_thirty_more(90).await;
    group.primary.restart();
    use_thirty_more(120).await;

    group.primary.evict_down_to(1, "volatile-lru");
    use_thirty_more(150).await;
}

#[tokio::test]
async fn it_answers_with_the_cost_that_is_asked_for() {
    let fields = "limit = '100/year'; cost = 10; settle_from = 'header:x-cost'";
    let server = Server::start(&rule("api", fields), None);
    for (cost, left) in [("3", "r=97;"), ("-3", "r=87;")] {
        let response = fetch(server.address, Request::get(format!("/?cost={cost}"))).await;
        assert_eq!(header(&response, "x-cost"), Some(cost));
        assert!(header(&response, "ratelimit").unwrap().contains(left), "{response:?}");
    }
}
