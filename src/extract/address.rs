//! Which address a request comes from.

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use http::{Extensions, HeaderMap, HeaderName};

use super::{forwarded::ForwardedHeader, ranges::Ranges};
use crate::{error::Error, key::Network};

/// The forwarding header that is read unless another is set.
pub(crate) const FORWARDED_HEADER: &str = "x-forwarded-for";

/// The proxies whose word on a client's address is taken: a list of ranges, or a number of hops.
///
/// ```
/// use tower_quota::RateLimitLayer;
///
/// let by_range = RateLimitLayer::builder().trusted_proxies(["10.0.0.0/8", "2001:db8::1"]);
/// let one_load_balancer = RateLimitLayer::builder().trusted_proxies(1);
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum TrustedProxies {
    /// Addresses and CIDR ranges.
    Ranges(Vec<String>),
    /// The client is this many entries from the right of the forwarding header. Most proxies add one.
    Hops(usize),
}

impl From<usize> for TrustedProxies {
    fn from(hops: usize) -> Self {
        Self::Hops(hops)
    }
}

impl<T: ToString> From<Vec<T>> for TrustedProxies {
    fn from(ranges: Vec<T>) -> Self {
        Self::Ranges(ranges.iter().map(T::to_string).collect())
    }
}

impl<T: ToString, const N: usize> From<[T; N]> for TrustedProxies {
    fn from(ranges: [T; N]) -> Self {
        Vec::from(ranges).into()
    }
}

#[derive(Debug)]
enum Trust {
    Nobody,
    Ranges(Ranges),
    Hops(usize),
}

/// Finds a request's client.
#[derive(Debug)]
pub(crate) struct Resolver {
    trust: Trust,
    header: ForwardedHeader,
    /// Set once the log has warned of an untrusted proxy, or if `trusted_proxies` was given.
    warned: AtomicBool,
}

impl Resolver {
    pub(crate) fn new(
        proxies: Option<&TrustedProxies>,
        header: Option<&str>,
    ) -> Result<Self, Error> {
        let name = header.unwrap_or(FORWARDED_HEADER).trim();
        let header = HeaderName::try_from(name).map_err(|_| {
            Error::setting("forwarded_header", format_args!("{name:?} is not a header name"))
        })?;
        let trust = match proxies {
            None | Some(TrustedProxies::Hops(0)) => Trust::Nobody,
            Some(TrustedProxies::Hops(hops)) => Trust::Hops(*hops),
            Some(TrustedProxies::Ranges(texts)) => Trust::Ranges(
                Ranges::parse(texts)
                    .map_err(|problem| Error::setting("trusted_proxies", problem))?,
            ),
        };
        Ok(Self { trust, header: ForwardedHeader::new(header), warned: proxies.is_some().into() })
    }

    /// Goes left from the peer for as long as each hop is trusted to name the one before it.
    #[inline(always)]
    pub(crate) fn client(&self, headers: &HeaderMap, extensions: &Extensions) -> Option<Network> {
        let peer = || peer(extensions).map(Network::of_socket);
        match &self.trust {
            Trust::Nobody => {
                let peer = peer()?;
                if !self.warned.load(Relaxed) {
                    self.warn_if_proxied(peer, headers);
                }
                Some(peer)
            }
            Trust::Ranges(ranges) => {
                let peer = peer()?;
                if !ranges.contains(peer) {
                    return Some(peer);
                }
                self.header.walk(headers, |hop| ranges.contains(hop)).or(Some(peer))
            }
            &Trust::Hops(mut left) => {
                let client = self.header.walk(headers, |_| {
                    left -= 1;
                    left > 0
                });
                // Requests with no readable hop and no peer all share one address.
                client.or_else(peer).or(Some(Network::new(Ipv4Addr::UNSPECIFIED.into())))
            }
        }
    }

    fn warn_if_proxied(&self, peer: Network, headers: &HeaderMap) {
        if is_private(peer) && self.header.is_in(headers) && !self.warned.swap(true, Relaxed) {
            tracing::warn!(
                header = self.header.name.as_str(),
                "a private peer sent a forwarding header but no proxy is trusted, so all clients behind it \
                 share one limit; set `trusted_proxies` to the proxy's range or to the number of hops"
            );
        }
    }
}

/// `0x191` is the first ten bits of 100.64.0.0/10, which clouds use as a private range.
fn is_private(peer: Network) -> bool {
    match peer.ipv4().map(Ipv4Addr::from_bits) {
        Some(v4) => {
            v4.is_private() || v4.is_loopback() || v4.is_link_local() || v4.to_bits() >> 22 == 0x191
        }
        None => {
            let v6 = Ipv6Addr::from_bits(peer.ipv6());
            v6.is_loopback() || v6.is_unique_local() || v6.is_unicast_link_local()
        }
    }
}

/// The socket's peer, wherever this kind of server leaves it.
#[inline(always)]
fn peer(extensions: &Extensions) -> Option<&SocketAddr> {
    #[cfg(feature = "axum")]
    use axum::extract::{ConnectInfo, connect_info::MockConnectInfo};
    #[cfg(feature = "tonic")]
    use tonic::transport::server::{Connected, TcpConnectInfo};
    // Tonic exports this type only along with a TLS provider, which is the user's to choose.
    #[cfg(feature = "tonic")]
    type TlsConnectInfo =
        <tokio_rustls::server::TlsStream<tokio::net::TcpStream> as Connected>::ConnectInfo;

    let peer = None;
    #[cfg(feature = "axum")]
    let peer = peer.or_else(|| extensions.get().map(|ConnectInfo(peer)| peer));
    #[cfg(feature = "tonic")]
    let peer = peer
        .or_else(|| extensions.get::<TcpConnectInfo>()?.remote_addr.as_ref())
        .or_else(|| extensions.get::<TlsConnectInfo>()?.get_ref().remote_addr.as_ref());
    #[cfg(feature = "axum")]
    let peer = peer.or_else(|| extensions.get().map(|MockConnectInfo(peer)| peer));
    peer.or_else(|| extensions.get())
}
