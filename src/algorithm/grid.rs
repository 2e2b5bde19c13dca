//! Time divided into equal intervals: a fixed window's windows, or a sliding window's segments.

use core::num::NonZeroU64;

use crate::units::{Nanos, Timestamp};

/// With `WHOLE`, each interval is a whole period, which saves a branch on every call.
#[derive(Clone, Copy, Debug)]
pub(super) struct Grid<const WHOLE: bool = false> {
    start: Timestamp,
    period: NonZeroU64,
    parts: NonZeroU64,
    /// An interval is `length + excess / parts` nanoseconds long.
    length: u64,
    excess: u64,
    /// 2^64 / `length`, rounded down.
    reciprocal: u64,
    /// The index of the last interval. Time saturates in it, instead of wrapping.
    pub last: u64,
}

impl<const WHOLE: bool> Grid<WHOLE> {
    /// `parts` intervals per `period`, covering at least `lifetime`. `None` if their count
    /// overflows.
    pub fn new(start: Timestamp, period: u64, parts: u64, lifetime: u64) -> Option<Self> {
        debug_assert!(!WHOLE || parts == 1, "a whole period has one part");
        let interval_count = (u128::from(lifetime) * u128::from(parts)).div_ceil(period.into());
        Some(Self {
            start,
            period: NonZeroU64::new(period)?,
            parts: NonZeroU64::new(parts)?,
            length: period / parts,
            excess: period % parts,
            reciprocal: u64::MAX / (period / parts).max(1),
            last: u64::try_from(interval_count + 1).ok().filter(|last| *last < 1 << 63)?,
        })
    }

    #[inline(always)]
    fn is_even(&self) -> bool {
        WHOLE || self.excess == 0
    }

    /// When interval `index` starts.
    #[inline(always)]
    pub fn start_of(&self, index: u64) -> Timestamp {
        let whole = self.start.after(Nanos(index.saturating_mul(self.length)));
        if self.is_even() { whole } else { whole.after(Nanos(self.excess_before(index))) }
    }

    #[inline]
    fn excess_before(&self, index: u64) -> u64 {
        (index / self.parts) * self.excess
            + (index % self.parts * self.excess).div_ceil(self.parts.get())
    }

    /// The index of the interval that contains `now`, or `floor` if that is later. Most calls need
    /// no division.
    #[inline(always)]
    pub fn index_at(&self, now: Timestamp, floor: u64) -> u64 {
        if now < self.start_of(floor + 1) { floor } else { self.locate(now).max(floor) }
    }

    #[inline]
    fn locate(&self, now: Timestamp) -> u64 {
        let elapsed = now.since(self.start).0;
        if !self.is_even() {
            let scaled = u128::from(elapsed) * u128::from(self.parts.get());
            return (scaled / u128::from(self.period.get())).min(self.last.into()) as u64;
        }
        // Most periods divide evenly. The reciprocal then gives the index or the one before it.
        let estimate = ((u128::from(elapsed) * u128::from(self.reciprocal)) >> 64) as u64;
        (estimate + u64::from(elapsed - estimate * self.length >= self.length)).min(self.last)
    }

    /// Nanoseconds from `now` until interval `index` starts.
    #[inline(always)]
    pub fn until(&self, index: u64, now: Timestamp) -> Nanos {
        match self.start_of(index) {
            start if start == Timestamp::NEVER || index > self.last => Nanos::NEVER,
            start => start.since(now),
        }
    }
}
