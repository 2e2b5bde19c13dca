//! The atomic word that admits requests.
//!
//! ```text
//! [ min_priority: 2 | is_contended: 1 | limit: 24 | in_flight: 32 ]
//! ```
//!
//! Only the holder of the limiter's mutex writes the upper three fields. Every write is a
//! read-modify-write of this one word, so a release and a new waiter cannot miss each other: either
//! the release sees `is_contended` and dispatches, or the waiter sees the free slot.

use super::priority::Priority;
use crate::sync::{AtomicU64, Ordering};

const LIMIT_SHIFT: u32 = 32;
const CONTENDED_SHIFT: u32 = 56;
const PRIORITY_SHIFT: u32 = 57;
const IN_FLIGHT_MASK: u64 = (1 << LIMIT_SHIFT) - 1;
pub(super) const MAX_LIMIT: u64 = (1 << (CONTENDED_SHIFT - LIMIT_SHIFT)) - 1;

/// The fields that the holder of the mutex publishes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Admission {
    pub limit: u64,
    /// Whether requests compete for slots, so that admissions and releases must take the mutex.
    pub is_contended: bool,
    /// Requests below this priority are denied without taking the mutex.
    pub min_priority: Priority,
}

impl Admission {
    fn encode(self) -> u64 {
        debug_assert!(self.limit <= MAX_LIMIT);
        self.limit << LIMIT_SHIFT
            | u64::from(self.is_contended) << CONTENDED_SHIFT
            | (self.min_priority as u64) << PRIORITY_SHIFT
    }
}

/// One value of the word.
#[derive(Clone, Copy, Debug)]
pub(super) struct Snapshot(u64);

impl Snapshot {
    #[inline]
    pub fn in_flight(self) -> u64 {
        self.0 & IN_FLIGHT_MASK
    }

    #[inline]
    pub fn admission(self) -> Admission {
        Admission {
            limit: self.0 >> LIMIT_SHIFT & MAX_LIMIT,
            is_contended: self.0 >> CONTENDED_SHIFT & 1 != 0,
            min_priority: Priority::ALL[(self.0 >> PRIORITY_SHIFT & 3) as usize],
        }
    }

    #[inline]
    fn free_count(self) -> u64 {
        self.admission().limit.saturating_sub(self.in_flight())
    }
}

#[derive(Debug)]
pub(super) struct Slots(AtomicU64);

impl Slots {
    pub fn new(limit: u64) -> Self {
        let admission = Admission { limit, is_contended: false, min_priority: Priority::Low };
        Self(AtomicU64::new(admission.encode()))
    }

    #[inline]
    pub fn load(&self) -> Snapshot {
        // Relaxed: the value publishes no other memory.
        Snapshot(self.0.load(Ordering::Relaxed))
    }

    /// Takes a slot if one is free and no request competes for it.
    #[inline]
    pub fn take_uncontended(&self) -> Result<(), Snapshot> {
        self.take_if(|word| !word.admission().is_contended && word.free_count() > 0)
    }

    /// Takes a slot if more than `reserved` are free. The caller holds the mutex.
    pub fn take_above(&self, reserved: u64) -> bool {
        self.take_if(|word| word.free_count() > reserved).is_ok()
    }

    #[inline]
    fn take_if(&self, is_allowed: impl Fn(Snapshot) -> bool) -> Result<(), Snapshot> {
        let increment = |word| is_allowed(Snapshot(word)).then_some(word + 1);
        // Acquire, as for a lock: released work happens before this work. Relaxed on failure: a
        // waiter checks again once `is_contended` is set, and a release that it misses dispatches.
        self.0
            .try_update(Ordering::Acquire, Ordering::Relaxed, increment)
            .map(drop)
            .map_err(Snapshot)
    }

    /// Frees a slot, and returns whether the word was contended.
    #[inline]
    pub fn release(&self) -> bool {
        // Release: pairs with `take_if`.
        let previous = Snapshot(self.0.fetch_sub(1, Ordering::Release));
        debug_assert!(previous.in_flight() > 0, "a guard releases only the slot that it took");
        previous.admission().is_contended
    }

    /// Replaces the fields other than `in_flight`. The caller holds the mutex.
    pub fn publish(&self, admission: Admission) {
        let replace = |word| {
            (Snapshot(word).admission() != admission)
                .then(|| word & IN_FLIGHT_MASK | admission.encode())
        };
        // Relaxed: the mutex orders these fields' writers, and a read-modify-write continues the
        // release sequences of `release`. `Err` means that the fields already have these values.
        let _ = self.0.try_update(Ordering::Relaxed, Ordering::Relaxed, replace);
    }
}
