//! Who a request is counted under.

mod network;

use std::{
    fmt,
    hash::{Hash, Hasher},
    io::Write,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use smallvec::SmallVec;

pub(crate) use self::network::{IPV6_PREFIX, Network, unwrap_ipv4};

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
            Form::Address(network) => *network = network.regrouped(prefix),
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
