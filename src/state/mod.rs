//! Stores: where cells live, and which cell a key gets.

mod backoff;
mod cell;
#[cfg(feature = "std")]
mod changing;
mod compile;
#[cfg(feature = "std")]
mod early_refills;
#[cfg(feature = "std")]
mod migration;
#[cfg(feature = "std")]
mod recent;
mod refund;
#[cfg(feature = "std")]
mod reservation;
mod single;
#[cfg(feature = "std")]
mod table;
#[cfg(feature = "std")]
mod transaction;
#[cfg(feature = "std")]
mod versions;

#[cfg(feature = "std")]
pub(crate) use changing::Changing;
#[cfg(all(test, feature = "loom"))]
pub(crate) use compile::Compile;
pub use compile::Policy;
pub(crate) use refund::{clear_future_state, refund_step};
pub(crate) use single::Single;
#[cfg(feature = "std")]
pub use table::{Occupancy, WhenFull};
#[cfg(feature = "std")]
pub(crate) use {
    cell::{Cell, MOVED},
    early_refills::EarlyRefills,
    migration::{Destination, copy_usage},
    refund::Expiry,
    reservation::RawReservation,
    table::{Entry, EvictionPriority, Lookup, Owner, SlotRule, Table},
    transaction::charge_all,
    versions::Versions,
};

use crate::algorithm::{Rule, State, Step};
use crate::clock::Clock;
use crate::outcome::Denied;
use crate::policy::AnyPolicy;
#[cfg(feature = "std")]
use crate::units::PolicyVersion;
use crate::units::{KeyHash, Timestamp, Tokens};

/// The policy that a store enforces.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ActivePolicy<R> {
    pub(crate) rule: R,
    pub(crate) policy: AnyPolicy,
    #[cfg(feature = "std")]
    pub(crate) version: PolicyVersion,
    /// When this policy came into force.
    pub(crate) since: Timestamp,
}

/// One call on a store: whose it is, and when it is made.
pub(crate) struct Call<'a, S, C> {
    #[cfg_attr(not(feature = "std"), allow(dead_code))]
    pub key: KeyHash,
    pub clock: &'a C,
    /// An earlier reading of the clock, to use in place of new ones.
    pub at: Option<Timestamp>,
    /// The store that sent the key here, which may still be migrating others.
    #[cfg_attr(not(feature = "std"), allow(dead_code))]
    pub predecessor: Option<&'a S>,
}

impl<S, C: Clock> Call<'_, S, C> {
    #[inline(always)]
    pub fn now(&self) -> Timestamp {
        match self.at {
            Some(at) => at,
            None => self.clock.now(),
        }
    }
}

/// What an operation returns. A full table has to construct one, since the operation's step never runs.
pub(crate) trait Refusable {
    #[cfg_attr(not(feature = "std"), allow(dead_code))]
    fn refused(denied: Denied) -> Self;
}

impl<T> Refusable for Result<T, Denied> {
    fn refused(denied: Denied) -> Self {
        Err(denied)
    }
}

impl<T> Refusable for Option<T> {
    fn refused(_: Denied) -> Self {
        None
    }
}

impl Refusable for Tokens {
    fn refused(_: Denied) -> Self {
        Self::ZERO
    }
}

impl Refusable for () {
    fn refused(_: Denied) {}
}

/// Cells under one policy. `None` from `read` or `update` means that the key has moved to a
/// successor.
pub(crate) trait Store: Sized + Send + Sync + 'static {
    type Rule: Rule;

    /// Whether it is small enough for idle threads to keep after it has been replaced.
    #[cfg(feature = "std")]
    const IS_SMALL: bool;

    fn active(&self) -> &ActivePolicy<Self::Rule>;

    /// Reads a key's state, with loads only and no retry.
    fn read<T>(
        &self,
        call: Call<Self, impl Clock>,
        read: impl FnOnce(State, Timestamp) -> T,
    ) -> Option<T>;

    /// The denial that the key would get from a full table if it tried to spend. Only loads.
    #[inline(always)]
    fn check_capacity(&self, _key: KeyHash, _clock: &impl Clock) -> Option<Denied> {
        None
    }

    /// Applies a step to a key's state.
    fn update<T: Refusable>(
        &self,
        call: Call<Self, impl Clock>,
        step: impl FnMut(State, Timestamp) -> Step<T>,
    ) -> Option<T>;

    /// The first attempt of `update`, which is all that most calls need. `None` has written no result.
    #[cfg(feature = "std")]
    fn update_once<T>(
        &self,
        call: Call<Self, impl Clock>,
        step: impl FnMut(State, Timestamp) -> Step<T>,
    ) -> Option<T>;

    /// An unused store of the same size under another policy.
    #[cfg(feature = "std")]
    fn successor(
        &self,
        active: ActivePolicy<Self::Rule>,
    ) -> Result<Self, crate::error::ConfigError>;

    /// Moves all usage to the successor, while other threads go on deciding.
    #[cfg(feature = "std")]
    fn migrate(&self, successor: &Self, clock: &impl Clock);
}

/// Keeps the store that is in force.
pub(crate) trait Holder: Send + Sync + 'static {
    type Store: Store;

    fn new(store: Self::Store, epoch: crate::algorithm::Epoch) -> Self;

    /// Tries `attempt` on the store, and on its successors until one still has the key. The second
    /// argument is the store that was tried just before.
    fn with<T>(&self, attempt: impl FnMut(&Self::Store, Option<&Self::Store>) -> Option<T>) -> T;

    /// How often the policy has changed. It is cheaper to read than the policy, and any policy read
    /// afterwards is at least that new.
    #[cfg(feature = "tower")]
    fn changes(&self) -> u64 {
        0
    }
}

/// The holder of a policy that never changes.
#[derive(Debug)]
pub(crate) struct Constant<S>(S);

impl<S: Store> Holder for Constant<S> {
    type Store = S;

    fn new(store: S, _: crate::algorithm::Epoch) -> Self {
        Self(store)
    }

    #[inline(always)]
    fn with<T>(&self, mut attempt: impl FnMut(&S, Option<&S>) -> Option<T>) -> T {
        attempt(&self.0, None).expect("only a changeable policy migrates its keys")
    }
}
