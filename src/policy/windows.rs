//! The two policies that count.

use super::Rate;
use super::zone::Zone;

/// At most the rate's amount in each window of one period.
///
/// Windows follow the calendar in UTC, whenever the limiter was made: a day starts at midnight, a
/// week on Monday and a month on the 1st. Twice the amount can pass around a boundary.
///
/// ```
/// use std::time::Duration;
/// use tidegate::{FixedWindow, Limiter, ManualClock, Rate};
///
/// let clock = ManualClock::new();
/// let limiter = Limiter::with_clock(FixedWindow::new(Rate::per_minute(2)), clock.clone())?;
/// clock.set(Duration::from_secs(59));
/// limiter.try_acquire(2)?;
/// assert_eq!(limiter.try_acquire(1).unwrap_err().retry_after(), Some(Duration::from_secs(1)));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FixedWindow {
    pub(crate) rate: Rate,
    pub(super) zone: &'static Zone,
}

impl FixedWindow {
    /// Windows of the rate's period, each allowing its amount.
    pub const fn new(rate: Rate) -> Self {
        Self { rate, zone: Zone::UTC }
    }

    /// Aligns the windows to local time in the zone of this IANA name, through daylight saving.
    ///
    /// The name must be known. The period must be whole days or months, whole hours that divide a
    /// day, whole minutes that divide an hour, or divide a minute.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tidegate::{FixedWindow, Limiter, ManualClock, Rate};
    ///
    /// let policy = FixedWindow::new(Rate::per_day(100)).time_zone("Europe/Berlin")?;
    /// let clock = ManualClock::new();
    /// clock.set(Duration::from_secs(1_806_188_400)); // 28 March 2027 begins in Berlin.
    /// let granted = Limiter::with_clock(policy, clock)?.try_acquire(1)?;
    /// assert_eq!(granted.full_after(), Duration::from_secs(23 * 60 * 60));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[cfg(feature = "time-zones")]
    pub fn time_zone(self, name: &str) -> Result<Self, crate::ConfigError> {
        let (zone, period) = (Zone::named(name)?, self.rate.calendar_period());
        self.rate.checked_window()?;
        if zone != Zone::UTC && !super::Calendar::fits_local_time(period) {
            return Err(crate::ConfigError::new(format_args!(
                "windows of {period} cannot follow a time zone; use whole days or months, hours \
                 that divide a day, or minutes that divide an hour"
            )));
        }
        Ok(Self { zone, ..self })
    }
}

/// Never more than the rate's amount in any interval of one period.
///
/// Grants are counted per segment of the period, so one may count for up to a segment too long.
///
/// ```
/// use std::time::Duration;
/// use tidegate::{Limiter, ManualClock, Rate, SlidingWindow};
///
/// let policy = SlidingWindow::new(Rate::per_minute(2)).segments(60);
/// let limiter = Limiter::with_clock(policy, ManualClock::new())?;
/// limiter.try_acquire(2)?;
/// assert_eq!(limiter.try_acquire(1).unwrap_err().retry_after(), Some(Duration::from_secs(61)));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SlidingWindow {
    pub(crate) rate: Rate,
    pub(crate) segments: u32,
}

impl SlidingWindow {
    /// A window of the rate's period, in 16 segments.
    pub const fn new(rate: Rate) -> Self {
        Self { rate, segments: 16 }
    }

    /// Sets the number of segments, from 1 to 1,024. More are finer and take more memory.
    #[must_use]
    pub const fn segments(self, segments: u32) -> Self {
        Self { segments, ..self }
    }
}
