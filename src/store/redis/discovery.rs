//! Asks the sentinels or the cluster which servers hold the data now.

use std::time::Duration;

use futures_util::{StreamExt, stream::FuturesUnordered};
use redis::{ConnectionAddr, ConnectionInfo, FromRedisValue, Value};

use super::{
    connection::{Connection, Fault},
    settings::{Mode, Settings},
};

/// How long a source has to answer before the next is asked as well.
const STAGGER: Duration = Duration::from_millis(30);
const PATIENCE: Duration = Duration::from_millis(500);

/// The last slot of a range, and its server.
pub(super) type Route = (u16, ConnectionInfo);

/// The routes in order. The first of `sources` is the one that answered last; a cluster's primaries
/// join them, so that it can still be found when the nodes in the URL are gone.
pub(super) async fn discover(
    settings: &Settings,
    sources: &mut Vec<Connection>,
) -> Result<Vec<Route>, Fault> {
    let mut asked: FuturesUnordered<_> = (0u32..)
        .zip(sources.iter())
        .map(|(index, source)| async move {
            if index > 0 {
                tokio::time::sleep(STAGGER * index).await;
            }
            (index as usize, ask(settings, source).await)
        })
        .collect();
    let mut outcome = (0, Err(Fault::Timeout(PATIENCE)));
    while let Some(answer) = asked.next().await {
        outcome = answer;
        if outcome.1.is_ok() {
            break;
        }
    }
    drop(asked);
    let routes = outcome.1?;
    sources.swap(0, outcome.0);
    if settings.is_cluster() {
        let known = || settings.seeds.iter().chain(routes.iter().map(|(_, info)| info));
        sources.retain(|source| known().any(|info| info.addr() == source.info.addr()));
        for info in known() {
            if sources.iter().all(|source| source.info.addr() != info.addr()) {
                sources.push(Connection::new(info.clone()));
            }
        }
    }
    Ok(routes)
}

async fn ask(settings: &Settings, source: &Connection) -> Result<Vec<Route>, Fault> {
    let patience = settings.deadline.max(PATIENCE);
    match &settings.mode {
        Mode::Server => Ok(vec![(u16::MAX, settings.data.clone())]),
        Mode::Sentinel(name) => {
            let mut command = redis::cmd("SENTINEL");
            command.arg("GET-MASTER-ADDR-BY-NAME").arg(name);
            let primary: Option<(String, u16)> = source.query(settings, &command, patience).await?;
            let (host, port) = primary.ok_or_else(|| {
                Fault::Reply(format!("the sentinels know no primary named {name:?}"))
            })?;
            Ok(vec![(u16::MAX, settings.server(&host, port))])
        }
        Mode::Cluster => {
            let ranges: Vec<Vec<Value>> =
                source.query(settings, redis::cmd("CLUSTER").arg("SLOTS"), patience).await?;
            let mut routes: Vec<_> =
                ranges.iter().filter_map(|range| route(settings, &source.info, range)).collect();
            routes.sort_by_key(|(last, _)| *last);
            // A slot that nobody serves goes to a neighbour, which says so.
            let (last, _) = routes
                .last_mut()
                .ok_or_else(|| Fault::Reply("the cluster serves no slots".into()))?;
            *last = u16::MAX;
            Ok(routes)
        }
    }
}

/// Reads one row of `CLUSTER SLOTS`: the first slot, the last, then the primary and its replicas.
fn route(settings: &Settings, source: &ConnectionInfo, range: &[Value]) -> Option<Route> {
    let [_, Value::Int(last), Value::Array(primary), ..] = range else { return None };
    let [host, Value::Int(port), ..] = &primary[..] else { return None };
    let host = Option::<String>::from_redis_value_ref(host).ok()?.unwrap_or_default();
    Some((
        u16::try_from(*last).ok()?,
        named_by(settings, source, &host, u16::try_from(*port).ok()?),
    ))
}

/// The server that `source` names. A node that does not know its own host leaves it empty.
pub(super) fn named_by(
    settings: &Settings,
    source: &ConnectionInfo,
    host: &str,
    port: u16,
) -> ConnectionInfo {
    match source.addr() {
        ConnectionAddr::Tcp(own, _) | ConnectionAddr::TcpTls { host: own, .. }
            if host.is_empty() =>
        {
            settings.server(own, port)
        }
        _ => settings.server(host, port),
    }
}
