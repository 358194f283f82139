//! Picks values out of JSON in one pass of `serde_json`, and keeps nothing else.

use std::fmt;

use http::{StatusCode, header::CONTENT_TYPE};
use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use smallvec::SmallVec;

use super::BodyField;
use crate::extract::{Extracted, view::RequestView};

/// The depth at which `serde_json` gives up.
const TOO_DEEP: usize = 128;

/// A field whose pointer leads to the value in hand, or through it.
#[derive(Clone, Copy)]
struct Wanted<'a> {
    field: &'a BodyField,
    /// The steps that are left.
    steps: &'a [String],
    /// The field's place among the values.
    index: usize,
    /// Whether the object in hand has had the next step's name.
    is_seen: bool,
}

type AllWanted<'a> = SmallVec<[Wanted<'a>; 2]>;

/// Sets the value of each JSON field that `body` has.
pub(super) fn read(
    fields: &[&BodyField],
    request: &RequestView<'_>,
    body: &[u8],
    values: &mut [Extracted],
) {
    let wanted = fields.iter().enumerate().filter_map(|(index, &field)| {
        Some(Wanted { field, steps: field.steps.as_deref()?, index, is_seen: false })
    });
    let mut wanted: AllWanted<'_> = wanted.collect();
    if wanted.is_empty() || !is_meant_as_json(request, body) {
        return;
    }
    let mut parser = serde_json::Deserializer::from_slice(body);
    let walk = Walk { wanted: &mut wanted, values, counts_depth: may_be_too_deep(body) };
    // A more lenient handler might find the field, so broken JSON must not count as a missing key.
    if let Err(error) = walk.deserialize(&mut parser).and_then(|()| parser.end()) {
        let message = format!("the body cannot be read as JSON: {error}");
        for Wanted { index, .. } in wanted {
            values[index] = Extracted::refuse(StatusCode::BAD_REQUEST, message.clone());
        }
    }
}

fn is_meant_as_json(request: &RequestView<'_>, body: &[u8]) -> bool {
    let names_json = || {
        let content_type = request.header(CONTENT_TYPE.as_str()).unwrap_or_default();
        let essence = content_type.split(';').next().unwrap_or_default();
        essence.trim().rsplit(['/', '+']).next().is_some_and(|it| it.eq_ignore_ascii_case("json"))
    };
    let text = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body).trim_ascii_start();
    text.first().is_some_and(|first| matches!(first, b'{' | b'[') || names_json())
}

/// Whether the body has enough opening brackets. They are summed in chunks, which the compiler vectorises.
fn may_be_too_deep(body: &[u8]) -> bool {
    let mut brackets = 0;
    body.chunks(128).any(|chunk| {
        let opens = chunk.iter().map(|&byte| u8::from(byte == b'{' || byte == b'['));
        brackets += usize::from(opens.sum::<u8>());
        brackets >= TOO_DEEP
    })
}

/// Reads one value for the fields that want it or something in it.
struct Walk<'w, 'a> {
    wanted: &'w mut [Wanted<'a>],
    values: &'w mut [Extracted],
    /// `IgnoredAny` is the faster way to skip a value, but it has no limit on depth.
    counts_depth: bool,
}

impl<'a> Walk<'_, 'a> {
    /// Gives a value to the fields that end here. A refusal stays.
    fn found(&mut self, value: impl Fn(&BodyField) -> Extracted) {
        for wanted in self.wanted.iter().filter(|wanted| wanted.steps.is_empty()) {
            if self.values[wanted.index] == Extracted::Missing {
                self.values[wanted.index] = value(wanted.field);
            }
        }
    }

    /// serde reads `{"fast": null}` as the variant `"fast"`, so an object could respell a key.
    fn found_container(&mut self) {
        self.found(|field| match field.is_presence {
            true => "true".into(),
            false => field.refusal("must be a string, a number or a boolean"),
        });
    }

    /// Adds to `inner` the fields that go on with the step `name`.
    fn enter(&mut self, name: &[u8], inner: &mut AllWanted<'a>) {
        for wanted in self.wanted.iter_mut() {
            let Some((step, steps)) = wanted.steps.split_first() else { continue };
            if step.as_bytes() != name {
                continue;
            }
            match std::mem::replace(&mut wanted.is_seen, true) {
                true => self.values[wanted.index] = wanted.field.repeated(),
                false => inner.push(Wanted { steps, is_seen: false, ..*wanted }),
            }
        }
    }

    fn below<'w>(&'w mut self, wanted: &'w mut [Wanted<'a>]) -> Walk<'w, 'a> {
        Walk { wanted, values: self.values, counts_depth: self.counts_depth }
    }
}

impl<'de> DeserializeSeed<'de> for Walk<'_, '_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        match self.wanted.is_empty() && !self.counts_depth {
            true => parser.deserialize_ignored_any(IgnoredAny).map(drop),
            false => parser.deserialize_any(self),
        }
    }
}

macro_rules! visit_scalars {
    ($($visit:ident($value:ident: $type:ty) => $key:expr;)+) => {$(
        fn $visit<E>(mut self, $value: $type) -> Result<(), E> {
            self.found(|_| $key.into());
            Ok(())
        }
    )+};
}

impl<'de> Visitor<'de> for Walk<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    visit_scalars! {
        visit_str(text: &str) => Some(text).filter(|text| !text.is_empty());
        visit_bool(value: bool) => value.to_string();
        visit_u64(number: u64) => number;
        visit_i64(number: i64) => number;
        // `1.0` and `1e0` show as `1`, and adding zero turns `-0` into `0`.
        visit_f64(number: f64) => (number + 0.0).to_string();
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<(), A::Error> {
        self.found_container();
        let mut inner = AllWanted::new();
        while map.next_key_seed(Name(|name: &[u8]| self.enter(name, &mut inner)))?.is_some() {
            map.next_value_seed(self.below(&mut inner))?;
            inner.clear();
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        self.found_container();
        // serde fills a struct from an array too, and the field then has no name to be found by.
        for wanted in self.wanted.iter() {
            if wanted.steps.first().is_some_and(|step| step.parse::<usize>().is_err()) {
                self.values[wanted.index] = wanted.field.refusal("needs an object, not an array");
            }
        }
        let mut inner = AllWanted::new();
        for position in 0usize.. {
            if !self.wanted.is_empty() {
                inner.clear();
                self.enter(itoa::Buffer::new().format(position).as_bytes(), &mut inner);
            }
            if items.next_element_seed(self.below(&mut inner))?.is_none() {
                break;
            }
        }
        Ok(())
    }
}

/// Passes the name of an object's member, with its escapes undone, to a closure.
struct Name<F>(F);

impl<'de, F: FnOnce(&[u8])> DeserializeSeed<'de> for Name<F> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        parser.deserialize_bytes(self)
    }
}

impl<F: FnOnce(&[u8])> Visitor<'_> for Name<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a name")
    }

    fn visit_bytes<E>(self, name: &[u8]) -> Result<(), E> {
        self.0(name);
        Ok(())
    }
}
