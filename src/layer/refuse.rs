//! Chooses the response to a request that does not pass: a rule's own, the callback's, or the usual one.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use http::{Method, Response, header::ACCESS_CONTROL_REQUEST_METHOD};

use super::{
    active_rules::ActiveRules,
    shared::{LayerRules, OnRefusal},
};
use crate::{
    clock::Now,
    decision::{Reason, Refusal, RefusedInside, Verdict},
    extract::view::RequestView,
    limiter::{Check, verdict::Denial},
    response::{RefusalBody, grpc, http as plain},
    rule::{Rejection, is_grpc},
};

/// The response to a request that rules have refused.
#[inline(never)]
pub(super) fn refusal(
    layer: &LayerRules,
    rules: &ActiveRules,
    request: &RequestView<'_>,
    checks: &[Check<'_>],
    denial: Denial,
    now: Now,
) -> Response<RefusalBody> {
    let Denial { reason, wait } = denial;
    let refusing = || checks.iter().filter(|check| check.refuses());
    let is_grpc = is_grpc(request.headers());
    let canned =
        refusing().find_map(|check| rules.selector(check).response.as_ref()).filter(|_| !is_grpc);
    let custom = match canned {
        Some(canned) => Some(plain::canned(canned, reason)),
        None => from_callback(layer, request, || denial.refusal(checks)),
    };
    let mut response = match custom {
        Some(response) => plain::uncached(response),
        None if is_grpc => grpc::refusal(request.headers(), reason, wait).map(Into::into),
        None => {
            let mut labels: smallvec::SmallVec<[_; 4]> =
                refusing().map(|check| check.label as usize).collect();
            labels.dedup();
            let problem = || {
                plain::problem(
                    reason,
                    labels.iter().map(|&label| &**rules.rules[label].limit.name()),
                )
            };
            plain::refusal(
                reason,
                match labels[..] {
                    [only] if matches!(reason, Reason::Exhausted | Reason::InFlight) => {
                        rules.rules[only].problem.get_or_init(problem).clone()
                    }
                    _ => problem(),
                },
            )
        }
    };
    plain::add_retry_after(response.headers_mut(), wait);
    rules.fields(checks, now).add_to(response.headers_mut());
    finish(layer, request, response)
}

/// The response to a request that is turned away before any rule is charged.
#[cold]
pub(super) fn rejection(
    layer: &LayerRules,
    request: &RequestView<'_>,
    Rejection(status, message): Rejection,
) -> Response<RefusalBody> {
    let response =
        match from_callback(layer, request, || Refusal::rejection(status, message.clone())) {
            Some(response) => plain::uncached(response),
            None if is_grpc(request.headers()) => {
                grpc::rejection(request.headers(), status, &message).map(Into::into)
            }
            None => plain::rejection(status, &message),
        };
    finish(layer, request, response)
}

/// What `on_refusal` answers. A gRPC client could not read a plain HTTP answer, so it gets none.
#[inline]
fn from_callback(
    layer: &LayerRules,
    request: &RequestView<'_>,
    refusal: impl FnOnce() -> Refusal,
) -> Option<Response<RefusalBody>> {
    let OnRefusal(respond) = layer.shared.on_refusal.as_ref()?;
    Some(respond(&refusal(), request))
        .filter(|response| !is_grpc(request.headers()) || is_grpc(response.headers()))
}

#[inline]
fn finish(
    layer: &LayerRules,
    request: &RequestView<'_>,
    mut response: Response<RefusalBody>,
) -> Response<RefusalBody> {
    if request.method() == Method::OPTIONS {
        warn_of_preflight(layer, request);
    }
    plain::fit_to_method(&mut response, request.method());
    if layer.is_route {
        response.extensions_mut().insert(RefusedInside {
            layer: Arc::as_ptr(&layer.shared).addr(),
            unreported: Verdict::default(),
        });
    }
    response
}

#[cold]
fn warn_of_preflight(layer: &LayerRules, request: &RequestView<'_>) {
    if request.headers().contains_key(ACCESS_CONTROL_REQUEST_METHOD)
        && !layer.shared.warned_of_preflight.swap(true, Relaxed)
    {
        tracing::warn!(
            "a CORS preflight was refused, which a browser shows only as a CORS error; put the `CorsLayer` outside \
             the rate limit, or add `{{ methods = \"OPTIONS\" }}` to `exempt`"
        );
    }
}
