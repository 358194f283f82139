//! Counters, gauges and histograms on the `metrics` crate.

use std::{
    collections::HashMap,
    marker::PhantomData,
    sync::{Arc, LazyLock, Weak},
};

use metrics::{Key, Label, Level, Metadata, Recorder, with_recorder};
use parking_lot::Mutex;

use super::names::Name;

static METADATA: Metadata<'static> = Metadata::new("tower_quota", Level::INFO, None);

/// One series, whose handle in the recorder has type `H`.
#[derive(Debug, Clone)]
pub(crate) struct Series<H> {
    name: Name,
    key: Key,
    handle: PhantomData<H>,
}

pub(crate) type Counter = Series<metrics::Counter>;
pub(crate) type Histogram = Series<metrics::Histogram>;
/// A gauge that shows the latest value from any owner, because its values mean nothing when added up.
pub(crate) type Ratio = Series<metrics::Gauge>;

impl<H> Series<H> {
    pub(crate) fn new(name: Name, labels: &[(&'static str, &Arc<str>)]) -> Self {
        let labels: Vec<_> =
            labels.iter().map(|&(key, value)| Label::new(key, value.clone())).collect();
        Self { name, key: Key::from_parts(name.0, labels), handle: PhantomData }
    }

    pub(crate) fn of_rule(name: Name, rule: &Arc<str>) -> Self {
        Self::new(name, &[("rule", rule)])
    }
}

impl Counter {
    pub(crate) fn count(&self, more: u64) {
        self.handle().count(more);
    }

    /// A handle to keep for a short while.
    pub(crate) fn handle(&self) -> CounterHandle {
        with_recorder(|recorder| {
            recorder.describe_counter(self.name.0.into(), None, self.name.1.into());
            CounterHandle(recorder.register_counter(&self.key, &METADATA))
        })
    }
}

#[derive(Debug)]
pub(crate) struct CounterHandle(metrics::Counter);

impl CounterHandle {
    #[inline]
    pub(crate) fn count(&self, more: u64) {
        self.0.increment(more);
    }
}

impl Histogram {
    pub(crate) fn record(&self, value: f64) {
        self.handle().record(value);
    }

    /// A handle to keep for a short while.
    pub(crate) fn handle(&self) -> HistogramHandle {
        with_recorder(|recorder| {
            recorder.describe_histogram(self.name.0.into(), None, self.name.1.into());
            HistogramHandle(recorder.register_histogram(&self.key, &METADATA))
        })
    }
}

#[derive(Debug)]
pub(crate) struct HistogramHandle(metrics::Histogram);

impl HistogramHandle {
    pub(crate) fn record(&self, value: f64) {
        self.0.record(value);
    }
}

impl Ratio {
    pub(crate) fn set(&self, value: f64) {
        with_recorder(|recorder| self.register(recorder)).set(value);
    }

    fn register(&self, recorder: &dyn Recorder) -> metrics::Gauge {
        recorder.describe_gauge(self.name.0.into(), None, self.name.1.into());
        recorder.register_gauge(&self.key, &METADATA)
    }
}

/// The sum of the owners' parts of one gauge, and the gauge's latest handle.
type Total = Mutex<(i64, metrics::Gauge)>;

/// Each gauge's total, by the address of its recorder and its key.
type Totals = HashMap<(usize, Key), Weak<Total>>;

static TOTALS: LazyLock<Mutex<Totals>> = LazyLock::new(Mutex::default);

/// One owner's part of a gauge of whole numbers. Layers, stores and rules in one process may have the same
/// labels, so their parts add up, and an owner that is gone takes its part with it.
#[derive(Debug)]
pub(crate) struct Gauge {
    series: Ratio,
    part: Arc<Mutex<Part>>,
}

#[derive(Debug, Default)]
struct Part {
    value: i64,
    /// The total that `value` is counted in, and the address of its recorder.
    total: Option<(usize, Arc<Total>)>,
}

impl Part {
    fn set(&mut self, value: i64) {
        let by = value.wrapping_sub(std::mem::replace(&mut self.value, value));
        if let Some((_, total)) = &self.total {
            let (sum, handle) = &mut *total.lock();
            *sum = sum.wrapping_add(by);
            handle.set(*sum as f64);
        }
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        self.set(0);
    }
}

impl Gauge {
    pub(crate) fn new(name: Name, labels: &[(&'static str, &Arc<str>)]) -> Self {
        Self { series: Ratio::new(name, labels), part: Arc::default() }
    }

    pub(crate) fn of_rule(name: Name, rule: &Arc<str>) -> Self {
        Self::new(name, &[("rule", rule)])
    }

    pub(crate) fn set(&self, value: f64) {
        self.register();
        self.part.lock().set(value.round() as i64);
    }

    /// A handle to keep for a short while.
    pub(crate) fn handle(&self) -> GaugeHandle {
        self.register();
        GaugeHandle(self.part.clone())
    }

    /// Looks the series up, and moves this part to its total if the recorder has changed.
    fn register(&self) {
        let (address, handle) = with_recorder(|recorder| {
            (std::ptr::from_ref(recorder).addr(), self.series.register(recorder))
        });
        let mut part = self.part.lock();
        if let Some((_, total)) = part.total.as_ref().filter(|(known, _)| *known == address) {
            total.lock().1 = handle;
            return;
        }
        let mut totals = TOTALS.lock();
        if totals.len() == totals.capacity() {
            totals.retain(|_, total| total.strong_count() > 0);
        }
        let known = totals.entry((address, self.series.key.clone())).or_default();
        let total = known.upgrade().unwrap_or_else(|| Arc::new((0, handle.clone()).into()));
        *known = Arc::downgrade(&total);
        total.lock().1 = handle;
        let value = part.value;
        *part = Part { value: 0, total: Some((address, total)) };
        part.set(value);
    }
}

#[derive(Debug)]
pub(crate) struct GaugeHandle(Arc<Mutex<Part>>);

impl GaugeHandle {
    /// For a caller that takes back what it adds.
    pub(crate) fn shift(&self, by: i64) {
        let mut part = self.0.lock();
        let value = part.value + by;
        part.set(value);
    }
}
