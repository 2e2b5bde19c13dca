//! Chooses a bucket's unit size and word layout for one policy.

use core::num::NonZeroU64;

use super::timeline::Units;
use crate::algorithm::{FIRST_MARKER, PREFERRED_BITS};
use crate::policy::Rate;

const MICRO: u128 = 1_000;
const MILLI: u128 = 1_000_000;

/// The word is `[ stamp | level ]`: the level, in units, at the time of the stamp. That time is
/// rounded down to a step, a power of two, so that its low bits need not be stored.
#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    pub units_per_token: NonZeroU64,
    /// The limit, in units.
    pub capacity: Units,
    level_mask: u64,
    /// Rounds an instant down to a step.
    step_mask: u64,
    /// The left shift from a stamp's value to its position in the word.
    offset: u32,
    /// A level from here up is debt, and its stamp is not a clock reading.
    pub debt_level: Units,
    /// The maximum value of a stamp.
    pub horizon: Units,
    pub mask: u64,
}

impl Layout {
    pub fn choose(rate: Rate, period: u64, lifetime: u64, limit: u64) -> Option<Self> {
        let (amount, period) = (u128::from(rate.amount()), u128::from(period));
        let try_layout = |min_units: u128, budgets: &[(u64, bool)]| {
            let candidates = get_unit_candidates(amount, period, min_units);
            let mut fitting = budgets.iter().flat_map(|&(max_word, marks_debt)| {
                candidates.into_iter().filter_map(move |units_per_token| {
                    let per_period = units_per_token.checked_mul(amount)?;
                    let lifetime = per_period.checked_mul(lifetime.into())? / period;
                    let (units_per_token, lifetime) =
                        (units_per_token.try_into().ok()?, lifetime.try_into().ok()?);
                    Self::try_new(units_per_token, limit, lifetime, max_word, marks_debt)
                })
            });
            fitting.clone().find(Self::has_fine_stamp).or_else(|| fitting.next())
        };
        // In order of preference: with spare bits, then with a debt level that no grant can reach,
        // then with neither.
        let budgets = [
            ((1 << PREFERRED_BITS) - 1, true),
            (FIRST_MARKER - 1, true),
            (FIRST_MARKER - 1, false),
        ];
        if amount > 0 && amount * MICRO <= period {
            return try_layout(1_000, &budgets);
        }
        // Above 10^6 tokens a second, use as many units per token as the lifetime allows.
        let fractional =
            [1_000, 100, 10, 3].into_iter().find_map(|units| try_layout(units, &budgets[..2]));
        fractional.or_else(|| try_layout(1, &budgets))
    }

    /// The layout with the finest stamp for which `lifetime` units fit in words up to `max_word`.
    fn try_new(
        units_per_token: u64,
        limit: u64,
        lifetime: u64,
        max_word: u64,
        marks_debt: bool,
    ) -> Option<Self> {
        let capacity = limit.checked_mul(units_per_token)?;
        (0..u64::BITS - 1).find_map(|shift| {
            let step = 1u64 << shift;
            let debt_level = capacity.checked_add(if marks_debt { step } else { 0 })?;
            let level_bits = debt_level.checked_add(step - 1)?.bit_width().max(shift + 1);
            let last_stamp = (max_word + 1).checked_shr(level_bits)?.checked_sub(1)?;
            let horizon = last_stamp << shift;
            let mask = u64::MAX >> max_word.leading_zeros();
            (horizon > lifetime.checked_add(1)?).then_some(Self {
                units_per_token: NonZeroU64::new(units_per_token)?,
                capacity: Units(capacity),
                level_mask: (1 << level_bits) - 1,
                step_mask: !(step - 1),
                offset: level_bits - shift,
                debt_level: Units(debt_level),
                horizon: Units(horizon),
                mask,
            })
        })
    }

    /// Whether a clock that steps back hides at most one token or 1% of the limit.
    fn has_fine_stamp(&self) -> bool {
        self.rounding().0 < self.units_per_token.get().max(self.capacity.0 / 100)
    }

    /// The maximum error from rounding a stamp down.
    pub fn rounding(&self) -> Units {
        Units(!self.step_mask)
    }

    #[inline(always)]
    pub fn stamp(&self, word: u64) -> Units {
        Units((word - self.level(word).0) >> self.offset)
    }

    #[inline(always)]
    pub fn level(&self, word: u64) -> Units {
        Units(word & self.level_mask)
    }

    /// The word to write at `instant` for a bucket whose level reaches 0 at `empty_at`.
    #[inline(always)]
    pub fn pack(&self, instant: Units, empty_at: Units) -> u64 {
        let stamp = instant.0 & self.step_mask;
        debug_assert!(
            empty_at.0 - stamp <= self.level_mask,
            "the level must not run into the stamp"
        );
        (stamp << self.offset) | (empty_at.0 - stamp)
    }
}

/// Two choices of units per token, each at least `min_units` and with a unit that refills in at
/// most 1 µs. The first makes a millisecond a whole number of units, so that waits are round
/// numbers. The second is the minimum.
fn get_unit_candidates(amount: u128, period: u128, min_units: u128) -> [u128; 2] {
    if amount == 0 {
        return [min_units; 2];
    }
    let min_units = period.div_ceil(amount * MICRO).max(min_units);
    let (mut divisor, mut rest) = (period, amount * MILLI);
    while rest > 0 {
        (divisor, rest) = (rest, divisor % rest);
    }
    [min_units.next_multiple_of(period / divisor), min_units]
}
