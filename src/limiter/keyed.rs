//! One limit for each key.

use std::borrow::Borrow;
use std::fmt;
use std::hash::Hash;
use std::marker::PhantomData;

use crate::clock::{Clock, DefaultClock, Timestamp};
use crate::error::ConfigError;
use crate::limiter::engine::{Engine, HasEngine};
use crate::metrics::Metrics;
use crate::outcome::{Denied, Granted};
use crate::policy::{AnyPolicy, Changeable, TokenBucket};
use crate::state::{ActivePolicy, Holder, Occupancy, Policy, Table, WhenFull};
use crate::units::{KeyHash, Tokens};

type TableOf<R> = Table<ActivePolicy<R>>;

/// One limit for each key, in a fixed amount of memory, with nothing to sweep.
///
/// Up to `max_keys` live keys, each decides exactly as its own [`Limiter`](crate::Limiter) would. A
/// key is live until it has fully recovered; then its slot is free for another. When a new key
/// finds no free slot, the key whose usage matters least is evicted; see [`WhenFull`].
///
/// Keys are not stored. A 64-bit hash with a secret seed identifies each, so with `n` live keys a
/// new key has odds of `n` in 2^64 of sharing one limit with another.
///
/// ```
/// use tidegate::{Keyed, Rate, TokenBucket};
///
/// let users = Keyed::<String, _>::new(TokenBucket::new(Rate::per_minute(2)), 100_000)?;
/// assert!(users.try_acquire("alice", 2).is_ok());
/// assert!(users.try_acquire("alice", 1).is_err());
/// assert!(users.try_acquire("bob", 1).is_ok());
/// # Ok::<(), tidegate::ConfigError>(())
/// ```
pub struct Keyed<K: ?Sized, P: Policy = TokenBucket, C = DefaultClock> {
    pub(crate) engine: Engine<P::Holder<TableOf<P::Rule>>, C>,
    pub(crate) hasher: ahash::RandomState,
    key: PhantomData<fn(&K)>,
}

impl<K: ?Sized, P: Policy> Keyed<K, P> {
    /// A table for up to `max_keys` live keys, on the default clock.
    ///
    /// # Errors
    ///
    /// If the policy is invalid or starts below full, or the table cannot be allocated.
    pub fn new(policy: P, max_keys: usize) -> Result<Self, ConfigError> {
        Self::with_clock(policy, max_keys, DefaultClock::new())
    }
}

impl<K: ?Sized, P: Policy, C: Clock> Keyed<K, P, C> {
    /// As [`new`](Self::new), on the given clock.
    ///
    /// ```
    /// use tidegate::{FixedWindow, Keyed, ManualClock, Rate};
    ///
    /// let daily = Keyed::<u64, _, _>::with_clock(FixedWindow::new(Rate::per_day(9)), 100, ManualClock::new())?;
    /// assert_eq!(daily.available(&7), 9);
    /// # Ok::<(), tidegate::ConfigError>(())
    /// ```
    pub fn with_clock(policy: P, max_keys: usize, clock: C) -> Result<Self, ConfigError> {
        policy.into().check_starts_full()?;
        let engine = Engine::new(policy, clock, |active| Table::new(active, max_keys))?;
        Ok(Self { engine, hasher: ahash::RandomState::new(), key: PhantomData })
    }

    #[inline(always)]
    pub(crate) fn hash(&self, key: &(impl Hash + ?Sized)) -> KeyHash {
        KeyHash::from_key(key, &self.hasher)
    }

    /// Chooses what happens when a new key finds no free slot; see [`WhenFull`] for an example.
    #[must_use]
    pub fn when_full(self, when_full: WhenFull) -> Self {
        self.engine.holder.with(|table, _| {
            table.pressure.set_when_full(when_full);
            Some(())
        });
        self
    }

    /// See [`Limiter::named`](crate::Limiter::named). Keys never appear in headers or metrics.
    ///
    #[doc = example!(keyed "let users = users.named(\"login\");", "assert!(users.try_acquire(\"alice\", 1).is_ok());")]
    #[must_use]
    pub fn named(mut self, name: &str) -> Self {
        self.engine.metrics = Metrics::named(name);
        self
    }

    /// See [`Limiter::try_acquire`](crate::Limiter::try_acquire).
    ///
    #[doc = example!(keyed "assert_eq!(users.try_acquire(\"alice\", 7)?.remaining(), 3);")]
    #[inline(always)]
    pub fn try_acquire<Q: Hash + ?Sized>(&self, key: &Q, cost: u64) -> Result<Granted, Denied>
    where
        K: Borrow<Q>,
    {
        self.engine.try_acquire(self.hash(key), Tokens(cost), None)
    }

    /// See [`Limiter::try_acquire_at`](crate::Limiter::try_acquire_at).
    ///
    #[doc = example!(keyed "let now = users.now();", "assert!([\"alice\", \"bob\"].iter().all(|user| users.try_acquire_at(*user, 1, now).is_ok()));")]
    #[inline(always)]
    pub fn try_acquire_at<Q: Hash + ?Sized>(
        &self,
        key: &Q,
        cost: u64,
        now: Timestamp,
    ) -> Result<Granted, Denied>
    where
        K: Borrow<Q>,
    {
        self.engine.try_acquire(self.hash(key), Tokens(cost), Some(now))
    }

    /// Decides many requests in order, as [`try_acquire`](Self::try_acquire) would one by one, and
    /// calls `report` with each one's index and outcome. It does not allocate.
    ///
    /// Up to 32 requests share a reading of the clock, and their cache misses overlap, which makes
    /// a large table several times as fast. Keep `report` short, or the reading grows stale.
    ///
    #[doc = example!(keyed
        "let mut admitted = [false; 3];",
        "let packets = [(\"alice\", 8), (\"bob\", 8), (\"alice\", 8)];",
        "users.try_acquire_batch(packets, |index, outcome| admitted[index] = outcome.is_ok());",
        "assert_eq!(admitted, [true, true, false]);"
    )]
    #[inline]
    pub fn try_acquire_batch<'k, Q: Hash + ?Sized + 'k>(
        &self,
        requests: impl IntoIterator<Item = (&'k Q, u64)>,
        mut report: impl FnMut(usize, Result<Granted, Denied>),
    ) where
        K: Borrow<Q>,
    {
        const BATCH_SIZE: usize = 32;
        let (mut requests, mut batch) =
            (requests.into_iter(), [(KeyHash::NONE, Tokens::ZERO); BATCH_SIZE]);
        for first in (0..).step_by(BATCH_SIZE) {
            let mut len = 0;
            // `batch` is first in the zip, so that no request is consumed once it is full.
            for (entry, (key, cost)) in batch.iter_mut().zip(&mut requests) {
                (*entry, len) = ((self.hash(key), Tokens(cost)), len + 1);
            }
            if len > 0 {
                self.engine.holder.with(|table, _| {
                    table.prefetch(batch[..len].iter().map(|(key, _)| *key));
                    Some(())
                });
                let now = Some(self.engine.now());
                for (index, &(key, cost)) in (first..).zip(&batch[..len]) {
                    report(index, self.engine.try_acquire(key, cost, now));
                }
            }
            if len < BATCH_SIZE {
                return;
            }
        }
    }

    /// Reads the table's clock, for [`try_acquire_at`](Self::try_acquire_at).
    #[inline]
    pub fn now(&self) -> Timestamp {
        self.engine.clock.now()
    }

    /// See [`Limiter::peek`](crate::Limiter::peek). An unseen key is not stored.
    ///
    #[doc = example!(keyed "assert!(users.peek(\"alice\", 10).is_ok());", "assert_eq!(users.occupancy().live_keys, 0);")]
    #[inline]
    pub fn peek<Q: Hash + ?Sized>(&self, key: &Q, cost: u64) -> Result<Granted, Denied>
    where
        K: Borrow<Q>,
    {
        self.engine.peek(self.hash(key), Tokens(cost))
    }

    /// See [`Limiter::available`](crate::Limiter::available).
    ///
    #[doc = example!(keyed "assert_eq!(users.available(\"alice\"), 10);")]
    #[inline]
    pub fn available<Q: Hash + ?Sized>(&self, key: &Q) -> u64
    where
        K: Borrow<Q>,
    {
        self.engine.available(self.hash(key)).0
    }

    /// See [`Limiter::take_up_to`](crate::Limiter::take_up_to).
    ///
    #[doc = example!(keyed "assert_eq!(users.take_up_to(\"alice\", 25), 10);")]
    #[inline]
    #[must_use = "the tokens are spent, and only the result says how many"]
    pub fn take_up_to<Q: Hash + ?Sized>(&self, key: &Q, max_amount: u64) -> u64
    where
        K: Borrow<Q>,
    {
        self.engine.take_up_to(self.hash(key), Tokens(max_amount)).0
    }

    /// See [`Limiter::charge`](crate::Limiter::charge).
    ///
    #[doc = example!(keyed "users.charge(\"alice\", 25);", "assert!(users.peek(\"alice\", 1).is_err());")]
    #[inline]
    pub fn charge<Q: Hash + ?Sized>(&self, key: &Q, cost: u64)
    where
        K: Borrow<Q>,
    {
        self.engine.charge(self.hash(key), Tokens(cost));
    }

    /// See [`Limiter::refund`](crate::Limiter::refund).
    ///
    #[doc = example!(keyed "users.try_acquire(\"alice\", 5)?;", "users.refund(\"alice\", 2);", "assert_eq!(users.available(\"alice\"), 7);")]
    #[inline]
    pub fn refund<Q: Hash + ?Sized>(&self, key: &Q, amount: u64)
    where
        K: Borrow<Q>,
    {
        self.engine.refund(self.hash(key), Tokens(amount));
    }

    /// See [`Limiter::reset`](crate::Limiter::reset). The key's slot is free afterwards.
    ///
    #[doc = example!(keyed "users.charge(\"alice\", 25);", "users.reset(\"alice\");", "assert_eq!(users.available(\"alice\"), 10);")]
    #[inline]
    pub fn reset<Q: Hash + ?Sized>(&self, key: &Q)
    where
        K: Borrow<Q>,
    {
        self.engine.reset(self.hash(key));
    }

    /// The policy in force.
    ///
    #[doc = example!(keyed "assert_eq!(users.policy().limit(), 10);")]
    pub fn policy(&self) -> AnyPolicy {
        self.engine.policy()
    }

    /// How full the table is; see [`Occupancy`] for an example. With feature `metrics`, a named
    /// table also publishes the result. One that is in a `RateLimitLayer` does so by itself.
    pub fn occupancy(&self) -> Occupancy {
        let occupancy =
            self.engine.holder.with(|table, _| Some(table.occupancy(self.engine.now())));
        self.engine.metrics.publish_gauges(occupancy);
        occupancy
    }
}

impl<K: ?Sized, P: Policy, C: Clock> Keyed<K, Changeable<P>, C> {
    /// See [`Limiter::set_policy`](crate::Limiter::set_policy). Every key keeps its usage.
    ///
    /// This call copies the table, so it takes time in proportion to `max_keys` and briefly doubles
    /// the memory. Other calls are not blocked.
    ///
    /// ```
    /// use tidegate::{Changeable, Keyed, Rate, TokenBucket};
    ///
    /// let users = Keyed::<str, _>::new(Changeable(TokenBucket::new(Rate::per_day(10))), 1_000)?;
    /// users.try_acquire("alice", 8)?;
    /// users.set_policy(TokenBucket::new(Rate::per_day(20)))?;
    /// assert_eq!((users.available("alice"), users.available("bob")), (12, 20));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn set_policy(&self, policy: impl Into<P>) -> Result<(), ConfigError> {
        self.engine.set_policy::<P>(policy.into())
    }
}

impl<K: ?Sized, P: Policy, C: Clock + Send + Sync> HasEngine for Keyed<K, P, C> {
    type Holder = P::Holder<Table<ActivePolicy<P::Rule>>>;
    type Clock = C;

    #[inline(always)]
    fn engine(&self) -> &Engine<Self::Holder, C> {
        &self.engine
    }
}

impl<K: ?Sized, P: Policy, C: Clock> fmt::Debug for Keyed<K, P, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Keyed").field("policy", &self.policy()).finish_non_exhaustive()
    }
}
