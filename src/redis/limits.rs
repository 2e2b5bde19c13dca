//! Policies as the script takes them: whole numbers that Lua's doubles hold exactly.

use std::ops::Range;

use crate::error::ConfigError;
use crate::name::LimitName;
use crate::policy::{AnyPolicy, Calendar};
use crate::units::Tokens;

/// The sum of two numbers up to this is exact.
const MAX_EXACT_INTEGER: u64 = 1 << 52;
const TOO_LARGE: &str = "what Lua's numbers hold exactly";
const NANOS_PER_MICRO: u64 = 1_000;
/// The seconds for which the script receives a zone's offsets: from 2025 until the server's time
/// passes `MAX_EXACT_INTEGER`, in 2112. They are fixed so that this process's clock plays no part.
const ZONED_TIME: Range<i64> = 1_735_689_600..(MAX_EXACT_INTEGER / 1_000_000) as i64;

/// Numbered as in a stored record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Bucket,
    Fixed,
    Sliding,
}

#[derive(Debug)]
pub(super) struct Limit {
    pub name: LimitName,
    pub kind: Kind,
    pub size: Tokens,
    pub shapes: bool,
    /// In microseconds.
    pub period: u64,
    /// How many units make a token.
    pub unit: u64,
    /// The units that a bucket leaks each microsecond, or a sliding window's segments.
    pub pace: u64,
    /// Where a fixed window's boundaries are. Empty if they are a period apart from the Unix epoch on.
    pub calendar: Vec<u8>,
}

impl Limit {
    pub fn new(name: LimitName, policy: AnyPolicy) -> Result<Self, ConfigError> {
        let (nanos, size) = (policy.rate().checked_period()?, policy.limit());
        let (kind, (pace, unit), calendar) = match policy {
            AnyPolicy::FixedWindow(window) => (Kind::Fixed, (0, 1), Calendar::from_policy(window)),
            AnyPolicy::SlidingWindow(window) => (Kind::Sliding, (window.segments.into(), 1), None),
            _ => (Kind::Bucket, bucket_pace(policy, nanos)?, None),
        };
        if kind != Kind::Bucket {
            check_window(size, nanos, pace)?;
        }
        let (size, shapes, period) = (Tokens(size), policy.shapes(), nanos / NANOS_PER_MICRO);
        let calendar = calendar.map(pack_calendar).unwrap_or_default();
        Ok(Self { name, kind, size, shapes, period, unit, pace, calendar })
    }

    /// The microseconds of a full refill, a window or a segment.
    pub fn duration(&self) -> u64 {
        match self.kind {
            Kind::Bucket => (self.size.0 * self.unit).checked_div(self.pace).unwrap_or(u64::MAX),
            Kind::Fixed | Kind::Sliding => self.period / self.pace.max(1),
        }
    }
}

fn check_window(limit: u64, period: u64, segments: u64) -> Result<(), ConfigError> {
    const PERIOD: &str = "the period in nanoseconds";
    let micros = period.div_ceil(NANOS_PER_MICRO);
    if !period.is_multiple_of(NANOS_PER_MICRO) {
        let whole = u128::from(micros) * u128::from(NANOS_PER_MICRO);
        let reason = "windows on Redis last whole microseconds";
        return Err(ConfigError::below(PERIOD, period, whole, reason));
    }
    let max_amount = MAX_EXACT_INTEGER / (segments + 2);
    if micros > max_amount {
        return Err(ConfigError::above(PERIOD, period, max_amount * NANOS_PER_MICRO, TOO_LARGE));
    }
    if limit > max_amount {
        return Err(ConfigError::above("the amount", limit, max_amount, TOO_LARGE));
    }
    Ok(())
}

fn bucket_pace(policy: AnyPolicy, period: u64) -> Result<(u64, u64), ConfigError> {
    let (amount, limit) = (policy.rate().amount(), policy.limit());
    pace(amount, period, limit).ok_or_else(|| {
        let fits = |limit| pace(amount, period, limit).is_some();
        ConfigError::beyond(policy.limit_name(), limit, fits, TOO_LARGE)
    })
}

/// As `calendar.lua` reads it. A zone with daylight saving takes about a kilobyte.
fn pack_calendar(calendar: Calendar) -> Vec<u8> {
    let mut packed = calendar.months.to_le_bytes().to_vec();
    let mut shifts = calendar.shifts().filter(|shift| shift.until > ZONED_TIME.start).peekable();
    while let Some(shift) = shifts.next() {
        let is_last = shift.until >= ZONED_TIME.end;
        if is_last || shifts.peek().is_some_and(|next| next.seconds != shift.seconds) {
            packed.extend(((shift.until.min(ZONED_TIME.end) / 60) as u32).to_le_bytes());
            packed.extend(((shift.seconds / 60) as i16).to_le_bytes());
        }
        if is_last {
            break;
        }
    }
    packed
}

/// Tokens per microsecond as `leak / unit`, with `limit × unit` exact in Lua. If the true fraction
/// is too fine for that, the nearest below it will do, to one part in 10^9.
fn pace(amount: u64, period: u64, limit: u64) -> Option<(u64, u64)> {
    let (tokens, micros) = (u128::from(amount) * u128::from(NANOS_PER_MICRO), u128::from(period));
    let largest_unit = u128::from(MAX_EXACT_INTEGER / limit.max(1));
    if largest_unit == 0 {
        return None;
    }
    let (leak, unit) = fraction_at_most(tokens, micros, largest_unit);
    let shortfall = tokens * unit - leak * micros;
    let is_close = shortfall <= tokens * unit / 1_000_000_000;
    (is_close && leak <= MAX_EXACT_INTEGER.into()).then_some((leak as u64, unit as u64))
}

/// The largest fraction up to `top / bottom` whose denominator is at most `largest`, found by
/// closing in from both sides of the Stern-Brocot tree.
fn fraction_at_most(top: u128, bottom: u128, largest: u128) -> (u128, u128) {
    let (mut low, mut high) = ((0, 1), (1, 0));
    // How far each bound is from the target, times both denominators.
    let (mut under, mut over) = (top, bottom);
    loop {
        let room = (largest - low.1).checked_div(high.1).unwrap_or(u128::MAX);
        let steps = (under / over).min(room);
        low = (low.0 + steps * high.0, low.1 + steps * high.1);
        under -= steps * over;
        if under == 0 || steps == room {
            return low;
        }
        let steps = (over - 1) / under;
        high = (high.0 + steps * low.0, high.1 + steps * low.1);
        over -= steps * under;
    }
}

#[cfg(test)]
mod tests {
    use super::fraction_at_most;

    #[test]
    fn the_fraction_is_the_best_that_a_search_finds() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5_000 {
            let (top, bottom) = (random.u128(0..300), random.u128(1..300));
            let largest = random.u128(1..60);
            let best = (1..=largest)
                .map(|unit| (top * unit / bottom, unit))
                .reduce(|best, next| if next.0 * best.1 > best.0 * next.1 { next } else { best });
            assert_eq!(Some(fraction_at_most(top, bottom, largest)), best, "{top}/{bottom}");
        }
    }
}
