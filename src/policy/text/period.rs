//! The period of a rate: `s`, `15 minutes` or `1h 30m`.

use alloc::format;
use alloc::string::String;
use core::fmt;
use core::time::Duration;

use super::number::{self, Decimal, split_while};
use crate::policy::period::{DAY, HOUR, MINUTE, MONTH, Period, SECOND, WEEK, YEAR};

pub(super) const TOO_LONG: &str = "the period is too long";

struct Unit {
    length: Duration,
    /// Zero for a unit that is always the same length.
    months: u32,
    /// How it is printed on its own, and after a number.
    printed: [&'static str; 2],
    other_names: &'static str,
}

const fn unit(
    length: Duration,
    months: u32,
    printed: [&'static str; 2],
    other_names: &'static str,
) -> Unit {
    Unit { length, months, printed, other_names }
}

/// Longest first.
const UNITS: [Unit; 10] = [
    unit(YEAR, 12, ["year", "years"], "y yr yrs"),
    unit(MONTH, 1, ["month", "months"], "mo mos"),
    unit(WEEK, 0, ["week", "weeks"], "w wk wks"),
    unit(DAY, 0, ["day", "days"], "d"),
    unit(HOUR, 0, ["h", "h"], "hr hrs hour hours"),
    unit(MINUTE, 0, ["min", "m"], "mins minute minutes"),
    unit(SECOND, 0, ["s", "s"], "sec secs second seconds"),
    unit(Duration::from_millis(1), 0, ["ms", "ms"], "msec msecs millis millisecond milliseconds"),
    // The micro sign and the Greek letter look alike.
    unit(Duration::from_micros(1), 0, ["us", "us"], "µs μs usec micros microsecond microseconds"),
    unit(Duration::from_nanos(1), 0, ["ns", "ns"], "nsec nanos nanosecond nanoseconds"),
];

/// A number and its unit.
struct Part {
    count: Option<Decimal>,
    unit: &'static Unit,
}

pub(super) fn parse(text: &str) -> Result<Period, String> {
    let (mut nanos, mut months, mut rest) = (0u128, 0u128, text);
    let mut previous: Option<Part> = None;
    while previous.is_none() || !rest.is_empty() {
        let part = take_part(&mut rest, previous.as_ref())?;
        if let Some(previous) = previous {
            let is_numbered = previous.count.is_some() && part.count.is_some();
            if !is_numbered || part.unit.length >= previous.unit.length {
                return Err(format!(
                    "{text:?} could be one period or two; write one, as in 5m, or parts from the \
                     longest down, as in 1h 30m"
                ));
            }
        }
        let Decimal { digits, scale } = part.count.unwrap_or(Decimal::ONE);
        if scale > 1 && part.unit.months > 0 {
            return Err("months differ in length; write whole months, or days".into());
        }
        let scaled = digits.checked_mul(part.unit.length.as_nanos()).ok_or(TOO_LONG)?;
        if !scaled.is_multiple_of(scale.into()) {
            return Err("the period must be whole nanoseconds".into());
        }
        nanos = nanos.saturating_add(scaled / u128::from(scale));
        months = months.saturating_add(digits.saturating_mul(part.unit.months.into()));
        previous = Some(part);
    }
    if nanos == 0 {
        return Err("the period must be longer than zero".into());
    }
    // Months and days together are a fixed duration, with no calendar boundaries.
    let period = match previous {
        Some(last) if last.unit.months > 0 => months.try_into().ok().map(Period::months),
        _ => duration_from_nanos(nanos).map(Period::exactly),
    };
    period.ok_or_else(|| TOO_LONG.into())
}

fn take_part(text: &mut &str, previous: Option<&Part>) -> Result<Part, String> {
    const HOW: &str = "write a period such as s, minute, 15m, 1h 30m or month";
    let (count, rest) = number::parse_prefix(text)?;
    let (name, rest) = split_while(rest.trim_start(), char::is_alphabetic);
    if name.is_empty() {
        return Err(match count {
            Some(_) => format!("a number in the period has no unit; {HOW}"),
            None => format!("{text:?} is not a period; {HOW}"),
        });
    }
    // After weeks, days or hours, it can only be minutes.
    if name == "M" && previous.is_none_or(|previous| previous.unit.months > 0) {
        return Err("M could be minutes or months; write min or month".into());
    }
    let is_named = |unit: &&Unit| {
        let mut names = unit.printed.into_iter().chain(unit.other_names.split(' '));
        names.any(|known| known.eq_ignore_ascii_case(name))
    };
    let unit =
        UNITS.iter().find(is_named).ok_or_else(|| format!("{name:?} is not a period; {HOW}"))?;
    *text = rest.trim_start();
    Ok(Part { count, unit })
}

fn duration_from_nanos(nanos: u128) -> Option<Duration> {
    let second = SECOND.as_nanos();
    Some(Duration::new((nanos / second).try_into().ok()?, (nanos % second) as u32))
}

/// Prints a count of the longest unit that goes into the period.
impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nanos = self.length.as_nanos();
        let fits = |unit: &&Unit| match self.months {
            0 => unit.months == 0 && nanos.is_multiple_of(unit.length.as_nanos()),
            months => months.is_multiple_of(unit.months),
        };
        let unit = UNITS.iter().find(fits).expect("every period is whole months or nanoseconds");
        match nanos / unit.length.as_nanos() {
            1 => f.write_str(unit.printed[0]),
            count => write!(f, "{count}{}", unit.printed[1]),
        }
    }
}
