//! A refusal as an HTTP response.

use bytes::Bytes;
use http::{
    HeaderMap, HeaderValue, Method, Response, StatusCode,
    header::{CACHE_CONTROL, CONTENT_LENGTH, CONTENT_TYPE, RETRY_AFTER},
};
use http_body::Body;
use serde_json::json;

use super::body::RefusalBody;
use crate::{clock::SECOND, decision::Reason, rule::Canned};

const PROBLEM_JSON: HeaderValue = HeaderValue::from_static("application/problem+json");

#[inline]
fn response(status: StatusCode, content_type: HeaderValue, body: Bytes) -> Response<RefusalBody> {
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    response.headers_mut().append(CONTENT_TYPE, content_type);
    response
}

/// The RFC 9457 body of a refusal by `rules`.
pub(crate) fn problem<'a>(reason: Reason, rules: impl Iterator<Item = &'a str>) -> Bytes {
    let kind =
        if reason.is_unavailable() { "temporary-reduced-capacity" } else { "quota-exceeded" };
    let problem = json!({
        "type": format!("https://iana.org/assignments/http-problem-types#{kind}"),
        "title": reason.title(),
        "status": reason.status().as_u16(),
        "violated-policies": rules.collect::<Vec<_>>(),
    });
    problem.to_string().into()
}

/// The usual refusal, with the body that [`problem`] has made.
#[inline]
pub(crate) fn refusal(reason: Reason, problem: Bytes) -> Response<RefusalBody> {
    response(reason.status(), PROBLEM_JSON, problem)
}

/// A rule's own response.
pub(crate) fn canned(canned: &Canned, reason: Reason) -> Response<RefusalBody> {
    response(
        canned.status.unwrap_or(reason.status()),
        canned.content_type.clone(),
        canned.body.clone(),
    )
}

/// The response to a request that is turned away before any rule is charged.
pub(crate) fn rejection(status: StatusCode, detail: &str) -> Response<RefusalBody> {
    let problem =
        json!({ "title": status.canonical_reason(), "status": status.as_u16(), "detail": detail });
    response(status, PROBLEM_JSON, problem.to_string().into())
}

/// Adds `Retry-After`, rounded up so that waiting that long is enough. One that a callback has set stays.
#[inline]
pub(crate) fn add_retry_after(headers: &mut HeaderMap, wait: Option<u64>) {
    if let (Some(wait), Ok(entry)) = (wait, headers.try_entry(RETRY_AFTER)) {
        _ = entry.or_try_insert_with(|| wait.div_ceil(SECOND).max(1).into());
    }
}

/// Keeps a response of the user's from being cached, unless it says otherwise. It may have a status such as
/// 200, which a CDN would serve to everyone.
#[inline]
pub(crate) fn uncached(mut response: Response<RefusalBody>) -> Response<RefusalBody> {
    if let Ok(entry) = response.headers_mut().try_entry(CACHE_CONTROL) {
        _ = entry.or_try_insert(HeaderValue::from_static("no-store"));
    }
    response
}

/// Takes the body off the answer to a HEAD request, which hyper would send over HTTP/2.
#[inline]
pub(crate) fn fit_to_method(response: &mut Response<RefusalBody>, method: &Method) {
    if method == Method::HEAD
        && let Some(length) = std::mem::take(response.body_mut()).size_hint().exact()
    {
        _ = response.headers_mut().try_insert(CONTENT_LENGTH, length.into());
    }
}

/// The refusal of a limiter from a layer's handle goes through that layer's `on_refusal`.
#[cfg(feature = "axum")]
impl axum::response::IntoResponse for crate::decision::Refusal {
    fn into_response(self) -> axum::response::Response {
        use super::body::Callback;

        let callback =
            self.responder.as_ref().and_then(|it| it.callback.as_ref()?.downcast_ref::<Callback>());
        let mut response = match (callback, self.reason) {
            (Some(callback), _) => callback(&self),
            (None, Reason::Rejected) => rejection(self.status(), self.message()),
            (None, reason) => refusal(reason, problem(reason, self.rules())),
        };
        add_retry_after(response.headers_mut(), self.retry_after.map(crate::clock::nanos));
        if let Some(inside) = self.refused_inside() {
            response.extensions_mut().insert(inside);
        }
        response.map(axum::body::Body::new)
    }
}
