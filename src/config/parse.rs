//! The rules file. Each field goes to the builder method of its name.

use std::str::FromStr;

use toml::Value;

use super::{
    bounds,
    table::{
        Fields, Problem, duration, list, method, nested, parsed, plain, some, table, whole, word,
    },
};
use crate::{
    algorithm::Breaker,
    error::Error,
    extract::{address::TrustedProxies, source::KeySource},
    quota::{Overage, Quota},
    rule::{Cost, Counted, Headers, Match, Reply, Rule, RuleSet, Rules},
};

/// Reads a rules file, of up to 16 MB, 10,000 rules and 16 levels of nesting.
///
/// ```
/// use tower_quota::{RateLimitLayer, Rules};
///
/// let rules: Rules = r#"
///     [[rule]]
///     name = "api"
///     path = "/api/{*rest}"
///     limit = "100/s"
/// "#.parse()?;
/// let layer = RateLimitLayer::builder().rules(rules).build()?;
/// # Ok::<(), tower_quota::Error>(())
/// ```
impl FromStr for Rules {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        bounds::check(text)?;
        let text = text.trim_start_matches('\u{feff}');
        let mut fields = Fields::new(text.parse().map_err(|error| syntax(text, &error))?);
        let setting = |(field, problem): Problem| Error::setting(&field, problem);
        let tables = fields.take("rule", list(table)).map_err(setting)?;
        let mut rules = settings(fields).map_err(setting)?;
        // A file that is cut off before its first rule must not switch limiting off.
        let empty = || {
            Error::Text(
                "the text is empty of rules; to switch limiting off, write `rule = []`".into(),
            )
        };
        for (index, table) in tables.ok_or_else(empty)?.into_iter().enumerate() {
            let name = table.get("name").and_then(Value::as_str).map(str::to_owned);
            let name = name.unwrap_or_else(|| format!("number {}", index + 1));
            rules = rules.rule(
                rule(Fields::new(table))
                    .map_err(|(field, problem)| Error::rule(&name, &field, problem))?,
            );
        }
        RuleSet::validate(&rules)?;
        Ok(Self { is_from_text: true, ..rules })
    }
}

/// Words a syntax error. The parser's own error is not kept, even as a source: it quotes the line, which may
/// be huge or hold a secret key.
fn syntax(text: &str, error: &toml::de::Error) -> Error {
    let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or(text);
    let line = before.matches('\n').count() + 1;
    let column = before.rsplit('\n').next().map_or(0, |start| start.chars().count()) + 1;
    let source = text.split('\n').nth(line - 1).unwrap_or_default();
    // What a paste from a web page or a chat brings along is hard to see in an editor.
    let pasted =
        |c: &char| !c.is_ascii() && c.is_whitespace() || "“”‘’\u{200b}\u{feff}".contains(*c);
    let hint = match source.chars().find(pasted) {
        Some(c) => format!("; the line has U+{:04X}, so retype its spaces and quotes", c as u32),
        None if source.trim_start().starts_with("```") => "; remove the Markdown fence".into(),
        None => String::new(),
    };
    Error::Text(format!(
        "the rules are not valid TOML, at line {line}, column {column}: {}{hint}",
        error.message().trim()
    ))
}

fn settings(mut fields: Fields) -> Result<Rules, Problem> {
    let mut rules = Rules::new();
    rules = fields.set(rules, "trusted_proxies", proxies, Rules::trusted_proxies)?;
    rules = fields.set(rules, "forwarded_header", plain::<String>, Rules::forwarded_header)?;
    rules = fields.set(rules, "ipv4_prefix", whole, Rules::ipv4_prefix)?;
    rules = fields.set(rules, "ipv6_prefix", whole, Rules::ipv6_prefix)?;
    rules = fields.set(rules, "headers", some(word::<Headers>), Rules::headers)?;
    rules = fields.set(rules, "max_keys", whole, Rules::max_keys)?;
    rules = fields.set(rules, "max_body", size, Rules::max_body)?;
    rules.settings.exempt = fields.take("exempt", list(requests))?;
    rules.settings.priority = fields.take("priority", list(requests))?;
    fields.finish().map(|()| rules)
}

fn rule(mut fields: Fields) -> Result<Rule, Problem> {
    let name = fields.take("name", plain::<String>)?;
    let mut rule =
        Rule::named(name.ok_or_else(|| ("name".to_owned(), "each rule needs one".to_owned()))?);
    rule = fields.set(rule, "path", some(plain::<String>), each(Rule::path))?;
    rule = fields.set(rule, "methods", list(method), Rule::methods)?;
    rule = fields.set(rule, "when", some(requests), each(Rule::when))?;
    rule = fields.set(rule, "except", list(requests), each(Rule::except))?;
    rule = fields.set(rule, "key", list(parsed::<KeySource>), Rule::key)?;
    rule = fields.set(rule, "on_missing_key", word, Rule::on_missing_key)?;
    rule = fields.set(rule, "ignore_case", plain, Rule::ignore_case)?;
    rule = fields.set(rule, "ipv4_prefix", whole, Rule::ipv4_prefix)?;
    rule = fields.set(rule, "ipv6_prefix", whole, Rule::ipv6_prefix)?;
    rule = fields.set(rule, "limit", parsed, Rule::limit)?;
    rule = fields.set(rule, "algorithm", word, Rule::algorithm)?;
    rule = fields.set(rule, "burst", whole, Rule::burst)?;
    rule = fields.set(rule, "cost", cost, Rule::cost)?;
    rule = fields.set(rule, "max_wait", duration, Rule::max_wait)?;
    rule = fields.set(rule, "share_by", list(parsed::<KeySource>), Rule::share_by)?;
    rule = fields.set(rule, "weights", weights, Rule::weights)?;
    rule = fields.set(rule, "settle_from", parsed::<KeySource>, Rule::settle_from)?;
    rule = fields.set(rule, "scope", word, Rule::scope)?;
    rule = fields.set(rule, "on_store_error", word, Rule::on_store_error)?;
    rule = fields.set(rule, "prefetch", plain, Rule::prefetch)?;
    rule = fields.set(rule, "shards", whole, Rule::shards)?;
    rule = fields.set(rule, "plan", parsed::<KeySource>, Rule::plan)?;
    rule = fields.set(rule, "plans", quotas, Rule::plans)?;
    rule = fields.set(rule, "overrides", quotas, Rule::overrides)?;
    rule = fields.set(rule, "timezone", plain::<String>, Rule::timezone)?;
    rule = fields.set(rule, "anchor", anchor, |rule, anchor| match anchor {
        Anchor::Fixed(time) => rule.anchor_at(time),
        Anchor::From(source) => rule.anchor(source),
    })?;
    rule = fields.set(rule, "overage", overage, Rule::overage)?;
    rule = fields.set(rule, "history", whole, Rule::history)?;
    rule = fields.set(rule, "notify_at", some(share), Rule::notify_at)?;
    rule = fields.set(rule, "shadow", plain, Rule::shadow)?;
    rule = fields.set(rule, "count", list(plain::<Counted>), Rule::count)?;
    rule = fields.set(rule, "reset_on", list(plain::<Counted>), Rule::reset_on)?;
    rule = fields.set(rule, "block_for", some(duration), Rule::block_for)?;
    rule = fields.set(rule, "warm_up", duration, Rule::warm_up)?;
    rule = fields.set(rule, "in_flight", whole, Rule::in_flight)?;
    rule = fields.set(rule, "breaker", breaker, Rule::breaker)?;
    rule = fields.set(rule, "adaptive", plain, Rule::adaptive)?;
    rule = fields.set(rule, "reserve", plain, Rule::reserve)?;
    rule = fields.set(rule, "response", plain::<Reply>, Rule::response)?;
    rule = fields.set(rule, "max_keys", whole, Rule::max_keys)?;
    rule = fields.set(rule, "reveal_key", plain, Rule::reveal_key)?;
    fields.finish().map(|()| rule)
}

/// A number of bytes. A kB is 1,024 of them, so that "2 MB" is axum's limit.
fn size(value: Value) -> Result<usize, String> {
    let Value::String(text) = value else { return whole(value) };
    let text = text.trim().to_ascii_lowercase();
    let bytes =
        [("kb", 10), ("kib", 10), ("mb", 20), ("mib", 20)].iter().find_map(|(unit, bits)| {
            text.strip_suffix(unit)?.trim().parse::<usize>().ok()?.checked_mul(1 << bits)
        });
    bytes.ok_or_else(|| "write a number of bytes, or a size like \"64 kB\" or \"2 MB\"".into())
}

fn weights(value: Value) -> Result<Vec<(String, u32)>, String> {
    let Value::Table(table) = value else {
        return Err("write a whole number for each plan, like { free = 1, pro = 4 }".into());
    };
    let weight = |(plan, value): (String, Value)| match whole(value) {
        Ok(weight) => Ok((plan, weight)),
        Err(problem) => Err(format!("{plan:?}: {problem}")),
    };
    table.into_iter().map(weight).collect()
}

fn overage(value: Value) -> Result<Overage, String> {
    match value.as_str() {
        Some(text) if text.trim().eq_ignore_ascii_case("unlimited") => Ok(Overage::UNLIMITED),
        _ => whole::<u64>(value)
            .map(Overage::from)
            .map_err(|_| "write a whole number, or \"unlimited\"".into()),
    }
}

/// `80` is more likely meant as a percentage than as 80 times the limit.
fn share(value: Value) -> Result<f64, String> {
    match value {
        Value::Float(share) => Ok(share),
        Value::Integer(times @ ..=10) => Ok(times as f64),
        _ => Err("write shares of the limit like [0.8, 1.0], and not percentages".into()),
    }
}

enum Anchor {
    Fixed(String),
    From(KeySource),
}

/// No key source starts with a digit, so a date in quotes is one too.
fn anchor(value: Value) -> Result<Anchor, String> {
    match value {
        Value::Datetime(time) => Ok(Anchor::Fixed(time.to_string())),
        Value::Integer(number) => Ok(Anchor::Fixed(number.to_string())),
        Value::String(text) if text.trim().starts_with(|c: char| c.is_ascii_digit()) => {
            Ok(Anchor::Fixed(text))
        }
        value => parsed(value).map(Anchor::From),
    }
}

fn proxies(value: Value) -> Result<TrustedProxies, String> {
    // A number in quotes is meant as hops too, and its error should say so.
    if value.is_integer() || value.as_str().is_some_and(|text| text.trim().parse::<u64>().is_ok()) {
        whole(value).map(TrustedProxies::Hops)
    } else {
        list(plain)(value).map(TrustedProxies::Ranges)
    }
}

/// Makes a setter that adds one value into one that adds a list.
fn each<B, T>(add: impl Fn(B, T) -> B) -> impl FnOnce(B, Vec<T>) -> B {
    move |target, values| values.into_iter().fold(target, add)
}

/// Reads a table whose own fields `read` takes.
fn inner<T>(
    value: Value,
    read: impl FnOnce(&mut Fields) -> Result<T, Problem>,
) -> Result<T, String> {
    let mut fields = Fields::new(table(value)?);
    read(&mut fields).and_then(|value| fields.finish().map(|()| value)).map_err(nested)
}

fn requests(value: Value) -> Result<Match, String> {
    inner(value, condition)
}

fn condition(fields: &mut Fields) -> Result<Match, Problem> {
    let mut found = Match::new();
    found = fields.set(found, "path", some(plain::<String>), each(Match::path))?;
    found = fields.set(found, "prefix", some(plain::<String>), each(Match::prefix))?;
    found = fields.set(found, "host", some(plain::<String>), each(Match::host))?;
    found = fields.set(found, "methods", list(method), Match::methods)?;
    found = fields.set(found, "ips", list(plain::<String>), Match::ips)?;
    found = fields.set(found, "has", some(parsed::<KeySource>), each(Match::has))?;
    let add =
        |found: Match, (source, globs): (KeySource, Vec<String>)| found.matches(source, globs);
    fields.set(found, "matches", globs_by_source, each(add))
}

fn globs_by_source(value: Value) -> Result<Vec<(KeySource, Vec<String>)>, String> {
    let form = "write it like { \"header:user-agent\" = [\"*bot*\", \"*Bot*\"] }";
    let entries = table(value).ok().filter(|entries| !entries.is_empty()).ok_or(form)?;
    let entry = |(source, globs): (String, Value)| {
        Ok((parsed(source.into())?, list(plain)(globs).map_err(|why| format!("{why}; {form}"))?))
    };
    entries.into_iter().map(entry).collect()
}

fn cost(value: Value) -> Result<Cost, String> {
    let form = "write a whole number, a key source like \"header:x-cost\", or a list like \
                [{ path = \"/export\", cost = 10 }]";
    let entry = |value| {
        inner(value, |fields| {
            let (when, cost) = (condition(fields)?, fields.take("cost", whole)?);
            Ok((when, cost))
        })
        .and_then(|(when, cost)| Ok((when, cost.ok_or("a table has no `cost`")?)))
    };
    match &value {
        Value::Integer(_) => whole::<u64>(value).map(Cost::from),
        Value::String(text) if text.trim().parse::<f64>().is_err() => {
            parsed::<KeySource>(value).map(Cost::from)
        }
        Value::Array(_) | Value::Table(_) => {
            list(entry)(value).map(Cost::from).map_err(|why| format!("{why}; {form}"))
        }
        _ => Err(form.into()),
    }
}

fn breaker(value: Value) -> Result<Breaker, String> {
    inner(value, |fields| {
        let breaker = fields.set(Breaker::new(), "failure_rate", plain, Breaker::failure_rate)?;
        let breaker = fields.set(breaker, "window", whole, Breaker::window)?;
        fields.set(breaker, "open_for", duration, Breaker::open_for)
    })
}

/// Reads `plans` or `overrides`. No error names an entry, whose key may be a secret.
fn quotas(value: Value) -> Result<Vec<(String, Quota)>, String> {
    table(value)?.into_iter().map(|(name, value)| Ok((name, quota(value)?))).collect()
}

fn quota(value: Value) -> Result<Quota, String> {
    let form = "write a limit like \"100/s\" or { limit = \"100/s\", burst = 200 }, and put a key that \
                has a dot in quotes, as in \"203.0.113.7\" = \"100/s\"";
    match value {
        Value::Integer(_) => whole(value).map(Quota::in_flight),
        Value::Table(entry) => {
            // An unknown field may be the rest of a dotted key, so it is not named either.
            let mut fields = Fields::new(entry);
            let limit = fields.take("limit", parsed::<Quota>).map_err(nested)?.ok_or(form)?;
            let limit = fields.set(limit, "burst", whole, Quota::burst).map_err(nested)?;
            let limit = fields.set(limit, "overage", overage, Quota::overage).map_err(nested)?;
            fields.finish().map(|()| limit).map_err(|_| form.into())
        }
        value => parsed(value),
    }
}
