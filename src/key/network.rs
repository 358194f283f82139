//! A client's address as a key.

use std::{
    fmt,
    io::Write,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use smallvec::SmallVec;

/// By default each IPv4 address is a client of its own.
pub(crate) const IPV4_PREFIX: u8 = 32;
/// By default IPv6 addresses are grouped by what a provider hands to one customer.
pub(crate) const IPV6_PREFIX: u8 = 56;

/// `64:ff9b:1::/48`. A site chooses where in it a client's IPv4 address lies, so no two of its addresses are grouped.
const LOCAL_NAT64: u64 = 0x0064_ff9b_0001;

/// An address and the prefix that it is grouped by. The host bits are kept so that a rule can group
/// the address by a prefix of its own; equality ignores them.
#[derive(Clone, Copy)]
pub(crate) struct Network {
    /// The address as IPv6, with IPv4 mapped. Whole words are far cheaper to move than an `IpAddr`.
    high: u64,
    low: u64,
    /// Counted over all 128 bits, also for IPv4.
    prefix: u64,
}

impl Network {
    /// The address, grouped by the default prefix.
    #[inline(always)]
    pub(crate) fn new(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(v4) => Self::v4(v4.to_bits()),
            IpAddr::V6(v6) => Self::v6(v6.to_bits()),
        }
    }

    #[inline(always)]
    pub(crate) fn of_socket(socket: &SocketAddr) -> Self {
        match socket {
            SocketAddr::V4(v4) => Self::v4(v4.ip().to_bits()),
            SocketAddr::V6(v6) => Self::v6(v6.ip().to_bits()),
        }
    }

    #[inline(always)]
    pub(crate) fn v4(bits: u32) -> Self {
        Self { high: 0, low: 0xffff << 32 | u64::from(bits), prefix: 128 }
    }

    /// IPv4 is taken out of a mapped (`::ffff:0:0/96`) or NAT64 (`64:ff9b::/96`, `64:ff9b:1::/96`) address.
    #[inline(always)]
    fn v6(bits: u128) -> Self {
        match bits >> 32 {
            0xffff | 0x0064_ff9b_0000_0000_0000_0000 | 0x0064_ff9b_0001_0000_0000_0000 => {
                Self::v4(bits as u32)
            }
            _ => Self { high: (bits >> 64) as u64, low: bits as u64, prefix: 0 }
                .grouped(IPV4_PREFIX, IPV6_PREFIX),
        }
    }

    /// The same address, grouped by the prefix for its family.
    #[inline(always)]
    pub(super) fn grouped(self, ipv4_prefix: u8, ipv6_prefix: u8) -> Self {
        let prefix = match self.ipv4() {
            Some(_) => 96 + ipv4_prefix,
            None if self.high >> 16 == LOCAL_NAT64 => 128,
            None => ipv6_prefix,
        };
        Self { prefix: prefix.into(), ..self }
    }

    /// The bits of the address before grouping, if it is IPv4.
    #[inline(always)]
    pub(crate) fn ipv4(self) -> Option<u32> {
        (self.high == 0 && self.low >> 32 == 0xffff).then_some(self.low as u32)
    }

    /// The bits of the address before grouping, with IPv4 mapped.
    #[inline(always)]
    pub(crate) fn ipv6(self) -> u128 {
        u128::from(self.high) << 64 | u128::from(self.low)
    }

    /// The bits that the addresses of the group share.
    #[inline(always)]
    pub(super) fn bits(self) -> u128 {
        self.ipv6() & u128::MAX << (128 - self.prefix)
    }

    /// The length of the prefix, as the address's own family counts it.
    pub(super) fn prefix_len(self) -> u8 {
        self.prefix as u8 - if self.ipv4().is_some() { 96 } else { 0 }
    }

    /// Appends what `Display` shows. One IPv4 address, the usual key, skips the formatting machinery,
    /// which would take longer than the rest of a Redis key's name.
    pub(crate) fn write<const N: usize>(self, text: &mut SmallVec<[u8; N]>) {
        let (Some(address), 128) = (self.ipv4(), self.prefix) else {
            return drop(write!(text, "{self}"));
        };
        let (mut dotted, mut length) = ([0; 16], 0);
        for octet in address.to_be_bytes() {
            let digits = [b'0' + octet / 100, b'0' + octet / 10 % 10, b'0' + octet % 10, b'.'];
            let zeros = usize::from(octet < 100) + usize::from(octet < 10);
            let word = u32::from_le_bytes(digits) >> (8 * zeros);
            dotted[length..length + 4].copy_from_slice(&word.to_le_bytes());
            length += 4 - zeros;
        }
        text.extend_from_slice(&dotted[..length - 1]);
    }

    /// The prefix, and the address without its leading zeros.
    pub(super) fn pack(self) -> SmallVec<[u8; 17]> {
        let address = self.ipv6().to_be_bytes().into_iter().skip_while(|&byte| byte == 0);
        [self.prefix as u8].into_iter().chain(address).collect()
    }

    pub(super) fn unpack(packed: &[u8]) -> Option<Self> {
        let (&prefix, address) = packed.split_first()?;
        let bits = address.iter().fold(0, |bits, &byte| bits << 8 | u128::from(byte));
        Some(Self { high: (bits >> 64) as u64, low: bits as u64, prefix: prefix.into() })
    }

    /// The address before grouping.
    #[inline]
    pub(crate) fn address(self) -> IpAddr {
        Ipv6Addr::from_bits(self.ipv6()).to_canonical()
    }
}

impl PartialEq for Network {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.bits() == other.bits()
    }
}

impl Eq for Network {}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.ipv4(), self.prefix_len()) {
            (Some(address), 32) => Ipv4Addr::from_bits(address).fmt(f),
            (Some(_), length) => write!(f, "{}/{length}", Ipv4Addr::from_bits(self.bits() as u32)),
            (None, length) => write!(f, "{}/{length}", Ipv6Addr::from_bits(self.bits())),
        }
    }
}

/// The address, or the IPv4 address that is wrapped in it.
#[inline]
pub(crate) fn unwrap_ipv4(address: IpAddr) -> IpAddr {
    Network::new(address).address()
}
