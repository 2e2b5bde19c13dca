//! A whole-number setting in each form that it arrives in. Environment variables make every number
//! a string, and templates and JSON encoders make large ones floats.

use std::fmt;

use serde::Deserializer;
use serde::de::{Error, Unexpected, Visitor};

use crate::policy::text::parse_count;

/// Above this a float may no longer be the number that was written.
const LARGEST_EXACT_FLOAT: f64 = (1u64 << 53) as f64;

/// Reads the setting of this name. Errors name it, since not every format has lines to point to.
#[derive(Clone, Copy)]
struct Count {
    name: &'static str,
    max_value: u64,
}

impl<'de> Visitor<'de> for Count {
    type Value = Option<u64>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` to be a whole number from 0 to {}", self.name, self.max_value)
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<Self::Value, E> {
        if number > self.max_value {
            return Err(E::invalid_value(Unexpected::Unsigned(number), &self));
        }
        Ok(Some(number))
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<Self::Value, E> {
        let negative = |_| E::invalid_value(Unexpected::Signed(number), &self);
        self.visit_u64(number.try_into().map_err(negative)?)
    }

    fn visit_f64<E: Error>(self, number: f64) -> Result<Self::Value, E> {
        if number.fract() != 0.0 || number < 0.0 {
            return Err(E::invalid_value(Unexpected::Float(number), &self));
        }
        if number >= LARGEST_EXACT_FLOAT {
            let advice = "a float this large is not exact; write it as an integer or in quotes";
            return Err(E::custom(format_args!("invalid `{}` {number:e}: {advice}", self.name)));
        }
        self.visit_u64(number as u64)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Self::Value, E> {
        let invalid =
            |advice| E::custom(format_args!("invalid `{}` \"{text:.128}\": {advice}", self.name));
        self.visit_u64(parse_count(text).map_err(invalid)?)
    }

    fn visit_none<E: Error>(self) -> Result<Self::Value, E> {
        Ok(None)
    }

    fn visit_unit<E: Error>(self) -> Result<Self::Value, E> {
        Ok(None)
    }

    fn visit_some<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

macro_rules! settings {
    ($($name:ident: $type:ty),*) => {$(
        pub(super) fn $name<'de, D: Deserializer<'de>>(from: D) -> Result<Option<$type>, D::Error> {
            let count = Count { name: stringify!($name), max_value: <$type>::MAX.into() };
            Ok(from.deserialize_option(count)?.map(|count| count as $type))
        }
    )*};
}
settings!(burst: u64, initial: u64, capacity: u64, segments: u32, in_flight: u64);
