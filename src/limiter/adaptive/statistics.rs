//! The values that are read without the limiter's mutex, and their export as metrics.
//!
//! Relaxed throughout: each is valid by itself, and publishes no other memory.

use crossbeam_utils::CachePadded;

use super::controller::INITIAL_LATENCY;
use super::priority::Priority;
use crate::stripes::Stripes;
use crate::sync::{Counter, Ordering};
use crate::units::Nanos;

/// A latency that is unknown until it is first stored.
#[derive(Debug, Default)]
pub(super) struct LatencyCell(Counter);

impl LatencyCell {
    #[inline]
    pub fn load(&self) -> Option<Nanos> {
        self.0.load(Ordering::Relaxed).checked_sub(1).map(Nanos)
    }

    #[inline]
    pub fn load_or_initial(&self) -> Nanos {
        self.load().unwrap_or(INITIAL_LATENCY)
    }

    pub fn store(&self, latency: Option<Nanos>) {
        self.0.store(latency.map_or(0, |nanos| nanos.0.saturating_add(1)), Ordering::Relaxed);
    }
}

#[derive(Debug, Default)]
pub(super) struct Statistics {
    pub mean_latency: LatencyCell,
    pub baseline_latency: LatencyCell,
    /// These two are indexed by `Priority`.
    waiter_counts: CachePadded<[Counter; 4]>,
    denial_counts: Stripes<CachePadded<[Counter; 4]>>,
}

impl Statistics {
    pub fn store_waiter_counts(&self, counts: [usize; 4]) {
        for (cell, count) in self.waiter_counts.iter().zip(counts) {
            cell.store(count as u64, Ordering::Relaxed);
        }
    }

    pub fn count_waiters(&self) -> u64 {
        self.waiter_counts.iter().map(|count| count.load(Ordering::Relaxed)).sum()
    }

    /// Counts a denial, and returns its sequence number on this thread's stripe.
    pub fn record_denial(&self, priority: Priority) -> u64 {
        self.denial_counts.local()[priority as usize].fetch_add(1, Ordering::Relaxed)
    }

    #[cfg(feature = "metrics")]
    pub fn export(&self, name: &std::sync::Arc<str>, slots: super::slots::Snapshot) {
        use metrics::{Label, counter, gauge};

        let labels = [("limit", name.clone())];
        gauge!("tidegate_adaptive_limit", &labels).set(slots.admission().limit as f64);
        gauge!("tidegate_adaptive_in_flight", &labels).set(slots.in_flight() as f64);
        for (metric, cell) in [
            ("tidegate_adaptive_latency_seconds", &self.mean_latency),
            ("tidegate_adaptive_baseline_seconds", &self.baseline_latency),
        ] {
            if let Some(latency) = cell.load() {
                gauge!(metric, &labels).set(latency.0 as f64 / 1e9);
            }
        }
        for (index, priority) in ["low", "normal", "high", "critical"].into_iter().enumerate() {
            let labels = [Label::new("limit", name.clone()), Label::new("priority", priority)];
            let load = |counts: &[Counter; 4]| counts[index].load(Ordering::Relaxed);
            gauge!("tidegate_adaptive_waiters", labels.iter())
                .set(load(&self.waiter_counts) as f64);
            let denial_count = self.denial_counts.iter().map(|stripe| load(stripe)).sum();
            counter!("tidegate_adaptive_denied_total", labels.iter()).absolute(denial_count);
        }
    }
}
