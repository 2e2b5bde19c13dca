//! One very hot token bucket, spent through leases that threads hold.

mod local;
pub(crate) mod pool;

use std::sync::Arc;
use std::{fmt, thread};

use self::pool::{Lease, Pool};
use crate::clock::{Clock, DefaultClock};
use crate::error::ConfigError;
use crate::outcome::{Denied, Granted, Outcome, Status};
use crate::policy::TokenBucket;
use crate::sync::{Counter, Ordering};
use crate::units::Tokens;

/// A token bucket for one very hot limit. Most calls touch no shared memory and read no clock.
///
/// It is never over the limit. In exchange for its speed, up to 1/64 of the burst can be
/// unavailable while idle threads hold it, so keep each cost below the other 63/64. Outcomes
/// describe the bucket as the calling thread last saw it. A thread releases its lease when it finds
/// the bucket nearly empty, and when it exits. While no thread holds one, and always with a burst
/// under 4,096, each call is decided exactly as by a [`Limiter`](crate::Limiter).
///
/// ```
/// use tidegate::{Rate, Sharded, TokenBucket};
///
/// let packets = Sharded::new(TokenBucket::new(Rate::per_second(50_000_000)))?;
/// assert!((0..1_000).all(|_| packets.try_acquire(1).is_ok()));
/// # Ok::<(), tidegate::ConfigError>(())
/// ```
pub struct Sharded<C = DefaultClock> {
    id: u64,
    policy: TokenBucket,
    pub(crate) pool: Arc<Pool<C>>,
}

enum FromLease {
    Spent(Status),
    Unspent { may_lease: bool },
}

impl Sharded {
    /// A sharded bucket on the default clock.
    ///
    /// # Errors
    ///
    /// If the policy contradicts itself or cannot be held exactly.
    pub fn new(policy: TokenBucket) -> Result<Self, ConfigError> {
        Self::with_clock(policy, DefaultClock::new())
    }
}

impl<C: Clock + Send + Sync + 'static> Sharded<C> {
    /// As [`new`](Self::new), on the given clock.
    ///
    /// ```
    /// use tidegate::{ManualClock, Rate, Sharded, TokenBucket};
    ///
    /// let hot = Sharded::with_clock(TokenBucket::new(Rate::per_second(9_000)), ManualClock::new())?;
    /// assert_eq!((0..10_000).filter(|_| hot.try_acquire(1).is_ok()).count(), 9_000);
    /// # Ok::<(), tidegate::ConfigError>(())
    /// ```
    pub fn with_clock(policy: TokenBucket, clock: C) -> Result<Self, ConfigError> {
        const MIN_THREADS: usize = 16;
        static NEXT_ID: Counter = Counter::new(1);
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let pool = Pool::new(policy, clock, MIN_THREADS.max(2 * cores) as u64)?;
        // Relaxed: ids only have to differ.
        Ok(Self { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), policy, pool: Arc::new(pool) })
    }

    /// Spends `cost` if all of it fits now.
    #[inline(always)]
    pub fn try_acquire(&self, cost: u64) -> Result<Granted, Denied> {
        let cost = Tokens(cost);
        let from_lease = local::with_entry(
            self.id,
            #[inline(always)]
            |entry| {
                if entry.owner.get() != self.id {
                    return FromLease::Unspent { may_lease: self.pool.has_slots() };
                }
                let Some(lease) = entry.lease().after(cost) else {
                    return FromLease::Unspent {
                        may_lease: self.pool.may_lease(entry.lease(), cost),
                    };
                };
                entry.left.set(lease.left);
                let remaining = lease.remaining + lease.left;
                FromLease::Spent(Status::new(
                    Tokens(self.policy.burst),
                    remaining,
                    lease.full_after,
                ))
            },
        );
        match from_lease {
            FromLease::Spent(status) => return Ok(Granted { status }),
            FromLease::Unspent { may_lease: true } => return self.acquire_from_pool(cost),
            FromLease::Unspent { may_lease: false } => {}
        }
        // Inline, since a bucket that is usually empty decides every call here.
        let outcome = self.pool.decide(cost);
        if let Ok(Granted { status }) = outcome {
            local::with_entry(
                self.id,
                #[inline(always)]
                |entry| {
                    if entry.owner.get() == self.id {
                        entry.set_lease(Lease::from_status(status));
                    }
                },
            );
        }
        outcome
    }

    #[cold]
    #[inline(never)]
    fn acquire_from_pool(&self, cost: Tokens) -> Outcome {
        let has_entry = local::with_entry(self.id, |entry| entry.owner.get() == self.id)
            || local::claim_entry(self.id, || Arc::downgrade(&self.pool) as _);
        if !has_entry {
            return self.pool.decide(cost);
        }
        local::with_entry(self.id, |entry| {
            let mut lease = entry.lease();
            let mut outcome = self.pool.renew_lease(&mut lease, cost);
            entry.set_lease(lease);
            if let Ok(granted) = &mut outcome {
                granted.status.remaining = granted.status.remaining + lease.left;
            }
            outcome
        })
    }
}

#[cfg(feature = "tower")]
impl<C: Clock + Send + Sync + 'static> crate::limiter::engine::HasEngine for Sharded<C> {
    type Holder = pool::SharedBucket;
    type Clock = C;

    fn engine(&self) -> &crate::limiter::engine::Engine<Self::Holder, C> {
        &self.pool.engine
    }

    fn decide(&self, _: crate::units::KeyHash, cost: Tokens) -> Outcome {
        self.try_acquire(cost.0)
    }

    fn reserve_override(
        &self,
        cost: Tokens,
    ) -> Option<Result<crate::state::RawReservation, Denied>> {
        Some(self.pool.reserve(cost))
    }
}

impl<C> fmt::Debug for Sharded<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sharded").field("policy", &self.policy).finish_non_exhaustive()
    }
}
