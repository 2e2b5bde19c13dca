//! The local copy of one limit that an upstream reports.
//!
//! A reading is stale on arrival: any in-flight request may have been counted after it. So a request
//! is sent only if it fits in addition to all of those. Responses are also reordered, so a reading
//! may raise the copy only if its request was sent after the copy's own reading arrived.
//!
//! A reset is verified, since the limit may have changed or other clients may have used it. One
//! probe is sent first, and its response reports how many requests may follow.

use super::headers::{PartitionId, Reading, Refill, Unit};
use super::scope::{Fingerprint, Scope};
use crate::units::{Nanos, Timestamp, Tokens};

/// How long other requests wait for a probe's response, which may be slow or lost.
pub(super) const PROBE_TIMEOUT: Nanos = Nanos(1_000_000_000);

/// The maximum difference between two reports of one reset: a second of rounding, plus latency.
const RESET_TOLERANCE: Nanos = Nanos(1_500_000_000);

/// A request's index in the order of sending.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SequenceNumber(pub u64);

/// How long a request must wait before it is sent.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Delay {
    /// No response can make the wait shorter than this.
    pub min: Nanos,
    /// When to check again if no response arrives.
    pub max: Nanos,
}

impl Delay {
    pub fn from_exact(wait: Nanos) -> Self {
        Self { min: wait, max: wait }
    }

    pub fn combine(self, other: Self) -> Self {
        Self { min: self.min.max(other.min), max: self.max.max(other.max) }
    }
}

#[derive(Debug)]
pub(super) struct Allowance {
    reading: Reading,
    /// The requests that the limit applies to.
    scope: Scope,
    received_at: Timestamp,
    /// The first request that was sent after the reading arrived.
    first_fresh: SequenceNumber,
    reset_at: Timestamp,
    /// When the first request after the reset was sent.
    probe_sent_at: Option<Timestamp>,
}

impl Allowance {
    pub fn new(
        reading: Reading,
        request: &Fingerprint,
        next: SequenceNumber,
        now: Timestamp,
    ) -> Self {
        let scope = reading.partition.map(|_| Scope::from_request(request)).unwrap_or_default();
        let reset_at = now.after(reading.reset);
        Self { reading, scope, received_at: now, first_fresh: next, reset_at, probe_sent_at: None }
    }

    pub fn unit(&self) -> Unit {
        self.reading.unit
    }

    pub fn partition(&self) -> Option<PartitionId> {
        self.reading.partition
    }

    pub fn request_limit(&self) -> Option<Tokens> {
        self.reading.limit.filter(|_| !self.unit().is_estimated())
    }

    pub fn reset_at(&self) -> Timestamp {
        self.reset_at
    }

    pub fn applies_to(&self, request: &Fingerprint) -> bool {
        self.scope.contains(request)
    }

    pub fn is_same_limit(&self, reading: &Reading) -> bool {
        let Reading { unit, name, partition, .. } = &self.reading;
        (unit, name, partition) == (&reading.unit, &reading.name, &reading.partition)
    }

    /// Applies the reading from the response to `request`. `next` is the next request to be sent.
    pub fn record_reading(
        &mut self,
        reading: Reading,
        (sequence, request): (SequenceNumber, &Fingerprint),
        next: SequenceNumber,
        now: Timestamp,
    ) {
        self.scope.widen_to(request);
        let is_lower = reading.remaining < self.compute_level(now);
        if sequence < self.first_fresh && !is_lower {
            return;
        }
        let is_same_window = reading.refill == Refill::AtReset
            && is_lower
            && now < self.reset_at
            && self.probe_sent_at.is_none();
        let previous_reset = self.reset_at;
        *self = Self { scope: self.scope, ..Self::new(reading, request, next, now) };
        // Resets are rounded up to whole seconds, so the earliest is the most accurate.
        if is_same_window && self.reset_at.since(previous_reset) < RESET_TOLERANCE {
            self.reset_at = self.reset_at.min(previous_reset);
        }
    }

    /// Deducts a request that the upstream may have counted without reporting it.
    pub fn deduct_cost(&mut self, cost: Tokens) {
        if self.unit() != Unit::ConcurrentRequests {
            self.reading.remaining = self.reading.remaining.saturating_sub(self.scale_cost(cost));
        }
    }

    /// A denial's `Retry-After` overrides the reset of a window that `cost` does not fit.
    pub fn override_reset(&mut self, time: Timestamp, cost: Tokens) {
        if self.reading.refill == Refill::AtReset && self.reading.remaining < self.min_level(cost) {
            self.reset_at = time;
        }
    }

    /// How long the upstream will deny every request in the scope, if the window is exhausted.
    pub fn exhausted_for(&self, now: Timestamp) -> Nanos {
        let is_exhausted =
            self.reading.refill == Refill::AtReset && self.reading.remaining.is_zero();
        if is_exhausted { self.reset_at.since(now) } else { Nanos::ZERO }
    }

    /// The remaining amount, less the requests `in_flight`.
    pub fn compute_available(&self, in_flight: Tokens, now: Timestamp) -> Tokens {
        self.compute_level(now).saturating_sub(self.scale_cost(in_flight))
    }

    pub fn compute_delay(&mut self, cost: Tokens, in_flight: Tokens, now: Timestamp) -> Delay {
        if self.probe_sent_at.take_if(|sent_at| now.since(*sent_at) >= PROBE_TIMEOUT).is_some() {
            self.reading.remaining = self.reading.limit.unwrap_or(self.reading.remaining);
            (self.received_at, self.reset_at) = (now, now.after(PROBE_TIMEOUT));
        }
        let required = self.min_level(cost);
        let total = required.saturating_add(self.scale_cost(in_flight));
        match self.probe_sent_at {
            _ if total <= self.compute_level(now) => Delay::default(),
            Some(sent_at) => {
                Delay { min: Nanos::ZERO, max: sent_at.after(PROBE_TIMEOUT).since(now) }
            }
            None => Delay { min: self.time_until(required, now), max: self.time_until(total, now) },
        }
    }

    /// Records a request that [`compute_delay`](Self::compute_delay) has admitted.
    pub fn record_send(&mut self, now: Timestamp) {
        if now >= self.reset_at {
            self.probe_sent_at.get_or_insert(now);
        }
    }

    /// A request with no estimate still requires a level above 0.
    fn min_level(&self, cost: Tokens) -> Tokens {
        self.scale_cost(cost).max(Tokens(1))
    }

    /// An upstream that counts requests may charge several units for each.
    fn scale_cost(&self, cost: Tokens) -> Tokens {
        let factor = self.reading.cost.filter(|_| self.unit() == Unit::Requests);
        Tokens(cost.0.saturating_mul(factor.map_or(1, |factor| factor.0.max(1))))
    }

    /// The amount that refills linearly, and the nanoseconds that it takes.
    fn refill_rate(&self) -> Option<(u128, u128)> {
        let Reading { limit, remaining, refill, .. } = self.reading;
        let amount = limit.filter(|_| refill == Refill::Linear)?.saturating_sub(remaining);
        let duration = self.reset_at.since(self.received_at).max(Nanos(1));
        (!amount.is_zero()).then_some((amount.0.into(), duration.0.into()))
    }

    /// The upstream's remaining amount, if it has counted nothing since the reading.
    fn compute_level(&self, now: Timestamp) -> Tokens {
        let refilled = self.refill_rate().map_or(0, |(amount, duration)| {
            amount * u128::from(now.since(self.received_at).0).min(duration) / duration
        });
        self.reading.remaining.saturating_add(Tokens(refilled as u64))
    }

    /// The time until the level reaches `level`, or until the reset if that is sooner.
    fn time_until(&self, level: Tokens, now: Timestamp) -> Nanos {
        let deficit = u128::from(level.saturating_sub(self.reading.remaining).0);
        let time = match self.refill_rate() {
            _ if deficit == 0 => now,
            Some((amount, duration)) if deficit < amount => {
                self.received_at.after(Nanos((deficit * duration).div_ceil(amount) as u64))
            }
            _ => self.reset_at,
        };
        time.since(now)
    }
}
