//! A limit's name, and its counts for the `metrics` facade. Without that feature nothing is kept.

#[cfg(feature = "metrics")]
pub(crate) mod publisher;

#[cfg(feature = "std")]
use std::sync::Arc;

#[cfg(feature = "metrics")]
use self::publisher::Counts;
#[cfg(feature = "std")]
use crate::units::Nanos;

#[derive(Debug, Default)]
pub(crate) struct Metrics {
    #[cfg(feature = "std")]
    #[cfg_attr(not(any(feature = "tower", feature = "metrics")), allow(dead_code))]
    pub name: Option<Arc<str>>,
    #[cfg(feature = "metrics")]
    counts: Option<Arc<Counts>>,
}

#[cfg_attr(not(feature = "metrics"), allow(unused_variables))]
impl Metrics {
    #[cfg(feature = "std")]
    pub fn named(name: &str) -> Self {
        let name: Arc<str> = name.into();
        Self {
            #[cfg(feature = "metrics")]
            counts: Some(publisher::register(&name)),
            name: Some(name),
        }
    }

    #[inline(always)]
    pub fn decided(&self, admitted: bool) {
        #[cfg(feature = "metrics")]
        if let Some(counts) = &self.counts {
            counts.add(admitted);
        }
    }

    /// Records a request that was admitted after waiting for `duration`.
    #[cfg(feature = "std")]
    #[inline]
    pub fn waited(&self, duration: Nanos) {
        #[cfg(feature = "metrics")]
        if let Some(name) = self.name.as_ref().filter(|_| !duration.is_zero()) {
            record_wait(name, duration);
        }
        self.decided(true);
    }

    /// Calls `collect_gauges` on the limiter before each publication, until the limiter is dropped.
    #[cfg(feature = "std")]
    pub fn watch<L: Send + Sync + 'static>(&self, limiter: &Arc<L>, collect_gauges: fn(&L)) {
        #[cfg(feature = "metrics")]
        if let Some(counts) = &self.counts {
            let limiter = Arc::downgrade(limiter);
            counts.set_gauge_collector(move || {
                limiter.upgrade().iter().for_each(|limiter| collect_gauges(limiter))
            });
        }
    }

    #[cfg(feature = "std")]
    pub fn publish_gauges(&self, occupancy: crate::state::Occupancy) {
        #[cfg(feature = "metrics")]
        if let Some(name) = &self.name {
            let labels = [("limit", name.clone())];
            metrics::gauge!("tidegate_live_keys", &labels).set(occupancy.live_keys as f64);
            metrics::gauge!("tidegate_max_keys", &labels).set(occupancy.max_keys as f64);
            metrics::counter!("tidegate_evicted_total", &labels).absolute(occupancy.evicted);
            metrics::counter!("tidegate_table_full_total", &labels).absolute(occupancy.refused);
        }
    }
}

/// The series are looked up each time, since an exporter may have dropped them as idle.
#[cfg(feature = "metrics")]
#[cold]
fn record_wait(name: &Arc<str>, duration: Nanos) {
    let labels = [("limit", name.clone())];
    metrics::counter!("tidegate_delayed_total", &labels).increment(1);
    metrics::histogram!("tidegate_wait_seconds", &labels)
        .record(core::time::Duration::from_nanos(duration.0));
}
