//! Parses counts and times from response headers. A malformed value is treated as absent.

use std::time::{Duration, UNIX_EPOCH};

use http::HeaderMap;

use crate::units::{Nanos, Timestamp, Tokens};

/// `Date` is truncated to a second and delayed in transit, so a correct clock is up to this far ahead.
const DATE_LAG: Nanos = Nanos(1_500_000_000);

/// A bare number from this value up is a Unix time: as a duration it would be over 31 years.
const MIN_UNIX_SECONDS: f64 = 1e9;
const MIN_UNIX_MILLISECONDS: f64 = 1e12;

pub(super) struct Fields<'a> {
    headers: &'a HeaderMap,
    now: Timestamp,
}

impl<'a> Fields<'a> {
    pub fn new(headers: &'a HeaderMap, now: Timestamp) -> Self {
        Self { headers, now }
    }

    pub fn get_str(&self, name: &str) -> Option<&'a str> {
        self.headers.get(name)?.to_str().ok().map(str::trim)
    }

    /// Parses a structured field (RFC 9651), which may be split over several lines.
    pub fn parse_structured<T: sfv::FieldType>(&self, name: &str) -> Option<T> {
        let lines: Vec<_> = self.headers.get_all(name).iter().map(|line| line.as_bytes()).collect();
        sfv::Parser::new(&lines.join(&b',')).parse().ok()
    }

    /// Parses a count, rounded down. Early IETF drafts append policies, as in `10, 10;w=1`.
    pub fn parse_count(&self, name: &str) -> Option<Tokens> {
        parse_count(self.get_str(name)?.split([',', ';']).next()?)
    }

    pub fn parse_milliseconds(&self, name: &str) -> Option<Nanos> {
        Some(Nanos::from_secs_f64(parse_number(self.get_str(name)?)? / 1e3))
    }

    /// Parses the delay until a time given as seconds from now, a Unix time in seconds or
    /// milliseconds, a duration such as `6m0s`, an HTTP date or an RFC 3339 time.
    pub fn parse_delay(&self, name: &str) -> Option<Nanos> {
        let value = self.get_str(name)?;
        let time = match parse_number(value) {
            Some(number) if number < MIN_UNIX_SECONDS => return Some(Nanos::from_secs_f64(number)),
            Some(number) if number < MIN_UNIX_MILLISECONDS => {
                Timestamp(Nanos::from_secs_f64(number).0)
            }
            Some(number) => Timestamp(Nanos::from_secs_f64(number / 1e3).0),
            None => match value.parse::<jiff::SignedDuration>() {
                Ok(duration) => return Duration::try_from(duration).ok().map(Nanos::from),
                Err(_) => parse_http_date(value).or_else(|| parse_rfc_3339(value))?,
            },
        };
        Some(time.since(self.estimate_upstream_time()))
    }

    /// The local clock has a finer resolution than `Date`, so it is used where the two agree.
    fn estimate_upstream_time(&self) -> Timestamp {
        let date = self.get_str("date").and_then(parse_http_date);
        date.filter(|date| !(*date..date.after(DATE_LAG)).contains(&self.now)).unwrap_or(self.now)
    }
}

fn parse_number(value: &str) -> Option<f64> {
    value.trim().parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0)
}

pub(super) fn parse_count(value: &str) -> Option<Tokens> {
    parse_number(value).map(|count| Tokens(count as u64))
}

fn parse_http_date(value: &str) -> Option<Timestamp> {
    httpdate::parse_http_date(value).ok()?.duration_since(UNIX_EPOCH).ok().map(Timestamp::from)
}

fn parse_rfc_3339(value: &str) -> Option<Timestamp> {
    let since_epoch = value.parse::<jiff::Timestamp>().ok()?.as_duration();
    Duration::try_from(since_epoch).ok().map(Timestamp::from)
}
