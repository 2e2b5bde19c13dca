//! Parses and prints a [`Rate`]. A function here that fails returns advice on what to write.

mod amount;
mod number;
mod period;
#[cfg(feature = "std")]
mod plan;

use alloc::format;
use alloc::string::String;
use core::fmt;
use core::str::FromStr;

use self::amount::Amount;
use crate::policy::Rate;
use crate::policy::rate::WrittenUnit;

const MAX_TEXT_BYTES: usize = 128;

/// Text that is not a [`Rate`], or could be read as more than one. It says what to write instead.
///
/// ```
/// use tidegate::Rate;
///
/// let error = "1,000/s".parse::<Rate>().unwrap_err();
/// assert!(error.to_string().contains("write 1000 or 1_000"));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ParseRateError {
    text: String,
    advice: String,
}

impl fmt::Display for ParseRateError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "invalid rate {:?}: {}", self.text, self.advice)
    }
}

impl core::error::Error for ParseRateError {}

/// Reads an amount, `/` or `per`, and a period, or a short form such as `100 rps`. Letter case and
/// spacing are free wherever they leave the meaning clear.
///
/// The amount may have `_` between digits, a decimal point, a scale (`90k`, `2 million`) and a
/// unit: a word such as `requests` or `tokens`, or bytes (`B`, `kB`, `MB`, `MiB` and so on). The
/// period is a unit from `ns` to `year`, with or without a number, or several: `1h 30m`.
///
/// A bucket's default burst is the amount as written, rounded up. A window takes no fraction,
/// except one that comes to one in a longer period.
///
/// ```
/// use std::time::Duration;
/// use tidegate::{Limiter, Rate, TokenBucket};
///
/// assert_eq!("100 per minute".parse(), Ok(Rate::per_minute(100)));
/// assert_eq!("10 MB/s".parse(), Ok(Rate::per_second(10_000_000)));
/// assert_eq!("0.5/s".parse(), Ok(Rate::new(1, Duration::from_secs(2))));
/// assert_eq!("5 / 15 MIN".parse::<Rate>()?.to_string(), "5/15m");
/// assert_eq!(Limiter::new(TokenBucket::new("33.33/s".parse()?))?.available(), 34);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
impl FromStr for Rate {
    type Err = ParseRateError;

    fn from_str(text: &str) -> Result<Self, ParseRateError> {
        parse(text).map_err(|advice| ParseRateError {
            text: text.chars().take(MAX_TEXT_BYTES).collect(),
            advice,
        })
    }
}

/// Prints a form that parses back to the same rate, such as `100/s`, `5/15m` or `2.5/s`.
impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let amount = Amount { numerator: self.amount(), denominator: self.denominator() };
        f.pad(&format!("{amount}/{}", self.written_period()))
    }
}

/// Reads a setting such as a burst: an amount that is whole.
#[cfg(feature = "serde")]
pub(super) fn parse_count(text: &str) -> Result<u64, String> {
    match amount::parse(trim_bounded(text)?)? {
        Amount { numerator, denominator: 1 } => Ok(numerator),
        _ => Err("write a whole number".into()),
    }
}

fn trim_bounded(text: &str) -> Result<&str, String> {
    match text.len() {
        ..=MAX_TEXT_BYTES => Ok(text.trim_start_matches('\u{feff}').trim()),
        length => Err(format!("it is {length} bytes long, and the limit is {MAX_TEXT_BYTES}")),
    }
}

fn parse(text: &str) -> Result<Rate, String> {
    let (amount, period) = split_rate(trim_bounded(text)?)?;
    let Amount { numerator, denominator } = amount::parse(amount.trim())?;
    let counts_tokens = amount.to_ascii_lowercase().contains("token");
    let unit = if counts_tokens { WrittenUnit::Tokens } else { WrittenUnit::Other };
    Rate::fraction(numerator, denominator, period::parse(period.trim())?)
        .map(|rate| rate.with_unit(unit))
        .ok_or_else(|| period::TOO_LONG.into())
}

/// The amount and the period.
fn split_rate(text: &str) -> Result<(String, &str), String> {
    // Changing the case of ASCII letters moves no byte, so indices in `lower` are valid in `text`.
    let lower = text.to_ascii_lowercase();
    let around = |at: usize, separator: &str| (text[..at].into(), &text[at + separator.len()..]);
    if let Some(at) = text.find('/') {
        return Ok(around(at, "/"));
    }
    for word in ["per", "every", "each", "in", "an", "a"] {
        let stands_alone = |at: &usize| {
            !lower[..*at].ends_with(char::is_alphabetic)
                && !lower[at + word.len()..].starts_with(char::is_alphabetic)
        };
        if let Some(at) = lower.match_indices(word).map(|(at, _)| at).find(stands_alone) {
            return Ok(around(at, word));
        }
    }
    // With no spaces, as in `5operationspersecond`, the last "per" is the one: no period has any.
    let unspaced = lower.rfind("per").map(|at| around(at, "per"));
    if let Some(parts) = unspaced.filter(|(_, period)| period::parse(period.trim()).is_ok()) {
        return Ok(parts);
    }
    let (end, tail) = (text.len().saturating_sub(3), lower.as_bytes().last_chunk());
    match tail {
        // Requests, queries, and tokens or transactions.
        Some([b'r' | b'q' | b't', b'p', unit @ (b's' | b'm' | b'h' | b'd')]) => {
            // The M of RPM means minutes, though it is ambiguous on its own.
            let period = if *unit == b'm' { "min" } else { &text[end + 2..] };
            // TPS usually counts transactions, and TPM or TPD tokens.
            let counts_tokens = lower.as_bytes()[end] == b't' && *unit != b's';
            let counted = if counts_tokens { "tokens" } else { "requests" };
            Ok((format!("{} {counted}", &text[..end]), period))
        }
        Some(b"bps") if text.ends_with("Bps") => Ok((text[..=end].into(), "s")),
        Some(b"bps") => Err(amount::may_mean_bits(&text[end..])),
        _ => Err("write an amount and a period, such as 100/s or 5 per 15m".into()),
    }
}

/// A length of time, written as a rate's period is.
#[cfg(feature = "serde")]
pub(super) fn parse_duration(text: &str) -> Result<core::time::Duration, String> {
    period::parse(trim_bounded(text)?).map(|period| period.length)
}
