//! `settle_from` and `Charges`: a true cost replaces the estimate, once, and nothing else lowers it.

use std::{convert::Infallible, sync::Mutex};

use axum::{Router, body::Body, routing::get};
use bytes::Bytes;
use futures_util::stream;
use http::{HeaderMap, Request, Response, response::Builder};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tower::{Layer, ServiceExt, service_fn};
use tower_quota::{Charges, Limiter, RateLimitLayer};

use crate::{
    common::{Place, ann, everywhere, left, node},
    site::{Site, named, rule},
    support::http::{header, text},
};

everywhere!(
    a_header_settles_at_once_down_and_up,
    a_trailer_settles_at_the_end,
    a_cost_that_cannot_be_read_leaves_the_estimate,
    a_response_that_is_not_counted_costs_nothing,
    charges_settle_once_even_after_the_response,
    a_huge_cost_uses_up_the_quota,
);

const TOKENS: &str = "limit = '1000/day'; cost = 100; settle_from = 'header:x-cost'";

fn in_memory(fields: &str) -> (RateLimitLayer, Limiter) {
    let layer = Site::in_memory().node(&rule(&format!("key = 'header:x-api-key'; {fields}")));
    let limiter = layer.handle().limiter("api").unwrap();
    (layer, limiter)
}

/// The response to a request of `ann`, and the extension that its handler got.
async fn call(
    layer: &RateLimitLayer,
    head: Builder,
    body: Body,
) -> (Response<Body>, Option<Charges>) {
    let (response, charges) = (Mutex::new(head.body(body).ok()), Mutex::new(None));
    let service = service_fn(|request: Request<Body>| {
        *charges.lock().unwrap() = request.extensions().get().cloned();
        std::future::ready(Ok::<_, Infallible>(response.lock().unwrap().take().unwrap()))
    });
    let response = layer.layer(service).oneshot(ann().body(Body::empty()).unwrap()).await;
    (response.unwrap().map(Body::new), charges.into_inner().unwrap())
}

fn costing(cost: &str) -> Builder {
    Response::builder().header("x-cost", cost)
}

fn with_trailers(fields: &[(&str, &str)]) -> Body {
    let fields = fields.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
    let frames = [Frame::data(Bytes::from("a")), Frame::trailers(HeaderMap::from_iter(fields))];
    Body::new(StreamBody::new(stream::iter(frames.map(Ok::<_, Infallible>))))
}

/// What the response's `RateLimit` field says is left.
fn shown(response: &Response<Body>) -> u64 {
    let mut parameters = header(response, "ratelimit").unwrap().split(';');
    parameters.find_map(|it| it.strip_prefix("r=")).unwrap().parse().unwrap()
}

async fn stored(limiter: &Limiter) -> u64 {
    limiter.flush().await.unwrap();
    left(limiter).await
}

async fn a_header_settles_at_once_down_and_up(place: Place) {
    for algorithm in crate::site::ALGORITHMS {
        let (layer, limiter) = node(&place, &format!("{TOKENS}; algorithm = '{algorithm}'"));
        for (cost, left) in [("30", 970), ("250", 720), ("0", 720), ("1.5", 718)] {
            let (response, _) =
                call(&layer, costing(cost), with_trailers(&[("x-cost", "9")])).await;
            assert_eq!((shown(&response), stored(&limiter).await), (left, left), "{algorithm}");
            assert_eq!(header(&response, "retry-after"), None);
            text(response).await;
            assert_eq!(stored(&limiter).await, left, "the trailer comes too late");
        }
    }
}

async fn a_trailer_settles_at_the_end(place: Place) {
    let (layer, limiter) = node(&place, TOKENS);
    let body = || with_trailers(&[("x-cost", "7")]);
    let (response, _) = call(&layer, Response::builder(), body()).await;
    assert_eq!((shown(&response), stored(&limiter).await), (900, 900));
    text(response).await;
    assert_eq!(stored(&limiter).await, 993);

    let (mut response, _) = call(&layer, Response::builder(), body()).await;
    response.frame().await.unwrap().unwrap();
    drop(response);
    assert_eq!(stored(&limiter).await, 893, "a client that hangs up pays the estimate");
}

async fn a_cost_that_cannot_be_read_leaves_the_estimate(place: Place) {
    let (layer, limiter) = node(&place, TOKENS);
    let heads = ["", "-1", "ten", "NaN", "1, 2", "."].map(costing).into_iter();
    let twice = ["2", "x"].map(|other| costing("1").header("x-cost", other));
    for (head, count) in heads.chain(twice).chain([Response::builder()]).zip(1..) {
        text(call(&layer, head, Body::empty()).await.0).await;
        assert_eq!(stored(&limiter).await, 1_000 - count * 100);
    }
}

async fn a_response_that_is_not_counted_costs_nothing(place: Place) {
    let (layer, limiter) = node(&place, &format!("{TOKENS}; count = ['2xx']"));
    let (response, charges) = call(&layer, costing("300").status(500), Body::empty()).await;
    assert!(!charges.unwrap().settle(limiter.peek("ann").await.rule(), 300));
    assert_eq!((shown(&response), stored(&limiter).await), (1_000, 1_000));
    text(call(&layer, Response::builder(), with_trailers(&[("x-cost", "300")])).await.0).await;
    assert_eq!(stored(&limiter).await, 700);
}

async fn charges_settle_once_even_after_the_response(place: Place) {
    let (layer, limiter) = node(&place, "limit = '1000/day'; cost = 100");
    let name = limiter.peek("ann").await.rule().to_owned();
    for (cost, left) in [(10, 990), (400, 590)] {
        let charges = call(&layer, Response::builder(), Body::empty()).await.1.unwrap();
        assert!(!charges.settle("another", 0));
        assert!(charges.clone().settle(&name, cost));
        assert!(!charges.settle(&name, 0));
        assert_eq!(stored(&limiter).await, left);
    }
    call(&layer, Response::builder(), Body::empty()).await;
    assert_eq!(stored(&limiter).await, 490, "an estimate that nobody settles stays");
}

async fn a_huge_cost_uses_up_the_quota(place: Place) {
    for algorithm in crate::site::ALGORITHMS {
        let (layer, limiter) = node(&place, &format!("{TOKENS}; algorithm = '{algorithm}'"));
        let (response, _) = call(&layer, costing(&"9".repeat(30)), Body::empty()).await;
        assert_eq!((shown(&response), stored(&limiter).await), (0, 0), "{algorithm}");
    }
}

#[tokio::test]
async fn a_true_cost_is_spelled_as_a_cost_in_a_request_is() {
    for (cost, left) in [("+5", 995), ("1e3", 0), (".5", 999), (".5e2", 950)] {
        let (layer, limiter) = in_memory(TOKENS);
        call(&layer, costing(cost), Body::empty()).await;
        assert_eq!(stored(&limiter).await, left, "{cost}");
    }
}

#[tokio::test]
async fn grpc_settles_from_its_trailers_and_grpc_web_from_its_last_frame() {
    let (layer, limiter) = in_memory(&format!("{TOKENS}; count = ['ok']"));
    let head = |kind| Response::builder().header("content-type", kind);
    for (status, left) in [("0", 993), ("13", 993)] {
        let body = with_trailers(&[("grpc-status", status), ("x-cost", "7")]);
        text(call(&layer, head("application/grpc"), body).await.0).await;
        assert_eq!(stored(&limiter).await, left);
    }
    let cut = format!("grpc-status:0\r\nx-pad:{}\r\nx-cost:500\r\n", "a".repeat((16 << 10) - 31));
    for (trailers, left) in [("grpc-status:0\r\nX-Cost: 3\r\n", 990), (&cut, 890)] {
        let length = (trailers.len() as u32).to_be_bytes();
        let frame = [&[0x80][..], &length, trailers.as_bytes()].concat();
        let (response, _) = call(&layer, head("application/grpc-web"), frame.into()).await;
        response.collect().await.unwrap();
        assert_eq!(stored(&limiter).await, left);
    }
}

#[tokio::test]
async fn a_shadow_rule_is_settled_too() {
    let (layer, limiter) = in_memory(&format!("{TOKENS}; shadow = true"));
    for (cost, left) in [("950", 50), ("1", 49)] {
        assert_eq!(call(&layer, costing(cost), Body::empty()).await.0.status(), 200);
        assert_eq!(stored(&limiter).await, left);
    }
}

#[tokio::test]
async fn no_cost_comes_after_a_reset() {
    let (layer, limiter) = in_memory(&format!("{TOKENS}; methods = ['GET']; reset_on = [200]"));
    let (response, charges) = call(&layer, Response::builder(), Body::empty()).await;
    assert!(!charges.unwrap().settle("api", 500));
    assert_eq!((shown(&response), stored(&limiter).await), (1_000, 1_000));
}

#[tokio::test]
async fn a_plain_rule_offers_nothing_and_the_extractor_still_succeeds() {
    let (layer, limiter) = in_memory("limit = '1000/day'");
    assert!(call(&layer, Response::builder(), Body::empty()).await.1.is_none());
    let handler = async |charges: Charges| charges.settle("api", 0).to_string();
    let app = Router::new().route("/", get(handler)).layer(layer);
    let response = app.oneshot(ann().body(Body::empty()).unwrap()).await.unwrap();
    assert_eq!((&*text(response).await, stored(&limiter).await), ("false", 998));
}

#[tokio::test]
async fn a_handler_settles_the_rules_of_nested_layers_and_the_fields_show_it() {
    let (outer, limiter) = in_memory(TOKENS);
    let inner = Site::in_memory().node(&named("rows", "limit = '50/day'; cost = 'query:rows'"));
    let handler = async |charges: Charges| {
        assert!(charges.settle("api", 5) && charges.settle("rows", 20));
        [("x-cost", "0")]
    };
    let app = Router::new().route("/", get(handler)).layer(inner).layer(outer);
    let response = app.oneshot(ann().body(Body::empty()).unwrap()).await.unwrap();
    let fields = format!("{:?}", Vec::from_iter(response.headers().get_all("ratelimit")));
    assert!(fields.contains("r=995;") && fields.contains("r=30;"), "{fields}");
    assert_eq!(stored(&limiter).await, 995);
}

#[tokio::test]
async fn a_cost_counts_though_the_client_leaves_before_the_response() {
    let (layer, limiter) = in_memory(TOKENS);
    let handler = async |charges: Charges| {
        charges.settle("api", 600);
        std::future::pending::<()>().await
    };
    let app = Router::new().route("/", get(handler)).layer(layer);
    let mut response = Box::pin(app.oneshot(ann().body(Body::empty()).unwrap()));
    assert!(futures_util::poll!(&mut response).is_pending());
    drop(response);
    assert_eq!(stored(&limiter).await, 400);
}

#[tokio::test]
async fn a_refusal_from_inside_gives_the_estimate_back() {
    let (layer, limiter) = in_memory(TOKENS);
    let inside = limiter.clone();
    let handler = async move |charges: Charges| {
        charges.settle("api", 600);
        inside.check_n("bob", 2_000).await.unwrap_err()
    };
    let app = Router::new().route("/", get(handler)).layer(layer);
    let response = app.oneshot(ann().body(Body::empty()).unwrap()).await.unwrap();
    assert_eq!((response.status().as_u16(), stored(&limiter).await), (429, 1_000));
}

#[tokio::test]
async fn a_rule_with_plans_and_no_cost_offers_nothing() {
    let (layer, _) =
        in_memory("limit = '9/day'; plan = 'header:x-plan'; plans = { pro = '99/day' }");
    assert!(call(&layer, Response::builder(), Body::empty()).await.1.is_none());
}

#[tokio::test]
async fn a_higher_cost_reaches_the_store_under_prefetch_and_shards() {
    let site = Site::on_redis();
    for (name, spread) in [("leased", "prefetch = true"), ("sharded", "shards = 2")] {
        let fields =
            "key = 'header:x-api-key'; limit = '100000/min'; settle_from = 'header:x-cost'";
        let layer = site.node(&named(name, &format!("{fields}; {spread}")));
        for _ in 0..50 {
            call(&layer, costing("1"), Body::empty()).await;
        }
        call(&layer, costing("30000"), Body::empty()).await;
        let left = stored(&layer.handle().limiter(name).unwrap()).await;
        assert!(left <= 70_000, "{spread}: {left}");
    }
}

#[tokio::test]
async fn a_threshold_goes_by_true_costs() {
    let (tell, told) = std::sync::mpsc::channel();
    let fields = "limit = '1000/day'; cost = 600; settle_from = 'header:x-cost'; notify_at = [0.5]";
    let builder = Site::in_memory().builder(&rule(fields));
    let layer = builder.on_threshold(move |_| tell.send(()).unwrap()).build().unwrap();
    for (cost, count) in [("10", 0), ("490", 1)] {
        call(&layer, costing(cost), Body::empty()).await;
        assert_eq!(told.try_iter().count(), count);
    }
}

#[tokio::test]
async fn a_shadow_rule_over_its_limit_records_what_ran() {
    // The first request's true cost is 70, the second's 80, and the third gives none.
    for (more, used) in [
        ("", 300),
        ("; count = [200]", 300),
        ("; count = [500]", 0),
        ("; settle_from = 'header:x-cost'", 250),
        ("; settle_from = 'header:x-cost'; count = [200]", 250),
        ("; settle_from = 'header:x-cost'; count = [500]", 0),
    ] {
        let (layer, limiter) =
            in_memory(&format!("limit = '150/day'; cost = 100; shadow = true{more}"));
        for head in [costing("70"), costing("80"), Response::builder()] {
            text(call(&layer, head, Body::empty()).await.0).await;
        }
        assert_eq!(limiter.usage("ann").await.unwrap().current.used, used, "{more}");
    }
}
