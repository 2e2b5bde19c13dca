//! Publishes the counts of named limits to the `metrics` recorder, once a second.
//!
//! A recorder's counter is one word that every thread would write, and its handle becomes invalid
//! when an exporter drops the series as idle. So decisions are counted here, on a stripe for each
//! thread, and a background thread publishes the totals, looking each series up again every time.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use crossbeam_utils::CachePadded;

use crate::stripes::Stripes;
use crate::sync::{Counter, Ordering, lock};

const INTERVAL: Duration = Duration::from_secs(1);
/// Gauge collection counts the keys of large tables, so it is limited to 1/200 of the time.
const COLLECTION_INTERVAL_FACTOR: u32 = 200;

static REGISTRY: Mutex<Registry> =
    Mutex::new(Registry { names: BTreeMap::new(), has_thread: false });

struct Registry {
    names: BTreeMap<Arc<str>, Series>,
    has_thread: bool,
}

/// The limiters of one name.
#[derive(Default)]
struct Series {
    live: Vec<Arc<Counts>>,
    /// The totals of dropped limiters, so that a counter does not reset when a limiter is replaced.
    dropped_totals: Totals,
}

#[derive(Clone, Copy, Default)]
struct Totals {
    admitted: u64,
    refused: u64,
}

/// One limiter's counters. Relaxed throughout: they are statistics.
#[derive(Default)]
pub(super) struct Counts {
    stripes: Stripes<CachePadded<Stripe>>,
    collect_gauges: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

#[derive(Default)]
struct Stripe {
    admitted: Counter,
    refused: Counter,
}

impl Counts {
    #[inline]
    pub fn add(&self, admitted: bool) {
        let stripe = self.stripes.local();
        if admitted { &stripe.admitted } else { &stripe.refused }.fetch_add(1, Ordering::Relaxed);
    }

    pub fn set_gauge_collector(&self, collect_gauges: impl Fn() + Send + Sync + 'static) {
        self.collect_gauges.get_or_init(|| Box::new(collect_gauges));
    }

    fn added_to(&self, totals: Totals) -> Totals {
        self.stripes.iter().fold(totals, |totals, stripe| Totals {
            admitted: totals.admitted + stripe.admitted.load(Ordering::Relaxed),
            refused: totals.refused + stripe.refused.load(Ordering::Relaxed),
        })
    }
}

impl fmt::Debug for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Counts").finish_non_exhaustive()
    }
}

impl Series {
    /// Also removes the limiters that have been dropped.
    fn totals(&mut self) -> Totals {
        self.live.retain_mut(|counts| match Arc::get_mut(counts) {
            Some(last) => {
                self.dropped_totals = last.added_to(self.dropped_totals);
                false
            }
            None => true,
        });
        self.live.iter().fold(self.dropped_totals, |totals, counts| counts.added_to(totals))
    }
}

pub(super) fn register(name: &Arc<str>) -> Arc<Counts> {
    let (counts, mut registry) = (Arc::<Counts>::default(), lock(&REGISTRY));
    registry.names.entry(name.clone()).or_default().live.push(counts.clone());
    if !registry.has_thread {
        // On a platform without threads, only `flush_metrics` publishes.
        let thread = thread::Builder::new().name("tidegate-metrics".into()).spawn(run_publisher);
        registry.has_thread = thread.is_ok();
    }
    counts
}

/// Ends when no named limit is left.
fn run_publisher() {
    let mut next_collection = Instant::now();
    loop {
        thread::sleep(INTERVAL);
        let (live, started) = (publish_counts(), Instant::now());
        if started >= next_collection {
            collect_gauges(&live);
            next_collection = started + started.elapsed() * COLLECTION_INTERVAL_FACTOR;
        }
        let mut registry = lock(&REGISTRY);
        if registry.names.values().all(|series| series.live.is_empty()) {
            registry.has_thread = false;
            return;
        }
    }
}

/// Brings the `metrics` recorder up to date now. A background thread does that once a second, so
/// this is for tests, for a thread-local recorder, and for a program that is about to exit.
///
/// ```
/// # use metrics::*;
/// # use std::sync::{Arc, atomic::{AtomicU64, Ordering}};
/// # #[derive(Default)] struct Test { admitted: Arc<AtomicU64> }
/// # impl Test { fn admitted_total(&self) -> u64 { self.admitted.load(Ordering::Relaxed) } }
/// # impl Recorder for Test {
/// #     fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
/// #     fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
/// #     fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
/// #     fn register_gauge(&self, _: &Key, _: &Metadata) -> Gauge { Gauge::noop() }
/// #     fn register_histogram(&self, _: &Key, _: &Metadata) -> Histogram { Histogram::noop() }
/// #     fn register_counter(&self, key: &Key, _: &Metadata) -> Counter {
/// #         let is_ours = key.labels().any(|label| label.value() == "flushed");
/// #         let is_wanted = is_ours && key.name() == "tidegate_admitted_total";
/// #         if is_wanted { Counter::from_arc(self.admitted.clone()) } else { Counter::noop() }
/// #     }
/// # }
/// # let recorder = Test::default();
/// use tidegate::{Limiter, Rate, TokenBucket};
///
/// let limiter = Limiter::new(TokenBucket::new(Rate::per_second(10)))?.named("flushed");
/// limiter.try_acquire(1)?;
/// metrics::with_local_recorder(&recorder, tidegate::flush_metrics);
/// assert_eq!(recorder.admitted_total(), 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn flush_metrics() {
    collect_gauges(&publish_counts());
}

/// Returns the limiters that are still in use.
fn publish_counts() -> Vec<Arc<Counts>> {
    // A recorder runs arbitrary code, so it is called outside the lock.
    let snapshot: Vec<_> = (lock(&REGISTRY).names.iter_mut())
        .filter(|(_, series)| !series.live.is_empty())
        .map(|(name, series)| (name.clone(), series.totals(), series.live.clone()))
        .collect();
    for (name, totals, _) in &snapshot {
        let labels = [("limit", name.clone())];
        metrics::counter!("tidegate_admitted_total", &labels).absolute(totals.admitted);
        metrics::counter!("tidegate_refused_total", &labels).absolute(totals.refused);
        metrics::counter!("tidegate_delayed_total", &labels).increment(0);
    }
    snapshot.into_iter().flat_map(|(.., live)| live).collect()
}

fn collect_gauges(limiters: &[Arc<Counts>]) {
    limiters
        .iter()
        .filter_map(|counts| counts.collect_gauges.get())
        .for_each(|collect_gauges| collect_gauges());
}
