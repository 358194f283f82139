//! The keys and values that a back end holds, and the time that they go by.
//!
//! This is a stored format. `docs/internals/stored-formats.md` describes it, and a change needs a new version.

use std::{
    io::Write,
    time::{Duration, SystemTime},
};

use crate::{
    algorithm::{Kind, State},
    clock::{ManualClock, since_epoch},
    store::{
        answer::StoreError,
        charge::{Charge, Receipt},
        namespace::{Name, Namespace, letter},
    },
};

/// The first byte of a value.
const FORMAT: u8 = 1;
const FOREVER: Duration = Duration::from_secs(100 * 365 * 86_400);
/// Real time says nothing of when a key on a manual clock is idle, so it is kept this much longer.
const MANUAL_CLOCK_SPARE: Duration = Duration::from_secs(3_600);

#[derive(Debug, Clone)]
pub(super) struct Layout {
    pub prefix: String,
    pub clock: Option<ManualClock>,
}

impl Layout {
    /// `prefix:rule:v1<algorithm><key form>:client`, and `*shard` for a rule with `shards`.
    pub(super) fn key(&self, charge: &Charge) -> String {
        let mut client = Name::new();
        Namespace::write_client(&mut client, charge.key());
        if let Some(shard) = charge.shard() {
            _ = write!(client, "*{shard}");
        }
        [&self.prefix, charge.namespace().suffix(), ":", &String::from_utf8_lossy(&client)].concat()
    }

    /// What all of one rule's keys start with.
    pub(super) fn rule_prefix(&self, namespace: &Namespace) -> String {
        [&self.prefix, namespace.suffix(), ":"].concat()
    }

    /// The key of `charge` under another algorithm.
    pub(super) fn key_under(&self, charge: &Charge, kind: Kind) -> String {
        // The algorithm's letter comes before the four bytes of the key form.
        let (mut key, at) =
            (self.key(charge), self.prefix.len() + charge.namespace().suffix().len() - 5);
        key.replace_range(at..=at, char::from(letter(kind)).encode_utf8(&mut [0]));
        key
    }

    /// `prefix:v1receipt:sender:client`, which holds the number of that sender's last settlement on the key.
    pub(super) fn receipt_key(&self, charge: &Charge, receipt: Receipt) -> String {
        let client = &self.key(charge)[self.prefix.len() + charge.namespace().suffix().len()..];
        format!("{}:v1receipt:{:016x}{client}", self.prefix, receipt.sender)
    }

    pub(super) fn nodes_key(&self, group: usize) -> String {
        format!("{}:v1nodes{group}", self.prefix)
    }

    /// The time that the algorithms count by, given the back end's.
    pub(super) fn now(&self, backend_time: SystemTime) -> u64 {
        since_epoch(self.clock.as_ref().map_or(backend_time, ManualClock::now))
    }

    pub(super) fn ttl(&self, idle_at: u64, now: u64) -> Duration {
        let spare = if self.clock.is_some() { MANUAL_CLOCK_SPARE } else { Duration::ZERO };
        (Duration::from_nanos(idle_at.saturating_sub(now)) + spare).min(FOREVER)
    }
}

/// A key's value: `FORMAT`, the length of `text` in one byte, `text`, and the state.
pub(super) struct Stored {
    /// The start of the key's text, while the key is blocked under a rule that may reveal it.
    pub text: Vec<u8>,
    pub state: State,
}

impl Stored {
    /// What `value` holds, or a new key's state if there is none.
    pub(super) fn decode(kind: Kind, value: Option<&[u8]>) -> Result<Self, StoreError> {
        let Some(value) = value else {
            return Ok(Self { text: Vec::new(), state: State::shared(kind) });
        };
        let [FORMAT, length, rest @ ..] = value else { return Err(StoreError::ForeignValue) };
        let (text, state) =
            rest.split_at_checked((*length).into()).ok_or(StoreError::ForeignValue)?;
        let state = State::decode(kind, state).map_err(|_| StoreError::ForeignValue)?;
        Ok(Self { text: text.into(), state })
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        [&[FORMAT, self.text.len() as u8][..], &self.text, &self.state.encode()].concat()
    }

    /// Keeps the key's text only while it is needed to list the key as blocked.
    pub(super) fn name_if_blocked(&mut self, charge: &Charge, blocked: bool) {
        if !blocked {
            self.text.clear();
        } else if let Some(text) = charge.key().text().filter(|_| charge.reveals_key()) {
            self.text = text[..text.len().min(u8::MAX.into())].into();
        }
    }
}
