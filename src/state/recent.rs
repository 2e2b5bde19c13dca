//! A thread-local cache of the stores of unkeyed limiters.
//!
//! Loading the current store of a changeable limiter takes two locked instructions, which cost as
//! much as the decision. A thread that caches its own reference needs neither. Tables are not
//! cached, since an idle thread would keep one alive long after it had been replaced.

use std::any::Any;
use std::cell::Cell;
use std::sync::Arc;

use super::Single;
use crate::algorithm::{AnyRule, Bucket, Fixed, Sliding};
use crate::sync::{Counter, Ordering};

/// For each type of rule.
const ENTRIES: usize = 16;

/// An entry is replaced once per this many misses, so that limiters that share it do not thrash.
const MISSES_PER_REFILL: u8 = 64;

struct Entries<S> {
    /// Each is taken out during a call, so a reentrant call from the limiter's clock is a cache
    /// miss.
    stores: [Cell<Option<Arc<S>>>; ENTRIES],
    misses: [Cell<u8>; ENTRIES],
}

impl<S> Entries<S> {
    const fn new() -> Self {
        Self {
            stores: [const { Cell::new(None) }; ENTRIES],
            misses: [const { Cell::new(0) }; ENTRIES],
        }
    }
}

struct ByType(
    Entries<Single<Bucket>>,
    Entries<Single<Fixed>>,
    Entries<Single<Sliding>>,
    Entries<Single<AnyRule>>,
);

impl ByType {
    const fn new() -> Self {
        Self(Entries::new(), Entries::new(), Entries::new(), Entries::new())
    }

    /// Resolved at compile time, so nothing is searched at run time.
    #[inline(always)]
    fn get_entries<S: 'static>(&self) -> Option<&Entries<S>> {
        let cast = <dyn Any>::downcast_ref;
        cast(&self.0).or(cast(&self.1)).or(cast(&self.2)).or(cast(&self.3))
    }
}

#[cfg(not(all(test, feature = "loom")))]
thread_local!(static RECENT: ByType = const { ByType::new() });
#[cfg(all(test, feature = "loom"))]
loom::thread_local!(static RECENT: ByType = ByType::new());

/// No other store can get this address while a reference to this one is held.
#[inline(always)]
pub(super) fn address_of<S>(store: &Arc<S>) -> u64 {
    Arc::as_ptr(store).addr() as u64
}

/// `None` once the thread's locals are gone. `visit` must be short, or this is not inlined.
#[inline(always)]
fn with_entries<S: 'static, T>(visit: impl FnOnce(&Entries<S>) -> T) -> Option<T> {
    RECENT.try_with(|by_type| by_type.get_entries().map(visit)).ok()?
}

/// Which entry one limiter uses, on every thread.
#[derive(Clone, Copy)]
pub(super) struct Recent(usize);

impl Recent {
    pub fn new() -> Self {
        static LIMITERS: Counter = Counter::new(0);
        // Relaxed: it only spreads limiters over the entries.
        Self(LIMITERS.fetch_add(1, Ordering::Relaxed) as usize)
    }

    /// Runs `visit` on the store at `address`, if this thread holds it.
    #[inline(always)]
    pub fn with<S: 'static, T>(
        self,
        address: u64,
        visit: impl FnOnce(&S) -> Option<T>,
    ) -> Option<T> {
        let index = self.0 % ENTRIES;
        let store = with_entries(|entries| entries.stores[index].take())??;
        let visited = if address_of(&store) == address { visit(&store) } else { None };
        // Borrowed, since a closure that had to drop it would not be inlined.
        let mut store = Some(store);
        with_entries(|entries| store = entries.stores[index].replace(store.take()));
        visited
    }

    /// Records a cache miss for `store`, and periodically inserts it.
    #[inline(always)]
    pub fn missed<S: 'static>(self, store: &Arc<S>) {
        let index = self.0 % ENTRIES;
        let count = |Entries { misses, .. }: &Entries<S>| {
            misses[index].replace((misses[index].get() + 1) % MISSES_PER_REFILL)
        };
        if with_entries(count) == Some(0) {
            with_entries(|entries| entries.stores[index].replace(Some(Arc::clone(store))));
        }
    }
}
