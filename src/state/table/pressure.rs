//! What a table does when it is full, and how often it has had to.

use crossbeam_utils::CachePadded;

use super::head::Arrival;
use crate::sync::{Counter, Ordering};

/// What a [`Keyed`](crate::Keyed) table does when a new key finds no free slot. That takes more
/// than `max_keys` live keys.
///
/// ```
/// use tidegate::{Keyed, Rate, Reason, TokenBucket, WhenFull};
///
/// let policy = TokenBucket::new(Rate::per_day(5));
/// let evicting = Keyed::<u64>::new(policy, 100)?;
/// evicting.try_acquire(&0, 5)?;
/// assert!((1..10_000).all(|key| evicting.try_acquire(&key, 1).is_ok()));
/// assert_eq!(evicting.available(&0), 0);
///
/// let refusing = Keyed::<u64>::new(policy, 100)?.when_full(WhenFull::Refuse);
/// let refusal = (0..10_000).find_map(|key| refusing.try_acquire(&key, 1).err());
/// assert_eq!(refusal.map(|denied| denied.reason()), Some(Reason::TableFull));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WhenFull {
    /// Evicts one of the keys in the new key's slots: the one that has
    /// used the smallest share of its limit, and the oldest among equals. Nobody is refused.
    #[default]
    Evict,
    /// Evicts nothing. The new key is refused until one of its slots is free, and a `charge` on it
    /// is counted as a refusal and has no other effect.
    Refuse,
}

/// Shared by a table and its successors. Relaxed throughout: the setting is made before the table
/// is shared, and the counts are statistics and break ties.
#[derive(Debug, Default)]
pub(crate) struct Pressure {
    refuses: Counter,
    evicted: CachePadded<Counter>,
    refused: CachePadded<Counter>,
}

impl Pressure {
    pub fn set_when_full(&self, when_full: WhenFull) {
        self.refuses.store((when_full == WhenFull::Refuse).into(), Ordering::Relaxed);
    }

    #[inline]
    pub fn refuses(&self) -> bool {
        self.refuses.load(Ordering::Relaxed) != 0
    }

    pub fn record_eviction(&self) {
        self.evicted.fetch_add(1, Ordering::Relaxed);
    }

    pub fn record_refusal(&self) {
        self.refused.fetch_add(1, Ordering::Relaxed);
    }

    #[inline]
    pub fn evicted(&self) -> u64 {
        self.evicted.load(Ordering::Relaxed)
    }

    pub fn refused(&self) -> u64 {
        self.refused.load(Ordering::Relaxed)
    }

    /// The current arrival time in a table of `slot_count` slots. It ticks 32 to 64 times while each is evicted once.
    #[inline]
    pub(super) fn arrival(&self, slot_count: usize) -> Arrival {
        Arrival((self.evicted() >> (slot_count / 32).max(1).ilog2()) as u8)
    }
}
