//! Turns the layer's callbacks into verdicts.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use ahash::HashMap;
use tower_quota::{Event, Key, Outcome, Quota, Refusal, Rules};

use super::verdict::{Decisions, Keys, RuleDecision, Verdict};

/// How much of a key is kept for the report, in bytes. A client chooses the length of its path.
const LONGEST_KEY: usize = 256;

struct RecordedRule {
    index: usize,
    quota: Option<Quota>,
    slots: Option<u64>,
    /// Whether the rule can tell how long a response takes.
    sees_duration: bool,
    keys: Keys,
}

/// Collects what the layer's callbacks tell of the request that is being polled.
#[derive(Default)]
pub struct Recorder {
    rules: HashMap<String, RecordedRule>,
    decisions: Decisions,
    /// Whether one of the rules in `decisions` can tell how long the response takes.
    sees_duration: bool,
    /// Whether the request has reached the application.
    passed: bool,
}

impl Recorder {
    pub fn new(rules: &Rules) -> Self {
        let recorded = rules.iter().enumerate().map(|(index, rule)| {
            let (quota, slots, keys) = (rule.quota(), rule.slots(), Keys::default());
            let sees_duration =
                slots.is_some() || rule.counts_responses() || !rule.has_steady_capacity();
            (rule.name().to_owned(), RecordedRule { index, quota, slots, sees_duration, keys })
        });
        Self { rules: recorded.collect(), ..Self::default() }
    }

    pub fn decided(&mut self, event: &Event<'_>) {
        let (Some(rule), Some(key)) = (self.rules.get_mut(event.rule), event.key) else { return };
        let is_own = event.quota == rule.quota && rule.slots.is_none_or(|n| n == event.capacity);
        self.sees_duration |= rule.sees_duration;
        self.decisions.push(RuleDecision {
            rule: rule.index,
            client: index_of(key, &mut rule.keys),
            refuses: event.outcome != Outcome::Allowed,
            used: is_own.then(|| event.capacity.saturating_sub(event.remaining)),
        });
    }

    /// Adds the rules that matched a refused request and had no objection, which have no event.
    pub fn refused(&mut self, refusal: &Refusal) {
        for decision in refusal.verdict().decisions() {
            if let Some(rule) = self.rules.get_mut(decision.rule())
                && self.decisions.iter().all(|known| known.rule != rule.index)
            {
                let client = index_of(decision.key(), &mut rule.keys);
                let refuses = !decision.is_allowed();
                self.decisions.push(RuleDecision { rule: rule.index, client, refuses, used: None });
            }
        }
    }

    /// Notes that the request has reached the application. Returns whether the time of its response
    /// matters to a rule.
    pub fn passed(&mut self) -> bool {
        self.passed = true;
        self.sees_duration
    }

    /// Adds what was recorded to `verdict`, and makes room for the next request.
    pub fn move_into(&mut self, verdict: &mut Verdict, now: u64) {
        verdict.decisions.extend_from_slice(&self.decisions);
        if self.passed {
            verdict.waited = Some(Duration::from_nanos(now - verdict.start));
        }
        self.decisions.clear();
        (self.sees_duration, self.passed) = (false, false);
    }

    /// The keys of each rule, in the order of the rules.
    pub fn take_keys(&mut self) -> Vec<Keys> {
        let mut rules: Vec<_> = self.rules.drain().map(|(_, rule)| rule).collect();
        rules.sort_by_key(|rule| rule.index);
        rules.into_iter().map(|rule| rule.keys).collect()
    }
}

fn index_of(key: &Key, keys: &mut Keys) -> usize {
    keys.get_index_of(key).unwrap_or_else(|| keys.insert_full(bounded(key)).0)
}

/// `key`, or if it is long, its start and a hash that tells it from others with that start.
fn bounded(key: &Key) -> Key {
    let text = key.to_string();
    if text.len() <= LONGEST_KEY {
        return key.clone();
    }
    let mut hasher = DefaultHasher::new();
    key.hash(&mut hasher);
    format!("{}…{:016x}", &text[..text.floor_char_boundary(LONGEST_KEY)], hasher.finish()).into()
}
