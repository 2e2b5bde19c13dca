//! The public type.

use std::fmt;

use std::hash::Hash;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::guard::AdaptiveGuard;
use super::priority::Priority;
use super::shared::Shared;
use super::slots::MAX_LIMIT;
use super::waiter::FairWaiter;
use crate::clock::{Clock, DefaultClock};
use crate::error::ConfigError;
use crate::metrics::Metrics;
use crate::outcome::Denied;
use crate::units::{KeyHash, Nanos};
use crate::wait::{block_on, poll_cooperatively, sleep_on};

/// A limit on requests in flight that follows the capacity of the service, by measuring latency.
///
/// Under overload it sheds lower priorities first, and within a priority gives each tenant a fair
/// share of slot time. A tenant is any hashable value. Clones share one limit and its settings.
///
#[doc = adaptive_example!(
    "let guard = limiter.acquire(\"acme\", Priority::High).await?;",
    "guard.run(async { /* query the database */ }).await;"
)]
#[derive(Clone)]
pub struct AdaptiveLimiter {
    pub(crate) shared: Arc<Shared>,
}

impl AdaptiveLimiter {
    /// A limiter that starts at 16 slots, and doubles them on demand until latency rises.
    pub fn new() -> Self {
        Self::with_clock(DefaultClock::new())
    }

    /// As [`new`](Self::new), measuring latency on `clock`.
    ///
    /// ```
    /// use tidegate::{AdaptiveLimiter, ManualClock};
    ///
    /// assert_eq!(AdaptiveLimiter::with_clock(ManualClock::new()).limit(), 16);
    /// ```
    pub fn with_clock(clock: impl Clock + 'static) -> Self {
        Self { shared: Arc::new(Shared::new(clock)) }
    }

    /// Keeps the limit within `bounds`: by default `1..=16_777_215`.
    ///
    /// # Errors
    ///
    /// If `bounds` is empty or exceeds the default.
    ///
    #[doc = adaptive_example!("assert_eq!(limiter.bounds(32..=500)?.limit(), 32);")]
    pub fn bounds(self, bounds: RangeInclusive<u64>) -> Result<Self, ConfigError> {
        let (min, max) = (*bounds.start(), *bounds.end());
        if min == 0 {
            let reason = "a limit of 0 would never measure a latency";
            return Err(ConfigError::below("the lower bound", min, 1u64, reason));
        }
        if max > MAX_LIMIT {
            return Err(ConfigError::above("the upper bound", max, MAX_LIMIT, "24 bits"));
        }
        if min > max {
            return Err(ConfigError::above("the lower bound", min, max, "the upper bound"));
        }
        self.shared.with_state(|state, _| state.controller.set_bounds(bounds));
        Ok(self)
    }

    /// Starts from `limit`, clamped to the bounds. It shortens the start of a slow, wide service.
    ///
    #[doc = adaptive_example!("assert_eq!(limiter.initial_limit(200).limit(), 200);")]
    #[must_use]
    pub fn initial_limit(self, limit: u64) -> Self {
        self.shared.with_state(|state, _| state.controller.restart_from(limit));
        self
    }

    /// Denies a request that has waited for `max_wait`. The default is four times the mean latency,
    /// at most 5 s, and at least 200 ms (500 ms until the limit has stopped doubling).
    ///
    #[doc = adaptive_example!(
        "let limiter = limiter.bounds(1..=1)?.max_wait(Duration::from_millis(1));",
        "let _guard = limiter.acquire(\"acme\", Priority::Normal).await?;",
        "assert!(limiter.acquire(\"acme\", Priority::Normal).await.is_err());"
    )]
    #[must_use]
    pub fn max_wait(self, max_wait: Duration) -> Self {
        self.shared.with_state(|state, _| state.max_wait = Some(max_wait.into()));
        self
    }

    /// Queues at most `max_waiters` requests: 4,096 by default. Past that, the request that would be
    /// admitted last is denied.
    ///
    #[doc = adaptive_example!(
        "let limiter = limiter.bounds(1..=1)?.max_waiters(0);",
        "let _guard = limiter.acquire(\"acme\", Priority::Normal).await?;",
        "assert!(limiter.acquire(\"acme\", Priority::Normal).await.is_err());"
    )]
    #[must_use]
    pub fn max_waiters(self, max_waiters: usize) -> Self {
        self.shared.with_state(|state, _| state.queue.max_waiters = max_waiters);
        self
    }

    /// Reports metrics under `name`, with feature `metrics`. A limiter keeps its first name.
    ///
    #[doc = adaptive_example!("let _limiter = limiter.named(\"database\");")]
    #[must_use]
    pub fn named(self, name: &str) -> Self {
        let metrics = self.shared.metrics.get_or_init(|| Metrics::named(name));
        metrics.watch(&self.shared, Shared::export_metrics);
        self
    }

    /// Gives `tenant` `weight` times the share of a tenant with the default weight of 1. Any other
    /// weight is stored until it is set back to 1.
    ///
    /// # Errors
    ///
    /// If `weight` is 0.
    ///
    #[doc = adaptive_example!("limiter.set_weight(\"acme\", 4)?;")]
    pub fn set_weight(
        &self,
        tenant: &(impl Hash + ?Sized),
        weight: u32,
    ) -> Result<(), ConfigError> {
        if weight == 0 {
            return Err(ConfigError::below("weight", weight, 1u32, "slot time is divided by it"));
        }
        let tenant = self.shared.hash_tenant(tenant);
        self.shared.with_state(|state, _| state.queue.set_weight(tenant, weight));
        Ok(())
    }

    /// Takes a slot, waiting for at most [`max_wait`](Self::max_wait). Dropping the future takes
    /// nothing. A future that is kept but no longer polled can hold one slot until it is dropped.
    ///
    /// # Errors
    ///
    /// [`Reason::Overloaded`](crate::Reason::Overloaded), with a jittered retry time.
    ///
    #[doc = adaptive_example!("let _guard = limiter.acquire(&42_u64, Priority::Low).await?;")]
    #[inline]
    pub async fn acquire(
        &self,
        tenant: &(impl Hash + ?Sized),
        priority: Priority,
    ) -> Result<AdaptiveGuard, Denied> {
        match poll_cooperatively(|_| Poll::Ready(self.try_decide(priority))).await {
            Some(result) => result,
            // Boxed, so that callers who never wait do not carry a waiter in their futures.
            None => Box::pin(self.wait_for_slot(self.shared.hash_tenant(tenant), priority)).await,
        }
    }

    /// As [`acquire`](Self::acquire), on a thread. Threads and tasks share one queue.
    ///
    #[doc = adaptive_example!("let _guard = limiter.acquire_blocking(\"acme\", Priority::Normal)?;")]
    pub fn acquire_blocking(
        &self,
        tenant: &(impl Hash + ?Sized),
        priority: Priority,
    ) -> Result<AdaptiveGuard, Denied> {
        self.try_decide(priority).unwrap_or_else(|| {
            let tenant = self.shared.hash_tenant(tenant);
            let slot = block_on(&mut FairWaiter::enqueue(&self.shared, tenant, priority)?)?;
            Ok(AdaptiveGuard::new(&self.shared, slot))
        })
    }

    /// Takes a slot without waiting, and never ahead of a waiter.
    ///
    /// With no queue to order requests, priorities and shares are approximate: after a denial, some
    /// slots are reserved for higher priorities and for tenants that hold fewer.
    ///
    #[doc = adaptive_example!(
        "let limiter = limiter.bounds(1..=1)?;",
        "let _guard = limiter.try_acquire(\"acme\", Priority::Normal)?;",
        "let denied = limiter.try_acquire(\"acme\", Priority::Normal).unwrap_err();",
        "assert_eq!(denied.reason(), Reason::Overloaded);"
    )]
    #[inline]
    pub fn try_acquire(
        &self,
        tenant: &(impl Hash + ?Sized),
        priority: Priority,
    ) -> Result<AdaptiveGuard, Denied> {
        self.try_decide(priority).unwrap_or_else(|| {
            let slot = self.shared.try_admit(self.shared.hash_tenant(tenant), priority)?;
            Ok(AdaptiveGuard::new(&self.shared, slot))
        })
    }

    /// Decides a request without the mutex, or returns `None` if it competes with others.
    #[inline]
    pub(crate) fn try_decide(&self, priority: Priority) -> Option<Result<AdaptiveGuard, Denied>> {
        Some(self.shared.try_decide(priority)?.map(|slot| AdaptiveGuard::new(&self.shared, slot)))
    }

    pub(crate) async fn wait_for_slot(
        &self,
        tenant: KeyHash,
        priority: Priority,
    ) -> Result<AdaptiveGuard, Denied> {
        let slot = sleep_on(&mut FairWaiter::enqueue(&self.shared, tenant, priority)?).await?;
        Ok(AdaptiveGuard::new(&self.shared, slot))
    }

    /// The current limit. Wait-free, as are the other readers.
    ///
    #[doc = adaptive_example!(
        "let _guard = limiter.try_acquire(\"acme\", Priority::Normal)?;",
        "assert_eq!((limiter.limit(), limiter.in_flight(), limiter.waiter_count()), (16, 1, 0));",
        "assert_eq!(limiter.latency(), None);"
    )]
    pub fn limit(&self) -> u64 {
        self.shared.slots.load().admission().limit
    }

    /// The number of slots in use, which exceeds the limit just after that falls. See
    /// [`limit`](Self::limit) for an example.
    pub fn in_flight(&self) -> u64 {
        self.shared.slots.load().in_flight()
    }

    /// The number of queued requests. See [`limit`](Self::limit) for an example.
    pub fn waiter_count(&self) -> u64 {
        self.shared.statistics.count_waiters()
    }

    /// The mean time from admission to release in the last window of samples, if there has been
    /// one. See [`limit`](Self::limit) for an example.
    pub fn latency(&self) -> Option<Duration> {
        self.shared.statistics.mean_latency.load().and_then(Nanos::finite)
    }
}

impl Default for AdaptiveLimiter {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for AdaptiveLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AdaptiveLimiter")
            .field("limit", &self.limit())
            .field("in_flight", &self.in_flight())
            .field("waiter_count", &self.waiter_count())
            .field("latency", &self.latency())
            .finish()
    }
}
