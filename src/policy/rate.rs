use core::fmt;
use core::time::Duration;

use super::period::{DAY, HOUR, MINUTE, Period, SECOND, WEEK};
use crate::error::ConfigError;

/// An amount per period. An amount of zero never refills.
///
/// ```
/// use std::time::Duration;
/// use tidegate::Rate;
///
/// const LOGINS: Rate = Rate::new(5, Duration::from_secs(15 * 60));
/// assert_eq!(LOGINS.amount(), 5);
/// assert_eq!(Rate::per_minute(100).period(), Duration::from_secs(60));
/// assert_eq!(Rate::per_second(1), Rate::new(1, Duration::from_secs(1)));
/// assert_eq!(Rate::per_day(1).period(), Rate::per_hour(1).period() * 24);
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Rate {
    amount: u64,
    period: Period,
    /// What a written fraction and its period were both multiplied by, to make the amount whole:
    /// 2 for `2.5/s`, which is 5 in 2 s. It is 1 for a rate that is not a fraction.
    denominator: u32,
    #[cfg_attr(not(feature = "client"), allow(dead_code, reason = "only the client reads it"))]
    unit: WrittenUnit,
}

/// The unit that a rate was written with. It is a label, so comparisons, hashes and the printed
/// form ignore it.
#[derive(Clone, Copy, Eq)]
pub(super) enum WrittenUnit {
    Tokens,
    Other,
}

impl PartialEq for WrittenUnit {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl core::hash::Hash for WrittenUnit {
    fn hash<H: core::hash::Hasher>(&self, _: &mut H) {}
}

impl Rate {
    /// `amount` in every `period`.
    pub const fn new(amount: u64, period: Duration) -> Self {
        Self { amount, period: Period::exactly(period), denominator: 1, unit: WrittenUnit::Other }
    }

    /// `amount` every second.
    pub const fn per_second(amount: u64) -> Self {
        Self::new(amount, SECOND)
    }

    /// `amount` every minute.
    pub const fn per_minute(amount: u64) -> Self {
        Self::new(amount, MINUTE)
    }

    /// `amount` every hour.
    pub const fn per_hour(amount: u64) -> Self {
        Self::new(amount, HOUR)
    }

    /// `amount` every 24 hours.
    pub const fn per_day(amount: u64) -> Self {
        Self::new(amount, DAY)
    }

    /// `amount` every 7 days. A [`FixedWindow`](crate::FixedWindow) resets on Monday.
    ///
    /// ```
    /// use tidegate::Rate;
    ///
    /// assert_eq!("50/week".parse(), Ok(Rate::per_week(50)));
    /// ```
    pub const fn per_week(amount: u64) -> Self {
        Self::new(amount, WEEK)
    }

    /// `amount` every month. A [`FixedWindow`](crate::FixedWindow) resets on the 1st. To the other
    /// policies, and to [`period`](Self::period), a month is 30.44 days.
    ///
    /// ```
    /// use tidegate::Rate;
    ///
    /// assert_eq!("1000/month".parse(), Ok(Rate::per_month(1_000)));
    /// assert_eq!(Rate::per_month(1).period(), Rate::per_day(1).period() * 3_044 / 100);
    /// ```
    pub const fn per_month(amount: u64) -> Self {
        Self { amount, period: Period::months(1), denominator: 1, unit: WrittenUnit::Other }
    }

    /// `numerator / denominator`, in lowest terms, in every `period`, unless that is too long.
    pub(super) fn fraction(numerator: u64, denominator: u32, period: Period) -> Option<Self> {
        let period = period.checked_mul(denominator)?;
        // `0.5/s` is no different from `1/2s`, on a bucket or on a window.
        let denominator = if numerator == 1 { 1 } else { denominator };
        Some(Self { amount: numerator, period, denominator, unit: WrittenUnit::Other })
    }

    pub(super) fn with_unit(self, unit: WrittenUnit) -> Self {
        Self { unit, ..self }
    }

    /// Whether the rate was written in tokens, as in `30000 tokens/day`.
    #[cfg(feature = "client")]
    pub(crate) fn counts_tokens(self) -> bool {
        matches!(self.unit, WrittenUnit::Tokens)
    }

    /// How much one period allows. A fraction has a longer period: `2.5/s` allows 5 in 2 s.
    pub const fn amount(self) -> u64 {
        self.amount
    }

    /// The time over which the amount is allowed.
    pub const fn period(self) -> Duration {
        self.period.length
    }

    pub(super) const fn denominator(self) -> u32 {
        self.denominator
    }

    pub(super) const fn calendar_period(self) -> Period {
        self.period
    }

    pub(super) fn written_period(self) -> Period {
        self.period.divide_exact(self.denominator)
    }

    /// What a bucket holds unless told otherwise: the amount as it was written, rounded up.
    pub(super) const fn default_burst(self) -> u64 {
        self.amount.div_ceil(self.denominator as u64)
    }

    /// As [`checked_period`](Self::checked_period), for a policy that counts whole tokens in it.
    pub(crate) fn checked_window(self) -> Result<u64, ConfigError> {
        self.check_whole()?;
        self.checked_period()
    }

    pub(super) fn check_whole(self) -> Result<(), ConfigError> {
        if self.denominator == 1 {
            return Ok(());
        }
        let longer = Self { denominator: 1, ..self };
        let rounded = match self.amount / u64::from(self.denominator) {
            0 => {
                let periods = u64::from(self.denominator).div_ceil(self.amount) as u32;
                let period = self.written_period().checked_mul(periods).unwrap_or(self.period);
                Self { amount: 1, period, ..longer }
            }
            amount => Self { amount, period: self.written_period(), ..longer },
        };
        Err(ConfigError::new(format_args!(
            "the rate is {self}, but a window counts whole tokens; write {rounded}, or {longer} \
             to allow that many at once, or use a token bucket"
        )))
    }

    /// The period in nanoseconds, once the rate is known to be within range.
    pub(crate) fn checked_period(self) -> Result<u64, ConfigError> {
        const SETTING: &str = "the period in nanoseconds";
        const MAX_PER_NANO: u64 = 20;
        let nanos = self.period().as_nanos();
        let period = u64::try_from(nanos)
            .map_err(|_| ConfigError::above(SETTING, nanos, u64::MAX, "584 years"))?;
        if period == 0 {
            return Err(ConfigError::below(SETTING, period, 1u8, "a rate needs a period"));
        }
        let max_value = period.saturating_mul(MAX_PER_NANO);
        if self.amount > max_value {
            return Err(ConfigError::above(
                "the amount",
                self.amount,
                max_value,
                "2×10^10 per second",
            ));
        }
        Ok(period)
    }

    /// For how many nanoseconds a limiter at this rate must keep time without wrapping.
    pub(crate) fn lifetime(self) -> u64 {
        const YEAR: u64 = 31_557_600_000_000_000;
        if u128::from(self.amount) <= self.period().as_nanos() { 100 * YEAR } else { 10 * YEAR }
    }
}

impl fmt::Debug for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Rate").field(&format_args!("{self}")).finish()
    }
}
