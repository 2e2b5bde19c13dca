//! The operating system's clocks.

use std::time::{Instant, SystemTime};

use super::{Clock, Timestamp};

/// The operating system's monotonic clock, set to the time since the Unix epoch when it is made.
///
/// Unlike [`DefaultClock`](crate::DefaultClock) it never looks at the wall clock again, so setting
/// that forward refills nothing. It leaves out a suspend wherever [`Instant`] does.
///
/// ```
/// use tidegate::{Limiter, MonotonicClock, Rate, TokenBucket};
///
/// let limiter = Limiter::with_clock(TokenBucket::new(Rate::per_second(5)), MonotonicClock::new())?;
/// assert!(limiter.try_acquire(5).is_ok());
/// # Ok::<(), tidegate::ConfigError>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct MonotonicClock {
    created: Instant,
    wall_at_creation: Timestamp,
}

impl MonotonicClock {
    /// A clock that agrees with the wall clock now.
    pub fn new() -> Self {
        Self { wall_at_creation: SystemClock.now(), created: Instant::now() }
    }
}

impl Default for MonotonicClock {
    fn default() -> Self {
        Self::new()
    }
}

impl Clock for MonotonicClock {
    #[inline]
    fn now(&self) -> Timestamp {
        self.wall_at_creation.after(self.created.elapsed().into())
    }
}

/// The wall clock as it is: time since the Unix epoch, with every step that it takes.
///
/// After a step back, limiters refill nothing until it has caught up.
///
/// ```
/// use tidegate::{FixedWindow, Limiter, Rate, SystemClock};
///
/// // A new thousand at every midnight UTC.
/// let quota = Limiter::with_clock(FixedWindow::new(Rate::per_day(1_000)), SystemClock)?;
/// assert_eq!(quota.available(), 1_000);
/// # Ok::<(), tidegate::ConfigError>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct SystemClock;

impl Clock for SystemClock {
    #[inline]
    fn now(&self) -> Timestamp {
        SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().into()
    }
}
