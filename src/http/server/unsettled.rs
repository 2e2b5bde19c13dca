//! Counts each key's requests whose estimates are not settled yet.
//!
//! Such estimates may be refunded at any moment. A denial's wait assumes that they stay charged, so
//! it would make a client wait a whole period because of a few overlapping valid requests.

use std::sync::Arc;

use smallvec::SmallVec;

use super::admission::Stage;
use super::claims::{Claims, Levels};
use crate::limiter::in_flight::{InFlightGuard, KeyedInFlight, OwnedInFlightGuard};
use crate::outcome::{Denied, Reason};
use crate::units::Nanos;

/// Beyond so many keys with unsettled requests, a denial may report its full wait.
const MAX_KEYS: usize = 16_384;
const MAX_REQUESTS_PER_KEY: u64 = u32::MAX as u64;
/// The maximum wait that is reported while another request of the key is unsettled.
const MAX_WAIT: Nanos = Nanos(1_000_000_000);

/// A counter's key: whether the level is a `Quotas`, the level's identity, and a hash of its key.
type CounterKey = (bool, usize, u64);

pub(super) struct UnsettledRequests {
    counters: KeyedInFlight<CounterKey>,
    hasher: ahash::RandomState,
}

/// Counts one request until it is dropped.
pub(super) struct Registration {
    _guards: SmallVec<OwnedInFlightGuard, 1>,
}

impl UnsettledRequests {
    pub fn new() -> Self {
        let counters = KeyedInFlight::new(MAX_REQUESTS_PER_KEY, MAX_KEYS);
        let counters = counters.expect("the limit and `MAX_KEYS` are in range");
        Self { counters, hasher: ahash::RandomState::new() }
    }

    fn get_rate_key(levels: &Levels, claims: &Claims, index: usize) -> CounterKey {
        let limiter_address = Arc::as_ptr(&levels.rates[index].target.limiter).addr();
        (false, limiter_address, claims.rates.0[index].0.0)
    }

    fn get_quotas_key(&self, claims: &Claims, index: usize) -> CounterKey {
        (true, index, self.hasher.hash_one(&*claims.quotas[index].key_bytes))
    }

    /// Call it before acquiring, so that every request that sees the charge also sees the count.
    pub fn register(&self, levels: &Levels, claims: &Claims) -> Registration {
        let keys = (0..levels.rates.len())
            .map(|index| Self::get_rate_key(levels, claims, index))
            .chain((0..levels.quotas.len()).map(|index| self.get_quotas_key(claims, index)));
        let guards = keys.filter_map(|key| self.counters.try_acquire(&key, 1).ok());
        Registration { _guards: guards.map(InFlightGuard::into_owned).collect() }
    }

    /// Shortens the wait of `denied` if settling another request can refund its limit. The denied
    /// request's own [`Registration`] must have been dropped.
    pub fn shorten_wait(
        &self,
        levels: &Levels,
        claims: &Claims,
        (stage, denied): (Stage, &mut Denied),
    ) {
        let (key, is_settled) = match stage {
            Stage::Rates => (
                Self::get_rate_key(levels, claims, denied.index()),
                levels.is_settled(&levels.rates[denied.index()].extractors),
            ),
            Stage::Quotas(index) => {
                let level = &levels.quotas[index];
                let mut named_costs = level.target.named_costs.iter();
                let is_named = named_costs.any(|(name, _)| denied.limit_name() == Some(name));
                (
                    self.get_quotas_key(claims, index),
                    is_named || levels.is_settled(&level.extractors),
                )
            }
            Stage::InFlight(_) => return,
        };
        if is_settled
            && matches!(denied.reason, Reason::Exhausted | Reason::TimedOut)
            && self.counters.available(&key) < MAX_REQUESTS_PER_KEY
        {
            denied.wait = denied.wait.min(MAX_WAIT);
        }
    }
}
