//! Whether one script call may name keys that have different hash tags.
//!
//! One server allows it, and a batch is then one call. A single endpoint may also hide several servers. Some
//! such endpoints answer `CROSSSLOT`. Others, like twemproxy, send the script to the server of its first key,
//! where the other keys would start afresh. So a new store asks a few scripts whether they see a key that it
//! has just written.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use redis::{Pipeline, Value};

use super::errors;
use crate::store::queue::Fault;

/// With two servers behind a proxy, all of these meet the same one in 1 of 65,536 set-ups.
const TRIES: usize = 16;

const UNKNOWN: u8 = 0;
const SHARDED: u8 = 1;
const WHOLE: u8 = 2;

/// Numbers to make key names from that are unlike each other, since similar names may hash alike.
fn scattered_words() -> impl Iterator<Item = u64> {
    (1_u64..).map(|n| n.wrapping_mul(0x9E37_79B9_7F4A_7C15))
}

#[derive(Debug)]
pub(super) struct Sharding(AtomicU8);

impl Sharding {
    pub(super) fn new(is_cluster: bool) -> Self {
        Self(AtomicU8::new(if is_cluster { SHARDED } else { UNKNOWN }))
    }

    pub(super) fn is_known(&self) -> bool {
        self.0.load(Relaxed) != UNKNOWN
    }

    /// Whether each hash tag needs a call of its own. That is right on any server, so it holds until we know.
    #[inline]
    pub(super) fn splits_calls(&self) -> bool {
        self.0.load(Relaxed) != WHOLE
    }

    pub(super) fn set_sharded(&self) {
        self.0.store(SHARDED, Relaxed);
    }

    /// Adds the scripts that look for `written`: first beside keys with other tags, then with its own.
    pub(super) fn add_questions(pipeline: &mut Pipeline, prefix: &str, written: &str) {
        let words = || scattered_words().take(TRIES);
        let other_tags = words().map(|word| format!("{prefix}:{{{word:x}}}"));
        for first in other_tags.chain(words().map(|word| format!("{written}:{word:x}"))) {
            pipeline
                .cmd("EVAL")
                .arg("return redis.call('EXISTS', KEYS[2])")
                .arg(2)
                .arg(first)
                .arg(written);
        }
    }

    /// Learns from the replies to `add_questions`.
    pub(super) fn learn(&self, replies: Vec<Value>) -> Result<(), Fault> {
        let mut found = Vec::new();
        for reply in replies {
            let refused =
                matches!(&reply, Value::ServerError(error) if errors::mentions(error, "CROSSSLOT"));
            found.push(!refused && errors::parse(reply)?);
        }
        let (other_tags, own_tag) = found.split_at(found.len() / 2);
        if own_tag.contains(&false) {
            return Err(Fault::Reply(
                "the proxy spreads keys with one hash tag over several servers; make it hash only what is \
                 between braces (in twemproxy, hash_tag: \"{}\")"
                    .into(),
            ));
        }
        self.0.store(if other_tags.contains(&false) { SHARDED } else { WHOLE }, Relaxed);
        Ok(())
    }
}
