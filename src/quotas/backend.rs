//! The interface between [`Quotas`](super::Quotas) and the store that holds its usage.

use std::any::Any;
use std::pin::Pin;

use super::cost::Costs;
use super::memory::Operation;
use super::{Outage, Permit, Usage};
use crate::error::ConfigError;
use crate::outcome::{Denied, Outcome};
use crate::policy::Plan;
use crate::units::{KeyHash, Nanos};

/// A user's key, and its hash in this process.
#[derive(Clone, Copy)]
pub(crate) struct QuotaKey<'a> {
    pub hash: KeyHash,
    #[cfg_attr(not(feature = "redis"), allow(dead_code))]
    pub bytes: &'a [u8],
}

/// A result that may take a round trip. One that takes none is not allocated.
pub(crate) enum Response<'a, T> {
    Ready(T),
    #[cfg_attr(not(feature = "redis"), allow(dead_code))]
    Pending(Pin<Box<dyn Future<Output = T> + Send + 'a>>),
}

impl<T> Response<'_, T> {
    pub async fn receive(self) -> T {
        match self {
            Self::Ready(result) => result,
            Self::Pending(future) => future.await,
        }
    }
}

/// A store of usage, blocks and plans. Metrics, waiting and key hashing are the caller's.
pub(crate) trait Backend: Any + Send + Sync {
    /// As `acquire` with [`Operation::Take`], or `None` if that takes a round trip.
    fn try_acquire_now(&self, key: QuotaKey, costs: Costs) -> Option<Result<Permit, Denied>>;

    /// Admits the request or denies it. `operation` is not [`Operation::Peek`].
    fn acquire<'a>(
        &'a self,
        key: QuotaKey<'a>,
        costs: Costs<'a>,
        operation: Operation,
    ) -> Response<'a, Result<Permit, Denied>>;

    fn peek<'a>(&'a self, key: QuotaKey<'a>, costs: Costs<'a>) -> Response<'a, Outcome>;

    fn usage<'a>(&'a self, key: QuotaKey<'a>) -> Response<'a, Usage>;

    fn reset<'a>(&'a self, key: QuotaKey<'a>) -> Response<'a, Result<(), Outage>>;

    fn block<'a>(&'a self, key: QuotaKey<'a>, duration: Nanos) -> Response<'a, Result<(), Outage>>;

    /// Starts the plan's ban if `denied`, the final denial of a waiter, violates its limit. Returns
    /// the denial as it then stands.
    fn apply_ban<'a>(&'a self, key: QuotaKey<'a>, denied: Denied) -> Response<'a, Denied>;

    /// `None` puts the key on the default plan.
    fn set_plan(&self, key: QuotaKey, plan: Option<&Plan>) -> Result<(), ConfigError>;

    fn set_default_plan(&self, plan: &Plan) -> Result<(), ConfigError>;

    /// Sets the name under which the back end reports its own metrics.
    fn set_name(&self, _name: &str) {}

    /// Updates this process's memory, from which a caller who is about to queue estimates its wait.
    /// `denied` is how that caller was just denied, if it has tried. It is returned if it is more
    /// accurate than that estimate.
    fn prepare_wait<'a>(
        &'a self,
        _key: QuotaKey<'a>,
        _denied: Option<Denied>,
    ) -> Response<'a, Option<Denied>> {
        Response::Ready(None)
    }

    /// The maximum pause after `denied`, for a back end whose changes do not wake waiters.
    fn max_pause(&self, _denied: Denied) -> Nanos {
        Nanos::NEVER
    }
}
