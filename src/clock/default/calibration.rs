//! How long a tick of the CPU's counter lasts.

use std::ops::RangeInclusive;

use crate::units::{Nanos, quantity};

/// Differences between clocks up to this size are attributed to the latency of reading them.
pub(super) const NOISE: Nanos = Nanos(1_000);

/// The measurement interval for a rate: far above the noise, but short enough to follow NTP.
const BASELINE: RangeInclusive<Nanos> = Nanos(50_000_000)..=Nanos(1_000_000_000);

quantity! {
    /// A reading of the CPU's counter, or the difference of two.
    pub(super) struct Ticks;
}

/// Nanoseconds per tick, in 32.32 fixed point. Never zero.
#[derive(Clone, Copy, Debug)]
pub(super) struct Scale(u64);

impl Scale {
    const BITS: u32 = 32;
    pub const ONE: Self = Self(1 << Self::BITS);

    pub fn new(nanos: Nanos, ticks: Ticks) -> Self {
        let scale = (u128::from(nanos.0) << Self::BITS) / u128::from(ticks.0.max(1));
        Self(u64::try_from(scale).unwrap_or(u64::MAX).max(1))
    }

    /// The whole ticks in `duration`, which must be under 4 s.
    pub fn ticks(self, duration: Nanos) -> Ticks {
        debug_assert!(duration.0 >> Self::BITS == 0, "`duration` must fit the fixed point");
        Ticks((duration.0 << Self::BITS) / self.0)
    }

    /// The length of `ticks`, which must be under 4 s.
    #[inline(always)]
    pub fn nanos(self, ticks: Ticks) -> Nanos {
        Nanos((ticks.0 * self.0) >> Self::BITS)
    }

    /// Whether the two are within an eighth. chrony slews by up to a twelfth.
    fn is_near(self, other: Self) -> bool {
        self.0.abs_diff(other.0) <= other.0 / 8
    }
}

/// A reading of the monotonic clock, between two of the counter.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bracket {
    pub before: Ticks,
    pub monotonic: Nanos,
    pub after: Ticks,
}

/// One thread's running measurement of the counter against the monotonic clock.
#[derive(Clone, Copy, Debug)]
pub(super) struct Calibration {
    pub scale: Scale,
    nominal: Scale,
    /// The precise bracket from which the next rate is measured.
    baseline: Option<Bracket>,
    /// The minimum bracket width so far, which is the cost of reading the OS clocks on this host.
    min_width: Option<Ticks>,
}

impl Calibration {
    pub fn new(nominal: Scale) -> Self {
        Self { scale: nominal, nominal, baseline: None, min_width: None }
    }

    /// Updates the calibration from `bracket`, and returns whether it is precise. A wide bracket
    /// was interrupted, so the tick that corresponds to its time is unknown.
    pub fn observe(&mut self, bracket: Bracket) -> bool {
        let width = bracket.after.saturating_sub(bracket.before);
        let excess = width.saturating_sub(self.min_width.unwrap_or_default());
        self.min_width = Some(self.min_width.map_or(width, |min_width| min_width.min(width)));
        let is_precise = excess <= self.scale.ticks(NOISE);
        if is_precise {
            self.measure_scale(bracket);
        }
        is_precise
    }

    fn measure_scale(&mut self, bracket: Bracket) {
        let baseline = self.baseline.get_or_insert(bracket);
        let elapsed = bracket.monotonic.saturating_sub(baseline.monotonic);
        if elapsed < *BASELINE.start() {
            return;
        }
        let measured = Scale::new(elapsed, bracket.after.saturating_sub(baseline.after));
        // A rate far from the nominal one means that the counter jumped, as it may in a suspend.
        if BASELINE.contains(&elapsed) && measured.is_near(self.nominal) {
            self.scale = measured;
        }
        *baseline = bracket;
    }
}
