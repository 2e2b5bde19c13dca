//! Counts a table's keys.

use super::Table;
use super::geometry::GROUP;
use super::slot_rule::SlotRule;
use super::tier::Tier;
use crate::units::Timestamp;

/// The maximum number of groups that a count reads in each tier.
const MAX_SAMPLED_GROUPS: usize = 32_000;

/// How full a [`Keyed`](crate::Keyed) table is.
///
/// ```
/// use tidegate::{Keyed, Rate, TokenBucket};
///
/// let users = Keyed::<str>::new(TokenBucket::new(Rate::per_hour(5)), 1_000)?;
/// users.try_acquire("alice", 1)?;
/// let occupancy = users.occupancy();
/// assert_eq!((occupancy.live_keys, occupancy.max_keys, occupancy.evicted, occupancy.refused), (1, 1_000, 0, 0));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Occupancy {
    /// Keys that have not yet recovered. Exact for a `max_keys` up to 150,000, and estimated from a
    /// sample of 256,000 slots or more above that, so that the count takes bounded time.
    pub live_keys: usize,
    /// As given when the table was built. Its slots can hold about 1.7 times as many.
    pub max_keys: usize,
    /// How many keys have been evicted for new ones before they had recovered.
    /// While this and `refused` stay constant, every decision is exact.
    pub evicted: u64,
    /// How many calls have found no slot for their key, under [`WhenFull::Refuse`](crate::WhenFull).
    pub refused: u64,
}

impl<R: SlotRule> Table<R> {
    pub(crate) fn occupancy(&self, now: Timestamp) -> Occupancy {
        let at = self.rule.locate(now);
        let count_live = |tier: &Tier| {
            // Keys are spread by a secret hash, so the first groups are as good a sample as any.
            let sampled = tier.geometry.groups.min(MAX_SAMPLED_GROUPS);
            let cells = (0..sampled * GROUP).map(|index| self.slot_in(tier, index).cell);
            let states = cells.filter_map(|cell| cell.state(cell.load()));
            let live = states.filter(|state| !self.rule.recovered(*state, at)).count();
            (live as u128 * tier.geometry.groups as u128 / sampled as u128) as usize
        };
        Occupancy {
            live_keys: self.tiers.active().map(count_live).sum(),
            max_keys: self.max_keys,
            evicted: self.pressure.evicted(),
            refused: self.pressure.refused(),
        }
    }
}
