//! Who a request is counted under.

use std::{
    fmt,
    hash::{Hash, Hasher},
    io::Write,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use smallvec::SmallVec;

/// The prefix that IPv6 addresses are grouped by: what a provider hands to one customer.
pub(crate) const IPV6_PREFIX: u8 = 56;

type Text = SmallVec<[u8; 40]>;

/// What requests are counted under: a client's address, a text, or everyone.
///
/// Strings, bytes, integers, addresses and tuples of them convert into a key. A number is the same
/// key as its decimal text. `Debug` hides text, since it may be a secret; `Display` shows it.
///
/// ```
/// use tower_quota::Key;
///
/// assert_eq!(Key::from(42), Key::from("42"));
/// assert_ne!(Key::from(("aa", "b")), Key::from(("a", "ab")));
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Key(pub(crate) Form);

#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Form {
    Global,
    Address(Network),
    /// The address of a request that had no key: never equal to a key that a client can send.
    Keyless(Network),
    Text(Text),
}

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

    #[inline(always)]
    fn host(self) -> u128 {
        u128::from(self.high) << 64 | u128::from(self.low)
    }

    #[inline(always)]
    fn bits(self) -> u128 {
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

impl Key {
    /// The one key that all requests share.
    pub const GLOBAL: Self = Self(Form::Global);

    /// One key from several parts. Its text is the parts with `|` between them, and a `\` before
    /// each `|` or `\` inside a part.
    pub fn join(parts: impl IntoIterator<Item = Key>) -> Self {
        let mut text = Text::new();
        for part in parts {
            match &part.0 {
                Form::Text(bytes) if !bytes.contains(&b'|') && !bytes.contains(&b'\\') => {
                    text.extend_from_slice(bytes)
                }
                Form::Text(bytes) => {
                    for &byte in bytes {
                        if matches!(byte, b'|' | b'\\') {
                            text.push(b'\\');
                        }
                        text.push(byte);
                    }
                }
                Form::Global => text.extend_from_slice(b"\\*"),
                Form::Address(network) => network.write(&mut text),
                Form::Keyless(network) => _ = write!(text, "\\@{network}"),
            }
            text.push(b'|');
        }
        text.pop();
        Self(Form::Text(text))
    }

    /// Whether this key is a client's address, and so may appear in logs.
    pub fn is_address(&self) -> bool {
        matches!(self.0, Form::Address(_) | Form::Keyless(_))
    }

    /// This key with at most `length` bytes of its text.
    pub(crate) fn cut(&self, length: usize) -> Self {
        match &self.0 {
            Form::Text(text) => text[..text.len().min(length)].into(),
            _ => self.clone(),
        }
    }

    /// Makes it the key that a rule which groups IPv6 by `prefix` sees. A rule that is keyed by address also
    /// takes an address or a network as text, which is how an operator has it.
    #[inline(always)]
    pub(crate) fn regroup(&mut self, prefix: u8, by_address: bool) {
        match &mut self.0 {
            Form::Address(network) => *network = Network::v6(network.host(), prefix),
            Form::Text(text) if by_address => {
                let address = str::from_utf8(text)
                    .ok()
                    .and_then(|text| text.split('/').next()?.trim().parse().ok());
                if let Some(address) = address {
                    self.0 = Form::Address(Network::new(address, prefix));
                }
            }
            _ => {}
        }
    }
}

impl Hash for Key {
    #[inline(always)]
    fn hash<H: Hasher>(&self, state: &mut H) {
        match &self.0 {
            Form::Global => state.write_u8(0),
            Form::Address(network) => state.write_u128(network.bits()),
            Form::Keyless(network) => (1u8, network.bits()).hash(state),
            Form::Text(text) => {
                state.write_u8(2);
                state.write(text);
            }
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Form::Global => f.write_str("global"),
            Form::Address(network) | Form::Keyless(network) => network.fmt(f),
            Form::Text(text) => String::from_utf8_lossy(text).fmt(f),
        }
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Form::Text(_) => f.write_str("Key(..)"),
            _ => write!(f, "Key({self})"),
        }
    }
}

macro_rules! key_from {
    ($($($source:ty),+ => |$value:ident| $key:expr;)+) => {$($(
        impl From<$source> for Key {
            #[inline]
            fn from($value: $source) -> Self {
                $key
            }
        }
    )+)+};
}

key_from! {
    &[u8] => |bytes| Self(Form::Text(Text::from_slice(bytes)));
    &str, &String, String => |text| text.as_bytes().into();
    u16, u32, u64, u128, usize, i32, i64 => |number| itoa::Buffer::new().format(number).into();
    IpAddr => |ip| Self(Form::Address(Network::new(ip, IPV6_PREFIX)));
    Ipv4Addr, Ipv6Addr => |ip| IpAddr::from(ip).into();
    SocketAddr => |socket| Self(Form::Address(Network::of_socket(&socket, IPV6_PREFIX)));
    &Key => |key| key.clone();
    () => |_unit| Self::GLOBAL;
}

impl<A: Into<Key>, B: Into<Key>> From<(A, B)> for Key {
    fn from((a, b): (A, B)) -> Self {
        Self::join([a.into(), b.into()])
    }
}

impl<A: Into<Key>, B: Into<Key>, C: Into<Key>> From<(A, B, C)> for Key {
    fn from((a, b, c): (A, B, C)) -> Self {
        Self::join([a.into(), b.into(), c.into()])
    }
}
