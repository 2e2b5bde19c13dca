//! Numbers as Lua's `struct` packs them: little-endian, with times as doubles of microseconds.

use crate::units::Nanos;

/// Rounded up, with infinity for never.
pub(super) fn micros(duration: Nanos) -> f64 {
    if duration == Nanos::NEVER { f64::INFINITY } else { duration.0.div_ceil(1_000) as f64 }
}

/// The cast and the product saturate, which turns infinity into never, and the past into zero.
#[inline]
pub(super) fn nanos(micros: f64) -> Nanos {
    Nanos((micros as u64).saturating_mul(1_000))
}

pub(super) trait Pack {
    fn doubles(&mut self, numbers: impl IntoIterator<Item = f64>);
}

impl Pack for Vec<u8> {
    #[inline]
    fn doubles(&mut self, numbers: impl IntoIterator<Item = f64>) {
        numbers.into_iter().for_each(|number| self.extend_from_slice(&number.to_le_bytes()));
    }
}

/// Each method gives `None` if the bytes run out.
pub(super) struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    #[inline]
    pub fn bytes<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    #[inline]
    pub fn doubles<const N: usize>(&mut self) -> Option<[f64; N]> {
        let (numbers, _) = self.0.split_off(..8 * N)?.as_chunks();
        Some(std::array::from_fn(|index| f64::from_le_bytes(numbers[index])))
    }

    /// Bytes that follow their length.
    pub fn string(&mut self) -> Option<&'a [u8]> {
        let length = u32::from_le_bytes(self.bytes()?);
        self.0.split_off(..length as usize)
    }
}
