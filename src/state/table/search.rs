//! Finds a key's slot: by an approximate match, which is nearly always right, or by reading every tag
//! that it may have. Nothing here writes.

use core::hint::cold_path;

use super::Table;
use super::geometry::GROUP;
use super::group::{Group, Slot};
use super::head::{Kind, kind};
use super::slot_rule::SlotRule;
use super::tier::Tier;
use crate::algorithm::State;
use crate::state::cell::{Cell, MOVED};
use crate::sync::{AtomicU64, Ordering, fence, prefetch};
use crate::units::KeyHash;

/// An open slot that seemed to be a key's when its head was read.
#[derive(Clone, Copy)]
pub(crate) struct Entry<'a> {
    pub cell: Cell<'a>,
    pub head: u64,
    pub owner: Owner<'a>,
}

/// A slot's tag, and the key that it should be.
#[derive(Clone, Copy)]
pub(crate) struct Owner<'a> {
    pub(super) tag: &'a AtomicU64,
    pub(super) key: KeyHash,
}

impl Owner<'_> {
    /// Whether the slot is the key's, as of the last head that was acquired. A head's own count of
    /// owners wraps too soon to tell that after a pause.
    #[inline(always)]
    pub fn is_tagged(self) -> bool {
        // Relaxed: as in `Slot::key`.
        self.tag.load(Ordering::Relaxed) == self.key.0
    }
}

impl Entry<'_> {
    /// Whether the slot is still open, and the key's.
    #[inline(always)]
    pub fn is_current(&self) -> bool {
        self.cell.has_same_owner(self.head) && self.owner.is_tagged()
    }
}

/// The result of [`Table::visit`].
pub(crate) enum Lookup<T> {
    Found(T),
    /// The key had no slot at some moment during the lookup.
    Absent,
    /// The key's state is elsewhere now, or it is new and the table is closed.
    Moved,
    /// The key has a slot, but the visit lost a race there.
    Retry,
}

/// What a search found for a key.
pub(super) enum Found<'a> {
    /// Its slot, with a head that is open or moved.
    Settled(Slot<'a>, u64),
    /// The first slot that is being opened for it.
    Pending(Slot<'a>, u64),
    Nothing,
}

impl<R: SlotRule> Table<R> {
    /// A slot whose tag was just seen to be `key`, with its head, if the tag still is.
    #[inline(always)]
    fn validate_slot<'a>(
        &'a self,
        group: Group<'a>,
        position: usize,
        key: KeyHash,
    ) -> Option<(Slot<'a>, u64)> {
        // Acquire: pairs with the tag's release, so the head is no older than the claim that
        // wrote the tag, and cannot be the previous owner's.
        fence(Ordering::Acquire);
        let slot = self.slot(group, position);
        let head = slot.cell.load();
        slot.is_for(key).then_some((slot, head))
    }

    /// Every slot tagged `key`, in the key's own order, until `visit` returns something.
    #[inline(always)]
    pub(super) fn scan<'a, T>(
        &'a self,
        key: KeyHash,
        mut visit: impl FnMut(Slot<'a>, u64) -> Option<T>,
    ) -> Option<T> {
        for tier in self.tiers.active() {
            if let Some(result) = self.scan_group(tier.home(key), key, &mut visit) {
                return Some(result);
            }
            if tier.may_have_spilled(key) {
                for group in tier.fetch_alternatives(key) {
                    if let Some(result) = self.scan_group(group, key, &mut visit) {
                        return Some(result);
                    }
                }
            }
        }
        None
    }

    #[inline(always)]
    fn scan_group<'a, T>(
        &'a self,
        group: Group<'a>,
        key: KeyHash,
        visit: &mut impl FnMut(Slot<'a>, u64) -> Option<T>,
    ) -> Option<T> {
        let mut matches = group.matches(key);
        while matches != 0 {
            let validated = self.validate_slot(group, matches.trailing_zeros() as usize, key);
            if let Some(result) = validated.and_then(|(slot, head)| visit(slot, head)) {
                return Some(result);
            }
            matches &= matches - 1;
        }
        None
    }

    #[inline(always)]
    pub(super) fn find(&self, key: KeyHash) -> Found<'_> {
        let mut otherwise = Found::Nothing;
        let settled = self.scan(key, |slot, head| match (kind(head), &otherwise) {
            (Kind::Open | Kind::Moved, _) => Some(Found::Settled(slot, head)),
            (Kind::Pending, Found::Nothing) => {
                otherwise = Found::Pending(slot, head);
                None
            }
            _ => None,
        });
        settled.unwrap_or(otherwise)
    }

    /// Lets the cache misses of calls that are about to be made for these keys overlap.
    #[inline]
    pub(crate) fn prefetch(&self, keys: impl Iterator<Item = KeyHash> + Clone) {
        let tier = self.tiers.primary();
        if tier.fits_in_cache() {
            return;
        }
        for key in keys.clone() {
            tier.home(key).prefetch();
            tier.spills.prefetch(tier.geometry.home(key), key);
        }
        for key in keys.filter(|key| tier.home(*key).match_tag(*key).is_none()) {
            self.tiers.active().for_each(|tier| tier.home(key).prefetch());
            if tier.may_have_spilled(key) {
                _ = tier.fetch_alternatives(key);
            }
        }
    }

    /// The group and the position where the key seems to be.
    #[inline(always)]
    pub(super) fn match_tag(&self, key: KeyHash) -> Option<(Group<'_>, usize)> {
        let home = self.tiers.primary().home(key);
        // The line of heads is fetched in parallel with the line of tags.
        prefetch(home.head(0));
        if let Some(position) = home.match_tag(key) {
            return Some((home, position));
        }
        cold_path();
        let (tier, index) = self.match_tag_elsewhere(key, home.tier)?;
        Some((tier.group(index / GROUP), index % GROUP))
    }

    /// The slot of one of the few keys that are outside their home group in the `primary` tier.
    #[inline(never)]
    fn match_tag_elsewhere<'a>(
        &'a self,
        key: KeyHash,
        primary: &'a Tier,
    ) -> Option<(&'a Tier, usize)> {
        let match_in = |group: Group| Some(group.index * GROUP + group.match_tag(key)?);
        let others = self.tiers.active().filter(|tier| tier.index != primary.index);
        // All the cache misses overlap.
        others.clone().for_each(|tier| tier.home(key).prefetch());
        let match_spilled = |tier: &'a Tier| {
            let mut groups = tier.may_have_spilled(key).then(|| tier.fetch_alternatives(key))?;
            Some((tier, groups.find_map(match_in)?))
        };
        if let Some(found) = match_spilled(primary) {
            return Some(found);
        }
        for tier in others {
            if let Some(found) =
                match_in(tier.home(key)).map(|index| (tier, index)).or_else(|| match_spilled(tier))
            {
                return Some(found);
            }
        }
        None
    }

    /// The slot of a match and its head, if the match is right.
    #[inline(always)]
    pub(super) fn validate_match<'a>(
        &'a self,
        matched: Option<(Group<'a>, usize)>,
        key: KeyHash,
    ) -> Option<(Slot<'a>, u64)> {
        let (group, position) = matched?;
        if group.is_tagged(position, key) { self.validate_slot(group, position, key) } else { None }
    }

    #[inline(always)]
    pub(super) fn find_matched_slot(&self, key: KeyHash) -> Option<(Slot<'_>, u64)> {
        self.validate_match(self.match_tag(key), key)
    }

    /// Runs `visit` on the key's open slot and its head. Wait-free, if `visit` is.
    ///
    /// The head may be out of date, or even another key's: late insertions can take a spare slot's
    /// tag away from a key and back. `visit` finds that out by a CAS or by loading the head again,
    /// and then returns `None`, as it does after any other race that it loses.
    #[inline(always)]
    pub(crate) fn visit<'a, T>(
        &'a self,
        key: KeyHash,
        mut visit: impl FnMut(Entry<'a>) -> Option<T>,
    ) -> Lookup<T> {
        if let Some((slot, head)) = self.find_matched_slot(key)
            && kind(head) == Kind::Open
            && let Some(result) = visit_open(slot, (key, head), &mut visit)
        {
            return Lookup::Found(result);
        }
        cold_path();
        self.visit_anywhere(key, visit)
    }

    #[inline(never)]
    fn visit_anywhere<'a, T>(
        &'a self,
        key: KeyHash,
        mut visit: impl FnMut(Entry<'a>) -> Option<T>,
    ) -> Lookup<T> {
        // Read first: see `find_state`.
        let is_closed = self.is_closed();
        let found = self.scan(key, |slot, head| match kind(head) {
            Kind::Open => match visit_open(slot, (key, head), &mut visit) {
                Some(result) => Some(Lookup::Found(result)),
                None if slot.entry(key, head).is_current() => Some(Lookup::Retry),
                None => (slot.cell.load() == MOVED && slot.is_for(key)).then_some(Lookup::Moved),
            },
            Kind::Moved => Some(Lookup::Moved),
            Kind::Vacant | Kind::Claimed | Kind::Pending => None,
        });
        found.unwrap_or(if is_closed { Lookup::Moved } else { Lookup::Absent })
    }

    /// `None` if the key has moved to a successor.
    #[inline(never)]
    pub(super) fn find_state(&self, key: KeyHash) -> Option<State<'_>> {
        // Read first: a key that the search misses was then either unused, or in the successor.
        let is_closed = self.is_closed();
        match self.find(key) {
            Found::Settled(slot, head) => slot.cell.state(head),
            _ => (!is_closed).then(|| self.unused()),
        }
    }
}

#[inline(always)]
fn visit_open<'a, T>(
    slot: Slot<'a>,
    (key, head): (KeyHash, u64),
    visit: &mut impl FnMut(Entry<'a>) -> Option<T>,
) -> Option<T> {
    // Acquire: pairs with the release of the tag that was read last, so the claim that wrote it
    // shows in any head that `visit` reads.
    fence(Ordering::Acquire);
    visit(slot.entry(key, head))
}

impl<'a> Slot<'a> {
    #[inline(always)]
    pub(super) fn entry(self, key: KeyHash, head: u64) -> Entry<'a> {
        Entry { cell: self.cell, head, owner: Owner { tag: self.tag, key } }
    }
}
