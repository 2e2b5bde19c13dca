//! What a table has to know about the words in its slots.

use crate::algorithm::{Position, Rule, State};
use crate::state::ActivePolicy;
use crate::sync::AtomicU64;
use crate::units::{Nanos, Timestamp, Tokens};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct EvictionPriority {
    /// What the key would gain by being evicted.
    pub usage: u64,
    /// Breaks ties in favour of newer keys. The table adds a coarse arrival time to its low bits.
    pub recency: u64,
}

/// A method without a comment is the [`Rule`]'s of that name. The provided ones suit a word that
/// has no timestamp.
pub(crate) trait SlotRule {
    /// Whether tiers are allocated only when keys need them. Such a table also grows past
    /// `max_keys` when none of a new key's slots can be evicted.
    const GROWS: bool = false;

    /// How many times as large each tier is as all those below it. A higher ratio keeps more of a
    /// full table's keys in one tier, and a lower one wastes less memory on a partly full table.
    const TIER_RATIO: usize = 32;

    fn mask(&self) -> u64;
    fn recovered(&self, state: State, at: Position) -> bool;
    fn until_recovered(&self, state: State, now: Timestamp) -> Nanos;

    /// The limit that a refusal reports, if it never changes.
    fn limit(&self) -> Tokens {
        Tokens::ZERO
    }

    #[inline(always)]
    fn ring_len(&self) -> usize {
        0
    }

    #[inline(always)]
    fn locate(&self, _now: Timestamp) -> Position {
        Position::default()
    }

    fn has_future_timestamp(&self, _state: State, _now: Timestamp) -> bool {
        false
    }

    /// The key with the lowest priority is evicted first, and one with `None` never.
    fn eviction_priority(&self, _state: State, _at: Position) -> Option<EvictionPriority> {
        None
    }

    /// Prepares the ring of a claimed slot for its next key. No other thread writes it meanwhile.
    #[inline(always)]
    fn initialize_ring(&self, _ring: &[AtomicU64]) {}

    #[inline(always)]
    fn start(&self, _now: Timestamp, _ring: &[AtomicU64]) -> u64 {
        0
    }

    fn clear_ring(&self, _state: State, _horizon: Timestamp) {}
}

macro_rules! forward_to_rule {
    ($(fn $method:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {$(
        #[inline(always)]
        fn $method(&self, $($argument: $type),*) -> $output {
            self.rule.$method($($argument),*)
        }
    )*};
}

impl<R: Rule> SlotRule for ActivePolicy<R> {
    fn limit(&self) -> Tokens {
        Tokens(self.policy.limit())
    }

    #[inline(always)]
    fn eviction_priority(&self, state: State, at: Position) -> Option<EvictionPriority> {
        // Every rule's word leads with its time.
        let recency = state.word << self.rule.mask().leading_zeros();
        Some(EvictionPriority { usage: self.rule.spent(state, at), recency })
    }

    forward_to_rule! {
        fn mask() -> u64;
        fn recovered(state: State, at: Position) -> bool;
        fn until_recovered(state: State, now: Timestamp) -> Nanos;
        fn ring_len() -> usize;
        fn locate(now: Timestamp) -> Position;
        fn has_future_timestamp(state: State, now: Timestamp) -> bool;
        fn start(now: Timestamp, ring: &[AtomicU64]) -> u64;
        fn clear_ring(state: State, horizon: Timestamp) -> ();
    }
}
