//! Any limiter behind one interface. Waiting, combining, the adapters and the layer use only this.

use super::Engine;
use crate::algorithm::{Ahead, ReserveRequest};
use crate::clock::{Clock, SharedReading};
use crate::metrics::Metrics;
use crate::outcome::{Denied, Outcome};
use crate::policy::AnyPolicy;
use crate::state::Holder;
use crate::state::RawReservation;
use crate::units::{KeyHash, PolicyVersion, Timestamp, Tokens};
use crate::wait::queue::Queue;
use crate::wait::queues::WaitQueues;

/// A limiter of any policy, clock and key type. Each method forwards to the [`Engine`] method of
/// that name.
pub(crate) trait DynLimiter: Send + Sync {
    fn now(&self) -> Timestamp;
    fn clock(&self) -> &dyn Clock;
    fn queues(&self) -> &WaitQueues;
    fn metrics(&self) -> &Metrics;
    fn policy(&self) -> AnyPolicy;
    /// See [`Holder::changes`].
    #[cfg(feature = "tower")]
    fn changes(&self) -> u64;
    #[cfg(feature = "tower")]
    fn try_acquire(&self, key: KeyHash, cost: Tokens) -> Outcome;
    fn peek(&self, key: KeyHash, cost: Tokens) -> Outcome;
    fn fits(&self, key: KeyHash, cost: Tokens, reading: &mut SharedReading) -> bool;
    #[cfg(feature = "tower")]
    fn charge(&self, key: KeyHash, cost: Tokens);
    /// Whether [`Engine::try_grant_now`] grants.
    fn try_spend_now(&self, key: KeyHash, cost: Tokens) -> bool;
    /// The fast path of a throttled write: `reserve_now`, unless the key has waiters or the limit
    /// never refills. One method, so that it takes one dynamic call.
    fn try_reserve_write(&self, key: KeyHash, cost: Tokens) -> Option<RawReservation>;
    fn estimate_wait(&self, key: KeyHash, cost: Tokens, ahead: Ahead) -> Denied;
    fn reserve(&self, key: KeyHash, request: ReserveRequest) -> Result<RawReservation, Denied>;
    fn reserve_now(
        &self,
        key: KeyHash,
        cost: Tokens,
        may_shape: bool,
        reading: &mut SharedReading,
    ) -> Option<RawReservation>;
    fn reserve_locked(
        &self,
        key: KeyHash,
        queue: &mut Queue,
        request: ReserveRequest,
    ) -> Result<RawReservation, Denied>;
    fn backlog(&self, key: KeyHash, cost: Tokens) -> (Timestamp, PolicyVersion);
    fn undo(&self, key: KeyHash, reservation: &RawReservation, amount: Tokens) -> Tokens;
}

/// A public limiter type. A blanket implementation makes it a [`DynLimiter`].
pub(crate) trait HasEngine: Send + Sync {
    type Holder: Holder;
    type Clock: Clock;

    fn engine(&self) -> &Engine<Self::Holder, Self::Clock>;

    /// Spends `cost` if it fits. Only a limiter with a faster way than its engine's overrides this.
    #[cfg(feature = "tower")]
    fn decide(&self, key: KeyHash, cost: Tokens) -> Outcome {
        self.engine().try_acquire(key, cost, None)
    }

    /// Overridden by a limiter whose engine does not see all of its spending. It must not reserve
    /// ahead, since the key's queue is not notified.
    fn reserve_override(&self, _cost: Tokens) -> Option<Result<RawReservation, Denied>> {
        None
    }
}

impl<L: HasEngine> DynLimiter for L {
    fn now(&self) -> Timestamp {
        self.engine().now()
    }

    fn clock(&self) -> &dyn Clock {
        &self.engine().clock
    }

    #[inline(always)]
    fn queues(&self) -> &WaitQueues {
        &self.engine().queues
    }

    #[inline(always)]
    fn metrics(&self) -> &Metrics {
        &self.engine().metrics
    }

    fn policy(&self) -> AnyPolicy {
        self.engine().policy()
    }

    #[cfg(feature = "tower")]
    fn changes(&self) -> u64 {
        self.engine().holder.changes()
    }

    #[cfg(feature = "tower")]
    fn try_acquire(&self, key: KeyHash, cost: Tokens) -> Outcome {
        self.decide(key, cost)
    }

    fn peek(&self, key: KeyHash, cost: Tokens) -> Outcome {
        self.engine().peek(key, cost)
    }

    #[inline(always)]
    fn fits(&self, key: KeyHash, cost: Tokens, reading: &mut SharedReading) -> bool {
        self.engine().fits(key, cost, reading)
    }

    #[inline(always)]
    fn reserve_now(
        &self,
        key: KeyHash,
        cost: Tokens,
        may_shape: bool,
        reading: &mut SharedReading,
    ) -> Option<RawReservation> {
        match self.reserve_override(cost) {
            Some(reserved) => reserved.ok(),
            None => self.engine().reserve_now(key, cost, may_shape, reading),
        }
    }

    #[cfg(feature = "tower")]
    fn charge(&self, key: KeyHash, cost: Tokens) {
        self.engine().charge(key, cost);
    }

    fn try_spend_now(&self, key: KeyHash, cost: Tokens) -> bool {
        self.engine().try_grant_now(key, cost).is_some()
    }

    fn try_reserve_write(&self, key: KeyHash, cost: Tokens) -> Option<RawReservation> {
        if self.queues().has_waiters(key) || self.policy().rate().amount() == 0 {
            return None;
        }
        let reservation = self.reserve_now(key, cost, true, &mut SharedReading::default())?;
        self.metrics().decided(true);
        Some(reservation)
    }

    fn estimate_wait(&self, key: KeyHash, cost: Tokens, ahead: Ahead) -> Denied {
        self.engine().estimate_wait(key, cost, ahead)
    }

    fn reserve(&self, key: KeyHash, request: ReserveRequest) -> Result<RawReservation, Denied> {
        self.reserve_override(request.cost).unwrap_or_else(|| self.engine().reserve(key, request))
    }

    fn reserve_locked(
        &self,
        key: KeyHash,
        queue: &mut Queue,
        request: ReserveRequest,
    ) -> Result<RawReservation, Denied> {
        self.reserve_override(request.cost)
            .unwrap_or_else(|| self.engine().reserve_locked(key, queue, request))
    }

    fn backlog(&self, key: KeyHash, cost: Tokens) -> (Timestamp, PolicyVersion) {
        self.engine().backlog(key, cost)
    }

    fn undo(&self, key: KeyHash, reservation: &RawReservation, amount: Tokens) -> Tokens {
        self.engine().undo(key, reservation, amount)
    }
}
