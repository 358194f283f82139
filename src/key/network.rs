//! A client's address as a key.

use std::{
    fmt,
    io::Write,
    net::{IpAddr, Ipv6Addr, SocketAddr},
};

use smallvec::SmallVec;

/// The prefix that IPv6 addresses are grouped by: what a provider hands to one customer.
pub(crate) const IPV6_PREFIX: u8 = 56;

/// An address and the prefix that it is grouped by. The host bits are kept so that a rule can group
/// the address by a prefix of its own; equality ignores them.
#[derive(Clone, Copy)]
pub(crate) struct Network {
    /// The address as IPv6, with IPv4 mapped. Whole words are far cheaper to move than an `IpAddr`.
    high: u64,
    low: u64,
    prefix: u64,
}

impl Network {
    #[inline(always)]
    pub(crate) fn new(address: IpAddr, prefix: u8) -> Self {
        match address {
            IpAddr::V4(v4) => Self::v4(v4.to_bits()),
            IpAddr::V6(v6) => Self::v6(v6.to_bits(), prefix),
        }
    }

    #[inline(always)]
    pub(crate) fn of_socket(socket: &SocketAddr, prefix: u8) -> Self {
        match socket {
            SocketAddr::V4(v4) => Self::v4(v4.ip().to_bits()),
            SocketAddr::V6(v6) => Self::v6(v6.ip().to_bits(), prefix),
        }
    }

    #[inline(always)]
    fn v4(bits: u32) -> Self {
        Self { high: 0, low: 0xffff << 32 | u64::from(bits), prefix: 128 }
    }

    /// IPv4 is taken out of a mapped (`::ffff:0:0/96`) or NAT64 (`64:ff9b::/96`) address.
    #[inline(always)]
    fn v6(bits: u128, prefix: u8) -> Self {
        match bits >> 32 {
            0xffff | 0x0064_ff9b_0000_0000_0000_0000 => Self::v4(bits as u32),
            _ => Self { high: (bits >> 64) as u64, low: bits as u64, prefix: prefix.into() },
        }
    }

    /// The same address, grouped by another prefix.
    #[inline(always)]
    pub(super) fn regrouped(self, prefix: u8) -> Self {
        Self::v6(self.host(), prefix)
    }

    #[inline(always)]
    fn host(self) -> u128 {
        u128::from(self.high) << 64 | u128::from(self.low)
    }

    #[inline(always)]
    pub(super) fn bits(self) -> u128 {
        self.host() & u128::MAX << (128 - self.prefix)
    }

    /// Appends what `Display` shows, without its machinery for the usual IPv4.
    pub(crate) fn write<const N: usize>(self, text: &mut SmallVec<[u8; N]>) {
        let IpAddr::V4(address) = self.address() else { return drop(write!(text, "{self}")) };
        let (mut dotted, mut length) = ([0; 16], 0);
        for octet in address.octets() {
            let digits = [b'0' + octet / 100, b'0' + octet / 10 % 10, b'0' + octet % 10, b'.'];
            let zeros = usize::from(octet < 100) + usize::from(octet < 10);
            let word = u32::from_le_bytes(digits) >> (8 * zeros);
            dotted[length..length + 4].copy_from_slice(&word.to_le_bytes());
            length += 4 - zeros;
        }
        text.extend_from_slice(&dotted[..length - 1]);
    }

    /// The address before grouping.
    #[inline]
    pub(crate) fn address(self) -> IpAddr {
        Ipv6Addr::from_bits(self.host()).to_canonical()
    }
}

impl PartialEq for Network {
    fn eq(&self, other: &Self) -> bool {
        self.bits() == other.bits()
    }
}

impl Eq for Network {}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address() {
            IpAddr::V4(address) => address.fmt(f),
            IpAddr::V6(_) => write!(f, "{}/{}", Ipv6Addr::from_bits(self.bits()), self.prefix),
        }
    }
}

/// The address, or the IPv4 address that is wrapped in it.
#[inline]
pub(crate) fn unwrap_ipv4(address: IpAddr) -> IpAddr {
    Network::new(address, 128).address()
}
