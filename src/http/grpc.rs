//! What the crate has to know of gRPC and gRPC-Web. It needs no tonic, so any server speaks it.

use base64::{Engine, engine::general_purpose::STANDARD_NO_PAD};
use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode, header::CONTENT_TYPE};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::{
    clock::{MILLISECOND, SECOND},
    decision::Reason,
};

const STATUS: HeaderName = HeaderName::from_static("grpc-status");
const MESSAGE: HeaderName = HeaderName::from_static("grpc-message");
const DETAILS: HeaderName = HeaderName::from_static("grpc-status-details-bin");
pub(super) const PUSHBACK: &str = "grpc-retry-pushback-ms";
/// Spaces too: an HTTP/2 field with one at either end is malformed.
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%').add(b' ');

/// The codes in order, as `code_named` compares them.
const CODES: [&str; 17] = [
    "ok",
    "cancelled",
    "unknown",
    "invalidargument",
    "deadlineexceeded",
    "notfound",
    "alreadyexists",
    "permissiondenied",
    "resourceexhausted",
    "failedprecondition",
    "aborted",
    "outofrange",
    "unimplemented",
    "internal",
    "unavailable",
    "dataloss",
    "unauthenticated",
];

#[inline]
pub(super) fn is_grpc(headers: &HeaderMap) -> bool {
    let prefix = b"application/grpc";
    let content_type =
        headers.get(CONTENT_TYPE).and_then(|value| value.as_bytes().get(..prefix.len()));
    content_type.is_some_and(|start| start.eq_ignore_ascii_case(prefix))
}

pub(super) fn code(headers: &HeaderMap) -> Option<u8> {
    headers.get(STATUS)?.to_str().ok()?.parse().ok()
}

pub(super) fn code_named(name: &str) -> Option<u8> {
    let name = name.replace(['_', '-', ' '], "").to_ascii_lowercase();
    CODES.iter().position(|known| *known == name).map(|code| code as u8)
}

/// Whether a code is gRPC's equivalent of a 5xx. `UNIMPLEMENTED` is left out: any client can cause it.
pub(super) fn is_failure(code: u8) -> bool {
    matches!(code, 2 | 4 | 13 | 14 | 15)
}

pub(super) fn code_of_reason(reason: Reason) -> u8 {
    if reason.is_unavailable() { 14 } else { 8 }
}

pub(super) fn code_of_status(status: StatusCode) -> u8 {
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
pub(super) fn pushback(wait: Option<u64>) -> i32 {
    wait.map_or(-1, |wait| wait.div_ceil(MILLISECOND).try_into().unwrap_or(i32::MAX))
}

/// A `google.rpc.Status` that holds a `RetryInfo`.
pub(super) fn details(code: u8, message: &str, wait: u64) -> Vec<u8> {
    let delay = [number(1, wait / SECOND), number(2, wait % SECOND)].concat();
    let any =
        [nested(1, b"type.googleapis.com/google.rpc.RetryInfo"), nested(2, &nested(1, &delay))]
            .concat();
    [number(1, code.into()), nested(2, message.as_bytes()), nested(3, &any)].concat()
}

fn number(field: u8, mut value: u64) -> Vec<u8> {
    let mut bytes = vec![field << 3];
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}

fn nested(field: u8, value: &[u8]) -> Vec<u8> {
    let mut bytes = number(field, value.len() as u64);
    bytes[0] |= 2;
    bytes.extend_from_slice(value);
    bytes
}

/// A trailers-only response, in the request's own content type so that gRPC-Web reads it too.
pub(super) fn response(request: &HeaderMap, code: u8, message: &str) -> Response<Bytes> {
    let mut response = Response::default();
    let headers = response.headers_mut();
    headers.reserve(8);
    headers.extend(request.get(CONTENT_TYPE).map(|value| (CONTENT_TYPE, value.clone())));
    headers.insert(STATUS, u16::from(code).into());
    let message = HeaderValue::try_from(utf8_percent_encode(message, ESCAPED).to_string());
    headers.extend(message.ok().map(|message| (MESSAGE, message)));
    response
}

pub(super) fn refusal(
    request: &HeaderMap,
    reason: Reason,
    message: &str,
    wait: Option<u64>,
) -> Response<Bytes> {
    let code = code_of_reason(reason);
    let mut response = response(request, code, message);
    let headers = response.headers_mut();
    headers.insert(const { HeaderName::from_static(PUSHBACK) }, pushback(wait).into());
    let details = wait.map(|wait| STANDARD_NO_PAD.encode(details(code, message, wait)));
    headers.extend(
        details
            .and_then(|details| HeaderValue::try_from(details).ok())
            .map(|value| (DETAILS, value)),
    );
    response
}
