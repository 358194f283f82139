//! Many callers on one service for a while, in interleaved rounds.

use std::{
    pin::Pin,
    rc::Rc,
    time::{Duration, Instant},
};

use axum::body::Body;
use http::{Request, Response};
use tower::{Service, ServiceExt};
use tower_quota_benchmarks::{layers::request, support::redis::Redis, table::median};

const ROUNDS: usize = 7;
const ROUND: Duration = Duration::from_millis(400);

#[derive(Clone, Copy)]
pub struct Load {
    pub callers: u64,
    pub keys: u32,
    /// The status that responses must have once each key has been used, so that no error passes for one.
    pub status: u16,
}

#[derive(Default)]
pub struct Figures {
    pub rate: f64,
    pub p99_ms: f64,
    /// Redis's CPU time a decision.
    pub cpu_us: f64,
    pub calls_a_decision: f64,
}

/// Runs one caller, and returns how many decisions it got and a sample of their latencies. It takes
/// the load, a seed, and whether either verdict will do.
pub type Caller =
    Rc<dyn Fn(Load, u64, bool) -> Pin<Box<dyn Future<Output = (usize, Vec<Duration>)> + Send>>>;

pub fn caller<S, B>(service: S) -> Caller
where
    S: Service<Request<Body>, Response = Response<B>, Future: Send, Error: std::fmt::Debug>
        + Clone
        + Send
        + 'static,
{
    Rc::new(move |load, seed, either| {
        let mut service = service.clone();
        Box::pin(async move {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut latencies, end) = (Vec::new(), Instant::now() + ROUND);
            for count in 0usize.. {
                let start = count.is_multiple_of(8).then(Instant::now);
                if start.is_some_and(|start| start >= end) {
                    return (count, latencies);
                }
                let ready = service.ready().await.unwrap();
                let status = ready.call(request(random.u32(..load.keys))).await.unwrap().status();
                assert!(
                    status == load.status || (either && matches!(status.as_u16(), 200 | 429)),
                    "got {status}"
                );
                latencies.extend(start.map(|start| start.elapsed()));
                // A caller that never has to wait would starve the others, as no server's would.
                tokio::task::coop::consume_budget().await;
            }
            unreachable!()
        })
    })
}

/// The same caller, for which a refusal is as good a decision as a pass.
pub fn or_refused(caller: Caller) -> Caller {
    Rc::new(move |load, seed, _| caller(load, seed, true))
}

fn spent(servers: &[Redis]) -> (f64, f64) {
    let cpu = |server: &Redis| {
        ["used_cpu_user", "used_cpu_sys"].map(|f| server.info(f).unwrap().parse::<f64>().unwrap())
    };
    (
        servers.iter().flat_map(cpu).sum(),
        servers.iter().map(|server| server.calls("evalsha") as f64).sum(),
    )
}

async fn round(servers: &[Redis], load: Load, caller: &Caller, round: usize) -> Figures {
    if load.keys == 1 {
        servers.iter().for_each(|server| server.run(&["FLUSHALL"]));
    }
    let (before, start) = (spent(servers), Instant::now());
    let seeds = (0..load.callers).map(|seed| seed + load.callers * round as u64);
    let tasks: tokio::task::JoinSet<_> = seeds.map(|seed| caller(load, seed, round == 0)).collect();
    let (counts, latencies): (Vec<_>, Vec<_>) = tasks.join_all().await.into_iter().unzip();
    let (elapsed, after) = (start.elapsed(), spent(servers));
    let (decisions, mut latencies) = (counts.iter().sum::<usize>() as f64, latencies.concat());
    latencies.sort();
    Figures {
        rate: decisions / elapsed.as_secs_f64(),
        p99_ms: latencies[latencies.len() * 99 / 100].as_secs_f64() * 1e3,
        cpu_us: (after.0 - before.0) * 1e6 / decisions,
        calls_a_decision: (after.1 - before.1) / decisions,
    }
}

/// Each caller's medians. The first round only warms up.
pub async fn race<const N: usize>(
    servers: &[Redis],
    load: Load,
    callers: [Caller; N],
) -> [Figures; N] {
    servers.iter().for_each(|server| server.run(&["FLUSHALL"]));
    let mut all: [Vec<Figures>; N] = std::array::from_fn(|_| Vec::new());
    for number in 0..=ROUNDS {
        for (caller, figures) in callers.iter().zip(&mut all) {
            figures.push(round(servers, load, caller, number).await);
        }
    }
    all.map(|rounds| {
        let of = |figure: fn(&Figures) -> f64| median(rounds[1..].iter().map(figure).collect());
        Figures {
            rate: of(|f| f.rate),
            p99_ms: of(|f| f.p99_ms),
            cpu_us: of(|f| f.cpu_us),
            calls_a_decision: of(|f| f.calls_a_decision),
        }
    })
}
