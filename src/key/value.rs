//! The key that a request is counted under.

use std::{
    borrow::Cow,
    fmt,
    hash::{Hash, Hasher},
    io::Write,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use smallvec::SmallVec;

use super::{
    network::Network,
    text::{Bytes, Text},
};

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
        let mut addresses = Vec::new();
        let mut joiner = Joiner::default();
        for (position, part) in parts.into_iter().enumerate() {
            match part.0 {
                Form::Address(network) if network.ipv4().is_none() => {
                    addresses.push((position, network))
                }
                _ => {}
            }
            joiner.push(&part);
        }
        match joiner.finish() {
            Self(Form::Text(Text::Plain(bytes))) if !addresses.is_empty() => {
                Self(Form::Text(Text::WithAddresses(Box::new((bytes, addresses)))))
            }
            key => key,
        }
    }

    /// Each of `lists`, continued by each of `parts`.
    pub(crate) fn combine(lists: &[Vec<Key>], parts: &[Key]) -> impl Iterator<Item = Vec<Key>> {
        lists.iter().flat_map(move |list| parts.chunks(1).map(move |part| [list, part].concat()))
    }

    /// The parts that [`join`](Self::join) made this key from. An IPv4 address comes back as text, and
    /// so does a request's address in place of a missing key, with a `true` beside it.
    pub(super) fn split(&self) -> Option<Vec<(Key, bool)>> {
        let Form::Text(text) = &self.0 else { return None };
        let mut bytes = text.bytes()?.iter();
        let (mut parts, mut part, mut marker) = (Vec::new(), Bytes::new(), None);
        loop {
            match bytes.next() {
                Some(b'\\') => match *bytes.next()? {
                    byte @ (b'*' | b'@') if part.is_empty() => marker = Some(byte),
                    byte => part.push(byte),
                },
                end @ (None | Some(b'|')) => {
                    let key = match (text.address_at(parts.len()), marker) {
                        (Some(network), _) => Self(Form::Address(network)),
                        (None, Some(b'*')) => Self::GLOBAL,
                        (None, _) => part[..].into(),
                    };
                    parts.push((key, marker.take() == Some(b'@')));
                    part.clear();
                    if end.is_none() {
                        return Some(parts);
                    }
                }
                Some(&byte) => part.push(byte),
            }
        }
    }

    /// Whether this key is a client's address, and so may appear in logs.
    pub fn is_address(&self) -> bool {
        matches!(self.0, Form::Address(_) | Form::Keyless(_))
    }

    /// Whether only the digest is left of its text.
    pub(crate) fn is_digest(&self) -> bool {
        matches!(self.0, Form::Text(Text::Digest(_)))
    }

    /// The key whose text has this digest.
    pub(crate) fn of_digest(digest: &[u8]) -> Option<Self> {
        Some(Self(Form::Text(Text::Digest(digest.try_into().ok()?))))
    }

    /// The bytes of a text key.
    #[inline]
    pub(crate) fn text(&self) -> Option<&[u8]> {
        if let Form::Text(text) = &self.0 { text.bytes() } else { None }
    }

    /// The bytes of a text key, or what `Display` shows of any other.
    pub(crate) fn to_bytes(&self) -> Cow<'_, [u8]> {
        self.text().map_or_else(|| self.to_string().into_bytes().into(), Cow::from)
    }

    /// This key with at most `length` bytes of its text.
    pub(crate) fn cut(&self, length: usize) -> Self {
        self.text().map_or_else(|| self.clone(), |text| text[..text.len().min(length)].into())
    }

    /// An equal key of bounded size, for a node to remember: a text of over `longest` bytes becomes its digest. It
    /// has the same hash only if `longest` is at least [`LONG`](super::LONG).
    pub(crate) fn compact(&self, longest: usize) -> Self {
        match &self.0 {
            Form::Text(text) if text.bytes().is_some_and(|bytes| bytes.len() > longest) => {
                Self(Form::Text(Text::Digest(text.digest())))
            }
            _ => self.clone(),
        }
    }

    /// The key in few bytes, from which [`unpack`](Self::unpack) makes an equal one.
    pub(crate) fn pack(&self) -> SmallVec<[u8; 24]> {
        let tagged = |tag: u8, bytes: &[u8]| [tag].iter().chain(bytes).copied().collect();
        match &self.0 {
            Form::Global => tagged(0, &[]),
            Form::Address(network) => tagged(1, &network.pack()),
            Form::Keyless(network) => tagged(2, &network.pack()),
            Form::Text(Text::Digest(digest)) => tagged(3, digest),
            Form::Text(text) => tagged(4, text.bytes().unwrap_or_default()),
        }
    }

    pub(crate) fn unpack(packed: &[u8]) -> Option<Self> {
        Some(match packed.split_first()? {
            (0, _) => Self::GLOBAL,
            (1, network) => Self(Form::Address(Network::unpack(network)?)),
            (2, network) => Self(Form::Keyless(Network::unpack(network)?)),
            (3, digest) => Self::of_digest(digest)?,
            (_, text) => text.into(),
        })
    }
}

/// Builds the key of a list, part by part.
#[derive(Default)]
pub(crate) struct Joiner(Bytes);

impl Joiner {
    pub(crate) fn push(&mut self, part: &Key) {
        let text = &mut self.0;
        match &part.0 {
            Form::Global => text.extend_from_slice(b"\\*"),
            Form::Address(network) => network.write(text),
            Form::Keyless(network) => _ = write!(text, "\\@{network}"),
            Form::Text(_) => {
                for piece in part.to_bytes().split_inclusive(|byte| matches!(byte, b'|' | b'\\')) {
                    match piece {
                        [start @ .., last @ (b'|' | b'\\')] => {
                            text.extend_from_slice(start);
                            text.extend_from_slice(&[b'\\', *last]);
                        }
                        _ => text.extend_from_slice(piece),
                    }
                }
            }
        }
        text.push(b'|');
    }

    pub(crate) fn finish(mut self) -> Key {
        self.0.pop();
        Key(Form::Text(Text::Plain(self.0)))
    }
}

impl Hash for Key {
    #[inline(always)]
    fn hash<H: Hasher>(&self, state: &mut H) {
        match &self.0 {
            Form::Global => state.write_u8(0),
            Form::Address(network) => state.write_u128(network.bits()),
            Form::Keyless(network) => (1u8, network.bits()).hash(state),
            Form::Text(text) => text.hash(state),
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Form::Global => f.write_str("global"),
            Form::Address(network) | Form::Keyless(network) => network.fmt(f),
            Form::Text(text) => match text.bytes() {
                Some(bytes) => String::from_utf8_lossy(bytes).fmt(f),
                None => text.digest().iter().try_for_each(|byte| write!(f, "{byte:02x}")),
            },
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
    &[u8] => |bytes| Self(Form::Text(Text::Plain(Bytes::from_slice(bytes))));
    &str, &String, String => |text| text.as_bytes().into();
    u16, u32, u64, u128, usize, i32, i64 => |number| itoa::Buffer::new().format(number).into();
    IpAddr => |ip| Self(Form::Address(Network::new(ip)));
    Ipv4Addr, Ipv6Addr => |ip| IpAddr::from(ip).into();
    SocketAddr => |socket| Self(Form::Address(Network::of_socket(&socket)));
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
