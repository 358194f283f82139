//! What a node remembers of a shared store's answers, and how it goes on when the store fails.

use super::{
    Answer,
    local::{Entry, Id, Refused, Table},
};
use crate::{
    algorithm::{Action, Kind, Pace, Reading, State, Step},
    clock::SECOND,
};

/// How long a node refuses a key by itself before one request asks the store again.
const ASK_AGAIN: u64 = SECOND;

/// What a rule does while its store cannot answer.
///
/// Under each of them, a key that the store has refused stays refused until its wait is over.
///
/// ```
/// use tower_quota::{OnStoreError, Quota, Rule};
///
/// let rule = Rule::new("login", Quota::per_minute(5)).on_store_error(OnStoreError::Deny);
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "config", derive(serde::Deserialize), serde(rename_all = "kebab-case"))]
#[non_exhaustive]
pub enum OnStoreError {
    /// Each node applies the whole quota, going on from what it last saw. This is the default.
    Local,
    /// Each node applies its share, by the nodes last seen alive. This is the default for key `global`.
    Split,
    /// Requests pass uncounted.
    Allow,
    /// Requests get 503 or `UNAVAILABLE`. This is the default for a [`Limiter`](crate::Limiter)'s slots.
    Deny,
}

/// The mirror's refusal of a key that the store has refused before, if it cannot cover `step`.
fn refusal(entry: &mut Entry, step: &Step, now: u64) -> Option<Reading> {
    entry.refused?;
    Some(entry.apply(&step.with(Action::Peek), now)).filter(|reading| !reading.allowed)
}

/// Refuses `step` without the store if that is sure to be right. `None` sends it to the store.
#[inline]
pub(crate) fn screen(table: &Table, id: Id, step: &Step) -> Option<Reading> {
    table.edit_boxed(id, |entry| {
        let refused = entry.refused.as_mut()?;
        let now = table.now();
        if now >= refused.exact_until {
            return None;
        }
        // The second test is for a wall clock that was set back.
        if now >= refused.ask_at || refused.ask_at - now > ASK_AGAIN {
            refused.ask_at = now + ASK_AGAIN;
            return None;
        }
        // A refusal that would start a block has to reach the store, so that all nodes see it.
        refusal(entry, step, now).filter(|reading| reading.blocked || step.pace.block_for == 0)
    })?
}

/// Takes in the store's answer to `step`.
pub(crate) fn record(table: &Table, id: Id, step: &Step, answer: &Answer) {
    let Answer { reading, snapshot, followed } = answer;
    let pace = &step.pace;
    if *followed || pace.kind == Kind::Slots {
        return;
    }
    table.edit(id, pace, |entry, now| {
        entry.state = State::restore(pace, *snapshot, reading, now);
        entry.idle_at = entry.state.idle_at(pace);
        let exact_for = match pace.kind {
            _ if reading.blocked => reading.wait,
            // The mirror of a log knows only its two ends, and this node's windows may start elsewhere.
            Kind::Log => snapshot[1],
            Kind::Fixed | Kind::Sliding => snapshot[2],
            _ => u64::MAX,
        };
        let refused = !reading.allowed && step.action != Action::Peek;
        entry.throttled |= refused;
        if refused || entry.refused.is_some() {
            let exact_until = now.saturating_add(exact_for);
            entry.refused = Some(Refused { ask_at: now + ASK_AGAIN, exact_until });
        }
    });
}

/// Applies to the mirror a change that is on its way to the store. The store's word counts again.
pub(crate) fn amend(table: &Table, id: Id, step: &Step) -> Reading {
    table.edit(id, &step.pace, |entry, now| {
        entry.refused = None;
        entry.apply(step, now)
    })
}

/// How a policy decided.
pub(crate) enum Fallback {
    /// By this step on the mirror.
    Counted(Step, Reading),
    Allow,
    Deny,
}

pub(crate) fn fall_back(
    table: &Table,
    id: Id,
    step: &Step,
    policy: OnStoreError,
    nodes: u32,
) -> Fallback {
    let nodes = if policy == OnStoreError::Split { nodes.max(1) } else { 1 };
    let otherwise = match policy {
        OnStoreError::Allow => Fallback::Allow,
        OnStoreError::Deny => Fallback::Deny,
        OnStoreError::Local | OnStoreError::Split => {
            let share = split(step, nodes);
            let mut reading = table.apply(id, &share);
            reading.remaining /= if step.pace.kind == Kind::Slots { 1 } else { nodes };
            return Fallback::Counted(share, reading);
        }
    };
    let refused = table.edit_boxed(id, |entry| refusal(entry, step, table.now())).flatten();
    refused.map_or(otherwise, |reading| Fallback::Counted(*step, reading))
}

/// `step` for one of `nodes`. Counting each request once for every node shares out the rate, and also
/// what the fleet had left when the store failed. Slots are counted by each node for itself.
fn split(step: &Step, nodes: u32) -> Step {
    let Step { pace, cost, need, .. } = *step;
    match pace.kind {
        Kind::Slots => {
            Step { pace: Pace { burst: (pace.burst / nodes).max(need), ..pace }, ..*step }
        }
        _ => Step {
            cost: cost.saturating_mul(nodes),
            need: need.saturating_mul(nodes).min(pace.burst),
            ..*step
        },
    }
}
