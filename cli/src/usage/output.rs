//! Writes a ranking as a table, CSV or JSON, one row at a time.

use std::{
    io::{self, Write},
    time::SystemTime,
};

use super::ranking::{Ranking, Row};
use crate::terminal::{counted, number, printable};

/// A longer key shifts its own row, and does not widen all the others.
const MAX_CLIENT_WIDTH: usize = 60;

/// What a table's columns must hold, since its rows are not in memory together.
#[derive(Default)]
pub struct Widths {
    client: usize,
    largest: u64,
}

impl Widths {
    pub fn fit(&mut self, row: &Row) {
        self.client = self.client.max(row.client.chars().count());
        self.largest = self.largest.max(row.used.0).max(row.granted).max(row.limit.unwrap_or(0));
    }
}

pub fn table(ranking: Ranking, widths: &Widths, out: &mut dyn Write) -> io::Result<()> {
    let left = widths.client.clamp("Client".len(), MAX_CLIENT_WIDTH);
    let right = number(widths.largest).len().max("unlimited".len());
    let mut line = |[client, start, end, used, limit, granted, overage]: [String; 7]| {
        write!(out, "{client:left$}  {start:20}  {end:20}  ")?;
        writeln!(out, "{used:>right$}  {limit:>right$}  {granted:>right$}  {overage:>right$}")
    };
    line(["Client", "Start", "End", "Used", "Limit", "Granted", "Overage"].map(String::from))?;
    let mut count = 0;
    ranking.drain(|row| {
        count += 1;
        line([
            printable(&row.client),
            time(row.start)?.to_string(),
            time(row.end)?.to_string(),
            number(row.used.0),
            row.limit.map_or("unlimited".into(), number),
            number(row.granted),
            number(row.overage),
        ])
    })?;
    writeln!(out, "\n{}", counted(count, "row"))
}

pub fn csv(ranking: Ranking, out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "client,start,end,used,limit,granted,overage")?;
    ranking.drain(|Row { used, client, start, end, limit, granted, overage }| {
        // Clients choose their keys, and a spreadsheet runs a cell that starts like a formula.
        let guard = if client.starts_with(['=', '+', '-', '@', '\t', '\r']) { "'" } else { "" };
        write!(out, "\"{guard}{}\",{},{},", client.replace('"', "\"\""), time(start)?, time(end)?)?;
        let limit = limit.map_or(String::new(), |limit| limit.to_string());
        writeln!(out, "{},{limit},{granted},{overage}", used.0)
    })
}

pub fn json(ranking: Ranking, out: &mut dyn Write) -> io::Result<()> {
    let mut separator = "";
    write!(out, "[")?;
    ranking.drain(|Row { used, client, start, end, limit, granted, overage }| {
        let (client, limit) = (serde_json::Value::from(client), serde_json::Value::from(limit));
        let (start, end, used) = (time(start)?, time(end)?, used.0);
        writeln!(out, "{}", std::mem::replace(&mut separator, ","))?;
        write!(out, r#"{{"client":{client},"start":"{start}","end":"{end}","used":{used},"#)?;
        write!(out, r#""limit":{limit},"granted":{granted},"overage":{overage}}}"#)
    })?;
    writeln!(out, "\n]")
}

fn time(time: SystemTime) -> io::Result<jiff::Timestamp> {
    time.try_into().map_err(io::Error::other)
}
