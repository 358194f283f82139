//! The metric types of a build without the `metrics` feature. They do nothing.

use std::sync::Arc;

use super::names::Name;

#[derive(Debug, Clone)]
pub(crate) struct Series;

pub(crate) use self::{
    Series as CounterHandle, Series as GaugeHandle, Series as HistogramHandle, Series as Counter,
    Series as Gauge, Series as Histogram, Series as Ratio,
};

impl Series {
    pub(crate) fn new(_name: Name, _labels: &[(&'static str, &Arc<str>)]) -> Self {
        Self
    }

    pub(crate) fn of_rule(_name: Name, _rule: &Arc<str>) -> Self {
        Self
    }

    pub(crate) fn handle(&self) -> Self {
        Self
    }

    pub(crate) fn count(&self, _more: u64) {}

    pub(crate) fn set(&self, _value: f64) {}

    pub(crate) fn shift(&self, _by: i64) {}

    pub(crate) fn record(&self, _value: f64) {}
}
