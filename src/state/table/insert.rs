//! Gives a key a slot, without a lock and never twice.
//!
//! A thread claims a slot, which evicts the key that had it, then tags it and marks it pending. Any
//! call for the new key then opens it: after a SeqCst fence it searches for duplicates, and of any
//! two pending slots at least one sees the other. The one earlier in the key's order wins. The CAS
//! that opens the winner also applies the caller's step, so a new slot is never free.

use super::geometry::GROUP;
use super::head::{self, Kind, kind};
use super::placement::Seen;
use super::slot_rule::SlotRule;
use super::{Found, Slot, SlotIndex, Table};
use crate::algorithm::{MAX_STEP_BACK, Position, State, Step};
use crate::clock::Clock;
use crate::state::cell::MOVED;
use crate::state::{Call, Refusable};
use crate::sync::{Ordering, fence};
use crate::units::{KeyHash, Timestamp};

/// Where a key that needs a slot comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    /// From a caller. It is new, or has been evicted.
    Caller,
    /// From the slot at `index` in the predecessor table, with its usage as reported at `now`.
    Migration { index: SlotIndex, now: Timestamp },
}

impl<R: SlotRule> Table<R> {
    /// As `update_anywhere`, for a key whose tag was not matched. It goes straight through the
    /// usual case, in which the key is new and nothing races it, and leaves every other to that.
    #[inline(always)]
    pub(super) fn update_new<T: Refusable>(
        &self,
        call: Call<Self, impl Clock>,
        mut step: impl FnMut(State, Timestamp) -> Step<T>,
    ) -> Option<T> {
        if call.predecessor.is_none() {
            let now = call.now();
            let at = self.rule.locate(now);
            if !matches!(step(self.unused(), now), Step::Keep(_))
                && let Ok(Some(seen)) = self.choose_slot(&call, Origin::Caller, now, at)
                && !self.is_closed()
                && let Some(pending) = self.claim_for(&call, seen, now, at)
                && let Some(result) =
                    self.open_pending(&call, pending, Origin::Caller, now, &mut step)
            {
                return Some(result);
            }
        }
        self.update_anywhere(call, Origin::Caller, step)
    }

    /// Applies `step` to the key wherever it is, and gives it a slot if the step writes.
    #[inline(never)]
    pub(super) fn update_anywhere<T: Refusable>(
        &self,
        call: Call<Self, impl Clock>,
        origin: Origin,
        mut step: impl FnMut(State, Timestamp) -> Step<T>,
    ) -> Option<T> {
        let (key, step) = (call.key, &mut step);
        loop {
            let is_closed = self.is_closed();
            let pending = match self.find(key) {
                Found::Settled(_, MOVED) => return None,
                Found::Settled(slot, head) => {
                    match slot.cell.update(head, || call.now(), || slot.is_for(key), step) {
                        None => continue,
                        result => return result,
                    }
                }
                Found::Pending(slot, head) if is_closed => {
                    let _ = self.vacate((slot, head));
                    continue;
                }
                Found::Nothing if is_closed => return None,
                Found::Pending(slot, head) => Some((slot, head)),
                Found::Nothing => None,
            };
            // What writes nothing needs no slot.
            let now = call.now();
            if let Step::Keep(result) = step(self.unused(), now) {
                return Some(result);
            }
            let pending = match pending {
                Some(pending) => Some(pending),
                None => {
                    let now = match origin {
                        Origin::Caller => now,
                        // Debt is dated ahead, to a time when live keys would seem recovered.
                        Origin::Migration { now: reported, .. } => now.min(reported),
                    };
                    let at = self.rule.locate(now);
                    match self.choose_slot(&call, origin, now, at) {
                        // Once it is closed, the keys with the lowest priority may have moved already. And taking a
                        // slot whose head has changed since its copy would leave that copy in force.
                        _ if self.is_closed() => None,
                        Ok(choice) => choice.and_then(|seen| self.claim_for(&call, seen, now, at)),
                        Err(TableFull) if origin != Origin::Caller => return None,
                        // A racing call may have taken the last slot for this very key.
                        Err(TableFull) if !matches!(self.find(key), Found::Nothing) => None,
                        Err(TableFull) => {
                            self.pressure.record_refusal();
                            return Some(T::refused(self.deny_table_full(key, now)));
                        }
                    }
                }
            };
            if let Some(pending) = pending
                && let Some(result) = self.open_pending(&call, pending, origin, now, step)
            {
                return Some(result);
            }
        }
    }

    /// The slot to claim, or `None` to look again.
    #[inline(always)]
    fn choose_slot(
        &self,
        call: &Call<Self, impl Clock>,
        origin: Origin,
        now: Timestamp,
        at: Position,
    ) -> Result<Option<Seen<'_>>, TableFull> {
        let free = match (origin, call.predecessor) {
            // The slot was kept for this key until it recovered. Any other is kept for another.
            (Origin::Migration { index, .. }, _) if self.pressure.refuses() => {
                return self.check_slot(index, at).map(Some).ok_or(TableFull);
            }
            (Origin::Migration { index, .. }, _) => self.check_slot(index, at),
            (Origin::Caller, Some(predecessor)) if self.pressure.refuses() => {
                return self
                    .find_unreserved_slot(call.key, predecessor, now)
                    .map(Some)
                    .ok_or(TableFull);
            }
            (Origin::Caller, _) => None,
        };
        if let Some(free) =
            if free.is_some() { free } else { self.find_free_slot(call.key, now, at) }
        {
            return Ok(Some(free));
        }
        let latest = call.clock.now().max(now);
        let victim = match self.find_future_dated_slot(call.key, latest) {
            None if self.pressure.refuses() => return Err(TableFull),
            None => self.find_eviction_victim(call.key, self.rule.locate(latest)),
            future_dated => future_dated,
        };
        if R::GROWS && victim.is_none() {
            return self.overflow(call.key, now, at);
        }
        // A racing call may have given this very key a slot since the search missed it.
        Ok(victim.filter(|(slot, _)| !slot.is_for(call.key)))
    }

    /// Activates one more tier, for a key that found every one of its slots pinned.
    #[cold]
    fn overflow(
        &self,
        key: KeyHash,
        now: Timestamp,
        at: Position,
    ) -> Result<Option<Seen<'_>>, TableFull> {
        // Read before the search is repeated, so that racing threads add one tier between them.
        let next = self.tiers.active_count();
        if !self.is_closed()
            && self.find_free_slot(key, now, at).is_none()
            && self.find_eviction_victim(key, at).is_none()
        {
            self.tiers.activate(next).ok_or(TableFull)?;
        }
        Ok(None)
    }

    /// Takes a slot from the key that has it, and marks it pending for the caller's.
    #[inline(always)]
    fn claim_for<'a>(
        &self,
        call: &Call<Self, impl Clock>,
        (slot, head): Seen<'a>,
        now: Timestamp,
        at: Position,
    ) -> Option<Seen<'a>> {
        let claimed = self.claim((slot, head), call.key, (now, at), call.clock)?;
        let pending = head::pending(claimed, now.0 ^ call.key.0);
        // A plain store, as in `claim`. Release keeps it behind the tag and the ring.
        slot.cell.head.store(pending, Ordering::Release);
        Some((slot, pending))
    }

    /// Evicts a slot's key and tags the slot with `key`. The caller replaces the claimed head.
    #[inline(always)]
    pub(super) fn claim(
        &self,
        (slot, head): Seen,
        key: KeyHash,
        (now, at): (Timestamp, Position),
        clock: &impl Clock,
    ) -> Option<u64> {
        let rule = &self.rule;
        let last_state = slot.cell.state(head).filter(|_| head != head::UNUSED);
        let evicted = last_state.filter(|state| !rule.recovered(*state, at));
        if evicted.is_none()
            && let Some(state) = last_state
            && !rule.recovered(state, rule.locate(self.watermark.get()))
        {
            self.watermark.raise(now);
        }
        let claimed = head::claimed(head, rule.mask(), self.arrival());
        slot.cell.replace(head, claimed).ok()?;
        if let Some(state) = evicted {
            self.pressure.record_eviction();
            if !state.ring.is_empty() {
                rule.clear_ring(state, clock.now().max(now).after(MAX_STEP_BACK));
            }
        }
        rule.initialize_ring(slot.cell.ring);
        // The claim acquired the last key's tag.
        for (key, delta) in [(key, 1), (slot.key(), -1)] {
            let home = slot.tier.geometry.home(key);
            if key != KeyHash::NONE && home != slot.index.slot / GROUP {
                slot.tier.spills.adjust(home, key, delta);
            }
        }
        // A plain store, since nobody else writes a claimed slot. Release keeps it behind the claim.
        slot.tag.store(key.0, Ordering::Release);
        Some(claimed)
    }

    /// Opens a pending slot with `step` applied, or vacates it. `None` means look again.
    #[inline(always)]
    fn open_pending<T>(
        &self,
        call: &Call<Self, impl Clock>,
        (slot, pending): Seen,
        origin: Origin,
        mut now: Timestamp,
        step: &mut impl FnMut(State, Timestamp) -> Step<T>,
    ) -> Option<T> {
        // SeqCst: orders the pending mark before the reads of duplicates and of the closed flag.
        fence(Ordering::SeqCst);
        if self.is_closed() || !self.resolve_duplicates(call.key, slot) {
            let _ = self.vacate((slot, pending));
            return None;
        }
        if origin == Origin::Caller {
            now = self.watermark.start_time(now, call.clock);
            if let Some(predecessor) = call.predecessor {
                now = predecessor.watermark.start_time(now, call.clock);
            }
        }
        let (rule, cell) = (&self.rule, slot.cell);
        let open = |word| head::open(pending, word, rule.mask());
        let (next, result) = match step(cell.state(open(rule.start(now, cell.ring)))?, now) {
            Step::Commit(word, result) | Step::Invalidate(word, result) => {
                (open(word), Some(result))
            }
            Step::Prepare(word) => (open(word), None),
            // At the later start time the step has nothing to write after all.
            Step::Keep(result) => (head::vacant(pending, rule.mask()), Some(result)),
        };
        cell.replace(pending, next).ok().and(result)
    }

    /// Frees a slot that is pending or has recovered. On failure, gives its latest head.
    pub(super) fn vacate(&self, (slot, head): Seen) -> Result<u64, u64> {
        slot.cell.replace(head, head::vacant(head, self.rule.mask()))
    }

    /// Vacates the key's later pending slots, and says whether `slot` is now the only one.
    #[inline(always)]
    fn resolve_duplicates(&self, key: KeyHash, slot: Slot) -> bool {
        let home = slot.tier.home(key);
        if slot.index.slot / GROUP == home.index
            && home.matches(key).is_power_of_two()
            && !slot.tier.may_have_spilled(key)
            && self.tiers.active_count() == 1
        {
            // The one tag is this slot's, or else the slot has a new owner and will not open.
            return true;
        }
        let mut passed_own = false;
        let lost = self.scan(key, |duplicate, head| {
            if duplicate.index == slot.index {
                passed_own = true;
                return None;
            }
            let harmless = match kind(head) {
                Kind::Vacant | Kind::Claimed => true,
                // A duplicate that was withdrawn has lost too, and any later claim will see `slot`.
                // Yielding to it would let two threads yield to each other for ever.
                Kind::Pending if passed_own => match self.vacate((duplicate, head)) {
                    Ok(_) => true,
                    Err(latest) => !matches!(kind(latest), Kind::Open | Kind::Moved),
                },
                Kind::Pending | Kind::Open | Kind::Moved => false,
            };
            (!harmless).then_some(())
        });
        lost.is_none()
    }
}

/// The key has no free slot, and may not evict.
struct TableFull;
