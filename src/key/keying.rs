//! The shape of a limit's keys, and how a key that an operator gives becomes the one that requests get.

use std::{net::IpAddr, sync::Arc};

use ipnet::IpNet;
use smallvec::{SmallVec, smallvec};

use super::{
    network::{IPV4_PREFIX, IPV6_PREFIX, Network},
    normal,
    value::{Form, Key},
};

/// A list whose parts can each be read in two ways yields at most this many keys.
const MAX_READINGS: usize = 16;

/// The keys that one given key can mean, the literal reading first.
type Readings = SmallVec<[Key; 2]>;

/// What requests yield for one part of a key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Part {
    Ip,
    Global,
    Method,
    Host,
    Path,
    /// Text that is taken as it is sent.
    Text,
    /// Text that a handler may read as a whole number.
    FormValue,
    /// Whatever the user's code returns.
    Any,
}

/// What a limit knows of the keys that it is given.
#[derive(Debug, Clone)]
pub(crate) struct Keying {
    /// The key as a rules file writes it.
    pub form: String,
    /// Whether no part of the key names a client.
    pub wide: bool,
    pub ipv4_prefix: u8,
    pub ipv6_prefix: u8,
    pub parts: Arc<[Part]>,
    /// Whether a request that lacks a part is counted under its address.
    pub falls_back_to_ip: bool,
    pub ignore_case: bool,
}

/// Why a key can never be that of a request. No message shows a text key, which may be a secret.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub(crate) enum NoClient {
    #[error("{0} is a range of several clients; give one address")]
    Range(IpNet),
    #[error("the rule counts by address, so give one, such as \"203.0.113.7\"")]
    NotAnAddress,
    #[error("the rule has one key for all, so give `Key::GLOBAL` or \"global\"")]
    NotGlobal,
    #[error("the rule counts each client apart, so give that client's key")]
    NotAClient,
    #[error("the rule's key is the list `{0}`, so give a tuple, or its parts with `|` between")]
    NotAList(String),
}

impl NoClient {
    pub(crate) fn is_range(&self) -> bool {
        matches!(self, Self::Range(_))
    }
}

impl Keying {
    /// Keys that the caller chooses.
    pub(crate) fn any() -> Self {
        Self {
            form: String::new(),
            wide: false,
            ipv4_prefix: IPV4_PREFIX,
            ipv6_prefix: IPV6_PREFIX,
            parts: [Part::Any].into(),
            falls_back_to_ip: false,
            ignore_case: false,
        }
    }

    /// The group that this limit counts an address under.
    #[inline(always)]
    pub(crate) fn group(&self, network: Network) -> Network {
        network.grouped(self.ipv4_prefix, self.ipv6_prefix)
    }

    /// Groups the key if it is an address.
    #[inline(always)]
    pub(crate) fn grouped(&self, mut key: Key) -> Key {
        if let Form::Address(network) = &mut key.0 {
            *network = self.group(*network);
        }
        key
    }

    /// The one spelling that this limit counts a part's text under.
    pub(crate) fn respelled(&self, part: Part, mut key: Key) -> Key {
        if self.ignore_case
            && let Some(text) = key.text()
        {
            let folded = normal::caseless(text);
            if folded != text {
                key = folded[..].into();
            }
        }
        let number = || str::from_utf8(key.text()?).ok()?.parse::<i128>().ok();
        match (part == Part::FormValue).then(number).flatten() {
            Some(number) => itoa::Buffer::new().format(number).into(),
            None => key,
        }
    }

    /// The key of the requests that `given` names when it is read literally. So text never names an
    /// anonymous client, and a caller may pass on what a client has sent.
    #[inline(always)]
    pub(crate) fn key_for(&self, given: Key) -> Result<Key, NoClient> {
        match (&*self.parts, &given.0) {
            ([Part::Any], Form::Global | Form::Text(_)) if !self.ignore_case => Ok(given),
            ([Part::Any | Part::Ip], Form::Address(_)) => Ok(self.grouped(given)),
            _ => self.keys_for(given).map(|mut keys| keys.swap_remove(0)),
        }
    }

    /// Every key that `given` can name, the literal reading first. Where requests without a key are
    /// counted by address, an address names such a client, and may also be somebody's key.
    pub(crate) fn keys_for(&self, given: Key) -> Result<Readings, NoClient> {
        if let [part] = *self.parts {
            return self.readings(part, given);
        }
        let pieces = given.split().filter(|pieces| pieces.len() == self.parts.len());
        let pieces = pieces.ok_or_else(|| NoClient::NotAList(self.form.clone()))?;
        let mut lists = vec![Vec::new()];
        for (&part, (piece, keyless)) in self.parts.iter().zip(pieces) {
            let piece = match keyless {
                true => Key(Form::Keyless(self.address(&piece)?)),
                false => piece,
            };
            let readings = self.readings(part, piece)?;
            lists = Key::combine(&lists, &readings).take(MAX_READINGS).collect();
        }
        // An address and its text are written alike in a list.
        let mut keys: Readings = lists.into_iter().map(Key::join).collect();
        keys.dedup();
        Ok(keys)
    }

    /// What `given` can mean as one part of a key. There is at least one reading.
    fn readings(&self, part: Part, given: Key) -> Result<Readings, NoClient> {
        let address = self.address(&given);
        let may_be_missing = self.falls_back_to_ip && !matches!(part, Part::Method | Part::Path);
        let anonymous = address.clone().ok().filter(|_| may_be_missing).map(Form::Keyless).map(Key);
        let text = given.text().and_then(|text| str::from_utf8(text).ok());
        let literal = match (part, &given.0, text) {
            (Part::Ip, ..) => return Ok(smallvec![Key(Form::Address(address?))]),
            (Part::Global, Form::Global, _) | (Part::Global, _, Some("global")) => Key::GLOBAL,
            (Part::Global, ..) => return Err(NoClient::NotGlobal),
            (Part::Any, Form::Keyless(_), _) if !may_be_missing => given,
            (_, Form::Keyless(_), _) => {
                return anonymous.map(|key| smallvec![key]).ok_or(NoClient::NotAClient);
            }
            (Part::Any, ..) => self.grouped(given),
            (_, Form::Global, _) | (.., Some("")) => return Err(NoClient::NotAClient),
            (Part::Method | Part::Path, Form::Address(_), _) => return Err(NoClient::NotAClient),
            (_, Form::Address(network), _) => {
                let as_text = || network.address().to_string().into();
                return Ok(smallvec![anonymous.unwrap_or_else(as_text)]);
            }
            (Part::Method, _, Some(text)) => text.to_ascii_uppercase().into(),
            (Part::Host, _, Some(text)) => Key::from(&*normal::host(text)),
            (Part::Path, _, Some(text)) if !text.starts_with('/') => {
                return Err(NoClient::NotAClient);
            }
            (Part::Path, _, Some(text)) => Key::from(&*normal::path(text)),
            _ => given,
        };
        Ok([self.respelled(part, literal)].into_iter().chain(anonymous).collect())
    }

    /// The group of an address, which may be text, and may be a range that lies within one group.
    fn address(&self, given: &Key) -> Result<Network, NoClient> {
        if let Form::Address(network) | Form::Keyless(network) = given.0 {
            return Ok(self.group(network));
        }
        let text = given.text().and_then(|text| str::from_utf8(text).ok());
        let text = text.ok_or(NoClient::NotAnAddress)?.trim();
        let range = text.parse::<IpNet>().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
        let range = range.map_err(|_| NoClient::NotAnAddress)?;
        let group = self.group(Network::new(range.addr()));
        let host_bits = if group.ipv4().is_some() { 32 } else { 128 } - group.prefix_len();
        match range.max_prefix_len() - range.prefix_len() <= host_bits {
            true => Ok(group),
            false => Err(NoClient::Range(range)),
        }
    }
}
