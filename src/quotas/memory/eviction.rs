//! What the table has to know about a row: when it is free, and which to evict first.

use super::head::{self, Head};
use super::ledger::Serial;
use super::plan::{CompiledLimit, CompiledPlan};
use super::row::{Words, load, store};
use crate::algorithm::{MAX_STEP_BACK, Position, Rule, State};
use crate::state::{EvictionPriority, SlotRule};
use crate::sync::AtomicU64;
use crate::units::{Nanos, Timestamp};

impl CompiledLimit {
    /// The share of the limit that is used, times how long it takes to recover. Usage from a clock
    /// that was fast weighs nothing, or it would outrank all real usage.
    #[inline(always)]
    fn weigh_usage(&self, state: State, now: Timestamp) -> f32 {
        let duration = self.rule.until_recovered(state, now);
        if duration > MAX_STEP_BACK && self.rule.has_future_timestamp(state, now) {
            return 0.0;
        }
        // Halved, since converting a signed number is one instruction.
        let to_float = |value: u64| (value / 2).cast_signed() as f32;
        let spent = self.rule.spent(state, self.rule.locate(now));
        to_float(spent.saturating_mul(2)) * self.share_per_unit * to_float(duration.0)
    }
}

/// A slot's ring is its row's [`Words`], and a position is a clock reading.
impl SlotRule for CompiledPlan {
    const GROWS: bool = true;
    const TIER_RATIO: usize = 8;

    #[inline(always)]
    fn mask(&self) -> u64 {
        head::MASK
    }

    #[inline(always)]
    fn ring_len(&self) -> usize {
        self.word_count
    }

    fn locate(&self, now: Timestamp) -> Position {
        Position(now.0)
    }

    #[inline]
    fn recovered(&self, state: State, at: Position) -> bool {
        let (words, now) = (Words { plan: self, words: state.ring }, Timestamp(at.0));
        for limit in self.limits.iter() {
            if !limit.rule.recovered(words.state(limit), limit.rule.locate(now)) {
                return false;
            }
        }
        Head(state.word).is_evictable()
            && words.blocked_for(now).is_none()
            && words.escalates_for(now).is_zero()
    }

    /// Nothing is known of when a request in flight ends.
    fn until_recovered(&self, _state: State, _now: Timestamp) -> Nanos {
        Nanos::ZERO
    }

    /// Blocked keys rank highest, then keys whose next ban would be longer, each by how long that
    /// lasts. The others rank by their heaviest usage.
    #[inline]
    fn eviction_priority(&self, state: State, at: Position) -> Option<EvictionPriority> {
        let (words, now) = (Words { plan: self, words: state.ring }, Timestamp(at.0));
        let (class, weight) = match (words.blocked_for(now), words.escalates_for(now)) {
            _ if !Head(state.word).is_evictable() => return None,
            (Some(blocked_for), _) => (2, blocked_for.0),
            (None, Nanos::ZERO) => {
                let mut weight = 0;
                for limit in self.limits.iter() {
                    // Floats that are not negative have the order of their bits.
                    weight = limit.weigh_usage(words.state(limit), now).to_bits().max(weight);
                }
                (0, u64::from(weight) << 2)
            }
            (None, escalates_for) => (1, escalates_for.0),
        };
        let recency = Serial(load(words.serial())).identity() << Serial::CHANGE_BITS;
        Some(EvictionPriority { usage: class << 62 | weight >> 2, recency })
    }

    fn start(&self, _now: Timestamp, ring: &[AtomicU64]) -> u64 {
        head::start(load(&ring[0]))
    }

    fn initialize_ring(&self, ring: &[AtomicU64]) {
        ring[1..].iter().for_each(|word| store(word, 0));
        store(&ring[0], Serial::new().0);
    }
}
