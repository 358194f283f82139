//! Puts requests that are slightly out of order in their place.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, mpsc::SyncSender},
};

use super::{entry::Entry, time::SECOND};

/// How many requests go from one thread to another at once.
const BATCH: usize = 1_024;
/// A batch of long requests is sent once it has this many bytes.
const BATCH_BYTES: usize = 1 << 20;

/// Requests in the order of their arrival.
pub type Batch = Arc<Vec<Entry>>;

/// Holds requests back, and sends them on by time. Those of one instant keep their order.
pub struct Sorter {
    /// The requests that came in order, which most do.
    in_order: VecDeque<Entry>,
    /// The others, by time and then by the order in which they were read.
    stragglers: BTreeMap<(u64, u64), Entry>,
    inserted: u64,
    /// The size of `in_order` and `stragglers` together.
    held_bytes: usize,
    max_bytes: usize,
    /// The time of the last request that was sent on.
    now: u64,
    late: u64,
    batch: Vec<Entry>,
    batch_bytes: usize,
    sender: SyncSender<Batch>,
}

impl Sorter {
    pub fn new(sender: SyncSender<Batch>, max_bytes: usize) -> Self {
        let (in_order, stragglers, batch) = Default::default();
        Self {
            in_order,
            stragglers,
            inserted: 0,
            held_bytes: 0,
            max_bytes,
            now: 0,
            late: 0,
            batch,
            batch_bytes: 0,
            sender,
        }
    }

    /// Holds `entry` back, and sends the earliest requests on if more than `max_bytes` are held.
    pub fn insert(&mut self, entry: Entry) -> anyhow::Result<()> {
        self.held_bytes += entry.size();
        self.inserted += 1;
        if self.in_order.back().is_none_or(|last| last.start <= entry.start) {
            self.in_order.push_back(entry);
        } else {
            self.stragglers.insert((entry.start, self.inserted), entry);
        }
        self.release_all_but(usize::MAX)
    }

    /// A straggler was read after every request of its instant that came in order. It is also earlier
    /// than the last of those, so `in_order` is never the first to be empty.
    fn pop(&mut self) -> Option<Entry> {
        let next = self.in_order.front()?.start;
        match self.stragglers.first_entry().filter(|first| first.get().start < next) {
            Some(straggler) => Some(straggler.remove()),
            None => self.in_order.pop_front(),
        }
    }

    pub fn release_all_but(&mut self, count: usize) -> anyhow::Result<()> {
        while (self.in_order.len() + self.stragglers.len() > count
            || self.held_bytes > self.max_bytes)
            && let Some(mut entry) = self.pop()
        {
            self.late += u64::from(entry.start + SECOND < self.now);
            self.now = self.now.max(entry.start);
            entry.start = self.now;
            let size = entry.size();
            self.held_bytes -= size;
            self.batch_bytes += size;
            self.batch.push(entry);
            if self.batch.len() == BATCH || self.batch_bytes >= BATCH_BYTES {
                self.batch_bytes = 0;
                let full = std::mem::replace(&mut self.batch, Vec::with_capacity(BATCH));
                self.sender.send(full.into())?;
            }
        }
        Ok(())
    }

    /// Sends the rest, and returns how many requests were late by more than a second.
    pub fn finish(mut self) -> anyhow::Result<u64> {
        self.release_all_but(0)?;
        self.sender.send(self.batch.into())?;
        Ok(self.late)
    }
}
