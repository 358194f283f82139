//! The text of a key, or the digest that stands for a long one.

use std::hash::{Hash, Hasher};

use sha2::{Digest, Sha256};
use smallvec::SmallVec;

use super::network::Network;

/// A text longer than this is compared and hashed by its digest, so that the digest can replace it.
pub(crate) const LONG: usize = 128;

/// The start of a text's SHA-256 digest, which is its name in a store.
type TextDigest = [u8; 15];

/// The usual API key fits without an allocation.
pub(super) type Bytes = SmallVec<[u8; 64]>;

#[derive(Clone)]
pub(crate) enum Text {
    Plain(Bytes),
    /// Joined parts, some of which are IPv6 addresses. The text shows only their groups, so the full
    /// addresses are kept, each with its position, for a rule that groups by another prefix.
    WithAddresses(Box<(Bytes, Vec<(usize, Network)>)>),
    Digest(TextDigest),
}

impl Text {
    /// The text, unless only its digest is left.
    #[inline(always)]
    pub(crate) fn bytes(&self) -> Option<&[u8]> {
        match self {
            Self::Plain(bytes) => Some(bytes),
            Self::WithAddresses(joined) => Some(&joined.0),
            Self::Digest(_) => None,
        }
    }

    pub(crate) fn digest(&self) -> TextDigest {
        match self {
            Self::Digest(digest) => *digest,
            _ => {
                let whole = Sha256::digest(self.bytes().unwrap_or_default());
                std::array::from_fn(|at| whole[at])
            }
        }
    }

    /// The text, unless it is long.
    #[inline(always)]
    pub(super) fn short(&self) -> Option<&[u8]> {
        self.bytes().filter(|bytes| bytes.len() <= LONG)
    }

    /// The IPv6 address that was joined at `position`.
    pub(super) fn address_at(&self, position: usize) -> Option<Network> {
        let Self::WithAddresses(joined) = self else { return None };
        joined.1.iter().find(|(at, _)| *at == position).map(|(_, network)| *network)
    }
}

impl PartialEq for Text {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        match (self.bytes(), other.bytes()) {
            (Some(ours), Some(theirs)) => ours == theirs,
            _ => self.digest() == other.digest(),
        }
    }
}

impl Eq for Text {}

impl Hash for Text {
    #[inline(always)]
    fn hash<H: Hasher>(&self, state: &mut H) {
        match self.short() {
            Some(bytes) => hash_short(bytes, state),
            None => {
                state.write_u8(3);
                state.write(&self.digest());
            }
        }
    }
}

#[inline(always)]
pub(super) fn hash_short(text: &[u8], state: &mut impl Hasher) {
    state.write_u8(2);
    state.write(text);
}
