//! A key that stays in its request until it has to outlive it.

use std::borrow::Cow;

use super::{
    text::LONG,
    value::{Form, Key},
};

#[derive(Clone)]
pub(crate) enum KeyRef<'a> {
    /// A text of at most [`LONG`] bytes.
    Text(&'a [u8]),
    Owned(Key),
}

impl<'a> KeyRef<'a> {
    pub(crate) const EMPTY: Self = Self::Text(&[]);

    /// Makes it the key of this text, where it lies. An owned key is large, and a fresh one is slow to move.
    #[inline(always)]
    pub(crate) fn set_text(&mut self, text: &'a [u8]) {
        if text.len() <= LONG { *self = Self::Text(text) } else { self.set(text.into()) }
    }

    #[inline(always)]
    pub(crate) fn set(&mut self, key: Key) {
        *self = Self::Owned(key);
    }

    /// Makes it a copy of `other`, where it lies.
    #[inline(always)]
    pub(crate) fn copy_from(&mut self, other: &Self) {
        match other {
            Self::Text(text) => *self = Self::Text(text),
            &Self::Owned(Key(Form::Address(network))) => self.set(Key(Form::Address(network))),
            Self::Owned(key) => self.set(key.clone()),
        }
    }

    #[inline]
    pub(crate) fn get(&self) -> Cow<'_, Key> {
        match self {
            Self::Text(text) => Cow::Owned(Key::from(*text)),
            Self::Owned(key) => Cow::Borrowed(key),
        }
    }

    /// Copies the text out of its request, for a caller that will [`get`](Self::get) it several times.
    #[inline]
    pub(crate) fn own(&mut self) {
        if let Self::Text(text) = *self {
            self.set(text.into());
        }
    }

    #[inline]
    pub(crate) fn into_key(self) -> Key {
        match self {
            Self::Text(text) => text.into(),
            Self::Owned(key) => key,
        }
    }

    #[inline]
    pub(crate) fn is_address(&self) -> bool {
        matches!(self, Self::Owned(key) if key.is_address())
    }
}

impl std::hash::Hash for KeyRef<'_> {
    #[inline(always)]
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        match self {
            Self::Text(text) => super::text::hash_short(text, state),
            Self::Owned(key) => key.hash(state),
        }
    }
}

impl std::fmt::Debug for KeyRef<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.get().fmt(f)
    }
}
