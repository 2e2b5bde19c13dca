//! One limit on work in flight.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::counter::ConcurrencyCounter;
use super::guard::InFlightGuard;
use crate::clock::DefaultClock;
use crate::error::ConfigError;
use crate::outcome::Denied;
use crate::units::{KeyHash, Tokens};

/// A limit on concurrent work. Each caller acquires permits, and its guard releases them when
/// dropped.
///
#[doc = in_flight_example!("let guard = jobs.try_acquire(4)?;", "assert!(jobs.try_acquire(1).is_err());", "drop(guard);", "assert!(jobs.try_acquire(1).is_ok());")]
pub struct InFlight {
    counter: Arc<ConcurrencyCounter>,
}

impl InFlight {
    /// A limit of `limit` permits.
    ///
    /// # Errors
    ///
    /// If `limit` is 2^47 or more.
    pub fn new(limit: u64) -> Result<Self, ConfigError> {
        Ok(Self { counter: Arc::new(ConcurrencyCounter::new(limit, None, DefaultClock::new())?) })
    }

    /// Denies a caller who would have to wait behind `max_waiters` others: 100,000 by default.
    ///
    #[doc = in_flight_example!("let jobs = jobs.max_waiters(0);", "let _all = jobs.try_acquire(4)?;", "assert_eq!(jobs.acquire(1).await.unwrap_err().reason(), Reason::QueueFull);")]
    #[must_use]
    pub fn max_waiters(self, max_waiters: usize) -> Self {
        self.counter.queues.set_max_waiters(max_waiters);
        self
    }

    /// Acquires `cost` permits if they are free now, and no waiter needs them. Lock-free while
    /// nobody waits.
    ///
    #[doc = in_flight_example!("let _three = jobs.try_acquire(3)?;", "assert_eq!(jobs.try_acquire(2).unwrap_err().reason(), Reason::InFlight);")]
    #[inline(always)]
    pub fn try_acquire(&self, cost: u64) -> Result<InFlightGuard<'_>, Denied> {
        let (key, cost) = (KeyHash::NONE, Tokens(cost));
        self.counter.try_acquire(key, cost).map(|()| InFlightGuard::new(&self.counter, key, cost))
    }

    /// Waits until `cost` permits are free, first come, first served. A cost above the limit is
    /// denied at once. Dropping the future acquires nothing.
    ///
    #[doc = in_flight_example!("let _place = jobs.acquire(1).await?;")]
    #[inline]
    pub fn acquire(
        &self,
        cost: u64,
    ) -> impl Future<Output = Result<InFlightGuard<'_>, Denied>> + Send {
        self.acquire_within(cost, Duration::MAX)
    }

    /// As [`acquire`](Self::acquire), but denied once it has waited for `max_wait`.
    ///
    #[doc = in_flight_example!("let _all = jobs.try_acquire(4)?;", "assert!(jobs.acquire_within(1, Duration::from_millis(1)).await.is_err());")]
    #[inline]
    pub fn acquire_within(
        &self,
        cost: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Result<InFlightGuard<'_>, Denied>> + Send {
        let (counter, key, cost) = (&self.counter, KeyHash::NONE, Tokens(cost));
        async move {
            counter
                .acquire(key, cost, max_wait.into())
                .await
                .map(|()| InFlightGuard::new(counter, key, cost))
        }
    }

    /// As [`acquire`](Self::acquire), on a thread. Threads and tasks share one queue.
    ///
    #[doc = in_flight_example!("let _place = jobs.acquire_blocking(1)?;")]
    #[inline]
    pub fn acquire_blocking(&self, cost: u64) -> Result<InFlightGuard<'_>, Denied> {
        self.acquire_blocking_within(cost, Duration::MAX)
    }

    /// As [`acquire_within`](Self::acquire_within), on a thread.
    ///
    #[doc = in_flight_example!("let _place = jobs.acquire_blocking_within(1, Duration::from_secs(1))?;")]
    #[inline]
    pub fn acquire_blocking_within(
        &self,
        cost: u64,
        max_wait: Duration,
    ) -> Result<InFlightGuard<'_>, Denied> {
        let (counter, key, cost) = (&self.counter, KeyHash::NONE, Tokens(cost));
        counter
            .acquire_blocking(key, cost, max_wait.into())
            .map(|()| InFlightGuard::new(counter, key, cost))
    }

    /// The number of free permits. Wait-free.
    ///
    #[doc = in_flight_example!("let _three = jobs.try_acquire(3)?;", "assert_eq!((jobs.available(), jobs.limit()), (1, 4));")]
    pub fn available(&self) -> u64 {
        self.counter.limit().saturating_sub(self.counter.in_flight(KeyHash::NONE)).0
    }

    /// The limit in force; see [`available`](Self::available) for an example.
    pub fn limit(&self) -> u64 {
        self.counter.limit().0
    }

    /// Changes the limit. Work above a lower limit continues, and nothing starts until it fits. A
    /// waiter whose cost is above the new limit is denied.
    ///
    /// # Errors
    ///
    /// As for [`new`](Self::new). The old limit then stays.
    ///
    #[doc = in_flight_example!("let _all = jobs.try_acquire(4)?;", "jobs.set_limit(6)?;", "assert_eq!(jobs.available(), 2);")]
    pub fn set_limit(&self, limit: u64) -> Result<(), ConfigError> {
        self.counter.set_limit(limit)
    }
}

impl fmt::Debug for InFlight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InFlight")
            .field("limit", &self.limit())
            .field("available", &self.available())
            .finish()
    }
}
