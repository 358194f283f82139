//! The most refused clients, in bounded memory.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::{key::Key, table::Id};

const SETS: usize = 256;
const WAYS: usize = 4;
const MAX_TEXT: usize = 256;

/// A client that is refused often. See [`Handle::most_refused`](crate::Handle::most_refused).
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Offender {
    /// The rule that refused it.
    pub rule: Arc<str>,
    /// Its key. One longer than 256 bytes is cut off there.
    pub key: Key,
    /// Its refusals since it entered the list, so never more than the true number.
    pub refusals: u64,
}

#[derive(Debug)]
struct Seat {
    id: Id,
    /// Rises with its own refusals and falls with those of clients that find no seat.
    lead: u64,
    offender: Offender,
}

/// Misra and Gries's counters, in small sets so that threads seldom meet.
#[derive(Debug, Default)]
pub(crate) struct Offenders(OnceLock<Box<[Mutex<Vec<Seat>>]>>);

impl Offenders {
    pub(super) fn note(&self, rule: &Arc<str>, key: &Key, id: Id) {
        let sets = self.0.get_or_init(|| (0..SETS).map(|_| Mutex::default()).collect());
        let mut seats = sets[id.spread(SETS)].lock();
        if let Some(seat) =
            seats.iter_mut().find(|seat| seat.id == id && seat.offender.rule == *rule)
        {
            seat.lead += 1;
            seat.offender.refusals += 1;
        } else if seats.len() < WAYS {
            let offender = Offender { rule: rule.clone(), key: key.cut(MAX_TEXT), refusals: 1 };
            seats.push(Seat { id, lead: 1, offender });
        } else {
            seats.retain_mut(|seat| {
                seat.lead -= 1;
                seat.lead > 0
            });
        }
    }

    pub(crate) fn top(&self, count: usize) -> Vec<Offender> {
        let mut all = Vec::new();
        for set in self.0.get().into_iter().flatten() {
            all.extend(set.lock().iter().map(|seat| seat.offender.clone()));
        }
        all.sort_by_key(|offender| std::cmp::Reverse(offender.refusals));
        all.truncate(count);
        all
    }
}
