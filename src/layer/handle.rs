//! The handle that changes a running layer and looks at its clients.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use bytes::Bytes;
use futures_util::{Stream, future::join_all};
use http::Request;

use super::{
    active_rules::{ActiveRules, Checks},
    deciding::look_up,
    shared::{OnRefusal, Shared},
};
use crate::{
    decision::{Responder, Verdict},
    error::Error,
    extract::body::unreadable,
    limiter::{self, BlockedClient, Check, Limiter, Offender},
    response::{Callback, http::uncached},
    rule::{Explanation, Rules},
    store::StoreError,
    usage::Usage,
};

/// Changes a running layer's rules, and looks at its clients.
///
/// ```
/// use tower_quota::{Quota, RateLimitLayer};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// let layer = RateLimitLayer::new(Quota::per_minute(60));
/// let limiter = layer.handle().limiter("default").expect("the rule exists");
/// assert_eq!(limiter.peek("203.0.113.7").await.remaining(), 60);
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct Handle(pub(crate) Arc<Shared>);

impl Handle {
    /// Replaces the rules at once. One that was added with the builder's `rule` stays, unless `rules` has its
    /// name. State belongs to a rule's name: what was used carries over to a changed quota, and for a long quota
    /// also to a changed algorithm. A changed key starts afresh.
    ///
    /// Requests never wait for this, but its caller does: from async code, reload thousands of rules
    /// with `spawn_blocking`.
    ///
    /// # Errors
    /// If a rule or a setting cannot work. The old rules then stay in force.
    pub fn reload(&self, rules: Rules) -> Result<(), Error> {
        self.offer(Ok(rules))
    }

    /// Applies `rules`, or says why the old ones stay.
    pub(crate) fn offer(&self, rules: Result<Rules, Error>) -> Result<(), Error> {
        self.0.offer(rules)
    }

    /// The rules in force, with their settings. Those of routes are left out.
    pub fn rules(&self) -> Rules {
        self.0.reloads.lock().registry.rules.clone()
    }

    /// The limiter of the rule with this name. It shares the rule's counts and follows its reloads.
    ///
    /// It takes a key as requests yield it, or as an operator types it: an address as text, `"global"`, and
    /// for a list a tuple or the parts with `|` between them.
    ///
    /// If an axum or a tonic handler answers with its [`Refusal`](crate::Refusal), the layer gives back that request's
    /// own charges. For that, the layer keeps each request's charges until its response once this has been called.
    pub fn limiter(&self, rule: &str) -> Option<Limiter> {
        let callback = self.0.on_refusal.clone().map(|OnRefusal(respond)| {
            let rules = self.0.rules.clone();
            let callback: Callback = Box::new(move |refusal| {
                uncached(respond(refusal, &rules.load_full().set.view(&Request::new(()))))
            });
            Arc::new(callback) as _
        });
        self.0.may_refuse_inside.store(true, Relaxed);
        let responder = Responder { layer: Arc::as_ptr(&self.0).addr(), callback };
        self.0.reloads.lock().registry.limiter(rule, responder)
    }

    /// The usage of every key of a rule with `history`, in no order. With a store that is the whole fleet's, read
    /// in small pages so that requests are not held up. An item is an error, and the last, if there is no such rule
    /// or the store cannot be read.
    pub fn usage(
        &self,
        rule: &str,
    ) -> impl Stream<Item = Result<Usage, StoreError>> + Send + Unpin + use<> {
        limiter::all_usage(self.0.reloads.lock().registry.limit(rule).ok_or(StoreError::NoSuchRule))
    }

    /// Where the caller of `request` stands under each rule that can apply to it, whatever the path and the
    /// method. Nothing is charged. A rule whose key needs a path or a body is left out.
    pub fn peek_request<B>(
        &self,
        request: &Request<B>,
    ) -> impl Future<Output = Verdict> + Send + use<B> {
        let (rules, request) = (self.0.rules.load_full(), head_of(request));
        async move {
            let checks = checks_of_caller(&rules, &request).await;
            let peeked = join_all(checks.into_iter().map(limiter::peek)).await;
            Verdict(peeked.into_iter().map(|(decision, _)| decision).collect())
        }
    }

    /// Which rules apply to `request` and why the others do not, with each one's key, quota and cost. Nothing
    /// is charged, and the store is not asked. The body is taken to be empty.
    pub fn explain<B>(
        &self,
        request: &Request<B>,
    ) -> impl Future<Output = Explanation> + Send + use<B> {
        self.explain_with_body(request, Bytes::new())
    }

    /// Like [`explain`](Self::explain), with `body` for the rules that have `json:` or `form:` sources.
    pub fn explain_with_body<B, C: Into<Bytes>>(
        &self,
        request: &Request<B>,
        body: C,
    ) -> impl Future<Output = Explanation> + Send + use<B, C> {
        let body: Bytes = body.into();
        let (rules, request) = (self.0.rules.load_full(), head_of(request));
        async move {
            let lookups = {
                let view = rules.set.view(&request);
                let refusal = unreadable(view.headers(), body.len() as u64, rules.set.max_body);
                look_up(
                    &rules.set.all_lookups(&view),
                    &view,
                    refusal.as_ref().map_or(Ok(&body), Err),
                )
            };
            let awaited = lookups.await;
            let names = rules.limits().map(|limit| (&**limit.name(), limit.is_shadow()));
            rules.set.explain(
                &rules.set.view(&request),
                &awaited,
                names,
                |index, key, plan, quota, anchor| {
                    rules.rules[index].limit.quota_and_period(key, plan, quota, anchor)
                },
            )
        }
    }

    /// Up to `most` of the clients that are blocked, rule by rule. With a store these are the whole fleet's,
    /// and the store is read in small pages.
    ///
    /// # Errors
    /// If the store cannot be read.
    pub async fn blocked(&self, most: usize) -> Result<Vec<BlockedClient>, StoreError> {
        let (limits, mut found) = (self.0.reloads.lock().registry.limits(), Vec::new());
        for limit in limits {
            limiter::blocked(&limit, &mut found, most).await?;
        }
        Ok(found)
    }

    /// Up to `count` of the clients that this node has refused most, the worst first. Keys other than
    /// addresses are listed only for rules with `reveal_key`. At most 1,024 are tracked.
    pub fn most_refused(&self, count: usize) -> Vec<Offender> {
        self.0.observer.offenders.top(count)
    }

    /// Waits until the store has all refunds, releases and late charges, and all that this node admitted
    /// while the store was away. Call it after the server has stopped, before the process exits.
    ///
    /// # Errors
    /// If the store has taken none of them for 5 seconds.
    pub async fn flush(&self) -> Result<(), StoreError> {
        let outboxes: Vec<_> = self
            .0
            .reloads
            .lock()
            .registry
            .states()
            .filter_map(|state| state.outbox().cloned())
            .collect();
        join_all(outboxes.iter().map(|outbox| outbox.flush())).await.into_iter().collect()
    }
}

/// A copy of the request without its body, which may not be `Sync`.
fn head_of<B>(request: &Request<B>) -> Request<()> {
    let mut head = Request::new(());
    (*head.method_mut(), *head.uri_mut()) = (request.method().clone(), request.uri().clone());
    (*head.headers_mut(), *head.extensions_mut()) =
        (request.headers().clone(), request.extensions().clone());
    head
}

async fn checks_of_caller(rules: &ActiveRules, request: &Request<()>) -> Vec<Check<'static>> {
    let applying: Vec<_> = {
        let view = rules.set.view(request);
        let applies = |&index: &usize| {
            !rules.rules[index].limit.is_shadow()
                && rules.set.selectors[index].applies_to_caller(&view)
        };
        (0..rules.rules.len())
            .filter(|_| !rules.set.is_exempt_caller(&view))
            .filter(applies)
            .collect()
    };
    let extractors: Vec<_> =
        applying.iter().flat_map(|&index| &rules.set.selectors[index].awaits).cloned().collect();
    let lookups = look_up(&extractors, &rules.set.view(request), Ok(&[]));
    let awaited = lookups.await;
    let (view, now, mut checks) = (rules.set.view(request), rules.clock.read(), Checks::new());
    for index in applying {
        if let Ok(key) = rules.set.selectors[index].caller_key(&view, &awaited) {
            _ = rules.add_check_of(index as u32, key, &view, &awaited, now, &mut checks);
        }
    }
    checks.iter_mut().map(Check::detach).collect()
}
