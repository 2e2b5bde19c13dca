//! Latency samples, accumulated on a stripe for each thread.
//!
//! Successes are stratified. A change of the limit changes the rate of the requests that are being
//! shed and of no others, so in one average a change of the mix would look like a change of latency.

use crossbeam_utils::CachePadded;

use super::priority::Priority;
use crate::stripes::Stripes;
use crate::sync::{Counter, Ordering};
use crate::units::Nanos;

/// Within a priority, group 0 is the light tenants, and the heavy ones are spread over the rest.
pub(super) const GROUP_COUNT: usize = 4;
/// One for each group of each priority, and a last one for `SampleClass::Instant`.
pub(super) const STRATUM_COUNT: usize = Priority::ALL.len() * GROUP_COUNT + 1;
const CLASS_COUNT: usize = STRATUM_COUNT + 3;
/// The fixed-point scale of the sums of roots in `SharedMoments`.
const ROOT_SCALE: f64 = 4096.0;

/// How a request ended.
#[derive(Clone, Copy, Debug)]
pub(super) enum SampleClass {
    Success {
        priority: Priority,
        group: u8,
    },
    /// A success far shorter than the mean latency, as a health check or a validation error is.
    Instant,
    /// Cancelled or failed after several times the baseline latency.
    TimedOut,
    /// The caller reported overload.
    Overload,
    /// Counts only as slot time.
    Skipped,
}

impl SampleClass {
    #[inline]
    fn to_index(self) -> usize {
        match self {
            Self::Success { priority, group } => {
                priority as usize * GROUP_COUNT + usize::from(group)
            }
            Self::Instant => STRATUM_COUNT - 1,
            Self::TimedOut => STRATUM_COUNT,
            Self::Overload => STRATUM_COUNT + 1,
            Self::Skipped => STRATUM_COUNT + 2,
        }
    }
}

/// Sums over latencies in nanoseconds.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Moments {
    pub count: f64,
    pub sum: f64,
    pub square_root_sum: f64,
    pub fourth_root_sum: f64,
}

impl Moments {
    fn combine(self, other: Self) -> Self {
        Self {
            count: self.count + other.count,
            sum: self.sum + other.sum,
            square_root_sum: self.square_root_sum + other.square_root_sum,
            fourth_root_sum: self.fourth_root_sum + other.fourth_root_sum,
        }
    }
}

/// The samples of one window.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Totals([Moments; CLASS_COUNT]);

impl Totals {
    pub fn strata(&self) -> &[Moments; STRATUM_COUNT] {
        self.0.first_chunk().expect("the strata are the first classes")
    }

    pub fn count_class(&self, class: SampleClass) -> f64 {
        self.0[class.to_index()].count
    }

    pub fn sum_slot_time(&self) -> f64 {
        self.0.iter().map(|moments| moments.sum).sum()
    }

    /// The successes, without the instant ones unless those took most of the slot time.
    pub fn sum_successes(&self) -> Moments {
        let [regular @ .., instant] = *self.strata();
        let regular = regular.into_iter().fold(Moments::default(), Moments::combine);
        if instant.sum > regular.sum { regular.combine(instant) } else { regular }
    }
}

/// Relaxed throughout: these are statistics. A sample that races `drain_into` can be split between
/// two windows, which is an error of one sample in each.
#[derive(Debug, Default)]
struct SharedMoments {
    count: Counter,
    sum: Counter,
    square_root_sum: Counter,
    fourth_root_sum: Counter,
}

#[derive(Debug, Default)]
pub(super) struct Samples(Stripes<CachePadded<[SharedMoments; CLASS_COUNT]>>);

impl Samples {
    #[inline]
    pub fn record(&self, class: SampleClass, latency: Nanos) {
        let moments = &self.0.local()[class.to_index()];
        let square_root = (latency.0 as f64).sqrt();
        let to_fixed = |root: f64| (root * ROOT_SCALE) as u64;
        moments.sum.fetch_add(latency.0, Ordering::Relaxed);
        moments.square_root_sum.fetch_add(to_fixed(square_root), Ordering::Relaxed);
        moments.fourth_root_sum.fetch_add(to_fixed(square_root.sqrt()), Ordering::Relaxed);
        moments.count.fetch_add(1, Ordering::Relaxed);
    }

    pub fn drain_into(&self, totals: &mut Totals) {
        let take = |counter: &Counter| counter.swap(0, Ordering::Relaxed) as f64;
        for stripe in self.0.iter() {
            for (shared, total) in stripe.iter().zip(&mut totals.0) {
                if shared.count.load(Ordering::Relaxed) != 0 {
                    *total = total.combine(Moments {
                        count: take(&shared.count),
                        sum: take(&shared.sum),
                        square_root_sum: take(&shared.square_root_sum) / ROOT_SCALE,
                        fourth_root_sum: take(&shared.fourth_root_sum) / ROOT_SCALE,
                    });
                }
            }
        }
    }
}
