//! A sliding window's closed segments.
//!
//! Each word is `[ tag | count | count | … ]`: a block of consecutive segments, and a tag that
//! identifies the last one recorded. Tags only increase, so a late write changes nothing, and a
//! recorded count only decreases.

use core::hint::cold_path;
use core::ops::{ControlFlow, Range};

use crate::sync::{AtomicU64, Ordering};

#[derive(Clone, Copy, Debug)]
pub(super) struct Ring {
    pub len: u64,
    /// A word holds `1 << block_bits` segments.
    block_bits: u32,
    count_bits: u32,
    tag_shift: u32,
    pub max_count: u64,
}

/// The location of a block of segments in the ring.
#[derive(Clone, Copy)]
struct BlockLocation {
    index: usize,
    /// The block's minimum word: its first segment's tag, and no counts.
    min_word: u64,
}

impl Ring {
    /// The densest ring for `segments` closed segments and the one being closed. Counts get the
    /// bits that the limit needs, and up to `spare_bits` more for charges past it.
    pub fn new(segments: u64, last_segment: u64, limit: u64, spare_bits: u32) -> Option<Self> {
        (0..=4u32).rev().find_map(|block_bits| {
            let per_word = 1 << block_bits;
            let len = segments.div_ceil(per_word) + 1;
            let last_tag = ((last_segment >> block_bits) / len + 1) << block_bits;
            let count_bits = ((u64::BITS - last_tag.bit_width()) >> block_bits)
                .min(limit.bit_width() + spare_bits);
            (count_bits >= limit.bit_width()).then(|| Self {
                len,
                block_bits,
                count_bits,
                tag_shift: count_bits << block_bits,
                max_count: (1 << count_bits) - 1,
            })
        })
    }

    #[inline]
    fn locate_block(&self, segment: u64) -> BlockLocation {
        let block = segment >> self.block_bits;
        let min_word = block / self.len * self.wrap_increment() + (1 << self.tag_shift);
        BlockLocation { index: (block % self.len) as usize, min_word }
    }

    /// The increase of a word per wrap-around of the ring.
    #[inline]
    fn wrap_increment(&self) -> u64 {
        1 << (self.tag_shift + self.block_bits)
    }

    #[inline]
    fn offset(&self, segment: u64) -> u32 {
        (segment & ((1 << self.block_bits) - 1)) as u32
    }

    /// Whether `word` belongs to the block at `location`.
    #[inline]
    fn is_in_block(&self, word: u64, location: BlockLocation) -> bool {
        word.wrapping_sub(location.min_word) < self.wrap_increment()
    }

    #[inline]
    fn count(&self, word: u64, segment: u64) -> u64 {
        (word >> (self.offset(segment) * self.count_bits)) & self.max_count
    }

    /// Visits the segments of `range` that have a count, oldest first.
    #[inline]
    pub fn visit<B>(
        &self,
        words: &[AtomicU64],
        range: Range<u64>,
        mut each: impl FnMut(u64, u64) -> ControlFlow<B>,
    ) -> ControlFlow<B> {
        if range.is_empty() {
            return ControlFlow::Continue(());
        }
        let (words, mut location) = (&words[..self.len as usize], self.locate_block(range.start));
        for block in range.start >> self.block_bits..((range.end - 1) >> self.block_bits) + 1 {
            if location.index >= words.len() {
                cold_path();
                location =
                    BlockLocation { index: 0, min_word: location.min_word + self.wrap_increment() };
            }
            // Acquire: a thread that sees a newer block also sees the head under which it was
            // recorded, and so can detect that its own head is stale.
            let word = words[location.index].load(Ordering::Acquire);
            if self.is_in_block(word, location) {
                let (start, end) = (block << self.block_bits, (block + 1) << self.block_bits);
                for segment in start.max(range.start)..end.min(range.end) {
                    match self.count(word, segment) {
                        0 => {}
                        count => each(segment, count)?,
                    }
                }
            }
            location.index += 1;
        }
        ControlFlow::Continue(())
    }

    #[inline]
    pub fn sum(&self, words: &[AtomicU64], range: Range<u64>) -> u64 {
        let mut sum = 0;
        let _ = self.visit::<()>(words, range, |_, count| {
            sum += count;
            ControlFlow::Continue(())
        });
        sum
    }

    /// Whether the ring has wrapped around and overwritten any of `range`.
    pub fn is_overwritten(&self, words: &[AtomicU64], mut range: Range<u64>) -> bool {
        range.any(|segment| {
            let location = self.locate_block(segment);
            // Relaxed: coherence alone makes this no older than the caller's earlier reads.
            let word = words[location.index].load(Ordering::Relaxed);
            word.saturating_sub(location.min_word) >= self.wrap_increment()
        })
    }

    /// Records a segment's count, unless that or a later segment is already recorded.
    #[inline]
    pub fn record(&self, words: &[AtomicU64], segment: u64, count: u64) {
        let (location, offset) = (self.locate_block(segment), self.offset(segment));
        let tagged = location.min_word + (u64::from(offset) << self.tag_shift);
        let entry = tagged | (count.min(self.max_count) << (offset * self.count_bits));
        update_word(&words[location.index], |word| {
            let earlier = if self.is_in_block(word, location) {
                word & ((1 << self.tag_shift) - 1)
            } else {
                0
            };
            (word < tagged).then_some(entry | earlier)
        });
    }

    /// Zeroes every count. The tags stay, so that late writes still change nothing.
    pub fn clear(&self, words: &[AtomicU64]) {
        let counts = (1 << self.tag_shift) - 1;
        for word in &words[..self.len as usize] {
            update_word(word, |word| (word & counts != 0).then_some(word & !counts));
        }
    }

    /// Removes up to `amount` from the counts of `segments`, in order, and returns the amount
    /// removed.
    pub fn remove_counts(
        &self,
        words: &[AtomicU64],
        segments: impl IntoIterator<Item = u64>,
        amount: u64,
    ) -> u64 {
        let (mut missing, mut segments) = (amount, segments.into_iter());
        while missing > 0
            && let Some(segment) = segments.next()
        {
            let (location, mut removed) = (self.locate_block(segment), 0);
            update_word(&words[location.index], |word| {
                let count =
                    if self.is_in_block(word, location) { self.count(word, segment) } else { 0 };
                removed = count.min(missing);
                (removed > 0).then(|| word - (removed << (self.offset(segment) * self.count_bits)))
            });
            missing -= removed;
        }
        amount - missing
    }
}

/// Zeroes a ring, tags included. Its head must be inaccessible to other threads.
pub(crate) fn erase(words: &[AtomicU64]) {
    words.iter().for_each(|word| update_word(word, |word| (word != 0).then_some(0)));
}

#[inline]
fn update_word(word: &AtomicU64, to: impl FnMut(u64) -> Option<u64>) {
    // Release and Acquire: a thread that finds a segment recorded must then read counts no older
    // than those that the record was computed from, or it could expire the same tokens twice.
    let _ = word.try_update(Ordering::AcqRel, Ordering::Acquire, to);
}
