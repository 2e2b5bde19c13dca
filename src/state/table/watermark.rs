//! Keeps an evicted key from earning the same refill twice.
//!
//! A recovered key can be evicted. If it returned with a clock reading from before the eviction, it
//! would start full at that earlier time and refill all over again. The table cannot tell it from a
//! new key, so every new key starts no earlier than the last time that one was evicted.

use core::hint::cold_path;

use crossbeam_utils::CachePadded;

use crate::algorithm::MAX_STEP_BACK;
use crate::clock::Clock;
use crate::sync::{AtomicU64, Ordering, fence};
use crate::units::Timestamp;

/// A time by which every evicted key had recovered, of those that had no usage left.
pub(crate) struct EvictionWatermark(CachePadded<AtomicU64>);

impl EvictionWatermark {
    pub fn new() -> Self {
        Self(CachePadded::new(AtomicU64::new(0)))
    }

    #[inline(always)]
    pub fn get(&self) -> Timestamp {
        // Relaxed: `start_time` orders the one read that has to be up to date.
        Timestamp(self.0.load(Ordering::Relaxed))
    }

    /// Called before the write that evicts a key, which publishes this.
    pub fn raise(&self, to: Timestamp) {
        self.0.fetch_max(to.0, Ordering::Relaxed);
    }

    /// When a key starts that a search has just missed, and whose caller has read `now`.
    #[inline(always)]
    pub fn start_time(&self, now: Timestamp, clock: &impl Clock) -> Timestamp {
        // Acquire: a search that saw a new tag in the key's old slot, or its spill count fall, then
        // also sees the raised watermark.
        fence(Ordering::Acquire);
        let watermark = self.get();
        if now >= watermark {
            return now;
        }
        cold_path();
        // Only a new reading tells a stale one from a clock that has been corrected.
        let latest = clock.now().max(now);
        if watermark.since(latest) <= MAX_STEP_BACK {
            return watermark;
        }
        // Relaxed: no key's safety rests on the lower time. A racing write may win.
        let _ =
            self.0.compare_exchange(watermark.0, latest.0, Ordering::Relaxed, Ordering::Relaxed);
        latest
    }
}
