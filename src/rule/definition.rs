//! One rule as it is written, in code or in a file.

use std::sync::Arc;

use http::Method;

use super::{condition::Match, cost::Cost, count::Counted, quota_fn::QuotaFn, reply::Reply};
use crate::{
    algorithm::Algorithm,
    extract::{
        source::{IntoKeySource, KeySource, Source},
        view::RequestView,
    },
    limiter::{LimiterBuilder, Spec, spec_setters},
    quota::Quota,
};

/// What a rule does with a request that has no key.
///
/// ```
/// use tower_quota::{OnMissingKey, Quota, Rule, extract};
///
/// let rule = Rule::new("api", Quota::per_hour(1_000))
///     .key(extract::header("x-api-key"))
///     .on_missing_key(OnMissingKey::Refuse);
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "config", derive(serde::Deserialize), serde(rename_all = "kebab-case"))]
#[non_exhaustive]
pub enum OnMissingKey {
    /// Counts it under its address, apart from all keys that a client could send.
    #[default]
    Ip,
    /// Does not apply to it.
    Skip,
    /// Answers 400 or `INVALID_ARGUMENT`.
    Refuse,
}

/// A limit, the requests that it applies to, and the key that it counts them under.
///
/// Each method is the rules file's field of the same name. What cannot work is reported when the layer
/// is built.
///
/// ```
/// use std::time::Duration;
/// use http::Method;
/// use tower_quota::{Quota, RateLimitLayer, Rule};
///
/// let login = Rule::new("login", Quota::per_minute(5))
///     .methods([Method::POST])
///     .path("/login")
///     .count([401])
///     .block_for(Duration::from_secs(900));
/// let uploads = Rule::named("uploads").in_flight(2).path("/files/{*name}");
/// let layer = RateLimitLayer::builder().rule(login).rule(uploads).build()?;
/// # Ok::<(), tower_quota::Error>(())
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct Rule {
    pub(super) spec: Spec,
    /// The rule's own `path` and `methods`.
    pub(super) route: Match,
    pub(super) when: Vec<Match>,
    pub(super) except: Vec<Match>,
    pub(super) key: Option<KeySource>,
    pub(super) on_missing_key: OnMissingKey,
    pub(super) ignore_case: bool,
    pub(super) ipv4_prefix: Option<u8>,
    pub(super) ipv6_prefix: Option<u8>,
    pub(super) cost: Option<Cost>,
    pub(super) plan: Option<KeySource>,
    pub(super) share_by: Option<KeySource>,
    pub(super) settle_from: Option<KeySource>,
    pub(super) quota_fn: Option<QuotaFn>,
    pub(super) anchor: Option<KeySource>,
    pub(super) count: Option<Vec<Counted>>,
    pub(super) reset_on: Option<Vec<Counted>>,
    pub(super) response: Option<Reply>,
}

impl Rule {
    /// A rule that gives each client address this quota, on every path.
    pub fn new(name: impl Into<String>, quota: Quota) -> Self {
        Self::named(name).limit(quota)
    }

    /// A rule that still needs one of [`limit`](Self::limit), [`in_flight`](Self::in_flight) and
    /// [`breaker`](Self::breaker). Its state belongs to its name.
    pub fn named(name: impl Into<String>) -> Self {
        Self {
            spec: Spec { name: name.into(), ..Spec::default() },
            route: Match::new(),
            when: Vec::new(),
            except: Vec::new(),
            key: None,
            on_missing_key: OnMissingKey::default(),
            ignore_case: false,
            ipv4_prefix: None,
            ipv6_prefix: None,
            cost: None,
            plan: None,
            share_by: None,
            settle_from: None,
            quota_fn: None,
            anchor: None,
            count: None,
            reset_on: None,
            response: None,
        }
    }

    /// Adds a path in axum's syntax; for gRPC, `/package.Service/{method}`. The rule applies if the raw
    /// or the normalised path matches any of its paths.
    pub fn path(mut self, pattern: impl Into<String>) -> Self {
        self.route = self.route.path(pattern);
        self
    }

    /// Sets the methods that the rule applies to. GET covers HEAD.
    pub fn methods(mut self, methods: impl IntoIterator<Item = Method>) -> Self {
        self.route = self.route.methods(methods);
        self
    }

    /// Narrows the rule to these requests. If it is called again, a request has to match only one.
    pub fn when(mut self, requests: Match) -> Self {
        self.when.push(requests);
        self
    }

    /// Adds requests that this rule does not apply to.
    pub fn except(mut self, requests: Match) -> Self {
        self.except.push(requests);
        self
    }

    /// Sets what requests are counted under. The default is the client's address, or one key for all
    /// under `breaker`, `adaptive`, `reserve` and `warm_up`.
    pub fn key(mut self, source: impl IntoKeySource) -> Self {
        self.key = Some(source.into_key_source());
        self
    }

    /// Sets what happens to a request that has no key.
    pub fn on_missing_key(mut self, policy: OnMissingKey) -> Self {
        self.on_missing_key = policy;
        self
    }

    /// Trims the key and compares it without letter case, as a login does with a user's name. That also holds for
    /// the keys in `overrides`, and for those given to the rule's [limiter](crate::Handle::limiter).
    pub fn ignore_case(mut self, ignore: bool) -> Self {
        self.ignore_case = ignore;
        self
    }

    /// Sets the prefix, from 1 to 32, that this rule groups IPv4 clients by.
    pub fn ipv4_prefix(mut self, bits: u8) -> Self {
        self.ipv4_prefix = Some(bits);
        self
    }

    /// Sets the prefix, from 1 to 128, that this rule groups IPv6 clients by.
    pub fn ipv6_prefix(mut self, bits: u8) -> Self {
        self.ipv6_prefix = Some(bits);
        self
    }

    /// Sets what a request costs; 1 by default. See [`Cost`] for the forms.
    pub fn cost(mut self, cost: impl Into<Cost>) -> Self {
        self.cost = Some(cost.into());
        self
    }

    /// Takes the cost from each request. One above the burst is refused with no `Retry-After`.
    pub fn cost_fn(
        mut self,
        cost: impl Fn(&RequestView<'_>) -> u64 + Send + Sync + 'static,
    ) -> Self {
        self.cost = Some(Cost::of_fn(Arc::new(cost)));
        self
    }

    /// Sets where the name of a request's plan comes from. Use a source that clients cannot forge.
    pub fn plan(mut self, source: impl IntoKeySource) -> Self {
        self.plan = Some(source.into_key_source());
        self
    }

    /// Takes the quota from each request, for limits that the application keeps. Where it returns `None`,
    /// the rule's own quotas apply. Text cannot hold a function, so a rule of this name that is reloaded from
    /// text keeps it.
    ///
    /// ```
    /// use tower_quota::{Quota, Rule, extract};
    ///
    /// #[derive(Clone)]
    /// struct Customer { id: u64, per_day: u64 }
    ///
    /// let rule = Rule::new("daily", Quota::per_day(100))
    ///     .key(extract::extension(|customer: &Customer| customer.id))
    ///     .quota_fn(|request| Some(Quota::per_day(request.extensions().get::<Customer>()?.per_day)));
    /// ```
    pub fn quota_fn<Q: Into<Option<Quota>>>(
        mut self,
        quota: impl Fn(&RequestView<'_>) -> Q + Send + Sync + 'static,
    ) -> Self {
        self.set_quota_fn(QuotaFn(Arc::new(move |request| quota(request).into())));
        self
    }

    pub(super) fn set_quota_fn(&mut self, quota_fn: QuotaFn) {
        self.spec.quota_varies = true;
        self.quota_fn = Some(quota_fn);
    }

    /// Sets where the date or time comes from that a key's fixed windows run from, such as a billing day.
    /// Without one the calendar's windows apply, and one that cannot be read is also logged. Use a source that clients cannot forge.
    pub fn anchor(mut self, source: impl IntoKeySource) -> Self {
        self.spec.anchored = true;
        self.anchor = Some(source.into_key_source());
        self
    }

    /// Counts only these responses. A request is charged first and refunded after any other, so that
    /// parallel guesses cannot pass the limit. One that is abandoned stays charged.
    pub fn count(mut self, responses: impl IntoIterator<Item = impl Into<Counted>>) -> Self {
        self.spec.counts_responses = true;
        self.count.get_or_insert_default().extend(responses.into_iter().map(Into::into));
        self
    }

    /// Gives the key its whole quota after one of these responses, such as a login's success. A GET, HEAD,
    /// OPTIONS or TRACE does so only if the rule's `methods` name it.
    pub fn reset_on(mut self, responses: impl IntoIterator<Item = impl Into<Counted>>) -> Self {
        self.reset_on.get_or_insert_default().extend(responses.into_iter().map(Into::into));
        self
    }

    /// Answers with this in place of the usual refusal and of the layer's callback. `None` undoes that.
    pub fn response(mut self, reply: impl Into<Option<Reply>>) -> Self {
        self.response = reply.into();
        self
    }

    /// Sets who a request's tenant is. Requests that wait for this rule take turns by tenant: a slot goes to the
    /// one that holds fewest for its [weight](Self::weights), and a rate is shared by cost. It needs `max_wait`.
    pub fn share_by(mut self, source: impl IntoKeySource) -> Self {
        self.share_by = Some(source.into_key_source());
        self
    }

    /// Sets the header or trailer of the response that gives the true cost, such as
    /// `extract::header("x-tokens-used")`. One that cannot be read leaves the estimate.
    pub fn settle_from(mut self, header: impl IntoKeySource) -> Self {
        self.spec.counts_responses = true;
        self.settle_from = Some(header.into_key_source());
        self
    }

    spec_setters!();
}

/// What a rule says, with its defaults filled in.
impl Rule {
    /// The rule's name.
    pub fn name(&self) -> &str {
        &self.spec.name
    }

    /// The `limit` with its `burst`. `None` under `in_flight` and `breaker`.
    pub fn quota(&self) -> Option<Quota> {
        self.spec.quota()
    }

    /// The algorithm that counts the `limit`. `None` under `in_flight` and `breaker`.
    pub fn resolved_algorithm(&self) -> Option<Algorithm> {
        use Algorithm::*;
        let all = [TokenBucket, LeakyBucket, FixedWindow, SlidingWindow, SlidingLog];
        all.into_iter().find(|algorithm| self.spec.kind() == (*algorithm).into())
    }

    /// The number of `in_flight`.
    pub fn slots(&self) -> Option<u64> {
        self.spec.in_flight
    }

    /// Whether the rule is a `breaker`.
    pub fn is_breaker(&self) -> bool {
        self.spec.breaker.is_some()
    }

    /// Whether the rule only counts and reports.
    pub fn is_shadow(&self) -> bool {
        self.spec.shadow
    }

    /// Whether each node counts for itself, even with a store.
    pub fn is_per_node(&self) -> bool {
        self.spec.is_per_node()
    }

    /// Whether every request may always use the whole quota: there is no `adaptive`, `reserve` or `warm_up`.
    pub fn has_steady_capacity(&self) -> bool {
        !self.spec.adaptive && self.spec.reserve == 0.0 && self.spec.warm_up.is_none()
    }

    /// Whether responses change the rule's count, by `count`, `reset_on` or `breaker`.
    pub fn counts_responses(&self) -> bool {
        self.count.is_some() || self.reset_on.is_some() || self.is_breaker()
    }

    /// The names of the rule's `plans`.
    pub fn plan_names(&self) -> impl Iterator<Item = &str> {
        self.spec.plans.iter().map(|(name, _)| name.as_str())
    }

    /// Starts on a [`Limiter`](crate::Limiter) with the rule's name and limit. It belongs to no layer, so in a
    /// store it shares the counts of limiters that were built alone under that name, and not the rule's.
    pub fn to_limiter(&self) -> LimiterBuilder {
        LimiterBuilder::new(self.spec.clone())
    }

    /// The patterns of the rule's own `path`.
    pub fn paths(&self) -> &[String] {
        &self.route.paths
    }

    /// What requests are counted under.
    pub fn key_source(&self) -> KeySource {
        let guards_the_service = self.is_breaker() || !self.has_steady_capacity();
        let by_default = if guards_the_service { Source::Global } else { Source::Ip };
        self.key.clone().unwrap_or(KeySource(by_default))
    }

    /// Each single source that the rule reads for its key, plan, anchor, cost and conditions, with repeats.
    pub fn sources(&self) -> Vec<KeySource> {
        let key = self.key_source();
        let cost = self.cost.as_ref().and_then(Cost::source);
        let values = [&key]
            .into_iter()
            .chain(&self.plan)
            .chain(&self.anchor)
            .chain(&self.share_by)
            .chain(cost);
        values
            .flat_map(KeySource::parts)
            .chain(self.conditions().flat_map(Match::sources))
            .collect()
    }

    pub(super) fn conditions(&self) -> impl Iterator<Item = &Match> {
        let of_cost = self.cost.iter().flat_map(Cost::conditions);
        [&self.route].into_iter().chain(&self.when).chain(&self.except).chain(of_cost)
    }
}
