//! A decimal number, read exactly.

use alloc::format;
use alloc::string::String;

pub(super) const MAX_DECIMALS: u32 = 9;

/// `digits / scale`, where `scale` is a power of ten.
#[derive(Clone, Copy)]
pub(super) struct Decimal {
    /// Saturates, far above any amount or period that fits.
    pub digits: u128,
    pub scale: u32,
}

impl Decimal {
    pub const ONE: Self = Self { digits: 1, scale: 1 };
}

/// The number that `text` starts with, if any, and what follows it.
pub(super) fn parse_prefix(text: &str) -> Result<(Option<Decimal>, &str), String> {
    let (written, rest) = split_while(text, |c| c.is_ascii_digit() || "_.,".contains(c));
    if !written.contains(|c: char| c.is_ascii_digit()) {
        return Ok((None, text));
    }
    let (exponent, rest) = take_exponent(rest);
    let number = written.replace('_', "");
    let (whole, decimals) = number.split_once('.').unwrap_or((&number, ""));
    let might_be_thousands = exponent.is_none()
        && decimals.len() == 3
        && (1..=3).contains(&whole.trim_start_matches('0').len());
    if number.contains(',') || decimals.contains('.') || might_be_thousands {
        return Err(format!(
            "{written} could have a thousands separator or a decimal point; for a thousand write \
             1000 or 1_000, and for a fraction 1.5 or 1.2340"
        ));
    }

    let all = format!("{whole}{decimals}");
    let significant = all.trim_end_matches('0');
    let digits = significant.bytes().fold(0u128, |digits, digit| {
        digits.saturating_mul(10).saturating_add((digit - b'0').into())
    });
    let zeros = (all.len() - significant.len()) as i32;
    let power = match digits {
        0 => 0,
        _ => i32::from(exponent.unwrap_or(0)) + zeros - decimals.len() as i32,
    };
    let decimal = match power.unsigned_abs() {
        up if power >= 0 => {
            Decimal { digits: digits.saturating_mul(10u128.saturating_pow(up)), scale: 1 }
        }
        down @ ..=MAX_DECIMALS => Decimal { digits, scale: 10u32.pow(down) },
        _ => {
            return Err(format!(
                "use at most {MAX_DECIMALS} decimals, or whole numbers, as in 1/min or 100/3s"
            ));
        }
    };
    Ok((Some(decimal), rest))
}

/// The exponent of `1e+08`, which is how templates print a large number.
fn take_exponent(text: &str) -> (Option<i16>, &str) {
    let exponent = text.strip_prefix(['e', 'E']).and_then(|after| {
        let (exponent, rest) = split_while(after, |c| c.is_ascii_digit() || "+-".contains(c));
        Some((Some(exponent.parse().ok()?), rest))
    });
    exponent.unwrap_or((None, text))
}

pub(super) fn split_while(text: &str, belongs: impl Fn(char) -> bool) -> (&str, &str) {
    text.split_at(text.find(|c| !belongs(c)).unwrap_or(text.len()))
}
