//! A group of slots, and one slot.

use core::array;

use super::geometry::{GROUP, GROUP_WORDS};
use super::match_tag;
use super::tier::Tier;
use crate::state::cell::Cell;
use crate::sync::{AtomicU64, Ordering, fence, prefetch};
use crate::units::KeyHash;

#[derive(Clone, Copy)]
pub(super) struct Group<'a> {
    pub tier: &'a Tier,
    pub index: usize,
    /// The tags, then the heads.
    pub words: &'a [AtomicU64; GROUP_WORDS],
}

impl<'a> Group<'a> {
    #[inline(always)]
    pub fn head(self, position: usize) -> &'a AtomicU64 {
        &self.words[GROUP + position]
    }

    #[inline(always)]
    pub fn heads(self) -> [u64; GROUP] {
        // Relaxed, then one fence in place of each head's own acquire.
        let heads = array::from_fn(|position| self.head(position).load(Ordering::Relaxed));
        fence(Ordering::Acquire);
        heads
    }

    /// Starts to fetch both of the group's cache lines.
    #[inline(always)]
    pub fn prefetch(self) {
        prefetch(&self.words[0]);
        prefetch(self.head(0));
    }

    #[inline(always)]
    pub fn is_tagged(self, position: usize, key: KeyHash) -> bool {
        // Relaxed: `Table::validate_slot` orders what follows a match, and a search that must not miss
        // a tag comes after a SeqCst fence.
        self.words[position % GROUP].load(Ordering::Relaxed) == key.0
    }

    /// A bit for each slot whose tag is `key`.
    #[inline(always)]
    pub fn matches(self, key: KeyHash) -> u32 {
        let mut matches = 0;
        for position in (0..GROUP).rev() {
            matches = 2 * matches + u32::from(self.is_tagged(position, key));
        }
        matches
    }

    /// The position that is most likely to be `key`'s. It is much faster than `matches`.
    #[inline(always)]
    pub fn match_tag(self, key: KeyHash) -> Option<usize> {
        match_tag::position(self.words.first_chunk()?, key)
    }
}

/// Identifies a slot in a table, and the corresponding one in its successors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SlotIndex {
    pub(super) tier: u8,
    /// The index among the tier's slots.
    pub(super) slot: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Slot<'a> {
    pub index: SlotIndex,
    pub tier: &'a Tier,
    pub tag: &'a AtomicU64,
    pub cell: Cell<'a>,
}

impl Slot<'_> {
    /// The key of the head last read from this slot, unless that head is already out of date.
    #[inline(always)]
    pub fn key(&self) -> KeyHash {
        // Relaxed: a tag changes only under a claimed head, and the acquire of any later head
        // makes the change visible.
        KeyHash(self.tag.load(Ordering::Relaxed))
    }

    /// Whether the head last read from this slot is `key`'s, or else is already out of date.
    #[inline(always)]
    pub fn is_for(&self, key: KeyHash) -> bool {
        self.key() == key
    }
}
