//! A cost on one limit, whatever the limiter's type.

use std::borrow::Borrow;
use std::hash::Hash;
use std::{fmt, ptr};

use crate::algorithm::{Ahead, ReserveMode, ReserveRequest};
use crate::clock::Clock;
use crate::limiter::engine::DynLimiter;
use crate::limiter::{Keyed, Limiter};
use crate::outcome::Denied;
use crate::state::Policy;
use crate::state::RawReservation;
use crate::units::{KeyHash, Nanos, Tokens};

/// A cost on one limit, to be acquired along with others by [`Combined`](crate::Combined). Creating
/// one spends nothing.
#[derive(Clone, Copy)]
#[must_use = "a claim spends nothing until it is acquired"]
pub struct Claim<'a> {
    pub(crate) limiter: &'a dyn DynLimiter,
    pub(crate) key: KeyHash,
    pub(crate) cost: Tokens,
}

impl Claim<'_> {
    pub(crate) fn reserve(
        &self,
        max_wait: Nanos,
        mode: ReserveMode,
    ) -> Result<RawReservation, Denied> {
        self.limiter.reserve(self.key, ReserveRequest { cost: self.cost, max_wait, mode })
    }

    pub(crate) fn estimate_wait(&self, ahead: Ahead) -> Denied {
        self.limiter.estimate_wait(self.key, self.cost, ahead)
    }

    pub(crate) fn undo(&self, reservation: &RawReservation) {
        self.refund(reservation, reservation.cost());
    }

    /// As [`DynLimiter::undo`], and wakes the first waiter.
    pub(crate) fn refund(&self, reservation: &RawReservation, amount: Tokens) -> Tokens {
        let returned = self.limiter.undo(self.key, reservation, amount);
        if !returned.is_zero() {
            self.limiter.queues().wake_first(self.key);
        }
        returned
    }

    /// Whether the claim would have to queue behind waiters on its limit.
    pub(crate) fn has_waiters_ahead(&self) -> bool {
        !self.cost.is_zero() && self.limiter.queues().has_waiters(self.key)
    }

    /// Whether the first waiter on its limit is holding its position while it waits in another
    /// queue.
    pub(crate) fn is_behind_held_position(&self) -> bool {
        let queues = self.limiter.queues();
        !self.cost.is_zero()
            && queues.may_have_waiters(self.key)
            && queues.lock(self.key, |queue| queue.is_position_held())
    }

    #[inline(always)]
    pub(crate) fn is_on_same_limit(&self, other: &Self) -> bool {
        ptr::addr_eq(self.limiter, other.limiter) && self.key == other.key
    }
}

impl fmt::Debug for Claim<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let policy = self.limiter.policy();
        f.debug_struct("Claim").field("policy", &policy).field("cost", &self.cost.0).finish()
    }
}

impl<P: Policy, C: Clock + Send + Sync> Limiter<P, C> {
    /// A claim of `cost` on this limit; see [`Combined`](crate::Combined) for an example.
    #[inline]
    pub fn claim(&self, cost: u64) -> Claim<'_> {
        Claim { limiter: self, key: KeyHash::NONE, cost: Tokens(cost) }
    }
}

impl<K: ?Sized, P: Policy, C: Clock + Send + Sync> Keyed<K, P, C> {
    /// A claim of `cost` on one key's limit; see [`Combined`](crate::Combined) for an example.
    #[inline]
    pub fn claim<Q: Hash + ?Sized>(&self, key: &Q, cost: u64) -> Claim<'_>
    where
        K: Borrow<Q>,
    {
        Claim { limiter: self, key: self.hash(key), cost: Tokens(cost) }
    }
}
