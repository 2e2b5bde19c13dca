//! Distinguishes a limit from random faults.
//!
//! Faults deny the same share of requests at any rate, while a limit denies only the excess. The
//! detector estimates the fault ratio from requests that are not probing a known limit, and runs a
//! CUSUM test for a share of denials above that ratio.

/// The prior: one fault in 20 requests. It keeps the first few faults from raising an alarm.
const PRIOR: Sample = Sample { denied: 1.0, total: 20.0 };

/// The fault ratio is estimated over this many seconds of requests, within the bounds that follow.
const HISTORY_SECONDS: f64 = 20.0;
const MIN_HISTORY_SIZE: f64 = 10.0;
const MAX_HISTORY_SIZE: f64 = 1_000.0;

/// A reduced rate suggests that the fault ratio has changed, so the history is then shorter.
const MAX_REDUCED_HISTORY_SIZE: f64 = 60.0;

/// Faults are confirmed by a ratio above the minimum, after this many requests at a reduced rate.
const REDUCED_SAMPLE_SIZE: f64 = 30.0;
const MIN_CONFIRMED_FAULT_RATIO: f64 = 0.04;

const MAX_FAULT_RATIO: f64 = 0.35;

/// The alternative hypothesis: a limit denies this share of the requests that have no fault.
const LIMIT_DENIAL_RATIO: f64 = 0.25;

/// The log-likelihood ratios that raise an alarm at [`REFERENCE_RATE`] requests a second. Faults
/// reach a threshold `h` less often than once in e^h requests, so it grows with the logarithm of the
/// rate, which keeps false alarms rare in time.
const THRESHOLD: f64 = 9.0;
const PROBING_THRESHOLD: f64 = 4.0;
const REFERENCE_RATE: f64 = 50.0;

/// Above this fault ratio, [`PROBING_THRESHOLD`] would raise too many false alarms.
const MAX_PROBING_FAULT_RATIO: f64 = 0.08;

/// What the pacer knows about the rate at which a request was sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RateZone {
    /// Far below the rate of an earlier alarm. If that was a limit, it denies nothing here.
    Reduced,
    /// Near or above a measured limit, where denials are expected.
    Probing,
    Normal,
}

#[derive(Clone, Copy, Debug, Default)]
struct Sample {
    denied: f64,
    total: f64,
}

impl Sample {
    fn merge(self, other: Self) -> Self {
        Self { denied: self.denied + other.denied, total: self.total + other.total }
    }

    fn shrink_to(self, max_total: f64) -> Self {
        let factor = (max_total / self.total).min(1.0);
        Self { denied: self.denied * factor, total: self.total * factor }
    }
}

#[derive(Debug, Default)]
pub(super) struct LimitDetector {
    history: Sample,
    /// The responses since the test statistic was last 0.
    excursion: Sample,
    /// The responses at a reduced rate since faults were last confirmed.
    reduced_count: f64,
}

impl LimitDetector {
    /// The observed share of faults, without the prior's fault.
    pub fn fault_ratio(&self) -> f64 {
        self.history.denied / (self.history.total + PRIOR.total)
    }

    pub fn fault_count(&self) -> f64 {
        self.history.denied
    }

    /// Whether there are denials that have neither raised an alarm nor been attributed to faults.
    pub fn has_pending_denials(&self) -> bool {
        self.excursion.denied > 0.0
    }

    /// Returns whether faults are now confirmed: a reduced rate has not stopped the denials.
    pub fn record_acceptance(&mut self, zone: RateZone, rate: f64) -> bool {
        self.excursion.total += 1.0;
        if self.compute_score() <= 0.0 {
            let excursion = std::mem::take(&mut self.excursion);
            if zone != RateZone::Probing {
                self.extend_history(excursion, zone, rate);
            }
        }
        let are_faults_confirmed = zone == RateZone::Reduced
            && self.reduced_count >= REDUCED_SAMPLE_SIZE
            && self.fault_ratio() > MIN_CONFIRMED_FAULT_RATIO;
        if are_faults_confirmed {
            self.reduced_count = 0.0;
        }
        are_faults_confirmed
    }

    /// If this denial raises an alarm, returns how many denials led to it. `is_conclusive` forces one.
    pub fn record_denial(&mut self, zone: RateZone, rate: f64, is_conclusive: bool) -> Option<u32> {
        self.excursion = self.excursion.merge(Sample { denied: 1.0, total: 1.0 });
        let is_expected = zone == RateZone::Probing && self.fault_ratio() < MAX_PROBING_FAULT_RATIO;
        let threshold = if is_expected { PROBING_THRESHOLD } else { THRESHOLD };
        let rate_correction = 1.5 * (rate / REFERENCE_RATE).ln().clamp(-2.0, 3.0);
        // Once faults have been observed, a single denial is never enough.
        let is_isolated = self.excursion.denied < 2.0 && self.fault_count() >= 1.5;
        if !is_conclusive && (is_isolated || self.compute_score() < threshold + rate_correction) {
            return None;
        }
        let Sample { denied, total } = std::mem::take(&mut self.excursion);
        if zone == RateZone::Reduced {
            // A lower limit causes consecutive denials, so those count as one.
            let accepted = total - denied;
            let denied = denied.min(accepted + 1.0);
            self.extend_history(Sample { denied, total: denied + accepted }, zone, rate);
        }
        Some(denied as u32)
    }

    fn extend_history(&mut self, sample: Sample, zone: RateZone, rate: f64) {
        let mut max_size = MAX_HISTORY_SIZE;
        if zone == RateZone::Reduced {
            max_size = MAX_REDUCED_HISTORY_SIZE;
            self.reduced_count += sample.total;
        }
        let size = (rate * HISTORY_SECONDS).clamp(MIN_HISTORY_SIZE, max_size);
        self.history = self.history.shrink_to(size).merge(sample);
    }

    /// The excursion's log-likelihood ratio of a limit against faults alone.
    fn compute_score(&self) -> f64 {
        let estimate = self.history.merge(PRIOR);
        let fault_ratio = (estimate.denied / estimate.total).min(MAX_FAULT_RATIO);
        let ratio_with_limit = fault_ratio + (1.0 - fault_ratio) * LIMIT_DENIAL_RATIO;
        let Sample { denied, total } = self.excursion;
        denied * (ratio_with_limit / fault_ratio).ln()
            + (total - denied) * (1.0 - LIMIT_DENIAL_RATIO).ln()
    }
}
