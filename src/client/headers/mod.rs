//! Parses what a response's headers report about the upstream's limits.

mod fields;
mod ietf;
mod reading;
mod vendors;

use http::HeaderMap;

use self::fields::Fields;
use self::reading::MAX_NAME_BYTES;
pub(super) use self::reading::{MAX_LIMITS, PartitionId, Reading, Refill, Unit};
use crate::units::{Nanos, Timestamp};

#[derive(Debug, Default)]
pub(super) struct Report {
    /// `Retry-After` or an equivalent. It is not capped at `max_pause`.
    pub retry_after: Option<Nanos>,
    /// The reset of a limit that is reported without a remaining count.
    pub bare_reset: Option<Nanos>,
    pub readings: Vec<Reading>,
    /// Whether an exhausted limit resets later than `max_pause`.
    pub exceeds_max_pause: bool,
}

impl Report {
    /// No reading's reset exceeds `max_pause`.
    pub fn parse(headers: &HeaderMap, now: Timestamp, max_pause: Nanos) -> Self {
        let fields = &Fields::new(headers, now);
        // The counts in a cached response are stale, and its delays started when it was generated.
        let age = Nanos::from_secs_f64(fields.parse_count("age").unwrap_or_default().0 as f64);
        // One scan of the names is much cheaper than a lookup of each family's headers.
        let has_limits =
            age.is_zero() && headers.keys().any(|name| name.as_str().contains("limit"));
        let mut readings = if has_limits { parse_readings(fields) } else { Vec::new() };
        let mut exceeds_max_pause = false;
        for reading in readings.iter_mut().filter(|reading| reading.reset > max_pause) {
            exceeds_max_pause |= reading.refill == Refill::AtReset && reading.remaining.is_zero();
            // A capped reset must not imply a faster refill.
            (reading.reset, reading.refill) = (max_pause, Refill::AtReset);
        }
        let retry_after = (fields.parse_milliseconds("retry-after-ms"))
            .or_else(|| fields.parse_milliseconds("grpc-retry-pushback-ms"))
            .or_else(|| fields.parse_delay("retry-after"))
            .map(|delay| delay.saturating_sub(age));
        let has_no_counts = has_limits && readings.is_empty();
        let bare_reset = has_no_counts.then(|| vendors::parse_latest_reset(fields)).flatten();
        Self { retry_after, bare_reset, readings, exceeds_max_pause }
    }

    pub fn is_exhausted(&self) -> bool {
        self.readings.iter().any(|reading| reading.remaining.is_zero())
    }

    /// The latest reset among the limits whose unit satisfies `filter`.
    pub fn find_latest_reset(&self, filter: fn(Unit) -> bool) -> Option<Nanos> {
        let has_reset = |unit| unit != Unit::ConcurrentRequests && filter(unit);
        let readings = self.readings.iter().filter(|reading| has_reset(reading.unit));
        readings.map(|reading| reading.reset).max()
    }
}

fn parse_readings(fields: &Fields) -> Vec<Reading> {
    let mut readings = ietf::parse_list(fields);
    if readings.is_empty() {
        // A server that sends several of these forms describes one limit with them.
        readings.extend(ietf::parse_dictionary(fields).or_else(|| vendors::parse_triple(fields)));
    }
    readings.extend(vendors::parse_openai(fields).chain(vendors::parse_anthropic(fields)));
    readings.extend(vendors::parse_shopify(fields));
    readings.retain(|reading| reading.name.len() <= MAX_NAME_BYTES);
    readings
}
