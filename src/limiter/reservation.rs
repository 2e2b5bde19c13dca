//! Tokens reserved ahead, for callers that do their own scheduling.

use std::borrow::Borrow;
use std::hash::Hash;
use std::time::Duration;

use crate::algorithm::ReserveMode;
use crate::clock::Clock;
use crate::limiter::{Claim, Keyed, Limiter};
use crate::outcome::Denied;
use crate::state::Policy;
use crate::state::RawReservation;
use crate::units::Nanos;

/// Tokens that are spent, and may be used after a delay. Dropping this keeps them spent.
///
#[doc = example!(
    "limiter.try_acquire(10)?;",
    "let reservation = limiter.reserve(5, Duration::from_secs(1))?;",
    "assert_eq!(reservation.delay(), Duration::from_millis(500));",
    "reservation.cancel();",
    "assert_eq!(limiter.reserve(1, Duration::MAX)?.delay(), Duration::from_millis(100));"
)]
#[derive(Debug)]
pub struct Reservation<'a> {
    claim: Claim<'a>,
    reservation: RawReservation,
}

impl<'a> Reservation<'a> {
    fn new(claim: Claim<'a>, max_wait: Duration) -> Result<Self, Denied> {
        let metrics = claim.limiter.metrics();
        let reservation = claim
            .reserve(max_wait.into(), ReserveMode::Shaped { lead: Nanos::ZERO })
            .map_err(Denied::timed_out)
            .inspect_err(|_| metrics.decided(false))?;
        metrics.waited(reservation.wait);
        Ok(Self { claim, reservation })
    }

    /// How long to wait before using the tokens, counted from when they were reserved.
    pub fn delay(&self) -> Duration {
        Duration::from_nanos(self.reservation.wait.0)
    }

    /// Refunds the tokens, unless that could exceed the limit: later reservations keep their times,
    /// so cancel the latest first. One made under an earlier policy stays spent.
    pub fn cancel(self) {
        let Claim { limiter, key, cost } = self.claim;
        if limiter.backlog(key, cost).1 == self.reservation.version {
            self.claim.undo(&self.reservation);
        }
    }
}

impl<P: Policy, C: Clock + Send + Sync> Limiter<P, C> {
    /// Spends `cost` now for use within `max_wait`, without sleeping; see [`Reservation`] for an
    /// example. Only buckets reserve ahead: a window grants what fits now, with no delay.
    pub fn reserve(&self, cost: u64, max_wait: Duration) -> Result<Reservation<'_>, Denied> {
        Reservation::new(self.claim(cost), max_wait)
    }
}

impl<K: ?Sized, P: Policy, C: Clock + Send + Sync> Keyed<K, P, C> {
    /// See [`Limiter::reserve`].
    ///
    #[doc = example!(keyed "assert!(users.reserve(\"alice\", 10, Duration::ZERO)?.delay().is_zero());")]
    pub fn reserve<Q: Hash + ?Sized>(
        &self,
        key: &Q,
        cost: u64,
        max_wait: Duration,
    ) -> Result<Reservation<'_>, Denied>
    where
        K: Borrow<Q>,
    {
        Reservation::new(self.claim(key, cost), max_wait)
    }
}
