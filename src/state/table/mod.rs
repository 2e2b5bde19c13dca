//! The keyed store: tiers of `(tag, head)` slots, where a tag is a key's 64-bit hash.
//!
//! A key may use the slots of a few groups in each tier, and never moves while it is live. A slot
//! whose state has recovered is free for another key, so nothing ever sweeps. A key that finds no
//! free slot evicts the key with the lowest priority, or is refused.
//!
//! Invariants: a key has at most one open slot; a slot's tag changes only while its head is claimed;
//! and no state is ever shared by two keys.

mod geometry;
mod group;
mod head;
mod insert;
mod match_tag;
mod migrate;
mod occupancy;
mod placement;
mod pressure;
mod search;
mod slot_rule;
mod spills;
mod tier;
mod tiers;
mod watermark;

use core::hint::cold_path;
use std::sync::Arc;

pub use occupancy::Occupancy;
pub use pressure::WhenFull;

use self::geometry::{GROUP, Layout};
pub(crate) use self::group::SlotIndex;
use self::group::{Group, Slot};
use self::insert::Origin;
use self::pressure::Pressure;
use self::search::Found;
pub(crate) use self::search::{Entry, Lookup, Owner};
pub(crate) use self::slot_rule::{EvictionPriority, SlotRule};
use self::tier::Tier;
use self::tiers::Tiers;
use self::watermark::EvictionWatermark;
use super::cell::Cell;
use super::{ActivePolicy, Call, Refusable, Store};
use crate::algorithm::{Rule, State, Step};
use crate::clock::Clock;
use crate::error::ConfigError;
use crate::outcome::Denied;
use crate::sync::AtomicU64;
use crate::units::{KeyHash, Timestamp};

/// A table that grows is laid out for this many keys at most, which no machine has the memory for.
const MAX_LAID_OUT_KEYS: u64 = 1 << 34;

pub(crate) struct Table<R> {
    tiers: Tiers,
    max_keys: usize,
    pub(crate) rule: R,
    /// Non-zero once a successor takes all new keys.
    closed: AtomicU64,
    watermark: EvictionWatermark,
    pub(crate) pressure: Arc<Pressure>,
}

impl<R: SlotRule> Table<R> {
    pub(crate) fn new(rule: R, max_keys: usize) -> Result<Self, ConfigError> {
        if max_keys == 0 {
            return Err(ConfigError::below("max_keys", 0u8, 1u8, "a table needs a key"));
        }
        let ring_len = rule.ring_len();
        let table = Self::compute_layout(max_keys, ring_len)
            .and_then(|layout| Self::allocate(rule, layout, max_keys, Arc::default()));
        table.ok_or_else(|| {
            // These probes only reserve: some allocators write all the memory that they zero.
            let fits = |max_keys| {
                let layout = Self::compute_layout(max_keys as usize, ring_len);
                let words = layout.and_then(|layout| layout.slot_count.checked_mul(2 + ring_len));
                let mut probe = Vec::<u64>::new();
                let fits = words.is_some_and(|words| probe.try_reserve_exact(words).is_ok());
                std::hint::black_box(probe);
                fits
            };
            ConfigError::beyond("max_keys", max_keys as u64, fits, "what can be allocated now")
        })
    }

    fn compute_layout(max_keys: usize, ring_len: usize) -> Option<Layout> {
        let bound =
            if R::GROWS { MAX_LAID_OUT_KEYS.min(usize::MAX as u64 / 128) } else { u64::MAX };
        let max_keys = bound.min(max_keys as u64) as usize;
        let layout = Layout::new(max_keys, ring_len, R::TIER_RATIO, R::GROWS);
        #[cfg(all(test, feature = "loom"))]
        let layout = layout.map(|_| Layout::for_model(max_keys, R::GROWS));
        layout
    }

    fn allocate(rule: R, layout: Layout, max_keys: usize, pressure: Arc<Pressure>) -> Option<Self> {
        Some(Self {
            tiers: Tiers::allocate(layout, rule.ring_len(), R::GROWS)?,
            max_keys,
            rule,
            closed: AtomicU64::new(0),
            watermark: EvictionWatermark::new(),
            pressure,
        })
    }

    /// An empty table under `rule` with the same layout, so that each key has the same slots there.
    pub(crate) fn build_successor(&self, rule: R) -> Result<Self, ConfigError> {
        let Self { max_keys, pressure, tiers, .. } = self;
        Self::allocate(rule, tiers.layout.clone(), *max_keys, Arc::clone(pressure)).ok_or_else(
            || {
                ConfigError::new(format_args!(
                    "there is no memory to copy a table of {max_keys} keys"
                ))
            },
        )
    }

    #[inline(always)]
    fn slot<'a>(&self, group: Group<'a>, position: usize) -> Slot<'a> {
        let (tier, position) = (group.tier, position % GROUP);
        let index = SlotIndex { tier: tier.index, slot: group.index * GROUP + position };
        let (ring, mask) = (tier.ring(index.slot, self.rule.ring_len()), self.rule.mask());
        let cell = Cell { head: group.head(position), ring, mask };
        Slot { index, tier, tag: &group.words[position], cell }
    }

    #[inline(always)]
    fn slot_in<'a>(&self, tier: &'a Tier, index: usize) -> Slot<'a> {
        self.slot(tier.group(index / GROUP), index)
    }

    /// The state of a key without a slot.
    #[inline(always)]
    pub(crate) fn unused(&self) -> State<'_> {
        let tier = self.tiers.first();
        State { ring: tier.ring(tier.geometry.slot_count(), self.rule.ring_len()), ..State::UNUSED }
    }

    #[inline(always)]
    fn arrival(&self) -> head::Arrival {
        self.pressure.arrival(self.tiers.layout.slot_count)
    }

    /// See [`Store::update`].
    #[inline(always)]
    #[allow(clippy::needless_question_mark, reason = "it keeps the usual result out of memory")]
    pub(crate) fn update<T: Refusable>(
        &self,
        call: Call<Self, impl Clock>,
        mut step: impl FnMut(State, Timestamp) -> Step<T>,
    ) -> Option<T> {
        if self.tiers.is_sampled() {
            self.rebalance(call.key, call.clock);
        }
        let matched = self.match_tag(call.key);
        if let Some((slot, head)) = self.validate_match(matched, call.key)
            && let Some(result) = slot.cell.attempt(head, call.now(), true, &mut step).result()
        {
            return Some(result);
        }
        cold_path();
        let Call { key, clock, at, predecessor } = call;
        Some(self.update_slowly(key, clock, at, predecessor, matched.is_some(), step)?)
    }

    /// It takes the call in parts, or else every call would have to be put in memory.
    #[inline(never)]
    fn update_slowly<T: Refusable>(
        &self,
        key: KeyHash,
        clock: &impl Clock,
        at: Option<Timestamp>,
        predecessor: Option<&Self>,
        seems_known: bool,
        step: impl FnMut(State, Timestamp) -> Step<T>,
    ) -> Option<T> {
        let call = Call { key, clock, at, predecessor };
        match seems_known {
            false => self.update_new(call, step),
            true => self.update_anywhere(call, Origin::Caller, step),
        }
    }
}

impl<R: Rule> Store for Table<ActivePolicy<R>> {
    type Rule = R;

    const IS_SMALL: bool = false;

    #[inline(always)]
    fn active(&self) -> &ActivePolicy<R> {
        &self.rule
    }

    #[inline(always)]
    fn read<T>(
        &self,
        call: Call<Self, impl Clock>,
        read: impl FnOnce(State, Timestamp) -> T,
    ) -> Option<T> {
        let matched =
            self.find_matched_slot(call.key).and_then(|(slot, head)| slot.cell.state(head));
        let state = match matched {
            Some(state) => state,
            None => self.find_state(call.key)?,
        };
        Some(read(state, call.now()))
    }

    #[inline(always)]
    fn check_capacity(&self, key: KeyHash, clock: &impl Clock) -> Option<Denied> {
        if self.pressure.refuses() { self.check_free_slots(key, clock) } else { None }
    }

    #[inline(always)]
    fn update<T: Refusable>(
        &self,
        call: Call<Self, impl Clock>,
        step: impl FnMut(State, Timestamp) -> Step<T>,
    ) -> Option<T> {
        Table::update(self, call, step)
    }

    #[inline(always)]
    fn update_once<T>(
        &self,
        call: Call<Self, impl Clock>,
        mut step: impl FnMut(State, Timestamp) -> Step<T>,
    ) -> Option<T> {
        let (slot, head) = self.find_matched_slot(call.key)?;
        slot.cell.attempt(head, call.now(), true, &mut step).result()
    }

    fn successor(&self, active: ActivePolicy<R>) -> Result<Self, ConfigError> {
        self.build_successor(active)
    }

    fn migrate(&self, successor: &Self, clock: &impl Clock) {
        self.migrate_cells(successor, clock);
    }
}

impl<R> std::fmt::Debug for Table<R> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Table").field("max_keys", &self.max_keys).finish_non_exhaustive()
    }
}
