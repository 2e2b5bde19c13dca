use alloc::sync::Arc;
use core::time::Duration;

use super::{Clock, Timestamp};
use crate::sync::{Counter, Ordering};
use crate::units::Nanos;

/// A clock for tests. It starts at zero, which stands for the Unix epoch, and its clones share
/// one time.
///
/// It moves when told to, and when a caller waits on it: a blocking wait jumps to its end at
/// once, and an async wait does so when its tokio timer fires.
///
/// ```
/// use std::time::Duration;
/// use tidegate::{Limiter, ManualClock, Rate, TokenBucket};
///
/// let clock = ManualClock::new();
/// let policy = TokenBucket::new(Rate::per_second(10)).initial(0);
/// let limiter = Limiter::with_clock(policy, clock.clone())?;
/// clock.advance(Duration::from_millis(300));
/// assert_eq!(limiter.available(), 3);
/// clock.set(Duration::from_millis(100));
/// assert_eq!(limiter.available(), 1);
/// # Ok::<(), tidegate::ConfigError>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct ManualClock {
    // SeqCst throughout: like real time, a move is seen by every later reading on any thread.
    nanos: Arc<Counter>,
}

impl ManualClock {
    /// A clock at zero.
    pub fn new() -> Self {
        Self::default()
    }

    /// Moves forward, stopping at 584 years.
    pub fn advance(&self, by: Duration) {
        let later = |now: u64| Some(now.saturating_add(Nanos::from(by).0));
        let _ = self.nanos.try_update(Ordering::SeqCst, Ordering::SeqCst, later);
    }

    /// Moves to a time since zero, which may be earlier than now.
    pub fn set(&self, since_zero: Duration) {
        self.nanos.store(Nanos::from(since_zero).0, Ordering::SeqCst);
    }
}

impl Clock for ManualClock {
    #[inline]
    fn now(&self) -> Timestamp {
        Timestamp(self.nanos.load(Ordering::SeqCst))
    }

    fn skip_to(&self, deadline: Timestamp) -> bool {
        self.nanos.fetch_max(deadline.0, Ordering::SeqCst);
        true
    }
}
