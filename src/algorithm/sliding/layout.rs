//! Chooses the layout of a sliding window's head and ring for one policy.

use super::Sliding;
use super::ring::Ring;
use crate::algorithm::grid::Grid;
use crate::algorithm::{COMPACT_BITS, Epoch, OVERCHARGE_BITS, PREFERRED_BITS};
use crate::error::ConfigError;
use crate::policy::SlidingWindow;
use crate::units::Tokens;

const MAX_SEGMENTS: u32 = 1_024;
/// The minimum wrap-around period of a head that stores only the low bits of its segment index.
const MIN_WRAP_NANOS: u64 = 3_600_000_000_000;
/// The cap on that period, in segments.
const MAX_WRAP_SEGMENTS: u64 = (1 << 16) - 1;

impl Sliding {
    pub(crate) fn new(policy: SlidingWindow, epoch: Epoch) -> Result<Self, ConfigError> {
        let SlidingWindow { rate, segments } = policy;
        let period = rate.checked_window()?;
        if segments == 0 {
            return Err(ConfigError::below("segments", segments, 1u8, "a window needs one"));
        }
        if segments > MAX_SEGMENTS {
            return Err(ConfigError::above(
                "segments",
                segments,
                MAX_SEGMENTS,
                "each takes memory",
            ));
        }
        let (start, lifetime) = epoch.time_range(rate, period);
        let grid = |segments| Grid::new(start, period, segments, lifetime);
        let segments = u64::from(segments);
        let grid = grid(segments).ok_or_else(|| {
            ConfigError::beyond(
                "segments",
                segments,
                |n| grid(n).is_some(),
                "the period is so short",
            )
        })?;
        let wrap_segments =
            (MIN_WRAP_NANOS.div_ceil(period).max(4) * segments).min(MAX_WRAP_SEGMENTS);
        Self::choose_layout(rate.amount(), segments, wrap_segments, grid).ok_or_else(|| {
            let fits = |limit| Self::choose_layout(limit, segments, wrap_segments, grid).is_some();
            ConfigError::beyond(
                "the amount",
                rate.amount(),
                fits,
                "what 64 bits hold at this period",
            )
        })
    }

    fn choose_layout(limit: u64, segments: u64, wrap_segments: u64, grid: Grid) -> Option<Self> {
        let try_layout = |headroom| {
            let max_count = limit.checked_mul(1u64 << headroom)?;
            let layout = |has_head_only_bit| {
                Self::with_counts_up_to(max_count, segments, wrap_segments, grid, has_head_only_bit)
            };
            layout(true)
                .filter(|sliding| sliding.mask.bit_width() <= PREFERRED_BITS)
                .or_else(|| layout(false))
        };
        (0..=OVERCHARGE_BITS)
            .rev()
            .find_map(try_layout)
            .map(|sliding| Self { limit: Tokens(limit), ..sliding })
    }

    fn with_counts_up_to(
        limit: u64,
        segments: u64,
        wrap_segments: u64,
        grid: Grid,
        has_head_only_bit: bool,
    ) -> Option<Self> {
        // The total is wide enough for every segment at its maximum count, and the flags follow it.
        let above_count = segments.bit_width() + 1 + u32::from(has_head_only_bit);
        let segment_bits = (grid.last + 1).bit_width();
        let spare_bits =
            COMPACT_BITS.saturating_sub(segment_bits + above_count + limit.bit_width());
        let ring = Ring::new(segments, grid.last + 1, limit, spare_bits)?;
        let segment_shift = ring.max_count.bit_width() + above_count;
        let wide = segment_bits + segment_shift > PREFERRED_BITS;
        let used_bits = match wide {
            true => PREFERRED_BITS.max(segment_shift + segment_bits.min(wrap_segments.bit_width())),
            false => segment_shift + segment_bits,
        };
        let seal_shift = segment_shift - 1 - u32::from(has_head_only_bit);
        (used_bits < u64::BITS).then(|| Self {
            limit: Tokens(limit),
            segments,
            seal: 1 << seal_shift,
            has_head_only_bit,
            segment_shift,
            mask: (1 << used_bits) - 1,
            wide,
            grid,
            ring,
        })
    }
}
