//! Limits for callers that have a key of their own.

use std::{fmt, sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use futures_util::{Stream, future::join_all};
use smallvec::SmallVec;

use super::{
    admin::{self, BlockedClient},
    check::Check,
    evaluate::{Phase, evaluate},
    limit::Limit,
    metering::all_usage,
    pending::PendingDecision,
    permit::Permit,
    settings::LONGEST,
    terms::Terms,
    verdict,
};
use crate::{
    algorithm::{Action, Anchor, Issued, Kind, NotAnAnchor},
    clock::{Now, nanos},
    decision::{Decision, Reason, Refusal, Responder},
    key::Key,
    quota::Quota,
    store::StoreError,
    usage::Usage,
};

/// A rate limiter without HTTP, for handlers, stream messages and jobs. Clones share their state.
///
/// Without a store, its futures are ready at once unless they wait for a turn.
///
/// ```
/// use tower_quota::{Limiter, Quota};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower_quota::Refusal> {
/// let limiter = Limiter::new(Quota::per_hour(10));
/// let permit = limiter.check_n("ann", 4).await?;
/// assert_eq!(permit.remaining(), 6);
///
/// permit.refund();
/// assert_eq!(limiter.peek("ann").await.remaining(), 10);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Limiter {
    /// A reload swaps the limit, so that a limiter from a layer's handle follows it.
    current: Arc<ArcSwap<Limit>>,
    /// How the layer that this limiter belongs to answers a refusal.
    responder: Option<Responder>,
    plan: Option<Key>,
    tenant: Option<Key>,
    quota: Option<Quota>,
    anchor: Result<Option<Anchor>, NotAnAnchor>,
    priority: bool,
}

impl Limiter {
    pub(crate) fn over(limit: Arc<Limit>, responder: Option<Responder>) -> Self {
        Self {
            current: Arc::new(ArcSwap::new(limit)),
            responder,
            plan: None,
            tenant: None,
            quota: None,
            anchor: Ok(None),
            priority: false,
        }
    }

    /// Makes this limiter and its clones apply `limit` from now on.
    pub(crate) fn replace(&self, limit: Arc<Limit>) {
        self.current.store(limit);
    }

    pub(crate) fn has_clones(&self) -> bool {
        Arc::strong_count(&self.current) > 1
    }

    /// The same limiter, for a client on this plan.
    #[must_use]
    pub fn with_plan(&self, plan: impl Into<Key>) -> Self {
        Self { plan: Some(plan.into()), ..self.clone() }
    }

    /// The same limiter, for calls of this tenant. Calls that wait for one key take turns by tenant, each
    /// with the [weight](crate::LimiterBuilder::weights) of its [plan](Self::with_plan).
    #[must_use]
    pub fn with_tenant(&self, tenant: impl Into<Key>) -> Self {
        Self { tenant: Some(tenant.into()), ..self.clone() }
    }

    /// The same limiter, for a client whose quota is kept elsewhere, such as in your database. It comes
    /// before a plan, and after an override. A quota that the limiter's algorithm cannot count is logged
    /// and left out.
    #[must_use]
    pub fn with_quota(&self, quota: Quota) -> Self {
        Self { quota: Some(quota), ..self.clone() }
    }

    /// The same limiter, for a client whose periods run from this date or time, such as `"2030-01-31"`. It
    /// takes what a rule's `anchor` takes, and any other text is logged and left out.
    #[must_use]
    pub fn with_anchor(&self, anchor: &str) -> Self {
        Self { anchor: Anchor::parse(anchor.as_bytes()).map(Some), ..self.clone() }
    }

    /// The same limiter, for requests that may use the `reserve`.
    #[must_use]
    pub fn with_priority(&self) -> Self {
        Self { priority: true, ..self.clone() }
    }

    /// Charges `key` one request. It waits only as `max_wait` or a leaky bucket's queue allow.
    ///
    /// # Errors
    /// If the request is refused, in which case nothing was charged.
    pub async fn check(&self, key: impl Into<Key>) -> Result<Permit, Refusal> {
        self.permit(key.into(), 1, None).await
    }

    /// Charges `key` this `cost`.
    ///
    /// # Errors
    /// If the request is refused, in which case nothing was charged.
    pub async fn check_n(&self, key: impl Into<Key>, cost: u64) -> Result<Permit, Refusal> {
        self.permit(key.into(), cost, None).await
    }

    /// Charges `key` one request with no `await`, and never waits for a turn.
    ///
    /// # Errors
    /// If the request is refused. A limiter with a store refuses as [`Reason::StoreUnavailable`], since a
    /// store cannot answer at once.
    pub fn try_check(&self, key: impl Into<Key>) -> Result<Permit, Refusal> {
        let (check, now) = self.open(key.into(), 1, Some(0));
        let mut checks = [check];
        if checks[0].limit().remote.is_some() {
            checks[0].refuse(Reason::StoreUnavailable, 0);
            let message = "`try_check` cannot wait for this limiter's store; use `check`";
            self.conclude(&checks, now).map_err(|refusal| refusal.saying(message))?;
        }
        evaluate(&mut checks, Phase::Complete, now);
        self.conclude(&checks, now)?;
        let [check] = checks;
        Ok(Permit::new(check, now))
    }

    /// Waits for as long as it takes to charge `key` one request. Waiters are served in order.
    ///
    /// # Errors
    /// If waiting cannot help, or the queue is full: 10,000 wait for this key already.
    pub async fn wait(&self, key: impl Into<Key>) -> Result<Permit, Refusal> {
        self.wait_for(key, 1, Duration::MAX).await
    }

    /// Waits up to `timeout` to charge `key` this `cost`. Dropping the future gives up the turn.
    ///
    /// # Errors
    /// If the turn does not come in time. Where that is known beforehand, the error comes at once.
    pub async fn wait_for(
        &self,
        key: impl Into<Key>,
        cost: u64,
        timeout: Duration,
    ) -> Result<Permit, Refusal> {
        self.permit(key.into(), cost, Some(nanos(timeout))).await
    }

    /// Charges several limiters, each a key and a cost, with one verdict. The permits are in order.
    ///
    /// # Errors
    /// If any refuses, in which case none was charged.
    pub async fn check_all<'a>(
        charges: impl IntoIterator<Item = (&'a Limiter, Key, u64)>,
    ) -> Result<Vec<Permit>, Refusal> {
        let (mut checks, mut first) = (Vec::new(), None);
        for (limiter, key, cost) in charges {
            let (check, now) = limiter.open(key, cost, None);
            first.get_or_insert((limiter, now));
            checks.push(check);
        }
        let Some((limiter, mut now)) = first else { return Ok(Vec::new()) };
        if let Some(wait) = evaluate(&mut checks, Phase::Complete, now) {
            now = PendingDecision::decide(&mut checks, wait, now).await;
        }
        limiter.conclude(&checks, now)?;
        Ok(checks.into_iter().map(|check| Permit::new(check, now)).collect())
    }

    /// Where `key` stands, and whether one more request would pass. Nothing is charged. While the store
    /// cannot answer, this is what the node last saw.
    ///
    /// A key that no request can have is refused as [`Reason::Rejected`].
    pub async fn peek(&self, key: impl Into<Key>) -> Decision {
        let key = key.into();
        match self.clients(key.clone(), 1) {
            Ok(checks) => tightest(join_all(checks.into_iter().map(admin::peek)).await).0,
            Err(_) => {
                let (mut check, _) = self.open(key, 1, None);
                check.refuse(Reason::Rejected, 0);
                check.decision()
            }
        }
    }

    /// The same as [`peek`](Self::peek), but only ever the store's own word.
    ///
    /// # Errors
    /// If no request can have this key, or the store cannot answer.
    pub async fn try_peek(&self, key: impl Into<Key>) -> Result<Decision, StoreError> {
        let checks = self.clients(key.into(), 1)?;
        let (decision, answered) = tightest(join_all(checks.into_iter().map(admin::peek)).await);
        answered.map(|()| decision)
    }

    /// What `key` has used of its fixed window, and of the closed ones that `history` keeps. It needs no plan or
    /// anchor for a key that has been seen.
    ///
    /// # Errors
    /// If the limiter is no fixed window, no request can have this key, or the store cannot answer.
    pub async fn usage(&self, key: impl Into<Key>) -> Result<Usage, StoreError> {
        let mut readings = Vec::new();
        for check in self.clients(key.into(), 0)? {
            readings.push(check.usage().await?);
        }
        // The literal reading is the first, and holds unless only another has been used.
        let used =
            readings.iter().position(|usage| usage.current.used > 0 || !usage.closed.is_empty());
        Ok(readings.swap_remove(used.unwrap_or(0)))
    }

    /// The usage of every key, in no order. The store is read in small pages, so requests are not held up. An item
    /// is an error, and the last, if the limiter has no `history` or the store cannot be read.
    pub fn all_usage(
        &self,
    ) -> impl Stream<Item = Result<Usage, StoreError>> + Send + Unpin + use<> {
        all_usage(Ok(self.current.load_full()))
    }

    /// The same limiter with the quota and the anchor that `key` last had, so that a call needs no plan. `None` if
    /// nothing is known of the key: it was never seen, or all that it used has expired.
    ///
    /// The quota is on record in a store for a period of a day or more, and anywhere under `history` or `notify_at`.
    /// Otherwise the limiter comes back as it is.
    ///
    /// # Errors
    /// If no request can have this key, or the store cannot answer.
    pub async fn as_last_seen(&self, key: impl Into<Key>) -> Result<Option<Self>, StoreError> {
        let mut seen = None;
        for check in self.clients(key.into(), 0)? {
            let (ledger, _) = check.ledger().await?;
            if let Some((width, applied, anchor)) = ledger.last_applied() {
                let quota = Some(check.limit().recorded_quota(width, applied));
                let is_own = quota == check.limit().tiers()[0].quota;
                return Ok(Some(Self {
                    plan: None,
                    quota: quota.filter(|_| !is_own),
                    anchor: Ok(anchor),
                    ..self.clone()
                }));
            }
            let (decision, answered) = admin::peek(check).await;
            answered?;
            let is_touched =
                decision.reason == Some(Reason::Blocked) || decision.remaining != decision.capacity;
            seen = seen.or((is_touched || !ledger.periods.is_empty()).then(|| self.clone()));
        }
        Ok(seen)
    }

    /// Up to `most` of the keys that are blocked, as [`Handle::blocked`](crate::Handle::blocked) lists them.
    ///
    /// # Errors
    /// If the store cannot be read.
    pub async fn blocked(&self, most: usize) -> Result<Vec<BlockedClient>, StoreError> {
        let mut found = Vec::new();
        admin::blocked(&self.current.load_full(), &mut found, most).await.map(|()| found)
    }

    /// Gives `key` its whole quota again and ends its block. Other nodes see that within a second.
    /// Slots stay with their holders.
    ///
    /// # Errors
    /// If no request can have this key, or the store could not be told. This node then goes by the reset,
    /// and sends it when the store is back.
    pub async fn reset(&self, key: impl Into<Key>) -> Result<(), StoreError> {
        self.amend(key.into(), Action::Reset(Issued::now()), 0).await
    }

    /// Refuses `key` for `time`, up to 10 years, on every node and under every plan. A longer block stays as it is;
    /// only [`unblock`](Self::unblock) shortens one.
    ///
    /// # Errors
    /// If no request can have this key, or the store could not be told. This node then goes by the block,
    /// and sends it when the store is back.
    pub async fn block(&self, key: impl Into<Key>, time: Duration) -> Result<(), StoreError> {
        self.amend(key.into(), Action::Block(nanos(time.min(LONGEST)), Issued::now()), 0).await
    }

    /// Ends the block of `key`, and keeps what it has used.
    ///
    /// # Errors
    /// As for [`block`](Self::block).
    pub async fn unblock(&self, key: impl Into<Key>) -> Result<(), StoreError> {
        self.amend(key.into(), Action::Unblock(Issued::now()), 0).await
    }

    /// Gives `key` this much more quota, until its period ends. Where that depends on the client, call it on
    /// [`with_plan`](Self::with_plan), [`with_quota`](Self::with_quota) or [`with_anchor`](Self::with_anchor).
    ///
    /// # Errors
    /// If no request can have this key, the limiter has no quota, or the store could not be told. After
    /// [`StoreError::Timeout`] or [`StoreError::ReplyLost`] the grant may have been made, so `peek` before
    /// you try again.
    pub async fn grant(&self, key: impl Into<Key>, amount: u64) -> Result<(), StoreError> {
        if matches!(self.current.load().tiers()[0].params.kind, Kind::Slots | Kind::Breaker) {
            return Err(StoreError::NoQuota);
        }
        self.amend(key.into(), Action::Grant, amount).await
    }

    /// Charges `key` for work that is already done, even if that leaves a debt. It does not wait, and
    /// can be called from `Drop`. If the store is away, the charge is sent when it is back.
    ///
    /// In-flight limits and breakers have nothing to charge. A key that no request can have is logged as
    /// an error.
    pub fn charge(&self, key: impl Into<Key>, cost: u64) {
        let key = key.into();
        // Text is read literally, or a client could spend an address's quota by sending that as its key.
        let readings = if key.is_address() { usize::MAX } else { 1 };
        let checks = self.clients(key, cost).unwrap_or_default();
        checks.iter().take(readings).for_each(|check| check.charge_late(cost));
    }

    /// Waits until the store has this limiter's refunds, releases and late charges. Call it before the
    /// process exits, once the permits are dropped.
    ///
    /// # Errors
    /// If the store has taken none of them for 5 seconds.
    pub async fn flush(&self) -> Result<(), StoreError> {
        match self.current.load_full().state.outbox() {
            Some(outbox) => outbox.flush().await,
            None => Ok(()),
        }
    }

    /// The check of one request, and the time at which it was made.
    #[inline(always)]
    pub(crate) fn open(&self, key: Key, cost: u64, max_wait: Option<u64>) -> (Check<'static>, Now) {
        let limit = self.current.load_full();
        let now = limit.clock.read();
        // A key that no request can have is still one that the caller can count under.
        let key = match limit.keying.form.is_empty() {
            true => limit.keying.grouped(key),
            false => limit.keying.key_for(key.clone()).unwrap_or(key),
        };
        (self.check_of(limit, key, cost, max_wait, now), now)
    }

    #[inline(always)]
    fn check_of(
        &self,
        limit: Arc<Limit>,
        key: Key,
        cost: u64,
        max_wait: Option<u64>,
        now: Now,
    ) -> Check<'static> {
        let Self { quota, anchor, priority, .. } = *self;
        let terms = Terms {
            cost,
            plan: self.plan.as_ref(),
            tenant: self.tenant.as_ref(),
            quota,
            anchor,
            priority,
            cost_may_change: true,
            max_wait,
        };
        Check::new(limit, key, terms, now)
    }

    /// A check for each client that an operator can mean by `key`.
    fn clients(&self, key: Key, cost: u64) -> Result<SmallVec<[Check<'static>; 1]>, StoreError> {
        let limit = self.current.load_full();
        let keys = limit.keying.keys_for(key).map_err(|problem| {
            limit.reporter.no_such_client(&problem);
            StoreError::NoSuchClient
        })?;
        let now = limit.clock.read();
        Ok(keys.into_iter().map(|key| self.check_of(limit.clone(), key, cost, None, now)).collect())
    }

    /// Reports the verdict of decided checks, and returns the refusal if it is one.
    #[inline(always)]
    pub(crate) fn conclude(&self, checks: &[Check<'_>], now: Now) -> Result<(), Refusal> {
        match verdict::conclude(checks, now) {
            Some(denial) => Err(denial.refusal(checks).answered_by(self.responder.clone())),
            None => Ok(()),
        }
    }

    #[inline(always)]
    async fn permit(&self, key: Key, cost: u64, max_wait: Option<u64>) -> Result<Permit, Refusal> {
        let (check, mut now) = self.open(key, cost, max_wait);
        let mut checks = [check];
        if let Some(wait) = evaluate(&mut checks, Phase::Complete, now) {
            now = PendingDecision::decide(&mut checks, wait, now).await;
        }
        self.conclude(&checks, now)?;
        let [check] = checks;
        Ok(Permit::new(check, now))
    }

    async fn amend(&self, key: Key, action: Action, cost: u64) -> Result<(), StoreError> {
        let mut outcome = Ok(());
        for check in self.clients(key, 0)? {
            let now = check.limit().clock.read();
            outcome = outcome.and(admin::run(&check, action, cost, now).await.map(drop));
        }
        outcome
    }
}

/// Of the clients that one key can mean, the one with least left. `peeks` must not be empty.
fn tightest(mut peeks: Vec<admin::Peeked>) -> admin::Peeked {
    peeks.sort_by_key(|(decision, _)| (decision.is_allowed(), decision.remaining()));
    let answered = peeks.iter().try_for_each(|(_, answered)| *answered);
    (peeks.swap_remove(0).0, answered)
}

impl fmt::Debug for Limiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Limiter").field("name", self.current.load().name()).finish_non_exhaustive()
    }
}
