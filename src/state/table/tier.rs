//! One array of slots. A table has a small one for its first keys, and larger ones behind it.

use super::geometry::{GROUP, GROUP_WORDS, Geometry};
use super::group::Group;
use super::spills::Spills;
use crate::sync::{AtomicU64, Ordering, zeroed};
use crate::units::KeyHash;

const PAGE_WORDS: usize = 512;
const LINE_WORDS: usize = GROUP;

/// A tier of up to this many bytes is not worth prefetching.
const MAX_CACHED_BYTES: usize = 256 << 10;

pub(super) struct Tier {
    /// The groups, from `first_group` on, where they are aligned to cache lines.
    words: Box<[AtomicU64]>,
    first_group: u8,
    /// From `first_ring` on, a ring for each slot, and then an empty one for keys without a slot.
    rings: Box<[AtomicU64]>,
    first_ring: u8,
    /// Its index among the table's tiers.
    pub index: u8,
    pub spills: Spills,
    pub geometry: Geometry,
}

/// The index of the first word that is aligned to `alignment` words.
fn find_aligned(words: &[AtomicU64], alignment: usize) -> u8 {
    (words.as_ptr().addr().wrapping_neg() / size_of::<u64>() % alignment) as u8
}

impl Tier {
    /// `None` if the allocation fails. Only the first tier takes its page faults now.
    pub fn allocate(index: usize, geometry: Geometry, ring_len: usize) -> Option<Self> {
        let words = zeroed(geometry.groups.checked_add(1)?.checked_mul(GROUP_WORDS)?)?;
        let padding = if ring_len == 0 { 0 } else { LINE_WORDS };
        let rings =
            zeroed((geometry.slot_count() + 1).checked_mul(ring_len)?.checked_add(padding)?)?;
        if index == 0 {
            for word in words.iter().step_by(PAGE_WORDS).skip(1) {
                // Relaxed: no other thread has the tier yet.
                word.store(0, Ordering::Relaxed);
            }
        }
        Some(Self {
            first_group: find_aligned(&words, GROUP_WORDS),
            words,
            first_ring: find_aligned(&rings, LINE_WORDS),
            rings,
            index: index as u8,
            spills: Spills::new(geometry.groups)?,
            geometry,
        })
    }

    #[inline(always)]
    pub fn group(&self, index: usize) -> Group<'_> {
        // The narrow types rule out an overflow, which leaves a single check of the bounds.
        let start = usize::from(self.first_group) + index as u32 as usize * GROUP_WORDS;
        let words = self.words[start..start + GROUP_WORDS].try_into().expect("the length is right");
        Group { tier: self, index, words }
    }

    #[inline(always)]
    pub fn home(&self, key: KeyHash) -> Group<'_> {
        self.group(self.geometry.home(key))
    }

    /// The key's groups, home first.
    #[inline(always)]
    pub fn candidates(&self, key: KeyHash) -> impl Iterator<Item = Group<'_>> {
        self.geometry.candidates(key).map(|index| self.group(index))
    }

    /// The key's groups other than its home. Their cache misses overlap.
    #[inline(always)]
    pub fn fetch_alternatives(&self, key: KeyHash) -> impl Iterator<Item = Group<'_>> {
        let groups = || self.geometry.alternatives(key).map(|index| self.group(index));
        groups().for_each(Group::prefetch);
        groups()
    }

    /// Whether `key` may be outside its home group.
    #[inline(always)]
    pub fn may_have_spilled(&self, key: KeyHash) -> bool {
        self.geometry.has_alternatives() && self.spills.may_include(self.geometry.home(key), key)
    }

    /// The ring of the slot at `index`, or at `slot_count` the empty one.
    #[inline(always)]
    pub fn ring(&self, index: usize, ring_len: usize) -> &[AtomicU64] {
        // `ring_len` is a constant zero for most rules, which removes the ring code.
        match ring_len {
            0 => &[],
            _ => &self.rings[usize::from(self.first_ring) + index * ring_len..][..ring_len],
        }
    }

    pub fn fits_in_cache(&self) -> bool {
        self.geometry.groups * GROUP * 2 * size_of::<u64>() <= MAX_CACHED_BYTES
    }
}
