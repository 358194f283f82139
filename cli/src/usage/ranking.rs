//! Sorts any number of rows, highest first, in bounded memory: what does not fit waits in temporary files.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    io::{self, BufReader, BufWriter, Seek, Write},
    time::SystemTime,
};

use serde::{Deserialize, Serialize};
use tower_quota::PeriodUsage;

/// The memory that rows may take before they go to a file.
const MAX_BYTES: usize = 8 << 20;

/// One client in one period. The order of the fields is the order of the listing.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Row {
    pub used: Reverse<u64>,
    pub client: String,
    pub start: SystemTime,
    pub end: SystemTime,
    /// `None` if it is unlimited.
    pub limit: Option<u64>,
    pub granted: u64,
    pub overage: u64,
}

impl Row {
    pub fn new(client: String, period: &PeriodUsage) -> Self {
        let &PeriodUsage { start, end, used, limit, granted, overage, .. } = period;
        let limit = Some(limit).filter(|&limit| limit != u64::MAX);
        Self { used: Reverse(used), client, start, end, limit, granted, overage }
    }

    fn bytes(&self) -> usize {
        size_of::<Self>() + self.client.capacity()
    }
}

/// Rows in order.
type Run = Box<dyn Iterator<Item = io::Result<Row>>>;

pub struct Ranking {
    top: usize,
    rows: Vec<Row>,
    bytes: usize,
    runs: Vec<Run>,
}

impl Ranking {
    /// A ranking that keeps the `top` highest rows.
    pub fn new(top: usize) -> Self {
        Self { top, rows: Vec::new(), bytes: 0, runs: Vec::new() }
    }

    pub fn push(&mut self, row: Row) -> io::Result<()> {
        self.bytes += row.bytes();
        self.rows.push(row);
        if self.bytes > MAX_BYTES || self.rows.len() / 2 > self.top {
            self.rows.sort_unstable();
            self.rows.truncate(self.top);
            self.bytes = self.rows.iter().map(Row::bytes).sum();
            if self.bytes > MAX_BYTES / 2 {
                self.spill()?;
            }
        }
        Ok(())
    }

    fn spill(&mut self) -> io::Result<()> {
        let (count, mut file) = (self.rows.len(), BufWriter::new(tempfile::tempfile()?));
        let longest = self.rows.iter().map(|row| row.client.len()).max().unwrap_or(0);
        for row in self.rows.drain(..) {
            file.write_all(&postcard::to_stdvec(&row).map_err(io::Error::other)?)?;
        }
        let mut file = file.into_inner()?;
        file.rewind()?;
        let (mut file, mut scratch) = (BufReader::new(file), vec![0; longest]);
        self.runs.push(Box::new((0..count).map(move |_| {
            Ok(postcard::from_io((&mut file, &mut scratch[..])).map_err(io::Error::other)?.0)
        })));
        self.bytes = 0;
        Ok(())
    }

    /// Gives `take` each row, highest first.
    pub fn drain(mut self, mut take: impl FnMut(Row) -> io::Result<()>) -> io::Result<()> {
        self.rows.sort_unstable();
        self.runs.push(Box::new(self.rows.into_iter().map(Ok)));
        let mut heads = BinaryHeap::new();
        for (index, run) in self.runs.iter_mut().enumerate() {
            heads.extend(run.next().transpose()?.map(|row| Reverse((row, index))));
        }
        for _ in 0..self.top {
            let Some(Reverse((row, index))) = heads.pop() else { break };
            take(row)?;
            heads.extend(self.runs[index].next().transpose()?.map(|row| Reverse((row, index))));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_that_went_to_files_come_back_in_order() {
        let row = |used: u64| Row {
            used: Reverse(used),
            client: format!("{used:500}"),
            start: SystemTime::UNIX_EPOCH,
            end: SystemTime::UNIX_EPOCH,
            limit: None,
            granted: 0,
            overage: 0,
        };
        for (top, has_files) in [(usize::MAX, true), (20_000, true), (3, false)] {
            let mut ranking = Ranking::new(top);
            (0..40_000).for_each(|index| ranking.push(row(index * 7 % 40_000)).unwrap());
            assert_eq!(!ranking.runs.is_empty(), has_files);
            let mut expected = (0..40_000).rev().take(top).map(row);
            let compare = |row| {
                assert_eq!(Some(row), expected.next());
                Ok(())
            };
            ranking.drain(compare).unwrap();
            assert_eq!(expected.next(), None);
        }
    }
}
