//! `RateLimit` and `RateLimit-Policy`, in the drafts of draft-ietf-httpapi-ratelimit-headers from -07.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use sfv::{BareItem, Dictionary, Item, List, ListEntry};

use super::fields::Fields;
use super::reading::{MAX_LIMITS, PartitionId, Reading, Unit};
use crate::units::{Nanos, Tokens};

/// A concurrency limit has no reset, so it expires this long after it was last reported.
const CONCURRENCY_LIMIT_TTL: Nanos = Nanos(60_000_000_000);

/// Draft -07: `limit=100, remaining=50, reset=5`.
pub(super) fn parse_dictionary(fields: &Fields) -> Option<Reading> {
    let members: Dictionary = fields.parse_structured("ratelimit")?;
    let get_member = |key: &str| as_count(&as_item(members.get(key)?)?.bare_item);
    let reset = get_member("reset").map(seconds_to_nanos);
    Some(Reading::from_window(get_member("limit"), get_member("remaining")?, reset))
}

/// From draft -08: `"name";r=50;t=30`. Draft -12 calls these `a` and `w`, and adds the cost `c`.
pub(super) fn parse_list(fields: &Fields) -> Vec<Reading> {
    let Some(limits) = fields.parse_structured::<List>("ratelimit") else { return Vec::new() };
    let policies: List = fields.parse_structured("ratelimit-policy").unwrap_or_default();
    let parse_limit = |limit: &Item| {
        let name = get_name(limit)?;
        let has_same_name = |policy: &&Item| get_name(policy).as_ref() == Some(&name);
        let policy = policies.iter().filter_map(as_item).find(has_same_name);
        let quota = policy.and_then(|policy| get_parameter(policy, &["q"]));
        let unit = match policy.and_then(|policy| policy.params.get("qu")).map(as_str) {
            // The draft's text has `requests`, and its registry has `request`.
            None | Some(Some("request")) => Unit::Requests,
            Some(unit) => Unit::from_name(unit?)?,
        };
        let remaining = get_parameter(limit, &["a", "r"])?;
        let reading = if unit == Unit::ConcurrentRequests {
            // `remaining` excludes this request, which has now completed.
            let available = quota.unwrap_or(remaining.saturating_add(Tokens(1)));
            Reading::from_window(quota, available, Some(CONCURRENCY_LIMIT_TTL))
        } else {
            let reset =
                get_parameter(limit, &["w", "t"]).or_else(|| get_parameter(policy?, &["w"]));
            let cost = get_parameter(limit, &["c"]);
            Reading { cost, ..Reading::from_window(quota, remaining, reset.map(seconds_to_nanos)) }
        };
        let partition = get_partition(limit).or_else(|| get_partition(policy?));
        Some(Reading { name, unit, partition, ..reading })
    };
    limits.iter().filter_map(as_item).take(MAX_LIMITS).filter_map(parse_limit).collect()
}

fn as_item(entry: &ListEntry) -> Option<&Item> {
    match entry {
        ListEntry::Item(item) => Some(item),
        ListEntry::InnerList(_) => None,
    }
}

fn as_str(item: &BareItem) -> Option<&str> {
    item.as_string().map(|string| string.as_str()).or(item.as_token().map(|token| token.as_str()))
}

fn as_count(item: &BareItem) -> Option<Tokens> {
    u64::try_from(item.as_integer()?).ok().map(Tokens)
}

fn get_name(item: &Item) -> Option<String> {
    as_str(&item.bare_item).map(str::to_ascii_lowercase)
}

fn get_parameter(item: &Item, keys: &[&str]) -> Option<Tokens> {
    keys.iter().find_map(|key| as_count(item.params.get(*key)?))
}

fn get_partition(item: &Item) -> Option<PartitionId> {
    let partition_key = item.params.get("pk")?.as_byte_sequence()?;
    Some(PartitionId(BuildHasherDefault::<DefaultHasher>::new().hash_one(partition_key)))
}

fn seconds_to_nanos(seconds: Tokens) -> Nanos {
    Nanos::from_secs_f64(seconds.0 as f64)
}
