//! The window boundaries of a week, a month or a time zone. `calendar.lua` does the same
//! computation on the server.
//!
//! Times here are seconds since the Unix epoch. Windows are laid out evenly in local time, or month
//! by month, and numbered from the one that contains the start of 1970. A window begins at the
//! first instant at which local time has reached its boundary. So a boundary that local time skips
//! falls at the transition, and one that it passes twice counts once.

use super::FixedWindow;
use super::period::{self, Period};
use super::zone::{Offset, Zone};

const MINUTE: i64 = period::MINUTE.as_secs() as i64;
const HOUR: i64 = period::HOUR.as_secs() as i64;
const DAY: i64 = period::DAY.as_secs() as i64;
const WEEK: i64 = period::WEEK.as_secs() as i64;
/// The Unix epoch was on a Thursday.
const MONDAY_TO_EPOCH: i64 = 3 * DAY;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Calendar {
    /// A window's usual length: whole minutes, unless it is months, and at least two.
    length: i64,
    /// How many months a window has, or zero.
    pub months: u32,
    zone: &'static Zone,
}

impl Calendar {
    /// `None` if the policy's windows are all one length and count from the Unix epoch. Its period
    /// must be within range.
    pub fn from_policy(policy: FixedWindow) -> Option<Self> {
        let Period { length, months } = policy.rate.calendar_period();
        let is_weeks = length.as_nanos().is_multiple_of(period::WEEK.as_nanos());
        let length = length.as_secs() as i64;
        // Every zone's minutes begin when UTC's do.
        let is_zoned = policy.zone != Zone::UTC && length > MINUTE;
        (months > 0 || is_weeks || is_zoned).then_some(Self { length, months, zone: policy.zone })
    }

    /// Whether windows of this period begin at the same local times every day, or at midnight.
    #[cfg(feature = "time-zones")]
    pub(super) fn fits_local_time(Period { length, months }: Period) -> bool {
        use period::{DAY, HOUR, MINUTE};
        let goes_into = |part: core::time::Duration, whole: core::time::Duration| {
            whole.as_nanos().is_multiple_of(part.as_nanos())
        };
        let is_between = |unit, next| goes_into(unit, length) && goes_into(length, next);
        months > 0
            || goes_into(DAY, length)
            || is_between(HOUR, DAY)
            || is_between(MINUTE, HOUR)
            || goes_into(length, MINUTE)
    }

    /// What to add to a time under `offset` in order to compare it with the boundaries.
    fn shift(&self, offset: &Offset) -> i64 {
        match self.length {
            _ if self.months > 0 => offset.seconds,
            // A short window depends only on the offset modulo its length. So the hour that is
            // repeated in autumn has windows of its own, like any other.
            ..=HOUR => offset.seconds.rem_euclid(self.length),
            length if length % WEEK == 0 => offset.seconds + MONDAY_TO_EPOCH,
            _ => offset.seconds,
        }
    }

    /// Each of the zone's offsets, with its [`shift`](Self::shift) for the seconds.
    #[cfg(feature = "redis")]
    pub fn shifts(&self) -> impl Iterator<Item = Offset> {
        self.zone.offsets.iter().map(|offset| Offset { seconds: self.shift(offset), ..*offset })
    }

    /// When the window of this number begins.
    pub fn start_of(&self, window: i64) -> i64 {
        let boundary = match self.months {
            0 => window * self.length,
            months => days_until_month(window * i64::from(months)) * DAY,
        };
        let offsets = self.zone.offsets;
        let index = offsets.partition_point(|offset| offset.until + self.shift(offset) <= boundary);
        let since = offsets[..index].last().map_or(i64::MIN, |before| before.until);
        (boundary - self.shift(&offsets[index])).max(since)
    }

    /// The number of the window that holds `time`.
    pub fn window_at(&self, time: i64) -> i64 {
        let offsets = self.zone.offsets;
        let offset = &offsets[offsets.partition_point(|offset| offset.until <= time)];
        // Uneven months, or local time that has gone back over a boundary, can make this off by
        // one.
        let mut window = (time + self.shift(offset)).div_euclid(self.length);
        while self.start_of(window) > time {
            window -= 1;
        }
        while self.start_of(window + 1) <= time {
            window += 1;
        }
        window
    }
}

/// Days from the Unix epoch to the 1st of the month that is `month` after January 1970.
fn days_until_month(month: i64) -> i64 {
    const MARCH_OF_YEAR_0_TO_EPOCH: i64 = 719_468;
    // In years that start in March the leap day comes last, and every five months have 153 days.
    let since_march_of_year_0 = month + 1970 * 12 - 2;
    debug_assert!(since_march_of_year_0 >= 0, "a period is at most 584 years");
    let (years, months) = (since_march_of_year_0 / 12, since_march_of_year_0 % 12);
    let leap_days = years / 4 - years / 100 + years / 400;
    365 * years + leap_days + (153 * months + 2) / 5 - MARCH_OF_YEAR_0_TO_EPOCH
}
