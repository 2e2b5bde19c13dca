//! How large a table's tiers are, and which slots of a tier a key may use.

use crate::units::KeyHash;

pub(super) const MODEL_CHECKED: bool = cfg!(all(test, feature = "loom"));

/// Slots in a group: one cache line of tags, then one of heads. Models race over two.
pub(super) const GROUP: usize = if MODEL_CHECKED { 2 } else { 8 };
pub(super) const GROUP_WORDS: usize = 2 * GROUP;

/// Tables with longer rings get a higher load factor, to stay within 200 bytes a key.
const MAX_SHORT_RING_LEN: usize = 11;

/// In a small table many keys have the very same groups, which then fill up together.
const SPARE_GROUPS: usize = 24;

/// A tier of up to this many bytes has no smaller tier below it. It fits in cache even when sparse.
const MAX_FIRST_TIER_BYTES: usize = 3 << 20;

/// A lower tier has at least this many bytes, unless that is more than its share of the table.
/// A smaller one would spare few tables the pages of the next.
const MIN_FIRST_TIER_BYTES: usize = 1 << 20;

/// Each overflow tier is this many times as large as the one before.
const OVERFLOW_RATIO: usize = 4;

/// The shape of one tier.
#[derive(Clone, Copy, Debug)]
pub(super) struct Geometry {
    pub groups: usize,
    /// How many groups a key may use.
    choices: usize,
    /// Strides up to this keep a key's groups distinct.
    max_stride: usize,
    /// A new key stays in its home group while that has this many free slots.
    pub min_free_slots: usize,
}

/// The shapes of all of a table's tiers.
#[derive(Clone, Debug)]
pub(super) struct Layout {
    /// The lower tiers, smallest first; the main tier; and any overflow tiers.
    pub tiers: Box<[Geometry]>,
    /// The index of the main tier. With those below it, it holds `max_keys`.
    pub main: usize,
    /// The slots of the main tier and those below it.
    pub slot_count: usize,
}

/// Maps a hash evenly onto `0..len`, by its high bits.
#[inline(always)]
fn scale(hash: u64, len: usize) -> usize {
    ((u128::from(hash) * len as u128) >> 64) as usize
}

impl Layout {
    /// With `max_keys` live keys, a new key finds all of its groups full an estimated once in
    /// 10^12 times or less. Each lower tier is `1 / ratio` of the rest.
    pub fn new(max_keys: usize, ring_len: usize, ratio: usize, overflows: bool) -> Option<Self> {
        let (keys_per_hundred_groups, choices, min_free_slots) = match ring_len {
            ..=MAX_SHORT_RING_LEN => (470, 4, 2),
            _ => (660, 8, 3),
        };
        // Keys too few to fill one key's groups always find a slot.
        let spare = if max_keys > choices * GROUP { SPARE_GROUPS } else { 0 };
        let total = max_keys.checked_mul(100)?.div_ceil(keys_per_hundred_groups) + spare;
        let total = u32::try_from(total.max(choices)).ok()? as usize;
        let group_bytes = GROUP * (2 + ring_len) * size_of::<u64>();
        let split = |&groups: &usize| {
            let is_large = groups.saturating_mul(group_bytes) > MAX_FIRST_TIER_BYTES;
            let minimum = (MIN_FIRST_TIER_BYTES / group_bytes).min(total / ratio);
            (is_large && groups >= 2 * ratio * choices).then_some((groups / ratio).max(minimum))
        };
        // The groups in each tier and all below it, from the main tier down.
        let sums: Vec<_> = std::iter::successors(Some(total), split).chain([0]).collect();
        let sizes = sums.array_windows().rev().map(|[with, without]| with - without);
        let mut tiers: Vec<_> = sizes.map(|groups| Geometry::new(groups, 1, 1)).collect();
        let main_groups = tiers.pop()?.groups;
        let main = tiers.len();
        tiers.push(Geometry::new(main_groups, choices, min_free_slots));
        if overflows {
            let first = (main_groups / 2).max(SPARE_GROUPS);
            let sizes = std::iter::successors(Some(first), |size| size.checked_mul(OVERFLOW_RATIO));
            let sizes = sizes.take_while(|groups| u32::try_from(*groups).is_ok());
            tiers.extend(sizes.map(|groups| Geometry::new(groups, choices, min_free_slots)));
        }
        Some(Self { tiers: tiers.into(), main, slot_count: total.checked_mul(GROUP)? })
    }

    /// The layout for a model: `max_keys` slots, all of which each key may use. An odd `max_keys`
    /// is rounded up, and gets a lower tier of one group.
    #[cfg(all(test, feature = "loom"))]
    pub fn for_model(max_keys: usize, overflows: bool) -> Self {
        let tier = |groups| Geometry { groups, choices: groups, max_stride: 1, min_free_slots: 1 };
        let main = max_keys % GROUP;
        let sizes = [main, max_keys / GROUP, usize::from(overflows)];
        let tiers = sizes.into_iter().filter(|groups| *groups > 0).map(tier).collect();
        Self { tiers, main, slot_count: max_keys.next_multiple_of(GROUP) }
    }
}

impl Geometry {
    fn new(groups: usize, choices: usize, min_free_slots: usize) -> Self {
        Self { groups, choices, max_stride: (groups - 1) / (choices - 1).max(1), min_free_slots }
    }

    #[inline(always)]
    pub fn home(&self, key: KeyHash) -> usize {
        scale(key.0, self.groups)
    }

    #[inline(always)]
    pub fn has_alternatives(&self) -> bool {
        self.choices > 1
    }

    /// The key's groups, home first.
    #[inline(always)]
    pub fn candidates(&self, key: KeyHash) -> impl Iterator<Item = usize> + use<> {
        self.groups_from(key, 0)
    }

    /// The key's groups other than its home.
    #[inline(always)]
    pub fn alternatives(&self, key: KeyHash) -> impl Iterator<Item = usize> + use<> {
        self.groups_from(key, 1)
    }

    #[inline(always)]
    fn groups_from(&self, key: KeyHash, first: usize) -> impl Iterator<Item = usize> + use<> {
        let stride = 1 + scale(key.0.rotate_left(32), self.max_stride);
        let (groups, home) = (self.groups, self.home(key));
        (first..self.choices).map(move |choice| {
            let group = home + choice * stride;
            group.min(group.wrapping_sub(groups))
        })
    }

    #[inline(always)]
    pub fn slot_count(&self) -> usize {
        self.groups * GROUP
    }
}
