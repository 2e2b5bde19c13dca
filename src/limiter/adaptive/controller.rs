//! The control rule: a state machine from windows of latency samples to a limit.
//!
//! Below the service's capacity, latency does not depend on concurrency; above it, the two are
//! proportional. So the limit is scaled until latency is `LATENCY_RATIO` times the baseline, which
//! is the latency without queueing.
//!
//! Latency alone does not say whether the service is overloaded or has become slower. A probe does:
//! it lowers the limit and measures again. If latency falls in proportion, it lowers the limit
//! further. If not, that latency is the new baseline. Between probes, only measurements that agree with
//! the baseline are merged into it, so sustained overload does not make it drift.
//!
//! An `excess` is the natural logarithm of a ratio of latencies. Durations are in nanoseconds.

use std::ops::RangeInclusive;

use super::profile::Profile;
use super::samples::{SampleClass, Samples};
use super::window::{Demand, Window};
use crate::units::{Nanos, Timestamp};

pub(super) const INITIAL_LIMIT: u64 = 16;
/// The assumed latency until one is measured.
pub(super) const INITIAL_LATENCY: Nanos = Nanos(125_000_000);

/// The target latency, as a multiple of the baseline.
const LATENCY_RATIO: f64 = 1.25;
/// The highest excess over the baseline that counts as no queueing: half of the target.
const MAX_UNLOADED_EXCESS: f64 = 0.11;
/// Added to the limit in each window, since one idle worker of a few is a large loss.
const SPARE_SLOTS: f64 = 1.25;
/// The factors by which a probe lowers the limit: at first, when repeated, and at very high latency.
const PROBE_FACTOR: f64 = 0.7;
const REPEATED_PROBE_FACTOR: f64 = 0.55;
const MIN_PROBE_FACTOR: f64 = 0.33;
/// The time between periodic probes, as a multiple of the duration of the last one.
const PROBE_INTERVAL_RATIO: f64 = 20.0;
/// Elasticity is Δ log latency / Δ log limit: 0 below capacity, and 1 or more above it.
const OVERLOADED_ELASTICITY: f64 = 0.8;
const UNLOADED_ELASTICITY: f64 = 0.35;
/// The shares of a window's requests above which overload reports and timeouts lower the limit.
const MAX_OVERLOAD_SHARE: f64 = 0.1;
const MAX_TIMEOUT_SHARE: f64 = 0.5;
/// The share of timeouts that lowers a limit even if it is not reached. Clients that time out bound
/// the concurrency, so a limit from an earlier peak may never be.
const MAX_UNSATURATED_TIMEOUT_SHARE: f64 = 0.9;
const MIN_SAMPLE_COUNT: f64 = 16.0;
/// A shorter window would measure scheduling noise.
const MIN_WINDOW: f64 = 20e6;
/// After this many latencies a window is evaluated, however imprecise it is.
const MAX_WINDOW_LATENCIES: f64 = 30.0;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    /// Doubles the limit until latency rises.
    SlowStart,
    /// Holds latency at `LATENCY_RATIO` times the baseline.
    Tracking,
    /// Measures latency below `previous_limit`, to compare it with `Controller::before_probe`.
    Probing { previous_limit: f64 },
}

#[derive(Debug)]
pub(super) struct Controller {
    bounds: RangeInclusive<f64>,
    limit: f64,
    phase: Phase,
    window: Window,
    /// Whether the window is discarded, because its requests overlap a step change of the limit.
    is_settling: bool,
    baseline: Option<Profile>,
    /// Whether the baseline has been seen not to depend on the limit.
    is_baseline_verified: bool,
    /// `None` if that measurement overlapped a change of conditions.
    before_probe: Option<Profile>,
    /// The number of consecutive contended windows whose latency was near the baseline.
    growth_streak: u32,
    mean_latency: Option<f64>,
    /// The latency of the requests that take most of the slot time. Windows are multiples of it.
    time_scale: f64,
    /// The highest limit since the last probe.
    peak_limit: f64,
    /// The maximum relative growth in one window. An overload report resets it to a small value.
    max_growth: f64,
    /// The duration of windows with excess demand that remains until the next periodic probe.
    time_until_probe: f64,
}

impl Controller {
    pub fn new(max_limit: u64, now: Timestamp) -> Self {
        Self {
            bounds: 1.0..=max_limit as f64,
            limit: INITIAL_LIMIT as f64,
            phase: Phase::SlowStart,
            window: Window::new(now, 0),
            is_settling: false,
            baseline: None,
            is_baseline_verified: false,
            before_probe: None,
            growth_streak: 0,
            mean_latency: None,
            time_scale: 0.0,
            peak_limit: 0.0,
            max_growth: 1.0,
            time_until_probe: 0.0,
        }
    }

    pub fn limit(&self) -> u64 {
        self.limit.round() as u64
    }

    pub fn is_slow_start(&self) -> bool {
        self.phase == Phase::SlowStart
    }

    pub fn mean_latency(&self) -> Option<Nanos> {
        self.mean_latency.map(|nanos| Nanos(nanos as u64))
    }

    pub fn baseline_latency(&self) -> Option<Nanos> {
        self.baseline.as_ref().map(|baseline| Nanos(baseline.compute_latency() as u64))
    }

    pub fn set_bounds(&mut self, bounds: RangeInclusive<u64>) {
        self.bounds = *bounds.start() as f64..=*bounds.end() as f64;
        self.restart_from(self.limit());
    }

    /// Begins slow start at `limit`, clamped to the bounds.
    pub fn restart_from(&mut self, limit: u64) {
        (self.phase, self.peak_limit) = (Phase::SlowStart, 0.0);
        self.set_limit(limit as f64);
    }

    fn set_limit(&mut self, limit: f64) {
        self.limit = limit.clamp(*self.bounds.start(), *self.bounds.end());
        self.peak_limit = self.peak_limit.max(self.limit);
    }

    /// Extends the current window to `now`, and evaluates it. Returns whether it was complete.
    pub fn update(
        &mut self,
        samples: &Samples,
        demand: Demand,
        in_flight: u64,
        now: Timestamp,
    ) -> bool {
        self.window.extend(samples, demand, in_flight, now);
        let (duration, previous_limit) = (self.window.duration, self.limit);
        let is_complete = match self.is_settling {
            true => duration >= self.compute_settling_time(),
            false => duration > 0.0 && (self.apply_failures() || self.apply_latency()),
        };
        if is_complete {
            self.is_settling = !(0.85..1.2).contains(&(self.limit / previous_limit));
            self.window = Window::new(now, in_flight);
        }
        is_complete
    }

    fn compute_settling_time(&self) -> f64 {
        self.time_scale * if self.is_slow_start() { 1.0 } else { 1.5 }
    }

    /// Lowers the limit if the window has many overload reports or timeouts. Returns whether it did.
    fn apply_failures(&mut self) -> bool {
        let window = &self.window;
        let (overload_share, count) = window.compute_share(SampleClass::Overload);
        let latency = self.mean_latency.unwrap_or(INITIAL_LATENCY.0 as f64);
        if count < MIN_SAMPLE_COUNT || window.duration < latency.max(MIN_WINDOW) {
            return false;
        }
        let (timeout_share, _) = window.compute_share(SampleClass::TimedOut);
        let limit = if overload_share > MAX_OVERLOAD_SHARE {
            self.max_growth = 0.01;
            (0.9 * window.estimate_concurrency()).clamp(0.5 * self.limit, 0.9 * self.limit)
        } else if timeout_share > MAX_TIMEOUT_SHARE && window.is_saturated(self.limit) {
            0.5 * self.limit
        } else if timeout_share > MAX_UNSATURATED_TIMEOUT_SHARE && self.limit() > INITIAL_LIMIT {
            (0.5 * self.limit).max(INITIAL_LIMIT as f64)
        } else {
            return false;
        };
        (self.phase, self.peak_limit) = (Phase::Tracking, 0.0);
        self.set_limit(limit);
        true
    }

    /// Adjusts the limit if the window has enough samples for a decision. Returns whether it has.
    fn apply_latency(&mut self) -> bool {
        let successes = self.window.totals.sum_successes();
        if successes.count < MIN_SAMPLE_COUNT {
            return false;
        }
        let (measured, mean_latency) = (self.measure_profile(), successes.sum / successes.count);
        let time_scale = mean_latency.max(measured.compute_latency());
        if !self.is_conclusive(&measured, successes.count, time_scale) {
            return false;
        }
        (self.mean_latency, self.time_scale) = (Some(mean_latency), time_scale);
        match self.phase {
            Phase::Probing { previous_limit } => self.finish_probe(previous_limit, measured),
            Phase::SlowStart | Phase::Tracking => self.track_latency(measured),
        }
        self.max_growth = (1.5 * self.max_growth).min(1.0);
        true
    }

    fn measure_profile(&self) -> Profile {
        let (totals, bias) = (&self.window.totals, self.window.estimate_bias());
        match self.phase {
            // Doubling leaves the slow requests unfinished in every window, so correct for them.
            Phase::SlowStart if bias > 0.0 => Profile::new(totals, 0.7 * bias, 0.5 * bias),
            _ => Profile::new(totals, 0.0, 0.5 * bias.abs()),
        }
    }

    /// Whether `measured` is precise, or so far from the phase's threshold that it need not be.
    fn is_conclusive(&self, measured: &Profile, sample_count: f64, time_scale: f64) -> bool {
        let duration = self.window.duration;
        let (reference, threshold) = match self.phase {
            Phase::SlowStart => return duration >= time_scale,
            Phase::Tracking => (&self.baseline, self.compute_target_excess()),
            Phase::Probing { previous_limit } => {
                (&self.before_probe, 0.5 * (self.limit / previous_limit).ln())
            }
        };
        if duration < (2.0 * time_scale).max(MIN_WINDOW) {
            return false;
        }
        let excess = reference.as_ref().and_then(|reference| measured.compare(reference));
        let (distance, error) =
            (excess.map_or(0.0, |excess| (excess - threshold).abs()), measured.compute_error());
        // The test is repeated as samples arrive, so few samples need a wider margin.
        let is_distant = distance > error * (3.0 + 2.0 * MIN_SAMPLE_COUNT / sample_count);
        // A small limit yields few samples, and one slot is a large step for it anyway.
        let max_error = match self.phase {
            Phase::Probing { previous_limit }
                if self.before_probe.is_none() || self.limit < 0.6 * previous_limit =>
            {
                0.13
            }
            _ if self.growth_streak >= 2 => 0.15,
            _ => (0.45 / self.limit.sqrt()).clamp(0.04, 0.1),
        };
        let is_precise = error <= max_error;
        is_distant || is_precise || duration >= MAX_WINDOW_LATENCIES * time_scale
    }

    /// Updates the baseline from `measured`, and returns the excess over its previous value.
    fn update_baseline(&mut self, measured: Profile) -> f64 {
        let is_growing = self.is_slow_start() || self.growth_streak > 0;
        let baseline = self.baseline.get_or_insert(measured);
        let Some(excess) = measured.compare(baseline) else {
            // The traffic is of other priorities than before, and may already be queueing.
            (*baseline, self.is_baseline_verified, self.time_until_probe) = (measured, false, 0.0);
            return 0.0;
        };
        let baseline_error = baseline.compute_error();
        let error = measured.compute_error().hypot(baseline_error);
        if excess < -3.0 * error - 0.1 {
            (*baseline, self.is_baseline_verified) = (measured, false);
        } else if excess < (2.0 * error).min(MAX_UNLOADED_EXCESS.max(2.0 * baseline_error))
            || is_growing && excess < error
        {
            baseline.merge(&measured);
        }
        baseline.add_missing_strata(&measured, excess.max(0.0));
        excess
    }

    fn track_latency(&mut self, measured: Profile) {
        let concurrency = self.window.estimate_concurrency();
        let is_contended = self.window.is_contended();
        if !is_contended && concurrency < 0.25 * self.limit {
            // An idle service handles mostly health checks, which are no baseline for real load.
            return;
        }
        let baseline_error = self.baseline.as_ref().map(Profile::compute_error);
        let (excess, error) = (self.update_baseline(measured), measured.compute_error());
        let is_unloaded = excess < MAX_UNLOADED_EXCESS + 0.5 * error;
        self.growth_streak =
            if is_contended && is_unloaded { (self.growth_streak + 1).min(6) } else { 0 };
        self.is_baseline_verified |=
            baseline_error.is_some() && is_unloaded && error < 0.1 && self.is_slow_start();
        let deviation = excess.max(0.0) - self.compute_target_excess();
        let factor = self.compute_factor(deviation, error);
        if !is_contended {
            if baseline_error.is_some_and(|error| error < 0.05) {
                self.phase = Phase::Tracking;
            }
            if factor > 1.0 {
                // Keep headroom for bursts, which `try_acquire` cannot queue.
                self.scale_limit((1.5 * concurrency / self.limit).max(1.0));
            }
        } else if self.is_slow_start()
            && deviation < 1.5 * error.hypot(baseline_error.unwrap_or(0.0))
        {
            self.scale_limit(2.0);
        } else if !(self.window.has_excess_demand()
            || self.is_slow_start() && self.window.is_saturated(self.limit))
        {
            // All demand is being served, so a lower limit could only cause denials.
            self.scale_limit(factor.max(1.0));
        } else if self.is_slow_start() || self.limit * factor < PROBE_FACTOR * self.peak_limit {
            self.start_probe(None, factor);
        } else if self.time_until_probe < 0.0 && !is_unloaded {
            self.start_probe(Some(measured), PROBE_FACTOR);
        } else {
            self.time_until_probe -= self.window.duration;
            self.scale_limit(factor);
        }
    }

    /// A baseline that is too low wastes capacity, and one that is too high only adds some latency.
    /// So the target includes the baseline's error.
    fn compute_target_excess(&self) -> f64 {
        LATENCY_RATIO.ln() + self.baseline.as_ref().map_or(0.0, Profile::compute_error).min(0.1)
    }

    /// The factor for the limit that removes `deviation`, the excess over the target latency.
    fn compute_factor(&self, deviation: f64, error: f64) -> f64 {
        // The part of the deviation that may be noise counts for half.
        let step = deviation - 0.5 * deviation.clamp(-2.0 * error, 2.0 * error);
        let factor = (-step).exp() + SPARE_SLOTS / self.limit;
        // Growth accelerates while it does not raise latency, as when capacity has returned.
        factor + 0.15 * f64::from(self.growth_streak.saturating_sub(2))
    }

    fn scale_limit(&mut self, factor: f64) {
        self.set_limit(self.limit * factor.min(1.0 + self.max_growth));
    }

    /// Lowers the limit by `factor`, clamped to the range that gives a usable elasticity.
    fn start_probe(&mut self, measured: Option<Profile>, factor: f64) {
        let previous_limit = self.limit.round();
        self.set_limit((previous_limit * factor.clamp(MIN_PROBE_FACTOR, PROBE_FACTOR)).round());
        (self.phase, self.before_probe) = (Phase::Probing { previous_limit }, measured);
        self.growth_streak = 0;
    }

    fn finish_probe(&mut self, previous_limit: f64, measured: Profile) {
        let compare = |other: &Option<Profile>| measured.compare(other.as_ref()?);
        let elasticity = compare(&self.before_probe)
            .filter(|_| self.limit < previous_limit)
            .map(|change| change / (self.limit / previous_limit).ln());
        let tracking_limit = (self.limit * LATENCY_RATIO + SPARE_SLOTS).min(previous_limit);
        let max_excess =
            if elasticity.is_some() { MAX_UNLOADED_EXCESS } else { LATENCY_RATIO.ln() };
        let is_at_baseline = self.is_baseline_verified
            && compare(&self.baseline).is_some_and(|excess| (-0.08..max_excess).contains(&excess));
        let can_continue =
            self.limit > *self.bounds.start() && self.window.is_saturated(self.limit);
        let limit = match elasticity {
            Some(..UNLOADED_ELASTICITY) => {
                self.growth_streak = 2;
                previous_limit.max(self.peak_limit)
            }
            Some(UNLOADED_ELASTICITY..OVERLOADED_ELASTICITY) => tracking_limit,
            _ if is_at_baseline => return self.resume_tracking(tracking_limit),
            _ if can_continue => {
                if elasticity.is_some() {
                    self.peak_limit = self.limit;
                }
                return self.start_probe(Some(measured), REPEATED_PROBE_FACTOR);
            }
            _ => tracking_limit,
        };
        (self.baseline, self.is_baseline_verified) = (Some(measured), true);
        self.resume_tracking(limit);
    }

    /// Ends a probe, and schedules the next.
    fn resume_tracking(&mut self, limit: f64) {
        // The bound excludes an idle period that the window may have spanned.
        let window_duration = self
            .window
            .duration
            .min(2.0 * (MAX_WINDOW_LATENCIES * self.time_scale).max(MIN_WINDOW));
        self.time_until_probe =
            PROBE_INTERVAL_RATIO * (window_duration + self.compute_settling_time());
        (self.phase, self.peak_limit) = (Phase::Tracking, 0.0);
        self.set_limit(limit);
    }
}
