//! Time measured in units of refill, so that a bucket only ever adds and compares.

use core::hint::cold_path;

use crate::units::{Nanos, Timestamp, quantity};

quantity! {
    /// Fractions of a token. One unit drains per unit of time, so they measure time too.
    pub(super) struct Units;
}

/// A 64.64 fixed-point factor, rounded up so that exact multiples never fall short.
#[derive(Clone, Copy, Debug, Default)]
struct Factor {
    whole: u64,
    fraction: u64,
}

impl Factor {
    /// `numerator / denominator`, for operands below 2^127 and a quotient below 2^64.
    fn new(numerator: u128, denominator: u128) -> Self {
        let (mut scaled, mut rest) = (numerator / denominator, numerator % denominator);
        for _ in 0..u64::BITS {
            rest <<= 1;
            scaled = scaled << 1 | u128::from(rest >= denominator);
            rest %= denominator;
        }
        scaled += u128::from(rest > 0);
        Self { whole: (scaled >> 64) as u64, fraction: scaled as u64 }
    }

    /// Rounds down. Callers keep the product within 64 bits.
    #[inline(always)]
    fn multiply(self, value: u64) -> u64 {
        value * self.whole + ((u128::from(value) * u128::from(self.fraction)) >> 64) as u64
    }
}

/// Maps clock readings to the units refilled since a start. Differences of these telescope, so
/// no fraction is ever lost.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Timeline {
    start: Timestamp,
    /// Time saturates this long after `start`, instead of wrapping.
    duration: Nanos,
    last_unit: Units,
    units_per_nano: Factor,
    nanos_per_unit: Factor,
}

impl Timeline {
    /// `units` refill in each `period`, and none past `horizon`.
    pub fn new(start: Timestamp, units: u128, period: u64, horizon: Units) -> Self {
        if units == 0 {
            return Self::default();
        }
        let max_duration = u128::from(horizon.0 - 1) * u128::from(period) / units;
        // Both factors round up, so `until` can overshoot by one unit, which is at most 1 µs.
        let duration =
            max_duration.min(Timestamp::NEVER.since(start).0.saturating_sub(2_000).into()) as u64;
        let units_per_nano = Factor::new(units, period.into());
        let nanos_per_unit = Factor::new(period.into(), units);
        let last_unit = Units(units_per_nano.multiply(duration));
        Self { start, duration: Nanos(duration), last_unit, units_per_nano, nanos_per_unit }
    }

    #[inline(always)]
    pub fn units_at(&self, now: Timestamp) -> Units {
        // A branch, because clamping would lengthen the dependency chain from the clock to the CAS.
        let elapsed = now.0.wrapping_sub(self.start.0);
        if elapsed > self.duration.0 {
            cold_path();
            return if now < self.start { Units::ZERO } else { self.last_unit };
        }
        Units(self.units_per_nano.multiply(elapsed))
    }

    /// The units that refill in `duration`.
    #[inline]
    pub fn units_in(&self, duration: Nanos) -> Units {
        Units(self.units_per_nano.multiply(duration.min(self.duration).0))
    }

    /// Nanoseconds from `now` until `unit` has refilled.
    #[inline(always)]
    pub fn until(&self, unit: Units, now: Timestamp) -> Nanos {
        if unit > self.last_unit {
            return Nanos::NEVER;
        }
        let estimate = self.nanos_per_unit.multiply(unit.0);
        let exact = estimate + u64::from(self.units_per_nano.multiply(estimate) < unit.0);
        self.start.after(Nanos(exact)).since(now)
    }
}
