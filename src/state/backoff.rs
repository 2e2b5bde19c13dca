//! Backoff after a failed CAS.
//!
//! Threads that do nothing but call one limiter are twice as fast if they take turns with its cache
//! line. With any work between calls a pause only wastes time. So a thread pauses only if it wrote
//! the same word within `RECENT_WRITE_NANOS`. Without `std` it never does.

use crate::sync::AtomicU64;
use crate::units::Timestamp;

#[cfg(all(feature = "std", not(all(test, feature = "loom"))))]
thread_local! {
    /// The word that this thread last wrote, and when.
    static LAST: core::cell::Cell<(usize, Timestamp)> = const { core::cell::Cell::new((0, Timestamp(0))) };
}

// What one schedule leaves in std's thread-local would change the next one's steps.
#[cfg(all(test, feature = "loom"))]
loom::thread_local!(static LAST: core::cell::Cell<(usize, Timestamp)> = core::cell::Cell::default());

#[inline(always)]
#[cfg_attr(not(feature = "std"), allow(unused_variables))]
pub(crate) fn record_write(word: &AtomicU64, now: Timestamp) {
    // Not `LAST.set`, which the compiler does not always inline.
    #[cfg(feature = "std")]
    LAST.with(|last| last.set((core::ptr::from_ref(word).addr(), now)));
}

/// Called after each failed CAS. Returns whether it paused.
#[cold]
#[cfg_attr(not(feature = "std"), allow(unused_variables))]
pub(crate) fn back_off(word: &AtomicU64, now: Timestamp) -> bool {
    #[cfg(feature = "std")]
    {
        const RECENT_WRITE_NANOS: u64 = 40;
        /// About 2 µs on current x86 cores.
        const SPINS: u32 = 128;
        let (last_word, then) = LAST.with(core::cell::Cell::take);
        if last_word == core::ptr::from_ref(word).addr()
            && now.0.wrapping_sub(then.0) < RECENT_WRITE_NANOS
        {
            crate::sync::spin(SPINS);
            return true;
        }
    }
    false
}
