//! A limit on work in flight for each key.

use std::borrow::Borrow;
use std::fmt;
use std::hash::Hash;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use super::counter::ConcurrencyCounter;
use super::guard::InFlightGuard;
use crate::clock::DefaultClock;
use crate::error::ConfigError;
use crate::outcome::Denied;
use crate::units::{KeyHash, Tokens};

/// An [`InFlight`] limit for each key, in a fixed 28 bytes for each of `max_keys`, with nothing to
/// sweep. Keys are hashed as in [`Keyed`](crate::Keyed).
///
/// A key has a slot only while it has work in flight, and is never evicted meanwhile. With more
/// than `max_keys` such keys, a new one may get [`Reason::TableFull`](crate::Reason).
///
/// [`InFlight`]: crate::InFlight
///
#[doc = in_flight_example!(keyed "let _all = jobs.try_acquire(\"alice\", 4)?;", "assert!(jobs.try_acquire(\"alice\", 1).is_err() && jobs.try_acquire(\"bob\", 1).is_ok());")]
pub struct KeyedInFlight<K: ?Sized> {
    counter: Arc<ConcurrencyCounter>,
    hasher: ahash::RandomState,
    key: PhantomData<fn(&K)>,
}

impl<K: ?Sized> KeyedInFlight<K> {
    /// A limit of `limit` permits for each key, for up to `max_keys` keys with work in flight.
    ///
    /// # Errors
    ///
    /// If `limit` is 2^47 or more, or the table cannot be allocated.
    pub fn new(limit: u64, max_keys: usize) -> Result<Self, ConfigError> {
        let counter =
            Arc::new(ConcurrencyCounter::new(limit, Some(max_keys), DefaultClock::new())?);
        Ok(Self { counter, hasher: ahash::RandomState::new(), key: PhantomData })
    }

    /// See [`InFlight::max_waiters`](crate::InFlight::max_waiters).
    ///
    #[doc = in_flight_example!(keyed "let jobs = jobs.max_waiters(0);", "let _all = jobs.try_acquire(\"alice\", 4)?;", "assert_eq!(jobs.acquire(\"alice\", 1).await.unwrap_err().reason(), Reason::QueueFull);")]
    #[must_use]
    pub fn max_waiters(self, max_waiters: usize) -> Self {
        self.counter.queues.set_max_waiters(max_waiters);
        self
    }

    /// See [`InFlight::try_acquire`](crate::InFlight::try_acquire).
    ///
    #[doc = in_flight_example!(keyed "let _three = jobs.try_acquire(\"alice\", 3)?;", "assert_eq!(jobs.try_acquire(\"alice\", 2).unwrap_err().reason(), Reason::InFlight);")]
    #[inline(always)]
    pub fn try_acquire<Q: Hash + ?Sized>(
        &self,
        key: &Q,
        cost: u64,
    ) -> Result<InFlightGuard<'_>, Denied>
    where
        K: Borrow<Q>,
    {
        let (key, cost) = (KeyHash::from_key(key, &self.hasher), Tokens(cost));
        self.counter.try_acquire(key, cost).map(|()| InFlightGuard::new(&self.counter, key, cost))
    }

    /// See [`InFlight::acquire`](crate::InFlight::acquire).
    ///
    #[doc = in_flight_example!(keyed "let _place = jobs.acquire(\"alice\", 1).await?;")]
    #[inline]
    pub fn acquire<'a, Q: Hash + ?Sized>(
        &'a self,
        key: &Q,
        cost: u64,
    ) -> impl Future<Output = Result<InFlightGuard<'a>, Denied>> + Send + use<'a, K, Q>
    where
        K: Borrow<Q>,
    {
        self.acquire_within(key, cost, Duration::MAX)
    }

    /// See [`InFlight::acquire_within`](crate::InFlight::acquire_within).
    ///
    #[doc = in_flight_example!(keyed "let _all = jobs.try_acquire(\"alice\", 4)?;", "assert!(jobs.acquire_within(\"alice\", 1, Duration::from_millis(1)).await.is_err());")]
    #[inline]
    pub fn acquire_within<'a, Q: Hash + ?Sized>(
        &'a self,
        key: &Q,
        cost: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Result<InFlightGuard<'a>, Denied>> + Send + use<'a, K, Q>
    where
        K: Borrow<Q>,
    {
        let (counter, key, cost) =
            (&self.counter, KeyHash::from_key(key, &self.hasher), Tokens(cost));
        async move {
            counter
                .acquire(key, cost, max_wait.into())
                .await
                .map(|()| InFlightGuard::new(counter, key, cost))
        }
    }

    /// See [`InFlight::acquire_blocking`](crate::InFlight::acquire_blocking).
    ///
    #[doc = in_flight_example!(keyed "let _place = jobs.acquire_blocking(\"alice\", 1)?;")]
    #[inline]
    pub fn acquire_blocking<Q: Hash + ?Sized>(
        &self,
        key: &Q,
        cost: u64,
    ) -> Result<InFlightGuard<'_>, Denied>
    where
        K: Borrow<Q>,
    {
        self.acquire_blocking_within(key, cost, Duration::MAX)
    }

    /// See [`InFlight::acquire_blocking_within`](crate::InFlight::acquire_blocking_within).
    ///
    #[doc = in_flight_example!(keyed "let _place = jobs.acquire_blocking_within(\"alice\", 1, Duration::from_secs(1))?;")]
    #[inline]
    pub fn acquire_blocking_within<Q: Hash + ?Sized>(
        &self,
        key: &Q,
        cost: u64,
        max_wait: Duration,
    ) -> Result<InFlightGuard<'_>, Denied>
    where
        K: Borrow<Q>,
    {
        let (counter, key, cost) =
            (&self.counter, KeyHash::from_key(key, &self.hasher), Tokens(cost));
        counter
            .acquire_blocking(key, cost, max_wait.into())
            .map(|()| InFlightGuard::new(counter, key, cost))
    }

    /// See [`InFlight::available`](crate::InFlight::available).
    ///
    #[doc = in_flight_example!(keyed "let _three = jobs.try_acquire(\"alice\", 3)?;", "assert_eq!((jobs.available(\"alice\"), jobs.limit()), (1, 4));")]
    pub fn available<Q: Hash + ?Sized>(&self, key: &Q) -> u64
    where
        K: Borrow<Q>,
    {
        self.counter
            .limit()
            .saturating_sub(self.counter.in_flight(KeyHash::from_key(key, &self.hasher)))
            .0
    }

    /// The limit in force; see [`available`](Self::available) for an example.
    pub fn limit(&self) -> u64 {
        self.counter.limit().0
    }

    /// See [`InFlight::set_limit`](crate::InFlight::set_limit).
    ///
    #[doc = in_flight_example!(keyed "let _all = jobs.try_acquire(\"alice\", 4)?;", "jobs.set_limit(6)?;", "assert_eq!(jobs.available(\"alice\"), 2);")]
    pub fn set_limit(&self, limit: u64) -> Result<(), ConfigError> {
        self.counter.set_limit(limit)
    }
}

impl<K: ?Sized> fmt::Debug for KeyedInFlight<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyedInFlight").field("limit", &self.limit()).finish_non_exhaustive()
    }
}
