//! The amount of a rate: a number, a scale and a unit.

use alloc::format;
use alloc::string::String;
use core::fmt;

use super::number::{self, MAX_DECIMALS};

/// Only known words, since an unknown one could be a scale: `5 dozen`, `2 lakh`.
const COUNTED: &str = "r req request q query queries token call op operation item event message \
                       msg transaction attempt try tries time hit job connection packet \
                       login failure error email upload download";

const COUNT_SCALES: [(&str, u64); 6] = [
    ("", 1),
    ("k", 1_000),
    ("thousand", 1_000),
    ("m", 1_000_000),
    ("million", 1_000_000),
    ("billion", 1_000_000_000),
];

/// The names of each power of 1,000, and of the same power of 1,024.
const BYTE_SCALES: [([&str; 2], [&str; 2]); 4] = [
    (["k", "kilo"], ["ki", "kibi"]),
    (["m", "mega"], ["mi", "mebi"]),
    (["g", "giga"], ["gi", "gibi"]),
    (["t", "tera"], ["ti", "tebi"]),
];

/// A fraction in lowest terms, whose denominator divides 10^9.
pub(super) struct Amount {
    pub numerator: u64,
    pub denominator: u32,
}

pub(super) fn parse(text: &str) -> Result<Amount, String> {
    let (Some(number), unit) = number::parse_prefix(text)? else {
        return Err("start with a number that is not negative, such as 100 or 0.5".into());
    };
    let mut numerator = number.digits.saturating_mul(parse_multiplier(unit.trim())?.into());
    let mut denominator = number.scale;
    for factor in [2, 5] {
        while denominator.is_multiple_of(factor) && numerator.is_multiple_of(factor.into()) {
            (numerator, denominator) = (numerator / u128::from(factor), denominator / factor);
        }
    }
    match numerator.try_into() {
        Ok(numerator) => Ok(Amount { numerator, denominator }),
        Err(_) if denominator > 1 => Err("the amount has too many digits; round it".into()),
        Err(_) => Err(format!("the amount must be at most {}", u64::MAX)),
    }
}

fn parse_multiplier(unit: &str) -> Result<u64, String> {
    let letters = unit.replace(char::is_whitespace, "").to_ascii_lowercase();
    if letters == "m" {
        return Err(format!(
            "{unit:?} could be a million, megabytes or mebibytes; write 10M requests, 10 MB or 10 MiB"
        ));
    }
    let counted = COUNT_SCALES.iter().find(|(scale, _)| {
        letters.strip_prefix(scale).is_some_and(|word| word.is_empty() || is_counted(word))
    });
    if let Some((_, multiplier)) = counted {
        return Ok(*multiplier);
    }
    let size = |names: [&str; 3]| {
        names.iter().find_map(|name| letters.strip_suffix(name).and_then(byte_scale))
    };
    match (size(["b", "byte", "bytes"]), size(["bit", "bits", "bs"])) {
        (Some(size), _) if !unit.ends_with('b') => Ok(size),
        (Some(_), _) | (_, Some(_)) => Err(may_mean_bits(unit)),
        _ if unit.starts_with(|c: char| c.is_ascii_digit() || c == '\'') => {
            Err("write the amount as one number, such as 1000 or 1_000".into())
        }
        _ => Err(format!(
            "unknown unit {unit:?}; leave it out, or write requests, tokens, k, B, kB, MB or MiB"
        )),
    }
}

fn is_counted(word: &str) -> bool {
    let singular = word.strip_suffix('s').filter(|singular| singular.len() > 1);
    COUNTED.split(' ').any(|known| known == word || Some(known) == singular)
}

fn byte_scale(prefix: &str) -> Option<u64> {
    if prefix.is_empty() {
        return Some(1);
    }
    (1..).zip(BYTE_SCALES).find_map(|(power, (decimal, binary))| {
        let decimal = decimal.contains(&prefix).then(|| 1_000u64.pow(power));
        decimal.or(binary.contains(&prefix).then(|| 1_024u64.pow(power)))
    })
}

pub(super) fn may_mean_bits(unit: &str) -> String {
    format!(
        "{unit:?} may mean bits; write bytes with a capital B, as in 10 MB/s, and divide bits by 8"
    )
}

impl fmt::Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (denominator, scale) = (u64::from(self.denominator), 10u64.pow(MAX_DECIMALS));
        debug_assert!(scale.is_multiple_of(denominator), "the decimals must be exact");
        let (whole, left) = (self.numerator / denominator, self.numerator % denominator);
        let decimals = format!("{:01$}", left * (scale / denominator), MAX_DECIMALS as usize);
        match decimals.trim_end_matches('0') {
            "" => write!(f, "{whole}"),
            // 1.234 would read as a thousands separator.
            three if three.len() == 3 && whole > 0 => write!(f, "{whole}.{three}0"),
            decimals => write!(f, "{whole}.{decimals}"),
        }
    }
}
