//! Rates and policies in TOML, JSON, YAML or any other serde format.

mod count;
mod fields;
mod plan;

use std::any::type_name;
use std::fmt;

use serde::de::value::MapAccessDeserializer;
use serde::de::{Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use self::fields::Fields;
use crate::policy::{
    AnyPolicy, FixedWindow, Funnel, LeakyBucket, Rate, SlidingWindow, TokenBucket,
};

impl Serialize for Rate {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Rate {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_str(RateText)
    }
}

struct RateText;

impl Visitor<'_> for RateText {
    type Value = Rate;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a rate such as \"100/s\"")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Rate, E> {
        text.parse().map_err(E::custom)
    }
}

/// Reads a policy from a table of settings, or from a bare rate.
struct PolicyVisitor {
    /// The algorithm if none is named.
    default: &'static str,
}

impl PolicyVisitor {
    fn read_policy<'de, D: Deserializer<'de>>(
        self,
        deserializer: D,
    ) -> Result<AnyPolicy, D::Error> {
        // Only `deserialize_any` accepts both a string and a table. But under `#[serde(flatten)]`
        // it also yields the sibling keys, which would be rejected as unknown. The deserializer's
        // type is the only way to detect a flattened field.
        let mut path = type_name::<D>().split('<');
        if path.next().is_some_and(|name| name.ends_with("::FlatMapDeserializer")) {
            Fields::deserialize(deserializer)?.into_policy(self.default).map_err(D::Error::custom)
        } else {
            deserializer.deserialize_any(self)
        }
    }
}

/// The policy is made inside the visitor, where the format adds the line to an error.
impl<'de> Visitor<'de> for PolicyVisitor {
    type Value = AnyPolicy;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a policy such as \"10/s\" or { rate = \"10/s\", burst = 20 }")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<AnyPolicy, E> {
        Fields::from_rate(RateText.visit_str(text)?).into_policy(self.default).map_err(E::custom)
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<AnyPolicy, A::Error> {
        let fields = Fields::deserialize(MapAccessDeserializer::new(map))?;
        fields.into_policy(self.default).map_err(A::Error::custom)
    }
}

impl Serialize for AnyPolicy {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Fields::from_policy(*self).serialize(serializer)
    }
}

/// Reads `rate`, `algorithm` (`token_bucket` if left out) and that algorithm's own settings.
/// A bare rate, such as `"10/s"`, stands for a table with only `rate`.
///
/// ```
/// use tidegate::{AnyPolicy, Rate, SlidingWindow};
///
/// let policy: AnyPolicy = serde_json::from_str(r#"{"algorithm": "sliding_window", "rate": "5/min"}"#)?;
/// assert_eq!(policy, SlidingWindow::new(Rate::per_minute(5)).into());
/// # Ok::<(), serde_json::Error>(())
/// ```
impl<'de> Deserialize<'de> for AnyPolicy {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        PolicyVisitor { default: "token_bucket" }.read_policy(deserializer)
    }
}

macro_rules! through_any_policy {
    ($($policy:ident $name:literal),*) => {$(
        impl Serialize for $policy {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                AnyPolicy::from(*self).serialize(serializer)
            }
        }

        impl<'de> Deserialize<'de> for $policy {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                match (PolicyVisitor { default: $name }).read_policy(deserializer)? {
                    AnyPolicy::$policy(policy) => Ok(policy),
                    _ => Err(D::Error::custom(concat!("the algorithm here must be ", $name))),
                }
            }
        }
    )*};
}
through_any_policy!(
    TokenBucket "token_bucket",
    LeakyBucket "leaky_bucket",
    Funnel "funnel",
    FixedWindow "fixed_window",
    SlidingWindow "sliding_window"
);
