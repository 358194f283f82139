//! Runs a call's charges on states in this process, for the stores that have no script.

use super::{
    answer::{Replies, Reply, StoreError},
    charge::Charge,
};
use crate::algorithm::{Action, Known, Operation, State};

/// Runs one call. Several charges are probed first, so that none is spent if one is refused. `run` gets each
/// charge's place in the call, and what to do to its key.
pub(super) fn all_or_none(
    call: &[Charge],
    mut run: impl FnMut(usize, &Operation) -> Result<Reply, StoreError>,
) -> Replies {
    let mut run_all = |is_probe: bool| -> Replies {
        let operations = call.iter().map(|charge| match charge.operation() {
            operation if is_probe && operation.action != Action::Peek => {
                operation.with(Action::Probe)
            }
            operation => *operation,
        });
        operations.enumerate().map(|(place, operation)| run(place, &operation)).collect()
    };
    if call.len() > 1 {
        let probes = run_all(true);
        if !probes.iter().flatten().all(|reply| reply.result.allowed) {
            return probes;
        }
    }
    run_all(false)
}

/// Does `operation` on a key's state, after merging `known`. Also returns when the state can be forgotten, if it has
/// changed.
pub(super) fn apply(
    state: &mut State,
    charge: &Charge,
    operation: &Operation,
    known: &[Known],
    now: u64,
) -> (Reply, Option<u64>) {
    let (result, mut idle_at) = state.apply_with(operation, known, now);
    if state.record_name(|| charge.name()) {
        idle_at = Some(state.idle_at(&operation.params));
    }
    (
        Reply {
            result,
            snapshot: Some(state.snapshot(&operation.params, now)),
            times: 1,
            ..Reply::default()
        },
        idle_at,
    )
}
