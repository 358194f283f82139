//! The names of our keys in Redis: `prefix:{client}:rule:v1<algorithm><key form>`.
//!
//! This is a stored format. `docs/internals/stored-formats.md` describes it, and a change needs a new version.

use std::{io::Write, sync::LazyLock};

use crate::{
    algorithm::{Action, Kind, Operation},
    store::{
        charge::{Charge, Receipt},
        namespace::{Name, Namespace, letter},
    },
};

pub(crate) const SLOTS: usize = 16_384;
const VERSION: &str = "v1";
/// A longer key is listed without its text when it is blocked.
const MAX_TEXT: usize = 512;

/// The hash slot of the keys that have this hash tag.
pub(crate) fn slot_of(tag: &[u8]) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(tag) % SLOTS as u16
}

/// The first hash tag of the form `s<number>` whose slot is `wanted`.
pub(crate) fn tag_where(wanted: impl Fn(usize) -> bool) -> Option<String> {
    (0..1_000_000).map(|n| format!("s{n}")).find(|tag| wanted(slot_of(tag.as_bytes()).into()))
}

/// Shard `i` lies in the `i`-th 256th of the slots, in bit-reversed order, so that any number of
/// shards is spread evenly over a cluster's nodes.
static SHARD_TAGS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let tag = |shard: u8| tag_where(|slot| slot / 64 == usize::from(shard.reverse_bits()));
    (0..=u8::MAX).filter_map(tag).collect()
});

fn write_tag(name: &mut Name, charge: &Charge) {
    match charge.shard() {
        Some(shard) => name.extend_from_slice(SHARD_TAGS[usize::from(shard)].as_bytes()),
        None => Namespace::write_client(name, charge.key()),
    }
}

/// The hash tag of the keys that `charge` is for.
pub(crate) fn tag(charge: &Charge) -> Name {
    let mut tag = Name::new();
    write_tag(&mut tag, charge);
    tag
}

/// The hash slot of the keys that `charge` is for.
pub(crate) fn slot(charge: &Charge) -> u16 {
    slot_of(&tag(charge))
}

/// Writes the key that `charge` is for.
pub(crate) fn write_name(name: &mut Name, prefix: &str, charge: &Charge) {
    name.extend_from_slice(prefix.as_bytes());
    name.extend(*b":{");
    write_tag(name, charge);
    name.push(b'}');
    if charge.shard().is_some() {
        name.push(b':');
        Namespace::write_client(name, charge.key());
    }
    name.extend_from_slice(charge.namespace().suffix().as_bytes());
}

/// The client in what lies between a name's `{` and its rule. Every shard of a key has its block, so only the
/// first shard's name gives one.
pub(super) fn client_to_list(inner: &[u8]) -> Option<&[u8]> {
    let (tag, rest) = inner.split_at(inner.iter().position(|&byte| byte == b'}')?);
    match rest.strip_prefix(b"}:") {
        Some(client) => (tag == SHARD_TAGS[0].as_bytes()).then_some(client),
        None => (rest == b"}").then_some(tag),
    }
}

/// The name of the key that holds the rarer parts of the state at `name`.
pub(super) fn companion(name: &[u8]) -> Name {
    let mut companion = Name::from_slice(name);
    companion.extend(*b":x");
    companion
}

/// Whether `operation` may read or write its key's companion.
pub(super) fn needs_companion(operation: &Operation) -> bool {
    match operation.action {
        Action::Merge
        | Action::Reset(_)
        | Action::Block(..)
        | Action::Unblock(_)
        | Action::Notify(_)
        | Action::Grant => true,
        _ => operation.params.block_for > 0 || operation.params.counts_responses,
    }
}

/// The key's text, if `charge` may block it and its rule lets the store show it.
pub(super) fn text_beside_block(charge: &Charge) -> Option<&[u8]> {
    let may_block = || match charge.operation().action {
        Action::Take | Action::Probe => charge.operation().params.block_for > 0,
        Action::Block(..) => true,
        Action::Merge => charge.known().iter().any(|known| known.snapshot.blocked_for > 0),
        _ => false,
    };
    let text = if charge.reveals_key() && may_block() { charge.key().text() } else { None };
    text.filter(|text| text.len() <= MAX_TEXT)
}

/// The name that the key at `name` has under another algorithm.
pub(super) fn under(name: &[u8], kind: Kind) -> Name {
    let mut other = Name::from_slice(name);
    // The algorithm's letter comes before the four bytes of the key form.
    other[name.len() - 5] = letter(kind);
    other
}

/// The name of the key that holds the number of one node's last settlement on the key at `name`.
pub(super) fn receipt(name: &[u8], receipt: Receipt) -> Name {
    let mut key = Name::from_slice(name);
    // Writing to memory cannot fail.
    _ = write!(key, ":r{:016x}", receipt.sender);
    key
}

/// A key that a node writes and deletes, to see that a server takes writes.
pub(crate) fn probe(prefix: &str, tag: &str, node: &str) -> String {
    format!("{prefix}:{{{tag}}}:{VERSION}probe:{node}")
}

/// The set of nodes that send heartbeats. Each server of a cluster has its own, under a tag that it serves.
pub(crate) fn nodes(prefix: &str, tag: &str) -> String {
    format!("{prefix}:{{{tag}}}:{VERSION}nodes")
}
