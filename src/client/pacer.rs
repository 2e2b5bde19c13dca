//! Discovers the rate of an upstream that does not report its limit.
//!
//! It works like TCP's congestion control. The rate grows exponentially until the detector raises an
//! alarm (slow start). Denials then reduce it until a request is accepted again (backoff), after which
//! it levels off around the estimated limit and then probes increasingly fast above it (CUBIC).
//!
//! Unlike TCP, it can measure the limit. The upstream's allowance is exhausted at the end of each
//! backoff, so the requests accepted between two backoffs are the allowance for that time. That holds
//! for buckets and windows alike, however deep the backoff was.
//!
//! An outage also measures as a low limit. So a measurement far below the previous one is unconfirmed
//! until the next repeats it, and slow start leads back to the previous one.
//!
//! Only requests that the pacer delayed raise the rate, so an idle period permits no burst.

use super::detector::{LimitDetector, RateZone};
use crate::units::{Nanos, Timestamp};
use crate::wait::queues::TIMER_SLACK;

/// Rates are in requests a second, and durations in seconds.
const INITIAL_RATE: f64 = 20.0;
const MIN_RATE: f64 = 1.0 / 30.0;
const MAX_RATE: f64 = 1e6;

/// How many requests may be sent at once, until the first backoff.
const INITIAL_BURST: f64 = 10.0;

/// What each accepted request adds to the rate in slow start, which triples it in about a second. At
/// low rates the step is limited to a fraction of the rate.
const SLOW_START_STEP: f64 = 1.0;
const MAX_SLOW_START_FRACTION: f64 = 0.1;

/// The factor applied to the rate for each denial in a backoff. Below [`LOW_RATE`] a large decrease
/// saves the upstream little, and delays detecting its recovery.
const DECREASE_FACTOR: f64 = 0.65;
const LOW_RATE_DECREASE_FACTOR: f64 = 0.85;
const LOW_RATE: f64 = 1.0;

/// A measurement below this fraction of the previous one is unconfirmed. Repeating it costs more
/// where a denial comes with a pause, so the fraction is then lower.
const MIN_CONFIRMED_RATIO: f64 = 0.85;
const MIN_CONFIRMED_RATIO_AFTER_PAUSE: f64 = 0.4;

/// The minimum estimate as a fraction of the denied rate, so that an outage is not taken for a tiny
/// limit.
const MIN_ESTIMATE_RATIO: f64 = 0.25;

/// The same after at most [`SHALLOW_BACKOFF_DENIALS`]. An upstream
/// with no burst accumulates no allowance, so it measures too low.
const SHALLOW_MIN_ESTIMATE_RATIO: f64 = 0.85;
const SHALLOW_BACKOFF_DENIALS: u32 = 2;

/// An estimate that those minimums raise above this multiple of the measurement is unverified.
const MAX_VERIFIED_RATIO: f64 = 1.01;

/// The estimate compensates for faults up to this share of requests.
const MAX_COMPENSATED_FAULT_RATIO: f64 = 0.05;

/// A rate below this fraction of an unconfirmed alarm's rate is [`RateZone::Reduced`]. Below the
/// minimum rate, backoffs are too frequent for a fault ratio to be measured between them.
const REDUCED_RATE_RATIO: f64 = 0.48;
const MIN_REDUCED_RATE: f64 = 2.0;

/// A denial with `Retry-After` is conclusive, until this many faults have been observed.
const MAX_FAULTS_FOR_CONCLUSIVE_PAUSE: f64 = 4.0;

/// After a backoff the rate starts this far below the estimate, and reaches it after [`PLATEAU`].
const MARGIN: f64 = 0.04;
const PLATEAU: f64 = 1.75;

/// Requests are probes from this progress on, until the rate is this multiple of the estimate.
const PROBING_PROGRESS: f64 = 1.5;
const MAX_PROBING_RATIO: f64 = 1.5;

/// Where a denial costs a pause, probes are rare and fast: the plateau is longer, and slow start
/// follows it at [`FAST_PROBE_PROGRESS`]. A limit that was higher before is probed more often.
const PLATEAU_AFTER_PAUSE: f64 = 8.0;
const PLATEAU_AFTER_PAUSE_BELOW_MAX: f64 = 3.5;
const FAST_PROBE_PROGRESS: f64 = 2.0;

/// Slow start overshoots, so its measurement is scaled by this where another denial costs a pause.
const OVERSHOOT_CORRECTION: f64 = 0.9;

/// A rate this far above the estimate suggests that the limit has risen. Then, as in slow start, the
/// measurement decays with the time constant [`DECAY_TIME`], since old samples understate the limit.
const RAISED_LIMIT_RATIO: f64 = 1.15;
const DECAY_TIME: f64 = 0.6;

/// Where requests are further apart than this, the curve advances slower than time, so that denials
/// stay rare. Each request still advances it further the lower the rate, which lets the slowest of
/// several clients converge with the others.
const SHORT_INTERVAL: f64 = 1.0 / 35.0;

/// The rate does not grow past this multiple of the actual send rate.
const HEADROOM: f64 = 4.0;

/// How long after a delay the pacer still counts as the bottleneck.
const BOTTLENECK_WINDOW: Nanos = Nanos(50_000_000);

#[derive(Clone, Copy, Debug)]
enum Phase {
    /// It ends at an alarm, or on reaching `target`. The upstream has accepted `sustained_rate` for
    /// the whole plateau before it, or that is 0.
    SlowStart {
        target: Option<f64>,
        sustained_rate: f64,
    },
    Backoff(Backoff),
    /// `progress` is 1 where the curve reaches the `estimate`.
    Cubic {
        estimate: f64,
        progress: f64,
        is_verified: bool,
    },
}

impl Phase {
    fn from_target(target: Option<f64>) -> Self {
        Self::SlowStart { target, sustained_rate: 0.0 }
    }
}

#[derive(Clone, Copy, Debug)]
struct Backoff {
    denied_rate: f64,
    denial_count: u32,
    /// Advanced by each pause, which is the upstream's choice and so is not measured.
    started_at: Timestamp,
    /// The `sustained_rate` of the slow start that raised the alarm, if one did.
    slow_start_floor: Option<f64>,
}

/// The pacer's state when a request was sent.
#[derive(Clone, Copy, Debug)]
pub(super) struct SendRecord {
    pub sent_at: Timestamp,
    /// A response to a request from before the last decrease or recovery is no evidence about the
    /// current rate.
    generation: u64,
    interval: f64,
    was_delayed: bool,
    zone: RateZone,
}

#[derive(Debug)]
pub(super) struct Pacer {
    phase: Phase,
    rate: f64,
    generation: u64,
    /// The number of completed backoffs.
    epoch: u64,
    next_send_at: Timestamp,
    delayed_until: Option<Timestamp>,
    /// Whether a plan or the upstream's headers set the rate, so that slow start is not needed.
    has_known_limit: bool,
    detector: LimitDetector,
    /// The rate at the first of the detector's pending denials.
    first_denied_rate: f64,
    /// The rate at the first alarm since probing last confirmed a limit.
    unconfirmed_rate: Option<f64>,
    /// The denial of an unpaced burst says little about the rate, so slow start follows its backoff.
    was_burst_denied: bool,
    /// Whether the last denial of a backoff came with a pause.
    was_paused: bool,
    last_estimate: Option<f64>,
    max_estimate: f64,
    /// The requests accepted since the last backoff, and the sum of all requests' intervals.
    accepted_count: f64,
    busy_time: f64,
    /// The send rate over about the last second, as of `last_sent_at`.
    recent_rate: f64,
    last_sent_at: Timestamp,
}

impl Pacer {
    pub fn new() -> Self {
        Self {
            phase: Phase::from_target(None),
            rate: INITIAL_RATE,
            generation: 0,
            epoch: 0,
            next_send_at: Timestamp(0),
            delayed_until: None,
            has_known_limit: false,
            detector: LimitDetector::default(),
            first_denied_rate: INITIAL_RATE,
            unconfirmed_rate: None,
            was_burst_denied: false,
            was_paused: false,
            last_estimate: None,
            max_estimate: 0.0,
            accepted_count: 0.0,
            busy_time: 0.0,
            recent_rate: 0.0,
            last_sent_at: Timestamp(0),
        }
    }

    pub fn set_known_limit(&mut self, has_known_limit: bool) {
        self.has_known_limit = has_known_limit;
    }

    /// `None` while requests are not paced.
    pub fn rate(&self) -> Option<f64> {
        (!self.has_known_limit || self.generation > 0).then_some(self.rate)
    }

    pub fn compute_delay(&mut self, now: Timestamp) -> Nanos {
        if self.rate().is_none() {
            return Nanos::ZERO;
        }
        let delay = self.next_send_at.since(now).saturating_sub(self.compute_burst_tolerance());
        if !delay.is_zero() {
            self.delayed_until = Some(now.after(delay));
        }
        delay
    }

    fn compute_burst_tolerance(&self) -> Nanos {
        let burst = if self.generation == 0 { INITIAL_BURST } else { 1.0 };
        Nanos::from_secs_f64((burst - 1.0) / self.rate)
    }

    pub fn record_send(&mut self, now: Timestamp) -> SendRecord {
        self.recent_rate =
            self.recent_rate * (-now.since(self.last_sent_at).as_secs_f64()).exp() + 1.0;
        self.last_sent_at = now;
        if self.rate().is_none() {
            // Track the traffic, so that a backoff has a rate to decrease.
            self.rate = self.recent_rate.max(INITIAL_RATE);
        }
        let interval = 1.0 / self.rate;
        let gap = Nanos::from_secs_f64(interval);
        // Compensating for a late timer shortens the next gap, which a strict upstream denies. So that
        // is done only at rates that a timer could not otherwise sustain.
        let slack = if gap < TIMER_SLACK { TIMER_SLACK } else { Nanos::ZERO };
        let start = if now.since(self.next_send_at) <= slack { self.next_send_at } else { now };
        // A request that bypassed the pacer, such as a circuit's probe, must not accumulate debt.
        let start = start.min(now.after(self.compute_burst_tolerance()));
        self.next_send_at = if self.rate().is_some() { start.after(gap) } else { now };
        let was_delayed = self.delayed_until.is_some_and(|end| now.since(end) < BOTTLENECK_WINDOW)
            && self.rate < INITIAL_RATE + HEADROOM * self.recent_rate;
        let zone = self.classify_rate(was_delayed);
        SendRecord { sent_at: now, generation: self.generation, interval, was_delayed, zone }
    }

    fn classify_rate(&self, was_delayed: bool) -> RateZone {
        let Phase::Cubic { estimate, progress, is_verified } = self.phase else {
            return RateZone::Normal;
        };
        let is_reduced = self.rate > MIN_REDUCED_RATE
            && self.unconfirmed_rate.is_some_and(|rate| self.rate < rate * REDUCED_RATE_RATIO);
        if was_delayed && (progress >= PROBING_PROGRESS || !is_verified) {
            if self.rate > estimate * MAX_PROBING_RATIO {
                RateZone::Normal
            } else {
                RateZone::Probing
            }
        } else if is_reduced && is_verified {
            RateZone::Reduced
        } else {
            RateZone::Normal
        }
    }

    pub fn record_acceptance(&mut self, request: SendRecord) {
        self.accepted_count += 1.0;
        let is_current = request.generation == self.generation;
        if is_current && self.detector.record_acceptance(request.zone, 1.0 / request.interval) {
            // The lower rate did not stop the denials, so they were not a limit.
            (self.unconfirmed_rate, self.last_estimate) = (None, None);
            self.phase = Phase::from_target(None);
        }
        match self.phase {
            Phase::Backoff(backoff) if is_current => self.end_backoff(backoff, request.sent_at),
            // The backoff's own duration is counted when it ends.
            Phase::Backoff(backoff) if request.sent_at >= backoff.started_at => {}
            _ => {
                self.busy_time += request.interval;
                if request.was_delayed {
                    self.increase_rate(
                        request.interval.min((request.interval * SHORT_INTERVAL).sqrt()),
                    );
                }
            }
        }
    }

    /// Advances slow start by one request, or the curve by `seconds`.
    fn increase_rate(&mut self, seconds: f64) {
        match self.phase {
            Phase::Backoff(_) => {}
            Phase::SlowStart { target, .. } => {
                self.decay_measurement(seconds);
                self.set_rate(self.rate + SLOW_START_STEP.min(self.rate * MAX_SLOW_START_FRACTION));
                if let Some(estimate) = target.filter(|e| self.rate >= compute_cubic(*e, 0.0)) {
                    self.phase = Phase::Cubic { estimate, progress: 0.0, is_verified: true };
                    self.set_rate(compute_cubic(estimate, 0.0));
                }
            }
            Phase::Cubic { estimate, progress, is_verified } => {
                let target =
                    Some(self.max_estimate).filter(|max| *max > estimate * RAISED_LIMIT_RATIO);
                let plateau = match (self.was_paused, target) {
                    (false, _) => PLATEAU,
                    (true, None) => PLATEAU_AFTER_PAUSE,
                    (true, Some(_)) => PLATEAU_AFTER_PAUSE_BELOW_MAX,
                };
                let progress = progress + seconds / plateau;
                self.phase = match self.was_paused && progress >= FAST_PROBE_PROGRESS {
                    true => Phase::SlowStart { target, sustained_rate: estimate },
                    false => Phase::Cubic { estimate, progress, is_verified },
                };
                if self.rate > estimate * RAISED_LIMIT_RATIO {
                    self.decay_measurement(seconds);
                }
                self.set_rate(compute_cubic(estimate, progress));
            }
        }
    }

    /// `pause` is the delay that the upstream requested. `counted_epoch` is the epoch of the call's
    /// last denial that was evidence: its other denials in that epoch are not.
    pub fn record_denial(
        &mut self,
        request: SendRecord,
        counted_epoch: &mut Option<u64>,
        pause: Nanos,
        now: Timestamp,
    ) {
        let is_evidence = request.generation == self.generation
            && counted_epoch.replace(self.epoch) != Some(self.epoch);
        let mut backoff = match &mut self.phase {
            Phase::Backoff(backoff) => {
                backoff.denial_count = backoff.denial_count.saturating_add(1);
                if !is_evidence {
                    return;
                }
                *backoff
            }
            _ if request.generation != self.generation => return,
            _ => match is_evidence.then(|| self.detect_limit(request, pause)).flatten() {
                Some(backoff) => backoff,
                None if request.was_delayed => return self.busy_time += request.interval,
                // A request of a burst takes no time, so its denial must not lower the measurement.
                None => return,
            },
        };
        self.was_burst_denied |= self.generation == 0 && !request.was_delayed;
        self.was_paused = !pause.is_zero();
        backoff.started_at = backoff.started_at.after(pause);
        self.phase = Phase::Backoff(backoff);
        self.generation += 1;
        let factor = if self.rate > LOW_RATE { DECREASE_FACTOR } else { LOW_RATE_DECREASE_FACTOR };
        self.set_rate(self.rate * factor);
        self.next_send_at = now.after(Nanos::from_secs_f64(1.0 / self.rate));
    }

    /// Passes a denial to the detector. Returns the backoff to start, if it raises an alarm.
    fn detect_limit(&mut self, request: SendRecord, pause: Nanos) -> Option<Backoff> {
        if !self.detector.has_pending_denials() {
            self.first_denied_rate = self.rate;
        }
        let is_conclusive = !pause.is_zero()
            && self.rate().is_some()
            && self.detector.fault_count() < MAX_FAULTS_FOR_CONCLUSIVE_PAUSE;
        let denial_count =
            self.detector.record_denial(request.zone, self.recent_rate, is_conclusive)?;
        self.unconfirmed_rate = match self.phase {
            Phase::Cubic { progress: 1.0.., .. } if request.zone == RateZone::Probing => None,
            _ => self.unconfirmed_rate.or(Some(self.rate.min(self.recent_rate.max(INITIAL_RATE)))),
        };
        let (denial_count, slow_start_floor) = match self.phase {
            // The denials that slow start needs for an alarm are no measure of the backoff's depth.
            Phase::SlowStart { sustained_rate, .. } => (1, Some(sustained_rate)),
            _ => (denial_count, None),
        };
        let denied_rate = self.first_denied_rate.min(self.rate);
        Some(Backoff { denied_rate, denial_count, started_at: request.sent_at, slow_start_floor })
    }

    fn end_backoff(&mut self, backoff: Backoff, ended_at: Timestamp) {
        let Backoff { denied_rate, denial_count, started_at, slow_start_floor } = backoff;
        let is_shallow = denial_count <= SHALLOW_BACKOFF_DENIALS && !self.was_paused;
        let min_ratio = if is_shallow { SHALLOW_MIN_ESTIMATE_RATIO } else { MIN_ESTIMATE_RATIO };
        let fault_ratio = self.detector.fault_ratio().min(MAX_COMPENSATED_FAULT_RATIO);
        let duration = self.busy_time + ended_at.since(started_at).as_secs_f64();
        let measured = self.accepted_count / duration / (1.0 - fault_ratio);
        let mut estimate = measured.clamp(denied_rate * min_ratio, denied_rate);
        let is_verified = estimate <= measured * MAX_VERIFIED_RATIO;
        let mut min_confirmed_ratio = MIN_CONFIRMED_RATIO;
        if self.was_paused {
            min_confirmed_ratio = MIN_CONFIRMED_RATIO_AFTER_PAUSE;
            if let Some(floor) = slow_start_floor {
                estimate = floor.max(estimate * OVERSHOOT_CORRECTION);
            }
        }
        self.max_estimate = self.max_estimate.max(estimate);
        let previous = self.last_estimate.replace(estimate);
        let is_unconfirmed = match previous {
            Some(previous) => estimate < previous * min_confirmed_ratio,
            None => self.was_burst_denied || is_shallow,
        };
        self.phase = match is_unconfirmed {
            true => Phase::from_target(previous),
            false => Phase::Cubic { estimate, progress: 0.0, is_verified },
        };
        (self.accepted_count, self.busy_time) = (0.0, 0.0);
        (self.generation, self.epoch) = (self.generation + 1, self.epoch + 1);
        self.set_rate(compute_cubic(estimate, 0.0));
        let next_send_at = self.last_sent_at.after(Nanos::from_secs_f64(1.0 / self.rate));
        self.next_send_at = self.next_send_at.min(next_send_at);
    }

    /// Ages the measurement by `seconds`, while the rate grows far below the limit.
    fn decay_measurement(&mut self, seconds: f64) {
        let factor = (-seconds / DECAY_TIME).exp();
        self.accepted_count *= factor;
        self.busy_time *= factor;
    }

    fn set_rate(&mut self, rate: f64) {
        self.rate = rate.clamp(MIN_RATE, MAX_RATE);
    }
}

fn compute_cubic(estimate: f64, progress: f64) -> f64 {
    estimate * (1.0 + MARGIN * (progress - 1.0).powi(3))
}
