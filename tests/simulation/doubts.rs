//! Reads from the log which calls the nodes gave up as in doubt.

use std::{fmt::Debug, sync::Arc};

use tracing::{
    Event, Metadata, Subscriber,
    field::{Field, Visit},
};
use tracing_subscriber::{Layer, layer::Context};

use crate::ledger::Ledger;

pub struct Doubts {
    pub ledger: Arc<Ledger>,
    /// Whether the store loses any data in this run.
    pub loses_data: bool,
}

#[derive(Default)]
struct Line {
    rule: String,
    key: String,
    cause: String,
    missing: u64,
    excess: u64,
}

impl Visit for Line {
    fn record_str(&mut self, field: &Field, value: &str) {
        match field.name() {
            "rule" => self.rule = value.into(),
            "key" => self.key = value.into(),
            _ => self.cause = value.into(),
        }
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        *if field.name() == "missing" { &mut self.missing } else { &mut self.excess } = value;
    }

    fn record_debug(&mut self, _: &Field, _: &dyn Debug) {}
}

impl<S: Subscriber> Layer<S> for Doubts {
    fn enabled(&self, metadata: &Metadata<'_>, _: Context<'_, S>) -> bool {
        metadata.fields().field("excess").is_some()
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut line = Line::default();
        event.record(&mut line);
        // A settlement that is sent again can count twice only if its receipt was lost.
        if line.cause == "sent_again" && !self.loses_data {
            return;
        }
        assert!(["reply_lost", "sent_again"].contains(&&*line.cause), "{}", line.cause);
        self.ledger.count("calls in doubt");
        self.ledger.edit(&line.rule, &line.key, |entry| {
            entry.missing += line.missing;
            entry.excess += line.excess;
            entry.doubts += 1;
        });
    }
}
