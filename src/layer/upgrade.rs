//! In-flight slots of a connection that is upgraded, such as a WebSocket.

use std::{fmt, sync::Arc};

use http::{Method, Request, StatusCode, header::UPGRADE};

use crate::limiter::Check;

/// The `in_flight` slots of a request that asks for an upgrade. They are held until the last clone is dropped.
///
/// An upgrade's response ends at once, and with it the layer's hold on the slots. So move this into the task
/// that serves the connection. It is in the request's extensions, and with axum it is an extractor, which
/// holds nothing if no `in_flight` rule applies.
///
/// ```
/// use axum::{extract::WebSocketUpgrade, response::Response};
/// use tower_quota::InFlightSlot;
///
/// async fn chat(slot: InFlightSlot, upgrade: WebSocketUpgrade) -> Response {
///     upgrade.on_upgrade(async move |mut socket| {
///         while socket.recv().await.is_some() {}
///         drop(slot);
///     })
/// }
/// ```
#[derive(Clone, Default)]
#[must_use = "the slot is freed when this is dropped"]
pub struct InFlightSlot(Arc<Slots>);

#[derive(Default)]
struct Slots {
    checks: Vec<Check<'static>>,
    /// The slots of a layer outside this one, which have to last as long.
    _outer: Option<InFlightSlot>,
    is_connect: bool,
}

impl InFlightSlot {
    /// Takes the slots of `checks` for the request's extensions, if it asks for an upgrade.
    pub(super) fn take<B>(request: &Request<B>, checks: &mut [Check<'_>]) -> Option<Self> {
        let is_slot = |check: &Check<'_>| check.is_slot() && check.is_held();
        let upgrades =
            || request.method() == Method::CONNECT || request.headers().contains_key(UPGRADE);
        if !checks.iter().any(is_slot) || !upgrades() {
            return None;
        }
        let slots = checks.iter_mut().filter(|check| is_slot(check)).map(Check::detach_charge);
        Some(Self(Arc::new(Slots {
            checks: slots.collect(),
            _outer: request.extensions().get().cloned(),
            is_connect: request.method() == Method::CONNECT,
        })))
    }

    /// Whether the connection was upgraded and nobody but the layer holds its slots.
    pub(super) fn is_left_behind(&self, status: StatusCode) -> bool {
        let is_upgraded =
            status == StatusCode::SWITCHING_PROTOCOLS || (self.0.is_connect && status.is_success());
        is_upgraded && Arc::strong_count(&self.0) == 1
    }
}

impl fmt::Debug for InFlightSlot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InFlightSlot").field("slots", &self.0.checks.len()).finish()
    }
}

#[cfg(feature = "axum")]
impl<S: Sync> axum::extract::FromRequestParts<S> for InFlightSlot {
    type Rejection = std::convert::Infallible;

    async fn from_request_parts(
        parts: &mut http::request::Parts,
        _: &S,
    ) -> Result<Self, Self::Rejection> {
        Ok(parts.extensions.remove().unwrap_or_default())
    }
}
