//! For each group, how many of its own keys have their tag in another group.
//!
//! A group has four counts, and two bits of a key's hash choose one. While a key's count is zero, a
//! search for it ends at its home group. Sixteen counts share a word.

use crate::sync::{AtomicU64, Ordering, prefetch, zeroed};
use crate::units::KeyHash;

/// Models use one count, so that they run alike under every hash seed.
const PER_GROUP: usize = if cfg!(all(test, feature = "loom")) { 1 } else { 4 };
const PER_WORD: usize = 16;
/// A count saturates at this value, and is never decremented again.
const SATURATED: u64 = 0xf;

pub(super) struct Spills(Box<[AtomicU64]>);

impl Spills {
    pub fn new(groups: usize) -> Option<Self> {
        zeroed((groups * PER_GROUP).div_ceil(PER_WORD)).map(Self)
    }

    /// The word that holds the count, and the count's shift in it.
    #[inline(always)]
    fn locate(&self, home: usize, key: KeyHash) -> (&AtomicU64, usize) {
        let index = home * PER_GROUP + (key.0 as usize).rem_euclid(PER_GROUP);
        (&self.0[index / PER_WORD], index % PER_WORD * SATURATED.count_ones() as usize)
    }

    /// Whether `key` may be outside its `home` group.
    #[inline(always)]
    pub fn may_include(&self, home: usize, key: KeyHash) -> bool {
        let (word, shift) = self.locate(home, key);
        // Relaxed: like a tag. A count rises before its slot is pending, and a search that must
        // not miss that slot comes after a SeqCst fence.
        (word.load(Ordering::Relaxed) >> shift) & SATURATED != 0
    }

    #[inline(always)]
    pub fn prefetch(&self, home: usize, key: KeyHash) {
        prefetch(self.locate(home, key).0);
    }

    pub fn adjust(&self, home: usize, key: KeyHash, delta: i64) {
        let (word, shift) = self.locate(home, key);
        let adjusted = |word: u64| {
            let count = (word >> shift) & SATURATED;
            debug_assert!(count > 0 || delta > 0, "a tag is counted before it can be replaced");
            (count != SATURATED).then(|| word.wrapping_add_signed(delta << shift))
        };
        // Release: whoever misses a key because its count fell also sees the eviction watermark.
        let _ = word.try_update(Ordering::Release, Ordering::Relaxed, adjusted);
    }
}
