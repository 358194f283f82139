//! The HTTP side of one rule, checked: which requests it takes, and their key, cost and quota.

use std::sync::Arc;

use http::{HeaderName, Method};

use super::{
    collection::Settings,
    cost::CostReader,
    count::{Count, Counted, Ending},
    definition::Rule,
    fit::Fit,
    index::Needs,
    key_reader::{KeyReader, found},
    matcher::{Matcher, Matchers, distinct},
    quota_fn::QuotaFn,
    reader::{Awaited, Context, Reader, result_of},
    rejection::Keyless,
    reply::Canned,
};
use crate::{
    algorithm::{Anchor, Kind, NotAnAnchor},
    error::Error,
    extract::{
        Extracted,
        source::{AsyncExtractor, Extractors, KeySource, Source},
        view::RequestView,
    },
    key::{IPV4_PREFIX, IPV6_PREFIX, Key, KeyRef, Keying},
    quota::Quota,
};

/// The conditions that hold for all the rules of a set.
pub(super) struct ExemptAndPriority {
    pub exempt: Matchers,
    pub priority: Matchers,
}

pub(crate) struct Selector {
    /// The index of the first rule that gets the same key from every request, so that it is read once.
    pub key_id: u32,
    /// The rule's own `path` and `methods`.
    pub(super) route: Matcher,
    pub(super) when: Matchers,
    pub(super) except: Matchers,
    /// Whether it has a `when` or an `except`.
    has_conditions: bool,
    /// Set if a condition of the rule, or an exemption, can only be judged after a look-up.
    pub(super) recheck: Option<Arc<ExemptAndPriority>>,
    pub(super) key: KeyReader,
    plan: Option<Reader>,
    anchor: Option<Reader>,
    tenant: Option<KeyReader>,
    /// The response's header or trailer that gives the true cost.
    pub settle_from: Option<HeaderName>,
    /// Whether a true cost may replace what the rule charges. A list of costs is a price list, and no estimate.
    pub accepts_true_cost: bool,
    pub(super) cost: CostReader,
    quota: Option<QuotaFn>,
    /// The cost, if that is the same for every request and nothing else is read for its quota.
    pub fixed_cost: Option<u64>,
    pub keying: Keying,
    /// The async extractors that must finish before `key` is called.
    pub awaits: Vec<AsyncExtractor>,
    pub count: Option<Arc<Count>>,
    reset_on: Option<Arc<Count>>,
    /// The methods that the rule or its `when` names.
    named_methods: Box<[Method]>,
    pub response: Option<Canned>,
}

impl Selector {
    pub(super) fn new(
        rule: &Rule,
        settings: &Settings,
        exempt_and_priority: &Arc<ExemptAndPriority>,
        extractors: Option<&Extractors>,
    ) -> Result<Self, Error> {
        let spec = &rule.spec;
        let blame = |field| move |problem: String| spec.error(field, problem);
        let route = Matcher::of_fields(&rule.route, Context { paths: None, extractors })
            .map_err(|(field, problem)| spec.error(field, problem))?;
        let context = Context { paths: route.paths(), extractors };
        let when = Matchers::new(&rule.when, context).map_err(blame("when"))?;
        let except = Matchers::new(&rule.except, context).map_err(blame("except"))?;

        let prefixes = (
            rule.ipv4_prefix.or(settings.ipv4_prefix).unwrap_or(IPV4_PREFIX),
            rule.ipv6_prefix.or(settings.ipv6_prefix).unwrap_or(IPV6_PREFIX),
        );
        check_prefixes(rule.ipv4_prefix, rule.ipv6_prefix)
            .map_err(|(field, problem)| spec.error(field, problem))?;
        let KeySource(written) = &rule.key_source();
        let parts = Reader::all(written, context).map_err(blame("key"))?;
        let key = KeyReader::new(written, parts, rule.on_missing_key, prefixes, rule.ignore_case);

        let tenant = rule.share_by.as_ref().map(|KeySource(written)| {
            let parts = Reader::all(written, context).map_err(blame("share_by"))?;
            Ok(KeyReader::new(written, parts, rule.on_missing_key, prefixes, false))
        });
        let tenant = tenant.transpose()?;
        let settle_from = match &rule.settle_from {
            None => None,
            Some(KeySource(Source::Header(name))) => Some(name.clone()),
            Some(_) => {
                return Err(spec.error("settle_from", "write a header, like \"header:x-cost\""));
            }
        };

        let reader = |field, source: &Option<KeySource>| {
            let reader = source.as_ref().map(|KeySource(source)| Reader::one(source, context));
            reader.transpose().map_err(blame(field))
        };
        let (plan, anchor) = (reader("plan", &rule.plan)?, reader("anchor", &rule.anchor)?);
        let cost = CostReader::new(rule.cost.as_ref(), context).map_err(blame("cost"))?;
        check_combinations(rule, key.keying.wide)?;

        let responses = |field, listed: &Option<Vec<Counted>>, new: fn(&[Counted]) -> _| {
            let count: Option<Result<Count, _>> = listed.as_deref().map(new);
            count.transpose().map(|count| count.map(Arc::new)).map_err(blame(field))
        };
        let response = rule.response.as_ref().map(Canned::new).transpose();

        let to_match =
            || [&when, &except, &exempt_and_priority.exempt].into_iter().flat_map(|c| &c.lookups);
        let keys = [&key].into_iter().chain(&tenant).flat_map(|key| &key.parts);
        let values = keys.chain(&plan).chain(&anchor).filter_map(Reader::lookup);
        let for_priority =
            exempt_and_priority.priority.lookups.iter().filter(|_| spec.reserve > 0.0);
        let awaits = distinct(to_match().chain(values).chain(cost.lookups()).chain(for_priority));
        let recheck = to_match().next().map(|_| exempt_and_priority.clone());
        let reads_terms = plan.is_some()
            || anchor.is_some()
            || tenant.is_some()
            || rule.quota_fn.is_some()
            || spec.reserve > 0.0;
        Ok(Self {
            fixed_cost: match cost {
                CostReader::Fixed(cost) if !reads_terms => Some(cost),
                _ => None,
            },
            accepts_true_cost: settle_from.is_some()
                || !matches!(cost, CostReader::Fixed(1) | CostReader::List(_)),
            key_id: 0,
            has_conditions: !(rule.when.is_empty() && rule.except.is_empty()),
            keying: key.keying.clone(),
            count: responses("count", &rule.count, Count::new)?,
            reset_on: responses("reset_on", &rule.reset_on, Count::for_reset)?,
            response: response.map_err(|problem| spec.error("response", problem))?,
            named_methods: [&rule.route]
                .into_iter()
                .chain(&rule.when)
                .flat_map(|it| it.methods.clone())
                .flatten()
                .collect(),
            quota: rule.quota_fn.clone(),
            recheck,
            awaits,
            route,
            when,
            except,
            key,
            plan,
            anchor,
            tenant,
            settle_from,
            cost,
        })
    }

    /// Whether what the rule charges depends on the response.
    pub(crate) fn reads_response(&self) -> bool {
        self.count.is_some() || self.reset_on.is_some() || self.settle_from.is_some()
    }

    /// Whether such a response gives the key its whole quota. Loading a login page succeeds without a password, so
    /// a safe method resets only if the rule names it.
    pub(crate) fn resets_on(&self, method: &Method, ending: Ending) -> bool {
        self.reset_on.as_ref().is_some_and(|reset_on| reset_on.lists(ending))
            && (!method.is_safe() || self.named_methods.contains(method))
    }

    /// The hosts and paths that a request needs for the rule to apply.
    pub(super) fn needs(&self) -> Needs<'_> {
        let (own, when) = (self.route.needs().paths, self.when.needs());
        if own.is_empty() { when } else { Needs { paths: own, ..when } }
    }

    /// Whether the rule applies. Where that takes a look-up, it is true, and `read_key` tests again.
    #[inline]
    pub(crate) fn applies(&self, request: &RequestView<'_>) -> bool {
        (self.route.0.is_empty() || self.route.fit(request, &[]) != Fit::No)
            && (!self.has_conditions || self.meets_conditions(request, &[]))
    }

    fn meets_conditions(&self, request: &RequestView<'_>, awaited: &Awaited) -> bool {
        self.when.may_match(request, awaited) && !self.except.surely_match(request, awaited)
    }

    /// Refuses a request with a field of its body that the rule needs and cannot read. Taken as missing, the field
    /// would get past a condition or a cost.
    pub(crate) fn check_body(&self, awaited: &Awaited) -> Result<(), Keyless> {
        let fields = self.awaits.iter().filter(|extractor| extractor.body_field().is_some());
        fields.filter_map(|field| result_of(field, awaited)).try_for_each(|value| match value {
            Extracted::Refuse(status, message) => Err(Keyless::rejected(*status, message.clone())),
            _ => Ok(()),
        })
    }

    pub(crate) fn key(&self, request: &RequestView<'_>, awaited: &Awaited) -> Result<Key, Keyless> {
        let mut key = KeyRef::EMPTY;
        self.read_key(request, awaited, &mut key).map(|()| key.into_key())
    }

    /// Writes the request's key where it will stay, since a key is large to move.
    #[inline(always)]
    pub(crate) fn read_key<'r>(
        &self,
        request: &RequestView<'r>,
        awaited: &Awaited,
        key: &mut KeyRef<'r>,
    ) -> Result<(), Keyless> {
        if let Some(exempt_and_priority) = &self.recheck
            && (exempt_and_priority.exempt.surely_match(request, awaited)
                || !self.meets_conditions(request, awaited))
        {
            return Err(Keyless::Skip);
        }
        self.key.read(request, awaited, key)
    }

    /// Whether the rule applies to some request of this caller, whatever its path and method, and has one
    /// key for them all. Where that takes a look-up, it is true, and `caller_key` tests again.
    pub(crate) fn applies_to_caller(&self, request: &RequestView<'_>) -> bool {
        !self.key.parts.iter().any(Reader::is_about_the_target) && self.takes_caller(request, &[])
    }

    fn takes_caller(&self, request: &RequestView<'_>, awaited: &Awaited) -> bool {
        (self.when.all().is_empty() || self.when.fit_caller(request, awaited) != Fit::No)
            && self.except.fit_caller(request, awaited) != Fit::Yes
    }

    /// The caller's key, under a rule that [applies to it](Self::applies_to_caller).
    pub(crate) fn caller_key(
        &self,
        request: &RequestView<'_>,
        awaited: &Awaited,
    ) -> Result<Key, Keyless> {
        if let Some(exempt_and_priority) = &self.recheck
            && (exempt_and_priority.exempt.fit_caller(request, awaited) == Fit::Yes
                || !self.takes_caller(request, awaited))
        {
            return Err(Keyless::Skip);
        }
        let mut key = KeyRef::EMPTY;
        self.key.read(request, awaited, &mut key).map(|()| key.into_key())
    }

    /// The keys after the first that a request is also charged under. Only a cookie has any.
    #[inline(always)]
    pub(crate) fn more_keys(
        &self,
        request: &RequestView<'_>,
        awaited: &Awaited,
    ) -> Option<Vec<Key>> {
        self.key.has_cookie.then(|| self.key.other_combinations(request, awaited))
    }

    #[inline]
    pub(crate) fn cost(&self, request: &RequestView<'_>, awaited: &Awaited) -> u64 {
        self.cost.read(request, awaited)
    }

    /// The name of the request's plan.
    #[inline(always)]
    pub(crate) fn plan(
        &self,
        request: &RequestView<'_>,
        awaited: &Awaited,
    ) -> Result<Option<Key>, Keyless> {
        let Some(plan) = &self.plan else { return Ok(None) };
        found(plan.read(request, awaited))
    }

    /// Whose turn the request takes when it waits. Those that cannot be told apart are one tenant.
    #[inline]
    pub(crate) fn tenant(
        &self,
        request: &RequestView<'_>,
        awaited: &Awaited,
    ) -> Result<Option<Key>, Keyless> {
        let Some(tenant) = &self.tenant else { return Ok(None) };
        let mut key = KeyRef::EMPTY;
        match tenant.read(request, awaited, &mut key) {
            Err(Keyless::Skip | Keyless::NoAddress) => Ok(Some(Key::GLOBAL)),
            read => read.map(|()| Some(key.into_key())),
        }
    }

    /// The quota that the rule's `quota_fn` gives the request.
    #[inline]
    pub(crate) fn quota(&self, request: &RequestView<'_>) -> Option<Quota> {
        self.quota.as_ref()?.0(request)
    }

    /// What the request's periods run from. The error is a value that is no date or time.
    #[inline]
    pub(crate) fn anchor(
        &self,
        request: &RequestView<'_>,
        awaited: &Awaited,
    ) -> Result<Option<Anchor>, NotAnAnchor> {
        let Some(reader) = &self.anchor else { return Ok(None) };
        match reader.borrow(request) {
            Some(text @ [_, ..]) => Anchor::parse(text).map(Some),
            _ => found(reader.read(request, awaited))
                .ok()
                .flatten()
                .map(|key| Anchor::parse(&key.to_bytes()))
                .transpose(),
        }
    }
}

/// An error is a field and what is wrong with it.
pub(super) fn check_prefixes(
    ipv4: Option<u8>,
    ipv6: Option<u8>,
) -> Result<(), (&'static str, &'static str)> {
    match (ipv4, ipv6) {
        (Some(0 | 33..), _) => Err(("ipv4_prefix", "it must be from 1 to 32")),
        (_, Some(0 | 129..)) => Err(("ipv6_prefix", "it must be from 1 to 128")),
        _ => Ok(()),
    }
}

/// Refuses the HTTP fields that do not go with the rest of the rule.
fn check_combinations(rule: &Rule, key_is_wide: bool) -> Result<(), Error> {
    let spec = &rule.spec;
    let (count, reset_on) =
        (("count", rule.count.is_some()), ("reset_on", rule.reset_on.is_some()));
    let (plan, quota_fn) = (("plan", rule.plan.is_some()), ("quota_fn", rule.quota_fn.is_some()));
    let settle_from = ("settle_from", rule.settle_from.is_some());
    let kind = spec.kind();
    let waits = kind == Kind::Leaky || !spec.max_wait.is_zero();
    spec.forbid(
        &[("share_by", rule.share_by.is_some() && !waits)],
        "it needs `max_wait`, since only requests that wait take turns",
    )?;
    spec.forbid(
        &[("weights", !spec.weights.is_empty() && rule.share_by.is_none())],
        "it needs `share_by`",
    )?;
    if matches!(kind, Kind::Slots | Kind::Breaker) {
        let cost = ("cost", rule.cost.is_some());
        spec.forbid(&[count, reset_on, cost, settle_from], "it needs a `limit`")?;
    }
    if kind == Kind::Breaker {
        spec.forbid(&[plan, quota_fn], "it needs a `limit` or `in_flight`")?;
    }
    if let Some((field, _)) = [count, reset_on].iter().find(|(_, set)| *set) {
        spec.forbid(
            &[("prefetch", spec.prefetch), ("shards", spec.shard_count() > 1)],
            &format!("it does not work with `{field}`"),
        )?;
    }
    if key_is_wide {
        spec.forbid(&[reset_on], "this key names no client, so one client could reset it for all")?;
    }
    spec.forbid(
        &[
            ("plans", !spec.plans.is_empty() && rule.plan.is_none()),
            ("weights", !spec.weights.is_empty() && rule.plan.is_none()),
        ],
        "it needs a `plan` to take the name from",
    )
}
