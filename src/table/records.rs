//! What packed keys under one quota share, kept once for each stripe so that their cells stay small.

use smallvec::SmallVec;

/// The most quotas that one stripe's packed keys can have between them. A key with yet another is boxed.
const MOST: usize = 64;

/// The part of a packed state that its cell has no room for.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct QuotaRecord {
    /// A bucket's interval, or the period of a window or a log. Keys share a record only if it is equal.
    pub quota: u64,
    /// The time of the latest charge to any of its buckets.
    pub last_charge: u64,
}

/// A stripe's records, each with the number of cells that refer to it. A record that has cells keeps its
/// quota, so a key never forgets the period that it was charged under.
#[derive(Debug, Default)]
pub(super) struct QuotaRecords {
    records: SmallVec<[(QuotaRecord, usize); 2]>,
    /// The highest fencing number of the stripe's slots. They share it, so that a key's rises even if the key was
    /// forgotten in between.
    pub fence: u64,
    /// The latest time seen. Threads read the clock before they lock, so times can arrive out of order.
    pub latest: u64,
}

impl QuotaRecords {
    #[inline]
    pub(super) fn get(&self, index: u8) -> QuotaRecord {
        self.records[usize::from(index)].0
    }

    #[inline]
    pub(super) fn get_mut(&mut self, index: u8) -> &mut QuotaRecord {
        &mut self.records[usize::from(index)].0
    }

    /// Adds a cell to the record of `new`'s quota, and returns its index. `None` if there is no room.
    pub(super) fn join(&mut self, new: QuotaRecord) -> Option<u8> {
        let records = &mut self.records;
        let index = (records.iter().position(|(record, _)| record.quota == new.quota))
            .or_else(|| records.iter().position(|&(_, cells)| cells == 0))
            .unwrap_or(records.len());
        match records.get_mut(index) {
            Some((record, cells)) => {
                *record =
                    QuotaRecord { last_charge: record.last_charge.max(new.last_charge), ..new };
                *cells += 1;
            }
            None if index < MOST => records.push((new, 1)),
            None => return None,
        }
        Some(index as u8)
    }

    pub(super) fn leave(&mut self, index: u8) {
        self.records[usize::from(index)].1 -= 1;
    }
}
