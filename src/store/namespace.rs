//! What tells one rule's keys from another's in a store, and how keys are named there.
//!
//! The names are a stored format. `docs/internals/stored-formats.md` describes it, and a change needs a new version.

use std::{
    io::Write,
    net::IpAddr,
    sync::{Arc, OnceLock},
};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use ipnet::IpNet;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use sha2::{Digest, Sha256};
use smallvec::SmallVec;

use crate::{
    algorithm::Kind,
    key::{Form, Key, Keying, Network},
};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// A key's name in a store, or a part of it.
pub(crate) type Name = SmallVec<[u8; 64]>;

/// The algorithms between which a long quota's usage carries over.
pub(crate) const COUNTING: [Kind; 5] =
    [Kind::Token, Kind::Leaky, Kind::Fixed, Kind::Sliding, Kind::Log];

/// The algorithm's letter in a key's name.
pub(crate) fn letter(kind: Kind) -> u8 {
    match kind {
        Kind::Token => b't',
        Kind::Leaky => b'l',
        Kind::Fixed => b'f',
        Kind::Sliding => b's',
        Kind::Log => b'g',
        Kind::Slots | Kind::Breaker => b'i',
    }
}

/// What a rule's state belongs to.
#[derive(Debug)]
pub(crate) struct Namespace {
    pub rule: Arc<str>,
    pub kind: Kind,
    /// How the rule's key is written in a rules file.
    pub keyed_by: String,
    suffix: OnceLock<String>,
}

impl Namespace {
    pub(crate) fn new(rule: &str, kind: Kind, keyed_by: &str) -> Self {
        Self { rule: rule.into(), kind, keyed_by: keyed_by.into(), suffix: OnceLock::new() }
    }

    pub(crate) fn identity(&self) -> (Arc<str>, Kind, String) {
        (self.rule.clone(), self.kind, self.keyed_by.clone())
    }

    /// How the names of this rule's keys end: `:rule:v1<algorithm><key form>`. The last two have 1 and 4 bytes.
    pub(crate) fn suffix(&self) -> &str {
        self.suffix.get_or_init(|| {
            let algorithm = char::from(letter(self.kind));
            let form = URL_SAFE_NO_PAD.encode(&Sha256::digest(&self.keyed_by)[..3]);
            format!(":{}:v1{algorithm}{form}", utf8_percent_encode(&self.rule, ESCAPED))
        })
    }

    /// Appends a client's part of a name: an address, `@` and the address of a request that had no key,
    /// `global`, or `#` and a digest of a text, which may be a secret.
    pub(crate) fn write_client(name: &mut Name, key: &Key) {
        // Writing to memory cannot fail.
        let _ = match &key.0 {
            Form::Address(network) => return network.write(name),
            Form::Global => write!(name, "{key}"),
            Form::Keyless(_) => write!(name, "@{key}"),
            Form::Text(text) => {
                let mut digest = [b'#'; 21];
                let _ = URL_SAFE_NO_PAD.encode_slice(text.digest(), &mut digest[1..]);
                name.write_all(&digest)
            }
        };
    }

    /// The same as [`read_client`](Self::read_client), but a digest gives a key too.
    pub(crate) fn read_client_or_digest(client: &[u8]) -> Option<Key> {
        match client.strip_prefix(b"#") {
            Some(digest) => Key::of_digest(&URL_SAFE_NO_PAD.decode(digest).ok()?),
            None => Self::read_client(client),
        }
    }

    /// The key that [`write_client`](Self::write_client) wrote, unless that was a digest.
    pub(crate) fn read_client(client: &[u8]) -> Option<Key> {
        let client = str::from_utf8(client).ok()?;
        if client == "global" {
            return Some(Key::GLOBAL);
        }
        let address = client.strip_prefix('@').unwrap_or(client);
        let range = address.parse().or_else(|_| address.parse::<IpAddr>().map(IpNet::from)).ok()?;
        let prefix = range.prefix_len();
        let keying = Keying { ipv4_prefix: prefix, ipv6_prefix: prefix, ..Keying::any() };
        let network = keying.group(Network::new(range.addr()));
        Some(Key(if address == client { Form::Address(network) } else { Form::Keyless(network) }))
    }
}
