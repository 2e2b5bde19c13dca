//! The observations of one measurement interval.

use super::samples::{SampleClass, Samples, Totals};
use crate::units::Timestamp;

/// The mismatch between completed slot time and occupancy that a heavy tail causes in steady state.
const STEADY_STATE_MISMATCH: f64 = 0.15;

/// What the queue observed.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Demand {
    pub has_waits: bool,
    pub has_denials: bool,
    pub has_empty_queue: bool,
}

/// Durations are in nanoseconds.
#[derive(Debug, Default)]
pub(super) struct Window {
    pub totals: Totals,
    pub demand: Demand,
    pub duration: f64,
    /// The integral of the in-flight count over the window, sampled at each update.
    occupancy: f64,
    updated_at: Timestamp,
    last_in_flight: u64,
}

impl Window {
    pub fn new(now: Timestamp, in_flight: u64) -> Self {
        Self { updated_at: now, last_in_flight: in_flight, ..Self::default() }
    }

    /// Extends the window to `now`. A step back of the clock adds no time.
    pub fn extend(&mut self, samples: &Samples, demand: Demand, in_flight: u64, now: Timestamp) {
        samples.drain_into(&mut self.totals);
        self.demand.has_waits |= demand.has_waits;
        self.demand.has_denials |= demand.has_denials;
        self.demand.has_empty_queue |= demand.has_empty_queue;
        let elapsed = now.since(self.updated_at).0 as f64;
        self.duration += elapsed;
        self.occupancy += elapsed * (in_flight + self.last_in_flight) as f64 / 2.0;
        (self.updated_at, self.last_in_flight) = (now, in_flight);
    }

    /// The mean number of requests in flight, by Little's law.
    pub fn estimate_concurrency(&self) -> f64 {
        self.totals.sum_slot_time() / self.duration
    }

    pub fn is_contended(&self) -> bool {
        self.demand.has_waits || self.demand.has_denials
    }

    /// Whether demand exceeded the limit throughout. A fixed pool of clients can do so without a
    /// denial, since its queue is bounded.
    pub fn has_excess_demand(&self) -> bool {
        self.demand.has_denials || self.demand.has_waits && !self.demand.has_empty_queue
    }

    /// Whether `limit`, and not the demand, determined the concurrency.
    pub fn is_saturated(&self, limit: f64) -> bool {
        self.demand.has_denials
            || self.demand.has_waits && self.occupancy >= 0.8 * limit * self.duration
    }

    /// The share of `class` among the samples that are neither instant nor skipped, and their count.
    pub fn compute_share(&self, class: SampleClass) -> (f64, f64) {
        let failures = [SampleClass::TimedOut, SampleClass::Overload];
        let failure_count: f64 = failures.map(|class| self.totals.count_class(class)).iter().sum();
        let count = self.totals.sum_successes().count + failure_count;
        (self.totals.count_class(class) / count.max(1.0), count)
    }

    /// In steady state, the slot time of completed requests equals the occupancy. Otherwise the
    /// completed requests are a biased sample. Returns the significant part of the logarithm of
    /// occupancy over slot time, which is positive if the slow requests are missing.
    pub fn estimate_bias(&self) -> f64 {
        let mismatch = (self.occupancy.max(1.0) / self.totals.sum_slot_time().max(1.0)).ln();
        (mismatch.abs() - STEADY_STATE_MISMATCH).clamp(0.0, 1.5).copysign(mismatch)
    }
}
