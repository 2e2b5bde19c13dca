//! The state of one key's upstream: its reported limits, its rate, its pause and its circuit.

use std::time::Duration;

use super::allowance::{Allowance, Delay, SequenceNumber};
use super::breaker::{BreakerCause, KeyBreaker, RouteBreaker};
use super::headers::{MAX_LIMITS, PartitionId, Reading, Report, Unit};
use super::pacer::{Pacer, SendRecord};
use super::scope::Fingerprint;
use super::unread::OpenResponses;
use crate::outcome::{Denied, Reason, Status};
use crate::units::{Nanos, Timestamp, Tokens};

/// The state of one key in this process; see [`Upstream::status`](super::Upstream::status) for an
/// example.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct KeyStatus {
    /// The send rate, in requests a second. `None` while a plan or the upstream's headers are
    /// enough to avoid denials, or if rate discovery is off.
    pub rate: Option<f64>,
    /// The requests that the upstream reports as remaining, less those in flight.
    pub remaining: Option<u64>,
    /// The requests that have been sent and have no response yet.
    pub in_flight: u64,
    /// The requests that are queued.
    pub waiting: usize,
    /// The remainder of the pause that the upstream requested.
    pub paused_for: Option<Duration>,
    /// Whether the upstream denies every request, so that calls other than probes fail at once.
    pub is_circuit_open: bool,
}

/// An amount of each [`Unit`].
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Load([Tokens; Unit::COUNT]);

impl Load {
    /// Keeps the sum over all in-flight requests from overflowing.
    const MAX_COST: Tokens = Tokens(1 << 40);

    /// One request with these estimates.
    pub fn from_costs(costs: &[(&str, u64)]) -> Self {
        let mut load = Self::default();
        load.0[Unit::Requests as usize] = Tokens(1);
        load.0[Unit::ConcurrentRequests as usize] = Tokens(1);
        for (name, cost) in costs {
            if let Some(unit) = Unit::from_name(name).filter(|unit| unit.is_estimated()) {
                let sum = load.get(unit).saturating_add(Tokens(*cost));
                load.0[unit as usize] = sum.min(Self::MAX_COST);
            }
        }
        load
    }

    fn get(&self, unit: Unit) -> Tokens {
        self.0[unit as usize]
    }

    fn combine(self, other: Self, operation: fn(Tokens, Tokens) -> Tokens) -> Self {
        Self(std::array::from_fn(|unit| operation(self.0[unit], other.0[unit])))
    }
}

/// The properties of a request that are the same in each attempt.
#[derive(Clone, Copy, Debug)]
pub(super) struct RequestProfile {
    pub load: Load,
    pub fingerprint: Fingerprint,
    /// Whether a plan sets the rate.
    pub has_plan: bool,
    pub discovers_rate: bool,
    pub max_pause: Nanos,
}

/// One attempt that has been sent.
#[derive(Clone, Copy, Debug)]
pub(super) struct SentRequest {
    pub sequence: SequenceNumber,
    pub record: SendRecord,
    profile: RequestProfile,
    is_route_probe: bool,
}

/// What a response implies about the limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Admission {
    Accepted,
    /// `retry_after` is not capped at `max_pause`.
    Denied {
        retry_after: Option<Nanos>,
    },
    Unknown,
}

/// Where a call's denials have been counted, so that its retries are not counted again.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct CountedDenials {
    pacer_epoch: Option<u64>,
    denial_run: Option<Timestamp>,
}

#[derive(Debug)]
pub(super) struct KeyState {
    allowances: Vec<Allowance>,
    pacer: Pacer,
    /// The setting of the last request that was sent.
    discovers_rate: bool,
    key_breaker: KeyBreaker,
    route_breaker: RouteBreaker,
    paused_until: Timestamp,
    in_flight: Load,
    next_sequence: SequenceNumber,
    last_accepted: Option<SequenceNumber>,
    pub open_responses: OpenResponses,
}

impl KeyState {
    pub fn new() -> Self {
        Self {
            allowances: Vec::new(),
            pacer: Pacer::new(),
            discovers_rate: true,
            key_breaker: KeyBreaker::default(),
            route_breaker: RouteBreaker::default(),
            paused_until: Timestamp(0),
            in_flight: Load::default(),
            next_sequence: SequenceNumber::default(),
            last_accepted: None,
            open_responses: OpenResponses::default(),
        }
    }

    pub fn has_requests_in_flight(&self) -> bool {
        !self.in_flight.get(Unit::Requests).is_zero()
    }

    pub fn has_accepted_after(&self, sequence: SequenceNumber) -> bool {
        self.last_accepted > Some(sequence)
    }

    pub fn is_circuit_open(&self, now: Timestamp) -> bool {
        self.key_breaker.time_until_probe(now).is_some()
    }

    pub fn iter_partitions(&self) -> impl Iterator<Item = PartitionId> {
        self.allowances.iter().filter_map(Allowance::partition)
    }

    pub fn find_partition(&self, request: &Fingerprint) -> Option<PartitionId> {
        self.allowances
            .iter()
            .filter(|a| a.applies_to(request))
            .filter_map(Allowance::partition)
            .min()
    }

    /// Fails if a call that began at `started_at` must not wait: the circuit is open, its route is
    /// blocked, or it would be paused for longer than `max_pause` with no request accepted.
    pub fn check_breakers(
        &mut self,
        request: &RequestProfile,
        started_at: Timestamp,
        now: Timestamp,
    ) -> Result<(), (BreakerCause, Nanos)> {
        self.key_breaker.expire_run(now);
        let route_block = self.route_breaker.blocked_for(request.fingerprint.route(), now);
        let pause = self.paused_for(now);
        let exceeds_max_pause = |denied_since: Timestamp| {
            !pause.is_zero()
                && now.after(pause).since(denied_since.max(started_at)) > request.max_pause
        };
        match self.key_breaker.time_until_probe(now) {
            Some(wait) if !wait.is_zero() => Err((BreakerCause::CircuitOpen, wait.max(pause))),
            _ if !route_block.is_zero() => Err((BreakerCause::MaxPause, route_block.max(pause))),
            _ if self.key_breaker.denied_since().is_some_and(exceeds_max_pause) => {
                Err((BreakerCause::MaxPause, pause))
            }
            _ => Ok(()),
        }
    }

    pub fn compute_delay(&mut self, request: &RequestProfile, now: Timestamp) -> Delay {
        self.pacer.set_known_limit(request.has_plan || !self.allowances.is_empty());
        let mut wait = self.paused_until.since(now);
        // The breaker spaces the probes of an open circuit.
        if request.discovers_rate && !self.is_circuit_open(now) {
            wait = wait.max(self.pacer.compute_delay(now));
        }
        let mut delay = Delay::from_exact(wait).combine(self.route_breaker.compute_delay(now));
        for allowance in self.allowances.iter_mut().filter(|a| a.applies_to(&request.fingerprint)) {
            let unit = allowance.unit();
            let (cost, in_flight) = (request.load.get(unit), self.in_flight.get(unit));
            delay = delay.combine(allowance.compute_delay(cost, in_flight, now));
        }
        delay
    }

    /// The denial for a caller that cannot `wait`, with `waiters_ahead` in its queue.
    pub fn build_denial(&self, wait: Nanos, waiters_ahead: usize, now: Timestamp) -> Denied {
        let queue_time = self.rate().map_or(0.0, |rate| waiters_ahead as f64 / rate);
        let wait = wait.saturating_add(Nanos::from_secs_f64(queue_time));
        let reason = if now < self.paused_until { Reason::Blocked } else { Reason::Exhausted };
        let limit = self.allowances.iter().filter_map(Allowance::request_limit).min();
        Status::new(limit.unwrap_or_default(), Tokens::ZERO, wait).deny(wait).because(reason)
    }

    pub fn record_send(&mut self, profile: &RequestProfile, now: Timestamp) -> SentRequest {
        for allowance in self.allowances.iter_mut().filter(|a| a.applies_to(&profile.fingerprint)) {
            allowance.record_send(now);
        }
        self.key_breaker.expire_run(now);
        self.key_breaker.record_send(now);
        self.discovers_rate = profile.discovers_rate;
        self.in_flight = self.in_flight.combine(profile.load, Tokens::saturating_add);
        let sequence = self.next_sequence;
        self.next_sequence.0 += 1;
        let is_route_probe = self.route_breaker.record_send(now);
        SentRequest {
            sequence,
            record: self.pacer.record_send(now),
            profile: *profile,
            is_route_probe,
        }
    }

    /// Completes a request for which the upstream reported no counts.
    pub fn record_unreported(&mut self, sent: &SentRequest) {
        let RequestProfile { load, fingerprint, .. } = &sent.profile;
        self.in_flight = self.in_flight.combine(*load, Tokens::saturating_sub);
        for allowance in self.allowances.iter_mut().filter(|a| a.applies_to(fingerprint)) {
            allowance.deduct_cost(load.get(allowance.unit()));
        }
    }

    /// Completes a request, and returns for how long the whole key is now paused.
    pub fn record_response(
        &mut self,
        sent: &SentRequest,
        admission: Admission,
        report: &Report,
        counted: &mut CountedDenials,
        now: Timestamp,
    ) -> Nanos {
        self.record_readings(sent, &report.readings, now);
        if sent.is_route_probe {
            self.route_breaker.complete_probe();
        }
        match admission {
            Admission::Accepted => {
                self.last_accepted = self.last_accepted.max(Some(sent.sequence));
                self.key_breaker.record_acceptance();
                self.pacer.record_acceptance(sent.record);
            }
            Admission::Denied { retry_after } => {
                self.record_denial(sent, retry_after, report, counted, now);
            }
            Admission::Unknown => self.record_failure(sent, now),
        }
        self.paused_for(now)
    }

    /// Records an attempt that was neither accepted nor denied.
    pub fn record_failure(&mut self, sent: &SentRequest, now: Timestamp) {
        self.key_breaker.record_failure(sent.record.sent_at, now);
    }

    fn record_denial(
        &mut self,
        sent: &SentRequest,
        retry_after: Option<Nanos>,
        report: &Report,
        counted: &mut CountedDenials,
        now: Timestamp,
    ) {
        let RequestProfile { load, fingerprint, max_pause, discovers_rate, .. } = sent.profile;
        let is_cause = |reading: &&Reading| {
            reading.remaining < load.get(reading.unit).max(Tokens(1))
                && !retry_after.unwrap_or(reading.reset).is_zero()
        };
        let causes: Vec<_> = report.readings.iter().filter(is_cause).collect();
        let is_explained = !causes.is_empty();
        let pause = match retry_after {
            Some(delay) if delay <= max_pause || is_explained => delay.min(max_pause),
            // A second route has such a `Retry-After` too, so it applies to the whole key.
            Some(_) if sent.is_route_probe => max_pause,
            Some(_) => {
                return self.route_breaker.block_route(
                    fingerprint.route(),
                    now.after(max_pause),
                    now,
                );
            }
            None => Nanos::ZERO,
        };
        if retry_after.is_some() {
            let retry_at = self.paused_until.max(now.after(pause));
            for allowance in self.allowances.iter_mut().filter(|a| a.applies_to(&fingerprint)) {
                allowance.override_reset(retry_at, load.get(allowance.unit()));
            }
        }
        if is_explained && causes.iter().all(|reading| reading.partition.is_some()) {
            // The partition's allowance delays its own requests.
            return;
        }
        // A denial that a reported limit explains is no reason to lower the rate as well.
        if !is_explained && discovers_rate {
            self.pacer.record_denial(sent.record, &mut counted.pacer_epoch, pause, now);
        }
        self.paused_until = self.paused_until.max(now.after(pause));
        let delays = (self.paused_for(now), report.find_latest_reset(|_| true));
        let sent_at = sent.record.sent_at;
        let pause = self.key_breaker.record_denial(&mut counted.denial_run, sent_at, delays, now);
        if pause > delays.0 {
            self.paused_until = now.after(pause);
        }
    }

    fn record_readings(&mut self, sent: &SentRequest, readings: &[Reading], now: Timestamp) {
        if readings.is_empty() {
            self.record_unreported(sent);
        } else {
            self.in_flight = self.in_flight.combine(sent.profile.load, Tokens::saturating_sub);
        }
        let request = &sent.profile.fingerprint;
        // A limit that is not reported after its reset has expired.
        self.allowances.retain(|allowance| {
            sent.record.sent_at < allowance.reset_at()
                || !allowance.applies_to(request)
                || readings.iter().any(|reading| allowance.is_same_limit(reading))
        });
        for reading in readings.iter().cloned() {
            let next = self.next_sequence;
            match self.allowances.iter_mut().find(|allowance| allowance.is_same_limit(&reading)) {
                Some(known) => known.record_reading(reading, (sent.sequence, request), next, now),
                None => self.allowances.push(Allowance::new(reading, request, next, now)),
            }
        }
        if self.allowances.len() > MAX_LIMITS {
            // Evict the limits that have reset, and then those with the most remaining.
            self.allowances.sort_by_key(|allowance| {
                (allowance.reset_at() < now, allowance.compute_available(Tokens::ZERO, now))
            });
            self.allowances.truncate(MAX_LIMITS);
        }
        if !self.allowances.is_empty() {
            self.pacer.set_known_limit(true);
        }
    }

    fn rate(&self) -> Option<f64> {
        self.pacer.rate().filter(|_| self.discovers_rate)
    }

    fn paused_for(&self, now: Timestamp) -> Nanos {
        let unpartitioned = self.allowances.iter().filter(|a| a.partition().is_none());
        unpartitioned.map(|a| a.exhausted_for(now)).fold(self.paused_until.since(now), Nanos::max)
    }

    pub fn get_status(&self, now: Timestamp) -> KeyStatus {
        let in_flight = self.in_flight.get(Unit::Requests);
        let request_limits = self.allowances.iter().filter(|a| a.unit() == Unit::Requests);
        KeyStatus {
            rate: self.rate(),
            remaining: request_limits.map(|a| a.compute_available(in_flight, now).0).min(),
            in_flight: in_flight.0,
            waiting: 0,
            paused_for: self.paused_for(now).finite().filter(|pause| !pause.is_zero()),
            is_circuit_open: self.is_circuit_open(now),
        }
    }
}
