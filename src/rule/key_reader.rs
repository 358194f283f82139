//! Reads a rule's key from a request.

use http::StatusCode;

use super::{
    definition::OnMissingKey,
    reader::{Awaited, Reader},
    rejection::Keyless,
};
use crate::{
    extract::{Extracted, source::Source, view::RequestView},
    key::{Form, Joiner, Key, KeyRef, Keying, Network},
};

/// The most keys that one rule charges a request under.
const MAX_KEYS: usize = 8;

pub(super) struct KeyReader {
    /// One, or the parts of a list.
    pub parts: Box<[Reader]>,
    on_missing_key: OnMissingKey,
    /// Whether a part is a cookie, which a request can have twice.
    pub has_cookie: bool,
    pub keying: Keying,
}

impl KeyReader {
    pub(super) fn new(
        written: &Source,
        parts: Vec<Reader>,
        on_missing_key: OnMissingKey,
        (ipv4_prefix, ipv6_prefix): (u8, u8),
        ignore_case: bool,
    ) -> Self {
        let keying = Keying {
            form: written.to_string(),
            wide: parts.iter().all(|part| part.source.names_no_client()),
            ipv4_prefix,
            ipv6_prefix,
            parts: parts.iter().map(Reader::part).collect(),
            falls_back_to_ip: on_missing_key == OnMissingKey::Ip,
            ignore_case,
        };
        let has_cookie = parts.iter().any(|part| matches!(part.source, Source::Cookie(_)));
        Self { parts: parts.into(), on_missing_key, has_cookie, keying }
    }

    /// A text that two rules share only if they get the same key from every request.
    pub(super) fn identity(&self) -> String {
        let parts: Vec<_> = self.parts.iter().map(Reader::identity).collect();
        let Keying { ipv4_prefix, ipv6_prefix, ignore_case, .. } = self.keying;
        format!("{parts:?} {:?} {ipv4_prefix} {ipv6_prefix} {ignore_case}", self.on_missing_key)
    }

    #[inline(always)]
    pub(super) fn read<'r>(
        &self,
        request: &RequestView<'r>,
        awaited: &Awaited,
        key: &mut KeyRef<'r>,
    ) -> Result<(), Keyless> {
        match &*self.parts {
            [part] => self.read_part(part, request, awaited, key),
            _ => self.list(request, awaited).map(|list| key.set(list)),
        }
    }

    fn list(&self, request: &RequestView<'_>, awaited: &Awaited) -> Result<Key, Keyless> {
        let (mut joiner, mut keys) = (Joiner::default(), 1usize);
        for part in &self.parts {
            joiner.push(&self.part(part, request, awaited)?);
            keys = keys.saturating_mul(1 + self.others(part, request).len());
        }
        if keys > MAX_KEYS {
            let message = "the request repeats too many cookies with different values";
            return Err(Keyless::rejected(StatusCode::BAD_REQUEST, message));
        }
        Ok(joiner.finish())
    }

    pub(super) fn other_combinations(
        &self,
        request: &RequestView<'_>,
        awaited: &Awaited,
    ) -> Vec<Key> {
        if let [only] = &*self.parts {
            return self.others(only, request);
        }
        if self.parts.iter().all(|part| self.others(part, request).is_empty()) {
            return Vec::new();
        }
        let mut lists = vec![Vec::new()];
        for part in &self.parts {
            let Ok(first) = self.part(part, request, awaited) else { return Vec::new() };
            let values = [vec![first], self.others(part, request)].concat();
            lists = Key::combine(&lists, &values).take(MAX_KEYS).collect();
        }
        lists.into_iter().skip(1).map(Key::join).collect()
    }

    /// The values after the first of a part that has several, each spelling once.
    fn others(&self, part: &Reader, request: &RequestView<'_>) -> Vec<Key> {
        let others = part.read_others(request);
        if others.is_empty() || !self.keying.ignore_case {
            return others;
        }
        let (first, mut distinct) = (self.part(part, request, &[]).ok(), Vec::new());
        for key in others.into_iter().map(|key| self.keying.respelled(part.part(), key)) {
            if first.as_ref() != Some(&key) && !distinct.contains(&key) {
                distinct.push(key);
            }
        }
        distinct
    }

    fn part(
        &self,
        part: &Reader,
        request: &RequestView<'_>,
        awaited: &Awaited,
    ) -> Result<Key, Keyless> {
        let mut key = KeyRef::EMPTY;
        self.read_part(part, request, awaited, &mut key).map(|()| key.into_key())
    }

    #[inline(always)]
    fn read_part<'r>(
        &self,
        part: &Reader,
        request: &RequestView<'r>,
        awaited: &Awaited,
        key: &mut KeyRef<'r>,
    ) -> Result<(), Keyless> {
        if matches!(part.source, Source::Ip) {
            key.set(Key(Form::Address(self.address(request)?)));
            return Ok(());
        } else if !self.keying.ignore_case
            && let Some(text @ [_, ..]) = part.borrow(request)
        {
            key.set_text(text);
            return Ok(());
        }
        self.extract(part, request, awaited, key)
    }

    /// Reads a part that is missing, or that cannot be borrowed from the request.
    fn extract(
        &self,
        part: &Reader,
        request: &RequestView<'_>,
        awaited: &Awaited,
        key: &mut KeyRef<'_>,
    ) -> Result<(), Keyless> {
        match part.read(request, awaited) {
            Extracted::Key(Key(Form::Address(network))) => {
                key.set(Key(Form::Address(self.keying.group(network))))
            }
            Extracted::Key(read) if self.keying.ignore_case || part.lookup().is_some() => {
                key.set(self.keying.respelled(part.part(), read))
            }
            Extracted::Key(read) => key.set(read),
            other => key.set(found(other)?.map_or_else(|| self.missing(part, request), Ok)?),
        }
        Ok(())
    }

    fn missing(&self, part: &Reader, request: &RequestView<'_>) -> Result<Key, Keyless> {
        match self.on_missing_key {
            OnMissingKey::Ip => self.address(request).map(|network| Key(Form::Keyless(network))),
            OnMissingKey::Skip => Err(Keyless::Skip),
            OnMissingKey::Refuse => Err(Keyless::rejected(
                StatusCode::BAD_REQUEST,
                format!("the request lacks the key that its rate limit needs ({})", part.source),
            )),
        }
    }

    #[inline(always)]
    fn address(&self, request: &RequestView<'_>) -> Result<Network, Keyless> {
        request.network().map(|network| self.keying.group(network)).ok_or(Keyless::NoAddress)
    }
}

/// The key that a source gave, or `None` if it is missing.
#[inline(always)]
pub(super) fn found(extracted: Extracted) -> Result<Option<Key>, Keyless> {
    match extracted {
        Extracted::Key(key) => Ok(Some(key)),
        Extracted::Missing => Ok(None),
        Extracted::Skip => Err(Keyless::Skip),
        Extracted::Refuse(status, message) => Err(Keyless::rejected(status, message)),
    }
}
