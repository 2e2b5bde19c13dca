//! A table's tiers: which are in use, and which a lookup tries first.
//!
//! A tier becomes active before a key is put in it, and stays active. Searches and migrations read
//! only the active tiers, so the pages of the others stay untouched.

use std::sync::OnceLock;

use super::geometry::{Layout, MODEL_CHECKED};
use super::tier::Tier;
use crate::sync::{AtomicU64, Counter, Ordering, take_sample};

/// A tier becomes primary when the samples outside the primary lead by this many.
const VOTES_TO_SWITCH: u64 = 8;

pub(super) struct Tiers {
    first: Tier,
    /// The second tier and all later ones.
    others: Box<[OnceLock<Tier>]>,
    /// The index of the last active tier.
    last_active: AtomicU64,
    /// The index of the tier that seems to serve the most lookups, and the votes against it. Both
    /// are Relaxed: they are hints, and every value gives the same results.
    primary: Counter,
    votes: Box<crossbeam_utils::CachePadded<Counter>>,
    pub layout: Layout,
    ring_len: usize,
}

impl Tiers {
    /// `None` if an allocation fails. With `is_lazy`, each later tier is allocated on activation.
    pub fn allocate(layout: Layout, ring_len: usize, is_lazy: bool) -> Option<Self> {
        let allocate = |index: usize| match is_lazy && !MODEL_CHECKED {
            true => Some(OnceLock::new()),
            false => Tier::allocate(index, layout.tiers[index], ring_len).map(OnceLock::from),
        };
        Some(Self {
            others: (1..layout.tiers.len()).map(allocate).collect::<Option<_>>()?,
            first: Tier::allocate(0, layout.tiers[0], ring_len)?,
            last_active: AtomicU64::new(0),
            primary: Counter::new(0),
            votes: Box::default(),
            layout,
            ring_len,
        })
    }

    #[inline(always)]
    pub fn first(&self) -> &Tier {
        &self.first
    }

    /// The tier at `index`, if it is allocated.
    #[inline(always)]
    pub fn get(&self, index: usize) -> Option<&Tier> {
        match index.checked_sub(1) {
            None => Some(&self.first),
            Some(index) => self.others.get(index)?.get(),
        }
    }

    #[inline(always)]
    pub fn primary(&self) -> &Tier {
        self.get(self.primary.load(Ordering::Relaxed) as usize).unwrap_or(&self.first)
    }

    #[inline(always)]
    pub fn active_count(&self) -> usize {
        // Acquire: a tier is allocated before it is active. A tier is also active before one of its
        // slots is pending, and a search that must not miss that slot comes after a SeqCst fence.
        if self.others.is_empty() {
            1
        } else {
            1 + self.last_active.load(Ordering::Acquire) as usize
        }
    }

    /// The active tiers, smallest first.
    #[inline(always)]
    pub fn active(&self) -> impl Iterator<Item = &Tier> + Clone {
        (0..self.active_count()).filter_map(|index| self.get(index))
    }

    /// The tier at `index`, which is then active along with all before it. `None` if the layout has
    /// no such tier, or an allocation fails.
    #[inline(always)]
    pub fn activate(&self, index: usize) -> Option<&Tier> {
        if index >= self.active_count() {
            self.grow_to(index)?;
        }
        self.get(index)
    }

    #[cold]
    fn grow_to(&self, last: usize) -> Option<()> {
        for (tier, index) in self.others.get(..last)?.iter().zip(1..) {
            if tier.get().is_none() {
                // Racing threads each allocate one, so that none waits for another's allocation.
                _ = tier.set(Tier::allocate(index, self.layout.tiers[index], self.ring_len)?);
            }
        }
        // Release: see `active_count`.
        self.last_active.fetch_max(last as u64, Ordering::Release);
        Some(())
    }

    /// Whether this update is one of the few that maintain a table of several tiers.
    #[inline(always)]
    pub fn is_sampled(&self) -> bool {
        !self.others.is_empty() && take_sample()
    }

    /// Counts a sampled lookup that ended in `tier`. It writes nothing while all end in the primary.
    pub fn vote(&self, tier: &Tier) {
        let votes = self.votes.load(Ordering::Relaxed);
        let updated = match tier.index == self.primary().index {
            true => votes.saturating_sub(1),
            false if votes + 1 < VOTES_TO_SWITCH => votes + 1,
            false => {
                self.primary.store(tier.index.into(), Ordering::Relaxed);
                0
            }
        };
        if updated != votes {
            self.votes.store(updated, Ordering::Relaxed);
        }
    }
}
