//! Fair shares: tenants of a gateway with 20 slots and calls of 200 ms, through the layer in real time.

use std::{
    convert::Infallible,
    future::Future,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use http::{Request, Response};
use tower::{Layer, ServiceExt, service_fn};
use tower_quota::{Limiter, RateLimitLayer, Rule, extract};
use tower_quota_benchmarks::{
    row,
    table::{Rounds, heading},
    wanted,
};

const SLOTS: u64 = 20;
const CALL: Duration = Duration::from_millis(200);
const RUN: Duration = Duration::from_secs(20);
/// Ten times what the slots can serve, in requests a second.
const FLOOD: u32 = 1_000;
const QUIET: u32 = 7;

/// A request of a tenant, and the seconds from the start until it came and until it ran.
#[derive(Clone, Copy)]
struct Call {
    tenant: &'static str,
    came: f64,
    ran: Option<f64>,
}

/// Sends each tenant's requests at its rate, whatever becomes of them.
async fn gateway(is_fair: bool, tenants: [(&'static str, u32); 2]) -> Vec<Call> {
    let tenant = || extract::header("x-account");
    let mut rule = Rule::named("upstream").key(extract::global()).in_flight(SLOTS);
    rule = rule.max_wait(Duration::from_secs(2));
    if is_fair {
        rule = rule.share_by(tenant()).plan(tenant()).weights([("pro", 3)]);
    }
    let start = Instant::now();
    let upstream = service_fn(move |_: Request<String>| async move {
        let mut response = Response::new(String::new());
        response.extensions_mut().insert(start.elapsed().as_secs_f64());
        tokio::time::sleep(CALL).await;
        Ok::<_, Infallible>(response)
    });
    let service = RateLimitLayer::builder().rule(rule).build().unwrap().layer(upstream);
    let (calls, mut tasks) = (Arc::new(Mutex::new(Vec::new())), tokio::task::JoinSet::new());
    for (tenant, rate) in tenants {
        for number in 0..rate * RUN.as_secs() as u32 {
            let (service, calls) = (service.clone(), calls.clone());
            tasks.spawn(async move {
                tokio::time::sleep_until(
                    (start + Duration::from_secs(number.into()) / rate).into(),
                )
                .await;
                let came = start.elapsed().as_secs_f64();
                let request = Request::get("/").header("x-account", tenant).body(String::new());
                let response = service.oneshot(request.unwrap()).await.unwrap();
                let ran = response.extensions().get().copied();
                calls.lock().unwrap().push(Call { tenant, came, ran });
            });
        }
    }
    tasks.join_all().await;
    calls.lock().unwrap().clone()
}

fn served_in_run(calls: &[Call], tenant: &str) -> f64 {
    let in_run = |call: &&Call| call.ran.is_some_and(|ran| ran < RUN.as_secs_f64());
    calls.iter().filter(|call| call.tenant == tenant).filter(in_run).count() as f64
}

async fn shares() {
    let mixed = [("noisy", FLOOD), ("quiet", QUIET)];
    let busy = [("free", FLOOD), ("pro", FLOOD)];
    let (plain, fair, weighted) =
        tokio::join!(gateway(false, mixed), gateway(true, mixed), gateway(true, busy));
    let columns = ["Rule", "Quiet tenant's p99 wait", "Its requests refused", "Slots in use"];
    heading("One tenant at ten times the capacity", &columns);
    for (name, calls) in [("in order of arrival", plain), ("`share_by`", fair)] {
        let quiet: Vec<_> = calls.iter().filter(|call| call.tenant == "quiet").collect();
        let mut waits: Vec<_> =
            quiet.iter().filter_map(|call| Some(call.ran? - call.came)).collect();
        waits.sort_by(f64::total_cmp);
        let served = served_in_run(&calls, "noisy") + served_in_run(&calls, "quiet");
        row!(
            name,
            format!("{:.0} ms", 1e3 * waits[waits.len() * 99 / 100]),
            format!("{} of {}", quiet.len() - waits.len(), quiet.len()),
            format!("{:.1}%", 100.0 * served * CALL.div_duration_f64(RUN) / SLOTS as f64),
        );
        if std::env::args().any(|word| word == "plot") {
            for call in quiet {
                let wait = call.ran.map_or(f64::NAN, |ran| ran - call.came);
                eprintln!("plot,{name},{},{wait}", call.came);
            }
        }
    }
    heading("Two busy tenants", &["Weights", "Calls served"]);
    row!(
        "3 : 1",
        format!("{:.2} : 1", served_in_run(&weighted, "pro") / served_in_run(&weighted, "free"))
    );
}

fn poll<T>(future: &mut Pin<Box<impl Future<Output = T>>>) -> Poll<T> {
    future.as_mut().poll(&mut Context::from_waker(Waker::noop()))
}

/// The nanoseconds for each of 10,000 waiters to join the queue, take its turn and free its slot.
fn turn(tenants: u64) -> f64 {
    let limiter = Limiter::builder("upstream").in_flight(1).build().unwrap();
    let tenants: Vec<_> =
        (0..tenants).map(|tenant| limiter.with_tenant(tenant.to_string())).collect();
    let (running, start) = (limiter.try_check("all").unwrap(), Instant::now());
    let mut waiters: Vec<_> =
        tenants.iter().cycle().take(10_000).map(|tenant| Box::pin(tenant.wait("all"))).collect();
    assert!(waiters.iter_mut().all(|waiter| poll(waiter).is_pending()));
    drop(running);
    assert!(waiters.iter_mut().all(|waiter| matches!(poll(waiter), Poll::Ready(Ok(_)))));
    start.elapsed().as_nanos() as f64 / 10_000.0
}

fn turns() {
    let counts = [10, 100, 1_000, 10_000];
    let rounds: Vec<_> = (0..21).map(|_| counts.map(turn)).collect();
    let of = |index: usize| rounds.iter().map(|round| round[index]).collect::<Rounds>();
    heading("A turn, among 10,000 waiters", &["Tenants", "Time", "Of that for 10"]);
    for (index, count) in counts.into_iter().enumerate() {
        row!(count, of(index).ns(), of(index).over(&of(0)).times());
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    if wanted("shares") {
        shares().await;
    }
    if wanted("turns") {
        turns();
    }
}
