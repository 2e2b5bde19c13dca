//! A rate's period: a length of time, or whole months.

use core::time::Duration;

pub(super) const SECOND: Duration = Duration::from_secs(1);
pub(super) const MINUTE: Duration = Duration::from_secs(60);
pub(super) const HOUR: Duration = Duration::from_secs(60 * 60);
pub(super) const DAY: Duration = Duration::from_secs(24 * 60 * 60);
pub(super) const WEEK: Duration = Duration::from_secs(7 * 24 * 60 * 60);
/// 30.44 days.
pub(super) const MONTH: Duration = Duration::from_secs(2_630_016);
/// 365.25 days.
pub(super) const YEAR: Duration = Duration::from_secs(31_557_600);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Period {
    /// For months, their average length.
    pub length: Duration,
    /// Zero unless the period is whole months.
    pub months: u32,
}

impl Period {
    pub const fn exactly(length: Duration) -> Self {
        Self { length, months: 0 }
    }

    pub const fn months(months: u32) -> Self {
        let length = match months % 12 {
            0 => YEAR.saturating_mul(months / 12),
            _ => MONTH.saturating_mul(months),
        };
        Self { length, months }
    }

    pub fn checked_mul(self, times: u32) -> Option<Self> {
        match self.months {
            0 => self.length.checked_mul(times).map(Self::exactly),
            months => months.checked_mul(times).map(Self::months),
        }
    }

    /// Undoes [`checked_mul`](Self::checked_mul).
    pub fn divide_exact(self, times: u32) -> Self {
        debug_assert!(self.months.is_multiple_of(times), "only a product is divided");
        match self.months {
            0 => Self::exactly(self.length / times),
            months => Self::months(months / times),
        }
    }
}
