//! What a slot's head word can be.
//!
//! ```text
//! open     [ owner | the rule's word ]     the state of the key in the slot's tag
//! vacant   [ 111 | 00 | 0     | owner ]    free; the tag means nothing
//! claimed  [ 111 | 01 | 0     | owner ]    one thread is writing a new tag, and clearing the ring
//! pending  [ 111 | 10 | nonce | owner ]    tagged; any thread may open or vacate it
//! moved    all ones                        the key lives in the successor table
//!
//! owner    [ arrival | count ]             a byte each; an open head keeps the low bits that fit
//! ```
//!
//! The count goes up with each key that the slot gets. It makes a paused thread's CAS fail even if
//! the slot's next key has come to the same state. The arrival says roughly when the key was inserted, for
//! rules whose words hold no fine time.

use crate::algorithm::FIRST_MARKER;
use crate::state::cell::{GENERATION_MASK, MOVED};

const KIND_SHIFT: u32 = 59;
const OWNER_BITS: u32 = 16;
const OWNER_MASK: u64 = (1 << OWNER_BITS) - 1;
const VACANT: u64 = FIRST_MARKER;
const CLAIMED: u64 = FIRST_MARKER | 1 << KIND_SHIFT;
const PENDING: u64 = FIRST_MARKER | 2 << KIND_SHIFT;

/// The head of a slot that has never had a key. It is open, and every rule finds it recovered.
pub(super) const UNUSED: u64 = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Open,
    Vacant,
    Claimed,
    Pending,
    Moved,
}

/// A time that is counted in evictions, and wraps after many turnovers of the table.
#[derive(Clone, Copy, Debug)]
pub(super) struct Arrival(pub u8);

#[inline(always)]
pub(super) fn kind(head: u64) -> Kind {
    match head {
        ..VACANT => Kind::Open,
        VACANT..CLAIMED => Kind::Vacant,
        CLAIMED..PENDING => Kind::Claimed,
        PENDING..MOVED => Kind::Pending,
        MOVED => Kind::Moved,
    }
}

#[inline(always)]
fn owner(head: u64, rule_mask: u64) -> u64 {
    let is_open = kind(head) == Kind::Open;
    head.unbounded_shr(if is_open { rule_mask.trailing_ones() } else { 0 }) & OWNER_MASK
}

/// Higher the more recently the key of an open head was inserted; 0 if the rule leaves no bits for it.
#[inline(always)]
pub(super) fn recency(head: u64, rule_mask: u64, now: Arrival) -> u8 {
    let arrival = |head| (owner(head, rule_mask) >> u8::BITS) as u8;
    !now.0.wrapping_sub(arrival(head)) & arrival(GENERATION_MASK)
}

/// Claims an open or vacant head for its next key.
#[inline]
pub(super) fn claimed(head: u64, rule_mask: u64, now: Arrival) -> u64 {
    core::debug_assert_matches!(kind(head), Kind::Open | Kind::Vacant);
    let count = (owner(head, rule_mask) as u8).wrapping_add(1);
    CLAIMED | u64::from(u16::from_be_bytes([now.0, count]))
}

/// The nonce keeps a paused thread from opening a later claim, once the count has wrapped.
#[inline]
pub(super) fn pending(claimed: u64, nonce: u64) -> u64 {
    debug_assert_eq!(kind(claimed), Kind::Claimed);
    PENDING | (nonce << OWNER_BITS) & ((1 << KIND_SHIFT) - 1) | claimed & OWNER_MASK
}

#[inline]
pub(super) fn vacant(head: u64, rule_mask: u64) -> u64 {
    debug_assert_ne!(kind(head), Kind::Moved);
    VACANT | owner(head, rule_mask)
}

#[inline]
pub(super) fn open(pending: u64, word: u64, rule_mask: u64) -> u64 {
    debug_assert!(kind(pending) == Kind::Pending && word & rule_mask == word);
    word | (pending & OWNER_MASK).unbounded_shl(rule_mask.trailing_ones()) & GENERATION_MASK
}

#[cfg(test)]
mod tests {
    use super::*;

    const MASKS: [u64; 3] = [(1 << 40) - 1, (1 << 47) - 1, (1 << 60) - 1];

    fn next_key(head: u64, mask: u64, arrival: u8) -> u64 {
        open(pending(claimed(head, mask, Arrival(arrival)), 7), 5, mask)
    }

    #[test]
    fn the_same_state_differs_from_one_key_to_the_next_even_by_way_of_a_vacancy() {
        for mask in MASKS {
            let mut heads = vec![next_key(UNUSED, mask, 0)];
            for turn in 0..7 {
                let last = heads[turn];
                let head = next_key(if turn % 2 == 0 { last } else { vacant(last, mask) }, mask, 0);
                assert!(kind(head) == Kind::Open && head & mask == 5 && !heads.contains(&head));
                heads.push(head);
            }
        }
    }

    #[test]
    fn two_claims_with_one_count_differ_by_their_nonces() {
        let claim = claimed(UNUSED, MASKS[0], Arrival(0));
        let heads = [0, 1, 1 << 42, u64::MAX].map(|nonce| pending(claim, nonce));
        assert!(heads.iter().all(|head| kind(*head) == Kind::Pending));
        assert!(heads.is_sorted_by(|earlier, later| earlier < later), "{heads:x?}");
    }

    #[test]
    fn recency_counts_through_a_wrap_where_there_are_spare_bits() {
        let recencies = MASKS.map(|mask| recency(next_key(UNUSED, mask, 250), mask, Arrival(4)));
        assert_eq!(recencies, [245, 245, 0]);
    }
}
