//! Records and reads what keys have used, wherever they live.

use std::{
    collections::{HashSet, VecDeque},
    sync::Arc,
};

use futures_util::{Stream, StreamExt, TryStreamExt, stream};

use super::{
    admin,
    check::{Check, Status},
    limit::Limit,
};
use crate::{
    algorithm::{Action, Kind, Ledger, MILLIONTHS, Operation, name_of},
    clock::Now,
    decision::Reason,
    remote::Ask,
    store::StoreError,
    table::Id,
    usage::{Threshold, Usage},
};

/// Redis's `SCAN` can repeat keys of its last pages when its table shrinks, so this many pages are remembered.
const RECENT_PAGES: usize = 64;

impl Check<'_> {
    /// Records a request that begins to run.
    #[inline(never)]
    pub(super) fn meter_start(&mut self, now: Now) {
        if self.is_held() {
            self.meter(now);
        } else if !self.limit().counts_responses {
            self.count_in_shadow(self.cost);
        }
    }

    /// Whether the request runs only because its rule is in shadow, and its usage has yet to be recorded.
    pub(crate) fn owes_in_shadow(&self) -> bool {
        let is_over = matches!(
            self.status,
            Status::Refused(Reason::Exhausted | Reason::Impossible | Reason::Blocked)
        );
        is_over && self.limit().is_shadow() && self.params().is_billed()
    }

    /// Records `cost` for a request that [owes it](Self::owes_in_shadow).
    pub(crate) fn count_in_shadow(&mut self, cost: u64) {
        if self.owes_in_shadow() && cost > 0 {
            self.charge_late(cost);
            self.status = Status::Withdrawn;
        }
    }

    /// Records the key's name in memory, and tells the thresholds that its settled usage has reached.
    pub(super) fn meter(&self, now: Now) {
        let (limit, params) = (self.limit(), self.params());
        if let Some(remote) = self.remote() {
            if limit.thresholds.is_some() {
                let operation = &Operation::new(*params, Action::Peek, 0);
                Ask { remote, key: &self.key.get(), id: self.id, operation, now }
                    .claim_thresholds();
            }
            return;
        }
        let shares = limit.thresholds.as_ref().map_or(&[][..], |thresholds| &thresholds.shares);
        let reached = limit.table.edit(self.id, params, now, |entry, now| {
            if params.history > 0 {
                entry.state.record_name(|| name_of(&self.key.get()));
            }
            let mut reached = Vec::new();
            while let Some((ledger, pending)) = entry.state.ledger_mut(now) {
                let Some((claim, amount)) = ledger.due(shares, pending).next() else { break };
                if !ledger.claim(claim, amount) {
                    break;
                }
                reached.extend(ledger.told(claim, params).map(|period| (claim.share, period)));
            }
            reached
        });
        for (thresholds, (share, period)) in limit.thresholds.iter().cycle().zip(reached) {
            let (rule, key) = (limit.name().clone(), self.key.get().into_owned());
            (thresholds.tell)(&Threshold {
                rule,
                key,
                share: share as f64 / MILLIONTHS as f64,
                period,
            });
        }
    }

    /// The key's ledger as its store or its table has it, and the time there in microseconds.
    pub(super) async fn ledger(&self) -> Result<(Ledger, u64), StoreError> {
        let (limit, now) = (self.limit(), self.limit().clock.read());
        let Some(remote) = self.remote() else {
            let known = limit.table.export(self.id, self.params(), now);
            let ledger = known.and_then(|known| known.snapshot.ledger).unwrap_or_default();
            return Ok((*ledger, now.wall / 1_000));
        };
        admin::run(self, Action::Peek, 0, now).await?;
        let (operation, now) =
            (&Operation::new(*self.params(), Action::Peek, 0), limit.clock.read());
        Ok(Ask { remote, key: &self.key.get(), id: self.id, operation, now }.ledger())
    }

    pub(super) async fn usage(&self) -> Result<Usage, StoreError> {
        if self.kind() != Kind::Fixed {
            return Err(StoreError::NoUsage);
        }
        let (ledger, now) = self.ledger().await?;
        Ok(ledger.usage(self.key.get().into_owned(), self.params(), now))
    }
}

/// The usage of each key of `limit`, in no order. It ends after an error.
pub(crate) fn all_usage(
    limit: Result<Arc<Limit>, StoreError>,
) -> impl Stream<Item = Result<Usage, StoreError>> + Send + Unpin + use<> {
    let start = (Some(None), VecDeque::<Vec<Id>>::new(), HashSet::<Id>::new());
    let pages = stream::try_unfold(start, move |(cursor, mut recent, mut seen)| {
        let limit = limit.clone();
        async move {
            let (limit, Some(cursor)) = (limit?, cursor) else { return Ok(None) };
            let params = Some(limit.tiers()[0].params).filter(|params| params.history > 0);
            let params = params.ok_or(StoreError::NoHistory)?;
            let page = limit.page(Some(params), cursor).await?;
            let (mut ids, mut usage) = (Vec::new(), Vec::with_capacity(page.ledgers.len()));
            for (in_name, ledger) in page.ledgers {
                let is_kept = ledger.keep_until() > page.now;
                let id = in_name.as_ref().map(Id::of);
                let is_new = id.is_none_or(|id| seen.insert(id));
                ids.extend(id);
                if let Some(client) = ledger.key().or(in_name).filter(|_| is_kept && is_new) {
                    usage.push(Ok(ledger.usage(client, &params, page.now)));
                }
            }
            recent.push_back(ids);
            if recent.len() > RECENT_PAGES {
                recent.pop_front().iter().flatten().for_each(|id| _ = seen.remove(id));
            }
            Ok(Some((stream::iter(usage), (page.next.map(Some), recent, seen))))
        }
    });
    pages.try_flatten().boxed()
}
