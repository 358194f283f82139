//! The fields of a request's body, read as axum's `Json` and `Form` read them.
//!
//! `Content-Type` never hides a field, since a handler that takes the bytes may not look at it.

mod json;

use std::{fmt, sync::Arc};

use http::{HeaderMap, Method, StatusCode, header::CONTENT_ENCODING};

use super::{extractor::Extracted, view::RequestView};

/// The default of `max_body`, which is also axum's limit.
pub(crate) const MAX_BODY: usize = 2 << 20;

/// A request's whole body, or the refusal that each of its fields gives.
pub(crate) type Content<'a> = Result<&'a [u8], &'a Extracted>;

#[derive(Clone, PartialEq)]
pub(crate) struct BodyField {
    /// The pointer or the name, as it is written.
    name: Arc<str>,
    /// The decoded steps of a JSON pointer. `None` for a form's field.
    steps: Option<Arc<[String]>>,
    /// Whether only its presence matters, so that it may be an object or an array.
    pub is_presence: bool,
}

impl BodyField {
    pub(super) fn json(pointer: &str) -> Result<Self, String> {
        let is_escape = |after: &str| after.starts_with(['0', '1']);
        if !pointer.starts_with('/') || !pointer.split('~').skip(1).all(is_escape) {
            return Err(format!(
                "{pointer:?} is not a JSON pointer; write it like \"/user/name\", with ~1 for a / \
                 and ~0 for a ~ in a name"
            ));
        }
        let decoded = |step: &str| step.replace("~1", "/").replace("~0", "~");
        Ok(Self::new(pointer, Some(pointer.split('/').skip(1).map(decoded).collect())))
    }

    pub(super) fn form(name: &str) -> Result<Self, String> {
        match name {
            "" => Err("the name is empty".into()),
            _ => Ok(Self::new(name, None)),
        }
    }

    fn new(name: &str, steps: Option<Arc<[String]>>) -> Self {
        Self { name: name.into(), steps, is_presence: false }
    }

    pub(crate) fn is_form(&self) -> bool {
        self.steps.is_none()
    }

    /// The form of a GET is its query.
    pub(crate) fn needs_body(&self, method: &Method) -> bool {
        !self.is_form() || method != Method::GET
    }

    fn refusal(&self, problem: &str) -> Extracted {
        Extracted::refuse(StatusCode::BAD_REQUEST, format!("`{self}` {problem}"))
    }

    /// A handler may read the first value or the last.
    fn repeated(&self) -> Extracted {
        self.refusal("comes twice in the request")
    }

    fn read_form(&self, request: &RequestView<'_>, content: Content<'_>) -> Extracted {
        let query = request.uri().query().unwrap_or_default().as_bytes();
        let (query, body) = match (request.method(), content) {
            (&Method::GET, _) => (query, &[][..]),
            (_, Err(refusal)) => return refusal.clone(),
            // A HEAD goes to the handler of GET, which may read either.
            (&Method::HEAD, Ok(body)) => (query, body),
            (_, Ok(body)) => (&[][..], body),
        };
        let pairs = form_urlencoded::parse(query).chain(form_urlencoded::parse(body));
        let mut values = pairs.filter(|(name, _)| *name == *self.name).map(|(_, value)| value);
        match (values.next(), values.next()) {
            (_, Some(_)) => self.repeated(),
            (value, None) => value.as_deref().filter(|value| !value.is_empty()).into(),
        }
    }
}

/// The value of each of `fields`. JSON is parsed once for them all.
pub(crate) fn read(
    fields: &[&BodyField],
    request: &RequestView<'_>,
    content: Content<'_>,
) -> Vec<Extracted> {
    let start = |field: &&BodyField| match field.is_form() {
        true => field.read_form(request, content),
        false => content.err().cloned().unwrap_or(Extracted::Missing),
    };
    let mut values: Vec<_> = fields.iter().map(start).collect();
    if let Ok(body) = content {
        json::read(fields, request, body, &mut values);
    }
    values
}

/// The refusal of a body that is encoded, or is known to have `length` bytes and so too many.
pub(crate) fn unreadable(headers: &HeaderMap, length: u64, max_body: usize) -> Option<Extracted> {
    let mut encodings =
        headers.get_all(CONTENT_ENCODING).iter().map(|it| it.as_bytes().trim_ascii());
    if encodings.any(|name| !name.is_empty() && !name.eq_ignore_ascii_case(b"identity")) {
        let message = "the body's Content-Encoding cannot be read; send it without one";
        return Some(Extracted::refuse(StatusCode::BAD_REQUEST, message));
    }
    (length > max_body as u64).then(|| too_large(max_body))
}

pub(crate) fn too_large(max_body: usize) -> Extracted {
    Extracted::refuse(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is over {max_body} bytes"))
}

impl fmt::Display for BodyField {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", if self.is_form() { "form" } else { "json" }, self.name)
    }
}
