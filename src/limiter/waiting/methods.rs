//! The waiting methods of each limiter.

use std::borrow::Borrow;
use std::hash::Hash;
use std::time::Duration;

use super::acquire::{Acquire, try_grant_all};
use super::future::{grant_or_wait, sleep, sleep_for_one, within_budget};
use crate::clock::Clock;
use crate::limiter::combined::{InlineClaims, record};
use crate::limiter::engine::HasEngine;
use crate::limiter::{Claim, Combined, Keyed, Limiter};
use crate::outcome::{Denied, Granted, Outcome};
use crate::state::Policy;
use crate::units::{KeyHash, Nanos, Tokens};
use crate::wait::block_on;
use crate::wait::queue::Caller;

#[inline(never)]
fn block_on_claims(claims: &[Claim], max_wait: Duration) -> Outcome {
    block_on(&mut Acquire::new(claims, max_wait.into(), Caller::Thread))
}

#[inline(always)]
fn acquire(
    limiter: &impl HasEngine,
    key: KeyHash,
    cost: Tokens,
    max_wait: Duration,
) -> impl Future<Output = Outcome> + Send {
    grant_or_wait(
        #[inline(always)]
        move |budget, cx| {
            within_budget(
                budget,
                cx,
                #[inline(always)]
                || limiter.engine().try_grant_now(key, cost),
            )
        },
        move || sleep_for_one(Claim { limiter, key, cost }, max_wait),
    )
}

#[inline(always)]
fn try_grant_and_record(claims: InlineClaims) -> Option<Granted> {
    record(claims.slice, Ok(try_grant_all(claims, None)?), Nanos::ZERO).ok()
}

#[inline(always)]
fn acquire_blocking(
    limiter: &impl HasEngine,
    key: KeyHash,
    cost: Tokens,
    max_wait: Duration,
) -> Outcome {
    let result = limiter.engine().try_grant_now(key, cost);
    result.map_or_else(|| block_on_claims(&[Claim { limiter, key, cost }], max_wait), Ok)
}

impl<P: Policy, C: Clock + Send + Sync> Limiter<P, C> {
    /// Denies a caller who would have to wait behind `max_waiters` others: 100,000 by default.
    ///
    #[doc = example!("let limiter = limiter.max_waiters(0);", "limiter.acquire_blocking(10)?;", "assert!(limiter.acquire_blocking(1).is_err());")]
    #[must_use]
    pub fn max_waiters(self, max_waiters: usize) -> Self {
        self.engine.queues.set_max_waiters(max_waiters);
        self
    }

    /// Waits until `cost` fits, and spends it. Waiters are served in the order of their first
    /// poll, and on a bucket `try_acquire` cannot overtake the first of them.
    ///
    /// It is denied at once if the cost can never fit, the queue is at
    /// [`max_waiters`](Self::max_waiters), or a [`LeakyBucket`](crate::LeakyBucket) would overflow.
    ///
    /// It works on any executor. With feature `tokio`, inside a runtime, it uses that runtime's
    /// timer and counts against the task's cooperative budget. As with `tokio::time::sleep`, a wait
    /// does not end while its thread blocks the runtime, for example in another executor's
    /// `block_on`. Use [`acquire_blocking`](Self::acquire_blocking) there.
    ///
    /// # Panics
    ///
    /// With feature `tokio`, it panics if it has to wait inside a runtime that was built without
    /// `enable_time` or `enable_all`, as `tokio::time::sleep` does. So does every async wait of
    /// this crate.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future spends nothing, and wakes the next waiter. A future that is kept but not
    /// polled is skipped once it is overdue, and is first when it is polled again.
    ///
    #[doc = example!(async "limiter.acquire(10).await?;", "limiter.acquire(5).await?; // half a second later")]
    #[inline(always)]
    pub fn acquire(&self, cost: u64) -> impl Future<Output = Result<Granted, Denied>> + Send {
        self.acquire_within(cost, Duration::MAX)
    }

    /// As [`acquire`](Self::acquire), but denied as soon as it is clear that the wait would be
    /// longer than `max_wait`.
    ///
    #[doc = example!(async "limiter.acquire(10).await?;", "assert!(limiter.acquire_within(5, Duration::from_millis(100)).await.is_err());")]
    #[inline(always)]
    pub fn acquire_within(
        &self,
        cost: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Result<Granted, Denied>> + Send {
        acquire(self, KeyHash::NONE, Tokens(cost), max_wait)
    }

    /// Blocks the thread until `cost` fits, and spends it. Threads and tasks share one queue,
    /// first come, first served.
    ///
    /// It is denied at once if the cost can never fit, the queue is at
    /// [`max_waiters`](Self::max_waiters), or a [`LeakyBucket`](crate::LeakyBucket) would overflow.
    ///
    #[doc = example!("limiter.acquire_blocking(10)?;", "limiter.acquire_blocking(5)?;", "assert_eq!(limiter.now(), Duration::from_millis(500).into());")]
    #[inline]
    pub fn acquire_blocking(&self, cost: u64) -> Result<Granted, Denied> {
        self.acquire_blocking_within(cost, Duration::MAX)
    }

    /// As [`acquire_blocking`](Self::acquire_blocking), but denied as soon as it is clear that
    /// the wait would be longer than `max_wait`.
    ///
    #[doc = example!("limiter.try_acquire(10)?;", "assert!(limiter.acquire_blocking_within(5, Duration::from_millis(100)).is_err());")]
    #[inline]
    pub fn acquire_blocking_within(
        &self,
        cost: u64,
        max_wait: Duration,
    ) -> Result<Granted, Denied> {
        acquire_blocking(self, KeyHash::NONE, Tokens(cost), max_wait)
    }
}

impl<K: ?Sized, P: Policy, C: Clock + Send + Sync> Keyed<K, P, C> {
    /// See [`Limiter::max_waiters`]. The bound is for each key.
    ///
    #[doc = example!(keyed "let users = users.max_waiters(0);", "users.charge(\"alice\", 10);", "assert!(users.acquire_blocking(\"alice\", 1).is_err());")]
    #[must_use]
    pub fn max_waiters(self, max_waiters: usize) -> Self {
        self.engine.queues.set_max_waiters(max_waiters);
        self
    }

    /// See [`Limiter::acquire`]. Each key has its own queue.
    ///
    #[doc = example!(async keyed "users.acquire(\"alice\", 10).await?;", "users.acquire(\"alice\", 5).await?; // half a second later")]
    #[inline(always)]
    pub fn acquire<'a, Q: Hash + ?Sized>(
        &'a self,
        key: &Q,
        cost: u64,
    ) -> impl Future<Output = Result<Granted, Denied>> + Send + use<'a, K, P, C, Q>
    where
        K: Borrow<Q>,
    {
        self.acquire_within(key, cost, Duration::MAX)
    }

    /// See [`Limiter::acquire_within`].
    ///
    #[doc = example!(async keyed "users.acquire_within(\"alice\", 10, Duration::ZERO).await?;")]
    #[inline(always)]
    pub fn acquire_within<'a, Q: Hash + ?Sized>(
        &'a self,
        key: &Q,
        cost: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Result<Granted, Denied>> + Send + use<'a, K, P, C, Q>
    where
        K: Borrow<Q>,
    {
        acquire(self, self.hash(key), Tokens(cost), max_wait)
    }

    /// See [`Limiter::acquire_blocking`]. Each key has its own queue.
    ///
    #[doc = example!(keyed "users.charge(\"alice\", 10);", "users.acquire_blocking(\"alice\", 1)?;")]
    #[inline]
    pub fn acquire_blocking<Q: Hash + ?Sized>(&self, key: &Q, cost: u64) -> Result<Granted, Denied>
    where
        K: Borrow<Q>,
    {
        self.acquire_blocking_within(key, cost, Duration::MAX)
    }

    /// See [`Limiter::acquire_blocking_within`].
    ///
    #[doc = example!(keyed "users.acquire_blocking_within(\"alice\", 10, Duration::ZERO)?;")]
    #[inline]
    pub fn acquire_blocking_within<Q: Hash + ?Sized>(
        &self,
        key: &Q,
        cost: u64,
        max_wait: Duration,
    ) -> Result<Granted, Denied>
    where
        K: Borrow<Q>,
    {
        acquire_blocking(self, self.hash(key), Tokens(cost), max_wait)
    }
}

impl<'a, T: AsRef<[Claim<'a>]>> Combined<T> {
    /// Waits until every claim fits, and spends them together. Callers that name the same limits
    /// are served in order.
    ///
    /// # Panics
    ///
    /// If it has to wait inside a tokio runtime that has no timer; see [`Limiter::acquire`].
    ///
    /// # Cancel safety
    ///
    /// Dropping the future spends none of the claims.
    ///
    #[doc = example!(async "let daily = Limiter::new(FixedWindow::new(Rate::per_day(1_000)))?;", "Combined::new([limiter.claim(1), daily.claim(1)]).acquire().await?;")]
    #[inline(always)]
    pub fn acquire(&self) -> impl Future<Output = Result<Granted, Denied>> {
        self.acquire_within(Duration::MAX)
    }

    /// As [`acquire`](Self::acquire), but denied as soon as it is clear that the wait would be
    /// longer than `max_wait`.
    ///
    #[doc = example!(async "let twice = Combined::new([limiter.claim(5), limiter.claim(5)]);", "twice.acquire_within(Duration::ZERO).await?;")]
    #[inline(always)]
    pub fn acquire_within(
        &self,
        max_wait: Duration,
    ) -> impl Future<Output = Result<Granted, Denied>> {
        grant_or_wait(
            #[inline(always)]
            move |budget, cx| {
                // Before the call into tokio, after which the compiler could not devirtualize the
                // claims.
                let claims = InlineClaims::new(self.claims.as_ref());
                within_budget(
                    budget,
                    cx,
                    #[inline(always)]
                    || try_grant_and_record(claims),
                )
            },
            move || Box::pin(async move { sleep(self.claims.as_ref(), max_wait, None).await }),
        )
    }

    /// Blocks the thread until every claim fits, and spends them together.
    ///
    #[doc = example!("let daily = Limiter::new(FixedWindow::new(Rate::per_day(1_000)))?;", "Combined::new([limiter.claim(1), daily.claim(1)]).acquire_blocking()?;")]
    #[inline(always)]
    pub fn acquire_blocking(&self) -> Result<Granted, Denied> {
        self.acquire_blocking_within(Duration::MAX)
    }

    /// As [`acquire_blocking`](Self::acquire_blocking), but denied as soon as it is clear that
    /// the wait would be longer than `max_wait`.
    ///
    #[doc = example!("Combined::new([limiter.claim(5)]).acquire_blocking_within(Duration::ZERO)?;")]
    #[inline(always)]
    pub fn acquire_blocking_within(&self, max_wait: Duration) -> Result<Granted, Denied> {
        let claims = self.claims.as_ref();
        try_grant_and_record(InlineClaims::new(claims))
            .map_or_else(|| block_on_claims(claims, max_wait), Ok)
    }
}
