//! What the rules say of a request.

use std::{any::Any, borrow::Cow, fmt, sync::Arc, time::Duration};

use http::StatusCode;
use smallvec::SmallVec;

use crate::{key::Key, quota::Quota};

/// Why a rule refused a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// The quota is used up for now.
    Exhausted,
    /// The request can never pass: it costs more than the burst, or the limit is 0.
    Impossible,
    /// The key is locked out, by `block_for` or by [`Limiter::block`](crate::Limiter::block).
    Blocked,
    /// Too many requests are in flight.
    InFlight,
    /// The store could not answer, and the rule's policy is to deny.
    StoreUnavailable,
    /// The rule's breaker is open.
    BreakerOpen,
    /// An adaptive limit is shedding load.
    Shed,
    /// No rule was asked: the request lacks its key, or an extractor turned it away.
    Rejected,
}

impl Reason {
    /// Whether the trouble is the service's own (503 or `UNAVAILABLE`) and not the client's.
    pub fn is_unavailable(self) -> bool {
        matches!(self, Self::StoreUnavailable | Self::BreakerOpen | Self::Shed)
    }

    pub(crate) fn status(self) -> StatusCode {
        if self.is_unavailable() {
            StatusCode::SERVICE_UNAVAILABLE
        } else {
            StatusCode::TOO_MANY_REQUESTS
        }
    }

    /// What the client is told. It needs no escaping in gRPC.
    pub(crate) fn title(self) -> &'static str {
        match self {
            Self::Impossible => "The request can never fit its quota",
            Self::Blocked => "The client is blocked for now",
            Self::InFlight => "Too many requests are in flight",
            _ if self.is_unavailable() => "The service's capacity is reduced for now",
            _ => "The quota is used up",
        }
    }
}

/// What became of a request under one rule. Metrics are labelled with [`as_str`](Self::as_str).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Outcome {
    /// The request passed, perhaps after a wait.
    Allowed,
    /// The rule refused it.
    Refused(Reason),
    /// The rule would have refused it, but runs in shadow.
    Shadowed(Reason),
}

impl Outcome {
    pub(crate) const LABELS: [&str; 5] =
        ["allowed", "refused", "blocked", "unavailable", "shadowed"];

    pub(crate) fn index(self) -> usize {
        match self {
            Self::Allowed => 0,
            Self::Refused(Reason::Blocked) => 2,
            Self::Refused(reason) if reason.is_unavailable() => 3,
            Self::Refused(_) => 1,
            Self::Shadowed(_) => 4,
        }
    }

    /// One of `allowed`, `refused`, `blocked`, `unavailable` and `shadowed`.
    pub fn as_str(self) -> &'static str {
        Self::LABELS[self.index()]
    }
}

/// Where one key stands under one rule.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Decision {
    pub(crate) rule: Arc<str>,
    pub(crate) key: Key,
    pub(crate) quota: Option<Quota>,
    pub(crate) reason: Option<Reason>,
    pub(crate) remaining: u64,
    pub(crate) capacity: u64,
    pub(crate) reset: Duration,
    pub(crate) full_in: Duration,
    pub(crate) retry_after: Option<Duration>,
}

impl Decision {
    /// The rule's name.
    pub fn rule(&self) -> &str {
        &self.rule
    }

    /// The key that the request was counted under.
    pub fn key(&self) -> &Key {
        &self.key
    }

    /// The quota that held, after plans and overrides. In-flight limits and breakers have none.
    pub fn quota(&self) -> Option<Quota> {
        self.quota
    }

    /// Whether this rule lets the request pass.
    pub fn is_allowed(&self) -> bool {
        self.reason.is_none()
    }

    /// Why this rule refuses the request, if it does.
    pub fn reason(&self) -> Option<Reason> {
        self.reason
    }

    /// The most that the key may use at once: its burst, its window's count or its slots. A grant raises it
    /// while more than that is left. It is `u64::MAX` if the quota is unlimited.
    pub fn limit(&self) -> u64 {
        self.capacity
    }

    /// The time until the whole quota is there again.
    pub fn full_in(&self) -> Duration {
        self.full_in
    }

    /// How much of the quota is left.
    pub fn remaining(&self) -> u64 {
        self.remaining
    }

    /// The time until there is more quota than now. It is not the time until a full refill.
    pub fn reset(&self) -> Duration {
        self.reset
    }

    /// How long to wait before trying again. `None` if the request passed or never can.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after
    }
}

/// The decisions of all the rules that matched a request.
///
/// With [`expose_verdict`](crate::RateLimitLayerBuilder::expose_verdict), a handler finds it in the
/// request's extensions.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Verdict(pub(crate) SmallVec<[Decision; 1]>);

impl Verdict {
    /// One decision for each rule that matched. Rules in shadow are left out.
    pub fn decisions(&self) -> &[Decision] {
        &self.0
    }

    /// The decision of the rule with this name.
    pub fn get(&self, rule: &str) -> Option<&Decision> {
        self.0.iter().find(|decision| decision.rule() == rule)
    }
}

/// A request that was refused. It converts into an axum response and into a `tonic::Status`.
///
/// ```
/// use tower_quota::{Limiter, Quota, Reason};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// let limiter = Limiter::new(Quota::per_minute(10));
/// let refusal = limiter.check_n("ann", 11).await.unwrap_err();
/// assert_eq!((refusal.reason(), refusal.retry_after()), (Reason::Impossible, None));
/// # }
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Refusal {
    pub(crate) reason: Reason,
    pub(crate) retry_after: Option<Duration>,
    verdict: Box<Verdict>,
    /// The status and the message, if they are not the reason's usual ones.
    rejection: Option<Box<(StatusCode, Cow<'static, str>)>>,
    pub(crate) responder: Option<Responder>,
}

/// The layer that a limiter belongs to, for a refusal to turn itself into a response with.
#[derive(Clone)]
#[cfg_attr(not(feature = "axum"), allow(dead_code))]
pub(crate) struct Responder {
    /// See [`RefusedInside::layer`].
    pub layer: usize,
    /// Its `on_refusal`. Only the code that makes responses knows the type.
    pub callback: Option<Arc<dyn Any + Send + Sync>>,
}

/// Marks the response of a refusal inside a layer, by a route's rule or by a handle's limiter. The layer then gives
/// back its own charges. It is an extension of the response, or the source of a `tonic::Status`.
#[derive(Clone, thiserror::Error)]
#[error("refused inside a rate limit layer")]
pub(crate) struct RefusedInside {
    /// The address of what the layer, its routes and its handles share.
    pub layer: usize,
    /// The decisions that the response has no header fields for yet.
    pub unreported: Verdict,
}

/// A `Status` displays this, so it shows neither an address in memory nor a client's.
impl fmt::Debug for RefusedInside {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("RefusedInside")
    }
}

impl fmt::Debug for Responder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Responder")
    }
}

/// It is no part of what a refusal says.
impl PartialEq for Responder {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Responder {}

impl Refusal {
    pub(crate) fn new(reason: Reason, retry_after: Option<Duration>, verdict: Verdict) -> Self {
        Self { reason, retry_after, verdict: Box::new(verdict), rejection: None, responder: None }
    }

    pub(crate) fn rejection(status: StatusCode, message: Cow<'static, str>) -> Self {
        Self {
            rejection: Some(Box::new((status, message))),
            ..Self::new(Reason::Rejected, None, Verdict::default())
        }
    }

    pub(crate) fn saying(self, message: &'static str) -> Self {
        Self { rejection: Some(Box::new((self.status(), message.into()))), ..self }
    }

    pub(crate) fn answered_by(self, responder: Option<Responder>) -> Self {
        Self { responder, ..self }
    }

    /// The mark for its response, if its limiter came from a layer's handle.
    #[cfg(any(feature = "axum", feature = "tonic"))]
    pub(crate) fn refused_inside(&self) -> Option<RefusedInside> {
        let layer = self.responder.as_ref()?.layer;
        Some(RefusedInside { layer, unreported: self.verdict().clone() })
    }

    /// The usual HTTP status: 429, 503 for the service's own trouble, or that of a rejection, such as 400 for
    /// a missing key.
    pub fn status(&self) -> StatusCode {
        self.rejection.as_ref().map_or(self.reason.status(), |rejection| rejection.0)
    }

    /// A sentence for the client. It names no key.
    pub fn message(&self) -> &str {
        self.rejection.as_ref().map_or(self.reason.title(), |rejection| &rejection.1)
    }

    /// Why the request was refused. Of several reasons, the client's own comes before the service's.
    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// The longest wait known of any rule. `None` if the request can never pass.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after
    }

    /// The decisions of all the rules that matched, whether they refused or not.
    pub fn verdict(&self) -> &Verdict {
        &self.verdict
    }

    /// The names of the rules that refused.
    pub fn rules(&self) -> impl Iterator<Item = &str> {
        self.verdict.0.iter().filter(|decision| !decision.is_allowed()).map(Decision::rule)
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.rejection.is_some() {
            return f.write_str(self.message());
        }
        write!(f, "refused by rate limit {:?}", self.rules().next().unwrap_or_default())?;
        match self.retry_after {
            Some(wait) => write!(f, "; retry in {wait:?}"),
            None => f.write_str("; it can never pass"),
        }
    }
}

impl std::error::Error for Refusal {}

/// One rule's decision, as the [hook](crate::RateLimitLayerBuilder::on_decision) sees it.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Event<'a> {
    /// The rule's name.
    pub rule: &'a str,
    /// The key, if it is an address or the rule has `reveal_key`.
    pub key: Option<&'a Key>,
    /// What became of the request.
    pub outcome: Outcome,
    /// What the request cost, or would have.
    pub cost: u64,
    /// How much of the quota is left.
    pub remaining: u64,
    /// The quota that held, after plans and overrides. In-flight limits and breakers have none.
    pub quota: Option<Quota>,
    /// The most that the key may use at once: its burst, its window's count or its slots.
    pub capacity: u64,
}
