//! The three bucket policies, which share one algorithm.

use crate::outcome::{Denied, Granted, status_of};
use crate::policy::Rate;
use crate::units::Nanos;

/// Tokens accrue at the rate, up to a burst, and a request spends them.
///
/// ```
/// use tidegate::{Limiter, Rate, TokenBucket};
///
/// let limiter = Limiter::new(TokenBucket::new(Rate::per_minute(1)).burst(20).initial(5))?;
/// assert_eq!(limiter.available(), 5);
/// # Ok::<(), tidegate::ConfigError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TokenBucket {
    pub(crate) rate: Rate,
    pub(crate) burst: u64,
    pub(crate) initial: Option<u64>,
}

impl TokenBucket {
    /// A bucket that holds the rate's amount, as written and rounded up, and starts full.
    pub const fn new(rate: Rate) -> Self {
        Self { rate, burst: rate.default_burst(), initial: None }
    }

    /// Sets how many tokens can be saved up.
    #[must_use]
    pub const fn burst(self, burst: u64) -> Self {
        Self { burst, ..self }
    }

    /// Sets how many tokens the bucket starts with.
    #[must_use]
    pub const fn initial(self, tokens: u64) -> Self {
        Self { initial: Some(tokens), ..self }
    }
}

/// Each request raises the level, which drains at the rate. A request that would exceed the
/// capacity is denied.
///
/// `try_acquire` decides as a [`TokenBucket`] does. The waiting methods and `reserve` shape
/// instead: each caller is released when the costs ahead of it have drained, so there is no burst.
///
/// ```
/// use std::time::Duration;
/// use tidegate::{LeakyBucket, Limiter, ManualClock, Rate};
///
/// let policy = LeakyBucket::new(Rate::per_second(10)).capacity(2);
/// let limiter = Limiter::with_clock(policy, ManualClock::new())?;
/// assert_eq!(limiter.reserve(1, Duration::MAX)?.delay(), Duration::ZERO);
/// assert_eq!(limiter.reserve(1, Duration::MAX)?.delay(), Duration::from_millis(100));
/// assert!(limiter.reserve(1, Duration::MAX).is_err());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LeakyBucket {
    pub(crate) rate: Rate,
    pub(crate) capacity: u64,
}

impl LeakyBucket {
    /// A bucket whose capacity is the rate's amount, as written and rounded up. It starts empty.
    pub const fn new(rate: Rate) -> Self {
        Self { rate, capacity: rate.default_burst() }
    }

    /// Sets the maximum level.
    #[must_use]
    pub const fn capacity(self, capacity: u64) -> Self {
        Self { capacity, ..self }
    }
}

/// The generic cell rate algorithm (GCRA), in the terms of redis-cell's `CL.THROTTLE`.
///
/// It decides as a [`TokenBucket`] that starts full does.
///
/// ```
/// use tidegate::{Funnel, Limiter, ManualClock, Rate};
///
/// // CL.THROTTLE key 15 30 60
/// let policy = Funnel::new(Rate::per_minute(30)).max_burst(15);
/// assert_eq!(policy, Funnel::new(Rate::per_minute(30)).capacity(16));
/// let limiter = Limiter::with_clock(policy, ManualClock::new())?;
/// assert_eq!(Funnel::reply(limiter.try_acquire(1)), [0, 16, 15, -1, 2]);
/// # Ok::<(), tidegate::ConfigError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Funnel {
    pub(crate) rate: Rate,
    pub(crate) capacity: u64,
}

impl Funnel {
    /// A funnel that holds the rate's amount, as written and rounded up, and starts with all of it free.
    pub const fn new(rate: Rate) -> Self {
        Self { rate, capacity: rate.default_burst() }
    }

    /// Sets how much fits at once.
    #[must_use]
    pub const fn capacity(self, capacity: u64) -> Self {
        Self { capacity, ..self }
    }

    /// Sets the capacity from redis-cell's `max_burst`, which is one less than it.
    #[must_use]
    pub const fn max_burst(self, max_burst: u64) -> Self {
        self.capacity(max_burst.saturating_add(1))
    }

    /// An outcome as redis-cell's five integers: limited (0 or 1), limit, remaining, seconds
    /// until a retry, and seconds until full. Times round up; -1 stands for none.
    pub fn reply(outcome: Result<Granted, Denied>) -> [i64; 5] {
        let count = |n: u64| i64::try_from(n).unwrap_or(i64::MAX);
        let seconds = |duration: Nanos| duration.seconds().map_or(-1, count);
        let status = status_of(outcome);
        [
            i64::from(outcome.is_err()),
            count(status.limit.0),
            count(status.remaining.0),
            outcome.map_or_else(|denied| seconds(denied.wait), |_| -1),
            seconds(status.full_after),
        ]
    }
}
