//! Work in flight, which ends when its guard is dropped.

use std::sync::Arc;
use std::{fmt, mem};

use super::counter::ConcurrencyCounter;
use crate::units::{KeyHash, Tokens};

/// Permits of an [`InFlight`](crate::InFlight) or [`KeyedInFlight`](crate::KeyedInFlight) limit.
/// Dropping the guard releases them.
///
/// ```
/// let uploads = tidegate::InFlight::new(1)?;
/// let guard = uploads.try_acquire(1)?.into_owned();
/// assert_eq!(uploads.available(), 0);
/// std::thread::spawn(move || drop(guard)).join().unwrap();
/// assert_eq!(uploads.available(), 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "the permits are released as soon as the guard is dropped"]
pub struct InFlightGuard<'a> {
    counter: &'a Arc<ConcurrencyCounter>,
    key: KeyHash,
    cost: Tokens,
}

/// A guard that borrows nothing, and so can move into a task; see [`InFlightGuard`] for an example.
#[must_use = "the permits are released as soon as the guard is dropped"]
pub struct OwnedInFlightGuard {
    counter: Arc<ConcurrencyCounter>,
    key: KeyHash,
    cost: Tokens,
}

impl<'a> InFlightGuard<'a> {
    /// `cost` must have been acquired already.
    #[inline(always)]
    pub(super) fn new(counter: &'a Arc<ConcurrencyCounter>, key: KeyHash, cost: Tokens) -> Self {
        Self { counter, key, cost }
    }

    /// The same permits, held without a borrow of the limiter.
    #[inline]
    pub fn into_owned(self) -> OwnedInFlightGuard {
        let Self { counter, key, cost } = self;
        mem::forget(self);
        OwnedInFlightGuard { counter: Arc::clone(counter), key, cost }
    }
}

macro_rules! impl_guard_traits {
    ($($guard:ty, $name:literal;)*) => {$(
        impl Drop for $guard {
            #[inline(always)]
            fn drop(&mut self) {
                self.counter.release(self.key, self.cost);
            }
        }

        impl fmt::Debug for $guard {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct($name).field("cost", &self.cost.0).finish_non_exhaustive()
            }
        }
    )*};
}

impl_guard_traits! {
    InFlightGuard<'_>, "InFlightGuard";
    OwnedInFlightGuard, "OwnedInFlightGuard";
}
