//! A plan on one line: `200 per day; 50 per hour`.

use std::str::FromStr;

use super::ParseRateError;
use crate::error::ConfigError;
use crate::policy::{Plan, Rate, TokenBucket};

const LONGEST: usize = 4_096;

/// Reads rates with `;` or a line break between them. Each is a [`TokenBucket`], as a bare rate is
/// everywhere. It is named for its period, unless `name:` comes before it.
///
/// ```
/// use tidegate::Plan;
///
/// let plan: Plan = "200 per day; 50 per hour; 5/15min; tokens: 90k/min".parse()?;
/// let names: Vec<_> = plan.limits().map(|(name, _)| name).collect();
/// assert_eq!(names, ["day", "hour", "15m", "tokens"]);
/// # Ok::<(), tidegate::ConfigError>(())
/// ```
impl FromStr for Plan {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        if text.len() > LONGEST {
            let (length, most) = (text.len() as u64, LONGEST as u64);
            return Err(ConfigError::above("the length of a plan", length, most, "bytes"));
        }
        let mut plan = Self::new();
        let parts = text.trim_start_matches('\u{feff}').split([';', '\n', '\r']);
        for part in parts.map(str::trim).filter(|part| !part.is_empty()) {
            let (name, rate) =
                part.split_once(':').map_or((None, part), |(name, rate)| (Some(name), rate));
            let rate: Rate = rate.trim().parse().map_err(|error| advise(part, &error))?;
            let name = name.map_or_else(|| period_name(rate), |name| name.trim().into());
            plan = plan.limit(name, TokenBucket::new(rate));
        }
        if plan.limits.is_empty() {
            // An empty setting must not turn into no limit at all.
            return Err(ConfigError::new(
                "the plan is empty; write one such as 200 per day; 50 per hour",
            ));
        }
        plan.check().map(|()| plan)
    }
}

fn advise(part: &str, error: &ParseRateError) -> ConfigError {
    let is_rate = |text: &str| text.parse::<Rate>().is_ok();
    let is_limit = |piece: &&str| piece.rsplit(':').next().is_some_and(is_rate);
    let (name, rest) = part.split_once([':', '=', ' ']).unwrap_or_default();
    let advice = if part.split(',').filter(is_limit).count() > 1 {
        "put ; between the rates"
    } else if ["in_flight", "ban"].contains(&name) {
        "a line holds only rates; write the plan as a table, or use Plan's method of that name"
    } else if is_rate(rest.trim_start_matches(['=', ' '])) {
        "put : between the name and its rate"
    } else {
        return ConfigError::new(error);
    };
    ConfigError::new(format_args!("invalid plan {part:?}: {advice}"))
}

/// The same for every way of writing one period, so that usage follows it through an edit.
fn period_name(rate: Rate) -> String {
    let printed = rate.written_period().to_string();
    match printed.as_str() {
        "s" => "second".into(),
        "min" => "minute".into(),
        "h" => "hour".into(),
        _ => printed,
    }
}
