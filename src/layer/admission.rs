//! From decided checks to a refusal, or to what a request carries while it runs.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::join_all;
use http::{Extensions, Response, request::Parts};

use super::{handle::Shared, hold::Hold};
use crate::{
    decision::Verdict,
    http::{AsyncExtractor, Fields, Pass, RequestView, RuleSet, Selection},
    limiter::{Check, Checks, attempt::Attempt, verdict},
};

#[derive(Debug, Default)]
pub(super) struct Admission {
    pub fields: Fields,
    pub hold: Option<Box<Hold>>,
}

/// Reports the verdict, and returns the response if it is a refusal.
#[inline]
pub(super) fn refusal(
    shared: &Shared,
    rules: &RuleSet,
    request: &RequestView<'_>,
    checks: &[Check<'_>],
) -> Option<Response<Bytes>> {
    verdict::conclude(checks)
        .map(|denial| rules.refuse(request, checks, denial, shared.on_refusal.as_ref()))
}

#[inline]
pub(super) fn admit(
    shared: &Shared,
    rules: &RuleSet,
    extensions: &mut Extensions,
    checks: &mut Checks<'_>,
) -> Admission {
    if shared.expose_verdict {
        // An outer layer may have left its own.
        extensions.get_or_insert_default::<Verdict>().0.extend(verdict::verdict(checks).0);
    }
    let fields = rules.fields(checks);
    let holds = checks.iter().any(|check| check.needs_settling() || rules.count(check).is_some());
    Admission { fields, hold: holds.then(|| Hold::new(rules, checks)) }
}

/// The verdict of a request that needs the store, a turn, or the `futures` of async extractors.
pub(super) async fn await_verdict(
    shared: Arc<Shared>,
    rules: Arc<RuleSet>,
    mut parts: Parts,
    mut attempt: Attempt,
    futures: Vec<AsyncExtractor>,
) -> Result<(Parts, Admission), Response<Bytes>> {
    attempt.run().await;
    if !futures.is_empty() && !attempt.is_refused() {
        let mut distinct = Vec::new();
        futures
            .into_iter()
            .for_each(|future| distinct.extend((!distinct.contains(&future)).then_some(future)));
        let launched: Vec<_> =
            distinct.iter().map(|future| future.0(&rules.view_parts(&parts))).collect();
        let awaited: Vec<_> = distinct.into_iter().zip(join_all(launched).await).collect();
        {
            let (view, mut rest) = (rules.view_parts(&parts), Checks::new());
            rules
                .collect(
                    rules.select(&view, &mut Selection::new()),
                    &view,
                    Pass::Second(&awaited),
                    &mut rest,
                )
                .map_err(|rejection| rejection.response(&view))?;
            attempt.complete(rest);
        }
        attempt.run().await;
    }
    let mut checks = attempt.into_checks();
    if let Some(response) = refusal(&shared, &rules, &rules.view_parts(&parts), &checks) {
        return Err(response);
    }
    let admission = admit(&shared, &rules, &mut parts.extensions, &mut checks);
    Ok((parts, admission))
}
