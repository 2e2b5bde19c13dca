//! A plan as a table, or as one line of text.

use std::fmt;
use std::time::Duration;

use serde::de::value::MapAccessDeserializer;
use serde::de::{Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::count;
use crate::policy::period::Period;
use crate::policy::text::parse_duration;
use crate::policy::{AnyPolicy, Ban, Plan};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct PlanFields {
    #[serde(
        default,
        deserialize_with = "count::in_flight",
        skip_serializing_if = "Option::is_none"
    )]
    in_flight: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    ban: Option<BanFields>,
    /// Required, so that omitting it by accident does not give an unlimited plan.
    limits: Limits,
}

#[derive(Serialize, Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "a ban such as { limit = \"attempts\", duration = \"1h\" }"
)]
struct BanFields {
    limit: String,
    duration: DurationText,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    doubling_up_to: Option<DurationText>,
}

/// A duration as text, such as `1h` or `15 minutes`.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
struct DurationText(Duration);

impl TryFrom<String> for DurationText {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        parse_duration(&text).map(Self).map_err(|advice| format!("invalid duration: {advice}"))
    }
}

impl From<DurationText> for String {
    fn from(DurationText(length): DurationText) -> Self {
        Period { length, months: 0 }.to_string()
    }
}

/// A table from names to policies, or a line of text. It keeps their order, and any repeats.
struct Limits(Vec<(String, AnyPolicy)>);

impl Serialize for Limits {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, policy)| (name, policy)))
    }
}

impl<'de> Deserialize<'de> for Limits {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(LimitsVisitor)
    }
}

struct LimitsVisitor;

impl<'de> Visitor<'de> for LimitsVisitor {
    type Value = Limits;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("named limits such as { requests = \"60/min\" }")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Limits, E> {
        Ok(Limits(PlanVisitor.visit_str(text)?.limits))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Limits, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<_, _>>().map(Limits)
    }
}

struct PlanVisitor;

impl<'de> Visitor<'de> for PlanVisitor {
    type Value = Plan;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a plan such as \"200 per day; 50 per hour\", or a table with `limits`")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Plan, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Plan, A::Error> {
        let PlanFields { in_flight, ban, limits } =
            PlanFields::deserialize(MapAccessDeserializer::new(map))?;
        let ban = ban.map(|BanFields { limit, duration, doubling_up_to }| {
            Ban::new(limit, duration.0).doubling_up_to(doubling_up_to.unwrap_or(duration).0)
        });
        let plan = Plan { limits: limits.0, in_flight, ban };
        plan.check().map(|()| plan).map_err(A::Error::custom)
    }
}

impl Serialize for Plan {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let ban = self.ban.clone().map(|Ban { limit, first, longest }| BanFields {
            limit,
            duration: DurationText(first),
            doubling_up_to: (longest != first).then_some(DurationText(longest)),
        });
        PlanFields { in_flight: self.in_flight, ban, limits: Limits(self.limits.clone()) }
            .serialize(serializer)
    }
}

/// Reads a table of `limits`, `in_flight` and `ban`, or a line of text as `parse` does.
///
/// ```
/// use tidegate::Plan;
///
/// let plan: Plan = serde_json::from_str(r#"{"in_flight": 4, "limits": {"requests": "60/min"}}"#)?;
/// assert_eq!(plan, "requests: 60/min".parse::<Plan>()?.in_flight(4));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
impl<'de> Deserialize<'de> for Plan {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(PlanVisitor)
    }
}
