//! A latency estimate for each stratum of samples, and comparisons between two such profiles.
//!
//! The statistic is the power mean with exponent 1/4. Unlike the arithmetic mean it is not dominated
//! by a heavy tail, and unlike the geometric mean not by values near zero. It is stored as a natural
//! logarithm, so a difference is a ratio and a standard error is relative.

use super::samples::{GROUP_COUNT, Moments, STRATUM_COUNT, Totals};

/// The floor of an error when merging, so that an old estimate never outweighs all new ones.
const MIN_MERGED_ERROR: f64 = 0.02;
/// A stratum with a higher error has too few samples to serve as a reference.
const MAX_USABLE_ERROR: f64 = 0.5;
/// The share of slot time that a comparison must cover.
const MIN_COMPARED_SHARE: f64 = 0.25;

#[derive(Clone, Copy, Debug)]
struct Stratum {
    log_latency: f64,
    error: f64,
    /// The stratum's share of slot time, which is its weight in a comparison.
    share: f64,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Profile([Option<Stratum>; STRATUM_COUNT]);

impl Profile {
    /// Adds `offset` to the logarithm of each stratum's latency, and `bias` to its standard error.
    pub fn new(totals: &Totals, offset: f64, bias: f64) -> Self {
        let slot_time: f64 = totals.strata().iter().map(|moments| moments.sum).sum();
        Self(totals.strata().map(|Moments { count, sum, square_root_sum, fourth_root_sum }| {
            (count > 0.0 && sum > 0.0 && fourth_root_sum > 0.0).then(|| {
                let mean = fourth_root_sum / count;
                let relative_variance = (square_root_sum / count / mean.powi(2) - 1.0).max(0.0);
                let sampling_error = 4.0 * (relative_variance / count).sqrt();
                // The second term covers the uncertainty of the variance of few samples.
                let error = sampling_error.hypot(2.0 / count).hypot(bias);
                Stratum { log_latency: 4.0 * mean.ln() + offset, error, share: sum / slot_time }
            })
        }))
    }

    fn average(&self, value: impl Fn(&Stratum) -> f64) -> f64 {
        let total_share: f64 = self.0.iter().flatten().map(|stratum| stratum.share).sum();
        let sum: f64 = self.0.iter().flatten().map(|stratum| stratum.share * value(stratum)).sum();
        sum / total_share.max(f64::MIN_POSITIVE)
    }

    /// The latency over all strata, in nanoseconds.
    pub fn compute_latency(&self) -> f64 {
        self.average(|stratum| stratum.log_latency).exp()
    }

    pub fn compute_error(&self) -> f64 {
        self.average(|stratum| stratum.share * stratum.error.powi(2)).sqrt()
    }

    /// The most precise stratum of the same priority as the one at `index`.
    fn find_substitute(&self, index: usize) -> Option<Stratum> {
        let same_priority = self.0.chunks(GROUP_COUNT).nth(index / GROUP_COUNT)?;
        same_priority.iter().flatten().copied().min_by(|a, b| a.error.total_cmp(&b.error))
    }

    /// The logarithm of the ratio of this latency to that of `other`, or `None` if `other` has no
    /// counterpart to most of this profile. Tenants change groups when overload begins, so without
    /// enough equal strata it compares by priority.
    pub fn compare(&self, other: &Self) -> Option<f64> {
        self.compare_by(|index| other.0[index].filter(|stratum| stratum.error < MAX_USABLE_ERROR))
            .or_else(|| self.compare_by(|index| other.find_substitute(index)))
    }

    fn compare_by(&self, find_counterpart: impl Fn(usize) -> Option<Stratum>) -> Option<f64> {
        let (mut sum, mut total_share) = (0.0, 0.0);
        for (index, own) in self.0.iter().enumerate() {
            if let Some(own) = own
                && let Some(other) = find_counterpart(index)
            {
                sum += own.share * (own.log_latency - other.log_latency);
                total_share += own.share;
            }
        }
        (total_share > MIN_COMPARED_SHARE).then(|| sum / total_share)
    }

    /// Moves each stratum to its inverse-variance weighted mean with `measured`.
    pub fn merge(&mut self, measured: &Self) {
        for (own, measured) in self.0.iter_mut().zip(measured.0) {
            let (Some(own), Some(measured)) = (own, measured) else { continue };
            let errors = [own.error, measured.error].map(|error| error.max(MIN_MERGED_ERROR));
            let [own_weight, weight] = errors.map(|error| error.powi(-2));
            own.log_latency +=
                weight / (own_weight + weight) * (measured.log_latency - own.log_latency);
            // Consecutive windows share their bias, so the error falls slower than if independent.
            own.error = (own_weight + weight).sqrt().recip().max(0.9 * errors[0].min(errors[1]));
            own.share = measured.share;
        }
    }

    /// Takes the strata that are missing or unusable here from `measured`, less the log ratio
    /// `excess` that queueing adds.
    pub fn add_missing_strata(&mut self, measured: &Self, excess: f64) {
        for (own, measured) in self.0.iter_mut().zip(measured.0) {
            if let Some(measured) = measured
                && own.is_none_or(|own| own.error >= MAX_USABLE_ERROR.max(measured.error))
            {
                *own = Some(Stratum { log_latency: measured.log_latency - excess, ..measured });
            }
        }
    }
}
