//! A whole set of rules as it is written, with the settings that go with it.

use super::{condition::Match, definition::Rule, headers::HeaderFamilies, quota_fn::QuotaFns};
use crate::extract::{
    address::{FORWARDED_HEADER, TrustedProxies},
    source::KeySource,
};

/// Rules and their settings, to build a layer from or to [reload](crate::Handle::reload) one with.
///
/// With the `config` feature it parses from the text of a rules file.
///
/// ```
/// use tower_quota::{Quota, RateLimitLayer, Rule, Rules};
///
/// let layer = RateLimitLayer::new(Quota::per_minute(60));
/// layer.handle().reload(Rules::new().rule(Rule::new("default", Quota::per_minute(120))))?;
/// # Ok::<(), tower_quota::Error>(())
/// ```
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Rules {
    pub(crate) list: Vec<Rule>,
    pub(crate) settings: Settings,
    pub(crate) is_from_text: bool,
}

/// What belongs to no single rule. Where a setting is `None`, the one made on the layer's builder holds.
#[derive(Debug, Clone, Default)]
pub(crate) struct Settings {
    pub exempt: Option<Vec<Match>>,
    pub priority: Option<Vec<Match>>,
    pub trusted_proxies: Option<TrustedProxies>,
    pub forwarded_header: Option<String>,
    pub ipv4_prefix: Option<u8>,
    pub ipv6_prefix: Option<u8>,
    pub headers: Option<HeaderFamilies>,
    pub max_keys: Option<usize>,
    pub max_body: Option<usize>,
}

/// The setters that `Rules` and the layer's builder share, given the path to their `Settings`.
macro_rules! settings_setters {
    ($($settings:ident).+) => {
        /// Adds requests that no rule applies to.
        pub fn exempt(mut self, requests: $crate::Match) -> Self {
            self.$($settings).+.exempt.get_or_insert_default().push(requests);
            self
        }

        /// Adds requests that may use what rules keep in `reserve`.
        pub fn priority(mut self, requests: $crate::Match) -> Self {
            self.$($settings).+.priority.get_or_insert_default().push(requests);
            self
        }

        /// Sets the proxies whose forwarding header is believed: ranges, or a number of hops. By default
        /// there are none, and the client is the socket's peer.
        pub fn trusted_proxies(mut self, proxies: impl Into<$crate::TrustedProxies>) -> Self {
            self.$($settings).+.trusted_proxies = Some(proxies.into());
            self
        }

        /// Sets the one header that trusted proxies write; `x-forwarded-for` by default. It may be
        /// `forwarded`, or one that holds a single address.
        pub fn forwarded_header(mut self, name: impl AsRef<str>) -> Self {
            self.$($settings).+.forwarded_header = Some(name.as_ref().into());
            self
        }

        /// Sets the prefix, from 1 to 32, that IPv4 clients are grouped by; 32 by default.
        pub fn ipv4_prefix(mut self, bits: u8) -> Self {
            self.$($settings).+.ipv4_prefix = Some(bits);
            self
        }

        /// Sets the prefix, from 1 to 128, that IPv6 clients are grouped by; 56 by default.
        pub fn ipv6_prefix(mut self, bits: u8) -> Self {
            self.$($settings).+.ipv6_prefix = Some(bits);
            self
        }

        /// Sets which header fields responses carry: one family, or a list of them.
        pub fn headers(mut self, headers: impl Into<$crate::HeaderFamilies>) -> Self {
            self.$($settings).+.headers = Some(headers.into());
            self
        }

        /// Caps the keys held for each rule that has no cap of its own; a million by default.
        pub fn max_keys(mut self, max_keys: usize) -> Self {
            self.$($settings).+.max_keys = Some(max_keys);
            self
        }

        /// Caps the bytes of a body that are read for `json:` and `form:` sources; 2 MB by default. A request
        /// with more gets a 413, if a rule needs its body.
        pub fn max_body(mut self, bytes: usize) -> Self {
            self.$($settings).+.max_body = Some(bytes);
            self
        }
    };
}

pub(crate) use settings_setters;

impl Rules {
    /// No rules, which limits nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a rule.
    pub fn rule(mut self, rule: Rule) -> Self {
        self.list.push(rule);
        self
    }

    settings_setters!(settings);

    /// The rules, in the order in which they were written.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Rule> {
        self.list.iter()
    }

    /// The rule with this name.
    pub fn get(&self, name: &str) -> Option<&Rule> {
        self.iter().find(|rule| rule.name() == name)
    }

    /// Changes each rule, and keeps the settings.
    ///
    /// ```
    /// use tower_quota::{Quota, Rule, Rules};
    ///
    /// let rules = Rules::new().rule(Rule::new("api", Quota::per_minute(60)));
    /// let on_trial = rules.map(|rule| rule.shadow(true));
    /// assert!(on_trial.iter().all(Rule::is_shadow));
    /// ```
    pub fn map(self, change: impl FnMut(Rule) -> Rule) -> Self {
        Self { list: self.list.into_iter().map(change).collect(), ..self }
    }

    /// Drops the rules that are not `wanted`, and keeps the settings.
    pub fn retain(mut self, wanted: impl FnMut(&Rule) -> bool) -> Self {
        self.list.retain(wanted);
        self
    }

    pub(crate) fn quota_fns(&self) -> QuotaFns {
        let named = |rule: &Rule| rule.quota_fn.clone().map(|quota| (rule.name().into(), quota));
        self.iter().filter_map(named).collect()
    }

    /// Gives each rule that has no `quota_fn` the one that `known` has for its name.
    pub(crate) fn inherit(&mut self, known: &QuotaFns) {
        for rule in self.list.iter_mut().filter(|rule| rule.quota_fn.is_none()) {
            if let Some(quota_fn) = known.get(rule.name()) {
                rule.set_quota_fn(quota_fn.clone());
            }
        }
    }

    /// Each single source that the rules, `exempt` and `priority` read, with repeats. The forwarding
    /// header is among them if proxies are trusted.
    pub fn sources(&self) -> Vec<KeySource> {
        let Settings { trusted_proxies, forwarded_header, .. } = &self.settings;
        let proxies = trusted_proxies.iter().filter(|proxies| **proxies != TrustedProxies::Hops(0));
        let header = forwarded_header.as_deref().unwrap_or(FORWARDED_HEADER);
        let of_settings = self.settings.conditions().flat_map(Match::sources);
        let of_rules = self.iter().flat_map(Rule::sources);
        of_rules.chain(of_settings).chain(proxies.map(|_| crate::extract::header(header))).collect()
    }
}

impl FromIterator<Rule> for Rules {
    fn from_iter<I: IntoIterator<Item = Rule>>(rules: I) -> Self {
        Self { list: rules.into_iter().collect(), ..Self::default() }
    }
}

impl Settings {
    pub(super) fn conditions(&self) -> impl Iterator<Item = &Match> {
        self.exempt.iter().chain(&self.priority).flatten()
    }

    /// These settings, with those of `base` where one is left out.
    pub(crate) fn over(self, base: Self) -> Self {
        Self {
            exempt: self.exempt.or(base.exempt),
            priority: self.priority.or(base.priority),
            trusted_proxies: self.trusted_proxies.or(base.trusted_proxies),
            forwarded_header: self.forwarded_header.or(base.forwarded_header),
            ipv4_prefix: self.ipv4_prefix.or(base.ipv4_prefix),
            ipv6_prefix: self.ipv6_prefix.or(base.ipv6_prefix),
            headers: self.headers.or(base.headers),
            max_keys: self.max_keys.or(base.max_keys),
            max_body: self.max_body.or(base.max_body),
        }
    }
}
