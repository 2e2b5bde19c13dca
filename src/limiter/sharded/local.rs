//! Each thread's leases.

use std::cell::{Cell, RefCell};
use std::sync::Weak;

use super::pool::{Lease, Pool};
use crate::clock::Clock;
use crate::units::{Nanos, Tokens};

/// The maximum number of limiters on which a thread holds leases. Calls on any others go to the
/// shared bucket.
const MAX_ENTRIES: usize = 64;

/// A [`Lease`] field by field, since most calls write only `left`.
pub(super) struct LeaseEntry {
    /// The id of the limiter that the lease is on; 0 for none.
    pub owner: Cell<u64>,
    pub left: Cell<Tokens>,
    remaining: Cell<Tokens>,
    full_after: Cell<Nanos>,
    has_slot: Cell<bool>,
}

pub(super) trait LeasePool {
    fn release_lease(&self, lease: Lease);
}

impl<C: Clock> LeasePool for Pool<C> {
    fn release_lease(&self, mut lease: Lease) {
        self.release_slot(&mut lease);
    }
}

/// Returns the thread's leases when it ends.
struct LeasePools([Option<Weak<dyn LeasePool>>; MAX_ENTRIES]);

thread_local! {
    // Separate from `POOLS` so that it has no destructor, and so needs no check on each access.
    static ENTRIES: [LeaseEntry; MAX_ENTRIES] = const { [const { LeaseEntry::vacant() }; MAX_ENTRIES] };
    static POOLS: RefCell<LeasePools> = const { RefCell::new(LeasePools([const { None }; MAX_ENTRIES])) };
}

impl Drop for LeasePools {
    fn drop(&mut self) {
        for (index, pool) in self.0.iter().enumerate() {
            let lease = with_entry(index as u64, LeaseEntry::vacate);
            if let Some(pool) = pool.as_ref().and_then(Weak::upgrade) {
                pool.release_lease(lease);
            }
        }
    }
}

impl LeaseEntry {
    const fn vacant() -> Self {
        Self {
            owner: Cell::new(0),
            left: Cell::new(Tokens::ZERO),
            remaining: Cell::new(Tokens::ZERO),
            full_after: Cell::new(Nanos::ZERO),
            has_slot: Cell::new(false),
        }
    }

    #[inline(always)]
    pub fn lease(&self) -> Lease {
        Lease {
            left: self.left.get(),
            remaining: self.remaining.get(),
            full_after: self.full_after.get(),
            has_slot: self.has_slot.get(),
        }
    }

    #[inline(always)]
    pub fn set_lease(&self, lease: Lease) {
        self.left.set(lease.left);
        self.remaining.set(lease.remaining);
        self.full_after.set(lease.full_after);
        self.has_slot.set(lease.has_slot);
    }

    fn vacate(&self) -> Lease {
        let lease = self.lease();
        self.owner.set(0);
        self.set_lease(Lease::default());
        lease
    }
}

#[inline(always)]
pub(super) fn with_entry<T>(id: u64, f: impl FnOnce(&LeaseEntry) -> T) -> T {
    ENTRIES.with(
        #[inline(always)]
        |entries| f(&entries[id as usize % MAX_ENTRIES]),
    )
}

/// Assigns limiter `id` its entry, unless a live limiter owns that or the thread is exiting.
pub(super) fn claim_entry(id: u64, pool: impl FnOnce() -> Weak<dyn LeasePool>) -> bool {
    let is_claimed = POOLS.try_with(|pools| {
        let entry = &mut pools.borrow_mut().0[id as usize % MAX_ENTRIES];
        let is_free = entry.as_ref().is_none_or(|other| other.strong_count() == 0);
        if is_free {
            *entry = Some(pool());
            with_entry(id, |entry| {
                entry.vacate();
                entry.owner.set(id);
            });
        }
        is_free
    });
    is_claimed == Ok(true)
}
