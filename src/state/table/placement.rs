//! Chooses a slot for a new key: a free one, or else that of the key with the lowest priority.
//!
//! The choice is made by reading. The CAS that claims a slot fails if its head has changed since.

use core::hint::select_unpredictable;

use super::geometry::GROUP;
use super::group::{Group, Slot};
use super::head::{self, Kind, UNUSED, kind};
use super::slot_rule::{EvictionPriority, SlotRule};
use super::tier::Tier;
use super::{Found, Table};
use crate::algorithm::Position;
use crate::clock::Clock;
use crate::outcome::{Denied, Reason, Status};
use crate::state::cell::Cell;
use crate::sync::Ordering;
use crate::units::{KeyHash, Nanos, Timestamp, Tokens};

/// A slot, and the head that it had when it was read.
pub(super) type Seen<'a> = (Slot<'a>, u64);

/// Ranks above every free slot; see [`Table::free_since`].
const IN_USE: u64 = u64::MAX;

/// How long to wait for a slot that another thread is in the middle of claiming.
const MIN_RETRY_AFTER: Nanos = Nanos(1_000);

/// A slot of a lower tier is idle once it has been free this long. Keys that recover between their
/// calls would otherwise keep replacing each other there, when a larger tier could hold them all.
const IDLE_AFTER: Nanos = Nanos(1_000_000_000);

impl<R: SlotRule> Table<R> {
    /// Every slot of `tiers` that `key` may use.
    #[inline(always)]
    pub(super) fn list_slots<'a>(
        &'a self,
        tiers: impl Iterator<Item = &'a Tier>,
        key: KeyHash,
    ) -> impl Iterator<Item = Seen<'a>> {
        tiers.flat_map(move |tier| tier.candidates(key)).flat_map(move |group| {
            let slot = move |position| self.slot(group, position);
            (0..GROUP).map(slot).map(|slot| (slot, slot.cell.load()))
        })
    }

    pub(super) fn is_free(&self, (slot, head): Seen, at: Position) -> bool {
        self.free_since(slot.cell, head, at) != IN_USE
    }

    /// Orders free slots by age, since every rule's word leads with its time.
    #[inline(always)]
    fn free_since(&self, cell: Cell, head: u64, at: Position) -> u64 {
        match cell.state(head) {
            Some(state) => select_unpredictable(self.rule.recovered(state, at), state.word, IN_USE),
            None if kind(head) == Kind::Vacant => UNUSED,
            None => IN_USE,
        }
    }

    /// How many slots of a group are free, and the position and head of the one that has been free
    /// the longest: its key is the least likely to come back.
    #[inline(always)]
    fn count_free_slots(&self, group: Group, at: Position) -> (usize, (usize, u64)) {
        let heads = group.heads();
        // A group fills from the front, so unused slots at its end decide it cheaply.
        let mut used = 0;
        for (position, head) in heads.into_iter().enumerate() {
            used = select_unpredictable(head == UNUSED, used, position + 1);
        }
        if GROUP - used >= group.tier.geometry.min_free_slots {
            return (GROUP - used, (used, UNUSED));
        }
        let (mut free, mut oldest) = (0, (IN_USE, 0));
        for (position, head) in heads.into_iter().enumerate() {
            let since = self.free_since(self.slot(group, position).cell, head, at);
            free += usize::from(since != IN_USE);
            oldest = select_unpredictable(since < oldest.0, (since, position), oldest);
        }
        (free, (oldest.1, heads[oldest.1 % GROUP]))
    }

    /// A free slot in the key's home group if that has enough of them, or else in its emptiest.
    #[inline(always)]
    fn find_free_slot_in<'a>(
        &self,
        tier: &'a Tier,
        key: KeyHash,
        at: Position,
    ) -> Option<Seen<'a>> {
        let home = tier.home(key);
        let (free, mut oldest) = self.count_free_slots(home, at);
        let mut emptiest = (free, home.index);
        if free < tier.geometry.min_free_slots {
            for group in tier.fetch_alternatives(key) {
                let (free, its_oldest) = self.count_free_slots(group, at);
                let (this, best) = (((free, group.index), its_oldest), (emptiest, oldest));
                (emptiest, oldest) = select_unpredictable(free > emptiest.0, this, best);
            }
        }
        (emptiest.0 > 0).then(|| (self.slot(tier.group(emptiest.1), oldest.0), oldest.1))
    }

    /// The position by which a slot must have recovered in order to be idle at `now`.
    fn locate_idle(&self, now: Timestamp) -> Position {
        self.rule.locate(Timestamp(now.0.saturating_sub(IDLE_AFTER.0)))
    }

    /// An idle slot in the smallest lower tier that has one, or else any free slot. `at` is the
    /// position of `now`.
    #[inline(always)]
    pub(super) fn find_free_slot(
        &self,
        key: KeyHash,
        now: Timestamp,
        at: Position,
    ) -> Option<Seen<'_>> {
        if self.tiers.layout.tiers.len() == 1 {
            return self.find_free_slot_in(self.tiers.first(), key, at);
        }
        self.find_free_slot_in_tiers(key, now, at)
    }

    #[inline(never)]
    fn find_free_slot_in_tiers(
        &self,
        key: KeyHash,
        now: Timestamp,
        at: Position,
    ) -> Option<Seen<'_>> {
        let (main, idle_at) = (self.tiers.layout.main, self.locate_idle(now));
        let idle = (0..main).map(|index| (index, idle_at));
        // The main tier, the active overflow tiers, and last the lower tiers again.
        let free = (main..self.tiers.active_count().max(main + 1)).chain(0..main);
        idle.chain(free.map(|index| (index, at)))
            .find_map(|(index, at)| self.find_free_slot_in(self.tiers.activate(index)?, key, at))
    }

    /// Votes for the key's tier as the primary, and evicts the key if it has recovered and would be
    /// inserted in a lower tier. So the keys that a flood pushed up come down again. It is called for
    /// a sample of updates.
    #[cold]
    pub(crate) fn rebalance(&self, key: KeyHash, clock: &impl Clock) {
        let Some((slot, head)) = self.find_matched_slot(key) else { return };
        self.tiers.vote(slot.tier);
        let lower_count = self.tiers.layout.main.min(slot.index.tier.into());
        if lower_count == 0 || kind(head) != Kind::Open {
            return;
        }
        let now = clock.now();
        let (at, idle_at) = (self.rule.locate(now), self.locate_idle(now));
        // One idle slot is left for a new key, or the two could keep replacing each other.
        let has_capacity = |tier: &Tier| self.count_free_slots(tier.home(key), idle_at).0 > 1;
        // As for any claim, the head is read before the closed flag.
        if self.is_free((slot, head), at)
            && self.tiers.active().take(lower_count).any(has_capacity)
            && !self.is_closed()
            && let Some(claimed) = self.claim((slot, head), KeyHash::NONE, (now, at), clock)
        {
            // A plain store, as in `claim`. Release keeps it behind the tag.
            slot.cell.head.store(head::vacant(claimed, self.rule.mask()), Ordering::Release);
        }
    }

    /// A slot whose key spent while the clock was fast. It would not recover until the clock had
    /// caught up, and a table full of such keys would have no slot for any other.
    ///
    /// `now` must be a new reading: beside a stale one, every live key is from the future.
    #[inline(never)]
    pub(super) fn find_future_dated_slot(&self, key: KeyHash, now: Timestamp) -> Option<Seen<'_>> {
        for group in self.tiers.active().flat_map(|tier| tier.candidates(key)) {
            for (position, head) in group.heads().into_iter().enumerate() {
                let slot = self.slot(group, position);
                let state = slot.cell.state(head);
                if state.is_some_and(|state| self.rule.has_future_timestamp(state, now)) {
                    return Some((slot, head));
                }
            }
        }
        None
    }

    /// The candidate with the lowest eviction priority. `None` if every candidate is pinned, has
    /// moved, or is being claimed by another thread.
    #[inline(never)]
    pub(super) fn find_eviction_victim(&self, key: KeyHash, at: Position) -> Option<Seen<'_>> {
        let (rule, arrival) = (&self.rule, self.arrival());
        let (mut lowest, mut victim) =
            (EvictionPriority { usage: u64::MAX, recency: u64::MAX }, None);
        for group in self.tiers.active().flat_map(|tier| tier.candidates(key)) {
            for position in 0..GROUP {
                let cell = self.slot(group, position).cell;
                let head = cell.load();
                let priority = cell.state(head).and_then(|state| rule.eviction_priority(state, at));
                if let Some(mut priority) =
                    priority.filter(|priority| priority.usage <= lowest.usage)
                {
                    // A window's own time is too coarse to break ties. Before any eviction all keys
                    // have one arrival, but groups fill from the front.
                    let recency = u64::from(head::recency(head, rule.mask(), arrival));
                    priority.recency |= recency * GROUP as u64 + position as u64;
                    if priority <= lowest {
                        (lowest, victim) = (priority, Some((group, position, head)));
                    }
                }
            }
        }
        victim.map(|(group, position, head)| (self.slot(group, position), head))
    }

    /// The denial by a table that may not evict, if `key` has no slot and can get none. It only reads.
    #[inline(never)]
    pub(super) fn check_free_slots(&self, key: KeyHash, clock: &impl Clock) -> Option<Denied> {
        let is_missing = || matches!(self.find(key), Found::Nothing);
        let now = (self.tiers.active_count() > self.tiers.layout.main && is_missing())
            .then(|| clock.now())?;
        // The second search rules out that the last slot went to this very key.
        let is_full = self.find_free_slot(key, now, self.rule.locate(now)).is_none()
            && self.find_future_dated_slot(key, now).is_none()
            && is_missing();
        is_full.then(|| self.deny_table_full(key, now))
    }

    /// The denial for a key that found no free slot, with the wait until the first will be.
    pub(super) fn deny_table_full(&self, key: KeyHash, now: Timestamp) -> Denied {
        let recovery = |(slot, head): Seen| match slot.cell.state(head) {
            Some(state) => self.rule.until_recovered(state, now),
            None => MIN_RETRY_AFTER,
        };
        let waits = self.list_slots(self.tiers.active(), key).map(recovery);
        let wait = waits.fold(Nanos::NEVER, Nanos::min).max(MIN_RETRY_AFTER);
        let status = Status::new(self.rule.limit(), Tokens::ZERO, wait);
        status.deny(wait).because(Reason::TableFull)
    }
}
