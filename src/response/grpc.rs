//! What the crate has to know of gRPC and gRPC-Web. It needs no tonic, so any server speaks it.

use base64::{Engine, engine::general_purpose::STANDARD_NO_PAD};
use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode, header::CONTENT_TYPE};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::headers::value;
use crate::{
    clock::{MILLISECOND, SECOND},
    decision::Reason,
    rule::GRPC_STATUS,
};

const MESSAGE: HeaderName = HeaderName::from_static("grpc-message");
const DETAILS: HeaderName = HeaderName::from_static("grpc-status-details-bin");
const PUSHBACK: &str = "grpc-retry-pushback-ms";
/// The most fields that a refusal has.
const REFUSAL_FIELDS: usize = 9;
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
const SPACES_TOO: &AsciiSet = &ESCAPED.add(b' ');

fn code_of_reason(reason: Reason) -> u8 {
    if reason.is_unavailable() { 14 } else { 8 }
}

fn code_of_status(status: StatusCode) -> u8 {
    match status.as_u16() {
        401 => 16,
        403 => 7,
        404 => 5,
        429 => 8,
        502..=504 => 14,
        400..=499 => 3,
        _ => 13,
    }
}

/// A negative pushback tells a client not to retry.
fn pushback(wait: Option<u64>) -> i32 {
    wait.map_or(-1, |wait| wait.div_ceil(MILLISECOND).try_into().unwrap_or(i32::MAX))
}

/// A `google.rpc.Status` that holds a `RetryInfo`.
fn details(code: u8, message: &str, wait: u64) -> Vec<u8> {
    let mut status = Vec::with_capacity(message.len() + 80);
    number(&mut status, 1, code.into());
    nested(&mut status, 2, |text| text.extend_from_slice(message.as_bytes()));
    nested(&mut status, 3, |any| {
        nested(any, 1, |url| url.extend_from_slice(b"type.googleapis.com/google.rpc.RetryInfo"));
        nested(any, 2, |retry_info| {
            nested(retry_info, 1, |delay| {
                number(delay, 1, wait / SECOND);
                number(delay, 2, wait % SECOND);
            });
        });
    });
    status
}

fn number(bytes: &mut Vec<u8>, field: u8, mut value: u64) {
    bytes.push(field << 3);
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
}

/// Our messages are all under 128 bytes, so a length is one byte.
fn nested(bytes: &mut Vec<u8>, field: u8, write: impl FnOnce(&mut Vec<u8>)) {
    bytes.extend([field << 3 | 2, 0]);
    let start = bytes.len();
    write(bytes);
    bytes[start - 1] = (bytes.len() - start) as u8;
}

/// A trailers-only response, in the request's own content type so that gRPC-Web reads it too.
fn trailers_only(request: &HeaderMap, code: u8, message: Option<HeaderValue>) -> Response<Bytes> {
    let mut response = Response::default();
    let headers = response.headers_mut();
    headers.reserve(REFUSAL_FIELDS);
    if let Some(content_type) = request.get(CONTENT_TYPE) {
        headers.insert(CONTENT_TYPE, content_type.clone());
    }
    headers.insert(GRPC_STATUS, u16::from(code).into());
    if let Some(message) = message {
        headers.insert(MESSAGE, message);
    }
    response
}

/// The response to a request that is turned away with any `message`.
pub(crate) fn rejection(request: &HeaderMap, status: StatusCode, message: &str) -> Response<Bytes> {
    // An HTTP/2 field with a space at either end is malformed.
    let escaped = if message.trim_matches(' ') == message { ESCAPED } else { SPACES_TOO };
    let message = utf8_percent_encode(message, escaped).to_string().try_into().ok();
    trailers_only(request, code_of_status(status), message)
}

/// The usual refusal.
pub(crate) fn refusal(request: &HeaderMap, reason: Reason, wait: Option<u64>) -> Response<Bytes> {
    let (code, message) = (code_of_reason(reason), reason.title());
    let mut response = trailers_only(request, code, Some(HeaderValue::from_static(message)));
    let headers = response.headers_mut();
    let pushback = pushback(wait).into();
    headers.insert(const { HeaderName::from_static(PUSHBACK) }, pushback);
    let text = &mut [0; 192];
    let details =
        wait.map(|wait| STANDARD_NO_PAD.encode_slice(details(code, message, wait), &mut *text));
    if let Some(Ok(length)) = details {
        headers.insert(DETAILS, value(&text[..length]));
    }
    response
}

#[cfg(feature = "tonic")]
impl From<crate::decision::Refusal> for tonic::Status {
    fn from(refusal: crate::decision::Refusal) -> Self {
        let reason = refusal.reason();
        if reason == Reason::Rejected {
            return Self::new(
                i32::from(code_of_status(refusal.status())).into(),
                refusal.message(),
            );
        }
        let (code, wait) = (code_of_reason(reason), refusal.retry_after().map(crate::clock::nanos));
        let details = wait.map(|wait| details(code, reason.title(), wait)).unwrap_or_default();
        let mut status = Self::with_details(i32::from(code).into(), reason.title(), details.into());
        status.metadata_mut().insert(PUSHBACK, pushback(wait).into());
        if let Some(inside) = refusal.refused_inside() {
            status.set_source(std::sync::Arc::new(inside));
        }
        status
    }
}
