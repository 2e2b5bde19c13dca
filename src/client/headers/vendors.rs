//! The header families that have a separate header for each value.

use super::fields::{Fields, parse_count};
use super::reading::{Reading, Unit};
use crate::units::{Nanos, Tokens};

/// Anthropic rounds the remaining tokens to the nearest thousand.
const ANTHROPIC_ROUNDING: Tokens = Tokens(500);

/// Shopify's buckets leak a twentieth of their size each second.
const SHOPIFY_DRAIN_SECONDS: f64 = 20.0;

const PREFIXES: [&str; 3] = ["ratelimit", "x-ratelimit", "x-rate-limit"];

const OPENAI_LIMITS: [(&str, Unit); 3] =
    [("requests", Unit::Requests), ("tokens", Unit::Tokens), ("project-tokens", Unit::Tokens)];

/// `-limit`, `-remaining` and `-reset`: the IETF's drafts up to -06, GitLab, GitHub, Discord, Reddit
/// and many others.
pub(super) fn parse_triple(fields: &Fields) -> Option<Reading> {
    PREFIXES.into_iter().find_map(|prefix| {
        let header = |suffix| format!("{prefix}-{suffix}");
        let remaining = fields.parse_count(&header("remaining"))?;
        let add_used = || Some(fields.parse_count(&header("used"))?.saturating_add(remaining));
        let limit = fields.parse_count(&header("limit")).or_else(add_used);
        let reset = parse_triple_reset(fields, prefix);
        // GitHub and Discord have several limits on one host, and name the one that is reported.
        let name =
            fields.get_str(&header("resource")).or_else(|| fields.get_str(&header("bucket")));
        let name = name.unwrap_or_default().to_owned();
        Some(Reading { name, ..Reading::from_window(limit, remaining, reset) })
    })
}

fn parse_triple_reset(fields: &Fields, prefix: &str) -> Option<Nanos> {
    let parse = |suffix| fields.parse_delay(&format!("{prefix}-{suffix}"));
    parse("reset-after").or_else(|| parse("reset"))
}

pub(super) fn parse_openai(fields: &Fields) -> impl Iterator<Item = Reading> {
    OPENAI_LIMITS.into_iter().filter_map(|(name, unit)| {
        PREFIXES.into_iter().find_map(|prefix| {
            parse_bucket(fields, name, unit, |value| format!("{prefix}-{value}-{name}"))
        })
    })
}

pub(super) fn parse_anthropic(fields: &Fields) -> impl Iterator<Item = Reading> {
    ["requests", "tokens", "input-tokens", "output-tokens"].into_iter().filter_map(|name| {
        let header = |value: &str| format!("anthropic-ratelimit-{name}-{value}");
        let mut reading = parse_bucket(fields, name, Unit::from_name(name)?, header)?;
        if reading.unit.is_estimated() {
            reading.remaining = reading.remaining.saturating_sub(ANTHROPIC_ROUNDING);
        }
        Some(reading)
    })
}

/// `32/40` is 32 used of 40.
pub(super) fn parse_shopify(fields: &Fields) -> Option<Reading> {
    let (used, size) = fields.get_str("x-shopify-shop-api-call-limit")?.split_once('/')?;
    let (used, size) = (parse_count(used)?, parse_count(size).filter(|size| !size.is_zero())?);
    let reset =
        Nanos::from_secs_f64(SHOPIFY_DRAIN_SECONDS * used.min(size).0 as f64 / size.0 as f64);
    Some(Reading::from_bucket(Some(size), size.saturating_sub(used), Some(reset)))
}

/// The latest reset header of any family, whether or not it comes with a remaining count.
pub(super) fn parse_latest_reset(fields: &Fields) -> Option<Nanos> {
    let resets = PREFIXES.into_iter().flat_map(|prefix| {
        let parse = |(name, _)| fields.parse_delay(&format!("{prefix}-reset-{name}"));
        OPENAI_LIMITS.map(parse).into_iter().chain([parse_triple_reset(fields, prefix)])
    });
    resets.flatten().max()
}

fn parse_bucket(
    fields: &Fields,
    name: &str,
    unit: Unit,
    header: impl Fn(&str) -> String,
) -> Option<Reading> {
    let remaining = fields.parse_count(&header("remaining"))?;
    let (limit, reset) =
        (fields.parse_count(&header("limit")), fields.parse_delay(&header("reset")));
    Some(Reading { name: name.to_owned(), unit, ..Reading::from_bucket(limit, remaining, reset) })
}
