//! One limit, shared by every caller.

use core::fmt;

use crate::clock::{Clock, DefaultClock, Timestamp};
use crate::error::ConfigError;
use crate::limiter::engine::Engine;
use crate::outcome::{Denied, Granted};
use crate::policy::{AnyPolicy, TokenBucket};
use crate::state::{Policy, Single};
use crate::units::{KeyHash, Tokens};

/// One limit. Every method takes `&self`, so threads share it through an `Arc`.
///
/// ```
/// use std::{sync::Arc, thread};
/// use tidegate::{Limiter, Rate, TokenBucket};
///
/// let limiter = Arc::new(Limiter::new(TokenBucket::new(Rate::per_hour(3)))?);
/// let threads: Vec<_> = (0..10)
///     .map(|_| Arc::clone(&limiter))
///     .map(|limiter| thread::spawn(move || limiter.try_acquire(1).is_ok()))
///     .collect();
/// let admitted = threads.into_iter().map(|thread| thread.join().unwrap()).filter(|ok| *ok);
/// assert_eq!(admitted.count(), 3);
/// # Ok::<(), tidegate::ConfigError>(())
/// ```
pub struct Limiter<P: Policy = TokenBucket, C = DefaultClock> {
    pub(crate) engine: Engine<P::Holder<Single<P::Rule>>, C>,
}

#[cfg(feature = "std")]
impl<P: Policy> Limiter<P> {
    /// A limiter on the default clock.
    ///
    /// # Errors
    ///
    /// If the policy contradicts itself or cannot be held exactly.
    pub fn new(policy: P) -> Result<Self, ConfigError> {
        Self::with_clock(policy, DefaultClock::new())
    }
}

impl<P: Policy, C: Clock> Limiter<P, C> {
    /// A limiter on the given clock; see [`ManualClock`](crate::ManualClock) for an example.
    ///
    /// # Errors
    ///
    /// If the policy contradicts itself or cannot be held exactly.
    pub fn with_clock(policy: P, clock: C) -> Result<Self, ConfigError> {
        Ok(Self { engine: Engine::new(policy, clock, |active| Ok(Single::new(active)))? })
    }

    /// Names the limit, for HTTP headers and metrics.
    ///
    #[doc = example!("let limiter = limiter.named(\"uploads\");", "assert!(limiter.try_acquire(1).is_ok());")]
    #[cfg(feature = "std")]
    #[must_use]
    pub fn named(mut self, name: &str) -> Self {
        self.engine.metrics = crate::metrics::Metrics::named(name);
        self
    }

    /// Spends `cost` if all of it fits now. A cost of zero always passes.
    ///
    #[doc = example!("assert_eq!(limiter.try_acquire(7)?.remaining(), 3);", "assert!(limiter.try_acquire(4).is_err());")]
    #[inline(always)]
    pub fn try_acquire(&self, cost: u64) -> Result<Granted, Denied> {
        self.engine.try_acquire(KeyHash::NONE, Tokens(cost), None)
    }

    /// As [`try_acquire`](Self::try_acquire), at a time already read from this limiter's clock,
    /// so that a batch shares one reading. A stale time can deny more, and never admits more.
    ///
    #[doc = example!("let now = limiter.now();", "let admitted = (0..64).filter(|_| limiter.try_acquire_at(1, now).is_ok());", "assert_eq!(admitted.count(), 10);")]
    #[inline(always)]
    pub fn try_acquire_at(&self, cost: u64, now: Timestamp) -> Result<Granted, Denied> {
        self.engine.try_acquire(KeyHash::NONE, Tokens(cost), Some(now))
    }

    /// Reads the limiter's clock, for [`try_acquire_at`](Self::try_acquire_at).
    #[inline]
    pub fn now(&self) -> Timestamp {
        self.engine.now()
    }

    /// What [`try_acquire`](Self::try_acquire) would return. Wait-free, and spends nothing.
    ///
    #[doc = example!("assert_eq!(limiter.peek(7)?.remaining(), 3);", "assert_eq!(limiter.available(), 10);")]
    #[inline]
    pub fn peek(&self, cost: u64) -> Result<Granted, Denied> {
        self.engine.peek(KeyHash::NONE, Tokens(cost))
    }

    /// The whole tokens that could be spent now. Wait-free.
    ///
    #[doc = example!("limiter.try_acquire(4)?;", "assert_eq!(limiter.available(), 6);")]
    #[inline]
    pub fn available(&self) -> u64 {
        self.engine.available(KeyHash::NONE).0
    }

    /// Spends as much as is available, up to `max_amount`, and returns how much.
    ///
    #[doc = example!("assert_eq!(limiter.take_up_to(8), 8);", "assert_eq!(limiter.take_up_to(8), 2);")]
    #[inline]
    #[must_use = "the tokens are spent, and only the result says how many"]
    pub fn take_up_to(&self, max_amount: u64) -> u64 {
        self.engine.take_up_to(KeyHash::NONE, Tokens(max_amount)).0
    }

    /// Spends `cost` whether or not it fits, for a cost known only afterwards.
    ///
    /// A bucket goes into debt, and refills that first. A window counts the whole cost in the
    /// current window, with which it expires.
    ///
    #[doc = example!("limiter.charge(15);", "limiter.refund(6);", "assert_eq!(limiter.available(), 1);")]
    #[inline]
    pub fn charge(&self, cost: u64) {
        self.engine.charge(KeyHash::NONE, Tokens(cost));
    }

    /// Refunds tokens, never beyond the limit. A window refunds its latest grants first.
    ///
    #[doc = example!("limiter.try_acquire(5)?;", "limiter.refund(100);", "assert_eq!(limiter.available(), 10);")]
    #[inline]
    pub fn refund(&self, amount: u64) {
        self.engine.refund(KeyHash::NONE, Tokens(amount));
    }

    /// Clears all usage and debt, so that the whole limit is available.
    ///
    #[doc = example!("limiter.charge(1_000);", "limiter.reset();", "assert_eq!(limiter.available(), 10);")]
    #[inline]
    pub fn reset(&self) {
        self.engine.reset(KeyHash::NONE);
    }

    /// The policy in force.
    ///
    #[doc = example!("assert_eq!(limiter.policy().limit(), 10);")]
    pub fn policy(&self) -> AnyPolicy {
        self.engine.policy()
    }
}

#[cfg(feature = "std")]
impl<P: Policy, C: Clock> Limiter<crate::policy::Changeable<P>, C> {
    /// Changes the policy while running; see [`Changeable`](crate::Changeable) for an example.
    ///
    /// What has been used stays used, as debt if it is above a bucket's new limit, and `initial` is
    /// ignored. Waiters follow the new policy. Other calls are not blocked.
    ///
    /// # Errors
    ///
    /// As for [`new`](Self::new). The old policy then stays.
    pub fn set_policy(&self, policy: impl Into<P>) -> Result<(), ConfigError> {
        self.engine.set_policy::<P>(policy.into())
    }
}

#[cfg(feature = "std")]
impl<P: Policy, C: Clock + Send + Sync> crate::limiter::engine::HasEngine for Limiter<P, C> {
    type Holder = P::Holder<Single<P::Rule>>;
    type Clock = C;

    #[inline(always)]
    fn engine(&self) -> &Engine<Self::Holder, C> {
        &self.engine
    }
}

impl<P: Policy, C: Clock> fmt::Debug for Limiter<P, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (policy, available) = (self.policy(), self.available());
        f.debug_struct("Limiter").field("policy", &policy).field("available", &available).finish()
    }
}
