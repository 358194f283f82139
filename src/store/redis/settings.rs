//! A store's URL and options, checked. No message here repeats the URL, which may hold a password.

use std::{fmt, time::Duration};

use percent_encoding::percent_decode_str;
use redis::{
    ConnectionAddr, ConnectionInfo, IntoConnectionInfo, ProtocolVersion, io::tcp::TcpSettings,
};

use crate::{clock::Clock, error::Error};

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Mode {
    Server,
    Cluster,
    /// With the name that the sentinels know the primary by.
    Sentinel(String),
}

#[derive(Clone)]
pub(super) struct Settings {
    pub mode: Mode,
    /// The servers in the URL: the one server, some of a cluster's nodes, or the sentinels.
    pub seeds: Vec<ConnectionInfo>,
    /// How to reach a server that holds data, once its address is known.
    pub data: ConnectionInfo,
    pub prefix: String,
    pub deadline: Duration,
    pub max_queue: usize,
    pub clock: Option<Clock>,
    #[cfg(feature = "redis-tls")]
    pub certificates: redis::TlsCertificates,
}

fn bad(problem: impl fmt::Display) -> Error {
    Error::setting("url", problem)
}

fn needs(on: bool, feature: &str) -> Result<(), Error> {
    on.then_some(()).ok_or_else(|| bad(format_args!("turn on tower-quota's `{feature}` feature")))
}

fn malformed() -> Error {
    bad("it must look like redis://[[user]:password@]host[:port][/database], with any `@`, `/`, \
         `#` or `?` in the password percent-encoded")
}

fn info(url: &str) -> Result<ConnectionInfo, Error> {
    let info = url.into_connection_info().map_err(|_| malformed())?;
    // RESP3 is what makes the client tell us of a closed connection before we write to it.
    let redis =
        info.redis_settings().clone().set_protocol(ProtocolVersion::RESP3).set_skip_set_lib_name();
    Ok(info.set_redis_settings(redis).set_tcp_settings(TcpSettings::default().set_nodelay(true)))
}

impl Settings {
    pub(super) fn parse(url: &str) -> Result<Self, Error> {
        let url = url.trim();
        let (scheme, rest) =
            url.split_once("://").ok_or_else(|| bad("it must start with redis://"))?;
        // Part of such a password would be read as the host, which is logged.
        let after_host = rest.split_once(['/', '?', '#']).map_or("", |(_, after)| after);
        if after_host.contains('@') && !scheme.ends_with("unix") {
            return Err(malformed());
        }
        let scheme = &scheme.to_ascii_lowercase();
        needs(!scheme.starts_with("rediss") || cfg!(feature = "redis-tls"), "redis-tls")?;
        let (mode, seeds, data) = match scheme.split_once('+') {
            Some((scheme, mode @ ("cluster" | "sentinel"))) => {
                Self::parse_group(scheme, mode, rest)?
            }
            _ => (Mode::Server, vec![info(url)?], info(url)?),
        };
        Ok(Self {
            mode,
            seeds,
            data,
            prefix: "tq".into(),
            deadline: Duration::from_millis(100),
            max_queue: 65_536,
            clock: None,
            #[cfg(feature = "redis-tls")]
            certificates: redis::TlsCertificates { client_tls: None, root_cert: None },
        })
    }

    /// Reads `[login@]host,host[/name[/database]][?sentinel_password=..]`.
    fn parse_group(
        scheme: &str,
        mode: &str,
        rest: &str,
    ) -> Result<(Mode, Vec<ConnectionInfo>, ConnectionInfo), Error> {
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        let (login, hosts) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));
        let at = |login: &str, host: &str| info(&format!("{scheme}://{login}{}", host.trim()));
        if mode == "cluster" {
            needs(cfg!(feature = "redis-cluster"), "redis-cluster")?;
            if !matches!(path, "" | "0") || !query.is_empty() {
                return Err(bad(
                    "a cluster takes only a login and its hosts; it has no database number",
                ));
            }
            let seeds =
                hosts.split(',').map(|host| at(login, host)).collect::<Result<Vec<_>, _>>()?;
            let data = seeds[0].clone();
            return Ok((Mode::Cluster, seeds, data));
        }

        needs(cfg!(feature = "redis-sentinel"), "redis-sentinel")?;
        let (name, database) = path.split_once('/').unwrap_or((path, ""));
        if name.is_empty() {
            return Err(bad(
                "name the primary after the sentinels, as in redis+sentinel://a:26379,b:26379/mymaster",
            ));
        }
        let (mut user, mut password) = ("", "");
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            match pair.split_once('=') {
                Some(("sentinel_username", value)) => user = value,
                Some(("sentinel_password", value)) => password = value,
                _ => {
                    return Err(bad(
                        "its only options are sentinel_username and sentinel_password",
                    ));
                }
            }
        }
        let sentinel = |host: &str| {
            let has_port = host.rsplit_once(':').is_some_and(|(_, port)| !port.contains(']'));
            at(
                &format!("{user}:{password}@"),
                &format!("{host}{}", if has_port { "" } else { ":26379" }),
            )
        };
        let seeds = hosts.split(',').map(sentinel).collect::<Result<_, _>>()?;
        let name = percent_decode_str(name).decode_utf8_lossy().into_owned();
        Ok((Mode::Sentinel(name), seeds, at(login, &format!("primary/{database}"))?))
    }

    #[inline]
    pub(super) fn is_cluster(&self) -> bool {
        self.mode == Mode::Cluster
    }

    /// How to reach the data server at `host` and `port`.
    pub(super) fn server(&self, host: &str, port: u16) -> ConnectionInfo {
        let mut address = self.data.addr().clone();
        if let ConnectionAddr::Tcp(old_host, old_port)
        | ConnectionAddr::TcpTls { host: old_host, port: old_port, .. } = &mut address
        {
            (*old_host, *old_port) = (host.into(), port);
        }
        self.data.clone().set_addr(address)
    }

    pub(super) fn client(&self, info: ConnectionInfo) -> redis::RedisResult<redis::Client> {
        #[cfg(feature = "redis-tls")]
        if matches!(info.addr(), ConnectionAddr::TcpTls { .. }) {
            // Rustls panics without a provider. One that the program has installed stays.
            let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
            return redis::Client::build_with_tls(info, self.certificates.clone());
        }
        redis::Client::open(info)
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seeds: Vec<_> = self.seeds.iter().map(|seed| seed.addr().to_string()).collect();
        f.debug_struct("Settings")
            .field("mode", &self.mode)
            .field("seeds", &seeds)
            .field("prefix", &self.prefix)
            .field("deadline", &self.deadline)
            .finish_non_exhaustive()
    }
}
