//! Moves a table's keys under a new policy, while callers go on using both tables.
//!
//! The old table is closed first, so that new keys go to its successor. Each key then moves to the
//! slot with the same index, and so even a table that is quite full loses none. A table that may not
//! evict keeps new keys out of those slots until their own have arrived.

use core::hint::cold_path;

use super::head::{self, Kind, kind};
use super::insert::Origin;
use super::placement::Seen;
use super::slot_rule::SlotRule;
use super::{Entry, Found, Slot, SlotIndex, Table};
use crate::algorithm::{Position, Rule, State, Step, Usage, erase};
use crate::clock::Clock;
use crate::state::cell::Cell;
use crate::state::migration::{Destination, migrate};
use crate::state::{ActivePolicy, Call, Refusable};
use crate::sync::{Ordering, fence};
use crate::units::{KeyHash, Timestamp};

/// The value of `closed` until a refusing table copies its first key.
const CLOSED: u64 = 1;

/// The value of `closed` while a refusing table copies the slot at `index`.
fn encode_copying(index: SlotIndex) -> u64 {
    CLOSED + 1 + ((index.slot as u64) << u8::BITS | u64::from(index.tier))
}

impl<R: SlotRule> Table<R> {
    /// Whether new keys have to go to the successor. If so, a search that follows sees every slot
    /// that can still be opened here.
    #[inline(always)]
    pub(crate) fn is_closed(&self) -> bool {
        // Acquire: the successor was in place before the table was closed.
        let is_closed = self.closed.load(Ordering::Acquire) != 0;
        if is_closed {
            cold_path();
            // SeqCst: pairs with the fence in `open_pending`.
            fence(Ordering::SeqCst);
        }
        is_closed
    }

    /// Keeps new keys from releasing a slot while it is copied, unless there is nothing to copy.
    /// Its key would otherwise turn to a copy that is out of date, or about to be discarded.
    fn hold(&self, index: SlotIndex, now: Timestamp) -> bool {
        if self.release(index, now) {
            return false;
        }
        // Release: see `is_closed`.
        self.closed.store(encode_copying(index), Ordering::Release);
        // SeqCst: either `is_held` sees this, or the copy starts from a head no older than the one
        // that is being released.
        fence(Ordering::SeqCst);
        true
    }

    fn is_held(&self, index: SlotIndex) -> bool {
        // SeqCst: pairs with the fence in `hold`.
        fence(Ordering::SeqCst);
        self.closed.load(Ordering::Relaxed) == encode_copying(index)
    }

    /// The slot at `index`, if it is free.
    pub(super) fn check_slot(&self, index: SlotIndex, at: Position) -> Option<Seen<'_>> {
        let slot = self.slot_in(self.tiers.activate(index.tier.into())?, index.slot);
        Some((slot, slot.cell.load())).filter(|seen| self.is_free(*seen, at))
    }

    /// A free slot for a new key, to which no key of the closed `predecessor` will be moving.
    pub(super) fn find_unreserved_slot(
        &self,
        key: KeyHash,
        predecessor: &Self,
        now: Timestamp,
    ) -> Option<Seen<'_>> {
        let at = self.rule.locate(now);
        let tiers = (0..=self.tiers.layout.main).filter_map(|index| self.tiers.activate(index));
        let mut free = self.list_slots(tiers, key).filter(|seen| self.is_free(*seen, at));
        free.find(|(slot, _)| predecessor.release(slot.index, now))
    }

    /// Makes sure that a slot of this closed table has nothing more to migrate, if it can.
    fn release(&self, index: SlotIndex, now: Timestamp) -> bool {
        let Some(tier) = self.tiers.get(index.tier.into()) else { return true };
        let (slot, at) = (self.slot_in(tier, index.slot), self.rule.locate(now));
        loop {
            let head = slot.cell.load();
            match kind(head) {
                // Whoever has claimed it will find the table closed.
                Kind::Vacant | Kind::Claimed | Kind::Moved => return true,
                Kind::Open if slot.key() == KeyHash::NONE => return true,
                Kind::Open if !self.is_free((slot, head), at) || self.is_held(index) => {
                    return false;
                }
                // Left open, a recovered key could spend here again.
                Kind::Open => self.watermark.raise(now),
                Kind::Pending => {}
            }
            let _ = self.vacate((slot, head));
        }
    }

    /// Closes this table, and calls `copy` on each open slot until that has moved or is free.
    ///
    /// `copy` gets the key, the entry and the index. If the head that it then loads is open, it is
    /// that key's, since no claim is opened any more.
    pub(crate) fn migrate_with<'a>(
        &'a self,
        successor: &Self,
        clock: &impl Clock,
        mut copy: impl FnMut(KeyHash, Entry<'a>, SlotIndex),
    ) {
        // Release: see `is_closed`.
        self.closed.store(CLOSED, Ordering::Release);
        // SeqCst: pairs with the fence in `open_pending`. An insertion either sees the table closed
        // and is abandoned, or is seen by the pass below.
        fence(Ordering::SeqCst);
        for tier in self.tiers.active() {
            for index in 0..tier.geometry.slot_count() {
                self.migrate_slot(self.slot_in(tier, index), clock, &mut copy);
            }
        }
        // From here on callers no longer pass through this table, and so do not see its watermark.
        successor.watermark.raise(self.watermark.get());
    }

    fn migrate_slot<'a>(
        &self,
        slot: Slot<'a>,
        clock: &impl Clock,
        copy: &mut impl FnMut(KeyHash, Entry<'a>, SlotIndex),
    ) {
        loop {
            let (head, key) = (slot.cell.load(), slot.key());
            match kind(head) {
                Kind::Pending => _ = self.vacate((slot, head)),
                // Slots that were never used stay untouched, and so stay out of memory.
                Kind::Open if key != KeyHash::NONE => {
                    if self.pressure.refuses() && !self.hold(slot.index, clock.now()) {
                        return;
                    }
                    // Acquire: if the tag is a new key's, the head is then seen to be claimed.
                    fence(Ordering::Acquire);
                    copy(key, slot.entry(key, head), slot.index);
                }
                _ => return,
            }
        }
    }

    /// As `update`, for a key that is being copied from the slot at `index` of the predecessor.
    /// `now` is when its usage was read.
    pub(crate) fn update_migrating<T: Refusable>(
        &self,
        call: Call<Self, impl Clock>,
        (index, now): (SlotIndex, Timestamp),
        step: impl FnMut(State, Timestamp) -> Step<T>,
    ) -> Option<T> {
        self.update_anywhere(call, Origin::Migration { index, now }, step)
    }

    /// Records that a key without usage at `now` was not copied to this table.
    pub(crate) fn record_idle_key(&self, now: Timestamp) {
        self.watermark.raise(now);
    }

    /// Frees the slot of a key that has moved out of this table, although the table is not closed.
    pub(crate) fn free_moved_slot(&self, cell: Cell, last_head: u64) {
        // A plain store, since nobody else writes a moved head. Release: a thread that finds the
        // slot vacant also sees where the key went.
        cell.head.store(head::vacant(last_head, self.rule.mask()), Ordering::Release);
    }
}

impl<R: Rule> Table<ActivePolicy<R>> {
    pub(super) fn migrate_cells(&self, successor: &Self, clock: &impl Clock) {
        self.migrate_with(successor, clock, |key, Entry { cell, .. }, index| {
            let destination = SuccessorSlot { table: successor, key, index, clock };
            migrate(&self.rule.rule, cell, &destination, clock);
        });
    }
}

/// A key's slot in the successor table.
struct SuccessorSlot<'a, R, C> {
    table: &'a Table<ActivePolicy<R>>,
    key: KeyHash,
    index: SlotIndex,
    clock: &'a C,
}

impl<R: Rule, C: Clock> Destination for SuccessorSlot<'_, R, C> {
    fn import_usage(&self, usage: Usage, now: Timestamp) {
        let Self { table, key, index, clock } = *self;
        let rule = &table.rule.rule;
        let call = Call { key, clock, at: Some(rule.date(usage, now)), predecessor: None };
        let step = |state: State, at| rule.import_usage(state, at, usage);
        table.update_migrating(call, (index, now), step);
    }

    /// A key without usage needs no slot, so it is evicted like any other.
    fn date_unused(&self, now: Timestamp) {
        self.table.record_idle_key(now);
    }

    fn discard(&self) {
        let (table, mask) = (self.table, self.table.rule.mask());
        while let Found::Settled(slot, head) = table.find(self.key) {
            let claimed = head::claimed(head, mask, table.arrival());
            if slot.cell.replace(head, claimed).is_ok() {
                erase(slot.cell.ring);
                // A plain store, as in `claim`. Release keeps it behind the erasing.
                slot.cell.head.store(head::vacant(claimed, mask), Ordering::Release);
            }
        }
    }
}
