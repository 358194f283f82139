//! Which address a request is counted under.

use std::net::SocketAddr;

use axum::{Router, body::Body, extract::connect_info::MockConnectInfo, routing};
use http::{HeaderValue, Request, request::Builder};
use tower::ServiceExt;
use tower_quota::{Match, RateLimitLayerBuilder, Rule, extract};

use crate::{
    setup::*,
    support::{
        http::{CLIENT, request},
        logs::Logs,
    },
};

const XFF: &str = "x-forwarded-for";

fn by_address() -> RateLimitLayerBuilder {
    builder([Rule::new("ip", ONE)]).expose_verdict(true)
}

fn client(builder: RateLimitLayerBuilder, request: Builder) -> String {
    verdict(&builder.build().unwrap(), request).decisions()[0].key().to_string()
}

#[test]
fn every_row_of_the_table_resolves_to_its_client() {
    let rows: Vec<_> = include_str!("client-ip.tsv").lines().skip(1).collect();
    assert_eq!(rows.len(), 25);
    for row in rows {
        let [peer, trusted, name, lines, expected] =
            row.split('\t').collect::<Vec<_>>().try_into().unwrap();
        let builder = by_address().forwarded_header(name);
        let builder = match (trusted, trusted.parse::<usize>()) {
            ("-", _) => builder,
            (_, Ok(hops)) => builder.trusted_proxies(hops),
            _ => builder.trusted_proxies(trusted.split(',').collect::<Vec<_>>()),
        };
        let lines = lines.split(" || ").filter(|line| *line != "-");
        let request = lines.fold(request(peer, "/"), |request, line| request.header(name, line));
        assert_eq!(client(builder, request), expected, "{row}");
    }
}

#[test]
fn nothing_left_of_the_proxys_own_hop_matters() {
    for junk in [&b"\xff\xfe"[..], b"\"", b"\\\"", b"10.0.0.9", b",,,", b"for=\"\\", b"[::1"] {
        for (name, hop) in [(XFF, ", 203.0.113.7"), ("forwarded", ", for=\"203.0.113.7:80\"")] {
            let line = HeaderValue::from_bytes(&[junk, hop.as_bytes()].concat()).unwrap();
            let builder = by_address().trusted_proxies(["10.0.0.0/8"]).forwarded_header(name);
            assert_eq!(client(builder, request("10.0.0.1", "/").header(name, line)), CLIENT);
        }
    }
}

#[test]
fn only_the_configured_header_is_read() {
    let request = request("10.0.0.1", "/").header(XFF, OTHER).header("x-real-ip", CLIENT);
    assert_eq!(
        client(by_address().trusted_proxies(1).forwarded_header("X-Real-IP"), request),
        CLIENT
    );
}

#[test]
fn trusted_ranges_may_be_ipv6_mapped_or_overlapping() {
    let ranges = ["::ffff:10.0.0.0/104", "10.1.2.3/16", "fd00::/8", " 192.0.2.1 "];
    let request = request("fd00::1", "/").header(XFF, "203.0.113.7, 192.0.2.1, 10.200.0.1");
    assert_eq!(client(by_address().trusted_proxies(ranges), request), CLIENT);
}

#[test]
fn a_hop_count_needs_no_peer() {
    let request = Request::get("/").header(XFF, "198.51.100.1, 203.0.113.7");
    assert_eq!(client(by_address().trusted_proxies(1), request), CLIENT);
}

#[test]
fn ipv6_is_grouped_by_a_prefix_that_can_be_set() {
    let neighbours = ["2001:db8:0:100::1", "2001:db8:0:1ff::1", "2001:db8:0:200::1"];
    for (builder, expected) in [
        (by_address(), [200, 429, 200]),
        (by_address().ipv6_prefix(64), [200, 200, 200]),
        (by_address().ipv6_prefix(48), [200, 429, 429]),
    ] {
        let layer = builder.build().unwrap();
        assert_eq!(neighbours.map(|peer| code(&layer, request(peer, "/"))), expected);
    }
}

#[test]
fn an_exemption_sees_the_client_before_grouping_and_behind_the_proxy() {
    let builder = by_address().trusted_proxies(1).exempt(Match::new().ips(["2001:db8::1"]));
    let layer = builder.build().unwrap();
    let from = |client| code(&layer, request("10.0.0.1", "/").header(XFF, client));
    assert_eq!(["2001:db8::2", "2001:db8::2", "2001:db8::1"].map(from), [200, 429, 200]);
}

#[test]
fn no_peer_is_a_500_and_one_log_line_that_names_the_fix() {
    let logs = Logs::capture();
    let layer = by_address().build().unwrap();
    assert_eq!([(); 3].map(|()| code(&layer, Request::get("/").header(XFF, CLIENT))), [500; 3]);
    assert_eq!(logs.count("into_make_service_with_connect_info"), 1, "{}", logs.text());
    assert_eq!(logs.text().lines().count(), 1);
}

#[test]
fn a_peer_is_needed_only_where_a_rule_uses_it() {
    let layer = layer([
        Rule::new("all", ONE.burst(9)).key(extract::global()),
        Rule::new("api", ONE).key(extract::header("x-api-key")),
        Rule::new("login", ONE).path("/login"),
    ]);
    assert_eq!(code(&layer, Request::get("/").header("x-api-key", "a")), 200);
    assert_eq!(code(&layer, Request::get("/login").header("x-api-key", "b")), 500);
}

#[test]
fn a_private_peer_that_forwards_is_warned_of_once() {
    let warnings = |builder: RateLimitLayerBuilder, peer, header| {
        let (logs, layer) = (Logs::capture(), builder.build().unwrap());
        (0..3).for_each(|_| _ = code(&layer, request(peer, "/").header(header, OTHER)));
        logs.count("set `trusted_proxies`")
    };
    for peer in ["10.0.0.1", "127.0.0.1", "100.64.0.1", "fd00::1", "::ffff:192.168.0.1"] {
        assert_eq!(warnings(by_address(), peer, XFF), 1, "{peer}");
    }
    assert_eq!(warnings(by_address(), CLIENT, XFF), 0);
    assert_eq!(warnings(by_address(), "10.0.0.1", "accept"), 0);
    assert_eq!(warnings(by_address().trusted_proxies(1), "10.0.0.1", XFF), 0);
    assert_eq!(warnings(by_address().trusted_proxies(0), "10.0.0.1", XFF), 0);
}

#[tokio::test]
async fn mock_connect_info_stands_in_for_a_socket() {
    let app =
        Router::new().route("/", routing::get(async || ())).layer(layer([Rule::new("ip", ONE)]));
    for (last_byte, expected) in [(1, 200), (1, 429), (2, 200)] {
        let app = app.clone().layer(MockConnectInfo(SocketAddr::from(([192, 0, 2, last_byte], 1))));
        assert_eq!(app.oneshot(Request::new(Body::empty())).await.unwrap().status(), expected);
    }
}
